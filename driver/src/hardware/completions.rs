//! Completion queues.

use super::Channel;
use super::context::Context;
use super::failures::{failed, failed_to_pin};
use super::held_cqes::Cq;
use super::library::{Owned, io_result};
use crate::abi::*;
use crate::contract::{self, CqOptions};
use crate::{
    Capabilities, Departures, Error, ErrorKind, Notify, QueueId, Result, WorkCompletion,
    check_limit,
};
use std::mem::{self, offset_of};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

const CREATE: &str = CqOptions::CREATE;
const ARM: &str = "arm the completion queue";

/// The longest pause between two polls, in a wait that cannot use the channel.
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The result of the stub that sends a poll to [`Cq::poll`]. No `errno` has this value.
const NOT_DIRECT: i32 = i32::MIN;

/// A completion queue (`ibv_cq`).
pub struct CompletionQueue {
    /// The provider's `poll_cq` for as long as polls need no lock, and then a stub.
    poll: AtomicPtr<()>,
    pointer: *mut ibv_cq,
    pub(super) shared: Arc<Cq>,
    /// Whether the channel is the queue's own, on which `wait` sleeps, and not the program's.
    owns_channel: bool,
}

// SAFETY: the pointer is a copy of the one in `shared`.
unsafe impl Send for CompletionQueue {}
// SAFETY: as above.
unsafe impl Sync for CompletionQueue {}

/// How many CQEs are allocated for each entry that the program asks for. An iWARP queue pair may
/// flush one request more than its depth: the connection's first message.
fn cqe_factor(context: &Context) -> u32 {
    if context.is_iwarp { 2 } else { 1 }
}

fn size(context: &Context, operation: &'static str, entries: u32) -> Result<i32> {
    let factor = cqe_factor(context);
    check_limit(operation, "entries", entries, context.info.limits.cq_entries / factor)?;
    Ok((entries.max(1) * factor) as i32)
}

impl CompletionQueue {
    pub(super) fn new(
        context: &Arc<Context>,
        options: CqOptions,
        channel: Option<&Channel>,
    ) -> Result<Self> {
        type CreateEx =
            unsafe extern "C" fn(*mut ibv_context, *mut ibv_cq_init_attr_ex) -> *mut ibv_cq;
        options.check(&context.info)?;
        let (verbs, id, size) =
            (context.verbs, QueueId::fresh(), size(context, CREATE, options.entries)?);
        let (poll, owns_channel) = (context.op(CREATE, context.ops.poll_cq)?, channel.is_none());
        let channel = channel.map_or_else(|| Channel::new(context), |given| Ok(given.clone()))?;
        context.check_part(CREATE, "channel", &channel.context)?;
        // Spread the queues over the completion vectors, so that interrupts go to different cores.
        let spread = (id.as_context().addr() as u32).wrapping_add(std::process::id());
        let comp_vector = options.vector.unwrap_or(spread % context.info.limits.completion_vectors);
        let (cq_context, events) = (id.as_context(), channel.raw.get());
        // SAFETY: the entry has this type, and the context and the channel are alive.
        let raw = unsafe {
            let raw = if options.timestamps {
                let create = context.extended::<CreateEx>(offset_of!(verbs_context, create_cq_ex));
                let wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
                let mut parts = ibv_cq_init_attr_ex {
                    cqe: size as u32,
                    cq_context,
                    channel: events,
                    comp_vector,
                    wc_flags,
                    ..Default::default()
                };
                context.op(CREATE, create)?(context.get(), &mut parts)
            } else {
                (verbs.ibv_create_cq)(context.get(), size, cq_context, events, comp_vector as i32)
            };
            Owned::new(raw, verbs.ibv_destroy_cq, channel.clone())
        };
        let raw = raw.map_err(|error| failed_to_pin(CREATE, "ibv_create_cq", None, error))?;
        let pointer = raw.get();
        let shared = Arc::new(Cq::new(raw, (id, channel), poll, options.timestamps));
        let this = Self { poll: AtomicPtr::new(poll as *mut ()), pointer, shared, owns_channel };
        // cxgb4 answers a poll for no CQEs with whether it has any.
        if options.timestamps
            || context.is_iwarp
            || context.departs(Departures::LATE_FLUSH_IS_SILENT)
        {
            this.lock_polls();
        }
        Ok(this)
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        &self.shared.channel.context
    }

    /// Has every later poll take the queue's lock, so that other threads may take CQEs too. No poll
    /// may be in progress. The API ensures that: a poll borrows the queue mutably.
    pub(super) fn lock_polls(&self) {
        unsafe extern "C" fn not_direct(_: *mut ibv_cq, _: i32, _: *mut WorkCompletion) -> i32 {
            NOT_DIRECT
        }
        self.poll.store(not_direct as *mut (), Relaxed);
    }

    #[cold]
    #[inline(never)]
    fn poll_slow(&self, code: i32, into: &mut [WorkCompletion]) -> Result<usize> {
        let polled = if code == NOT_DIRECT { self.shared.poll(into) } else { Err(code) };
        polled.map_err(|code| {
            let cause = format_args!(
                "the queue has overflowed, or the device has failed (ibv_poll_cq: {code})"
            );
            Error::new(ErrorKind::Overrun, "poll the completion queue", cause)
                .with_remedy("read the device's asynchronous events for the cause")
        })
    }

    fn request_notification(&self, notify: Notify) -> Result<()> {
        let context = self.context();
        let request = context.op(ARM, context.ops.req_notify_cq)?;
        // A needless wake-up is better than a lost wake-up.
        let solicited_only =
            notify == Notify::Solicited && !context.departs(Departures::NEVER_SOLICITED);
        self.shared.note_armed();
        // SAFETY: the queue is alive.
        io_result(unsafe { request(self.pointer, solicited_only.into()) })
            .map_err(|error| failed(ARM, "ibv_req_notify_cq", error))
    }
}

impl contract::CompletionQueue for CompletionQueue {
    fn id(&self) -> QueueId {
        self.shared.id
    }

    fn capacity(&self) -> u32 {
        // SAFETY: the queue is alive, and only `resize` writes this field.
        unsafe { (*self.pointer).cqe as u32 / cqe_factor(self.context()) }
    }

    fn resize(&mut self, entries: u32) -> Result<()> {
        const RESIZE: &str = "resize the completion queue";
        self.context().info.require(RESIZE, Capabilities::RESIZE_CQ)?;
        let (size, _no_other_poller) = (size(self.context(), RESIZE, entries)?, self.shared.lock());
        // SAFETY: the queue is alive.
        let code = unsafe { (self.context().verbs.ibv_resize_cq)(self.pointer, size) };
        io_result(code).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) => {
                let cause = format_args!(
                    "entries is {entries}, and the queue holds more completions than that"
                );
                Error::new(ErrorKind::InvalidInput, RESIZE, cause)
                    .with_remedy("poll the completions first")
            }
            _ => failed_to_pin(RESIZE, "ibv_resize_cq", None, error),
        })
    }

    #[inline(always)]
    fn poll(&self, into: &mut [WorkCompletion]) -> Result<usize> {
        let room = into.len().min(i32::MAX as usize) as i32;
        // SAFETY: `poll` holds only functions of this type. The queue is alive, and `into` has that
        // many entries of the C layout.
        let count = unsafe {
            mem::transmute::<*mut (), Poll>(self.poll.load(Relaxed))(
                self.pointer,
                room,
                into.as_mut_ptr(),
            )
        };
        if count >= 0 { Ok(count as u32 as usize) } else { self.poll_slow(count, into) }
    }

    fn timestamp(&self) -> Option<Duration> {
        self.shared.lock().last_ticks.map(|ticks| self.context().time_of(ticks))
    }

    fn wait(&mut self, into: &mut [WorkCompletion], timeout: Duration) -> Result<usize> {
        let (start, mut armed) = (Instant::now(), false);
        loop {
            let (count, waited) = (self.poll(into)?, start.elapsed());
            if count > 0 || waited >= timeout {
                return Ok(count);
            }
            match self.owns_channel.then_some(&self.shared.channel) {
                // The program owns the channel, so this wait may neither consume nor cause a
                // notification.
                None => {
                    self.shared.lock().unflushed.check_at_next_poll();
                    thread::sleep((waited / 4).min(MAX_POLL_INTERVAL).min(timeout - waited));
                }
                Some(channel) if armed => {
                    armed = contract::Channel::next(channel, timeout - waited)?.is_none()
                }
                // A completion that was added before arming gives no notification, so poll again.
                Some(_) => armed = self.request_notification(Notify::Any).map(|()| true)?,
            }
        }
    }

    fn arm(&self, notify: Notify) -> Result<()> {
        if self.owns_channel { Err(Error::no_channel()) } else { self.request_notification(notify) }
    }
}
