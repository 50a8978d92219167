//! The settings of the process as a whole.

use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper::Uri;
use ipnet::IpNet;
use ringway_host::{Instance, Marks};
use ringway_lb::{Engine, EngineChoice};
use tracing::Level;

use super::bind::{Bind, binds};
use super::cluster::{self, NodePortAddresses};
use super::{
    AddressPools, AddressRanges, AnnounceMethod, EdgePath, KubernetesRole, LogDestination,
    LogFormat, ServicePath,
};
use crate::keys::parse::{self, Auto, duration, keyword, keywords, or_auto, or_off, or_unset};
use crate::keys::section::keys;
use crate::keys::show::{Show, show_as, string};
use crate::keys::{Key, Result, Section, Tag, Value};

keys! {
    struct Settings {
        /// Forwarding threads; auto follows the CPU affinity and the cgroup quota
        workers("N") [Restart]: u32 = "auto" => workers,
        /// The I/O engine: io_uring, epoll, or auto for io_uring where it is allowed
        io("ENGINE") [Restart]: EngineChoice = "auto" => keyword,
        /// Where /healthz and /livez are served: off, or a list of IP, IP:port, :port, CIDR, CIDR:port
        healthz_bind_address("ADDRESS...") [Restart]: Vec<Bind> = "127.0.0.1:7256" => binds(7256),
        /// Where /metrics and the status page are served, in the same forms
        metrics_bind_address("ADDRESS...") [Restart]: Vec<Bind> = "127.0.0.1:7249" => binds(7249),
        /// The socket for the commands that talk to the process and for takeovers, or off; auto is
        /// admin.sock in $RUNTIME_DIRECTORY, else in /run/ringway (root) or $XDG_RUNTIME_DIR/ringway
        admin_socket("PATH") [Restart]: Option<PathBuf> = "auto" => or_off(admin_socket),
        /// Where drains, weights, stickiness and what a Kubernetes role last heard outlive a restart,
        /// or off; auto is a file in $STATE_DIRECTORY if that is set
        state_file("PATH") [Restart]: Option<PathBuf> = "auto" => state_file,
        /// The most TCP connections at once, over all listeners
        total_max_connections("N"): Option<u32> = "none" => or_off(parse::limit),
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
        /// Where the process log goes: stderr, stdout, a path, syslog:///dev/log or syslog://HOST:PORT
        log_to("PLACE"): LogDestination = "stderr" => LogDestination::of_process_log,
        /// Where each finished connection is recorded: off, stdout (or -), a path, or syslog as for --log-to
        access_log("PATH"): Option<LogDestination> = "off" => or_off(LogDestination::of_access_log),
        /// The role in a Kubernetes cluster: off, node to serve Services on this host, or edge to be
        /// the load balancer for Services of class ringway/edge
        kubernetes("ROLE"): Option<KubernetesRole> = "off" => or_off(keyword),
        /// Serve every Service and not only those labelled for Ringway (experimental). Health and
        /// metrics move to kube-proxy's ports, and --config may name a KubeProxyConfiguration
        replace_kube_proxy("BOOL") [Restart]: bool = "false" => parse::boolean,
        /// The API server's address and credentials; auto is the pod's service account
        kubeconfig("PATH") [Restart]: Auto<PathBuf> = "auto" => or_unset(parse::path),
        /// The API server's address, in place of the one that comes with the credentials
        api_server("URL") [Restart]: Auto<Uri> = "auto" => or_unset(cluster::api_server),
        /// The name of this host's Node; auto is the host's name
        node_name("NAME") [Restart]: String = "auto" => cluster::node_name,
        /// How Services are carried: proxy, kernel (DNAT with conntrack), or auto for kernel on a host
        /// with a policy engine or a firewall
        service_path("WAY") [Restart]: ServicePath = "auto" => keyword,
        /// Where NodePorts are served: primary, or this host's addresses within some CIDRs
        nodeport_addresses("CIDR...") [Restart]: NodePortAddresses = "primary" => NodePortAddresses::parse,
        /// The cluster's pod networks, beside those that the Node lists
        cluster_cidr("CIDR...") [Restart]: Vec<IpNet> = "none" => parse::networks,
        /// Have pods see the node's address on ClusterIPs too
        masquerade_all("BOOL") [Restart]: bool = "false" => parse::boolean,
        /// The addresses that the edge role gives to Services: CIDRs, or ranges written FIRST-LAST
        address_pool("RANGE..."): AddressRanges = "none" => AddressRanges::parse,
        /// The named pools. Once loaded, they include `address_pool` as the pool default
        address_pools: AddressPools = "none" => AddressPools::parse,
        /// The loadBalancerClass of the Services that the edge role takes
        load_balancer_class("CLASS") [Restart]: String = "ringway/edge" => parse::name,
        /// With auto, an edge on the cluster's nodes leaves Services to their Service proxy where it
        /// can, so that pods see the client; with proxy, it proxies them all
        edge_path("WAY") [Restart]: EdgePath = "auto" => keyword,
        /// Have the edge role also take the LoadBalancer Services that name no class
        claim_classless("BOOL") [Restart]: bool = "false" => parse::boolean,
        /// How clients are drawn to our addresses: off, l2 on one link, or route for a BGP daemon
        announce("METHOD"): Option<AnnounceMethod> = "off" => or_off(keyword),
        /// Let only its listeners' ports be reached on an announced address; auto is true in the edge role
        announce_guard("BOOL") [Restart]: Auto<bool> = "auto" => or_auto(parse::boolean),
        /// With l2, the device that holds the addresses; auto is the one on each address's subnet
        announce_interface("DEVICE") [Restart]: Auto<String> = "auto" => or_unset(parse::name),
        /// With route, the routing table that the BGP daemon reads
        announce_table("N") [Restart]: u32 = "213" => routing_table,
        /// Keep our traffic out of conntrack
        notrack("BOOL") [Restart]: bool = "false" => parse::boolean,
        /// Set the sysctl net.netfilter.nf_conntrack_tcp_be_liberal; false leaves it alone
        conntrack_tcp_be_liberal("BOOL"): bool = "false" => parse::boolean,
        /// The name on our nftables tables and devices; each Ringway on a host needs its own
        instance("NAME") [Restart]: Instance = "default" => instance,
        /// The routing table that delivers packets to transparent sockets
        route_table("N") [Restart]: u32 = "212" => routing_table,
        /// The three bits of the packet mark that are ours
        mark_bits("MASK") [Restart]: Marks = "0x70" => mark_bits,
        /// Have nftables forward the plain packets of direct return; false sends all through Ringway
        fast_path("BOOL") [Restart]: bool = "true" => parse::boolean,
        /// The most connections and flows that are offloaded at once
        offload_max_flows("N") [Restart]: u32 = "32768" => parse::number(1, 1 << 20),
        /// The folder on a BPF file system in which offloaded flows outlive a crash
        offload_pins("PATH") [Restart]: PathBuf = "/sys/fs/bpf/ringway" => parse::path,
        /// The network identifier of direct return's VXLAN packets
        vxlan_id("N") [Restart]: u32 = "1" => parse::number(0, 0xff_ffff),
        /// The UDP port that they are sent to
        vxlan_port("PORT") [Restart]: u16 = "4789" => parse::port,
    }
    derived {
        /// The keys that were left at `auto`, and took their value from the host's name or CPU
        /// count.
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

impl Settings {
    /// Lists the logs that are on, each with its key.
    pub fn logs(&self) -> impl Iterator<Item = (&'static str, &LogDestination)> {
        let access_log = self.access_log.iter().map(|log| ("access_log", log));
        [("log_to", &self.log_to)].into_iter().chain(access_log)
    }

    /// Whether this is a node that carries every Service by DNAT.
    pub(crate) fn never_proxies(&self) -> bool {
        self.kubernetes == Some(KubernetesRole::Node) && self.service_path == ServicePath::Kernel
    }

    /// Whether announced addresses are filtered down to the ports of their listeners.
    pub fn guards_addresses(&self) -> bool {
        let is_edge = self.kubernetes == Some(KubernetesRole::Edge);
        self.announce_guard.0.unwrap_or(is_edge)
    }

    /// Lists the settings that are on, and that a Kubernetes role can honour only by proxying.
    /// A reload may change whether there is an access log.
    pub fn needing_proxy(&self, has_access_log: bool) -> impl Iterator<Item = &'static str> {
        let keys = [
            ("access_log", has_access_log),
            ("notrack", self.notrack),
            (
                "total_max_connections",
                self.total_max_connections.is_some(),
            ),
        ];
        keys.into_iter()
            .filter_map(|(key, is_on)| is_on.then_some(key))
    }

    /// Lists the settings that differ in `next` and that only a restart can change. A new host name
    /// or CPU count does not count as a changed setting.
    pub fn needing_restart(&self, next: &Self) -> Vec<&'static str> {
        let is_fixed = |key: &&Key| {
            key.tags.contains(&Tag::Restart) || key.name == "announce" && self.kubernetes.is_some()
        };
        let follows_host = |name| self.from_host.contains(&name) && next.from_host.contains(&name);
        let fixed = Self::KEYS.iter().filter(is_fixed).map(|key| key.name);
        fixed
            .filter(|&name| self.differs_in(next, name) && !follows_host(name))
            .collect()
    }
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
    let own = folder_in("XDG_RUNTIME_DIR").filter(|_| !rustix::process::geteuid().is_root());
    let folder = folder_in("RUNTIME_DIRECTORY")
        .unwrap_or_else(|| own.as_deref().unwrap_or(Path::new("/run")).join("ringway"));
    Ok(folder.join("admin.sock"))
}

fn state_file(value: &Value) -> Result<Option<PathBuf>> {
    if value.is(&["auto"]) {
        // `load::roles` renames it after the instance, once that is known.
        return Ok(folder_in("STATE_DIRECTORY").map(|folder| folder.join("default.json")));
    }
    if value.is(&["true", "on", "yes"]) {
        return Err(value.invalid("is no file; write a path, auto or off"));
    }
    or_off(parse::path)(value)
}

/// Returns the first folder that a variable names. systemd joins several with colons.
fn folder_in(variable: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os(variable)?).find(|path| path.is_absolute())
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
