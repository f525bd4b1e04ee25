//! The description of the memory that an engine's peers can reach.

use super::wire::take;
use crate::{Access, Error, ErrorKind, RemoteSlice, Result};
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

const VERSION: u8 = 1;

/// A list of an engine's [`Region`]s, from [`Engine::describe`](super::Engine::describe). A `Regions`
/// dereferences to that list, and is cheap to clone.
///
/// The library [sends](super::Peer::send_regions) a description to a peer. To pass the description
/// another way, such as through a metadata service, use [`to_bytes`](Self::to_bytes).
///
/// ```
#[doc = include_str!("../doc_setup/device.rs.in")]
/// # use ferroce::transfer::{Engine, Regions};
/// let engine = Engine::new([&device])?;
/// let keys = engine.pd().expose(Access::REMOTE_READ).allocate(4096)?;
/// let values = engine.pd().expose(Access::REMOTE_WRITE).allocate(8192)?;
/// let bytes = engine.describe(&[("keys", &keys), ("values", &values)])?.to_bytes();
///
/// let regions = Regions::from_bytes(&bytes)?;
/// let region = &regions[regions.index_of("values")?];
/// assert_eq!((region.len(), region.access()), (8192, Access::REMOTE_WRITE));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Regions {
    pub(super) engine: u64,
    pub(super) list: Arc<[Region]>,
}

/// A named piece of exposed memory, with its key on each of its engine's devices.
#[derive(Clone, PartialEq, Eq)]
pub struct Region {
    pub(super) name: String,
    pub(super) access: Access,
    /// The memory on each device. The slice is empty for a device that had failed.
    pub(super) slices: Box<[RemoteSlice]>,
}

impl Region {
    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What peers may do with the region.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.slices.iter().map(RemoteSlice::len).max().unwrap_or(0)
    }

    /// Whether the length is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Regions {
    /// The index by which a [`Block`](super::Block) names the region `name`.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound), with the names that there are.
    pub fn index_of(&self, name: &str) -> Result<usize> {
        self.iter().position(|region| region.name == name).ok_or_else(|| {
            let first = Vec::from_iter(self.iter().take(8).map(Region::name));
            let cause = format_args!("there is no {name:?} among the {} regions", self.len());
            Error::new(ErrorKind::NotFound, "find the region", cause)
                .with_remedy(format_args!("their names start with {first:?}"))
        })
    }

    /// The description as bytes, which start with the version of their format and end with a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = [&[VERSION][..], &self.engine.to_be_bytes()].concat();
        for Region { name, access, slices } in self.iter() {
            bytes.extend((name.len() as u16).to_be_bytes());
            bytes.extend(name.as_bytes());
            bytes.extend([access.bits() as u8, slices.len() as u8]);
            bytes.extend(slices.iter().flat_map(RemoteSlice::to_bytes));
        }
        bytes.extend(crc32fast::hash(&bytes).to_be_bytes());
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        const READ: &str = "read the description of the regions";
        let is_whole =
            |(body, sum): &(&[u8], &[u8; 4])| crc32fast::hash(body).to_be_bytes() == **sum;
        let body =
            bytes.split_last_chunk().filter(is_whole).and_then(|(body, _)| body.split_first());
        match body {
            Some((&VERSION, rest)) if let Some(regions) = Self::parse(rest) => Ok(regions),
            Some((&version, _)) if version > VERSION => {
                let cause =
                    format_args!("its version is {version}, and this program reads {VERSION}");
                Err(Error::new(ErrorKind::Unsupported, READ, cause)
                    .with_remedy("upgrade Ferroce here"))
            }
            _ => {
                let cause = format_args!("the {} bytes are damaged, or cut short", bytes.len());
                Err(Error::new(ErrorKind::InvalidInput, READ, cause))
            }
        }
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let (bytes, mut list) = (&mut bytes, Vec::new());
        let engine = u64::from_be_bytes(take(bytes)?);
        while !bytes.is_empty() {
            let length = u16::from_be_bytes(take(bytes)?);
            let name = str::from_utf8(bytes.split_off(..length.into())?).ok()?.to_owned();
            let [access, devices] = take(bytes)?;
            let slices = (0..devices).map(|_| take(bytes).map(RemoteSlice::from_bytes));
            let access = Access::from_bits_truncate(access.into());
            list.push(Region { name, access, slices: slices.collect::<Option<_>>()? });
        }
        Some(Self { engine, list: list.into() })
    }
}

impl Deref for Regions {
    type Target = [Region];

    fn deref(&self) -> &[Region] {
        &self.list
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:?}, {} bytes, {:?})", self.name, self.len(), self.access)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::RemoteKey;

    const VERSION_1: &str =
        "01 0000000000000007 0002 6b76 06 01 0000000000001000 0000000000000020 00000005";

    fn with_checksum(text: &str) -> Vec<u8> {
        let bytes = hex::decode(text.replace(' ', "")).unwrap();
        [&bytes[..], &crc32fast::hash(&bytes).to_be_bytes()].concat()
    }

    #[test]
    fn version_1_has_these_bytes() {
        let (access, slice) =
            (Access::REMOTE_READ | Access::REMOTE_WRITE, RemoteSlice::new(4096, 32, RemoteKey(5)));
        let list = [Region { name: "kv".into(), access, slices: [slice].into() }].into();
        let regions = Regions { engine: 7, list };
        assert_eq!(regions.to_bytes(), with_checksum(VERSION_1));
        assert_eq!(Regions::from_bytes(&with_checksum(VERSION_1)).unwrap(), regions);
    }

    #[test]
    fn damaged_bytes_and_a_later_version_are_told_apart() {
        let good = with_checksum(VERSION_1);
        for at in 0..good.len() {
            let mut changed = good.clone();
            changed[at] ^= 1;
            for bad in [&changed, &good[..at]] {
                assert_eq!(Regions::from_bytes(bad).unwrap_err().kind(), ErrorKind::InvalidInput);
            }
        }
        assert_eq!(
            Regions::from_bytes(&with_checksum("02")).unwrap_err().kind(),
            ErrorKind::Unsupported
        );
    }
}
