//! Concurrent transfers over two devices under the checker, with random deadlines, cancellations, port
//! failures and loss.

use crate::{Pair, Side, engine};
use fastrand::Rng;
use ferroce::InjectedEvent::{PortDown, PortUp, QpFatal, Resume, Stall};
use ferroce::transfer::{Block, Engine, Transfer, TransferError};
use ferroce::{Buffer, Check, Device, DeviceBuilder, ErrorKind, Link};
use ferroce_tests::TIMEOUT;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

const TASKS: usize = 6;
/// Each task goes on for at least this many rounds, and until the devices have had their failures.
const ROUNDS: usize = 20;
const FAILURES: usize = 10;
const SLOT: usize = 16 << 10;
const SLOTS: usize = 96;
/// Each task has this much of the store to itself.
const AREA: usize = SLOTS * SLOT;
/// What a task writes over memory that it has been handed back.
const POISON: u8 = 0xa5;

#[derive(Default)]
struct Tally {
    /// Each notification, and whether its transfer has succeeded.
    notifications: Vec<(String, bool)>,
    timed_out: usize,
    cancelled: usize,
    dropped: usize,
}

/// Lets a transfer run, or ends it early. Gives `None` if the transfer was dropped.
async fn disturb(
    mut transfer: Transfer<Buffer>,
    random: &mut Rng,
) -> Option<Result<Buffer, TransferError<Buffer>>> {
    let (fate, delay) = (random.u8(..8), Duration::from_micros(random.u64(..5000)));
    match fate {
        0 => timeout(delay, transfer).await.ok(),
        1 => Some(match timeout(delay, &mut transfer).await {
            Ok(result) => result,
            Err(_) => {
                transfer.cancel();
                transfer.await
            }
        }),
        _ => Some(timeout(TIMEOUT, transfer).await.expect("a transfer hangs")),
    }
}

async fn task(
    pair: Arc<Pair>,
    id: usize,
    mut random: Rng,
    has_failures_left: impl Fn() -> bool,
) -> Tally {
    let (Pair { client, regions, store, .. }, mut tally) = (&*pair, Tally::default());
    let pool = client.engine.pd().buffer_pool(4, AREA).unwrap();
    // The contents of each slot that a successful write has left there, and that no later write may have changed.
    let (mut known, mut held) = (HashMap::<usize, Vec<u8>>::new(), VecDeque::<Buffer>::new());
    for round in (0..).take_while(|round| *round < ROUNDS || has_failures_left()) {
        let (mut buffer, is_write) = (pool.take_async().await, random.bool());
        random.fill(&mut buffer);
        let slots = random.choose_multiple(0..SLOTS, random.clone().usize(1..=SLOTS));
        let blocks = Vec::from_iter(slots.iter().enumerate().map(|(index, slot)| {
            Block::new(
                index * SLOT..index * SLOT + random.usize(1..=SLOT),
                0,
                id * AREA + slot * SLOT,
            )
        }));
        let transfer = match is_write {
            true => client.peer.write(buffer, regions, blocks.clone()),
            false => client.peer.read(buffer, regions, blocks.clone()),
        };
        let limit =
            if random.u8(..4) == 0 { Duration::from_micros(random.u64(..20_000)) } else { TIMEOUT };
        let note = format!("{id}.{round}");
        let result =
            disturb(transfer.notify(note.clone()).timeout(limit).start(), &mut random).await;
        tally.notifications.push((note, matches!(result, Some(Ok(_)))));
        if is_write {
            known.retain(|slot, _| !slots.contains(slot));
        }
        let mut returned = match result {
            Some(Ok(buffer)) => {
                for (slot, block) in slots.iter().zip(&blocks) {
                    let bytes = &buffer[block.local()];
                    if is_write {
                        known.insert(*slot, bytes.to_vec());
                    }
                    let expected = known
                        .get(slot)
                        .map_or(&[][..], |known| &known[..known.len().min(bytes.len())]);
                    assert!(
                        bytes.starts_with(expected),
                        "task {id} has read wrong bytes in round {round}"
                    );
                }
                buffer
            }
            Some(Err(failure)) => {
                match failure.error().kind() {
                    ErrorKind::TimedOut if limit < TIMEOUT => tally.timed_out += 1,
                    ErrorKind::Cancelled => tally.cancelled += 1,
                    _ => panic!("{failure}"),
                }
                failure.into_memory().unwrap()
            }
            None => {
                tally.dropped += 1;
                // The pool gets its last buffer when it takes the dropped transfer's memory back.
                let mut free = Vec::new();
                while free.len() + held.len() < 4 {
                    free.push(timeout(TIMEOUT, pool.take_async()).await.expect("a buffer is lost"));
                }
                free.pop().unwrap()
            }
        };
        // A device that still read the memory would carry the poison to the store.
        returned.fill(POISON);
        held.push_back(returned);
        assert!(
            held.iter().all(|buffer| buffer[..] == [POISON; AREA]),
            "memory has changed after its return"
        );
        held.drain(..held.len().saturating_sub(2));
        for (slot, bytes) in &known {
            let now = store.slice(id * AREA + slot * SLOT..).slice(..bytes.len()).to_vec();
            assert!(now == *bytes, "task {id} finds wrong bytes in the store in round {round}");
        }
    }
    tally
}

/// The failures overlap, so at times no rail is left.
async fn fail_devices(pair: Arc<Pair>, mut random: Rng) {
    let mut outages = JoinSet::new();
    for _ in 0..FAILURES {
        let (pair, is_client, device) = (pair.clone(), random.bool(), random.usize(..2));
        let (stop, go_on) = random
            .choice([(PortDown, PortUp), (PortDown, PortUp), (Stall, Resume), (QpFatal, PortUp)])
            .unwrap();
        let length = Duration::from_millis(random.u64(..400));
        outages.spawn(async move {
            let side: &Side = if is_client { &pair.client } else { &pair.server };
            side.inject(device, stop);
            sleep(length).await;
            side.inject(device, go_on);
        });
        sleep(Duration::from_millis(random.u64(100..500))).await;
    }
    outages.join_all().await;
}

async fn run(device: DeviceBuilder) {
    let seed = ferroce_tests::seed();
    println!("FERROCE_TEST_SEED={seed}");
    let mut random = Rng::with_seed(seed);
    let settings =
        Engine::builder().rail_timeout(Duration::from_millis(250)).reconnect_timeout(TIMEOUT);
    let device = device.check(Check::Warn).seed(random.u64(..));
    let pair =
        Arc::new(Pair::of([2, 2].map(|count| engine(&settings, &device, count)), TASKS * AREA));
    let server = pair.server.peer.clone();
    let notified = tokio::spawn(async move {
        let mut counts = HashMap::<_, u32>::new();
        while let Some(note) =
            server.next_notification_async().await.unwrap().filter(|note| note != b"end")
        {
            *counts.entry(String::from_utf8(note).unwrap()).or_default() += 1;
        }
        counts
    });
    let failures = Arc::new(tokio::spawn(fail_devices(pair.clone(), random.fork())));
    let tasks = JoinSet::from_iter((0..TASKS).map(|id| {
        let failures = failures.clone();
        task(pair.clone(), id, random.fork(), move || !failures.is_finished())
    }));
    let tallies = tasks.join_all().await;
    Arc::into_inner(failures).unwrap().await.unwrap();
    pair.client.peer.notify("end").timeout(TIMEOUT).await.unwrap();

    let counts = notified.await.unwrap();
    let all = Vec::from_iter(tallies.iter().flat_map(|tally| &tally.notifications));
    for (note, has_succeeded) in &all {
        let count = counts.get(note).copied().unwrap_or(0);
        assert!(count == 1 || (count == 0 && !has_succeeded), "{note} has arrived {count} times");
    }
    let findings = pair
        .client
        .engine
        .devices()
        .chain(pair.server.engine.devices())
        .flat_map(Device::take_findings);
    let errors = Vec::from_iter(findings.filter(|finding| finding.kind.is_error()));
    assert!(errors.is_empty(), "{errors:#?}");

    let sum = |count: fn(&Tally) -> usize| tallies.iter().map(count).sum::<usize>();
    let early = [sum(|one| one.timed_out), sum(|one| one.cancelled), sum(|one| one.dropped)];
    let (finished, rails) =
        (all.iter().filter(|(_, is_done)| *is_done).count(), pair.client.peer.rails());
    let failed: u64 = rails.iter().map(|rail| rail.failures).sum();
    println!(
        "{finished} finished; timed out, cancelled and dropped: {early:?}; {failed} rails failed"
    );
    assert!(finished > 0 && early.iter().sum::<usize>() > 0 && failed > 0);
    assert!(rails.iter().all(|rail| rail.bytes > 0));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn on_shared_memory() {
    run(Device::builder().link(Link::Local)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn over_lossy_packets() {
    run(Device::builder().loss(0.005).reorder(0.005).duplicate(0.005)).await;
}
