//! Round trips to a partner, or between all the ranks of a job.

mod job;
mod outliers;

pub use crate::partner::echo::{MIN_PROBE_BYTES, Series};
pub use job::{Job, Matrix, Rank};

use crate::Finding;
use crate::partner::Partner;
use crate::partner::echo::{Echoes, ProbeQp, WINDOW};
use anyhow::{Result, ensure};
use serde::Serialize;

/// The outcome of a series of probes.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Trips {
    pub sent: u32,
    pub received: u32,
    /// The times of the probes that came back, if any did.
    pub round_trip_ns: Option<Percentiles>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub min: u64,
    pub p10: u64,
    pub p50: u64,
    pub p90: u64,
    pub p99: u64,
    pub max: u64,
}

impl Percentiles {
    fn from_array([min, p10, p50, p90, p99, max]: [u64; 6]) -> Self {
        Self { min, p10, p50, p90, p99, max }
    }
}

impl From<Echoes> for Trips {
    fn from(Echoes { sent, mut round_trips }: Echoes) -> Self {
        round_trips.sort_unstable();
        let count = round_trips.len();
        let percentile = |percent: usize| {
            round_trips[(count * percent).div_ceil(100).max(1) - 1].as_nanos() as u64
        };
        let round_trip_ns =
            (count > 0).then(|| Percentiles::from_array([0, 10, 50, 90, 99, 100].map(percentile)));
        Self { sent, received: count as u32, round_trip_ns }
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub host: String,
    pub address: String,
    pub device: String,
    pub bytes: usize,
    #[serde(flatten)]
    pub trips: Trips,
    /// The fraction of the probes that did not come back.
    pub loss: f64,
    pub findings: Vec<Finding>,
}

fn check_size(bytes: usize, mtu: u32) -> Result<()> {
    ensure!(
        bytes <= mtu as usize,
        "a probe is one datagram, which holds at most {mtu} bytes on this path"
    );
    Ok(())
}

pub fn ping(partner: &mut Partner, series: Series, on_probe: impl FnMut()) -> Result<Report> {
    let trips = Trips::from(match &partner.info.echo {
        Some(echo) => {
            check_size(series.bytes, partner.info.mtu.min(partner.device.port().mtu.bytes()))?;
            let mut probe_qp = ProbeQp::new(&partner.device, 4 * WINDOW, series.bytes)?;
            probe_qp.probe(&probe_qp.destination(&echo.parse()?)?, series, on_probe)?
        }
        None => partner.connect()?.probe(series, on_probe)?,
    });
    let (host, address, lost) =
        (partner.info.host.clone(), partner.info.gid.clone(), trips.sent - trips.received);
    let finding = (lost > 0).then(|| {
        let code = if trips.received == 0 { "no-answer" } else { "loss" };
        let cause = format_args!("{lost} of {} probes have not come back", trips.sent);
        Finding::fault(code, format_args!("the path to {host} at {address}"), cause, "run `ferroce doctor` with the same host, to see in which direction and at which sizes packets are lost")
    });
    let (device, loss) =
        (partner.device.info().name.clone(), f64::from(lost) / f64::from(trips.sent));
    Ok(Report {
        host,
        address,
        device,
        bytes: series.bytes,
        trips,
        loss,
        findings: finding.into_iter().collect(),
    })
}
