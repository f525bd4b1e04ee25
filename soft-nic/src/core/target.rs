//! Carries out a peer's request at its target, whichever path the request came by. The checks come in
//! the order of an InfiniBand responder's.

use super::cq::{CqeSink, Outcome};
use super::data_path::DataPath;
use super::key_user::KeyUser;
use super::qp::Qp;
use super::receiver::Receiver;
use super::sgl::{IoVec, Sgl};
use crate::fragment::{Fragment, Nak};
use crate::identity::lid;
use crate::packet_counter::PacketCounter;
use crate::roce::Payload;
use crate::shm::debug_state::{ErrorSource, Work};
use crate::sys::copy::{Atomic, Unconditional};
use crate::wc_error::{Cause, WcError};
use ferroce_driver::copy::Stores;
use ferroce_driver::{
    Access, CompletionFlags, Event, GRH_BYTES, NetworkHeader, Opcode, QpNumber, QpState, Status,
    Transport,
};
use std::sync::Arc;

const UNMAPPED: Nak = Nak::Access(Cause::Unmapped);

/// A QP's memory and receives, as its responder reaches them under the lock of the receive CQ.
pub(crate) struct Target<'a, 'b, P: DataPath> {
    pub(super) receiver: &'a mut Receiver<P>,
    pub(super) keys: &'a KeyUser,
    pub(crate) cqes: &'a mut CqeSink<'b>,
}

/// A one-sided operation, as far as its checks need.
#[derive(Clone, Copy)]
pub(crate) struct RemoteAccess {
    pub(crate) opcode: Opcode,
    pub(crate) address: u64,
}

impl RemoteAccess {
    /// The right that the operation needs of its key.
    #[inline(always)]
    pub(crate) fn need(self) -> Access {
        match self.opcode {
            Opcode::READ => Access::REMOTE_READ,
            opcode if opcode.is_atomic() => Access::REMOTE_ATOMIC,
            _ => Access::REMOTE_WRITE,
        }
    }

    /// The check against the responder's `access` attribute.
    #[inline(always)]
    pub(crate) fn check_qp(self, allowed: Access) -> Result<(), Nak> {
        if allowed.contains(self.need()) { Ok(()) } else { Err(Nak::Invalid(Cause::QpForbids)) }
    }

    /// The operation of an atomic on `word`, if the word is aligned for the requester and in memory.
    #[inline(always)]
    pub(crate) fn atomic(self, word: IoVec<'_>, [operand, swap]: [u64; 2]) -> Result<Atomic, Nak> {
        check_alignment(self.address | word.address())?;
        Ok(match self.opcode {
            Opcode::FETCH_AND_ADD => Atomic::FetchAdd(operand),
            _ => Atomic::CompareSwap { compare: operand, swap },
        })
    }
}

#[inline(always)]
fn check_alignment(address: u64) -> Result<(), Nak> {
    if address.is_multiple_of(8) { Ok(()) } else { Err(Nak::Invalid(Cause::Unaligned)) }
}

/// A datagram that has arrived.
pub(crate) struct Datagram<'a> {
    pub(crate) qkey: u32,
    pub(crate) source: QpNumber,
    pub(crate) is_ipv4: bool,
    /// The GRH and the payload.
    pub(crate) data: Sgl<'a>,
    pub(crate) outcome: Outcome,
}

impl<P: DataPath> Target<'_, '_, P> {
    #[inline(always)]
    pub(crate) fn qp(&self) -> &Arc<Qp<P>> {
        &self.receiver.qp
    }

    /// Whether the QP is in RTR, and has yet to tell its program that the peer has begun to send.
    #[inline(always)]
    pub(crate) fn awaits_first_request(&self) -> bool {
        let Receiver { qp, is_established, .. } = &*self.receiver;
        !qp.is_ready_to_send() && !is_established && qp.state() == QpState::ReadyToReceive
    }

    /// Notes that the peer has begun to send.
    #[inline]
    pub(crate) fn note_first_request(&mut self) {
        if self.awaits_first_request() {
            self.receiver.is_established = true;
            self.qp().device.events.push(Event::CommunicationEstablished(self.qp().number));
        }
    }

    /// Checks a fragment and carries it out. `data` is the fragment's payload or, for a read or an
    /// atomic, the place for its result. `data` must lie within the request. A read stores its
    /// result with `stores`.
    #[inline]
    pub(crate) fn execute(
        &mut self,
        fragment: &Fragment,
        data: IoVec<'_>,
        stores: Stores,
    ) -> Result<(), Nak> {
        let &Fragment { opcode, offset, length, is_last, extra, solicited, .. } = fragment;
        let outcome = is_last.then(|| Outcome::of_message(opcode, length, extra, solicited));
        match opcode {
            Opcode::SEND | Opcode::SEND_WITH_IMMEDIATE => {
                self.receive((offset, data), length, outcome)
            }
            Opcode::SEND_WITH_INVALIDATE => {
                self.receiver.claim().ok_or(Nak::NoReceive)?;
                self.invalidate(extra, false)?;
                self.receive((offset, data), length, None)?;
                let Some(outcome) = outcome else { return Ok(()) };
                self.invalidate(extra, true)?;
                self.receive_in_place(length, outcome)
            }
            Opcode::WRITE_WITH_IMMEDIATE => {
                fragment.access().check_qp(self.qp().access())?;
                self.receiver.claim().ok_or(Nak::NoReceive)?;
                self.one_sided(fragment, data, stores)?;
                outcome.map_or(Ok(()), |outcome| self.receive_in_place(0, outcome))
            }
            _ => {
                fragment.access().check_qp(self.qp().access())?;
                self.one_sided(fragment, data, stores)
            }
        }
    }

    /// As `execute`, for a fragment of a read whose result goes into a packet.
    #[inline]
    pub(crate) fn read(&self, fragment: &Fragment, into: &mut Payload<'_>) -> Result<(), Nak> {
        fragment.access().check_qp(self.qp().access())?;
        if into.bytes.is_empty() {
            return Ok(());
        }
        let memory = Sgl::from(self.locate(fragment)?);
        memory.fill(fragment.offset as usize, into).or(Err(UNMAPPED))
    }

    fn invalidate(&self, key: u32, commit: bool) -> Result<(), Nak> {
        self.qp().nic.keys.invalidate_for(self.qp().scope, key, commit).map_err(Nak::Access)
    }

    #[inline]
    fn one_sided(&self, fragment: &Fragment, data: IoVec<'_>, stores: Stores) -> Result<(), Nak> {
        let &Fragment { opcode, offset, length, address, operands, .. } = fragment;
        if !opcode.is_write() && !opcode.fetches() {
            return Err(Nak::Invalid(Cause::UnknownOpcode));
        }
        if opcode.is_atomic() {
            if (length, data.len()) != (8, 8) {
                return Err(Nak::Invalid(Cause::Malformed));
            }
            check_alignment(address)?;
        }
        if data.len() == 0 {
            return Ok(());
        }
        let memory = self.locate(fragment)?.slice(offset as usize, data.len());
        let copied = if opcode == Opcode::READ {
            memory.copy_to(data, stores)
        } else if opcode.is_write() {
            data.write_to(memory, Unconditional)
        } else {
            let old = memory.atomic(fragment.access().atomic(memory, operands)?, Unconditional);
            old.and_then(|old| IoVec::from(&old.to_ne_bytes()[..]).copy_to(data, Unconditional))
        };
        copied.or(Err(UNMAPPED))
    }

    /// Checks the remote key for the whole request, and finds all of the request's memory.
    #[inline(always)]
    fn locate(&self, fragment: &Fragment) -> Result<IoVec<'_>, Nak> {
        let (range, need) = ((fragment.address, fragment.length), fragment.access().need());
        self.keys.check(fragment.key, self.qp().scope, need, range).map_err(Nak::Access)
    }

    /// Acts on a refused request. Says whether the refusal has put the QP in the error state. If so,
    /// the path must call [`Qp::fail`] once it has told the requester.
    #[cold]
    pub(crate) fn refuse(&mut self, nak: Nak, opcode: Option<Opcode>) -> bool {
        let qp = self.qp().clone();
        if let (UNMAPPED, Some(tell)) = (nak, qp.device.on_stale_key.get()) {
            tell(qp.number);
        }
        let holds_receive =
            matches!(opcode, Some(Opcode::WRITE_WITH_IMMEDIATE | Opcode::SEND_WITH_INVALIDATE));
        let report = match nak {
            Nak::NoReceive if qp.transport == Transport::Rc => {
                qp.record.receives.rnr_waits.add(1);
                return false;
            }
            Nak::Receive(error) => Ok(error),
            Nak::Invalid(Cause::Malformed) => Err(Event::QpFatal(qp.number)),
            _ if qp.transport != Transport::Rc => {
                qp.record.receives.dropped.add(1);
                return false;
            }
            Nak::Access(cause) if holds_receive => Ok(WcError::new(Status::LOCAL_ACCESS, cause)),
            Nak::Access(_) => Err(Event::QpAccessError(qp.number)),
            _ => Err(Event::QpRequestError(qp.number)),
        };
        // A NAK packet has no room for the cause, so this line may be the only record of the cause.
        tracing::warn!(qp = %qp.number, cause = nak.reply().cause.text(), "refused a request");
        qp.change_state(|state| state != QpState::Reset, QpState::Error);
        // An error that a receive can report raises no event.
        match report {
            Ok(error) => _ = self.fail_receive(error),
            Err(event) => {
                let work = Work { opcode, ..Work::default() };
                qp.record.debug.record_first_error(ErrorSource::Peer, nak.reply(), work);
                qp.record.receives.refused.add(1);
                qp.device.events.push(event);
            }
        }
        true
    }

    /// Delivers a datagram, or says why the datagram is dropped.
    pub(crate) fn deliver_datagram(&mut self, datagram: Datagram<'_>) -> Result<(), PacketCounter> {
        let (qp, Datagram { qkey, source, is_ipv4, data, outcome }) = (self.qp(), datagram);
        let is_ready = !matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Error);
        let obstacle = match () {
            _ if qp.transport != Transport::Ud || !is_ready => Some(PacketCounter::NotReady),
            _ if qp.qkey() != qkey => Some(PacketCounter::BadQkey),
            _ => self.receiver.claim().is_none().then_some(PacketCounter::NoReceive),
        };
        if let Some(obstacle) = obstacle {
            qp.record.receives.dropped.add(1);
            return Err(obstacle);
        }
        let (outcome, length) = (Outcome { source, ..outcome }, outcome.length);
        let outcome = if qp.device.has_lids() {
            // InfiniBand sends a datagram within its subnet with no GRH.
            let mut header = [0; GRH_BYTES];
            _ = data.gather(0, (&mut header[..]).into(), Unconditional);
            outcome.with_slid(
                NetworkHeader::parse(&header).map_or(0, |header| lid(header.source.to_ip())),
            )
        } else {
            // RoCE has no service level on the wire. In its place mlx5 reports the IP version of a
            // datagram, and UCX counts on that.
            let service_level = if is_ipv4 { 2 } else { 1 };
            Outcome {
                service_level,
                flags: outcome.flags | CompletionFlags::GRH.bits() as u8,
                ..outcome
            }
        };
        let filled = data.parts(0..data.len()).try_fold(0, |offset, part| {
            let end = offset + part.len() as u32;
            self.receive((offset, part), length, (end == length).then_some(outcome)).map(|()| end)
        });
        if let Err(Nak::Receive(error)) = filled {
            self.fail_receive(error);
            self.qp().fail();
        }
        filled.map(drop).or(Err(PacketCounter::Refused))
    }
}

impl Fragment {
    #[inline(always)]
    fn access(&self) -> RemoteAccess {
        RemoteAccess { opcode: self.opcode, address: self.address }
    }
}
