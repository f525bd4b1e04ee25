//! What is compared with what, and the targets.

use crate::contenders::Contender::{
    self, Fabric, Ferroce, Floor, Mpi, Perftest, Sandboxed, Ucx, UcxTcp, Watched,
};
use crate::contenders::Unit::{self, Bandwidth, Latency, Rate};
use crate::floors;
use Target::{AtLeast, AtMost};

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

fn row(
    name: &'static str,
    unit: Unit,
    ours: Contender,
    rivals: &[(&'static str, Contender, Target)],
) -> Row {
    Row { name, unit, ours, rivals: rivals.to_vec() }
}

pub(crate) fn all() -> Vec<Row> {
    verbs().into_iter().chain(fabric()).collect()
}

fn verbs() -> Vec<Row> {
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
        row(
            "8 B send latency, watched",
            Latency,
            Watched("send-lat -s 8"),
            &[("unwatched", Ferroce("send-lat -s 8"), AtMost(1.05))],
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

fn fabric() -> Vec<Row> {
    let mpi = |name, ours, theirs| {
        row(name, Latency, Fabric(ours), &[("Open MPI", Mpi("rdma", theirs), AtMost(1.0))])
    };
    let sum = |name, both, shared| {
        let messages = ("Open MPI, `osc pt2pt`", Mpi("pt2pt", both), AtMost(1.0));
        row(name, Latency, Fabric(both), &[messages, ("`osc sm`", Mpi("sm", shared), Target::None)])
    };
    let write = ("a verbs write and its completion", Fabric("write"), Target::None);
    let one_way = ("verbs write latency", Ferroce("write-lat -s 8"), AtMost(1.25));
    let writes = ("verbs writes, unbatched", Ferroce("write-bw -s 8 -l 1"), AtLeast(0.8));
    vec![
        mpi("fabric: 8 B put and flush", "put 8 --slices", "put 8"),
        mpi("fabric: 8 B get and flush", "get 8 --slices", "get 8"),
        mpi("fabric: 8 B ping-pong", "ping-pong 8 --slices", "ping-pong 8"),
        mpi("fabric: 1 MiB put and flush", "put 1048576", "put 1048576"),
        mpi("fabric: 1 MiB get and flush", "get 1048576", "get 1048576"),
        mpi("fabric: 1 MiB ping-pong", "ping-pong 1048576", "ping-pong 1048576"),
        mpi("fabric: 1 MiB put and flush, slices", "put 1048576 --slices", "put 1048576"),
        mpi("fabric: 1 MiB get and flush, slices", "get 1048576 --slices", "get 1048576"),
        mpi("fabric: 1 MiB ping-pong, slices", "ping-pong 1048576 --slices", "ping-pong 1048576"),
        sum("fabric: 8 B accumulate and flush", "accumulate 8", "accumulate 8 allocate"),
        sum(
            "fabric: 1 MiB accumulate and flush",
            "accumulate 1048576",
            "accumulate 1048576 allocate",
        ),
        row("fabric: cost of an 8 B put and flush", Latency, Fabric("put 8 --slices"), &[write]),
        row("fabric: 8 B put latency", Latency, Fabric("put-ping-pong"), &[one_way]),
        row("fabric: 8 B put rate", Rate, Fabric("puts"), &[writes]),
        row(
            "fabric: 8 B put rate, two threads",
            Rate,
            Fabric("puts --threads 2"),
            &[("one thread", Fabric("puts"), AtLeast(1.7))],
        ),
        row(
            "fabric: blocking, wake-up",
            Latency,
            Fabric("wake"),
            &[("a bare eventfd", Floor(floors::wake_up), AtMost(2.0))],
        ),
        row(
            "fabric: blocking, idle for a second",
            Latency,
            Fabric("idle"),
            &[("a core", Floor(|| 1e9), AtMost(0.01))],
        ),
    ]
}
