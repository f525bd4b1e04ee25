//! Probes. A probe is a posted receive that ends with the envelope of its match, and leaves the
//! message where it is.
//!
//! Finding a deferred message takes a round trip to the sender. So while some sender defers
//! messages, a probe whose call has timed out stays posted, and the next call with the same filter
//! continues that probe. A loop of probes that do not wait therefore finds every message.

use super::{Context, Engine, Filter, Mode, OpId, Recipient, UNBOUNDED_GROUP};

/// The most probes that stay posted between calls.
const MAX_KEPT_PROBES: usize = 64;

impl Engine {
    /// Posts a probe, or continues an earlier one. The caller holds the operation.
    pub(crate) fn start_probe(&mut self, name: &'static str, filter: Filter) -> OpId {
        if let Some(index) = self.kept_probes.iter().position(|(kept, _)| *kept == filter) {
            return self.kept_probes.remove(index).1;
        }
        let rank = filter.rank.unwrap_or(usize::MAX);
        let op = self.operations.open(name, UNBOUNDED_GROUP, rank, 0);
        self.post_recv(Context::Program, op, filter, Mode::Probe);
        op
    }

    /// Takes over a probe that has found no message within its call.
    pub(crate) fn keep_probe(&mut self, filter: Filter, op: OpId) {
        if self.tagged.deferring(Context::Program).is_empty() {
            return self.drop_probe(op);
        }
        self.kept_probes.push((filter, op));
        if self.kept_probes.len() > MAX_KEPT_PROBES {
            let (_, oldest) = self.kept_probes.remove(0);
            self.drop_probe(oldest);
        }
    }

    /// Drops the kept probes whose message a new receive might take.
    #[inline(always)]
    pub(crate) fn drop_probes_for(&mut self, receive: Filter) {
        while let Some(index) = self.kept_probes.iter().position(|(kept, _)| kept.overlaps(receive))
        {
            let (_, op) = self.kept_probes.remove(index);
            self.drop_probe(op);
        }
    }

    fn drop_probe(&mut self, op: OpId) {
        self.cancel_recv(op);
        self.operations.set_recipient(op, Recipient::Nobody);
    }
}
