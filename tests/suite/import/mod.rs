//! `ringway import`.

mod differential;
mod haproxy;
mod metallb;
mod nginx;
mod reading;

use ringway_tests::*;

/// Each format, with a file of it and what that becomes.
const SAMPLES: [(&str, &str, &str); 3] = [
    (
        "haproxy",
        include_str!("samples/haproxy.cfg"),
        include_str!("samples/haproxy-imported.toml"),
    ),
    (
        "nginx",
        include_str!("samples/nginx.conf"),
        include_str!("samples/nginx-imported.toml"),
    ),
    (
        "metallb",
        include_str!("samples/metallb.yaml"),
        include_str!("samples/metallb-imported.toml"),
    ),
];

/// Imports a file that is called `original`.
fn import(lab: &Lab, format: &str, text: impl AsRef<[u8]>) -> Outcome {
    lab.write("original", text);
    lab.ringway(&format!("import {format} original")).finish()
}

/// Asserts this status, and that each of `parts` is in the TOML outside its comments.
#[track_caller]
fn expect_keys(outcome: &Outcome, status: i32, parts: &[&str]) {
    assert_eq!(outcome.status.code(), Some(status), "{}", outcome.stderr);
    let code = without_comments(&outcome.stdout);
    for part in parts {
        assert!(code.contains(part), "no {part} in:\n{}", outcome.stdout);
    }
}

/// Asserts that the directive on `line` is left out, and that nothing is left to listen.
#[track_caller]
fn expect_commented_out(outcome: Outcome, line: usize) {
    let toml = outcome.stdout.clone();
    assert!(toml.contains("\n# [listener."), "{toml}");
    assert!(!without_comments(&toml).contains('['), "{toml}");
    let place = format!("original:{line}: left out");
    outcome.failure(1, &[&place, "commented out whole"]);
}

fn without_comments(toml: &str) -> String {
    let lines = toml.split_inclusive('\n');
    lines.filter(|line| !line.starts_with('#')).collect()
}

#[apply(one_engine)]
fn the_samples_read_as_written_with_the_report_in_their_comments(lab: &Lab) {
    for (format, original, expected) in SAMPLES {
        let outcome = import(lab, format, original);
        assert!(!outcome.stderr.is_empty() && !outcome.stderr.contains("hunter2"));
        for note in outcome.stderr.lines() {
            assert!(expected.contains(&format!("# {note}\n")), "{note}");
        }
        assert_eq!(outcome.success(), expected);
    }
}

#[apply(one_engine)]
fn the_imported_samples_pass_check(lab: &Lab) {
    for (_, _, imported) in SAMPLES {
        let outcome = lab.check(imported);
        assert!(!outcome.stderr.contains("no effect"), "{}", outcome.stderr);
        outcome.success();
    }
}

#[apply(one_engine)]
fn the_manuals_example_is_what_the_import_prints(lab: &Lab) {
    let page = include_str!("../../../docs/migrating.md");
    let block = |language: &str| {
        let (_, rest) = page.split_once(&format!("```{language}\n")).unwrap();
        rest.split_once("```").unwrap().0
    };
    lab.write("haproxy.cfg", block("haproxy"));
    let outcome = lab.ringway("import haproxy haproxy.cfg").finish();
    assert_eq!(outcome.success(), block("toml"));
}
