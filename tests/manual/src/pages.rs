//! The pages of the manual, and their fenced snippets. The build script uses this module too.

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag};
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub(crate) struct Page {
    pub(crate) path: PathBuf,
    pub(crate) text: String,
}

pub(crate) struct Snippet {
    /// The page's name and the snippet's line, as an identifier.
    pub(crate) name: String,
    pub(crate) language: String,
    pub(crate) code: String,
}

impl Page {
    pub(crate) fn all() -> Vec<Self> {
        let within = |folder| fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
        let paths = within(repository()).chain(within(repository().join("docs")).flat_map(within));
        let pages =
            paths.filter(|path| path.extension().is_some_and(|extension| extension == "md"));
        pages.map(|path| Self { text: fs::read_to_string(&path).unwrap(), path }).collect()
    }

    pub(crate) fn events(&self) -> Parser<'_> {
        Parser::new_ext(&self.text, Options::ENABLE_TABLES)
    }

    pub(crate) fn snippets(&self) -> Vec<Snippet> {
        let page =
            self.path.file_stem().unwrap().to_str().unwrap().to_lowercase().replace('-', "_");
        let (mut events, mut snippets) = (self.events().into_offset_iter(), Vec::new());
        while let Some((event, place)) = events.next() {
            if let Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(language))) = event {
                let line = self.text[..place.start].lines().count() + 1;
                let text = |(event, _)| {
                    if let Event::Text(text) = event { Some(text.into_string()) } else { None }
                };
                let code = events.by_ref().map_while(text).collect();
                snippets.push(Snippet {
                    name: format!("{page}_{line:03}"),
                    language: language.into_string(),
                    code,
                });
            }
        }
        snippets
    }
}
