//! Dispatches between the soft NIC and an adapter, with one `match` for each call.

use ferroce_driver::{Result, hardware};
#[cfg(feature = "soft-nic")]
use ferroce_soft_nic as soft;

#[cfg(feature = "soft-nic")]
#[derive(Debug)]
pub(crate) enum Backend<S, H> {
    Soft(S),
    Hardware(H),
}

#[cfg(not(feature = "soft-nic"))]
#[derive(Debug)]
pub(crate) enum Backend<H> {
    Hardware(H),
}

macro_rules! objects {
    ($($name:ident),*) => {$(
        #[cfg(feature = "soft-nic")]
        pub(crate) type $name = Backend<soft::$name, hardware::$name>;
        #[cfg(not(feature = "soft-nic"))]
        pub(crate) type $name = Backend<hardware::$name>;
    )*};
}

objects!(Device, ProtectionDomain, Region, Window, AddressHandle, Channel, CompletionQueue);
objects!(SharedReceiveQueue, QueuePair, Listener, Connection);

/// Runs `$body` with `$object` bound to the soft NIC's or the adapter's object.
macro_rules! dispatch {
    ($backend:expr, $object:ident => $body:expr) => {
        match $backend {
            #[cfg(feature = "soft-nic")]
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
            #[cfg(feature = "soft-nic")]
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

#[cfg(feature = "soft-nic")]
pub(crate) fn soft_part<S, H>(part: &Backend<S, H>) -> Result<&S> {
    if let Backend::Soft(part) = part { Ok(part) } else { Err(foreign()) }
}

#[cfg(feature = "soft-nic")]
pub(crate) fn hardware_part<S, H>(part: &Backend<S, H>) -> Result<&H> {
    if let Backend::Hardware(part) = part { Ok(part) } else { Err(foreign()) }
}

#[cfg(not(feature = "soft-nic"))]
pub(crate) fn hardware_part<H>(Backend::Hardware(part): &Backend<H>) -> Result<&H> {
    Ok(part)
}

#[cfg(feature = "soft-nic")]
fn foreign() -> ferroce_driver::Error {
    ferroce_driver::Error::foreign_part(
        "create the queue",
        "completion queue, channel or shared receive queue",
    )
}
