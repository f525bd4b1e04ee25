//! Memory that is unmapped while it is registered. An adapter has pinned the pages, and goes on using
//! them. The soft NIC has not, and fails the request.

use ferroce::raw::{Opcode, Region};
use ferroce::{QpState, RemoteKey, Status, Transport};
use ferroce_tests::Need::Soft;
use ferroce_tests::{End, Run, cases};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};
use std::ptr::NonNull;

cases! {
    a_remote_region_gives_an_access_error: Soft;
    a_local_region_gives_a_protection_error: Soft;
    a_receive_fails_when_its_message_comes: Soft;
    a_send_that_waits_fails_when_its_turn_comes: Soft;
}

/// The first half stays mapped.
const BYTES: usize = 256 << 10;
/// Each ends in the second half, and the longer ones start in the first.
const PARTS: [(usize, u32); 3] = [(BYTES - 8, 8), (BYTES / 2 - 100, 3000), (0, BYTES as u32)];

/// Maps memory of this kind, in place of what is at `start` if that is given.
fn map(start: Option<NonNull<u8>>, length: usize, rights: ProtFlags) -> NonNull<u8> {
    let flags = start.map_or(MapFlags::empty(), |_| MapFlags::MAP_FIXED) | MapFlags::MAP_PRIVATE;
    // SAFETY: it replaces nothing but a mapping of ours that no reference points into.
    unsafe { mmap_anonymous(start.map(NonNull::addr), length.try_into().unwrap(), rights, flags) }
        .unwrap()
        .cast()
}

fn region(end: &End) -> Region {
    let start = map(None, BYTES, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    let memory = NonNull::slice_from_raw_parts(start, BYTES);
    // SAFETY: no other mapping ever takes its place.
    unsafe { Region::register(&end.pd, memory, End::EVERY_RIGHT, None) }.unwrap()
}

/// The range stays reserved, as `free` leaves it in an arena, so that no later mapping gets it.
fn unmap(region: &Region) {
    let half = region.memory().cast::<u8>().as_ptr().wrapping_add(BYTES / 2);
    map(NonNull::new(half), BYTES / 2, ProtFlags::PROT_NONE);
}

fn requests() -> impl Iterator<Item = (Opcode, (usize, u32))> {
    let copies = PARTS.into_iter().flat_map(|part| [(Opcode::WRITE, part), (Opcode::READ, part)]);
    copies.chain([(Opcode::FETCH_AND_ADD, PARTS[0])])
}

fn a_remote_region_gives_an_access_error(run: &Run) {
    for (opcode, (start, length)) in requests() {
        let mut end = run.connected();
        let region = region(&end);
        unmap(&region);
        let (address, key) = run.swap((region.iova(), region.rkey().0));
        let work = end.work(opcode, 0..length as usize).at(address + start as u64, RemoteKey(key));
        run.a(|| end.fail(work, Status::REMOTE_ACCESS));
        // The first packets may still be on their way.
        end.go(QpState::Reset);
        end.memory.may_hold_anything(0..BYTES);
    }
}

fn a_local_region_gives_a_protection_error(run: &Run) {
    for (opcode, (start, length)) in requests().chain(PARTS.map(|part| (Opcode::SEND, part))) {
        let mut end = run.connected();
        let region = region(&end);
        run.b(|| end.receive(1, 0..BYTES));
        // The first request of a queue pair takes another way than the rest.
        run.a(|| _ = end.finish(end.work(Opcode::WRITE, 0..0)));
        unmap(&region);
        let work = end.work(opcode, 0..length as usize).from(&[region.sge(start, length)]);
        run.a(|| end.fail(work, Status::LOCAL_PROTECTION));
        // The first packets may still be on their way.
        end.go(QpState::Reset);
        end.memory.may_hold_anything(0..BYTES);
    }
}

fn a_receive_fails_when_its_message_comes(run: &Run) {
    let cases = PARTS.map(|part| (Transport::Rc, part));
    for (transport, (start, length)) in cases.into_iter().chain([(Transport::Uc, PARTS[1])]) {
        let mut end = run.connected_with(|qp| qp.transport(transport));
        let region = region(&end);
        // A message and an empty poll let the receiver get ready for the next.
        run.b(|| end.try_receive(1, &[region.sge(0, 8)]).unwrap());
        run.b(|| end.try_receive(2, &[region.sge(start, length)]).unwrap());
        run.a(|| _ = end.finish(end.work(Opcode::SEND, 0..8)));
        run.b(|| _ = end.expect(1, Status::SUCCESS));
        run.b(|| end.expect_nothing());
        unmap(&region);
        run.a(|| end.post(end.work(Opcode::SEND, 0..length as usize)));
        run.b(|| _ = end.expect(2, Status::LOCAL_PROTECTION));
    }
}

fn a_send_that_waits_fails_when_its_turn_comes(run: &Run) {
    let mut end = run.connected();
    let region = region(&end);
    run.a(|| {
        end.go(QpState::SendQueueDrained);
        end.post(end.work(Opcode::SEND, 0..8).from(&[region.sge(BYTES - 8, 8)]).id(2));
        unmap(&region);
    });
    run.b(|| end.receive(1, 0..8));
    run.a(|| {
        end.go(QpState::ReadyToSend);
        end.expect(2, Status::LOCAL_PROTECTION);
    });
}
