//! The messages of the admin socket. A client sends an [`AdminRequest`] as one line of JSON. It
//! gets a line with the [`ReplyStatus`], then the answer in JSON up to the end of the stream.
//!
//! During an upgrade a new binary talks to an old process, so these types may only grow.

use std::net::SocketAddr;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::RangedI64ValueParser;
use ipnet::IpNet;
use ringway_config::keys::{Origin, ScopedIp, Value, parse};
use ringway_config::text::cidr;
use serde::{Deserialize, Serialize};

use super::handover::Hello;
use crate::error::CommandError;

pub(crate) const MAX_LIMIT: u32 = 100_000;
pub(crate) const MAX_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AdminRequest {
    Status,
    Connections(ConnectionsQuery),
    Kill(Filter),
    /// Asks for the [`Load`] of some backends.
    Load {
        pool: String,
        backend: String,
    },
    Top(TopQuery),
    /// A successor asks to take over. The stream then carries the frames of a handover.
    Takeover(Hello),
    #[serde(untagged)]
    Change(Request),
}

pub(crate) type ReplyStatus = Result<(), CommandError>;

/// A request that the main thread carries out.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    Reload,
    /// This is no field of `Reload`, which an older process would ignore.
    DryRun,
    ReopenLogs,
    Upgrade,
    Drain {
        /// A pool and one of its backends; `None` for the whole process.
        backend: Option<(String, String)>,
        drained: bool,
    },
    Weight {
        pool: String,
        backend: String,
        /// `None` returns to the configured weight.
        weight: Option<u16>,
    },
}

#[derive(Deserialize, Serialize)]
pub(crate) struct CommandResult {
    pub(crate) message: String,
    /// Further lines, which follow the message.
    #[serde(default)]
    pub(crate) details: Vec<String>,
    pub(crate) warnings: Vec<String>,
}

/// What is left on backends that are draining.
#[derive(Deserialize, Serialize)]
pub(crate) struct Load {
    pub(crate) sessions: usize,
    /// Whether one of the backends takes new clients.
    pub(crate) is_resumed: bool,
}

#[derive(clap::Args, Clone, Default, Deserialize, PartialEq, Serialize)]
pub(crate) struct Filter {
    /// Only those of this listener
    #[arg(long, value_name = "NAME")]
    pub(crate) listener: Option<String>,
    /// Only those to this pool
    #[arg(long, value_name = "NAME")]
    pub(crate) pool: Option<String>,
    /// Only those to this backend, by its name, address or DNS name
    #[arg(long, value_name = "NAME")]
    pub(crate) backend: Option<String>,
    /// Only those from this address or network
    #[arg(long, value_name = "IP|CIDR")]
    pub(crate) client: Option<Clients>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(into = "String", try_from = "String")]
pub(crate) enum Clients {
    Address(ScopedIp),
    Network(IpNet),
}

#[derive(clap::Args, Deserialize, Serialize)]
pub(crate) struct ConnectionsQuery {
    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) filter: Filter,
    /// The most to list
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = limit())]
    pub(crate) limit: u32,
}

#[derive(clap::Args, Clone, Deserialize, Serialize)]
pub(crate) struct TopQuery {
    #[command(flatten)]
    #[serde(flatten)]
    pub(crate) filter: Filter,
    /// What the lists are sorted by
    #[arg(long, value_name = "COLUMN", value_enum, default_value_t = SortBy::Bytes)]
    pub(crate) sort: SortBy,
    /// How long each measurement takes
    #[arg(long, value_name = "DURATION", default_value = "1s", value_parser = duration(Duration::from_millis(100), MAX_INTERVAL))]
    pub(crate) interval: Duration,
    /// The most clients, and the most backends, to list
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = limit())]
    pub(crate) limit: u32,
}

#[derive(clap::ValueEnum, Clone, Copy, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum SortBy {
    Bytes,
    New,
    Open,
}

impl CommandResult {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self {
            message: message.into(),
            details: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

impl Clients {
    pub(crate) fn contains(self, client: SocketAddr) -> bool {
        match self {
            Self::Address(ip) => ip.matches(client),
            Self::Network(network) => network.contains(&client.ip().to_canonical()),
        }
    }
}

impl FromStr for Clients {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if !text.contains('/') {
            return text.parse().map(Self::Address).map_err(|it| it.to_string());
        }
        let network = cidr(text).map(Self::Network);
        network.ok_or_else(|| "is not a network such as 203.0.113.0/24".to_owned())
    }
}

impl TryFrom<String> for Clients {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Clients> for String {
    fn from(clients: Clients) -> Self {
        match clients {
            Clients::Address(ip) => ip.to_string(),
            Clients::Network(network) => network.to_string(),
        }
    }
}

/// Parses a flag's duration as that of a key.
pub(crate) fn duration(
    min: Duration,
    max: Duration,
) -> impl Clone + Fn(&str) -> Result<Duration, String> {
    move |text| {
        let parsed = parse::between(min, max)(&Value::new(text, Origin::Default));
        parsed.map_err(|error| error.to_string())
    }
}

fn limit() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=i64::from(MAX_LIMIT))
}
