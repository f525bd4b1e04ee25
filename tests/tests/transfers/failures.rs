//! Transfers that meet a failed device, a deadline or a cancellation.

use crate::{MIB, Pair, engine, eventually, on_both_links, whole};
use ferroce::InjectedEvent::{CqError, DeviceFatal, PortDown, PortUp, QpFatal, Resume, Stall};
use ferroce::transfer::Engine;
use ferroce::{Device, ErrorKind, Link, VerbsCall};
use ferroce_tests::TIMEOUT;
use std::time::Duration;

const BYTES: usize = 24 * MIB;
const MOMENT: Duration = Duration::from_millis(20);

fn impatient(device: &ferroce::DeviceBuilder, count: usize, bytes: usize) -> Pair {
    let settings =
        Engine::builder().rail_timeout(Duration::from_millis(300)).reconnect_timeout(TIMEOUT);
    Pair::of([count; 2].map(|count| engine(&settings, device, count)), bytes)
}

#[test]
fn blocks_move_to_the_other_device_and_a_device_that_recovers_is_used_again() {
    on_both_links(|device| {
        let pair = impatient(&device, 2, BYTES);
        let Pair { client, server, regions, store, .. } = &pair;
        for (side, rail, stop, go_on) in [
            (client, 0, PortDown, PortUp),
            (server, 1, PortDown, PortUp),
            (client, 1, Stall, Resume),
        ] {
            let write =
                client.peer.write(client.random(BYTES), regions, whole(BYTES)).notify("once");
            let before = client.peer.rails()[rail].failures;
            side.inject(rail, stop);
            assert!(write.wait().unwrap()[..] == store.to_vec());
            assert_eq!(server.notification(), b"once");
            assert!(
                client.peer.rails()[rail].failures > before
                    && client.peer.rails()[rail].last_error.is_some()
            );
            side.inject(rail, go_on);
            pair.await_all_rails();
            let before = client.carried()[rail];
            client.peer.read(client.random(BYTES), regions, whole(BYTES)).wait().unwrap();
            assert!(client.carried()[rail] > before);
        }
        assert_eq!(server.peer.next_notification(MOMENT).unwrap_err().kind(), ErrorKind::TimedOut);
    });
}

#[test]
fn a_transfer_outlasts_each_failure_in_its_middle() {
    on_both_links(|device| {
        let pair = impatient(&device, 2, BYTES);
        let Pair { client, server, regions, store, .. } = &pair;
        let injector = client.device(0).injector().unwrap();
        for event in [None, Some(QpFatal), Some(CqError), Some(DeviceFatal)] {
            pair.await_all_rails();
            let write =
                client.peer.write(client.random(BYTES), regions, whole(BYTES)).notify("once");
            let before = client.peer.rails()[0].failures;
            match event {
                Some(event) => injector.inject_after_requests(40, event).unwrap(),
                None => injector.fail_nth(VerbsCall::PostSend, 2).unwrap(),
            }
            assert!(write.wait().unwrap()[..] == store.to_vec(), "{event:?}");
            assert_eq!(server.notification(), b"once");
            eventually(|| client.peer.rails()[0].failures > before);
        }
        // The device that is left can still use new memory.
        let sink = client.device(1).protection_domain().unwrap().buffer(MIB).unwrap();
        assert!(
            client.peer.read(sink, regions, whole(MIB)).wait().unwrap()[..]
                == store.slice(..MIB).to_vec()
        );
    });
}

#[test]
fn memory_comes_back_from_a_stuck_device_and_stays_unchanged_and_the_other_transfers_finish() {
    on_both_links(|device| {
        let Pair { client, server, regions, store, .. } = &Pair::new(&device, [1, 1], MIB);
        store.write(0, &vec![1; MIB]);
        let pool = client.engine.pd().buffer_pool(4, MIB).unwrap();
        let read = || client.peer.read(pool.try_take().unwrap(), regions, whole(MIB));
        client.inject(0, Stall);
        let (patient, cancelled, dropped) =
            (read().notify("read").start(), read().start(), read().start());
        let timed_out = read().timeout(MOMENT).wait().unwrap_err();
        assert!(
            timed_out.to_string().contains("at the deadline 0 of 1048576 bytes"),
            "{timed_out}"
        );
        cancelled.cancel();
        let cancelled = cancelled.wait().unwrap_err();
        assert_eq!(
            [timed_out.error().kind(), cancelled.error().kind()],
            [ErrorKind::TimedOut, ErrorKind::Cancelled]
        );
        drop(dropped);
        let returned = [
            timed_out.into_memory().unwrap(),
            cancelled.into_memory().unwrap(),
            pool.take(TIMEOUT).unwrap(),
        ];
        assert!(!patient.is_finished());
        client.inject(0, Resume);
        assert!(patient.wait().unwrap()[..] == vec![1; MIB]);
        assert_eq!(server.notification(), b"read");
        assert!(returned.iter().all(|buffer| buffer[..] == vec![0; MIB]));
    });
}

#[test]
fn a_write_that_is_late_on_one_device_does_not_land_on_its_successor() {
    const DELAY: Duration = Duration::from_millis(250);
    let addrs = [(); 2].map(|()| ferroce_tests::private_loopback());
    let open = |addr, delay| Device::builder().addrs(addrs).addr(addr).delay(delay).open().unwrap();
    // The server's second device gets each packet late, so a write to it is in the network for longer than its sender waits.
    let server = Engine::new(&[open(addrs[0], Duration::ZERO), open(addrs[1], DELAY)]).unwrap();
    let client = engine(&Engine::builder(), &Device::builder().link(Link::Udp), 2);
    let Pair { client, regions, store, .. } = &Pair::of([client, server], 64);
    let write = |byte, slot: usize| {
        let block = ferroce::transfer::Block::new(0..8, 0, slot * 8);
        client.peer.write(client.engine.pd().register([byte; 8]).unwrap(), regions, [block])
    };
    let old = Vec::from_iter((0..8).map(|slot| write(1, slot).timeout(MOMENT).start()));
    assert!(old.into_iter().filter_map(|old| old.wait().err()).count() > 0);
    (0..8).for_each(|slot| drop(write(2, slot).wait().unwrap()));
    std::thread::sleep(DELAY);
    assert_eq!(store.to_vec(), [2; 64]);
}

#[test]
fn a_peer_that_stays_away_fails_the_transfers_with_the_cause() {
    on_both_links(|device| {
        let settings = Engine::builder()
            .rail_timeout(Duration::from_millis(300))
            .reconnect_timeout(5 * MOMENT);
        let Pair { client, server, regions, .. } =
            &Pair::of([1, 1].map(|count| engine(&settings, &device, count)), MIB);
        client.inject(0, PortDown);
        let failure =
            client.peer.write(client.random(MIB), regions, whole(MIB)).wait().unwrap_err();
        assert!(
            failure.to_string().contains("unreachable for 100ms; 1 of 1 rails are down"),
            "{failure}"
        );
        assert!(failure.into_memory().is_some());
        for side in [client, server] {
            assert_eq!(
                side.peer.next_notification(TIMEOUT).unwrap_err().kind(),
                ErrorKind::ConnectionAborted
            );
        }
    });
}
