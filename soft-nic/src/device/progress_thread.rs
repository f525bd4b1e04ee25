//! The thread that makes progress while the program neither posts nor polls.
//!
//! The thread answers peers that attach, serves message rings and links, and resumes stalled send
//! queues. While there is traffic the thread dozes: it wakes at every tick, so that producers need no
//! system call to be sure of it. After the traffic has stopped, it sleeps until it is woken.

use super::port_monitor::PortMonitor;
use crate::core::data_path::DataPath;
use crate::inject::{command, schedule};
use crate::path::packet::rx_polling::LinkWatcher;
use crate::path::shm::kernel_copies::KernelCopies;
use crate::path::shm::stream_server::StreamServer;
use crate::path::{self, Nic, Paths};
use crate::shm::sleep::Depth;
use crate::sys::{self, DeathWatch, Thread};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

/// The thread's name, by which tools find the processes that have the soft NIC open.
pub(crate) const NAME: &str = "ferroce-agent";

/// How long a lazy request for progress waits.
const TICK: Duration = Duration::from_millis(2);
/// A tick takes a poller's core for a moment, so the tick grows to this while pollers do all the work.
const LONGEST_TICK: Duration = Duration::from_millis(16);
/// Packets do not wake the thread while pollers read them. When the polling stops, packets wait for up to
/// two ticks, which must stay well below a requester's shortest timeout.
const LONGEST_TICK_FOR_PACKETS: Duration = Duration::from_millis(8);
/// How long after the last request the thread goes on dozing.
const DOZE: Duration = Duration::from_millis(50);

pub(super) fn spawn(
    nic: Arc<Nic>,
    copies: Arc<KernelCopies>,
    ports: Arc<PortMonitor>,
    is_stopping: Arc<AtomicBool>,
) -> io::Result<Thread> {
    Thread::spawn(NAME, move || run(&nic, &copies, &ports, &is_stopping))
}

fn run(nic: &Nic, copies: &KernelCopies, ports: &PortMonitor, is_stopping: &AtomicBool) {
    sys::request_short_time_slice();
    // No peer has this process's memory yet, because this thread is the one that hands it out.
    let _watch = DeathWatch::start(&nic.control.life);
    let (control, Paths { shm, packet, cm, .. }) = (&*nic.control, &nic.paths);
    let (mut cqs, mut links) = (Vec::with_capacity(64), LinkWatcher::new());
    let (mut last_request, mut tick, mut streams) =
        (None::<Instant>, TICK, StreamServer::default());

    while !is_stopping.load(SeqCst) {
        let longest = if packet.is_open() { LONGEST_TICK_FOR_PACKETS } else { LONGEST_TICK };
        tick = if control.alarm.is_urgent() { TICK } else { (tick + tick / 4).min(longest) };
        control.alarm.start_round();
        let has_requests =
            || control.progress_requests.is_ringing() || control.datagrams.is_ringing();
        if has_requests() {
            last_request = Some(Instant::now());
        }
        if control.datagrams.is_ringing() {
            Paths::deliver_datagrams(nic);
        }
        let mut pause = links.turn(nic, TICK).min(path::retry_undecided(nic));
        control.progress_requests.take(|cq| cqs.push(cq));
        cqs.sort_unstable();
        cqs.dedup();

        pause = pause.min(streams.turn(nic, &cqs));
        copies.reopen_if_idle();
        pause = pause.min(shm.peers.retry_accept(nic));
        cqs.retain(|&index| {
            let again = nic.cqs.get(index).and_then(|cq| cq.progress(tick));
            pause = pause.min(again.unwrap_or(Duration::MAX));
            again.is_some()
        });

        command::serve(nic);
        pause = pause.min(schedule::run_timers(nic));
        pause = pause.min(links.until_qp_timer(nic)).min(cm.run_timers(nic));

        let is_dozing = links.needs_ticks() || last_request.is_some_and(|at| at.elapsed() < DOZE);
        let depth = if is_dozing { Depth::Doze } else { Depth::Sleep };
        if pause < tick || !is_dozing {
            tick = TICK;
        }
        if is_dozing {
            pause = pause.min(tick);
        }
        if pause.is_zero() || !control.alarm.prepare_to_sleep(depth, has_requests) {
            pause = Duration::ZERO;
        }
        let [mut notices, packets] = links.descriptors();
        notices.extend(ports.descriptor().into_iter().chain(cm.descriptor()));
        links.has_group_messages = shm.peers.wait(nic, [notices, packets], pause);
        if links.has_group_messages {
            ports.take_changes();
            cm.serve_sockets(nic);
        }
    }
}
