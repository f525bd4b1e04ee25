//! The settings that make the soft NIC's network a bad one, and how they are written.

use super::DeviceBuilder;
use ferroce_driver::{Error, ErrorKind, OPEN, Result};
use ferroce_soft_nic::{Faults, Settings};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

const LONGEST_DELAY: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, Default)]
pub(super) struct Wishes {
    pub(super) loss: Option<f64>,
    pub(super) duplicate: Option<f64>,
    pub(super) reorder: Option<f64>,
    pub(super) corrupt: Option<f64>,
    pub(super) delay: Option<Duration>,
    pub(super) partition: Option<Range<Duration>>,
    pub(super) seed: Option<u64>,
    pub(super) pcap: Option<PathBuf>,
}

/// Each of these implies the soft NIC and [`Link::Udp`](super::Link::Udp). A fault acts on the
/// packets that this device sends and on those that it gets, so one end is enough. A chance is from
/// 0 to 1, for each packet.
impl DeviceBuilder {
    /// The chance that a packet is lost.
    pub fn loss(mut self, chance: f64) -> Self {
        self.faults.loss = Some(chance);
        self
    }

    /// The chance that it comes twice.
    pub fn duplicate(mut self, chance: f64) -> Self {
        self.faults.duplicate = Some(chance);
        self
    }

    /// The chance that up to three later ones pass it.
    pub fn reorder(mut self, chance: f64) -> Self {
        self.faults.reorder = Some(chance);
        self
    }

    /// The chance that one of its bits is flipped.
    pub fn corrupt(mut self, chance: f64) -> Self {
        self.faults.corrupt = Some(chance);
        self
    }

    /// How much longer each packet takes, up to a minute.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.faults.delay = Some(delay);
        self
    }

    /// When no packet gets through, counted from the opening of the device.
    /// [`Device::set_partitioned`](super::Device::set_partitioned) does that on demand.
    pub fn partition(mut self, when: Range<Duration>) -> Self {
        self.faults.partition = Some(when);
        self
    }

    /// The seed of the faults. By default it is random, and [`reason`](super::Device::reason) tells
    /// it. By itself it implies nothing.
    pub fn seed(mut self, seed: u64) -> Self {
        self.faults.seed = Some(seed);
        self
    }

    /// Captures the packets that it sends and gets to a file, which Wireshark reads. An earlier
    /// capture there is replaced, unless another process is still writing it.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.faults.pcap = Some(path.into());
        self
    }
}

impl Wishes {
    /// The name of the first that is set and needs packets.
    pub(super) fn first(&self) -> Option<&'static str> {
        let others = [
            ("delay", self.delay.is_some()),
            ("partition", self.partition.is_some()),
            ("pcap", self.pcap.is_some()),
        ];
        let chances = self.chances().map(|(name, chance)| (name, chance.is_some()));
        chances.into_iter().chain(others).find(|(_, is_set)| *is_set).map(|(name, _)| name)
    }

    fn chances(&self) -> [(&'static str, Option<f64>); 4] {
        [
            ("loss", self.loss),
            ("duplicate", self.duplicate),
            ("reorder", self.reorder),
            ("corrupt", self.corrupt),
        ]
    }

    pub(super) fn has_chances(&self) -> bool {
        self.chances().iter().any(|(_, chance)| chance.is_some())
    }

    /// Checks them, and picks a seed if there is none.
    pub(super) fn settings(&self) -> Result<Settings> {
        let invalid = |cause, remedy| {
            Err(Error::new(ErrorKind::InvalidInput, OPEN, cause).with_remedy(remedy))
        };
        for (name, chance) in self.chances() {
            if let Some(chance) = chance.filter(|chance| !(0.0..=1.0).contains(chance)) {
                return invalid(
                    format!("{name} is {chance}"),
                    "use a chance from 0 to 1, such as 0.01 for 1%",
                );
            }
        }
        let (delay, partition) =
            (self.delay.unwrap_or_default(), self.partition.clone().unwrap_or_default());
        if delay > LONGEST_DELAY {
            return invalid(format!("delay is {delay:?}"), "use at most 60s");
        }
        if partition.start > partition.end {
            return invalid(
                format!("partition is {partition:?}"),
                "give its start and then its end",
            );
        }
        let random =
            || getrandom::u32().map_err(|error| Error::new(ErrorKind::System, OPEN, error));
        let seed = self.seed.map_or_else(|| random().map(u64::from), Ok)?;
        let [loss, duplicate, reorder, corrupt] =
            self.chances().map(|(_, chance)| chance.unwrap_or(0.0));
        let faults = Faults { loss, duplicate, reorder, corrupt, delay, partition, seed };
        Ok(Settings { faults, pcap: self.pcap.clone(), ..Settings::default() })
    }
}

/// Reads `1%` or `0.01`.
pub fn parse_chance(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%');
    // Many countries write 0,5.
    let number = percent.unwrap_or(text).trim().replace(',', ".").parse::<f64>();
    match (number, percent) {
        (Ok(number @ 0.0..=100.0), Some(_)) => Ok(number / 100.0),
        (Ok(number @ 0.0..1.0), None) => Ok(number),
        (Ok(1.0..=100.0), None) => Err("that could be a percentage or a fraction; add a % sign"),
        _ => Err("write a chance from 0% to 100%, such as 1% or 0.01"),
    }
}

/// Reads `5ms`, `200 us` or `1.5s`.
pub fn parse_time(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim().to_lowercase().replace(',', ".").replace(['µ', 'μ'], "u");
    humantime::parse_duration(&text).map_err(|_| "write a time with its unit, such as 5ms or 1.5s")
}

/// Reads `2s..5s`, or `2s..` for one that does not end.
pub fn parse_period(text: &str) -> Result<Range<Duration>, &'static str> {
    let time = |text: &str, or| if text.trim().is_empty() { Ok(or) } else { parse_time(text) };
    let ends = text
        .split_once("..")
        .or_else(|| text.split_once('-').filter(|(start, _)| !start.trim().is_empty()));
    let (start, end) =
        ends.ok_or("write when it starts and ends, such as 2s..5s, or 2s.. for good")?;
    Ok(time(start, Duration::ZERO)?..time(end, Duration::MAX)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chance_is_read_as_people_write_it_unless_it_is_ambiguous() {
        for text in ["1%", " 1 % ", "0.01", ".01", "0,01", "1.0%", "1e-2"] {
            assert_eq!(parse_chance(text), Ok(0.01), "{text}");
        }
        assert_eq!((parse_chance("0"), parse_chance("100%")), (Ok(0.0), Ok(1.0)));
        for text in ["1", "5", "101%", "-1%", "nan", "inf%", "", "%", "some"] {
            assert!(parse_chance(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_needs_its_unit() {
        for text in ["1500us", "1.5ms", "1,5 ms", "1500µs", " 1.5MS "] {
            assert_eq!(parse_time(text), Ok(Duration::from_micros(1500)), "{text}");
        }
        assert!(parse_time("5").is_err() && parse_time("-5ms").is_err());
        let [two, five] = [2, 5].map(Duration::from_secs);
        assert_eq!(
            (parse_period("2s..5s"), parse_period("2s - 5s")),
            (Ok(two..five), Ok(two..five))
        );
        assert_eq!(parse_period("2s.."), Ok(two..Duration::MAX));
        assert!(parse_period("2s").is_err() && parse_period("-2s").is_err());
    }
}
