//! What the safe API registers with an adapter, and which addresses and keys it posts.

use ferroce::raw::{Region, SendFlags, Sge};
use ferroce::{
    Access, Capabilities, Completion, CompletionQueue, Device, Memory, ProtectionDomain,
    QpAttributes, QpState, QueuePair, RemoteKey, RemoteSlice, Request, Status,
};
use ferroce_mock_adapter::tables::{connectx4, iwarp};
use ferroce_mock_adapter::{Adapter, Record, Registration, install, registrations};
use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous};

const REMOTE: RemoteSlice = RemoteSlice::new(4096, 1 << 30, RemoteKey(1));
const IOVA: u64 = 0x7700_0000;

struct Host {
    qp: QueuePair,
    cq: CompletionQueue,
    pd: ProtectionDomain,
}

impl Host {
    fn with(adapter: Adapter) -> Self {
        let name = adapter.name;
        install([adapter]);
        let device = Device::builder().device(name).open().unwrap();
        let (pd, cq) = (device.protection_domain().unwrap(), device.completion_queue(256).unwrap());
        let mut qp = pd.queue_pair(&cq).send_sges(3).build().unwrap();
        if device.info().capabilities.contains(Capabilities::CONNECT_BY_ADDRESS) {
            qp.connect(&qp.address()).unwrap();
        } else {
            qp.modify(&QpAttributes::to(QpState::ReadyToSend)).unwrap();
        }
        Self { qp, cq, pd }
    }

    fn record(&self) -> Record {
        // SAFETY: this thread has one queue pair, which is alive.
        unsafe { ferroce_mock_adapter::record() }
    }

    fn set_completions(&self, completions: &[(u64, Status)]) {
        // SAFETY: as in `record`.
        unsafe { ferroce_mock_adapter::set_completions(completions) }
    }

    fn completion(&mut self) -> Completion {
        self.cq.poll().unwrap().next().unwrap()
    }

    /// Writes `bytes` where the last request, a read, has asked for them.
    fn answer_read(&self, bytes: &[u8]) {
        let (_, sge) = self.record().request;
        assert!(region_of(sge).access.contains(Access::LOCAL_WRITE | Access::REMOTE_WRITE));
        assert!(bytes.len() <= region_of(sge).length);
        // SAFETY: the bytes are registered, and the read has not completed.
        unsafe { (sge.addr as *mut u8).copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

/// The region that `sge` names. The entry must lie within the region by its virtual address, which
/// is how mlx5 and rdmavt read a local entry, and by its iova, which is how the others do.
#[track_caller]
fn region_of(sge: Sge) -> Registration {
    let region = registrations().into_iter().find(|region| region.key == sge.lkey.0).unwrap();
    assert_eq!(region.iova, region.addr);
    let end = region.addr + region.length as u64;
    assert!(region.addr <= sge.addr && sge.addr + u64::from(sge.length) <= end, "{sge:?}");
    region
}

/// The regions that have `right`, and any of the `length` bytes at `start`.
fn granting(right: Access, start: *const u8, length: usize) -> Vec<Registration> {
    let (start, end) = (start as u64, start as u64 + length as u64);
    let mut all = registrations();
    all.retain(|region| region.addr < end && start < region.addr + region.length as u64);
    all.retain(|region| region.access.contains(right));
    all
}

/// A page that is mapped as a shared file would be. It is never unmapped.
fn shared_page() -> &'static mut [u8] {
    let (length, rights) = (4096.try_into().unwrap(), ProtFlags::PROT_READ | ProtFlags::PROT_WRITE);
    // SAFETY: the mapping is new, and has that length.
    unsafe {
        let start = mmap_anonymous(None, length, rights, MapFlags::MAP_SHARED).unwrap();
        std::slice::from_raw_parts_mut(start.cast().as_ptr(), length.get())
    }
}

#[test]
fn local_entries_have_the_virtual_address_whatever_the_iova() {
    for adapter in [connectx4(), iwarp()] {
        let mut host = Host::with(adapter);
        let whole = host.pd.expose(Access::REMOTE).iova(IOVA).allocate(64).unwrap();
        let part = whole.slice(8..16);
        host.qp.receive(0, part.clone()).unwrap();
        let mut entries = vec![part.sge(), host.record().receive];
        host.qp.post(Request::send(part.clone())).unwrap();
        entries.push(host.record().request.1);
        host.qp.post(Request::read(vec![Memory::from(part.clone())], REMOTE)).unwrap();
        entries.push(host.record().request.1);
        for sge in entries {
            assert_eq!(sge.addr, part.as_ptr() as u64);
            assert!(region_of(sge).access.contains(Access::LOCAL_WRITE));
        }

        let remote = part.remote();
        let region = registrations().into_iter().find(|region| region.key == remote.rkey().0);
        assert_eq!((remote.addr(), region.unwrap().iova), (IOVA + 8, IOVA));
        drop((host, whole, part));
        assert_eq!(registrations(), []);
    }
}

#[test]
fn a_raw_regions_entries_have_the_virtual_address_and_its_lkey_goes_with_its_iova() {
    let host = Host::with(connectx4());
    let mut region = Region::allocate(&host.pd, 64, Access::LOCAL_WRITE, Some(IOVA)).unwrap();
    let sge = region.sge(8, 8);
    assert_eq!(sge.addr, region.memory().addr().get() as u64 + 8);
    assert_eq!(region_of(sge).access, Access::LOCAL_WRITE);
    assert!(registrations().iter().any(|r| (r.key, r.iova) == (region.lkey().0, region.iova())));
    region.deregister().unwrap();
    assert_eq!(registrations(), []);
}
