//! A load generator and comparison harness for L4 proxies. The manual is `docs/bench.md`.

mod compare;
mod endpoint;
mod host;
mod load;
mod netns;
mod payload;
mod report;
mod serve;
mod soak;
mod sys;
mod tls;
mod units;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Load-test any TCP or UDP proxy, or compare several side by side
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Be the TCP and UDP backend behind the proxy under test
    Serve(serve::Args),
    /// Send verified traffic through a proxy to `serve`, and measure it
    Load(load::Args),
    /// Start Ringway, HAProxy, nginx or any other proxy on one core, and compare them
    Compare(compare::Args),
    /// Send verified traffic through Ringway while faults strike, and watch for leaks
    Soak(soak::Args),
    /// Render stored JSON results again
    Report(report::Args),
}

/// A mistake in the arguments that only shows once they are read together. Exits with status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Usage(String);

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => serve::command(args),
        Command::Load(args) => load::command(args),
        Command::Compare(args) => compare::command(args),
        Command::Soak(args) => soak::command(args),
        Command::Report(args) => report::command(args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if error.is::<Usage>() { 2 } else { 1 })
        }
    }
}
