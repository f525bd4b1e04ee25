//! libc calls by which programs look for a device behind the libraries' backs.
//!
//! Paths below `/sys/class/infiniband*` and `/dev/infiniband` lead into the folder that
//! `FERROCE_SYSFS` names. Those hooks allocate nothing and take no lock, so they are as safe in a
//! signal handler as libc's own; and their frames own nothing, so a cancellation may pass through.

use libc::{c_char, c_int, c_void};
use std::ffi::CStr;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};

const REDIRECTED: [&CStr; 2] = [c"/sys/class/infiniband", c"/dev/infiniband"];
const OLDEST_GLIBC: &CStr =
    if cfg!(target_arch = "x86_64") { c"GLIBC_2.2.5" } else { c"GLIBC_2.17" };

/// No call here takes more than five integers or pointers, which both of our targets pass in
/// registers, variadic or not.
type Call = unsafe extern "C-unwind" fn(usize, usize, usize, usize, usize) -> isize;

/// The function that a hook stands in front of.
struct Next {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Next {
    const fn new(name_with_nul: &'static str) -> Self {
        Self { name: name_with_nul, address: AtomicPtr::new(ptr::null_mut()) }
    }

    fn get(&self) -> Option<Call> {
        let (mut address, name) = (self.address.load(Relaxed), self.name.as_ptr().cast());
        // SAFETY: the name ends with a zero, and is that of a function.
        unsafe {
            if address.is_null() {
                address = libc::dlsym(libc::RTLD_NEXT, name);
                if address.is_null() {
                    // `__xstat` and its like are left only for old programs.
                    address = libc::dlvsym(libc::RTLD_NEXT, name, OLDEST_GLIBC.as_ptr());
                }
                self.address.store(address, Relaxed);
            }
            std::mem::transmute::<*mut c_void, Option<Call>>(address)
        }
    }

    unsafe fn call(&self, [a, b, c, d, e]: [usize; 5]) -> isize {
        let Some(next) = self.get() else {
            nix::errno::Errno::ENOSYS.set();
            return -1;
        };
        // SAFETY: passed on from the caller.
        unsafe { next(a, b, c, d, e) }
    }

    /// `arguments[at]` is a path, or null.
    unsafe fn call_with_path(&self, arguments: [usize; 5], at: usize) -> isize {
        let path = ptr::with_exposed_provenance::<c_char>(arguments[at]);
        // SAFETY: passed on from the caller.
        unsafe {
            let starts =
                |prefix: &&CStr| libc::strncmp(path, prefix.as_ptr(), prefix.count_bytes()) == 0;
            match !path.is_null() && REDIRECTED.iter().any(starts) {
                true => self.redirect(arguments, at, CStr::from_ptr(path)),
                false => self.call(arguments),
            }
        }
    }

    /// Other calls are spared its buffer: they may be on a small stack.
    #[inline(never)]
    unsafe fn redirect(&self, mut arguments: [usize; 5], at: usize, path: &CStr) -> isize {
        let mut joined = [0; libc::PATH_MAX as usize];
        // SAFETY: a variable is a C string, and the rest is passed on from the caller.
        unsafe {
            let root = libc::getenv(c"FERROCE_SYSFS".as_ptr());
            let root = if root.is_null() { &[] } else { CStr::from_ptr(root).to_bytes() };
            let path = path.to_bytes_with_nul();
            if let Some(room) = joined.get_mut(..root.len() + path.len()) {
                room[..root.len()].copy_from_slice(root);
                room[root.len()..].copy_from_slice(path);
                arguments[at] = joined.as_ptr().expose_provenance();
            }
            self.call(arguments)
        }
    }
}

macro_rules! hooks {
    ($($at:literal: $($name:ident)*;)*) => {
        $($(mod $name {
            pub(super) static NEXT: super::Next = super::Next::new(concat!(stringify!($name), "\0"));

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name(a: usize, b: usize, c: usize, d: usize, e: usize) -> isize {
                // SAFETY: the arguments are the caller's own.
                unsafe { NEXT.call_with_path([a, b, c, d, e], $at) }
            }
        })*)*

        /// `dlsym` is not safe in a signal handler, so it is done with when the library is loaded.
        extern "C" fn find_all() {
            $($($name::NEXT.get();)*)*
            // SAFETY: it only clears what a missing name has left.
            unsafe { libc::dlerror() };
        }
    };
}

// Each line starts with the place of the path among the arguments.
hooks! {
    0: access stat stat64 lstat lstat64 open open64 __open_2 __open64_2 fopen fopen64 opendir
        scandir scandir64;
    1: faccessat fstatat fstatat64 statx openat openat64 __xstat __xstat64 __lxstat __lxstat64;
}

#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = find_all;

/// Whether the process has opened the device.
pub(crate) static HAS_OPENED: AtomicBool = AtomicBool::new(false);

/// libfabric passes over loopback when it looks for the device's addresses. Where a host has no
/// other, it loses that flag.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn getifaddrs(list: *mut *mut libc::ifaddrs) -> c_int {
    static NEXT: Next = Next::new("getifaddrs\0");
    const LOOPBACK: u32 = libc::IFF_LOOPBACK as u32;
    // SAFETY: after a success, the list is the caller's to change.
    unsafe {
        let result = NEXT.call([list.expose_provenance(), 0, 0, 0, 0]) as c_int;
        if result != 0 || !HAS_OPENED.load(Relaxed) {
            return result;
        }
        let all = || std::iter::successors((*list).as_mut(), |entry| entry.ifa_next.as_mut());
        let is_other = |entry: &mut libc::ifaddrs| {
            entry.ifa_flags & (LOOPBACK | libc::IFF_UP as u32) == libc::IFF_UP as u32
                && entry
                    .ifa_addr
                    .as_ref()
                    .is_some_and(|a| c_int::from(a.sa_family) == libc::AF_INET)
        };
        if !all().any(is_other) {
            all().for_each(|entry| entry.ifa_flags &= !LOOPBACK);
        }
        0
    }
}
