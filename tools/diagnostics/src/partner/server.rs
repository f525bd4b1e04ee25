//! Being the partner.

use super::echo::{Echo, WINDOW};
use super::{Card, Door, Order, PATIENCE, PROTOCOL, TRANSFER_BYTES, host_name};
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

const MOST_CLIENTS: usize = 32;

/// Serves `clients` clients, several at a time, and tells `ended` of each.
pub fn serve(
    settings: &DeviceBuilder,
    listener: &TcpListener,
    clients: usize,
    ended: impl Fn(SocketAddr, Result<()>) + Sync,
) -> io::Result<()> {
    let busy = AtomicUsize::new(0);
    let session = |stream: TcpStream, has_room: bool| {
        // A client may ping for hours and say nothing, so only a host that has vanished is dropped.
        setsockopt(&stream, sockopt::KeepAlive, &true)?;
        setsockopt(&stream, sockopt::TcpKeepIdle, &(PATIENCE.as_secs() as u32))?;
        stream.set_nodelay(true)?;
        let mut channel = Channel::new(stream.try_clone()?, PROTOCOL)?;
        let mut work = || {
            anyhow::ensure!(has_room, "it has {MOST_CLIENTS} clients, which is the limit");
            obey(&channel::facing(settings, settings.clone().open()?, &stream)?, &mut channel, None)
        };
        work().inspect_err(|error| channel.abort(error))
    };
    thread::scope(|scope| {
        (0..clients).try_for_each(|_| {
            let ((stream, client), has_room) =
                (listener.accept()?, busy.fetch_add(1, Relaxed) < MOST_CLIENTS);
            let (session, ended, busy) = (&session, &ended, &busy);
            let work = move || {
                ended(client, session(stream, has_room));
                busy.fetch_sub(1, Relaxed);
            };
            thread::Builder::new().spawn_scoped(scope, work).map(drop)
        })
    })
}

/// Serves the process that has started this one, over standard input. That is told of any failure.
pub fn serve_parent(settings: DeviceBuilder) -> Result<()> {
    let mut channel = Channel::new(io::stdin().as_fd().try_clone_to_owned()?, PROTOCOL)?;
    // A child stands to its parent as two unrelated processes do. The address is never mapped, so
    // the error tells whether the call got as far as looking.
    let (local, remote) = (&mut [0], RemoteIoVec { base: 0, len: 1 });
    let may_copy =
        process_vm_readv(nix::unistd::getppid(), &mut [IoSliceMut::new(local)], &[remote])
            == Err(Errno::EFAULT);
    let device = settings.device(channel.receive::<String>()?).open();
    _ = device
        .map_err(Into::into)
        .and_then(|device| obey(&device, &mut channel, Some(may_copy)))
        .inspect_err(|error| channel.abort(error));
    Ok(())
}

fn obey(device: &Device, channel: &mut Channel, may_copy: Option<bool>) -> Result<()> {
    let (mtu, has_datagrams) =
        (device.port().mtu.bytes(), device.info().capabilities.contains(Capabilities::UD));
    let mut echo =
        has_datagrams.then(|| Echo::start(device, 4 * WINDOW, mtu as usize)).transpose()?;
    channel.send(&Card {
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
            (Order::Finish, _) => return Ok(()),
            (Order::Connect(peer), _) => drop(connection.replace(connect(device, channel, peer)?)),
            (Order::CountProbes, Some(echo)) => channel.send(&echo.take_count()?)?,
            (Order::CountProbes, None) => bail!("this device has no datagrams"),
        }
    }
}

/// Gives what must be kept for the client to use the connection.
fn connect(
    device: &Device,
    channel: &mut Channel,
    peer: Option<String>,
) -> Result<impl Any + use<>> {
    let (pd, cq) = (device.protection_domain()?, device.completion_queue(8)?);
    let mut qp = pd.queue_pair(&cq).send_depth(1).receive_depth(1).build()?;
    let memory = pd.expose(Access::REMOTE_READ | Access::REMOTE_WRITE).allocate(TRANSFER_BYTES)?;
    qp.receive(0, ()).map_err(ferroce::Error::from)?;
    let mut offer = |door| channel.send(&(door, memory.remote().to_bytes()));
    let connection = match peer {
        Some(peer) => {
            qp.connect(&peer.parse()?)?;
            offer(Door::Address(qp.address().to_string())).map(|()| None)?
        }
        None => {
            let listener =
                Listener::bind(device, (device.addr().context("its port has no IP address")?, 0))?;
            offer(Door::Listener(listener.local_addr()))?;
            Some(listener.next(PATIENCE)?.accept(&mut qp, &[], PATIENCE)?)
        }
    };
    channel.send(&())?;
    Ok((qp, cq, memory, connection))
}
