//! Writes packets to a pcap file, under the IP and UDP headers that they have on the wire.
//!
//! The link type is Linux's cooked one, which says whether a packet was sent or received. Processes
//! may share a file: each record is one write at its end.

use super::inbound::Arrival;
use crate::roce::PORT;
use ferroce_driver::{Error, ErrorKind, GlobalRoute, NetworkHeader, OPEN, Result};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapTsResolution, PcapWriter};
use std::fs::{File, TryLockError};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Once;
use std::time::SystemTime;
use zerocopy::IntoBytes;

pub(crate) struct Capture {
    file: File,
    warning: Once,
}

/// The file's own header.
const HEADER_BYTES: usize = 24;

/// A file of no packets, or of one.
fn file_of(frame: Option<&[u8]>) -> io::Result<Vec<u8>> {
    let (datalink, ts_resolution) = (DataLink::LINUX_SLL, PcapTsResolution::NanoSecond);
    let header = PcapHeader { datalink, ts_resolution, snaplen: 1 << 18, ..PcapHeader::default() };
    let mut writer = PcapWriter::with_header(Vec::new(), header).map_err(io::Error::other)?;
    if let Some(frame) = frame {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let packet = PcapPacket::new(now, frame.len() as u32, frame).map_err(io::Error::other)?;
        writer.write_packet(&packet).map_err(io::Error::other)?;
    }
    Ok(writer.into_inner())
}

impl Capture {
    /// Starts the file afresh, unless another process is capturing to it.
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            let mut file = File::options().read(true).append(true).create(true).open(path)?;
            match file.try_lock() {
                Ok(()) => start(&mut file)?,
                Err(TryLockError::WouldBlock) => {}
                Err(TryLockError::Error(error)) => return Err(error),
            }
            // This waits for a process that is writing the header.
            file.lock_shared().map(|()| Self { file, warning: Once::new() })
        };
        open().map_err(|error: io::Error| {
            let kind = match error.kind() {
                io::ErrorKind::NotFound => ErrorKind::NotFound,
                io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
                _ => ErrorKind::InvalidInput,
            };
            Error::new(kind, OPEN, format_args!("pcap is {path:?}: {error}"))
                .with_remedy("name a new file in a folder that you can write to")
        })
    }

    pub(super) fn record(&self, is_outgoing: bool, way: &Arrival, id: u16, packet: &[u8]) {
        let (envelope, udp_bytes) = (&way.envelope, packet.len() + 8);
        let ip = way.network_header().encode(udp_bytes, id);
        let (protocol, ip) =
            if envelope.to.is_ipv4() { (0x0800, &ip[20..]) } else { (0x86dd, &ip[..]) };
        let cooked = [if is_outgoing { 4 } else { 0 }, 1, 0, 0, 0, 0, 0, protocol].map(u16::to_be);
        let udp = [envelope.from_port, PORT, udp_bytes as u16, 0].map(u16::to_be);
        let frame = [cooked.as_bytes(), ip, udp.as_bytes(), packet].concat();
        let written =
            file_of(Some(&frame)).and_then(|file| (&self.file).write_all(&file[HEADER_BYTES..]));
        if let Err(error) = written {
            self.warning.call_once(|| tracing::warn!(%error, "the capture is missing packets"));
        }
    }
}

fn start(file: &mut File) -> io::Result<()> {
    let mut old = Vec::new();
    if file.metadata()?.is_file() {
        Read::by_ref(file).take(HEADER_BYTES as u64).read_to_end(&mut old)?;
        if !old.is_empty() && PcapHeader::from_slice(&old).is_err() {
            return Err(io::Error::other("it exists and is not a capture, so it is left as it is"));
        }
        file.set_len(0)?;
    }
    file.write_all(&file_of(None)?)
}

impl Arrival {
    pub(super) fn network_header(&self) -> NetworkHeader {
        let mut route = GlobalRoute::new(self.envelope.to.into(), 0);
        (route.traffic_class, route.hop_limit) = (self.marks.traffic_class, self.marks.hop_limit);
        NetworkHeader { source: self.envelope.from.into(), route }
    }
}
