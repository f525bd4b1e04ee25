//! One measurement, from both sides.
//!
//! It runs in rounds that the client sizes to a few hundredths of a second. Only the rounds are
//! timed: progress is drawn, and the other side is told what comes next, between them.

use super::latency;
use super::pinning::Pinning;
use super::plan::{Length, Plan, Side, Verb};
use super::report::{Latency, Report};
use super::rig::{Findings, Rig};
use super::samples::Samples;
use super::stream;
use super::watchdog::Watchdog;
use anyhow::{Context, Result};
use ferroce::{Device, Link};
use ferroce_diagnostics::channel::Channel;
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// Raise it with any change to the messages.
pub(super) const PROTOCOL: &str = "ferroce bench 1";
const ROUND: Duration = Duration::from_millis(50);
/// The warm-up ends with the first round that takes this long.
const WARM: Duration = Duration::from_millis(10);

/// What the client asks of the server.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Order {
    Prepare(Plan),
    /// So many messages on each queue pair.
    Round(u64),
    /// The warm-up is over: wipe what it delivered.
    Wipe,
    Verify,
    Finish,
}

/// Runs this side's part of a round, and returns how long it took.
fn round(
    rig: &mut Rig,
    count: u64,
    control: &mut Channel,
    samples: &mut Samples,
) -> Result<Duration> {
    let (mut dog, before) = (Watchdog::new(control, rig.plan.events), samples.total());
    let took = match rig.plan.test.latency {
        true => latency::round(rig, count, &mut dog, samples).map(|()| samples.total() - before)?,
        false => stream::round(rig, count, &mut dog)?,
    };
    dog.end()?;
    rig.rounds_total += count;
    Ok(took)
}

/// Returns the result, and what is wrong with the bytes if anything is.
pub(super) fn measure(
    device: &Device,
    plan: Plan,
    control: &mut Channel,
    progress: &ProgressBar,
) -> Result<(Report, Option<String>)> {
    let packets = || device.counters().get("packets_sent").copied();
    let packets_before = packets();
    control.send(&Order::Prepare(plan))?;
    let mut rig = Rig::new(device, plan, Side::Client, control)?;
    let lead = |rig: &mut Rig, control: &mut Channel, samples: &mut Samples, count| {
        control.send(&Order::Round(count))?;
        control.receive::<()>()?;
        let ours = round(rig, count, control, samples)?;
        anyhow::Ok(ours.max(control.receive()?).max(Duration::from_nanos(1)))
    };

    let most = if let Length::Iterations(count) = plan.length { count } else { u64::MAX };
    let (mut count, mut samples) = (1, Samples::new());
    // The very first message pays for page faults, and says nothing about the pace.
    lead(&mut rig, control, &mut samples, 1)?;
    let mut pace = loop {
        let took = lead(&mut rig, control, &mut samples, count)?;
        if took >= WARM || count >= most.min(rig.longest_round) {
            break count as f64 / took.as_secs_f64();
        }
        count = (count * 2).min(rig.longest_round);
    };
    rig.wipe();
    control.send(&Order::Wipe)?;

    let (mut iterations, mut elapsed, mut samples) = (0, Duration::ZERO, Samples::new());
    loop {
        let (done, next) = match plan.length {
            Length::Iterations(all) => (iterations as f64 / all as f64, ROUND),
            Length::Time(all) => {
                (elapsed.div_duration_f64(all), ROUND.min(all.saturating_sub(elapsed)))
            }
        };
        progress.set_position((done * 100.0) as u64);
        if iterations == most || next.is_zero() {
            break;
        }
        let count = ((pace * next.as_secs_f64()) as u64).saturating_add(1).min(most - iterations);
        let count = count.min(rig.longest_round);
        elapsed += lead(&mut rig, control, &mut samples, count)?;
        iterations += count;
        pace = iterations as f64 / elapsed.as_secs_f64();
    }

    control.send(&Order::Verify)?;
    let (theirs, ours): (Findings, _) = (control.receive()?, rig.verify());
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
        path: rig.path().filter(|_| link == Some(Link::Local)),
        connection: plan.connection,
        qps: plan.qps,
        post_list: plan.post_list,
        inline: rig.inline.is_some(),
        bidirectional: plan.bidirectional,
    };
    Ok((report, flaw))
}

/// Does as the client says, until it has finished.
pub(super) fn serve(
    device: &Device,
    control: &mut Channel,
    pinning: Option<Pinning>,
) -> Result<()> {
    let (mut current, mut samples) = (None, Samples::new());
    loop {
        match (control.receive()?, current.as_mut().context("the client has sent no plan")) {
            (Order::Finish, _) => return Ok(()),
            (Order::Prepare(plan), _) => {
                drop(current.take());
                if let Some(pinning) = &pinning {
                    pinning
                        .lend_to_agent(!plan.posts(Side::Server) && plan.test.verb != Verb::Send)?;
                }
                current = Some(Rig::new(device, plan, Side::Server, control)?);
            }
            (Order::Round(count), rig) => {
                control.send(&())?;
                let took = round(rig?, count, control, &mut samples)?;
                control.send(&took)?;
            }
            (Order::Wipe, rig) => rig?.wipe(),
            (Order::Verify, rig) => control.send(&rig?.verify())?,
        }
    }
}
