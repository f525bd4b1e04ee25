//! Every interleaving of the shared rings, keys, hazards and wake-up words, under loom's memory model.
//!
//! The very source files of the soft NIC are built here over loom's atomics.

#![expect(dead_code, reason = "the models use only what several threads race on")]

use loom::sync::atomic;

#[path = "../../src/shm/claims.rs"]
mod claims;
#[path = "../../src/shm/doorbell.rs"]
mod doorbell;
#[path = "../../src/shm/recv_run.rs"]
mod recv_run;
mod revocation;
#[path = "../../src/shm/ring.rs"]
mod ring;
#[path = "../../src/shm/sleep.rs"]
mod sleep;

use atomic::Ordering::{Relaxed, SeqCst};
use atomic::{AtomicBool, AtomicU32, fence};
use loom::cell::UnsafeCell;
use loom::thread;
use recv_run::{RecvRun, SharedRecvRun};
use ring::{ConsumerPosition, Cursor, DATA_BYTES, Producer, Slot};
use sleep::{Alarm, Depth, Urgency, Waiter};
use std::sync::Arc;

/// A ring whose data area has two halves, which loom checks for races.
#[derive(Default)]
struct Ring {
    slots: [Slot; 2],
    progress: ConsumerPosition,
    data: [UnsafeCell<u32>; 2],
}

// SAFETY: that the ring gives each half to one side at a time is what is tested.
unsafe impl Sync for Ring {}

/// Sends three messages of `length` bytes from `start` on, so that slots and data are reused.
fn pass_three_messages(start: Cursor, length: u32) {
    loom::model(move || {
        let ring = Arc::new(Ring::default());
        ring.progress.set(start);
        let half = |position: u32| (position % DATA_BYTES / (DATA_BYTES / 2)) as usize;
        let theirs = ring.clone();
        let producer = thread::spawn(move || {
            let (ring, mut producer) = (theirs, Producer::at(start));
            for number in 0..3 {
                let position = loop {
                    match producer.reserve(&ring.slots, length, || ring.progress.get()) {
                        Some(position) => break position,
                        None => thread::yield_now(),
                    }
                };
                // SAFETY: loom fails the test if this races.
                ring.data[half(position)].with_mut(|data| unsafe { *data = number });
                producer.next().slot(&ring.slots).set_pair(0, position, number);
                producer.publish(&ring.slots, number, Some((position, length)));
            }
        });
        let mut cursor = start;
        for number in 0..3 {
            let (header, slot) = loop {
                match cursor.peek(&ring.slots) {
                    Some(message) => break message,
                    None => thread::yield_now(),
                }
            };
            let (position, word) = slot.pair(0);
            // SAFETY: as above.
            let data = ring.data[half(position)].with(|data| unsafe { *data });
            assert_eq!([header, word, data], [number; 3]);
            cursor.advance(Some((position, length)));
            ring.progress.set(cursor);
        }
        producer.join().unwrap();
    });
}

#[test]
fn messages_arrive_whole_and_in_order_while_slots_are_reused() {
    pass_three_messages(Cursor::default(), DATA_BYTES / 2);
}

#[test]
fn data_is_not_overwritten_while_the_counts_wrap() {
    pass_three_messages(
        Cursor { slot: u32::MAX - 3, data: 0u32.wrapping_sub(DATA_BYTES) },
        DATA_BYTES,
    );
}

#[test]
fn work_is_seen_or_its_doorbell_is_left_ringing() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let shared = Arc::new((doorbell::Doorbell::default(), <[AtomicBool; 2]>::default()));
        let producers = [0, 1].map(|number| {
            let shared = shared.clone();
            thread::spawn(move || {
                shared.1[number].store(true, Relaxed);
                fence(SeqCst);
                shared.0.ring(number);
            })
        });
        let mut seen = [false; 2];
        let mut look = || shared.0.take(|number| seen[number] |= shared.1[number].load(Relaxed));
        look();
        producers.into_iter().for_each(|producer| producer.join().unwrap());
        look();
        assert_eq!(seen, [true; 2]);
    });
}

#[test]
fn a_waiter_sees_the_work_or_is_woken() {
    loom::model(|| {
        let shared = Arc::new((Waiter::default(), AtomicBool::new(false)));
        let theirs = shared.clone();
        let producer = thread::spawn(move || {
            theirs.1.store(true, Relaxed);
            fence(SeqCst);
            theirs.0.wake(|_| ())
        });
        let mut producer = Some(producer);
        shared.0.sleep_unless(
            || (!shared.1.load(Relaxed)).then_some(()),
            |word, value, ()| {
                assert!(producer.take().unwrap().join().unwrap(), "nobody wakes it");
                // A futex call that starts only now must return at once.
                assert_ne!(word.load(SeqCst), value);
            },
        );
        producer.into_iter().for_each(|producer| _ = producer.join().unwrap());
    });
}

#[test]
fn the_progress_thread_sees_a_call_or_is_woken() {
    for (urgency, depth) in
        [(Urgency::Lazy, Depth::Sleep), (Urgency::Now, Depth::Sleep), (Urgency::Now, Depth::Doze)]
    {
        loom::model(move || {
            let shared = Arc::new((Alarm::default(), AtomicU32::new(0), AtomicBool::new(false)));
            let theirs = shared.clone();
            let caller = thread::spawn(move || {
                let (alarm, calls, bell) = &*theirs;
                calls.store(1, Relaxed);
                fence(SeqCst);
                alarm.call(urgency, || bell.store(true, Relaxed));
            });
            let (alarm, calls, bell) = &*shared;
            alarm.start_round();
            let served = calls.load(Relaxed) == 1;
            let sleeps = alarm.prepare_to_sleep(depth, || calls.load(Relaxed) == 1);
            caller.join().unwrap();
            assert!(served || !sleeps || bell.load(Relaxed));
        });
    }
}

#[test]
fn a_run_never_describes_a_receive_by_anothers_key() {
    loom::model(|| {
        let one = |key, start| RecvRun { count: 1, key, length: 8, addresses: start..start + 8 };
        let posted = [one(1, 100), one(1, 50), one(2, 900)];
        let run = Arc::new(SharedRecvRun::default());
        run.add(0, &posted[0]);
        let (theirs, later) = (run.clone(), posted.clone());
        let owner = thread::spawn(move || {
            theirs.add(1, &later[1]);
            theirs.add(2, &later[2]);
        });
        if let Some(seen) = run.from(0) {
            for receive in &posted[..seen.count as usize] {
                assert_eq!(seen.key, receive.key);
                assert!(seen.addresses.contains(&receive.addresses.start));
                assert!(seen.addresses.end >= receive.addresses.end);
            }
        }
        owner.join().unwrap();
    });
}

#[test]
fn each_message_is_either_claimed_or_withdrawn() {
    loom::model(|| {
        let claims = Arc::new(claims::Claims::default());
        let responder = thread::spawn({
            let claims = claims.clone();
            move || [0, 2].into_iter().take_while(|taken| claims.claim(*taken, 2).is_ok()).count()
        });
        let withdrawn = claims.withdraw(4);
        assert_eq!(2 * responder.join().unwrap() as u32 + withdrawn, 4);
    });
}
