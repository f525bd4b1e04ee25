//! `ferroce topology`: an InfiniBand subnet as tables, JSON or a graph.

mod dot;
mod text;

use crate::screen;
use anyhow::{Context, Result, anyhow};
use clap::Args;
use ferroce_diagnostics::topology;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const EXAMPLES: &str = "\
Examples:
  ferroce topology                              nodes, links, and what is wrong with them
  ferroce topology -d mlx5_1:1                  the subnet of another port
  ferroce topology --json > good.json           save the subnet, and later:
  ferroce topology --diff good.json             cut links, lost nodes and new errors
  ferroce topology --dot - | dot -Tsvg > a.svg  a picture, with bad links in red

The exit status is 1 if a fault is found.";

#[derive(Debug, Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Options {
    /// The port to walk from, as in mlx5_0:1 [default: the first active InfiniBand port]
    #[arg(short, long, env = "FERROCE_DEVICE", value_name = "DEVICE[:PORT]")]
    device: Option<String>,
    /// Print one JSON object, which --diff reads
    #[arg(long)]
    json: bool,
    /// Also write a Graphviz file; with -, print only the graph
    #[arg(long, value_name = "FILE")]
    dot: Option<PathBuf>,
    /// Show what has changed since --json wrote this file
    #[arg(long, value_name = "SAVED.json")]
    diff: Option<PathBuf>,
}

pub(crate) fn run(options: &Options) -> Result<ExitCode> {
    let only_dot = options.dot.as_deref() == Some(Path::new("-"));
    if only_dot && options.json {
        crate::wrong_usage("topology", "--json and `--dot -` both print; give --dot a file");
    }
    // Escape these errors, since they may quote the saved file.
    let plain = |error| anyhow!(screen::plain(&format!("{error:#}")));
    let saved = options.diff.as_deref().map(topology::load).transpose().map_err(plain)?;
    let report = topology::survey(options.device.as_deref(), saved.as_ref()).map_err(plain)?;

    let mut out = BufWriter::new(screen::report());
    if let Some(path) = &options.dot {
        let mut graph = Vec::new();
        dot::write(&mut graph, &report, saved.as_ref())?;
        match only_dot {
            true => out.write_all(&graph)?,
            false => fs::write(path, graph)
                .with_context(|| format!("cannot write {}", path.display()))?,
        }
    }
    if options.json {
        screen::json(&mut out, &report)?;
    } else if !only_dot {
        text::print(&mut out, &report)?;
    }
    out.flush()?;
    Ok(screen::verdict(&report.findings))
}
