//! The client's and the server's parts of one measurement.
//!
//! A measurement runs in rounds, which the client sizes to last a few hundredths of a second. Only
//! the rounds are timed. Between rounds, the client draws its progress and tells the server what
//! comes next.

use super::latency;
use super::pinning::Pinning;
use super::plan::{Length, Plan, Side, Verb};
use super::report::{Latency, Report};
use super::resources::{Resources, Verification};
use super::samples::Samples;
use super::stream;
use super::watchdog::Watchdog;
use anyhow::{Context, Result};
use ferroce::{Device, Link};
use ferroce_diagnostics::channel::Channel;
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use std::cell::Cell;
use std::time::{Duration, Instant};

/// Raise this version with any change to the messages of the side channel.
pub(super) const PROTOCOL: &str = "ferroce bench 1";
/// A stream runs dry at the end of each round, so a round also lasts many round trips of the path.
const ROUND: Duration = Duration::from_millis(50);
const ROUND_TRIPS_PER_ROUND: u32 = 100;
/// The warm-up ends with the first round that takes this long.
const WARM_UP_ROUND: Duration = Duration::from_millis(10);

/// What the client asks of the server.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Command {
    Prepare(Plan),
    /// Run a round with this many messages on each queue pair.
    Round(u64),
    /// The warm-up is over: clear the memory that it wrote.
    Wipe,
    Verify,
    Finish,
}

/// Runs this side's part of a round, and returns how long it took.
fn round(
    resources: &mut Resources,
    count: u64,
    control: &mut Channel,
    samples: &mut Samples,
) -> Result<Duration> {
    let (mut watchdog, before) = (Watchdog::new(control, resources.plan.events), samples.total());
    let took = match resources.plan.test.latency {
        true => latency::round(resources, count, &mut watchdog, samples)
            .map(|()| samples.total() - before)?,
        false => stream::round(resources, count, &mut watchdog)?,
    };
    watchdog.end()?;
    resources.rounds_total += count;
    Ok(took)
}

/// Runs the client's part. Returns the report, and what is wrong with the bytes, if anything.
pub(super) fn measure(
    device: &Device,
    plan: Plan,
    control: &mut Channel,
    progress: &ProgressBar,
) -> Result<(Report, Option<String>)> {
    let packets = || device.counters().get("packets_sent").copied();
    let packets_before = packets();
    control.send(&Command::Prepare(plan))?;
    let mut resources = Resources::new(device, plan, Side::Client, control)?;
    let round_trip = Cell::new(Duration::MAX);
    let run_round =
        |resources: &mut Resources, control: &mut Channel, samples: &mut Samples, count| {
            let start = Instant::now();
            control.send(&Command::Round(count))?;
            control.receive::<()>()?;
            round_trip.set(round_trip.get().min(start.elapsed()));
            let ours = round(resources, count, control, samples)?;
            anyhow::Ok(ours.max(control.receive()?).max(Duration::from_nanos(1)))
        };

    let max_iterations = if let Length::Iterations(count) = plan.length { count } else { u64::MAX };
    let (mut count, mut samples) = (1, Samples::new());
    // The first message pays for page faults, so it is left out of the estimate of the rate.
    run_round(&mut resources, control, &mut samples, 1)?;
    let mut rate = loop {
        let took = run_round(&mut resources, control, &mut samples, count)?;
        if took >= WARM_UP_ROUND || count >= max_iterations.min(resources.max_round) {
            break count as f64 / took.as_secs_f64();
        }
        count = (count * 2).min(resources.max_round);
    };
    resources.wipe();
    control.send(&Command::Wipe)?;

    let (mut iterations, mut elapsed, mut samples) = (0, Duration::ZERO, Samples::new());
    let round = ROUND.max(ROUND_TRIPS_PER_ROUND * round_trip.get());
    loop {
        let (done, next) = match plan.length {
            Length::Iterations(all) => (iterations as f64 / all as f64, round),
            Length::Time(all) => {
                (elapsed.div_duration_f64(all), round.min(all.saturating_sub(elapsed)))
            }
        };
        progress.set_position((done * 100.0) as u64);
        if iterations == max_iterations || next.is_zero() {
            break;
        }
        let count =
            ((rate * next.as_secs_f64()) as u64).saturating_add(1).min(max_iterations - iterations);
        let count = count.min(resources.max_round);
        elapsed += run_round(&mut resources, control, &mut samples, count)?;
        iterations += count;
        rate = iterations as f64 / elapsed.as_secs_f64();
    }

    control.send(&Command::Verify)?;
    let (theirs, ours): (Verification, _) = (control.receive()?, resources.verify());
    let directions = 1 + u64::from(plan.posts(Side::Server));
    let posted = iterations * u64::from(plan.qps) * directions;
    let arrived = match plan.test.verb {
        Verb::Send => ours.received.saturating_add(theirs.received).min(posted),
        _ => posted,
    };
    let messages_per_second = arrived as f64 / elapsed.as_secs_f64();
    let flaw = ours.flaw.or(theirs.flaw.map(|flaw| flaw.escape_debug().to_string()));
    let link = device.link().map(|link| {
        if link != Link::Local || packets() == packets_before { link } else { Link::Udp }
    });
    let report = Report {
        test: plan.test.to_string(),
        device: device.info().name.clone(),
        link: link.map(|link| link.to_string()),
        bytes: plan.bytes,
        iterations,
        verified: flaw.is_none(),
        bytes_per_second: messages_per_second * f64::from(plan.bytes),
        messages_per_second,
        latency_ns: plan.test.latency.then(|| Latency::of(&plan, &samples)),
        lost: posted - arrived,
        memory: plan.memory,
        path: resources.path().filter(|_| link == Some(Link::Local)),
        connection: plan.connection,
        qps: plan.qps,
        post_list: plan.post_list,
        cq_mod: plan.cq_mod,
        inline: resources.inline.is_some(),
        bidirectional: plan.bidirectional,
    };
    Ok((report, flaw))
}

/// Runs the server's part: carries out the client's commands until the client has finished.
pub(super) fn serve(
    device: &Device,
    control: &mut Channel,
    pinning: Option<Pinning>,
) -> Result<()> {
    let (mut current, mut samples) = (None, Samples::new());
    loop {
        match (control.receive()?, current.as_mut().context("the client has sent no plan")) {
            (Command::Finish, _) => return Ok(()),
            (Command::Prepare(plan), _) => {
                drop(current.take());
                if let Some(pinning) = &pinning {
                    pinning.pin_progress_thread(
                        !plan.posts(Side::Server) && plan.test.verb != Verb::Send,
                    )?;
                }
                current = Some(Resources::new(device, plan, Side::Server, control)?);
            }
            (Command::Round(count), resources) => {
                control.send(&())?;
                let took = round(resources?, count, control, &mut samples)?;
                control.send(&took)?;
            }
            (Command::Wipe, resources) => resources?.wipe(),
            (Command::Verify, resources) => control.send(&resources?.verify())?,
        }
    }
}
