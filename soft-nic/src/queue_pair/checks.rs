//! What a request must satisfy on its own side, whatever path it then takes.

use super::Qp;
use crate::fault::{Cause, Fault};
use crate::limits::MESSAGE_BYTES;
use crate::spans::{Local, Run, Spans};
use ferroce_driver::contract::PostError;
use ferroce_driver::{
    Error, ErrorKind, Opcode, QpState, Result, SendFlags, SendRequest, Status, Transport,
};

pub(super) const POST: &str = "post to the send queue";

#[inline(always)]
pub(super) fn carries_data(transport: Transport, opcode: Opcode) -> bool {
    const UD: u32 = 1 << Opcode::SEND.0 | 1 << Opcode::SEND_WITH_IMMEDIATE.0;
    const UC: u32 = UD
        | 1 << Opcode::SEND_WITH_INVALIDATE.0
        | 1 << Opcode::WRITE.0
        | 1 << Opcode::WRITE_WITH_IMMEDIATE.0;
    const RC: u32 = UC
        | 1 << Opcode::ATOMIC_WRITE.0
        | 1 << Opcode::READ.0
        | 1 << Opcode::COMPARE_AND_SWAP.0
        | 1 << Opcode::FETCH_AND_ADD.0;
    let allowed = match transport {
        Transport::Rc => RC,
        Transport::Uc => UC,
        _ => UD,
    };
    allowed.unbounded_shr(opcode.0) & 1 == 1
}

/// The checks that refuse a request at once, with no completion.
///
/// # Safety
/// The request's list must be in place.
#[inline(always)]
pub(super) unsafe fn admit(qp: &Qp, request: &SendRequest, has_room: bool) -> Result<()> {
    if !has_room {
        return Err(Error::queue_full(POST, "send_depth", qp.capacity.send_depth));
    }
    // SAFETY: passed on from the caller.
    unsafe { qp.capacity.check_request(POST, request) }?;
    if qp.transport == Transport::Ud && request.opcode.is_send() && request.destination().0.0 == 0 {
        return Err(Error::new(ErrorKind::InvalidInput, POST, "a datagram has no address handle"));
    }
    Ok(())
}

/// Checks the request's local keys and lengths, and finds its bytes.
///
/// # Safety
/// The request's list must be in place.
#[inline(always)]
pub(super) unsafe fn find_local(
    qp: &Qp,
    request: &SendRequest,
    spans: &mut Spans,
) -> Result<(), Fault> {
    let (inline, fetches) = (request.flags.contains(SendFlags::INLINE), request.opcode.fetches());
    // SAFETY: passed on from the caller.
    for sge in unsafe { request.sges() }.iter().filter(|sge| sge.length != 0) {
        spans.push(match inline {
            true => Run::stable(sge.addr as *const u8, sge.length as usize),
            false => (qp.keys_for_sending().check_local(qp.scope.pd, sge, fetches))
                .map_err(|cause| Fault::new(Status::LOCAL_PROTECTION, cause))?
                .run(sge.length as usize),
        });
    }
    if spans.len() > MESSAGE_BYTES as usize {
        return Err(Fault::new(Status::LOCAL_LENGTH, Cause::TooLong));
    }
    if request.opcode.is_atomic() && spans.len() != 8 {
        return Err(Fault::new(Status::LOCAL_LENGTH, Cause::AtomicLength));
    }
    Ok(())
}

#[cold]
pub(super) fn too_early(state: QpState) -> PostError {
    PostError { posted: 0, error: Error::too_early_to_send(state) }
}
