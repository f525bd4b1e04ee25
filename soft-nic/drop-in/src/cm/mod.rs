//! `<rdma/rdma_cma.h>`.
//!
//! All identifiers and channels of a process are under one lock, in [`manager::Manager`]. A thread
//! turns what the soft NIC's listeners and connections report into events, as the kernel would. As in
//! librdmacm, a queue pair changes only in the program's own calls.

mod addresses;
mod addrinfo;
mod binding;
mod channel;
mod connection;
mod id;
mod manager;
mod multicast;
mod port;
mod queues;
mod watcher;

pub(crate) use watcher::THREAD_NAME;
