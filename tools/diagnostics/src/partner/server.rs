//! The peer's side of `doctor` and `ping`.

use super::echo::{Echo, WINDOW};
use super::{
    ConnectTarget, Instruction, PEER_TIMEOUT, PROTOCOL, PeerInfo, TRANSFER_BYTES, host_name,
};
use crate::channel::{self, Channel};
use anyhow::{Context, Result, bail};
use ferroce::{Access, Capabilities, Device, DeviceBuilder, Listener};
use nix::errno::Errno;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use std::any::Any;
use std::io::{self, IoSliceMut};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

const MAX_CLIENTS: usize = 32;

/// Serves `clients` clients, several at a time, and calls `ended` with each client's outcome.
pub fn serve(
    settings: &DeviceBuilder,
    listener: &TcpListener,
    clients: usize,
    ended: impl Fn(SocketAddr, Result<()>) + Sync,
) -> io::Result<()> {
    let busy = AtomicUsize::new(0);
    let session = |stream: TcpStream, has_room: bool| {
        // A client may ping for hours without using the side channel. So use TCP keep-alive instead
        // of a timeout, which drops only a host that has vanished.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &(PEER_TIMEOUT.as_secs() as u32))?;
        stream.set_nodelay(true)?;
        let mut channel = Channel::new(stream.try_clone()?, PROTOCOL)?;
        let mut work = || {
            anyhow::ensure!(has_room, "the server has {MAX_CLIENTS} clients, which is the limit");
            serve_commands(
                &channel::device_towards(settings, settings.clone().open()?, &stream)?,
                &mut channel,
                None,
            )
        };
        work().inspect_err(|error| channel.abort(error))
    };
    thread::scope(|scope| {
        (0..clients).try_for_each(|_| {
            let ((stream, client), has_room) =
                (listener.accept()?, busy.fetch_add(1, Relaxed) < MAX_CLIENTS);
            let (session, ended, busy) = (&session, &ended, &busy);
            let work = move || {
                ended(client, session(stream, has_room));
                busy.fetch_sub(1, Relaxed);
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop)
        })
    })
}

/// Serves the parent process over standard input. Any failure is sent to the parent.
pub fn serve_parent(settings: DeviceBuilder) -> Result<()> {
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?, PROTOCOL)?;
    // Test whether `process_vm_readv` is allowed. The kernel treats a child reading its parent like
    // two unrelated processes. Address 0 is never mapped, so `EFAULT` means that the permission
    // check passed.
    let (local, remote) = (&mut [0], RemoteIoVec { base: 0, len: 1 });
    let may_copy =
        process_vm_readv(nix::unistd::getppid(), &mut [IoSliceMut::new(local)], &[remote])
            == Err(Errno::EFAULT);
    let device = settings.device(channel.receive::<String>()?).open();
    _ = device
        .map_err(Into::into)
        .and_then(|device| serve_commands(&device, &mut channel, Some(may_copy)))
        .inspect_err(|error| channel.abort(error));
    Ok(())
}

fn serve_commands(device: &Device, channel: &mut Channel, may_copy: Option<bool>) -> Result<()> {
    let (mtu, has_datagrams) =
        (device.port().mtu.bytes(), device.info().capabilities.contains(Capabilities::UD));
    let mut echo =
        has_datagrams.then(|| Echo::start(device, 4 * WINDOW, mtu as usize)).transpose()?;
    channel.send(&PeerInfo {
        host: host_name(),
        device: device.info().name.clone(),
        gid: device.addr().unwrap_or(device.gid().gid.to_ip()).to_string(),
        mtu,
        echo: echo.as_ref().map(|echo| echo.address.to_string()),
        may_copy,
    })?;
    let mut connection = None;
    loop {
        match (channel.receive()?, &mut echo) {
            (Instruction::Finish, _) => return Ok(()),
            (Instruction::Connect(peer), _) => {
                drop(connection.replace(connect(device, channel, peer)?))
            }
            (Instruction::CountProbes, Some(echo)) => channel.send(&echo.take_count()?)?,
            (Instruction::CountProbes, None) => bail!("this device has no datagrams"),
        }
    }
}

/// Accepts the client's connection, and returns the objects that must live while the client uses
/// it.
fn connect(
    device: &Device,
    channel: &mut Channel,
    peer: Option<String>,
) -> Result<impl Any + use<>> {
    let (pd, cq) = (device.protection_domain()?, device.completion_queue(8)?);
    let mut qp = pd.queue_pair(&cq).send_depth(1).receive_depth(1).build()?;
    let memory = pd.expose(Access::REMOTE_READ | Access::REMOTE_WRITE).allocate(TRANSFER_BYTES)?;
    qp.receive(0, ()).map_err(ferroce::Error::from)?;
    let mut offer = |target| channel.send(&(target, memory.remote().to_bytes()));
    let connection = match peer {
        Some(peer) => {
            qp.connect(&peer.parse()?)?;
            offer(ConnectTarget::Address(qp.address().to_string())).map(|()| None)?
        }
        None => {
            let listener = Listener::bind(
                device,
                (device.addr().context("the server's port has no IP address")?, 0),
            )?;
            offer(ConnectTarget::Listener(listener.local_addr()))?;
            Some(listener.next(PEER_TIMEOUT)?.accept(&mut qp, &[], PEER_TIMEOUT)?)
        }
    };
    channel.send(&())?;
    Ok((qp, cq, memory, connection))
}
