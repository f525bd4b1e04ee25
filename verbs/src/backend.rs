//! Which kind of device is behind an object. A `match` picks its code once for each call.

use ferroce_driver::Result;
use ferroce_soft_nic as soft;

#[derive(Debug)]
pub(crate) enum Backend<S> {
    Soft(S),
}

pub(crate) type Device = Backend<soft::Device>;
pub(crate) type ProtectionDomain = Backend<soft::ProtectionDomain>;
pub(crate) type Region = Backend<soft::Region>;
pub(crate) type Window = Backend<soft::Window>;
pub(crate) type AddressHandle = Backend<soft::AddressHandle>;
pub(crate) type Channel = Backend<soft::Channel>;
pub(crate) type CompletionQueue = Backend<soft::CompletionQueue>;
pub(crate) type SharedReceiveQueue = Backend<soft::SharedReceiveQueue>;
pub(crate) type QueuePair = Backend<soft::QueuePair>;

/// Runs `$body` on the device's own object.
macro_rules! dispatch {
    ($backend:expr, $object:ident => $body:expr) => {
        match $backend {
            $crate::backend::Backend::Soft($object) => $body,
        }
    };
}

/// Wraps the object that `$body` makes. In it, `$own` unwraps a part of the same kind of device.
macro_rules! create {
    ($backend:expr, |$device:ident $(, $own:ident)?| $body:expr) => {
        match $backend {
            $crate::backend::Backend::Soft($device) => {
                $(use $crate::backend::soft_part as $own;)?
                $crate::backend::Backend::Soft($body)
            }
        }
    };
}

pub(crate) use {create, dispatch};

pub(crate) fn soft_part<S>(part: &Backend<S>) -> Result<&S> {
    let Backend::Soft(part) = part;
    Ok(part)
}
