//! `ringway doctor`: reports what on this host would hinder Ringway, and how to fix it. It changes
//! nothing.

mod firewall;

use std::fmt::Write;
use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::text::printable;
use ringway_host::{Capability, TaggedObjects, sysctl};
use ringway_lb::{
    CloseReason, DataPlane, Engine, EngineChoice, Observer, Session, SmallBuffers, StartError,
    WorkerEvent,
};
use ringway_offload::{DEFAULT_ROOT, Programs};
use rustix::process::{Resource, getrlimit};

use crate::modes::offload::leftovers;

/// One line of the report.
struct Finding {
    topic: &'static str,
    fact: String,
    /// What to do about the fact. `None` if all is well.
    fix: Option<String>,
}

pub(crate) fn report() -> String {
    let mut findings = vec![
        io_uring(),
        descriptors(),
        ports(),
        udp_buffers(),
        rp_filter(),
    ];
    findings.extend(firewall::findings());
    findings.extend([conntrack(), capabilities(), kube_proxy(), offload()]);
    findings.extend(orphans());

    let mut out = String::new();
    for Finding { topic, fact, fix } in findings {
        let grade = if fix.is_some() { "warn" } else { "ok" };
        // The names of chains and devices can hold control characters.
        let fact = printable(&fact);
        let _ = writeln!(out, "{grade:<5}{topic:<14}{fact}");
        if let Some(fix) = fix {
            let _ = writeln!(out, "{:<19}fix: {fix}", "");
        }
    }
    out
}

impl Finding {
    fn new(topic: &'static str, fact: impl Into<String>) -> Self {
        Self {
            topic,
            fact: fact.into(),
            fix: None,
        }
    }

    fn fix(self, fix: impl Into<String>) -> Self {
        self.fix_if(true, fix)
    }

    fn fix_if(self, is_needed: bool, fix: impl Into<String>) -> Self {
        let fix = is_needed.then(|| fix.into());
        Self { fix, ..self }
    }
}

/// Tests io_uring by starting a worker, since only that uses every kernel feature that one needs.
fn io_uring() -> Finding {
    struct NullObserver;
    impl Observer for NullObserver {
        fn notice(&self, _: WorkerEvent) {}
        fn session_ended(&self, _: Session, _: CloseReason) {}
    }
    let ring = EngineChoice::Only(Engine::IoUring);
    match DataPlane::start(NonZeroUsize::MIN, ring, Arc::new(NullObserver)) {
        Ok(plane) => {
            plane.stop(Duration::from_secs(1));
            Finding::new("io_uring", "available")
        }
        Err(StartError::Ring(refusal)) => {
            let fact = format!("{}; Ringway would use epoll", refusal.describe());
            Finding::new("io_uring", fact).fix(refusal.advice())
        }
        Err(error @ StartError::Worker(_)) => Finding::new("io_uring", error.to_string())
            .fix("raise the limits on threads and descriptors (ulimit -u, ulimit -n)"),
    }
}

fn descriptors() -> Finding {
    let limit = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let fact = format!(
        "the hard limit of {limit} allows about {} connections",
        limit / 2
    );
    Finding::new("descriptors", fact).fix_if(
        limit < 65_536,
        "raise it: LimitNOFILE=1048576 under systemd, or --ulimit nofile=1048576 for a container",
    )
}

fn ports() -> Finding {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").unwrap_or_default();
    let mut ends = range
        .split_whitespace()
        .filter_map(|end| end.parse::<u32>().ok());
    let Some((first, last)) = ends.next().zip(ends.next()) else {
        return Finding::new("ports", "their range cannot be read").fix("mount /proc");
    };
    let count = (last + 1).saturating_sub(first);
    let fact = format!("{count} for the connections to each backend, and for all UDP flows");
    Finding::new("ports", fact).fix_if(
        count < 28_000,
        "sysctl -w net.ipv4.ip_local_port_range='32768 60999', or give the pool more `source_address`es",
    )
}

fn udp_buffers() -> Finding {
    match SmallBuffers::detect() {
        Some(small) => Finding::new("buffers", small.to_string()).fix(small.advice()),
        None => Finding::new("buffers", "UDP sockets get the buffers that we ask for"),
    }
}

fn rp_filter() -> Finding {
    let of = |device: &str| sysctl::read(&sysctl::ipv4_key(device, "rp_filter"));
    let entries = fs::read_dir("/proc/sys/net/ipv4/conf")
        .into_iter()
        .flatten()
        .flatten();
    let mut strict: Vec<String> = entries
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(|name| !["all", "default", "lo"].contains(&name.as_str()))
        // The kernel uses the higher of the device's value and that of `all`.
        .filter(|name| of(name).max(of("all")) == Some(1))
        .collect();
    strict.sort();
    if strict.is_empty() {
        return Finding::new("rp_filter", "packets may arrive on any device");
    }
    let fact = format!(
        "strict on {}, which drops what comes by an asymmetric path",
        abbreviate(&strict)
    );
    Finding::new("rp_filter", fact).fix("sysctl -w net.ipv4.conf.all.rp_filter=2")
}

fn conntrack() -> Finding {
    let read = |name| sysctl::read(&format!("net/netfilter/nf_conntrack_{name}"));
    match read("count").zip(read("max")) {
        Some((count, max)) => conntrack_fill(count, max),
        None => Finding::new("conntrack", "not loaded"),
    }
}

fn conntrack_fill(count: u64, max: u64) -> Finding {
    let fix = format!(
        "a full table drops new connections: set notrack = true, or sysctl -w net.netfilter.nf_conntrack_max={}",
        2 * max
    );
    Finding::new("conntrack", format!("{count} of {max} entries in use"))
        .fix_if(max > 0 && 4 * count >= 3 * max, fix)
}

fn capabilities() -> Finding {
    let needs = [
        (Capability::NetBindService, "ports below 1024"),
        (
            Capability::NetAdmin,
            "notrack, transparent and direct_return",
        ),
        (Capability::NetRaw, "direct_return"),
    ];
    let mut names = Vec::new();
    let mut uses = Vec::new();
    for (capability, purpose) in needs {
        if capability.require().is_err() {
            let name = format!("CAP_{}", capability.name());
            uses.push(format!("{name} (for {purpose})"));
            names.push(name);
        }
    }
    if names.is_empty() {
        return Finding::new("capabilities", "enough for every mode");
    }
    let fact = format!("this process lacks {}", uses.join(", "));
    Finding::new("capabilities", fact).fix(format!(
        "grant those that you need: AmbientCapabilities={} under systemd, or --cap-add for a container",
        names.join(" ")
    ))
}

fn kube_proxy() -> Finding {
    let is_running = ringway_host::kube_proxy::is_running();
    let fact = match (is_running, ringway_host::kube_proxy::rules().is_some()) {
        (true, _) => "is running",
        (false, true) => "has rules here",
        (false, false) => return Finding::new("kube-proxy", "not found"),
    };
    Finding::new(
        "kube-proxy",
        format!("{fact}; it takes Service addresses and NodePorts first"),
    )
    .fix(
        "beside it, avoid those, and set `conntrack = true` on a pool of ClusterIPs; \
         to be rid of it, stop it and run `kube-proxy --cleanup`",
    )
}

fn offload() -> Finding {
    const BYPASS: &str = "the packets of offloaded flows pass no firewall of this host";
    let found = leftovers::find(Path::new(DEFAULT_ROOT)).unwrap_or_default();
    if let Some(dead) = found.iter().find(|it| !it.is_running) {
        let instance = &dead.instance;
        let fact =
            format!("instance \"{instance}\" was killed, and the kernel carries its flows on");
        return Finding::new("offload", format!("{fact}; {BYPASS}"))
            .fix("start it again, or run `ringway cleanup`");
    }
    let fact = match Programs::check_support() {
        _ if !found.is_empty() => format!("in use; {BYPASS}"),
        Ok(()) => format!("not in use; with offload = \"auto\", {BYPASS}"),
        Err(error) => format!("not in use; {error}"),
    };
    Finding::new("offload", fact)
}

fn orphans() -> Option<Finding> {
    let left = TaggedObjects::orphaned().ok()?.describe();
    let fact = format!("a Ringway that was killed has left {}", abbreviate(&left));
    (!left.is_empty())
        .then(|| Finding::new("host state", fact).fix("start it again, or run `ringway cleanup`"))
}

/// Lists the first few names, and counts the rest.
fn abbreviate(names: &[String]) -> String {
    const MAX: usize = 5;
    match names.split_at_checked(MAX) {
        Some((first, rest)) if !rest.is_empty() => {
            format!("{} and {} more", first.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conntrack_is_a_finding_from_three_quarters_full() {
        assert!(conntrack_fill(749, 1000).fix.is_none());
        assert!(
            conntrack_fill(750, 1000)
                .fix
                .unwrap()
                .contains("nf_conntrack_max=2000")
        );
    }
}
