//! Parses and checks the soft NIC's settings, from the environment or from options.

use super::plan::{parse_calls, parse_events};
use super::settings::Settings;
use crate::check::{Check, CheckSettings, FindingKind, parse_kinds};
use crate::inject::Plan;
use crate::limits::{DEVICES, default_owner};
use crate::link::faults::Faults;
use crate::profile::{Profile, parse_device_name};
use crate::sys::without_fork;
use ferroce_driver::{Error, ErrorKind, Link, OPEN, Result, fill, parse_addresses, parse_number};
use std::env;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

const MAX_DELAY: Duration = Duration::from_secs(60);

/// The devices, the fault injection, the capture, the checking and the profile that the user has requested, before defaults and checks.
#[derive(Clone, Debug, Default)]
#[expect(missing_docs, reason = "they are those of `Faults`, `Settings` and `CheckSettings`")]
pub struct Config {
    pub devices: Option<usize>,
    /// One address for the first device, or one for each device.
    pub addrs: Option<Vec<IpAddr>>,
    pub c_name: Option<String>,
    /// The text of the scheduled events, which can be read only once the devices' names are known.
    pub inject: Option<String>,
    pub fail: Option<String>,
    pub loss: Option<f64>,
    pub duplicate: Option<f64>,
    pub reorder: Option<f64>,
    pub corrupt: Option<f64>,
    pub delay: Option<Duration>,
    pub partition: Option<Range<Duration>>,
    pub seed: Option<u64>,
    pub pcap: Option<PathBuf>,
    pub profile: Option<PathBuf>,
    pub check: Option<Check>,
    pub check_report: Option<PathBuf>,
    pub check_suppress: Option<Vec<FindingKind>>,
}

impl Settings {
    /// The settings that the `FERROCE_*` variables request.
    pub fn from_env() -> Result<Self> {
        let (mut config, mut link) = (Config::default(), None);
        config.fill_addrs()?;
        fill(&mut link, "FERROCE_LINK", Link::from_str)?;
        config.fill()?;
        config.settings(None, link)
    }
}

impl Config {
    /// Reads the addresses from their environment variable, unless they are set.
    pub fn fill_addrs(&mut self) -> Result<()> {
        fill(&mut self.addrs, "FERROCE_ADDR", parse_addresses)
    }

    /// Fills each other unset field from its environment variable.
    pub fn fill(&mut self) -> Result<()> {
        ferroce_driver::check_variables();
        fill(&mut self.devices, "FERROCE_DEVICES", parse_device_count)?;
        fill(&mut self.c_name, "FERROCE_NAME", parse_device_name)?;
        fill(&mut self.inject, "FERROCE_INJECT", String::from_str)?;
        fill(&mut self.fail, "FERROCE_FAIL", String::from_str)?;
        fill(&mut self.loss, "FERROCE_LOSS", parse_chance)?;
        fill(&mut self.duplicate, "FERROCE_DUPLICATE", parse_chance)?;
        fill(&mut self.reorder, "FERROCE_REORDER", parse_chance)?;
        fill(&mut self.corrupt, "FERROCE_CORRUPT", parse_chance)?;
        fill(&mut self.delay, "FERROCE_DELAY", parse_time)?;
        fill(&mut self.partition, "FERROCE_PARTITION", parse_period)?;
        fill(&mut self.seed, "FERROCE_SEED", parse_number)?;
        fill(&mut self.check, "FERROCE_CHECK", Check::from_str)?;
        fill(&mut self.check_suppress, "FERROCE_CHECK_SUPPRESS", parse_kinds)?;
        let path = |name| env::var_os(name).filter(|path| !path.is_empty()).map(Into::into);
        self.pcap = self.pcap.take().or_else(|| path("FERROCE_PCAP"));
        fill(&mut self.profile, "FERROCE_PROFILE", PathBuf::from_str)?;
        self.check_report = self.check_report.take().or_else(|| path("FERROCE_CHECK_REPORT"));
        Ok(())
    }

    /// Whether the checker is on.
    pub fn is_checked(&self) -> bool {
        self.check.is_some_and(|check| check != Check::Off)
    }

    /// The name of the first field that is set and needs the packet path.
    pub fn first(&self) -> Option<&'static str> {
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

    /// Whether any fault is random, so that the seed matters.
    pub fn has_chances(&self) -> bool {
        self.chances().iter().any(|(_, chance)| chance.is_some())
            || self.fail.as_ref().is_some_and(|text| text.contains('%'))
    }

    /// The address of each device, if there are several devices. `addr` goes before the configured addresses.
    fn all_addrs(&self, addr: Option<IpAddr>) -> Result<Vec<Option<IpAddr>>> {
        let given = addr.map_or_else(|| self.addrs.clone().unwrap_or_default(), |addr| vec![addr]);
        let count = self.devices.unwrap_or(given.len().max(1));
        let refuse = |cause, remedy| {
            Err(Error::new(ErrorKind::InvalidInput, OPEN, cause).with_remedy(remedy))
        };
        if !(1..=DEVICES).contains(&count) {
            return refuse(
                format!("the number of devices is {count}"),
                format!("use from 1 to {DEVICES}"),
            );
        }
        if given.len() > 1 && given.len() != count {
            let cause = format!("there are {} addresses for {count} devices", given.len());
            return refuse(
                cause,
                "give one address for each device, or one for the first device alone".to_owned(),
            );
        }
        // An address that another device has by default chooses that device.
        let is_free = |index, addr: &IpAddr| {
            default_owner(*addr).is_none_or(|owner| owner == index || owner >= count)
        };
        Ok((0..count)
            .map(|index| given.get(index).copied().filter(|addr| is_free(index, addr)))
            .collect())
    }

    fn plan(&self, names: &[String]) -> Result<Plan> {
        let wrong = |setting| {
            move |error| {
                Error::new(ErrorKind::InvalidInput, OPEN, format_args!("{setting}: {error}"))
            }
        };
        let [inject, fail] =
            [&self.inject, &self.fail].map(|text| text.as_deref().unwrap_or_default());
        Ok(Plan {
            events: parse_events(inject, names).map_err(wrong("FERROCE_INJECT"))?,
            calls: parse_calls(fail).map_err(wrong("FERROCE_FAIL"))?,
        })
    }

    /// The link to use when the user has `asked` for a link. Faults and capture need a link with
    /// packets.
    pub fn link(&self, asked: Option<Link>) -> Option<Link> {
        if self.first().is_some() && asked != Some(Link::Xdp) { Some(Link::Udp) } else { asked }
    }

    /// Checks the fields and builds the settings, with a random seed if none is set.
    pub fn settings(&self, addr: Option<IpAddr>, link: Option<Link>) -> Result<Settings> {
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
        if delay > MAX_DELAY {
            return invalid(format!("delay is {delay:?}"), "use at most 60s");
        }
        if partition.start > partition.end {
            return invalid(
                format!("partition is {partition:?}"),
                "give the partition's start and then its end, as in 2s..5s",
            );
        }
        let random =
            || getrandom::u32().map_err(|error| Error::new(ErrorKind::System, OPEN, error));
        let mut seed = self.seed.map_or_else(|| random().map(u64::from), Ok)?;
        if self.is_checked() && self.seed.is_none() {
            // The seed is printed once, so all the checked devices of a process have the same.
            static DRAWN: OnceLock<u64> = OnceLock::new();
            seed = without_fork(|| *DRAWN.get_or_init(|| seed));
        }
        let check = self.is_checked().then(|| CheckSettings {
            stops: self.check == Some(Check::Stop),
            seed,
            prints_seed: self.seed.is_none(),
            report: self.check_report.clone(),
            suppressed: self.check_suppress.clone().unwrap_or_default(),
        });
        let [loss, duplicate, reorder, corrupt] =
            self.chances().map(|(_, chance)| chance.unwrap_or(0.0));
        let faults = Faults { loss, duplicate, reorder, corrupt, delay, partition, seed };
        let link = self.link(link).unwrap_or(Link::Local);
        let all_addrs = self.all_addrs(addr)?;
        let settings = Settings {
            index: 0,
            addr: all_addrs[0],
            all_addrs: if all_addrs.len() > 1 { all_addrs } else { Vec::new() },
            c_name: self.c_name.clone(),
            plan: Plan::default(),
            packets: link != Link::Local,
            xdp: link == Link::Xdp,
            faults,
            pcap: self.pcap.clone(),
            check,
            profile: self.profile.as_deref().map(Profile::load).transpose()?.map(Into::into),
            is_bare: false,
        };
        Ok(Settings { plan: self.plan(&settings.names())?, ..settings })
    }
}

/// Reads the number of devices.
pub fn parse_device_count(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=DEVICES).contains(count));
    count.ok_or_else(|| format!("write how many devices there are, from 1 to {DEVICES}"))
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

/// Reads `2s..5s`, or `2s..` for a period that does not end.
pub fn parse_period(text: &str) -> Result<Range<Duration>, &'static str> {
    let time = |text: &str, or| if text.trim().is_empty() { Ok(or) } else { parse_time(text) };
    let ends = text
        .split_once("..")
        .or_else(|| text.split_once('-').filter(|(start, _)| !start.trim().is_empty()));
    let (start, end) =
        ends.ok_or("write when the partition starts and ends, such as 2s..5s, or 2s.. for no end")?;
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
