//! The closed sets of requesters and responders. Each call goes to the path that the QP has chosen.

use super::datagram::DatagramRequester;
use super::packet::requester::PacketRequester;
use super::packet::responder::PacketResponder;
use super::shm::requester::ShmRequester;
use super::shm::responder::ShmResponder;
use super::{Chain, Outstanding, Paths, Qp, Target};
use crate::core::data_path::{Caller, Progress, Requester, Responder, Served, Step};
use crate::core::key_user::KeyUser;
use crate::core::wqe::Wqe;
use ferroce_driver::{Psn, QpAttributes};

#[expect(clippy::large_enum_variant, reason = "the hot path should follow no pointer")]
#[repr(u8)]
pub(crate) enum AnyRequester {
    Shm(ShmRequester),
    Packet(Box<PacketRequester>),
    Datagram(DatagramRequester),
}

macro_rules! on_requester {
    ($any:expr, $one:ident => $call:expr) => {
        match $any {
            AnyRequester::Shm($one) => $call,
            AnyRequester::Packet($one) => $call,
            AnyRequester::Datagram($one) => $call,
        }
    };
}

impl Requester<Paths> for AnyRequester {
    fn configure(&mut self, attributes: &QpAttributes, changes: &QpAttributes) {
        on_requester!(self, one => one.configure(attributes, changes))
    }

    fn next_psn(&self) -> Psn {
        on_requester!(self, one => one.next_psn())
    }

    #[inline(always)]
    fn start(&mut self, qp: &Qp, wqe: Wqe<'_>, keys: &KeyUser) -> Step {
        on_requester!(self, one => one.start(qp, wqe, keys))
    }

    #[inline(always)]
    fn post_at_once(&mut self, qp: &Qp, chain: &mut Chain<'_, '_>) {
        on_requester!(self, one => one.post_at_once(qp, chain))
    }

    #[inline(always)]
    fn post_behind(&mut self, qp: &Qp, chain: &mut Chain<'_, '_>) {
        on_requester!(self, one => one.post_behind(qp, chain))
    }

    #[inline]
    fn progress(
        &mut self,
        qp: &Qp,
        outstanding: &mut Outstanding,
        is_awaited: bool,
        caller: Caller,
    ) -> Progress {
        on_requester!(self, one => one.progress(qp, outstanding, is_awaited, caller))
    }

    #[inline(always)]
    fn end_batch(&mut self, qp: &Qp) {
        on_requester!(self, one => one.end_batch(qp))
    }

    #[inline(always)]
    fn advances_alone(&self) -> bool {
        on_requester!(self, one => one.advances_alone())
    }

    fn is_midway(&self) -> bool {
        on_requester!(self, one => one.is_midway())
    }

    fn sees_receive(&mut self, qp: &Qp) -> bool {
        on_requester!(self, one => one.sees_receive(qp))
    }

    fn has_replies(&self) -> bool {
        on_requester!(self, one => one.has_replies())
    }

    fn abort(&mut self, qp: &Qp) {
        on_requester!(self, one => one.abort(qp))
    }

    fn peer_should_answer(&self, qp: &Qp) -> bool {
        // A QP that has yet to choose its path waits here for the peer's process.
        on_requester!(self, one => one.peer_should_answer(qp))
    }
}

#[derive(Default)]
#[repr(u8)]
pub(crate) enum AnyResponder {
    /// The QP is not connected, or is UD.
    #[default]
    None,
    Shm(ShmResponder),
    Packet(Box<PacketResponder>),
}

macro_rules! on_responder {
    ($any:expr, $one:ident => $call:expr, $otherwise:expr) => {
        match $any {
            AnyResponder::Shm($one) => $call,
            AnyResponder::Packet($one) => $call,
            AnyResponder::None => $otherwise,
        }
    };
}

impl Responder<Paths> for AnyResponder {
    fn configure(&mut self, changes: &QpAttributes) {
        on_responder!(self, one => one.configure(changes), ())
    }

    fn next_psn(&self) -> Option<Psn> {
        on_responder!(self, one => one.next_psn(), None)
    }

    #[inline(always)]
    fn has_message(&self) -> bool {
        on_responder!(self, one => one.has_message(), false)
    }

    #[inline(always)]
    fn serve(&mut self, target: &mut Target<'_, '_>, caller: Caller) -> Served {
        on_responder!(self, one => one.serve(target, caller), Served::All)
    }

    fn stop(&mut self, target: &mut Target<'_, '_>) -> Served {
        on_responder!(self, one => one.stop(target), Served::All)
    }

    fn reset(self, target: &mut Target<'_, '_>) {
        on_responder!(self, one => one.reset(target), ())
    }
}
