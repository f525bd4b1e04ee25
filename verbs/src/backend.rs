//! Dispatches between the soft NIC and an adapter, with one `match` for each call.

use ferroce_driver::{Error, Result, hardware};
use ferroce_soft_nic as soft;

#[derive(Debug)]
pub(crate) enum Backend<S, H> {
    Soft(S),
    Hardware(H),
}

impl<S, H> Backend<S, H> {
    pub(crate) fn is_soft(&self) -> bool {
        !matches!(self, Self::Hardware(_))
    }
}

macro_rules! objects {
    ($($name:ident),*) => {$(pub(crate) type $name = Backend<soft::$name, hardware::$name>;)*};
}

objects!(Device, ProtectionDomain, Region, Window, AddressHandle, Channel, CompletionQueue);
objects!(SharedReceiveQueue, QueuePair, Listener, Connection);

/// Runs `$body` with `$object` bound to the soft NIC's or the adapter's object.
macro_rules! dispatch {
    ($backend:expr, $object:ident => $body:expr) => {
        match $backend {
            $crate::backend::Backend::Soft($object) => $body,
            $crate::backend::Backend::Hardware($object) => $body,
        }
    };
}

/// Creates an object on either kind of device, and wraps the object in a `Backend`. Within `$body`,
/// `$own` unwraps another object, and fails if that object belongs to the other kind of device.
macro_rules! create {
    ($backend:expr, |$device:ident $(, $own:ident)?| $body:expr) => {
        match $backend {
            $crate::backend::Backend::Soft($device) => {
                $(use $crate::backend::soft_part as $own;)?
                $crate::backend::Backend::Soft($body)
            }
            $crate::backend::Backend::Hardware($device) => {
                $(use $crate::backend::hardware_part as $own;)?
                $crate::backend::Backend::Hardware($body)
            }
        }
    };
}

pub(crate) use {create, dispatch};

pub(crate) fn soft_part<S, H>(part: &Backend<S, H>) -> Result<&S> {
    if let Backend::Soft(part) = part { Ok(part) } else { Err(foreign()) }
}

pub(crate) fn hardware_part<S, H>(part: &Backend<S, H>) -> Result<&H> {
    if let Backend::Hardware(part) = part { Ok(part) } else { Err(foreign()) }
}

fn foreign() -> Error {
    Error::foreign_part("create the queue", "completion queue, channel or shared receive queue")
}
