//! The counters in Prometheus's text format.

use crate::screen::plain;
use ferroce_diagnostics::traffic::{Nic, Qp, Reading};
use std::io::{self, Write};

type Metric = (&'static str, &'static str, fn(&Qp) -> u64);

const OF_QUEUE_PAIRS: [Metric; 8] = [
    ("requests", "Requests of the send queue that have succeeded", |qp| qp.totals.requests),
    ("request_bytes", "Bytes moved by requests of the send queue that have succeeded", |qp| {
        qp.totals.request_bytes
    }),
    ("receives", "Receives that have succeeded", |qp| qp.totals.receives),
    ("receive_bytes", "Bytes taken by receives that have succeeded", |qp| qp.totals.receive_bytes),
    ("errors", "Requests and receives that have failed, not counting flushes", |qp| {
        qp.totals.errors
    }),
    ("dropped", "Unreliable messages that were not delivered", |qp| {
        qp.sends.dropped.wrapping_add(qp.receives.dropped)
    }),
    ("rnr_waits", "Times that the peer had no receive", |qp| qp.sends.rnr_waits),
    ("retransmissions", "Packets that were sent again", |qp| qp.totals.retransmitted),
];

fn quoted(text: &str) -> String {
    format!("\"{}\"", plain(text).replace('\\', "\\\\").replace('"', "\\\""))
}

/// Writes one metric family. Each item of `series` has the labels and the value.
fn family(
    out: &mut impl Write,
    name: &str,
    help: &str,
    mut series: impl Iterator<Item = (String, u64)>,
) -> io::Result<()> {
    writeln!(out, "# HELP ferroce_{name}_total {help}.\n# TYPE ferroce_{name}_total counter")?;
    series.try_for_each(|(labels, value)| writeln!(out, "ferroce_{name}_total{{{labels}}} {value}"))
}

pub(super) fn write(out: &mut impl Write, reading: &Reading) -> io::Result<()> {
    let process = |nic: &Nic| format!("pid=\"{}\",process={}", nic.pid, quoted(&nic.name));
    for (name, help, value) in OF_QUEUE_PAIRS {
        let qps = reading.nics.iter().flat_map(|nic| nic.qps.iter().map(move |qp| (nic, qp)));
        let series = qps.map(|(nic, qp)| {
            (
                format!("{},qp=\"{}\",transport=\"{}\"", process(nic), qp.number, qp.transport),
                value(qp),
            )
        });
        family(out, &format!("qp_{name}"), help, series)?;
    }
    // A process may have two soft NICs. Add them up, since a series must not appear twice.
    let of_process = |nics: &[Nic]| {
        let sum = |index: usize| {
            nics.iter().fold(0, |sum: u64, nic| sum.wrapping_add(nic.packets[index].1))
        };
        let counters = nics[0].packets.iter().enumerate();
        Vec::from_iter(counters.map(|(index, (name, _))| {
            (format!("{},counter=\"{name}\"", process(&nics[0])), sum(index))
        }))
    };
    let packets = reading.nics.chunk_by(|a, b| a.pid == b.pid).flat_map(of_process);
    family(out, "process_packets", "The packet counters of a process's soft NIC", packets)?;
    let ports = reading.ports.iter().flat_map(|((device, port), counters)| {
        counters.iter().map(move |(name, value)| {
            (format!("device={},port=\"{port}\",counter={}", quoted(device), quoted(name)), *value)
        })
    });
    family(out, "port_counter", "An adapter's own counters, by its driver's names", ports)
}
