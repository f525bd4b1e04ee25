//! The key table's sequence lock, and the revocation of a key that a peer is using.

#[path = "../../src/shm/hazard.rs"]
mod hazard;
#[path = "../../src/shm/key_entry.rs"]
mod key_entry;

/// loom treats a `SeqCst` access as `AcqRel`, and models only `SeqCst` fences. These atomics put a fence
/// after each `SeqCst` store and before each `SeqCst` load. An access of any other ordering gets none.
mod atomic {
    pub(super) use loom::sync::atomic::{Ordering, fence};

    fn fence_if_seq_cst(ordering: Ordering) {
        if ordering == Ordering::SeqCst {
            fence(ordering);
        }
    }

    macro_rules! atomics {
        ($($name:ident: $value:ty),*) => {$(
            #[derive(Default)]
            pub(crate) struct $name(loom::sync::atomic::$name);

            impl $name {
                pub(crate) fn load(&self, ordering: Ordering) -> $value {
                    fence_if_seq_cst(ordering);
                    self.0.load(ordering)
                }

                pub(crate) fn store(&self, value: $value, ordering: Ordering) {
                    self.0.store(value, ordering);
                    fence_if_seq_cst(ordering);
                }

                pub(crate) fn swap(&self, value: $value, ordering: Ordering) -> $value {
                    let old = self.0.swap(value, ordering);
                    fence_if_seq_cst(ordering);
                    old
                }
            }
        )*};
    }

    atomics!(AtomicU32: u32, AtomicU64: u64);
}

use hazard::{Hazard, HazardSlot};
use key_entry::{KeyEntry, MrEntry};
use loom::cell::UnsafeCell;
use loom::thread;
use std::sync::Arc;

const QP: u32 = 7;

/// An entry whose every field tells which key it was published for.
fn entry_of(key: u32) -> MrEntry {
    let wide = u64::from(key);
    MrEntry {
        pd: key,
        access: key,
        qp: key,
        iova: wide,
        length: wide,
        address: wide,
        offset: wide,
        region: key,
    }
}

#[test]
fn a_key_never_gets_the_fields_of_the_key_that_replaces_it() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let entry = Arc::new(KeyEntry::default());
        entry.publish(1, &entry_of(1));
        let owner = thread::spawn({
            let entry = entry.clone();
            move || {
                entry.withdraw();
                entry.publish(2, &entry_of(2));
            }
        });
        for key in [1, 2] {
            assert!(entry.read(key).is_none_or(|(found, _)| found == entry_of(key)));
        }
        owner.join().unwrap();
    });
}

#[test]
fn a_key_that_is_published_again_has_all_its_old_fields_or_all_its_new_ones() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.check(|| {
        let entry = Arc::new(KeyEntry::default());
        entry.publish(1, &entry_of(1));
        let (_, first) = entry.read(1).unwrap();
        let owner = thread::spawn({
            let entry = entry.clone();
            move || {
                entry.withdraw();
                entry.publish(1, &entry_of(2));
            }
        });
        if let Some((found, version)) = entry.read(1) {
            assert_eq!(found, entry_of(if version == first { 1 } else { 2 }));
        }
        owner.join().unwrap();
        assert!(!entry.is_at(first));
    });
}

#[derive(Default)]
struct Region {
    entry: KeyEntry,
    peer: HazardSlot,
    memory: UnsafeCell<u32>,
}

// SAFETY: that the two sides never touch the memory at once is what is tested.
unsafe impl Sync for Region {}

#[test]
fn memory_is_reused_only_after_a_peers_last_access() {
    revoke_beside(|slot| slot.publish(Hazard::active(QP, 1)));
}

#[test]
fn the_flag_of_a_post_protects_as_a_hazard_does() {
    revoke_beside(|slot| {
        slot.begin_post();
        atomic::fence(atomic::Ordering::SeqCst);
        assert!(slot.is_posting());
    });
}

/// The peer has used the key before, and uses the key again after `enter`.
fn revoke_beside(enter: fn(&HazardSlot)) {
    loom::model(move || {
        let region = Arc::new(Region::default());
        region.entry.publish(1, &entry_of(1));
        region.peer.publish(Hazard::active(QP, 1));
        region.peer.retreat(Hazard::NONE);
        let peer = thread::spawn({
            let region = region.clone();
            move || {
                enter(&region.peer);
                if region.entry.read(1).is_some() {
                    // loom fails the test if this access races with the owner's.
                    region.memory.with_mut(|_| ());
                }
                region.peer.retreat(Hazard::NONE);
            }
        });
        region.entry.withdraw();
        while region.peer.get() == Hazard::active(QP, 1) {
            thread::yield_now();
        }
        region.memory.with_mut(|_| ());
        peer.join().unwrap();
        assert_eq!(region.entry.read(1), None);
    });
}
