mod captures;
mod connections;
mod model;
mod simulation;

use super::fuzz;
use super::opcode::Code;
use super::packet::{Header, PKEY, is_lone};
use ferroce_driver::QpNumber;
use proptest::prelude::*;

/// The seeds of a simulation: `FERROCE_TEST_SEED` alone, or so many from a random one on, or
/// `FERROCE_TEST_SEEDS` many.
fn for_each_seed(count: u64, run: fn(u64)) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse().expect("it is a number"));
    let seeds = match (number("FERROCE_TEST_SEED"), fastrand::u64(..1 << 62)) {
        (Some(seed), _) => seed..seed + 1,
        (None, first) => first..first + number("FERROCE_TEST_SEEDS").unwrap_or(count),
    };
    for seed in seeds {
        assert!(std::panic::catch_unwind(|| run(seed)).is_ok(), "FERROCE_TEST_SEED={seed}");
    }
}

proptest! {
    #[test]
    fn no_bytes_upset_the_parsers(bytes in prop::collection::vec(prop_oneof![0..32u8, any::<u8>()], 0..1500)) {
        fuzz::packets(&bytes);
        fuzz::manager(&bytes);
    }

    #[test]
    fn a_batch_is_never_taken_for_a_lone_packet(
        lengths in [0..100usize, 0..100usize],
        pkey in prop_oneof![Just(PKEY), Just(PKEY & 0x7fff)],
    ) {
        let packets = lengths.map(|length| {
            let header = Header { pkey, ..Header::new(Code::SEND_ONLY, QpNumber(2), 0) };
            let mut packet = vec![0; header.packet_bytes(length)];
            header.encode(length, &mut packet);
            packet
        });
        prop_assert!(is_lone(&packets[0]));
        prop_assert!(!is_lone(&packets.concat()));
    }
}
