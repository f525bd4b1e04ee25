//! `ferroce bench`: finds or starts the other process, and runs the plans against it.

mod latency;
mod options;
mod pinning;
mod plan;
mod report;
mod rig;
mod samples;
mod session;
mod stream;
mod watchdog;

pub(crate) use options::Options;

use anyhow::{Context, Result, bail};
use ferroce::{Capabilities, Device};
use ferroce_diagnostics::channel::{self, Channel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use options::{Job, Measurements};
use pinning::Pinning;
use plan::{Connection, Plan, Side, Verb};
use report::Table;
use session::{Order, PROTOCOL};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;

pub(crate) fn run(options: &Options, job: Job) -> Result<()> {
    let device = options.open_device()?;
    match job {
        Job::Serve => {
            let stream = accept(options)?;
            serve(
                options,
                &channel::facing(&options.device.builder(), device, &stream)?,
                Channel::new(stream, PROTOCOL)?,
            )
        }
        Job::ServeParent => {
            let control = Channel::new(io::stdin().as_fd().try_clone_to_owned()?, PROTOCOL)?;
            // The parent has been told of any error, and reports it.
            serve(options, &device, control).or(Ok(()))
        }
        Job::Measure(work) => match &work.host {
            Some(host) => {
                let stream = channel::dial(host, options.port, "ferroce bench --server")?;
                lead(
                    options,
                    &channel::facing(&options.device.builder(), device, &stream)?,
                    &work,
                    stream,
                )
            }
            None => {
                channel::check_second_process(&device)?;
                let (ours, theirs) = UnixStream::pair()?;
                let mut second = Command::new(std::env::current_exe()?)
                    .args(std::env::args_os().skip(1))
                    .arg("--second")
                    .env_remove("FERROCE_PCAP")
                    .stdin(OwnedFd::from(theirs))
                    .spawn()
                    .context("cannot start the second process")?;
                let result = lead(options, &device, &work, ours);
                if result.is_err() {
                    _ = second.kill();
                }
                second.wait()?;
                result
            }
        },
    }
}

fn accept(options: &Options) -> Result<TcpStream> {
    let listener = channel::listen(options.device.network.addr, options.port)?;
    eprintln!("waiting for a client on {}", listener.local_addr()?);
    let (stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    Ok(stream)
}

fn pin(options: &Options, side: Side) -> Result<Option<Pinning>> {
    options.cpus.map(|cpus| Pinning::new(cpus[side as usize])).transpose()
}

fn serve(options: &Options, device: &Device, mut control: Channel) -> Result<()> {
    (pin(options, Side::Server).and_then(|pinning| session::serve(device, &mut control, pinning)))
        .inspect_err(|error| control.abort(error))
}

fn lead(
    options: &Options,
    device: &Device,
    work: &Measurements,
    socket: impl Into<OwnedFd>,
) -> Result<()> {
    let mut control = Channel::new(socket, PROTOCOL)?;
    match measure_all(options, device, work, &mut control) {
        Ok(()) => control.send(&Order::Finish),
        Err(error) => {
            control.abort(&error);
            Err(error)
        }
    }
}

/// Leaves out of the plans that were ours to choose what the device cannot do.
fn fit(options: &Options, device: &Device, work: &Measurements) -> Vec<Plan> {
    let mut plans = work.plans.clone();
    if !work.named && !device.info().capabilities.contains(Capabilities::ATOMICS) {
        plans.retain(|plan| plan.test.verb != Verb::Atomic);
    }
    for plan in &mut plans {
        plan.rdma_cm |= !device.info().capabilities.contains(Capabilities::CONNECT_BY_ADDRESS);
        if plan.connection == Connection::Ud && options.sizes_are_ours() {
            plan.bytes = plan.bytes.min(plan.mtu.unwrap_or(device.port().mtu.bytes()));
        }
    }
    plans.dedup_by_key(|plan| (plan.test, plan.bytes));
    plans
}

fn measure_all(
    options: &Options,
    device: &Device,
    work: &Measurements,
    control: &mut Channel,
) -> Result<()> {
    pin(options, Side::Client)?;
    let style = ProgressStyle::with_template("{msg:20} {bar:30} {percent:>3}%")?;
    let (mut table, mut out) = (Table::default(), io::stdout());
    for plan in fit(options, device, work) {
        let name = format!("{} {}", plan.test, crate::units::bytes(plan.bytes.into()));
        let progress = ProgressBar::new(100).with_style(style.clone()).with_message(name.clone());
        let progress = progress.with_finish(ProgressFinish::AndClear);
        let (report, flaw) =
            session::measure(device, plan, control, &progress).context(name.clone())?;
        drop(progress);
        match options.json {
            true => writeln!(out, "{}", serde_json::to_string(&report)?)?,
            false => table.print(&mut out, &report)?,
        }
        if let Some(flaw) = flaw {
            bail!("{name} moved the wrong bytes: {flaw}");
        }
    }
    Ok(())
}
