//! Read-only memory, numbers, ranges and pools.

use ferroce::{
    Access, CompletionQueue, Device, ErrorKind, Link, Memory, ProtectionDomain, QueuePair, Request,
    Status,
};
use ferroce_tests::TIMEOUT;
use ferroce_tests::pair::success;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

/// Runs `test` on a queue pair that is connected to itself: on both links, and under an adapter's rules for pinning.
fn on_each_device(test: impl Fn(&ProtectionDomain, &mut QueuePair, &mut CompletionQueue)) {
    let builder = Device::builder;
    for device in
        [builder().link(Link::Local), builder().link(Link::Udp), builder().profile("mlx5-roce")]
    {
        let device = device.open().unwrap();
        let (pd, mut cq) =
            (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
        let mut qp = pd.queue_pair(&cq).receive_sges(2).build().unwrap();
        qp.connect(&qp.address()).unwrap();
        test(&pd, &mut qp, &mut cq);
    }
}

#[test]
fn a_read_only_mapping_is_sent_and_read_and_never_written() {
    on_each_device(|pd, qp, cq| {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&[7; 10_000]).unwrap();
        let modified = || file.metadata().unwrap().modified().unwrap();
        // SAFETY: nothing else has the file.
        let (map, before) = (unsafe { memmap2::Mmap::map(&file) }.unwrap(), modified());
        let refusal = pd.expose(Access::REMOTE).register_read_only(map).unwrap_err();
        assert!(refusal.to_string().contains("the memory is read-only"), "{refusal}");
        let frozen =
            pd.expose(Access::REMOTE_READ).register_read_only(refusal.into_owner()).unwrap();
        let remote = frozen.remote().unwrap();

        qp.post(Request::read(pd.buffer(10_000).unwrap(), remote)).unwrap();
        assert_eq!(success(cq).data(), [7; 10_000]);
        let target = pd.expose(Access::REMOTE_WRITE).allocate(3).unwrap();
        qp.post(Request::write(frozen.slice(9997..), target.remote())).unwrap();
        drop(success(cq));
        assert_eq!(target.to_vec(), [7; 3]);

        assert_eq!(
            qp.receive(0, Memory::from(frozen.clone())).unwrap_err().error().kind(),
            ErrorKind::InvalidInput
        );
        qp.post(Request::write("x", remote)).unwrap();
        assert_ne!(cq.next(TIMEOUT).unwrap().status(), Status::SUCCESS);
        assert!(
            frozen.into_owner::<memmap2::Mmap>().unwrap()[..] == [7; 10_000]
                && modified() == before
        );
    });
}

#[test]
fn shared_bytes_and_numbers_are_used_in_place() {
    on_each_device(|pd, qp, cq| {
        let weights = Arc::<[f32]>::from([1.5, -2.0]);
        let (source, bytes) =
            (pd.register_read_only(weights.clone()).unwrap(), bytes::Bytes::from_static(b"static"));
        assert!(source.remote().is_none() && std::ptr::eq(source.numbers::<f32>(), &*weights));
        qp.receive(0, pd.register_numbers(vec![0f32; 3]).unwrap()).unwrap();
        qp.receive(0, pd.buffer(6).unwrap()).unwrap();
        qp.post(Request::send(source)).unwrap();
        qp.post(Request::send(pd.register_read_only(bytes).unwrap())).unwrap();
        let mut received = Vec::from_iter((0..4).filter_map(|_| success(cq).into_buffer()));
        assert_eq!(*received.pop().unwrap(), *b"static");
        assert_eq!(received.pop().unwrap().into_owner::<Vec<f32>>().unwrap(), [1.5, -2.0, 0.0]);
        assert_eq!(Arc::strong_count(&weights), 1);
    });
}

#[test]
#[should_panic = "not a whole number of aligned u64s"]
fn bytes_that_are_no_whole_numbers_are_refused() {
    let pd = Device::builder().device("soft0").open().unwrap().protection_domain().unwrap();
    pd.buffer(17).unwrap().split_off(1).numbers::<u64>();
}

#[test]
fn a_request_uses_only_its_range_and_gives_the_whole_buffer_back() {
    on_each_device(|pd, qp, cq| {
        let dots = || pd.register(*b"........").unwrap();
        qp.receive(1, dots().range(2..7)).unwrap();
        qp.receive(
            2,
            vec![dots().range(7..).into(), dots().range(..0).into(), dots().range(1..).into()],
        )
        .unwrap();
        for range in [1..4, 0..2] {
            qp.post(Request::send(pd.register(*b"abcdef").unwrap().range(range))).unwrap();
        }
        for done in [(); 4].map(|()| success(cq)) {
            match (done.tag(), done.data().to_vec(), done.into_memory()) {
                (0, _, sent) => assert_eq!(*sent.into_buffer().unwrap(), *b"abcdef"),
                (1, data, one) => assert_eq!(
                    (&*data, &*one.into_buffer().unwrap()),
                    (&b"bcd"[..], &b"..bcd..."[..])
                ),
                (_, _, Memory::List(list)) => {
                    let all = Vec::from_iter(
                        list.into_iter().flat_map(|part| part.into_buffer().unwrap().to_vec()),
                    );
                    assert_eq!(all, b".......a.........b......");
                }
                other => panic!("{other:?}"),
            }
        }
    });
}

#[test]
fn only_neighbours_are_joined_again() {
    let pd = Device::builder().device("soft0").open().unwrap().protection_domain().unwrap();
    let mut first = pd.register(b"abcdef".to_vec()).unwrap();
    let (third, second) = (first.split_off(4), first.split_off(2));
    let third = first.unsplit(third).unwrap_err();
    first.set_len(1);
    first.unsplit(second).and_then(|()| first.unsplit(third)).unwrap();
    assert_eq!(*first, *b"abcdef");
    assert_eq!(first.into_owner::<Vec<u8>>().unwrap(), b"abcdef");

    // Two buffers of a pool are adjacent, and each returns by itself.
    let pool = pd.buffer_pool(2, 8).unwrap();
    assert!(pool.try_take().unwrap().unsplit(pool.try_take().unwrap()).is_err());
}

#[test]
fn a_pool_gets_a_buffer_back_when_its_last_user_lets_go() {
    on_each_device(|pd, qp, cq| {
        let pool = pd.buffer_pool(2, 64).unwrap();
        let take = || pool.try_take().unwrap();
        let mut message = take();
        let (rest, frozen) = (message.split_off(8), message.freeze());
        qp.receive(0, take()).unwrap();
        qp.post(Request::send(frozen.clone())).unwrap();
        assert_eq!(pool.take(Duration::from_millis(1)).unwrap_err().kind(), ErrorKind::TimedOut);
        drop((success(cq), success(cq), rest));
        assert_eq!(pool.available(), 1);
        let elsewhere = frozen.in_domain(&pd.device().protection_domain().unwrap()).unwrap();
        drop(frozen);
        assert!(qp.post(Request::send(elsewhere)).is_err());
        assert_eq!([take(), take()].map(|buffer| buffer.len()), [64; 2]);

        (0..2).for_each(|_| qp.receive(0, take()).unwrap());
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| pool.take(TIMEOUT));
            drop(qp.reset());
            waiting.join().unwrap().unwrap();
        });
    });
}

#[test]
fn memory_in_a_second_domain_is_the_same_bytes_and_keeps_them_registered() {
    on_each_device(|pd, qp, cq| {
        let home = pd.device().protection_domain().unwrap();
        let memory = home.expose(Access::REMOTE_WRITE).register(vec![0; 8]).unwrap();
        let [here, again] = [2..6, 0..8].map(|range| memory.slice(range).in_domain(pd).unwrap());
        assert!(
            here.remote().rkey() == again.remote().rkey()
                && here.remote_access() == Access::REMOTE_WRITE
        );
        let (memory, remote) = (memory.into_owner::<Vec<u8>>().unwrap_err(), here.remote());
        drop((here, again));
        qp.post(Request::write("both", remote)).unwrap();
        drop(success(cq));
        assert_eq!(memory.into_owner::<Vec<u8>>().unwrap(), b"\0\0both\0\0");
        qp.post(Request::write("late", remote)).unwrap();
        assert_ne!(cq.next(TIMEOUT).unwrap().status(), Status::SUCCESS);
    });
}
