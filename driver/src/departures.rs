//! The ways in which providers depart from the verbs, or from Ferroce's `docs/reference/semantics.md`.
//!
//! The hardware driver works around a departure where it can. Under a profile, the soft NIC
//! imitates the departure. `providers.rs` says which provider has which.

macro_rules! departures {
    ($($name:ident = $bit:literal, $what:literal;)*) => {
        bitflags::bitflags! {
            /// A set of departures.
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct Departures: u64 {
                $(#[doc = concat!("The provider ", $what, ".")]
                const $name = 1 << $bit;)*
            }
        }

        impl Departures {
            /// What a provider with this one departure does, as the predicate of a sentence.
            pub fn describe(self) -> &'static str {
                match self {
                    $(Self::$name => $what,)*
                    _ => "has several departures",
                }
            }
        }
    };
}

departures! {
    // Calls that are missing.
    NO_UC = 0, "has no UC queue pairs";
    NO_UD = 1, "has no UD queue pairs or address handles";
    NO_MULTICAST = 2, "cannot attach a queue pair to a multicast group";
    NO_WINDOWS = 3, "has no memory windows, whatever its flags say";
    NO_RESIZE_CQ = 4, "cannot resize a completion queue";
    NO_REREG_MR = 5, "cannot change a registration";
    NO_DMA_BUF = 6, "cannot register a dma-buf";
    NO_CQ_EX = 7, "has no extended completion queues";
    NO_TIMESTAMPS = 8, "has no completion timestamps";
    NO_QP_EX = 9, "lacks the ibv_wr_* calls";
    NO_PARENT_DOMAINS = 10, "has no thread domains or parent domains";
    NO_QUERY_QP = 11, "cannot query a queue pair";
    NO_IOVA = 12, "takes a region's iova for a virtual address";
    NO_INLINE = 13, "grants no inline data, and ignores IBV_SEND_INLINE";
    NO_ATOMIC_WRITE = 14, "has no atomic writes";

    // State changes.
    NO_SQD = 16, "refuses the SQD state";
    SQD_FLUSHES = 17, "flushes both queues on a change to SQD";
    RESET_IS_FINAL = 18, "cannot use a queue pair again after a change to RESET";
    RESET_ONLY_FROM_ERROR = 19, "fails a change to RESET from any state but ERR";
    RESET_KEEPS_RECEIVES = 20, "keeps unflushed receives through RESET, for the next connection";
    IGNORES_QP_ACCESS = 21, "allows remote reads and writes, whatever qp_access_flags says";
    ATOMIC_ACCESS_NEEDS_ATOMICS = 22, "refuses REMOTE_ATOMIC in qp_access_flags on a device with no atomics";
    RETRY_7_IS_UNLIMITED = 23, "treats a retry_cnt of 7 as unlimited";

    // Requests that are posted in the error state.
    LATE_POSTS_REFUSED = 26, "refuses a post in ERR";
    LATE_SENDS_STAY = 27, "never completes a send that is posted in ERR";
    LATE_RECEIVES_STAY = 28, "never completes a receive that is posted in ERR";
    LATE_RECEIVES_NEED_TRANSITION = 29, "flushes a receive that is posted in ERR only at the next change to ERR";
    LATE_FLUSH_IS_SILENT = 30, "flushes a post in ERR during a poll, with no completion event";

    // Completions.
    DELETES_SHARED_CQES = 34, "deletes the CQEs of shared receives when their queue pair is reset or destroyed";
    SHARED_FLUSH_IS_LATE = 35, "may complete a shared receive in ERR until IBV_EVENT_QP_LAST_WQE_REACHED";
    KEEPS_CQES = 36, "keeps the CQEs of a queue pair that is reset or destroyed";
    KEPT_CQES_DANGLE = 37, "reads freed memory when it polls a CQE of a destroyed queue pair";
    ERROR_CQE_HAS_NO_OPCODE = 38, "does not report the opcode of a receive that has failed";
    ARMING_IGNORES_OLD_CQES = 39, "does not notify for the CQEs that a queue holds when it is armed";
    NEVER_SOLICITED = 40, "counts no message as solicited";
    POLL_COPIES_SMALL_RECEIVES = 41, "copies a small message to the receive's address with the processor, during the poll";

    // Posts and connections.
    OVERTAKES_READS = 44, "completes a send or a write ahead of earlier reads";
    MERGES_WRITE_AND_SEND = 45, "ignores the flags of a write that is chained to a 16-byte send";
    FIRST_BYTES_MAY_WAIT = 46, "may leave the first bytes after an acceptance unread until more bytes arrive";
    CONNECT_BLOCKS = 47, "stays in rdma_connect until TCP has connected or given up";
}

impl Departures {
    /// The departures that the hardware driver hides from programs.
    pub const WORKED_AROUND: Self = Self::NO_INLINE
        .union(Self::RESET_IS_FINAL)
        .union(Self::RESET_ONLY_FROM_ERROR)
        .union(Self::RESET_KEEPS_RECEIVES)
        .union(Self::ATOMIC_ACCESS_NEEDS_ATOMICS)
        .union(Self::LATE_SENDS_STAY)
        .union(Self::LATE_RECEIVES_STAY)
        .union(Self::LATE_RECEIVES_NEED_TRANSITION)
        .union(Self::LATE_FLUSH_IS_SILENT)
        .union(Self::DELETES_SHARED_CQES)
        .union(Self::KEEPS_CQES)
        .union(Self::KEPT_CQES_DANGLE)
        .union(Self::NO_QUERY_QP);
}
