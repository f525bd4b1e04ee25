//! The side channel between client and server: lines of JSON over a socket.

use anyhow::{Context, Result, anyhow, bail};
use ferroce::{Device, DeviceBuilder, Link};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

/// The limit on a message. It has room for the addresses of the largest number of queue pairs.
const MAX_LINE_BYTES: u64 = 16 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the other side may take to send its protocol version.
const GREETING_TIMEOUT_MS: u16 = 30_000;

#[derive(Debug)]
pub struct Channel(BufReader<File>, &'static str);

impl Channel {
    /// Opens the channel, and checks that both sides speak `protocol`: a command, a space and a
    /// version.
    pub fn new(socket: impl Into<OwnedFd>, protocol: &'static str) -> Result<Self> {
        let command = protocol.rsplit_once(' ').map_or(protocol, |(command, _)| command);
        let mut channel = Self(BufReader::new(socket.into().into()), command);
        channel.send(&protocol)?;
        if !channel.is_readable(GREETING_TIMEOUT_MS.into()) {
            bail!("the other side says nothing; check that it is `{command}`");
        }
        match channel.receive::<String>()? {
            theirs if theirs == protocol => Ok(channel),
            theirs => {
                bail!("the other side speaks {theirs:?}; run the same command and version on both")
            }
        }
    }

    fn write(&mut self, message: Result<&impl Serialize, String>) -> Result<()> {
        let line = serde_json::to_string(&message)? + "\n";
        let Err(error) = self.0.get_mut().write_all(line.as_bytes()) else { return Ok(()) };
        // The other side may have sent an error before it closed the socket.
        Err(self.receive::<()>().err().unwrap_or(anyhow!("the other side has gone: {error}")))
    }

    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.write(Ok(message))
    }

    /// Tells the other side why this side stops.
    pub fn abort(&mut self, error: &anyhow::Error) {
        _ = self.write(Err::<&(), _>(format!("{error:#}")));
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = Vec::new();
        let read = (&mut self.0).take(MAX_LINE_BYTES).read_until(b'\n', &mut line);
        if read.unwrap_or(0) == 0 {
            bail!("the other side has gone");
        }
        let message: Result<T, String> = serde_json::from_slice(&line)
            .with_context(|| format!("the other side is not this version of `{}`", self.1))?;
        message.map_err(|text| {
            anyhow!("the other side failed: {}", text.replace(char::is_control, " "))
        })
    }

    /// Sends `ours`, and receives the other side's message. `first` must be true on exactly one
    /// side, or both could block while sending a long message.
    pub fn swap<T: Serialize + DeserializeOwned>(&mut self, first: bool, ours: &T) -> Result<T> {
        if first {
            self.send(ours)?;
            return self.receive();
        }
        let theirs = self.receive()?;
        self.send(ours).map(|()| theirs)
    }

    /// Whether `receive` would return at once.
    pub fn has_message(&self) -> bool {
        self.is_readable(PollTimeout::ZERO)
    }

    fn is_readable(&self, timeout: PollTimeout) -> bool {
        let mut fds = [PollFd::new(self.0.get_ref().as_fd(), PollFlags::POLLIN)];
        !self.0.buffer().is_empty() || poll(&mut fds, timeout) == Ok(1)
    }
}

/// Listens at `addr`, or at all addresses of this host.
pub fn listen(addr: Option<IpAddr>, port: u16) -> Result<TcpListener> {
    let address = SocketAddr::new(addr.unwrap_or(Ipv6Addr::UNSPECIFIED.into()), port);
    TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address} (--addr and --port change that)"))
}

/// Connects to `host`, which may include a port. `server` is the command that must run there, for
/// the error message.
pub fn dial(host: &str, port: u16, server: &str) -> Result<TcpStream> {
    let host = host.trim();
    let addresses = (host.to_socket_addrs())
        .or_else(|_| (host.trim_matches(['[', ']']), port).to_socket_addrs())
        .with_context(|| format!("{host:?} is not a host name that can be resolved"))?;
    let mut failure = anyhow!("{host:?} has no address");
    for address in addresses {
        match TcpStream::connect_timeout(&address, CONNECT_TIMEOUT) {
            Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
            Err(error) => {
                failure = anyhow!("cannot reach {address}: {error}; start `{server}` there")
            }
        }
    }
    Err(failure)
}

/// Returns a device that can reach the other end of `stream`. A soft NIC with no address stays on
/// loopback, so for another host it is reopened with the side channel's local address.
pub fn device_towards(
    settings: &DeviceBuilder,
    device: Device,
    stream: &TcpStream,
) -> Result<Device> {
    let [ours, theirs] =
        [stream.local_addr()?, stream.peer_addr()?].map(|end| end.ip().to_canonical());
    let is_on_loopback =
        device.link().is_some() && device.addr().is_some_and(|addr| addr.is_loopback());
    if !is_on_loopback || ours == theirs || theirs.is_loopback() {
        return Ok(device);
    }
    Ok(settings.clone().device(&device.info().name).addr(ours).open()?)
}

/// Fails if a second process on this host cannot be the peer on this device.
pub fn check_second_process(device: &Device) -> Result<()> {
    if device.link() == Some(Link::Xdp) {
        bail!(
            "the xdp link is for the way to another host: name that host, and run this command with --server there"
        );
    }
    Ok(())
}
