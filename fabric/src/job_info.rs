//! The facts about a job that all modules share. They do not change after joining.

use crate::{Address, Error, Progress, Result};
use ferroce::{Link, ProtectionDomain, QpAddress, Shortcuts};
use std::time::Duration;

pub(crate) struct JobInfo {
    pub(crate) rank: usize,
    pub(crate) ranks: Vec<RankAddress>,
    /// Distinguishes the job from this process's other jobs.
    pub(crate) id: u64,
    /// Distinguishes the job from all others, and is the same on all ranks.
    pub(crate) shared_id: u64,
    pub(crate) pd: ProtectionDomain,
    pub(crate) progress: Progress,
    /// How long a rank may be silent before it counts as failed: the builder's `patience`.
    pub(crate) failure_timeout: Duration,
    /// How long a call may wait, unless the call has a deadline.
    pub(crate) call_timeout: Duration,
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

    /// The error for all of this rank's calls, if its device has failed. A failed device flushes
    /// its queue pairs, and only a query tells that apart from a broken connection. The device's
    /// asynchronous events are the program's to read.
    #[cold]
    pub(crate) fn device_failure(&self) -> Option<Error> {
        let (device, rank) = (self.pd.device(), self.rank);
        let source = device.port_state().err()?;
        let cause = format!(
            "the device {} of rank {rank} has failed ({source}); start the job again on a working device",
            device.info().name
        );
        Some(Error::of_device(cause, source).with_rank(rank))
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
