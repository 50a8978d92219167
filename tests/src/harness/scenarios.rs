//! Scenarios: the parts of a test that share its costly set-up, and are reported one by one.
//!
//! The child process runs the selected scenarios, and records the progress of each in a file. If a
//! scenario ends the process, those that have not started get a new process and a new set-up.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use super::child::{self, Test, Verdict, read_lossy};
use crate::Lab;

const STARTED: &str = "started";
const PASSED: &str = "passed";
const FAILED: &str = "failed";

impl Lab {
    /// Runs `body` if the scenario `name` is selected, and records whether it passes. The test's
    /// `#[scenarios(..)]` must list the name. Several threads may call this at once.
    pub fn scenario(&self, name: &str, body: impl FnOnce()) {
        let selected = env::var(child::SCENARIOS).unwrap();
        if selected.lines().any(|line| line == name) {
            let _progress = Progress::start(progress_file(&self.path(""), name));
            body();
        }
    }
}

/// Runs these scenarios of `test`, and returns their verdicts in the same order.
pub(super) fn run(test: &Test, selected: &[String]) -> Vec<Verdict> {
    let mut verdicts = HashMap::new();
    let mut pending: Vec<&str> = selected.iter().map(String::as_str).collect();
    while !pending.is_empty() {
        let run = child::run(test, &pending);
        let progress = |name: &str| read_lossy(&progress_file(run.dir.path(), name));
        let any_is = |state| pending.iter().any(|name| progress(name) == state);
        let is_cut_short = run.verdict != Verdict::Passed;
        // If no scenario ended the process, the set-up or the tear-down did, which all depend on.
        let shared_part_failed = is_cut_short && !any_is(STARTED) && !any_is(FAILED);
        for &name in &pending {
            let verdict = match progress(name).as_str() {
                _ if shared_part_failed => run.verdict.clone(),
                PASSED => Verdict::Passed,
                FAILED => Verdict::Failed(run.report()),
                STARTED if is_cut_short => run.verdict.clone(),
                _ if is_cut_short => continue,
                _ => Verdict::Failed("the test lists this scenario, but did not run it".into()),
            };
            verdicts.insert(name, verdict);
        }
        pending.retain(|name| !verdicts.contains_key(name));
    }
    let verdict = |name: &String| verdicts[name.as_str()].clone();
    selected.iter().map(verdict).collect()
}

/// Records the start of a scenario, and its result when dropped.
struct Progress(PathBuf);

impl Progress {
    fn start(file: PathBuf) -> Self {
        fs::write(&file, STARTED).unwrap();
        Self(file)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        let result = if thread::panicking() { FAILED } else { PASSED };
        fs::write(&self.0, result).unwrap();
    }
}

fn progress_file(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.scenario"))
}
