//! The program's own accesses to exposed memory, alone and in races.

#![forbid(unsafe_code)]

use ferroce::{Access, Device, ExposedMemory};
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

const ROUNDS: u64 = 200_000;

fn exposed(length: usize) -> ExposedMemory {
    let pd = Device::open().unwrap().protection_domain().unwrap();
    pd.expose(Access::REMOTE_WRITE).allocate(length).unwrap()
}

#[test]
fn a_copy_of_any_length_and_alignment_moves_only_its_own_bytes() {
    let (memory, mut expected) = (exposed(1024), vec![0; 1024]);
    let mut bytes = (1..=251).cycle();
    for (offset, length) in (0..16).flat_map(|at| (0..40).chain(504..520).map(move |n| (at, n))) {
        let from = Vec::from_iter(bytes.by_ref().take(length));
        memory.write(offset, &from);
        expected[offset..][..length].copy_from_slice(&from);
        assert_eq!(memory.to_vec(), expected, "{length} bytes at {offset}");

        let mut into = vec![0; length + 2];
        memory.read(offset, &mut into[1..=length]);
        assert_eq!(into, [&[0], &from[..], &[0]].concat(), "{length} bytes at {offset}");
    }
}

#[test]
fn a_write_to_part_of_a_word_loses_no_atomic_addition_to_the_rest() {
    let memory = exposed(8);
    thread::scope(|scope| {
        scope.spawn(|| (1..=ROUNDS).for_each(|round| memory.write(7, &[round as u8])));
        (0..ROUNDS).for_each(|_| _ = memory.atomic(0).fetch_add(1, Relaxed));
    });
    assert_eq!(memory.atomic(0).load(Relaxed), ROUNDS << 56 | ROUNDS);
}

#[test]
fn a_short_copy_does_not_tear_an_aligned_word() {
    let memory = exposed(24);
    thread::scope(|scope| {
        scope.spawn(|| (0..ROUNDS).for_each(|round| memory.write(5, &[round as u8; 14])));
        for _ in 0..ROUNDS {
            let mut copy = [0; 11];
            memory.read(5, &mut copy);
            for word in [&copy[3..], &memory.atomic(8).load(Relaxed).to_ne_bytes()] {
                assert_eq!(word, [word[0]; 8]);
            }
        }
    });
}

#[test]
#[should_panic = "not aligned to 8"]
fn an_atomic_must_be_aligned() {
    exposed(16).atomic(4);
}

#[test]
#[should_panic = "not within 16 bytes"]
fn a_copy_must_be_within_the_memory() {
    exposed(16).write(9, &[0; 8]);
}
