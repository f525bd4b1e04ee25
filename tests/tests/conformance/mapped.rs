//! A peer's memory, mapped for the program's own loads and stores.

use ferroce::{Access, MappedMemory, QpState, RemoteKey, RemoteSlice};
use ferroce_tests::Need::{Local, Soft, Unchecked};
use ferroce_tests::{Block, End, MemoryKind, Run, cases};

cases! {
    only_library_memory_is_mapped_and_only_as_its_key_allows: Local, Soft, Unchecked;
    a_mapping_that_outlasts_its_region_reaches_no_later_memory: Local, Soft, Unchecked;
    a_mapping_ends_with_its_own_queue_pair: Local, Soft, Unchecked;
}

fn map(end: &End, block: &Block, length: usize, access: Access) -> Option<MappedMemory> {
    end.qp.map(RemoteSlice::new(block.peer.0, length, block.peer.1), access)
}

fn can_map(run: &Run) -> bool {
    run.memory == MemoryKind::Library && std::env::var_os("FERROCE_PROFILE").is_none()
}

fn only_library_memory_is_mapped_and_only_as_its_key_allows(run: &Run) {
    let mut end = run.connected();
    let readable = Block::new(run, &end.pd, 100, Access::REMOTE_READ);
    let foreign = Block::new(run, &run.device.protection_domain().unwrap(), 100, End::EVERY_RIGHT);
    let mapped = map(&end, &end.memory, End::BYTES, Access::REMOTE_WRITE);
    assert_eq!(mapped.is_some(), can_map(run));
    assert_eq!(map(&end, &readable, 100, Access::REMOTE_READ).is_some(), can_map(run));
    let bad_key = RemoteSlice::new(end.memory.peer.0, 8, RemoteKey(!end.memory.peer.1.0));
    assert!(end.qp.map(bad_key, Access::REMOTE_READ).is_none());
    assert!(map(&end, &readable, 101, Access::REMOTE_READ).is_none());
    assert!(map(&end, &readable, 100, Access::REMOTE_WRITE).is_none());
    assert!(map(&end, &foreign, 100, Access::REMOTE_READ).is_none());
    run.swap(());
    let Some(mapped) = mapped else { return };

    run.a(|| {
        let mut found = vec![0; 5000];
        mapped.read(7, &mut found);
        assert!(mapped.is_valid() && found == end.memory.theirs[7..5007]);
        mapped.write(9, &end.memory.get(9..4000));
    });
    run.b(|| {
        end.memory.holds_theirs(9..4000);
        end.go(QpState::Error);
    });
    run.a(|| assert!(!mapped.is_valid()));
}

fn a_mapping_that_outlasts_its_region_reaches_no_later_memory(run: &Run) {
    const BYTES: usize = 1 << 20;
    let end = run.connected();
    let mut block = Block::new(run, &end.pd, BYTES, End::EVERY_RIGHT);
    let (place, mut mapped) = (block.pointer(0), map(&end, &block, BYTES, Access::REMOTE_WRITE));
    assert_eq!(mapped.is_some(), can_map(run));
    run.swap(());
    block.deregister();
    let successor = end.pd.buffer(BYTES).unwrap();
    run.swap(());
    if let Some(mapped) = mapped.take() {
        assert!(!mapped.is_valid());
        mapped.write(0, &vec![1; BYTES]);
    }
    run.swap(());
    assert!(successor[..] == vec![0; BYTES]);
    // The next deregistration finds that the mapping is gone, and frees the pages.
    drop(successor);
    let next = end.pd.buffer(BYTES).unwrap();
    assert!(!can_map(run) || (next.as_ptr() == place && next[..] == vec![0; BYTES]));
}

fn a_mapping_ends_with_its_own_queue_pair(run: &Run) {
    let mut end = run.connected();
    let mapped = map(&end, &end.memory, End::BYTES, Access::REMOTE_WRITE);
    assert_eq!(mapped.as_ref().is_some_and(MappedMemory::is_valid), can_map(run));
    run.swap(());
    run.a(|| {
        end.go(QpState::Error);
        assert!(!mapped.is_some_and(|mapped| mapped.is_valid()));
    });
}
