//! The contract between Ferroce's API and a device, and the plain types that cross it.
//!
//! This crate is internal and may change in any release. Programs depend on `ferroce`.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Ferroce builds for Linux on x86-64 and aarch64; elsewhere, use a Linux VM");

mod access;
mod attributes;
mod completion;
pub mod contract;
mod device_info;
mod error;
mod event;
mod identifiers;
mod network_header;
mod path;
mod request;
mod state_machine;
pub mod timers;

pub use access::{Access, WindowType, check_iova};
pub use attributes::{Capacity, Counters, QpAttributes, QpState, Transport};
pub use completion::{CompletionFlags, Notify, Operation, Status, WorkCompletion};
pub use device_info::{
    Capabilities, DeviceInfo, DeviceKind, GidEntry, GidType, Limits, LinkLayer, PortInfo, PortState,
};
pub use error::{Error, ErrorKind, Result, check_limit};
pub use event::{Event, QueueId};
pub use identifiers::{Gid, LocalKey, Psn, QpNumber, RemoteKey};
pub use network_header::NetworkHeader;
pub use path::{GRH_BYTES, GlobalRoute, Mtu, Path};
pub use request::{Binding, Handle, Opcode, ReceiveRequest, SendFlags, SendRequest, Sge};
pub use state_machine::check_transition;
