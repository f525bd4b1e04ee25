//! The thread that covers for a program while it neither posts nor polls.
//!
//! It answers peers that attach, serves inboxes and sockets, and drives requests that had to wait. While
//! there is traffic it dozes, waking at every tick, so that producers need no system call to be
//! sure of it. Then it sleeps until it is called.

use super::Nic;
use crate::local::datagram;
use crate::os::{self, DeathWatch, Thread};
use crate::queue_pair::way;
use crate::shared::sleep::Depth;
use crate::wire::watch::Watch;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// How long a lazy call waits.
const TICK: Duration = Duration::from_millis(2);
/// A tick takes a poller's core for a moment, so it grows to this while pollers do all the work.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// Packets do not call. When polling stops they wait for up to two ticks, which must stay well below
/// a requester's shortest timeout.
const LONGEST_TICK_FOR_PACKETS: Duration = Duration::from_millis(8);
/// How long after the last call the agent goes on dozing.
const DOZE: Duration = Duration::from_millis(50);

pub(super) fn spawn(nic: Arc<Nic>) -> io::Result<Thread> {
    Thread::spawn(super::AGENT, move || run(&nic))
}

fn run(nic: &Arc<Nic>) {
    os::become_agent();
    // No peer has our memory yet: this thread is the one that hands it out.
    let _watch = DeathWatch::start(&nic.control.life);
    let control = &*nic.control;
    let mut attending = Vec::with_capacity(64);
    let mut watch = Watch::new();
    let (mut last_call, mut tick) = (None::<Instant>, TICK);

    while !nic.stopping.load(SeqCst) {
        let longest = if nic.wire.is_open() { LONGEST_TICK_FOR_PACKETS } else { LONGEST_TICK };
        tick = if control.alarm.is_urgent() { TICK } else { (tick + tick / 4).min(longest) };
        control.alarm.rise();
        let has_calls = || control.calls.is_ringing() || control.datagrams.is_ringing();
        if has_calls() {
            last_call = Some(Instant::now());
        }
        if control.datagrams.is_ringing() {
            datagram::sort(nic);
        }
        let mut pause = watch.turn(nic, TICK).min(way::reconsider(nic));
        control.calls.take(|cq| attending.push(cq));
        attending.sort_unstable();
        attending.dedup();

        nic.kernel_copies.reopen_if_idle();
        pause = pause.min(nic.peers.retry_accept(nic));
        attending.retain(|&index| {
            let again = nic.cqs.get(index).and_then(|cq| cq.cover(tick));
            pause = pause.min(again.unwrap_or(Duration::MAX));
            again.is_some()
        });

        let dozing = watch.must_doze() || last_call.is_some_and(|call| call.elapsed() < DOZE);
        let depth = if dozing { Depth::Doze } else { Depth::Sleep };
        if pause < tick || !dozing {
            tick = TICK;
        }
        if dozing {
            pause = pause.min(tick);
        }
        if pause.is_zero() || !control.alarm.lie_down(depth, has_calls) {
            pause = Duration::ZERO;
        }
        watch.has_notes = nic.peers.wait(nic, watch.descriptors(), pause);
    }
}
