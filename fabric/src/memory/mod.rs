//! Typed local memory: elements, registered arrays, and the two sides of an operation.

mod array;
pub(crate) mod atomic_flags;
mod combiner;
mod element;
pub(crate) mod reduction;
mod shape;
mod side;
mod target_memory;
mod vector;

pub use array::{Array, Part};
pub(crate) use combiner::Combiner;
pub(crate) use element::type_name_of_code;
pub use element::{Element, Op};
pub(crate) use shape::Shape;
pub(crate) use side::{RemoteRange, Side, SideRef, StoredSide};
pub use side::{Sink, Source};
pub(crate) use target_memory::TargetMemory;
