//! The checks of the path to a peer on another host.

use super::CheckReport;
use crate::Finding;
use crate::partner::Partner;
use crate::partner::echo::{MIN_PROBE_BYTES, ProbeQp, Series, WINDOW};
use anyhow::Result;
use ferroce::{Capabilities, Destination, GidType};
use std::time::Duration;

const PROBES: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Checks addresses, datagrams, loss, the MTU and a transfer. It stops when a fault would make the
/// later checks fail too.
pub fn check_path(partner: &mut Partner) -> Result<CheckReport> {
    let (mut report, device, info) =
        (CheckReport::default(), partner.device.clone(), &partner.info);
    let subject = format!("the path to {} at {}", info.host, info.gid);
    let address = device.addr().unwrap_or(device.gid().gid.to_ip());
    let ends = format!("{} at {address}, and {} at {}", device.info().name, info.device, info.gid);
    let has_datagrams = device.info().capabilities.contains(Capabilities::UD);
    let probe_qp = has_datagrams
        .then(|| ProbeQp::new(&device, 4 * WINDOW, device.port().mtu.bytes() as usize));
    let mut probe_qp = match probe_qp.transpose() {
        Ok(probe_qp) => probe_qp,
        Err(error) => {
            report.record_transfer("this end", &device.info().name, Err(error.into()));
            return Ok(report);
        }
    };
    let same_device = "choose devices of one kind on both ends, with -d";
    let way = match (&mut probe_qp, &info.echo) {
        (Some(probe_qp), Some(echo)) => match probe_qp.destination(&echo.parse()?) {
            Ok(to) => Ok(Some((probe_qp, to))),
            Err(error) => Err(Finding::of_error(&subject, &error, "gid-mismatch", same_device)),
        },
        // iWARP runs over TCP, which the side channel has just shown to work.
        (None, None) => Ok(None),
        _ => Err(Finding::fault("gid-mismatch", &subject, "only one end is iWARP", same_device)),
    };
    let is_open = report.record("addresses", ends, way.as_ref().err().cloned());
    if let Ok(Some((probe_qp, to))) = way
        && !(Probing { partner, probe_qp, to, subject: &subject }).check(&mut report)?
    {
        return Ok(report);
    }
    if is_open {
        report.record_transfer(
            "transfer",
            &subject,
            partner.connect().and_then(|mut connection| connection.transfer()),
        );
    }
    Ok(report)
}

struct Probing<'a> {
    partner: &'a mut Partner,
    probe_qp: &'a mut ProbeQp,
    to: Destination,
    subject: &'a str,
}

impl Probing<'_> {
    /// Sends probes, and returns how many were sent, how many arrived and how many came back.
    fn send(&mut self, count: u32, bytes: u32) -> Result<[u64; 3]> {
        let series =
            Series { count, bytes: bytes as usize, interval: Duration::ZERO, timeout: TIMEOUT };
        let echoes = self.probe_qp.probe(&self.to, series, || ())?;
        let (sent, back) = (u64::from(echoes.sent), echoes.round_trips.len() as u64);
        Ok([sent, self.partner.count_probes()?.clamp(back, sent), back])
    }

    /// Checks for a blocked port, loss and the MTU. Returns whether a transfer is worth trying.
    fn check(&mut self, report: &mut CheckReport) -> Result<bool> {
        let ([sent, there, back], subject) =
            (self.send(PROBES, MIN_PROBE_BYTES as u32)?, self.subject);
        report.check_udp_port(&self.partner.device);
        let is_udp = self.partner.device.gid().gid_type == GidType::RoceV2;
        let blocked = (back == 0).then(|| {
            let (what, remedy) = match is_udp {
                true => ("UDP port 4791 is blocked", "let UDP port 4791 through both hosts' firewalls and any firewall between them, and check the routes between the two addresses"),
                false => ("RDMA is blocked", "check that both ports are on one subnet and in one partition; `ferroce topology` shows the subnet"),
            };
            let way = if there == 0 { format!("there: none of {sent} datagrams has arrived") } else { format!("back: {there} datagrams have arrived there, and no answer here") };
            Finding::fault("port-blocked", subject, format_args!("TCP gets through, but {what} on the way {way}"), remedy)
        });
        if !report.record(
            "datagrams",
            if back == 0 { "none comes back" } else { "they come back" },
            blocked,
        ) {
            return Ok(false);
        }
        let lossy = (back < sent).then(|| {
            let cause = format!("the path has loss: of {sent} small datagrams, {} were lost on the way there and {} on the way back", sent - there, there - back);
            Finding::fault("loss", subject, cause, "look for error and discard counters that rise, in `ferroce devices` and on the switches; on RoCE, check PFC or ECN for this traffic class")
        });
        report.record("loss", format_args!("{} of {sent} round trips", sent - back), lossy);
        self.check_mtu(report)
    }

    fn check_mtu(&mut self, report: &mut CheckReport) -> Result<bool> {
        let (ours, theirs, subject) =
            (self.partner.device.port().mtu.bytes(), self.partner.info.mtu, self.subject);
        let (wanted, mut carried) = (ours.min(theirs), ours.min(theirs));
        while carried >= 256 && self.send(WINDOW, carried)?[2] == 0 {
            carried /= 2;
        }
        let detail = match carried {
            256.. if carried < wanted => format!("only {carried} bytes get through"),
            256.. => format!("{carried} bytes get through"),
            _ => "not even 256 bytes get through".to_owned(),
        };
        let finding = if carried < wanted {
            let cause = format!(
                "the path is an MTU black hole: the RDMA MTU is {wanted} bytes, but packets of {} do not get through. Small messages work, and large ones end in retry-exceeded",
                2 * carried
            );
            let remedy = format!(
                "raise the MTU of every switch and router on the path to {}, or lower both interfaces' to {}",
                wanted + 104,
                carried.max(256) + 104
            );
            Some(Finding::fault("mtu-black-hole", subject, cause, remedy))
        } else {
            let cause = format_args!(
                "the MTU is {ours} here and {theirs} there, and Linux's connection manager does not negotiate the MTU"
            );
            (ours != theirs).then(|| {
                Finding::fault("mtu-mismatch", subject, cause, "give both interfaces the same MTU")
                    .into_advice()
            })
        };
        Ok(report.record("MTU", detail, finding))
    }
}
