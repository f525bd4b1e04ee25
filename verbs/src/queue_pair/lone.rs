//! Posting one request or one receive. The usual kind has one piece of memory and nothing wrong
//! with it, and goes through a request that is linked up in advance. The rest go as a batch of one.

use super::QueuePair;
use super::filling::{describe, fits};
use crate::backend::dispatch;
use crate::ledger::Slot;
use crate::{Refused, Request, Sink, Source};
use ferroce_driver::contract::QueuePair as _;

impl QueuePair {
    /// Posts one request. For many, a [batch](Self::batch) is faster.
    #[inline(always)]
    pub fn post<M: Source>(&mut self, request: Request<M>) -> Result<(), Refused> {
        let Request { memory, destination, details } = request;
        let fetches = details.opcode.fetches();
        let intake = if fetches { &self.fetching } else { &self.connected };
        if let (None, None) = (&destination, details.mistake)
            && let Some(sge) = memory.only_entry(intake, fetches)
            && fits(&details, sge.length)
            && let Some(vacancy) = self.sends.slots.writer.vacancy()
        {
            let (flags, slot, mark) =
                self.signals.slot(memory.into_memory(), M::INLINE, &details, sge.length);
            let wr_id = vacancy.fill(slot);
            let request = self.sends.lone(sge);
            (request.wr_id, request.flags) = (wr_id | mark, flags);
            describe(request, &details);
            // SAFETY: the last slot holds its memory, and inline data outlives this call.
            dispatch!(&*self.raw.backend, qp => unsafe {
                if let Err(refusal) = qp.post_send(request) {
                    self.signals.signal_next();
                    return Err(self.sends.take_back(1, refusal));
                }
            })
        } else {
            std::hint::cold_path();
            self.post_as_batch(Request { memory, destination, details })?;
        }
        Ok(())
    }

    #[inline(never)]
    fn post_as_batch<M: Source>(&mut self, request: Request<M>) -> Result<(), Refused> {
        let mut batch = self.batch();
        batch.push(request)?;
        batch.post()
    }

    /// Posts `into` for the peer's next send. `tag` comes back with it in the completion.
    ///
    /// On UD it needs [40 bytes](crate::GRH_BYTES) more than the datagram.
    #[inline(always)]
    pub fn receive(&mut self, tag: u64, into: impl Sink) -> Result<(), Refused> {
        if let Some(sge) = into.only_entry(&self.own, true)
            && let Some(vacancy) = self.receives.slots.writer.vacancy()
        {
            let slot = Slot::new(into.into_memory(), tag, self.receive_facts);
            let wr_id = vacancy.fill(slot);
            let request = self.receives.lone(sge);
            request.wr_id = wr_id;
            // SAFETY: the last slot holds its memory.
            dispatch!(&*self.raw.backend, qp => unsafe {
                if let Err(refusal) = qp.post_receive(request) {
                    return Err(self.receives.take_back(1, refusal));
                }
            })
        } else {
            std::hint::cold_path();
            self.receive_as_batch(tag, into.into_memory())?;
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_as_batch(&mut self, tag: u64, into: crate::Memory) -> Result<(), Refused> {
        let mut batch = self.receive_batch();
        batch.push(tag, into)?;
        batch.post()
    }
}
