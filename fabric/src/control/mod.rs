//! The control plane: one thread in each rank, which sets up connections and detects failures. The
//! thread sleeps between ticks, runs in every mode of progress, and moves no data.
//!
//! The messages are datagrams of a UD queue pair or, if some rank's device has no UD, of a UDP socket.

mod liveness;
mod message;
mod notice;
mod queue_pair;
mod resolver;
mod socket;

pub(crate) use message::{ControlMessage, FailureCause, Hello};
pub(crate) use notice::{Notice, NoticeKind};
pub(crate) use queue_pair::ControlQueues;
pub(crate) use socket::ControlSocket;

use crate::job_info::JobInfo;
use crate::{Error, Result};
use liveness::{Liveness, MAX_MISSED_PINGS};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

/// Carries datagrams between ranks. A datagram that cannot be sent counts as lost, and the protocols
/// repeat lost messages.
pub(crate) trait ControlLink: Send + Sync {
    /// Fails if no datagram could reach `rank`.
    fn check(&self, rank: usize) -> Result<()>;
    /// Never waits for the network.
    fn send(&self, rank: usize, datagram: Vec<u8>);
    /// Whether every datagram has left.
    fn is_idle(&self) -> bool;
    /// Waits up to `timeout` for datagrams, and returns those that have arrived.
    fn receive(&self, timeout: Duration) -> Result<Vec<Vec<u8>>>;
    /// Ends the present or the next wait of `receive`, which may then fail.
    fn close(&self);
}

/// What the control thread tells this rank's endpoints.
pub(crate) enum ControlEvent {
    /// An endpoint of the given rank is making a connection.
    Hello(usize, Hello),
    /// The given rank has failed. It may be this rank.
    Failed(usize, FailureCause),
    /// The given rank tells of a collective call.
    Notice(usize, Notice),
    /// The control thread's own queues have failed.
    Fatal(Error),
}

pub(crate) struct Control {
    pub(crate) job: Arc<JobInfo>,
    link: Box<dyn ControlLink>,
    /// Only the link's locks are taken while this one is held. An engine takes it only to send a hello
    /// or a notice, or to report a failure.
    liveness: Mutex<Liveness>,
    is_closed: AtomicBool,
}

impl Control {
    pub(crate) fn new(job: Arc<JobInfo>, link: Box<dyn ControlLink>) -> Arc<Self> {
        let liveness = Liveness::new(job.rank, job.size()).into();
        Arc::new(Self { job, link, liveness, is_closed: false.into() })
    }

    /// Runs `work` under the lock, and then sends the messages that `work` has queued.
    fn with<R>(&self, work: impl FnOnce(&mut Liveness) -> R) -> R {
        let mut liveness = self.liveness.lock().unwrap();
        let result = work(&mut liveness);
        liveness
            .outgoing
            .drain(..)
            .for_each(|(to, message)| self.link.send(to, message.encode(self.job.rank)));
        result
    }

    pub(crate) fn send_hello(&self, rank: usize, hello: Hello) {
        self.with(|liveness| liveness.outgoing.push_back((rank, ControlMessage::Hello(hello))));
    }

    pub(crate) fn send_notice(&self, rank: usize, notice: Notice) {
        self.with(|liveness| liveness.send_notice(rank, notice));
    }

    pub(crate) fn report_failure(&self, rank: usize, cause: FailureCause) {
        self.with(|liveness| liveness.report_failure(rank, cause));
    }

    pub(crate) fn failed(&self) -> Vec<usize> {
        self.with(|liveness| liveness.failed())
    }

    /// Announces that this rank is leaving, and waits up to 100 ms for the announcement to be sent.
    pub(crate) fn leave(&self) {
        self.with(Liveness::leave);
        (0..100)
            .take_while(|_| !self.link.is_idle())
            .for_each(|_| thread::sleep(Duration::from_millis(1)));
    }

    /// Makes [`Self::run`] return.
    pub(crate) fn close(&self) {
        self.is_closed.store(true, SeqCst);
        self.link.close();
    }

    /// The body of the control thread.
    pub(crate) fn run(&self, deliver: impl Fn(ControlEvent)) {
        let mut next_tick = Instant::now();
        loop {
            let datagrams =
                match self.link.receive(next_tick.saturating_duration_since(Instant::now())) {
                    _ if self.is_closed.load(SeqCst) => return,
                    Ok(datagrams) => datagrams,
                    // The other ranks will notice that this rank has stopped answering.
                    Err(error) => return deliver(ControlEvent::Fatal(error)),
                };
            for (from, message) in
                datagrams.iter().filter_map(|bytes| ControlMessage::decode(bytes, self.job.size()))
            {
                self.with(|liveness| liveness.on_message(from, message));
                match message {
                    ControlMessage::Hello(hello) => deliver(ControlEvent::Hello(from, hello)),
                    ControlMessage::Notice(notice) => deliver(ControlEvent::Notice(from, notice)),
                    _ => {}
                }
            }
            if Instant::now() >= next_tick {
                self.with(Liveness::tick);
                next_tick = Instant::now() + self.job.failure_timeout / MAX_MISSED_PINGS;
            }
            for (rank, cause) in self.with(|liveness| std::mem::take(&mut liveness.new_failures)) {
                deliver(ControlEvent::Failed(rank, cause));
            }
        }
    }
}
