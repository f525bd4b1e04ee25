//! `ferroce profiles`.

use crate::{devices, screen};
use anyhow::{Context, Result, ensure};
use clap::Args;
use console::style;
use ferroce::{Device, DeviceBuilder, DeviceKind};
use ferroce_soft_nic::{Profile, Settings};
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  ferroce profiles                              the profiles that come with Ferroce
  ferroce profiles irdma                        one profile's limits and departures, with their sources
  ferroce profiles --save cluster.json          on a cluster: record its adapter
  ferroce run --profile cluster.json -- ./app   on a laptop: imitate that adapter";

const CAVEAT: &str = "The profiles were read from drivers' sources and public reports. None was compared with an adapter.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The profile to show: a name, or a saved file
    #[arg(value_name = "NAME|FILE")]
    profile: Option<PathBuf>,
    /// Write the profile to a file; with no profile named, record this host's adapter
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// The adapter to record, with an optional port, as in mlx5_0:1 [default: FERROCE_DEVICE, or the best device]
    #[arg(short, long, requires = "save", conflicts_with = "profile")]
    device: Option<String>,
    /// Print the profile's file; with no profile named, print one JSON object for each profile
    #[arg(long, conflicts_with = "save")]
    json: bool,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let (out, profile) =
        (&mut screen::report(), options.profile.as_deref().map(Profile::load).transpose()?);
    match (profile, &options.save) {
        (Some(profile), Some(file)) => save(out, file, &profile.record.name, &profile.to_json()),
        (None, Some(file)) => {
            let device =
                options.device.iter().fold(Device::builder(), DeviceBuilder::device).open()?;
            ensure!(
                device.info().kind != DeviceKind::Soft || options.device.is_some(),
                "there is no adapter to record: programs get {}, as {}",
                device.info().name,
                device.reason()
            );
            save(out, file, &device.info().name, &device.to_profile()?)
        }
        (Some(profile), None) if options.json => Ok(out.write_all(profile.to_json().as_bytes())?),
        (Some(profile), None) => show(out, profile),
        (None, None) => list(out, options.json),
    }
}

fn save(out: &mut impl Write, file: &Path, name: &str, text: &str) -> Result<()> {
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))?;
    Ok(screen::paragraph(
        out,
        "",
        0,
        &format!(
            "Saved {name}. Imitate the adapter with `ferroce run --profile {}`.",
            file.display()
        ),
    )?)
}

fn list(out: &mut impl Write, is_json: bool) -> Result<()> {
    let mut rows = Vec::new();
    for name in Profile::names() {
        let Profile { description, record, .. } = Profile::load(name.as_ref())?;
        if is_json {
            let family = record.provider.name;
            screen::json(
                out,
                &serde_json::json!({ "profile": name, "name": record.name, "family": family, "description": description }),
            )?;
        }
        rows.push(vec![name.to_owned(), record.name, description]);
    }
    if !is_json {
        screen::print_table(out, &["profile", "device", "adapter"], &rows)?;
        writeln!(out, "\n{CAVEAT}")?;
    }
    Ok(())
}

fn show(out: &mut impl Write, profile: Profile) -> Result<()> {
    let settings =
        Settings { profile: Some(profile.clone().into()), is_bare: true, ..Settings::default() };
    let (info, Profile { description, record, sources }) = (settings.present()?.info, profile);
    screen::paragraph(out, &format!("{}: ", style(&info.name).bold()), 4, &description)?;
    devices::print_abilities(out, &info)?;
    devices::print_port(out, &info.ports[0])?;

    writeln!(out, "{}", style(format!("\nThe {} family", record.provider.name)).bold())?;
    let further = (record.departures - record.provider.departures(), "this profile");
    for (departures, source) in record.provider.rows.iter().copied().chain([further]) {
        for (name, departure) in departures.iter_names() {
            let note =
                if Profile::NOT_IMITATED.contains(departure) { "; not imitated" } else { "" };
            screen::paragraph(
                out,
                "  ",
                6,
                &format!("{} ({name}, from {source}{note})", departure.describe()),
            )?;
        }
    }
    if !sources.is_empty() {
        writeln!(out, "\n{}", style("Sources").bold())?;
    }
    Ok(sources.iter().try_for_each(|(source, fields)| {
        screen::paragraph(out, "  ", 6, &format!("{source}: {}", fields.join(" ")))
    })?)
}
