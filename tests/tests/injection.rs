//! Several devices, and failures on demand, through the safe API. Each test runs on both links.

#![forbid(unsafe_code)]

use ferroce::InjectedEvent::{
    CqError, DeviceFatal, GidChange, PortDown, PortUp, QpFatal, Resume, Stall,
};
use ferroce::{
    Access, CompletionQueue, Connection, Destination, Device, ErrorKind, Event, ExposedMemory,
    FrozenBuffer, GRH_BYTES, InjectedEvent, Link, Listener, Notify, PortState, ProtectionDomain,
    QueuePair, QueuePairBuilder, Request, Result, Status, Transport, VerbsCall, WindowType,
};
use ferroce_tests::TIMEOUT;
use ferroce_tests::pair::success;
use std::thread;
use std::time::Duration;

/// Long enough for a request to complete if nothing holds it up.
const A_WHILE: Duration = Duration::from_millis(100);
/// With this ACK timeout, two tries take 67 ms. With the other, eight tries take 8.6 s.
const IMPATIENT: Settings = |qp| qp.timeout(13).retry_count(1);
const PATIENT: Settings = |qp| qp.timeout(18).retry_count(7);

type Settings = fn(QueuePairBuilder<'_>) -> QueuePairBuilder<'_>;

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    memory: ExposedMemory,
    pd: ProtectionDomain,
    device: Device,
}

fn on_both_links(test: impl Fn(Link)) {
    for link in [Link::Local, Link::Udp] {
        println!("on {link}");
        test(link);
    }
}

fn open(link: Link, name: &str) -> Device {
    Device::builder().devices(3).device(name).link(link).open().unwrap()
}

fn ends(link: Link, settings: Settings) -> [End; 2] {
    ["soft0", "soft1"].map(|name| {
        let device = open(link, name);
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(512).unwrap());
        let (qp, memory) = (
            settings(pd.queue_pair(&cq)).build().unwrap(),
            pd.expose(Access::REMOTE).allocate(8).unwrap(),
        );
        End { qp, cq, memory, pd, device }
    })
}

fn connected(link: Link, settings: Settings) -> [End; 2] {
    let [mut a, mut b] = ends(link, settings);
    a.qp.connect(&b.qp.address()).and_then(|()| b.qp.connect(&a.qp.address())).unwrap();
    [a, b]
}

/// Connects through the connection manager. Gives the results of `a` and of `b`.
fn dial(a: &mut End, b: &mut End, listener: &Listener) -> [Result<Connection>; 2] {
    thread::scope(|scope| {
        let server = scope.spawn(|| listener.next(TIMEOUT)?.accept(&mut b.qp, &[], TIMEOUT));
        [
            Connection::connect(&mut a.qp, listener.local_addr(), &[], TIMEOUT),
            server.join().unwrap(),
        ]
    })
}

impl End {
    fn inject(&self, event: InjectedEvent) {
        self.device.injector().unwrap().inject(event).unwrap();
    }

    fn listen(&self) -> Result<Listener> {
        Listener::bind(&self.device, (self.device.addr().unwrap(), 0))
    }

    fn write(&mut self, to: &Self, text: &'static str) {
        self.qp.post(Request::write(text, to.memory.remote())).unwrap();
    }

    fn status(&mut self) -> Status {
        self.cq.next(TIMEOUT).unwrap().status()
    }

    fn is_quiet(&mut self) -> bool {
        self.cq.next(A_WHILE).is_err_and(|error| error.kind() == ErrorKind::TimedOut)
    }

    fn events(&self) -> Vec<Event> {
        std::iter::from_fn(|| self.device.next_event(Duration::ZERO).unwrap()).collect()
    }

    fn post_receive(&mut self) {
        self.qp.receive(0, self.pd.buffer(64).unwrap()).unwrap();
    }
}

#[test]
fn each_device_has_its_own_name_gids_and_counters_and_reaches_the_others() {
    on_both_links(|link| {
        let ([mut a, mut b], idle) =
            (ends(link, PATIENT), [open(link, "soft2"), open(link, "soft1")]);
        assert_eq!(
            [&a.device, &b.device, &idle[0]].map(|one| &*one.info().name),
            ["soft0", "soft1", "soft2"]
        );
        assert!(b.device.port().gids.iter().all(|entry| !a.device.port().gids.contains(entry)));
        assert_ne!(a.device.info().pci_address, b.device.info().pci_address);
        let listener = b.listen().unwrap();
        let [client, _server] = dial(&mut a, &mut b, &listener).map(Result::unwrap);
        assert_eq!(Some(client.peer_addr().ip()), b.device.addr());
        a.write(&b, "to soft1");
        b.write(&a, "to soft0");
        assert_eq!([a.status(), b.status()], [Status::SUCCESS; 2]);
        assert_eq!([a.memory.to_vec(), b.memory.to_vec()], [b"to soft0", b"to soft1"]);
        for name in ["packets_sent", "packets_received"] {
            assert_eq!(b.device.counters()[name] > 0, link == Link::Udp);
            assert_eq!(idle.each_ref().map(|device| device.counters()[name]), [0, 0]);
        }
    });
}

#[test]
fn an_address_or_a_profiles_name_chooses_the_device() {
    let second = open(Link::Local, "soft1").addr().unwrap();
    assert_eq!(Device::builder().devices(2).addr(second).open().unwrap().info().name, "soft1");
    let given = [(); 2].map(|()| ferroce_tests::private_loopback());
    assert_eq!(
        Device::builder().addrs(given).device("soft1").open().unwrap().addr(),
        Some(given[1])
    );
    let narrowed = Device::builder().addrs([std::net::Ipv6Addr::UNSPECIFIED.into()]).addr(given[0]);
    assert_eq!(narrowed.device("soft0").open().unwrap().addr(), Some(given[0]));
    for profile in ["mlx5-roce", "mlx5-ib"] {
        let [mut a, mut b] = ["mlx5_0", "mlx5_1"].map(|name| {
            let device = Device::builder().devices(2).profile(profile).device(name).open().unwrap();
            assert_eq!(device.info().name, name);
            let (pd, cq) =
                (device.protection_domain().unwrap(), device.completion_queue(512).unwrap());
            End {
                qp: pd.queue_pair(&cq).build().unwrap(),
                memory: pd.expose(Access::REMOTE).allocate(8).unwrap(),
                cq,
                pd,
                device,
            }
        });
        a.qp.connect(&b.qp.address()).and_then(|()| b.qp.connect(&a.qp.address())).unwrap();
        b.write(&a, "by a LID");
        assert_eq!(b.status(), Status::SUCCESS);
    }
    let error = Device::builder().devices(2).device("soft2").open().unwrap_err();
    assert!(error.to_string().contains("soft0, soft1"), "{error}");
}

#[test]
fn a_port_that_stays_down_fails_the_requests_of_both_ends() {
    on_both_links(|link| {
        let ([mut a, mut b], other) = (connected(link, IMPATIENT), open(link, "soft1"));
        b.inject(PortDown);
        assert_eq!(
            (b.events(), b.device.port_state().unwrap()),
            (vec![Event::PortDown(1)], PortState::Down)
        );
        assert_eq!((a.events(), other.port_state().unwrap()), (vec![], PortState::Active));
        a.write(&b, "never");
        b.write(&a, "never");
        assert_eq!(a.status(), Status::RETRY_EXCEEDED);
        let error = b.cq.next(TIMEOUT).unwrap().check().unwrap_err();
        assert!(error.to_string().contains("injected"), "{error}");
        assert_eq!([a.memory.to_vec(), b.memory.to_vec()], [[0; 8]; 2]);
    });
}

#[test]
fn requests_outlast_a_short_outage_and_arrive_once() {
    on_both_links(|link| {
        for (stop, go_on) in [(PortDown, PortUp), (Stall, Resume)] {
            let [mut a, mut b] = connected(link, PATIENT);
            a.write(&b, "before");
            b.write(&a, "before");
            assert_eq!([a.status(), b.status()], [Status::SUCCESS; 2]);
            (0..2).for_each(|_| b.post_receive());
            b.inject(stop);
            a.qp.post(Request::send("during")).unwrap();
            b.write(&a, "during");
            assert!(a.is_quiet() && b.is_quiet() && a.memory.to_vec().starts_with(b"before"));
            b.inject(go_on);
            assert_eq!([a.status(), b.status(), b.status()], [Status::SUCCESS; 3]);
            assert!(b.is_quiet() && a.memory.to_vec().starts_with(b"during"));
            assert_eq!(
                b.events(),
                if stop == Stall { vec![] } else { vec![Event::PortDown(1), Event::PortActive(1)] }
            );
        }
    });
}

#[test]
fn a_stalled_device_keeps_its_own_requests_and_its_peers_give_up() {
    on_both_links(|link| {
        let [mut a, mut b] = connected(link, IMPATIENT);
        b.inject(Stall);
        a.write(&b, "never");
        b.write(&a, "never");
        assert_eq!(a.status(), Status::RETRY_EXCEEDED);
        assert!(
            b.is_quiet()
                && b.events().is_empty()
                && b.device.port_state().unwrap() == PortState::Active
        );
    });
}

#[test]
fn datagrams_are_lost_in_both_directions_while_a_port_is_down() {
    on_both_links(|link| {
        let [mut a, mut b] = ends(link, |qp| qp.transport(Transport::Ud));
        let send = |from: &mut End, to: &End, text: &'static str| {
            let destination: Destination = from.pd.destination(&to.qp.address()).unwrap();
            from.qp.post(Request::send(text).to(&destination)).unwrap();
            assert_eq!(from.status(), Status::SUCCESS);
        };
        a.post_receive();
        b.post_receive();
        b.inject(PortDown);
        send(&mut a, &b, "lost");
        send(&mut b, &a, "lost");
        assert!(a.is_quiet() && b.is_quiet());
        b.inject(PortUp);
        send(&mut a, &b, "found");
        let datagram = success(&mut b.cq);
        assert!(datagram.data().ends_with(b"found") && datagram.data().len() <= GRH_BYTES + 5);
    });
}

#[test]
fn no_connection_is_made_to_or_from_a_port_that_is_down() {
    on_both_links(|link| {
        let [mut a, mut b] = ends(link, PATIENT);
        let listeners = [a.listen().unwrap(), b.listen().unwrap()];
        b.inject(PortDown);
        let to = Connection::connect(&mut a.qp, listeners[1].local_addr(), &[], 3 * A_WHILE)
            .unwrap_err();
        let from =
            Connection::connect(&mut b.qp, listeners[0].local_addr(), &[], TIMEOUT).unwrap_err();
        assert!(matches!(to.kind(), ErrorKind::Unreachable | ErrorKind::TimedOut), "{to}");
        assert_eq!(from.kind(), ErrorKind::Unreachable);
        assert!(listeners.iter().all(|listener| listener.poll().unwrap().is_none()));
    });
}

#[test]
fn a_fatal_error_flushes_ends_connections_and_refuses_new_objects() {
    on_both_links(|link| {
        let [mut a, mut b] = ends(link, PATIENT);
        let listener = b.listen().unwrap();
        let connections = dial(&mut a, &mut b, &listener).map(Result::unwrap);
        a.post_receive();
        b.post_receive();
        b.inject(DeviceFatal);
        assert!(b.events().contains(&Event::DeviceFatal));
        assert_eq!([a.status(), b.status()], [Status::FLUSHED; 2]);
        assert!(connections.iter().all(|connection| connection.wait_closed(TIMEOUT)));
        for error in
            [b.device.completion_queue(8).err(), b.device.port_state().err(), listener.poll().err()]
        {
            assert_eq!(error.unwrap().raw_os_error(), Some(libc::EIO));
        }
        assert!(open(link, "soft1").completion_queue(8).is_ok());
    });
}

#[test]
fn a_queue_pair_or_a_completion_queue_fails_alone() {
    on_both_links(|link| {
        let [mut a, mut b] = connected(link, IMPATIENT);
        let (injector, number) = (b.device.injector().unwrap(), b.qp.number());
        assert_eq!(
            injector.inject_into(a.qp.number(), QpFatal).unwrap_err().kind(),
            ErrorKind::NotFound
        );
        b.post_receive();
        injector.inject_into(number, QpFatal).unwrap();
        assert_eq!((b.events(), b.status()), (vec![Event::QpFatal(number)], Status::FLUSHED));
        a.write(&b, "never");
        assert_eq!(a.status(), Status::RETRY_EXCEEDED);

        let [a, mut b] = connected(link, IMPATIENT);
        let mut spared = b.device.completion_queue(8).unwrap();
        b.device.injector().unwrap().inject_into(b.qp.number(), CqError).unwrap();
        assert_eq!(b.events(), [Event::CqOverrun(b.cq.id()), Event::QpFatal(b.qp.number())]);
        assert_eq!(b.cq.next(TIMEOUT).unwrap_err().kind(), ErrorKind::Overrun);
        assert_eq!(spared.next(Duration::ZERO).unwrap_err().kind(), ErrorKind::TimedOut);
        a.inject(GidChange);
        assert_eq!(a.events(), [Event::PortAddressChanged(1)]);
    });
}

#[test]
fn an_event_comes_at_its_time_or_after_its_request() {
    on_both_links(|link| {
        let [mut a, b] = connected(link, PATIENT);
        let injector = a.device.injector().unwrap();
        injector.inject_after_requests(3, GidChange).unwrap();
        for request in 1..=4 {
            a.write(&b, "counted");
            assert_eq!((a.status(), a.events().len()), (Status::SUCCESS, (request == 3).into()));
        }
        let start = std::time::Instant::now();
        injector.inject_after(A_WHILE, PortDown).unwrap();
        assert_eq!(a.device.next_event(TIMEOUT).unwrap(), Some(Event::PortDown(1)));
        assert!(start.elapsed() >= A_WHILE);
    });
}

#[test]
fn each_call_fails_once_with_an_adapters_errno_and_then_works() {
    type Attempt = fn(&mut End, &mut End) -> Result<()>;
    let attempts: [(VerbsCall, i32, Attempt); 13] = [
        (VerbsCall::AllocPd, libc::ENOMEM, |a, _| a.device.protection_domain().map(drop)),
        (VerbsCall::RegMr, libc::ENOMEM, |a, _| a.pd.expose(Access::REMOTE).allocate(8).map(drop)),
        (VerbsCall::AllocMw, libc::ENOMEM, |a, _| a.pd.memory_window(WindowType::Type2).map(drop)),
        (VerbsCall::CreateCompChannel, libc::EMFILE, |a, _| {
            a.device.completion_channel().map(drop)
        }),
        (VerbsCall::CreateCq, libc::ENOMEM, |a, _| a.device.completion_queue(8).map(drop)),
        (VerbsCall::CreateSrq, libc::ENOMEM, |a, _| a.pd.shared_receive_queue(8, 1).map(drop)),
        (VerbsCall::CreateQp, libc::ENOMEM, |a, _| {
            a.pd.queue_pair(&a.cq).send_depth(1).receive_depth(1).build().map(drop)
        }),
        (VerbsCall::CreateAh, libc::ETIMEDOUT, |a, b| {
            let peer =
                b.pd.queue_pair(&b.cq)
                    .transport(Transport::Ud)
                    .send_depth(1)
                    .receive_depth(1)
                    .build()?;
            a.pd.destination(&peer.address()).map(drop)
        }),
        (VerbsCall::ModifyQp, libc::ETIMEDOUT, |a, _| {
            let mut qp = a.pd.queue_pair(&a.cq).send_depth(1).receive_depth(1).build()?;
            qp.connect(&qp.address())
        }),
        (VerbsCall::PostSend, libc::ENOMEM, |a, b| {
            a.qp.post(Request::write("posted", b.memory.remote()))?;
            a.cq.next(TIMEOUT)?.check()
        }),
        (VerbsCall::PostRecv, libc::ENOMEM, |a, _| Ok(a.qp.receive(0, a.pd.buffer(8)?)?)),
        (VerbsCall::PostSrqRecv, libc::ENOMEM, |a, _| {
            Ok(a.pd.shared_receive_queue(8, 1)?.receive(0, a.pd.buffer(8)?)?)
        }),
        (VerbsCall::Listen, libc::EADDRINUSE, |a, _| a.listen().map(drop)),
    ];
    on_both_links(|link| {
        let [mut a, mut b] = connected(link, PATIENT);
        for (call, errno, attempt) in attempts {
            a.device.injector().unwrap().fail_nth(call, 1).unwrap();
            attempt(&mut b, &mut a).unwrap();
            let error = attempt(&mut a, &mut b).unwrap_err();
            assert!(
                error.raw_os_error() == Some(errno) && error.to_string().contains("injected"),
                "{call}: {error}"
            );
            attempt(&mut a, &mut b).unwrap();
        }

        let [mut a, mut b] = ends(link, PATIENT);
        let listener = b.listen().unwrap();
        a.device.injector().unwrap().fail_nth(VerbsCall::Connect, 1).unwrap();
        b.device.injector().unwrap().fail_nth(VerbsCall::Accept, 1).unwrap();
        let error =
            Connection::connect(&mut a.qp, listener.local_addr(), &[], TIMEOUT).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENOMEM));
        a.qp.reset().unwrap();
        let [client, server] = dial(&mut a, &mut b, &listener).map(Result::unwrap_err);
        assert_eq!(
            (client.kind(), server.raw_os_error()),
            (ErrorKind::Rejected, Some(libc::ENOMEM))
        );
    });
}

#[test]
fn a_seed_picks_the_same_share_of_calls_until_that_is_cancelled() {
    let failures = |seed| {
        let device = open(Link::Local, "soft0");
        let injector = device.injector().unwrap();
        injector.fail_share(VerbsCall::AllocPd, 0.25, seed).unwrap();
        let failed = Vec::from_iter((0..400).filter(|_| device.protection_domain().is_err()));
        injector.cancel();
        assert!((0..100).all(|_| device.protection_domain().is_ok()));
        failed
    };
    assert!(failures(1) == failures(1) && failures(1) != failures(2));
    assert!((60..140).contains(&failures(1).len()));
}

/// More than the soft NIC copies in one turn, so that an event that follows the post finds the request midway.
const LONG: usize = 64 << 20;

/// A source of `LONG` bytes at `a` and a target at `b`, both in the library's memory or both on the heap.
fn long_memory(a: &End, b: &End, is_heap: bool) -> (FrozenBuffer, ExposedMemory) {
    let exposure = b.pd.expose(Access::REMOTE);
    let (mut source, target) = match is_heap {
        true => (a.pd.register(vec![0; LONG]).unwrap(), exposure.register(vec![0; LONG]).unwrap()),
        false => (a.pd.buffer(LONG).unwrap(), exposure.allocate(LONG).unwrap()),
    };
    source.fill(1);
    (source.freeze(), target)
}

#[test]
fn a_long_request_stops_midway_with_its_own_device_and_then_goes_on() {
    for (stop, go_on) in [(PortDown, PortUp), (Stall, Resume)] {
        for is_heap in [false, true] {
            let [mut a, b] = connected(Link::Local, PATIENT);
            let (source, target) = long_memory(&a, &b, is_heap);
            a.device.injector().unwrap().inject_after_requests(1, stop).unwrap();
            a.qp.post(Request::write(source.clone(), target.remote())).unwrap();
            let has_ended = || target.slice(LONG - 1..).to_vec() == [1];
            // The progress thread may finish the request before the event, if this thread is held up.
            let was_faster = has_ended();
            assert!(was_faster || (a.is_quiet() && !has_ended()), "{stop}, heap: {is_heap}");
            a.inject(go_on);
            assert_eq!(a.status(), Status::SUCCESS);
            assert!(target.to_vec() == *source);
        }
    }
}

#[test]
fn unreliable_requests_that_are_lost_midway_complete_in_order_and_leave_the_next_whole() {
    for is_heap in [false, true] {
        let [mut a, b] = connected(Link::Local, |qp| qp.transport(Transport::Uc));
        let (source, target) = long_memory(&a, &b, is_heap);
        let write = |length| Request::write(source.slice(..length), target.remote());
        a.device.injector().unwrap().inject_after_requests(1, PortDown).unwrap();
        a.qp.post(write(LONG).tag(1)).and_then(|()| a.qp.post(write(8).tag(2))).unwrap();
        assert_eq!([success(&mut a.cq).tag(), success(&mut a.cq).tag()], [1, 2]);
        a.inject(PortUp);
        let fresh = b.pd.expose(Access::REMOTE).allocate(LONG).unwrap();
        a.qp.post(Request::write(source.clone(), fresh.remote())).unwrap();
        drop(success(&mut a.cq));
        let start = std::time::Instant::now();
        while fresh.to_vec() != *source {
            assert!(start.elapsed() < TIMEOUT, "heap: {is_heap}");
        }
    }
}

#[test]
fn an_error_of_a_completion_queue_notifies_its_channel() {
    let device = open(Link::Local, "soft0");
    let channel = device.completion_channel().unwrap();
    let mut cq = device.completion_queue_builder(8).channel(&channel).build().unwrap();
    cq.arm(Notify::Solicited).unwrap();
    device.injector().unwrap().inject(CqError).unwrap();
    assert_eq!(channel.next(TIMEOUT).unwrap(), Some(cq.id()));
}

#[test]
fn a_datagram_that_has_arrived_outlasts_the_port() {
    let [mut a, mut b] = ends(Link::Local, |qp| qp.transport(Transport::Ud));
    let destination = a.pd.destination(&b.qp.address()).unwrap();
    b.post_receive();
    a.qp.post(Request::send("early").to(&destination)).unwrap();
    drop(success(&mut a.cq));
    b.inject(PortDown);
    assert!(success(&mut b.cq).data().ends_with(b"early"));
}
