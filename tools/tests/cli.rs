//! The command, as users and scripts run it.

use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::{Command, Output, Stdio};

fn ferroce(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
    command.args(arguments.split_whitespace()).env("FERROCE_DEVICE", "soft0");
    command
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

#[track_caller]
fn objects(arguments: &str) -> Vec<Value> {
    let Output { status, stdout, stderr } =
        ferroce(&format!("{arguments} --json")).output().unwrap();
    assert!(status.success() && stderr.is_empty(), "{arguments}: {}", text(&stderr));
    text(&stdout).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn fails(mut command: Command, code: i32, cause: &str) {
    let output = command.output().unwrap();
    let said = text(&output.stderr);
    assert!(output.status.code() == Some(code) && said.contains(cause), "{command:?}: {output:?}");
}

#[test]
fn devices_lists_the_soft_nic() {
    let devices = objects("devices");
    let soft = devices.iter().find(|device| device["name"] == "soft0").unwrap();
    assert_eq!(soft["ports"][0]["state"], "active");
    assert!(text(&ferroce("devices").output().unwrap().stdout).contains("soft0: soft NIC"));
}

#[test]
fn bench_reports_every_field_that_scripts_read() {
    for memory in ["shared", "heap"] {
        let reports = objects(&format!("bench -s 8 -n 50 --memory {memory}"));
        assert_eq!(reports.len(), 8);
        for report in reports {
            assert_eq!(
                [&report["device"], &report["link"], &report["memory"]],
                ["soft0", "local", memory]
            );
            assert_eq!([&report["bytes"], &report["iterations"], &report["lost"]], [8, 50, 0]);
            assert_eq!(
                (report["verified"] == true, report["path"] == "mapped"),
                (true, memory == "shared")
            );
            let figure = |value: &Value| value.as_f64().unwrap();
            let (bytes, messages) =
                (figure(&report["bytes_per_second"]), figure(&report["messages_per_second"]));
            assert!((bytes / messages - 8.0).abs() < 1e-6);
            if report["test"].as_str().unwrap().ends_with("lat") {
                let [mean, p50, p99, max] =
                    ["mean", "p50", "p99", "max"].map(|name| figure(&report["latency_ns"][name]));
                assert!(0.0 < p50 && p50 <= p99 && p99 <= max && mean <= max, "{report}");
            }
        }
    }
}

#[test]
fn bench_takes_perftests_flags() {
    for (flags, fields) in [
        (
            "write-bw -q 4 -t 16 -l 4 -m 1024 -b -n 100",
            json!({"qps": 4, "post_list": 4, "bidirectional": true, "iterations": 100}),
        ),
        ("send-bw -b -e -q 2 -s 100K -n 100", json!({"qps": 2, "bytes": 102_400})),
        ("send-bw -l 1 -Q 32 -n 1001", json!({"cq_mod": 32, "iterations": 1001})),
        ("read-bw -q 2 -Q 7 -n 100", json!({"cq_mod": 7})),
        ("send-bw -c uc -n 5000", json!({"connection": "UC"})),
        ("send-bw -c UD -n 5000", json!({"connection": "UD"})),
        ("SEND_LAT -c UD -e -I 0 -n 100", json!({"test": "send-lat", "inline": false})),
        ("ib_write_lat -s 1 -I 0 -n 300", json!({"test": "write-lat", "bytes": 1})),
        ("atomic-bw -b -q 3 -t 1 -n 100", json!({"qps": 3, "post_list": 1})),
        ("read-bw -s 0 -D 0.05", json!({"bytes": 0})),
        (
            "send-bw -R -q 3 -b -n 100 --sl 3 --tclass 0x60 --pkey 0xffff --gid-type v2",
            json!({"qps": 3, "lost": 0}),
        ),
    ] {
        let reports = objects(&format!("bench {flags}"));
        let is_as_asked = |report: &Value| {
            fields.as_object().unwrap().iter().all(|(name, value)| report[name] == *value)
        };
        assert!(
            matches!(&reports[..], [report] if report["verified"] == true && is_as_asked(report)),
            "{flags}: {reports:?}"
        );
    }
    let sizes: Vec<_> =
        objects("bench write-bw -a -n 2").iter().map(|r| r["bytes"].clone()).collect();
    assert_eq!(sizes, Vec::from_iter((1..=23).map(|bits| 1 << bits)));
}

#[test]
fn bench_prints_a_table_with_no_test_named() {
    let output = ferroce("bench -n 3").output().unwrap();
    let verified = text(&output.stdout).matches("verified").count();
    assert!(output.status.success() && verified == 9, "{output:?}");
}

#[test]
fn bench_verifies_nothing_that_has_not_arrived() {
    for (flags, flaw) in [
        ("write-bw -c UC -s 8", "byte 0 is 0x00"),
        ("send-bw -c UD -s 8", "no message has arrived"),
        ("send-bw -c UD -s 0", "no message has arrived"),
    ] {
        let address = ferroce_tests::private_loopback();
        let mut bench =
            ferroce(&format!("bench {flags} -n 10 --json --loss 100% --addr {address}"));
        let output = bench.output().unwrap();
        let report: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(report["verified"] == false && output.status.code() == Some(1), "{output:?}");
        assert!(text(&output.stderr).contains(flaw), "{output:?}");
    }
}

#[test]
fn wrong_usage_exits_with_2_and_a_failure_with_1() {
    for (arguments, code, cause) in [
        ("wirte-lat", 2, "is no test"),
        ("read-bw -c UD", 2, "-c RC"),
        ("write-lat -e", 2, "watches memory"),
        ("write-bw -c UC -s 0", 2, "leaves nothing to check"),
        ("atomic-lat -s 16", 2, "8 bytes"),
        ("send-bw -s 3G", 2, "at most 2 GiB"),
        ("send-bw -l 200", 2, "-t 200"),
        ("--cpus 0", 2, "such as 0,1"),
        ("-d mlx5_9", 1, "soft0"),
        ("send-bw -c UD -s 8K", 1, "a datagram holds 4096"),
        ("send-bw -I 1M", 1, "inline_bytes"),
        ("--cpus 999,999", 1, "cannot run on CPU 999"),
    ] {
        fails(ferroce(&format!("bench {arguments}")), code, cause);
    }
    let mut bad_variable = ferroce("bench");
    bad_variable.env("FERROCE_LINK", "carrier pigeon");
    fails(bad_variable, 1, "FERROCE_LINK");
}

#[test]
fn a_server_runs_what_its_client_asks_for() {
    let mut server =
        ferroce("bench --server --addr 127.0.0.1 -p 0").stderr(Stdio::piped()).spawn().unwrap();
    let greeting = BufReader::new(server.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let address = greeting.rsplit(' ').next().unwrap();
    assert_eq!(objects(&format!("bench read-bw {address} -n 10"))[0]["verified"], true);
    assert!(server.wait().unwrap().success());
}

#[test]
fn a_server_of_another_kind_is_named_as_the_cause() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let client = ferroce(&format!("bench {}", listener.local_addr().unwrap()));
    let stranger = std::thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        writeln!(stream, "220 mail ready").unwrap();
        stream
    });
    fails(client, 1, "not this version of `ferroce bench`");
    stranger.join().unwrap();
}

#[test]
fn a_misspelt_variable_gets_a_warning_with_the_likely_name() {
    let cases = [
        (
            "FERROCE_LOS",
            "FERROCE_LOS is not a setting, and is ignored; did you mean FERROCE_LOSS?\n",
        ),
        ("ferroce_link", "did you mean FERROCE_LINK?\n"),
        ("FERROCE_ADDRESS", "did you mean FERROCE_ADDR?\n"),
        ("FERROCE_XYZ", "is ignored\n"),
    ];
    for (name, warning) in cases {
        let output = ferroce("devices").env(name, "1%").output().unwrap();
        let said = text(&output.stderr);
        assert!(output.status.success() && said.ends_with(warning), "{said}");
        assert_eq!(said.lines().count(), 1);
    }
}

#[test]
fn every_variable_in_the_manual_is_known() {
    let manual = std::fs::read_to_string("../docs/reference/settings.md").unwrap();
    let rows =
        manual.lines().filter_map(|line| line.strip_prefix("| `FERROCE_")?.split('`').next());
    let names: Vec<_> = rows.map(|name| (format!("FERROCE_{name}"), "")).collect();
    assert_eq!(names.len(), 27, "all but the one that `run` sets for itself");
    let output = ferroce("devices").envs(names).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
}

#[test]
fn values_are_taken_as_people_type_them() {
    for flags in [["-s", "64K"], ["-s", "64KiB"], ["-s", "64 kb"]] {
        let output =
            ferroce("bench Write-BW -n 5 --json --link LOCAL").args(flags).output().unwrap();
        assert!(text(&output.stdout).contains("\"bytes\":65536"), "{output:?}");
    }
    for address in ["[::1]", "::1", "LocalHost", "lo", "127.0.0.0/8"] {
        assert_eq!(objects(&format!("bench send-lat -n 5 --addr {address}"))[0]["verified"], true);
    }
    fails(ferroce("bench --addr nowhere0"), 2, "no interface of that name");
}

#[test]
fn completions_and_man_pages_cover_the_commands() {
    assert!(text(&ferroce("completions Bash").output().unwrap().stdout).contains("--print-env"));
    let folder = tempfile::tempdir().unwrap();
    assert!(ferroce("man-pages").arg(folder.path()).status().unwrap().success());
    let page = std::fs::read_to_string(folder.path().join("ferroce-bench.1")).unwrap();
    assert!(page.contains("memory"), "{page}");
}

#[test]
fn profiles_are_listed_and_shown_and_only_an_adapter_is_recorded() {
    let profiles = |arguments: &[&str]| {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_ferroce"))
            .env("FERROCE_DEVICE", "soft0")
            .arg("profiles")
            .args(arguments)
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
        )
    };
    let name = |line| {
        serde_json::from_str::<serde_json::Value>(line).unwrap()["profile"]
            .as_str()
            .unwrap()
            .to_owned()
    };
    let listed = profiles(&["--json"]).1;
    assert_eq!(
        listed.lines().map(name).collect::<Vec<_>>(),
        ["mlx5-roce", "mlx5-ib", "hfi1", "irdma", "bnxt_re", "qedr"]
    );
    assert!(profiles(&[]).1.contains("None was compared with an adapter"));
    let (_, shown) = profiles(&["irdma"]);
    assert!(
        ["101 bytes inline", "RESET_IS_FINAL, from hw/irdma/verbs.c"].iter().all(|words| shown
            .split_whitespace()
            .collect::<Vec<_>>()
            .join(" ")
            .contains(words)),
        "{shown}"
    );
    let folder = tempfile::tempdir().unwrap();
    let (is_saved, said) = profiles(&["--save", folder.path().join("own.json").to_str().unwrap()]);
    assert!(!is_saved && said.contains("no adapter to record"), "{said}");
}
