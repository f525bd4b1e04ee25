//! The flags that choose a device. Each has a `FERROCE_*` variable of the same name.

use clap::Args;
use ferroce::{
    Device, DeviceBuilder, GidType, Link, parse_chance, parse_number, parse_period, parse_time,
};
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

const FAULTS: &str = "Faults and capture, on the soft NIC (each implies --link udp)";

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceFlags {
    /// The device, and perhaps its port, as in mlx5_0:1 [default: FERROCE_DEVICE, or the best one]
    #[arg(short, long)]
    device: Option<String>,
    /// The soft NIC's link: local, or udp for packets even within this host
    #[arg(long)]
    link: Option<Link>,
    /// The local IP address
    #[arg(long, value_name = "IP")]
    pub(crate) addr: Option<IpAddr>,
    /// The type of GID: roce-v2 or roce-v1 [default: v2 where there is one]
    #[arg(long, value_name = "TYPE")]
    gid_type: Option<GidType>,
    /// The partition's key, such as 0x8001
    #[arg(long, value_parser = parse_number::<u16>)]
    pkey: Option<u16>,
    /// The service level, 0 to 15
    #[arg(short = 'S', long, alias = "sl", value_name = "LEVEL", value_parser = parse_number::<u8>)]
    service_level: Option<u8>,
    /// The traffic class, 0 to 255
    #[arg(long, alias = "tclass", value_name = "CLASS", value_parser = parse_number::<u8>)]
    traffic_class: Option<u8>,

    /// Lose this share of packets, such as 1%
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    loss: Option<f64>,
    /// Deliver this share twice
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    duplicate: Option<f64>,
    /// Let later packets pass this share
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    reorder: Option<f64>,
    /// Flip a bit in this share
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    corrupt: Option<f64>,
    /// Hold each packet back for this long, such as 5ms
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = FAULTS)]
    delay: Option<Duration>,
    /// Let nothing through for a time after the start, such as 2s..5s
    #[arg(long, value_name = "FROM..TO", value_parser = parse_period, help_heading = FAULTS)]
    partition: Option<Range<Duration>>,
    /// The seed of the faults [default: random]
    #[arg(long, value_name = "N", value_parser = parse_number::<u64>, help_heading = FAULTS)]
    seed: Option<u64>,
    /// Capture the packets to a file that Wireshark reads
    #[arg(long, value_name = "FILE", help_heading = FAULTS)]
    pub(crate) pcap: Option<PathBuf>,
}

impl DeviceFlags {
    pub(crate) fn builder(&self) -> DeviceBuilder {
        let mut builder = Device::builder();
        macro_rules! set {
            ($($name:ident)*) => {$(
                builder = self.$name.iter().cloned().fold(builder, DeviceBuilder::$name);
            )*};
        }
        set!(device link addr gid_type pkey service_level traffic_class);
        set!(loss duplicate reorder corrupt delay partition seed pcap);
        builder
    }
}
