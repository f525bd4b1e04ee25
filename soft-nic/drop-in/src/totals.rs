//! Adds up the traffic of a process's QPs: for the port's counters, and for the line that
//! `FERROCE_TOTALS` prints when the process ends.
//!
//! A process that calls `exit` or `_exit` prints its own line. No code runs in a process that a signal
//! kills, or that ends by a bare system call as Go's do. So with `FERROCE_TOTALS`, a reporter
//! waits for that end and prints the line. The reporter is a process that shares this address space: a
//! copy of the address space would keep the memory and the file locks that the program has let go of.

use crate::boundary::Result;
use crate::hooks::{Arguments, hooks, port_totals};
use crate::process::{PerProcess, lock};
use ferroce_soft_nic::inspect::{SharedTotals, Totals};
use ferroce_soft_nic::{DEVICES, Device, Next, Traffic, valgrind, without_fork};
use libc::{c_int, c_uint, c_void, pid_t};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, Once};

const REPORTER_STACK: usize = 64 << 10;

struct Account {
    destroyed: [SharedTotals; DEVICES],
    queue_pairs: [u64; DEVICES],
    is_finished: AtomicBool,
    ports: Option<&'static [SharedTotals; DEVICES]>,
    traffic: Traffic,
    process: u32,
    /// With `FERROCE_TOTALS`, the process that prints the line if this one cannot.
    reporter: Option<pid_t>,
    prints: bool,
}

static ACCOUNT: PerProcess<Mutex<Option<Account>>> = PerProcess::new();

/// Follows the opening of a device.
pub(crate) fn watch(device: &Device) {
    static REGISTERED: Once = Once::new();
    // SAFETY: the library is never unloaded.
    without_fork(|| REGISTERED.call_once(|| _ = unsafe { libc::atexit(finish) }));
    let mut account = lock(ACCOUNT.get());
    if let Some(account) = &mut *account {
        account.traffic = device.traffic();
        return;
    }
    let account = account.insert(Account {
        destroyed: Default::default(),
        queue_pairs: [0; DEVICES],
        is_finished: AtomicBool::new(false),
        ports: port_totals(),
        traffic: device.traffic(),
        process: std::process::id(),
        reporter: None,
        prints: ferroce_driver::is_on("FERROCE_TOTALS"),
    });
    // Valgrind 3.19 and Linux before 5.9 lack the reporter's system calls. A process that ends by a
    // signal then prints nothing.
    if account.prints && !valgrind::is_running() {
        account.reporter = account.start_reporter().ok();
    }
}

pub(crate) fn count_queue_pair(device: usize) {
    lock(ACCOUNT.get()).iter_mut().for_each(|account| account.queue_pairs[device] += 1);
}

/// Adds the traffic of a QP that is destroyed.
pub(crate) fn add(device: usize, totals: Totals) {
    let account = lock(ACCOUNT.get());
    let sums = account.iter().flat_map(|account| [Some(&account.destroyed), account.ports]);
    sums.flatten().for_each(|sums| sums[device].add(totals));
}

impl Account {
    /// Counts the QPs that still exist, and prints a line for each device. This is async-signal-safe, and acts once.
    fn finish(&self) {
        if !self.is_finished.swap(true, SeqCst) {
            (0..DEVICES)
                .filter(|device| self.queue_pairs[*device] > 0)
                .for_each(|device| self.finish_device(device));
        }
    }

    fn finish_device(&self, device: usize) {
        let (living, queue_pairs) = (self.traffic.at_exit(device), self.queue_pairs[device]);
        self.ports.inspect(|ports| ports[device].add(living));
        let Totals {
            requests, request_bytes, receives, receive_bytes, retransmitted, errors, ..
        } = [living, self.destroyed[device].get()].into_iter().sum();
        let mut line = std::io::Cursor::new([0; 320]);
        _ = writeln!(
            line,
            "ferroce[{}]: soft{device} carried queue_pairs={queue_pairs} requests={requests} request_bytes={request_bytes} \
             receives={receives} receive_bytes={receive_bytes} errors={errors} retransmitted={retransmitted}",
            self.process
        );
        if self.prints {
            _ = nix::unistd::write(std::io::stderr(), &line.get_ref()[..line.position() as usize]);
        }
    }

    /// The reporter sends no signal when it ends, so the program's `wait` never sees it.
    fn start_reporter(&self) -> Result<pid_t> {
        let stack = vec![0u128; REPORTER_STACK / 16].leak().as_mut_ptr_range().end;
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
        let account = std::ptr::from_ref(self).cast_mut();
        // SAFETY: the stack and the account are never freed or moved.
        let reporter =
            unsafe { libc::clone(report_end, stack.cast(), libc::CLONE_VM, account.cast()) };
        let reporter = Errno::result(reporter);
        mask.thread_set_mask()?;
        Ok(reporter?)
    }

    /// After a `setuid` the signal is refused, and the reporter ends by itself with the process.
    fn stop_reporter(&mut self) {
        // SAFETY: the reporter is this process's child, and has not been waited for.
        unsafe {
            if let Some(reporter) = self.reporter.take()
                && libc::kill(reporter, libc::SIGKILL) == 0
            {
                libc::waitpid(reporter, std::ptr::null_mut(), libc::__WALL);
            }
        }
    }
}

/// The reporter. It has another thread's TLS, so it makes only bare system calls while the process lives.
extern "C" fn report_end(account: *mut c_void) -> c_int {
    let account = account.cast::<Account>();
    // SAFETY: `process` never changes, and the rest of the account is read only once the process is gone.
    unsafe {
        libc::syscall(libc::SYS_setsid);
        libc::syscall(libc::SYS_prctl, libc::PR_SET_NAME, c"ferroce-totals".as_ptr());
        // A reporter that held the program's sockets would keep their connections open.
        if libc::syscall(libc::SYS_close_range, 0, 1, 0) != 0
            || libc::syscall(libc::SYS_close_range, 3, c_uint::MAX, 0) != 0
        {
            return 1;
        }
        let fd = libc::syscall(libc::SYS_pidfd_open, (*account).process, 0) as c_int;
        let mut ended = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
        let has_ended = match fd {
            0.. => {
                libc::syscall(libc::SYS_ppoll, &raw mut ended, 1usize, 0usize, 0usize, 0usize) == 1
            }
            _ => libc::syscall(libc::SYS_getppid) != (*account).process.into(),
        };
        if has_ended {
            (*account).finish();
        }
    }
    0
}

/// The lock may be held by the thread that a signal has interrupted. The reporter then prints.
extern "C" fn finish() {
    let mut account = ACCOUNT.peek().and_then(|account| account.try_lock().ok());
    // A child of `vfork` shares this memory.
    let account = account
        .as_deref_mut()
        .and_then(Option::as_mut)
        .filter(|account| account.process == std::process::id());
    if let Some(account) = account {
        account.finish();
        account.stop_reporter();
    }
}

/// # Safety
/// As for `_exit`.
unsafe fn finish_and_exit(next: &Next, arguments: Arguments) -> isize {
    finish();
    // SAFETY: the caller guarantees the argument.
    unsafe { next.call(arguments) }
}

hooks! {
    finish_and_exit => _exit _Exit;
}
