//! iWARP's rule that the side that dialled sends first, kept out of the program's sight.
//!
//! The request asks for a word, the acceptance names one, and the side that dialled writes to it.
//! `accept` returns only then. Both notes stand behind the program's private data, and a peer that
//! is not built on Ferroce ignores them.

use crate::raw::{self, Opcode, SendFlags, SendRequest, Sge};
use crate::{Access, DeviceKind, ProtectionDomain, RemoteSlice};
use ferroce_driver::{LocalKey, Result};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// What both notes start with.
pub(super) const MARK: &[u8] = b"ferroce1";

/// siw sends its acceptance before it watches the socket. What comes in between lies unread until
/// more does.
const PATIENCE_WITH_SIW: Duration = Duration::from_secs(2);

/// The word that the side that accepts waits on.
pub(crate) struct Greeting {
    word: raw::Region,
    /// When to go on without it.
    deadline: Option<Instant>,
}

impl Greeting {
    /// Adds the note to an acceptance.
    pub(super) fn invite(pd: &ProtectionDomain, private_data: &mut Vec<u8>) -> Result<Self> {
        let region =
            raw::Region::allocate(pd, 8, Access::LOCAL_WRITE | Access::REMOTE_WRITE, None)?;
        private_data.extend(MARK);
        private_data.extend(RemoteSlice::new(region.iova(), 8, region.rkey()).to_bytes());
        let is_siw = pd.device().info().kind == DeviceKind::Kernel;
        Ok(Self { word: region, deadline: is_siw.then(|| Instant::now() + PATIENCE_WITH_SIW) })
    }

    pub(super) fn has_come(&self) -> bool {
        // SAFETY: the region starts a page, and only the device writes to it.
        unsafe { self.word.memory().cast::<AtomicU64>().as_ref() }.load(Relaxed) != 0
    }

    pub(super) fn is_settled(&self) -> bool {
        self.has_come() || self.deadline.is_some_and(|deadline| Instant::now() > deadline)
    }
}

/// Writes to the word that `note` names, if it names one.
pub(super) fn answer(qp: &mut raw::QueuePair, note: &[u8]) -> Result<()> {
    let Some(word) = note.strip_prefix(MARK).and_then(<[u8]>::first_chunk) else { return Ok(()) };
    let (word, byte) = (RemoteSlice::from_bytes(*word), 1u8);
    let from = [Sge { addr: &raw const byte as u64, length: 1, lkey: LocalKey(0) }];
    let mut request = SendRequest::new(u64::MAX, Opcode::WRITE, &from);
    request.set_remote(word.addr(), word.rkey()).flags = SendFlags::INLINE;
    // SAFETY: it is inline, and no slot of the safe API has that `wr_id`.
    Ok(unsafe { qp.post_send(&mut [request]) }?)
}
