//! Finds out what is wrong, and what to do about it. Nothing here prints.
//!
//! This crate is internal and may change in any release. The `ferroce` command is its interface.

#![deny(unsafe_code)]
#![expect(missing_docs, reason = "most items are the JSON that the manual describes")]

pub mod channel;
pub mod doctor;
pub mod explain;
mod finding;
pub mod injection;
pub mod partner;
pub mod ping;
pub mod sysfs;
pub mod topology;
pub mod traffic;

pub use finding::{Finding, Severity};
