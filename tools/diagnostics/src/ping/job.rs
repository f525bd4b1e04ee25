//! Every rank probes every other. They meet through the launcher alone, so that a broken link
//! spoils only its own figures.

use super::{Series, Spread, Trips, check_size, outliers};
use crate::Finding;
use crate::partner::echo::{Echo, Mailbox, WINDOW};
use crate::partner::host_name;
use anyhow::{Context, Result, ensure};
use ferroce::{DeviceBuilder, DeviceKind, QpAddress};
use ferroce_fabric::Launcher;
use serde::{Deserialize, Serialize};
use std::fmt;

const MOST_RANKS: usize = 1024;
/// So many ranks' figures fit one card.
const PER_CARD: usize = 8;

/// A launcher's job.
pub struct Job(Box<dyn Launcher>);

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Job")
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Rank {
    pub host: String,
    pub device: String,
    pub address: String,
    /// Why it takes no part.
    pub error: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Matrix {
    pub bytes: usize,
    pub ranks: Vec<Rank>,
    /// By the rank that has probed, and then the one that has answered.
    pub pairs: Vec<Vec<Option<Trips>>>,
    pub findings: Vec<Finding>,
}

#[derive(Default, Serialize, Deserialize)]
struct Card {
    rank: Rank,
    echo: String,
    is_software: bool,
}

impl Job {
    /// The job that this process is a rank of, if a launcher has started it.
    pub fn find() -> Result<Option<Self>> {
        Ok(ferroce_fabric::find_launcher()?.map(Self))
    }

    /// Every rank calls it, and rank 0 gets the result. `on_error` is told why this rank cannot probe another.
    pub fn measure(
        mut self,
        settings: DeviceBuilder,
        series: Series,
        mut on_error: impl FnMut(String),
    ) -> Result<Option<Matrix>> {
        let (rank, size) = self.0.place();
        ensure!(
            (2..=MOST_RANKS).contains(&size),
            "the job has {size} ranks; start 2 to {MOST_RANKS}, such as one on each host"
        );
        let mut card =
            Card { rank: Rank { host: host_name(), ..Rank::default() }, ..Card::default() };
        let mut ends = open(settings, series, &mut card)
            .inspect_err(|error| {
                card.rank.error = Some(format!("{error:#}").replace(char::is_control, " "))
            })
            .ok();
        card.rank.error.iter_mut().for_each(|text| text.truncate(text.floor_char_boundary(220)));
        let read = |text: String| Ok(serde_json::from_slice(&hex::decode(text)?)?);
        let cards = self.0.trade("ferroce-ping", &hex::encode(serde_json::to_vec(&card)?))?;
        let cards = cards
            .into_iter()
            .map(read)
            .collect::<Result<Vec<Card>>>()
            .context("the ranks run different versions of Ferroce")?;

        let mut row = vec![None; size];
        // All start with another rank, so that each is probed by about one at a time.
        for other in (1..size).map(|step| (rank + step) % size) {
            if let (Some((_, mailbox)), Ok(echo)) =
                (&mut ends, cards[other].echo.parse::<QpAddress>())
            {
                let echoes =
                    mailbox.destination(&echo).and_then(|to| mailbox.probe(&to, series, || ()));
                let echoes = echoes.inspect_err(|error| {
                    on_error(format!("rank {rank}, to rank {other}: {error}"))
                });
                row[other] = Some(echoes.map(Trips::from).unwrap_or_default());
            }
        }
        for (index, part) in row.chunks(PER_CARD).enumerate() {
            self.0.pin(
                &format!("ferroce-row{index}"),
                &part.iter().map(encode).collect::<Vec<_>>().join(":"),
            )?;
        }
        self.0.barrier()?;
        let pairs = (rank == 0)
            .then(|| (0..size).map(|rank| self.read_row(rank)).collect::<Result<Vec<_>>>())
            .transpose()?;
        self.0.barrier()?;
        self.0.finalize()?;

        let is_software = cards.iter().any(|card| card.is_software);
        let ranks: Vec<_> = cards.into_iter().map(|card| card.rank).collect();
        Ok(pairs.map(|pairs| Matrix {
            bytes: series.bytes,
            findings: outliers::judge(&ranks, &pairs, is_software),
            ranks,
            pairs,
        }))
    }

    fn read_row(&mut self, rank: usize) -> Result<Vec<Option<Trips>>> {
        let (mut row, size) = (Vec::new(), self.0.place().1);
        for index in 0..size.div_ceil(PER_CARD) {
            row.extend(self.0.read(&format!("ferroce-row{index}"), rank)?.split(':').map(decode));
        }
        row.resize(size, None);
        Ok(row)
    }
}

fn open(settings: DeviceBuilder, series: Series, card: &mut Card) -> Result<(Echo, Mailbox)> {
    let device = settings.open()?;
    card.rank.device.clone_from(&device.info().name);
    card.rank.address = device.addr().unwrap_or(device.gid().gid.to_ip()).to_string();
    card.is_software = device.info().kind != DeviceKind::Adapter;
    check_size(series.bytes, device.port().mtu.bytes())?;
    // Ranks drift apart, and then many probe the same one.
    let ends = (
        Echo::start(&device, 16 * WINDOW, series.bytes)?,
        Mailbox::new(&device, 4 * WINDOW, series.bytes)?,
    );
    card.echo = ends.0.address.to_string();
    Ok(ends)
}

fn encode(trips: &Option<Trips>) -> String {
    let Some(Trips { sent, received, round_trip_ns }) = trips else { return "!".to_owned() };
    let times = round_trip_ns
        .iter()
        .flat_map(|times| [times.min, times.p10, times.p50, times.p90, times.p99, times.max]);
    times.fold(format!("{sent},{received}"), |text, time| format!("{text},{time}"))
}

fn decode(text: &str) -> Option<Trips> {
    let numbers =
        text.split(',').map(|number| number.parse().ok()).collect::<Option<Vec<u64>>>()?;
    let (&[sent, received], times) = numbers.split_first_chunk()?;
    Some(Trips {
        sent: sent as u32,
        received: received.min(sent) as u32,
        round_trip_ns: times.try_into().ok().map(Spread::from_array),
    })
}
