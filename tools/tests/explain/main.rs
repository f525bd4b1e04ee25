//! `ferroce explain`. Each case is a fixture: a process that stalls in one particular way, or is
//! healthy.

mod fixtures;
mod jobs;

use ferroce_tests::TIMEOUT;
use fixtures::*;
use jobs::*;
use libtest_mimic::{Arguments, Trial};
use serde_json::Value;
use std::env;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Instant;

const ROLE: &str = "FERROCE_TEST_ROLE";

/// Each case has the fixture, the codes that must be found (`?` marks advice), and text that the
/// output must contain.
macro_rules! cases {
    ($($body:ident: [$($code:literal),*], $words:literal;)*) => {
        const CASES: &[(&str, fn(), &[&str], &str)] = &[$((stringify!($body), $body, &[$($code),*], $words)),*];
    };
}

cases! {
    an_idle_program: [], "Nothing is stuck: it is idle";
    a_busy_program: [], "requests are completing";
    a_conversation_in_unsignaled_sends: [], "Nothing is stuck";
    a_conversation_on_two_queues: [], "Nothing is stuck";
    datagrams_that_were_dropped_before_a_reset: [], "Nothing is stuck";
    a_server_after_its_first_answer: ["unsignaled?"], "ADVICE";
    a_server_before_its_first_client: ["qp-not-ready?"], "ADVICE";
    an_armed_queue: [], "Nothing is stuck";
    an_idle_job: [], "Nothing is stuck";
    a_job_that_waits_for_a_busy_rank: ["rank-waits?"], "waits for rank 0 in barrier, collective 3 of the job";
    a_receive_against_a_collective: ["deadlock"], "waits for a message from rank 0 with tag 99";
    a_deadlock_of_ranks_that_spin: ["deadlock"], "waits for rank 0 to receive a message with tag 5";
    a_deadlock_of_locks: ["deadlock"], "waits for the lock of window 0 at rank 1";
    receives_from_any_rank_everywhere: ["deadlock"], "a message from any rank with any tag";
    an_empty_shared_receive_queue: ["srq-empty"], "0 of 16 receives posted, and messages wait at 20 of its 20";
    an_empty_shared_receive_queue_of_a_peer: ["peer-srq-empty"], "0 of 16 receives posted";
    an_empty_shared_receive_queue_with_peers_elsewhere: ["srq-empty"], "messages wait at 3 of its 3";
    a_shared_receive_queue_under_backpressure: ["srq-empty?"], "this backpressure";
    a_mended_queue_pair: [], "Nothing is stuck";
    unsignaled_requests: ["unsignaled"], "its send queue (3) are unsignaled";
    a_queue_full_of_unsignaled_requests: ["unsignaled"], "full for good";
    a_peer_with_no_receive: ["peer-has-no-receive"], "the send of 5 bytes";
    a_peer_with_no_receive_by_packets: ["peer-has-no-receive", "no-receive"], "with 1 more behind it";
    no_receive_for_a_peer: ["no-receive"], "waits with the send";
    a_queue_pair_that_is_not_connected: ["qp-not-ready"], "it is in INIT";
    a_post_that_came_too_early: ["qp-not-ready"], "has been refused";
    a_drained_send_queue: ["qp-not-ready"], "it is in SQD";
    a_disconnected_queue_pair: ["qp-not-ready"], "has been disconnected";
    a_peer_that_is_not_connected: ["peer-not-ready"], "it is in INIT";
    a_peer_that_was_destroyed: ["peer-not-ready"], "does not exist";
    a_dead_peer: ["peer-dead"], "its process has ended";
    a_dead_peer_by_packets: ["peer-dead"], "its process has ended";
    a_stopped_peer: ["peer-stopped"], "kill -CONT";
    an_unreachable_peer: ["peer-unreachable"], "UDP port 4791";
    a_stopped_program: ["stopped"], "kill -CONT";
    a_queue_that_nobody_polls: ["cq-not-polled"], "holds 2 completions";
    a_queue_that_was_armed_again_and_not_polled: ["cq-not-polled"], "before its last event";
    a_queue_that_was_never_armed: ["cq-not-armed"], "was never armed";
    a_queue_that_was_not_armed_again: ["cq-not-armed"], "not armed again";
    an_overrun: ["cq-overrun"], "its 2 entries";
    a_bad_key: ["earlier-error", "earlier-error"], "the write of 5 bytes at 0x";
    a_receive_that_is_too_small: ["earlier-error", "earlier-error"], "the receive of 2 bytes";
    datagrams_with_no_receive: ["dropped"], "dropped 1 message";
    datagrams_after_the_last_receive: ["dropped"], "dropped 2 messages";
}

fn main() -> ExitCode {
    match env::var(ROLE).as_deref() {
        Ok("peer") => be_a_peer(),
        Ok("srq-peer") => be_a_peer_with_an_empty_srq(),
        Ok("launcher") => be_a_launcher(),
        Ok("rank") => be_a_rank(),
        Ok(role) => CASES.iter().find(|case| case.0 == role).unwrap().1(),
        Err(_) => {
            let cases = CASES
                .iter()
                .map(|&(name, _, codes, words)| trial(name, move || examine(name, codes, words)));
            let others = [
                trial("a_parent_stands_for_its_children", through_a_parent),
                trial("the_ranks_of_a_launcher_share_one_table", through_a_launcher),
                trial("refusals", refusals),
            ];
            return libtest_mimic::run(&Arguments::from_args(), cases.chain(others).collect())
                .exit_code();
        }
    }
    ExitCode::SUCCESS
}

fn trial(name: &str, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

/// A fixture's process. It is killed when this value is dropped, or when its parent dies.
struct Fixture(Child);

impl Fixture {
    fn start(role: &str) -> Self {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env(ROLE, role).env("FERROCE_DEVICE", "soft0");
        Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap())
    }

    fn read_line(&mut self) -> String {
        BufReader::new(self.0.stdout.as_mut().unwrap())
            .lines()
            .next()
            .expect("the fixture has failed")
            .unwrap()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn explain(arguments: &str) -> (Option<i32>, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_ferroce"))
        .arg("explain")
        .args((!arguments.contains("-w")).then_some("-w40ms"))
        .args(arguments.split(' '))
        .output()
        .unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

/// Repeats `check` until it passes, since a process that the scheduler starves looks stuck.
fn eventually(mut check: impl FnMut() -> Result<(), String>) {
    let start = Instant::now();
    while let Err(answer) = check() {
        assert!(start.elapsed() < TIMEOUT, "{answer}");
    }
}

fn examine(role: &str, codes: &[&str], words: &str) {
    let mut fixture = Fixture::start(role);
    assert_eq!(fixture.read_line(), "ready");
    let (pid, wanted) =
        (fixture.0.id(), Some(i32::from(codes.iter().any(|code| !code.ends_with('?')))));
    eventually(|| {
        let ((status, json), (_, text)) =
            (explain(&format!("{pid} --json")), explain(&pid.to_string()));
        let report: Value = serde_json::from_str(&json).expect(&json);
        let findings = report["findings"].as_array().unwrap();
        assert!(
            findings.iter().all(|finding| finding["remedy"]
                .as_str()
                .is_some_and(|text| !text.is_empty())
                && (finding["qp"].is_u64()
                    || ["stopped", "deadlock", "rank-waits"]
                        .iter()
                        .any(|code| finding["code"] == *code))),
            "{json}"
        );
        assert!(
            text.lines()
                .all(|line| line.chars().count() <= 100 && !line.contains(char::is_control)),
            "{text}"
        );
        let flowing = text.split_whitespace().collect::<Vec<_>>().join(" ");
        let is_right = status == wanted
            && findings
                .iter()
                .map(|finding| &finding["code"])
                .eq(codes.iter().map(|code| code.trim_end_matches('?')))
            && flowing.contains(words);
        is_right.then_some(()).ok_or(text)
    });
}

fn through_a_parent() {
    let mut shell = Command::new("sh");
    shell
        .args(["-c", "\"$0\"; :"])
        .arg(env::current_exe().unwrap())
        .env(ROLE, "an_overrun")
        .env("FERROCE_DEVICE", "soft0");
    let mut shell = Fixture(shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    shell.read_line();
    let (status, said) = explain(&shell.0.id().to_string());
    assert!(status == Some(1) && said.contains("[cq-overrun]"), "{said}");
}

fn through_a_launcher() {
    let mut launcher = Fixture::start("launcher");
    launcher.read_line();
    let pid = launcher.0.id();
    eventually(|| {
        // Waiting ranks remind each other twice a second, which must not count as progress.
        let ((status, text), (_, json)) =
            (explain(&format!("{pid} -w700ms")), explain(&format!("{pid} --json")));
        let awaited = |line| {
            let rank = &serde_json::from_str::<Value>(line).ok()?["ranks"][0];
            rank["rank"].as_u64().zip(rank["waits_for_rank"].as_u64())
        };
        let mut waits: Vec<_> = json.lines().filter_map(awaited).collect();
        waits.sort_unstable();
        let is_right = status == Some(1)
            && waits == [(0, 1), (1, 0), (2, 0), (3, 1)]
            && text.matches("[deadlock]").count() == 1
            && text.contains("rank 1 in allreduce (Sum of u64), collective 2 of the job")
            && text.lines().count() < 20;
        is_right.then_some(()).ok_or(text)
    });
}

fn refusals() {
    let sleeper = Fixture(Command::new("cat").stdin(Stdio::piped()).spawn().unwrap());
    for (pid, code, words) in [
        ("2147483647", 1, "there is no process"),
        (&sleeper.0.id().to_string(), 1, "does not have the soft NIC open"),
        ("me", 2, "<PID>"),
    ] {
        let (status, said) = explain(pid);
        assert!(status == Some(code) && said.contains(words), "{said}");
    }
}
