//! Gives a launcher's barrier a deadline. Neither PMI nor every PMIx server has one, so the barrier
//! runs on a thread of its own, which is left behind if the deadline passes.

use super::Launcher;
use crate::{Error, Result};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

pub(crate) struct TimedLauncher {
    /// `None` once a barrier has timed out.
    launcher: Option<Box<dyn Launcher>>,
    place: (usize, usize),
    timeout: Duration,
}

impl TimedLauncher {
    pub(crate) fn wrap(launcher: Box<dyn Launcher>, timeout: Duration) -> Box<dyn Launcher> {
        if timeout == Duration::MAX {
            return launcher;
        }
        Box::new(Self { place: launcher.place(), launcher: Some(launcher), timeout })
    }

    fn launcher(&mut self) -> Result<&mut Box<dyn Launcher>> {
        self.launcher.as_mut().ok_or_else(timed_out)
    }
}

fn timed_out() -> Error {
    Error::timed_out("the other ranks at the launcher's barrier")
}

impl Launcher for TimedLauncher {
    fn place(&self) -> (usize, usize) {
        self.place
    }

    fn put(&mut self, key: &str, text: &str) -> Result<()> {
        self.launcher()?.put(key, text)
    }

    fn barrier(&mut self) -> Result<()> {
        let (mut launcher, (sender, receiver)) =
            (self.launcher.take().ok_or_else(timed_out)?, mpsc::channel());
        let pass = move || _ = sender.send((launcher.barrier(), launcher));
        let thread = thread::Builder::new().name("ferroce-barrier".to_owned());
        thread.spawn(pass).map_err(Error::no_thread)?;
        let (result, launcher) = receiver.recv_timeout(self.timeout).map_err(|_| timed_out())?;
        self.launcher = Some(launcher);
        result
    }

    fn get(&mut self, key: &str, rank: usize) -> Result<String> {
        self.launcher()?.get(key, rank)
    }

    fn finalize(&mut self) -> Result<()> {
        self.launcher()?.finalize()
    }
}
