//! What an endpoint publishes for `ferroce explain`: its place in the job, and what it waits for.

use std::fmt;

/// An endpoint's status. The text form is one line, whose end may be cut off.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointStatus {
    /// A random number that is the same on all ranks of the job.
    pub job: u64,
    /// The endpoint's rank.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// The endpoint's index within its rank.
    pub endpoint: usize,
    /// The wait of the present call, if that wait has lasted for some time.
    pub wait: Option<Wait>,
}

/// A wait of an endpoint's call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// Differs between any two waits, and changes when a wait makes progress.
    pub serial: u64,
    /// What can end the wait.
    pub blocker: Blocker,
    /// Some of the locks that the endpoint holds, each as a window's number and a rank.
    pub held_locks: Vec<(u32, usize)>,
    /// Completes "waits for ...".
    pub text: String,
}

/// What can end a wait.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocker {
    /// A call that this rank's program makes.
    Program(usize),
    /// A call of any rank's program.
    AnyProgram,
    /// This rank's device or engine, whatever its program does.
    Progress(usize),
    /// The holders of the lock of this window at this rank.
    Lock(u32, usize),
    /// No operation is outstanding.
    Nobody,
}

impl Blocker {
    /// The rank that is waited for, or that has the lock.
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Program(rank) | Self::Progress(rank) | Self::Lock(_, rank) => Some(rank),
            Self::AnyProgram | Self::Nobody => None,
        }
    }
}

impl EndpointStatus {
    /// The most locks that a status lists.
    pub(crate) const LISTED_LOCKS: usize = 16;
    const PREFIX: &str = "fabric ";

    /// Reads the text form.
    pub fn parse(line: &str) -> Option<Self> {
        let (numbers, text) = line.strip_prefix(Self::PREFIX)?.split_once(':')?;
        let numbers: Vec<usize> =
            numbers.split(' ').map(|number| number.parse().ok()).collect::<Option<_>>()?;
        let (&[job, rank, size, endpoint], rest) = numbers.split_first_chunk()?;
        let wait = rest.split_first_chunk().map(|(&[serial, kind, window, peer], locks)| Wait {
            serial: serial as u64,
            blocker: match kind {
                0 => Blocker::Program(peer),
                1 => Blocker::AnyProgram,
                2 => Blocker::Progress(peer),
                3 => Blocker::Lock(window as u32, peer),
                _ => Blocker::Nobody,
            },
            held_locks: locks.chunks_exact(2).map(|lock| (lock[0] as u32, lock[1])).collect(),
            text: text.to_owned(),
        });
        Some(Self { job: job as u64, rank, size, endpoint, wait })
    }
}

impl fmt::Display for EndpointStatus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { job, rank, size, endpoint, wait } = self;
        write!(f, "{}{job} {rank} {size} {endpoint}", Self::PREFIX)?;
        let Some(Wait { serial, blocker, held_locks, text }) = wait else {
            return f.write_str(":");
        };
        let (kind, window) = match *blocker {
            Blocker::Program(_) => (0, 0),
            Blocker::AnyProgram => (1, 0),
            Blocker::Progress(_) => (2, 0),
            Blocker::Lock(window, _) => (3, window),
            Blocker::Nobody => (4, 0),
        };
        write!(f, " {serial} {kind} {window} {}", blocker.rank().unwrap_or(0))?;
        held_locks.iter().try_for_each(|(window, rank)| write!(f, " {window} {rank}"))?;
        write!(f, ":{text}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_status_is_read_back_from_its_text() {
        use Blocker::*;
        let wait = |blocker| {
            Some(Wait { serial: 9, blocker, held_locks: vec![(2, 5)], text: "a: b".to_owned() })
        };
        let waits = [Program(1), AnyProgram, Progress(2), Lock(3, 4), Nobody].map(wait);
        for wait in waits.into_iter().chain([None]) {
            let status = EndpointStatus { job: u64::MAX, rank: 3, size: 6, endpoint: 1, wait };
            assert_eq!(EndpointStatus::parse(&status.to_string()), Some(status));
        }
        assert_eq!(EndpointStatus::parse("fabric 1 2:"), None);
    }
}
