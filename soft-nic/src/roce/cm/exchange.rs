//! One connection's messages, from its request to its end. Any of them may be lost or come twice:
//! a question is repeated until it is answered, and a repeated question gets its answer again.

use super::message::*;
use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
const HOLD: Duration = Duration::from_secs(1);
/// How long a peer may say nothing in a handshake. An MRA starts this again.
const PATIENCE: Duration = Duration::from_secs(20);
/// The same for a DREQ, and how long an exchange that is over is remembered.
const LINGER: Duration = Duration::from_secs(5);
/// What an MRA promises, as a power of two times 4.096 µs: 69 s.
const SERVICE_TIMEOUT: u8 = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// A request has been sent.
    Asking,
    /// One has come, and the program has yet to answer.
    Asked,
    /// A REP has been sent.
    Replied,
    /// One has come, and the program has yet to confirm.
    Accepted,
    Established,
    Disconnecting,
    Closed,
}

/// What the program is told.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "a connection has three at most")]
pub(crate) enum Notice {
    /// A REP, a REJ or a SIDR_REP.
    Answered(Body),
    Established,
    Disconnected,
    NoAnswer,
    /// The peer's host, or a router, has answered with this `errno`.
    Bounced(i32),
}

pub(crate) struct Exchange {
    pub(crate) state: State,
    pub(crate) local_id: u32,
    pub(crate) remote_id: u32,
    remote_qpn: u32,
    /// The request, whichever side has made it.
    pub(crate) request: Message,
    /// The last that it has said, but for receipts.
    said: Option<Message>,
    /// When to say that again, and the pause after it.
    repeat: Option<(Instant, Duration)>,
    give_up_at: Option<Instant>,
    held_until: Option<Instant>,
    outgoing: Option<Message>,
    pub(crate) notices: Vec<Notice>,
}

impl Exchange {
    fn new(state: State, (local_id, remote_id): (u32, u32), request: Message) -> Self {
        let (said, repeat, give_up_at, outgoing, notices) = Default::default();
        let remote_qpn = 0;
        Self {
            state,
            local_id,
            remote_id,
            remote_qpn,
            request,
            said,
            repeat,
            give_up_at,
            held_until: None,
            outgoing,
            notices,
        }
    }

    /// Starts with a REQ or a SIDR_REQ.
    pub(crate) fn ask(now: Instant, request: Message) -> Self {
        let mut this = Self::new(State::Asking, request.body.ids(), request.clone());
        this.insist(now, State::Asking, request.body, PATIENCE);
        this
    }

    /// Has it wait long before it repeats its request. Linux forgets a request that it has rejected
    /// or, for datagrams, answered, so its program takes a copy that crosses the answer for a new one.
    pub(crate) fn hold_repeats(&mut self, now: Instant) {
        self.held_until = Some(now + HOLD);
    }

    /// Starts from the peer's.
    pub(crate) fn asked(local_id: u32, request: Message) -> Self {
        let remote_qpn = if let Body::Request(request) = &request.body { request.qpn } else { 0 };
        Self { remote_qpn, ..Self::new(State::Asked, (local_id, request.body.ids().0), request) }
    }

    fn say(&mut self, body: impl Into<Body>) {
        self.said = Some(Message { transaction: self.request.transaction, body: body.into() });
        self.outgoing = self.said.clone();
    }

    fn insist(&mut self, now: Instant, state: State, body: impl Into<Body>, patience: Duration) {
        self.say(body);
        self.state = state;
        (self.repeat, self.give_up_at) =
            (Some((now + FIRST_PAUSE, FIRST_PAUSE)), Some(now + patience));
    }

    fn rest(&mut self, state: State) {
        (self.state, self.repeat, self.give_up_at) = (state, None, None);
    }

    pub(crate) fn end(&mut self, now: Instant, notice: Option<Notice>) {
        (self.state, self.repeat, self.give_up_at) = (State::Closed, None, Some(now + LINGER));
        self.notices.extend(notice);
    }

    /// Answers a request with a REP or a SIDR_REP. Says whether the peer still waits for that.
    pub(crate) fn accept(&mut self, now: Instant, answer: Body) -> bool {
        let (local_id, remote_id, waits) =
            (self.local_id, self.remote_id, self.state == State::Asked);
        match answer {
            Body::Reply(reply) if waits => {
                self.insist(now, State::Replied, Reply { local_id, remote_id, ..reply }, PATIENCE);
            }
            Body::Found(found) if waits => {
                let service = self.request.body.call().map_or(0, |(service, _)| service);
                self.say(Found { remote_id, service, ..found });
                self.end(now, None);
            }
            _ => {}
        }
        waits
    }

    /// Answers a REP. Says whether the peer still waits for that.
    pub(crate) fn confirm(&mut self) -> bool {
        let waits = self.state == State::Accepted;
        if waits {
            self.say(Ready { local_id: self.local_id, remote_id: self.remote_id });
            self.rest(State::Established);
        }
        waits
    }

    /// Rejects, withdraws or disconnects, whichever is due.
    pub(crate) fn close(&mut self, now: Instant, private_data: &[u8]) {
        self.close_for(reason::CONSUMER, now, private_data);
    }

    /// As `close`, with the reason that a rejection gives.
    pub(crate) fn close_for(&mut self, reason: u16, now: Instant, private_data: &[u8]) {
        let (local_id, remote_id, private) = (self.local_id, self.remote_id, padded(private_data));
        let reject =
            Reject { local_id, remote_id, reason, private_data: private, ..Reject::default() };
        match (self.state, &self.request.body) {
            (State::Established, _) => {
                let disconnect = Disconnect { local_id, remote_id, remote_qpn: self.remote_qpn };
                // It is a new question, and the peer's REQ has had its answer.
                self.request.transaction ^= 1 << 63;
                return self.insist(now, State::Disconnecting, disconnect, LINGER);
            }
            (State::Disconnecting | State::Closed, _) => return,
            (State::Asking, Body::Request(request)) => {
                // The peer may not have told its name for the exchange, and finds it by ours.
                let (reason, detail) = (reason::TIMEOUT, padded(&request.guid.to_be_bytes()));
                self.say(Reject { about: about::OTHER, reason, detail, detail_bytes: 8, ..reject });
            }
            (State::Asking, _) => {}
            (State::Asked, &Body::Lookup(Lookup { service, .. })) => {
                let (status, private_data) = (status::REJECTED, padded(private_data));
                self.say(Found { remote_id, service, status, private_data, ..Found::default() });
            }
            (State::Asked, _) => self.say(Reject { about: about::REQUEST, ..reject }),
            (State::Accepted, _) => self.say(Reject { about: about::REPLY, ..reject }),
            (State::Replied, _) => self.say(Reject { about: about::OTHER, ..reject }),
        }
        self.end(now, None);
    }

    fn receipt(&self, about: u8) -> Message {
        let (local_id, remote_id) = (self.local_id, self.remote_id);
        let receipt = Receipt { local_id, remote_id, about, service_timeout: SERVICE_TIMEOUT };
        Message { transaction: self.request.transaction, body: receipt.into() }
    }

    /// Asks whether the peer still knows the connection. Linux ignores it, and a soft NIC answers
    /// with a DREQ if the process is gone.
    pub(crate) fn poke(&mut self) {
        self.outgoing = Some(self.receipt(about::OTHER));
    }

    /// Takes a message that names this exchange, and is from its peer's address.
    pub(crate) fn handle(&mut self, now: Instant, message: Message) {
        use State::*;
        let (from_id, _) = message.body.ids();
        if self.state != Asking && from_id != self.remote_id && from_id != 0 {
            return;
        }
        let is_lookup = matches!(self.request.body, Body::Lookup(_));
        match (&message.body, self.state) {
            (Body::Request(_), Asked) => self.outgoing = Some(self.receipt(about::REQUEST)),
            (Body::Reply(_), Accepted) => self.outgoing = Some(self.receipt(about::REPLY)),
            (Body::Request(_) | Body::Lookup(_), Replied | Closed)
            | (Body::Reply(_), Established | Closed) => self.outgoing = self.said.clone(),
            (Body::Receipt(_), Asking | Replied) => self.give_up_at = Some(now + PATIENCE),
            (Body::Receipt(_), Closed) => self.outgoing = answer_for_nobody(&message),
            (Body::Reply(reply), Asking) if !is_lookup => {
                (self.remote_id, self.remote_qpn) = (from_id, reply.qpn);
                self.rest(Accepted);
                self.notices.push(Notice::Answered(message.body));
            }
            (Body::Found(_), Asking) if is_lookup => {
                self.end(now, Some(Notice::Answered(message.body)))
            }
            (Body::Reject(_), Asking | Asked | Replied | Accepted) => {
                self.said = None;
                self.end(now, Some(Notice::Answered(message.body)));
            }
            // The peer has given up before our RTU came.
            (Body::Reject(_), Established) => self.end(now, Some(Notice::Disconnected)),
            (Body::Ready(_), Replied) => {
                self.rest(Established);
                self.notices.push(Notice::Established);
            }
            (Body::Disconnect(_), Replied | Established | Disconnecting | Closed) => {
                // Only an end that was connected disconnects, so its RTU has been lost.
                self.notices.extend((self.state == Replied).then_some(Notice::Established));
                self.outgoing = answer_for_nobody(&message);
                if self.state != Closed {
                    self.said = None;
                    self.end(now, (self.state != Disconnecting).then_some(Notice::Disconnected));
                }
            }
            (Body::Disconnected(_) | Body::Reject(_), Disconnecting) => self.end(now, None),
            _ => {}
        }
    }

    /// Acts on its timers. Says whether an answer is overdue.
    pub(crate) fn keep_time(&mut self, now: Instant) -> bool {
        if self.give_up_at.take_if(|at| now >= *at).is_some() && self.state != State::Closed {
            self.close(now, &[]);
            self.end(now, Some(Notice::NoAnswer));
        }
        let Some((_, pause)) = self.repeat.filter(|(at, _)| now >= *at) else { return false };
        let pause = (pause * 3 / 2).min(LONGEST_PAUSE);
        self.repeat = Some((now + pause, pause));
        if self.state != State::Asking || self.held_until.is_none_or(|until| now >= until) {
            self.outgoing = self.said.clone();
        }
        true
    }

    /// What it has to send. Call it after each other call.
    pub(crate) fn take_outgoing(&mut self) -> Option<Message> {
        self.outgoing.take()
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.repeat.map(|(at, _)| at).into_iter().chain(self.give_up_at).min()
    }

    /// Whether it is over, and no late copy of a message is to be expected.
    pub(crate) fn may_be_forgotten(&self) -> bool {
        self.state == State::Closed && self.give_up_at.is_none()
    }
}

/// The answer to a message that no exchange and no listener is there for.
pub(crate) fn answer_for_nobody(message: &Message) -> Option<Message> {
    let (remote_id, local_id) = message.body.ids();
    let reject = |about, reason| Reject { local_id, remote_id, about, reason, ..Reject::default() };
    let body = match message.body {
        Body::Request(_) => reject(about::REQUEST, reason::UNKNOWN_SERVICE).into(),
        Body::Reply(_) => reject(about::REPLY, reason::UNKNOWN_ID).into(),
        Body::Lookup(Lookup { service, .. }) => {
            Found { remote_id, service, status: status::UNKNOWN_SERVICE, ..Found::default() }.into()
        }
        Body::Disconnect(_) => Disconnected { local_id, remote_id }.into(),
        Body::Receipt(Receipt { about: about::OTHER, .. }) if local_id != 0 => {
            Disconnect { local_id, remote_id, remote_qpn: 0 }.into()
        }
        _ => return None,
    };
    Some(Message { transaction: message.transaction, body })
}
