//! The links of the soft NIC, which a program can name whether or not it has the soft NIC.

use crate::{Error, ErrorKind, Result};
use std::fmt;
use std::str::FromStr;

/// How the soft NIC carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// Shared memory to this user's processes on this host, and RoCE v2 over UDP to others.
    Local,
    /// RoCE v2 over UDP, also within this host.
    Udp,
    /// As [`Udp`](Self::Udp), but packets to other hosts bypass the kernel's network stack, through
    /// AF_XDP. This link needs privilege, and an address on an Ethernet interface whose XDP hook is
    /// free.
    Xdp,
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Local => "local",
            Self::Udp => "udp",
            Self::Xdp => "xdp",
        })
    }
}

impl FromStr for Link {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "local" => Ok(Self::Local),
            "udp" => Ok(Self::Udp),
            "xdp" => Ok(Self::Xdp),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                "choose a link",
                format_args!("{text:?} is not a link"),
            )
            .with_remedy("use local, udp or xdp")),
        }
    }
}
