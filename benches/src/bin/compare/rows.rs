//! What is compared with what, and the targets.
//!
//! A peer gets the same work as Ferroce: one message for each call, the same number in flight, and
//! the same kind of memory. A row's name states any difference that remains.

use crate::contenders::Contender::{
    self, Across, CheckedPerftest, Fabric, Ferroce, Floor, Memcpy, Mpi, Perftest, PerftestPairs,
    Routed, Sandboxed, Scale, Ucx, UcxTcp, Watched,
};
use crate::contenders::Unit::{self, Bandwidth, Bytes, Factor, Latency, Rate};
use crate::floors;
use crate::routed::{Flow, Route};
use ferroce_benches::Target::{self, AtLeast, AtMost};
use std::time::Duration;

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

/// The arguments that make a stream of `ferroce bench` comparable with a [`ucx_stream`].
pub(crate) fn one_by_one(arguments: &str) -> &'static str {
    format!("{arguments} -l 1 -t {DEPTH}").leak()
}

/// The arguments for a stream of `ucx_perftest`, which makes one call for each message.
pub(crate) fn ucx_stream(arguments: &str) -> &'static str {
    format!("{arguments} -O {DEPTH}").leak()
}

/// The messages in flight in a stream that is compared with UCX's.
const DEPTH: usize = 64;

const MIB: usize = 1 << 20;

/// The headings are those of `docs/reference/performance.md`.
pub(crate) fn sections() -> [(&'static str, Vec<Row>); 7] {
    [
        ("The program's own memory", own_memory()),
        ("Library memory", library_memory()),
        ("Under the checker", checked()),
        ("At scale", scale()),
        ("Packets", udp().into_iter().chain(xdp()).collect()),
        ("Between hosts", routed()),
        ("The fabric", fabric()),
    ]
}

/// No peer posts lists, so a batch is compared only with Ferroce's own single posts.
fn batched(name: &'static str, arguments: &'static str) -> Row {
    let single = ("Ferroce, one by one", Ferroce(one_by_one(arguments)), Target::None);
    row(name, Rate, Ferroce(arguments), &[single])
}

fn own_memory() -> Vec<Row> {
    let tag_bw = |target| ("UCX `tag_bw`", Ucx(ucx_stream("-t tag_bw -s 8 -n 5000000")), target);
    let perftest = |name, unit, arguments, call, floor, times| {
        row(name, unit, Perftest(arguments), &[(call, Floor(floor), AtLeast(times))])
    };
    let (writev, readv) = ("`process_vm_writev`", "`process_vm_readv`");
    let small = |name, arguments, call, floor| {
        let mut row = perftest(name, Rate, arguments, call, floor, 8.0);
        row.rivals.push(tag_bw(Target::None));
        row
    };
    let sends = |name, bytes: u32, count: u32| {
        let theirs = Ucx(ucx_stream(&format!("-t tag_bw -s {bytes} -n {count} -w 200")));
        let ours = Perftest(format!("ib_send_bw -s {bytes} -n {count}").leak());
        row(name, Bandwidth, ours, &[("UCX `tag_bw`, one core copies", theirs, AtLeast(1.0))])
    };
    let crowded = |name, unit, arguments| {
        let without = ("without streams", PerftestPairs("stream", arguments), AtLeast(0.95));
        row(name, unit, PerftestPairs("", arguments), &[without])
    };
    let ring = ("a bare ring", Floor(floors::two_copy_ring), AtLeast(0.9));
    vec![
        small("`ib_write_bw` at 8 B", "ib_write_bw -s 8 -n 2000000", writev, floors::calls::<true>),
        small("`ib_read_bw` at 8 B", "ib_read_bw -s 8 -n 2000000", readv, floors::calls::<false>),
        row(
            "`ib_send_bw` at 8 B",
            Rate,
            Perftest("ib_send_bw -s 8 -n 2000000"),
            &[tag_bw(AtLeast(0.3))],
        ),
        perftest(
            "`ib_write_bw` at 4 KiB",
            Bandwidth,
            "ib_write_bw -s 4096 -n 600000",
            writev,
            floors::process_vm::<true, 4096>,
            2.5,
        ),
        perftest(
            "`ib_read_bw` at 4 KiB",
            Bandwidth,
            "ib_read_bw -s 4096 -n 600000",
            readv,
            floors::process_vm::<false, 4096>,
            2.5,
        ),
        perftest(
            "`ib_write_bw` at 1 MiB",
            Bandwidth,
            "ib_write_bw -s 1048576 -n 5000",
            writev,
            floors::process_vm::<true, MIB>,
            1.3,
        ),
        perftest(
            "`ib_read_bw` at 1 MiB",
            Bandwidth,
            "ib_read_bw -s 1048576 -n 5000",
            readv,
            floors::process_vm::<false, MIB>,
            1.3,
        ),
        sends("`ib_send_bw` at 1 MiB", 1 << 20, 3000),
        row(
            "`ib_send_lat` at 8 B",
            Latency,
            Perftest("ib_send_lat -s 8 -n 500000"),
            &[("UCX `ucp_am_lat`", Ucx("-t ucp_am_lat -s 8 -n 1500000"), Target::None)],
        ),
        crowded("two pairs of `ib_write_bw` at 8 B", Rate, "ib_write_bw -s 8 -D 2"),
        crowded("two pairs of `ib_write_bw` at 1 MiB", Bandwidth, "ib_write_bw -s 1048576 -D 2"),
        row(
            "8 B write rate, call forbidden",
            Rate,
            Sandboxed(one_by_one("write-bw -s 8")),
            &[tag_bw(Target::None)],
        ),
        row("1 MiB write, call forbidden", Bandwidth, Sandboxed("write-bw -s 1M"), &[ring]),
    ]
}

fn library_memory() -> Vec<Row> {
    let line = ("a cache line", Floor(floors::cache_line), Target::None);
    let raw = |name, test: &str| {
        (name, Ucx(format!("-x posix -d memory -s 8 -t {test}").leak()), Target::None)
    };
    let put_bw =
        |target| ("UCX `ucp_put_bw`", Ucx(ucx_stream("-t ucp_put_bw -s 8 -n 10000000")), target);
    let tag_bw = |target| ("UCX `tag_bw`", Ucx(ucx_stream("-t tag_bw -s 8 -n 5000000")), target);
    let singly = |name, arguments, rival| row(name, Rate, Ferroce(one_by_one(arguments)), &[rival]);
    let memcpy = [("memcpy", Memcpy(MIB), AtLeast(0.95))];
    vec![
        row(
            "8 B write latency",
            Latency,
            Ferroce("write-lat -s 8"),
            &[("UCX `ucp_put_lat`", Ucx("-t ucp_put_lat -s 8 -n 2000000"), AtMost(1.0)), line],
        ),
        row(
            "8 B send latency",
            Latency,
            Ferroce("send-lat -s 8"),
            &[
                ("UCX `ucp_am_lat`", Ucx("-t ucp_am_lat -s 8 -n 1500000"), AtMost(1.0)),
                raw("UCX's raw `am_lat`", "am_lat -n 2000000"),
            ],
        ),
        singly(
            "8 B writes, one by one, 1 in 32 signaled",
            "write-bw -s 8 -Q 32",
            put_bw(AtLeast(1.0)),
        ),
        singly(
            "8 B sends, one by one, 1 in 32 signaled",
            "send-bw -s 8 -Q 32",
            tag_bw(AtLeast(1.0)),
        ),
        singly("8 B writes, one by one, all signaled", "write-bw -s 8", put_bw(Target::None)),
        singly("8 B sends, one by one, all signaled", "send-bw -s 8", tag_bw(Target::None)),
        row(
            "8 B writes, in batches of 32",
            Rate,
            Ferroce("write-bw -s 8"),
            &[raw("UCX's raw `put_bw`, one by one", "put_bw -n 20000000")],
        ),
        row(
            "8 B sends, in batches of 32",
            Rate,
            Ferroce("send-bw -s 8"),
            &[raw("UCX's raw `am_bw`, one by one", "am_bw -n 7000000")],
        ),
        row("1 MiB write", Bandwidth, Ferroce("write-bw -s 1M"), &memcpy),
        row("1 MiB read", Bandwidth, Ferroce("read-bw -s 1M"), &memcpy),
        row(
            "8 B send latency, watched",
            Latency,
            Watched("send-lat -s 8"),
            &[("unwatched", Ferroce("send-lat -s 8"), AtMost(1.05))],
        ),
        row(
            "8 B send latency, both on one core",
            Latency,
            Ferroce("send-lat -s 8 --cpus 0,0"),
            &[("on two cores", Ferroce("send-lat -s 8"), Target::None)],
        ),
    ]
}

fn checked() -> Vec<Row> {
    let both = |name, unit, arguments, target| {
        row(
            name,
            unit,
            CheckedPerftest(arguments),
            &[("without `--check`", Perftest(arguments), target)],
        )
    };
    vec![
        both("`ib_write_bw` at 64 KiB", Bandwidth, "ib_write_bw -n 20000", AtLeast(0.2)),
        both("`ib_read_bw` at 64 KiB", Bandwidth, "ib_read_bw -n 20000", AtLeast(0.2)),
        both("`ib_send_bw` at 64 KiB", Bandwidth, "ib_send_bw -n 20000", AtLeast(0.2)),
        both("`ib_send_lat` at 8 B, checked", Latency, "ib_send_lat -s 8 -n 5000", Target::None),
    ]
}

fn udp() -> Vec<Row> {
    let ping_pong = ("raw UDP", Floor(floors::udp_latency), AtMost(1.25));
    let over_tcp = UcxTcp(ucx_stream("-t ucp_put_bw -s 8 -n 80000"));
    let with_gso = ("raw UDP with GSO", Floor(floors::udp_bulk::<false>), AtLeast(0.7));
    let with_crc = ("the same with a CRC", Floor(floors::udp_bulk::<true>), Target::None);
    let (small, lossless) = ("write-bw -s 8 --link udp", Ferroce("write-bw -s 1M --link udp"));
    vec![
        row("udp: 8 B send latency", Latency, Ferroce("send-lat -s 8 --link udp"), &[ping_pong]),
        row(
            "udp: 8 B write rate, one by one",
            Rate,
            Ferroce(one_by_one(small)),
            &[("UCX `ucp_put_bw` over TCP", over_tcp, AtLeast(1.0))],
        ),
        batched("udp: 8 B write rate, in batches of 32", small),
        row("udp: 1 MiB write", Bandwidth, lossless, &[with_gso, with_crc]),
        row(
            "udp: 1 MiB write, 1% loss",
            Bandwidth,
            Ferroce("write-bw -s 1M --loss 1%"),
            &[("no loss", lossless, AtLeast(0.5))],
        ),
    ]
}

fn routed() -> Vec<Row> {
    let (open, large) = (Route::default(), "write-bw -s 1M -D 1");
    let narrow = Route { bottleneck: Some(("100mbit", "128k")), ..open };
    // The delay line keeps up with this rate on a core that it shares.
    let long = |milliseconds, queue| Route {
        bottleneck: Some(("300mbit", queue)),
        round_trip: Duration::from_millis(milliseconds),
        loss: 0.0,
    };
    let beside_tcp = |name, route, ours, theirs| {
        let tcp = ("TCP", Routed(route, Flow::Tcp(theirs)), AtLeast(0.8));
        row(name, Bandwidth, Routed(route, Flow::Ferroce(ours)), &[tcp])
    };
    let eight = "write-bw -s 64K -q 8 -t 2 -l 1 -n 64";
    let one = Floor(|| 1.0);
    vec![
        beside_tcp("1 MiB write", open, large, "--time 1"),
        beside_tcp("1 MiB read", open, "read-bw -s 1M -D 1", "--time 1 --reverse"),
        beside_tcp(
            "256 KiB writes on 1,024 QPs",
            open,
            "write-bw -s 256K -q 1024 -t 1 -n 10",
            "--time 1",
        ),
        row(
            "4 KiB write",
            Bandwidth,
            Routed(open, Flow::Ferroce("write-bw -s 4K -t 512 -D 1")),
            &[("1 MiB write", Routed(open, Flow::Ferroce(large)), AtLeast(0.5))],
        ),
        beside_tcp("8 QPs through 100 Mbit/s", narrow, eight, "--time 3"),
        row(
            "the same, bytes sent",
            Factor,
            Routed(narrow, Flow::Overhead(eight)),
            &[("bytes delivered", one, AtMost(1.15))],
        ),
        row(
            "32 QPs beside one TCP flow, their share",
            Factor,
            Routed(narrow, Flow::Share("write-bw -s 64K -q 32 -t 2 -l 1 -n 20")),
            &[("the bottleneck", one, AtMost(0.667))],
        ),
        beside_tcp(
            "300 Mbit/s, 2 ms",
            long(2, "256k"),
            "write-bw -s 1M -t 16 -l 1 -n 100",
            "--time 3",
        ),
        beside_tcp(
            "300 Mbit/s, 40 ms",
            long(40, "1500k"),
            "write-bw -s 1M -t 16 -l 1 -n 200",
            "--time 5",
        ),
        beside_tcp(
            "300 Mbit/s, 2 ms, 1% loss",
            Route { loss: 0.01, ..long(2, "256k") },
            "write-bw -s 1M -t 16 -l 1 -n 32",
            "--time 4",
        ),
    ]
}

fn scale() -> Vec<Row> {
    let one = [("with one", Scale("latency"), AtMost(1.2))];
    vec![
        row("latency with 10,000 idle QPs", Latency, Scale("latency --qps 10001"), &one),
        row("latency with 100,000 regions", Latency, Scale("latency --regions 100000"), &one),
        row(
            "an idle QP, resident",
            Bytes,
            Scale("resident --qps 10000"),
            &[
                ("the budget", Floor(|| 16384.0), AtMost(1.0)),
                ("after a message each way", Scale("used --qps 10000"), Target::None),
            ],
        ),
        row(
            "connecting 1,000 QPs",
            Latency,
            Scale("connect --qps 1000"),
            &[("100 QPs", Scale("connect --qps 100"), AtMost(12.0))],
        ),
        row(
            "the longest call during a 1 GiB read",
            Latency,
            Scale("longest-call"),
            &[("the whole read", Scale("long-read"), AtMost(0.1))],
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
            "xdp: 8 B send rate, one by one",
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
    let mpi = |name, arguments, target| {
        row(name, Latency, Fabric(arguments), &[("Open MPI", Mpi(arguments), target)])
    };
    vec![
        mpi("8 B put and flush, own memory", "put 8 --slices", AtMost(1.5)),
        mpi("8 B get and flush, own memory", "get 8 --slices", AtMost(1.5)),
        mpi("8 B accumulate and flush, own memory", "accumulate 8 --slices", AtMost(1.5)),
        mpi("8 B ping-pong, own memory", "ping-pong 8 --slices", Target::None),
        mpi("1 MiB put and flush, own memory", "put 1048576 --slices", Target::None),
        mpi("1 MiB get and flush, own memory", "get 1048576 --slices", AtMost(1.05)),
        mpi("1 MiB accumulate and flush, own memory", "accumulate 1048576 --slices", AtMost(1.2)),
        mpi("1 MiB ping-pong, own memory", "ping-pong 1048576 --slices", AtMost(1.0)),
        mpi("1 MiB put and flush, library memory", "put 1048576", Target::None),
        mpi("1 MiB get and flush, library memory", "get 1048576", Target::None),
        mpi("1 MiB accumulate and flush, library memory", "accumulate 1048576", AtMost(1.2)),
        mpi("1 MiB ping-pong, library memory", "ping-pong 1048576", AtMost(1.0)),
        mpi("collective: 8 B allgather, own memory", "allgather 8 --slices", AtMost(1.0)),
        mpi("collective: 8 B all-to-all, own memory", "all-to-all 8 --slices", AtMost(1.0)),
        mpi("collective: 8 B gather, own memory", "gather 8 --slices", AtMost(1.0)),
        mpi("collective: 8 B scatter, own memory", "scatter 8 --slices", AtMost(1.0)),
        mpi("collective: 8 B reduce, own memory", "reduce 8 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB allgather, own memory", "allgather 1048576 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB all-to-all, own memory", "all-to-all 1048576 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB gather, own memory", "gather 1048576 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB scatter, own memory", "scatter 1048576 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB reduce, own memory", "reduce 1048576 --slices", AtMost(1.0)),
        mpi("collective: 1 MiB allgather, library memory", "allgather 1048576", AtMost(1.0)),
        mpi("collective: 1 MiB all-to-all, library memory", "all-to-all 1048576", AtMost(1.0)),
        mpi("collective: 1 MiB gather, library memory", "gather 1048576", AtMost(1.0)),
        mpi("collective: 1 MiB scatter, library memory", "scatter 1048576", AtMost(1.0)),
        row(
            "8 B put rate, two threads on two cores",
            Rate,
            Fabric("puts --threads 2"),
            &[("one thread on one core", Fabric("puts"), AtLeast(1.7))],
        ),
        row(
            "blocking, wake-up",
            Latency,
            Fabric("wake"),
            &[("a bare eventfd", Floor(floors::wake_up), AtMost(2.0))],
        ),
        row(
            "blocking, idle for a second",
            Latency,
            Fabric("idle"),
            &[("a core", Floor(|| 1e9), AtMost(0.01))],
        ),
    ]
}
