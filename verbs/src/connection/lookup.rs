//! Finds a UD queue pair by a listener's address and port.

use super::endpoints;
use crate::backend::{create, dispatch};
use crate::{Destination, ProtectionDomain};
use ferroce_driver::contract::{
    self, CONNECT, Connection as _, Device as _, News, Offer, REQUEST_BYTES,
};
use ferroce_driver::{Error, ErrorKind, QpAttributes, Result, Transport, check_limit, sleep_on};
use std::net::{SocketAddr, ToSocketAddrs};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

impl Destination {
    /// Asks the [datagram listener](crate::Listener::bind_datagrams) at `addr` where to send.
    /// `private_data` is up to 56 bytes for the listener. The listener's private data is returned,
    /// padded with zeros to 136.
    ///
    /// ```
    #[doc = include_str!("../doc_setup/device.rs.in")]
    /// # let cq = device.completion_queue(256)?;
    /// let qp = pd.queue_pair(&cq).transport(Transport::Ud).build()?;
    /// let listener = Listener::bind_datagrams(&device, "localhost:0")?;
    /// let (addr, qp_address) = (listener.local_addr(), qp.address());
    ///
    /// let client = thread::spawn(move || Destination::resolve(&pd, addr, &[], timeout));
    /// listener.next(timeout)?.answer(&qp_address, &[])?;
    ///
    /// let (destination, _private_data) = client.join().unwrap()?;
    /// assert_eq!(destination.number(), qp.number());
    /// # Ok::<(), ferroce::Error>(())
    /// ```
    pub fn resolve(
        pd: &ProtectionDomain,
        addr: impl ToSocketAddrs,
        private_data: &[u8],
        timeout: Duration,
    ) -> Result<(Self, Vec<u8>)> {
        pd.device().info().require(CONNECT, crate::Capabilities::UD)?;
        check_limit(CONNECT, "the length of private_data", private_data.len(), REQUEST_BYTES)?;
        let (offer, start) =
            (Offer { private_data: private_data.to_vec(), ..Offer::default() }, Instant::now());
        let mut first_failure = None;
        for to in endpoints::sorted(CONNECT, pd.device(), addr.to_socket_addrs())? {
            match ask(pd, to, &offer, (start, timeout)) {
                Err(error) if endpoints::should_try_next_address(&error) => {
                    _ = first_failure.get_or_insert(error)
                }
                result => return result,
            }
        }
        Err(first_failure.expect("there is at least one address"))
    }
}

fn ask(
    pd: &ProtectionDomain,
    to: SocketAddr,
    offer: &Offer,
    (start, timeout): (Instant, Duration),
) -> Result<(Destination, Vec<u8>)> {
    let settings = crate::raw::Settings::new(pd.device());
    let call = endpoints::call(pd.device(), to, Transport::Ud, settings.traffic_class)?;
    let mut cm = create!(pd.device().backend(), |device| device.dial(&call, offer)?);
    let mut data = loop {
        match (dispatch!(&mut cm, cm => cm.news())?, timeout.checked_sub(start.elapsed())) {
            (Some(News::Accepted(data)), _) => break data,
            (Some(_), _) => return Err(contract::abandoned(to)),
            (None, Some(left)) => sleep_on(dispatch!(&cm, cm => cm.as_fd()), left),
            (None, None) => {
                return Err(Error::new(
                    ErrorKind::TimedOut,
                    CONNECT,
                    format_args!("{to} did not answer within {timeout:?}"),
                )
                .with_remedy("check that its program takes requests, and that `ping` reaches it"));
            }
        }
    };
    data.resize(contract::accept_bytes(Transport::Ud), 0);
    match dispatch!(&cm, cm => cm.steps())?[..] {
        [QpAttributes { path: Some(path), dest_qpn: Some(number), qkey: Some(qkey), .. }] => {
            Ok((Destination::new(pd, &settings.classify(path), number, qkey)?, data))
        }
        _ => Err(contract::abandoned(to)),
    }
}
