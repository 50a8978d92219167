//! The test harness: selects the registered tests, runs each in a process of its own, and reports.
//!
//! It replaces Rust's built-in harness, which can neither mark a running test as skipped nor report
//! the scenarios of a shared set-up one by one. The options and the output are the same.

mod child;
mod scenarios;

use std::collections::BTreeMap;
use std::env;
use std::process::ExitCode;
use std::sync::{Arc, LazyLock, Mutex};

use clap::{ArgAction, CommandFactory, FromArgMatches};
use libtest_mimic::{Arguments, Completion, Failed, Trial};

pub(crate) use self::child::read_lossy;
pub use self::child::skip;
use self::child::{Test, Verdict};
use crate::{Engine, Lab};

/// A test function, as the macros `both_engines`, `one_engine` and `plain` register it.
pub struct Registration {
    /// The function's path, which starts with the crate's name.
    pub path: &'static str,
    pub body: fn(&Lab),
    /// The function runs once on each of these.
    pub engines: &'static [Engine],
    /// Whether it runs in namespaces of its own, with Ringway's binaries built.
    pub is_end_to_end: bool,
    /// Lists the names that the body passes to [`Lab::scenario`].
    pub scenarios: &'static [fn() -> Vec<String>],
}

inventory::collect!(Registration);

/// The `main` of every test binary that uses this harness.
pub fn main() -> ExitCode {
    let mut tests = Vec::new();
    for registration in inventory::iter::<Registration> {
        let (_crate, path) = registration.path.split_once("::").unwrap();
        tests.extend(registration.engines.iter().map(|&engine| {
            Test {
                path,
                engine,
                body: registration.body,
                is_end_to_end: registration.is_end_to_end,
                scenarios: registration
                    .scenarios
                    .iter()
                    .flat_map(|list| list())
                    .collect(),
            }
        }));
    }
    tests.sort_by_key(|test| test.name(None));
    if let Some(exit_code) = child::run_if_child(&tests) {
        return exit_code;
    }

    let selection = Selection::from_arguments();
    // The first scenario of a test runs them all, so it starts early. The others only wait for
    // their verdicts, so they come last, where they keep no thread from other work.
    let mut first_scenarios = Vec::new();
    let mut single_tests = Vec::new();
    let mut other_scenarios = Vec::new();
    let mut unselected = Vec::new();
    for test in tests {
        if test.scenarios.is_empty() {
            let name = test.name(None);
            if selection.contains(&name) {
                single_tests.push(trial(name, move || child::run(&test, &[]).verdict));
            } else {
                unselected.push(name);
            }
            continue;
        }
        let is_selected = |scenario: &String| selection.contains(&test.name(Some(scenario)));
        let (selected, others): (Vec<_>, _) = test.scenarios.iter().cloned().partition(is_selected);
        unselected.extend(others.iter().map(|scenario| test.name(Some(scenario))));
        let mut trials = scenario_trials(test, selected).into_iter();
        first_scenarios.extend(trials.next());
        other_scenarios.extend(trials);
    }

    let trials = [first_scenarios, single_tests, other_scenarios];
    selection.run(trials.into_iter().flatten().collect(), unselected)
}

/// The command line. libtest-mimic takes one filter, where the built-in harness takes many.
struct Selection {
    arguments: Arguments,
    filters: Vec<String>,
}

impl Selection {
    fn from_arguments() -> Self {
        let command = Arguments::command().mut_arg("filter", |arg| arg.action(ArgAction::Append));
        let matches = command.get_matches();
        let mut arguments = Arguments::from_arg_matches(&matches).unwrap();
        if let Ok(threads) = env::var("RUST_TEST_THREADS") {
            let threads = threads.parse().expect("RUST_TEST_THREADS is a number");
            arguments.test_threads.get_or_insert(threads);
        }
        let filters = matches.get_many("filter").into_iter().flatten();
        Self {
            arguments,
            filters: filters.cloned().collect(),
        }
    }

    fn contains(&self, name: &str) -> bool {
        let matches = |filter: &String| {
            name == filter || (!self.arguments.exact && name.contains(filter.as_str()))
        };
        (self.filters.is_empty() || self.filters.iter().any(matches))
            && !self.arguments.skip.iter().any(matches)
    }

    /// Runs `trials`, and has the summary count `unselected` as filtered out.
    fn run(self, mut trials: Vec<Trial>, unselected: Vec<String>) -> ExitCode {
        let never_run = |name| Trial::test(name, || unreachable!("it is filtered out"));
        trials.extend(unselected.iter().map(never_run));
        let arguments = Arguments {
            filter: None,
            exact: true,
            skip: unselected,
            ..self.arguments
        };
        let conclusion = libtest_mimic::run(&arguments, trials);
        for (reason, count) in &*SKIPS.lock().unwrap() {
            eprintln!("SKIPPED {count}, counted as ignored: {reason}");
        }
        conclusion.exit_code()
    }
}

/// How many tests were skipped for each reason.
static SKIPS: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// Makes a trial of each selected scenario. They share one run of the test.
fn scenario_trials(test: Test, selected: Vec<String>) -> Vec<Trial> {
    let names: Vec<_> = selected.iter().map(|it| test.name(Some(it))).collect();
    let verdicts = Arc::new(LazyLock::new(move || scenarios::run(&test, &selected)));
    let to_trial = |(index, name): (usize, String)| {
        let verdicts = verdicts.clone();
        trial(name, move || verdicts[index].clone())
    };
    names.into_iter().enumerate().map(to_trial).collect()
}

fn trial(name: String, run: impl FnOnce() -> Verdict + Send + 'static) -> Trial {
    Trial::ignorable_test(name, || match run() {
        Verdict::Passed => Ok(Completion::Completed),
        Verdict::Failed(report) => Err(Failed::from(report)),
        Verdict::Skipped(reason) if env::var("CI").as_deref() == Ok("true") => {
            Err(format!("CI may not skip a test that {reason}").into())
        }
        Verdict::Skipped(reason) => {
            *SKIPS.lock().unwrap().entry(reason.clone()).or_default() += 1;
            Ok(Completion::ignored_with(reason))
        }
    })
}
