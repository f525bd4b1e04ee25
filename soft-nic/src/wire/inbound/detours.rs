//! The packets that do not go straight to a queue pair: the connection manager's, other processes',
//! and those that a fault has held back.

use super::{Arrival, Packet, Reception, check};
use crate::nic::Nic;
use crate::roce::cm::{self, message::Message};
use crate::roce::opcode::Traits;
use crate::roce::packet::Header;
use crate::roce::tally::Count;
use crate::wire::manager::{self, Owner};
use crate::wire::port::Port;
use crate::wire::tap::Tap;
use std::sync::Arc;
use std::time::Instant;

impl Reception {
    /// Hears the other processes on `port`. `finish` must follow.
    pub(in crate::wire) fn serve_group(&mut self, nic: &Nic, port: &Arc<Port>) {
        let (mut group, now) = (port.group.lock().unwrap(), Instant::now());
        let strays = group.serve(now, port.sockets()).into_iter();
        self.strays.extend(strays.map(|(arrival, packet)| (port.clone(), arrival, packet)));
        nic.wire.schedule(group.keep_time(now, port.sockets()));
    }

    /// Delivers the packets that `tap` has held back until now. `finish` must follow.
    pub(in crate::wire) fn release(&mut self, nic: &Nic, tap: &Tap, now: Instant) {
        while let Some(((arrival, number), mut packet)) = tap.take_due(&nic.wire, now) {
            let mut ports = self.sources.iter().map(|source| &source.port);
            let delivered = match ports.find(|port| port.address() == arrival.envelope.to).cloned()
            {
                Some(port) if number == cm::QP => {
                    self.deliver_to_manager(nic, &port, Some(tap), &arrival, &mut packet)
                }
                _ => {
                    self.find(nic, number);
                    self.deliver(nic, &arrival, 0, &mut packet)
                }
            };
            delivered.unwrap_or_else(|cause| nic.wire.add(cause, 1));
        }
    }

    #[cold]
    pub(super) fn route_to_manager(
        &mut self,
        nic: &Nic,
        port: &Arc<Port>,
        arrival: &Arrival,
        is_stray: bool,
        packet: &mut [u8],
    ) {
        let message = Header::parse(packet).and_then(|(_, payload)| Message::parse(payload));
        let owner =
            message.map(|message| nic.wire.manager.lock().unwrap().owner(arrival, &message));
        let pass_on = |slot| !is_stray && forward(nic, port, slot, arrival, packet);
        let tap = match owner {
            Some(Owner::Here(tap)) => tap,
            Some(Owner::Slot(slot)) if pass_on(slot) => return,
            Some(Owner::Anyone) if !is_stray => {
                let others = port.group.lock().unwrap().others();
                return others.into_iter().for_each(|slot| _ = pass_on(slot));
            }
            Some(Owner::Service(service)) if !is_stray => {
                // A listener has told the others of itself before its program goes on.
                self.serve_group(nic, port);
                let server = port.group.lock().unwrap().server_of(service);
                if server.is_some_and(pass_on) || manager::may_be_served(port.address(), service) {
                    return;
                }
                None
            }
            _ => None,
        };
        if tap.as_ref().is_none_or(|tap| tap.lets_in(&nic.wire, &(*arrival, cm::QP), packet)) {
            let delivered = self.deliver_to_manager(nic, port, tap.as_deref(), arrival, packet);
            delivered.unwrap_or_else(|cause| nic.wire.add(cause, 1));
        }
    }

    fn deliver_to_manager(
        &mut self,
        nic: &Nic,
        port: &Arc<Port>,
        tap: Option<&Tap>,
        arrival: &Arrival,
        packet: &mut [u8],
    ) -> Result<(), Count> {
        let Packet { header, payload, .. } =
            check(&mut self.icrc, tap, arrival, (0, None), packet)?;
        let message =
            Message::parse(payload).filter(|_| header.code.traits().contains(Traits::DETH));
        let message = message.ok_or(Count::Malformed)?;
        if header.qkey != cm::QKEY {
            return Err(Count::BadQkey);
        }
        // A disconnection must not pass the acknowledgements before it.
        self.answers.flush(&nic.wire);
        nic.wire.manager.lock().unwrap().handle(&nic.wire, port, arrival, message);
        Ok(())
    }
}

/// Passes a packet on to the process in `slot`, and says whether there is one.
pub(super) fn forward(nic: &Nic, port: &Port, slot: u16, arrival: &Arrival, packet: &[u8]) -> bool {
    let is_there = slot != nic.this.identity.slot
        && port.group.lock().unwrap().forward(&port.set, slot, arrival, packet);
    nic.wire.add(Count::Forwarded, is_there.into());
    is_there
}
