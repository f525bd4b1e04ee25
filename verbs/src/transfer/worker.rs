//! The engine's thread. It owns every connection, and sleeps while none has work.

use super::engine::START;
use super::handshakes::Handshakes;
use super::jobs::{Job, panicked};
use super::listener::Listening;
use super::peer::Shared;
use super::rail::{Local, Rail};
use super::session::{Role, Session};
use super::wire::{self, Join, Message, RailId};
use super::{EngineBuilder, Regions};
use crate::poller::{Poller, Ready};
use crate::{ConnectionRequest, Result};
use std::collections::{HashMap, VecDeque};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::time::{Duration, Instant};

/// A connection is polled for this long after its last completion, before the thread waits for an
/// interrupt. That covers the round trip of a short transfer.
const SPIN: Duration = Duration::from_micros(50);
/// How many peers may wait for `accept`.
const WAITING_PEERS: usize = 1024;
const LISTENER_ERRORS: u32 = 16;

/// What the program asks of one connection.
pub(super) enum Command {
    Start(u64, Box<Job>),
    Cancel(u64),
    SendRegions(Regions),
    SendHeader,
    Close,
}

pub(super) enum Input {
    Command(Arc<Shared>, Command),
    Connected(Box<(Session, Rail)>),
    HandshakeEnded(u64, RailId, Result<Box<Rail>>),
    Listen(u64, Listening),
    /// A listener has been dropped, with these peers waiting.
    StopListening(VecDeque<Arc<Shared>>),
    Stop,
}

/// The way to the engine's thread.
pub(super) struct Inbox {
    /// `None` once the thread has ended.
    inputs: Mutex<Option<Vec<Input>>>,
    poller: Poller,
    waker: Waker,
}

impl Inbox {
    pub(super) fn send(&self, input: Input) {
        let mut inputs = self.inputs.lock().unwrap();
        if let Some(waiting) = &mut *inputs {
            waiting.push(input);
            let is_first = waiting.len() == 1;
            drop(inputs);
            if is_first {
                self.waker.wake_by_ref();
            }
        }
    }

    /// Wakes the connection or the listener with this id whenever `source` gets something to read.
    pub(super) fn watch(&self, source: impl AsFd, id: u64) -> Result<()> {
        self.poller.add_edge_triggered(source, id)
    }
}

/// What an engine's handles and threads share.
pub(super) struct Context {
    pub(super) locals: Vec<Local>,
    pub(super) settings: EngineBuilder,
    pub(super) inbox: Inbox,
    handshakes: Handshakes,
    /// The ids of connections, listeners and transfers. A lower number is the index of a device.
    next_id: AtomicU64,
}

impl Context {
    pub(super) fn next_id(&self) -> u64 {
        self.next_id.fetch_add(1, Relaxed)
    }

    /// Runs `handshake` on another thread, and passes the rail to the connection `session`.
    pub(super) fn shake_hands(
        self: &Arc<Self>,
        session: u64,
        rail: RailId,
        handshake: impl FnOnce(&Self, Duration) -> Result<Rail> + Send + 'static,
    ) {
        let this = self.clone();
        self.handshakes.run(move || {
            let result = handshake(&this, this.settings.rail_timeout.max(Duration::from_secs(2)));
            this.inbox.send(Input::HandshakeEnded(session, rail, result.map(Box::new)));
        });
    }
}

/// A connection, and when the thread next looks at it.
struct Scheduled {
    session: Session,
    /// When the connection last had work, while the thread polls it.
    awake_since: Option<Instant>,
    timer: Option<Instant>,
}

impl Scheduled {
    fn wake(&mut self) -> &mut Session {
        self.awake_since = Some(Instant::now());
        &mut self.session
    }

    fn run(&mut self, now: Instant) {
        if self.timer.take_if(|timer| *timer <= now).is_some() {
            self.wake();
        }
        let Some(since) = self.awake_since.filter(|_| !self.session.has_ended) else { return };
        let is_last_look = now.saturating_duration_since(since) > SPIN;
        if is_last_look {
            self.session.arm();
        }
        if self.session.advance(now) {
            self.wake();
        } else if is_last_look {
            (self.awake_since, self.timer) = (None, self.session.next_timer(now));
        }
    }
}

pub(super) struct Worker {
    context: Arc<Context>,
    sessions: HashMap<u64, Scheduled>,
    listeners: HashMap<u64, Listening>,
    is_stopping: bool,
}

impl Worker {
    pub(super) fn new(locals: Vec<Local>, settings: EngineBuilder) -> Result<(Arc<Context>, Self)> {
        let poller = Poller::new(START)?;
        let inbox = Inbox { inputs: Mutex::new(Some(Vec::new())), waker: poller.waker(), poller };
        (0..).zip(&locals).try_for_each(|(index, local)| inbox.watch(&local.channel, index))?;
        let (handshakes, next_id) = (Handshakes::default(), AtomicU64::new(locals.len() as u64));
        let context = Arc::new(Context { locals, settings, inbox, handshakes, next_id });
        let (sessions, listeners) = Default::default();
        Ok((context.clone(), Self { context, sessions, listeners, is_stopping: false }))
    }

    pub(super) fn run(mut self) {
        let context = self.context.clone();
        let Inbox { inputs, poller, .. } = &context.inbox;
        while !(self.is_stopping && self.sessions.is_empty()) {
            let may_sleep = self.sessions.values().all(|one| one.awake_since.is_none());
            let timer =
                self.sessions.values().filter(|_| may_sleep).filter_map(|one| one.timer).min();
            timer
                .inspect(|timer| poller.set_timer(timer.saturating_duration_since(Instant::now())));
            for ready in poller.ready(may_sleep) {
                if let Ready::Descriptor(id) = ready {
                    self.on_readable(id);
                }
            }
            let taken = inputs.lock().unwrap().as_mut().map(std::mem::take);
            taken.into_iter().flatten().for_each(|input| self.take(input));
            let now = Instant::now();
            self.sessions.values_mut().for_each(|one| one.run(now));
            self.sessions.retain(|_, one| !one.session.has_ended);
            self.listeners.retain(|id, listening| {
                let is_its = |one: &Scheduled| one.session.listener() == Some(*id);
                listening.backlog().is_some() || self.sessions.values().any(is_its)
            });
        }
    }

    fn on_readable(&mut self, id: u64) {
        if let Some(local) = self.context.locals.get(id as usize) {
            while let Ok(Some(cq)) = local.channel.next(Duration::ZERO) {
                self.sessions.values_mut().find(|one| one.session.has_cq(cq)).map(Scheduled::wake);
            }
        } else if let Some(one) = self.sessions.get_mut(&id) {
            one.wake();
        } else {
            self.take_requests(id);
        }
    }

    fn add(&mut self, session: Session) -> &mut Session {
        let entry = self.sessions.entry(session.shared.id);
        entry.insert_entry(Scheduled { session, awake_since: None, timer: None }).into_mut().wake()
    }

    fn command(&mut self, to: &Shared, command: Command) {
        match (self.sessions.get_mut(&to.id).filter(|one| !one.session.has_ended), command) {
            (Some(one), command) => one.wake().obey(command),
            (None, Command::Start(_, job)) => {
                let loss = to.state.look(|state| state.end.clone()?.err());
                job.finish(Err(loss.unwrap_or_else(Session::closed)));
            }
            (None, _) => {}
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Command(to, command) => self.command(&to, command),
            Input::Connected(both) => {
                let (session, rail) = *both;
                self.add(session).end_handshake(RailId::FIRST, Ok(rail));
            }
            Input::HandshakeEnded(id, rail, result) => {
                self.end_handshake(id, rail, result.map(|rail| *rail))
            }
            Input::Listen(id, listening) => {
                self.listeners.insert(id, listening);
                self.take_requests(id);
            }
            Input::StopListening(peers) => {
                peers.iter().for_each(|peer| self.command(peer, Command::Close))
            }
            Input::Stop => {
                self.is_stopping = true;
                self.sessions.values_mut().for_each(|one| one.wake().obey(Command::Close));
            }
        }
    }

    fn end_handshake(&mut self, id: u64, rail: RailId, result: Result<Rail>) {
        let Some(session) = self.sessions.get_mut(&id).map(Scheduled::wake) else { return };
        let is_new = !session.has_been_up;
        if !session.has_ended
            && session.end_handshake(rail, result)
            && let Some(listener) = session.listener().filter(|_| is_new)
        {
            let offer = |waiting: &mut Option<VecDeque<_>>| {
                waiting.as_mut().map(|all| all.push_back(session.shared.clone()))
            };
            if self.listeners[&listener].waiting.update(offer).is_none() {
                session.obey(Command::Close);
            }
        }
    }

    fn take_requests(&mut self, id: u64) {
        for device in 0..self.context.locals.len() {
            // An error may belong to one request. The listener of a device that has failed gives only errors.
            let mut errors = 0;
            while errors < LISTENER_ERRORS
                && let Some(listening) = self.listeners.get(&id)
                && let Some(taken) = listening.listeners[device].0.poll().transpose()
            {
                let Ok(request) = taken.inspect_err(|_| errors += 1) else { continue };
                match self.admit(id, device, &request) {
                    Ok((session, Join { end, rail, .. })) => {
                        self.context.shake_hands(session, rail, move |context, timeout| {
                            Rail::accept(&context.locals[device], request, end, timeout)
                        })
                    }
                    Err(reason) => _ = request.reject(reason),
                }
            }
        }
    }

    /// Finds or starts the connection that a request is for, or says why the request is rejected.
    fn admit(
        &mut self,
        id: u64,
        device: usize,
        request: &ConnectionRequest,
    ) -> Result<(u64, Join), &'static [u8]> {
        let join = Join::from_bytes(request.private_data()).ok_or(wire::NOT_AN_ENGINE)?;
        // An engine that has connected to itself has both ends of the connection.
        let is_its = |Scheduled { session, .. }: &&mut Scheduled| {
            session.connection == join.connection
                && session.listener() == Some(id)
                && !session.has_ended
        };
        if let Some(session) = self.sessions.values_mut().find(is_its).map(Scheduled::wake) {
            let is_wanted = join.rail != RailId::FIRST && session.begin_handshake(join.rail);
            return is_wanted.then_some((session.shared.id, join)).ok_or(wire::BUSY);
        }
        let listening @ Listening { listeners, regions, .. } = &self.listeners[&id];
        if join.rail != RailId::FIRST {
            return Err(wire::UNKNOWN);
        }
        if !listeners[device].1 || listening.backlog().is_none_or(|count| count >= WAITING_PEERS) {
            return Err(wire::BUSY);
        }
        let mut session = Session::new(
            &self.context,
            join.connection,
            Role::Acceptor(id),
            request.peer_addr(),
            join.end.engine,
        );
        session
            .send(Message::Addresses(listeners.iter().map(|(one, _)| one.local_addr()).collect()));
        session.send(Message::Regions(regions.clone()));
        Ok((self.add(session).shared.id, join))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // A connection is left only after a panic.
        for Scheduled { session, .. } in self.sessions.values() {
            session.shared.state.update(|state| _ = state.end.get_or_insert(Err(panicked())));
        }
        // The inputs may hold the context.
        let inputs = self.context.inbox.inputs.lock().unwrap().take();
        drop(inputs);
    }
}
