//! What an endpoint does for its peers: accumulates, and calls of handlers.
//!
//! All of a rank's accumulates come to its endpoint 0, and are applied straight from the receive
//! that they arrive in. That makes them atomic against each other, and needs no memory.

use super::locks::Locked;
use super::{Engine, Header, Kind, LinkId, PAYLOAD_BYTES};
use crate::memory::reduction::Reducer;
use crate::{Address, Op};
use ferroce::ExposedMemory;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Weak;

pub(crate) type Handler = Box<dyn FnMut(Address, &[u8]) -> Vec<u8> + Send>;

/// This rank's part of a window.
pub(crate) struct Hosted {
    memory: ExposedMemory,
    reduce: Reducer,
    pub(super) lock: Locked,
    /// Dead once this rank will not reach for the window again.
    pub(crate) token: Weak<()>,
}

impl Hosted {
    pub(crate) fn new(memory: ExposedMemory, reduce: Reducer, token: Weak<()>) -> Self {
        Self { memory, reduce, lock: Locked::default(), token }
    }
}

#[derive(Default)]
pub(crate) struct Target {
    /// By their numbers.
    pub(crate) windows: Vec<Option<Hosted>>,
    pub(crate) handlers: HashMap<u32, Handler>,
}

impl Engine {
    #[inline(never)]
    pub(super) fn apply(&mut self, link: LinkId, header: Header, payload: &[u8]) {
        let (offset, is_swap) = (header.word as usize, header.kind == Kind::Swap);
        let (expected, operands) = payload.split_at(if is_swap { payload.len() / 2 } else { 0 });
        let window = self.target.windows.get(header.key as usize).and_then(Option::as_ref);
        let window =
            window.filter(|window| offset.saturating_add(operands.len()) <= window.memory.len());
        let Some((window, op)) = window.zip(Op::from_code(header.code)) else {
            return self.garbled(link);
        };
        if header.kind == Kind::Accumulate {
            (window.reduce)(&window.memory, offset, op, operands);
            return self.acknowledge(link);
        }
        let (memory, reduce) = (window.memory.clone(), window.reduce);
        self.reply(link, Kind::Reply, operands.len(), |old| {
            memory.read(offset, old);
            if !is_swap || old == expected {
                reduce(&memory, offset, op, operands);
            }
        });
    }

    #[inline(never)]
    pub(super) fn run_handler(&mut self, link: LinkId, id: u32, payload: &[u8]) {
        let Some(handler) = self.target.handlers.get_mut(&id) else {
            let cause = format!(
                "endpoint {} has no handler {id}; set it before a barrier, and call it after",
                self.index
            );
            return self.refuse(link, &cause);
        };
        match catch_unwind(AssertUnwindSafe(|| handler(self.links[link].peer, payload))) {
            Ok(answer) if answer.len() <= PAYLOAD_BYTES => {
                self.reply(link, Kind::Reply, answer.len(), |bytes| bytes.copy_from_slice(&answer));
            }
            Ok(answer) => {
                let length = answer.len();
                self.refuse(link, &format!("handler {id} has run, and its answer of {length} bytes is above the limit of {PAYLOAD_BYTES}"));
            }
            Err(panic) => {
                let text = panic.downcast_ref::<String>().map(String::as_str);
                let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
                self.refuse(link, &format!("handler {id} has panicked: {text:?}"));
            }
        }
    }
}
