//! The data path between queue pairs on one host. There are no packets.
//!
//! A request is carried out in one of two ways. *Directly*: the requester checks the key in its
//! target's table and copies, as a DMA engine would, and the target's process takes no part. Or
//! it is *relayed*: it travels through the target's inbox, and a poller or the agent there carries
//! it out and replies. The direct way handles only requests that succeed. Whatever it cannot do,
//! or finds wrong, is relayed, so the rules for errors exist once, in the responder.

pub(crate) mod datagram;
mod direct;
mod direct_send;
mod help;
mod link;
mod message;
mod relay;
pub(crate) mod requester;
pub(crate) mod responder;
pub(crate) mod visitors;
