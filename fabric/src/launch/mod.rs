//! Launchers. A job needs from its launcher a rank, a size, a barrier, and a key-value store in
//! which each rank publishes lines of text.

mod choice;
mod deadline;
mod local;
mod pmi;
mod pmix;

pub(crate) use deadline::TimedLauncher;
pub(crate) use local::PmiServer;
pub use local::launch;

use crate::{Error, ErrorKind, Result};
use choice::Protocol;
use std::collections::HashMap;
use std::env;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

#[doc(hidden)]
pub trait Launcher: Send {
    /// This process's rank, and the number of ranks.
    fn place(&self) -> (usize, usize);

    /// Publishes this rank's value for `key`. The value consists of letters, digits and `,:!`, and
    /// is shorter than 1000 bytes. Each key is used once.
    fn put(&mut self, key: &str, text: &str) -> Result<()>;

    /// Waits for all ranks, and makes their published values readable.
    fn barrier(&mut self) -> Result<()>;

    /// The value that `rank` published for `key` before the last barrier.
    fn get(&mut self, key: &str, rank: usize) -> Result<String>;

    /// An allgather: publishes `text`, and returns the values of all ranks in order.
    fn trade(&mut self, key: &str, text: &str) -> Result<Vec<String>> {
        self.put(key, text)?;
        self.barrier()?;
        (0..self.place().1)
            .map(|rank| self.get(key, rank).map_err(|error| not_joined(rank, error)))
            .collect()
    }

    /// Tells the launcher that this rank has finished. Otherwise most launchers kill the other
    /// ranks when this rank exits.
    fn finalize(&mut self) -> Result<()>;
}

/// Connects to the launcher that started this process, if there is one.
pub fn find() -> Result<Option<Box<dyn Launcher>>> {
    static JOINED: AtomicBool = AtomicBool::new(false);
    let variable = |name: &str| env::var_os(name).map(|value| value.to_string_lossy().into_owned());
    let Some(protocol) = choice::choose(variable)? else { return Ok(None) };
    if JOINED.swap(true, Relaxed) {
        return Err(Error::launcher("a process that a launcher has started can join only once"));
    }
    Ok(Some(match protocol {
        Protocol::Pmix => Box::new(pmix::Pmix::connect()?),
        Protocol::PmiFd => Box::new(pmi::Pmi::inherit()?),
        Protocol::PmiPort => Box::new(pmi::Pmi::connect()?),
    }))
}

fn not_joined(rank: usize, error: Error) -> Error {
    Error::new(ErrorKind::RankFailed, format_args!("rank {rank} has not joined ({error})"))
        .with_rank(rank)
}

/// The launcher of a job that has one rank.
#[derive(Default)]
pub(crate) struct SingleRank(HashMap<String, String>);

impl Launcher for SingleRank {
    fn place(&self) -> (usize, usize) {
        (0, 1)
    }

    fn put(&mut self, key: &str, text: &str) -> Result<()> {
        self.0.insert(key.to_owned(), text.to_owned());
        Ok(())
    }

    fn get(&mut self, key: &str, _: usize) -> Result<String> {
        Ok(self.0[key].clone())
    }

    fn barrier(&mut self) -> Result<()> {
        Ok(())
    }

    fn finalize(&mut self) -> Result<()> {
        Ok(())
    }
}
