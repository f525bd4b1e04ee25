//! The receiver's half: returning buffer credit, and scanning a sender's deferred messages.

use super::{CREDIT_STEP, ListedEnvelope, QUEUE_GOES_ON, QUEUE_IS_EMPTY, charge};
use crate::Envelope;
use crate::engine::{ConnectionId, Context, Engine, Header, Kind, OpId, PAYLOAD_BYTES};
use std::collections::VecDeque;
use zerocopy::{FromBytes, IntoBytes};

/// A query has one word for the most envelopes to list, and the rest for tags.
const MAX_TAGS: usize = PAYLOAD_BYTES / size_of::<u64>() - 1;

#[derive(Default)]
pub(super) struct Inbound {
    /// The credit that receives have freed, and that has not been returned.
    freed: usize,
    /// The scan, which exists while the sender may have deferred messages.
    scan: Option<Scan>,
    /// The payload of a `Matched` that is to be sent.
    matches: Option<Vec<u64>>,
    /// The receives that wait for matched messages, with the lengths of those messages. `None`
    /// stands for a receive that has been withdrawn.
    expected: VecDeque<(Option<OpId>, usize)>,
}

#[derive(Default)]
struct Scan {
    /// The scan serves only the receives whose numbers are below this limit.
    recv_limit: u64,
    /// The number of the first message that the scan has not seen.
    next: u64,
    /// Whether the last `Envelopes` reached the end of the sender's queue.
    is_at_end: bool,
    /// Whether the sender has deferred more messages since the last `Envelopes`.
    has_grown: bool,
    /// Whether a `Query` waits for its `Envelopes`.
    is_querying: bool,
}

impl Engine {
    /// Frees the credit of a message that a receive has matched.
    #[inline(always)]
    pub(in crate::engine) fn free_buffer_credit(
        &mut self,
        conn: ConnectionId,
        context: Context,
        bytes: usize,
    ) {
        let inbound = &mut self.connections[conn].flow.inbound[context as usize];
        inbound.freed += charge(bytes);
        if inbound.freed >= CREDIT_STEP {
            self.schedule_flow(conn);
        }
    }

    /// The receive that waits for the `BY_MATCH` message that has just arrived, unless the receive
    /// has been withdrawn.
    #[cold]
    pub(in crate::engine) fn take_expected(
        &mut self,
        conn: ConnectionId,
        context: Context,
        bytes: usize,
    ) -> Option<OpId> {
        let expected = self.connections[conn].flow.inbound[context as usize].expected.pop_front();
        let expected = expected.filter(|(_, listed)| *listed == bytes);
        if expected.is_none() {
            self.on_protocol_error(conn);
        }
        expected?.0
    }

    /// Withdraws `op` if it is a receive that waits for a matched message, and returns whether it was.
    pub(in crate::engine) fn forget_expected(&mut self, op: OpId, context: Context) -> bool {
        let inbound =
            self.connections.iter_mut().map(|conn| &mut conn.flow.inbound[context as usize]);
        let mut expected = inbound.flat_map(|inbound| &mut inbound.expected);
        expected.any(|(receive, _)| receive.take_if(|receive| *receive == op).is_some())
    }

    pub(super) fn on_deferred(&mut self, conn: ConnectionId, context: Context) {
        let scan = &mut self.connections[conn].flow.inbound[context as usize].scan;
        if scan.is_none() {
            self.tagged.deferring(context).push(conn);
        }
        scan.get_or_insert_default().has_grown = true;
    }

    /// Matches the listed messages as if they had arrived, and forgets those without a receive.
    pub(super) fn on_envelopes(
        &mut self,
        conn: ConnectionId,
        header: Header,
        payload: &[u8],
    ) -> Option<()> {
        let (context, from) = (Context::of(header), self.connections[conn].peer);
        self.tagged.forget_withdrawn(context);
        let listed = <[ListedEnvelope]>::ref_from_bytes(payload).ok()?;
        let inbound = &mut self.connections[conn].flow.inbound[context as usize];
        let recv_limit = inbound.scan.take()?.recv_limit;
        if header.code == QUEUE_IS_EMPTY {
            self.tagged.deferring(context).retain(|other| *other != conn);
            return Some(());
        }
        let is_at_end = header.code != QUEUE_GOES_ON;
        inbound.scan = Some(Scan { recv_limit, next: header.word, is_at_end, ..Scan::default() });
        let (mut numbers, mut expected) = (Vec::new(), Vec::new());
        for &ListedEnvelope { number, tag, bytes } in listed {
            let envelope = Envelope { from, tag, bytes: bytes as usize };
            if let Some(op) = self.find_receive(context, envelope, 0, recv_limit) {
                numbers.push(number);
                expected.push((Some(op), envelope.bytes));
            }
        }
        let inbound = &mut self.connections[conn].flow.inbound[context as usize];
        inbound.expected.extend(expected);
        inbound.matches = (!listed.is_empty()).then_some(numbers);
        Some(())
    }

    /// Sends one of the receiver's messages if any is due, and returns whether one was sent. The
    /// connection must have a message credit.
    pub(super) fn send_as_receiver(&mut self, conn: ConnectionId, context: Context) -> bool {
        let header = |kind, word| Header::new(kind, context as u32, word);
        let inbound = &mut self.connections[conn].flow.inbound[context as usize];
        if let Some(numbers) = inbound.matches.take() {
            self.send_one_way(conn, header(Kind::Matched, 0), numbers.as_bytes());
        } else if inbound.freed >= CREDIT_STEP {
            let freed = std::mem::take(&mut inbound.freed);
            self.send_one_way(conn, header(Kind::Credit, freed as u64), &[]);
        } else if let Some((start, words)) = self.next_query(conn, context) {
            self.send_one_way(conn, header(Kind::Query, start), words.as_bytes());
        } else {
            return false;
        }
        true
    }

    /// The first message number and the payload of the next `Query`, if a posted receive may match
    /// a message that the scan has not compared with it.
    fn next_query(&mut self, conn: ConnectionId, context: Context) -> Option<(u64, Vec<u64>)> {
        let conn = &mut self.connections[conn];
        let scan = conn.flow.inbound[context as usize].scan.as_mut();
        let scan = scan.filter(|scan| !scan.is_querying)?;
        let receives = self.tagged.receives_for(context, conn.peer.rank);
        let (oldest, newest) = (receives.clone().next()?.0, receives.clone().next_back()?.0);
        // A scan runs to its end for as long as it serves a receive, so no receive starves.
        if newest >= scan.recv_limit && (scan.is_at_end || oldest >= scan.recv_limit) {
            (scan.recv_limit, scan.next) = (newest + 1, 0);
        } else if scan.is_at_end && !scan.has_grown {
            return None;
        }
        scan.is_querying = true;
        let served = receives.take_while(|(number, _)| *number < scan.recv_limit);
        let limit = served.clone().count() as u64;
        let mut tags: Vec<_> =
            served.map(|(_, tag)| tag).collect::<Option<_>>().unwrap_or_default();
        tags.sort_unstable();
        tags.dedup();
        if tags.len() > MAX_TAGS {
            tags.clear();
        }
        Some((scan.next, [limit].into_iter().chain(tags).collect()))
    }
}
