//! Notices about collective calls. They go through the control plane, since a rank that abandons a
//! call must tell members to which it has no connection, and must not wait.

use crate::collective_call::{AbandonCause, Call, CallId, Signature};

/// A datagram about the sender's `call`, between the endpoints of two ranks that have one index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Notice {
    pub(crate) endpoint: u8,
    pub(crate) call: Call,
    pub(crate) kind: NoticeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum NoticeKind {
    /// The sender has long waited for the receiver. The wait repeats this notice.
    Waiting,
    /// The sender waits for a message of its call, and has got one of the receiver's later calls. The
    /// wait repeats this notice.
    Overtaken,
    /// The answer to `Waiting` if the two calls differ, and to `Overtaken` if no rank has abandoned the call.
    Differs,
    /// The control thread repeats this notice until the receiver has acknowledged it.
    Abandoned(AbandonCause),
}

impl Notice {
    pub(super) fn needs_ack(self) -> bool {
        matches!(self.kind, NoticeKind::Abandoned(_))
    }

    pub(super) fn encode(self) -> Vec<u8> {
        let (kind, rank, Signature(other)) = match self.kind {
            NoticeKind::Waiting => (0, 0, Signature(0)),
            NoticeKind::Differs => (1, 0, Signature(0)),
            NoticeKind::Abandoned(AbandonCause::Differs(rank, other)) => (2, rank, other),
            NoticeKind::Abandoned(AbandonCause::InvalidInput) => (3, 0, Signature(0)),
            NoticeKind::Abandoned(AbandonCause::TimedOut) => (4, 0, Signature(0)),
            NoticeKind::Abandoned(AbandonCause::Failed) => (5, 0, Signature(0)),
            NoticeKind::Overtaken => (6, 0, Signature(0)),
        };
        let Call { id: CallId(id), signature: Signature(own) } = self.call;
        let words = [id as u32, (id >> 32) as u32, own, rank as u32, other];
        [&[self.endpoint, kind], words.map(u32::to_le_bytes).as_flattened()].concat()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let (&[endpoint, kind], words) = bytes.split_first_chunk()?;
        let words: [[u8; 4]; 5] = words.as_chunks().0.try_into().ok()?;
        let [low, high, own, rank, other] = words.map(u32::from_le_bytes);
        let kinds = [
            NoticeKind::Waiting,
            NoticeKind::Differs,
            NoticeKind::Abandoned(AbandonCause::Differs(rank as usize, Signature(other))),
            NoticeKind::Abandoned(AbandonCause::InvalidInput),
            NoticeKind::Abandoned(AbandonCause::TimedOut),
            NoticeKind::Abandoned(AbandonCause::Failed),
            NoticeKind::Overtaken,
        ];
        let id = CallId(u64::from(high) << 32 | u64::from(low));
        let call = Call { id, signature: Signature(own) };
        Some(Self { endpoint, call, kind: *kinds.get(usize::from(kind))? })
    }
}
