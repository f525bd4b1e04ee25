//! The checker from Rust: its settings, its findings as values, and its seed. `tests/interop/bugs` has a
//! program for each rule.

use ferroce::raw::{Opcode, Region, SendRequest, WorkCompletion};
use ferroce::{Access, Check, Device, DeviceBuilder, ErrorKind, Finding, FindingKind, Link};
use ferroce_tests::TIMEOUT;
use ferroce_tests::pair::{RawLoop, raw_loop};
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

const BLOCK: usize = 4096;

fn checked() -> DeviceBuilder {
    Device::builder().link(Link::Local).check(Check::Warn)
}

fn region(end: &RawLoop, blocks: usize) -> Region {
    Region::allocate(&end.pd, blocks * BLOCK, Access::LOCAL_WRITE | Access::REMOTE, None).unwrap()
}

/// Posts reads of the region's first block, one into each of `sinks`, with a single call.
fn read_into(end: &mut RawLoop, region: &Region, sinks: impl IntoIterator<Item = usize>) {
    let lists: Vec<_> =
        sinks.into_iter().map(|offset| [region.sge(offset, BLOCK as u32)]).collect();
    let read = |list: &[_; 1]| {
        *SendRequest::new(7, Opcode::READ, list).set_remote(region.iova(), region.rkey())
    };
    // SAFETY: each caller polls every completion before it drops the region.
    unsafe { end.qp.post_send(&mut lists.iter().map(read).collect::<Vec<_>>()) }.unwrap();
}

/// Takes `count` completions, and returns how many each poll gave.
fn complete(end: &mut RawLoop, mut count: usize) -> Vec<usize> {
    let (mut sizes, mut done) = (Vec::new(), [WorkCompletion::default(); 64]);
    while count > 0 {
        sizes.push(end.cq.wait(&mut done, TIMEOUT).unwrap());
        count -= sizes.last().filter(|size| **size > 0).expect("a completion comes");
    }
    sizes
}

#[inline(never)]
fn let_two_reads_overlap(device: &Device) -> Vec<Finding> {
    let mut end = raw_loop(device);
    let region = region(&end, 3);
    for _ in 0..2 {
        read_into(&mut end, &region, [BLOCK, BLOCK + 100]);
        complete(&mut end, 2);
    }
    device.take_findings()
}

#[test]
fn a_finding_is_a_value_of_its_own_device_and_comes_once() {
    let [device, other] = [(); 2].map(|()| checked().seed(5).open().unwrap());
    let [finding] = &let_two_reads_overlap(&device)[..] else { panic!("not exactly one finding") };
    assert_eq!((finding.kind, finding.wr_id, finding.seed), (FindingKind::Overlap, Some(7), 5));
    let (_, frames) = &finding.backtraces[0];
    // With line tables alone, only its file shows where an inlined function is from.
    let is_here = frames[0].starts_with("check::") || frames[0].contains(file!());
    assert!(is_here && frames.concat().contains("let_two_reads_overlap"), "{finding}");
    assert!(device.take_findings().is_empty() && other.take_findings().is_empty());
    assert!(device.reason().contains("seed of its checker is 5"), "{}", device.reason());
}

#[test]
fn a_suppressed_kind_and_an_unchecked_device_give_no_finding() {
    for builder in [checked().check_suppress([FindingKind::Overlap]), checked().check(false)] {
        assert!(let_two_reads_overlap(&builder.open().unwrap()).is_empty());
    }
}

#[test]
fn the_report_file_keeps_its_lines_and_gets_one_for_each_finding() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "{}\n").unwrap();
    let findings = let_two_reads_overlap(&checked().check_report(file.path()).open().unwrap());
    let text = fs::read_to_string(&file).unwrap();
    let line: serde_json::Value = serde_json::from_str(text.strip_prefix("{}\n").unwrap()).unwrap();
    assert_eq!((&line["kind"], &line["severity"]), (&"overlap".into(), &"error".into()));
    assert_eq!(line["message"], findings[0].message);
    assert_eq!(line["backtraces"][1]["frames"][0], findings[0].backtraces[1].1[0]);
}

#[test]
fn a_setting_that_cannot_work_is_refused() {
    let error = checked().check_report("/no/such/folder/report").open().unwrap_err();
    assert!(error.to_string().contains("/no/such/folder/report"), "{error}");
    let error = Device::builder().device("mlx5_0").check(true).open().unwrap_err();
    assert!(
        error.kind() == ErrorKind::Unsupported && error.to_string().contains("check is for soft0"),
        "{error}"
    );
}

#[test]
fn the_first_error_ends_the_process_and_the_seed_has_been_printed() {
    if env::var("FERROCE_TEST_ROLE").is_ok() {
        return drop(let_two_reads_overlap(&Device::open().unwrap()));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child
        .arg("the_first_error_ends")
        .env_clear()
        .envs([("FERROCE_TEST_ROLE", "child"), ("FERROCE_CHECK", "1")]);
    let output = child.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(86), "{said}");
    assert!(
        said.contains("checking with FERROCE_SEED=") && said.contains("error [overlap]"),
        "{said}"
    );
}

#[test]
fn a_seed_repeats_the_sizes_of_the_polls() {
    let sizes = |seed| {
        let mut end = raw_loop(&checked().seed(seed).open().unwrap());
        let region = region(&end, 17);
        read_into(&mut end, &region, (1..17).map(|block| block * BLOCK));
        let start = std::time::Instant::now();
        while end.qp.counters().unwrap().requests < 16 {
            assert!(start.elapsed() < TIMEOUT);
            thread::sleep(Duration::from_millis(1));
        }
        // The checker takes the completions in now, and holds none of them for as long as the sleep.
        end.cq.poll(&mut []).unwrap();
        thread::sleep(Duration::from_millis(100));
        complete(&mut end, 16)
    };
    let first = sizes(1);
    assert!(first.len() > 1 && first == sizes(1) && first != sizes(2), "{first:?}");
}

#[test]
fn memory_stays_in_proportion_to_the_requests_in_flight() {
    let resident_kib = || {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        line.trim().trim_end_matches(" kB").parse::<u64>().unwrap()
    };
    // A report in another test would load the symbols into this process.
    if env::var("FERROCE_TEST_ROLE").is_err() {
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.arg("memory_stays").env("FERROCE_TEST_ROLE", "child").output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let mut end = raw_loop(&checked().open().unwrap());
    let region = region(&end, 65);
    let mut after = |rounds| {
        for _ in 0..rounds {
            read_into(&mut end, &region, (1..65).map(|block| block * BLOCK));
            complete(&mut end, 64);
        }
        resident_kib()
    };
    // The second step moves 125 MiB with 32,000 requests.
    let (warm, later) = (after(20), after(500));
    assert!(later < warm + 1024, "{warm} KiB have become {later}");
}
