//! What is compared with what, and the targets.

use crate::contenders::Contender::{
    self, Across, Fabric, Ferroce, Floor, Libfabric, Memcpy, Mpi, Perftest, Sandboxed, Scale, Ucx,
    UcxTcp, Watched,
};
use crate::contenders::Unit::{self, Bandwidth, Bytes, Latency, Rate};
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
    [verbs(), scale(), xdp(), fabric()].into_iter().flatten().collect()
}

fn verbs() -> Vec<Row> {
    let line = |target| ("a cache line", Floor(floors::cache_line), target);
    let raw = |name, test: &str, target| {
        (name, Ucx(format!("-x posix -d memory -s 8 -t {test}").leak()), target)
    };
    let raw_am_lat = raw("UCX's raw `am_lat`", "am_lat -n 2000000", AtMost(1.0));
    let raw_put_bw = raw("UCX's raw `put_bw`", "put_bw -n 20000000", AtLeast(1.0));
    let raw_am_bw = raw("UCX's raw `am_bw`", "am_bw -n 7000000", AtLeast(1.0));
    let heap_sends = |name, bytes: &'static str, count: u32, target| {
        let tag_bw =
            ("UCX `tag_bw`", Ucx(format!("-t tag_bw -s {bytes} -n {count} -w 200").leak()), target);
        let ours = Ferroce(format!("send-bw -s {bytes} --memory heap").leak());
        row(name, Bandwidth, ours, &[tag_bw, ("libfabric shm", Libfabric(bytes), target)])
    };
    let memcpy = ("memcpy", Memcpy(1 << 20), AtLeast(0.95));
    let process_vm = ("`process_vm_writev`", Floor(floors::process_vm), AtLeast(0.9));
    let ring = ("a bare two-copy ring", Floor(floors::two_copy_ring), AtLeast(0.9));
    let put_lat = ("UCX `ucp_put_lat`", Ucx("-t ucp_put_lat -s 8 -n 2000000"), AtMost(1.0));
    let am_lat = ("UCX `ucp_am_lat`", Ucx("-t ucp_am_lat -s 8 -n 1500000"), AtMost(1.0));
    let put_bw = |target| ("UCX `ucp_put_bw`", Ucx("-t ucp_put_bw -s 8 -n 10000000"), target);
    let tag_bw = |target| ("UCX `tag_bw`", Ucx("-t tag_bw -s 8 -n 5000000"), target);
    let ping_pong = ("raw UDP", Floor(floors::udp_latency), AtMost(1.25));
    let over_tcp =
        ("UCX `ucp_put_bw` over TCP", UcxTcp("-t ucp_put_bw -s 8 -n 80000"), AtLeast(10.0));
    let with_gso = ("raw UDP with GSO", Floor(floors::udp_bulk::<false>), AtLeast(0.8));
    let with_crc = ("the same with a CRC", Floor(floors::udp_bulk::<true>), Target::None);
    let lossless = Ferroce("write-bw -s 1M --link udp");
    vec![
        row(
            "8 B write latency",
            Latency,
            Ferroce("write-lat -s 8"),
            &[line(AtMost(1.15)), put_lat],
        ),
        row(
            "8 B send latency",
            Latency,
            Ferroce("send-lat -s 8"),
            &[am_lat, raw_am_lat, line(Target::None)],
        ),
        row("8 B write rate", Rate, Ferroce("write-bw -s 8"), &[put_bw(AtLeast(1.0)), raw_put_bw]),
        row(
            "8 B write rate, unbatched",
            Rate,
            Ferroce("write-bw -s 8 -l 1"),
            &[put_bw(Target::None)],
        ),
        row("8 B send rate", Rate, Ferroce("send-bw -s 8"), &[tag_bw(AtLeast(1.0)), raw_am_bw]),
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
        heap_sends("64 KiB send, heap", "65536", 40_000, AtLeast(1.0)),
        heap_sends("1 MiB send, heap", "1048576", 3000, AtLeast(1.5)),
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
        row("udp: 1 MiB write", Bandwidth, lossless, &[with_gso, with_crc]),
        row(
            "udp: 1 MiB write, 1% loss",
            Bandwidth,
            Ferroce("write-bw -s 1M --loss 1%"),
            &[("no loss", lossless, AtLeast(0.5))],
        ),
    ]
}

fn scale() -> Vec<Row> {
    let one = [("with one", Scale("latency"), AtMost(1.2))];
    vec![
        row("scale: latency with 10,000 idle QPs", Latency, Scale("latency --qps 10001"), &one),
        row(
            "scale: latency with 100,000 regions",
            Latency,
            Scale("latency --regions 100000"),
            &one,
        ),
        row(
            "scale: an idle QP, resident",
            Bytes,
            Scale("resident --qps 10000"),
            &[
                ("the budget", Floor(|| 16384.0), AtMost(1.0)),
                ("after a message each way", Scale("used --qps 10000"), Target::None),
            ],
        ),
        row(
            "scale: connecting 1,000 QPs",
            Latency,
            Scale("connect --qps 1000"),
            &[("100 QPs", Scale("connect --qps 100"), AtMost(12.0))],
        ),
    ]
}

fn xdp() -> Vec<Row> {
    let (bare, latency, rate) = ("a bare AF_XDP loop", "send-lat -s 8", "send-bw -s 8 -l 1");
    vec![
        row(
            "xdp: 8 B send latency",
            Latency,
            Across("xdp", latency),
            &[
                ("udp", Across("udp", latency), AtMost(0.769)),
                (bare, Floor(floors::xdp_latency), AtMost(1.2)),
            ],
        ),
        row(
            "xdp: 8 B send rate, unbatched",
            Rate,
            Across("xdp", rate),
            &[
                ("udp", Across("udp", rate), AtLeast(1.3)),
                (bare, Floor(floors::xdp_rate), AtLeast(0.834)),
            ],
        ),
        row(
            "xdp: 1 MiB write",
            Bandwidth,
            Across("xdp", "write-bw -s 1M"),
            &[("udp", Across("udp", "write-bw -s 1M"), Target::None)],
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
