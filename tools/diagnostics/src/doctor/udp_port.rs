//! Finds an adapter that takes the soft NIC's packets.
//!
//! An adapter with RoCE v2 handles UDP port 4791 at its addresses itself, so that neither a socket nor
//! an XDP program sees those packets.

use super::CheckReport;
use crate::Finding;
use ferroce::{Device, DeviceInfo, DeviceKind, GidType};
use std::net::IpAddr;

impl CheckReport {
    /// Checks that packets to `device` reach it, if the device is the soft NIC.
    pub(super) fn check_udp_port(&mut self, device: &Device) {
        let address =
            device.addr().filter(|address| device.link().is_some() && !address.is_loopback());
        let Some(address) = address else { return };
        let finding = rival_for(address, &ferroce::devices().unwrap_or_default());
        let state = if finding.is_some() { "held by an adapter" } else { "held by no adapter" };
        self.record("UDP port 4791", format_args!("{state} at {address}"), finding);
    }
}

fn rival_for(address: IpAddr, devices: &[DeviceInfo]) -> Option<Finding> {
    let has_address = |device: &&DeviceInfo| {
        let mut gids = device.ports.iter().flat_map(|port| &port.gids);
        gids.any(|entry| entry.gid_type == GidType::RoceV2 && entry.gid.to_ip() == address)
    };
    let name =
        &devices.iter().filter(|device| device.kind != DeviceKind::Soft).find(has_address)?.name;
    let cause = format_args!(
        "{address} also belongs to {name}, which keeps UDP port 4791 for itself, so packets from other hosts do not reach soft0"
    );
    let remedy = format_args!(
        "use {name}, or give soft0 another address, or turn RoCE off: for a ConnectX with \
         `devlink dev param set pci/ADDRESS name enable_roce value false cmode driverinit` and \
         `devlink dev reload pci/ADDRESS`, and for rxe with `rdma link delete {name}`"
    );
    Some(Finding::fault("port-taken", "soft0", cause, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_adapter_with_roce_v2_at_the_address_takes_the_port() {
        let soft = ferroce::devices().unwrap().pop().unwrap();
        let (address, mut adapter) = (soft.ports[0].gids[0].gid.to_ip(), soft.clone());
        (adapter.name, adapter.kind) = ("mlx5_0".to_owned(), DeviceKind::Adapter);
        let mut devices = [soft, adapter];
        let finding = rival_for(address, &devices).unwrap();
        assert!(finding.cause.contains("mlx5_0") && finding.remedy.contains("enable_roce"));
        assert!(rival_for([192, 0, 2, 1].into(), &devices).is_none());
        devices[1].ports[0].gids[0].gid_type = GidType::RoceV1;
        assert!(rival_for(address, &devices).is_none());
    }
}
