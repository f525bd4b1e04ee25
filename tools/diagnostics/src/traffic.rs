//! The traffic of this host: of each soft NIC's queue pairs, and of each adapter's ports.

use crate::explain::all_nics;
use crate::{injection, sysfs};
use serde::Serialize;
use std::collections::BTreeMap;
use std::io;
use std::time::Instant;

pub use ferroce_soft_nic::inspect::{Nic, Qp, Totals};

/// All counters, at one moment.
#[derive(Debug)]
pub struct Reading {
    at: Instant,
    pub nics: Vec<Nic>,
    /// By adapter and port.
    pub ports: Vec<((String, u8), BTreeMap<String, u64>)>,
}

/// Counts, or counts per second. The `out` fields cover a queue pair's own requests, including
/// reads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Flow {
    pub messages_out: f64,
    pub bytes_out: f64,
    pub messages_in: f64,
    pub bytes_in: f64,
    pub retransmissions: f64,
    pub errors: f64,
}

/// The rates between two readings.
#[derive(Debug, Serialize)]
pub struct Sample {
    pub seconds: f64,
    pub processes: Vec<ProcessRates>,
    pub ports: Vec<PortRates>,
}

#[derive(Debug, Serialize)]
pub struct ProcessRates {
    pub pid: u32,
    pub name: String,
    /// For each device that has an injected failure, the device's name and what was injected.
    pub injected: Vec<String>,
    pub per_second: Flow,
    pub queue_pairs: Vec<QpRates>,
}

#[derive(Debug, Serialize)]
pub struct QpRates {
    pub qp: u32,
    pub device: String,
    pub transport: String,
    pub state: String,
    pub per_second: Flow,
    pub total: Flow,
}

/// The rates of an adapter's port, for which a message means a packet.
#[derive(Debug, Serialize)]
pub struct PortRates {
    pub device: String,
    pub port: u8,
    pub per_second: Flow,
    pub total: Flow,
}

impl Flow {
    fn zip(self, other: Self, each: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            messages_out: each(self.messages_out, other.messages_out),
            bytes_out: each(self.bytes_out, other.bytes_out),
            messages_in: each(self.messages_in, other.messages_in),
            bytes_in: each(self.bytes_in, other.bytes_in),
            retransmissions: each(self.retransmissions, other.retransmissions),
            errors: each(self.errors, other.errors),
        }
    }

    fn of(totals: Totals) -> Self {
        Self {
            messages_out: totals.requests as f64,
            bytes_out: totals.request_bytes as f64,
            messages_in: totals.receives as f64,
            bytes_in: totals.receive_bytes as f64,
            retransmissions: totals.retransmitted as f64,
            errors: totals.errors as f64,
        }
    }

    fn of_qp(qp: &Qp) -> Self {
        Self::of(qp.totals)
    }

    fn of_nic(nic: &Nic) -> Self {
        nic.qps
            .iter()
            .map(Self::of_qp)
            .fold(Self::of(nic.destroyed), |sum, qp| sum.zip(qp, |a, b| a + b))
    }

    fn of_port(counters: &BTreeMap<String, u64>) -> Self {
        let total = |wanted| {
            let names = counters.keys().filter(|name| Trouble::of(name) == Some(wanted));
            names.fold(0.0, |sum, name| sum + without_flushes(counters, name) as f64)
        };
        let (messages_out, bytes_out) = OUT.packets_and_bytes(counters);
        let (messages_in, bytes_in) = IN.packets_and_bytes(counters);
        let (retransmissions, errors) = (total(Trouble::Retransmission), total(Trouble::Error));
        Self { messages_out, bytes_out, messages_in, bytes_in, retransmissions, errors }
    }
}

fn mentions(name: &str, words: &[&str]) -> bool {
    let name = name.to_lowercase();
    words.iter().any(|word| name.contains(word))
}

/// How drivers name the counters of one direction of a port's traffic.
struct Direction {
    words: [&'static str; 3],
    /// The direction in the names of the IP MIB, such as `ip4InOctets`, which irdma uses.
    ip_mib: &'static str,
    /// hfi1's count of 4-byte words.
    dwords: &'static str,
}

const OUT: Direction =
    Direction { words: ["xmit", "tx", "sent"], ip_mib: "Out", dwords: "TxWords" };
const IN: Direction = Direction { words: ["rcv", "rx", "recv"], ip_mib: "In", dwords: "RxWords" };

impl Direction {
    fn packets_and_bytes(&self, counters: &BTreeMap<String, u64>) -> (f64, f64) {
        let get = |name: &str| counters.get(name).map(|value| *value as f64);
        let of_ip = |unit| {
            let each = [4, 6].map(|version| get(&format!("ip{version}{}{unit}", self.ip_mib)));
            each.into_iter().flatten().reduce(|sum, value| sum + value)
        };
        // Take the largest match. The others count a subset, such as multicast or one lane.
        let largest = |units: &[&str]| {
            let matches = counters.iter().filter(|(name, _)| {
                mentions(name, &self.words) && mentions(name, units) && Trouble::of(name).is_none()
            });
            matches.map(|(_, value)| *value).max().unwrap_or(0) as f64
        };
        // InfiniBand's `port_*_data` count 4-byte words too, but hfi1 fills them with flits.
        let dwords = get(self.dwords).unwrap_or_else(|| largest(&["_data"]));
        (
            of_ip("Pkts").unwrap_or_else(|| largest(&["packet", "pkt"])),
            of_ip("Octets").unwrap_or_else(|| largest(&["bytes", "octets"]).max(4.0 * dwords)),
        )
    }
}

/// What it means that a port's counter rises.
#[derive(Clone, Copy, PartialEq)]
enum Trouble {
    Retransmission,
    Error,
}

impl Trouble {
    /// Goes by the words in the name, since each driver has its own names. Returns `None` for
    /// traffic, for gauges, and for events of healthy use.
    fn of(name: &str) -> Option<Self> {
        const RETRANSMISSIONS: &[&str] = &["retrans", "resend", "retry", "timeout", "seq_err"];
        const ERRORS: &[&str] = &[
            "err",
            "discard",
            "drop",
            "downed",
            "inval",
            "mismatch",
            "no_perm",
            "noroute",
            "oflow",
            "truncated",
            "unaligned",
            "underrun",
            "unsup",
        ];
        const HEALTHY: &[&str] = &[
            // These two only happen to contain "err".
            "deferred",
            "interrupt",
            // A disconnection flushes the receives that are still posted.
            "flush",
            // The sender of such a packet counts its retransmission.
            "oos_drop",
            // Management packets have no flow control.
            "vl15_dropped",
            "switch_relay",
        ];
        if mentions(name, &["exceed"]) {
            Some(Self::Error)
        } else if mentions(name, &["rnr"]) {
            // A late receive is no error, but the end that gets the RNR NAK sends again.
            mentions(name, &["rcvd", "retry"]).then_some(Self::Retransmission)
        } else if mentions(name, HEALTHY) || name == "recoverable_errors" {
            None
        } else if mentions(name, RETRANSMISSIONS) {
            Some(Self::Retransmission)
        } else {
            mentions(name, ERRORS).then_some(Self::Error)
        }
    }
}

/// A counter's value. A flush is a completion with an error, so mlx5's `*_cqe_error` include its
/// `*_cqe_flush_error`, which are taken out.
fn without_flushes(counters: &BTreeMap<String, u64>, name: &str) -> u64 {
    let side = name.strip_suffix("_cqe_error");
    let flushes = side.and_then(|side| counters.get(&format!("{side}_cqe_flush_error")));
    counters[name].saturating_sub(flushes.copied().unwrap_or(0))
}

impl Reading {
    pub fn take() -> io::Result<Self> {
        let read = |(adapter, port): (String, u8)| {
            let counters = sysfs::counters(&adapter, port);
            ((adapter, port), counters)
        };
        Ok(Self {
            nics: all_nics()?,
            at: Instant::now(),
            ports: sysfs::ports().into_iter().map(read).collect(),
        })
    }

    pub fn since(&self, earlier: &Self) -> Sample {
        let seconds = (self.at - earlier.at).as_secs_f64();
        // A counter that has been cleared gives no rate.
        let rate = |now: Flow, old: Option<Flow>| {
            now.zip(old.unwrap_or_default(), |now, old| (now - old).max(0.0) / seconds)
        };
        let process = |nic: &Nic| {
            let old = earlier.nics.iter().find(|old| old.id == nic.id);
            let qp = |qp: &Qp| {
                let (total, old) = (
                    Flow::of_qp(qp),
                    old.and_then(|old| old.qp(qp.number)).filter(|old| old.serial == qp.serial),
                );
                let (transport, state) = (qp.transport.to_string(), qp.state.to_string());
                QpRates {
                    qp: qp.number.0,
                    device: nic.device_of(qp).to_owned(),
                    transport,
                    state,
                    per_second: rate(total, old.map(Flow::of_qp)),
                    total,
                }
            };
            let queue_pairs = nic.qps.iter().map(qp).collect();
            let per_second = rate(Flow::of_nic(nic), old.map(Flow::of_nic));
            let injected = nic
                .devices
                .iter()
                .filter_map(|device| {
                    Some(format!("{} {}", device.name, injection::describe(device)?))
                })
                .collect();
            ProcessRates { pid: nic.pid, name: nic.name.clone(), injected, per_second, queue_pairs }
        };
        let port = |(key, counters): &((String, u8), _)| {
            let (total, old) =
                (Flow::of_port(counters), earlier.ports.iter().find(|old| old.0 == *key));
            let per_second = rate(total, Some(old.map_or(total, |old| Flow::of_port(&old.1))));
            PortRates { device: key.0.clone(), port: key.1, per_second, total }
        };
        Sample {
            seconds,
            processes: self.nics.iter().map(process).collect(),
            ports: self.ports.iter().map(port).collect(),
        }
    }
}

impl Sample {
    /// Whether any error occurred during the sample.
    pub fn has_errors(&self) -> bool {
        let processes = self.processes.iter().map(|process| process.per_second);
        processes.chain(self.ports.iter().map(|port| port.per_second)).any(|flow| flow.errors > 0.0)
    }
}

/// The packet counters of the soft NIC's device `index` in all running processes, added up. The first device also
/// has the packets that belong to no device.
pub fn soft_counters(index: usize) -> io::Result<BTreeMap<String, u64>> {
    let mut sums: BTreeMap<_, _> =
        ferroce_soft_nic::inspect::COUNTERS.iter().map(|name| (name.to_string(), 0u64)).collect();
    for nic in all_nics()? {
        for (place, (name, total)) in nic.packets.iter().enumerate() {
            let of = |device: &ferroce_soft_nic::inspect::Device| device.packets[place].1;
            let count = match index {
                0 => nic.devices.iter().skip(1).map(of).fold(*total, u64::saturating_sub),
                _ => nic.devices.get(index).map_or(0, of),
            };
            sums.entry((*name).to_owned()).and_modify(|sum| *sum = sum.saturating_add(count));
        }
    }
    Ok(sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(counters: &[(&str, u64)]) -> [f64; 6] {
        let flow = Flow::of_port(
            &counters.iter().map(|(name, value)| (name.to_string(), *value)).collect(),
        );
        [
            flow.messages_out,
            flow.bytes_out,
            flow.messages_in,
            flow.bytes_in,
            flow.retransmissions,
            flow.errors,
        ]
    }

    #[test]
    fn counters_are_understood_by_the_words_in_their_names() {
        let mlx5 = [
            ("port_xmit_data", 1000),
            ("port_rcv_data", 500),
            ("port_xmit_packets", 40),
            ("port_rcv_packets", 20),
            ("multicast_xmit_packets", 3),
            ("port_xmit_wait", 9999),
            ("symbol_error", 2),
            ("link_downed", 1),
            ("packet_seq_err", 5),
            ("local_ack_timeout_err", 6),
            ("rx_read_requests", 77),
            ("port_xmit_discards", 4),
        ];
        assert_eq!(flow(&mlx5), [40.0, 4000.0, 20.0, 2000.0, 11.0, 7.0]);
        let rxe = [
            ("sent_pkts", 9),
            ("rcvd_pkts", 8),
            ("completer_retry_err", 2),
            ("retry_exceeded_err", 1),
            ("rdma_sends", 99),
        ];
        assert_eq!(flow(&rxe), [9.0, 0.0, 8.0, 0.0, 2.0, 1.0]);
    }

    #[test]
    fn irdma_has_its_ip_versions_added_and_multicast_counted_once() {
        let irdma = [
            ("ip4OutPkts", 40),
            ("ip6OutPkts", 2),
            ("ip4OutOctets", 4000),
            ("ip6OutOctets", 200),
            ("ip4InPkts", 30),
            ("ip6InPkts", 1),
            ("ip4InOctets", 3000),
            ("ip6InOctets", 100),
            ("ip4OutMcastPkts", 5),
            ("ip4OutMcastOctets", 500),
            ("ip6InMcastPkts", 1),
            ("ip6InMcastOctets", 100),
            ("TxUDP", 42),
            ("RxUDP", 31),
        ];
        assert_eq!(flow(&irdma), [42.0, 4200.0, 31.0, 3100.0, 0.0, 0.0]);
    }

    #[test]
    fn bnxt_re_has_its_totals_chosen_over_their_parts() {
        let bnxt_re = [
            ("tx_pkts", 40),
            ("tx_bytes", 4000),
            ("rx_pkts", 30),
            ("rx_bytes", 3000),
            ("tx_roce_only_pkts", 38),
            ("tx_roce_only_bytes", 3800),
            ("rx_roce_good_pkts", 29),
            ("rx_roce_good_bytes", 2900),
            ("tx_cnp_pkts", 2),
            ("rx_ecn_marked_pkts", 3),
        ];
        assert_eq!(flow(&bnxt_re), [40.0, 4000.0, 30.0, 3000.0, 0.0, 0.0]);
    }

    #[test]
    fn hfi1_has_its_bytes_from_words_and_not_from_flits() {
        let hfi1 = [
            ("port_xmit_packets", 40),
            ("port_rcv_packets", 30),
            ("port_xmit_data", 520),
            ("port_rcv_data", 390),
            ("TxPkt", 40),
            ("RxPkt", 30),
            ("TxWords", 1000),
            ("RxWords", 750),
            ("TxPktVL0", 39),
            ("TxFlitVL0", 510),
            ("LoopPkts", 99),
        ];
        assert_eq!(flow(&hfi1), [40.0, 4000.0, 30.0, 3000.0, 0.0, 0.0]);
    }

    #[test]
    fn mlx5_has_its_flushes_taken_out_of_its_failed_completions() {
        let errors = |requests, responses| {
            flow(&[
                ("req_cqe_error", requests),
                ("req_cqe_flush_error", 10),
                ("resp_cqe_error", responses),
                ("resp_cqe_flush_error", 500),
            ])[5]
        };
        assert_eq!([errors(10, 500), errors(11, 502), errors(11, 0)], [0.0, 3.0, 1.0]);
    }

    /// Each counter, alone, must give these retransmissions and errors, and no traffic.
    fn each_gives([retransmissions, errors]: [f64; 2], families: &[(&str, &str)]) {
        for (driver, names) in families {
            for name in names.split_whitespace() {
                let expected = [0.0, 0.0, 0.0, 0.0, retransmissions, errors];
                assert_eq!(flow(&[(name, 1)]), expected, "{name} of {driver}");
            }
        }
    }

    #[test]
    fn gauges_and_what_rises_in_healthy_use_are_not_counted() {
        let mlx5 = "req_cqe_flush_error resp_cqe_flush_error out_of_buffer out_of_sequence
            duplicate_request np_cnp_sent np_ecn_marked_roce_packets rp_cnp_handled
            roce_slow_restart port_xmit_wait VL15_dropped port_rcv_switch_relay_errors";
        let bnxt_re = "active_qps watermark_qps db_fifo_register pacing_alerts recoverable_errors
            rx_out_of_buffer oos_drop_count dup_req";
        let irdma = "cnpSent cnpHandled cnpIgnored RxECNMrkd iwRdmaInv iwInRdmaWrites tcpInSegs";
        let hfi1 = "RnrNak TxWait TxFlowStall DmaWait RcCrWait RcDelayComp RcAcks RcQacks";
        let rxe = "ack_deferred send_rnr_err duplicate_request";
        each_gives(
            [0.0, 0.0],
            &[("mlx5", mlx5), ("bnxt_re", bnxt_re), ("irdma", irdma), ("hfi1", hfi1), ("rxe", rxe)],
        );
    }

    #[test]
    fn retransmissions_are_not_errors() {
        let families = [
            (
                "mlx5",
                "rnr_nak_retry_err implied_nak_seq_err local_ack_timeout_err roce_adp_retrans",
            ),
            ("bnxt_re", "rnr_naks_rcvd seq_err_naks_rcvd to_retransmits"),
            ("irdma", "tcpRetransSegs RetransSegs"),
            ("hfi1", "RcResend RcTimeOut"),
            ("rxe", "rcvd_rnr_err rcvd_seq_err"),
        ];
        each_gives([1.0, 0.0], &families);
    }

    #[test]
    fn failures_are_errors_whatever_their_driver_calls_them() {
        let mlx5 = "req_remote_invalid_request req_remote_access_errors resp_local_length_error
            port_rcv_errors link_error_recovery";
        let bnxt_re = "max_retry_exceeded unrecoverable_err res_exceed_max res_exceeds_wqe
            res_length_mismatch res_rx_invalid_rkey res_tx_no_perm res_irrq_oflow res_unsup_opcode
            res_unaligned_atomic rx_roce_discards tx_roce_errors";
        let irdma = "ip4InDiscards ip6InTruncatedPkts ip4OutNoRoutes rxVlanErrors tcpInProtoErrors";
        let hfi1 = "TxUnVLErr TxInvalLen TxUnderrun TxDropped PktDrop link_downed";
        let rxe = "retry_rnr_exceeded_err send_err";
        each_gives(
            [0.0, 1.0],
            &[("mlx5", mlx5), ("bnxt_re", bnxt_re), ("irdma", irdma), ("hfi1", hfi1), ("rxe", rxe)],
        );
    }
}
