//! `ferroce bench`: finds or starts the other process, and runs the plans against it.

mod latency;
mod options;
mod pinning;
mod plan;
mod report;
mod resources;
mod samples;
mod session;
mod stream;
mod watchdog;

pub(crate) use options::Options;

use anyhow::{Context, Result, bail};
use ferroce::{Capabilities, Device};
use ferroce_diagnostics::channel::{self, Channel};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use options::{Measurements, Role};
use pinning::Pinning;
use plan::{Connection, Plan, Side, Verb};
use report::Table;
use session::{Command, PROTOCOL};
use std::io::{self, Write};
use std::net::TcpStream;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// A request that fails between hosts usually has a cause in the network, such as an MTU that is too small.
fn suggest_doctor(error: anyhow::Error, host: &str) -> anyhow::Error {
    match error.downcast_ref().map(ferroce::Error::kind) {
        Some(ferroce::ErrorKind::RequestFailed) => {
            anyhow::anyhow!("{error:#}. `ferroce doctor {host}` tests the path and its MTU")
        }
        _ => error,
    }
}

pub(crate) fn run(options: &Options, role: Role) -> Result<()> {
    let device = options.open_device()?;
    match role {
        Role::Serve => {
            let stream = accept(options)?;
            serve(
                options,
                &channel::device_towards(&options.device.builder(), device, &stream)?,
                Channel::new(stream, PROTOCOL)?,
            )
        }
        Role::ServeParent => {
            let control = Channel::new(io::stdin().as_fd().try_clone_to_owned()?, PROTOCOL)?;
            // The parent has been sent any error, and reports that error itself.
            serve(options, &device, control).or(Ok(()))
        }
        Role::Measure(work) => match &work.host {
            Some(host) => {
                let stream = channel::dial(host, options.port, "ferroce bench --server")?;
                run_client(
                    options,
                    &channel::device_towards(&options.device.builder(), device, &stream)?,
                    &work,
                    stream,
                )
                .map_err(|error| suggest_doctor(error, host))
            }
            None => {
                channel::check_second_process(&device)?;
                let (ours, theirs) = UnixStream::pair()?;
                let mut second = std::process::Command::new(std::env::current_exe()?)
                    .args(std::env::args_os().skip(1))
                    .arg("--second")
                    .env_remove("FERROCE_PCAP")
                    .stdin(OwnedFd::from(theirs))
                    .spawn()
                    .context("cannot start the second process")?;
                let result = run_client(options, &device, &work, ours);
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
    let listener = channel::listen(options.device.network.addr(), options.port)?;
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

fn run_client(
    options: &Options,
    device: &Device,
    work: &Measurements,
    socket: impl Into<OwnedFd>,
) -> Result<()> {
    let mut control = Channel::new(socket, PROTOCOL)?;
    match measure_all(options, device, work, &mut control) {
        Ok(()) => control.send(&Command::Finish),
        Err(error) => {
            control.abort(&error);
            Err(error)
        }
    }
}

/// Adapts the plans to the device. Tests and sizes that the user did not name are dropped or
/// reduced if the device cannot run them.
fn adapt_plans(options: &Options, device: &Device, work: &Measurements) -> Vec<Plan> {
    let mut plans = work.plans.clone();
    if !work.named && !device.info().capabilities.contains(Capabilities::ATOMICS) {
        plans.retain(|plan| plan.test.verb != Verb::Atomic);
    }
    for plan in &mut plans {
        plan.rdma_cm |= !device.info().capabilities.contains(Capabilities::CONNECT_BY_ADDRESS);
        if plan.connection == Connection::Ud && options.has_default_sizes() {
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
    for plan in adapt_plans(options, device, work) {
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
