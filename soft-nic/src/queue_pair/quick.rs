//! The quick lane of a send queue: requests with one entry that succeed at once.
//!
//! It accepts nothing that the general way would not, and gives up at the first doubt. The general
//! way then starts that request again, and has all the rules for waiting and failing.

use super::Qp;
use crate::completion::{Entries, Entry, Origin, Outcome};
use crate::fault::Fault;
use crate::limits::MESSAGE_BYTES;
use crate::local::requester::{Lane, Requester};
use crate::spans::Run;
use ferroce_driver::{Opcode, Operation, RemoteKey, SendFlags, SendRequest, Transport};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

// What is known of a chain. The code is compiled for each, which halves the way of one request.
pub(super) const ANY: u8 = 0;
pub(super) const ONE_WRITE: u8 = 1;
pub(super) const ONE_SEND: u8 = 2;

/// The requests at the start of a chain that were carried out.
pub(super) struct Done<'a> {
    pub(super) count: u32,
    pub(super) bytes: u64,
    pub(super) signaled: bool,
    /// The first that was not.
    pub(super) rest: Option<&'a SendRequest>,
}

impl Done<'_> {
    #[inline(always)]
    fn add(&mut self, request: &SendRequest, length: u32) {
        self.count += 1;
        self.bytes += u64::from(length);
        self.signaled |= request.flags.contains(SendFlags::SIGNALED);
    }
}

/// Carries out up to `room` requests.
///
/// # Safety
/// As the contract says for `post_send`, with the send queue's lock held and its backlog empty.
#[inline(always)]
pub(super) unsafe fn run<'a, const CHAIN: u8>(
    qp: &Qp,
    requester: &mut Requester,
    first: &'a SendRequest,
    room: u32,
) -> Done<'a> {
    let mut done = Done { count: 0, bytes: 0, signaled: false, rest: Some(first) };
    let Some(mut lane) = requester.lane().filter(|_| qp.capacity.send_sges > 0) else {
        return done;
    };
    let mut has_written = false;
    while let Some(request) =
        done.rest.filter(|request| done.count < room && request.sge_count() == 1)
    {
        let opcode = match CHAIN {
            ONE_WRITE => Opcode::WRITE,
            ONE_SEND => Opcode::SEND,
            _ => request.opcode,
        };
        // SAFETY: passed on from the caller, and `local` has checked the entry.
        let length = unsafe {
            let length = if opcode == Opcode::WRITE {
                let Some(run) = local(qp, request, false) else { break };
                has_written = true;
                lane.write(qp, request, run)
            } else if opcode == Opcode::SEND || opcode == Opcode::SEND_WITH_IMMEDIATE {
                let Some(run) = local(qp, request, false) else { break };
                match CHAIN {
                    ONE_SEND => lane.send_small::<true>(qp, request, run),
                    _ => lane.send_small::<false>(qp, request, run),
                }
            } else if opcode.fetches() && qp.transport == Transport::Rc {
                let Some(run) = local(qp, request, true) else { break };
                // An atomic cannot start again if storing its result fails.
                if opcode != Opcode::READ && (run.length != 8 || run.region.is_some()) {
                    break;
                }
                if std::mem::take(&mut has_written) {
                    // The processor would let its loads pass the stores of the write.
                    fence(SeqCst);
                }
                lane.fetch(qp, request, run)
            } else {
                break;
            };
            let Some(length) = length else { break };
            done.rest = request.next.as_ref().filter(|_| CHAIN == ANY);
            length
        };
        done.add(request, length);
        if CHAIN == ANY && opcode == Opcode::WRITE {
            // SAFETY: passed on from the caller.
            done = unsafe { more_writes(qp, &mut lane, request.remote().1, room, done) };
        }
    }
    done
}

/// Carries out the writes with `key` that follow the one just done, checking the key only once.
#[inline(always)]
unsafe fn more_writes<'a>(
    qp: &Qp,
    lane: &mut Lane<'_>,
    key: RemoteKey,
    room: u32,
    mut done: Done<'a>,
) -> Done<'a> {
    let is_alike = |request: &&SendRequest| {
        request.opcode == Opcode::WRITE && request.remote().1 == key && request.sge_count() == 1
    };
    let Some(target) = done.rest.filter(is_alike).and_then(|_| lane.target(key)) else {
        return done;
    };
    while let Some(request) = done.rest.filter(|request| done.count < room && is_alike(request)) {
        // SAFETY: passed on from the caller, and `local` has checked the entry.
        unsafe {
            let Some(run) = local(qp, request, false) else { break };
            let Some(length) = lane.write_to(&target, request, run) else { break };
            done.rest = request.next.as_ref();
            done.add(request, length);
        }
    }
    done
}

/// The request's only entry, if it is in order and not empty.
#[inline(always)]
pub(super) unsafe fn local(qp: &Qp, request: &SendRequest, written: bool) -> Option<Run> {
    // SAFETY: the caller keeps the list in place.
    let sge = unsafe { request.sges() }.first()?;
    let (run, longest) = match request.flags.contains(SendFlags::INLINE) {
        true if written => return None,
        true => (Run::stable(sge.addr as *const u8, sge.length as usize), qp.capacity.inline_bytes),
        false => {
            let place = qp.keys_for_sending().check_local(qp.scope.pd, sge, written).ok()?;
            (place.run(sge.length as usize), MESSAGE_BYTES)
        }
    };
    (sge.length.wrapping_sub(1) < longest).then_some(run)
}

/// Adds the completions of the `count` requests from `first` on. `ended` came before them.
///
/// # Safety
/// They must have been carried out by `run`, and still be in place.
#[inline(always)]
pub(super) unsafe fn complete(
    qp: &Qp,
    entries: &mut Entries,
    first: &SendRequest,
    count: u32,
    ended: u32,
) {
    let (mut next, number) = (&raw const *first, qp.number);
    for index in 0..count {
        // SAFETY: passed on from the caller.
        let (request, sge) = unsafe { (&*next, (*next).sges().get_unchecked(0)) };
        next = request.next;
        if request.flags.contains(SendFlags::SIGNALED) {
            // A table, where a `match` would jump.
            const OPERATIONS: [Operation; 8] = {
                let (mut table, mut code) = ([Operation::SEND; 8], 0);
                while code < 8 {
                    table[code] = Opcode(code as u32).operation();
                    code += 1;
                }
                table
            };
            entries.push(Entry {
                wr_id: request.wr_id,
                qp: number,
                retires: ended.wrapping_add(index + 1),
                origin: Origin::Send,
                fault: Fault::NONE,
                outcome: Outcome::new(OPERATIONS[request.opcode.0 as usize % 8], sge.length),
            });
        }
    }
}
