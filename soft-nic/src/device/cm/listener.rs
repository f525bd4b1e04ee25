//! A listener that has no descriptor for its program.

use super::id::CmId;
use super::ports::BoundPort;
use crate::device::Device;
use crate::path::cm::listeners::{Incoming, Listening, Scope};
use crate::sys::out_of_resources;
use ferroce_driver::Result;
use ferroce_driver::contract::LISTEN;
use std::net::IpAddr;
use std::task::Waker;

/// Takes connection requests. Dropping it rejects the requests that wait.
///
/// Its waker is woken for each arrival, on another thread and under a lock of the soft NIC.
pub struct CmListener {
    id: u64,
    device: Device,
}

impl CmListener {
    /// Listens on `port`, which must outlive the listener, after `BoundPort::start_listening`. `carried` is the device's
    /// address that carries the traffic of the bound address, or the same wildcard.
    pub fn new(device: &Device, port: &BoundPort, carried: IpAddr, waker: Waker) -> Result<Self> {
        let (nic, inner, scope) = (&device.nic, &device.inner, port.scope());
        nic.check_owner(LISTEN)?;
        let is_carried = |ip: &IpAddr| Scope { ip: carried, ..scope }.covers(*ip);
        let settings = Listening {
            service: port.bind.space.service(port.number()),
            scope,
            addresses: inner.addresses().iter().copied().filter(is_carried).collect(),
            mtu: inner.mtu(),
            tap: inner.path.tap.clone(),
            device: inner.path.context.clone(),
            waker,
        };
        let id = nic.paths.cm.agent().listen(nic, settings);
        let id = id.map_err(|error| out_of_resources(LISTEN, "opening a socket", error))?;
        let this = Self { id, device: device.clone() };
        for (ip, is_optional) in inner.listening_addresses().filter(|(ip, _)| is_carried(ip)) {
            this.take_packets(ip)
                .or_else(|error| if is_optional && ip != carried { Ok(()) } else { Err(error) })?;
        }
        Ok(this)
    }

    fn take_packets(&self, ip: IpAddr) -> Result<()> {
        let nic = &self.device.nic;
        let port = nic.paths.packet.port(nic, LISTEN, ip)?;
        let announced = nic.paths.cm.agent().take_packets(self.id, port);
        announced.map_err(|error| out_of_resources(LISTEN, "opening a socket", error))
    }

    /// Handles one arrival, and returns the request if it is one. `waker` is for the new id.
    pub fn take(&self, waker: &Waker) -> Result<Option<CmId>> {
        let nic = &self.device.nic;
        nic.check_owner(LISTEN)?;
        let incoming = nic.paths.cm.agent().next_incoming(self.id);
        match incoming {
            None => Ok(None),
            Some(Incoming::Request(id)) if self.device.check_alive(LISTEN).is_err() => {
                nic.paths.cm.agent().abandon(nic, id);
                Ok(None)
            }
            Some(Incoming::Request(id)) => CmId::adopt(&self.device, id, waker),
            Some(Incoming::Failure(error)) => Err(out_of_resources(LISTEN, "accept", error)),
            Some(Incoming::OpenPort(ip, socket, frame)) => {
                let opened = self.take_packets(ip);
                nic.paths.cm.agent().port_is_open(socket, frame);
                opened.map(|()| None)
            }
        }
    }
}

impl Drop for CmListener {
    fn drop(&mut self) {
        let nic = &self.device.nic;
        if !nic.generation.is_inherited() {
            nic.paths.cm.agent().stop_listening(nic, self.id);
        }
    }
}
