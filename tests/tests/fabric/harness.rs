//! Starts the ranks of each case, and has the helpers that the cases share.

use ferroce::{Device, Link};
use ferroce_fabric::{Endpoint, Error, ErrorKind, Job, JobBuilder, Result, launch};
use libtest_mimic::{Arguments, Failed, Trial};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::Duration;
use std::{env, fs, thread};

const CASE: &str = "FERROCE_TEST_CASE";
const FOLDER: &str = "FERROCE_TEST_FOLDER";
const LINK: &str = "FERROCE_TEST_LINK";
/// A case that hangs is ended after this long.
const ALARM_SECONDS: u32 = 300;
pub(crate) const LONG: Duration = Duration::from_secs(200);

#[derive(Clone)]
pub(crate) struct Case {
    pub(crate) name: &'static str,
    pub(crate) ranks: usize,
    pub(crate) body: fn(&Job, &mut Endpoint) -> Result<()>,
    pub(crate) settings: Settings,
}

pub(crate) type Settings = fn(JobBuilder) -> JobBuilder;

/// Lists a module's cases, each with its number of ranks and perhaps its settings.
macro_rules! cases {
    ($($name:ident: $ranks:literal $(, $settings:expr)?;)*) => {
        pub(crate) fn cases() -> Vec<crate::harness::Case> {
            vec![$(crate::harness::Case {
                name: concat!(module_path!(), "::", stringify!($name)).split_once("::").unwrap().1,
                ranks: $ranks,
                body: $name,
                settings: {
                    let given: &[crate::harness::Settings] = &[$($settings)?];
                    given.first().copied().unwrap_or(|builder| builder)
                },
            }),*]
        }
    };
}
pub(crate) use cases;

pub(crate) fn main(cases: Vec<Case>) -> ExitCode {
    if let Ok(name) = env::var(CASE) {
        play(cases.iter().find(|case| case.name == name).expect("no such case")).unwrap();
        return ExitCode::SUCCESS;
    }
    let device = Device::open().unwrap();
    let links =
        if device.link() == Some(Link::Local) { vec!["local", "lossy"] } else { vec!["device"] };
    let trials = cases.iter().flat_map(|&Case { name, ranks, .. }| {
        links.iter().map(move |&link| {
            Trial::test(format!("{name}::{link}"), move || direct(name, ranks, link))
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit_code()
}

fn direct(name: &str, ranks: usize, link: &str) -> Result<(), Failed> {
    let (folder, seed) = (tempfile::tempdir()?, fastrand::u32(..));
    let mut command = Command::new(env::current_exe()?);
    command.env(CASE, name).env(FOLDER, folder.path()).env(LINK, link);
    if link == "lossy" {
        let address = ferroce_tests::private_loopback().to_string();
        command.envs([
            ("FERROCE_LOSS", "5%"),
            ("FERROCE_ADDR", &address),
            ("FERROCE_SEED", &seed.to_string()),
        ]);
    }
    for (rank, status) in launch(ranks, &mut command)?.into_iter().enumerate() {
        let is_meant = status.signal() == Some(libc::SIGKILL)
            && folder.path().join(format!("died-{rank}")).exists();
        if !status.success() && !is_meant {
            return Err(format!(
                "rank {rank} ended with {status}; the seed of the faults is {seed}"
            )
            .into());
        }
    }
    Ok(())
}

fn play(case: &Case) -> Result<()> {
    nix::unistd::alarm::set(ALARM_SECONDS);
    let job = (case.settings)(Job::builder().patience(Duration::from_secs(60))).join()?;
    assert_eq!(job.size(), case.ranks);
    if env::var(LINK).unwrap() == "lossy" {
        assert_eq!(job.device().link(), Some(Link::Udp), "the loss has not taken effect");
    }
    (case.body)(&job, &mut job.endpoint(0)?)?;
    if !case.name.starts_with("failures::") {
        return job.finish();
    }
    // No survivor may exit while another is still checking which ranks have failed.
    signal(&format!("done-{}", job.rank()));
    let is_over = |rank| ["done", "died"].iter().any(|end| path(&format!("{end}-{rank}")).exists());
    sleep_until(|| (0..job.size()).all(is_over));
    assert_eq!(job.finish().unwrap_err().kind(), ErrorKind::RankFailed);
    Ok(())
}

fn path(name: &str) -> PathBuf {
    PathBuf::from(env::var_os(FOLDER).unwrap()).join(name)
}

/// Signals to the other ranks through a file, without using the fabric.
pub(crate) fn signal(name: &str) {
    fs::write(path(name), "").unwrap();
}

pub(crate) fn is_signalled(name: &str) -> bool {
    path(name).exists()
}

/// Waits for a condition without calling the fabric.
pub(crate) fn sleep_until(is_so: impl Fn() -> bool) {
    while !is_so() {
        thread::sleep(Duration::from_millis(2));
    }
}

pub(crate) fn await_signal(name: &str) {
    sleep_until(|| is_signalled(name));
}

/// Waits for a signal, and makes progress meanwhile.
pub(crate) fn serve_until(endpoint: &mut Endpoint, name: &str) {
    while !is_signalled(name) {
        if !endpoint.poll() {
            thread::sleep(Duration::from_micros(200));
        }
    }
}

pub(crate) fn die(job: &Job) -> ! {
    signal(&format!("died-{}", job.rank()));
    nix::sys::signal::raise(nix::sys::signal::SIGKILL).unwrap();
    unreachable!()
}

/// Pseudo-random bytes that depend on `seed`.
pub(crate) fn pattern(seed: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed as u64).fill(&mut bytes);
    bytes
}

/// The sizes around each threshold at which the fabric changes its protocol.
pub(crate) const SIZES: [usize; 11] = [0, 1, 8, 48, 49, 64, 65, 8192, 8193, 131_073, 600_001];

/// Asserts that `result` is an error of this `kind` whose text contains `words`, and returns the
/// error.
#[track_caller]
pub(crate) fn refused<T>(result: Result<T>, kind: ErrorKind, words: &str) -> Error {
    let error = result.map(drop).expect_err("it has succeeded");
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
    error
}

/// Starts more sends than `to` keeps as unexpected messages, so that later sends are deferred.
pub(crate) fn exhaust_buffer_credit(endpoint: &mut Endpoint, to: usize, tag: u64) -> Result<()> {
    (0..70).try_for_each(|_| endpoint.send(to, tag, &[tag as u8; 8192]).map(drop))
}

pub(crate) fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB"));
    kibibytes.unwrap().trim().parse::<usize>().unwrap() << 10
}
