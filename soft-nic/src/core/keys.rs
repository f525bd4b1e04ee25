//! The owner's registry of its memory regions and windows, and the rules for changing them.
//!
//! A key ends in two steps. First the key is withdrawn, so that no new access starts. Once no access
//! is left (see `revoke`), the memory behind the key is released.

use super::key_user::RegionEntry;
use crate::limits::KEYS;
use crate::shm::key_entry::{KeyEntry, MrEntry};
use crate::shm::key_table::{KeyTable, LOCAL_READ, Scope};
use crate::shm::layout::Control;
use crate::shm::segment::View;
use crate::sys;
use crate::wc_error::Cause;
use ferroce_driver::{
    Access, Binding, Error, ErrorKind, Handle, QpNumber, RemoteKey, Result, WindowType,
};
use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;

/// A free index waits behind this many others before it is reused, so that stale keys keep failing.
const QUARANTINE: usize = 4096;

pub(crate) struct Keys {
    /// The table that this process trusts. Peers read, and could scribble on, the shared one.
    pub(super) table: KeyTable,
    shared: KeyTable,
    registry: Mutex<KeyRegistry>,
}

#[derive(Default)]
struct KeyRegistry {
    objects: Vec<Object>,
    free: VecDeque<usize>,
}

struct Object {
    /// The key that the object was created with, which is also the object's handle.
    key: u32,
    kind: Kind,
}

enum Kind {
    Free,
    Region { windows: u32 },
    Window(Window),
}

struct Window {
    kind: WindowType,
    pd: u32,
    /// The key of the latest binding that was carried out.
    key: u32,
    /// The key of the latest binding that was posted, for type 1.
    next_key: u32,
    live: bool,
    /// The region that the window is bound to. The binding outlasts `live`, until no access is left.
    region: Option<usize>,
    /// The only QP that can reach a type 2 window, with its serial number.
    qp: Option<(QpNumber, u32)>,
}

/// A window's withdrawn key, which peers may still be using.
pub(crate) struct Withdrawn {
    pub(crate) key: u32,
    /// The only QP that could use the key, with its serial number, if the window is of type 2.
    pub(crate) qp: Option<(QpNumber, u32)>,
}

impl Keys {
    pub(super) fn new(control: &View<Control>, salt: u32) -> io::Result<Self> {
        let private = View::<[KeyEntry]>::private(KEYS)?;
        Ok(Self {
            table: KeyTable::new(private.map(|all| &all.as_chunks().0[0]), salt),
            shared: KeyTable::new(control.map(|control| &control.keys), salt),
            registry: Mutex::default(),
        })
    }

    fn publish(&self, key: u32, entry: &MrEntry) {
        self.table.entry(key).publish(key, entry);
        self.shared.entry(key).publish(key, entry);
    }

    fn withdraw(&self, key: u32) {
        self.shared.entry(key).withdraw();
        self.table.entry(key).withdraw();
    }

    fn add(
        &self,
        operation: &'static str,
        access: Access,
        kind: impl FnOnce(u32) -> Kind,
    ) -> Result<u32> {
        let random = sys::random().map_err(|error| Error::system(operation, "getrandom", error))?;
        let mut registry = self.registry.lock().unwrap();
        if registry.free.len() <= QUARANTINE && registry.objects.len() < KEYS {
            let fresh = registry.objects.len();
            registry.objects.push(Object { key: 0, kind: Kind::Free });
            registry.free.push_front(fresh);
        }
        let Some(index) = registry.free.pop_front() else {
            return Err(Error::too_many(operation, KEYS, "regions and windows")
                .with_remedy("register fewer, larger regions and split them"));
        };
        let object = &mut registry.objects[index];
        let mut key = self.table.key_for(index, random as u32, access);
        if key >> 8 == object.key >> 8 {
            key ^= 1 << 30;
        }
        *object = Object { key, kind: kind(key) };
        Ok(key)
    }

    pub(crate) fn add_region(&self, entry: RegionEntry) -> Result<u32> {
        let key = self.add("register memory", entry.access(), |_| Kind::Region { windows: 0 })?;
        self.publish_region(key, entry);
        Ok(key)
    }

    /// The key must be new, or withdrawn and no longer in use.
    pub(crate) fn publish_region(&self, key: u32, entry: RegionEntry) {
        let entry = entry.get();
        self.publish(key, &MrEntry { access: entry.access | LOCAL_READ.bits(), ..entry });
    }

    pub(crate) fn add_window(&self, pd: u32, kind: WindowType) -> Result<u32> {
        self.add("create a memory window", Access::empty(), |key| {
            let qp = None;
            Kind::Window(Window { kind, pd, key, next_key: key, live: false, region: None, qp })
        })
    }

    pub(crate) fn withdraw_region(&self, key: u32) -> Result<()> {
        let registry = self.registry.lock().unwrap();
        if let Kind::Region { windows: count @ 1.. } =
            registry.objects[self.table.index_of(key)].kind
        {
            let cause = format_args!("memory windows are bound to it ({count})");
            return Err(Error::new(ErrorKind::Busy, "deregister memory", cause)
                .with_remedy("invalidate or destroy the windows first"));
        }
        self.withdraw(key);
        Ok(())
    }

    /// Whether windows keep a region from being deregistered.
    pub(crate) fn has_windows(&self, key: u32) -> bool {
        matches!(
            self.registry.lock().unwrap().objects[self.table.index_of(key)].kind,
            Kind::Region { windows: 1.. }
        )
    }

    /// Forgets a region whose key is withdrawn and no longer in use.
    pub(crate) fn remove(&self, key: u32) {
        self.registry.lock().unwrap().remove(self.table.index_of(key));
    }

    /// The key for a type 1 window's next binding.
    pub(crate) fn reserve_next_key(&self, handle: Handle) -> Option<RemoteKey> {
        let mut registry = self.registry.lock().unwrap();
        let window =
            registry.by_handle(&self.table, handle).filter(|w| w.kind == WindowType::Type1)?;
        window.next_key = RemoteKey(window.next_key).next().0;
        Some(RemoteKey(window.next_key))
    }

    /// Binds a window. If the window is still bound, this only withdraws the old key and returns
    /// it; call again after `release`. A refusal changes nothing.
    pub(crate) fn bind(
        &self,
        (number, qp): (QpNumber, Scope),
        kind: WindowType,
        (handle, key, binding): (Handle, RemoteKey, &Binding),
    ) -> Result<Option<Withdrawn>, Cause> {
        let mut registry = self.registry.lock().unwrap();
        let window = registry
            .by_handle(&self.table, handle)
            .filter(|w| w.kind == kind)
            .ok_or(Cause::NotAWindow)?;
        let zero_based = binding.access.contains(Access::ZERO_BASED);
        match kind {
            _ if window.pd != qp.pd => return Err(Cause::OtherDomain),
            WindowType::Type1 if zero_based => return Err(Cause::BadBinding),
            WindowType::Type2 if window.live => return Err(Cause::WindowInUse),
            WindowType::Type2 if binding.length == 0 => return Err(Cause::BadBinding),
            _ => {}
        }
        let (region, need) =
            (binding.region.0 as u32, LOCAL_READ | binding.access.needed_to_bind());
        let scope = Scope { pd: window.pd, qp: 0 };
        let place = (binding.length != 0)
            .then(|| self.table.check(region, scope, need, (binding.addr, binding.length)))
            .transpose()?;
        if let Some(withdrawn) = self.withdraw_binding(window) {
            return Ok(Some(withdrawn));
        }
        window.key = window.key & !0xff | key.0 & 0xff;
        let Some(place) = place else { return Ok(None) };
        let scope = Scope { qp: if kind == WindowType::Type2 { qp.qp } else { 0 }, ..scope };
        let iova = if zero_based { 0 } else { binding.addr };
        let entry = place.entry(scope, binding.access & Access::REMOTE, iova, binding.length);
        self.publish(window.key, &entry);
        let region = self.table.index_of(region);
        (window.live, window.region) = (true, Some(region));
        if kind == WindowType::Type2 {
            window.qp = Some((number, qp.qp));
        }
        if let Kind::Region { windows } = &mut registry.objects[region].kind {
            *windows += 1;
        }
        Ok(None)
    }

    /// Withdraws a type 2 window's key at its owner's request.
    pub(crate) fn invalidate(&self, pd: u32, key: u32) -> Result<Option<Withdrawn>, Cause> {
        let mut registry = self.registry.lock().unwrap();
        Ok(self.withdraw_binding(registry.type_2(&self.table, pd, key)?))
    }

    /// Checks a peer's request, on `qp`, to invalidate a key; and with `commit` carries the request
    /// out. No access can be left: only that peer could make one, and the peer waits for this request.
    pub(crate) fn invalidate_for(&self, qp: Scope, key: u32, commit: bool) -> Result<(), Cause> {
        let mut registry = self.registry.lock().unwrap();
        let window = registry.type_2(&self.table, qp.pd, key)?;
        if !window.live {
            return Err(Cause::BadKey);
        }
        if window.qp.is_none_or(|(_, serial)| serial != qp.qp) {
            return Err(Cause::OtherQueuePair);
        }
        if commit {
            self.withdraw_binding(window);
            registry.unbind(self.table.index_of(key));
        }
        Ok(())
    }

    /// Forgets a window. If the window is still bound, this only withdraws its key and returns the key.
    pub(crate) fn withdraw_or_remove_window(&self, handle: Handle) -> Option<Withdrawn> {
        let mut registry = self.registry.lock().unwrap();
        let withdrawn = self.withdraw_binding(registry.by_handle(&self.table, handle)?);
        if withdrawn.is_none() {
            registry.remove(self.table.index_of(handle.0 as u32));
        }
        withdrawn
    }

    fn withdraw_binding(&self, window: &mut Window) -> Option<Withdrawn> {
        window.region?;
        self.withdraw(window.key);
        window.live = false;
        Some(Withdrawn { key: window.key, qp: window.qp })
    }

    /// Unbinds a window from its region, now that no access through the window's key is left.
    pub(crate) fn release(&self, withdrawn: &Withdrawn) {
        let (mut registry, index) =
            (self.registry.lock().unwrap(), self.table.index_of(withdrawn.key));
        if registry.window(index).is_some_and(|window| window.key == withdrawn.key && !window.live)
        {
            registry.unbind(index);
        }
    }
}

impl KeyRegistry {
    fn remove(&mut self, index: usize) {
        self.objects[index].kind = Kind::Free;
        self.free.push_back(index);
    }

    fn window(&mut self, index: usize) -> Option<&mut Window> {
        match &mut self.objects.get_mut(index)?.kind {
            Kind::Window(window) => Some(window),
            _ => None,
        }
    }

    fn by_handle(&mut self, table: &KeyTable, handle: Handle) -> Option<&mut Window> {
        let index = table.index_of(handle.0 as u32);
        (u64::from(self.objects.get(index)?.key) == handle.0).then(|| self.window(index))?
    }

    fn type_2(&mut self, table: &KeyTable, pd: u32, key: u32) -> Result<&mut Window, Cause> {
        match self.window(table.index_of(key)) {
            Some(window) if window.kind != WindowType::Type2 => Err(Cause::NotAWindow),
            Some(window) if window.key != key => Err(Cause::BadKey),
            Some(window) if window.pd != pd => Err(Cause::OtherDomain),
            window => window.ok_or(Cause::NotAWindow),
        }
    }

    fn unbind(&mut self, index: usize) {
        if let Some(region) = self.window(index).and_then(|window| window.region.take())
            && let Kind::Region { windows } = &mut self.objects[region].kind
        {
            *windows -= 1;
        }
    }
}
