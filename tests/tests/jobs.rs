//! Starting and ending jobs, with threads for ranks.

#[path = "fabric/serial.rs"]
mod serial;

use ferroce::{Device, InjectedEvent};
use ferroce_fabric::{Error, ErrorKind, Job, JobBuilder, Op, Progress, Result, launch};
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{env, fs};

fn refusal(builder: JobBuilder) -> Error {
    builder.join().unwrap_err()
}

#[test]
fn with_no_launcher_a_job_has_one_rank() {
    let job = Job::join().unwrap();
    assert_eq!((job.rank(), job.size(), job.endpoints()), (0, 1, 1));
    job.finish().unwrap();
}

#[test]
fn one_call_runs_ranks_on_threads() {
    let ranks =
        Job::builder().run(5, |job| job.endpoint(0)?.barrier().map(|()| (job.rank(), job.size())));
    assert_eq!(ranks.unwrap(), [(0, 5), (1, 5), (2, 5), (3, 5), (4, 5)]);
    let none = Job::builder().run(0, |_| Result::<()>::Ok(()));
    assert_eq!(none.unwrap_err().to_string(), "cannot start the ranks: ranks is 0; use 1 to 1000");
}

#[test]
fn asking_past_the_budget_is_refused() {
    let error = refusal(Job::builder().lanes(2).endpoints(3));
    assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    assert!(
        error
            .to_string()
            .starts_with("cannot join the job: 3 endpoints need a lane each, and the budget is 2")
    );
    for builder in [
        Job::builder().lanes(0),
        Job::builder().lanes(256),
        Job::builder().endpoints(0),
        Job::builder().patience(Duration::ZERO),
        Job::builder().timeout(Duration::ZERO),
    ] {
        assert_eq!(refusal(builder).kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_rank_that_gives_up_fails_the_others_and_its_error_is_returned() {
    let result = Job::builder().patience(Duration::from_secs(3600)).run(3, |job| {
        let mut endpoint = job.endpoint(0)?;
        if job.rank() == 1 {
            return endpoint.broadcast(7, &mut [0u8]);
        }
        let error = endpoint.receive(1, 0, &mut [0u8]).map(drop).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot receive: rank 1 has left the job without finishing it"
        );
        Err(error)
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn each_collective_gives_the_serial_result_on_1_to_16_ranks() {
    // The checker delays every message, and 6 ranks reach every algorithm.
    let most = if env::var_os("FERROCE_CHECK").is_some() { 6 } else { 16 };
    for ranks in 1..=most {
        let check = |job: &Job| {
            let all = job.group(0..ranks)?;
            serial::check_every_algorithm(&mut job.endpoint(0)?.among(&all), &all)
        };
        Job::builder().patience(Duration::from_secs(60)).run(ranks, check).unwrap();
    }
}

/// Waits until `count` has reached `goal`.
fn await_count(count: &AtomicUsize, goal: usize) {
    let start = Instant::now();
    while count.load(SeqCst) < goal {
        assert!(start.elapsed() < ferroce_tests::TIMEOUT);
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn the_cause_is_returned_even_if_other_ranks_return_their_errors_first() {
    let returned = AtomicUsize::new(0);
    let result = Job::builder().run(3, |job| {
        let len = if job.rank() == 2 { 2 } else { 3 };
        let result = job.endpoint(0)?.allgather(&[0u8], &mut vec![0; len]);
        if job.rank() == 2 {
            await_count(&returned, 2);
            std::thread::sleep(Duration::from_millis(20));
        }
        returned.fetch_add(1, SeqCst);
        result
    });
    assert!(result.unwrap_err().to_string().contains("`into` has 2 elements"));
}

#[test]
fn an_unreported_failure_is_returned_instead_of_what_follows_from_it() {
    let result = Job::builder().run(4, |job| {
        let mut endpoint = job.endpoint(0)?;
        if job.rank() == 3 { endpoint.call(0, 4, &[]).map(drop) } else { Ok(()) }
    });
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Handler);
}

#[test]
fn a_failed_device_is_named() {
    for progress in [Progress::Adaptive, Progress::Manual] {
        let device = Device::builder().device("soft0").open().unwrap();
        let (injector, errors) = (device.injector().unwrap(), std::sync::Mutex::new(Vec::new()));
        let ready = AtomicUsize::new(0);
        let result = Job::builder().device(&device).progress(progress).run(2, |job| {
            let mut endpoint = job.endpoint(0)?;
            endpoint.barrier()?;
            ready.fetch_add(1, SeqCst);
            if job.rank() == 0 {
                await_count(&ready, 2);
                injector.inject(InjectedEvent::DeviceFatal)?;
            }
            let waiting = endpoint.receive(None, 0, &mut [0u8]).map(drop).unwrap_err();
            errors.lock().unwrap().push((job.rank(), waiting));
            endpoint.send(0, 0, &[0u8]).map(drop)
        });
        let returned = result.unwrap_err();
        let returned = (returned.rank().unwrap(), returned);
        for (rank, error) in errors.into_inner().unwrap().into_iter().chain([returned]) {
            let words = format!("the device soft0 of rank {rank} has failed");
            assert!(
                error.kind() == ErrorKind::Device && error.to_string().contains(&words),
                "{error}"
            );
        }
    }
}

#[test]
fn the_builders_timeout_limits_each_call() {
    let result = Job::builder().timeout(Duration::from_secs(1)).run(2, |job| {
        if job.rank() == 1 {
            // `finish` will time out on rank 0.
            let start = Instant::now();
            while job.failed_ranks().is_empty() && start.elapsed() < ferroce_tests::TIMEOUT {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        Result::<()>::Ok(())
    });
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::TimedOut, Some(1)));
    assert!(error.to_string().contains("rank 1 in finish, collective 1 of the job"), "{error}");
}

#[test]
fn finishing_by_hand_serves_every_endpoint() {
    let windows = Job::builder().endpoints(2).progress(Progress::Manual).run(2, |job| {
        let window = job.endpoint(0)?.window::<u64>(1)?;
        let mut second = job.endpoint(1)?;
        second.handle(0, |_, _| vec![7]);
        job.endpoint(0)?.barrier()?;
        if job.rank() == 0 {
            assert_eq!(second.call((1, 1), 0, &[])?.wait()?, [7]);
            second.accumulate(&[3], window.at(0, 0), Op::Sum)?;
        }
        Result::<_>::Ok(window)
    });
    assert_eq!(windows.unwrap()[0].local().get(0), 3);
}

#[test]
fn a_panic_in_one_rank_comes_out_of_the_call() {
    let run = || {
        Job::builder().run(3, |job| {
            if job.rank() == 2 {
                std::panic::panic_any(job.rank());
            }
            job.endpoint(0)?.barrier()
        })
    };
    assert_eq!(std::panic::catch_unwind(run).unwrap_err().downcast_ref(), Some(&2usize));
}

#[test]
fn finishing_reports_a_failure_that_nobody_has_asked_for() {
    let job = Job::join().unwrap();
    job.endpoint(0).unwrap().call(0, 4, &[]).unwrap();
    assert!(job.finish().unwrap_err().to_string().contains("has no handler 4"));
}

#[test]
fn what_outlives_its_job_gives_errors() -> Result<()> {
    let (job, other) = (Job::join()?, Job::join()?);
    let mut endpoint = job.endpoint(0)?;
    let (window, foreign) = (endpoint.window::<u8>(1)?, other.endpoint(0)?.window::<u8>(1)?);
    assert!(
        endpoint
            .put(&[1], foreign.at(0, 0))
            .unwrap_err()
            .to_string()
            .ends_with("the window is another job's")
    );
    assert!(
        endpoint
            .send(0, 0, foreign.local())
            .unwrap_err()
            .to_string()
            .ends_with("the array is another job's")
    );
    let request = endpoint.receive(0, 0, window.local())?.request();
    endpoint.put(&[1], window.at(0, 0))?;
    job.finish()?;
    assert_eq!(endpoint.wait(request).unwrap_err().kind(), ErrorKind::Ended);
    assert_eq!(endpoint.put(&[2], window.at(0, 0)).unwrap_err().kind(), ErrorKind::Ended);
    assert_eq!(endpoint.receive(None, None, &mut [0u8]).unwrap_err().kind(), ErrorKind::Ended);
    assert_eq!(endpoint.barrier().unwrap_err().kind(), ErrorKind::Ended);
    assert!(endpoint.next_completion(Duration::MAX).is_none());
    assert_eq!(window.local().to_vec(), [1]);
    Ok(())
}

const REPORT: &str = "FERROCE_TEST_REPORT";

/// Returns what each rank reports about joining. `prelude` is shell code that runs before each
/// rank.
fn joining(ranks: usize, prelude: &str) -> Vec<String> {
    if let Some(path) = env::var_os(REPORT) {
        let settings = |job: Job| {
            let lanes = job.endpoint(0)?.lanes();
            let text = format!("{} {lanes}", job.progress());
            job.finish().map(|()| text)
        };
        fs::write(path, Job::join().and_then(settings).unwrap_or_else(|error| error.to_string()))
            .unwrap();
        std::process::exit(0);
    }
    let (folder, test) =
        (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_owned());
    let script = format!(
        "export {REPORT}=\"$1/$PMI_RANK\"; {prelude}; exec \"$0\" --exact {test} >/dev/null"
    );
    launch(
        ranks,
        Command::new("sh")
            .args(["-c", &script])
            .arg(env::current_exe().unwrap())
            .arg(folder.path()),
    )
    .unwrap();
    (0..ranks)
        .map(|rank| fs::read_to_string(folder.path().join(rank.to_string())).unwrap_or_default())
        .collect()
}

#[test]
fn variables_are_read_as_people_type_them() {
    let prelude = "export FERROCE_PROGRESS=' Blocking\r' FERROCE_LANES=\"$((PMI_RANK + 1)) \" FERROCE_PATIENCE='1,5 Min'";
    assert_eq!(joining(2, prelude), ["blocking 1", "blocking 2"]);
    assert_eq!(joining(1, "export FERROCE_PROGRESS= FERROCE_LANES="), ["adaptive 4"]);
    assert!(joining(1, "export FERROCE_PATIENCE=30")[0].contains("write a time with its unit"));
}

#[test]
fn a_rank_that_cannot_join_tells_the_others_why() {
    let said = joining(2, "[ $PMI_RANK = 0 ] || export FERROCE_PROGRESS=fast");
    assert_eq!(
        said[1],
        "cannot join the job: FERROCE_PROGRESS is \"fast\": use manual, polling, blocking or adaptive"
    );
    assert!(
        said[0].starts_with("cannot join the job: rank 1 has failed with \"FERROCE_PROGRESS is"),
        "{said:?}"
    );
}

#[test]
fn a_rank_that_never_joins_is_named() {
    assert!(joining(2, "[ $PMI_RANK = 0 ] || exit 3")[0].contains("rank 1 has not joined"));
}

#[test]
fn joining_has_a_deadline_too() {
    // Rank 1 neither joins nor ends until rank 0 has reported.
    let prelude = "export FERROCE_TIMEOUT=100ms; [ $PMI_RANK = 0 ] || { for _ in $(seq 3000); do [ -s $1/0 ] && break; sleep 0.02; done; exit; }";
    let said = &joining(2, prelude)[0];
    assert!(said.starts_with("cannot join the job: the deadline has passed"), "{said}");
}

#[test]
fn ranks_of_hydra_ignore_the_pmix_variables_that_they_inherit() {
    let prelude = "export MPI_LOCALRANKID=$PMI_RANK PMIX_NAMESPACE=slurm.pmix.1.0 PMIX_RANK=0";
    assert_eq!(joining(2, prelude), ["adaptive 4", "adaptive 4"]);
}

#[test]
fn launch_hides_an_outer_launcher_from_its_ranks() {
    let mut command = Command::new("sh");
    command.args(["-c", "test -z \"$PMIX_NAMESPACE$PMI_PORT\""]);
    command.envs([("PMIX_NAMESPACE", "outer"), ("PMI_PORT", "localhost:1")]);
    assert!(launch(1, &mut command).unwrap()[0].success());
}

#[test]
fn a_broken_launcher_is_explained() {
    assert!(joining(1, "PMI_FD=999")[0].ends_with("PMI_FD is 999, which is not an open socket"));
    assert!(
        joining(1, "unset PMI_FD; export SLURM_STEP_NUM_TASKS=4")[0]
            .ends_with("give it --mpi=pmi2 or --mpi=pmix")
    );
    assert!(joining(1, "unset PMI_FD; export PALS_RANKID=0")[0].contains("set PALS_PMI=pmix"));
    let missing = launch(2, &mut Command::new("/no/such/program")).unwrap_err();
    assert!(
        missing
            .to_string()
            .starts_with("cannot start the ranks: \"/no/such/program\": No such file")
    );
}
