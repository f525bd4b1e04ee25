//! A job's settings, from the builder and from the environment.

use super::Job;
use crate::launch::{self, Launcher, PmiServer, SingleRank};
use crate::{Error, ErrorKind, Progress, Result};
use ferroce::{Device, Shortcuts};
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fmt, panic, thread};

const DEFAULT_LANES: usize = 4;
const MAX_LANES: usize = 255;
const DEFAULT_FAILURE_TIMEOUT: Duration = Duration::from_secs(10);
const MIN_FAILURE_TIMEOUT: Duration = Duration::from_millis(100);
const MAX_FAILURE_TIMEOUT: Duration = Duration::from_secs(86_400);

/// Joins a job. A setting that is not given here comes from the `FERROCE_*` variable of the same
/// name, or else has a default. The ranks of a job may have different settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct JobBuilder {
    device: Option<Device>,
    lanes: Option<usize>,
    endpoints: Option<usize>,
    progress: Option<Progress>,
    patience: Option<Duration>,
}

pub(super) struct Settings {
    pub(super) device: Device,
    pub(super) lanes: usize,
    pub(super) has_chosen_lanes: bool,
    pub(super) endpoints: usize,
    pub(super) progress: Progress,
    pub(super) failure_timeout: Duration,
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

    /// Joins the job of the launcher that started this process, and waits until every rank has
    /// joined. With no launcher, the job has one rank.
    pub fn join(self) -> Result<Job> {
        let launcher = launch::find().map_err(|error| error.during(super::JOIN))?;
        Job::new(self.resolve(), launcher.unwrap_or_else(|| Box::new(SingleRank::default())))
    }

    /// Joins, calls `work`, and [finishes](Job::finish) if `work` succeeds. With no launcher, the
    /// job runs on `ranks` threads, each a rank of its own. Under a launcher, `ranks` is ignored.
    ///
    /// Returns the results of this process's ranks, or the first error.
    pub fn run<T: Send, E: From<Error> + Send>(
        self,
        ranks: usize,
        work: impl Fn(&Job) -> Result<T, E> + Sync,
    ) -> Result<Vec<T>, E> {
        let launchers = match launch::find().map_err(|error| error.during(super::JOIN))? {
            Some(launcher) => vec![launcher],
            None => PmiServer::new(ranks)?.clients()?,
        };
        // Record an error before its job is dropped. The drop fails the other ranks, whose errors
        // must not come first.
        let first = Mutex::new(None);
        let record_error = |error: E| _ = first.lock().unwrap().get_or_insert(error);
        let rank = |launcher: Box<dyn Launcher>| {
            let job = Job::new(self.clone().resolve(), launcher)
                .map_err(|error| record_error(error.into()))
                .ok()?;
            let result = work(&job).map_err(record_error).ok()?;
            job.finish().map_err(|error| record_error(error.into())).ok().map(|()| result)
        };
        let results = thread::scope(|scope| {
            let mut launchers = launchers.into_iter();
            let own = launchers.next().expect("a job has a rank");
            let others: Vec<_> = launchers.map(|launcher| scope.spawn(|| rank(launcher))).collect();
            let own = rank(own);
            let others = others
                .into_iter()
                .map(|other| other.join().unwrap_or_else(|panic| panic::resume_unwind(panic)));
            [own].into_iter().chain(others).flatten().collect()
        });
        first.into_inner().unwrap().map_or(Ok(results), Err)
    }

    fn resolve(self) -> Result<Settings> {
        let endpoints = self.endpoints.unwrap_or(1);
        let lanes = or_variable(self.lanes, "FERROCE_LANES", |text| {
            text.parse().map_err(|_| "use a whole number")
        })?;
        let has_chosen_lanes = lanes.is_some();
        let lanes = lanes.unwrap_or(endpoints.clamp(DEFAULT_LANES, MAX_LANES));
        let progress =
            or_variable(self.progress, "FERROCE_PROGRESS", str::parse)?.unwrap_or_default();
        let patience = or_variable(self.patience, "FERROCE_PATIENCE", |text| {
            humantime::parse_duration(&text.to_lowercase().replace(',', "."))
                .map_err(|_| "write a time with its unit, such as 30s or 5min")
        })?;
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
            shortcuts: Shortcuts::from_env()?,
        })
    }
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
