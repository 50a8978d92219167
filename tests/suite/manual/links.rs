//! Links within the repository.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{Event, Options, Parser, Tag};
use ringway_tests::{apply, plain};

use super::page::{Page, root};

#[apply(plain)]
fn every_relative_link_and_anchor_resolves() {
    let files = markdown_files(&root());
    assert!(files.contains(&root().join("docs/limits.md")));
    let mut broken = Vec::new();
    for file in files {
        let targets = targets(&file).into_iter();
        for target in targets.filter(|target| !target.contains(':')) {
            if !resolves(&file, &target) {
                broken.push(format!("{}: {target}", file.display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links:\n{}", broken.join("\n"));
}

#[apply(plain)]
fn the_readme_leads_to_every_page() {
    let targets = targets(&root().join("README.md"));
    let is_linked = |page: &PathBuf| targets.iter().any(|target| root().join(target) == *page);
    let mut pages = markdown_files(&root().join("docs"));
    pages.retain(|page| !is_linked(page));
    assert!(pages.is_empty(), "README.md has no link to {pages:?}");
}

fn resolves(file: &Path, target: &str) -> bool {
    let (path, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = match path {
        "" => file.to_owned(),
        path => file.with_file_name(path),
    };
    let is_ours = path
        .canonicalize()
        .is_ok_and(|path| path.starts_with(root().canonicalize().unwrap()));
    is_ours && (anchor.is_empty() || anchors(&path).iter().any(|it| it == anchor))
}

/// Lists the targets of a file's links and images.
fn targets(file: &Path) -> Vec<String> {
    let text = fs::read_to_string(file).unwrap();
    let target = |event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some(dest_url.into_string())
        }
        _ => None,
    };
    Parser::new_ext(&text, Options::ENABLE_TABLES)
        .filter_map(target)
        .collect()
}

/// Lists the anchors of a file's headings, by GitHub's rule.
fn anchors(file: &Path) -> Vec<String> {
    let mut anchors = Vec::new();
    for section in &Page::read(file).sections[1..] {
        let mut stem = section.heading.to_lowercase().replace(' ', "-");
        stem.retain(|c| c.is_alphanumeric() || "-_".contains(c));
        let numbered = (1..).map(|n| format!("{stem}-{n}"));
        let mut names = [stem.clone()].into_iter().chain(numbered);
        anchors.push(names.find(|name| !anchors.contains(name)).unwrap());
    }
    anchors
}

fn markdown_files(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in folder.read_dir().unwrap().map(Result::unwrap) {
        let path = entry.path();
        let name = entry.file_name();
        if entry.file_type().unwrap().is_dir() && name != ".git" && name != "target" {
            files.extend(markdown_files(&path));
        } else if path.extension().is_some_and(|it| it == "md") {
            files.push(path);
        }
    }
    files
}
