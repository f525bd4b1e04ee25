//! Lets a library above the verbs tell `ferroce explain` what that library is doing.

use crate::Device;
use crate::backend::Backend;
#[cfg(feature = "soft-nic")]
use ferroce_soft_nic::ShownNote;

/// Tools see only the soft NIC's programs.
#[cfg(not(feature = "soft-nic"))]
#[derive(Debug)]
enum ShownNote {}

#[cfg(not(feature = "soft-nic"))]
impl ShownNote {
    fn set(&self, _: &str) {
        match *self {}
    }
}

/// A line of text that tools read from outside the process, until the note is dropped.
#[derive(Debug)]
pub struct ToolNote(ShownNote);

impl ToolNote {
    /// Gives `None` on an adapter, whose programs tools cannot see, and if the process has too many
    /// notes already.
    pub fn new(device: &Device) -> Option<Self> {
        match device.backend() {
            #[cfg(feature = "soft-nic")]
            Backend::Soft(device) => ShownNote::new(device).map(Self),
            Backend::Hardware(_) => None,
        }
    }

    /// Replaces the text.
    pub fn set(&self, text: &str) {
        self.0.set(text);
    }
}
