//! Makes this process live as it would under stock Ubuntu's ptrace rules, or in a container.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

/// Has `process_vm_readv` and `process_vm_writev` fail with `EPERM`, for good: in the calling
/// thread, and in the threads and processes that it starts.
pub fn forbid_process_vm() {
    forbid([libc::SYS_process_vm_readv, libc::SYS_process_vm_writev]);
}

/// The same for the calls that move pages through a pipe.
pub fn forbid_splicing() {
    forbid([libc::SYS_vmsplice, libc::SYS_splice]);
}

fn forbid(calls: [i64; 2]) {
    let filter = SeccompFilter::new(
        calls.map(|call| (call, Vec::new())).into(),
        SeccompAction::Allow,
        SeccompAction::Errno(libc::EPERM as u32),
        std::env::consts::ARCH.try_into().expect("seccomp knows both of our targets"),
    );
    let program = filter.and_then(BpfProgram::try_from).expect("the filter is valid");
    seccompiler::apply_filter(&program).expect("the kernel has seccomp");
}

/// Whether this process is under the first filter, or the system forbids those calls.
pub fn is_in_force() -> bool {
    let (mut into, from) =
        ([0], [nix::sys::uio::RemoteIoVec { base: "a".as_ptr() as usize, len: 1 }]);
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.is_ok_and(|scope| scope.trim() != "0")
        || nix::sys::uio::process_vm_readv(
            nix::unistd::Pid::this(),
            &mut [std::io::IoSliceMut::new(&mut into)],
            &from,
        )
        .is_err()
}
