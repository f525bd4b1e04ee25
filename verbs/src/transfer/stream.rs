//! Delivers messages exactly once and in order, over rails that may fail. This module does no I/O.
//!
//! Messages are cut into numbered fragments, which go out on one rail at a time. When that rail fails,
//! the fragments that the peer has not acknowledged go out again on another rail. The receiver takes
//! only the fragment that it expects next.

use super::wire::FRAGMENT_BYTES;
use std::collections::VecDeque;

pub(super) struct Fragment {
    pub(super) bytes: Vec<u8>,
    pub(super) is_last: bool,
}

#[derive(Default)]
pub(super) struct Sender {
    /// The fragments from the number `acknowledged` on.
    fragments: VecDeque<Fragment>,
    acknowledged: u64,
    next: u64,
    /// The first fragment that the peer has no room for.
    limit: u64,
}

impl Sender {
    pub(super) fn new(limit: u64) -> Self {
        Self { limit, ..Self::default() }
    }

    fn end(&self) -> u64 {
        self.acknowledged + self.fragments.len() as u64
    }

    /// Queues a message, which must not be empty. The message has arrived once the returned number is
    /// [acknowledged](Self::acknowledged).
    pub(super) fn push(&mut self, message: &[u8]) -> u64 {
        let parts =
            message.chunks(FRAGMENT_BYTES).zip((0..message.len().div_ceil(FRAGMENT_BYTES)).rev());
        self.fragments
            .extend(parts.map(|(part, left)| Fragment { bytes: part.into(), is_last: left == 0 }));
        self.end()
    }

    /// Whether the start of a new message could be sent at once.
    pub(super) fn has_room(&self) -> bool {
        self.next == self.end() && !self.is_peer_full()
    }

    pub(super) fn is_peer_full(&self) -> bool {
        self.next >= self.limit
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// Takes the next fragment to send, with its number.
    pub(super) fn next(&mut self) -> Option<(u64, &Fragment)> {
        let (number, is_allowed) = (self.next, !self.is_peer_full());
        let fragment =
            self.fragments.get((number - self.acknowledged) as usize).filter(|_| is_allowed)?;
        self.next += 1;
        Some((number, fragment))
    }

    /// Starts again at the oldest fragment that is not acknowledged.
    pub(super) fn rewind(&mut self) {
        self.next = self.acknowledged;
    }

    pub(super) fn on_header(&mut self, expected: u64, limit: u64) {
        let expected = expected.clamp(self.acknowledged, self.end());
        self.fragments.drain(..(expected - self.acknowledged) as usize);
        self.acknowledged = expected;
        (self.next, self.limit) = (self.next.max(expected), self.limit.max(limit));
    }
}

#[derive(Default)]
pub(super) struct Receiver {
    expected: u64,
    partial: Vec<u8>,
}

impl Receiver {
    pub(super) fn expected(&self) -> u64 {
        self.expected
    }

    /// Returns the message that this fragment completes.
    pub(super) fn on_fragment(
        &mut self,
        (number, is_last): (u64, bool),
        bytes: &[u8],
    ) -> Option<Vec<u8>> {
        if number != self.expected {
            return None;
        }
        self.expected += 1;
        self.partial.extend(bytes);
        is_last.then(|| std::mem::take(&mut self.partial))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    proptest! {
        /// Each step sends, delivers, acknowledges or fails the rail. A failed rail's fragments may still arrive.
        #[test]
        fn each_message_arrives_once_and_in_order_however_rails_fail(
            lengths in prop::collection::vec(1..3 * FRAGMENT_BYTES, 1..8),
            steps in prop::collection::vec(0..6u8, 0..200),
        ) {
            let messages = Vec::from_iter((0..).zip(lengths).map(|(byte, length)| vec![byte; length]));
            let (mut sender, mut receiver) = (Sender::new(3), Receiver::default());
            let last = messages.iter().map(|message| sender.push(message)).last();
            let (mut rail, mut failed_rail, mut arrived) = (VecDeque::new(), VecDeque::new(), Vec::new());
            for step in steps.into_iter().chain([0, 2, 3].repeat(40)) {
                let mut deliver = |from: &mut VecDeque<(_, Vec<u8>)>| {
                    arrived.extend(from.pop_front().and_then(|(at, bytes)| receiver.on_fragment(at, &bytes)));
                };
                match step {
                    0 | 1 => rail.extend(sender.next().map(|(at, one)| ((at, one.is_last), one.bytes.clone()))),
                    2 => deliver(&mut rail),
                    3 => sender.on_header(receiver.expected(), receiver.expected() + 3),
                    4 => deliver(&mut failed_rail),
                    _ => {
                        failed_rail = std::mem::take(&mut rail);
                        sender.rewind();
                    }
                }
            }
            prop_assert_eq!(arrived, messages);
            prop_assert_eq!(Some(sender.acknowledged()), last);
        }
    }
}
