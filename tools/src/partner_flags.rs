//! The flags with which `doctor` and `ping` reach their peer, or act as the peer.

use crate::device_flags::DeviceFlags;
use crate::screen::plain;
use anyhow::Result;
use clap::Args;
use ferroce_diagnostics::channel;
use ferroce_diagnostics::partner::{self, Partner};
use std::process::{Command, ExitCode};

#[derive(Debug, Args)]
pub(crate) struct PartnerFlags {
    /// A host where `ferroce doctor --server` or `ferroce ping --server` waits
    host: Option<String>,
    /// Answer `ferroce doctor` and `ferroce ping` from other hosts, until interrupted
    #[arg(long, conflicts_with = "host")]
    server: bool,
    /// With --server: exit after one client
    #[arg(long, requires = "server")]
    once: bool,
    /// The server's TCP port
    #[arg(short, long, default_value_t = partner::PORT)]
    port: u16,
    /// Be the second process: serve the socket on standard input
    #[arg(long, hide = true)]
    second: bool,
    #[command(flatten)]
    pub(crate) device: DeviceFlags,
}

impl PartnerFlags {
    /// Acts as the server or as the second process, if the flags ask for either.
    pub(crate) fn serve(&self) -> Option<Result<ExitCode>> {
        let served = match (self.second, self.server) {
            (true, _) => partner::serve_parent(self.device.builder()),
            (_, true) => self.listen(),
            _ => return None,
        };
        Some(served.map(|()| ExitCode::SUCCESS))
    }

    fn listen(&self) -> Result<()> {
        let (settings, _device) = (self.device.builder(), self.device.builder().open()?);
        let listener = channel::listen(self.device.network.addr(), self.port)?;
        eprintln!("waiting for clients on {}", listener.local_addr()?);
        Ok(partner::serve(
            &settings,
            &listener,
            if self.once { 1 } else { usize::MAX },
            |client, result| {
                let outcome = result
                    .map_or_else(|error| plain(&format!("{error:#}")), |()| "done".to_owned());
                eprintln!("{}: {outcome}", client.ip().to_canonical());
            },
        )?)
    }

    /// Connects to the server, if a host was named.
    pub(crate) fn dial(&self) -> Result<Option<Partner>> {
        self.host
            .as_ref()
            .map(|host| Partner::dial(&self.device.builder(), host, self.port))
            .transpose()
    }
}

/// The command that starts this program again, as the second process.
pub(crate) fn second() -> Command {
    let mut command = Command::new("/proc/self/exe");
    let mut arguments = std::env::args_os().skip(1);
    command.args(arguments.next()).arg("--second").args(arguments);
    command
}
