//! Creating a queue pair.

use super::super::failures::failed_to_pin;
use super::super::held_cqes::Cq;
use super::super::library::Owned;
use super::super::rewriting::InlineBounce;
use super::super::trials::largest_that_fits;
use super::super::{Device, ProtectionDomain};
use super::QueuePair;
use super::posts::PostFn;
use crate::abi::*;
use crate::contract::QpParts;
use crate::{
    Capabilities, Capacity, Departures, Error, ErrorKind, QpAttributes, QpNumber, QpState, Result,
    Transport, check_limit,
};
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex};
use std::{io, ptr};

/// Every queue pair accepts this much inline data, through a bounce buffer if need be.
pub const PORTABLE_INLINE_BYTES: u32 = 64;

/// What a queue pair was created from. With some providers, a reset creates the queue pair again.
#[derive(Clone)]
pub(super) struct CreateArgs {
    pub(super) pd: ProtectionDomain,
    /// The CQ of the sends, and the CQ of the receives.
    pub(super) cqs: [Arc<Cq>; 2],
    pub(super) srq: Option<Arc<Owned<ibv_srq>>>,
    pub(super) transport: Transport,
    asked: Capacity,
}

impl CreateArgs {
    /// Calls `ibv_create_qp`, and also returns the capacity that the provider has granted.
    fn create(&self, inline_bytes: u32) -> io::Result<(Owned<ibv_qp>, ibv_qp_cap)> {
        let (context, asked) = (&self.pd.context, &self.asked);
        let receives = u32::from(self.srq.is_none());
        let mut parts = ibv_qp_init_attr {
            send_cq: self.cqs[0].raw.get(),
            recv_cq: self.cqs[1].raw.get(),
            srq: self.srq.as_ref().map_or(ptr::null_mut(), |srq| srq.get()),
            cap: ibv_qp_cap {
                // On iWARP, the first message of a connection takes a slot.
                max_send_wr: (asked.send_depth + u32::from(context.is_iwarp))
                    .clamp(1, context.info.limits.queue_depth),
                max_recv_wr: asked.receive_depth.max(1) * receives,
                max_send_sge: asked.send_sges.max(1),
                max_recv_sge: asked.receive_sges.max(1) * receives,
                max_inline_data: inline_bytes,
            },
            qp_type: self.transport as u32,
            ..Default::default()
        };
        // SAFETY: the parts are alive, and the queue pair keeps them alive.
        let raw = unsafe {
            // bnxt_re refuses a size without setting `errno`.
            nix::errno::Errno::EINVAL.set();
            let raw = (context.verbs.ibv_create_qp)(self.pd.get(), &mut parts);
            Owned::new(raw, context.verbs.ibv_destroy_qp, self.clone())?
        };
        Ok((raw, parts.cap))
    }

    /// Creates the queue pair. No device attribute gives the limit on inline data, so if the
    /// provider refuses the requested size, a binary search finds the limit for the error message.
    fn create_with_inline_limit(&self) -> Result<(Owned<ibv_qp>, ibv_qp_cap)> {
        let asked = self.asked.inline_bytes;
        let (raw, granted) = self.create(asked).or_else(|_| self.create(0)).map_err(|error| {
            if error.raw_os_error() != Some(libc::EINVAL) {
                return failed_to_pin(QueuePair::CREATE, "ibv_create_qp", None, error);
            }
            let cause = format_args!("the device has no room for {:?}", self.asked);
            Error::new(ErrorKind::LimitExceeded, QueuePair::CREATE, cause)
                .with_remedy("ask for less depth or fewer SGEs; the device cannot give the maximum of both at once")
        })?;
        if asked > granted.max_inline_data.max(PORTABLE_INLINE_BYTES) {
            let fits = |n| self.create(n).is_ok_and(|(_, granted)| granted.max_inline_data >= n);
            let most = largest_that_fits(PORTABLE_INLINE_BYTES, asked, fits);
            check_limit(QueuePair::CREATE, "inline_bytes", asked, most)?;
        }
        Ok((raw, granted))
    }
}

impl QueuePair {
    pub(in crate::hardware) const CREATE: &str = "create a queue pair";

    pub(in crate::hardware) fn new(parts: QpParts<'_, Device>) -> Result<Self> {
        let QpParts { pd, send_cq, receive_cq, srq, transport, capacity: mut asked } = parts;
        let context = &pd.context;
        // The first message of an iWARP connection is inline.
        asked.inline_bytes = asked.inline_bytes.max(context.is_iwarp.into());
        for cq in [send_cq, receive_cq] {
            context.check_part(Self::CREATE, "completion queue", cq.context())?;
        }
        if let Some(srq) = srq {
            context.check_part(Self::CREATE, "shared receive queue", &srq.pd.context)?;
        }
        context.info.require(Self::CREATE, Capabilities::of(transport))?;
        asked.check(&context.info.limits)?;
        let holds_cqes =
            Departures::KEEPS_CQES | Departures::LATE_SENDS_STAY | Departures::LATE_RECEIVES_STAY;
        if context.departs(holds_cqes) {
            send_cq.lock_polls();
        }
        if context.departs(holds_cqes)
            || (srq.is_some() && context.departs(Departures::DELETES_SHARED_CQES))
        {
            receive_cq.lock_polls();
        }
        let (cqs, srq) =
            ([send_cq, receive_cq].map(|cq| cq.shared.clone()), srq.map(|srq| srq.raw.clone()));
        Self::from_args(CreateArgs { pd: pd.clone(), cqs, srq, transport, asked })
    }

    pub(super) fn from_args(args: CreateArgs) -> Result<Self> {
        let (context, asked) = (&args.pd.context, args.asked);
        let (raw, granted) = args.create_with_inline_limit()?;
        let own_receives = u32::from(args.srq.is_none());
        let capacity = Capacity {
            send_depth: granted.max_send_wr,
            receive_depth: granted.max_recv_wr * own_receives,
            send_sges: granted.max_send_sge,
            receive_sges: granted.max_recv_sge * own_receives,
            inline_bytes: granted.max_inline_data.max(asked.inline_bytes),
        };
        let needs_bounce = capacity.inline_bytes > granted.max_inline_data;
        let this = Self {
            // SAFETY: the queue pair has just been made.
            number: QpNumber(unsafe { (*raw.get()).qp_num }),
            sends: PostFn::new(context.op(Self::CREATE, context.ops.post_send)?),
            receives: PostFn::new(context.op(Self::CREATE, context.ops.post_recv)?),
            inline_bounce: needs_bounce
                .then(|| InlineBounce::new(&args.pd, &capacity))
                .transpose()?,
            attributes: Mutex::new(QpAttributes::to(QpState::Reset)),
            state: AtomicU32::new(QpState::Reset as u32),
            groups: Mutex::default(),
            raw,
            capacity,
            args,
        };
        this.start_lists();
        Ok(this)
    }
}
