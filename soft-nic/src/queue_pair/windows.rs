//! The requests that bind and invalidate memory windows. They take their turn in the send queue,
//! and never leave this process.

use super::Qp;
use super::step::{Step, Wait};
use crate::fault::Fault;
use crate::local::visitors;
use ferroce_driver::{Opcode, SendRequest, Status, WindowType};
use std::sync::Arc;

/// The opcode of the request that `bind_window` posts.
pub(crate) const BIND_TYPE_1: Opcode = Opcode(31);

pub(super) fn carry_out(qp: &Arc<Qp>, request: &SendRequest) -> Step {
    let keys = &qp.nic.keys;
    loop {
        let in_the_way = match request.opcode {
            Opcode::LOCAL_INVALIDATE => keys.invalidate(qp.scope.pd, request.extra()),
            BIND_TYPE_1 => keys.bind(qp, WindowType::Type1, request.binding()),
            _ => keys.bind(qp, WindowType::Type2, request.binding()),
        };
        match in_the_way {
            Ok(None) => return Step::Done(0),
            Ok(Some(old)) if visitors::have_left(&qp.nic, &old) => keys.release(&old),
            Ok(Some(_)) => return Step::Wait(Wait::Busy),
            Err(cause) => return Step::Fail(Fault::new(Status::WINDOW_BIND, cause)),
        }
    }
}
