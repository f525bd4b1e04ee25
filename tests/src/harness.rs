//! Runs each case in each setup, in processes of its own.
//!
//! The device and the link are those that the `FERROCE_*` variables choose.

use crate::{Departure, MemoryKind, Run, sandbox};
use ferroce::{Capabilities, Device, DeviceKind, Link};
use libtest_mimic::{Arguments, Failed, Trial};
use std::collections::BTreeSet;
use std::io::{self, BufReader, Read};
use std::net::IpAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::{env, thread};

/// Tells a child which side of which trial it is.
const ROLE: &str = "FERROCE_TEST_ROLE";
const SEED: &str = "FERROCE_TEST_SEED";
/// Puts the sides in two network namespaces, as in `left=192.0.2.1,right=192.0.2.2`.
const HOSTS: &str = "FERROCE_TEST_HOSTS";
/// A case that hangs is ended after this long.
const ALARM_SECONDS: u32 = 300;

/// What a case needs if it takes a queue pair through the states by itself.
pub const BY_ADDRESS: Capabilities = Capabilities::CONNECT_BY_ADDRESS;

/// What a case cannot do without.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Need {
    /// The device must have these. Without them the case is listed as ignored, with the reason.
    Can(Capabilities),
    /// It tests just what this departure is about.
    Not(Departure),
    /// It tests a promise of the soft NIC's own.
    Soft,
    /// It tests a promise of the soft NIC's local link.
    Local,
    /// Its sides must have one address, even where the suite runs between two hosts.
    OneHost,
    /// It tests the soft NIC's packets.
    Packets,
    /// It signals side B, which must therefore be a process.
    Processes,
}

/// A test.
#[derive(Clone)]
pub struct Case {
    /// Its module and function.
    pub name: &'static str,
    /// What both sides run.
    pub body: fn(&Run),
    /// What it needs.
    pub needs: Vec<Need>,
}

/// Lists a module's cases, each with what it needs, in a function `cases`.
#[macro_export]
macro_rules! cases {
    ($($name:ident $(: $($need:expr),+)?;)*) => {
        pub(crate) fn cases() -> Vec<$crate::Case> {
            vec![$($crate::Case {
                name: concat!(module_path!(), "::", stringify!($name)),
                body: $name,
                needs: vec![$($($need),+)?],
            }),*]
        }
    };
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setup {
    Library,
    Heap,
    /// With `process_vm_writev` forbidden.
    Sandboxed,
    /// Both sides are threads of one process.
    OneProcess,
    /// Both sides ask for packets, and have a loopback address each.
    Udp,
    /// Only side B asks, and both have one address.
    UdpAtB,
}

impl Setup {
    fn name(self) -> &'static str {
        ["library", "heap", "sandboxed", "one_process", "udp", "udp_at_b"][self as usize]
    }
}

/// The `main` of a suite.
pub fn main(cases: Vec<Case>) -> ExitCode {
    let setups = [
        Setup::Library,
        Setup::Heap,
        Setup::Sandboxed,
        Setup::OneProcess,
        Setup::Udp,
        Setup::UdpAtB,
    ];
    let mut trials = cases.iter().flat_map(|case| {
        let name = case.name.split_once("::").map_or(case.name, |(_, name)| name);
        setups.map(|setup| (format!("{name}::{}", setup.name()), case, setup))
    });
    if let Ok(role) = env::var(ROLE) {
        let (side, wanted) = role.split_at(1);
        let (_, case, setup) = trials.find(|(name, ..)| name == wanted).expect("no such trial");
        play(case, setup, side == "a");
        return ExitCode::SUCCESS;
    }

    let device = Device::open().unwrap();
    let is_local = device.link() == Some(Link::Local) && env::var(HOSTS).is_err();
    let applies = |case: &Case, setup| {
        let needs = |wanted| case.needs.contains(&wanted);
        match setup {
            // The setups below cover such a case.
            _ if is_local && needs(Need::Packets) => setup == Setup::Udp,
            Setup::Library => true,
            // To an adapter, all memory and all processes are alike.
            Setup::Heap => device.info().kind == DeviceKind::Soft,
            Setup::Sandboxed => is_local,
            Setup::OneProcess => is_local && !needs(Need::Processes),
            Setup::Udp | Setup::UdpAtB => is_local && !needs(Need::Local),
        }
    };
    let trials =
        trials.filter(|(_, case, setup)| applies(case, *setup)).map(|(name, case, setup)| {
            let obstacle = case.needs.iter().find_map(|need| obstacle(&device, is_local, *need));
            let one_host = case.needs.contains(&Need::OneHost);
            let reason = obstacle.iter().map(|reason| format!(" ({reason})"));
            Trial::test(reason.fold(name.clone(), |name, reason| name + &reason), move || {
                direct(&name, setup, one_host)
            })
            .with_ignored_flag(obstacle.is_some())
        });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn obstacle(device: &Device, is_local: bool, need: Need) -> Option<String> {
    let info = device.info();
    match need {
        Need::Can(needed) => (needed - info.capabilities)
            .iter_names()
            .next()
            .map(|(capability, _)| format!("{} lacks {capability}", info.name)),
        Need::Not(departure) => departure.of(device),
        Need::Soft | Need::Packets if info.kind != DeviceKind::Soft => {
            Some("for the soft NIC".to_owned())
        }
        Need::Local if !is_local => Some("for the local link".to_owned()),
        _ => None,
    }
}

fn command_for(
    is_b: bool,
    setup: Setup,
    one_host: bool,
    addresses: [IpAddr; 2],
) -> io::Result<Command> {
    let side = usize::from(is_b && !one_host);
    let mut command = Command::new(env::current_exe()?);
    match (env::var(HOSTS), setup) {
        (Ok(hosts), _) => {
            let host = hosts.split(',').nth(side).and_then(|host| host.split_once('='));
            let (namespace, address) = host.expect("it names two namespaces, with their addresses");
            command = Command::new("ip");
            command
                .args(["netns", "exec", namespace])
                .arg(env::current_exe()?)
                .env("FERROCE_ADDR", address)
        }
        (_, Setup::Udp) => {
            command.env("FERROCE_LINK", "udp").env("FERROCE_ADDR", addresses[side].to_string())
        }
        (_, Setup::UdpAtB) => command
            .env("FERROCE_LINK", if is_b { "udp" } else { "local" })
            .env("FERROCE_ADDR", addresses[0].to_string()),
        _ => &mut command,
    };
    Ok(command)
}

/// Starts the sides of a trial, and judges them.
fn direct(name: &str, setup: Setup, one_host: bool) -> Result<(), Failed> {
    let seed = env::var(SEED).unwrap_or_else(|_| fastrand::u64(..).to_string());
    let (lines, (mut output, into_output)) = (UnixStream::pair()?, io::pipe()?);
    let sides = [("a", lines.0), ("b", lines.1)];
    let mut children = Vec::new();
    let addresses = [(); 2].map(|()| crate::private_loopback());
    for (side, line) in sides.into_iter().take(if setup == Setup::OneProcess { 1 } else { 2 }) {
        let mut command = command_for(side == "b", setup, one_host, addresses)?;
        command.env(ROLE, format!("{side}{name}")).env(SEED, &seed).stdin(OwnedFd::from(line));
        children.push(
            command.stdout(into_output.try_clone()?).stderr(into_output.try_clone()?).spawn()?,
        );
    }
    drop(into_output);
    let reader = thread::spawn(move || {
        let mut bytes = Vec::new();
        output.read_to_end(&mut bytes).map(|_| String::from_utf8_lossy(&bytes).into_owned())
    });
    let a = children[0].wait()?;
    if let (false, Some(b)) = (a.success(), children.get_mut(1)) {
        // It may have been left stopped.
        b.kill()?;
    }
    let b = children.get_mut(1).map_or(Ok(a), |b| b.wait())?;
    let said = reader.join().expect("it does not panic")?;
    if !a.success() || !(b.success() || b.signal() == Some(libc::SIGKILL)) {
        return Err(format!("{SEED}={seed}\nA: {a}\nB: {b}\n{said}").into());
    }
    said.lines().collect::<BTreeSet<_>>().iter().for_each(|line| print!("({line}) "));
    Ok(())
}

fn play(case: &Case, setup: Setup, is_a: bool) {
    nix::unistd::alarm::set(ALARM_SECONDS);
    if setup == Setup::Sandboxed {
        sandbox::forbid_process_vm();
    }
    let side = |is_a, line| {
        let run = Run {
            device: Device::open().unwrap(),
            memory: if setup == Setup::Library { MemoryKind::Library } else { MemoryKind::Heap },
            is_a,
            seed: env::var(SEED).unwrap().parse().expect("the seed is a number"),
            line: BufReader::new(line).into(),
        };
        (case.body)(&run);
    };
    let sides = match setup {
        Setup::OneProcess => UnixStream::pair().map(|(a, b)| vec![(true, a), (false, b)]),
        _ => io::stdin().as_fd().try_clone_to_owned().map(|line| vec![(is_a, line.into())]),
    };
    thread::scope(|scope| {
        for (is_a, line) in sides.unwrap() {
            let thread = thread::Builder::new().name(if is_a { "A" } else { "B" }.to_owned());
            thread.spawn_scoped(scope, move || side(is_a, line)).unwrap();
        }
    });
}
