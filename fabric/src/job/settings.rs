//! A job's settings, from the builder and from the environment.

use super::Job;
use crate::launch::{self, SingleRank};
use crate::{Error, ErrorKind, Progress, Result};
use ferroce::{Device, Shortcuts};
use std::time::Duration;
use std::{env, fmt};

const DEFAULT_LANES: usize = 4;
const MAX_LANES: usize = 255;
const DEFAULT_FAILURE_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_FAILURE_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_FAILURE_TIMEOUT: Duration = Duration::from_secs(86_400);

/// Joins a job. A setting that is not given here comes from the `FERROCE_*` variable of the same
/// name, or else has a default. The ranks of a job may have different settings.
///
/// ```
/// use ferroce_fabric::{Job, Progress};
///
/// let job = Job::builder().endpoints(2).progress(Progress::Blocking).join()?;
/// assert_eq!((job.endpoints(), job.progress()), (2, Progress::Blocking));
/// job.finish()?;
/// # Ok::<(), ferroce_fabric::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct JobBuilder {
    device: Option<Device>,
    lanes: Option<usize>,
    endpoints: Option<usize>,
    progress: Option<Progress>,
    patience: Option<Duration>,
    timeout: Option<Duration>,
}

pub(super) struct Settings {
    pub(super) device: Device,
    pub(super) lanes: usize,
    pub(super) has_chosen_lanes: bool,
    pub(super) endpoints: usize,
    pub(super) progress: Progress,
    pub(super) failure_timeout: Duration,
    pub(super) call_timeout: Duration,
    pub(super) shortcuts: Shortcuts,
}

impl JobBuilder {
    /// The device to use. The default is the device that [`Device::open`] chooses.
    pub fn device(mut self, device: &Device) -> Self {
        self.device = Some(device.clone());
        self
    }

    /// This rank's budget of lanes, up to 255. A lane is one queue pair to each peer for which the
    /// lane is used. The default is 4, or one lane for each endpoint if that is more.
    pub fn lanes(mut self, lanes: usize) -> Self {
        self.lanes = Some(lanes);
        self
    }

    /// How many endpoints the lanes are divided among, by default 1. This setting has no variable.
    pub fn endpoints(mut self, endpoints: usize) -> Self {
        self.endpoints = Some(endpoints);
        self
    }

    /// Which thread drives the endpoints between calls. The default is [`Progress::Adaptive`].
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = Some(progress);
        self
    }

    /// How long a rank's process may be silent before the rank counts as dead, from 100 ms to a
    /// day. The default is 10 s. A rank that is busy computing still answers; a rank stopped in a
    /// debugger does not.
    pub fn patience(mut self, patience: Duration) -> Self {
        self.patience = Some(patience);
        self
    }

    /// How long any call of this rank may wait before the call fails with
    /// [`TimedOut`](ErrorKind::TimedOut). That includes joining and finishing. The default is no limit.
    /// [`Endpoint::within`](crate::Endpoint::within) gives some calls another deadline.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Joins the job of the launcher that started this process, and waits until every rank has
    /// joined. With no launcher, the job has one rank.
    pub fn join(self) -> Result<Job> {
        let launcher = launch::find().map_err(|error| error.during(super::JOIN))?;
        Job::new(self.resolve(), launcher.unwrap_or_else(|| Box::new(SingleRank::default())))
    }

    pub(super) fn resolve(self) -> Result<Settings> {
        let endpoints = self.endpoints.unwrap_or(1);
        let lanes = or_variable(self.lanes, "FERROCE_LANES", |text| {
            text.parse().map_err(|_| "use a whole number")
        })?;
        let has_chosen_lanes = lanes.is_some();
        let lanes = lanes.unwrap_or(endpoints.clamp(DEFAULT_LANES, MAX_LANES));
        let progress =
            or_variable(self.progress, "FERROCE_PROGRESS", str::parse)?.unwrap_or_default();
        let patience = or_variable(self.patience, "FERROCE_PATIENCE", parse_time)?;
        let timeout = or_variable(self.timeout, "FERROCE_TIMEOUT", parse_time)?;
        if timeout == Some(Duration::ZERO) {
            return Err(Error::invalid(
                "timeout is 0, so every wait would fail; leave it unset for no limit",
            ));
        }
        let patience = patience.unwrap_or(DEFAULT_FAILURE_TIMEOUT);
        if endpoints == 0 || !(1..=MAX_LANES).contains(&lanes) {
            let cause = format_args!(
                "lanes is {lanes} and endpoints {endpoints}; use 1 to {MAX_LANES} of each"
            );
            return Err(Error::invalid(cause));
        }
        if endpoints > lanes {
            let cause = format_args!(
                "{endpoints} endpoints need a lane each, and the budget is {lanes}; raise lanes or FERROCE_LANES, up to {MAX_LANES}"
            );
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        if !(MIN_FAILURE_TIMEOUT..=MAX_FAILURE_TIMEOUT).contains(&patience) {
            return Err(Error::invalid(format_args!("patience is {patience:?}; use 100ms to 24h")));
        }
        Ok(Settings {
            device: self.device.map_or_else(Device::open, Ok)?,
            lanes,
            has_chosen_lanes,
            endpoints,
            progress,
            failure_timeout: patience,
            call_timeout: timeout.unwrap_or(Duration::MAX),
            shortcuts: Shortcuts::from_env()?,
        })
    }
}

fn parse_time(text: &str) -> Result<Duration, &'static str> {
    humantime::parse_duration(&text.to_lowercase().replace(',', "."))
        .map_err(|_| "write a time with its unit, such as 30s or 5min")
}

/// The `given` value, or else that of the variable `name`. An empty variable counts as unset.
fn or_variable<T, E: fmt::Display>(
    given: Option<T>,
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    let text = env::var_os(name).unwrap_or_default().to_string_lossy().into_owned();
    if given.is_some() || text.trim().is_empty() {
        return Ok(given);
    }
    parse(text.trim())
        .map(Some)
        .map_err(|error| Error::invalid(format_args!("{name} is {text:?}: {error}")))
}
