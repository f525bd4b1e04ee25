//! The packet counters. Programs see these names.

macro_rules! counters {
    ($($(#[$doc:meta])* $variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum PacketCounter {
            $($(#[$doc])* $variant,)*
        }

        impl PacketCounter {
            pub(crate) const NAMES: &[&str] = &[$($name),*];
        }
    };
}

counters! {
    Sent = "packets_sent",
    Received = "packets_received",
    Retransmitted = "packets_retransmitted",
    /// Packets that arrived at the wrong process on a shared port, and were forwarded.
    Forwarded = "packets_forwarded",
    /// Packets that the kernel refused to send.
    NotSent = "packets_not_sent",
    /// The part of `Sent`, and of `Received`, that went through AF_XDP.
    SentByXdp = "xdp_sent",
    ReceivedByXdp = "xdp_received",
    Probes = "probes",
    Timeouts = "timeouts",
    SequenceNaksReceived = "sequence_naks_received",
    RnrNaksReceived = "rnr_naks_received",
    /// Packets that arrived ahead of a lost one, and waited in a reorder buffer.
    Held = "packets_held",
    /// How often a loss, an ECN mark or a CNP has reduced a congestion window.
    WindowReductions = "window_reductions",
    CnpsSent = "cnps_sent",
    CnpsReceived = "cnps_received",

    Malformed = "dropped_malformed",
    BadIcrc = "dropped_bad_icrc",
    BadPkey = "dropped_bad_pkey",
    BadQkey = "dropped_bad_qkey",
    NoQueuePair = "dropped_no_queue_pair",
    /// The queue pair is of another transport, or in a state that takes no packets.
    NotReady = "dropped_not_ready",
    /// The packet's source is not the address that the queue pair is connected to.
    WrongSource = "dropped_wrong_source",
    Duplicate = "dropped_duplicate",
    OutOfSequence = "dropped_out_of_sequence",
    /// A response that matches no outstanding request.
    Stale = "dropped_stale",
    NoReceive = "dropped_no_receive",
    /// The request has a bad key, range, access right, length or opcode.
    Refused = "dropped_refused",

    InjectedLoss = "injected_loss",
    InjectedDuplicates = "injected_duplicates",
    InjectedReordering = "injected_reordering",
    InjectedCorruption = "injected_corruption",
    /// Packets in either direction that met a port that is down, or a stalled device.
    InjectedOutage = "injected_outage",
}
