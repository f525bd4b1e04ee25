//! The side channel between client and server: lines of JSON over a socket.

use super::plan::Plan;
use anyhow::{Context, Result, anyhow, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

/// Room for the addresses of the most queue pairs.
const LONGEST_LINE: u64 = 16 << 20;
/// Raise it with any change to the messages.
const PROTOCOL: &str = "ferroce bench 1";
/// How long the other side may take over its greeting.
const GREETING_MILLISECONDS: u16 = 30_000;

/// What the client asks of the server.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Prepare(Plan),
    /// So many messages on each queue pair.
    Round(u64),
    /// The warm-up is over: wipe what it delivered.
    Wipe,
    Verify,
    Finish,
}

pub(super) struct Control(BufReader<File>);

impl Control {
    pub(super) fn new(socket: impl Into<OwnedFd>) -> Result<Self> {
        let mut control = Self(BufReader::new(socket.into().into()));
        control.send(&PROTOCOL)?;
        if !control.is_readable(GREETING_MILLISECONDS.into()) {
            bail!("the other side says nothing; check that it is `ferroce bench`");
        }
        match control.receive::<String>()? {
            theirs if theirs == PROTOCOL => Ok(control),
            theirs => bail!("the other side speaks {theirs:?}; run the same version on both"),
        }
    }

    fn write(&mut self, message: Result<&impl Serialize, String>) -> Result<()> {
        let line = serde_json::to_string(&message)? + "\n";
        let Err(error) = self.0.get_mut().write_all(line.as_bytes()) else { return Ok(()) };
        // It may have said why it left.
        Err(self.receive::<()>().err().unwrap_or(anyhow!("the other side has gone: {error}")))
    }

    pub(super) fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write(Ok(message))
    }

    /// Tells the other side why this one stops.
    pub(super) fn abort(&mut self, error: &anyhow::Error) {
        _ = self.write(Err::<&(), _>(format!("{error:#}")));
    }

    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        let read = (&mut self.0).take(LONGEST_LINE).read_until(b'\n', &mut line);
        if read.unwrap_or(0) == 0 {
            bail!("the other side has gone");
        }
        let message: Result<T, String> = serde_json::from_slice(&line)
            .context("the other side is not this version of `ferroce bench`")?;
        message.map_err(|text| {
            anyhow!("the other side failed: {}", text.replace(char::is_control, " "))
        })
    }

    /// Sends `ours` and receives theirs. `first` must be true on exactly one side, or two long
    /// messages could wait for each other.
    pub(super) fn swap<T: Serialize + DeserializeOwned>(
        &mut self,
        first: bool,
        ours: &T,
    ) -> Result<T> {
        if first {
            self.send(ours)?;
            return self.receive();
        }
        let theirs = self.receive()?;
        self.send(ours).map(|()| theirs)
    }

    /// Whether `receive` would return at once.
    pub(super) fn has_news(&self) -> bool {
        self.is_readable(PollTimeout::ZERO)
    }

    fn is_readable(&self, timeout: PollTimeout) -> bool {
        let mut fds = [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)];
        !self.0.buffer().is_empty() || poll(&mut fds, timeout) == Ok(1)
    }
}
