//! The `ferroce` command. It only parses and prints. The public API and `ferroce-diagnostics` do
//! the work.

#![deny(unsafe_code)]

mod bench;
mod device_flags;
mod devices;
mod doctor;
mod explain;
mod inject;
mod manual;
mod partner_flags;
mod ping;
mod profiles;
mod run;
mod screen;
mod top;
mod topology;
mod units;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use std::io;
use std::process::ExitCode;

/// RDMA on any adapter, or on none.
#[derive(Debug, Parser)]
#[command(name = "ferroce", version, max_term_width = screen::COLUMNS)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the devices, with their ports, addresses, limits and counters
    ///
    /// Shows this host's adapters and the soft NIC, and says which device programs get.
    Devices(devices::Options),
    /// Measure latency, message rate and bandwidth between two processes
    ///
    /// With no HOST, bench starts its own second process on this host. Every test verifies the
    /// bytes that it has moved. The one-letter flags mean what they do in perftest.
    Bench(Box<bench::Options>),
    /// Run an unmodified RDMA program on the soft NIC
    ///
    /// The program and its children get the soft NIC in place of libibverbs and librdmacm, and need
    /// no adapter, no root and no kernel module. The exit status is the program's own.
    Run(Box<run::Options>),
    /// Make a device of the soft NIC fail or recover, in running programs
    ///
    /// Use this command to test how a program handles a port that goes down, or a device or a queue
    /// pair that fails.
    Inject(inject::Options),
    /// List the adapters that the soft NIC can imitate, or record this host's adapter
    ///
    /// A profile holds an adapter's limits and quirks. Under `ferroce run --profile`, a program
    /// meets those limits and quirks without the adapter.
    Profiles(profiles::Options),
    /// Check that RDMA works on this host, or to another host, and give a remedy for each fault
    ///
    /// With no HOST, doctor checks drivers, libraries, permissions and ports, and then makes a
    /// transfer on each active port. With a HOST, doctor checks the network path to that host.
    Doctor(Box<doctor::Options>),
    /// Say why a live program gets no completion
    ///
    /// Takes two snapshots of a process's queues on the soft NIC, and gives a cause and a remedy
    /// for whatever made no progress between the snapshots.
    Explain(explain::Options),
    /// Show rates, retransmissions and errors, by process, queue pair and port
    ///
    /// Shows a live table of each adapter's ports, and of this user's processes on the soft NIC.
    /// Root sees every user's processes.
    Top(top::Options),
    /// Time RDMA round trips to a host, or between all the ranks of a job
    ///
    /// Under mpirun, mpiexec or srun, ping probes every pair of ranks, prints a heat map, and names
    /// any node or link that is slow or loses probes.
    Ping(Box<ping::Options>),
    /// Walk an InfiniBand subnet, and flag its bad links
    ///
    /// Lists the subnet's nodes and links, and gives a remedy for each fault. The walk changes
    /// nothing in the subnet, but needs root on most hosts.
    Topology(topology::Options),
    /// Print a script that completes these commands in a shell
    Completions(manual::Completions),
    /// Write the man pages to a folder
    #[command(hide = true)]
    ManPages(manual::Pages),
}

/// Exits with a usage error, as the parser does, for flags that do not go together.
fn wrong_usage(subcommand: &str, mistake: &str) -> ! {
    let mut cli = Cli::command();
    cli.build();
    let command = cli.find_subcommand_mut(subcommand).expect("the subcommand was just parsed");
    command.error(ErrorKind::ArgumentConflict, mistake).exit()
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Devices(options) => devices::run(&options),
        Command::Doctor(options) => doctor::run(&options),
        Command::Explain(options) => explain::run(&options),
        Command::Inject(options) => inject::run(&options),
        Command::Top(options) => top::run(&options),
        Command::Ping(options) => ping::run(&options),
        Command::Profiles(options) => profiles::run(&options).map(|()| ExitCode::SUCCESS),
        Command::Run(options) => run::run(*options),
        Command::Bench(options) => match options.role() {
            Ok(role) => bench::run(&options, role).map(|()| ExitCode::SUCCESS),
            Err(mistake) => wrong_usage("bench", &mistake),
        },
        Command::Topology(options) => topology::run(&options),
        Command::Completions(completions) => completions.run(),
        Command::ManPages(pages) => pages.run(),
    };
    let error = match result {
        Ok(status) => return status,
        Err(error) => error,
    };
    // The reader has closed the pipe, as `head` does, which is no failure.
    if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("ferroce: {}", screen::plain(&format!("{error:#}")));
    ExitCode::FAILURE
}
