//! One side's queues and memory for a measurement, and the verification of the bytes that arrived.

use super::plan::{Connection, MemoryKind, Plan, Side, Verb};
use anyhow::{Context, Result, ensure};
use ferroce::{
    Access, Buffer, Capabilities, CompletionQueue, Destination, Device, ExposedMemory, GRH_BYTES,
    GidType, Listener, Memory, Mtu, ProtectionDomain, QueuePair, RemoteSlice,
};
use ferroce_diagnostics::channel::Channel;
use serde::{Deserialize, Serialize};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

/// The queue depth in latency tests, which is the library's default.
const LATENCY_DEPTH: u32 = 128;

/// Heap buffers are page-aligned, like perftest's and the library's, so that all copy equally fast.
const PAGE: usize = 4096;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a UC write may take to arrive after its completion.
const UC_ARRIVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// A queue pair, with the destination and the buffers that its requests need.
pub(super) struct QpContext {
    pub(super) qp: QueuePair,
    pub(super) destination: Option<Destination>,
    /// The local buffers that are free, one for each request that is not in flight.
    pub(super) idle: Vec<Memory>,
}

pub(super) struct Resources {
    pub(super) plan: Plan,
    pub(super) side: Side,
    pub(super) cq: CompletionQueue,
    pub(super) queue_pairs: Vec<QpContext>,
    /// The bytes to send, if they go inline.
    pub(super) inline: Option<Vec<u8>>,
    /// The memory that receives messages, or the results of reads and atomics.
    pub(super) receive_area: ExposedMemory,
    /// The memory that the other side's one-sided requests access.
    target: ExposedMemory,
    pub(super) remote: RemoteSlice,
    /// Messages on each queue pair since the start, warm-up included.
    pub(super) rounds_total: u64,
    /// Messages received since the warm-up.
    pub(super) received: u64,
    /// The most messages in one round. On a device without RNR retry, every send must find a
    /// receive, so this is the number of posted receives.
    pub(super) max_round: u64,
    /// On iWARP, a request completes as soon as TCP has taken it, and only a later read proves that
    /// it arrived. This byte is that read's buffer, since siw may fail an empty read.
    pub(super) flush_buffer: Option<ExposedMemory>,
}

#[derive(Serialize, Deserialize)]
struct Endpoints {
    addresses: Vec<String>,
    target: [u8; 20],
    listener: Option<SocketAddr>,
}

/// The outcome of one side's verification after the last round.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Verification {
    /// What is wrong with the received bytes, if anything.
    pub(super) flaw: Option<String>,
    pub(super) received: u64,
}

fn buffer(pd: &ProtectionDomain, kind: MemoryKind, bytes: Vec<u8>) -> Result<Buffer> {
    let mut buffer = match kind {
        MemoryKind::Shared => pd.buffer(bytes.len())?,
        MemoryKind::Heap => {
            let mut whole = pd.register(vec![0; bytes.len() + PAGE])?;
            whole.split_off(whole.as_ptr().align_offset(PAGE))
        }
    };
    buffer.set_len(bytes.len());
    buffer.copy_from_slice(&bytes);
    Ok(buffer)
}

fn exposed(
    pd: &ProtectionDomain,
    plan: &Plan,
    access: Access,
    length: usize,
) -> Result<ExposedMemory> {
    Ok(match plan.memory {
        MemoryKind::Shared => pd.expose(access).allocate(length)?,
        MemoryKind::Heap => {
            let whole = pd.expose(access).register(vec![0; length + 2 * PAGE])?;
            let start = whole.as_ptr().align_offset(PAGE);
            whole.slice(start..start + length)
        }
    })
}

impl Resources {
    /// Creates this side's queues and memory, and connects them to the other side's.
    pub(super) fn new(
        device: &Device,
        plan: Plan,
        side: Side,
        control: &mut Channel,
    ) -> Result<Self> {
        let (verb, bytes) = (plan.test.verb, plan.bytes as usize);
        let pd = device.protection_domain()?;
        let send_depth = if plan.test.latency { LATENCY_DEPTH } else { plan.tx_depth };
        let receive_depth = match verb {
            Verb::Send if plan.test.latency => LATENCY_DEPTH,
            Verb::Send => send_depth.saturating_mul(4).clamp(512, device.info().limits.queue_depth),
            _ => 1,
        };
        let entries = send_depth.saturating_add(receive_depth).saturating_mul(plan.qps);
        let cq = device.completion_queue(entries).context("too many requests; lower -q or -t")?;

        let header = if plan.connection == Connection::Ud { GRH_BYTES } else { 0 };
        let completes_early = !verb.fetches() && device.gid().gid_type == GidType::Iwarp;
        let mut access = if verb == Verb::Write { Access::REMOTE_WRITE } else { Access::empty() };
        access.set(Access::REMOTE_READ, completes_early);
        let receive_area = exposed(&pd, &plan, access, header + bytes)?;
        let target = match verb {
            Verb::Read => exposed(&pd, &plan, Access::REMOTE_READ, bytes)?,
            Verb::Atomic => exposed(&pd, &plan, Access::REMOTE_ATOMIC, 8)?,
            _ => receive_area.clone(),
        };
        if verb == Verb::Read {
            target.write(0, &plan.pattern(side));
        }

        let mut queue_pairs = Vec::new();
        for tag in 0..plan.qps.into() {
            let mut builder = pd.queue_pair(&cq).transport(plan.connection.transport());
            if let Some(mtu) = plan.mtu.and_then(Mtu::from_bytes) {
                builder = builder.mtu(mtu);
            }
            if let Some(inline_bytes) = plan.inline_bytes {
                builder = builder.inline_bytes(inline_bytes);
            }
            let mut qp = builder.send_depth(send_depth).receive_depth(receive_depth).build()?;
            while verb == Verb::Send && qp.receive_room() > 0 {
                qp.receive(tag, receive_area.clone())?;
            }
            queue_pairs.push(QpContext { qp, destination: None, idle: Vec::new() });
        }
        let max_inline =
            queue_pairs.first().context("the plan has no queue pair")?.qp.capacity().inline_bytes;
        let is_inline =
            !verb.fetches() && plan.bytes <= plan.inline_bytes.unwrap_or(max_inline.min(64));
        let inline = is_inline.then(|| plan.pattern(side));
        let remote = RemoteSlice::EMPTY;
        let can_overrun = verb == Verb::Send
            && !plan.test.latency
            && !device.info().capabilities.contains(Capabilities::RNR_RETRY);
        let mut resources = Self {
            plan,
            side,
            cq,
            queue_pairs,
            inline,
            receive_area,
            target,
            remote,
            rounds_total: 0,
            received: 0,
            max_round: if can_overrun { receive_depth.into() } else { u64::MAX },
            flush_buffer: completes_early
                .then(|| exposed(&pd, &plan, Access::empty(), 1))
                .transpose()?,
        };
        if !is_inline && plan.posts(side) {
            resources.fill_free_lists(&pd, send_depth)?;
        }
        resources.connect(&pd, control)?;
        Ok(resources)
    }

    /// Fills each queue pair's free list. As in perftest, all requests in flight share one buffer.
    fn fill_free_lists(&mut self, pd: &ProtectionDomain, depth: u32) -> Result<()> {
        let Plan { test, memory, .. } = self.plan;
        let source = || buffer(pd, memory, self.plan.pattern(self.side));
        if test.verb == Verb::Write && test.latency {
            // This buffer cannot be frozen, since its last byte changes with each write.
            self.queue_pairs[0].idle.push(source()?.into());
            return Ok(());
        }
        let frozen = (!test.verb.fetches()).then(source).transpose()?.map(Buffer::freeze);
        let handle =
            |_| frozen.clone().map_or_else(|| self.receive_area.clone().into(), Memory::from);
        self.queue_pairs
            .iter_mut()
            .for_each(|queue_pair| queue_pair.idle.extend((0..depth).map(handle)));
        Ok(())
    }

    fn connect(&mut self, pd: &ProtectionDomain, control: &mut Channel) -> Result<()> {
        let addresses =
            self.queue_pairs.iter().map(|queue_pair| queue_pair.qp.address().to_string()).collect();
        let place = (pd.device().addr().unwrap_or(Ipv4Addr::UNSPECIFIED.into()), 0);
        let listens = self.plan.rdma_cm && self.side == Side::Server;
        let listener = listens.then(|| Listener::bind(pd.device(), place)).transpose()?;
        let target = self.target.remote().to_bytes();
        let ours =
            Endpoints { addresses, target, listener: listener.as_ref().map(Listener::local_addr) };
        let theirs = control.swap(self.side == Side::Client, &ours)?;
        self.remote = RemoteSlice::from_bytes(theirs.target);
        for (queue_pair, address) in self.queue_pairs.iter_mut().zip(&theirs.addresses) {
            let address = address.parse()?;
            if self.plan.connection != Connection::Ud {
                let qp = &mut queue_pair.qp;
                match (&listener, theirs.listener) {
                    (Some(ours), _) => {
                        drop(ours.next(CONNECT_TIMEOUT)?.accept(qp, &[], CONNECT_TIMEOUT)?)
                    }
                    (_, Some(theirs)) => {
                        drop(ferroce::Connection::connect(qp, theirs, &[], CONNECT_TIMEOUT)?)
                    }
                    _ => qp.connect(&address)?,
                }
                continue;
            }
            let (bytes, mtu) = (self.plan.bytes, queue_pair.qp.address().mtu().min(address.mtu()));
            ensure!(bytes <= mtu.bytes(), "a datagram holds {mtu} bytes, not {bytes}; lower -s");
            queue_pair.destination = Some(pd.destination(&address)?);
        }
        Ok(())
    }

    /// Clears what the warm-up delivered, so that the verification covers only the timed messages.
    pub(super) fn wipe(&mut self) {
        // In `write-lat`, the last byte counts the messages, and must keep its value.
        self.receive_area.write(0, &vec![0; self.receive_area.len() - self.counter_bytes()]);
        self.received = 0;
    }

    fn counter_bytes(&self) -> usize {
        usize::from(self.plan.test.verb == Verb::Write && self.plan.test.latency)
    }

    pub(super) fn verify(&self) -> Verification {
        let start = Instant::now();
        let may_be_late =
            self.plan.connection == Connection::Uc && self.plan.test.verb == Verb::Write;
        while may_be_late && self.flaw().is_some() && start.elapsed() < UC_ARRIVAL_TIMEOUT {
            std::thread::yield_now();
        }
        Verification { flaw: self.flaw(), received: self.received }
    }

    fn flaw(&self) -> Option<String> {
        let (plan, peer) = (&self.plan, self.side.other());
        let total = self.rounds_total * u64::from(plan.qps);
        let word =
            |memory: &ExposedMemory| memory.atomic(0).load(std::sync::atomic::Ordering::SeqCst);
        match plan.test.verb {
            Verb::Atomic if plan.posts(peer) && word(&self.target) != total => {
                Some(format!("{total} atomic additions of 1 came to {}", word(&self.target)))
            }
            // A queue pair's last result is at least the sum of its own earlier additions.
            Verb::Atomic => (plan.posts(self.side)
                && !(self.rounds_total - 1..total).contains(&word(&self.receive_area)))
            .then(|| {
                format!(
                    "the last of {total} atomic additions returned {}",
                    word(&self.receive_area)
                )
            }),
            // Empty messages leave no bytes to compare.
            Verb::Send if plan.posts(peer) && self.received == 0 => {
                Some("no message has arrived".to_owned())
            }
            verb if plan.posts(if verb.fetches() { self.side } else { peer }) => self.compare(),
            _ => None,
        }
    }

    fn compare(&self) -> Option<String> {
        let mut expected = self.plan.pattern(self.side.other());
        if self.counter_bytes() > 0 {
            *expected.last_mut()? = self.rounds_total as u8;
        }
        let found = self.receive_area.slice(self.receive_area.len() - expected.len()..).to_vec();
        let at = found.iter().zip(&expected).position(|(found, expected)| found != expected)?;
        Some(format!("byte {at} is {:#04x} instead of {:#04x}", found[at], expected[at]))
    }

    /// How the soft NIC reached the other side's memory.
    pub(super) fn path(&self) -> Option<&'static str> {
        let counters = self.queue_pairs[0].qp.counters()?;
        Some(match self.plan.memory {
            MemoryKind::Shared => "mapped",
            MemoryKind::Heap if counters.kernel_copies > counters.relayed => "process_vm",
            MemoryKind::Heap => "ring",
        })
    }
}
