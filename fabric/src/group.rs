//! Groups of ranks, for collectives among a part of the job.

use crate::collective_call::CallId;
use crate::job_info::JobInfo;
use crate::{Error, Result};
use std::fmt;
use std::sync::Arc;

/// The id of the group that has all of the job's ranks, in order.
pub(crate) const WHOLE_JOB: u64 = 0;

/// An ordered list of ranks, from [`Job::group`](crate::Job::group). The members make collective calls
/// through [`Endpoint::among`](crate::Endpoint::among).
///
/// The list identifies the group: groups with the same ranks in the same order are one group,
/// however often and on whichever rank they are made.
///
/// ```
#[doc = include_str!("doc_setup/two_ranks.rs.in")]
/// let reversed = job.group([1, 0])?;
/// assert_eq!(reversed.position(), Some(1 - rank));
///
/// let mut ranks = [0; 2];
/// endpoint.among(&reversed).allgather(&[rank as u32], &mut ranks)?;
/// assert_eq!(ranks, [1, 0]); // The blocks are in the group's order.
/// # Ok(()) }).unwrap();
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Group {
    ranks: Arc<[usize]>,
    position: Option<usize>,
    /// A digest of `ranks`, or [`WHOLE_JOB`].
    pub(crate) id: u64,
    pub(crate) job_id: u64,
}

impl Group {
    pub(crate) fn new(job: &JobInfo, ranks: Arc<[usize]>) -> Result<Self> {
        let mut sorted = ranks.to_vec();
        sorted.sort_unstable();
        let highest = sorted.last().ok_or_else(|| Error::invalid("the list of ranks is empty"))?;
        job.address_of(*highest)?;
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid(format_args!("rank {} is listed twice", pair[0])));
        }
        let is_whole_job = ranks.iter().copied().eq(0..job.size());
        Ok(Self {
            position: ranks.iter().position(|rank| *rank == job.rank),
            id: if is_whole_job { WHOLE_JOB } else { digest(&ranks).max(WHOLE_JOB + 1) },
            job_id: job.id,
            ranks,
        })
    }

    /// The members' ranks in the job, in the group's order.
    pub fn ranks(&self) -> &[usize] {
        &self.ranks
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.ranks.len()
    }

    /// This rank's index in [`ranks`](Self::ranks), if this rank is a member.
    pub fn position(&self) -> Option<usize> {
        self.position
    }
}

/// A hash that every build computes alike, in the bits that a [`CallId`] has for its group.
fn digest(ranks: &[usize]) -> u64 {
    const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| ((hash ^ word).wrapping_mul(ODD) ^ ODD).rotate_left(29);
    let hash = ranks.iter().fold(ODD, |hash, rank| mix(hash, *rank as u64));
    mix(hash, ranks.len() as u64).wrapping_mul(ODD) >> CallId::NUMBER_BITS
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.ranks).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::collections::HashSet;

    #[test]
    fn every_subset_of_sixteen_ranks_has_an_id_of_its_own_in_either_order() {
        let subset = |bits: u32| Vec::from_iter((0..16).filter(|rank| bits >> rank & 1 == 1));
        let mut lists: HashSet<_> = (1..1 << 16).map(subset).collect();
        lists.extend((1..1 << 16).map(|bits| subset(bits).into_iter().rev().collect()));
        let ids: HashSet<_> = lists.iter().map(|ranks| digest(ranks)).collect();
        assert_eq!(ids.len(), lists.len());
    }
}
