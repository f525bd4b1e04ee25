//! Transfers, regions and notifications while no device fails.

use crate::{MIB, Pair, READ_WRITE, engine, eventually, on_both_links, whole};
use ferroce::transfer::{Block, Engine, Regions};
use ferroce::{Access, Device, ErrorKind, Link, Listener};
use ferroce_tests::TIMEOUT;
use std::sync::Arc;
use std::time::Duration;

fn local() -> ferroce::DeviceBuilder {
    Device::builder().link(Link::Local)
}

#[test]
fn thousands_of_blocks_of_any_size_arrive_before_their_notification_and_come_back() {
    on_both_links(|device| {
        let pair = Pair::new(&device, [2, 2], 12 * MIB);
        let (mut end, sizes) = (0, (0..5000).map(|index| index % 1500).chain([5 * MIB + 3]));
        // The blocks lie in the opposite order in the store.
        let blocks = Vec::from_iter(sizes.map(|size| {
            end += size;
            Block::new(end - size..end, 0, 12 * MIB - end)
        }));
        let write = pair.client.peer.write(pair.client.random(end), &pair.regions, blocks.clone());
        let write = write.notify("all there").start();
        assert_eq!(pair.server.notification(), b"all there");
        let (store, source) = (pair.store.to_vec(), write.wait().unwrap());
        assert!(blocks.iter().all(|block| store[block.remote()] == source[block.local()]));
        let sink =
            pair.client.peer.read(pair.client.random(end), &pair.regions, blocks).wait().unwrap();
        assert!(sink[..] == source[..]);
        let carried = pair.client.carried();
        assert_eq!(carried.iter().sum::<u64>(), 2 * end as u64);
        assert!(carried.iter().all(|bytes| *bytes > MIB as u64), "{carried:?}");
    });
}

#[test]
fn the_side_with_more_devices_uses_them_all_and_either_side_can_transfer() {
    for counts in [[1, 3], [3, 1], [2, 3]] {
        let Pair { client, server, .. } = &Pair::new(&local(), counts, 8);
        let theirs = client.engine.pd().expose(READ_WRITE).register(vec![0; 8 * MIB]).unwrap();
        client.peer.send_regions(&client.engine.describe(&[("theirs", &theirs)]).unwrap());
        client.peer.notify("sent").wait().unwrap();
        assert_eq!(server.notification(), b"sent");
        let source =
            server.peer.write(server.random(8 * MIB), &server.peer.regions(), whole(8 * MIB));
        assert!(source.wait().unwrap()[..] == theirs.to_vec());
        assert!(matches!(server.carried()[..], [(1..), (1..), (1..)]), "{:?}", server.carried());
    }
}

#[test]
fn every_kind_of_memory_works_on_two_devices_and_goes_back_to_its_owner() {
    let Pair { client, server, regions, store, .. } = &Pair::new(&local(), [2, 2], 4 * MIB);
    let (pd, peer, all) = (client.engine.pd(), &client.peer, || whole(4 * MIB));
    let numbers = Arc::<[u32]>::from_iter(0..MIB as u32);
    let frozen =
        peer.write(pd.register_read_only(numbers.clone()).unwrap(), regions, all()).wait().unwrap();
    assert!(frozen[..] == store.to_vec());
    let sink =
        peer.read(pd.register_numbers(vec![0u32; MIB]).unwrap(), regions, all()).wait().unwrap();
    assert!(sink.into_owner::<Vec<u32>>().unwrap() == *numbers);

    let file = tempfile::tempfile().unwrap();
    file.set_len(5 * MIB as u64).unwrap();
    peer.read(pd.register_dma_buf(&file, MIB as u64, 4 * MIB).unwrap(), regions, all())
        .wait()
        .unwrap();
    let mut bytes = Vec::new();
    std::io::Read::read_to_end(&mut &file, &mut bytes).unwrap();
    assert!(bytes[MIB..] == frozen[..]);

    // The memory of another domain, in a region that the peer may only read.
    let other = server.device(1).protection_domain().unwrap();
    let served = other.expose(Access::REMOTE_READ).register_read_only(numbers.clone()).unwrap();
    let described = server.engine.describe(&[("numbers", &served)]).unwrap().to_bytes();
    let sink = pd.expose(Access::empty()).allocate(5 * MIB).unwrap().slice(MIB..);
    let sink = peer.read(sink, &Regions::from_bytes(&described).unwrap(), all()).wait().unwrap();
    assert!(sink.to_vec() == frozen[..]);
    drop((served, frozen));
    assert_eq!(Arc::strong_count(&numbers), 1);
}

#[test]
fn a_description_of_any_size_arrives_with_the_connection() {
    on_both_links(|device| {
        let [client, server] = [2, 2].map(|count| engine(&Engine::builder(), &device, count));
        let memory = server.pd().expose(READ_WRITE).allocate(30_000).unwrap();
        let parts =
            Vec::from_iter((0..30_000).map(|at| (format!("région {at}"), memory.slice(at..=at))));
        let regions =
            server.describe(&Vec::from_iter(parts.iter().map(|(name, part)| (&**name, part as _))));
        let (regions, addr) = (regions.unwrap(), server.pd().device().addr().unwrap());
        let listener = server.listen((addr, 0), &regions).unwrap();
        let peer = client.connect(listener.local_addr(), TIMEOUT).unwrap();
        assert!(peer.regions() == regions && regions.to_bytes().len() > MIB);
        let last = Block::new(0..1, regions.index_of("région 29999").unwrap(), 0);
        peer.write(client.pd().register([7]).unwrap(), &regions, [last]).wait().unwrap();
        assert_eq!(memory.slice(29_998..).to_vec(), [0, 7]);
    });
}

#[test]
fn a_mistake_is_named_before_any_block_moves_and_gives_the_memory_back() {
    let Pair { client, server, regions, store, .. } = &Pair::new(&local(), [1, 1], 100);
    let (mut buffer, peer) = (client.random(50), &client.peer);
    let readable = server.engine.pd().expose(Access::REMOTE_READ).allocate(100).unwrap();
    let read_only = server.engine.describe(&[("readable", &readable)]).unwrap();
    let own = client.engine.pd().expose(READ_WRITE).allocate(100).unwrap();
    let own = client.engine.describe(&[("own", &own)]).unwrap();
    for (regions, block, words) in [
        (
            regions,
            Block::new(40..51, 0, 0),
            "block 1 is at 40..51 of the local memory, which has 50",
        ),
        (regions, Block::new(0..8, 0, usize::MAX), "of Region(\"store\", 100 bytes"),
        (regions, Block::new(0..8, 1, 0), "block 1 is in region 1, and there are 1"),
        (&read_only, Block::new(0..8, 0, 0), "REMOTE_WRITE"),
        (&own, Block::new(0..8, 0, 0), "the regions are not those of"),
    ] {
        let failure =
            peer.write(buffer, regions, [Block::new(0..8, 0, 0), block]).wait().unwrap_err();
        assert!(failure.to_string().starts_with("cannot write the blocks: "), "{failure}");
        assert!(failure.to_string().contains(words), "{failure}");
        buffer = failure.into_memory().unwrap();
    }
    assert_eq!(store.to_vec(), [0; 100]);
    assert_eq!(
        peer.notify(vec![0; 65537]).wait().unwrap_err().error().kind(),
        ErrorKind::LimitExceeded
    );
    assert!(regions.index_of("stor").unwrap_err().to_string().contains("\"store\""));
    let twice = server.engine.describe(&[("a", store), ("a", store)]).unwrap_err();
    let closed = client.engine.describe(&[("b", &buffer.freeze())]).unwrap_err();
    assert!(twice.to_string().contains("two regions") && closed.to_string().contains("no right"));
}

#[test]
fn a_region_that_is_gone_fails_its_transfer_and_no_other() {
    on_both_links(|device| {
        let Pair { client, server, regions, store, .. } = &Pair::new(&device, [1, 1], 16 * MIB);
        let gone = server.engine.pd().expose(READ_WRITE).allocate(8).unwrap();
        let stale = server.engine.describe(&[("gone", &gone)]).unwrap();
        drop(gone);
        let good = client.peer.write(client.random(16 * MIB), regions, whole(16 * MIB));
        let bad = client.peer.write(client.random(8), &stale, whole(8));
        let (good, bad) = (good.notify("once").start(), bad.start());
        let failure = bad.wait().unwrap_err();
        assert_eq!(failure.error().kind(), ErrorKind::RequestFailed, "{failure}");
        assert!(failure.to_string().contains("still has the region"), "{failure}");
        assert!(good.wait().unwrap()[..] == store.to_vec());
        assert_eq!(server.notification(), b"once");
    });
}

#[test]
fn notifications_wait_at_the_sender_while_the_peers_program_takes_none() {
    let Pair { client, server, .. } = &Pair::new(&local(), [1, 1], 8);
    let notify = |number: u32| client.peer.notify(number.to_be_bytes());
    Vec::from_iter((0..1024).map(|number| notify(number).start()))
        .into_iter()
        .for_each(|sent| sent.wait().unwrap());
    let failure = notify(0).timeout(Duration::from_millis(20)).wait().unwrap_err();
    assert!(failure.to_string().contains("left 1024 notifications waiting"), "{failure}");
    let rest = Vec::from_iter((1024..3000).map(|number| notify(number).start()));
    assert!((0..3000u32).all(|number| server.notification() == number.to_be_bytes()));
    rest.into_iter().for_each(|sent| sent.wait().unwrap());
    client.peer.notify(vec![1; 65536]).wait().and_then(|()| client.peer.notify([]).wait()).unwrap();
    assert_eq!([server.notification().len(), server.notification().len()], [65536, 0]);
}

#[test]
fn a_peer_that_leaves_is_an_orderly_end_and_frees_the_port_and_the_memory() {
    on_both_links(|device| {
        let Pair { client, server, listener, .. } = Pair::new(&device, [2, 2], 8);
        let (addr, engine) = (listener.local_addr(), client.engine.clone());
        drop(listener);
        assert_eq!(engine.connect(addr, TIMEOUT).unwrap_err().kind(), ErrorKind::Rejected);
        client.peer.notify("last").wait().unwrap();
        drop((client, engine));
        assert_eq!(server.notification(), b"last");
        assert_eq!(server.peer.next_notification(TIMEOUT).unwrap(), None);
        let late = server.peer.notify("late").wait().unwrap_err();
        assert_eq!(late.error().kind(), ErrorKind::ConnectionAborted);
        eventually(|| Listener::bind(server.device(0), addr).is_ok());
    });
}

#[test]
fn an_engine_and_another_program_tell_each_other_apart() {
    let Pair { client, listener, server, .. } = &Pair::new(&local(), [1, 1], 8);
    let (pd, cq) = (client.engine.pd(), client.device(0).completion_queue(512).unwrap());
    let addr = (server.device(0).addr().unwrap(), listener.local_addr().port());
    let error = ferroce::Connection::connect(
        &mut pd.queue_pair(&cq).build().unwrap(),
        addr,
        b"hi",
        TIMEOUT,
    );
    assert!(
        error.unwrap_err().rejection().unwrap().starts_with(b"this port takes transfer engines")
    );

    let plain = Listener::bind(client.device(0), (client.device(0).addr().unwrap(), 0)).unwrap();
    let mut qp = pd.queue_pair(&cq).build().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| plain.next(TIMEOUT).unwrap().accept(&mut qp, b"hi", TIMEOUT));
        let error = server.engine.connect(plain.local_addr(), TIMEOUT).unwrap_err();
        assert!(error.to_string().contains("is not a transfer engine"), "{error}");
    });
}

#[test]
fn transfers_keep_to_the_limits_of_each_adapter() {
    for profile in ["mlx5-roce", "mlx5-ib", "hfi1", "irdma", "bnxt_re", "qedr"] {
        let device = Device::builder().profile(profile).open().unwrap();
        let pair = Pair::of([(); 2].map(|()| Engine::new([&device]).unwrap()), MIB);
        let write = pair.client.peer.write(pair.client.random(MIB), &pair.regions, whole(MIB));
        let source = write.notify(profile).wait().unwrap();
        let read = pair.client.peer.read(pair.client.random(MIB), &pair.regions, whole(MIB));
        assert!(
            read.wait().unwrap()[..] == source[..]
                && pair.server.notification() == profile.as_bytes()
        );
    }
}

#[test]
fn an_engine_connects_to_itself_on_every_device() {
    let engine = engine(&Engine::builder(), &local(), 4);
    let Pair { client, regions, store, .. } = &Pair::of([engine.clone(), engine], 8 * MIB);
    let source = client.peer.write(client.random(8 * MIB), regions, whole(8 * MIB)).wait().unwrap();
    assert!(source[..] == store.to_vec());
    assert!(client.peer.rails().iter().all(|rail| rail.failures == 0 && rail.bytes > 0));
}
