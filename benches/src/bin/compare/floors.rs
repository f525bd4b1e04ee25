//! The floors: what the machine can do with no protocol at all.

use crate::hosts::{self, ADDRESSES};
use crossbeam_utils::CachePadded;
use ferroce_benches::{NAP, WAKES, median, monotonic_ns, pin, time, with_warm_up};
use ferroce_driver::copy::memmove;
use ferroce_driver::{CacheBypass, Shortcuts};
use ferroce_soft_nic::Rings;
use memmap2::{MmapMut, MmapRaw};
use nix::sys::eventfd::EventFd;
use nix::sys::socket::{setsockopt, sockopt};
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use std::hint::black_box;
use std::io::{IoSlice, IoSliceMut};
use std::net::UdpSocket;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::thread;

const MESSAGE: usize = 1 << 20;

/// Runs `first` on CPU 0 and `second` on CPU 1, at the same time.
fn pinned(first: impl FnOnce() -> f64 + Send, second: impl FnOnce() + Send) -> f64 {
    thread::scope(|scope| {
        scope.spawn(|| (pin(1), second()));
        scope.spawn(|| (pin(0), first()).1).join().expect("it does not panic")
    })
}

fn pages(length: usize) -> MmapMut {
    let mut pages = MmapMut::map_anon(length).expect("there is memory");
    pages.fill(1);
    pages
}

/// Nanoseconds for a store on one core to be seen on the other.
pub(crate) fn cache_line() -> f64 {
    const TRIPS: usize = 1_000_000;
    let [ping, pong] = [(); 2].map(|()| CachePadded::new(AtomicUsize::new(0)));
    let client = |trip| {
        ping.store(trip + 1, Release);
        while pong.load(Acquire) <= trip {}
    };
    let server = |trip| {
        while ping.load(Acquire) <= trip {}
        pong.store(trip + 1, Release);
    };
    pinned(|| time(TRIPS, client), || (0..with_warm_up(TRIPS)).for_each(server)) * 1e9 / 2.0
}

/// The speed of `memcpy`, in bytes a second.
pub(crate) fn memcpy(bytes: usize) -> f64 {
    let (from, mut to) = (pages(bytes), pages(bytes));
    let copy = |_| black_box(&mut to[..]).copy_from_slice(black_box(&from[..]));
    bytes as f64 / pinned(|| time(((2 << 30) / bytes).clamp(10, 2_000_000), copy), || ())
}

/// The speed of `process_vm_writev` or else `process_vm_readv`, in bytes a second. The target is this
/// process, for which the kernel takes the same path as for another.
pub(crate) fn process_vm<const WRITES: bool, const BYTES: usize>() -> f64 {
    let (mut local, far) = (pages(BYTES), MmapRaw::from(pages(BYTES)));
    let (this, remote) = (Pid::this(), [RemoteIoVec { base: far.as_ptr() as usize, len: BYTES }]);
    let copy = |_| {
        let copied = match WRITES {
            true => process_vm_writev(this, &[IoSlice::new(&local)], &remote),
            false => process_vm_readv(this, &mut [IoSliceMut::new(&mut local)], &remote),
        };
        assert_eq!(copied, Ok(BYTES));
    };
    BYTES as f64 / pinned(|| time(((3 << 30) / BYTES).min(150_000), copy), || ())
}

/// The same for 8 bytes, in calls a second.
pub(crate) fn calls<const WRITES: bool>() -> f64 {
    process_vm::<WRITES, 8>() / 8.0
}

/// Bytes a second, when one core copies into a ring of 256 KiB and the other out of it. The copies are
/// the soft NIC's own, since those beat `memcpy` between two cores.
pub(crate) fn two_copy_ring() -> f64 {
    const CHUNK: usize = 32 << 10;
    const SLOTS: usize = 8;
    const CHUNKS: usize = 5000 * MESSAGE / CHUNK;
    let (from, mut to, ring) =
        (pages(MESSAGE), pages(MESSAGE), MmapRaw::from(pages(SLOTS * CHUNK)));
    let [filled, emptied] = [(); 2].map(|()| CachePadded::new(AtomicUsize::new(0)));
    let slot = |chunk: usize| ring.as_mut_ptr().wrapping_add(chunk % SLOTS * CHUNK);
    let mut bypass = CacheBypass::new(Shortcuts::all());
    let fill = |chunk| {
        while chunk - emptied.load(Acquire) == SLOTS {}
        let from = &from[chunk * CHUNK % MESSAGE..][..CHUNK];
        // SAFETY: the two counters give each slot to one side at a time.
        bypass.copy(CHUNK, |stores| unsafe { stores.copy(from.as_ptr(), slot(chunk), CHUNK) });
        filled.store(chunk + 1, Release);
    };
    let empty = |chunk| {
        while filled.load(Acquire) == chunk {}
        let to = &mut to[chunk * CHUNK % MESSAGE..][..CHUNK];
        // SAFETY: as above.
        unsafe { memmove(slot(chunk), to.as_mut_ptr(), CHUNK) };
        emptied.store(chunk + 1, Release);
    };
    CHUNK as f64 / pinned(|| time(CHUNKS, fill), || (0..with_warm_up(CHUNKS)).for_each(empty))
}

/// Two non-blocking sockets on loopback. Like the soft NIC's sockets, they are not connected.
fn sockets() -> [UdpSocket; 2] {
    [(); 2].map(|()| {
        let socket = UdpSocket::bind("127.0.0.1:0").expect("loopback is up");
        socket.set_nonblocking(true).expect("it is a socket");
        setsockopt(&socket, sockopt::RcvBuf, &(4 << 20)).expect("it is a socket");
        socket
    })
}

/// Nanoseconds for 8 bytes to get from one UDP socket to another, on which a thread spins.
pub(crate) fn udp_latency() -> f64 {
    const TRIPS: usize = 30_000;
    let [ping, pong] = sockets();
    let [to_ping, to_pong] = [&ping, &pong].map(|socket| socket.local_addr().expect("it is bound"));
    let client = |_| {
        ping.send_to(&[0; 8], to_pong).expect("there is room");
        while ping.recv_from(&mut [0; 8]).is_err() {}
    };
    let server = |_| {
        while pong.recv_from(&mut [0; 8]).is_err() {}
        pong.send_to(&[0; 8], to_ping).expect("there is room");
    };
    pinned(|| time(TRIPS, client), || (0..with_warm_up(TRIPS)).for_each(server)) * 1e9 / 2.0
}

/// Bytes a second in UDP packets of 4 KiB, with 15 packets for each call on both sides. The
/// receiver spins, and publishes its progress in memory, so nothing is lost or acknowledged. With
/// `WITH_CRC`, both ends compute each packet's CRC, as RoCE must.
pub(crate) fn udp_bulk<const WITH_CRC: bool>() -> f64 {
    const BATCH: usize = 15 << 12;
    const SLOTS: usize = MESSAGE / BATCH;
    const BATCHES: usize = 20_000;
    /// How many batches the smallest common socket buffer holds.
    const WINDOW: usize = 5;
    let ([sender, receiver], from, mut to) = (sockets(), pages(MESSAGE), pages(MESSAGE));
    setsockopt(&sender, sockopt::UdpGsoSegment, &4096).expect("the kernel has GSO");
    setsockopt(&receiver, sockopt::UdpGroSegment, &true).expect("the kernel has GRO");
    let (address, taken) =
        (receiver.local_addr().expect("it is bound"), CachePadded::new(AtomicUsize::new(0)));
    let sum = |batch: &[u8]| {
        if WITH_CRC {
            batch.chunks(4096).for_each(|packet| _ = black_box(crc32fast::hash(packet)));
        }
    };
    let send = |batch| {
        while batch - taken.load(Acquire) == WINDOW {}
        let bytes = &from[batch % SLOTS * BATCH..][..BATCH];
        sum(bytes);
        sender.send_to(bytes, address).expect("there is room");
    };
    let receive = |batch| {
        let slot = &mut to[batch % SLOTS * BATCH..][..BATCH];
        while receiver.recv(slot).ok() != Some(BATCH) {}
        sum(slot);
        taken.store(batch + 1, Release);
    };
    BATCH as f64 / pinned(|| time(BATCHES, send), || (0..with_warm_up(BATCHES)).for_each(receive))
}

/// AF_XDP rings on both hosts, each with a frame for the other host. The frame has the size of an 8
/// B send, and only the header fields that the XDP program checks.
fn rings() -> [(Rings, [u8; 66]); 2] {
    [0, 1].map(|host| {
        let mut frame = [0; 66];
        frame[..24].copy_from_slice(
            b"\xff\xff\xff\xff\xff\xff\x02\0\0\0\0\0\x08\0\x45\0\0\x34\0\0\x40\0\x40\x11",
        );
        frame[30..38].copy_from_slice([ADDRESSES[1 - host], [0, 0, 0x12, 0xb7]].as_flattened());
        (
            hosts::JOINED[host]
                .run(|| Rings::open(Some(ADDRESSES[host].into())))
                .expect("this is root"),
            frame,
        )
    })
}

fn send_frame((rings, frame): &(Rings, [u8; 66])) {
    let fill = |_, into: &mut [u8]| (into[..frame.len()].copy_from_slice(frame), frame.len()).1;
    assert_eq!(rings.send(1, fill), 1);
}

/// Nanoseconds for a frame to get to the other host's rings, on which a thread spins.
pub(crate) fn xdp_latency() -> f64 {
    const TRIPS: usize = 60_000;
    let [ping, pong] = rings();
    let client = |_| {
        send_frame(&ping);
        while ping.0.receive(|frame| _ = black_box(frame[65])) == 0 {}
    };
    let server = |_| {
        while pong.0.receive(|frame| _ = black_box(frame[65])) == 0 {}
        send_frame(&pong);
    };
    pinned(|| time(TRIPS, client), || (0..with_warm_up(TRIPS)).for_each(server)) * 1e9 / 2.0
}

/// Frames a second, with one frame for each call. The receiver publishes its progress in memory.
pub(crate) fn xdp_rate() -> f64 {
    const FRAMES: usize = 120_000;
    let ([sender, (receiver, _)], taken) = (rings(), CachePadded::new(AtomicUsize::new(0)));
    let send = |frame: usize| {
        while frame.is_multiple_of(128) && frame - taken.load(Acquire) > 128 {}
        send_frame(&sender);
    };
    let receive = || {
        let mut count = 0;
        while count < with_warm_up(FRAMES) {
            count += receiver.receive(|frame| _ = black_box(frame[65]));
            taken.store(count, Release);
        }
    };
    1.0 / pinned(|| time(FRAMES, send), receive)
}

/// Nanoseconds from a write to an eventfd until the thread that waits for it runs on another core.
pub(crate) fn wake_up() -> f64 {
    let [ping, pong] = [(); 2].map(|()| EventFd::new().expect("there are descriptors"));
    let client = |_| {
        thread::sleep(NAP);
        let start = monotonic_ns();
        (ping.write(1).and_then(|_| pong.read()).expect("it is an eventfd") - start) as f64
    };
    let server = |_| _ = ping.read().and_then(|_| pong.write(monotonic_ns()));
    pinned(|| median((0..WAKES).map(client)), || (0..WAKES).for_each(server))
}
