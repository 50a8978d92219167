//! The `load` command.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;
use indicatif::{ProgressBar, ProgressStyle};
use rustls::pki_types::ServerName;

use super::{Observer, Plan, Thread};
use crate::endpoint::{Endpoint, Protocol};
use crate::payload::Hello;
use crate::report::format::{Body, Document, Kind, Load, Traffic};
use crate::report::{JsonArg, Outputs};
use crate::tls::Connector;
use crate::units::{self, parse_duration, parse_nonzero_duration, parse_size};
use crate::{Usage, host};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    workload: Workload,
}

pub(crate) fn command(args: Args) -> Result<()> {
    let (traffic, common) = args.workload.split();
    let protocol = traffic.kind.protocol();
    let mut targets = Vec::new();
    for target in &common.target {
        let Endpoint {
            addresses, text, ..
        } = target;
        if target.protocol.is_some_and(|named| named != protocol) {
            bail!(Usage(format!(
                "this workload sends {protocol}, but the target is {text}"
            )));
        }
        if addresses[0].ip().is_unspecified() || addresses[0].port() == 0 {
            bail!(Usage(format!("the target {text} needs a host and a port")));
        }
        targets.extend(addresses);
    }
    if targets.len() > traffic.connections {
        let count = targets.len();
        bail!(Usage(format!(
            "{count} target addresses need at least {count} connections or flows"
        )));
    }
    let tls = common.connector(protocol)?;
    let outputs = Outputs::new(common.json.json, None, None)?;
    let threads = traffic.connections.min(common.threads.into());
    host::reserve_descriptors(traffic.connections + 3 * threads)?;
    host::catch_interrupts()?;

    let plan = Plan {
        traffic: &traffic,
        targets: &targets,
        tls: tls.as_ref(),
        warmup: common.warmup,
        duration: common.duration,
        timeout: common.timeout.unwrap_or(traffic.kind.default_timeout()),
        threads: vec![Thread::default(); threads],
    };
    let names: Vec<_> = common.target.into_iter().map(|it| it.text).collect();
    let outcome = super::run(&plan, &mut Progress::new(&plan)?)
        .with_context(|| format!("cannot load {}", names.join(", ")))?;
    let errors = outcome.errors.total();
    outputs.write(&Document::new(
        host::describe(),
        Body::Load(Load {
            targets: names,
            threads,
            warnings: outcome.warnings(),
            traffic,
            outcome,
        }),
    ))?;
    ensure!(errors == 0, "{errors} operations failed");
    Ok(())
}

const MAX_MESSAGE: usize = 1 << 30;
const MAX_DATAGRAM: usize = 65_507;

#[derive(clap::Subcommand)]
enum Workload {
    /// Requests and their echoes on lasting TCP connections
    RoundTrip {
        /// Bytes in each request
        #[arg(long, default_value = "128", value_parser = parse_size::<1, MAX_MESSAGE>)]
        size: usize,
        /// Connections, each with one request in flight
        #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
        connections: u32,
        #[command(flatten)]
        rate: Rate,
        #[command(flatten)]
        common: Common,
    },
    /// A new TCP connection for each request
    Connect {
        /// Bytes in each request
        #[arg(long, default_value = "128", value_parser = parse_size::<{ Hello::LEN }, MAX_MESSAGE>)]
        size: usize,
        /// Connections open at once
        #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
        connections: u32,
        #[command(flatten)]
        rate: Rate,
        #[command(flatten)]
        common: Common,
    },
    /// Endless TCP streams from the backend
    Bulk {
        /// Streams
        #[arg(long, default_value_t = 4, value_parser = value_parser!(u32).range(1..))]
        connections: u32,
        #[command(flatten)]
        common: Common,
    },
    /// Datagrams and their echoes, one at a time or in bursts
    Udp {
        /// Bytes in each datagram
        #[arg(long, default_value = "128", value_parser = parse_size::<16, MAX_DATAGRAM>)]
        size: usize,
        /// Flows, each from its own port
        #[arg(long, default_value_t = 64, value_parser = value_parser!(u32).range(1..))]
        flows: u32,
        /// Datagrams that a flow sends before it waits for their echoes
        #[arg(long, default_value_t = 1, value_parser = value_parser!(u32).range(1..=64))]
        burst: u32,
        #[command(flatten)]
        rate: Rate,
        #[command(flatten)]
        common: Common,
    },
    /// TCP connections held in silence, and checked at the end
    Idle {
        /// Connections to hold
        #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
        connections: u32,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
struct Rate {
    /// Requests or datagrams a second over all connections [default: as fast as replies come]
    #[arg(long, value_parser = value_parser!(u64).range(1..=1_000_000_000))]
    rate: Option<u64>,
}

#[derive(clap::Args)]
struct Common {
    /// The proxy, as HOST:PORT or HOST:FIRST-LAST. Repeats; connections are spread over all
    #[arg(long, required = true, value_name = "ADDRESS")]
    target: Vec<Endpoint>,
    /// How long to measure
    #[arg(long, default_value = "10s", value_parser = parse_nonzero_duration)]
    duration: Duration,
    /// How long to run unmeasured, once every connection is up
    #[arg(long, default_value = "500ms", value_parser = parse_duration)]
    warmup: Duration,
    /// How long to wait for a reply [default: 5s, or 250ms for UDP]
    #[arg(long, value_parser = parse_nonzero_duration)]
    timeout: Option<Duration>,
    /// Event loops to run
    #[arg(long, default_value_t = 1, value_parser = value_parser!(u16).range(1..=1024))]
    threads: u16,
    /// Speak TLS to a proxy that terminates it. The certificate is not checked, and no session is
    /// resumed
    #[arg(long)]
    tls: bool,
    /// The name to ask for with --tls [default: the first target's host, unless that is an address]
    #[arg(long, requires = "tls", value_name = "NAME")]
    server_name: Option<String>,
    #[command(flatten)]
    json: JsonArg,
}

impl Common {
    fn connector(&self, protocol: Protocol) -> Result<Option<Connector>> {
        if !self.tls {
            return Ok(None);
        }
        ensure!(
            protocol == Protocol::Tcp,
            Usage("--tls needs a TCP workload".into())
        );
        let Endpoint {
            host, addresses, ..
        } = &self.target[0];
        let name = match &self.server_name {
            Some(name) => ServerName::try_from(name.clone())
                .map_err(|_| Usage(format!("--server-name {name} is not a DNS name")))?,
            None => ServerName::try_from(host.clone()).unwrap_or(addresses[0].ip().into()),
        };
        Ok(Some(Connector::new(name)))
    }
}

impl Workload {
    fn split(self) -> (Traffic, Common) {
        let (kind, count, size, burst, rate, common) = match self {
            Self::RoundTrip {
                size,
                connections,
                rate,
                common,
            } => (Kind::RoundTrip, connections, size, 1, rate.rate, common),
            Self::Connect {
                size,
                connections,
                rate,
                common,
            } => (Kind::Connect, connections, size, 1, rate.rate, common),
            Self::Bulk {
                connections,
                common,
            } => (Kind::Bulk, connections, 0, 1, None, common),
            Self::Udp {
                size,
                flows,
                burst,
                rate,
                common,
            } => (Kind::Udp, flows, size, burst, rate.rate, common),
            Self::Idle {
                connections,
                common,
            } => (Kind::Idle, connections, 128, 1, None, common),
        };
        let traffic = Traffic {
            kind,
            connections: count as usize,
            size,
            burst: burst as usize,
            rate,
            tls: common.tls,
        };
        (traffic, common)
    }
}

/// A bar on stderr, drawn only if that is a terminal.
struct Progress {
    bar: ProgressBar,
    kind: Kind,
}

impl Progress {
    fn new(plan: &Plan<'_>) -> Result<Self> {
        let bar = ProgressBar::new(plan.duration.as_millis() as u64)
            .with_style(ProgressStyle::with_template(
                "{bar:30} {percent:>3}% {msg}",
            )?)
            .with_finish(indicatif::ProgressFinish::AndClear);
        bar.set_message("connecting");
        Ok(Self {
            bar,
            kind: plan.traffic.kind,
        })
    }
}

impl Observer for Progress {
    fn connected(&mut self) {
        self.bar.set_message("warming up");
    }

    fn progress(&mut self, elapsed: Duration, operations: u64, bytes: u64) {
        let seconds = elapsed.as_secs_f64();
        self.bar.set_position(elapsed.as_millis() as u64);
        self.bar.set_message(match self.kind {
            Kind::Idle => "holding".into(),
            Kind::Bulk => format!("{}/s", units::bytes(bytes as f64 / seconds)),
            kind => format!(
                "{} {}/s",
                units::count(operations as f64 / seconds),
                kind.unit()
            ),
        });
    }
}
