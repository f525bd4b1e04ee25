//! What is compared with what, and the targets.

use crate::contenders::Contender::{self, Ferroce, Floor, Perftest, Sandboxed, Ucx, UcxTcp};
use crate::contenders::Unit::{self, Bandwidth, Latency, Rate};
use crate::floors;

#[derive(Clone, Copy)]
pub(crate) enum Target {
    None,
    AtMost(f64),
    AtLeast(f64),
}

pub(crate) struct Row {
    pub(crate) name: &'static str,
    pub(crate) unit: Unit,
    pub(crate) ours: Contender,
    pub(crate) rivals: Vec<(&'static str, Contender, Target)>,
}

pub(crate) fn all() -> Vec<Row> {
    use Target::{AtLeast, AtMost};
    let row = |name, unit, ours, rivals: &[_]| Row { name, unit, ours, rivals: rivals.to_vec() };
    let line = ("a cache line", Floor(floors::cache_line), Target::None);
    let memcpy = ("memcpy", Floor(floors::memcpy), AtLeast(0.9));
    let process_vm = ("`process_vm_writev`", Floor(floors::process_vm), AtLeast(0.9));
    let ring = ("a bare two-copy ring", Floor(floors::two_copy_ring), AtLeast(0.9));
    let put_lat = ("UCX `ucp_put_lat`", Ucx("-t ucp_put_lat -s 8 -n 2000000"), AtMost(1.0));
    let am_lat = ("UCX `ucp_am_lat`", Ucx("-t ucp_am_lat -s 8 -n 1500000"), AtMost(1.0));
    let put_bw = |target| ("UCX `ucp_put_bw`", Ucx("-t ucp_put_bw -s 8 -n 10000000"), target);
    let tag_bw = |target| ("UCX `tag_bw`", Ucx("-t tag_bw -s 8 -n 5000000"), target);
    let ping_pong = ("raw UDP", Floor(floors::udp_latency), AtMost(1.25));
    let over_tcp =
        ("UCX `ucp_put_bw` over TCP", UcxTcp("-t ucp_put_bw -s 8 -n 80000"), AtLeast(10.0));
    let with_gso = ("raw UDP with GSO", Floor(floors::udp_bulk), AtLeast(0.8));
    let lossless = Ferroce("write-bw -s 1M --link udp");
    vec![
        row("8 B write latency", Latency, Ferroce("write-lat -s 8"), &[put_lat, line]),
        row("8 B send latency", Latency, Ferroce("send-lat -s 8"), &[am_lat, line]),
        row("8 B write rate", Rate, Ferroce("write-bw -s 8"), &[put_bw(AtLeast(1.0))]),
        row(
            "8 B write rate, unbatched",
            Rate,
            Ferroce("write-bw -s 8 -l 1"),
            &[put_bw(Target::None)],
        ),
        row("8 B send rate", Rate, Ferroce("send-bw -s 8"), &[tag_bw(AtLeast(1.0))]),
        row(
            "8 B send rate, unbatched",
            Rate,
            Ferroce("send-bw -s 8 -l 1"),
            &[tag_bw(Target::None)],
        ),
        row("1 MiB write", Bandwidth, Ferroce("write-bw -s 1M"), &[memcpy]),
        row("1 MiB read", Bandwidth, Ferroce("read-bw -s 1M"), &[memcpy]),
        row("1 MiB write, heap", Bandwidth, Ferroce("write-bw -s 1M --memory heap"), &[process_vm]),
        row("1 MiB read, heap", Bandwidth, Ferroce("read-bw -s 1M --memory heap"), &[process_vm]),
        row(
            "1 MiB write, heap, call forbidden",
            Bandwidth,
            Sandboxed("write-bw -s 1M --memory heap"),
            &[ring],
        ),
        row(
            "1 MiB read, heap, call forbidden",
            Bandwidth,
            Sandboxed("read-bw -s 1M --memory heap"),
            &[ring],
        ),
        row(
            "1 MiB send, heap, call forbidden",
            Bandwidth,
            Sandboxed("send-bw -s 1M --memory heap"),
            &[ring],
        ),
        row(
            "`ib_send_lat` at 8 B",
            Latency,
            Perftest("ib_send_lat -s 8 -n 500000"),
            &[("`ferroce bench send-lat`", Ferroce("send-lat -s 8"), AtMost(1.5))],
        ),
        row("udp: 8 B send latency", Latency, Ferroce("send-lat -s 8 --link udp"), &[ping_pong]),
        row("udp: 8 B write rate", Rate, Ferroce("write-bw -s 8 --link udp"), &[over_tcp]),
        row("udp: 1 MiB write", Bandwidth, lossless, &[with_gso]),
        row(
            "udp: 1 MiB write, 1% loss",
            Bandwidth,
            Ferroce("write-bw -s 1M --loss 1%"),
            &[("no loss", lossless, AtLeast(0.5))],
        ),
    ]
}
