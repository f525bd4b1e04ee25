//! Blocks, their checks, and their grouping into bursts.

use super::Regions;
use crate::{Access, Error, ErrorKind, Result};
use std::fmt;
use std::ops::Range;

/// A burst is what goes to one rail at a time. A burst has at most this many requests, and ends once
/// it has this many bytes. A longer block is cut, so that it spreads over the rails.
pub(super) const BURST_REQUESTS: usize = 31;
const BURST_BYTES: usize = 1 << 20;

/// A range of a transfer's local memory, and as many bytes in one of the peer's regions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub(super) local: Range<usize>,
    pub(super) region: usize,
    pub(super) offset: usize,
}

impl Block {
    /// The bytes `local` of the local memory, and the bytes from `offset` on in the region with the
    /// [index](Regions::index_of) `region`.
    pub const fn new(local: Range<usize>, region: usize, offset: usize) -> Self {
        Self { local, region, offset }
    }

    /// The range in the local memory.
    pub fn local(&self) -> Range<usize> {
        self.local.clone()
    }

    /// The index of the peer's region.
    pub fn region(&self) -> usize {
        self.region
    }

    /// The range in the peer's region.
    pub fn remote(&self) -> Range<usize> {
        self.offset..self.offset.saturating_add(self.local.len())
    }

    fn check(
        &self,
        index: usize,
        local_bytes: usize,
        regions: &Regions,
        right: Access,
    ) -> Result<()> {
        let refuse = |cause: fmt::Arguments<'_>| {
            Err(Error::new(ErrorKind::InvalidInput, "", format_args!("block {index} {cause}")))
        };
        let (local, remote) = (&self.local, self.remote());
        match regions.get(self.region) {
            _ if local.start > local.end || local.end > local_bytes => refuse(format_args!(
                "is at {local:?} of the local memory, which has {local_bytes} bytes"
            )),
            None => refuse(format_args!(
                "is in region {}, and there are {}",
                self.region,
                regions.len()
            )),
            Some(region) if remote.end > region.len() => {
                refuse(format_args!("is at {remote:?} of {region:?}"))
            }
            Some(region) if !region.access.contains(right) => {
                refuse(format_args!("is in {region:?}, and needs {right:?}"))
            }
            Some(_) => Ok(()),
        }
    }
}

/// Checks the blocks of a transfer that needs `right`, and cuts them into pieces of one request each.
pub(super) fn pieces(
    blocks: impl IntoIterator<Item = Block>,
    local_bytes: usize,
    regions: &Regions,
    right: Access,
) -> Result<Vec<Block>> {
    let mut pieces = Vec::new();
    for (index, block) in blocks.into_iter().enumerate() {
        block.check(index, local_bytes, regions, right)?;
        let Block { local, region, offset } = block;
        pieces.extend(local.clone().step_by(BURST_BYTES).map(|start| {
            Block::new(
                start..local.end.min(start + BURST_BYTES),
                region,
                offset + (start - local.start),
            )
        }));
    }
    Ok(pieces)
}

/// Groups `pieces` into bursts, and gives the range of indexes of each burst.
pub(super) fn bursts(pieces: &[Block]) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let (start, mut bytes) = (end, 0);
        while end < pieces.len().min(start + BURST_REQUESTS) && bytes < BURST_BYTES {
            (bytes, end) = (bytes + pieces[end].local.len(), end + 1);
        }
        (end > start).then_some(start..end)
    })
}
