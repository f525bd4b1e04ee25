//! The `ferroce` command. It parses and prints; the work is done through the public API.

#![forbid(unsafe_code)]

mod bench;
mod device_flags;
mod devices;
mod run;
mod units;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use std::io;
use std::process::ExitCode;

/// RDMA on any adapter, or on none.
#[derive(Debug, Parser)]
#[command(name = "ferroce", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// List the devices, with their ports and addresses
    Devices {
        /// Print one JSON object for each device
        #[arg(long)]
        json: bool,
    },
    /// Measure latency, message rate and bandwidth between two processes
    Bench(Box<bench::Options>),
    /// Run an unmodified RDMA program on the soft NIC
    Run(Box<run::Options>),
}

/// Ends the program as the parser does, for flags that do not go together.
fn wrong_usage(subcommand: &str, mistake: &str) -> ! {
    let mut cli = Cli::command();
    cli.build();
    let command = cli.find_subcommand_mut(subcommand).expect("it was just parsed");
    command.error(ErrorKind::ArgumentConflict, mistake).exit()
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Devices { json } => devices::run(json),
        Command::Run(options) => match run::run(*options) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Bench(options) => match options.job() {
            Ok(job) => bench::run(&options, job),
            Err(mistake) => wrong_usage("bench", &mistake),
        },
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // Whoever read the output has seen enough, as `head` does.
    if error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("ferroce: {error:#}");
    ExitCode::FAILURE
}
