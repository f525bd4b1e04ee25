//! The join record: the line of text that each rank publishes through the launcher.

use super::settings::Settings;
use crate::job_info::RankAddress;
use crate::{Error, ErrorKind, Result};
use ferroce::{Device, QpAddress};
use std::fs;

/// The version of this record and of all the fabric's messages. Every rank must have the same.
const PROTOCOL_VERSION: &str = "4";

/// Identifies the processes that a soft NIC on loopback can reach: one network namespace of one
/// running kernel. The value is 0 for any other device.
fn loopback_scope(device: &Device) -> u32 {
    if !device.addr().is_some_and(|address| address.is_loopback()) {
        return 0;
    }
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
    crc32fast::hash(format!("{boot:?}{:?}", fs::read_link("/proc/self/ns/net").ok()).as_bytes())
}

pub(super) fn encode(
    Settings { device, endpoints, lanes, .. }: &Settings,
    address: Option<QpAddress>,
) -> String {
    let address = address.map(|address| address.to_string()).unwrap_or_default();
    let (scope, random) = (loopback_scope(device), fastrand::u64(..));
    format!("{PROTOCOL_VERSION},{endpoints},{lanes},{scope},{random},{address}")
}

/// The record of a rank that cannot join. The other ranks then fail at once, with this rank's
/// reason.
pub(super) fn encode_failure(error: &Error) -> String {
    let text = error.to_string();
    format!("!{}", hex::encode(&text[..text.floor_char_boundary(400)]))
}

/// Fails if `text` is the record of a rank that could not join.
pub(super) fn check(rank: usize, text: &str) -> Result<()> {
    let Some(digits) = text.strip_prefix('!') else { return Ok(()) };
    let text = String::from_utf8_lossy(&hex::decode(digits).unwrap_or_default()).into_owned();
    Err(Error::new(ErrorKind::RankFailed, format_args!("rank {rank} has failed with {text:?}"))
        .with_rank(rank))
}

/// The addresses of all ranks, and the job's shared id, to which each rank adds a random number.
pub(super) fn decode_all(texts: &[String], device: &Device) -> Result<(Vec<RankAddress>, u64)> {
    let mut shared_id = 0;
    let (own_scope, mut first_endpoint) = (loopback_scope(device).to_string(), 0);
    let decode = |(rank, text): (usize, &String)| {
        let refuse = |kind, cause: &str| {
            Error::new(kind, format_args!("rank {rank} {cause}")).with_rank(rank)
        };
        check(rank, text)?;
        let other_version = || {
            refuse(
                ErrorKind::Mismatch,
                "runs another version of Ferroce; build all ranks with the same version",
            )
        };
        let [PROTOCOL_VERSION, endpoints, lanes, loopback_scope, random, address] =
            text.split(',').collect::<Vec<_>>()[..]
        else {
            return Err(other_version());
        };
        if loopback_scope != own_scope {
            let cause = "is on another host or device, and the soft NIC is on loopback; set FERROCE_ADDR to each host's own address";
            return Err(refuse(ErrorKind::Mismatch, cause));
        }
        let count =
            |text: &str| text.parse().ok().filter(|count| *count > 0).ok_or_else(other_version);
        shared_id ^= random.parse::<u64>().map_err(|_| other_version())?;
        let endpoints = count(endpoints)?;
        first_endpoint += endpoints;
        Ok(RankAddress {
            endpoints,
            first_endpoint: first_endpoint - endpoints,
            lanes: count(lanes)?,
            address: (!address.is_empty()).then(|| address.parse()).transpose()?,
        })
    };
    let ranks = texts.iter().enumerate().map(decode).collect::<Result<_>>()?;
    Ok((ranks, shared_id))
}
