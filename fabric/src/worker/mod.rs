//! A worker: an engine and the locks through which the program's thread, the progress thread and
//! the control thread share that engine.

mod progress_thread;
mod spin;
mod wait;

pub(crate) use progress_thread::run_progress_thread;

use crate::control::{Control, ControlEvent};
use crate::engine::{CHUNK_BYTES, Command, Engine, Waker};
use crate::job_info::JobInfo;
use crate::{Error, Result};
use crossbeam_utils::CachePadded;
use crossbeam_utils::atomic::AtomicCell;
use ferroce::CompletionChannel;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

pub(crate) struct Worker {
    pub(crate) engine: CachePadded<Mutex<Engine>>,
    /// The CQ's channel, locked by the thread that sleeps on it. Lock order: `engine`, then
    /// `channel`.
    pub(crate) channel: Mutex<CompletionChannel>,
    /// Whether the program has made a call since the progress thread last cleared this flag.
    pub(crate) is_program_active: AtomicBool,
    /// Whether an [`Endpoint`](crate::Endpoint) handle for this worker exists.
    pub(crate) is_taken: AtomicBool,
    /// If the latest collective call has failed: whether its error follows from another rank's.
    pub(crate) has_followed: AtomicCell<Option<bool>>,
    pub(crate) waker: Arc<Waker>,
    pub(crate) job: Arc<JobInfo>,
    /// The longest transfer that uses only one lane.
    pub(crate) longest_unstriped: usize,
    /// The bytes that the endpoint's earlier handles have moved in mapped windows.
    pub(crate) mapped_bytes: AtomicU64,
}

impl Worker {
    pub(crate) fn new(index: usize, lanes: usize, control: &Arc<Control>) -> Result<Arc<Self>> {
        let channel = control.job.pd.device().completion_channel()?;
        let engine = Engine::new(index, lanes, control, &channel)?;
        let waker = engine.waker.clone();
        Ok(Arc::new(Self {
            engine: Mutex::new(engine).into(),
            channel: channel.into(),
            is_program_active: false.into(),
            is_taken: false.into(),
            has_followed: None.into(),
            waker,
            job: control.job.clone(),
            longest_unstriped: if lanes > 1 { CHUNK_BYTES } else { usize::MAX },
            mapped_bytes: 0.into(),
        }))
    }

    /// Runs a command now if the engine is free, or else has the engine's holder run it. This never
    /// waits for the engine, so a handler or a destructor may call it.
    pub(crate) fn submit(&self, command: Command) {
        self.waker.push(command);
        if self.engine.try_lock().map_or(true, |mut engine| engine.run_commands()) {
            self.waker.wake();
        }
    }

    /// Fails the engine's operations and closes its connections. If another thread holds the
    /// engine, that thread does so.
    pub(crate) fn end(&self) {
        self.submit(Command::End(Error::ended()));
        self.step_if_free();
        // A call may have ended the engine while the progress thread slept.
        self.waker.wake();
    }

    pub(crate) fn note_collective_error(&self, error: &Error) {
        self.has_followed.store(Some(error.follows_another_rank(self.job.rank)));
    }

    pub(crate) fn step_if_free(&self) {
        _ = self.engine.try_lock().map(|mut engine| engine.step());
    }

    /// Locks the engine for a call of the program. The progress thread yields after its current
    /// step.
    #[inline(always)]
    pub(crate) fn lock(&self) -> WorkerGuard<'_> {
        self.is_program_active.store(true, Relaxed);
        let engine = self.engine.lock().expect("the fabric has panicked");
        WorkerGuard { engine, worker: self, first_wait: None }
    }
}

/// Passes an event of the control thread to the workers that the event concerns.
pub(crate) fn deliver(workers: &[Arc<Worker>], event: &ControlEvent) {
    for (index, worker) in workers.iter().enumerate() {
        match *event {
            ControlEvent::Hello(_, hello) if usize::from(hello.to_endpoint) != index => {}
            ControlEvent::Hello(rank, hello) => worker.submit(Command::Hello(rank, hello)),
            ControlEvent::Notice(_, notice) if usize::from(notice.endpoint) != index => {}
            ControlEvent::Notice(rank, notice) => worker.submit(Command::Notice(rank, notice)),
            ControlEvent::Failed(rank, cause) => worker.submit(Command::Failed(rank, cause)),
            ControlEvent::Fatal(ref error) => worker.submit(Command::Fatal(error.clone())),
        }
    }
}

/// The program's lock on an engine. Every wait of a call goes through this guard.
pub(crate) struct WorkerGuard<'a> {
    engine: MutexGuard<'a, Engine>,
    pub(crate) worker: &'a Worker,
    /// When a wait of the call first read the clock.
    first_wait: Option<Instant>,
}

impl Deref for WorkerGuard<'_> {
    type Target = Engine;

    #[inline(always)]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl DerefMut for WorkerGuard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.engine
    }
}
