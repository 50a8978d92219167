//! The `ringway` binary: the control plane and its commands. ARCHITECTURE.md has the layers.

#![cfg_attr(fuzzing, no_main)]

mod admin;
mod announce;
mod backend;
mod choices;
mod cli;
mod dnat_counts;
mod dns;
mod error;
mod fds;
#[cfg(fuzzing)]
#[path = "../../fuzz/control.rs"]
mod fuzz;
mod handover;
mod health;
mod http;
mod lifecycle;
mod log;
mod modes;
mod protocol;
mod reconcile;
mod report;
mod roles;
mod run;
mod state;
mod state_file;
mod task;
mod views;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::CommandFactory;
use ringway_config::load::Sources;

use crate::cli::args::{Cli, Command, RunArgs, Weight};
use crate::cli::{cleanup, client, demo, doctor, drain, import, man, top};
use crate::error::CommandError;
use crate::protocol::admin::{AdminRequest, Request};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn main() -> ExitCode {
    if let Some(code) = announce::watchdog::run_if_called() {
        return code;
    }
    let result = execute(Cli::read().command);
    match &result {
        Ok(()) => {}
        Err(CommandError::Runtime(cause)) => log::fatal(&[cause]),
        Err(CommandError::Usage(mistakes)) => log::fatal(&Vec::from_iter(mistakes.lines())),
    }
    health::kill_commands();
    log::flush();
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(CommandError::Runtime(_)) => ExitCode::from(1),
        Err(CommandError::Usage(_)) => ExitCode::from(2),
    }
}

fn execute(command: Command) -> Result<(), CommandError> {
    let output = match command {
        Command::Run(args) => {
            let takeover = args.takeover;
            return run::run(args.into(), takeover, |_| ());
        }
        Command::Demo(settings) => return demo::run(settings.0),
        Command::Check(args) => check(args)?,
        Command::Status { json, process } => client::status(&process.into(), json)?,
        Command::Connections {
            json,
            query,
            process,
        } => client::connections(&process.into(), query, json)?,
        Command::Top {
            json,
            query,
            process,
        } => top::show(&process.into(), &query, json)?,
        Command::Kill { filter, process } => {
            client::command(&process.into(), &AdminRequest::Kill(filter))?
        }
        Command::Reload {
            dry_run: false,
            process,
        } => client::change(&process.into(), Request::Reload)?,
        Command::Reload { process, .. } => client::change(&process.into(), Request::DryRun)?,
        Command::ReopenLogs(process) => client::change(&process.into(), Request::ReopenLogs)?,
        Command::Upgrade(process) => client::change(&process.into(), Request::Upgrade)?,
        Command::Drain { target, wait } => drain::drain(target, &wait)?,
        Command::Resume(target) => drain::resume(target)?,
        Command::Weight {
            pool,
            backend,
            weight: Weight(weight),
            process,
        } => client::change(
            &process.into(),
            Request::Weight {
                pool,
                backend,
                weight,
            },
        )?,
        Command::Import(source) => return import::run(source, print),
        Command::Backend(settings) => return backend::run(&settings.0),
        Command::Doctor => doctor::report(),
        Command::Cleanup {
            instance,
            offload_pins,
        } => cleanup::cleanup(instance.as_ref(), &offload_pins)?,
        Command::Man { folder } => return man::write(&folder),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "ringway", &mut script);
            String::from_utf8_lossy(&script).into_owned()
        }
    };
    print(&output)
}

fn print(output: &str) -> Result<(), CommandError> {
    match io::stdout().write_all(output.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written
            .map_err(|error| CommandError::Runtime(format!("cannot write to stdout: {error}"))),
    }
}

fn check(args: RunArgs) -> Result<String, CommandError> {
    let (takeover, sources) = (args.takeover, Sources::from(args));
    let (config, report) = sources.explain(&sources.read()?)?;
    let at_start = config.preflight()?;
    if takeover {
        config.takeover_socket()?;
    }
    for warning in [&config.warnings, &config.startup_warnings, &at_start]
        .into_iter()
        .flatten()
    {
        log::print_warning(&warning.to_string());
    }
    if let Some(warning) = reconcile::descriptor_warning(&config) {
        log::print_warning(&warning);
    }
    Ok(report)
}
