//! The settings of the process as a whole.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use ipnet::IpNet;
use ringway_host::{Instance, Marks};
use ringway_lb::{Engine, EngineChoice};
use tracing::Level;

use super::cluster::{self, NodePortAddresses, or_unset};
use super::{AddressPool, AnnounceMethod, KubernetesRole, LogDestination, LogFormat};
use crate::keys::parse::{self, Auto, OFF, duration, keyword, keywords, or_off};
use crate::keys::section::keys;
use crate::keys::show::{Show, show_as, string};
use crate::keys::{Result, ScopedIp, Section, Value};

keys! {
    struct Settings {
        /// Forwarding threads; auto follows the CPU affinity and the cgroup quota
        workers("N"): u32 = "auto" => workers,
        /// The I/O engine: io_uring, epoll, or auto for io_uring where it is allowed
        io("ENGINE"): EngineChoice = "auto" => keyword,
        /// Where /healthz and /livez are served: off, or a list of IP, IP:port, :port, CIDR, CIDR:port
        healthz_bind_address("ADDRESS..."): Vec<Bind> = "127.0.0.1:7256" => binds(7256),
        /// Where /metrics and the status page are served, in the same forms
        metrics_bind_address("ADDRESS..."): Vec<Bind> = "127.0.0.1:7249" => binds(7249),
        /// The socket for the commands that talk to the process and for takeovers, or off; auto is
        /// admin.sock in $RUNTIME_DIRECTORY, else in /run/ringway (root) or $XDG_RUNTIME_DIR/ringway
        admin_socket("PATH"): Option<PathBuf> = "auto" => or_off(admin_socket),
        /// After SIGTERM, how long to keep accepting while /healthz fails
        drain_delay("DURATION"): Duration = "0s" => duration,
        /// After that, how long to wait for connections to end
        drain_timeout("DURATION"): Duration = "25s" => duration,
        /// What to do once another process has taken over: exit, or wait for SIGTERM
        after_takeover("ACTION"): AfterTakeover = "exit" => keyword,
        /// Reload when the file has changed and then stayed the same for a second
        watch_config("BOOL"): bool = "false" => parse::boolean,
        /// The format of both logs: text or json
        log_format("FORMAT"): LogFormat = "text" => keyword,
        /// The least that is logged: error, warn, info, debug or trace
        log_level("LEVEL"): Level = "info" => keyword,
        /// Where each finished connection is recorded: off, stdout (or -), or a path (reopened on SIGHUP)
        access_log("PATH"): Option<LogDestination> = "off" => or_off(destination),
        /// The role in a Kubernetes cluster: off, node to serve Services on this host, or edge to be
        /// the load balancer for Services of class ringway/edge
        kubernetes("ROLE"): Option<KubernetesRole> = "off" => or_off(keyword),
        /// Serve every Service and not only those labelled for Ringway (experimental). Health and
        /// metrics move to kube-proxy's ports, and --config may name a KubeProxyConfiguration
        replace_kube_proxy("BOOL"): bool = "false" => parse::boolean,
        /// The API server's address and credentials; auto is the pod's service account
        kubeconfig("PATH"): Auto<PathBuf> = "auto" => or_unset(parse::path),
        /// The API server's address, in place of the one that comes with the credentials
        api_server("URL"): Auto<Uri> = "auto" => or_unset(cluster::api_server),
        /// The name of this host's Node; auto is the host's name
        node_name("NAME"): String = "auto" => cluster::node_name,
        /// Where NodePorts are served: primary, or this host's addresses within some CIDRs
        nodeport_addresses("CIDR..."): NodePortAddresses = "primary" => NodePortAddresses::parse,
        /// The cluster's pod networks, beside those that the Node lists
        cluster_cidr("CIDR..."): Vec<IpNet> = "none" => parse::networks,
        /// Have pods see the node's address on ClusterIPs too
        masquerade_all("BOOL"): bool = "false" => parse::boolean,
        /// The addresses that the edge role gives to Services: CIDRs, or ranges written FIRST-LAST
        address_pool("RANGE..."): AddressPool = "none" => AddressPool::parse,
        /// Have the edge role also take the LoadBalancer Services that name no class
        claim_classless("BOOL"): bool = "false" => parse::boolean,
        /// How clients are drawn to our addresses: off, route for a BGP daemon, or in the edge role l2
        announce("METHOD"): Option<AnnounceMethod> = "off" => or_off(keyword),
        /// With l2, the device that holds the addresses; auto is the one on each address's subnet
        announce_interface("DEVICE"): Auto<String> = "auto" => or_unset(parse::name),
        /// With route, the routing table that the BGP daemon reads
        announce_table("N"): u32 = "213" => routing_table,
        /// Keep our traffic out of conntrack
        notrack("BOOL"): bool = "false" => parse::boolean,
        /// Set the sysctl net.netfilter.nf_conntrack_tcp_be_liberal; false leaves it alone
        conntrack_tcp_be_liberal("BOOL"): bool = "false" => parse::boolean,
        /// The name on our nftables tables and devices; each Ringway on a host needs its own
        instance("NAME"): Instance = "default" => instance,
        /// The routing table that delivers packets to transparent sockets
        route_table("N"): u32 = "212" => routing_table,
        /// The three bits of the packet mark that are ours
        mark_bits("MASK"): Marks = "0x70" => mark_bits,
        /// Have nftables forward the plain packets of direct return; false sends all through Ringway
        fast_path("BOOL"): bool = "true" => parse::boolean,
        /// The network identifier of direct return's VXLAN packets
        vxlan_id("N"): u32 = "1" => parse::number(0, 0xff_ffff),
        /// The UDP port that they are sent to
        vxlan_port("PORT"): u16 = "4789" => parse::port,
    }
    derived {
        /// The keys that were left at `auto`, and so follow the host.
        from_host: Vec<&'static str>,
    }
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum AfterTakeover {
    Exit,
    Wait,
}

keywords!(AfterTakeover { "exit" => AfterTakeover::Exit, "wait" => AfterTakeover::Wait });
keywords!(EngineChoice {
    "auto" => EngineChoice::Auto,
    "io_uring" => EngineChoice::Only(Engine::IoUring),
    "epoll" => EngineChoice::Only(Engine::Epoll),
});
show_as!(string: Bind, LogDestination, Instance);

impl Show for Marks {
    fn show(&self) -> String {
        string(format_args!("{:#x}", self.bits()))
    }
}

pub(crate) const NEED_RESTART: &[&str] = &[
    "workers",
    "io",
    "healthz_bind_address",
    "metrics_bind_address",
    "admin_socket",
    "replace_kube_proxy",
    "kubeconfig",
    "api_server",
    "node_name",
    "nodeport_addresses",
    "cluster_cidr",
    "masquerade_all",
    "address_pool",
    "claim_classless",
    "announce_interface",
    "announce_table",
    "notrack",
    "instance",
    "route_table",
    "mark_bits",
    "fast_path",
    "vxlan_id",
    "vxlan_port",
];

impl Settings {
    /// The settings that differ in `next` and that only a restart can change. A new host name or
    /// CPU count is no change of a setting.
    pub fn needing_restart(&self, next: &Self) -> Vec<&'static str> {
        let pairs = self.show_keys().into_iter().zip(next.show_keys());
        let changed = pairs
            .filter(|(old, new)| old != new)
            .map(|((name, _), _)| name);
        let is_fixed = |name: &&str| {
            NEED_RESTART.contains(name) || *name == "announce" && self.kubernetes.is_some()
        };
        let follows_host =
            |name: &&str| self.from_host.contains(name) && next.from_host.contains(name);
        changed
            .filter(|name| is_fixed(name) && !follows_host(name))
            .collect()
    }
}

/// Where an HTTP server listens. With port 0 the kernel chooses.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bind {
    pub hosts: Hosts,
    pub port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Hosts {
    Any,
    One(ScopedIp),
    /// This host's addresses in the network.
    Within(IpNet),
}

impl Bind {
    /// The address to bind. It is the IPv6 wildcard unless `hosts` names one address.
    pub fn address(self) -> SocketAddr {
        match self.hosts {
            Hosts::One(ip) => ip.with_port(self.port),
            Hosts::Any | Hosts::Within(_) => (Ipv6Addr::UNSPECIFIED, self.port).into(),
        }
    }
}

impl fmt::Display for Bind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.hosts {
            Hosts::Any => write!(f, ":{}", self.port),
            Hosts::One(ip) => write!(f, "{}:{}", ip.bracketed(), self.port),
            Hosts::Within(network) => write!(f, "{network}:{}", self.port),
        }
    }
}

pub(crate) fn binds(default_port: u16) -> impl Fn(&Value) -> Result<Vec<Bind>> {
    move |value| {
        if value.is(OFF) {
            return Ok(Vec::new());
        }
        let binds = value.list(|item| bind(item, default_port))?;
        if binds.is_empty() {
            Err(value.error("is empty; write an address, or off"))
        } else {
            Ok(binds)
        }
    }
}

fn bind(value: &Value, default_port: u16) -> Result<Bind> {
    let invalid = || value.invalid("is not one of off, IP, IP:port, :port, CIDR or CIDR:port");
    let hosts = |text: &str| -> Result<_> {
        let one = ScopedIp::read(text, value)?.map(Hosts::One);
        Ok(one.or_else(|| crate::text::cidr(text).map(Hosts::Within)))
    };
    let text = value.text()?;
    if let Some(hosts) = hosts(text)? {
        return Ok(Bind {
            hosts,
            port: default_port,
        });
    }
    // This also takes the bare IPv6 address that a shell makes of `$HOST_IP:10256`.
    let (host, port) = text.rsplit_once(':').ok_or_else(invalid)?;
    let hosts = if host.is_empty() {
        Hosts::Any
    } else {
        hosts(host)?.ok_or_else(invalid)?
    };
    Ok(Bind {
        hosts,
        port: parse::port_number(port).ok_or_else(invalid)?,
    })
}

fn workers(value: &Value) -> Result<u32> {
    const MAX: u32 = 1024;
    if value.is(&["auto"]) {
        // The standard library heeds both the affinity mask and cgroup quotas.
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        return Ok(cpus.min(MAX as usize) as u32);
    }
    parse::number(1, MAX)(value)
}

fn admin_socket(value: &Value) -> Result<PathBuf> {
    const MAX_BYTES: usize = 107;
    if !value.is(&["auto"]) {
        let path = parse::path(value)?;
        if path.as_os_str().len() > MAX_BYTES {
            return Err(value.invalid(format_args!(
                "makes a socket path of over {MAX_BYTES} bytes; shorten it"
            )));
        }
        return Ok(path);
    }
    // systemd joins several directories with colons.
    let variable =
        |name| std::env::split_paths(&std::env::var_os(name)?).find(|path| path.is_absolute());
    let own = variable("XDG_RUNTIME_DIR").filter(|_| !rustix::process::geteuid().is_root());
    let folder = variable("RUNTIME_DIRECTORY")
        .unwrap_or_else(|| own.as_deref().unwrap_or(Path::new("/run")).join("ringway"));
    Ok(folder.join("admin.sock"))
}

pub(crate) fn instance(value: &Value) -> Result<Instance> {
    Instance::new(value.text()?).ok_or_else(|| value.invalid(Instance::FORM))
}

fn routing_table(value: &Value) -> Result<u32> {
    match parse::number(1, u32::MAX)(value)? {
        253..=255 => Err(value.invalid("is one of the kernel's own tables; choose another")),
        table => Ok(table),
    }
}

fn mark_bits(value: &Value) -> Result<Marks> {
    let text = value.text()?.to_ascii_lowercase();
    let bits = match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let marks = bits.ok().and_then(Marks::new);
    marks.ok_or_else(|| value.invalid("is not a 32-bit mask with three bits set, such as 0x70"))
}

fn destination(value: &Value) -> Result<LogDestination> {
    if value.is(&["stdout", "-"]) {
        return Ok(LogDestination::Stdout);
    }
    if value.is(&["true", "on", "yes", "stderr"]) {
        return Err(value.invalid("is no destination; write stdout or a path"));
    }
    parse::path(value).map(LogDestination::File)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::keys::Origin;

    fn read(text: &str) -> Result<Bind> {
        bind(&Value::new(text, Origin::Default), 7)
    }

    #[test]
    fn bind_addresses_take_every_form() {
        for (text, shown) in [
            ("10.0.0.1", "10.0.0.1:7"),
            (":9", ":9"),
            ("::", "[::]:7"),
            ("[::1]:9", "[::1]:9"),
            ("fd00::1:10256", "[fd00::1]:10256"),
            ("fe80::1%1", "[fe80::1%lo]:7"),
            ("fe80::1%lo:9", "[fe80::1%lo]:9"),
            ("10.1.2.3/8", "10.0.0.0/8:7"),
            ("fd00::/64:9", "fd00::/64:9"),
            ("[fd00::/64]:9", "fd00::/64:9"),
        ] {
            assert_eq!(read(text).unwrap().to_string(), shown);
        }
        for text in [
            "9",
            "localhost:9",
            "10.0.0.1:",
            "10.0.0.1:70000",
            "10.0.0.0/33",
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
