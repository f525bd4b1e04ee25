//! The owner's record of its regions and windows, and the rules for changing them.
//!
//! A key ends in two steps. It is withdrawn, so that no new access starts; and once no access is
//! left (see `local::visitors`), what was behind it is released.

use crate::fault::Cause;
use crate::limits::KEYS;
use crate::os;
use crate::queue_pair::Qp;
use crate::shared::key_table::{KeyEntry, KeyTable, LOCAL_READ, Permit, Scope};
use crate::shared::layout::Control;
use crate::shared::segment::View;
use ferroce_driver::{Access, Binding, Error, ErrorKind, Handle, RemoteKey, Result, WindowType};
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, Weak};

/// An index rests behind this many others before it is reused, so that stale keys keep failing.
const QUARANTINE: usize = 4096;

pub(crate) struct Keys {
    /// The table that this process trusts. Peers read, and could scribble on, the shared one.
    pub(crate) table: KeyTable,
    shared: KeyTable,
    book: Mutex<Book>,
}

#[derive(Default)]
struct Book {
    objects: Vec<Object>,
    free: VecDeque<usize>,
}

struct Object {
    /// The key that it was created with, which is also its handle.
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
    promised: u32,
    live: bool,
    /// The region that it holds on to. That lasts beyond `live`, until no access is left.
    region: Option<usize>,
    /// The only queue pair that can reach a type 2 window.
    qp: Weak<Qp>,
}

/// A window's withdrawn key, which peers may still be using.
pub(crate) struct Withdrawn {
    pub(crate) key: u32,
    /// The only queue pair to look at, if there is one.
    pub(crate) qp: Option<Arc<Qp>>,
}

impl Keys {
    pub(super) fn new(control: &View<Control>, salt: u32) -> io::Result<Self> {
        let private = View::<[KeyEntry]>::private(KEYS)?;
        Ok(Self {
            table: KeyTable::new(private.map(|all| &all.as_chunks().0[0]), salt),
            shared: KeyTable::new(control.map(|control| &control.keys), salt),
            book: Mutex::default(),
        })
    }

    fn publish(&self, key: u32, permit: &Permit) {
        self.table.publish(key, permit);
        self.shared.publish(key, permit);
    }

    fn withdraw(&self, key: u32) {
        self.shared.withdraw(key);
        self.table.withdraw(key);
    }

    fn add(&self, operation: &'static str, kind: impl FnOnce(u32) -> Kind) -> Result<u32> {
        let random = os::random().map_err(|error| Error::system(operation, "getrandom", error))?;
        let mut book = self.book.lock().unwrap();
        if book.free.len() <= QUARANTINE && book.objects.len() < KEYS {
            let fresh = book.objects.len();
            book.objects.push(Object { key: 0, kind: Kind::Free });
            book.free.push_front(fresh);
        }
        let Some(index) = book.free.pop_front() else {
            let cause = format_args!("the process has {KEYS} regions and windows, the limit");
            return Err(Error::new(ErrorKind::LimitExceeded, operation, cause)
                .with_remedy("register fewer, larger regions and split them"));
        };
        let object = &mut book.objects[index];
        let mut key = self.table.key_for(index, random as u32);
        if key >> 8 == object.key >> 8 {
            key ^= 1 << 30;
        }
        *object = Object { key, kind: kind(key) };
        Ok(key)
    }

    pub(crate) fn add_region(&self, permit: Permit) -> Result<u32> {
        let key = self.add("register memory", |_| Kind::Region { windows: 0 })?;
        self.publish_region(key, permit);
        Ok(key)
    }

    /// The key must be new, or withdrawn and no longer in use.
    pub(crate) fn publish_region(&self, key: u32, permit: Permit) {
        self.publish(key, &Permit { access: permit.access | LOCAL_READ, ..permit });
    }

    pub(crate) fn add_window(&self, pd: u32, kind: WindowType) -> Result<u32> {
        self.add("create a memory window", |key| {
            let qp = Weak::new();
            Kind::Window(Window { kind, pd, key, promised: key, live: false, region: None, qp })
        })
    }

    pub(crate) fn withdraw_region(&self, key: u32) -> Result<()> {
        let book = self.book.lock().unwrap();
        if let Kind::Region { windows: count @ 1.. } = book.objects[self.table.index_of(key)].kind {
            let cause = format_args!("memory windows are bound to it ({count})");
            return Err(Error::new(ErrorKind::Busy, "deregister memory", cause)
                .with_remedy("invalidate or destroy them first"));
        }
        self.withdraw(key);
        Ok(())
    }

    /// Forgets a region whose key is withdrawn and no longer in use.
    pub(crate) fn remove(&self, key: u32) {
        self.book.lock().unwrap().remove(self.table.index_of(key));
    }

    /// The key for a type 1 window's next binding.
    pub(crate) fn promise_key(&self, handle: Handle) -> Option<RemoteKey> {
        let mut book = self.book.lock().unwrap();
        let window = book.by_handle(&self.table, handle).filter(|w| w.kind == WindowType::Type1)?;
        window.promised = RemoteKey(window.promised).next().0;
        Some(RemoteKey(window.promised))
    }

    /// Binds a window. If an earlier binding is in the way, this withdraws it and returns it
    /// instead; call again after `release`. A refusal changes nothing.
    pub(crate) fn bind(
        &self,
        qp: &Arc<Qp>,
        kind: WindowType,
        (handle, key, binding): (Handle, RemoteKey, &Binding),
    ) -> Result<Option<Withdrawn>, Cause> {
        let mut book = self.book.lock().unwrap();
        let window = book
            .by_handle(&self.table, handle)
            .filter(|w| w.kind == kind)
            .ok_or(Cause::NotAWindow)?;
        let zero_based = binding.access.contains(Access::ZERO_BASED);
        match kind {
            _ if window.pd != qp.scope.pd => return Err(Cause::OtherDomain),
            WindowType::Type1 if zero_based => return Err(Cause::BadBinding),
            WindowType::Type2 if window.live => return Err(Cause::WindowInUse),
            WindowType::Type2 if binding.length == 0 => return Err(Cause::BadBinding),
            _ => {}
        }
        let (region, need) =
            (binding.region.0 as u32, LOCAL_READ | binding.access.needed_to_bind());
        let scope = Scope { pd: window.pd, qp: 0 };
        let place = (binding.length != 0)
            .then(|| self.table.check(region, scope, need, binding.addr, binding.length))
            .transpose()?;
        if let Some(withdrawn) = self.withdraw_binding(window) {
            return Ok(Some(withdrawn));
        }
        window.key = window.key & !0xff | key.0 & 0xff;
        let Some(place) = place else { return Ok(None) };
        let permit = Permit {
            pd: window.pd,
            access: binding.access & Access::REMOTE,
            qp: if kind == WindowType::Type2 { qp.scope.qp } else { 0 },
            iova: if zero_based { 0 } else { binding.addr },
            length: binding.length,
            place,
        };
        self.publish(window.key, &permit);
        let region = self.table.index_of(region);
        (window.live, window.region) = (true, Some(region));
        if kind == WindowType::Type2 {
            window.qp = Arc::downgrade(qp);
        }
        if let Kind::Region { windows } = &mut book.objects[region].kind {
            *windows += 1;
        }
        Ok(None)
    }

    /// Withdraws a type 2 window's key at its owner's request.
    pub(crate) fn invalidate(&self, pd: u32, key: u32) -> Result<Option<Withdrawn>, Cause> {
        let mut book = self.book.lock().unwrap();
        Ok(self.withdraw_binding(book.type_2(&self.table, pd, key)?))
    }

    /// Checks a peer's request, on `qp`, to invalidate a key; and carries it out if `commit`. No
    /// access can be left: only that peer could make one, and it waits for this request.
    pub(crate) fn invalidate_for(&self, qp: &Arc<Qp>, key: u32, commit: bool) -> Result<(), Cause> {
        let mut book = self.book.lock().unwrap();
        let window = book.type_2(&self.table, qp.scope.pd, key)?;
        if !window.live {
            return Err(Cause::BadKey);
        }
        if window.qp.as_ptr() != Arc::as_ptr(qp) {
            return Err(Cause::OtherQueuePair);
        }
        if commit {
            self.withdraw_binding(window);
            book.let_go(self.table.index_of(key));
        }
        Ok(())
    }

    /// Forgets a window. If a binding is in the way, this withdraws it and returns it instead.
    pub(crate) fn withdraw_or_remove_window(&self, handle: Handle) -> Option<Withdrawn> {
        let mut book = self.book.lock().unwrap();
        let withdrawn = self.withdraw_binding(book.by_handle(&self.table, handle)?);
        if withdrawn.is_none() {
            book.remove(self.table.index_of(handle.0 as u32));
        }
        withdrawn
    }

    fn withdraw_binding(&self, window: &mut Window) -> Option<Withdrawn> {
        window.region?;
        self.withdraw(window.key);
        window.live = false;
        Some(Withdrawn { key: window.key, qp: window.qp.upgrade() })
    }

    /// Lets go of the region behind a window's key, now that no access through it is left.
    pub(crate) fn release(&self, withdrawn: &Withdrawn) {
        let (mut book, index) = (self.book.lock().unwrap(), self.table.index_of(withdrawn.key));
        if book.window(index).is_some_and(|window| window.key == withdrawn.key && !window.live) {
            book.let_go(index);
        }
    }
}

impl Book {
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

    fn let_go(&mut self, index: usize) {
        if let Some(region) = self.window(index).and_then(|window| window.region.take())
            && let Kind::Region { windows } = &mut self.objects[region].kind
        {
            *windows -= 1;
        }
    }
}
