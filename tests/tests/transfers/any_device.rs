//! What works on whichever device the environment names. The guests run these tests on rxe and siw.

use crate::{MIB, Pair, READ_WRITE, whole};
use ferroce::Device;
use ferroce::transfer::Engine;
use ferroce_tests::TIMEOUT;

#[test]
fn blocks_and_notifications_arrive_and_outlast_a_rail_that_a_bad_key_has_broken() {
    let device = Device::open().unwrap();
    let engine = || {
        Engine::builder().rail_timeout(TIMEOUT).reconnect_timeout(TIMEOUT).build([&device]).unwrap()
    };
    let Pair { client, server, regions, store, .. } = &Pair::of([engine(), engine()], MIB);
    let round_trip = || {
        let write =
            client.peer.write(client.random(MIB), regions, whole(MIB)).notify("written").start();
        assert_eq!(server.notification(), b"written");
        let (landed, source) = (store.to_vec(), write.wait().unwrap());
        let sink = client.peer.read(client.random(MIB), regions, whole(MIB)).wait().unwrap();
        assert!(landed == *source && *sink == *source);
    };
    round_trip();
    // More notifications than a rail has receives.
    let sent = Vec::from_iter((0..50).map(|number| client.peer.notify([number]).start()));
    assert!((0..50).all(|number| server.notification() == [number]));
    sent.into_iter().for_each(|one| one.wait().unwrap());

    let gone = server.engine.pd().expose(READ_WRITE).allocate(8).unwrap();
    let stale = server.engine.describe(&[("gone", &gone)]).unwrap();
    drop(gone);
    println!("{}", client.peer.write(client.random(8), &stale, whole(8)).wait().unwrap_err());
    round_trip();
}
