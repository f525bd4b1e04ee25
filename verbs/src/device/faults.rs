//! The settings that inject faults into the soft NIC's packets, and capture the packets.

use super::{Device, DeviceBuilder};
use crate::backend::Backend;
use ferroce_driver::{Error, ErrorKind, Result};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

/// Each of these settings implies the soft NIC and [`Link::Udp`](crate::Link::Udp). A fault acts on
/// the packets that this device sends and on the packets that it receives, so one end is enough. A
/// chance is from 0 to 1, for each packet.
impl DeviceBuilder {
    /// The chance that a packet is lost.
    pub fn loss(mut self, chance: f64) -> Self {
        self.soft.loss = Some(chance);
        self
    }

    /// The chance that a packet arrives twice.
    pub fn duplicate(mut self, chance: f64) -> Self {
        self.soft.duplicate = Some(chance);
        self
    }

    /// The chance that up to three later packets overtake a packet.
    pub fn reorder(mut self, chance: f64) -> Self {
        self.soft.reorder = Some(chance);
        self
    }

    /// The chance that one bit of a packet is flipped.
    pub fn corrupt(mut self, chance: f64) -> Self {
        self.soft.corrupt = Some(chance);
        self
    }

    /// How much longer each packet takes, up to a minute.
    pub fn delay(mut self, delay: Duration) -> Self {
        self.soft.delay = Some(delay);
        self
    }

    /// When no packet gets through, counted from the opening of the device.
    /// [`Device::set_partitioned`] does that on demand.
    pub fn partition(mut self, when: Range<Duration>) -> Self {
        self.soft.partition = Some(when);
        self
    }

    /// The seed of the faults and of the [checker](Self::check). By default the seed is random, and [`reason`](Device::reason)
    /// reports it. A seed alone does not imply the soft NIC or a link.
    pub fn seed(mut self, seed: u64) -> Self {
        self.soft.seed = Some(seed);
        self
    }

    /// Captures the packets that the device sends and receives to a file, which Wireshark reads. An
    /// earlier capture there is replaced, unless another process is still writing that capture.
    pub fn pcap(mut self, path: impl Into<PathBuf>) -> Self {
        self.soft.pcap = Some(path.into());
        self
    }
}

impl Device {
    /// Drops all of the device's packets from now on, or stops dropping them.
    ///
    /// # Errors
    /// [`Unsupported`](ErrorKind::Unsupported) if the link is [`Link::Local`](crate::Link::Local), or the device is an
    /// adapter.
    pub fn set_partitioned(&self, partitioned: bool) -> Result<()> {
        match self.backend() {
            Backend::Soft(device) if device.set_partitioned(partitioned) => Ok(()),
            _ => Err(Error::new(
                ErrorKind::Unsupported,
                "partition the network",
                "the link is not udp",
            )
            .with_remedy("open the device with `link(Link::Udp)` or FERROCE_LINK=udp")),
        }
    }
}
