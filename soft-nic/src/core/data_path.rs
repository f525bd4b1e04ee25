//! The interface between the core and the paths that move its requests.
//!
//! Each path has a [`Requester`] and a [`Responder`]. The core is generic over one [`DataPath`], which
//! chooses a path for each QP, so every call is dispatched statically.

use super::address::Address;
use super::cq::Cq;
use super::fast_path::Chain;
use super::key_user::KeyUser;
use super::keys::Withdrawn;
use super::nic::Nic;
use super::outstanding::Outstanding;
use super::qp::Qp;
use super::target::Target;
use super::wqe::Wqe;
use crate::shm::receive_ring::{ReceiveRing, Shape};
use crate::wc_error::{Cause, WcError};
use ferroce_driver::{Psn, QpAttributes, QpState, Result, Transport};
use std::sync::Arc;
use std::time::Duration;

/// The thread that is making progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Caller {
    /// A thread of the program, in a post or a poll.
    Program,
    /// A thread of the program that is about to sleep.
    Sleeper,
    /// A thread of the program, in a call that needs every message delivered that has arrived.
    Control,
    ProgressThread,
}

/// What became of a request that a path was asked to start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// The request has succeeded. This is possible only while no other request is in flight.
    Done,
    /// The path has taken the request, and will complete it in [`Requester::progress`].
    InFlight,
    /// The request must be started again later. No request behind it may start first.
    Wait(Wait),
    /// The request fails. If others are in flight, it is started again once they have completed.
    Fail(WcError),
}

/// What a request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Wait {
    /// For the peer to answer the requests in flight, or to make room. A peer that is stopped has no
    /// deadline, because a real adapter would answer for it.
    Replies,
    /// For something at the peer that ends by itself, and wakes nobody.
    Busy,
    /// For the next turn of the send queue, because this turn has held its thread for long enough.
    NextTurn,
    /// For peers to finish their accesses through a window's old key.
    Revocation,
    /// For a stalled device to resume. Its timers stand still too.
    Device,
    /// For a receive. The value is the peer's `min_rnr_timer`.
    Rnr(u8),
    /// For the peer to appear, within the retry budget.
    Peer(Cause),
}

/// What became of the requests in flight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Something has moved, so there may be more to do at once.
    Advanced,
    /// The requests stay in flight, and the send queue keeps time for them.
    Stalled(Wait),
    /// The requests stay in flight, and the path's own next timer is due after this long.
    Timer(Duration),
    /// The requests stay in flight, and the path will resume the send queue when it has to.
    Parked,
    /// The peer has discarded the requests. They must be started again after the wait.
    Discarded(Wait),
    /// The path has taken the requests back from the peer. They must be started again at once.
    Withdrawn,
    /// The oldest request fails.
    Failed(WcError),
}

/// The sending half of a path. It lives under the lock of its QP's send queue.
pub(crate) trait Requester<P: DataPath> {
    /// Follows a `modify_qp`. `attributes` has the `changes` merged in.
    fn configure(&mut self, attributes: &QpAttributes, changes: &QpAttributes);

    fn next_psn(&self) -> Psn;

    /// Starts the request that follows those in flight. `keys` are this process's own.
    fn start(&mut self, qp: &Qp<P>, wqe: Wqe<'_>, keys: &KeyUser) -> Step;

    /// Carries out the first requests of a post, for as long as they succeed at once.
    #[inline(always)]
    fn post_at_once(&mut self, _qp: &Qp<P>, _chain: &mut Chain<'_, '_, P>) {}

    /// Puts the first requests of a post in flight, behind others that [advance alone](Self::advances_alone).
    fn post_behind(&mut self, _qp: &Qp<P>, _chain: &mut Chain<'_, '_, P>) {}

    /// Advances the requests in flight, of which there is at least one, and completes those that
    /// have succeeded. `is_awaited` says that the send queue can do nothing else until they complete.
    fn progress(
        &mut self,
        qp: &Qp<P>,
        outstanding: &mut Outstanding<P>,
        is_awaited: bool,
        caller: Caller,
    ) -> Progress;

    /// Tells the peer about the requests that were started. It comes before their CQEs are visible,
    /// and before the send queue's lock is released.
    fn end_batch(&mut self, qp: &Qp<P>);

    /// Whether the requests in flight reach the peer, and are carried out, with no call of `progress`.
    fn advances_alone(&self) -> bool {
        false
    }

    /// Whether a part of the oldest request has been carried out. That request counts as started.
    fn is_midway(&self) -> bool {
        false
    }

    /// For a request that has found no receive: whether the path can see that the peer has one by now.
    fn sees_receive(&mut self, _qp: &Qp<P>) -> bool {
        false
    }

    /// Whether the peer has answered a request in flight, and `progress` has yet to read the answer.
    fn has_replies(&self) -> bool {
        false
    }

    /// Forgets the requests in flight.
    fn abort(&mut self, qp: &Qp<P>);

    /// Whether the peer's process is there and is not stopped, so that its silence is a failure.
    fn peer_should_answer(&self, _qp: &Qp<P>) -> bool {
        false
    }
}

/// The work that a responder has left after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Served {
    All,
    /// The responder waits for something that wakes nobody, and wants another turn soon.
    Later,
    More,
}

impl Served {
    pub(crate) const RECHECK: Duration = Duration::from_millis(1);

    /// How soon the responder needs its next turn.
    pub(super) fn timeout(self) -> Option<Duration> {
        match self {
            Self::All => None,
            Self::Later => Some(Self::RECHECK),
            Self::More => Some(Duration::ZERO),
        }
    }
}

/// The receiving half of a path. It lives under the lock of its QP's receive CQ, and carries requests
/// out through a [`Target`]. The defaults suit a path that pushes requests to its responder.
pub(crate) trait Responder<P: DataPath>: Sized {
    /// Follows a `modify_qp`.
    fn configure(&mut self, _changes: &QpAttributes) {}

    fn next_psn(&self) -> Option<Psn>;

    /// Whether `serve` would find a message. Every poll may ask, so the answer must be cheap.
    fn has_message(&self) -> bool {
        false
    }

    /// Takes the messages that wait, while the QP is in a working state.
    fn serve(&mut self, _target: &mut Target<'_, '_, P>, _caller: Caller) -> Served {
        Served::All
    }

    /// For the error state. Returns [`Served::All`] once the peer can no longer fill a receive, so
    /// that the receives can be flushed.
    fn stop(&mut self, _target: &mut Target<'_, '_, P>) -> Served {
        Served::All
    }

    /// Ends the connection, for the reset state.
    fn reset(self, _target: &mut Target<'_, '_, P>) {}
}

/// All the paths of a process: their state, and the choice between them.
pub(crate) trait DataPath: Sized + Send + Sync + 'static {
    /// What the paths keep for each open device, QP, CQ and address handle.
    type Device: Send + Sync;
    type Qp: Send + Sync;
    type Cq: Default + Send + Sync;
    type Address: Send + Sync;
    /// What `prepare` hands to `connect`.
    type Plan;
    type Requester: Requester<Self> + Send;
    type Responder: Responder<Self> + Default + Send;

    /// `receives` is the shape of the QP's own receive queue, if the QP has no SRQ.
    fn new_qp(nic: &Nic<Self>, transport: Transport, receives: Option<Shape>) -> Result<Self::Qp>;

    /// Comes before a new QP is shown to peers.
    fn register(qp: &Qp<Self>);

    fn new_requester(transport: Transport) -> Self::Requester;

    /// Does the part of a step between working states that can fail. It changes nothing visible.
    fn prepare(
        qp: &Qp<Self>,
        operation: &'static str,
        to: QpState,
        changes: &QpAttributes,
    ) -> Result<Self::Plan>;

    /// Finishes that step, once the QP is in its new state.
    fn connect(qp: &Arc<Qp<Self>>, plan: Self::Plan, attributes: &QpAttributes);

    /// Keeps the peer from starting any further access. It may be called under any lock.
    fn refuse_peer(qp: &Qp<Self>);

    /// Shuts the peer out while the QP's device is cut off, and lets the peer in again afterwards.
    fn follow_condition(qp: &Qp<Self>);

    /// Waits for the accesses that the peer has started. Says whether none can land any more.
    fn wait_for_peer(qp: &Qp<Self>) -> bool;

    /// Acknowledges all that the QP has carried out, now that it has left its working states.
    fn acknowledge_all(qp: &Arc<Qp<Self>>);

    /// Forgets the connection of a QP that has entered the reset state.
    fn disconnect(qp: &Qp<Self>);

    /// Lets go of a QP that has been destroyed.
    fn forget(qp: &Arc<Qp<Self>>);

    /// Comes first in a post, before the send queue's lock and a `SeqCst` fence.
    fn before_post(qp: &Qp<Self>);

    /// Shows the peer `count` new receives of `ring`, from the sequence number `first` on.
    fn publish_receives(qp: &Qp<Self>, ring: &ReceiveRing, first: u32, count: u32);

    /// As [`Requester::start`], for a datagram, whose path depends on its destination.
    fn start_datagram(
        requester: &mut Self::Requester,
        qp: &Qp<Self>,
        wqe: Wqe<'_>,
        destination: (&Address<Self>, u32),
    ) -> Step;

    /// Delivers or drops every datagram whose send has completed. Call it under no lock.
    fn deliver_datagrams(nic: &Nic<Self>);

    /// Takes in the traffic that comes to the whole process, before a poll of `cq` takes the CQ's
    /// lock. Says whether the poll should also drive the CQ's stalled send queues.
    fn poll(cq: &Cq<Self>, caller: Caller) -> bool;

    /// Whether no peer is using a window's withdrawn key. It never waits for a peer. `qp` is the only
    /// QP through which the key could be used, if there is one.
    fn is_key_unused(nic: &Nic<Self>, key: &Withdrawn, qp: Option<&Qp<Self>>) -> bool;
}
