//! The causes of a stall that lie in a queue pair or its peer. Each queue pair gets the first cause
//! that applies.

use super::words::{self, count};
use super::{Snapshots, has_receives, is_working};
use crate::Finding;
use ferroce::{QpState, Transport};
use ferroce_soft_nic::inspect::{Cause, Nic, Peer, Qp};

/// A finding's code, cause and remedy.
type Verdict = (&'static str, String, String);

const CONNECT_PEER: &str = "have the peer take its queue pair to RTR, with this one's number and PSN, before this end relies on it";
const POST_RECEIVES: &str = "post a receive for each send and each write with immediate, before it comes, and post it again after each completion";

impl<'a> Snapshots<'a> {
    pub(super) fn diagnose_qp(&self, qp: &Qp) -> Option<Finding> {
        // An overrun explains the queue pair's state, and is reported for the CQ.
        if [qp.sends.cq, qp.receives.cq]
            .iter()
            .filter_map(|index| self.now.cq(*index))
            .any(|cq| cq.is_overrun)
        {
            return None;
        }
        let rules = [
            Self::blocked_request,
            Self::not_ready,
            Self::absent_peer,
            Self::missing_receive,
            Self::unsignaled,
            Self::dropped_messages,
        ];
        let (code, cause, remedy) = self.failed(qp).or_else(|| {
            let earlier = self.earlier(qp)?;
            rules.iter().find_map(|rule| rule(self, earlier, qp))
        })?;
        let finding = Finding {
            qp: Some(qp.number.0),
            ..Finding::fault(code, format_args!("QP {}", qp.number), cause, remedy)
        };
        Some(if self.may_be_intended(code, qp) { finding.into_advice() } else { finding })
    }

    /// Whether a correct program can look the same, which makes the finding advice.
    fn may_be_intended(&self, code: &str, qp: &Qp) -> bool {
        match code {
            // A server that has answered its first request.
            "unsignaled" => {
                qp.sends.held < qp.sends.depth
                    && qp.receives.succeeded_since_reset > 0
                    && self.awaits_message(qp)
            }
            // A server that waits for its first client.
            "qp-not-ready" => {
                qp.state == QpState::Init && !qp.posted_early && !self.is_awaited_alone(qp)
            }
            _ => false,
        }
    }

    fn awaits_message(&self, qp: &Qp) -> bool {
        has_receives(qp) && self.waits_in_vain(qp.receives.cq)
    }

    /// Whether the program waits on a CQ of this queue pair, and no working queue pair uses that
    /// CQ.
    fn is_awaited_alone(&self, qp: &Qp) -> bool {
        [qp.sends.cq, qp.receives.cq]
            .into_iter()
            .any(|cq| self.waits_in_vain(cq) && !self.uses[&cq].has_working_qp)
    }

    /// The soft NIC of the peer's process, if this user can inspect it.
    pub(super) fn nic_of(&self, peer: Peer) -> Option<&'a Nic> {
        self.host.iter().find(|nic| peer.is_here && nic.is_home_of(peer.number, self.now))
    }

    fn name_of(&self, peer: Peer) -> String {
        match self.nic_of(peer) {
            Some(nic) => {
                format!("its peer, QP {} of process {} ({})", peer.number, nic.pid, nic.name)
            }
            None if peer.by_packets => format!("its peer, QP {} at {}", peer.number, peer.address),
            None => format!("its peer, QP {}", peer.number),
        }
    }

    /// What is wrong with a peer on this host.
    fn condition_of_peer(&self, qp: &Qp) -> Option<Verdict> {
        let peer = qp.peer.filter(|peer| peer.is_here)?;
        let name = self.name_of(peer);
        let Some(peer_nic) = self.nic_of(peer) else {
            let remedy = "find out why it has gone. A queue pair that only waits never learns of that: watch the connection, or wait with a timeout";
            let cause = format!("{name}, is dead: its process has ended, or has closed the device");
            return (!(self.is_living)(peer.number))
                .then(|| ("peer-dead", cause, remedy.to_owned()));
        };
        let not_ready = |cause: String, remedy: &str| {
            Some(("peer-not-ready", format!("{name}, {cause}"), remedy.to_owned()))
        };
        let Some(other) = peer_nic.qp(peer.number) else {
            return not_ready(
                "does not exist".to_owned(),
                "check the number that was swapped, and keep the peer's queue pair until both ends are done",
            );
        };
        match (other.failure, other.peer) {
            (Some(failure), _) if !is_working(other) => not_ready(
                format!("is in ERR, since {}", words::failure(failure)),
                &format!("see `ferroce explain {}`", peer_nic.pid),
            ),
            _ if !is_working(other) => {
                not_ready(format!("is not ready: it is in {}", other.state), CONNECT_PEER)
            }
            (_, theirs) if theirs.is_none_or(|theirs| theirs.number != qp.number) => {
                not_ready("is not connected to this one".to_owned(), CONNECT_PEER)
            }
            _ if peer_nic.is_stopped && peer_nic.pid != self.now.pid => Some((
                "peer-stopped",
                format!("{name}, is stopped"),
                format!("let it go on, with `kill -CONT {}` or in its debugger", peer_nic.pid),
            )),
            _ => None,
        }
    }

    fn failed(&self, qp: &Qp) -> Option<Verdict> {
        let failure = qp.failure?;
        let peer = self
            .condition_of_peer(qp)
            .filter(|_| failure.status == ferroce::Status::RETRY_EXCEEDED);
        let peer = peer.map(|(_, cause, _)| format!(". Now {cause}")).unwrap_or_default();
        let cause = format!(
            "an earlier error has put it in {}, where requests are flushed: {}{peer}",
            qp.state,
            words::failure(failure)
        );
        Some(("earlier-error", cause, words::remedy(failure)))
    }

    /// Rule: the request at the head of the send queue is blocked.
    fn blocked_request(&self, earlier: &Qp, qp: &Qp) -> Option<Verdict> {
        let (cause, work) =
            qp.obstacle.filter(|_| earlier.obstacle.is_some() && self.ended(qp)[0] == 0)?;
        let name = self.name_of(qp.peer?);
        let (code, why, remedy) = self.condition_of_peer(qp).unwrap_or_else(|| match cause {
            Cause::NoReceive => (
                "peer-has-no-receive",
                format!("{name}, has no receive posted"),
                format!("have the peer {POST_RECEIVES}"),
            ),
            Cause::PortDown | Cause::Stalled | Cause::PeerCutOff => (
                "injected",
                cause.text().unwrap_or_default().to_owned(),
                "`ferroce devices` lists the injected failures, and how to undo each".to_owned(),
            ),
            Cause::NoAnswer => {
                let remedy = format!(
                    "{}; `ferroce doctor HOST` tests the path",
                    cause.text().unwrap_or_default()
                );
                (
                    "peer-unreachable",
                    format!("{name}, does not answer: it is dead or unreachable"),
                    remedy,
                )
            }
            _ => (
                "peer-not-ready",
                format!("{name}, takes nothing: {}", cause.text().unwrap_or_default()),
                CONNECT_PEER.to_owned(),
            ),
        });
        let behind = qp.waiting.saturating_sub(1);
        let behind =
            if behind == 0 { String::new() } else { format!(", with {behind} more behind it") };
        Some((code, format!("{why}. So {} waits{behind}", words::request(work)), remedy))
    }

    fn not_ready(&self, _: &Qp, qp: &Qp) -> Option<Verdict> {
        let is_awaited = self.is_awaited_alone(qp);
        let connect = "connect the queue pair, through a listener or by taking it through INIT and RTR to RTS, and check what each of those calls and each post returns";
        let (what, remedy) = match qp.state {
            QpState::Reset | QpState::Init | QpState::ReadyToReceive if qp.posted_early => {
                ("a post to its send queue has been refused", connect)
            }
            QpState::Reset | QpState::Init
                if is_awaited || (qp.receives.held > 0 && !self.now.qps.iter().any(is_working)) =>
            {
                ("nothing can arrive before it is connected", connect)
            }
            QpState::SendQueueDrained if qp.waiting > 0 => {
                ("its requests do not start", "take it back to RTS")
            }
            QpState::Error if is_awaited && qp.peer.is_some() => (
                "it has been disconnected, and has flushed all its requests",
                "stop waiting at a completion that has failed, or at a disconnection",
            ),
            _ => return None,
        };
        Some((
            "qp-not-ready",
            format!("it is not ready: it is in {}, and {what}", qp.state),
            remedy.to_owned(),
        ))
    }

    /// Rule: the queue pair waits for a peer that is dead, stopped or not ready.
    fn absent_peer(&self, _: &Qp, qp: &Qp) -> Option<Verdict> {
        let expects = qp.waiting > 0 || has_receives(qp);
        self.condition_of_peer(qp).filter(|_| is_working(qp) && expects && self.ended(qp) == [0; 2])
    }

    /// Rule: the peer's send waits for this queue pair to post a receive.
    fn missing_receive(&self, earlier: &Qp, qp: &Qp) -> Option<Verdict> {
        let peer = qp.peer.filter(|_| self.ended(qp)[1] == 0)?;
        let what = match self.nic_of(peer) {
            Some(peer_nic) => {
                let other = peer_nic.qp(peer.number).filter(|_| peer_nic.id != self.now.id)?;
                let (_, work) = other.obstacle.filter(|(cause, _)| *cause == Cause::NoReceive)?;
                format!("waits with {}", words::request(work))
            }
            None if qp.receives.rnr_waits > earlier.receives.rnr_waits => {
                "sends the same message again and again".to_owned()
            }
            None => return None,
        };
        let cause = format!("it has no receive posted, and {}, {what}", self.name_of(peer));
        Some(("no-receive", cause, POST_RECEIVES.to_owned()))
    }

    fn unsignaled(&self, earlier: &Qp, qp: &Qp) -> Option<Verdict> {
        let (held, cq) = (qp.sends.held, qp.sends.cq);
        if held == 0
            || held != earlier.sends.held
            || qp.waiting > 0
            || self.ended(qp)[0] > 0
            || self.now.cq(cq)?.entries > 0
        {
            return None;
        }
        // A program that keeps sending after an answer evidently does not wait for its sends.
        let is_by_design = qp.has_completed
            || (qp.sends.succeeded_since_reset > 1 && qp.receives.succeeded_since_reset > 0);
        let expects_another = self.uses[&cq].expects || self.awaits_message(qp);
        let effect = match () {
            _ if held == qp.sends.depth => {
                "Its send queue is full for good, as only a completion frees slots"
            }
            _ if self.waits_in_vain(cq) && !(is_by_design && expects_another) => {
                "They have succeeded, and will never give a completion"
            }
            _ => return None,
        };
        let cause = format!("all the requests in its send queue ({held}) are unsignaled. {effect}");
        let remedy = "signal each request that is waited for, and one in every half of the queue: IBV_SEND_SIGNALED or sq_sig_all in C, and no `.unsignaled()` in Rust";
        Some(("unsignaled", cause, remedy.to_owned()))
    }

    /// Rule: unreliable messages are dropped. Either none was ever delivered, or none of the latest
    /// was, or no receive is left.
    fn dropped_messages(&self, earlier: &Qp, qp: &Qp) -> Option<Verdict> {
        let ([sent, received], sends, receives) = (self.ended(qp), qp.sends, qp.receives);
        let is_left_empty = !has_receives(qp) && self.waits_in_vain(receives.cq);
        let cause = if receives.dropped_since_reset > 0
            && received == 0
            && (receives.succeeded_since_reset == 0
                || receives.dropped > earlier.receives.dropped
                || is_left_empty)
        {
            format!("it has dropped {} that came", count(receives.dropped_since_reset, "message"))
        } else if sends.dropped_since_reset > 0
            && (sends.dropped_since_reset == sends.succeeded_since_reset
                || (sent > 0 && sends.dropped >= earlier.sends.dropped + sent))
        {
            format!(
                "{} that it sent found no ready peer with a receive posted",
                count(sends.dropped_since_reset, "message")
            )
        } else {
            return None;
        };
        let key = if qp.transport == Transport::Ud { "its Q_Key" } else { "its keys" };
        let remedy = format!(
            "{} never retries: have the receiver ready, with receives posted, before anything is sent, and check {key}",
            qp.transport
        );
        Some(("dropped", cause, remedy))
    }
}
