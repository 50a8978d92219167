//! Warnings about keys that were given, and that no feature in use reads.

use ringway_lb::Protocol;

use super::merge::Layers;
use super::service_defaults::THE_PROXY;
use crate::keys::{Error, Section, Table};
use crate::schema::{
    AnnounceMethod, Backend, Desired, Encapsulation, KubernetesRole, Listener, Mode, OffloadMode,
    Pool, Settings, Target,
};

pub(super) fn settings(
    settings: &Settings,
    explicit: &Table,
    desired: &Desired,
    has_file: bool,
    warn: &mut dyn FnMut(Error),
) {
    let listeners = || desired.listeners.values();
    let has_mode = |mode| listeners().any(|listener| listener.mode == mode);
    let is_node = settings.kubernetes == Some(KubernetesRole::Node);
    let is_transparent = is_node || has_mode(Mode::Transparent);
    let is_direct = has_mode(Mode::DirectReturn);
    let mut pools = desired.pools.values();
    let has_vxlan = is_direct && pools.any(|pool| pool.encapsulation == Encapsulation::Vxlan);
    let announces = |method| {
        settings.announce == Some(method) || listeners().any(|it| it.announce == Some(method))
    };
    let has_routes = announces(AnnounceMethod::Route);
    let has_l2 = announces(AnnounceMethod::L2);
    let is_edge = settings.kubernetes == Some(KubernetesRole::Edge);
    let has_marks = is_transparent || settings.notrack;
    let has_offload = listeners().any(|listener| listener.offload == OffloadMode::Auto);
    let changes_host = has_offload || has_marks || is_direct || has_routes || has_l2;

    // Each row has some keys, whether they are read, and what would read them.
    let rows: [(&[&str], bool, &str); _] = [
        (
            &["kubeconfig", "api_server", "node_name"],
            settings.kubernetes.is_some(),
            "--kubernetes",
        ),
        (
            &[
                "service_path",
                "nodeport_addresses",
                "cluster_cidr",
                "masquerade_all",
            ],
            is_node,
            "--kubernetes node",
        ),
        (
            &["total_max_connections"],
            settings.kubernetes.is_some() || listeners().any(|it| has_connections(it)),
            "a tcp:// listener that is proxied",
        ),
        (
            &[
                "address_pool",
                "address_pools",
                "claim_classless",
                "edge_path",
                "load_balancer_class",
            ],
            is_edge,
            "--kubernetes edge",
        ),
        (&["announce_interface"], has_l2, "announce = \"l2\""),
        (&["announce_guard"], has_l2 || has_routes, "`announce`"),
        (&["announce_table"], has_routes, "announce = \"route\""),
        (
            &["route_table"],
            is_transparent || is_edge && (has_l2 || has_routes),
            "mode = \"transparent\"",
        ),
        (
            &["mark_bits"],
            has_marks || is_edge && (has_l2 || has_routes),
            "mode = \"transparent\" or `notrack`",
        ),
        (&["offload_max_flows"], has_offload, "offload = \"auto\""),
        (&["fast_path"], is_direct, "mode = \"direct_return\""),
        (
            &["vxlan_id", "vxlan_port"],
            has_vxlan,
            "encapsulation = \"vxlan\"",
        ),
        (
            &["instance"],
            changes_host || is_edge || settings.state_file.is_some(),
            "`notrack`, `announce`, `offload`, `state_file` or a `mode` other than \"proxy\"",
        ),
        (
            &["after_takeover"],
            settings.admin_socket.is_some(),
            "`admin_socket`",
        ),
        (
            &["watch_config"],
            has_file || !settings.watch_config,
            "--config",
        ),
    ];
    let ineffective = rows.into_iter().filter(|&(_, is_read, _)| !is_read);
    let ineffective =
        ineffective.flat_map(|(keys, _, lacks)| keys.iter().map(move |&key| (key, lacks)));
    let mut ineffective = Vec::from_iter(ineffective);
    if settings.never_proxies() {
        let keys = settings.needing_proxy(settings.access_log.is_some());
        ineffective.extend(keys.map(|key| (key, THE_PROXY)));
    }
    report::<Settings>(&ineffective, explicit, warn);
}

fn has_connections(listener: &Listener) -> bool {
    listener.serves(Protocol::Tcp) && listener.mode != Mode::DirectReturn
}

pub(super) fn listener(
    listener: &Listener,
    table: &Table,
    layers: &Layers,
    settings: &Settings,
    warn: &mut dyn FnMut(Error),
) {
    let mut ineffective = Vec::new();
    for (protocol, lacks) in [
        (Protocol::Tcp, "a tcp:// address"),
        (Protocol::Udp, "a udp:// address"),
    ] {
        let keys = listener.keys_lacking(protocol);
        ineffective.extend(keys.into_iter().map(|key| (key, lacks)));
    }
    if listener.quic && listener.sni.0.is_empty() {
        ineffective.push(("quic", "`sni`"));
    }
    if listener.accept_proxy_from.is_empty() && !listener.has_routes() && listener.tls.is_empty() {
        ineffective.push(("handshake_timeout", "`accept_proxy_from`, `sni` or `tls`"));
    }
    if listener.starttls.is_some() && !listener.starts_tls() {
        ineffective.push(("starttls", "`sni` or `tls`"));
    }
    if listener.max_connections.is_none() && settings.total_max_connections.is_none() {
        ineffective.push(("on_limit", "`max_connections` or `total_max_connections`"));
    }
    if listener.offload == OffloadMode::Off {
        ineffective.push(("offload_max_rtt", "offload = \"auto\""));
    } else if listener.mode == Mode::Transparent {
        ineffective.push(("offload", "mode = \"proxy\""));
    } else if !listener.tls.is_empty()
        && !listener.serves(Protocol::Udp)
        && listener.pools_without_tls().next().is_none()
    {
        ineffective.push(("offload", "a listener that does not terminate TLS"));
    } else if listener.reads_quic() && !(listener.serves(Protocol::Tcp) && listener.tls.is_empty())
    {
        ineffective.push((
            "offload",
            "TCP that is passed through, since `quic` reads every datagram",
        ));
    }
    // The flag `--send-proxy` sets both the listener's key and the pool's. Equal origins are
    // therefore not an override.
    let overrides_header = |pool: &str| {
        let own = layers.pools.get(pool).and_then(|it| it.get("send_proxy"));
        own.is_some_and(|own| !own.is(&["auto"]) && own.origin != *table.origin_of("send_proxy"))
    };
    if listener.send_proxy.is_some() && listener.pools().all(overrides_header) {
        ineffective.push(("send_proxy", "a pool that has no `send_proxy` of its own"));
    }
    report::<Listener>(&ineffective, table, warn);
}

pub(super) fn pool(
    pool: &Pool,
    table: &Table,
    users: &[&Listener],
    settings: &Settings,
    warn: &mut dyn FnMut(Error),
) {
    if users.is_empty() {
        warn(Error::new(&table.origin, "no listener uses this pool"));
    }
    let mut ineffective = Vec::new();
    for (protocol, lacks) in [
        (Protocol::Tcp, "a tcp:// listener"),
        (Protocol::Udp, "a udp:// listener"),
    ] {
        if !users.is_empty() && !users.iter().any(|user| user.serves(protocol)) {
            ineffective.extend(Pool::keys_of(protocol).iter().map(|&key| (key, lacks)));
        }
    }
    ineffective.extend(pool.ineffective_keys());
    let mut backends = pool.backends.iter();
    if pool.agent.is_none() && backends.all(|backend| backend.max_connections.is_none()) {
        let keys = ["queue_timeout", "max_queue"];
        ineffective.extend(keys.map(|key| (key, "`max_connections` on a backend")));
    }
    let may_be_backup = |it: &Backend| it.backup || matches!(it.address, Target::Srv(_));
    if !pool.backends.iter().any(may_be_backup) {
        ineffective.push(("backups", "a backend with `backup = true`"));
    }
    if !settings.notrack {
        ineffective.push(("conntrack", "`notrack`"));
    }
    if pool.health.is_none()
        && pool.agent.is_none()
        && users.iter().any(|user| user.mode == Mode::DirectReturn)
    {
        ineffective.push(("source_address", "`health`, in `direct_return`"));
    }
    report::<Pool>(&ineffective, table, warn);
}

/// Warns once of each key that `table` sets itself and that is listed in `ineffective`. That list pairs a key
/// with what it needs to have an effect.
fn report<S: Section>(ineffective: &[(&str, &str)], table: &Table, warn: &mut dyn FnMut(Error)) {
    let is_own = |name| table.get(name).is_some_and(|value| !value.is_inherited);
    for key in S::KEYS.iter().filter(|key| is_own(key.name)) {
        if let Some((_, lacks)) = ineffective.iter().find(|(name, _)| *name == key.name) {
            warn(table.error(key.name, format!("has no effect without {lacks}")));
        }
    }
}
