//! Peers that are killed or stopped. Side A signals side B, at moments that the seed decides.

use crate::missing_peers::{gets_no_answer, with_short_timeout};
use ferroce::raw::{self, Opcode, WorkCompletion};
use ferroce::{Capabilities, QpState, RemoteKey, Status};
use ferroce_driver::Shortcuts;
use ferroce_tests::Need::{Can, KillsB, Local, Processes, Unchecked};
use ferroce_tests::{BY_ADDRESS, Block, Damage, End, MemoryKind, Pages, Run, TIMEOUT, Work, cases};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::time::{Duration, Instant};
use std::{fs, thread};

cases! {
    a_killed_peer_closes_the_connection_and_flushes_its_receives: Processes, KillsB;
    s13_a_killed_peer_gives_retry_exceeded_and_leaves_nothing_behind: Processes, KillsB, Can(BY_ADDRESS);
    a_target_killed_in_mid_transfer_ends_every_request: Processes, KillsB, Can(Capabilities::REMOTE_COMPLETION);
    a_requester_killed_in_mid_transfer_holds_up_no_teardown: Processes, KillsB, Can(Capabilities::RNR_RETRY);
    a_target_that_is_stopped_and_continued_loses_nothing: Processes, Local;
    large_sends_arrive_whole_at_a_target_that_polls_and_is_stopped: Processes, Local, Unchecked;
    no_write_of_a_stopped_requester_lands_after_deregistration: Processes, Local;
    no_send_of_a_stopped_requester_lands_after_a_reset: Processes, Local;
    no_access_of_a_stopped_requester_lands_after_its_target_is_destroyed: Processes, Local;
    no_write_of_a_stopped_requester_reaches_memory_that_is_mapped_later: Processes, Local, Unchecked;
}

/// Waits until every thread of `process` is in one of `states`, or gone.
fn await_state(process: Pid, states: &str) {
    let settled = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).unwrap_or_default();
        stat.rsplit_once(") ").is_none_or(|(_, rest)| states.contains(&rest[..1]))
    };
    while fs::read_dir(format!("/proc/{process}/task")).is_ok_and(|all| !all.flatten().all(settled))
    {
        thread::yield_now();
    }
}

fn end_process(process: Pid) {
    kill(process, Signal::SIGKILL).unwrap();
    await_state(process, "ZX");
}

pub(crate) fn stop(process: Pid) {
    kill(process, Signal::SIGSTOP).unwrap();
    await_state(process, "T");
}

fn wait_to_be_killed() -> ! {
    loop {
        thread::park();
    }
}

/// Sleeps for a random time, so that the other side is at a random instruction afterwards.
fn sleep_randomly(rng: &mut fastrand::Rng) {
    thread::sleep(Duration::from_micros(rng.u64(..2000)));
}

fn s13_a_killed_peer_gives_retry_exceeded_and_leaves_nothing_behind(run: &Run) {
    let (mut end, other) = (run.connected_with(with_short_timeout), run.other_process());
    if !run.is_a {
        wait_to_be_killed();
    }
    // Every file that the peer has open or mapped for writing must be nameless, so that the file
    // vanishes with the peer. Under `ferroce run` the port's counters outlive each process, as an adapter's do.
    let files = fs::read_dir(format!("/proc/{other}/fd")).unwrap().flatten();
    let files = files.filter_map(|fd| fs::read_link(fd.path()).ok());
    let nameless = ["/memfd:", "/dev/null", "/dev/infiniband/"];
    let sysfs = std::env::var("FERROCE_SYSFS").ok();
    let allowed: Vec<&str> = nameless.into_iter().chain(sysfs.as_deref()).collect();
    let named = |name: &str| name.starts_with('/') && !allowed.iter().any(|n| name.starts_with(n));
    assert_eq!(
        files.filter(|file| named(&file.to_string_lossy())).collect::<Vec<_>>(),
        [""; 0].map(std::path::PathBuf::from)
    );
    let maps = fs::read_to_string(format!("/proc/{other}/maps")).unwrap();
    let shared = maps.lines().filter(|line| line.contains(" rw-s "));
    assert!(!shared.filter_map(|line| line.split_whitespace().nth(5)).any(named), "{maps}");

    end_process(other);
    gets_no_answer(&mut end);
}

fn a_killed_peer_closes_the_connection_and_flushes_its_receives(run: &Run) {
    let (mut end, other) = (run.unconnected(|qp| qp), run.other_process());
    let connection = run.dial(&mut end.qp);
    end.receive(1, 0..8);
    run.swap(());
    if !run.is_a {
        wait_to_be_killed();
    }
    end_process(other);
    end.expect(1, Status::FLUSHED);
    assert!(connection.wait_closed(TIMEOUT));
}

/// A random request for `end`, whose bytes are the same wherever they come from.
fn random_work(end: &End, rng: &mut fastrand::Rng) -> Work {
    let opcode = [Opcode::WRITE, Opcode::READ, Opcode::SEND][rng.usize(..3)];
    let longest = [40, 5000, End::BYTES][rng.usize(..3)];
    end.work(opcode, 0..rng.usize(1..=longest))
}

/// Connects, and gives both sides the same bytes, so that no transfer changes any.
fn connected_with_same_bytes(run: &Run) -> End {
    let mut end = run.connected_with(|qp| qp.timeout(14));
    run.b(|| end.memory.set(0, &end.memory.theirs.clone()));
    (0..100).for_each(|_| end.receive(u64::MAX, 0..End::BYTES));
    run.swap(());
    end
}

/// Keeps 16 random requests in flight until `count` have succeeded or one fails. Returns the
/// statuses of those that failed.
fn stream(end: &mut End, rng: &mut fastrand::Rng, count: u64) -> Vec<Status> {
    let (mut posted, mut ended, mut failures) = (0, 0, Vec::new());
    while ended < posted || (posted < count && failures.is_empty()) {
        while posted < count.min(ended + 16) && failures.is_empty() {
            end.post(random_work(end, rng).id(posted));
            posted += 1;
        }
        let done = end.completion();
        if done.wr_id != u64::MAX {
            assert_eq!(done.wr_id, ended);
            ended += 1;
            failures.extend(Some(done.status).filter(|status| *status != Status::SUCCESS));
        }
    }
    failures
}

/// Reposts each receive, until an empty message arrives.
fn repost_until_empty_message(end: &mut End) {
    while end.expect(u64::MAX, Status::SUCCESS).byte_len > 0 {
        end.receive(u64::MAX, 0..End::BYTES);
    }
}

fn a_target_killed_in_mid_transfer_ends_every_request(run: &Run) {
    let (mut end, other) = (connected_with_same_bytes(run), run.other_process());
    if !run.is_a {
        return repost_until_empty_message(&mut end);
    }
    let mut rng = fastrand::Rng::with_seed(run.seed);
    let mut killers = rng.fork();
    let killer = thread::spawn(move || {
        sleep_randomly(&mut killers);
        end_process(other);
    });
    let failures = stream(&mut end, &mut rng, u64::MAX);
    // The kernel may deregister a dead process's memory before it destroys the queue pair.
    let is_refusal = [Status::REMOTE_ACCESS, Status::REMOTE_OPERATION].contains(&failures[0]);
    assert!(failures[0] == Status::RETRY_EXCEEDED || is_refusal && !run.is_soft(), "{failures:?}");
    assert!(failures[1..].iter().all(|status| *status == Status::FLUSHED), "{failures:?}");
    killer.join().unwrap();
}

fn a_requester_killed_in_mid_transfer_holds_up_no_teardown(run: &Run) {
    let (mut end, other) = (connected_with_same_bytes(run), run.other_process());
    let mut rng = fastrand::Rng::with_seed(run.seed);
    if !run.is_a {
        panic!("the stream ended: {:?}", stream(&mut end, &mut rng, u64::MAX));
    }
    let arrived = rng.usize(1..50);
    (0..arrived).for_each(|_| _ = end.expect(u64::MAX, Status::SUCCESS));
    if rng.bool() {
        stop(other);
    }
    // The teardown races with the requester's death.
    kill(other, Signal::SIGKILL).unwrap();
    end.go(QpState::Error);
    let statuses: Vec<_> = (arrived..100).map(|_| end.completion().status).collect();
    assert!(statuses.is_sorted_by_key(|status| *status != Status::SUCCESS), "{statuses:?}");
    end.memory.deregister();
    end.go(QpState::Reset);
}

fn a_target_that_is_stopped_and_continued_loses_nothing(run: &Run) {
    let (mut end, other) = (connected_with_same_bytes(run), run.other_process());
    if !run.is_a {
        repost_until_empty_message(&mut end);
        return run.swap(());
    }
    let mut rng = fastrand::Rng::with_seed(run.seed);
    let mut stoppers = rng.fork();
    let stopper = thread::spawn(move || {
        for _ in 0..20 {
            sleep_randomly(&mut stoppers);
            stop(other);
            sleep_randomly(&mut stoppers);
            kill(other, Signal::SIGCONT).unwrap();
        }
    });
    while !stopper.is_finished() {
        assert_eq!(stream(&mut end, &mut rng, 100), []);
    }
    end.finish(end.work(Opcode::SEND, 0..0));
    run.swap(());
}

/// Side B repeats `work` until it fails. Side A stops side B at a random moment, and then runs
/// `revoke`.
fn with_stopped_requester(
    run: &Run,
    end: &mut End,
    other: Pid,
    rng: &mut fastrand::Rng,
    work: Work,
    revoke: impl FnOnce(&mut End),
) {
    run.swap(());
    if run.is_a {
        sleep_randomly(rng);
        stop(other);
        revoke(end);
    } else {
        while end.try_post(std::slice::from_ref(&work)).is_ok()
            && end.completion().status == Status::SUCCESS
        {}
    }
    run.swap(());
}

/// With heap memory, a target that polls copies a part of each message itself (the cooperative
/// copy).
fn large_sends_arrive_whole_at_a_target_that_polls_and_is_stopped(run: &Run) {
    const BYTES: usize = 3 << 20;
    let (mut end, other) = (run.connected_with(|qp| qp.receive_sges(2)), run.other_process());
    let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
    let (mut rng, mut stoppers) =
        (fastrand::Rng::with_seed(run.seed), fastrand::Rng::with_seed(!run.seed));
    let may_help = run.memory == MemoryKind::Heap
        && !ferroce_tests::sandbox::is_in_force()
        && Shortcuts::from_env().unwrap().contains(Shortcuts::COOPERATIVE_COPY);
    let (start, mut rounds, mut has_helped) = (Instant::now(), 0, false);
    while rounds < 30 || (may_help && !has_helped) {
        assert!(start.elapsed() < TIMEOUT, "the target has never copied");
        let length = rng.usize(60 << 10..=BYTES);
        let (from, cut) = (rng.usize(..=BYTES - length), rng.usize(..length));
        run.b(|| end.try_receive(0, &[block.sge(0..cut), block.sge(cut..BYTES)]).unwrap());
        if run.is_a {
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(Duration::from_micros(stoppers.u64(..400)));
                    stop(other);
                    thread::sleep(Duration::from_millis(stoppers.u64(..4)));
                    kill(other, Signal::SIGCONT).unwrap();
                });
                end.finish(Work::new(Opcode::SEND, &block, from..from + length));
                // After the completion, the program may overwrite the buffer.
                let sent = block.get(from..from + length);
                block.set(from, &vec![0; length]);
                thread::yield_now();
                block.set(from, &sent);
            });
        } else {
            let mut one = [WorkCompletion::default()];
            while end.cq.poll(&mut one).unwrap() == 0 {}
            assert_eq!((one[0].status, one[0].byte_len as usize), (Status::SUCCESS, length));
            block.holds(0, &block.theirs.clone()[from..from + length]);
        }
        has_helped = run.b(|| end.qp.counters().unwrap().kernel_copies > 0);
        rounds += 1;
    }
}

fn no_write_of_a_stopped_requester_lands_after_deregistration(run: &Run) {
    const BYTES: usize = 4 << 20;
    let (other, mut rng) = (run.other_process(), fastrand::Rng::with_seed(run.seed));
    for length in [8, 5000, BYTES].repeat(3) {
        let mut end = run.connected();
        let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
        let (work, mut successor) = (Work::new(Opcode::WRITE, &block, 0..length), None);
        with_stopped_requester(run, &mut end, other, &mut rng, work, |end| {
            block.deregister_unchecked();
            match run.memory {
                MemoryKind::Heap => block.set(0, &vec![0; BYTES]),
                // This buffer would get the same pages, if they were wrongly handed out again.
                MemoryKind::Library => successor = Some(end.pd.buffer(BYTES).unwrap()),
            }
            kill(other, Signal::SIGCONT).unwrap();
        });
        assert!(successor.is_none_or(|bytes| bytes[..] == vec![0; BYTES]));
    }
}

fn no_send_of_a_stopped_requester_lands_after_a_reset(run: &Run) {
    let (other, mut rng) = (run.other_process(), fastrand::Rng::with_seed(run.seed));
    for length in [8, 5000, End::BYTES].repeat(3) {
        let pd = run.device.protection_domain().unwrap();
        let cq = raw::CompletionQueue::new(&run.device, 4200, None).unwrap();
        let qp = with_short_timeout(raw::QueuePair::builder(&pd, &cq))
            .receive_depth(4096)
            .build()
            .unwrap();
        let mut end = run.connect(run.assemble(pd, cq, qp));
        run.a(|| (0..4096).for_each(|_| end.receive(1, 0..length)));
        let work = end.work(Opcode::SEND, 0..length);
        with_stopped_requester(run, &mut end, other, &mut rng, work, |end| {
            end.go(QpState::Reset);
            end.memory.set(0, &vec![0; length]);
            kill(other, Signal::SIGCONT).unwrap();
        });
    }
}

fn no_access_of_a_stopped_requester_lands_after_its_target_is_destroyed(run: &Run) {
    const BYTES: usize = 4 << 20;
    let (other, mut rng) = (run.other_process(), fastrand::Rng::with_seed(run.seed));
    let writes = [8, 100, 1500, 5000, BYTES].map(|length| (Opcode::WRITE, length));
    for (opcode, length) in [&writes[..], &[(Opcode::FETCH_AND_ADD, 8)]].concat().repeat(3) {
        let mut end = run.connected_with(with_short_timeout);
        let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
        let work = Work::new(opcode, &block, 0..length);
        with_stopped_requester(run, &mut end, other, &mut rng, work, |end| {
            end.qp = raw::QueuePair::builder(&end.pd, &end.cq).build().unwrap();
            block.set(0, &vec![0; BYTES]);
            kill(other, Signal::SIGCONT).unwrap();
        });
        // An atomic may have written its result here.
        run.b(|| block.may_hold_anything(0..8));
    }
}

fn no_write_of_a_stopped_requester_reaches_memory_that_is_mapped_later(run: &Run) {
    let (other, mut rng) = (run.other_process(), fastrand::Rng::with_seed(run.seed));
    let mut end = run.connected();
    let pages = Pages::new(&end.pd, End::BYTES, Damage::Replaced);
    let (address, key) = run.swap((pages.region.iova(), pages.region.rkey().0));
    let work = end.work(Opcode::WRITE, 0..End::BYTES).at(address, RemoteKey(key));
    with_stopped_requester(run, &mut end, other, &mut rng, work, |_| {
        pages.damage();
        kill(other, Signal::SIGCONT).unwrap();
    });
    run.a(|| pages.check_later_memory());

    // Peers must be able to copy by system call again, if they could before.
    let mut end = run.connected();
    let may_copy = run.memory == MemoryKind::Heap && !ferroce_tests::sandbox::is_in_force();
    run.b(|| {
        let start = Instant::now();
        while may_copy && end.qp.counters().unwrap().kernel_copies == 0 {
            assert!(start.elapsed() < TIMEOUT, "the peer no longer copies by system call");
            end.finish(end.work(Opcode::READ, 0..8));
        }
        end.memory.may_hold_anything(0..8);
    });
}
