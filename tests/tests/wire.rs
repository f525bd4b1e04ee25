//! The soft NIC's packets as programs meet them: faults, capture, multicast and errors.

#![forbid(unsafe_code)]

use ferroce::{
    Access, CompletionQueue, Connection, Destination, Device, DeviceBuilder, Error, ErrorKind,
    GRH_BYTES, Link, Listener, ProtectionDomain, QueuePair, QueuePairBuilder, Request, Status,
    Transport,
};
use ferroce_tests::pair::success;
use ferroce_tests::{TIMEOUT, private_loopback};
use std::net::{IpAddr, UdpSocket};
use std::time::{Duration, Instant};
use std::{fs, thread};

struct Host {
    qp: QueuePair,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

fn soft() -> DeviceBuilder {
    Device::builder().device("soft0").addr(private_loopback())
}

fn host(device: DeviceBuilder, settings: fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>) -> Host {
    let device = device.open().unwrap();
    let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(2048).unwrap());
    Host { qp: settings(pd.queue_pair(&cq).receive_depth(1024)).build().unwrap(), cq, pd }
}

fn connected(
    devices: [DeviceBuilder; 2],
    settings: fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>,
) -> [Host; 2] {
    let [mut a, mut b] = devices.map(|device| host(device, settings));
    a.qp.connect(&b.qp.address()).unwrap();
    b.qp.connect(&a.qp.address()).unwrap();
    [a, b]
}

fn datagrams(device: DeviceBuilder) -> Host {
    host(device, |qp| qp.transport(Transport::Ud))
}

#[track_caller]
fn says(error: Error, kind: ErrorKind, words: &str) {
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

#[test]
fn a_connection_gets_through_every_fault_whichever_end_asks_for_them() {
    for faulty in 0..2 {
        let mut devices = [soft(), soft()];
        let delay = Duration::from_micros(100);
        devices[faulty] = soft().loss(0.1).duplicate(0.1).reorder(0.1).corrupt(0.05).delay(delay);
        let [mut a, mut b] = devices.map(|device| host(device, |qp| qp.timeout(20)));
        println!("{}", [&a, &b][faulty].pd.device().reason());
        let listener = Listener::bind(b.pd.device(), (b.pd.device().addr().unwrap(), 0)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                Connection::connect(&mut a.qp, listener.local_addr(), &[], TIMEOUT).unwrap()
            });
            listener.next(TIMEOUT).unwrap().accept(&mut b.qp, &[], TIMEOUT).unwrap();
        });
        let target = b.pd.expose(Access::REMOTE).allocate(100_008).unwrap();
        let (word, page) = (target.remote().slice(..8), target.remote().slice(8..));
        for round in 0..10u8 {
            let mut bytes = a.pd.buffer(100_000).unwrap();
            fastrand::fill(&mut bytes);
            let bytes = bytes.freeze();
            b.qp.receive(0, b.pd.buffer(100_000).unwrap()).unwrap();
            a.qp.post(Request::write(bytes.clone(), page)).unwrap();
            a.qp.post(Request::fetch_and_add(a.pd.buffer(8).unwrap(), word, 1)).unwrap();
            a.qp.post(Request::read(a.pd.buffer(100_000).unwrap(), page)).unwrap();
            a.qp.post(Request::send(bytes.clone())).unwrap();
            let [_, old, read, _] = [(); 4].map(|()| success(&mut a.cq));
            assert_eq!(old.data(), u64::from(round).to_ne_bytes());
            assert!(read.data() == &bytes[..] && success(&mut b.cq).data() == &bytes[..]);
        }
        let counters = [&a, &b][faulty].pd.device().counters();
        for name in
            ["injected_loss", "injected_duplicates", "injected_reordering", "dropped_bad_icrc"]
        {
            assert!(counters[name] > 0, "{counters:?}");
        }
    }
}

fn stream_large_messages([mut a, mut b]: [Host; 2]) {
    const BYTES: usize = (1 << 20) + 123;
    let target = b.pd.expose(Access::REMOTE).allocate(BYTES).unwrap();
    for _ in 0..12 {
        let [written, sent] = [(); 2].map(|()| {
            let mut bytes = a.pd.buffer(BYTES).unwrap();
            fastrand::fill(&mut bytes);
            bytes.freeze()
        });
        b.qp.receive(0, b.pd.buffer(BYTES).unwrap()).unwrap();
        a.qp.post(Request::write(written.clone(), target.remote())).unwrap();
        a.qp.post(Request::send(sent.clone())).unwrap();
        a.qp.post(Request::read(a.pd.buffer(BYTES).unwrap(), target.remote())).unwrap();
        let [_, _, read] = [(); 3].map(|()| success(&mut a.cq));
        assert!(read.data() == &written[..] && success(&mut b.cq).data() == &sent[..]);
    }
    assert_eq!(a.pd.device().counters()["packets_not_sent"], 0);
}

#[test]
fn a_stream_of_large_messages_arrives_whole() {
    stream_large_messages(connected([(); 2].map(|()| soft().link(Link::Udp)), |qp| qp.timeout(20)));
}

/// Which of 200 datagrams arrive. The last is repeated until it does.
#[test]
fn many_busy_queue_pairs_wait_for_the_window_and_none_fails() {
    const QPS: usize = 1000;
    let [near, far] = [soft().delay(Duration::from_millis(10)), soft().link(Link::Udp)]
        .map(|device| device.open().unwrap());
    let [(near_pd, mut near_cq), (far_pd, far_cq)] = [near, far].map(|device| {
        (device.protection_domain().unwrap(), device.completion_queue(4 * QPS as u32).unwrap())
    });
    let (source, target) = (
        near_pd.buffer(64 << 10).unwrap().freeze(),
        far_pd.expose(Access::REMOTE).allocate(64 << 10).unwrap(),
    );
    let connect = |_| {
        let build = |pd: &ProtectionDomain, cq| {
            pd.queue_pair(cq)
                .send_depth(1)
                .receive_depth(1)
                .timeout(16)
                .retry_count(3)
                .build()
                .unwrap()
        };
        let (mut a, mut b) = (build(&near_pd, &near_cq), build(&far_pd, &far_cq));
        a.connect(&b.address()).and_then(|()| b.connect(&a.address())).unwrap();
        (a, b)
    };
    let mut pairs: Vec<_> = (0..QPS).map(connect).collect();
    pairs
        .iter_mut()
        .for_each(|(qp, _)| qp.post(Request::write(source.clone(), target.remote())).unwrap());
    (0..QPS).for_each(|_| drop(success(&mut near_cq)));
}

fn survivors(devices: [DeviceBuilder; 2]) -> Vec<u8> {
    let [mut a, mut b] = devices.map(datagrams);
    let to = a.pd.destination(&b.qp.address()).unwrap();
    b.pd.buffer(64 * 1024)
        .unwrap()
        .into_chunks(64)
        .for_each(|buffer| b.qp.receive(0, buffer).unwrap());
    for number in (0..200).chain([200; 40]) {
        a.qp.post(Request::send(&[number]).to(&to)).unwrap();
        drop(success(&mut a.cq));
    }
    std::iter::repeat_with(|| success(&mut b.cq).data()[0])
        .take_while(|number| *number < 200)
        .collect()
}

#[test]
fn datagrams_are_lost_by_the_seed_whichever_end_asks_and_once_if_both_do() {
    let lossy = |seed| soft().loss(0.5).seed(seed);
    let (at_sender, at_receiver) = (survivors([lossy(1), soft()]), survivors([soft(), lossy(1)]));
    assert!([&at_sender, &at_receiver].iter().all(|found| (70..130).contains(&found.len())));
    assert_eq!(survivors([soft(), lossy(1)]), at_receiver);
    assert_eq!(survivors([lossy(1), lossy(1)]), at_sender);
    assert_ne!(survivors([lossy(2), soft()]), at_sender);
    assert_eq!(survivors([soft().link(Link::Udp), soft()]).len(), 200);
}

#[test]
fn a_delay_acts_each_way() {
    let [mut a, _b] =
        connected([soft().delay(Duration::from_millis(30)), soft()], |qp| qp.timeout(20));
    let start = Instant::now();
    a.qp.post(Request::write((), ferroce::RemoteSlice::EMPTY)).unwrap();
    drop(success(&mut a.cq));
    assert!(start.elapsed() >= Duration::from_millis(60));
}

#[test]
fn a_partition_that_heals_is_survived_and_one_that_does_not_is_named() {
    let [mut a, mut b] = connected([soft(), soft().link(Link::Udp)], |qp| qp.timeout(20));
    b.qp.receive(0, b.pd.buffer(8).unwrap()).unwrap();
    b.pd.device().set_partitioned(true).unwrap();
    a.qp.post(Request::send("through")).unwrap();
    assert_eq!(b.cq.wait(Duration::from_millis(20)).unwrap().count(), 0);
    b.pd.device().set_partitioned(false).unwrap();
    assert_eq!(success(&mut b.cq).data(), b"through");
    says(
        a.pd.device().set_partitioned(true).unwrap_err(),
        ErrorKind::Unsupported,
        "FERROCE_LINK=udp",
    );

    let cut = soft().partition(Duration::ZERO..Duration::MAX);
    let [mut a, _b] = connected([soft(), cut], |qp| qp.timeout(10).retry_count(1));
    a.qp.post(Request::send("lost")).unwrap();
    let failure = a.cq.next(TIMEOUT).unwrap();
    assert_eq!(failure.status(), Status::RETRY_EXCEEDED);
    says(failure.check().unwrap_err(), ErrorKind::RequestFailed, "UDP port 4791");
}

#[test]
fn a_capture_has_both_directions_and_replaces_nothing_but_a_capture() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a capture.pcap");
    for _ in 0..2 {
        let [mut a, mut b] = connected([soft().pcap(&path), soft()], |qp| qp);
        b.qp.receive(0, b.pd.buffer(8).unwrap()).unwrap();
        a.qp.post(Request::send("captured")).unwrap();
        drop(success(&mut a.cq));
    }
    // A pcap file has a header of 24 bytes, and one of 16 before each frame.
    let file = fs::read(&path).unwrap();
    let mut rest = &file[24..];
    let frames = std::iter::from_fn(|| {
        let length = u32::from_le_bytes(rest.split_off(..16)?[8..12].try_into().unwrap());
        Some(rest.split_off(..length as usize).unwrap().to_vec())
    });
    // The direction, the UDP port and the opcode. A probe may repeat the send.
    let frames: Vec<_> = frames.collect();
    let seen = |frame: &Vec<u8>| (frame[1], u16::from_be_bytes([frame[38], frame[39]]), frame[44]);
    assert!(
        seen(&frames[0]) == (4, 4791, 4)
            && frames.iter().any(|frame| seen(frame) == (0, 4791, 0x11))
    );
    assert!(frames.iter().all(|frame| frame[53..56] == frames[0][53..56]), "the first run is gone");

    fs::write(&path, "my notes").unwrap();
    says(soft().pcap(&path).open().unwrap_err(), ErrorKind::InvalidInput, "is not a capture");
    assert_eq!(fs::read(&path).unwrap(), b"my notes");
    says(
        soft().pcap(folder.path().join("no/such")).open().unwrap_err(),
        ErrorKind::NotFound,
        "no/such",
    );
}

#[test]
fn every_member_of_a_group_gets_a_datagram_until_it_leaves() {
    let group = IpAddr::from([239, fastrand::u8(..), fastrand::u8(..), fastrand::u8(..)]);
    let (shared, other) = (soft(), soft());
    let mut members = [shared.clone(), shared, other].map(datagrams);
    let to = members.each_mut().map(|member| member.qp.join_multicast(group, 0).unwrap());
    for member in &mut members {
        (0..2)
            .for_each(|_| member.qp.receive(0, member.pd.buffer(GRH_BYTES + 8).unwrap()).unwrap());
    }
    members[0].qp.post(Request::send("to all").to(&to[0]).unsignaled()).unwrap();
    members.iter_mut().for_each(|member| assert_eq!(success(&mut member.cq).data(), b"to all"));
    members[1].qp.leave_multicast(group, 0).unwrap();
    members[2].qp.post(Request::send("to two").to(&to[2]).unsignaled()).unwrap();
    [0, 2]
        .into_iter()
        .for_each(|index| assert_eq!(success(&mut members[index].cq).data(), b"to two"));
    let qp = &mut members[1].qp;
    assert_eq!(qp.counters().unwrap().receives, 1);
    says(qp.leave_multicast(group, 0).unwrap_err(), ErrorKind::NotFound, "is not in 239.");
    says(
        qp.join_multicast(private_loopback(), 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "224.0.0.0/4",
    );
    says(
        host(soft(), |qp| qp).qp.join_multicast(group, 0).unwrap_err(),
        ErrorKind::InvalidInput,
        "not UD",
    );
}

#[test]
fn a_port_in_use_is_named_when_it_is_first_needed() {
    let address = private_loopback();
    let _other = UdpSocket::bind((address, 4791)).unwrap();
    let mut a = host(soft().addr(address).link(Link::Udp), |qp| qp);
    let words = format!("UDP port 4791 on {address} is in use");
    says(a.qp.connect(&a.qp.address()).unwrap_err(), ErrorKind::AddressInUse, &words);
    says(Listener::bind(a.pd.device(), "0.0.0.0:0").unwrap_err(), ErrorKind::AddressInUse, &words);
    // The local path needs no port.
    let [mut a, _b] = connected([soft().addr(address), soft()], |qp| qp);
    a.qp.post(Request::write((), ferroce::RemoteSlice::EMPTY)).unwrap();
    drop(success(&mut a.cq));
}

#[test]
fn bad_settings_are_named() {
    let foreign = soft().addr([203, 0, 113, 9].into()).open().unwrap_err();
    says(foreign, ErrorKind::NotFound, "203.0.113.9 is not an address of this host");
    says(soft().loss(1.5).open().unwrap_err(), ErrorKind::InvalidInput, "loss is 1.5");
    says(soft().corrupt(f64::NAN).open().unwrap_err(), ErrorKind::InvalidInput, "corrupt is NaN");
    says(soft().delay(Duration::MAX).open().unwrap_err(), ErrorKind::InvalidInput, "at most 60s");
    says(
        soft().device("mlx5_0").loss(0.1).open().unwrap_err(),
        ErrorKind::Unsupported,
        "loss is for soft0",
    );
    // It sends nothing: without an address the soft NIC stays on loopback.
    let mut a = host(soft(), |qp| qp);
    let error = Connection::connect(&mut a.qp, "203.0.113.9:1", &[], TIMEOUT).unwrap_err();
    says(error, ErrorKind::Unreachable, "set FERROCE_ADDR");
    let error = Destination::resolve(&a.pd, "203.0.113.9:1", &[], TIMEOUT).unwrap_err();
    says(error, ErrorKind::Unreachable, "set FERROCE_ADDR");
}
