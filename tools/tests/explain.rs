//! `ferroce explain`. Each case is a process that gets itself into one kind of trouble, or into none.

use ferroce::{
    Access, CompletionQueue, Device, DeviceBuilder, Link, Notify, QpAttributes, QpState, QueuePair,
    RemoteSlice, Request, Transport, raw,
};
use ferroce_tests::pair::{Pair, pair, pair_with, success};
use ferroce_tests::{PATIENCE, private_loopback};
use libtest_mimic::{Arguments, Trial};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, io, thread};

const ROLE: &str = "FERROCE_TEST_ROLE";

/// The process, the codes that must be found (with a `?` as advice), and words that must be said.
macro_rules! cases {
    ($($body:ident: [$($code:literal),*], $words:literal;)*) => {
        const CASES: &[(&str, fn(), &[&str], &str)] = &[$((stringify!($body), $body, &[$($code),*], $words)),*];
    };
}

cases! {
    an_idle_program: [], "Nothing is stuck: it is idle";
    a_busy_program: [], "requests are completing";
    a_conversation_in_unsignaled_sends: [], "Nothing is stuck";
    a_conversation_on_two_queues: [], "Nothing is stuck";
    datagrams_that_were_dropped_before_a_reset: [], "Nothing is stuck";
    a_server_after_its_first_answer: ["unsignaled?"], "ADVICE";
    a_server_before_its_first_client: ["qp-not-ready?"], "ADVICE";
    an_armed_queue: [], "Nothing is stuck";
    an_idle_job: [], "Nothing is stuck";
    a_mended_queue_pair: [], "Nothing is stuck";
    unsignaled_requests: ["unsignaled"], "its send queue (3) are unsignaled";
    a_queue_full_of_unsignaled_requests: ["unsignaled"], "full for good";
    a_peer_with_no_receive: ["peer-has-no-receive"], "the send of 5 bytes";
    a_peer_with_no_receive_by_packets: ["peer-has-no-receive", "no-receive"], "with 1 more behind it";
    no_receive_for_a_peer: ["no-receive"], "waits with the send";
    a_queue_pair_that_is_not_connected: ["qp-not-ready"], "it is in INIT";
    a_post_that_came_too_early: ["qp-not-ready"], "has been refused";
    a_drained_send_queue: ["qp-not-ready"], "it is in SQD";
    a_disconnected_queue_pair: ["qp-not-ready"], "has been disconnected";
    a_peer_that_is_not_connected: ["peer-not-ready"], "it is in INIT";
    a_peer_that_was_destroyed: ["peer-not-ready"], "does not exist";
    a_dead_peer: ["peer-dead"], "its process has ended";
    a_dead_peer_by_packets: ["peer-dead"], "its process has ended";
    a_stopped_peer: ["peer-stopped"], "kill -CONT";
    an_unreachable_peer: ["peer-unreachable"], "UDP port 4791";
    a_stopped_program: ["stopped"], "kill -CONT";
    a_queue_that_nobody_polls: ["cq-not-polled"], "holds 2 completions";
    a_queue_that_was_armed_too_late: ["cq-not-polled"], "before it was armed";
    a_queue_that_was_never_armed: ["cq-not-armed"], "was never armed";
    a_queue_that_was_not_armed_again: ["cq-not-armed"], "not armed again";
    an_overrun: ["cq-overrun"], "its 2 entries";
    a_bad_key: ["earlier-error", "earlier-error"], "the write of 5 bytes at 0x";
    a_receive_that_is_too_small: ["earlier-error", "earlier-error"], "the receive of 2 bytes";
    datagrams_with_no_receive: ["dropped"], "dropped 1 message";
    datagrams_after_the_last_receive: ["dropped"], "dropped 2 messages";
}

fn main() -> ExitCode {
    match env::var(ROLE).as_deref() {
        Ok("peer") => be_a_peer(),
        Ok(role) => CASES.iter().find(|case| case.0 == role).unwrap().1(),
        Err(_) => {
            let cases = CASES
                .iter()
                .map(|&(name, _, codes, words)| trial(name, move || examine(name, codes, words)));
            let others = [
                trial("a_parent_stands_for_its_children", through_a_parent),
                trial("refusals", refusals),
            ];
            return libtest_mimic::run(&Arguments::from_args(), cases.chain(others).collect())
                .exit_code();
        }
    }
    ExitCode::SUCCESS
}

fn trial(name: &str, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

/// It is killed when this is dropped, or when its parent is.
struct Patient(Child);

impl Patient {
    fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(ROLE, role).env("FERROCE_DEVICE", "soft0");
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn hear(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap())
            .lines()
            .next()
            .expect("it has failed")
            .unwrap()
    }
}

impl Drop for Patient {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn explain(arguments: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_ferroce"))
        .args(["explain", "-w", "40ms"])
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// A process that is kept from its core looks stuck, so a wrong answer is asked for again.
fn eventually(mut check: impl FnMut() -> Result<(), String>) {
    let start = Instant::now();
    while let Err(answer) = check() {
        assert!(start.elapsed() < PATIENCE, "{answer}");
    }
}

fn examine(role: &str, codes: &[&str], words: &str) {
    let mut patient = Patient::start(role);
    assert_eq!(patient.hear(), "ready");
    let (pid, wanted) =
        (patient.0.id(), Some(i32::from(codes.iter().any(|code| !code.ends_with('?')))));
    eventually(|| {
        let ((status, json), (_, text)) =
            (explain(&format!("{pid} --json")), explain(&pid.to_string()));
        let report: Value = serde_json::from_str(&json).expect(&json);
        let findings = report["findings"].as_array().unwrap();
        assert!(
            findings.iter().all(|finding| finding["remedy"] != ""
                && (finding["qp"].is_u64() || finding["code"] == "stopped")),
            "{json}"
        );
        assert!(
            text.lines()
                .all(|line| line.chars().count() <= 100 && !line.contains(char::is_control)),
            "{text}"
        );
        let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let is_right = status == wanted
            && findings
                .iter()
                .map(|finding| &finding["code"])
                .eq(codes.iter().map(|code| code.trim_end_matches('?')))
            && flowing.contains(words);
        is_right.then_some(()).ok_or(text)
    });
}

fn through_a_parent() {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "\"$0\"; :"])
        .arg(env::current_exe().unwrap())
        .env(ROLE, "an_overrun")
        .env("FERROCE_DEVICE", "soft0");
    let mut shell = Patient(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    shell.hear();
    let (status, said) = explain(&shell.0.id().to_string());
    assert!(status == Some(1) && said.contains("[cq-overrun]"), "{said}");
}

fn refusals() {
    let sleeper = Patient(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    for (pid, code, words) in [
        ("2147483647", 1, "there is no process"),
        (&sleeper.0.id().to_string(), 1, "does not have the soft NIC open"),
        ("me", 2, "<PID>"),
    ] {
        let (status, said) = explain(pid);
        assert!(status == Some(code) && said.contains(words), "{said}");
    }
}

/// Does `step` for ever. It has a name that would clear the screen.
fn then(mut step: impl FnMut()) -> ! {
    std::fs::write("/proc/self/comm", "a\x1b[2J\n\"b").unwrap();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("ready");
    loop {
        step();
    }
}

fn then_sleep() -> ! {
    then(thread::park)
}

fn then_wait_on(cq: &mut CompletionQueue) -> ! {
    then(|| cq.wait(Duration::MAX).unwrap().for_each(drop))
}

fn nothing() -> Request<()> {
    Request::write((), RemoteSlice::EMPTY)
}

/// A queue pair that never gives up on its peer.
fn alone(device: DeviceBuilder) -> (QueuePair, CompletionQueue, ferroce::ProtectionDomain) {
    let device = device.open().unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
    (pd.queue_pair(&cq).timeout(0).build().unwrap(), cq, pd)
}

fn by_packets() -> DeviceBuilder {
    Device::builder().link(Link::Udp).addr(private_loopback())
}

/// Connects to the address on standard input, and then sends.
fn be_a_peer() {
    let address: ferroce::QpAddress = io::stdin().lines().next().unwrap().unwrap().parse().unwrap();
    let (mut qp, ..) = alone(Device::builder().addr(address.gid().to_ip()));
    qp.connect(&address).unwrap();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("{}", qp.address());
    while io::stdin().read(&mut [0]).unwrap() == 1 {
        qp.post(Request::send("hello")).unwrap();
    }
}

fn with_a_peer(qp: &mut QueuePair) -> Patient {
    let mut peer = Patient::start("peer");
    writeln!(peer.0.stdin.as_ref().unwrap(), "{}", qp.address()).unwrap();
    qp.connect(&peer.hear().parse().unwrap()).unwrap();
    peer
}

fn an_idle_program() {
    let Pair { mut b, mut b_cq, a: _a, .. } = pair();
    b.receive(0, ()).unwrap();
    then_wait_on(&mut b_cq)
}

fn a_busy_program() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    then(|| {
        a.post(nothing().unsignaled()).and_then(|()| a.post(nothing())).unwrap();
        drop(success(&mut a_cq));
    })
}

fn a_conversation_in_unsignaled_sends() {
    converse(2)
}

fn a_server_after_its_first_answer() {
    converse(1)
}

fn a_server_before_its_first_client() {
    let (mut qp, ..) = alone(Device::builder());
    qp.receive(0, ()).unwrap();
    then_sleep()
}

fn a_conversation_on_two_queues() {
    let device = Device::open().unwrap();
    let [mut sends, mut receives] = [256; 2].map(|room| device.completion_queue(room).unwrap());
    let pd = device.protection_domain().unwrap();
    let mut qp = pd.queue_pair(&sends).receive_cq(&receives).build().unwrap();
    qp.connect(&qp.address()).unwrap();
    (0..3).for_each(|_| qp.receive(0, ()).unwrap());
    (0..2).for_each(|_| qp.post(Request::send(()).unsignaled()).unwrap());
    then(|| {
        [&mut sends, &mut receives].into_iter().for_each(|cq| cq.poll().unwrap().for_each(drop));
        thread::sleep(Duration::from_millis(1));
    })
}

fn converse(exchanges: usize) -> ! {
    let Pair { mut a, mut b, mut a_cq, mut b_cq, .. } = pair();
    a.receive(0, ()).unwrap();
    for _ in 0..exchanges {
        a.receive(0, ()).and_then(|()| b.receive(0, ())).unwrap();
        a.post(Request::send(()).unsignaled())
            .and_then(|()| b.post(Request::send(()).unsignaled()))
            .unwrap();
        drop((success(&mut a_cq), success(&mut b_cq)));
    }
    then_wait_on(&mut a_cq)
}

/// Runs `work` on a queue pair that is connected to itself, and then waits on its channel.
fn on_a_channel(work: fn(&mut QueuePair, &mut CompletionQueue)) -> ! {
    let device = Device::open().unwrap();
    let channel = device.completion_channel().unwrap();
    let mut cq = channel.completion_queue(256).unwrap();
    let mut qp = device.protection_domain().unwrap().queue_pair(&cq).build().unwrap();
    qp.connect(&qp.address()).unwrap();
    qp.receive(0, ()).unwrap();
    work(&mut qp, &mut cq);
    then(|| _ = channel.next(Duration::MAX).unwrap())
}

fn an_armed_queue() {
    on_a_channel(|_, cq| cq.arm(Notify::Any).unwrap())
}

fn an_idle_job() {
    let idle = |job: &ferroce_fabric::Job| {
        let mut endpoint = job.endpoint(0)?;
        let window = endpoint.window::<u8>(1)?;
        endpoint.put(&[1], window.at((job.rank() + 1) % 3, 0))?;
        endpoint.fence(&window)?;
        if job.rank() == 0 {
            then_sleep();
        }
        endpoint.barrier()
    };
    ferroce_fabric::Job::builder().run(3, idle).unwrap();
}

fn a_mended_queue_pair() {
    let Pair { mut a, mut b, mut a_cq, .. } = pair();
    a.post(Request::write("x", RemoteSlice::new(8, 1, ferroce::RemoteKey(1)))).unwrap();
    assert!(a_cq.next(PATIENCE).unwrap().check().is_err());
    drop((a.reset().unwrap(), b.reset().unwrap()));
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    then_wait_on(&mut a_cq)
}

fn unsignaled_requests() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.receive(0, ()).unwrap();
    (0..3).for_each(|_| a.post(nothing().unsignaled()).unwrap());
    then(|| {
        a_cq.poll().unwrap().for_each(drop);
        thread::sleep(Duration::from_millis(1));
    })
}

/// Posts `count` empty writes to itself, on a completion queue of two entries.
fn raw_writes(count: usize, flags: raw::SendFlags) -> ! {
    let device = Device::open().unwrap();
    let (pd, cq) =
        (device.protection_domain().unwrap(), raw::CompletionQueue::new(&device, 2, None).unwrap());
    let mut qp = raw::QueuePair::builder(&pd, &cq).send_depth(4).build().unwrap();
    qp.connect(&qp.address()).unwrap();
    let mut request = raw::SendRequest::new(0, raw::Opcode::WRITE, &[]);
    request.flags = flags;
    // SAFETY: the requests have no memory.
    unsafe { qp.post_send(&mut vec![request; count]) }.unwrap();
    then_sleep()
}

fn a_queue_full_of_unsignaled_requests() {
    raw_writes(4, raw::SendFlags::empty())
}

fn an_overrun() {
    raw_writes(3, raw::SendFlags::SIGNALED)
}

fn a_peer_with_no_receive() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.post(Request::send("hello")).unwrap();
    then_wait_on(&mut a_cq)
}

fn a_peer_with_no_receive_by_packets() {
    let [(mut a, mut cq, _), (mut b, ..)] = [by_packets(), by_packets()].map(alone);
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    (0..2).for_each(|_| a.post(Request::send("hello")).unwrap());
    then_wait_on(&mut cq)
}

fn no_receive_for_a_peer() {
    let (mut qp, mut cq, _) = alone(Device::builder());
    let peer = with_a_peer(&mut qp);
    writeln!(peer.0.stdin.as_ref().unwrap()).unwrap();
    then_wait_on(&mut cq)
}

fn a_queue_pair_that_is_not_connected() {
    let (_qp, mut cq, _) = alone(Device::builder());
    then_wait_on(&mut cq)
}

fn a_post_that_came_too_early() {
    let (mut qp, ..) = alone(Device::builder());
    qp.post(nothing()).unwrap_err();
    then_sleep()
}

fn a_drained_send_queue() {
    let Pair { mut a, b: _b, .. } = pair();
    a.modify(&QpAttributes::to(QpState::SendQueueDrained)).unwrap();
    a.post(nothing()).unwrap();
    then_sleep()
}

fn a_disconnected_queue_pair() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.modify(&QpAttributes::to(QpState::Error)).unwrap();
    then_wait_on(&mut a_cq)
}

fn a_peer_that_is_not_connected() {
    let [(mut a, mut cq, _), (b, ..)] = [(); 2].map(|()| alone(Device::builder()));
    a.connect(&b.address()).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut cq)
}

fn a_peer_that_was_destroyed() {
    let Pair { mut a, mut a_cq, b, .. } = pair();
    a.receive(0, ()).unwrap();
    drop(b);
    then_wait_on(&mut a_cq)
}

/// Waits for a message from a peer that has had `signal`.
fn deserted(device: DeviceBuilder, signal: Signal) -> ! {
    let (mut qp, mut cq, _) = alone(device);
    let peer = with_a_peer(&mut qp);
    qp.receive(0, ()).unwrap();
    kill(Pid::from_raw(peer.0.id() as i32), signal).unwrap();
    then_wait_on(&mut cq)
}

fn a_dead_peer() {
    deserted(Device::builder(), Signal::SIGKILL)
}

fn a_dead_peer_by_packets() {
    deserted(by_packets(), Signal::SIGKILL)
}

fn a_stopped_peer() {
    deserted(Device::builder(), Signal::SIGSTOP)
}

fn an_unreachable_peer() {
    let [(mut a, mut cq, _), (mut b, ..)] =
        [by_packets(), by_packets().partition(Duration::ZERO..Duration::MAX)].map(alone);
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut cq)
}

fn a_stopped_program() {
    let _pair = pair();
    then(|| kill(Pid::this(), Signal::SIGSTOP).unwrap())
}

fn a_queue_that_nobody_polls() {
    let Pair { mut a, mut b, mut a_cq, b_cq: _neglected, .. } = pair();
    (0..2).for_each(|_| b.receive(0, ()).and_then(|()| a.post(Request::send(()))).unwrap());
    then_wait_on(&mut a_cq)
}

fn a_queue_that_was_armed_too_late() {
    on_a_channel(|qp, cq| {
        qp.post(nothing()).unwrap();
        cq.arm(Notify::Any).unwrap();
    })
}

fn a_queue_that_was_never_armed() {
    on_a_channel(|_, _| ())
}

fn a_queue_that_was_not_armed_again() {
    on_a_channel(|qp, cq| {
        cq.arm(Notify::Any).unwrap();
        qp.post(nothing()).unwrap();
        drop(success(cq));
    })
}

fn a_bad_key() {
    let Pair { mut a, mut a_cq, pd, b: _b, .. } = pair();
    let memory = pd.expose(Access::REMOTE_READ).allocate(8).unwrap();
    a.post(Request::write("hello", memory.remote())).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut a_cq)
}

fn a_receive_that_is_too_small() {
    let Pair { mut a, mut b, mut a_cq, mut b_cq, pd } = pair();
    b.receive(0, pd.buffer(2).unwrap()).unwrap();
    a.post(Request::send("hello")).unwrap();
    b_cq.next(PATIENCE).unwrap().check().unwrap_err();
    then_wait_on(&mut a_cq)
}

/// A queue pair that has been sent more datagrams than it had receives.
fn short_of_receives(receives: usize, datagrams: usize) -> (QueuePair, CompletionQueue) {
    let Pair { mut a, mut b, mut a_cq, b_cq, pd } = pair_with(|qp| qp.transport(Transport::Ud));
    (0..receives).for_each(|_| b.receive(0, pd.buffer(64).unwrap()).unwrap());
    for _ in 0..datagrams {
        a.post(Request::send("hello").to(&pd.destination(&b.address()).unwrap())).unwrap();
        drop(success(&mut a_cq));
    }
    (b, b_cq)
}

fn datagrams_after_the_last_receive() {
    let (_qp, mut cq) = short_of_receives(1, 3);
    then_wait_on(&mut cq)
}

fn datagrams_that_were_dropped_before_a_reset() {
    let (mut qp, _cq) = short_of_receives(0, 1);
    drop(qp.reset().unwrap());
    then_sleep()
}

fn datagrams_with_no_receive() {
    let (_qp, mut b_cq) = short_of_receives(0, 1);
    then_wait_on(&mut b_cq)
}
