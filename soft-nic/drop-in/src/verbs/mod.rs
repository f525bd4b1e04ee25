//! `<infiniband/verbs.h>`, with a file for each object.

pub(crate) mod address;
mod builder;
pub(crate) mod completions;
pub(crate) mod context;
mod device;
pub(crate) mod events;
pub(crate) mod memory;
pub(crate) mod names;
mod poller;
mod posting;
mod queries;
pub(crate) mod queue_pair;
pub(crate) mod shared_receives;
mod totals;
