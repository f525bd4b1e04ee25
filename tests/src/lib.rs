//! What the conformance suite and the benchmarks share.

pub mod sandbox;
