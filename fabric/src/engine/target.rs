//! The target's side of atomics and active messages.
//!
//! The atomics that come as messages go to the rank's endpoint 0, which makes them atomic against
//! each other. The operands are applied straight from the slot in which they arrive, so a flood of
//! accumulates takes no extra memory.

use super::locks::LockState;
use super::rendezvous::Rts;
use super::{CHUNK_BYTES, ConnectionId, Engine, Header, Kind, OpId, PAYLOAD_BYTES};
use crate::memory::TargetMemory;
use crate::memory::reduction::Operands;
use crate::{Address, Op};
use ferroce::{Access, MappedMemory};
use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};

pub(crate) type Handler = Box<dyn FnMut(Address, &[u8]) -> Vec<u8> + Send>;

/// This rank's part of a window.
pub(crate) struct TargetWindow {
    part: Arc<TargetMemory>,
    pub(super) lock: LockState,
    /// The window's token, which dies when this rank can no longer access the window.
    pub(crate) token: Weak<()>,
}

impl TargetWindow {
    pub(crate) fn new(part: TargetMemory, token: Weak<()>) -> Self {
        Self { part: part.into(), lock: LockState::default(), token }
    }
}

/// A large accumulate whose operands this rank has mapped, and so combines with no copy.
struct MappedAccumulate {
    op: OpId,
    conn: ConnectionId,
    rts: Rts,
    operands: MappedMemory,
    applied: usize,
}

#[derive(Default)]
pub(crate) struct Target {
    /// Indexed by window number.
    pub(crate) windows: Vec<Option<TargetWindow>>,
    pub(crate) handlers: HashMap<u32, Handler>,
    mapped_accumulates: VecDeque<MappedAccumulate>,
}

impl Target {
    #[inline(always)]
    pub(super) fn has_mapped_accumulates(&self) -> bool {
        !self.mapped_accumulates.is_empty()
    }

    /// The window and the reduction that an atomic's header names, if `length` bytes fit the
    /// window.
    #[inline]
    fn find(&self, header: Header, length: usize) -> Option<(&TargetWindow, Op)> {
        let window = self.windows.get(header.key as usize)?.as_ref()?;
        Some(window)
            .filter(|_| window.part.has(header.word as usize, length))
            .zip(Op::from_code(header.code))
    }
}

impl Engine {
    /// Starts reading the operands of a large accumulate. Each segment is applied as it arrives.
    #[inline(never)]
    pub(super) fn on_accumulate_rts(&mut self, conn: ConnectionId, header: Header, rts: Rts) {
        let Some((window, reduce_op)) = self.target.find(header, rts.len()) else {
            return self.on_protocol_error(conn);
        };
        let op = self.operations.begin_for(self.connections[conn].peer.rank);
        self.operations[op].reduction =
            Some((window.part.clone(), header.word as usize, reduce_op));
        self.track_fragments(conn, rts);
        self.accept_rts(op, conn, rts);
        match self.map(conn, rts.remote(), Access::REMOTE_READ) {
            Some(operands) => {
                let accumulate = MappedAccumulate { op, conn, rts, operands, applied: 0 };
                self.target.mapped_accumulates.push_back(accumulate);
            }
            None => self.read_rest(op, conn, rts, 0),
        }
    }

    /// Applies one chunk of a mapped accumulate, and returns whether any origin had a chunk ready. The
    /// accumulates take turns, as transfers do.
    #[inline(never)]
    pub(super) fn apply_mapped_piece(&mut self) -> bool {
        let (queue, connections) = (&mut self.target.mapped_accumulates, &self.connections);
        let ready_bytes = |one: &MappedAccumulate| connections[one.conn].ready_bytes(one.rts);
        let first_ready = queue.iter().position(|one| ready_bytes(one) > one.applied);
        let Some(mut next) = first_ready.and_then(|index| queue.remove(index)) else {
            return false;
        };
        let MappedAccumulate { op, conn, rts, applied, .. } = next;
        next.applied = ready_bytes(&next).min(applied + CHUNK_BYTES);
        if !next.operands.is_valid() {
            // The read fails, and says why.
            self.read_rest(op, conn, rts, applied);
            return true;
        }
        let (window, offset, reduce_op) =
            self.operations[op].reduction.as_ref().expect("it is an accumulate");
        let operands = Operands::of_mapped(&next.operands).part(applied..next.applied);
        window.apply(offset + applied, *reduce_op, operands, &[], &mut []);
        self.connections[conn].bytes += (next.applied - applied) as u64;
        match next.applied < rts.len() {
            true => self.target.mapped_accumulates.push_back(next),
            false => self.complete_one(op),
        }
        true
    }

    /// Lets go of all that a failed rank was doing to this rank's windows.
    pub(super) fn forget_origin(&mut self, rank: usize) {
        let (Target { windows, mapped_accumulates, .. }, peer) =
            (&mut self.target, &self.job.ranks[rank]);
        mapped_accumulates.retain(|accumulate| self.connections[accumulate.conn].peer.rank != rank);
        let flags = windows.iter().flatten().filter_map(|window| window.part.flags.as_ref());
        flags.for_each(|flags| {
            flags.forget(peer.first_endpoint..peer.first_endpoint + peer.endpoints)
        });
    }

    /// Applies an `Accumulate`, `Fetch` or `Swap` message, and answers the sender.
    #[inline(never)]
    pub(super) fn on_atomic(&mut self, conn: ConnectionId, header: Header, payload: &[u8]) {
        let (offset, is_swap) = (header.word as usize, header.kind == Kind::Swap);
        let (expected, operands) = payload.split_at(if is_swap { payload.len() / 2 } else { 0 });
        let Some((window, op)) = self.target.find(header, operands.len()) else {
            return self.on_protocol_error(conn);
        };
        if header.kind == Kind::Accumulate {
            window.part.apply(offset, op, operands.into(), &[], &mut []);
            return self.acknowledge(conn);
        }
        let part = window.part.clone();
        self.reply(conn, Kind::Reply, operands.len(), |old| {
            part.apply(offset, op, operands.into(), expected, old)
        });
    }

    /// Runs the handler of a `Call` message, and replies with the handler's answer or its failure.
    #[inline(never)]
    pub(super) fn run_handler(&mut self, conn: ConnectionId, id: u32, payload: &[u8]) {
        let Some(handler) = self.target.handlers.get_mut(&id) else {
            let cause = format!(
                "endpoint {} has no handler {id}; set it before a barrier, and call it after",
                self.index
            );
            return self.reply_error(conn, &cause);
        };
        match catch_unwind(AssertUnwindSafe(|| handler(self.connections[conn].peer, payload))) {
            Ok(answer) if answer.len() <= PAYLOAD_BYTES => {
                self.reply(conn, Kind::Reply, answer.len(), |bytes| bytes.copy_from_slice(&answer));
            }
            Ok(answer) => {
                let length = answer.len();
                self.reply_error(conn, &format!("handler {id} has run, and its answer of {length} bytes is above the limit of {PAYLOAD_BYTES}"));
            }
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                self.reply_error(conn, &format!("handler {id} has panicked: {text:?}"));
                // The panic's payload may panic again when dropped, and nothing may unwind through
                // a step.
                std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
            }
        }
    }
}
