//! The exchanges of this process, their timers, and the matching of messages to them.

use super::carrier::{Carrier, Outbox, Sender};
use super::listeners::{Incoming, Listeners, Listening};
use super::liveness_probe::{self, LivenessProbe};
use super::sockets::{Frame, Kind, REFUSAL, Received, SocketId};
use crate::link::IpHeader;
use crate::link::context::LinkContext;
use crate::link::port::Port;
use crate::link::route::Route;
use crate::link::tap::Tap;
use crate::link::udp::steering::ID_BITS;
use crate::packet_counter::PacketCounter;
use crate::path::Nic;
use crate::roce::cm::exchange::{Exchange, Notice, State, answer_unmatched};
use crate::roce::cm::message::{Body, Message, Reject, named_addresses, reason};
use crate::shm::sleep::Urgency;
use crate::sys::{PENDING_CONNECTIONS, Socket};
use ferroce_driver::GlobalRoute;
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

/// The most exchanges that peers can start, and the most requests that wait at one listener. A
/// packet beyond this limit, or beyond a listener's backlog, is dropped, and its sender tries again.
const EXCHANGES: usize = 1 << 16;
/// How often a connection by packets checks that its peer is still alive.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(1);

struct Entry {
    exchange: Exchange,
    carrier: Carrier,
    /// Is woken for new notices. While the program owns the exchange, the entry has a waker and stays.
    waker: Option<Waker>,
    /// The notices for which the waker has been woken.
    announced: usize,
    /// The state in which tools see the exchange.
    shown: State,
    /// The socket on which a listener of this host has been asked to open its UDP port. The request
    /// waits for the answer.
    open_request: Option<SocketId>,
    since: Instant,
}

/// Moves an exchange between the counts that tools read. Closed exchanges are not counted.
fn show(nic: &Nic, from: State, to: State) {
    let debug = &nic.control.debug;
    if from != to {
        debug.exchanges[from as usize].fetch_sub((from != State::Closed).into(), Relaxed);
        debug.exchanges[to as usize].fetch_add((to != State::Closed).into(), Relaxed);
        debug.exchange_changes.fetch_add(1, Relaxed);
    }
}

/// The process that a CM packet is for.
pub(crate) enum Owner {
    Here(Option<Arc<Tap>>),
    Slot(u16),
    Service(u32),
    /// The message names only its sender.
    Anyone,
}

/// Where a request goes.
pub(crate) enum Target {
    /// To a listener of this host, with this side's address and the listener's.
    Socket(Socket, (IpAddr, IpAddr)),
    /// As packets. `open_first` reaches a listener of this host that has yet to open its UDP port.
    Packets { route: Arc<Route>, is_here: bool, open_first: Option<Socket> },
}

pub(crate) struct Agent {
    slot: u16,
    random: fastrand::Rng,
    entries: HashMap<u32, Entry>,
    /// The exchanges that peers have started, by the peers' own communication IDs.
    by_peer: HashMap<(Sender, u32), u32>,
    listeners: Listeners,
    outbox: Outbox,
    probes: HashMap<(IpAddr, IpAddr), LivenessProbe>,
    keepalive_at: Option<Instant>,
    /// When `run_timers` has work next.
    due: Option<Instant>,
}

/// The calls of the program.
impl Agent {
    pub(super) fn new(slot: u16) -> Self {
        let (entries, by_peer, listeners, outbox, probes, keepalive_at, due) = Default::default();
        let random = fastrand::Rng::new();
        Self { slot, random, entries, by_peer, listeners, outbox, probes, keepalive_at, due }
    }

    pub(crate) fn listen(&mut self, nic: &Nic, settings: Listening) -> io::Result<SocketId> {
        let (id, set) = (self.outbox.sockets.fresh_id(), nic.paths.cm.socket_set(nic)?);
        let socket = self.listeners.add(id, settings)?.socket.as_ref();
        let watched = socket.map_or(Ok(()), |socket| set.add(socket, id));
        watched.inspect_err(|_| _ = self.listeners.0.remove(&id)).map(|()| id)
    }

    pub(crate) fn take_packets(&mut self, listener: SocketId, port: Arc<Port>) -> io::Result<()> {
        self.listeners.announce(listener, port)
    }

    pub(crate) fn next_incoming(&mut self, listener: SocketId) -> Option<Incoming> {
        self.listeners.0.get_mut(&listener)?.queue.pop_front()
    }

    /// Answers an `Incoming::OpenPort`.
    pub(crate) fn port_is_open(&mut self, socket: SocketId, mut frame: Frame) {
        frame.kind = Kind::PortOpen;
        self.outbox.sockets.send(socket, frame);
    }

    /// Removes a listener, and rejects the requests that wait at it.
    pub(crate) fn stop_listening(&mut self, nic: &Nic, listener: SocketId) {
        // A client that waits in the socket's backlog may already count on the socket.
        self.accept_clients(nic, listener);
        for incoming in self.listeners.0.remove(&listener).into_iter().flat_map(|gone| gone.queue) {
            match incoming {
                Incoming::Request(id) => self.abandon(nic, id),
                Incoming::OpenPort(_, socket, frame) => self.port_is_open(socket, frame),
                Incoming::Failure(_) => {}
            }
        }
    }

    /// Starts an exchange with the request that `make` builds for a new communication ID, and
    /// returns the ID.
    pub(crate) fn connect(
        &mut self,
        nic: &Nic,
        target: Target,
        waker: Waker,
        make: impl FnOnce(u32) -> Body,
    ) -> io::Result<u32> {
        let mut share = |socket| self.outbox.sockets.share(nic.paths.cm.socket_set(nic)?, socket);
        let (carrier, open_request, retransmits_early) = match target {
            Target::Socket(socket, addresses) => {
                (Carrier::Socket(share(socket)?, addresses), None, true)
            }
            Target::Packets { route, is_here, open_first } => {
                let has_faults = route.link.tap.as_ref().is_some_and(|tap| tap.has_faults);
                (Carrier::Packets(route), open_first.map(share).transpose()?, is_here || has_faults)
            }
        };
        let (id, since) = (self.fresh_id(), Instant::now());
        let request = Message { transaction: self.random.u64(..), body: make(id) };
        if let Some(socket) = open_request {
            self.outbox
                .sockets
                .send(socket, Frame::new(Kind::OpenPort, carrier.addresses(), &request));
        }
        let mut exchange = Exchange::active(since, carrier.delivery(), request);
        if !retransmits_early {
            exchange.delay_retransmission(since);
        }
        let waker = Some(waker);
        self.entries.insert(
            id,
            Entry {
                exchange,
                carrier,
                waker,
                announced: 0,
                shown: State::Closed,
                open_request,
                since,
            },
        );
        self.change(nic, id, |_, _| ());
        Ok(id)
    }

    /// Hands an incoming request to the program, with this side's address and the peer's. Returns
    /// `None` if the sender has withdrawn the request.
    pub(crate) fn adopt(&mut self, id: u32, waker: &Waker) -> Option<(Body, (IpAddr, IpAddr))> {
        let entry = self
            .entries
            .get_mut(&id)
            .filter(|entry| entry.exchange.state == State::RequestReceived)?;
        entry.waker = Some(waker.clone());
        Some((entry.exchange.request.body.clone(), entry.carrier.addresses()))
    }

    pub(crate) fn next_notice(&mut self, id: u32) -> Option<Notice> {
        let entry = self.entries.get_mut(&id).filter(|entry| entry.announced > 0)?;
        entry.announced -= 1;
        Some(entry.exchange.notices.remove(0))
    }

    /// Ends the exchange in the way that its state calls for. The ID may then be used again.
    pub(crate) fn abandon(&mut self, nic: &Nic, id: u32) {
        self.entries.get_mut(&id).into_iter().for_each(|entry| entry.waker = None);
        self.change(nic, id, Exchange::abandon);
    }

    /// Applies `change` to an exchange, and then sends its message to the peer and wakes its owner.
    pub(crate) fn change<R>(
        &mut self,
        nic: &Nic,
        id: u32,
        change: impl FnOnce(&mut Exchange, Instant) -> R,
    ) -> Option<R> {
        let (entry, now) = (self.entries.get_mut(&id)?, Instant::now());
        let Entry { exchange, carrier, waker, announced, shown, open_request, .. } = entry;
        let result = change(exchange, now);
        show(nic, std::mem::replace(shown, exchange.state), exchange.state);
        if let Some(message) = exchange.take_outgoing().filter(|_| open_request.is_none()) {
            self.outbox.send(nic, carrier, &message);
        }
        for waker in waker.iter() {
            (*announced..exchange.notices.len()).for_each(|_| waker.wake_by_ref());
            *announced = exchange.notices.len();
        }
        if exchange.state == State::Established && matches!(carrier, Carrier::Packets(_)) {
            self.keepalive_at.get_or_insert(now + KEEPALIVE_INTERVAL);
        }
        let deadline = exchange.deadline();
        if waker.is_none() && exchange.may_be_forgotten() {
            self.forget(id);
        }
        self.schedule(nic, deadline.into_iter().chain(self.keepalive_at).min());
        Some(result)
    }

    fn forget(&mut self, id: u32) {
        let Some(Entry { exchange, carrier, open_request, .. }) = self.entries.remove(&id) else {
            return;
        };
        let key = (carrier.peer(), exchange.remote_id);
        if self.by_peer.get(&key) == Some(&id) {
            self.by_peer.remove(&key);
        }
        let socket =
            if let Carrier::Socket(socket, _) = carrier { Some(socket) } else { open_request };
        socket.into_iter().for_each(|socket| self.outbox.sockets.release(socket));
    }

    fn fresh_id(&mut self) -> u32 {
        let draw = || u32::from(self.slot) << ID_BITS | self.random.u32(..1 << ID_BITS);
        std::iter::repeat_with(draw)
            .find(|id| !self.entries.contains_key(id))
            .expect("the iterator is endless")
    }

    /// Has the owner of each exchange and of each listener look at its device.
    pub(crate) fn wake_all(&self) {
        let of_listeners = self.listeners.0.values().map(|listener| &listener.settings.waker);
        self.entries
            .values()
            .flat_map(|entry| &entry.waker)
            .chain(of_listeners)
            .for_each(Waker::wake_by_ref);
    }

    /// Whether a message that ends a connection may not have reached its peer yet.
    pub(crate) fn is_disconnecting(&self) -> bool {
        self.entries.values().any(|entry| entry.exchange.is_disconnect_in_flight())
            || self.outbox.sockets.has_backlog()
    }
}

/// The messages that arrive.
impl Agent {
    fn find(&self, from: Sender, message: &Message) -> Option<u32> {
        let id = match message.body.ids() {
            (theirs, 0) => *self.by_peer.get(&(from, theirs))?,
            (_, ours) => ours,
        };
        self.entries.get(&id).filter(|entry| entry.carrier.peer() == from).map(|_| id)
    }

    pub(crate) fn owner(&self, ip: &IpHeader, message: &Message) -> Owner {
        let entry =
            self.find(Sender::Address(ip.addresses.from), message).map(|id| &self.entries[&id]);
        match (entry, message.body.call(), message.body.ids()) {
            (Some(Entry { carrier: Carrier::Packets(route), .. }), ..) => {
                Owner::Here(route.link.tap.clone())
            }
            (_, Some((service, _)), _) => {
                match self.listeners.announcer(ip.addresses.to, service) {
                    Some(listener) => Owner::Here(listener.settings.tap.clone()),
                    None => Owner::Service(service as u32),
                }
            }
            (.., (1.., 0)) => Owner::Anyone,
            (.., (_, ours)) => Owner::Slot((ours >> ID_BITS) as u16),
        }
    }

    pub(crate) fn take_packet(
        &mut self,
        nic: &Nic,
        port: &Arc<Port>,
        ip: &IpHeader,
        message: Message,
    ) {
        let service = message.body.call().map(|(service, _)| service);
        let listener =
            service.and_then(|service| self.listeners.announcer(ip.addresses.to, service));
        let (tap, device) =
            listener.map(|one| (one.settings.tap.clone(), one.settings.device.clone())).unzip();
        let (to, is_announced) = (GlobalRoute::new(ip.addresses.from.into(), 0), tap.is_some());
        let carrier = || {
            Carrier::Packets(Route::new((port.clone(), port.address()), &to, tap.flatten(), device))
        };
        self.take(nic, (Sender::Address(ip.addresses.from), is_announced), carrier, message);
    }

    /// `may_start` says whether a request from this sender may reach a listener.
    fn take(
        &mut self,
        nic: &Nic,
        (from, may_start): (Sender, bool),
        carrier: impl FnOnce() -> Carrier,
        message: Message,
    ) {
        if let Some(id) = self.find(from, &message) {
            if self.entries[&id].carrier.context().is_none_or(LinkContext::takes_packet) {
                self.change(nic, id, |exchange, now| exchange.handle(now, message));
            }
            return;
        }
        let (carrier, id) = (carrier(), self.fresh_id());
        if !carrier.context().is_none_or(LinkContext::takes_packet) {
            return;
        }
        let count = |what| carrier.context().into_iter().for_each(|context| context.count(what, 1));
        let ((ours, theirs), is_packet) = (carrier.addresses(), matches!(from, Sender::Address(_)));
        let listener = message.body.call().filter(|_| may_start).and_then(|(service, header)| {
            self.listeners.find(service, ours, named_addresses(header, (theirs, ours)).1)
        });
        let Some(listener) = listener else {
            match answer_unmatched(&message) {
                Some(answer) => self.outbox.send(nic, &carrier, &answer),
                None => count(PacketCounter::Stale),
            }
            return;
        };
        if let (Sender::Socket(socket), true) =
            (from, listener.settings.device.is_cut_off.load(Relaxed))
        {
            return self
                .outbox
                .sockets
                .send(socket, Frame::new(Kind::Unreachable, (ours, theirs), &message));
        }
        if let Some(reject) = listener.rejection(&message.body) {
            return self.outbox.send(nic, &carrier, &Message { body: reject.into(), ..message });
        }
        let is_full = self.by_peer.len().max(listener.queue.len()) >= EXCHANGES;
        if is_packet && (is_full || listener.queue.len() >= PENDING_CONNECTIONS) {
            return count(PacketCounter::NoReceive);
        }
        if !is_full {
            listener.push(Incoming::Request(id));
        }
        self.by_peer.insert((from, message.body.ids().0), id);
        let (exchange, since) =
            (Exchange::passive(id, carrier.delivery(), message), Instant::now());
        self.entries.insert(
            id,
            Entry {
                exchange,
                carrier,
                waker: None,
                announced: 0,
                shown: State::Closed,
                open_request: None,
                since,
            },
        );
        self.change(nic, id, |exchange, now| {
            is_full && exchange.reject(now, reason::NO_RESOURCES, &[])
        });
    }

    /// Handles an event on the socket or the listener that has this epoll token.
    pub(super) fn serve_socket(&mut self, nic: &Nic, socket: SocketId) {
        self.accept_clients(nic, socket);
        self.outbox.sockets.flush(socket);
        loop {
            match self.outbox.sockets.receive(socket) {
                Received::Frame(frame) => self.take_frame(nic, socket, frame),
                Received::Nothing => return,
                Received::End { is_refused } => return self.lose_socket(nic, socket, is_refused),
            }
        }
    }

    fn accept_clients(&mut self, nic: &Nic, listener: SocketId) {
        let Some(listener) = self.listeners.0.get_mut(&listener) else { return };
        while let (Some(socket), Ok(set)) = (&listener.socket, nic.paths.cm.socket_set(nic)) {
            match socket.accept_or_refuse(&nic.paths.shm.spare_descriptor, &REFUSAL) {
                Ok(client) => self.outbox.sockets.add_accepted(set, client),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) => return listener.push(Incoming::Failure(error)),
            }
        }
    }

    fn take_frame(&mut self, nic: &Nic, socket: SocketId, frame: Frame) {
        let (Some(message), addresses @ (ours, theirs)) = (frame.message(), frame.addresses())
        else {
            return;
        };
        match (frame.kind, message.body.call()) {
            (Kind::Message, _) => self.take(
                nic,
                (Sender::Socket(socket), true),
                || Carrier::Socket(socket, addresses),
                message,
            ),
            (Kind::OpenPort, Some((service, header))) => {
                match self.listeners.find(service, ours, named_addresses(header, (theirs, ours)).1)
                {
                    Some(listener) => listener.push(Incoming::OpenPort(ours, socket, frame)),
                    None => self.port_is_open(socket, frame),
                }
            }
            (Kind::OpenPort, None) => {}
            (Kind::Unreachable, _) => {
                self.change(nic, message.body.ids().0, |exchange, now| {
                    if exchange.state == State::RequestSent {
                        exchange.end(now, Some(Notice::NoAnswer));
                    }
                });
            }
            (Kind::PortOpen, _) => self.send_held_request(nic, message.body.ids().0),
        }
    }

    /// Sends a request that has waited for the listener's UDP port.
    fn send_held_request(&mut self, nic: &Nic, id: u32) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        let (Some(socket), delivery) = (entry.open_request.take(), entry.carrier.delivery()) else {
            return;
        };
        self.outbox.sockets.release(socket);
        self.change(nic, id, |exchange, now| {
            if exchange.state == State::RequestSent {
                *exchange = Exchange::active(now, delivery, exchange.request.clone());
            }
        });
    }

    fn lose_socket(&mut self, nic: &Nic, socket: SocketId, is_refused: bool) {
        let uses_it = |entry: &Entry| {
            entry.carrier.peer() == Sender::Socket(socket) || entry.open_request == Some(socket)
        };
        let users = self.entries.iter().filter(|(_, entry)| uses_it(entry));
        for (id, is_held) in
            users.map(|(id, entry)| (*id, entry.open_request.is_some())).collect::<Vec<_>>()
        {
            if is_refused {
                let refusal = Reject { reason: reason::NO_RESOURCES, ..Reject::default() };
                self.change(nic, id, |exchange, now| {
                    exchange.end(now, Some(Notice::Answered(refusal.into())))
                });
            } else if is_held {
                self.send_held_request(nic, id);
            } else {
                self.change(nic, id, Exchange::lose_peer);
            }
        }
    }
}

/// The timers.
impl Agent {
    fn schedule(&mut self, nic: &Nic, at: Option<Instant>) {
        if at.is_some_and(|at| self.due.is_none_or(|due| at < due)) {
            self.due = at;
            nic.notifier.wake_progress_thread(Urgency::Now);
        }
    }

    /// Returns when to call this again.
    pub(super) fn run_timers(&mut self, nic: &Nic) -> Option<Instant> {
        let (due, now) = (self.due?, Instant::now());
        if now < due {
            return self.due;
        }
        self.due = None;
        let is_keepalive_due = self.keepalive_at.take_if(|at| now >= *at).is_some();
        let reports =
            self.probes.iter().filter_map(|(addresses, probe)| Some((*addresses, probe.report()?)));
        let mut icmp_errors: HashMap<_, _> = reports.collect();
        self.probes.retain(|_, probe| !probe.is_spent(now));
        for id in self.entries.keys().copied().collect::<Vec<_>>() {
            let Some(Entry { exchange, carrier, open_request, since, .. }) =
                self.entries.get_mut(&id)
            else {
                continue;
            };
            // A held request has not left, so nothing is overdue.
            if open_request.is_some() && exchange.state == State::RequestSent {
                continue;
            }
            let mut is_silent = exchange.run_timers(now);
            let Carrier::Packets(route) = carrier else {
                self.change(nic, id, |_, _| ());
                continue;
            };
            if exchange.state == State::Established && is_keepalive_due {
                exchange.send_keepalive();
                is_silent = true;
            }
            let addresses = (route.from(), route.to());
            let is_probed = is_silent && addresses.0 != addresses.1;
            if is_probed {
                if !self.probes.contains_key(&addresses) {
                    self.probes.extend(LivenessProbe::new(route).map(|probe| (addresses, probe)));
                }
                let at_once = self.probes.get_mut(&addresses).and_then(|probe| probe.send(now));
                icmp_errors.extend(at_once.map(|code| (addresses, (code, now))));
            }
            match icmp_errors.get(&addresses).filter(|(_, sent_at)| sent_at >= since) {
                Some((code, _)) if exchange.state == State::RequestSent => {
                    exchange.end(now, Some(Notice::IcmpError(*code)))
                }
                // An unreachable host may come back, but a closed port means that the process is gone.
                Some((libc::ECONNREFUSED, _)) => exchange.lose_peer(now),
                _ => {}
            }
            self.change(nic, id, |_, _| ());
            self.schedule(nic, is_probed.then_some(now + liveness_probe::INTERVAL / 2));
        }
        self.due
    }
}
