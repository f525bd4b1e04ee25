//! The flags that choose a device. Each has a `FERROCE_*` variable of the same name.

use clap::Args;
use ferroce::{
    Device, DeviceBuilder, GidType, Link, Near, parse_address, parse_chance, parse_number,
    parse_period, parse_time,
};
use ferroce_soft_nic::parse_device_count;
use std::ffi::OsString;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::time::Duration;

const FAULTS: &str = "Faults and capture, on the soft NIC (each implies --link udp)";

#[derive(Clone, Debug, Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceFlags {
    /// The device, with an optional port, as in mlx5_0:1 [default: FERROCE_DEVICE, or the best device]
    #[arg(short, long)]
    device: Option<String>,
    /// Prefer the adapter nearest to a NUMA node such as 1, or a PCI address such as 3b:00.0
    #[arg(long, value_name = "PLACE")]
    near: Option<Near>,
    /// The type of GID: roce-v2 or roce-v1 [default: roce-v2 if the port has such a GID]
    #[arg(long, value_name = "TYPE")]
    gid_type: Option<GidType>,
    /// The partition key (P_Key), such as 0x8001
    #[arg(long, value_parser = parse_number::<u16>)]
    pkey: Option<u16>,
    /// The service level, 0 to 15
    #[arg(short = 'S', long, alias = "sl", value_name = "LEVEL", value_parser = parse_number::<u8>)]
    service_level: Option<u8>,
    /// The traffic class, 0 to 255
    #[arg(long, alias = "tclass", value_name = "CLASS", value_parser = parse_number::<u8>)]
    traffic_class: Option<u8>,
    #[command(flatten)]
    pub(crate) network: NetworkFlags,
}

#[derive(Clone, Debug, Args)]
pub(crate) struct NetworkFlags {
    /// The soft NIC's link: local (shared memory within this host), udp (packets even within this host) or xdp (packets through AF_XDP) [default: local]
    #[arg(long)]
    link: Option<Link>,
    /// The local IP address. An interface or a subnet means this host's address there. A list gives one address to each device of the soft NIC
    #[arg(long, value_name = "IP", value_parser = LocalAddress::parse, value_delimiter = ',')]
    addr: Vec<LocalAddress>,
    /// How many devices the soft NIC has: soft0, soft1 and so on, up to 16 [default: 1]
    #[arg(long, value_name = "N", value_parser = parse_device_count)]
    pub(crate) devices: Option<usize>,
    /// Have the soft NIC imitate an adapter: a name that `ferroce profiles` lists, or a saved file
    #[arg(long, value_name = "NAME|FILE")]
    pub(crate) profile: Option<PathBuf>,

    /// Lose this share of packets, such as 1%
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    loss: Option<f64>,
    /// Deliver this share of packets twice
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    duplicate: Option<f64>,
    /// Let later packets overtake this share of packets
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    reorder: Option<f64>,
    /// Flip a bit in this share of packets
    #[arg(long, value_name = "CHANCE", value_parser = parse_chance, help_heading = FAULTS)]
    corrupt: Option<f64>,
    /// Hold each packet back for this long, such as 5ms
    #[arg(long, value_name = "TIME", value_parser = parse_time, help_heading = FAULTS)]
    delay: Option<Duration>,
    /// Lose all packets during this interval after the device is opened, such as 2s..5s
    #[arg(long, value_name = "FROM..TO", value_parser = parse_period, help_heading = FAULTS)]
    partition: Option<Range<Duration>>,
    /// The random seed of the faults and of --check [default: random]
    #[arg(long, value_name = "N", value_parser = parse_number::<u64>, help_heading = FAULTS)]
    pub(crate) seed: Option<u64>,
    /// Capture the packets to a file that Wireshark reads
    #[arg(long, value_name = "FILE", help_heading = FAULTS)]
    pub(crate) pcap: Option<PathBuf>,
}

/// An `--addr` as it was typed, and what it means on this host.
#[derive(Clone, Debug)]
struct LocalAddress {
    text: String,
    ip: IpAddr,
}

impl LocalAddress {
    fn parse(text: &str) -> Result<Self, &'static str> {
        Ok(Self { text: text.trim().to_owned(), ip: parse_address(text)? })
    }
}

macro_rules! set {
    ($flags:ident, $builder:ident: $($name:ident)*) => {$(
        $builder = $flags.$name.iter().cloned().fold($builder, DeviceBuilder::$name);
    )*};
}

impl DeviceFlags {
    /// The device that was named, by flag or variable.
    pub(crate) fn name(&self) -> Option<String> {
        self.device
            .clone()
            .or(std::env::var("FERROCE_DEVICE").ok())
            .filter(|name| !name.trim().is_empty())
    }

    pub(crate) fn builder(&self) -> DeviceBuilder {
        let mut builder = self.network.builder();
        set!(self, builder: device near gid_type pkey service_level traffic_class);
        builder
    }
}

impl NetworkFlags {
    pub(crate) fn addr(&self) -> Option<IpAddr> {
        self.addr.first().map(|addr| addr.ip)
    }

    pub(crate) fn addrs(&self) -> Option<Vec<IpAddr>> {
        (!self.addr.is_empty()).then(|| self.addr.iter().map(|addr| addr.ip).collect())
    }

    pub(crate) fn builder(&self) -> DeviceBuilder {
        let mut builder = self.addrs().into_iter().fold(Device::builder(), DeviceBuilder::addrs);
        set!(self, builder: devices link loss duplicate reorder corrupt delay partition seed pcap profile);
        builder
    }

    /// Whether the flags ask for random faults, which depend on the seed.
    pub(crate) fn has_random_faults(&self) -> bool {
        self.loss.or(self.duplicate).or(self.reorder).or(self.corrupt).is_some()
    }

    /// The environment variables that pass these flags on to another program.
    pub(crate) fn variables(&self) -> impl Iterator<Item = (&'static str, OsString)> {
        let chance =
            |chance: f64| if chance < 1.0 { chance.to_string() } else { "100%".to_owned() };
        let time = |time: Duration| match time {
            Duration::MAX => String::new(),
            time => format!("{time:?}").replace('µ', "u"),
        };
        let period =
            |period: Range<Duration>| format!("{}..{}", time(period.start), time(period.end));
        let texts = [
            ("FERROCE_LINK", self.link.map(|link| link.to_string())),
            // The program may be a launcher, which passes the variable on to other hosts.
            (
                "FERROCE_ADDR",
                self.addr
                    .iter()
                    .map(|addr| addr.text.clone())
                    .reduce(|all, next| format!("{all},{next}")),
            ),
            ("FERROCE_DEVICES", self.devices.map(|count| count.to_string())),
            ("FERROCE_LOSS", self.loss.map(chance)),
            ("FERROCE_DUPLICATE", self.duplicate.map(chance)),
            ("FERROCE_REORDER", self.reorder.map(chance)),
            ("FERROCE_CORRUPT", self.corrupt.map(chance)),
            ("FERROCE_DELAY", self.delay.map(time)),
            ("FERROCE_PARTITION", self.partition.clone().map(period)),
            ("FERROCE_SEED", self.seed.map(|seed| seed.to_string())),
        ];
        let files =
            [("FERROCE_PCAP", self.pcap.clone()), ("FERROCE_PROFILE", self.profile.clone())];
        let files = files.into_iter().filter_map(|(name, file)| Some((name, file?.into())));
        texts.into_iter().filter_map(|(name, text)| Some((name, text?.into()))).chain(files)
    }
}
