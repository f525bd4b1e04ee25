//! The way from a link to one peer.

use super::context::LinkContext;
use super::port::Port;
use super::tap::{Tap, Tapped};
use super::{IpHeader, Link};
use crate::roce::PORT;
use crate::sys::{HOP_LIMIT, IpFields};
use ferroce_driver::GlobalRoute;
use std::net::IpAddr;
use std::sync::Arc;

/// All that a packet needs to leave.
pub(crate) struct Route<L: Link = Port> {
    pub(crate) link: Tapped<L>,
    pub(crate) header: IpHeader,
    pub(super) destination: L::Destination,
}

impl<L: Link> Route<L> {
    pub(crate) fn new(
        (link, from): (Arc<L>, IpAddr),
        to: &GlobalRoute,
        tap: Option<Arc<Tap<L>>>,
        device: Option<Arc<LinkContext>>,
    ) -> Arc<Self> {
        // Programs that are written for one subnet leave the hop limit at 0.
        let hop_limit = if to.hop_limit == 0 { HOP_LIMIT } else { to.hop_limit };
        let fields = IpFields { traffic_class: to.traffic_class, hop_limit };
        let header = IpHeader::new((from, PORT).into(), to.dgid.to_ip(), fields);
        let destination = link.destination(header.addresses.to);
        Arc::new(Self { link: Tapped { inner: link, tap, device }, header, destination })
    }

    #[inline]
    pub(crate) fn from(&self) -> IpAddr {
        self.header.addresses.from
    }

    #[inline]
    pub(crate) fn to(&self) -> IpAddr {
        self.header.addresses.to
    }
}
