//! Long runs of requests on one host, and long requests. The soft NIC moves these in other ways than a
//! lone short request, and may change the way at any moment.

use crate::signals::stop;
use ferroce::raw::{self, Opcode, ReceiveRequest, SendFlags, WorkCompletion};
use ferroce::{Capabilities, Event, QpAttributes, QpState, RemoteKey, Status};
use ferroce_driver::Shortcuts;
use ferroce_tests::Need::{Can, Local, Processes, Soft, Unchecked};
use ferroce_tests::{Block, End, MemoryKind, Run, TIMEOUT, Work, cases, sandbox};
use nix::sys::signal::{Signal, kill};
use nix::time::{ClockId, clock_gettime};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;
use std::thread;
use std::time::{Duration, Instant};

cases! {
    a_stream_acts_as_its_requests_would_one_after_the_other: Local, Soft, Unchecked;
    a_bad_key_in_a_stream_fails_only_from_that_request_on: Local, Soft, Unchecked;
    a_write_of_a_stream_has_landed_when_it_completes: Local, Soft, Processes, Unchecked;
    a_target_that_stops_after_a_stream_holds_up_no_request: Local, Soft, Processes, Unchecked;
    a_target_is_idle_again_after_a_stream: Local, Soft, Processes, Unchecked;
    lone_requests_need_no_help_from_the_target: Local, Soft, Processes, Unchecked;
    a_long_request_outlasts_its_post_and_lands_with_no_poll: Local, Soft, Unchecked;
    a_drain_waits_for_a_long_request_that_has_begun: Local, Soft, Unchecked, Can(Capabilities::DRAIN);
    a_stream_of_sends_reaches_a_receiver_that_polls_and_sleeps_by_turns: Local, Soft, Unchecked;
    a_send_that_waits_for_a_receive_does_not_sleep_out_the_timer: Local, Soft, Unchecked, Can(Capabilities::SRQ | Capabilities::RNR_RETRY);
}

const DEPTH: usize = 100;

fn connected(run: &Run) -> End {
    run.connected_with(|qp| {
        qp.send_depth(DEPTH as u32).receive_depth(512).send_sges(2).receive_sges(2)
    })
}

fn is_on(shortcut: Shortcuts) -> bool {
    Shortcuts::from_env().unwrap().contains(shortcut)
}

/// Whether a lone request is copied by system call.
fn has_kernel_copies(run: &Run) -> bool {
    let is_apart = run.other_process() != nix::unistd::Pid::this();
    is_apart && run.memory == MemoryKind::Heap && !sandbox::is_in_force()
}

/// Repeats `round` on both sides, which gives the requests that the peer has carried out. Where the soft NIC
/// can stream, that goes on until it has done so.
fn until_streamed(run: &Run, least_rounds: usize, mut round: impl FnMut() -> u64) {
    let has_cores = thread::available_parallelism().unwrap().get() > 1;
    let can_stream = has_kernel_copies(run) && is_on(Shortcuts::STREAM) && has_cores;
    let (start, mut rounds, mut relayed) = (Instant::now(), 0, 0);
    while rounds < least_rounds || (can_stream && relayed == 0) {
        assert!(start.elapsed() < TIMEOUT, "no request was streamed");
        let found = round();
        (rounds, relayed) = (rounds + 1, relayed + run.a(|| found));
    }
}

/// Posts `works` one by one, with up to `DEPTH` in flight, and numbers them. Returns their statuses, and how
/// many of them the peer has carried out.
fn stream(end: &mut End, works: impl IntoIterator<Item = Work>) -> (Vec<Status>, u64) {
    let works: Vec<_> = works.into_iter().collect();
    let mut requests: Vec<_> = (0..)
        .zip(&works)
        .map(|(id, work)| *work.clone().id(id).request.set_sges(&work.sges))
        .collect();
    let (mut statuses, before) =
        (Vec::with_capacity(works.len()), end.qp.counters().unwrap().relayed);
    let (mut posted, mut done, start) = (0, [WorkCompletion::default(); 32], Instant::now());
    while statuses.len() < works.len() {
        while posted < works.len().min(statuses.len() + DEPTH) {
            // SAFETY: the works and their memory outlast the requests.
            unsafe { end.qp.post_send(&mut requests[posted..=posted]) }.unwrap();
            posted += 1;
        }
        let count = end.cq.poll(&mut done).unwrap();
        for completion in &done[..count] {
            assert_eq!(completion.wr_id as usize, statuses.len());
            statuses.push(completion.status);
        }
        assert!(
            start.elapsed() < TIMEOUT,
            "{} of {posted} requests have completed",
            statuses.len()
        );
    }
    (statuses, end.qp.counters().unwrap().relayed - before)
}

fn stream_well(end: &mut End, works: impl IntoIterator<Item = Work>) -> u64 {
    let (statuses, relayed) = stream(end, works);
    assert!(statuses.iter().all(|status| *status == Status::SUCCESS), "{statuses:?}");
    relayed
}

/// Polls until some completions have come, which must be successes.
fn spin(end: &mut End, done: &mut [WorkCompletion]) -> usize {
    let start = Instant::now();
    loop {
        let count = end.cq.poll(done).unwrap();
        assert!(done[..count].iter().all(|done| done.status == Status::SUCCESS), "{done:?}");
        if count > 0 {
            return count;
        }
        assert!(start.elapsed() < TIMEOUT, "no completion came");
    }
}

/// Writes of one word each, to the first `count` words.
fn words(end: &End, count: usize) -> Vec<Work> {
    (0..count).map(|word| end.work(Opcode::WRITE, 8 * word..8 * word + 8)).collect()
}

/// Both sides play the same requests on a model of B's memory. A reads into memory that it never sends.
fn a_stream_acts_as_its_requests_would_one_after_the_other(run: &Run) {
    const REQUESTS: usize = 400;
    const SINK_BYTES: usize = 8 << 20;
    let (mut end, mut rng) = (connected(run), fastrand::Rng::with_seed(run.seed));
    let mut sink = Block::new(run, &end.pd, SINK_BYTES, End::EVERY_RIGHT);
    let (own, other) = (end.memory.get(0..End::BYTES), end.memory.theirs.to_vec());
    let (source, mut model) = if run.is_a { (own, other) } else { (other, own) };
    until_streamed(run, 6, || {
        let (mut works, mut results, mut receives) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..REQUESTS {
            let most = [24, 24, 24, 100, 5000, 20_000][rng.usize(..6)];
            let length =
                if rng.u8(..50) == 0 { rng.usize(1..300_000) } else { rng.usize(1..=most) };
            // Most requests meet in the first few bytes.
            let (at, from) = (rng.usize(..length.max(64)), rng.usize(..End::BYTES - length));
            let (local, fetched) = (end.memory.sge(from..from + length), results.len());
            let cut = from + rng.usize(..length);
            let halves = [end.memory.sge(from..cut), end.memory.sge(cut..from + length)];
            let work = |opcode| end.work(opcode, at..at + length).from(&[local]);
            match rng.u8(..20) {
                0..6 if fetched + length <= SINK_BYTES => {
                    results.extend_from_slice(&model[at..][..length]);
                    works.push(work(Opcode::READ).from(&[sink.sge(fetched..fetched + length)]));
                    continue;
                }
                6 => {
                    receives.push(at..at + length);
                    works.push(work(Opcode::SEND));
                }
                7 => {
                    receives.push(0..0);
                    works.push(work(Opcode::WRITE_WITH_IMMEDIATE).flag(SendFlags::FENCE));
                }
                8 => works.push(work(Opcode::WRITE).from(&halves)),
                _ => works.push(work(Opcode::WRITE)),
            }
            model[at..][..length].copy_from_slice(&source[from..][..length]);
        }
        let polls = rng.bool();
        run.b(|| receives.iter().for_each(|range| end.receive(0, range.clone())));
        let relayed = if run.is_a { stream_well(&mut end, works) } else { 0 };
        let mut left = if run.is_a { 0 } else { receives.len() };
        while polls && left > 0 {
            left -= spin(&mut end, &mut [WorkCompletion::default(); 4]);
        }
        run.a(|| sink.holds(0, &results));
        (0..left).for_each(|_| _ = end.expect(0, Status::SUCCESS));
        run.b(|| end.memory.holds(0, &model));
        relayed
    });
}

fn a_bad_key_in_a_stream_fails_only_from_that_request_on(run: &Run) {
    const GOOD: usize = 3000;
    until_streamed(run, 2, || {
        let mut end = connected(run);
        let mut works = words(&end, GOOD + 500);
        works[GOOD] = works[GOOD].clone().at(end.memory.peer.0, RemoteKey(!end.memory.peer.1.0));
        let relayed = run.a(|| {
            let (statuses, relayed) = stream(&mut end, works);
            let mut expected = vec![Status::SUCCESS; GOOD];
            expected.push(Status::REMOTE_ACCESS);
            expected.resize(statuses.len(), Status::FLUSHED);
            assert_eq!(statuses, expected);
            end.expect_state(QpState::Error);
            // The peer finds every error, so one request goes there in any case.
            relayed - 1
        });
        run.b(|| end.memory.holds_theirs(0..8 * GOOD));
        relayed
    });
}

/// The target is stopped in the middle of the stream, and its memory is then read from outside.
fn a_write_of_a_stream_has_landed_when_it_completes(run: &Run) {
    const WORDS: usize = 20_000;
    let (other, mut rng) = (run.other_process(), fastrand::Rng::with_seed(run.seed));
    let may_look = !sandbox::is_in_force();
    until_streamed(run, 4, || {
        let mut end = connected(run);
        let (works, delay) = (words(&end, WORDS), Duration::from_micros(rng.u64(200..3000)));
        let relayed = run.a(|| {
            let (mut posted, mut completed, mut done) = (0, 0, [WorkCompletion::default(); 32]);
            let mut go_on = |end: &mut End, completed: &mut usize| {
                while posted < WORDS.min(*completed + DEPTH) {
                    end.post(works[posted].clone());
                    posted += 1;
                }
                let count = end.cq.poll(&mut done).unwrap();
                assert!(done[..count].iter().all(|done| done.status == Status::SUCCESS));
                *completed += count;
            };
            thread::scope(|scope| {
                let stopper = scope.spawn(|| (thread::sleep(delay), stop(other)));
                while !stopper.is_finished() {
                    go_on(&mut end, &mut completed);
                }
            });
            (0..50).for_each(|_| go_on(&mut end, &mut completed));
            if may_look {
                let (memory, mut found) =
                    (File::open(format!("/proc/{other}/mem")), vec![0; 8 * completed]);
                memory.unwrap().read_exact_at(&mut found, end.memory.peer.0).unwrap();
                assert!(found == end.memory.get(0..8 * completed), "of {completed} writes");
            }
            kill(other, Signal::SIGCONT).unwrap();
            while completed < WORDS {
                go_on(&mut end, &mut completed);
            }
            end.qp.counters().unwrap().relayed
        });
        run.b(|| end.memory.holds_theirs(0..8 * WORDS));
        relayed
    });
}

/// The target's progress thread is stopped while it still offers to serve the stream.
fn a_target_that_stops_after_a_stream_holds_up_no_request(run: &Run) {
    let other = run.other_process();
    let is_needed = run.memory == MemoryKind::Heap && sandbox::is_in_force();
    until_streamed(run, 3, || {
        let mut end = connected(run);
        let (first, all) = (words(&end, 2000), words(&end, 3000));
        run.b(|| end.receive(7, 24_000..24_008));
        let relayed = run.a(|| {
            let relayed = stream_well(&mut end, first);
            stop(other);
            if is_needed {
                kill(other, Signal::SIGCONT).unwrap();
            }
            // Each of these runs would start a stream, if the target could be taken at its word.
            (0..10).for_each(|_| _ = stream_well(&mut end, all.clone()));
            // This send completes at once, behind any messages that were withdrawn.
            end.finish(end.work(Opcode::SEND, 24_000..24_008));
            kill(other, Signal::SIGCONT).unwrap();
            relayed
        });
        run.b(|| {
            end.go(QpState::Error);
            end.expect(7, Status::SUCCESS);
            end.memory.holds_theirs(0..24_008);
        });
        relayed
    });
}

fn a_target_is_idle_again_after_a_stream(run: &Run) {
    const NAP: Duration = Duration::from_millis(200);
    let mut end = connected(run);
    until_streamed(run, 1, || {
        let works = words(&end, 5000);
        run.a(|| stream_well(&mut end, works))
    });
    run.b(|| {
        end.memory.holds_theirs(0..40_000);
        let used = || Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap());
        let before = used();
        thread::sleep(NAP);
        assert!(used() - before < NAP / 4, "{:?}", used() - before);
    });
}

fn lone_requests_need_no_help_from_the_target(run: &Run) {
    const READS: u64 = 3000;
    let (mut end, is_needed) =
        (connected(run), run.memory == MemoryKind::Heap && sandbox::is_in_force());
    run.a(|| {
        (0..READS).for_each(|_| _ = end.finish(end.work(Opcode::READ, 0..8)));
        end.memory.holds_theirs(0..8);
        // The requester cannot know that the program waits for each request, until it has tried a stream.
        let relayed = end.qp.counters().unwrap().relayed;
        assert!(if is_needed { relayed == READS } else { relayed < READS / 2 }, "{relayed}");
    });
}

/// Neither side polls until the last word has arrived.
fn a_long_request_outlasts_its_post_and_lands_with_no_poll(run: &Run) {
    const BYTES: usize = 21 << 20;
    let (mut end, start) = (connected(run), Instant::now());
    let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
    let halves = [block.sge(3..5_000_001), block.sge(5_000_001..BYTES)];
    let (ours, theirs) = (block.get(0..BYTES), block.theirs.clone());
    for opcode in [Opcode::WRITE, Opcode::SEND, Opcode::WRITE_WITH_IMMEDIATE, Opcode::READ] {
        let (is_sink, takes_receive) =
            (run.is_a == opcode.fetches(), ![Opcode::WRITE, Opcode::READ].contains(&opcode));
        let mut has_outlasted = false;
        while !has_outlasted {
            assert!(start.elapsed() < TIMEOUT, "every post has copied the whole {opcode:?}");
            block.set(0, &ours);
            run.b(|| takes_receive.then(|| end.try_receive(1, &halves).unwrap()));
            has_outlasted = run.a(|| {
                let before = end.qp.counters().unwrap().requests;
                end.post(Work::new(opcode, &block, 3..BYTES).from(&halves));
                end.qp.counters().unwrap().requests == before
            });
            // SAFETY: the word is aligned and in the block, and is not written here meanwhile.
            let last = unsafe { AtomicU64::from_ptr(block.pointer(BYTES - 8).cast()) };
            while is_sink && last.load(Acquire).to_ne_bytes() != theirs[BYTES - 8..] {
                assert!(start.elapsed() < TIMEOUT, "the {opcode:?} has not arrived");
                thread::sleep(Duration::from_millis(1));
            }
            run.a(|| _ = end.expect(0, Status::SUCCESS));
            run.b(|| takes_receive.then(|| _ = end.expect(1, Status::SUCCESS)));
            if is_sink {
                block.holds_theirs(3..BYTES);
            }
            run.swap(());
        }
    }
}

fn a_drain_waits_for_a_long_request_that_has_begun(run: &Run) {
    const BYTES: usize = 21 << 20;
    let mut end = connected(run);
    let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
    run.a(|| {
        end.post(Work::new(Opcode::WRITE, &block, 0..BYTES));
        end.qp.modify(&QpAttributes::to(QpState::SendQueueDrained).notify_drained(true)).unwrap();
        end.expect_event(Event::SendQueueDrained);
        assert_eq!(end.qp.counters().unwrap().requests, 1);
    });
    run.b(|| block.holds_theirs(0..BYTES));
}

/// The sender pauses now and then, so a receiver that missed a wake-up would sleep until its timeout.
fn a_stream_of_sends_reaches_a_receiver_that_polls_and_sleeps_by_turns(run: &Run) {
    const BURSTS: usize = 30;
    const BURST: usize = 1000;
    let (mut end, mut rng) = (connected(run), fastrand::Rng::with_seed(run.seed));
    let place = |index: usize| 8 * index..8 * index + 8;
    run.b(|| (0..512).for_each(|index| end.receive(index as u64, place(index))));
    for first in (0..BURSTS).map(|burst| burst * BURST) {
        if run.is_a {
            let sends = Vec::from_iter(
                (first..first + BURST).map(|index| end.work(Opcode::SEND, place(index))),
            );
            stream_well(&mut end, sends);
        }
        let (mut next, mut done) = (first, [WorkCompletion::default(); 16]);
        let sleeps_from = first + rng.usize(..2 * BURST);
        while !run.is_a && next < first + BURST {
            let count = match next < sleeps_from {
                true => spin(&mut end, &mut done),
                false => Some(end.cq.wait(&mut done, TIMEOUT).unwrap())
                    .filter(|count| *count > 0)
                    .expect("no wake-up"),
            };
            for completion in &done[..count] {
                assert_eq!((completion.wr_id, completion.status), (next as u64, Status::SUCCESS));
                end.receive(next as u64 + 512, place(next + 512));
                next += 1;
            }
        }
        run.swap(());
    }
    run.b(|| end.memory.holds_theirs(0..8 * BURSTS * BURST));
}

/// A `min_rnr_timer` of 0 is the longest, and the rounds together must take less than their timers.
fn a_send_that_waits_for_a_receive_does_not_sleep_out_the_timer(run: &Run) {
    const TIMER: Duration = Duration::from_millis(655);
    let rounds = if is_on(Shortcuts::RNR_WATCH) { 20 } else { 1 };
    for is_shared in [false, true] {
        let pd = run.device.protection_domain().unwrap();
        let cq = raw::CompletionQueue::new(&run.device, 256, None).unwrap();
        let mut srq = raw::SharedReceiveQueue::new(&pd, 16, 1).unwrap();
        let builder = raw::QueuePair::builder(&pd, &cq).min_rnr_timer(0);
        let qp =
            if is_shared { builder.shared_receive_queue(&srq) } else { builder }.build().unwrap();
        let (mut end, start) = (run.connect(run.assemble(pd, cq, qp)), Instant::now());
        for round in 1..=rounds {
            run.a(|| {
                let before = end.qp.counters().unwrap().rnr_waits;
                end.post(end.work(Opcode::SEND, 0..8));
                while end.qp.counters().unwrap().rnr_waits == before {
                    assert_eq!(end.cq.poll(&mut [WorkCompletion::default()]).unwrap(), 0);
                }
            });
            let sges = [end.memory.sge(0..8)];
            run.b(|| match is_shared {
                // SAFETY: the memory outlasts the receive.
                true => unsafe { srq.post(&mut [ReceiveRequest::new(round, &sges)]) }.unwrap(),
                false => end.try_receive(round, &sges).unwrap(),
            });
            run.a(|| spin(&mut end, &mut [WorkCompletion::default()]));
            run.b(|| _ = end.expect(round, Status::SUCCESS));
        }
        run.b(|| end.memory.holds_theirs(0..8));
        assert!(rounds == 1 || start.elapsed() < TIMER * rounds as u32, "{:?}", start.elapsed());
    }
}
