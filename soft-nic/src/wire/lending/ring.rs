//! The pages in which a connection builds the packets that it lends.
//!
//! The kernel does not say when it has read them. But a packet's place goes by its number, and
//! comes round again only after the largest window, so the packet that was there has been answered.
//! A copy that the kernel has repeated or held back may be read later still. That is harmless:
//!
//! - The pages serve one connection, and are unmapped with it. So a peer sees only its own packets.
//! - All places are alike, so a payload is never taken for a header.
//! - A packet's number is written last. Until then it passes for the one that has been answered.

use crate::os::{DATAGRAM_BYTES, SEGMENTS};
use crate::roce::icrc::{Envelope, Icrc};
use crate::roce::packet::{BTH_BYTES, Header, ICRC_BYTES};
use crate::roce::{LARGEST_WINDOW, Payload};
use crate::summed_copy;
use memmap2::{Advice, MmapMut};
use std::io::IoSlice;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};

/// So many packets of any MTU end where a page of 4 KiB does. It divides the range of the numbers.
const PLACES: usize = LARGEST_WINDOW as usize;
/// One huge page, which is quicker to lend than small ones.
const BYTES: usize = 2 << 20;
/// The connections of a process that get one. The kernel copies for the others.
const MOST_RINGS: usize = 16;

static RINGS: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Ring {
    pages: MmapMut,
    mtu: usize,
    /// The IPv4 ID of a packet is its place among so many.
    pub(super) packets_per_datagram: usize,
    icrc: Icrc,
}

impl Ring {
    #[cold]
    pub(super) fn new(mtu: usize) -> Option<Self> {
        let one_more = |count| (count < MOST_RINGS).then_some(count + 1);
        RINGS.fetch_update(Relaxed, Relaxed, one_more).ok()?;
        let pages =
            MmapMut::map_anon(BYTES).inspect_err(|_| _ = RINGS.fetch_sub(1, Relaxed)).ok()?;
        _ = pages.advise(Advice::HugePage);
        let packets_per_datagram = (DATAGRAM_BYTES / (BTH_BYTES + mtu + ICRC_BYTES)).min(SEGMENTS);
        Some(Self { pages, mtu, packets_per_datagram, icrc: Icrc::default() })
    }

    #[inline(always)]
    pub(super) fn packet_bytes(&self) -> usize {
        BTH_BYTES + self.mtu + ICRC_BYTES
    }

    /// Whether that is a full packet with only a base header.
    #[inline(always)]
    pub(super) fn fits(&self, header: &Header, length: usize) -> bool {
        length == self.mtu && header.packet_bytes(length) == self.packet_bytes()
    }

    /// Builds a packet that fits.
    #[inline(always)]
    pub(super) fn put<E>(
        &mut self,
        envelope: &Envelope,
        id: u16,
        header: &Header,
        fill: impl FnOnce(&mut Payload<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        let (bytes, base) = (self.packet_bytes(), header.base(self.mtu));
        let packet = &mut self.pages[header.psn as usize % PLACES * bytes..][..bytes];
        let sum_before =
            summed_copy::takes(self.mtu).then(|| self.icrc.lead(envelope, id, bytes, base));
        let mut payload =
            Payload { sum_before, ..Payload::from(&mut packet[BTH_BYTES..][..self.mtu]) };
        fill(&mut payload)?;
        let mut front = base.map(u32::to_be_bytes);
        let sum = payload.sum_after.unwrap_or_else(|| {
            Icrc::extend(
                self.icrc.sum(envelope, id, bytes, front.as_flattened_mut()),
                payload.bytes,
            )
        });
        Icrc::seal_with(sum, packet);
        packet[..8].copy_from_slice(front[..2].as_flattened());
        // Pairs with a late copy of the kernel's. If that reads out of order, the ICRC must tell.
        fence(Release);
        packet[8..BTH_BYTES].copy_from_slice(&front[2]);
        Ok(())
    }

    /// The `count` packets from `first` on: those up to the ring's end, and the rest.
    pub(super) fn packets(&self, first: u32, count: u32) -> [IoSlice<'_>; 2] {
        let bytes = self.packet_bytes();
        let (before, from) = self.pages[..PLACES * bytes].split_at(first as usize % PLACES * bytes);
        let (length, at_once) = (count as usize * bytes, from.len());
        [&from[..length.min(at_once)], &before[..length.saturating_sub(at_once)]].map(IoSlice::new)
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        RINGS.fetch_sub(1, Relaxed);
    }
}
