//! One connection, as the engine's thread has it: its rails, its transfers and its messages.

use super::RailStatus;
use super::jobs::{Jobs, Lost};
use super::peer::{BACKLOG, Shared};
use super::rail::{self, Arrival, Rail, aborted};
use super::slot::Slot;
use super::stream::{Receiver, Sender};
use super::wire::{Header, Join, Message, RailId};
use super::worker::{Command, Context};
use crate::watched::Watched;
use crate::{Error, ErrorKind, QueueId, Result};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A transfer that has failed waits for its bursts in flight. If their rail completes nothing for this
/// long, the rail is closed to get the memory back.
const GRACE: Duration = Duration::from_millis(100);
/// How long a side that closes the connection waits for the peer to learn of it.
const LINGER: Duration = Duration::from_millis(500);

pub(super) enum Role {
    /// This side connects the rails.
    Dialer {
        /// The local and the peer's device of the first rail. Each further slot takes the next of each.
        first: (usize, usize),
        /// Where each of the peer's devices listens.
        addresses: Vec<SocketAddr>,
    },
    /// This side accepts the rails, through the listener with this id.
    Acceptor(u64),
}

impl Role {
    pub(super) fn dialer(first: &Rail) -> Self {
        Self::Dialer { first: (first.device, first.theirs.device.into()), addresses: Vec::new() }
    }
}

pub(super) struct Session {
    context: Arc<Context>,
    pub(super) shared: Arc<Shared>,
    /// The connection's id in a [`Join`].
    pub(super) connection: u128,
    role: Role,
    slots: Vec<Slot>,
    jobs: Jobs,
    sender: Sender,
    receiver: Receiver,
    /// The slot whose rail carries the fragments.
    message_slot: Option<usize>,
    /// The slot that got the last burst.
    last_slot: usize,
    /// Since when no rail has been up.
    down_since: Option<Instant>,
    /// Until when this side waits for the peer, having closed the connection.
    leaving_until: Option<Instant>,
    pub(super) has_been_up: bool,
    pub(super) has_ended: bool,
}

impl Session {
    /// A connection whose first handshake has begun.
    pub(super) fn new(
        context: &Arc<Context>,
        connection: u128,
        role: Role,
        addr: SocketAddr,
        engine: u64,
    ) -> Self {
        let mut this = Self {
            context: context.clone(),
            shared: Arc::new(Shared {
                id: context.next_id(),
                addr,
                engine,
                state: Watched::default(),
            }),
            connection,
            role,
            slots: Vec::new(),
            jobs: Jobs::default(),
            sender: Sender::new(BACKLOG as u64),
            receiver: Receiver::default(),
            message_slot: None,
            last_slot: 0,
            down_since: None,
            leaving_until: None,
            has_been_up: false,
            has_ended: false,
        };
        this.begin_handshake(RailId::FIRST);
        this
    }

    /// The id of the listener through which this side accepts the rails, if it does.
    pub(super) fn listener(&self) -> Option<u64> {
        if let Role::Acceptor(id) = self.role { Some(id) } else { None }
    }

    fn rails(&self) -> impl Iterator<Item = &Rail> {
        self.slots.iter().filter_map(|slot| Some(&slot.rail.as_ref()?.0))
    }

    fn is_down(&self) -> bool {
        self.rails().next().is_none()
    }

    fn rails_mut(slots: &mut [Slot]) -> impl Iterator<Item = (usize, &mut Rail)> {
        slots
            .iter_mut()
            .enumerate()
            .filter_map(|(index, slot)| Some((index, &mut slot.rail.as_mut()?.0)))
    }

    fn add_slots(&mut self, count: usize) {
        let count = count.max(self.slots.len());
        self.slots.resize_with(count, Slot::default);
        self.shared.state.look(|state| state.rails.resize_with(count, RailStatus::default));
    }

    fn change_status(&self, slot: usize, change: impl FnOnce(&mut RailStatus)) {
        self.shared.state.look(|state| change(&mut state.rails[slot]));
    }

    pub(super) fn has_cq(&self, id: QueueId) -> bool {
        self.rails().any(|rail| rail.cq_id() == id)
    }

    pub(super) fn arm(&mut self) {
        Self::rails_mut(&mut self.slots).for_each(|(_, rail)| rail.arm());
    }

    pub(super) fn send(&mut self, message: Message) {
        self.sender.push(&message.into_bytes());
    }

    /// A header on any one rail may be lost with the rail.
    fn owe_headers(&mut self) {
        Self::rails_mut(&mut self.slots).for_each(|(_, rail)| rail.owes_header = true);
    }

    pub(super) fn obey(&mut self, command: Command) {
        match command {
            Command::Start(_, job) if self.leaving_until.is_some() => {
                job.finish(Err(Self::closed()))
            }
            Command::Start(id, job) => self.jobs.add(id, *job),
            Command::Cancel(id) => {
                self.jobs
                    .fail(id, Error::new(ErrorKind::Cancelled, "", "the transfer was cancelled"));
            }
            Command::SendRegions(regions) => self.send(Message::Regions(regions)),
            Command::SendHeader => self.owe_headers(),
            Command::Close => {
                self.leaving_until.get_or_insert(Instant::now() + LINGER);
                self.jobs.fail_all(&Self::closed());
                self.owe_headers();
            }
        }
    }

    pub(super) fn closed() -> Error {
        aborted("the connection has been closed")
    }

    /// Says whether the rail is wanted.
    pub(super) fn begin_handshake(&mut self, RailId { slot, generation }: RailId) -> bool {
        self.add_slots(slot + 1);
        let is_wanted = !self.slots[slot].has_ended(generation) && self.leaving_until.is_none();
        if is_wanted {
            self.slots[slot].begin_handshake(generation);
        }
        is_wanted
    }

    /// Says whether the rail is up.
    pub(super) fn end_handshake(
        &mut self,
        RailId { slot, generation }: RailId,
        result: Result<Rail>,
    ) -> bool {
        // An older rail leaves the slot first.
        self.close_failed_rails();
        let result = result.and_then(|rail| match self.slots[slot].has_ended(generation) {
            true => Err(aborted("the peer has given the rail up during its handshake")),
            false => self.context.inbox.watch(&rail.connection, self.shared.id).map(|()| rail),
        });
        self.slots[slot].end_handshake(generation, result.is_ok());
        self.slots[slot].was_refused =
            result.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused);
        self.owe_headers();
        match result {
            Ok(rail) => {
                let device = self.context.locals[rail.device].pd.device().info().name.clone();
                self.change_status(slot, |status| (status.device, status.is_up) = (device, true));
                (self.slots[slot].rail, self.down_since) = (Some((rail, generation)), None);
                self.has_been_up = true;
                return true;
            }
            Err(error) if !self.has_been_up && !self.slots.iter().any(Slot::has_handshake) => {
                self.end(Err(error))
            }
            Err(error)
                if rail::is_forgotten(&error) || self.slots.iter().all(|slot| slot.was_refused) =>
            {
                self.end(Err(aborted(format_args!(
                    "{} has closed the connection, or has exited",
                    self.shared.addr
                ))));
            }
            Err(error) => self.change_status(slot, |status| status.last_error = Some(error)),
        }
        false
    }

    /// Does all that can be done now. Says whether any request has completed.
    pub(super) fn advance(&mut self, now: Instant) -> bool {
        let (has_completions, mut messages, is_peer_leaving) = self.poll();
        self.jobs.on_acknowledged(self.sender.acknowledged());
        self.jobs.expire(now, || Self::obstacle(&self.shared, &self.sender));
        self.watch_rails(now);
        self.close_failed_rails();
        // The acknowledgement goes first, because the program may exit as soon as it has the message.
        self.send_headers(messages.len());
        let is_understood = messages.drain(..).all(|bytes| self.deliver(bytes));
        self.post_bursts();
        let has_failure = self.close_failed_rails();

        if is_peer_leaving || self.leaving_until.is_some_and(|until| self.is_down() || until <= now)
        {
            self.end(Ok(()));
        } else if !is_understood {
            self.end(Err(aborted(format_args!("{} has sent a damaged message", self.shared.addr))));
        } else if self.give_up_at().is_some_and(|at| at <= now) {
            let (addr, timeout) = (self.shared.addr, self.context.settings.reconnect_timeout);
            self.end(Err(aborted(format_args!(
                "{addr} has been unreachable for {timeout:?}{}",
                Self::obstacle(&self.shared, &self.sender)
            ))));
        } else {
            self.dial(now);
        }
        has_completions || has_failure
    }

    /// Gives whether there was a completion, the messages that have arrived, and whether the peer is leaving.
    fn poll(&mut self) -> (bool, Vec<Vec<u8>>, bool) {
        let (mut has_any, mut messages, mut headers) = (false, Vec::new(), Vec::new());
        for (slot, rail) in Self::rails_mut(&mut self.slots) {
            has_any |= rail.poll(|arrival| match arrival {
                Arrival::Done(burst) => {
                    self.shared.state.look(|state| state.rails[slot].bytes += burst.bytes as u64);
                    self.jobs.on_done(&burst);
                }
                Arrival::Send(header, bytes) => {
                    messages.extend(
                        header.fragment.and_then(|at| self.receiver.on_fragment(at, bytes)),
                    );
                    headers.push(header);
                }
            });
        }
        for Header { expected, limit, closed, .. } in &headers {
            self.sender.on_header(*expected, *limit);
            for (slot, generation) in
                closed.iter().enumerate().filter(|(_, generation)| **generation > 0)
            {
                self.add_slots(slot + 1);
                if self.slots[slot].on_closed_by_peer(*generation) {
                    self.owe_headers();
                }
            }
        }
        (has_any, messages, headers.iter().any(|header| header.is_leaving))
    }

    /// Says whether the message makes sense.
    fn deliver(&mut self, bytes: Vec<u8>) -> bool {
        let Shared { state, addr, .. } = &*self.shared;
        match (Message::from_bytes(bytes), &mut self.role) {
            (Some(Message::Notification(bytes)), _) => {
                state.update(|state| state.notifications.push_back(bytes))
            }
            (Some(Message::Regions(regions)), _) => {
                state.update(|state| state.regions = Some(regions))
            }
            (Some(Message::Addresses(all)), Role::Dialer { first, addresses })
                if first.1 < all.len() =>
            {
                *addresses = all;
                // The listener of the first rail may be bound to any address.
                addresses[first.1] = *addr;
                let count = addresses.len().max(self.context.locals.len());
                self.add_slots(count);
            }
            _ => return false,
        }
        true
    }

    /// When the rail must have completed a request or, if it is idle, gets a probe.
    fn rail_deadline(jobs: &Jobs, rail: &Rail, timeout: Duration) -> Instant {
        let is_awaited = rail.bursts.iter().any(|burst| jobs.is_failing(burst.job));
        rail.last_progress + if is_awaited { timeout.min(GRACE) } else { timeout }
    }

    fn watch_rails(&mut self, now: Instant) {
        let timeout = self.context.settings.rail_timeout;
        for (_, rail) in Self::rails_mut(&mut self.slots) {
            let silence = now.saturating_duration_since(rail.last_progress);
            if silence < timeout.min(GRACE) || Self::rail_deadline(&self.jobs, rail, timeout) > now
            {
                continue;
            }
            match rail.is_busy() {
                true => rail.fail(aborted(format_args!(
                    "the rail has completed nothing for {silence:.1?}"
                ))),
                false => rail.post_probe(),
            }
        }
    }

    /// Says whether there was such a rail.
    fn close_failed_rails(&mut self) -> bool {
        let mut has_any = false;
        for index in 0..self.slots.len() {
            let slot = &mut self.slots[index];
            let has_ended =
                slot.rail.as_ref().is_some_and(|(_, generation)| slot.has_ended(*generation));
            let Some((rail, _)) = &mut slot.rail else { continue };
            if has_ended {
                rail.fail(aborted("the peer has closed the rail"));
            }
            if let Some(failure) = rail.failure.take() {
                self.change_status(index, |status| {
                    (status.failures, status.last_error) =
                        (status.failures + 1, Some(failure.error.clone()));
                });
                self.close_rail(index, &failure.error, failure.culprit);
                has_any = true;
            }
        }
        has_any
    }

    fn close_rail(&mut self, slot: usize, error: &Error, culprit: Option<usize>) {
        let Some((bursts, closed)) = self.slots[slot].take_rail().map(Rail::close) else { return };
        self.change_status(slot, |status| status.is_up = false);
        self.jobs.on_lost(Lost { bursts, error, culprit, still_open: closed.err() });
        if self.message_slot.take_if(|carrier| *carrier == slot).is_some() {
            self.sender.rewind();
        }
        self.owe_headers();
        self.down_since = self.is_down().then(Instant::now);
    }

    /// `undelivered` messages have arrived, and are not yet with the program.
    fn send_headers(&mut self, undelivered: usize) {
        let waiting = undelivered + self.shared.state.look(|state| state.notifications.len());
        let (expected, is_leaving) = (self.receiver.expected(), self.leaving_until.is_some());
        let limit = expected + BACKLOG.saturating_sub(waiting) as u64;
        let mut header = Header { is_leaving, expected, limit, ..Header::default() };
        header
            .closed
            .iter_mut()
            .zip(&self.slots)
            .for_each(|(closed, slot)| *closed = slot.closed());
        for (slot, rail) in Self::rails_mut(&mut self.slots) {
            let carries_messages = *self.message_slot.get_or_insert(slot) == slot;
            while rail.can_send() {
                if carries_messages {
                    self.jobs.send_notification(&mut self.sender);
                }
                match carries_messages.then(|| self.sender.next()).flatten() {
                    None if !rail.must_send() => break,
                    fragment => rail.send(header, fragment),
                }
            }
        }
    }

    /// Each burst goes to the rail with the fewest bytes in flight. Equal rails take turns.
    fn post_bursts(&mut self) {
        // A block of a failed rail or a failed transfer must not land after a later block.
        let is_fenced = self.jobs.is_any_failing() || self.slots.iter().any(Slot::awaits_peer);
        let count = self.slots.len();
        while let open = Self::rails_mut(&mut self.slots)
            .filter(|(_, rail)| !is_fenced && rail.has_room_for_burst())
            && let turn = (|slot| (slot + count - 1 - self.last_slot) % count)
            && let Some((slot, rail)) =
                open.min_by_key(|(slot, rail)| (rail.bytes_in_flight, turn(*slot)))
            && let Some((burst, work)) = self.jobs.next_burst()
        {
            rail.post_burst(burst, work);
            self.last_slot = slot;
        }
    }

    /// Each slot that this side should connect, with the time and the generation.
    fn dials(&self, now: Instant) -> impl Iterator<Item = (Instant, RailId)> {
        let is_dialing = matches!(self.role, Role::Dialer { .. }) && self.leaving_until.is_none();
        self.slots.iter().enumerate().filter(move |_| is_dialing).filter_map(
            move |(slot, place)| {
                place.next_dial(now).map(|(at, generation)| (at, RailId { slot, generation }))
            },
        )
    }

    fn dial(&mut self, now: Instant) {
        for (_, rail) in Vec::from_iter(self.dials(now).filter(|(at, _)| *at <= now)) {
            let Role::Dialer { first, addresses } = &self.role else { return };
            let device = (first.0 + rail.slot) % self.context.locals.len();
            let theirs = (first.1 + rail.slot).checked_rem(addresses.len());
            let to = theirs.map_or(self.shared.addr, |theirs| addresses[theirs]);
            let join =
                Join { end: self.context.locals[device].end, connection: self.connection, rail };
            self.begin_handshake(rail);
            self.context.shake_hands(self.shared.id, rail, move |context, timeout| {
                Rail::dial(&context.locals[device], &[to], join, timeout)
            });
        }
    }

    fn give_up_at(&self) -> Option<Instant> {
        self.down_since?.checked_add(self.context.settings.reconnect_timeout)
    }

    /// When `advance` next has something to do, even if nothing happens until then.
    pub(super) fn next_timer(&self, now: Instant) -> Option<Instant> {
        let timeout = self.context.settings.rail_timeout;
        let rails = self.rails().map(|rail| Self::rail_deadline(&self.jobs, rail, timeout));
        let others = [self.jobs.next_deadline(), self.give_up_at(), self.leaving_until];
        rails.chain(self.dials(now).map(|(at, _)| at)).chain(others.into_iter().flatten()).min()
    }

    /// What holds up the connection, as the end of a sentence.
    fn obstacle(shared: &Shared, sender: &Sender) -> String {
        let rails = shared.state.look(|state| state.rails.clone());
        let down = Vec::from_iter(rails.iter().filter(|rail| !rail.is_up));
        match down.iter().find_map(|rail| rail.last_error.as_ref()) {
            Some(error) => format!(
                "; {} of {} rails are down: {}",
                down.len(),
                rails.len(),
                error.explanation()
            ),
            None if sender.is_peer_full() => {
                format!("; the peer's program has left {BACKLOG} notifications waiting")
            }
            None => String::new(),
        }
    }

    fn end(&mut self, end: Result<()>) {
        let error = end.clone().err().unwrap_or_else(Self::closed);
        self.jobs.fail_all(&error);
        (0..self.slots.len()).for_each(|slot| self.close_rail(slot, &error, None));
        self.shared.state.update(|state| _ = state.end.get_or_insert(end));
        self.has_ended = true;
    }
}
