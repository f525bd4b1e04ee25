//! Where the program has made a call. A capture takes only addresses, and a report looks up the names.

use crate::sys;
use std::ffi::c_void;
use std::path::Path;
use std::sync::Arc;

/// The most frames that are captured, Ferroce's own included.
const CAPTURED_FRAMES: usize = 32;
/// The most frames of the program that a report shows.
const SHOWN_FRAMES: usize = 10;
/// The crates through which a program's call reaches the checker.
const OWN_CRATES: [&str; 3] = ["ferroce_soft_nic::", "ferroce_drop_in::", "ferroce::"];
/// The folder of the `ferroce` crate, beside this crate's folder: in a clone, and in a registry.
const API_FOLDERS: [&str; 2] = ["verbs", concat!("ferroce-", env!("CARGO_PKG_VERSION"))];

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct Stack(Arc<[usize]>);

impl Stack {
    pub(super) fn capture() -> Self {
        Self(sys::return_addresses::<CAPTURED_FRAMES>().as_slice().into())
    }

    /// The program's frames, from the innermost to `main`.
    pub(super) fn describe(&self) -> Vec<String> {
        let mut frames: Vec<_> = self.0.iter().flat_map(|address| frames_at(*address)).collect();
        let first = frames.iter().rposition(is_ours).map_or(0, |last| last + 1);
        let is_main =
            |(function, _): &(String, String)| function == "main" || function.ends_with("::main");
        frames.truncate(frames.iter().position(is_main).map_or(usize::MAX, |main| main + 1));
        // Rust's runtime marks where its own frames start.
        frames.truncate(
            frames
                .iter()
                .position(|(function, _)| function.contains("__rust_begin_short_backtrace"))
                .unwrap_or(usize::MAX),
        );
        let shown = frames
            .into_iter()
            .skip(first)
            .skip_while(|(function, _)| function.starts_with("ibv_"))
            .take(SHOWN_FRAMES);
        shown.map(|(function, place)| format!("{function} ({place})")).collect()
    }
}

/// With line tables alone, an inlined function has no crate in its name, so the frame's file counts too.
fn is_ours((function, place): &(String, String)) -> bool {
    let source = |folder| Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(folder).join("src");
    OWN_CRATES.iter().any(|name| function.trim_start_matches('<').starts_with(name))
        || API_FOLDERS.iter().any(|folder| Path::new(place).starts_with(source(folder)))
}

/// The function at a return address and those that it is inlined into, each with its place.
fn frames_at(address: usize) -> Vec<(String, String)> {
    let in_module = || match sys::module_of(address) {
        Some((module, offset)) => format!("{module}+{offset:#x}"),
        None => format!("{address:#x}"),
    };
    let mut frames = Vec::new();
    backtrace::resolve(address as *mut c_void, |symbol| {
        let line = symbol
            .filename()
            .zip(symbol.lineno())
            .map(|(file, line)| format!("{}:{line}", file.display()));
        frames.extend(
            symbol.name().map(|name| (format!("{name:#}"), line.unwrap_or_else(in_module))),
        );
    });
    if frames.is_empty() {
        frames.push(("?".to_owned(), in_module()));
    }
    frames
}
