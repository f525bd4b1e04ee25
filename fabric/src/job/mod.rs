//! A rank's membership of a job, from joining to finishing.

mod join_record;
mod run;
mod settings;

pub use settings::JobBuilder;

use crate::collective_call::{Collective, Signature};
use crate::control::{Control, ControlLink, ControlQueues, ControlSocket};
use crate::engine::Awaited;
use crate::job_info::JobInfo;
use crate::launch::{Launcher, TimedLauncher};
use crate::worker::{self, Worker};
use crate::{Address, Array, Element, Endpoint, Error, ErrorKind, Group, Progress, Result};
use ferroce::{Access, Capabilities, Device, ProtectionDomain};
use settings::Settings;
use std::fmt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

const JOIN: &str = "join the job";
/// The size of a job is limited because every rank reads the join record of every other.
const TOO_MANY_RANKS: usize = (1 << 16) + 1;
const FINISH: &str = "finish the job";

/// One rank's handle to a job. Threads may share the handle.
///
/// Every rank ends with [`finish`](Self::finish). Dropping the job instead leaves at once, which
/// the other ranks see as a failure.
///
/// ```
/// use ferroce_fabric::{Job, Op};
///
/// // With no launcher, this process is the job's only rank.
/// let job = Job::join()?;
/// let mut ranks = [1u64];
/// job.endpoint(0)?.allreduce(&mut ranks, Op::Sum)?;
/// assert_eq!(ranks, [job.size() as u64]);
/// job.finish()?;
/// # Ok::<(), ferroce_fabric::Error>(())
/// ```
pub struct Job {
    control: Arc<Control>,
    workers: Arc<[Arc<Worker>]>,
    launcher: Mutex<Box<dyn Launcher>>,
    threads: Vec<JoinHandle<()>>,
    is_finished: bool,
}

impl Job {
    /// [Joins](JobBuilder::join) with the default settings.
    pub fn join() -> Result<Self> {
        Self::builder().join()
    }

    /// Starts choosing settings.
    pub fn builder() -> JobBuilder {
        JobBuilder::default()
    }

    fn new(settings: Result<Settings>, launcher: Box<dyn Launcher>) -> Result<Self> {
        Self::start(settings, launcher).map_err(|error| error.during(JOIN))
    }

    fn start(settings: Result<Settings>, mut launcher: Box<dyn Launcher>) -> Result<Self> {
        static JOBS: AtomicU64 = AtomicU64::new(0);
        if let (_, size @ TOO_MANY_RANKS..) = launcher.place() {
            let cause =
                format_args!("it has {size} ranks, above the limit of {}", TOO_MANY_RANKS - 1);
            return Err(Error::new(ErrorKind::LimitExceeded, cause));
        }
        if let Ok(settings) = &settings {
            launcher = TimedLauncher::wrap(launcher, settings.call_timeout);
        }
        let opened = settings.and_then(|settings| Ok((open(&settings.device)?, settings)));
        let texts = launcher.trade(
            "ferroce",
            &match &opened {
                Ok(((_, queues), settings)) => {
                    join_record::encode(settings, queues.as_ref().map(ControlQueues::address))
                }
                Err(error) => join_record::encode_failure(error),
            },
        );
        let ((pd, queues), settings) = opened?;
        let Settings {
            device,
            lanes,
            has_chosen_lanes,
            endpoints,
            progress,
            failure_timeout,
            call_timeout,
            shortcuts,
        } = settings;
        let (ranks, shared_id) = join_record::decode_all(&texts?, &device)?;
        let (rank, id) = (launcher.place().0, JOBS.fetch_add(1, Relaxed));
        let link = match (queues, ranks.iter().map(|peer| peer.address).collect::<Option<Vec<_>>>())
        {
            (Some(queues), Some(addresses)) => queues.join(addresses),
            _ => join_by_socket(&device, &mut *launcher)?,
        };
        // Check one peer's address now, so that an unreachable peer fails the join with a reason.
        let reached = link.check((rank + 1) % ranks.len());
        let job = JobInfo {
            rank,
            ranks,
            id,
            shared_id,
            pd,
            progress,
            failure_timeout,
            call_timeout,
            shortcuts,
            has_chosen_lanes,
        };
        let control = Control::new(Arc::new(job), link);
        let worker =
            |index| Worker::new(index, (lanes + endpoints - 1 - index) / endpoints, &control);
        let workers = reached.and_then(|_| (0..endpoints).map(worker).collect());
        // Pings start only after this barrier, so a rank that is slow to read the records is not
        // taken for dead.
        let answers = launcher.trade(
            "ferroce-ready",
            &workers.as_ref().map_or_else(join_record::encode_failure, |_| "ready".to_owned()),
        );
        let workers = workers?;
        answers?
            .iter()
            .enumerate()
            .try_for_each(|(rank, answer)| join_record::check(rank, answer))?;

        let mut this = Self {
            control,
            workers,
            launcher: launcher.into(),
            threads: Vec::new(),
            is_finished: false,
        };
        let (control, workers) = (this.control.clone(), this.workers.clone());
        this.spawn("ferroce-control", move || {
            control.run(|event| worker::deliver(&workers, &event))
        })?;
        if progress != Progress::Manual {
            this.spawn_progress_threads(progress)?;
        }
        Ok(this)
    }

    fn spawn_progress_threads(&mut self, mode: Progress) -> Result<()> {
        self.workers.clone().iter().cloned().try_for_each(|worker| {
            self.spawn("ferroce-progress", move || worker::run_progress_thread(&worker, mode))
        })
    }

    fn spawn(&mut self, name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name.to_owned()).spawn(work);
        self.threads.push(thread.map_err(Error::no_thread)?);
        Ok(())
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.control.job.rank
    }

    /// The number of ranks, including those that have failed.
    pub fn size(&self) -> usize {
        self.control.job.size()
    }

    /// The mode of progress.
    pub fn progress(&self) -> Progress {
        self.control.job.progress
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.control.job.pd.device()
    }

    /// How many endpoints this rank has.
    pub fn endpoints(&self) -> usize {
        self.workers.len()
    }

    /// The ranks that are known to have failed.
    pub fn failed_ranks(&self) -> Vec<usize> {
        self.control.failed()
    }

    /// Takes the handle to an endpoint. Each endpoint has only one handle at a time.
    pub fn endpoint(&self, index: usize) -> Result<Endpoint> {
        let refuse = |error: Error| error.during("take the endpoint");
        let worker = self.workers.get(index).ok_or_else(|| {
            let count = self.endpoints();
            let cause = format_args!("there is no endpoint {index}: the lanes are divided among {count}; ask the builder for more endpoints");
            refuse(Error::new(ErrorKind::LimitExceeded, cause))
        })?;
        if worker.is_taken.swap(true, Acquire) {
            return Err(refuse(Error::invalid(format_args!(
                "endpoint {index} is in use; drop it first"
            ))));
        }
        let address = Address { rank: self.rank(), endpoint: index };
        Ok(Endpoint::new(&self.workers, address))
    }

    /// The group of `ranks`, in that order. The call involves no other rank: each member makes the
    /// group from the same list. [`Endpoint::among`] has the group's collectives.
    pub fn group(&self, ranks: impl IntoIterator<Item = usize>) -> Result<Group> {
        Group::new(&self.control.job, ranks.into_iter().collect())
            .map_err(|error| error.during("make the group"))
    }

    /// Allocates `len` zeroed elements, which operations use with no copy.
    pub fn array<T: Element>(&self, len: usize) -> Result<Array<T>> {
        // The receiver of a large message reads the sender's array.
        Array::allocate(&self.control.job, len, Access::REMOTE_READ)
            .map_err(|error| error.during("allocate the array"))
    }

    /// Completes this rank's operations and releases its locks, and then serves the other ranks
    /// until all have called `finish`. Receives, large sends and deferred sends that are not
    /// matched by then are dropped. If other threads are inside calls of this job, `finish` first
    /// waits for those calls.
    ///
    /// # Errors
    /// If a rank has failed, or if an operation has failed and that failure has not been reported.
    pub fn finish(mut self) -> Result<()> {
        self.finish_in_place()
    }

    fn finish_in_place(&mut self) -> Result<()> {
        if self.progress() == Progress::Manual && self.endpoints() > 1 {
            // This thread can drive only one endpoint at a time, and that endpoint may depend on
            // another.
            self.spawn_progress_threads(Progress::Adaptive)?;
        }
        let mut unreported = None;
        for worker in self.workers.iter() {
            let mut guard = worker.lock();
            guard.operations.release_newest();
            let waited = guard.wait(Awaited::Quiescence, |engine| engine.operations.is_quiescent());
            waited.map_err(|error| error.during(FINISH))?;
            while !guard.held_locks.is_empty() {
                guard.unlock(0).map_err(|error| error.during(FINISH))?;
            }
            unreported = unreported.or(guard.operations.take_failure());
        }
        let signature = Signature::of(Collective::Finish);
        self.workers[0].lock().collective(None, signature, |call| call.barrier())?;
        // A rank that has passed the barrier must stay until all have, because its last ACK may
        // have been lost.
        let launcher = self.launcher.get_mut().unwrap();
        launcher
            .barrier()
            .and_then(|()| launcher.finalize())
            .map_err(|error| error.during(FINISH))?;
        self.is_finished = true;
        unreported.map_or(Ok(()), Err)
    }
}

fn open(device: &Device) -> Result<(ProtectionDomain, Option<ControlQueues>)> {
    let needed = Capabilities::CONNECT_BY_ADDRESS | Capabilities::REMOTE_COMPLETION;
    if let Some((lacking, _)) = (needed - device.info().capabilities).iter_names().next() {
        let cause = format_args!(
            "{} lacks {lacking}; use an InfiniBand, RoCE or Omni-Path adapter, or soft0",
            device.info().name
        );
        return Err(Error::new(ErrorKind::Device, cause));
    }
    let pd = device.protection_domain()?;
    let queues =
        device.info().capabilities.contains(Capabilities::UD).then(|| ControlQueues::open(&pd));
    Ok((pd, queues.transpose()?))
}

/// Sets up the control plane of a job in which some rank's device has no UD.
fn join_by_socket(device: &Device, launcher: &mut dyn Launcher) -> Result<Box<dyn ControlLink>> {
    let socket = ControlSocket::bind(device);
    let record = socket.as_ref().map_or_else(join_record::encode_failure, ControlSocket::record);
    let (records, socket) = (launcher.trade("ferroce-socket", &record), socket?);
    let records = records?;
    records.iter().enumerate().try_for_each(|(rank, record)| join_record::check(rank, record))?;
    socket.join(&records)
}

impl Drop for Job {
    fn drop(&mut self) {
        if !self.is_finished {
            self.control.leave();
        }
        self.control.close();
        for worker in self.workers.iter() {
            worker.end();
        }
        for thread in self.threads.drain(..) {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Job(rank {} of {})", self.rank(), self.size())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct HugeJob;

    impl Launcher for HugeJob {
        fn place(&self) -> (usize, usize) {
            (0, 65_537)
        }

        fn put(&mut self, _: &str, _: &str) -> Result<()> {
            unreachable!("it is refused first")
        }

        fn barrier(&mut self) -> Result<()> {
            unreachable!("it is refused first")
        }

        fn get(&mut self, _: &str, _: usize) -> Result<String> {
            unreachable!("it is refused first")
        }

        fn finalize(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn too_many_ranks_are_refused_before_any_address_is_exchanged() {
        let error = Job::new(Err(Error::invalid("unused")), Box::new(HugeJob)).unwrap_err();
        assert!(error.to_string().contains("65537 ranks, above the limit of 65536"), "{error}");
    }
}
