//! `ferroce run`, as far as that needs no RDMA program. `tests/interop/clients` has the rest.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use tempfile::TempDir;

/// A user whose home and temporary folder are both this one private folder.
struct User(TempDir);

impl User {
    fn new() -> Self {
        let private = fs::Permissions::from_mode(0o700);
        Self(tempfile::Builder::new().permissions(private).tempdir().unwrap())
    }

    fn home(&self) -> PathBuf {
        self.0.path().canonicalize().unwrap()
    }

    fn run(&self, flags: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
        command.env_clear().env("PATH", "/usr/bin:/bin").current_dir(self.home());
        command.env("HOME", self.home()).env("TMPDIR", self.home());
        command.arg("run").args(flags.split_whitespace());
        command
    }

    fn shell(&self, flags: &str, script: &str) -> Command {
        let mut command = self.run(flags);
        command.args(["--", "sh", "-c", script]);
        command
    }
}

/// Returns the command's output. Standard error must be empty, which shows that the loader did not
/// complain.
#[track_caller]
fn says(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

#[track_caller]
fn fails(command: &mut Command, code: i32, cause: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let said = String::from_utf8_lossy(&stderr);
    assert!(status.code() == Some(code) && said.contains(cause), "{status}: {said}");
}

#[test]
fn the_status_and_the_signal_are_the_programs_own() {
    let user = User::new();
    assert_eq!(user.shell("", "exit 7").status().unwrap().code(), Some(7));
    assert_eq!(user.shell("", "kill -TERM $$").status().unwrap().signal(), Some(15));
    // Rust ignores SIGPIPE, and the program must not inherit that.
    assert_eq!(user.shell("", "kill -PIPE $$").status().unwrap().signal(), Some(13));
    fails(&mut user.run("no-such-program"), 127, "no-such-program");
    fails(&mut user.run("/"), 126, "cannot run");
}

#[test]
fn flags_after_the_program_are_its_own() {
    assert_eq!(says(&mut User::new().run("-q echo --loss -q")), "--loss -q");
}

#[test]
fn children_get_the_library_and_it_starts_no_thread() {
    let script = "sh -c 'grep -c libibverbs /proc/$$/maps; ls /proc/$$/task | wc -l'";
    let said = says(&mut User::new().shell("", script));
    assert!(matches!(said.lines().collect::<Vec<_>>()[..], [maps, "1"] if maps != "0"), "{said}");
}

#[test]
fn the_device_has_its_files_under_the_name_that_is_asked_for() {
    let script = "ls /sys/class/infiniband /sys/class/infiniband/mlx5_0/device/net/ | xargs
        cat /sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/0; test -c /dev/infiniband/uverbs0";
    let said = says(&mut User::new().shell("--name mlx5_0", script));
    assert!(said.contains(": mlx5_0 ") && said.ends_with(": lo\nRoCE v2"), "{said}");
}

#[test]
fn a_walk_through_the_unpacked_files_sees_them_as_they_are() {
    let script = "du -s . >/dev/null && test $(realpath $FERROCE_SYSFS/dev) = $FERROCE_SYSFS/dev &&
        (cd $FERROCE_SYSFS/dev && test $(/bin/pwd) = $PWD) && rm -r .cache";
    assert_eq!(says(&mut User::new().shell("", script)), "");
}

#[test]
fn the_settings_reach_a_program_that_has_changed_its_folder() {
    let (user, ferroce) = (User::new(), env!("CARGO_BIN_EXE_ferroce"));
    let flags = "--loss 1% --corrupt 0 --delay 1.5us --partition 1h.. --seed 0x10 --pcap all.pcap";
    let bench = format!("cd /; {ferroce} bench send-lat -n 5 --json");
    assert!(says(&mut user.shell(flags, &bench)).contains(r#""link":"udp""#));
    assert!(user.home().join("all.pcap").metadata().unwrap().len() > 500);
    assert_eq!(
        says(&mut user.shell("--loss 100% --seed 3", "echo $FERROCE_LOSS $FERROCE_SEED")),
        "100% 3"
    );
}

#[test]
fn the_printed_variables_are_those_that_a_program_gets() {
    let user = User::new();
    let flags = ["--name", "x0", "--pcap", "it's a $file"];
    let show = "echo \"$LD_PRELOAD $LD_LIBRARY_PATH $FERROCE_SYSFS $FERROCE_NAME $FERROCE_PCAP\"";
    let exports = says(user.run("--print-env").args(flags));
    let evaluated =
        says(Command::new("sh").env_clear().args(["-c", &format!("{exports}\n{show}")]));
    assert_eq!(evaluated, says(user.run("").args(flags).args(["sh", "-c", show])));
    assert!(evaluated.ends_with("/it's a $file"), "{evaluated}");
    let plain = says(&mut user.run("--print-env plain --name x0"));
    assert!(plain.lines().any(|line| line == "FERROCE_NAME=x0"), "{plain}");
}

#[test]
fn the_users_own_paths_stay_and_ours_is_added_once() {
    let (user, ferroce) = (User::new(), env!("CARGO_BIN_EXE_ferroce"));
    let mut nested = user.shell(&format!("-- {ferroce} run"), "echo $LD_LIBRARY_PATH");
    let paths = says(nested.env("LD_LIBRARY_PATH", "/opt/own"));
    assert!(paths.ends_with(":/opt/own") && paths.matches(':').count() == 1, "{paths}");
}

#[test]
fn a_workaround_never_replaces_the_users_own_setting() {
    let user = User::new();
    let mut show = user.shell("", "echo $UCX_FENCE_MODE $UCX_WARN_UNUSED_ENV_VARS");
    assert_eq!(says(&mut show), "weak n");
    assert_eq!(says(show.env("UCX_FENCE_MODE", "strong")), "strong n");
}

#[test]
fn the_checkers_settings_reach_the_program_and_the_seed_is_printed() {
    let user = User::new();
    let flags = "--check=warn --seed 9 --check-report found --check-suppress Stale_Key,overlap --check-suppress no-gid";
    let show = "echo $FERROCE_CHECK $FERROCE_SEED $FERROCE_CHECK_SUPPRESS $FERROCE_CHECK_REPORT";
    let Output { stdout, stderr, .. } = user.shell(flags, show).output().unwrap();
    let expected = format!("warn 9 stale-key,overlap,no-gid {}/found\n", user.home().display());
    assert_eq!(
        (&*stdout, &*stderr),
        (expected.as_bytes(), &b"ferroce: checking with --seed 9\n"[..])
    );
    assert_eq!(says(&mut user.run("--quiet --check printenv FERROCE_CHECK")), "1");

    fails(&mut user.run("--check=maybe true"), 2, "warn to go on");
    fails(
        &mut user.run("--check --check-suppress overlaps true"),
        2,
        "the names are source-changed",
    );
    fails(
        &mut user.run("--check --check-report /no/such/file true"),
        1,
        "cannot append to /no/such/file",
    );
    fails(&mut user.run("--check-report found true"), 1, "without --check");
}

fn library(command: &mut Command) -> PathBuf {
    says(command.args(["sh", "-c", "echo $LD_PRELOAD"])).into()
}

#[test]
fn only_the_user_can_write_to_what_is_unpacked() {
    let user = User::new();
    let first = library(&mut user.run(""));
    assert!(first.starts_with(user.home().join(".cache")));
    let is_safe = |path: &Path| path.metadata().unwrap().mode() & 0o022 == 0;
    assert!(first.ancestors().take(4).all(is_safe));

    // A folder that others can write to is skipped, and so is one that `LD_PRELOAD` cannot name.
    fs::set_permissions(user.home().join(".cache"), fs::Permissions::from_mode(0o777)).unwrap();
    assert!(!library(&mut user.run("")).starts_with(user.home().join(".cache")));
    let odd = user.home().join("my cache");
    assert!(!library(user.run("").env("XDG_CACHE_HOME", &odd)).starts_with(&odd));
    fails(user.run("true").env("TMPDIR", &odd), 1, "set XDG_CACHE_HOME");
}

#[test]
fn a_damaged_library_is_replaced_while_many_start_at_once() {
    let user = User::new();
    let file = library(&mut user.run(""));
    let whole = fs::read(&file).unwrap();
    fs::write(&file, "rubbish").unwrap();
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| assert_eq!(library(&mut user.run("")), file));
        }
    });
    assert!(fs::read(&file).unwrap() == whole);
}

#[test]
fn a_wrong_setting_is_named_before_the_program_starts() {
    let user = User::new();
    fails(&mut user.run(""), 2, "PROGRAM");
    fails(&mut user.run("--print-env shell true"), 2, "cannot be used with");
    fails(&mut user.run("--name ../x true"), 2, "as in mlx5_0");
    fails(&mut user.run("--loss 5 true"), 2, "add a % sign");
    fails(&mut user.run("--addr 192.0.2.77 true"), 1, "not an address of this host");
    fails(user.run("true").env("FERROCE_LINK", "tcp"), 1, "use local, udp or xdp");
}

#[test]
fn a_profile_gives_its_adapters_files_also_to_a_child_in_another_folder() {
    let (user, script) = (
        User::new(),
        "cd /sys/class/infiniband; ls; cat */device/vendor */ports/1/link_layer; echo $FERROCE_PROFILE",
    );
    assert_eq!(
        says(&mut user.shell("--profile MLX5_IB", script)),
        "mlx5_0\n0x15b3\nInfiniBand\nmlx5-ib"
    );
    let file = user.home().join("saved.json");
    says(
        Command::new(env!("CARGO_BIN_EXE_ferroce"))
            .args(["profiles", "irdma", "--save"])
            .arg(&file),
    );
    let expected = format!("rocep1s0\n0x8086\nEthernet\n{}", file.display());
    assert_eq!(
        says(user.shell("--name rocep1s0", script).env("FERROCE_PROFILE", "saved.json")),
        expected
    );
    fails(&mut user.run("--profile irmda true"), 1, "did you mean irdma?");
}

#[test]
fn each_device_has_its_own_files_and_rust_programs_see_the_same_list() {
    let (user, ferroce) = (User::new(), env!("CARGO_BIN_EXE_ferroce"));
    let script = "cd /sys/class/infiniband; ls | xargs; ls /dev/infiniband | xargs
        for file in node_guid ports/1/gids/0 device/uevent; do grep -hv '^DRIVER\\|^PCI_[CI]' */$file | sort -u | wc -l; done";
    let expected = "mlx5_0 mlx5_1 mlx5_2\nrdma_cm uverbs0 uverbs1 uverbs2\n3\n3\n3";
    assert_eq!(says(&mut user.shell("--devices 3 --name mlx5_0", script)), expected);
    let list = format!(
        "{ferroce} devices --json | grep -o '\"name\":\"soft[0-9]*\"\\|127.0.0.[0-9]*\"' | sort -u | tr -d '\"' | xargs"
    );
    assert_eq!(
        says(&mut user.shell("--addr 127.0.0.8,127.0.0.9", &list)),
        "name:soft0 name:soft1 127.0.0.1 127.0.0.8 127.0.0.9"
    );
}

#[test]
fn a_wrong_failure_is_named_before_the_program_starts() {
    let user = User::new();
    fails(&mut user.run("--devices 17 true"), 2, "from 1 to 16");
    fails(
        &mut user.run("--devices 3 --addr 127.0.0.8,127.0.0.9 true"),
        1,
        "2 addresses for 3 devices",
    );
    fails(&mut user.run("--fail regmr:1 true"), 2, "alloc_pd, reg_mr");
    fails(user.run("--devices 2 --inject").args(["stall soft2 at 1s", "true"]), 2, "soft0, soft1");
    let inject = |words: &str| {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferroce"));
        command.args(["inject", "--pid", &i32::MAX.to_string()]).args(words.split(' '));
        command
    };
    fails(&mut inject("portdown"), 2, "port-down, port-up");
    fails(&mut inject("qp-fatal"), 2, "needs --qp");
    fails(&mut inject("stall"), 1, "nor a descendant");
}
