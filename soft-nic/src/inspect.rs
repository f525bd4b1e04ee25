//! Reads the state of a live process's soft NIC from outside, without the process's cooperation.

pub use crate::roce::cm::exchange::State as ConnectionState;
pub use crate::shm::debug_state::{ErrorSource, SharedTotals, Totals, Work};
pub use crate::wc_error::Cause;

use crate::device::PROGRESS_THREAD;
use crate::inject::command;
use crate::injected_event::{Condition, InjectedEvent};
use crate::limits::{qp_number, slot_of};
use crate::packet_counter::PacketCounter;
use crate::shm::debug_state::{CqDebugState, DeviceRecord, WaitRecord};
use crate::shm::layout::{Control, CqRecord, QueueRecord, VERSION};
use crate::shm::segment::Segment;
use crate::sys::ProcessId;
use ferroce_driver::{Notify, QpNumber, QpState, Status, Transport};
use std::collections::HashSet;
use std::io;
use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The names in [`Nic::packets`].
pub const COUNTERS: &[&str] = PacketCounter::NAMES;

/// The PIDs of the processes that have a soft NIC open, for all users.
pub fn processes() -> io::Result<Vec<u32>> {
    Ok(ProcessId::with_thread(PROGRESS_THREAD)?.into_iter().map(ProcessId::number).collect())
}

/// The soft NICs of a process. A process has two if it uses both the Rust crate and the C library.
pub fn inspect(pid: u32) -> io::Result<Vec<Nic>> {
    let (process, mut nics) = (ProcessId::new(pid), Vec::<Nic>::new());
    process.open_files(|file, sockets| {
        let [version, socket] = file.first_words()?;
        if !sockets.contains(&socket) {
            return Ok(());
        }
        if version != VERSION {
            return Err(io::Error::other(
                "it runs another version of Ferroce; use that version's command",
            ));
        }
        nics.push(Nic::read(process, &*Segment::map_read_only(&file)?)?);
        Ok(())
    })?;
    Ok(nics)
}

/// One process's soft NIC at one moment.
#[derive(Clone, Debug)]
pub struct Nic {
    /// The process's ID.
    pub pid: u32,
    /// The process's name, which may contain any characters.
    pub name: String,
    /// Whether a signal or a debugger has stopped the process.
    pub is_stopped: bool,
    /// Distinguishes this soft NIC from every other.
    pub id: u64,
    /// The packet counters, by name.
    pub packets: Vec<(&'static str, u64)>,
    /// The traffic of the queue pairs that have been destroyed.
    pub destroyed: Totals,
    /// The queue pairs, sorted by number.
    pub qps: Vec<Qp>,
    /// The completion queues, sorted by index.
    pub cqs: Vec<Cq>,
    /// The process's devices, by index.
    pub devices: Vec<Device>,
    /// The calls of the C library in which threads wait.
    pub waits: Vec<Wait>,
    /// What the libraries above the verbs say that they are doing. A text may contain any characters.
    pub notes: Vec<String>,
    /// A count that rises whenever one of the connection manager's connections changes its state.
    pub connection_changes: u32,
    connections: [u32; 8],
    network: u64,
    user: u32,
    slot: u16,
}

/// One of a process's devices.
#[derive(Clone, Debug)]
pub struct Device {
    /// The name, which may contain any characters.
    pub name: String,
    /// The events that have been injected, and have not been undone.
    pub injected: Vec<InjectedEvent>,
    /// How many calls have had an injected failure.
    pub failed_calls: u32,
    /// The part of [`Nic::packets`] that belongs to this device.
    pub packets: Vec<(&'static str, u64)>,
}

/// A thread that waits in a destructor or in the connection manager.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Wait {
    /// The C function.
    pub call: String,
    /// How many events the call waits for the program to acknowledge.
    pub unacknowledged: u32,
}

/// A queue pair.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Qp {
    /// The QP number.
    pub number: QpNumber,
    /// Distinguishes this queue pair from earlier ones with the same number.
    pub serial: u32,
    /// The index of the queue pair's device.
    pub device: usize,
    /// The transport service.
    pub transport: Transport,
    /// The QP state.
    pub state: QpState,
    /// The other end, if the queue pair is connected.
    pub peer: Option<Peer>,
    /// The send queue.
    pub sends: Queue,
    /// The receive queue.
    pub receives: Queue,
    /// The SRQ that receives come from, in which case `receives.held` is not known.
    pub srq: Option<Srq>,
    /// The requests in the send queue that have not completed.
    pub waiting: u32,
    /// The oldest waiting request and what blocks it, if it is blocked.
    pub obstacle: Option<(Cause, Work)>,
    /// Whether a send completion has been polled since the last reset.
    pub has_completed: bool,
    /// Whether a post was refused because the queue pair was not yet ready to send.
    pub posted_early: bool,
    /// The first failure since the last reset.
    pub failure: Option<Failure>,
    /// The queue pair's traffic.
    pub totals: Totals,
}

/// A shared receive queue, as one of its queue pairs sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Srq {
    /// Distinguishes this SRQ from the process's others.
    pub id: u64,
    /// The number of slots.
    pub depth: u32,
    /// Whether a message for the queue pair has found the SRQ empty, and no receive has been posted since.
    pub is_empty: bool,
}

/// The other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The peer's QP number.
    pub number: QpNumber,
    /// The peer's address.
    pub address: IpAddr,
    /// Whether the peer is reached by the packet path.
    pub by_packets: bool,
    /// Whether the peer is known to be on this host's soft NIC.
    pub is_here: bool,
}

/// A send or a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Queue {
    /// The index of the queue's completion queue.
    pub cq: u32,
    /// The number of slots.
    pub depth: u32,
    /// The slots in use. Polling a completion frees its request's slot and all earlier slots.
    pub held: u32,
    /// The requests that have succeeded.
    pub succeeded: u64,
    /// Unreliable messages that are known not to have been delivered.
    pub dropped: u64,
    /// The part of `succeeded` since the queue pair was last reset.
    pub succeeded_since_reset: u64,
    /// The part of `dropped` since the queue pair was last reset.
    pub dropped_since_reset: u64,
    /// How often a message has had to wait for a receive.
    pub rnr_waits: u64,
}

/// The error that moved a queue pair to the error state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Whose request failed.
    pub source: ErrorSource,
    /// The failed request. For a peer's request, only the opcode is known.
    pub work: Work,
    /// The request's completion status.
    pub status: Status,
    /// The cause behind the status.
    pub cause: Cause,
}

/// A completion queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cq {
    /// The queue's index in the process's table.
    pub index: u32,
    /// The most completions that the queue holds.
    pub capacity: u32,
    /// The completions that wait to be polled.
    pub entries: u32,
    /// A count that rises with each poll.
    pub polls: u32,
    /// Whether a thread sleeps on the queue itself.
    pub has_sleeper: bool,
    /// Whether the queue has overflowed.
    pub is_overrun: bool,
    /// The descriptor of the queue's completion channel.
    pub channel: Option<u32>,
    /// Whether a thread sleeps on the channel, inside a Ferroce call.
    pub channel_has_sleeper: bool,
    /// The notification that the queue is armed for.
    pub armed: Option<Notify>,
    /// Whether the queue has ever been armed.
    pub was_armed: bool,
}

impl Nic {
    fn read(process: ProcessId, control: &Control) -> io::Result<Self> {
        let (debug, slot) = (&control.debug, control.debug.slot.load(Relaxed) as u16);
        let named = |counts: &[AtomicU64]| {
            COUNTERS.iter().copied().zip(counts.iter().map(|count| count.load(Relaxed))).collect()
        };
        let device = |record: &DeviceRecord| {
            Some(Device {
                name: record.name.get()?,
                injected: Condition(record.condition.load(Relaxed)).events().collect(),
                failed_calls: record.failed_calls.load(Relaxed),
                packets: named(&record.packet_counters),
            })
        };
        Ok(Self {
            pid: process.number(),
            name: process.name(),
            is_stopped: process.is_stopped(),
            id: debug.id.load(Relaxed),
            packets: named(&control.packet_counters),
            devices: debug.devices.iter().map_while(device).collect(),
            destroyed: debug.destroyed.get(),
            qps: debug
                .qps
                .indices()
                .map(|index| Qp::read(control, qp_number(slot, index)))
                .collect(),
            cqs: debug.cqs.indices().map(|index| Cq::read(control, index as u32)).collect(),
            waits: debug
                .waits
                .iter()
                .filter_map(WaitRecord::get)
                .map(|(call, unacknowledged)| Wait { call, unacknowledged })
                .collect(),
            notes: (debug.used_notes.indices())
                .filter_map(|index| debug.notes.get(index)?.get())
                .collect(),
            connection_changes: debug.exchange_changes.load(Relaxed),
            connections: debug.exchanges.each_ref().map(|count| count.load(Relaxed)),
            network: process.network()?,
            user: debug.user.load(Relaxed),
            slot,
        })
    }

    /// Whether this process may inject into the soft NIC: it has the same user and the same network namespace.
    pub fn takes_injections(&self) -> bool {
        let network = ProcessId::new(std::process::id()).network();
        self.user == crate::sys::user() && network.is_ok_and(|network| network == self.network)
    }

    /// Injects an event into the device with this index, and returns once the event has taken effect. A stopped
    /// process takes the event when it goes on. `NotFound` says that the soft NIC or the QP is gone.
    pub fn inject(
        &self,
        device: usize,
        event: InjectedEvent,
        qp: Option<QpNumber>,
    ) -> io::Result<()> {
        command::send((self.slot, self.id), device, (event, qp), !self.is_stopped)
    }

    /// The name of the device of `qp`.
    pub fn device_of(&self, qp: &Qp) -> &str {
        self.devices.get(qp.device).map_or("", |device| &device.name)
    }

    /// How many of the connection manager's connections are in `state`. Closed ones are not counted.
    pub fn connections(&self, state: ConnectionState) -> u32 {
        self.connections[state as usize]
    }

    /// The queue pair `number`, if this soft NIC has it.
    pub fn qp(&self, number: QpNumber) -> Option<&Qp> {
        self.qps
            .binary_search_by_key(&number, |qp| qp.number)
            .ok()
            .map(|position| &self.qps[position])
    }

    /// The completion queue `index`, if this soft NIC has it.
    pub fn cq(&self, index: u32) -> Option<&Cq> {
        self.cqs
            .binary_search_by_key(&index, |cq| cq.index)
            .ok()
            .map(|position| &self.cqs[position])
    }

    /// Whether the QP number `number`, as seen from `other`, belongs to this soft NIC.
    pub fn is_home_of(&self, number: QpNumber, other: &Self) -> bool {
        (self.network, self.user, self.slot) == (other.network, other.user, slot_of(number))
    }

    /// Returns a test of whether the process that owns a local QP number still has the device open.
    /// The test also covers processes that are hidden from this one, as in another container.
    pub fn living(&self) -> io::Result<impl Fn(QpNumber) -> bool + use<>> {
        let names: HashSet<_> = ProcessId::new(self.pid).socket_names(self.user)?;
        Ok(move |number| names.contains(&slot_of(number).to_string()))
    }
}

impl Qp {
    fn read(control: &Control, number: QpNumber) -> Self {
        let record = control.qp(number);
        let (context, debug) = (&record.context, &record.debug);
        let by_packets = debug.has_packets.load(Relaxed) != 0;
        let peer = |number| Peer {
            number: QpNumber(number),
            address: debug.peer_address(),
            by_packets,
            is_here: !by_packets || debug.peer_is_here.load(Relaxed) != 0,
        };
        let failure = |(source, error, work): (_, crate::wc_error::WcError, _)| Failure {
            source,
            work,
            status: error.status(),
            cause: error.cause,
        };
        Self {
            number,
            serial: context.serial.load(Relaxed),
            device: context.device.load(Relaxed) as usize,
            transport: Transport::from_code(context.transport.load(Relaxed)).unwrap_or_default(),
            state: QpState::from_code(context.state.load(Relaxed)),
            peer: Some(debug.peer.load(Relaxed)).filter(|number| *number != 0).map(peer),
            sends: Queue::read(
                &record.sends,
                context.send_cq.load(Relaxed),
                debug.send_depth.load(Relaxed),
            ),
            receives: Queue::read(
                &record.receives,
                context.receive_cq.load(Relaxed),
                context.receive_depth.load(Relaxed),
            ),
            srq: (debug.shares_receives.load(Relaxed) != 0).then(|| Srq {
                id: debug.srq.load(Relaxed),
                depth: debug.srq_depth.load(Relaxed),
                is_empty: context.is_srq_empty.load(Relaxed) != 0,
            }),
            waiting: debug.waiting.load(Relaxed),
            obstacle: debug.obstacle().map(|cause| (cause, debug.front.get())),
            has_completed: record.sends.retired.load(Relaxed)
                != debug.posted_at_reset.load(Relaxed),
            posted_early: debug.posted_early.load(Relaxed) != 0,
            failure: debug.failure().map(failure),
            totals: record.totals(),
        }
    }
}

impl Queue {
    fn read(record: &QueueRecord, cq: u32, depth: u32) -> Self {
        let [succeeded_before, dropped_before] =
            record.at_reset.each_ref().map(|count| count.load(Relaxed));
        let retired = record.retired.load(Relaxed);
        let held = record.posted.load(Relaxed).wrapping_sub(retired).cast_signed();
        Self {
            cq,
            depth,
            // The two counts move while they are read.
            held: held.max(0).cast_unsigned().min(depth),
            succeeded: record.succeeded.get(),
            dropped: record.dropped.get(),
            succeeded_since_reset: record.succeeded.get().saturating_sub(succeeded_before),
            dropped_since_reset: record.dropped.get().saturating_sub(dropped_before),
            rnr_waits: record.rnr_waits.get(),
        }
    }
}

impl Cq {
    fn read(control: &Control, index: u32) -> Self {
        let record = control.cq(index);
        let debug = &record.debug;
        let channel =
            Some(debug.channel.load(Relaxed)).filter(|fd| *fd != CqDebugState::NO_CHANNEL);
        Self {
            index,
            capacity: debug.capacity.load(Relaxed),
            entries: debug.entries.load(Relaxed),
            polls: debug.polls.load(Relaxed),
            has_sleeper: record.waiter.is_waiting(),
            is_overrun: debug.is_overrun.load(Relaxed) != 0,
            channel,
            channel_has_sleeper: channel
                .is_some_and(|fd| control.debug.sleeper(fd).load(Relaxed) != 0),
            armed: match record.armed.load(Relaxed) {
                0 => None,
                CqRecord::ARMED_SOLICITED => Some(Notify::Solicited),
                _ => Some(Notify::Any),
            },
            was_armed: debug.was_armed.load(Relaxed) != 0,
        }
    }
}
