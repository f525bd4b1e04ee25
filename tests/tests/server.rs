//! Servers on a shared receive queue, and the ends of connections.

#![forbid(unsafe_code)]

use ferroce::{
    Access, Buffer, Client, CompletionQueue, Connection, ConnectionEnd, Device, ErrorKind, Event,
    InjectedEvent, Link, Listener, ProtectionDomain, QpAttributes, QpState, QueuePair, RemoteSlice,
    Request, Server, ServerBuilder, ServerEvent, VerbsCall,
};
use ferroce_tests::TIMEOUT;
use ferroce_tests::pair::success;
use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

const MOMENT: Duration = Duration::from_millis(30);

struct End {
    qp: QueuePair,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

impl End {
    fn new(link: Link) -> Self {
        Self::on(&Device::builder().link(link).open().unwrap())
    }

    fn on(device: &Device) -> Self {
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
        Self { qp: pd.queue_pair(&cq).timeout(13).retry_count(6).build().unwrap(), cq, pd }
    }

    fn connect(&mut self, addr: SocketAddr) -> ferroce::Result<Connection> {
        Connection::connect(&mut self.qp, addr, &[], TIMEOUT)
    }
}

fn on_both_links(test: impl Fn(Link)) {
    for link in [Link::Local, Link::Udp] {
        println!("on {link}");
        test(link);
    }
}

fn server(link: Link, set: fn(ServerBuilder) -> ServerBuilder) -> Server {
    set(Server::builder(&End::new(link).pd).buffers(4).message_bytes(16))
        .bind("localhost:0")
        .unwrap()
}

/// Accepts `end`, and leaves the handshake unfinished at the server.
fn accept(server: &mut Server, end: &mut End) -> (Client, Connection) {
    let addr = server.local_addr();
    thread::scope(|scope| {
        let connecting = scope.spawn(|| end.connect(addr).unwrap());
        let ServerEvent::Request(request) = server.next(TIMEOUT).unwrap() else { panic!() };
        (server.accept(request, b"welcome").unwrap(), connecting.join().unwrap())
    })
}

fn message(server: &mut Server) -> (Client, Buffer) {
    match server.next(TIMEOUT).unwrap() {
        ServerEvent::Message(client, message) => (client, message),
        other => panic!("{other:?}"),
    }
}

fn closed(server: &mut Server) -> (Client, ConnectionEnd) {
    match server.next(TIMEOUT).unwrap() {
        ServerEvent::Closed(client, why) => (client, why),
        other => panic!("{other:?}"),
    }
}

#[test]
fn a_message_that_beats_the_handshake_has_its_client_and_the_last_one_precedes_the_end() {
    on_both_links(|link| {
        let (mut server, mut end) = (server(link, |same| same), End::new(link));
        end.qp.receive(0, end.pd.buffer(16).unwrap()).unwrap();
        let (client, connection) = accept(&mut server, &mut end);
        assert!(
            connection.private_data().starts_with(b"welcome")
                && client.addr() == connection.local_addr()
        );
        end.qp.post(Request::send("early")).unwrap();
        drop(success(&mut end.cq));
        let (sender, early) = message(&mut server);
        assert!(sender == client && *early == *b"early");
        client.send(early).unwrap();
        while client.pending() > 0 {
            assert!(server.next(Duration::from_millis(1)).is_err());
        }
        assert_eq!(success(&mut end.cq).data(), b"early");

        end.qp.post(Request::send("last")).unwrap();
        drop(success(&mut end.cq));
        drop(end);
        let (_, last) = message(&mut server);
        assert!(matches!(closed(&mut server), (gone, ConnectionEnd::PeerLeft) if gone == client));
        assert_eq!((server.clients().len(), server.buffers_in_use()), (0, 1));
        assert_eq!(client.send(last).unwrap_err().error().kind(), ErrorKind::InvalidState);
        assert_eq!(server.buffers_in_use(), 0);
    });
}

#[test]
fn clients_wait_while_the_program_holds_every_buffer_and_a_drop_on_any_thread_frees_them() {
    on_both_links(|link| {
        let (mut server, mut end) = (server(link, |same| same), End::new(link));
        accept(&mut server, &mut end);
        (0..6u8).for_each(|number| end.qp.post(Request::send(&[number])).unwrap());
        let held = [(); 4].map(|()| message(&mut server).1);
        assert_eq!(server.next(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
        thread::scope(|scope| {
            scope.spawn(move || (thread::sleep(MOMENT), drop(held)));
            assert_eq!([message(&mut server).1[0], message(&mut server).1[0]], [4, 5]);
        });
    });
}

#[test]
fn requests_beyond_the_send_depth_wait_their_turn_and_come_back() {
    on_both_links(|link| {
        let home = End::new(link).pd;
        let mut server = Server::builder(&home).send_depth(2).bind("localhost:0").unwrap();
        let (mut end, sinks) = (End::new(link), home.buffer(20).unwrap().into_chunks(1));
        let theirs = end.pd.expose(Access::REMOTE_READ).register(Vec::from_iter(0..20)).unwrap();
        let (client, _) = accept(&mut server, &mut end);
        for (at, sink) in sinks.enumerate() {
            client.post(Request::read(sink, theirs.remote().slice(at..)).tag(at as u64)).unwrap();
        }
        for at in 0..20 {
            let ServerEvent::Completion(_, done) = server.next(TIMEOUT).unwrap() else { panic!() };
            assert_eq!((done.tag(), done.data()), (at.into(), &[at][..]));
        }
        end.qp.post(Request::send("with").immediate(7)).unwrap();
        let ServerEvent::Completion(_, done) = server.next(TIMEOUT).unwrap() else { panic!() };
        assert_eq!((done.immediate(), done.data()), (Some(7), &b"with"[..]));
    });
}

#[test]
fn a_client_that_fails_is_closed_with_the_cause_and_makes_room_for_the_next() {
    on_both_links(|link| {
        let (mut server, mut end) = (server(link, |server| server.max_clients(1)), End::new(link));
        let (addr, (_, connection)) = (server.local_addr(), accept(&mut server, &mut end));
        let refused = thread::spawn(move || End::new(link).connect(addr).unwrap_err());
        while !refused.is_finished() {
            assert!(server.next(Duration::from_millis(1)).is_err());
        }
        assert!(refused.join().unwrap().rejection().unwrap().starts_with(b"busy"));

        end.qp.post(Request::send(&[0; 17])).unwrap();
        let (_, why) = closed(&mut server);
        assert!(
            matches!(why, ConnectionEnd::Failed(_)) && why.to_string().contains("LEN"),
            "{why}"
        );
        assert!(connection.wait_closed(TIMEOUT) && server.buffers_in_use() == 0);

        let mut next = End::new(link);
        let (client, connection) = accept(&mut server, &mut next);
        client.disconnect();
        assert!(
            matches!(closed(&mut server).1, ConnectionEnd::Disconnected)
                && connection.wait_closed(TIMEOUT)
        );
        server.stop_listening();
        assert_eq!(End::new(link).connect(addr).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    });
}

#[test]
fn a_client_that_takes_no_answer_is_closed_and_frees_its_buffers() {
    on_both_links(|link| {
        let (mut server, mut end) =
            (server(link, |server| server.client_timeout(10 * MOMENT)), End::new(link));
        accept(&mut server, &mut end);
        for _ in 0..4 {
            end.qp.post(Request::send("no receive")).unwrap();
            let (client, echo) = message(&mut server);
            client.send(echo).unwrap();
        }
        let (_, why) = closed(&mut server);
        assert!(
            why.to_string().contains("taken none of 4 requests") && server.buffers_in_use() == 0,
            "{why}"
        );
    });
}

#[tokio::test]
async fn a_client_that_never_confirms_is_closed_at_the_timeout() {
    let (mut server, mut end) =
        (server(Link::Local, |server| server.client_timeout(MOMENT)), End::new(Link::Local));
    let mut connecting = Box::pin(Connection::connect_async(&mut end.qp, server.local_addr(), &[]));
    let request = tokio::select! {
        _ = &mut connecting => panic!(),
        event = server.next_async() => event.unwrap(),
    };
    let ServerEvent::Request(request) = request else { panic!() };
    server.accept(request, &[]).unwrap();
    let ServerEvent::Closed(_, ConnectionEnd::Failed(error)) = server.next_async().await.unwrap()
    else {
        panic!()
    };
    assert!(
        error.to_string().starts_with("cannot accept the connection")
            && error.kind() == ErrorKind::TimedOut
    );
}

#[test]
fn a_connection_ends_when_its_queue_pair_fails_and_says_why() {
    type Failure = fn(&mut End);
    fn write_to_nowhere(end: &mut End) {
        end.qp.post(Request::write("x", RemoteSlice::new(8, 1, ferroce::RemoteKey(1)))).unwrap();
    }
    fn make_fatal(end: &mut End) {
        end.pd.device().injector().unwrap().inject(InjectedEvent::QpFatal).unwrap();
    }
    let failures: [(Failure, &str); 5] = [
        (|end| end.qp.modify(&QpAttributes::to(QpState::Error)).unwrap(), "the program has moved"),
        (|end| (write_to_nowhere(end), _ = end.cq.next(TIMEOUT)).0, "REM_ACCESS"),
        (|end| (make_fatal(end), _ = end.pd.device().next_event(TIMEOUT)).0, "fatal error"),
        // The program takes neither the completion nor the event.
        (write_to_nowhere, ""),
        (make_fatal, "error state"),
    ];
    on_both_links(|link| {
        for (fail, words) in failures {
            let [mut a, mut b] = [link; 2].map(End::new);
            let listener = Listener::bind(b.pd.device(), "localhost:0").unwrap();
            let (ours, theirs) = thread::scope(|scope| {
                let theirs =
                    scope.spawn(|| listener.next(TIMEOUT)?.accept(&mut b.qp, &[], TIMEOUT));
                (a.connect(listener.local_addr()).unwrap(), theirs.join().unwrap().unwrap())
            });
            assert!(ours.end().is_none());
            fail(&mut a);
            assert!(ours.wait_closed(TIMEOUT) && theirs.wait_closed(TIMEOUT), "{words}");
            let why = ours.end().unwrap();
            assert!(
                matches!(why, ConnectionEnd::Failed(_)) && why.to_string().contains(words),
                "{why}"
            );
        }
    });
}

#[test]
fn a_batch_of_shared_receives_stops_at_a_refusal_and_gives_the_rest_back() {
    let End { pd, .. } = End::new(Link::Local);
    let tags = |refused: ferroce::Refused| {
        Vec::from_iter(refused.into_requests().iter().map(|(tag, _)| *tag))
    };
    let receives = || (0..).zip(pd.buffer(100).unwrap().into_chunks(1));
    let mut srq = pd.shared_receive_queue(70, 1).unwrap();
    let refused = srq.receive_all(receives()).unwrap_err();
    assert_eq!((refused.error().kind(), srq.room()), (ErrorKind::QueueFull, 0));
    assert_eq!(tags(refused), Vec::from_iter(70..100));

    let mut srq = pd.shared_receive_queue(40, 1).unwrap();
    pd.device().injector().unwrap().fail_nth(VerbsCall::PostSrqRecv, 2).unwrap();
    assert_eq!(tags(srq.receive_all(receives()).unwrap_err()), Vec::from_iter(32..100));
    assert_eq!(srq.room(), 8);
}

#[tokio::test]
async fn an_event_of_the_device_can_be_awaited() {
    let device = Device::builder().link(Link::Local).open().unwrap();
    device.injector().unwrap().inject_after(MOMENT, InjectedEvent::PortDown).unwrap();
    let event = tokio::time::timeout(TIMEOUT, device.next_event_async()).await;
    assert_eq!(event.unwrap().unwrap(), Event::PortDown(1));
}

/// The guests run this test on rxe and siw.
#[test]
fn on_any_device_clients_come_and_go_and_no_buffer_is_lost() {
    let device = Device::open().unwrap();
    let pd = device.protection_domain().unwrap();
    let mut server = Server::builder(&pd).buffers(4).max_clients(8).bind("localhost:0").unwrap();
    let addr = server.local_addr();
    let call_three_times = || {
        let mut cq = device.completion_queue(256).unwrap();
        let mut qp = pd.queue_pair(&cq).build().unwrap();
        Connection::connect(&mut qp, addr, &[], TIMEOUT).unwrap();
        for call in ["one", "two", "three"] {
            qp.receive(1, pd.buffer(16).unwrap().range(3..)).unwrap();
            qp.post(Request::send(call)).unwrap();
            let both = [success(&mut cq), success(&mut cq)];
            assert!(both.iter().any(|done| done.tag() == 1 && done.data() == call.as_bytes()));
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| (0..6).for_each(|_| call_three_times()));
        let mut closed = 0;
        while closed < 6 {
            match server.next(TIMEOUT).unwrap() {
                ServerEvent::Request(request) => drop(server.accept(request, &[]).unwrap()),
                ServerEvent::Message(client, echo) => client.send(echo).unwrap(),
                _ => closed += 1,
            }
        }
    });
    assert_eq!((server.clients().len(), server.buffers_in_use()), (0, 0));
}
