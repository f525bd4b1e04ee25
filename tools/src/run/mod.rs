//! `ferroce run`: unpacks the soft NIC's C library, and executes the program with that library
//! preloaded. No process stands in between, so signals and the exit status are the program's own.

mod check_flags;
mod folder;
mod sysfs;
mod workarounds;

use crate::device_flags::NetworkFlags;
use anyhow::{Context, Result};
use check_flags::CheckFlags;
use clap::{Args, ValueEnum};
use ferroce_soft_nic::{Calls, Config, Profile, parse_calls, parse_device_name, parse_events};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{self, Path, PathBuf};
use std::process::{Command, ExitCode};

const FAILURES: &str = "Failures on demand";

const EXAMPLES: &str = "\
Examples:
  ferroce run -- ib_write_bw                    a server, and in another terminal:
  ferroce run -- ib_write_bw localhost
  ferroce run --check -- ./my_program           find the bugs that would show on a cluster
  ferroce run --profile irdma -- ./my_program   imitate that adapter's limits and quirks
  ferroce run --loss 1% -- make test            lose packets in every program that make starts
  ferroce run --devices 2 --inject 'port-down soft1 at 2s' -- ./my_program
  eval \"$(ferroce run --print-env)\"             give the soft NIC to every program of this shell";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The device's name, for programs that insist on a name such as mlx5_0 [default: soft0, or the profile's]
    #[arg(long, env = "FERROCE_NAME", value_parser = parse_name)]
    name: Option<String>,
    /// Print the environment variables instead of running a program
    #[arg(long, value_name = "FORM", num_args = 0..=1, default_missing_value = "shell", ignore_case = true, conflicts_with = "program")]
    print_env: Option<Form>,
    /// Do not say on standard error why calls and work requests fail
    #[arg(short, long)]
    quiet: bool,
    /// Have each process print its total traffic when it exits
    #[arg(long)]
    totals: bool,
    /// Inject an event into each process, as in 'port-down soft1 at 2s' or 'qp-fatal soft0 after 100 requests'
    #[arg(long, value_name = "EVENT DEVICE WHEN", help_heading = FAILURES)]
    inject: Vec<String>,
    /// Make a call fail in each process: reg_mr:3 fails the third registration, and post_send:1% fails that share of the posts
    #[arg(long, value_name = "CALL:N", help_heading = FAILURES)]
    fail: Vec<String>,
    /// The program, and its arguments
    #[arg(trailing_var_arg = true, required_unless_present = "print_env")]
    program: Vec<OsString>,
    #[command(flatten)]
    network: NetworkFlags,
    #[command(flatten)]
    check: CheckFlags,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Form {
    /// export NAME='value', for eval
    Shell,
    /// NAME=value, for $GITHUB_ENV and env files
    Plain,
}

/// An empty variable counts as unset.
fn parse_name(text: &str) -> Result<String, &'static str> {
    if text.trim().is_empty() { Ok(String::new()) } else { parse_device_name(text) }
}

/// Exits with the status of a usage error if `parsed` is an error. A test that expects its program to fail
/// must not take a misspelt flag for that failure.
fn flag_value<T>(flag: &str, parsed: ferroce::Result<T>) -> T {
    parsed.unwrap_or_else(|error| crate::wrong_usage("run", &format!("{flag}: {error}")))
}

/// Returns the path list `name` with `ours` in it exactly once. In `LD_PRELOAD` the user's own
/// entries stay first, as sanitizers require.
fn with_path(name: &'static str, ours: &Path, is_first: bool) -> (&'static str, OsString) {
    let theirs = env::var_os(name).unwrap_or_default();
    let mut all: Vec<PathBuf> =
        env::split_paths(&theirs).filter(|path| path != ours && !theirs.is_empty()).collect();
    all.insert(if is_first { 0 } else { all.len() }, ours.to_owned());
    (name, env::join_paths(all).expect("the folder has no colon"))
}

fn print(variables: &[(&str, OsString)], form: Form) -> io::Result<()> {
    let mut out = io::stdout().lock();
    for (name, value) in variables {
        let (name, value) = (name.as_bytes(), value.as_bytes());
        out.write_all(&match form {
            Form::Plain => [name, b"=", value, b"\n"].concat(),
            Form::Shell => {
                let quoted =
                    value.split(|byte| *byte == b'\'').collect::<Vec<_>>().join(&b"'\\''"[..]);
                [b"export ", name, b"='", &quoted, b"'\n"].concat()
            }
        })?;
    }
    Ok(())
}

/// Locks the capture file, with a descriptor that the program inherits. While any process holds
/// this lock, other processes append to the capture instead of replacing it.
fn hold_capture(file: &OsStr) -> Result<File> {
    let file = File::open(file)?;
    file.lock_shared()?;
    fcntl(&file, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(file)
}

pub(crate) fn run(options: Options) -> Result<ExitCode> {
    let Options { name, print_env, quiet, totals, inject, fail, program, mut network, check } =
        options;
    let name = name.filter(|name| !name.is_empty());
    let [inject, fail] = [inject, fail].map(|items| (!items.is_empty()).then(|| items.join("; ")));
    // Make the path absolute, since children may change their working directory.
    let pcap = env::var_os("FERROCE_PCAP").filter(|file| !file.is_empty()).map(PathBuf::from);
    network.pcap = network.pcap.or(pcap).map(path::absolute).transpose()?;
    let mut from_variables = Config {
        profile: network.profile.take(),
        devices: network.devices,
        addrs: network.addrs(),
        c_name: name.clone(),
        // A flag replaces its variable, and is read below.
        inject: inject.as_ref().map(|_| String::new()),
        fail: fail.as_ref().map(|_| String::new()),
        ..Config::default()
    };
    from_variables.fill_addrs()?;
    from_variables.fill()?;
    let mut settings = from_variables.settings(None, None)?;
    if let Some(text) = &inject {
        settings.plan.events = flag_value("--inject", parse_events(text, &settings.names()));
    }
    if let Some(text) = &fail {
        settings.plan.calls = flag_value("--fail", parse_calls(text));
    }
    let resolve = |typed: &Path| {
        Profile::built_in(typed).map_or_else(|| path::absolute(typed), |name| Ok(name.into()))
    };
    network.profile = from_variables.profile.as_deref().map(resolve).transpose()?;
    let given_seed = network.seed.or(from_variables.seed);
    let has_random_calls =
        settings.plan.calls.iter().any(|failure| matches!(failure.which, Calls::Share(_)));
    if check.is_on() || ((network.has_random_faults() || has_random_calls) && given_seed.is_none())
    {
        let seed = network.seed.insert(given_seed.unwrap_or_else(|| fastrand::u32(..).into()));
        if !quiet {
            eprintln!(
                "ferroce: {} --seed {seed}",
                if check.is_on() { "checking with" } else { "the faults can be repeated with" }
            );
        }
    }
    // Open the device once here, so that a wrong setting is reported before any child starts.
    let device = network.builder().c_name(name.clone()).device("soft0").check(false).open()?;
    let capture = network
        .pcap
        .as_ref()
        .filter(|file| file.is_file())
        .map(|file| hold_capture(file.as_os_str()));
    let _capture = capture.transpose().context("cannot lock the capture")?;

    let folder = folder::find()?;
    let (library, sysfs) = (folder::library(&folder)?, sysfs::unpack(&folder, &settings)?);
    drop(device);
    let mut variables = vec![
        with_path("LD_LIBRARY_PATH", &library, true),
        with_path("LD_PRELOAD", &library.join(folder::LIBRARY), false),
        ("FERROCE_SYSFS", sysfs.into()),
    ];
    let texts = [("FERROCE_NAME", name), ("FERROCE_INJECT", inject), ("FERROCE_FAIL", fail)];
    variables.extend(texts.into_iter().filter_map(|(name, text)| Some((name, text?.into()))));
    variables.extend(network.variables());
    variables.extend(check.variables()?);
    variables.extend(workarounds::variables());
    let switches = [("FERROCE_QUIET", quiet), ("FERROCE_TOTALS", totals)];
    variables.extend(
        switches.into_iter().filter(|(_, is_on)| *is_on).map(|(name, _)| (name, "1".into())),
    );
    let Some((program, arguments)) = program.split_first() else {
        print(&variables, print_env.unwrap_or(Form::Shell))?;
        return Ok(ExitCode::SUCCESS);
    };
    let error = Command::new(program).args(arguments).envs(variables).exec();
    eprintln!("ferroce: cannot run {program:?}: {error}");
    // These are the statuses that a shell gives.
    Ok(ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }))
}
