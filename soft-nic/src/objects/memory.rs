//! Memory regions and windows.

use super::{Device, ProtectionDomain};
use crate::local::{datagram, visitors};
use crate::nic::{Running, out_of_resources};
use crate::os;
use crate::shared::heap::Block;
use crate::shared::key_table::{Permit, Place};
use ferroce_driver::{
    Access, Error, ErrorKind, Handle, LocalKey, RemoteKey, Result, WindowType, check_limit,
    contract,
};
use std::ptr::NonNull;
use std::sync::Arc;

const REGISTER: &str = "register memory";

/// Registered memory.
pub struct Region {
    memory: NonNull<[u8]>,
    iova: u64,
    key: u32,
    registered: bool,
    /// The pages, if the library allocated them.
    block: Option<Arc<Block>>,
    nic: Arc<Running>,
}

// SAFETY: the region only records the pointer.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    pub(super) fn allocate(
        device: &Device,
        pd: &ProtectionDomain,
        length: usize,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        const OPERATION: &str = "allocate registered memory";
        device.domain(OPERATION, pd)?;
        // Registered pages are all resident. More than the machine has would end in a kill.
        let limit = os::installed_memory().min(device.nic.info.limits.region_bytes);
        check_limit(OPERATION, "the length", length as u64, limit)?;
        let block = (device.nic.heap.allocate(length))
            .map_err(|error| out_of_resources(OPERATION, "growing shared memory", error))?;
        let memory = NonNull::slice_from_raw_parts(block.start(), length);
        Self::register(device, pd, memory, Some(block), access, iova)
    }

    pub(super) fn register(
        device: &Device,
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        block: Option<Block>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Self> {
        let (nic, permit) =
            (&device.nic, Self::permit(device, pd, memory, block.as_ref(), access, iova)?);
        let (key, iova) = (nic.keys.add_region(permit)?, permit.iova);
        Ok(Self {
            memory,
            iova,
            key,
            registered: true,
            block: block.map(Arc::new),
            nic: nic.clone(),
        })
    }

    /// Gives it other rights, or another protection domain, under the same key.
    pub fn change(&mut self, device: &Device, pd: &ProtectionDomain, access: Access) -> Result<()> {
        self.nic.check_owner(REGISTER)?;
        assert!(self.registered, "its key is another's by now");
        let permit =
            Self::permit(device, pd, self.memory, self.block.as_deref(), access, Some(self.iova))?;
        self.revoke()?;
        self.nic.keys.publish_region(self.key, permit);
        Ok(())
    }

    /// Checks what is asked for, and faults the pages in.
    fn permit(
        device: &Device,
        pd: &ProtectionDomain,
        memory: NonNull<[u8]>,
        block: Option<&Block>,
        access: Access,
        iova: Option<u64>,
    ) -> Result<Permit> {
        let (nic, pd) = (&device.nic, device.domain(REGISTER, pd)?);
        let (address, length) = (memory.addr().get() as u64, memory.len() as u64);
        let iova = iova.unwrap_or(address);
        access.check_for_region()?;
        check_limit(REGISTER, "the length", length, nic.info.limits.region_bytes)?;
        ferroce_driver::check_iova(address, length, iova, os::page_size() as u64)?;
        let write = access.contains(Access::LOCAL_WRITE) || block.is_some();
        os::populate(memory, write).map_err(|error| match block {
            Some(_) => out_of_resources(REGISTER, "faulting pages in", error),
            None => {
                let need = if write { "writable, as LOCAL_WRITE needs" } else { "readable" };
                let cause = format_args!("the {length} bytes at {address:#x} are not all {need}");
                Error::new(ErrorKind::InvalidInput, REGISTER, cause)
            }
        })?;
        let place = Place { address, offset: block.map_or(0, Block::offset) };
        Ok(Permit { pd, access, qp: 0, iova, length, place })
    }

    /// Withdraws the key, and returns once no access through it can land.
    fn revoke(&self) -> Result<()> {
        let nic = &self.nic;
        // Sends that have completed at their sender must land while they still can.
        datagram::sort(nic);
        nic.cqs.all().iter().for_each(|cq| cq.settle());
        nic.keys.withdraw_region(self.key)?;
        nic.qps.all().iter().for_each(|qp| qp.pass_sender());
        for visitor in visitors::everyone(nic) {
            if !visitor.wait_until_gone(nic, Some(self.key)) {
                let block =
                    self.block.clone().ok_or_else(|| visitors::stalled("deregister memory"))?;
                nic.retired.keep(visitor, Some(self.key), block);
            }
        }
        Ok(())
    }
}

impl contract::Region for Region {
    fn memory(&self) -> NonNull<[u8]> {
        self.memory
    }

    fn lkey(&self) -> LocalKey {
        LocalKey(self.key)
    }

    fn rkey(&self) -> RemoteKey {
        RemoteKey(self.key)
    }

    fn handle(&self) -> Handle {
        Handle(self.key.into())
    }

    fn deregister(&mut self) -> Result<()> {
        let nic = &self.nic;
        if !self.registered || nic.generation.is_inherited() {
            return Ok(());
        }
        self.revoke()?;
        nic.keys.remove(self.key);
        nic.retired.sweep();
        (self.registered, self.block) = (false, None);
        self.memory = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        Ok(())
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if contract::Region::deregister(self).is_err() {
            std::mem::forget(self.block.take());
        }
    }
}

/// A revocable key to part of a region.
pub struct Window {
    key: u32,
    allocated: bool,
    nic: Arc<Running>,
}

impl Window {
    pub(super) fn new(device: &Device, pd: &ProtectionDomain, kind: WindowType) -> Result<Self> {
        let key = device.nic.keys.add_window(device.domain("create a memory window", pd)?, kind)?;
        Ok(Self { key, allocated: true, nic: device.nic.clone() })
    }
}

impl contract::Window for Window {
    fn initial_rkey(&self) -> RemoteKey {
        RemoteKey(self.key)
    }

    fn handle(&self) -> Handle {
        Handle(self.key.into())
    }

    fn deallocate(&mut self) -> Result<()> {
        let nic = &self.nic;
        if !self.allocated || nic.generation.is_inherited() {
            return Ok(());
        }
        // A bind that was still queued may have slipped in each time.
        while let Some(old) = nic.keys.withdraw_or_remove_window(self.handle()) {
            if !visitors::everyone(nic).iter().all(|peer| peer.wait_until_gone(nic, Some(old.key)))
            {
                return Err(visitors::stalled("destroy the memory window"));
            }
            nic.keys.release(&old);
        }
        self.allocated = false;
        Ok(())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        _ = contract::Window::deallocate(self);
    }
}
