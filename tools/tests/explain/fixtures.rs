//! The processes that `ferroce explain` examines. Each prints "ready" once it has reached its
//! state.

use crate::Fixture;
use ferroce::{
    Access, CompletionQueue, Device, DeviceBuilder, Link, Notify, QpAttributes, QpState, QueuePair,
    RemoteSlice, Request, SharedReceiveQueue, Transport, raw,
};
use ferroce_tests::pair::{Pair, pair, pair_with, success};
use ferroce_tests::{TIMEOUT, private_loopback};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::io::{Read, Write};
use std::time::Duration;
use std::{io, thread};

/// Prints "ready", and repeats `step` for ever. The process takes a name that would clear the
/// screen if it were printed unescaped.
pub(crate) fn then(mut step: impl FnMut()) -> ! {
    std::fs::write("/proc/self/comm", "a\x1b[2J\n\"b").unwrap();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("ready");
    loop {
        step();
    }
}

pub(crate) fn then_sleep() -> ! {
    then(thread::park)
}

fn then_wait_on(cq: &mut CompletionQueue) -> ! {
    then(|| cq.wait(Duration::MAX).unwrap().for_each(drop))
}

fn nothing() -> Request<()> {
    Request::write((), RemoteSlice::EMPTY)
}

/// A queue pair that never gives up on its peer.
fn unconnected_qp(
    device: DeviceBuilder,
) -> (QueuePair, CompletionQueue, ferroce::ProtectionDomain) {
    let device = device.open().unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
    (pd.queue_pair(&cq).timeout(0).build().unwrap(), cq, pd)
}

fn by_packets() -> DeviceBuilder {
    Device::builder().link(Link::Udp).addr(private_loopback())
}

/// Connects to the address on standard input, and then sends.
pub(crate) fn be_a_peer() {
    let address: ferroce::QpAddress = io::stdin().lines().next().unwrap().unwrap().parse().unwrap();
    let (mut qp, ..) = unconnected_qp(Device::builder().addr(address.gid().to_ip()));
    qp.connect(&address).unwrap();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("{}", qp.address());
    while io::stdin().read(&mut [0]).unwrap() == 1 {
        qp.post(Request::send("hello")).unwrap();
    }
}

fn with_a_peer(qp: &mut QueuePair) -> Fixture {
    with_a_peer_as("peer", qp)
}

fn with_a_peer_as(role: &str, qp: &mut QueuePair) -> Fixture {
    let mut peer = Fixture::start(role);
    writeln!(peer.0.stdin.as_ref().unwrap(), "{}", qp.address()).unwrap();
    qp.connect(&peer.read_line().parse().unwrap()).unwrap();
    peer
}

pub(crate) fn an_idle_program() {
    let Pair { mut b, mut b_cq, a: _a, .. } = pair();
    b.receive(0, ()).unwrap();
    then_wait_on(&mut b_cq)
}

pub(crate) fn a_busy_program() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    then(|| {
        a.post(nothing().unsignaled()).and_then(|()| a.post(nothing())).unwrap();
        drop(success(&mut a_cq));
    })
}

pub(crate) fn a_conversation_in_unsignaled_sends() {
    converse(2)
}

pub(crate) fn a_server_after_its_first_answer() {
    converse(1)
}

pub(crate) fn a_server_before_its_first_client() {
    let (mut qp, ..) = unconnected_qp(Device::builder());
    qp.receive(0, ()).unwrap();
    then_sleep()
}

pub(crate) fn a_conversation_on_two_queues() {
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

/// Runs `work` on a queue pair that is connected to itself, and then waits on the completion
/// channel.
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

pub(crate) fn an_armed_queue() {
    on_a_channel(|_, cq| cq.arm(Notify::Any).unwrap())
}

pub(crate) fn a_mended_queue_pair() {
    let Pair { mut a, mut b, mut a_cq, .. } = pair();
    a.post(Request::write("x", RemoteSlice::new(8, 1, ferroce::RemoteKey(1)))).unwrap();
    assert!(a_cq.next(TIMEOUT).unwrap().check().is_err());
    drop((a.reset().unwrap(), b.reset().unwrap()));
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    then_wait_on(&mut a_cq)
}

pub(crate) fn unsignaled_requests() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.receive(0, ()).unwrap();
    (0..3).for_each(|_| a.post(nothing().unsignaled()).unwrap());
    then(|| {
        a_cq.poll().unwrap().for_each(drop);
        thread::sleep(Duration::from_millis(1));
    })
}

/// Posts `count` empty writes on a loopback queue pair, whose completion queue has two entries.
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

pub(crate) fn a_queue_full_of_unsignaled_requests() {
    raw_writes(4, raw::SendFlags::empty())
}

pub(crate) fn an_overrun() {
    raw_writes(3, raw::SendFlags::SIGNALED)
}

pub(crate) fn a_peer_with_no_receive() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.post(Request::send("hello")).unwrap();
    then_wait_on(&mut a_cq)
}

pub(crate) fn a_peer_with_no_receive_by_packets() {
    let [(mut a, mut cq, _), (mut b, ..)] = [by_packets(), by_packets()].map(unconnected_qp);
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    (0..2).for_each(|_| a.post(Request::send("hello")).unwrap());
    then_wait_on(&mut cq)
}

pub(crate) fn no_receive_for_a_peer() {
    let (mut qp, mut cq, _) = unconnected_qp(Device::builder());
    let peer = with_a_peer(&mut qp);
    writeln!(peer.0.stdin.as_ref().unwrap()).unwrap();
    then_wait_on(&mut cq)
}

pub(crate) fn a_queue_pair_that_is_not_connected() {
    let (_qp, mut cq, _) = unconnected_qp(Device::builder());
    then_wait_on(&mut cq)
}

pub(crate) fn a_post_that_came_too_early() {
    let (mut qp, ..) = unconnected_qp(Device::builder());
    qp.post(nothing()).unwrap_err();
    then_sleep()
}

pub(crate) fn a_drained_send_queue() {
    let Pair { mut a, b: _b, .. } = pair();
    a.modify(&QpAttributes::to(QpState::SendQueueDrained)).unwrap();
    a.post(nothing()).unwrap();
    then_sleep()
}

pub(crate) fn a_disconnected_queue_pair() {
    let Pair { mut a, mut a_cq, b: _b, .. } = pair();
    a.modify(&QpAttributes::to(QpState::Error)).unwrap();
    then_wait_on(&mut a_cq)
}

pub(crate) fn a_peer_that_is_not_connected() {
    let [(mut a, mut cq, _), (b, ..)] = [(); 2].map(|()| unconnected_qp(Device::builder()));
    a.connect(&b.address()).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut cq)
}

pub(crate) fn a_peer_that_was_destroyed() {
    let Pair { mut a, mut a_cq, b, .. } = pair();
    a.receive(0, ()).unwrap();
    drop(b);
    then_wait_on(&mut a_cq)
}

/// Sends `signal` to the peer, and then waits for a message from that peer.
fn wait_for_signalled_peer(device: DeviceBuilder, signal: Signal) -> ! {
    let (mut qp, mut cq, _) = unconnected_qp(device);
    let peer = with_a_peer(&mut qp);
    qp.receive(0, ()).unwrap();
    kill(Pid::from_raw(peer.0.id() as i32), signal).unwrap();
    then_wait_on(&mut cq)
}

pub(crate) fn a_dead_peer() {
    wait_for_signalled_peer(Device::builder(), Signal::SIGKILL)
}

pub(crate) fn a_dead_peer_by_packets() {
    wait_for_signalled_peer(by_packets(), Signal::SIGKILL)
}

pub(crate) fn a_stopped_peer() {
    wait_for_signalled_peer(Device::builder(), Signal::SIGSTOP)
}

pub(crate) fn an_unreachable_peer() {
    let [(mut a, mut cq, _), (mut b, ..)] =
        [by_packets(), by_packets().partition(Duration::ZERO..Duration::MAX)].map(unconnected_qp);
    a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut cq)
}

pub(crate) fn a_stopped_program() {
    let _pair = pair();
    then(|| kill(Pid::this(), Signal::SIGSTOP).unwrap())
}

pub(crate) fn a_queue_that_nobody_polls() {
    let Pair { mut a, mut b, mut a_cq, b_cq: _neglected, .. } = pair();
    (0..2).for_each(|_| b.receive(0, ()).and_then(|()| a.post(Request::send(()))).unwrap());
    then_wait_on(&mut a_cq)
}

pub(crate) fn a_queue_that_was_armed_again_and_not_polled() {
    on_a_channel(|qp, cq| {
        cq.arm(Notify::Any).unwrap();
        qp.post(nothing()).unwrap();
        cq.arm(Notify::Any).unwrap();
    })
}

pub(crate) fn a_queue_that_was_never_armed() {
    on_a_channel(|_, _| ())
}

pub(crate) fn a_queue_that_was_not_armed_again() {
    on_a_channel(|qp, cq| {
        cq.arm(Notify::Any).unwrap();
        qp.post(nothing()).unwrap();
        drop(success(cq));
    })
}

pub(crate) fn a_bad_key() {
    let Pair { mut a, mut a_cq, pd, b: _b, .. } = pair();
    let memory = pd.expose(Access::REMOTE_READ).allocate(8).unwrap();
    a.post(Request::write("hello", memory.remote())).unwrap();
    a.post(nothing()).unwrap();
    then_wait_on(&mut a_cq)
}

pub(crate) fn a_receive_that_is_too_small() {
    let Pair { mut a, mut b, mut a_cq, mut b_cq, pd } = pair();
    b.receive(0, pd.buffer(2).unwrap()).unwrap();
    a.post(Request::send("hello")).unwrap();
    b_cq.next(TIMEOUT).unwrap().check().unwrap_err();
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

pub(crate) fn datagrams_after_the_last_receive() {
    let (_qp, mut cq) = short_of_receives(1, 3);
    then_wait_on(&mut cq)
}

pub(crate) fn datagrams_that_were_dropped_before_a_reset() {
    let (mut qp, _cq) = short_of_receives(0, 1);
    drop(qp.reset().unwrap());
    then_sleep()
}

pub(crate) fn datagrams_with_no_receive() {
    let (_qp, mut b_cq) = short_of_receives(0, 1);
    then_wait_on(&mut b_cq)
}

/// Queue pairs on one SRQ with room for 16 receives, of which none is posted.
fn on_an_empty_srq(count: usize) -> (Vec<QueuePair>, SharedReceiveQueue, CompletionQueue) {
    let device = Device::open().unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(4096).unwrap());
    let srq = pd.shared_receive_queue(16, 1).unwrap();
    let qp = |_| pd.queue_pair(&cq).send_depth(16).shared_receive_queue(&srq).build().unwrap();
    ((0..count).map(qp).collect(), srq, cq)
}

/// Connects a new queue pair to `server`, and posts sends there.
fn client_of(server: &mut QueuePair, sends: usize) -> (QueuePair, CompletionQueue) {
    let (mut qp, cq, _) = unconnected_qp(Device::builder());
    qp.connect(&server.address()).and_then(|()| server.connect(&qp.address())).unwrap();
    (0..sends).for_each(|_| qp.post(Request::send(())).unwrap());
    (qp, cq)
}

pub(crate) fn an_empty_shared_receive_queue() {
    let (mut qps, _srq, mut cq) = on_an_empty_srq(20);
    let _clients: Vec<_> = qps.iter_mut().map(|qp| client_of(qp, 1)).collect();
    then_wait_on(&mut cq)
}

pub(crate) fn an_empty_shared_receive_queue_with_peers_elsewhere() {
    let (mut qps, _srq, mut cq) = on_an_empty_srq(3);
    let peers: Vec<_> = qps.iter_mut().map(with_a_peer).collect();
    peers.iter().for_each(|peer| peer.0.stdin.as_ref().unwrap().write_all(b"x").unwrap());
    then_wait_on(&mut cq)
}

/// Connects to the address on standard input, and never posts a receive.
pub(crate) fn be_a_peer_with_an_empty_srq() {
    let (mut qps, _srq, mut cq) = on_an_empty_srq(1);
    qps[0].connect(&io::stdin().lines().next().unwrap().unwrap().parse().unwrap()).unwrap();
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("{}", qps[0].address());
    cq.wait(Duration::MAX).unwrap().for_each(drop);
}

pub(crate) fn an_empty_shared_receive_queue_of_a_peer() {
    let (mut qp, mut cq, _) = unconnected_qp(Device::builder());
    let _peer = with_a_peer_as("srq-peer", &mut qp);
    qp.post(Request::send(())).unwrap();
    then_wait_on(&mut cq)
}

/// The server takes one message every few milliseconds, and its clients always have more.
pub(crate) fn a_shared_receive_queue_under_backpressure() {
    let (mut qps, mut srq, mut cq) = on_an_empty_srq(40);
    let mut clients: Vec<_> = qps.iter_mut().map(|qp| client_of(qp, 1)).collect();
    srq.receive(0, ()).unwrap();
    then(|| {
        for (qp, cq) in &mut clients {
            cq.poll().unwrap().for_each(|_| qp.post(Request::send(())).unwrap());
        }
        thread::sleep(Duration::from_millis(5));
        cq.poll().unwrap().for_each(|_| srq.receive(0, ()).unwrap());
    })
}
