//! What leaves a port, as a plain socket sees it.

use super::Link;
use super::batch::{Batch, BatchSink};
use super::context::LinkContext;
use super::faults::Faults;
use super::port::Port;
use super::route::Route;
use super::tap::Tap;
use crate::limits::QP_INDEX_BITS;
use crate::packet_counter::PacketCounter;
use crate::roce::icrc::Icrc;
use crate::roce::packet::{BTH_BYTES, Header, ICRC_BYTES};
use crate::roce::{PORT, Payload, Sink, opcode::Code};
use ferroce_driver::{GlobalRoute, QpNumber};
use std::io::{self, ErrorKind::Interrupted};
use std::iter;
use std::net::{IpAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// Routes from one port to plain sockets, which get each packet by itself.
fn routes<const N: usize>(tap: Option<Arc<Tap>>) -> [(Arc<Route>, UdpSocket); N] {
    let address = || IpAddr::from([127, fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255)]);
    let port = Arc::new(Port::open(&LinkContext::detached(), "test", address(), 0).unwrap());
    [(); N].map(|()| {
        let to = address();
        let socket = UdpSocket::bind((to, PORT)).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        (
            Route::new(
                (port.clone(), port.address()),
                &GlobalRoute::new(to.into(), 0),
                tap.clone(),
                None,
            ),
            socket,
        )
    })
}

/// A packet's number is in its header, and in each of its bytes.
fn filled_with(number: u8) -> impl FnOnce(&mut Payload<'_>) -> Result<(), ()> {
    move |into| {
        into.bytes.fill(number);
        Ok(())
    }
}

fn put(mut sink: BatchSink<'_>, slot: u32, (number, length): (u8, usize)) {
    let header = Header::new(Code::SEND_ONLY, QpNumber(slot << QP_INDEX_BITS), number.into());
    sink.send(&header, length, filled_with(number)).unwrap();
}

fn count(route: &Route, what: PacketCounter) -> u64 {
    route.link.context().counts()[what as usize]
}

/// Checks that this packet comes next, and gives the IPv4 ID that it was sealed for.
fn expect((route, socket): &(Arc<Route>, UdpSocket), (number, length): (u8, usize)) -> u16 {
    let mut room = [0; 8192];
    let is_over =
        |got: &io::Result<_>| !got.as_ref().is_err_and(|error| error.kind() == Interrupted);
    let bytes = iter::repeat_with(|| socket.recv(&mut room)).find(is_over).unwrap().unwrap();
    let packet = &mut room[..bytes];
    assert_eq!(packet[BTH_BYTES - 1..packet.len() - ICRC_BYTES], vec![number; length + 1]);
    Icrc::default().check(&route.header.addresses, 0, packet).unwrap()
}

#[test]
fn packets_of_any_lengths_and_for_anyone_leave_in_order() {
    let (routes, mut batch) = (routes::<2>(None), Batch::default());
    for seed in 0..200 {
        println!("seed {seed}");
        let (mut random, mut to) = (fastrand::Rng::with_seed(seed), 0);
        let packets = Vec::from_iter((0..random.u8(..60)).map(|number| {
            to ^= usize::from(random.u8(..40) == 0);
            (to, u32::from(random.u8(..8) == 0), (number, [0, 8, 8, 256][random.usize(..4)]))
        }));
        for &(to, slot, packet) in &packets {
            put(batch.to(&routes[to].0), slot, packet);
        }
        batch.flush();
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
    let ([peer], mut batch) = (routes(None), Batch::default());
    let not_sent = || count(&peer.0, PacketCounter::NotSent);
    let (before, too_many) = (not_sent(), 2000);
    peer.0.port().udp.segments.store(too_many, Relaxed);
    put(batch.to(&peer.0), 0, (1, 0));
    (0..too_many).for_each(|_| put(batch.to(&peer.0), 0, (2, 4)));
    (3..5).for_each(|number| put(batch.to(&peer.0), 0, (number, 8)));
    batch.flush();
    assert_eq!([(1, 0), (3, 8), (4, 8)].map(|packet| expect(&peer, packet)), [0, 0, 1]);
    assert!(not_sent() >= before + too_many as u64);
}

#[test]
fn the_packets_that_survive_a_loss_still_leave_in_one_datagram() {
    let faults = Faults { loss: 0.3, seed: 1, ..Faults::default() };
    let [peer] = routes(Some(Arc::new(Tap::new(&faults, None, Instant::now()))));
    let mut batch = Batch::default();
    (0..40).for_each(|number| put(batch.to(&peer.0), 0, (number, 8)));
    batch.flush();
    let lost = count(&peer.0, PacketCounter::InjectedLoss);
    assert!((1..40).contains(&lost));
    let mut last = None;
    for id in 0..40 - lost as u16 {
        let mut packet = [0; BTH_BYTES + 8 + ICRC_BYTES];
        assert_eq!(peer.1.recv(&mut packet).unwrap(), packet.len());
        assert_eq!(Icrc::default().check(&peer.0.header.addresses, 0, &mut packet), Some(id));
        assert!(last.replace(packet[BTH_BYTES]) < Some(packet[BTH_BYTES]));
    }
}
