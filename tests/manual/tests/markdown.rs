//! Checks the manual's links, and the languages of its snippets.

#[expect(dead_code)]
#[path = "../src/pages.rs"]
mod pages;

use pages::{Page, Snippet};
use pulldown_cmark::{Event, Tag, TagEnd};
use std::path::PathBuf;

/// The anchors of a page's headings, as GitHub makes them.
fn anchors(page: &Page) -> Vec<String> {
    let (mut text, mut all) = (String::new(), Vec::new());
    for event in page.events() {
        match event {
            Event::Start(Tag::Heading { .. }) => text.clear(),
            Event::Text(part) | Event::Code(part) => text += &part.to_lowercase(),
            Event::End(TagEnd::Heading(_)) => {
                all.push(
                    text.replace(' ', "-")
                        .replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""),
                );
            }
            _ => {}
        }
    }
    all
}

fn links(page: &Page) -> impl Iterator<Item = String> {
    page.events().filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some(dest_url.into_string()).filter(|url| !url.contains("://"))
        }
        _ => None,
    })
}

#[test]
fn every_link_leads_somewhere_and_every_page_has_a_link() {
    let pages = Page::all();
    let is_at = |page: &Page, path: &PathBuf| page.path.canonicalize().unwrap() == *path;
    let (mut broken, mut reached) = (Vec::new(), Vec::new());
    for (page, link) in pages.iter().flat_map(|page| links(page).map(move |link| (page, link))) {
        let (file, anchor) =
            link.split_once('#').map_or((&*link, None), |(file, anchor)| (file, Some(anchor)));
        let target =
            if file.is_empty() { page.path.clone() } else { page.path.with_file_name(file) };
        let has_anchor = |path: &PathBuf| {
            let found = pages.iter().find(|other| is_at(other, path));
            anchor.is_none_or(|anchor| {
                found.is_some_and(|other| anchors(other).iter().any(|one| one == anchor))
            })
        };
        match target.canonicalize().ok().filter(has_anchor) {
            Some(path) => reached.push(path),
            None => broken.push(format!("{}: {link}", page.path.display())),
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
    for page in pages.iter().filter(|page| !page.path.ends_with("README.md")) {
        assert!(
            reached.iter().any(|path| is_at(page, path)),
            "nothing links to {}",
            page.path.display()
        );
    }
}

#[test]
fn each_snippet_has_a_language_that_is_checked() {
    for Snippet { name, language, .. } in Page::all().iter().flat_map(Page::snippets) {
        assert!(["rust", "c", "sh", "shell", "text"].contains(&&*language), "{name}: {language:?}");
    }
}
