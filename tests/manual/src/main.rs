//! The manual's snippets, for `tests/interop/manual`.
//!
//! With `SNIPPET` set, this program runs the manual's whole Rust program of that name. Otherwise it
//! writes each snippet to a file in the current folder.

mod pages;

use pages::{Page, Snippet};
use std::{env, fs};

include!(concat!(env!("OUT_DIR"), "/snippets.rs"));

fn main() {
    if let Ok(wanted) = env::var("SNIPPET") {
        return PROGRAMS.iter().find(|(name, _)| *name == wanted).expect("no such program").1();
    }
    for Snippet { name, language, code } in Page::all().iter().flat_map(Page::snippets) {
        fs::write(format!("{name}.{language}"), code).unwrap();
    }
}
