//! The contract between Ferroce's API and a device, the plain types that cross the contract, the copies
//! on registered memory that both sides make, and the driver for the devices that rdma-core serves.
//!
//! This crate is internal and may change in any release. Programs depend on `ferroce`.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("Ferroce builds for Linux on x86-64 and aarch64; elsewhere, use a Linux VM");

pub mod abi;
mod access;
mod attributes;
mod cache_bypass;
mod common_errors;
mod completion;
pub mod contract;
pub mod copy;
mod departures;
mod device_info;
mod error;
mod event;
pub mod hardware;
mod identifiers;
mod link;
mod local_address;
mod locked_memory;
mod network_header;
mod path;
mod providers;
mod record;
mod request;
mod reserve;
mod shortcuts;
mod state_machine;
pub mod timers;
mod variables;
mod waiting;

pub use access::{Access, HUGE_PAGE_BYTES, WindowType, check_iova, page_size};
pub use attributes::{Capacity, Counters, QpAttributes, QpState, Transport};
pub use cache_bypass::CacheBypass;
pub use common_errors::check_multicast;
pub use completion::{CompletionFlags, Notify, Operation, Status, WorkCompletion};
pub use departures::Departures;
pub use device_info::{
    Capabilities, DeviceInfo, DeviceKind, GidEntry, GidType, Limits, LinkLayer, PortInfo, PortState,
};
pub use error::{Error, ErrorDescription, ErrorKind, OPEN, Result, check_limit};
pub use event::{Event, QueueId};
pub use identifiers::{Gid, LocalKey, Psn, QpNumber, RemoteKey};
pub use link::Link;
pub use local_address::{LocalAddress, parse_address, parse_addresses};
pub use locked_memory::PinnedPages;
pub use network_header::NetworkHeader;
pub use path::{GRH_BYTES, GlobalRoute, Mtu, Path};
pub use providers::{PROVIDERS, Provider};
pub use record::Record;
pub use request::{Binding, Handle, Opcode, ReceiveRequest, SendFlags, SendRequest, Sge};
pub use reserve::Reserve;
pub use shortcuts::Shortcuts;
pub use state_machine::check_transition;
pub use variables::{check_variables, closest, fill, is_on, parse_number};
pub use waiting::{await_readable, sleep_on};

/// Implements `Debug` for a device's objects by printing only the type's name.
#[macro_export]
macro_rules! opaque_debug {
    ($($name:ident),*) => {
        $(impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        })*
    };
}
