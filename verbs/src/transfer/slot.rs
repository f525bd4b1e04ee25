//! The place of one rail in a connection, through the rail's failures and reconnections.
//!
//! A write may still be in the network when its rail has been closed at the sender. If the block were
//! written again on another rail, the old write could land after newer data. So after a rail has failed
//! with bursts in flight, the connection posts no burst until the peer reports its own end closed.

use super::rail::Rail;
use std::time::{Duration, Instant};

/// The pause between attempts to connect a slot doubles from the first of these to the second.
const PAUSES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(1));

#[derive(Default)]
pub(super) struct Slot {
    /// The rail, and its generation.
    pub(super) rail: Option<(Rail, u32)>,
    /// The generations whose handshakes are running. Their queue pairs may be taking requests.
    handshakes: Vec<u32>,
    /// No rail up to this generation may be used.
    ended: u32,
    /// The generation up to which the peer has closed its queue pairs.
    closed_by_peer: u32,
    /// The newest generation that has failed with bursts in flight.
    fence: u32,
    /// When the dialing side may next try to connect the slot, and the pause after that attempt.
    next_dial: Option<(Instant, Duration)>,
    /// Whether the last attempt has found nobody listening.
    pub(super) was_refused: bool,
}

impl Slot {
    /// The generation up to which this side has closed its queue pairs.
    pub(super) fn closed(&self) -> u32 {
        let open = self.handshakes.iter().chain(self.rail.iter().map(|(_, generation)| generation));
        open.map(|generation| generation - 1).fold(self.ended, u32::min)
    }

    /// Whether a write of a failed rail may still land at the peer.
    pub(super) fn awaits_peer(&self) -> bool {
        self.closed_by_peer < self.fence
    }

    /// Ends the generations up to `generation`. Says whether that is news.
    pub(super) fn end_up_to(&mut self, generation: u32) -> bool {
        let is_news = generation > self.ended;
        self.ended = self.ended.max(generation);
        is_news
    }

    pub(super) fn on_closed_by_peer(&mut self, generation: u32) -> bool {
        self.closed_by_peer = self.closed_by_peer.max(generation);
        self.end_up_to(generation)
    }

    pub(super) fn has_ended(&self, generation: u32) -> bool {
        generation <= self.ended
    }

    /// Takes the rail out of the slot.
    pub(super) fn take_rail(&mut self) -> Option<Rail> {
        let (rail, generation) = self.rail.take()?;
        self.end_up_to(generation);
        if rail.bursts.iter().any(|burst| burst.bytes > 0) {
            self.fence = generation;
        }
        Some(rail)
    }

    /// Notes the start of a handshake. The dialing side has given up each earlier generation.
    pub(super) fn begin_handshake(&mut self, generation: u32) {
        self.end_up_to(generation - 1);
        self.handshakes.push(generation);
    }

    pub(super) fn end_handshake(&mut self, generation: u32, has_succeeded: bool) {
        self.handshakes.retain(|running| *running != generation);
        let pause = self.next_dial.map_or(PAUSES.0, |(_, pause)| pause);
        self.next_dial =
            (!has_succeeded).then(|| (Instant::now() + pause, PAUSES.1.min(2 * pause)));
        if !has_succeeded {
            self.end_up_to(generation);
        }
    }

    pub(super) fn has_handshake(&self) -> bool {
        !self.handshakes.is_empty()
    }

    /// When the dialing side should try to connect the slot, and with which generation.
    pub(super) fn next_dial(&self, now: Instant) -> Option<(Instant, u32)> {
        let at = self.next_dial.map_or(now, |(at, _)| at);
        (self.rail.is_none() && !self.has_handshake()).then_some((at, self.ended.checked_add(1)?))
    }
}
