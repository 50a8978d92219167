//! Tests `report`. Each JSON sample is real output of the release that introduced its format
//! version, and must never be regenerated. The text beside it may change with the tables.

use std::fs;

use ringway_tests::{apply, plain};
use tempfile::TempDir;

use crate::support::run_in;

const COMPARE_V1: &str = include_str!("../samples/compare-v1.json");
const LOAD_V1: &str = include_str!("../samples/load-v1.json");
const SOAK_V1: &str = include_str!("../samples/soak-v1.json");

fn folder_with(json: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("in.json"), json).unwrap();
    folder
}

#[apply(plain)]
fn results_of_format_1_still_open() {
    for (json, expected) in [
        (COMPARE_V1, include_str!("../samples/compare-v1.txt")),
        (LOAD_V1, include_str!("../samples/load-v1.txt")),
        (SOAK_V1, include_str!("../samples/soak-v1.txt")),
    ] {
        let folder = folder_with(json);
        assert_eq!(
            run_in(folder.path(), "report in.json").exited(0).stdout,
            expected
        );
    }
}

#[apply(plain)]
fn the_page_is_self_contained_and_keeps_outside_text_as_text() {
    let folder = folder_with(&COMPARE_V1.replace("nginx", "<script>\\u001b&"));
    let finished = run_in(
        folder.path(),
        "report in.json --html out.html --svg out.svg",
    )
    .exited(0);
    assert!(!finished.stdout.contains('\x1b'));
    for name in ["out.html", "out.svg"] {
        let content = fs::read_to_string(folder.path().join(name)).unwrap();
        assert!(content.contains("<circle") && content.contains("&lt;script&gt;"));
        for reference in ["<script", "src=", "href=", "url(", "@import"] {
            assert!(!content.contains(reference), "{name} has {reference}");
        }
    }
}

#[apply(plain)]
fn unknown_fields_are_passed_over() {
    let folder = folder_with(&COMPARE_V1.replace("\"seconds\"", "\"later\":1,\"seconds\""));
    run_in(folder.path(), "report in.json").exited(0);
}

#[apply(plain)]
fn what_cannot_be_rendered_is_explained() {
    for (json, options, status, explanation) in [
        (
            r#"{"format_version": 2}"#,
            "",
            1,
            "use a newer ringway-bench",
        ),
        (r#"{"format_version": 1}"#, "", 1, "damaged"),
        (&COMPARE_V1[..500], "", 1, "not the JSON of"),
        (LOAD_V1, "--html out.html", 2, "only comparisons"),
        (COMPARE_V1, "--html ./in.json", 2, "overwrite"),
    ] {
        let folder = folder_with(json);
        run_in(folder.path(), &format!("report in.json {options}")).refused(status, explanation);
        assert_eq!(
            fs::read_to_string(folder.path().join("in.json")).unwrap(),
            json
        );
    }
}
