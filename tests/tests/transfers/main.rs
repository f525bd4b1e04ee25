//! The transfer engine, through its public API.

#![forbid(unsafe_code)]

mod any_device;
mod basics;
mod failures;
mod random;

use ferroce::transfer::{Block, Engine, EngineBuilder, Peer, PeerListener, Regions};
use ferroce::{Access, Buffer, Device, DeviceBuilder, ExposedMemory, InjectedEvent, Link};
use ferroce_tests::TIMEOUT;
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;
const READ_WRITE: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

struct Side {
    peer: Peer,
    engine: Engine,
}

/// Two engines that are connected on all rails. The server has the region 0, `store`.
struct Pair {
    client: Side,
    server: Side,
    listener: PeerListener,
    store: ExposedMemory,
    regions: Regions,
}

fn on_both_links(test: impl Fn(DeviceBuilder)) {
    for link in [Link::Local, Link::Udp] {
        println!("on {link}");
        test(Device::builder().link(link));
    }
}

/// Each device has an address of its own, so that no other test shares its socket.
fn engine(settings: &EngineBuilder, device: &DeviceBuilder, count: usize) -> Engine {
    let addrs = Vec::from_iter((0..count).map(|_| ferroce_tests::private_loopback()));
    let open = |addr: &_| device.clone().addrs(addrs.clone()).addr(*addr).open().unwrap();
    settings.clone().build(&Vec::from_iter(addrs.iter().map(open))).unwrap()
}

#[track_caller]
fn eventually(is_so: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::sleep(Duration::from_millis(1));
    }
}

impl Pair {
    fn new(device: &DeviceBuilder, counts: [usize; 2], bytes: usize) -> Self {
        Self::of(counts.map(|count| engine(&Engine::builder(), device, count)), bytes)
    }

    fn of([client, server]: [Engine; 2], bytes: usize) -> Self {
        let store = server.pd().expose(READ_WRITE).allocate(bytes).unwrap();
        let listener =
            server.listen("0.0.0.0:0", &server.describe(&[("store", &store)]).unwrap()).unwrap();
        let addr = (server.pd().device().addr().unwrap(), listener.local_addr().port());
        let client = Side { peer: client.connect(addr, TIMEOUT).unwrap(), engine: client };
        let server = Side { peer: listener.accept(TIMEOUT).unwrap(), engine: server };
        let pair = Self { regions: client.peer.regions(), client, server, listener, store };
        pair.await_all_rails();
        pair
    }

    fn await_all_rails(&self) {
        let count = self.client.engine.devices().len().max(self.server.engine.devices().len());
        let is_up =
            |side: &Side| side.peer.rails().iter().filter(|rail| rail.is_up).count() == count;
        eventually(|| is_up(&self.client) && is_up(&self.server));
    }
}

impl Side {
    fn device(&self, index: usize) -> &Device {
        self.engine.devices().nth(index).unwrap()
    }

    fn inject(&self, device: usize, event: InjectedEvent) {
        self.device(device).injector().unwrap().inject(event).unwrap();
    }

    fn random(&self, bytes: usize) -> Buffer {
        let mut buffer = self.engine.pd().buffer(bytes).unwrap();
        fastrand::fill(&mut buffer);
        buffer
    }

    fn carried(&self) -> Vec<u64> {
        self.peer.rails().iter().map(|rail| rail.bytes).collect()
    }

    fn notification(&self) -> Vec<u8> {
        self.peer.next_notification(TIMEOUT).unwrap().unwrap()
    }
}

/// Blocks of 32 KiB that cover the first `bytes` of the local memory and of the store alike.
fn whole(bytes: usize) -> impl Iterator<Item = Block> {
    (0..bytes).step_by(32 << 10).map(move |at| Block::new(at..bytes.min(at + (32 << 10)), 0, at))
}
