//! The message of `ferroce inject`. It travels to the socket at which a process's peers attach, and that socket
//! takes only the process's own user.

use super::schedule;
use crate::injected_event::InjectedEvent;
use crate::limits::DEVICES;
use crate::path::Nic;
use crate::path::shm::peers::{Command, send_command};
use ferroce_driver::{QpNumber, await_readable};
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

const NO_QP: u64 = u64::MAX;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Has the soft NIC `id`, which is in `slot`, inject an event. With `waits`, returns once the event has taken effect.
pub(crate) fn send(
    (slot, id): (u16, u64),
    device: usize,
    (event, qp): (InjectedEvent, Option<QpNumber>),
    waits: bool,
) -> io::Result<()> {
    let socket =
        send_command(slot, [id, device as u64, event as u64, qp.map_or(NO_QP, |qp| qp.0.into())])?;
    let mut answer = [0];
    let receive = || match socket.receive(&mut answer) {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
        received => received.map(Some),
    };
    if !waits {
        return Ok(());
    }
    await_readable(socket.as_fd(), ANSWER_TIMEOUT, receive)?.ok_or(io::ErrorKind::TimedOut)?;
    if answer == [1] { Ok(()) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// The progress thread's turn.
pub(crate) fn serve(nic: &Nic) {
    for (socket, command) in nic.paths.shm.peers.take_commands() {
        _ = socket.send(&[carry_out(nic, command).is_some().into()], &[]);
    }
}

fn carry_out(nic: &Nic, [id, device, event, qp]: Command) -> Option<()> {
    // Another process may have taken the slot since the tool looked.
    (id == nic.control.debug.id.load(std::sync::atomic::Ordering::Relaxed)
        && device < DEVICES as u64)
        .then_some(())?;
    let ((event, _), qp) =
        (InjectedEvent::NAMES.get(event as usize)?, qp.try_into().ok().map(QpNumber));
    schedule::inject_into_process(nic, device as usize, *event, qp).then_some(())
}
