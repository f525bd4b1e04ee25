//! The destinations of datagrams.

use crate::by_value_arc::ByValueArc;
use crate::{Completion, ProtectionDomain, QpAddress, raw};
use ferroce_driver::{
    Error, ErrorKind, Gid, GlobalRoute, NetworkHeader, Path, QpNumber, Result, SendRequest,
    Transport,
};

/// A UD queue pair to send to: an address handle, a QP number and a Q_Key. Clones share the address
/// handle.
///
/// ```
#[doc = include_str!("doc_setup/device.rs.in")]
/// # let (cq, mut peer_cq) = (device.completion_queue(256)?, device.completion_queue(256)?);
/// let mut qp = pd.queue_pair(&cq).transport(Transport::Ud).build()?;
/// let mut peer = pd.queue_pair(&peer_cq).transport(Transport::Ud).build()?;
/// // A receive needs room for the network header too.
/// peer.receive(0, pd.buffer(GRH_BYTES + 64)?)?;
///
/// let destination = pd.destination(&peer.address())?;
/// qp.post(Request::send("hello").to(&destination))?;
///
/// let datagram = peer_cq.next(timeout)?;
/// assert_eq!(datagram.data(), b"hello");
/// assert_eq!(datagram.sender(), Some(qp.number()));
/// # Ok::<(), ferroce::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Destination(ByValueArc<Target>);

#[derive(Debug)]
struct Target {
    address: raw::AddressHandle,
    number: QpNumber,
    qkey: u32,
    pd: ProtectionDomain,
}

impl Destination {
    /// The queue pair `number` at the end of `path`. Use this constructor for a peer that is not
    /// built on Ferroce, or a path with a service level or traffic class of its own.
    pub fn new(pd: &ProtectionDomain, path: &Path, number: QpNumber, qkey: u32) -> Result<Self> {
        ferroce_driver::check_limit("address datagrams", "the QP number", number, QpNumber::MAX)?;
        let address = raw::AddressHandle::new(pd, path)?;
        Ok(Self(ByValueArc::new(Target { address, number, qkey, pd: pd.clone() })))
    }

    pub(crate) fn of_address(pd: &ProtectionDomain, address: &QpAddress) -> Result<Self> {
        if address.transport != Transport::Ud {
            let cause = format_args!("the peer's queue pair is {}, not UD", address.transport);
            return Err(Error::new(ErrorKind::InvalidInput, "address datagrams", cause)
                .with_remedy("connect to that queue pair instead"));
        }
        address.check_reachable("address datagrams", pd.device())?;
        Self::new(pd, &address.path_from(pd.device()), address.number, address.qkey)
    }

    pub(crate) fn of_group(pd: &ProtectionDomain, group: Gid, lid: u16, qkey: u32) -> Result<Self> {
        let (device, chosen) = (pd.device(), pd.device().gid());
        let alike = device.port().gids.iter().filter(|entry| entry.gid_type == chosen.gid_type);
        let mut sources = [chosen].into_iter().chain(alike);
        let source = sources.find(|entry| entry.gid.to_ip().is_ipv4() == group.to_ip().is_ipv4());
        let mut path = Path::new(device.port().number);
        (path.dlid, path.global) =
            (lid, Some(GlobalRoute::new(group, source.unwrap_or(chosen).index)));
        Self::new(pd, &raw::Settings::new(device).classify(path), QpNumber::MAX, qkey)
    }

    pub(crate) fn of_sender(
        pd: &ProtectionDomain,
        datagram: &Completion,
        qkey: u32,
    ) -> Result<Self> {
        let refuse = |cause| Error::new(ErrorKind::InvalidInput, "address the reply", cause);
        let (work, header) = (datagram.datagram())
            .ok_or_else(|| refuse("the completion is not of a datagram received into a Buffer"))?;
        let port = pd.device().port();
        let mut path = Path::new(port.number);
        (path.dlid, path.service_level) = (work.slid, work.sl);
        if let Some(header) = header {
            let NetworkHeader { source, route } = NetworkHeader::parse(header)
                .ok_or_else(|| refuse("the network header in the buffer was overwritten"))?;
            let chosen = pd.device().gid();
            let mut ours = port.gids.iter().filter(|entry| entry.gid == route.dgid);
            let ours = ours.find(|entry| entry.gid_type == chosen.gid_type).unwrap_or(chosen);
            let mut back = GlobalRoute::new(source, ours.index);
            (back.traffic_class, back.flow_label) = (route.traffic_class, route.flow_label);
            path.global = Some(back);
        }
        Self::new(pd, &path, work.src_qp, qkey)
    }

    /// The number of the queue pair.
    pub fn number(&self) -> QpNumber {
        self.0.number
    }

    /// Addresses `request`, and says whether this destination belongs to `pd`.
    #[inline(always)]
    pub(crate) fn address(&self, request: &mut SendRequest, pd: &ProtectionDomain) -> bool {
        request.set_destination(self.0.address.handle(), self.0.number, self.0.qkey);
        self.0.pd.is(pd)
    }
}
