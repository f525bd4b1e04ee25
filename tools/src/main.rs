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
    Devices(devices::Options),
    /// Measure latency, message rate and bandwidth between two processes
    Bench(Box<bench::Options>),
    /// Run an unmodified RDMA program on the soft NIC
    Run(Box<run::Options>),
    /// Make a device of the soft NIC fail in running programs, or recover
    Inject(inject::Options),
    /// List the adapters that the soft NIC can imitate, or record this host's adapter as one more
    Profiles(profiles::Options),
    /// Check this host, or the path to another, and say what to do about each fault
    Doctor(Box<doctor::Options>),
    /// Say why a live program gets no completion
    Explain(explain::Options),
    /// Show rates, retransmissions and errors, by process, queue pair and port
    Top(top::Options),
    /// Time RDMA round trips to a host, or between all the ranks of a job
    Ping(Box<ping::Options>),
    /// Walk an InfiniBand subnet, and flag its bad links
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
