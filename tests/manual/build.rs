//! Writes the manual's Rust snippets to one source file.
//!
//! A snippet with a `main` is a whole program. Any other snippet is the body of a function, which gets
//! the variables that the manual takes for granted.

#[path = "src/pages.rs"]
mod pages;

use pages::{Page, Snippet, repository};
use std::{env, fs, path::Path};

const VERBS: (&str, &str) = (
    "ferroce::{*, transfer::*}",
    "device: Device, pd: ProtectionDomain, mut cq: CompletionQueue, mut qp: QueuePair, timeout: Duration",
);
const FABRIC: (&str, &str) = ("ferroce_fabric::*", "job: Job, mut endpoint: Endpoint");

fn module(Snippet { name, code, .. }: &Snippet) -> String {
    let (imports, given) = if name.starts_with("fabric") { FABRIC } else { VERBS };
    let items = match code.contains("fn main()") {
        true => format!("{code} pub(crate) fn run() {{ main().unwrap() }}"),
        false => format!(
            "use {imports}; use std::time::Duration;
            async fn snippet({given}) -> std::result::Result<(), Box<dyn std::error::Error>> {{\n{code} Ok(()) }}"
        ),
    };
    format!("#[allow(unused)]\nmod {name} {{\n{items}\n}}\n")
}

fn main() {
    for watched in ["README.md", "CHANGELOG.md", "docs"] {
        println!("cargo::rerun-if-changed={}", repository().join(watched).display());
    }
    let all = Page::all().into_iter().flat_map(|page| page.snippets());
    let rust = Vec::from_iter(all.filter(|snippet| snippet.language == "rust"));
    let programs = rust.iter().filter(|snippet| snippet.code.contains("fn main()"));
    let list: String =
        programs.map(|Snippet { name, .. }| format!("({name:?}, {name}::run),")).collect();
    let modules: String = rust.iter().map(module).collect();
    let source = format!("{modules} const PROGRAMS: &[(&str, fn())] = &[{list}];");
    fs::write(Path::new(&env::var("OUT_DIR").unwrap()).join("snippets.rs"), source).unwrap();
}
