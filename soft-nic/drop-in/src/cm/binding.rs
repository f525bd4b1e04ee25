//! The calls that bind an id to an address, resolve its destination, and listen.

use super::addresses::{self, Address};
use super::delivery::operation;
use super::id::{Device, State};
use super::manager::{Manager, manager, port_space};
use super::pointers::IdPtr;
use crate::boundary::{Failure, Result, guard, invalid, status};
use crate::verbs::device;
use ferroce_driver::abi::*;
use ferroce_soft_nic::{Bind, BoundPort, CmListener, VerbsCall};
use libc::c_int;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

fn port_failure(address: SocketAddr, error: io::Error) -> Failure {
    match error.kind() {
        ErrorKind::AddrInUse => Failure::new(libc::EADDRINUSE, format_args!("{address} is in use")),
        ErrorKind::AddrNotAvailable if address.port() == 0 => {
            Failure::new(libc::EADDRNOTAVAIL, "every port is in use")
        }
        ErrorKind::AddrNotAvailable => {
            let why = format_args!(
                "port {} is in use, and one of the two addresses is a wildcard",
                address.port()
            );
            Failure::new(libc::EADDRNOTAVAIL, why)
        }
        _ => error.into(),
    }
}

impl Manager {
    /// The id's device, or else the device that has the first of `addresses` that any device has.
    fn choose_device(
        &mut self,
        id: IdPtr,
        addresses: impl IntoIterator<Item = IpAddr>,
    ) -> Result<Device> {
        if self.id(id)?.device.is_none() {
            for ip in addresses.into_iter().filter(|ip| !ip.is_unspecified()) {
                if let Some(device) = self.device_at(ip)? {
                    return Ok(device);
                }
            }
        }
        self.device_of(id)
    }

    pub(super) fn bind(&mut self, pointer: IdPtr, mut address: SocketAddr) -> Result {
        let (device, id) = (self.choose_device(pointer, [address.ip()])?, self.id(pointer)?);
        id.expect(&[State::Idle], "an id can be bound only once")?;
        addresses::check_scope(address)?;
        let (ip, space) = (address.ip().to_canonical(), port_space(id.c_struct().ps)?);
        if !ip.is_unspecified() {
            // Libraries find the device's addresses by binding each of the host's, with no port.
            let is_probe = address.port() == 0;
            let own = addresses::own(device.context.port(), ip);
            own.map_err(|failure| if is_probe { Failure::quiet(failure.errno) } else { failure })?;
        }
        let afonly = id.options.afonly.unwrap_or_else(|| addresses::is_afonly_by_default(ip));
        let bind = Bind {
            address: (ip, address.port()).into(),
            space,
            afonly,
            reuseaddr: id.options.reuseaddr,
        };
        let port =
            BoundPort::new(&device.soft, bind).map_err(|error| port_failure(address, error))?;
        address.set_port(port.number());
        (id.source, id.port, id.state) = (Some(address), Some(port), State::Bound);
        id.publish_addresses(&device);
        if !ip.is_unspecified() {
            id.attach(&device);
        }
        Ok(())
    }

    fn resolve(&mut self, id: IdPtr, from: Option<SocketAddr>, to: SocketAddr) -> Result {
        if self.id(id)?.state != State::Bound {
            self.id(id)?.expect(&[State::Idle], "an id can resolve an address only once")?;
            self.bind(id, from.unwrap_or(addresses::wildcard(to)))?;
        }
        let (mut from, to) =
            (self.id(id)?.source.expect("the id is bound"), addresses::concrete(to));
        if from.is_ipv4() != to.is_ipv4() {
            return Err(invalid(format_args!(
                "{} and {} differ in IP version",
                from.ip(),
                to.ip()
            )));
        }
        let device =
            self.choose_device(id, [to.ip()].into_iter().chain(addresses::route_source(to)?))?;
        let (port, id) = (device.context.port(), self.id(id)?);
        if from.ip().is_unspecified() {
            from.set_ip(addresses::source_for(port, to.ip()));
        }
        let has_link = match device.soft.is_port_active() {
            true => Ok(()),
            false => Err(Failure::new(
                libc::ENETUNREACH,
                format_args!("the port at {} is down", from.ip()),
            )),
        };
        if let Err(failure) = addresses::check_route(port, from.ip(), to.ip()).and(has_link) {
            id.queue_event(RDMA_CM_EVENT_ADDR_ERROR, -failure.report("rdma_resolve_addr"));
            return Ok(());
        }
        id.update_binding(|bind| bind.address.set_ip(from.ip().to_canonical()))?;
        (id.source, id.destination, id.state) = (Some(from), Some(to), State::AddressResolved);
        id.attach(&device);
        id.publish_addresses(&device);
        id.queue_event(RDMA_CM_EVENT_ADDR_RESOLVED, 0);
        Ok(())
    }

    fn listen(&mut self, pointer: IdPtr) -> Result {
        if self.id(pointer)?.state == State::Idle {
            self.bind(pointer, (Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        self.id(pointer)?.expect(
            &[State::Bound],
            "call rdma_listen once, on an id that is bound and has not resolved an address",
        )?;
        self.device_of(pointer)?.soft.admit(VerbsCall::Listen)?;
        let own = self.id(pointer)?.device;
        let indices = device::living().filter(|index| own.is_none_or(|own| own == *index));
        let devices = indices.map(|index| self.device(index)).collect::<Result<Vec<_>>>()?;
        let (waker, id) = (self.waker(pointer)?, self.id(pointer)?);
        let (address, port) = id.source.zip(id.port.as_mut()).expect("the id is bound");
        port.start_listening().map_err(|error| port_failure(address, error))?;
        id.options.reuseaddr = false;
        let listen = |device: &Device| {
            let carried = addresses::wire_address(device.context.port(), address.ip());
            Ok(CmListener::new(&device.soft, port, carried, waker.clone())?)
        };
        id.listeners = devices.iter().map(listen).collect::<Result<_>>()?;
        id.state = State::Listening;
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn rdma_bind_addr(id: IdPtr, address: Address) -> c_int {
    status("rdma_bind_addr", || manager().bind(id, address.get()?))
}

#[unsafe(no_mangle)]
pub(super) extern "C-unwind" fn rdma_resolve_addr(
    id: IdPtr,
    from: Address,
    to: Address,
    _timeout: c_int,
) -> c_int {
    operation("rdma_resolve_addr", id, |manager| {
        manager.resolve(id, from.optional()?, to.get()?).map(|()| true)
    })
}

#[unsafe(no_mangle)]
pub(super) extern "C-unwind" fn rdma_resolve_route(id: IdPtr, timeout: c_int) -> c_int {
    operation("rdma_resolve_route", id, |manager| {
        let (device, id) = (manager.device_of(id)?, manager.id(id)?);
        if timeout == 0 {
            return Err(invalid("timeout_ms is 0, which Linux refuses"));
        }
        id.expect(&[State::AddressResolved], "call rdma_resolve_addr, and wait for its event")?;
        id.publish_route(&device);
        id.state = State::RouteResolved;
        id.queue_event(RDMA_CM_EVENT_ROUTE_RESOLVED, 0);
        Ok(true)
    })
}

/// The backlog is ignored: a request beyond it would only be sent again, so all are taken.
#[unsafe(no_mangle)]
extern "C" fn rdma_listen(id: IdPtr, _backlog: c_int) -> c_int {
    status("rdma_listen", || manager().listen(id))
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_src_port(id: IdPtr) -> u16 {
    guard("rdma_get_src_port", || Ok(manager().id(id)?.source))
        .ok()
        .flatten()
        .map_or(0, |end| end.port().to_be())
}

#[unsafe(no_mangle)]
extern "C" fn rdma_get_dst_port(id: IdPtr) -> u16 {
    guard("rdma_get_dst_port", || Ok(manager().id(id)?.destination))
        .ok()
        .flatten()
        .map_or(0, |end| end.port().to_be())
}
