//! The facts about a job that all modules share. They do not change after joining.

use crate::{Address, Error, Progress, Result};
use ferroce::{Link, ProtectionDomain, QpAddress, Shortcuts};
use std::time::Duration;

pub(crate) struct JobInfo {
    pub(crate) rank: usize,
    pub(crate) ranks: Vec<RankAddress>,
    /// Distinguishes the job from this process's other jobs.
    pub(crate) id: u64,
    pub(crate) pd: ProtectionDomain,
    pub(crate) progress: Progress,
    /// How long a rank may be silent before it counts as failed: the builder's `patience`.
    pub(crate) failure_timeout: Duration,
    pub(crate) shortcuts: Shortcuts,
    /// Whether the program or its environment has set the budget of lanes.
    pub(crate) has_chosen_lanes: bool,
}

/// How to reach one rank.
pub(crate) struct RankAddress {
    pub(crate) endpoints: usize,
    /// The job-wide number of the rank's endpoint 0.
    pub(crate) first_endpoint: usize,
    /// The lanes of all its endpoints together.
    pub(crate) lanes: usize,
    /// The address of the rank's control queue pair, if its device has UD.
    pub(crate) address: Option<QpAddress>,
}

impl JobInfo {
    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.ranks.len()
    }

    /// How many endpoints all ranks have together.
    pub(crate) fn endpoints(&self) -> usize {
        self.ranks.last().map_or(0, |last| last.first_endpoint + last.endpoints)
    }

    /// Whether this rank maps the memory of the ranks on its host, and lets them map its windows.
    pub(crate) fn maps_windows(&self) -> bool {
        self.shortcuts.contains(Shortcuts::FABRIC_MAPPED_WINDOWS)
            && self.pd.device().link() == Some(Link::Local)
    }

    #[inline]
    pub(crate) fn address_of(&self, rank: usize) -> Result<&RankAddress> {
        self.ranks.get(rank).ok_or_else(|| Error::no_rank(rank, self.size()))
    }

    /// The endpoint's job-wide number: its position among the endpoints of all ranks.
    #[inline]
    pub(crate) fn endpoint_number(&self, Address { rank, endpoint }: Address) -> Result<usize> {
        let RankAddress { endpoints, first_endpoint, .. } = *self.address_of(rank)?;
        if endpoint >= endpoints {
            let cause =
                format_args!("rank {rank} has no endpoint {endpoint}: it joined with {endpoints}");
            return Err(Error::invalid(cause));
        }
        Ok(first_endpoint + endpoint)
    }
}
