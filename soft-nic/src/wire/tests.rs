//! What leaves a port, as a plain socket sees it.

use super::lending::Lender;
use super::outbound::{Batch, Outlet};
use super::port::{Port, Route};
use crate::limits::QP_INDEX_BITS;
use crate::nic::Running;
use crate::roce::icrc::Icrc;
use crate::roce::packet::{BTH_BYTES, Header, ICRC_BYTES};
use crate::roce::{PORT, Payload, Sink, opcode::Code, tally::Count};
use ferroce_driver::{GlobalRoute, QpNumber};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use std::ffi::c_int;
use std::io::{self, ErrorKind::Interrupted};
use std::net::{IpAddr, UdpSocket};
use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{iter, thread};

/// Routes from one port to plain sockets, which get each packet by itself.
fn routes<const N: usize>() -> [(Arc<Route>, UdpSocket); N] {
    let address = || IpAddr::from([127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)]);
    let port = Arc::new(Port::open("test", address(), 0).unwrap());
    [(); N].map(|()| {
        let to = address();
        let socket = UdpSocket::bind((to, PORT)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        (Route::new(port.clone(), &GlobalRoute::new(to.into(), 0), None), socket)
    })
}

/// A packet's number is in its header, and in each of its bytes.
fn filled_with(number: u8) -> impl FnOnce(&mut Payload<'_>) -> Result<(), ()> {
    move |into| {
        into.bytes.fill(number);
        Ok(())
    }
}

fn put(mut outlet: Outlet<'_>, slot: u32, (number, length): (u8, usize)) {
    let header = Header::new(Code::SEND_ONLY, QpNumber(slot << QP_INDEX_BITS), number.into());
    outlet.send(&header, length, filled_with(number)).unwrap();
}

/// Checks that this packet comes next, and gives the IPv4 ID that it was sealed for.
fn expect((route, socket): &(Arc<Route>, UdpSocket), (number, length): (u8, usize)) -> u16 {
    let mut room = [0; 8192];
    let is_over =
        |got: &io::Result<_>| !got.as_ref().is_err_and(|error| error.kind() == Interrupted);
    let bytes = iter::repeat_with(|| socket.recv(&mut room)).find(is_over).unwrap().unwrap();
    let packet = &mut room[..bytes];
    assert_eq!(packet[BTH_BYTES - 1..packet.len() - ICRC_BYTES], vec![number; length + 1]);
    Icrc::default().check(&route.envelope, 0, packet).unwrap()
}

#[test]
fn packets_of_any_lengths_and_for_anyone_leave_in_order() {
    let (nic, routes, mut batch) = (Running::get().unwrap(), routes::<2>(), Batch::default());
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut random, mut to) = (fastrand::Rng::with_seed(seed), 0);
        let packets = Vec::from_iter((0..random.u8(..60)).map(|number| {
            to ^= usize::from(random.u8(..40) == 0);
            (to, u32::from(random.u8(..8) == 0), (number, [0, 8, 8, 256][random.usize(..4)]))
        }));
        for &(to, slot, packet) in &packets {
            put(batch.to(&nic.wire, &routes[to].0), slot, packet);
        }
        batch.flush(&nic.wire);
        let mut last = None;
        for (to, slot, packet) in packets {
            // Only a packet for the same process can share the datagram of the one before.
            let id = expect(&routes[to], packet);
            assert!(id == 0 || last == Some((to, slot, id - 1)));
            last = Some((to, slot, id));
        }
    }
}

#[test]
fn a_datagram_that_the_kernel_refuses_keeps_no_other_back() {
    let (nic, [peer], mut batch) = (Running::get().unwrap(), routes(), Batch::default());
    let not_sent = || nic.wire.counts()[Count::NotSent as usize].1;
    let (before, too_many) = (not_sent(), 2000);
    peer.0.port.segments.store(too_many, Relaxed);
    put(batch.to(&nic.wire, &peer.0), 0, (1, 0));
    (0..too_many).for_each(|_| put(batch.to(&nic.wire, &peer.0), 0, (2, 4)));
    (3..5).for_each(|number| put(batch.to(&nic.wire, &peer.0), 0, (number, 8)));
    batch.flush(&nic.wire);
    assert_eq!([(1, 0), (3, 8), (4, 8)].map(|packet| expect(&peer, packet)), [0, 0, 1]);
    assert!(not_sent() >= before + too_many as u64);
}

/// Sends a run as one turn, and says whether it was lent. If not, nothing has been sent.
fn lend(
    lender: &mut Lender,
    route: &Route,
    numbers: impl Iterator<Item = u32>,
    mtu: usize,
) -> bool {
    let (nic, mut numbers) = (Running::get().unwrap(), numbers.peekable());
    let lends = lender.begin(route, *numbers.peek().unwrap(), mtu);
    for psn in numbers.filter(|_| lends) {
        let header = Header::new(Code::SEND_ONLY, QpNumber(2), psn);
        assert!(lender.takes(&nic.wire, route, &header, mtu));
        lender.put(route, &header, filled_with(psn as u8)).unwrap();
    }
    lender.end_turn(&nic.wire, route);
    lends
}

/// One whose first trial of lending has begun.
fn lender(peer: &(Arc<Route>, UdpSocket), mtu: usize) -> Lender {
    let mut lender = Lender::default();
    assert!((0..100).any(|_| lend(&mut lender, &peer.0, 0..1, mtu)));
    expect(peer, (0, mtu));
    lender
}

#[test]
fn a_lent_run_goes_round_the_ring_and_fills_its_datagrams() {
    let [peer] = routes();
    for (mtu, per_datagram, count) in [(256, 64, 130), (1024, 62, 64), (4096, 15, 20)] {
        let mut lender = lender(&peer, mtu);
        for first in [1, 250, (1 << 24) - 3, u32::MAX - 9] {
            let numbers = (0..count).map(|index| first.wrapping_add(index));
            assert!(lend(&mut lender, &peer.0, numbers.clone(), mtu));
            for (index, psn) in (0..).zip(numbers) {
                assert_eq!(expect(&peer, (psn as u8, mtu)), index % per_datagram);
            }
        }
    }
}

#[test]
fn a_packet_of_another_shape_or_number_ends_a_run() {
    let (nic, [peer]) = (Running::get().unwrap(), routes());
    let (mut lender, (wire, route)) = (lender(&peer, 256), (&nic.wire, &*peer.0));
    let header = |code, psn| Header::new(code, QpNumber(2), psn);
    for (code, psn, length) in
        [(Code::SEND_ONLY, 9, 256), (Code::SEND_ONLY, 8, 255), (Code::ACKNOWLEDGE, 8, 256)]
    {
        assert!(lender.begin(route, 7, 256));
        lender.put(route, &header(Code::SEND_ONLY, 7), filled_with(7)).unwrap();
        assert!(lender.put(route, &header(Code::SEND_ONLY, 8), |_| Err(())).is_err());
        assert!(!lender.takes(wire, route, &header(code, psn), length));
        expect(&peer, (7, 256));
    }
}

#[test]
fn a_lent_packet_outlives_its_connection() {
    let [peer] = routes();
    assert!(lend(&mut lender(&peer, 4096), &peer.0, 1..5, 4096));
    assert_eq!([1, 2, 3, 4].map(|number| expect(&peer, (number, 4096))), [0, 1, 2, 3]);
}

#[test]
fn another_threads_packets_stay_out_of_a_lent_datagram() {
    let (nic, [bulk, small]) = (Running::get().unwrap(), routes());
    let mut batch = Batch::default();
    thread::scope(|scope| {
        let lending = scope.spawn(|| {
            for _ in 0..100 {
                let mut lender = lender(&bulk, 1024);
                for _ in 0..5 {
                    assert!(lend(&mut lender, &bulk.0, 1..4, 1024));
                    assert_eq!([1, 2, 3].map(|number| expect(&bulk, (number, 1024))), [0, 1, 2]);
                }
            }
        });
        for count in [1, 2].into_iter().cycle().take_while(|_| !lending.is_finished()) {
            (0..count).for_each(|_| put(batch.to(&nic.wire, &small.0), 0, (9, 8)));
            batch.flush(&nic.wire);
            (0..count).for_each(|id| assert_eq!(expect(&small, (9, 8)), id));
        }
    });
}

#[test]
fn signals_cut_no_lent_packet_short() {
    extern "C" fn ignore(_: c_int) {}
    let handler = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGURG, &handler) }.unwrap();
    let lending = thread::spawn(|| {
        let [peer] = routes();
        for first in 0..300 {
            assert!(lend(&mut lender(&peer, 1024), &peer.0, first..first + 62, 1024));
            (0..62).for_each(|id| assert_eq!(expect(&peer, ((first + id) as u8, 1024)), id as u16));
        }
    });
    while !lending.is_finished() {
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(lending.as_pthread_t(), libc::SIGURG) };
        thread::sleep(Duration::from_micros(20));
    }
    lending.join().unwrap();
}
