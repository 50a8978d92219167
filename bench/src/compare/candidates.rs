//! Chooses the proxies that take part in a comparison.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::proxy::{Candidate, Custom, Dnat, Haproxy, Nginx, Proxy, Ringway};
use super::workload::Spec;
use crate::Usage;
use crate::host::{find, given_or_find};

#[derive(clap::Args)]
#[group(id = "candidates")]
#[command(next_help_heading = "Proxies")]
pub(super) struct Args {
    /// The proxies to compare, besides any --command: any of ringway-io_uring, ringway-epoll,
    /// ringway-offload (with --veth), haproxy and nginx, separated by commas; or none [default: all
    /// that are installed]
    #[arg(
        long,
        value_name = "NAMES",
        value_delimiter = ',',
        hide_possible_values = true
    )]
    #[arg(value_parser = [RINGWAY_IO_URING, RINGWAY_EPOLL, RINGWAY_OFFLOAD, HAPROXY, NGINX, NONE])]
    proxies: Vec<String>,
    /// Another proxy, which must stay in the foreground. Repeats
    ///
    /// Placeholders: {listen} and {backend} (ADDRESS:PORT), {listen_port}, {backend_port},
    /// {protocol} (tcp or udp; without it, UDP workloads are left out), {listen_ports} (PORT or
    /// FIRST-LAST; without it, scale-listeners is left out), or {ringway_config} in place of
    /// them all. No shell is involved: set variables with `env`.
    #[arg(long, value_name = "NAME=COMMAND")]
    command: Vec<Custom>,
    /// Compare Ringway's direct return with nftables DNAT, between network namespaces; needs root
    #[arg(long, conflicts_with_all = ["proxies", "command", "try_settings", "haproxy", "nginx", "generator_cpus", "veth"])]
    pub(super) direct_return: bool,
    /// Take ratios against this proxy [default: the better of HAProxy and nginx, else the first]
    #[arg(long, value_name = "NAME")]
    baseline: Option<String>,
    /// Run HAProxy and nginx once for each of their candidate settings, to find the best here
    #[arg(long)]
    try_settings: bool,
    /// Ringway's binary [default: beside this one, else on PATH]
    #[arg(long, value_name = "PATH")]
    ringway: Option<PathBuf>,
    /// HAProxy's binary. Repeats, and each is then named for its version [default: on PATH]
    #[arg(long, value_name = "PATH")]
    haproxy: Vec<PathBuf>,
    /// nginx's binary [default: on PATH]
    #[arg(long, value_name = "PATH")]
    nginx: Option<PathBuf>,
}

pub(super) struct Candidates {
    proxies: Vec<(String, Box<dyn Proxy>)>,
    try_settings: bool,
    pub(super) baseline: Option<String>,
    pub(super) versions: BTreeMap<String, String>,
}

impl Candidates {
    /// Finds the proxies. A missing one is an error if it was asked for, and otherwise a warning.
    pub(super) fn new(args: &Args, on_veth: bool, warnings: &mut Vec<String>) -> Result<Self> {
        let mut proxies = Vec::new();
        let mut built_in = vec![
            (RINGWAY_IO_URING, "ringway", args.ringway.as_ref()),
            (RINGWAY_EPOLL, "ringway", args.ringway.as_ref()),
        ];
        // Offload puts its programs on every device, so it must not run in the host's namespace.
        if on_veth {
            built_in.push((RINGWAY_OFFLOAD, "ringway", args.ringway.as_ref()));
        } else if args.proxies.iter().any(|name| name == RINGWAY_OFFLOAD) {
            bail!(Usage(format!("{RINGWAY_OFFLOAD} runs only with --veth")));
        }
        built_in.push((HAPROXY, HAPROXY, args.haproxy.first()));
        let more_haproxys = args.haproxy.iter().skip(1);
        built_in.extend(more_haproxys.map(|path| (HAPROXY, HAPROXY, Some(path))));
        built_in.push((NGINX, NGINX, args.nginx.as_ref()));
        if args.direct_return {
            proxies = direct_return(args).map_err(|error| Usage(format!("{error:#}")))?;
        }
        for (name, program, path) in built_in.into_iter().filter(|_| !args.direct_return) {
            let wanted = |named: &String| named.starts_with(program);
            if path.is_some() && !args.proxies.is_empty() && !args.proxies.iter().any(wanted) {
                bail!(Usage(format!(
                    "--{program} is given, but --proxies leaves it out"
                )));
            }
            let named = args.proxies.iter().any(|named| named == name);
            if !named && !args.proxies.is_empty() {
                continue;
            }
            let binary = given_or_find(path.map(PathBuf::as_path), program);
            match binary.and_then(|binary| open(name, binary, args)) {
                Ok(proxy) => proxies.push(proxy),
                Err(error) if named || path.is_some() => bail!(Usage(format!("{error:#}"))),
                Err(error) => warnings.push(format!("{name} was left out: {error:#}")),
            }
        }
        for custom in &args.command {
            proxies.push((custom.name.clone(), Box::new(custom.clone())));
        }
        let mut names = BTreeSet::new();
        if let Some((name, _)) = proxies.iter().find(|(name, _)| !names.insert(name)) {
            bail!(Usage(format!("two proxies are named {name}")));
        }
        if proxies.is_empty() {
            bail!(Usage(
                "there is no proxy to run; install one, or give a --command".into()
            ));
        }
        if let Some(baseline) = &args.baseline
            && !proxies.iter().any(|(name, _)| name == baseline)
        {
            bail!(Usage(format!(
                "the baseline {baseline} is not among the proxies"
            )));
        }
        let versions = proxies
            .iter()
            .filter_map(|(name, proxy)| Some((name.clone(), proxy.version()?.into())));
        Ok(Self {
            versions: versions.collect(),
            proxies,
            try_settings: args.try_settings,
            baseline: args.baseline.clone(),
        })
    }

    /// Lists the candidates that can run the workload. A proxy's best known tuning gets its plain
    /// name.
    pub(super) fn for_workload(&self, spec: &Spec) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for (name, proxy) in &self.proxies {
            let tried = if self.try_settings { usize::MAX } else { 1 };
            let tunings = proxy.tunings(&spec.case).into_iter().take(tried);
            for (rank, tuning) in tunings.enumerate() {
                let name = match rank {
                    0 => name.clone(),
                    _ => format!("{name}/{}", tuning.name),
                };
                let proxy = &**proxy;
                candidates.push(Candidate {
                    name,
                    proxy,
                    tuning,
                });
            }
        }
        candidates
    }
}

const RINGWAY_IO_URING: &str = "ringway-io_uring";
const RINGWAY_EPOLL: &str = "ringway-epoll";
const RINGWAY_OFFLOAD: &str = "ringway-offload";
const HAPROXY: &str = "haproxy";
const NGINX: &str = "nginx";
const NONE: &str = "none";

/// Returns a built-in proxy, and its name in the results.
fn open(name: &str, binary: PathBuf, args: &Args) -> Result<(String, Box<dyn Proxy>)> {
    let proxy: Box<dyn Proxy> = match name {
        RINGWAY_IO_URING => Box::new(Ringway::new(&binary, "io_uring")?),
        RINGWAY_EPOLL => Box::new(Ringway::new(&binary, "epoll")?),
        RINGWAY_OFFLOAD => Box::new(Ringway::offload(&binary)?),
        HAPROXY if args.haproxy.len() > 1 => {
            let haproxy = Haproxy::new(&binary)?;
            return Ok((format!("{name}-{}", haproxy.release()), Box::new(haproxy)));
        }
        HAPROXY => Box::new(Haproxy::new(&binary)?),
        _ => Box::new(Nginx::new(&binary)?),
    };
    Ok((name.into(), proxy))
}

fn direct_return(args: &Args) -> Result<Vec<(String, Box<dyn Proxy>)>> {
    let ringway = given_or_find(args.ringway.as_deref(), "ringway")?;
    let nft = find("nft", "nftables")?;
    Ok(vec![
        (
            "ringway-fast-path".into(),
            Box::new(Ringway::direct_return(&ringway, true)?),
        ),
        (
            "ringway-tun".into(),
            Box::new(Ringway::direct_return(&ringway, false)?),
        ),
        ("nftables-dnat".into(), Box::new(Dnat::new(&nft)?)),
    ])
}
