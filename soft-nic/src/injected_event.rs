//! What can be made to happen to a device, and the state that follows.

use ferroce_driver::{Error, ErrorKind, Result};
use std::fmt;
use std::str::FromStr;

/// Something that a test can make happen to a device of the soft NIC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum InjectedEvent {
    /// The port loses its link. Reliable requests at both ends spend their retries, and other messages are lost.
    PortDown,
    /// The link is back. A request that has retries left goes on.
    PortUp,
    /// The port reports that its GID table has changed.
    GidChange,
    /// The device fails for good. Its queue pairs are flushed, and its connections end.
    DeviceFatal,
    /// A queue pair enters the error state.
    QpFatal,
    /// A completion queue fails as in an overrun, and its queue pairs with it.
    CqError,
    /// The device stops without any event. Its own requests wait, and its peers spend their retries.
    Stall,
    /// A stalled device goes on.
    Resume,
}

impl InjectedEvent {
    pub(crate) const NAMES: [(Self, &str); 8] = [
        (Self::PortDown, "port-down"),
        (Self::PortUp, "port-up"),
        (Self::GidChange, "gid-change"),
        (Self::DeviceFatal, "device-fatal"),
        (Self::QpFatal, "qp-fatal"),
        (Self::CqError, "cq-error"),
        (Self::Stall, "stall"),
        (Self::Resume, "resume"),
    ];

    const fn bit(self) -> u32 {
        1 << self as u32
    }
}

impl fmt::Display for InjectedEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::NAMES[*self as usize].1)
    }
}

impl FromStr for InjectedEvent {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        find_name(text, "event", &Self::NAMES)
    }
}

/// Looks `typed` up among the `known` names of a `kind`. Letter case does not matter, and `_` is the same as `-`.
pub(crate) fn find_name<T: Copy>(
    typed: &str,
    kind: &str,
    known: &[(T, impl AsRef<str>)],
) -> Result<T> {
    let plain = |name: &str| name.trim().to_ascii_lowercase().replace('_', "-");
    let found = known.iter().find(|(_, name)| plain(name.as_ref()) == plain(typed));
    found.map(|(value, _)| *value).ok_or_else(|| {
        let names: Vec<_> = known.iter().map(|(_, name)| name.as_ref()).collect();
        Error::new(
            ErrorKind::InvalidInput,
            "",
            format_args!("there is no {kind} {:?}", typed.trim()),
        )
        .with_remedy(format_args!("use one of: {}", names.join(", ")))
    })
}

/// The events that have been injected into a device and have not been undone, and the state of its interface.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Condition(pub(crate) u32);

impl Condition {
    const INTERFACE_DOWN: u32 = 1 << 31;

    pub(crate) fn after(self, event: InjectedEvent) -> Self {
        match event {
            InjectedEvent::PortUp => Self(self.0 & !InjectedEvent::PortDown.bit()),
            InjectedEvent::Resume => Self(self.0 & !InjectedEvent::Stall.bit()),
            _ => Self(self.0 | event.bit()),
        }
    }

    pub(crate) fn with_interface(self, is_up: bool) -> Self {
        Self(self.0 & !Self::INTERFACE_DOWN | if is_up { 0 } else { Self::INTERFACE_DOWN })
    }

    #[inline]
    pub(crate) fn has(self, event: InjectedEvent) -> bool {
        self.0 & event.bit() != 0
    }

    pub(crate) fn events(self) -> impl Iterator<Item = InjectedEvent> {
        InjectedEvent::NAMES
            .into_iter()
            .map(|(event, _)| event)
            .filter(move |event| self.has(*event))
    }

    /// Whether an injected event keeps traffic from entering and leaving the device.
    #[inline]
    pub(crate) fn is_cut_off(self) -> bool {
        self.has(InjectedEvent::PortDown) || self.has(InjectedEvent::Stall)
    }

    pub(crate) fn is_fatal(self) -> bool {
        self.has(InjectedEvent::DeviceFatal)
    }

    pub(crate) fn is_port_active(self) -> bool {
        self.0 & Self::INTERFACE_DOWN == 0 && !self.has(InjectedEvent::PortDown) && !self.is_fatal()
    }
}
