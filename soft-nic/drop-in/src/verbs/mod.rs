//! `<infiniband/verbs.h>`, with a file for each object.

pub(crate) mod address;
mod buffers;
mod builder;
pub(crate) mod completions;
pub(crate) mod context;
pub(crate) mod device;
pub(crate) mod domains;
pub(crate) mod events;
mod memory;
pub(crate) mod names;
mod poller;
mod posting;
mod queries;
pub(crate) mod queue_pair;
pub(crate) mod shared_receives;
