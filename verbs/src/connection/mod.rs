//! Connections by IP address and port.

mod endpoints;
mod established;
mod greeting;
mod handshake;
mod listener;
mod lookup;
mod watcher;

pub use established::Connection;
pub(crate) use greeting::Greeting;
pub use handshake::Connectable;
#[cfg(feature = "tokio")]
pub(crate) use handshake::{Dialling, Handshake};
pub use listener::{ConnectionRequest, Listener};
pub(crate) use watcher::Watcher;
