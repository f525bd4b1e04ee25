//! What the kinds of memory have in common that can be cloned: their rights, and their use on
//! several devices.

use super::{DmaBuffer, ExposedMemory, FrozenBuffer};
use crate::ProtectionDomain;
use ferroce_driver::{Access, Result};

macro_rules! shared {
    ($($type:ty),*) => {$(
        impl $type {
            /// What peers may do with the memory.
            pub fn remote_access(&self) -> Access {
                self.segment.registration.access & Access::REMOTE
            }

            /// The same bytes, with the same rights, for the queue pairs of `pd`, which may be on another
            /// device. The first call for a protection domain registers all of the memory there, and that
            /// registration lasts as long as the memory.
            pub fn in_domain(&self, pd: &ProtectionDomain) -> Result<Self> {
                self.segment.in_domain(pd).map(|segment| Self { segment })
            }
        }
    )*};
}

shared!(FrozenBuffer, ExposedMemory, DmaBuffer);
