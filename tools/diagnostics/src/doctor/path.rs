//! What gets through to a partner on another host.

use super::Checkup;
use crate::Finding;
use crate::partner::Partner;
use crate::partner::echo::{LEAST_BYTES, Mailbox, Series, WINDOW};
use anyhow::Result;
use ferroce::{Capabilities, Destination, GidType};
use std::time::Duration;

const PROBES: u32 = 1000;
const TIMEOUT: Duration = Duration::from_secs(2);

/// Each check needs those before it to have passed.
pub fn check_path(partner: &mut Partner) -> Result<Checkup> {
    let (mut checkup, device, card) = (Checkup::default(), partner.device.clone(), &partner.card);
    let subject = format!("the path to {} at {}", card.host, card.gid);
    let address = device.addr().unwrap_or(device.gid().gid.to_ip());
    let ends = format!("{} at {address}, and {} at {}", device.info().name, card.device, card.gid);
    let has_datagrams = device.info().capabilities.contains(Capabilities::UD);
    let mailbox = has_datagrams
        .then(|| Mailbox::new(&device, 4 * WINDOW, device.port().mtu.bytes() as usize));
    let mut mailbox = match mailbox.transpose() {
        Ok(mailbox) => mailbox,
        Err(error) => {
            checkup.note_transfer("this end", &device.info().name, Err(error.into()));
            return Ok(checkup);
        }
    };
    let same_device = "choose devices of one kind on both ends, with -d";
    let way = match (&mut mailbox, &card.echo) {
        (Some(mailbox), Some(echo)) => match mailbox.destination(&echo.parse()?) {
            Ok(to) => Ok(Some((mailbox, to))),
            Err(error) => Err(Finding::of_error(&subject, &error, "gid-mismatch", same_device)),
        },
        // iWARP has TCP under it, which the side channel has just shown to work.
        (None, None) => Ok(None),
        _ => Err(Finding::fault("gid-mismatch", &subject, "only one end is iWARP", same_device)),
    };
    let is_open = checkup.note("addresses", ends, way.as_ref().err().cloned());
    if let Ok(Some((mailbox, to))) = way
        && !(Probing { partner, mailbox, to, subject: &subject }).check(&mut checkup)?
    {
        return Ok(checkup);
    }
    if is_open {
        checkup.note_transfer(
            "transfer",
            &subject,
            partner.connect().and_then(|mut line| line.transfer()),
        );
    }
    Ok(checkup)
}

struct Probing<'a> {
    partner: &'a mut Partner,
    mailbox: &'a mut Mailbox,
    to: Destination,
    subject: &'a str,
}

impl Probing<'_> {
    /// How many probes were sent, arrived and came back.
    fn send(&mut self, count: u32, bytes: u32) -> Result<[u64; 3]> {
        let series =
            Series { count, bytes: bytes as usize, interval: Duration::ZERO, timeout: TIMEOUT };
        let echoes = self.mailbox.probe(&self.to, series, || ())?;
        let (sent, back) = (u64::from(echoes.sent), echoes.round_trips.len() as u64);
        Ok([sent, self.partner.count_probes()?.clamp(back, sent), back])
    }

    /// Says whether a transfer is worth trying.
    fn check(&mut self, checkup: &mut Checkup) -> Result<bool> {
        let ([sent, there, back], subject) = (self.send(PROBES, LEAST_BYTES as u32)?, self.subject);
        let is_udp = self.partner.device.gid().gid_type == GidType::RoceV2;
        let blocked = (back == 0).then(|| {
            let (what, remedy) = match is_udp {
                true => ("UDP port 4791 is blocked", "let UDP port 4791 through both hosts' firewalls and those between, and check the routes between the two addresses"),
                false => ("RDMA is blocked", "check that both ports are on one subnet and in one partition; `ferroce topology` shows the subnet"),
            };
            let way = if there == 0 { format!("there: none of {sent} datagrams has arrived") } else { format!("back: {there} datagrams have arrived there, and no answer here") };
            Finding::fault("port-blocked", subject, format_args!("TCP gets through, but {what} on the way {way}"), remedy)
        });
        if !checkup.note(
            "datagrams",
            if back == 0 { "none comes back" } else { "they come back" },
            blocked,
        ) {
            return Ok(false);
        }
        let lossy = (back < sent).then(|| {
            let cause = format!("it has loss: of {sent} small datagrams, {} were lost on the way there and {} on the way back", sent - there, there - back);
            Finding::fault("loss", subject, cause, "look for error and discard counters that rise, in `ferroce devices` and on the switches; on RoCE, check PFC or ECN for this traffic class")
        });
        checkup.note("loss", format_args!("{} of {sent} round trips", sent - back), lossy);
        self.check_mtu(checkup)
    }

    fn check_mtu(&mut self, checkup: &mut Checkup) -> Result<bool> {
        let (ours, theirs, subject) =
            (self.partner.device.port().mtu.bytes(), self.partner.card.mtu, self.subject);
        let (wanted, mut carried) = (ours.min(theirs), ours.min(theirs));
        while carried >= 256 && self.send(WINDOW, carried)?[2] == 0 {
            carried /= 2;
        }
        let detail = match carried {
            256.. => format!("{carried} bytes get through"),
            _ => "not even 256 bytes get through".to_owned(),
        };
        let finding = if carried < wanted {
            let cause = format!(
                "it is an MTU black hole: the ports use {wanted} bytes, and {} do not get through. Small messages work, and large ones end in retry-exceeded",
                2 * carried
            );
            let remedy = format!(
                "raise the MTU of every switch and router between to {}, or lower both interfaces' to {}",
                wanted + 104,
                carried.max(256) + 104
            );
            Some(Finding::fault("mtu-black-hole", subject, cause, remedy))
        } else {
            let cause = format_args!(
                "the MTU is {ours} here and {theirs} there, and Linux's connection manager does not negotiate"
            );
            (ours != theirs).then(|| {
                Finding::fault("mtu-mismatch", subject, cause, "give both interfaces one MTU")
                    .into_advice()
            })
        };
        Ok(checkup.note("MTU", detail, finding))
    }
}
