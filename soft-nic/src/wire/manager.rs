//! The connection manager's exchanges and listeners in this process.

use super::Wire;
use super::inbound::Arrival;
use super::port::{Port, Route};
use super::scout::{self, Scout};
use super::steering::ID_BITS;
use super::tap::Tap;
use crate::completion::EventQueue;
use crate::nic::peer::Identity;
use crate::opening::is_here;
use crate::os::Socket;
use crate::roce::cm::exchange::{Exchange, Notice, State, answer_for_nobody};
use crate::roce::cm::message::{Body, Message, Reject, about, padded, reason};
use crate::roce::cm::{QKEY, QP};
use crate::roce::opcode::Code;
use crate::roce::packet::Header;
use crate::roce::tally::Count;
use crate::roce::{Payload, Sink};
use ferroce_driver::contract::CONNECT;
use ferroce_driver::{GlobalRoute, Mtu, Opcode, Transport};
use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// The most exchanges that peers can start. Requests beyond these, or beyond what may wait for a
/// listener, are dropped, and their senders try again.
const EXCHANGES: usize = 1 << 16;
/// How often the peers of connections are asked whether they are still there.
const POKE_PAUSE: Duration = Duration::from_secs(1);

/// Where a listener's requests wait, by the names of their exchanges.
pub(crate) struct Office {
    pub(crate) requests: EventQueue<u32>,
    pub(crate) mtu: Mtu,
    pub(crate) tap: Option<Arc<Tap>>,
}

struct Entry {
    exchange: Exchange,
    route: Arc<Route>,
    /// Where its notices go, once the program has it.
    news: Option<Arc<EventQueue<Notice>>>,
    /// A listener on this host has been asked to open its port. It closes this when it has.
    summons: Option<Socket>,
    since: Instant,
}

/// Whom a message is for.
pub(super) enum Owner {
    Here(Option<Arc<Tap>>),
    Slot(u16),
    Service(u32),
    /// It names only its sender.
    Anyone,
}

pub(super) struct Manager {
    slot: u16,
    random: fastrand::Rng,
    entries: HashMap<u32, Entry>,
    /// Those that peers have started, by the peers' own names.
    by_peer: HashMap<(IpAddr, u32), u32>,
    offices: HashMap<(IpAddr, u32), Arc<Office>>,
    scouts: HashMap<(IpAddr, IpAddr), Scout>,
    poke_at: Option<Instant>,
    psn: u32,
}

/// The abstract socket that a listener holds while it takes packets at `address`.
pub(crate) fn sign(address: IpAddr, service: u32) -> String {
    format!("packets/{address}/{service:x}")
}

/// Whether some process of this user listens there, be it stopped.
pub(crate) fn may_be_served(address: IpAddr, service: u32) -> bool {
    !Socket::connect(&sign(address, service))
        .is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
}

pub(super) fn header(psn: u32) -> Header {
    let code = Code::of_request(Transport::Ud, Opcode::SEND, true, true);
    Header { qkey: QKEY, source_qp: QP, ..Header::new(code, QP, psn) }
}

fn send(wire: &Wire, route: &Arc<Route>, psn: &mut u32, message: &Message) {
    *psn = psn.wrapping_add(1);
    let bytes = message.encode();
    let fill = |into: &mut Payload<'_>| {
        into.bytes.copy_from_slice(&bytes);
        Ok::<_, Infallible>(())
    };
    let Ok(()) =
        wire.with_batch(|batch| batch.to(wire, route).send(&header(*psn), bytes.len(), fill));
}

impl Entry {
    /// Passes on what its exchange has to say, to the peer and to the program.
    fn settle(&mut self, wire: &Wire, psn: &mut u32) {
        if let Some(message) = self.exchange.take_outgoing().filter(|_| self.summons.is_none()) {
            send(wire, &self.route, psn, &message);
        }
        if let Some(news) = &self.news {
            self.exchange.notices.drain(..).for_each(|notice| news.push(notice));
        }
        wire.schedule(self.exchange.deadline());
    }
}

impl Manager {
    pub(super) fn new(identity: Identity) -> Self {
        let (entries, by_peer, offices, scouts, poke_at, psn) = Default::default();
        let (slot, random) = (identity.slot, fastrand::Rng::new());
        Self { slot, random, entries, by_peer, offices, scouts, poke_at, psn }
    }

    fn fresh_id(&mut self) -> u32 {
        let candidates = std::iter::repeat_with(|| {
            u32::from(self.slot) << ID_BITS | self.random.u32(..1 << ID_BITS)
        });
        candidates.into_iter().find(|id| !self.entries.contains_key(id)).expect("it repeats")
    }

    fn find(&self, from: IpAddr, message: &Message) -> Option<u32> {
        let id = match message.body.ids() {
            (theirs, 0) => *self.by_peer.get(&(from, theirs))?,
            (_, ours) => ours,
        };
        self.entries.get(&id).filter(|entry| entry.route.envelope.to == from).map(|_| id)
    }

    fn office(&self, arrival: &Arrival, service: u64) -> Option<&Arc<Office>> {
        self.offices.get(&(arrival.envelope.to, service.try_into().ok()?))
    }

    pub(super) fn owner(&self, arrival: &Arrival, message: &Message) -> Owner {
        match (self.find(arrival.envelope.from, message), message.body.call(), message.body.ids()) {
            (Some(id), ..) => Owner::Here(self.entries[&id].route.tap.clone()),
            (_, Some((service, _)), _) => (self.office(arrival, service))
                .map_or(Owner::Service(service as u32), |office| Owner::Here(office.tap.clone())),
            (.., (1.., 0)) => Owner::Anyone,
            (.., (_, ours)) => Owner::Slot((ours >> ID_BITS) as u16),
        }
    }

    pub(super) fn handle(
        &mut self,
        wire: &Wire,
        port: &Arc<Port>,
        arrival: &Arrival,
        message: Message,
    ) {
        let (from, now) = (arrival.envelope.from, Instant::now());
        if let Some(id) = self.find(from, &message) {
            return self.change(wire, id, |exchange| exchange.handle(now, message)).unwrap_or(());
        }
        let office =
            message.body.call().and_then(|(service, _)| self.office(arrival, service)).cloned();
        let tap = office.as_ref().and_then(|office| office.tap.clone());
        let route = Route::new(port.clone(), &GlobalRoute::new(from.into(), 0), tap);
        let Some(office) = office else {
            match answer_for_nobody(&message) {
                Some(answer) => send(wire, &route, &mut self.psn, &answer),
                None => wire.add(Count::Stale, 1),
            }
            return;
        };
        if let Some(reject) = office.objection(&message.body) {
            return send(wire, &route, &mut self.psn, &Message { body: reject.into(), ..message });
        }
        if office.requests.len() >= crate::limits::PENDING_CONNECTIONS
            || self.by_peer.len() >= EXCHANGES
        {
            return wire.add(Count::NoReceive, 1);
        }
        let id = self.fresh_id();
        self.by_peer.insert((from, message.body.ids().0), id);
        let exchange = Exchange::asked(id, message);
        self.entries.insert(id, Entry { exchange, route, news: None, summons: None, since: now });
        office.requests.push(id);
    }

    fn change<R>(
        &mut self,
        wire: &Wire,
        id: u32,
        change: impl FnOnce(&mut Exchange) -> R,
    ) -> Option<R> {
        let entry = self.entries.get_mut(&id)?;
        let result = change(&mut entry.exchange);
        entry.settle(wire, &mut self.psn);
        if entry.exchange.state == State::Established && self.poke_at.is_none() {
            self.poke_at = Some(Instant::now() + POKE_PAUSE);
            wire.schedule(self.poke_at);
        }
        Some(result)
    }

    pub(super) fn is_disconnecting(&self) -> bool {
        self.entries.values().any(|entry| entry.exchange.state == State::Disconnecting)
    }

    pub(super) fn keep_time(&mut self, wire: &Wire, now: Instant) {
        let pokes = self.poke_at.take_if(|at| now >= *at).is_some();
        let mut bounced: HashMap<_, _> =
            self.scouts.iter().filter_map(|(way, scout)| Some((*way, scout.report()?))).collect();
        self.scouts.retain(|_, scout| !scout.is_spent(now));
        self.entries.retain(|_, entry| {
            let Entry { exchange, route, summons, since, .. } = entry;
            let is_open = |socket: &mut Socket| {
                socket.receive(&mut [0]).is_err_and(|e| e.kind() == ErrorKind::WouldBlock)
            };
            if summons.is_some() {
                *exchange = match exchange.state {
                    State::Asking => Exchange::ask(now, exchange.request.clone()),
                    _ => return false,
                };
                summons.take_if(|socket| !is_open(socket));
            }
            let is_up = exchange.state == State::Established;
            if is_up && pokes {
                exchange.poke();
            }
            let way = (route.envelope.from, route.envelope.to);
            if (exchange.keep_time(now) || (is_up && pokes)) && way.0 != way.1 {
                if !self.scouts.contains_key(&way) {
                    self.scouts.extend(Scout::new(route).map(|scout| (way, scout)));
                }
                let at_once = self.scouts.get_mut(&way).and_then(|scout| scout.send(now));
                bounced.extend(at_once.map(|code| (way, (code, now))));
                wire.schedule(Some(now + scout::PAUSE / 2));
            }
            match (bounced.get(&way).filter(|(_, sent_at)| sent_at >= since), exchange.state) {
                (Some((code, _)), State::Asking) => exchange.end(now, Some(Notice::Bounced(*code))),
                // A route may come back, and a process does not.
                (
                    Some((libc::ECONNREFUSED, _)),
                    State::Replied | State::Established | State::Disconnecting,
                ) => {
                    exchange.end(now, Some(Notice::Disconnected));
                }
                (_, State::Established) => _ = self.poke_at.get_or_insert(now + POKE_PAUSE),
                _ => {}
            }
            entry.settle(wire, &mut self.psn);
            let is_over = entry.exchange.may_be_forgotten();
            if is_over {
                self.by_peer.remove(&(way.1, entry.exchange.remote_id));
            }
            !is_over
        });
        wire.schedule(self.poke_at);
    }
}

impl Office {
    fn objection(&self, body: &Body) -> Option<Reject> {
        let Body::Request(request) = body else { return None };
        let reject =
            Reject { remote_id: request.local_id, about: about::REQUEST, ..Reject::default() };
        if request.transport != 0 {
            return Some(Reject { reason: reason::WRONG_TRANSPORT, ..reject });
        }
        let detail = padded(&[self.mtu.code() << 4]);
        let fits = (1..=self.mtu.code()).contains(&request.mtu);
        (!fits).then_some(Reject { reason: reason::WRONG_MTU, detail, detail_bytes: 1, ..reject })
    }
}

/// A listener's place on one port. Dropping it gives that up.
pub(crate) struct Desk {
    port: Arc<Port>,
    service: u32,
    _sign: Socket,
}

impl Wire {
    pub(crate) fn listen(
        &self,
        port: Arc<Port>,
        service: u32,
        office: &Arc<Office>,
    ) -> io::Result<Desk> {
        let _sign = Socket::listen(&sign(port.address(), service))?;
        self.manager.lock().unwrap().offices.insert((port.address(), service), office.clone());
        port.group.lock().unwrap().set_service(port.sockets(), service, true);
        Ok(Desk { port, service, _sign })
    }

    pub(crate) fn stop_listening(&self, Desk { port, service, _sign }: Desk) {
        drop(_sign);
        self.manager.lock().unwrap().offices.remove(&(port.address(), service));
        port.group.lock().unwrap().set_service(port.sockets(), service, false);
    }

    /// Starts an exchange with the request that `make` gives for its name, and returns that.
    pub(crate) fn dial(
        &self,
        route: Arc<Route>,
        news: &Arc<EventQueue<Notice>>,
        summons: Option<Socket>,
        make: impl FnOnce(u32) -> Body,
    ) -> u32 {
        let is_in_a_hurry = is_here(CONNECT, route.envelope.to).unwrap_or(false)
            || route.tap.as_ref().is_some_and(|tap| tap.has_faults);
        let (mut manager, since) = (self.manager.lock().unwrap(), Instant::now());
        let id = manager.fresh_id();
        let request = Message { transaction: manager.random.u64(..), body: make(id) };
        let (mut exchange, news) = (Exchange::ask(since, request), Some(news.clone()));
        if !is_in_a_hurry {
            exchange.hold_repeats(since);
        }
        manager.entries.insert(id, Entry { exchange, route, news, summons, since });
        manager.change(self, id, |_| ());
        id
    }

    /// Hands the program a request with its route, unless its sender has withdrawn it.
    pub(crate) fn adopt(
        &self,
        id: u32,
        news: &Arc<EventQueue<Notice>>,
    ) -> Option<(Body, Arc<Route>)> {
        let mut manager = self.manager.lock().unwrap();
        let entry =
            manager.entries.get_mut(&id).filter(|entry| entry.exchange.state == State::Asked)?;
        entry.news = Some(news.clone());
        Some((entry.exchange.request.body.clone(), entry.route.clone()))
    }

    /// Rejects a request that the program has not been handed, with one of the [`reason`]s.
    pub(crate) fn turn_away(&self, id: u32, reason: u16) {
        self.with_exchange((id, None), |exchange| exchange.close_for(reason, Instant::now(), &[]));
    }

    /// Lets go of `news` and its descriptor, while the exchange lingers.
    pub(crate) fn stop_telling(&self, id: u32, news: &Arc<EventQueue<Notice>>) {
        if let Some(entry) = self.manager.lock().unwrap().entries.get_mut(&id) {
            entry.news.take_if(|theirs| Arc::ptr_eq(theirs, news));
        }
    }

    /// Acts on an exchange, if it is still known. Its notices must still go to `news`: a name that
    /// has been forgotten may be given out again.
    pub(crate) fn with_exchange<R>(
        &self,
        (id, news): (u32, Option<&Arc<EventQueue<Notice>>>),
        change: impl FnOnce(&mut Exchange) -> R,
    ) -> Option<R> {
        let mut manager = self.manager.lock().unwrap();
        let is_same =
            manager.entries.get(&id)?.news.as_ref().map(Arc::as_ptr) == news.map(Arc::as_ptr);
        is_same.then(|| manager.change(self, id, change))?
    }
}
