//! A queue pair's address, and its encodings.

use crate::Device;
use crate::device::FULL_MEMBER;
use crate::raw::Settings;
use ferroce_driver::{
    Error, ErrorKind, Gid, GidType, GlobalRoute, Mtu, Path, Psn, QpNumber, Result, Transport,
};
use std::fmt;
use std::str::FromStr;

const VERSION: u8 = 1;
const BYTES: usize = 40;
const PREFIX: &str = "ferroce:";

/// All that a peer needs to connect to a queue pair, or to send datagrams to the queue pair.
///
/// Exchange an address any way you like: as [bytes](Self::to_bytes), or as one word of text through
/// `Display` and `FromStr`. Both forms have a version and a checksum, and later releases read both.
///
/// ```
#[doc = include_str!("doc_setup/device.rs.in")]
/// # let cq = device.completion_queue(512)?;
/// # let (mut qp, peer) = (pd.queue_pair(&cq).build()?, pd.queue_pair(&cq).build()?);
/// let (text, bytes) = (peer.address().to_string(), peer.address().to_bytes());
/// assert!(text.starts_with("ferroce:"));
///
/// let address: QpAddress = text.parse()?;
/// assert_eq!(address, QpAddress::from_bytes(&bytes)?);
/// qp.connect(&address)?;
/// assert_eq!(qp.query()?.dest_qpn, Some(peer.number()));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QpAddress {
    pub(crate) transport: Transport,
    pub(crate) mtu: Mtu,
    pub(crate) read_depth: u8,
    pub(crate) number: QpNumber,
    pub(crate) psn: Psn,
    pub(crate) qkey: u32,
    pub(crate) lid: u16,
    pub(crate) gid: Gid,
    pub(crate) gid_type: GidType,
    pub(crate) pkey: u16,
}

impl QpAddress {
    /// The queue pair's service.
    pub fn transport(&self) -> Transport {
        self.transport
    }

    /// The queue pair's number.
    pub fn number(&self) -> QpNumber {
        self.number
    }

    /// The sequence number of the queue pair's first packet.
    pub fn psn(&self) -> Psn {
        self.psn
    }

    /// The key that datagrams to the queue pair must carry.
    pub fn qkey(&self) -> u32 {
        self.qkey
    }

    /// The port's LID; zero on Ethernet.
    pub fn lid(&self) -> u16 {
        self.lid
    }

    /// The port's GID.
    pub fn gid(&self) -> Gid {
        self.gid
    }

    /// The largest packet that the queue pair accepts.
    pub fn mtu(&self) -> Mtu {
        self.mtu
    }

    /// The path to the queue pair from `device`'s port, with the device's service level and traffic
    /// class.
    pub fn path_from(&self, device: &Device) -> Path {
        let (port, ours) = (device.port(), device.gid());
        let mut path = Path::new(port.number);
        path.dlid = self.lid;
        // Within a subnet LIDs are enough, unless a LID is too long for its field.
        let is_near = self.gid.0[..8] == ours.gid.0[..8] && self.lid != 0 && port.lid != 0;
        if port.needs_global_route || !is_near {
            path.global = Some(GlobalRoute::new(self.gid, ours.index));
        }
        Settings::new(device).classify(path)
    }

    /// Refuses a peer that would drop every packet from `device`, and never say why.
    pub(crate) fn check_reachable(&self, operation: &'static str, device: &Device) -> Result<()> {
        let (name, ours, pkey) = (&device.info().name, device.gid(), device.pkey());
        let has_loopback = device.port().addresses.iter().any(|ip| ip.is_loopback());
        let (cause, remedy) = if self.gid.to_ip().is_loopback() && !has_loopback {
            (
                format!(
                    "the peer is on a soft NIC at {}, and this end on {name}",
                    self.gid.to_ip()
                ),
                "FERROCE_DEVICE",
            )
        } else if self.gid_type != ours.gid_type {
            let cause = format!(
                "the peer's GID is for {}, and {name}'s for {}",
                self.gid_type, ours.gid_type
            );
            (cause, "FERROCE_GID_TYPE or FERROCE_DEVICE")
        } else if (self.pkey ^ pkey) & !FULL_MEMBER != 0 {
            (
                format!("the peer's pkey is {:#06x}, and {name}'s {pkey:#06x}", self.pkey),
                "FERROCE_PKEY",
            )
        } else if (self.pkey | pkey) & FULL_MEMBER == 0 {
            (format!("both ends are limited members of partition {pkey:#06x}"), "FERROCE_PKEY")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::AddressMismatch, operation, cause).with_remedy(format_args!(
            "set {remedy} on both ends; `ferroce devices` lists the choices"
        )))
    }

    /// The address in 40 bytes. A later version may have more.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, self.transport as u8, self.mtu.code(), self.read_depth];
        let number = (self.gid_type as u32) << 24 | self.number.0;
        for word in
            [number, self.psn.0, self.qkey, u32::from(self.pkey) << 16 | u32::from(self.lid)]
        {
            bytes.extend(word.to_be_bytes());
        }
        bytes.extend(self.gid.0);
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let intact = bytes
            .split_last_chunk()
            .is_some_and(|(body, sum)| crc32fast::hash(body) == u32::from_be_bytes(*sum));
        if intact && bytes[0] > VERSION {
            let cause =
                format_args!("its version is {}, and this program reads {VERSION}", bytes[0]);
            return Err(Error::new(ErrorKind::Unsupported, READ, cause)
                .with_remedy("upgrade Ferroce on this side"));
        }
        if bytes.len() != BYTES {
            return Err(damaged(format_args!("it has {} bytes instead of {BYTES}", bytes.len())));
        }
        let word = |index: usize| u32::from_be_bytes(bytes.as_chunks().0[index]);
        let decoded = || {
            Some(Self {
                transport: Transport::from_code(bytes[1].into())?,
                mtu: Mtu::from_code(bytes[2])?,
                read_depth: bytes[3],
                gid_type: *GidType::ALL.get(usize::from(bytes[4]))?,
                number: QpNumber(word(1) & QpNumber::MAX.0),
                psn: Some(Psn(word(2))).filter(|psn| *psn <= Psn::MAX)?,
                qkey: word(3),
                pkey: (word(4) >> 16) as u16,
                lid: word(4) as u16,
                gid: Gid(*bytes[20..].first_chunk()?),
            })
        };
        match intact {
            true => decoded()
                .filter(|_| bytes[0] == VERSION)
                .ok_or_else(|| damaged("a field is out of range")),
            false => Err(damaged("its checksum is wrong")),
        }
    }
}

const READ: &str = "read the queue pair address";

fn damaged(cause: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, READ, cause).with_remedy("copy the peer's address whole")
}

impl fmt::Display for QpAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}", hex::encode(self.to_bytes()))
    }
}

/// Letter case and white space do not matter, so an address survives a terminal that wraps lines.
impl FromStr for QpAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.split_whitespace().collect::<String>().to_ascii_lowercase();
        let digits = (text.strip_prefix(PREFIX))
            .ok_or_else(|| damaged(format_args!("it does not start with {PREFIX:?}")))?;
        Self::from_bytes(&hex::decode(digits).map_err(damaged)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const BODY: &str = "010205100201400200abcdef1122334480010007fe800000000000000000000000000001";

    fn sealed(body: &str) -> Vec<u8> {
        let body = hex::decode(body).unwrap();
        [&body[..], &crc32fast::hash(&body).to_be_bytes()].concat()
    }

    #[test]
    fn version_1_reads_as_it_was_written() {
        let expected = QpAddress {
            transport: Transport::Rc,
            mtu: Mtu::B4096,
            read_depth: 16,
            number: QpNumber(0x01_4002),
            psn: Psn(0xab_cdef),
            qkey: 0x1122_3344,
            lid: 7,
            pkey: 0x8001,
            gid_type: GidType::RoceV2,
            gid: "fe80::1".parse::<std::net::IpAddr>().unwrap().into(),
        };
        assert_eq!(QpAddress::from_bytes(&sealed(BODY)).unwrap(), expected);
        assert_eq!(expected.to_bytes(), sealed(BODY));
        let text = expected.to_string();
        let pasted = format!("  {}\r\n{}\r\n", &text[..50].to_uppercase(), &text[50..]);
        assert_eq!(pasted.parse::<QpAddress>().unwrap(), expected);
    }

    #[test]
    fn a_later_version_asks_for_an_upgrade() {
        let error = QpAddress::from_bytes(&sealed(&format!("02{}0000", &BODY[2..]))).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported);
    }

    proptest! {
        #[test]
        fn damage_is_noticed(place in 0..BYTES, flip in 1..=255u8, length in 0..BYTES) {
            let mut bytes = sealed(BODY);
            prop_assert!(QpAddress::from_bytes(&bytes[..length]).is_err());
            prop_assert!(QpAddress::from_bytes(&vec![0; length]).is_err());
            bytes[place] ^= flip;
            prop_assert!(QpAddress::from_bytes(&bytes).is_err());
        }
    }
}
