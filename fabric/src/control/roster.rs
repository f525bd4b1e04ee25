//! What every part of a rank knows about the job. None of it changes.

use crate::{Address, Error, Progress, Result};
use ferroce::{ProtectionDomain, QpAddress};
use std::time::Duration;

pub(crate) struct Roster {
    pub(crate) rank: usize,
    pub(crate) members: Vec<Member>,
    /// Tells it from this process's other jobs.
    pub(crate) job: u64,
    pub(crate) pd: ProtectionDomain,
    pub(crate) progress: Progress,
    pub(crate) patience: Duration,
}

pub(crate) struct Member {
    pub(crate) endpoints: usize,
    /// How many endpoints the ranks before it have.
    pub(crate) first_endpoint: usize,
    /// Where it takes notes.
    pub(crate) address: QpAddress,
}

impl Roster {
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub(crate) fn member(&self, rank: usize) -> Result<&Member> {
        self.members.get(rank).ok_or_else(|| Error::no_rank(rank, self.size()))
    }

    /// The endpoint's number among all of the job's.
    #[inline]
    pub(crate) fn number(&self, Address { rank, endpoint }: Address) -> Result<usize> {
        let Member { endpoints, first_endpoint, .. } = *self.member(rank)?;
        if endpoint >= endpoints {
            let cause =
                format_args!("rank {rank} has no endpoint {endpoint}: it joined with {endpoints}");
            return Err(Error::invalid(cause));
        }
        Ok(first_endpoint + endpoint)
    }
}
