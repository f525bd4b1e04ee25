//! Transfers of scattered blocks to and from a peer's memory, over one device or several.
//!
//! An [`Engine`] connects to [`Peer`]s. One [`Transfer`] reads or writes a list of [`Block`]s. The
//! transfer owns its local memory, and gives the memory back only when no device can touch it.
//!
//! ```
//! use ferroce::transfer::{Block, Engine};
//! use ferroce::{Access, Device};
//! use std::time::Duration;
//!
//! # fn main() -> ferroce::Result<()> {
//! # let (device, timeout) = (Device::builder().device("soft0").open()?, Duration::from_secs(10));
//! // The server.
//! let server = Engine::new([&device])?;
//! let store = server.pd().expose(Access::REMOTE).allocate(1 << 20)?;
//! let listener = server.listen("localhost:0", &server.describe(&[("store", &store)])?)?;
//!
//! // The client writes two blocks, and then tells the server.
//! let client = Engine::new([&device])?;
//! let peer = client.connect(listener.local_addr(), timeout)?;
//! let (regions, buffer) = (peer.regions(), client.pd().register(*b"helloworld")?);
//! let region = regions.index_of("store")?;
//! let blocks = [Block::new(0..5, region, 4096), Block::new(5..10, region, 0)];
//! let buffer = peer.write(buffer, &regions, blocks).notify("stored").timeout(timeout).wait()?;
//!
//! let notification = listener.accept(timeout)?.next_notification(timeout)?;
//! assert_eq!(notification.as_deref(), Some(&b"stored"[..]));
//! assert_eq!(store.slice(..5).to_vec(), buffer[5..]);
//! # Ok(())
//! # }
//! ```
//!
//! A connection to a peer consists of *rails*. A rail is an RC queue pair between one local device and
//! one of the peer's devices. Each engine has one thread, which posts the blocks, spreads them over
//! the rails, and connects a failed rail again. A transfer is a [`Future`] that runs on any executor.
//!
//! The other examples of this module hide a set-up like the one above. In those examples, `engine` is the
//! client's engine, and `peer` is its connection to the server that has `listener` and `store`.

// What programs hold.
mod block;
mod engine;
mod listener;
mod memory;
mod peer;
mod regions;
mod request;

// What the engine's thread holds.
mod handshakes;
mod jobs;
mod rail;
mod session;
mod slot;
mod stream;
mod wire;
mod worker;

pub use block::Block;
pub use engine::{Engine, EngineBuilder};
pub use listener::PeerListener;
pub use memory::{BlockSink, BlockSource, Exposed};
pub use peer::{Peer, RailStatus};
pub use regions::{Region, Regions};
pub use request::{Transfer, TransferBuilder, TransferError};
