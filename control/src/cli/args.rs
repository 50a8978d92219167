//! The command line. The flags of settings, listeners and pools come from their keys.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::ValueHint;
use clap::error::{ContextKind, ContextValue};
use clap::{
    Arg, ArgAction, ArgGroup, ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand,
};
use ringway_config::keys::{Data, Error, Key, Origin, Section, Table, Value, parse_argument};
use ringway_config::load::kube_proxy::{ALIASES, UNUSED_FLAGS, UNUSED_SWITCHES};
use ringway_config::load::{Document, Overrides, Sources};
use ringway_config::schema::{BackendSettings, Listener, Pool, Settings};
use ringway_config::text::suggest;
use ringway_host::Instance;

use crate::protocol::admin::{ConnectionsQuery, Filter, TopQuery, duration};

const RUN_NOTES: &str = "\
A flag beats a variable, which beats the file, which beats the default. Each flag has a variable
(--drain-timeout, RINGWAY_DRAIN_TIMEOUT) and a key in the file (drain_timeout).

With both --listen and --to, the listener and pool flags describe a listener named `default`.
Otherwise they override their key in every listener or pool of the file; with --kubernetes, they
are the defaults of every Service.

Examples:
  ringway run --listen tcp://:8080 --to 10.0.0.1:80,10.0.0.2:80
  ringway run --config ringway.toml
  ringway run --kubernetes node --kubeconfig kubeconfig.yaml";

const BACKEND_NOTES: &str = "\
Each flag has a variable (--allow-peers, RINGWAY_ALLOW_PEERS). Of any two backends, one must name
the other in --peers, and that other must name or allow the first.

Example:
  ringway backend --vip 192.0.2.10 --peers 10.0.1.1,10.0.1.2,10.0.1.3 --allow-peers 10.0.1.0/24";

#[derive(Parser)]
#[command(
    name = "ringway",
    version,
    about,
    args_override_self = true,
    max_term_width = 120
)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
}

impl Cli {
    /// Parses the command line. Exits on `--help` and on bad usage.
    pub(crate) fn read() -> Self {
        let mut cli = Self::try_parse().unwrap_or_else(|mut error| {
            // clap's own suggestions miss two swapped letters in a short word.
            if let Some(word) = error.get(ContextKind::InvalidSubcommand) {
                let command = Self::command();
                let names = command.get_subcommands().map(clap::Command::get_name);
                let tip = suggest(&word.to_string(), names).into();
                error.remove(ContextKind::SuggestedSubcommand);
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
            }
            error.exit()
        });
        match &mut cli.command {
            Command::Run(args) | Command::Check(args) => args.repeated_flags = repeated_flags(),
            _ => {
                for warning in repeated_flags() {
                    crate::log::print_warning(&warning.to_string());
                }
            }
        }
        cli
    }
}

/// Returns a warning for each flag that takes one value and was given more than once. It quotes no
/// value, since a health check may hold a password.
fn repeated_flags() -> Vec<Error> {
    let takes_one = |arg: &Arg| !arg.is_positional() && matches!(arg.get_action(), ArgAction::Set);
    let command = Cli::command();
    let keep_all = |arg: Arg| {
        if takes_one(&arg) {
            arg.action(ArgAction::Append)
        } else {
            arg
        }
    };
    let keeping_all = command
        .clone()
        .mut_subcommands(|sub| sub.mut_args(keep_all));
    let matches = keeping_all.try_get_matches().unwrap_or_default();
    let Some((name, matches)) = matches.subcommand() else {
        return Vec::new();
    };
    let args = command
        .find_subcommand(name)
        .into_iter()
        .flat_map(clap::Command::get_arguments);
    let warning = |arg: &Arg| {
        let values: Vec<_> = matches.get_raw(arg.get_id().as_str())?.collect();
        let origin = Origin::Flag(format!("--{}", arg.get_long()?).into());
        let way_out = match arg.get_id().as_str() {
            "config" => "files are not merged, so join them into one",
            _ => "keep one",
        };
        let cause = format!(
            "is given {} times, and only the last counts; {way_out}",
            values.len()
        );
        let differ = values.iter().any(|value| *value != values[0]);
        differ.then(|| Error::new(&origin, cause))
    };
    args.filter(|arg| takes_one(arg))
        .filter_map(warning)
        .collect()
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Forward traffic until SIGTERM; SIGHUP reloads
    #[command(after_help = RUN_NOTES)]
    Run(RunArgs),
    /// Check run's arguments and print each effective value with its origin; binds nothing
    #[command(after_help = RUN_NOTES)]
    Check(RunArgs),
    /// Run with built-in backends and traffic, on loopback only
    Demo(Flags<Settings>),
    /// Show the listeners and backends of the running process
    Status {
        /// Print JSON in place of tables
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        process: Process,
    },
    /// List its live connections and UDP flows
    Connections {
        /// Print JSON in place of a table
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        query: ConnectionsQuery,
        #[command(flatten)]
        process: Process,
    },
    /// Show its busiest clients and backends, live; outside a terminal, once
    Top {
        /// Print one measurement as JSON
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        query: TopQuery,
        #[command(flatten)]
        process: Process,
    },
    /// Reset the connections and end the UDP flows that match every filter; give at least one
    #[command(group(ArgGroup::new("filters").args(["listener", "pool", "backend", "client"]).required(true).multiple(true)))]
    Kill {
        #[command(flatten)]
        filter: Filter,
        #[command(flatten)]
        process: Process,
    },
    /// Have it read its file again, and wait for the result
    Reload {
        /// Only say what would change, and which connections would be cut
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        process: Process,
    },
    /// Have it open its log files again, after rotation; SIGUSR1 does the same
    ReopenLogs(Process),
    /// Have it start its binary anew with --takeover, and wait for the result
    Upgrade(Process),
    /// Send no new clients to a backend; with no backend named, fail /healthz and serve on
    Drain {
        #[command(flatten)]
        target: DrainArgs,
        #[command(flatten)]
        wait: WaitArgs,
    },
    /// Undo a drain
    Resume(DrainArgs),
    /// Give a backend another weight, until it is reset
    Weight {
        /// The pool; that of a listener with `to` bears the listener's name
        pool: String,
        /// The backend's name or address
        backend: String,
        /// 0 to 65535, or `reset` for the configured weight
        #[arg(value_name = "N|reset", value_parser = weight, allow_negative_numbers = true)]
        weight: Weight,
        #[command(flatten)]
        process: Process,
    },
    /// Translate another program's configuration: TOML to stdout, and what differs to stderr
    #[command(subcommand)]
    Import(super::import::Source),
    /// Make this host a backend of direct return that keeps its connections when the pool changes
    #[command(after_help = BACKEND_NOTES)]
    Backend(Flags<BackendSettings>),
    /// Look for what on this host would get in the way, and say how to fix it; changes nothing
    Doctor,
    /// Remove the nftables tables, routing rules, routes, devices and BPF programs that a killed Ringway left
    Cleanup {
        /// Only those of this instance, in place of all that are not running
        #[arg(long, value_name = "NAME", value_parser = |name: &str| Instance::new(name).ok_or(Instance::FORM))]
        instance: Option<Instance>,
        /// The folder in which offload's maps are pinned
        #[arg(long, value_name = "PATH", default_value = ringway_offload::DEFAULT_ROOT)]
        offload_pins: PathBuf,
    },
    /// Print a completion script
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    Man {
        #[arg(value_hint = ValueHint::DirPath)]
        folder: PathBuf,
    },
}

#[derive(Args)]
pub(crate) struct RunArgs {
    /// The TOML file to read [env: RINGWAY_CONFIG]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Take the ports and live connections of the process on --admin-socket, if there is one
    #[arg(long)]
    pub(crate) takeover: bool,
    #[command(flatten, next_help_heading = "Listener")]
    listener: Flags<Listener>,
    #[command(flatten, next_help_heading = "Pool")]
    pool: Flags<Pool>,
    #[command(flatten, next_help_heading = "Settings")]
    settings: Flags<Settings>,
    #[command(flatten)]
    kube_proxy: KubeProxyFlags,
    #[arg(skip)]
    repeated_flags: Vec<Error>,
}

impl From<RunArgs> for Sources {
    fn from(args: RunArgs) -> Self {
        let overrides = Overrides {
            settings: args.settings.0,
            listener: args.listener.0,
            pool: args.pool.0,
            kube_proxy_flags: args.kube_proxy.0,
            repeated_flags: args.repeated_flags,
        };
        Self {
            overrides,
            document: document(args.config),
        }
    }
}

/// How to find the running process.
#[derive(Args)]
pub(crate) struct Process {
    /// Its admin socket, if not the default [env: RINGWAY_ADMIN_SOCKET]
    #[arg(long, value_name = "PATH", value_hint = ValueHint::FilePath)]
    admin_socket: Option<String>,
    /// A file to take `admin_socket` from [env: RINGWAY_CONFIG]
    #[arg(long, short, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl From<Process> for Sources {
    fn from(process: Process) -> Self {
        let mut overrides = Overrides::default();
        let key = Settings::KEYS.iter().find(|key| key.name == "admin_socket");
        if let Some(value) = key.and_then(|key| flag_or_variable(key, process.admin_socket.iter()))
        {
            overrides.settings.set("admin_socket", value);
        }
        Self {
            overrides,
            document: document(process.config),
        }
    }
}

#[derive(Args)]
pub(crate) struct DrainArgs {
    /// The pool; that of a listener with `to` bears the listener's name
    #[arg(requires = "backend")]
    pub(crate) pool: Option<String>,
    /// The backend's name or address
    pub(crate) backend: Option<String>,
    #[command(flatten)]
    pub(crate) process: Process,
}

#[derive(Args)]
pub(crate) struct WaitArgs {
    /// Show progress, and return once the backend has no connection or flow
    #[arg(long, requires = "backend")]
    pub(crate) wait: bool,
    /// Fail if the backend is not empty after this long
    #[arg(long, value_name = "DURATION", requires = "wait", value_parser = duration(Duration::ZERO, Duration::MAX))]
    pub(crate) timeout: Option<Duration>,
    /// At the timeout, reset what is left in place of failing
    #[arg(long, requires = "timeout")]
    pub(crate) close: bool,
}

/// A weight, or `None` for the configured one.
#[derive(Clone)]
pub(crate) struct Weight(pub(crate) Option<u16>);

fn weight(text: &str) -> Result<Weight, &'static str> {
    let number = (!text.eq_ignore_ascii_case("reset")).then(|| text.parse());
    let weight = number.transpose().map(Weight);
    weight.or(Err("write a whole number from 0 to 65535, or `reset`"))
}

/// The keys of `S` that were given as flags or variables.
pub(crate) struct Flags<S>(pub(crate) Table, std::marker::PhantomData<S>);

impl<S: Section> Args for Flags<S> {
    fn augment_args(command: clap::Command) -> clap::Command {
        command.args(S::KEYS.iter().filter_map(flag))
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl<S: Section> FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut table = Table::default();
        for key in S::KEYS.iter().filter(|key| key.placeholder.is_some()) {
            let flags = matches.get_many(key.name).into_iter().flatten();
            if let Some(value) = flag_or_variable(key, flags) {
                table.set(key.name, value);
            }
        }
        Ok(Self(table, std::marker::PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// The kube-proxy flags that were given and have no effect in Ringway.
struct KubeProxyFlags(Vec<&'static str>);

impl Args for KubeProxyFlags {
    fn augment_args(command: clap::Command) -> clap::Command {
        let hidden = |name| {
            Arg::new(name)
                .long(name)
                .hide(true)
                .allow_negative_numbers(true)
        };
        let flags = UNUSED_FLAGS.map(|name| hidden(name).short((name == "v").then_some('v')));
        let switches =
            UNUSED_SWITCHES.map(|name| hidden(name).num_args(0..=1).require_equals(true));
        command.args(flags).args(switches)
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for KubeProxyFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let names = UNUSED_FLAGS.into_iter().chain(UNUSED_SWITCHES);
        Ok(Self(
            names.filter(|name| matches.contains_id(name)).collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

/// Builds the flag of a key, if it has one.
fn flag(key: &Key) -> Option<Arg> {
    let placeholder = key.placeholder?;
    let default = key.default.filter(|text| !text.is_empty());
    let default = default
        .map(|text| format!(" [default: {text}]"))
        .unwrap_or_default();
    let aliases = ALIASES.iter().filter(|&&(_, of)| of == key.name);
    let arg = Arg::new(key.name)
        .long(key.flag())
        .visible_aliases(aliases.map(|&(alias, _)| alias))
        .value_name(placeholder.trim_end_matches('.'))
        .allow_negative_numbers(true)
        .help(format!("{}{default}", key.help.trim()));
    Some(match placeholder {
        "BOOL" => arg.num_args(0..=1).default_missing_value("true"),
        "PATH" => arg.value_hint(ValueHint::FilePath),
        _ if placeholder.ends_with("...") => arg.action(ArgAction::Append),
        _ => arg,
    })
}

/// The value of a key's flags, or else of its variable. An empty variable counts as unset.
fn flag_or_variable<'a>(key: &Key, flags: impl Iterator<Item = &'a String>) -> Option<Value> {
    let origin = Origin::Flag(format!("--{}", key.flag()).into());
    let mut values: Vec<Value> = flags
        .map(|text| parse_argument(text, origin.clone()))
        .collect();
    if values.len() > 1 {
        return Some(Value::of(Data::List(values), origin));
    }
    values.pop().or_else(|| {
        let text = std::env::var_os(key.variable()).filter(|text| !text.is_empty())?;
        let origin = Origin::Variable(key.variable().into());
        Some(match text.to_str() {
            Some(text) => parse_argument(text, origin),
            None => Value::of(Data::Broken("is not UTF-8".into()), origin),
        })
    })
}

/// The configuration file that `--config` or else `RINGWAY_CONFIG` names.
fn document(flag: Option<PathBuf>) -> Document {
    let variable = || std::env::var_os("RINGWAY_CONFIG").filter(|path| !path.is_empty());
    flag.or_else(|| variable().map(PathBuf::from))
        .map_or(Document::None, Document::File)
}
