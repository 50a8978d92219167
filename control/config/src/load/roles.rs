//! Parses the settings, and applies the rules and defaults of the Kubernetes role that they choose.

use std::path::PathBuf;

use crate::keys::parse::UNSET;
use crate::keys::{Origin, Result, Section, Table, Value};
use crate::schema::bind::binds;
use crate::schema::settings::instance;
use crate::schema::{KubernetesRole, Settings};

const EDGE_SOCKET: &str = "edge.sock";

pub(super) fn settings(explicit: &Table) -> Result<Settings> {
    let mut settings = Settings::parse(explicit)?;
    settings.from_host = ["workers", "node_name"]
        .into_iter()
        .filter(|key| explicit.get(key).is_none_or(|value| value.is(UNSET)))
        .collect();
    if settings.announce_table == settings.route_table {
        let cause = "is the same as `route_table`; give each its own";
        return Err(explicit.error("announce_table", cause));
    }
    settings = match settings.kubernetes {
        Some(KubernetesRole::Edge) => edge(settings, explicit)?,
        Some(KubernetesRole::Node) => node(settings, explicit)?,
        None => settings,
    };
    if value_or(explicit, "state_file", "auto").is(&["auto"])
        && let Some(path) = &mut settings.state_file
    {
        path.set_file_name(format!("{}.json", settings.instance));
    }
    Ok(settings)
}

fn edge(mut settings: Settings, explicit: &Table) -> Result<Settings> {
    if settings.replace_kube_proxy {
        return Err(explicit.error("replace_kube_proxy", "needs --kubernetes node"));
    }
    if let Some(addresses) = explicit.get("address_pool")
        && !settings.address_pool.is_empty()
    {
        settings.address_pools.add_default(addresses)?;
    }
    let pools = || settings.address_pools.iter();
    if pools().next().is_none() {
        let cause = "edge needs addresses to give out, such as --address-pool 192.0.2.16/28";
        return Err(explicit.error("kubernetes", cause));
    }
    if settings.announce.is_some() && pools().any(|(_, pool)| pool.addresses.has_loopback()) {
        let is_default = settings.address_pool.has_loopback();
        let key = if is_default {
            "address_pool"
        } else {
            "address_pools"
        };
        let cause = "has loopback addresses, which cannot be announced; choose others";
        return Err(explicit.error(key, cause));
    }
    // The edge role has its own name, ports and socket, so that both roles fit on one host.
    let or = |key, default| value_or(explicit, key, default);
    settings.instance = instance(&or("instance", "edge"))?;
    settings.healthz_bind_address = binds(7257)(&or("healthz_bind_address", "127.0.0.1"))?;
    settings.metrics_bind_address = binds(7250)(&or("metrics_bind_address", "127.0.0.1"))?;
    if or("admin_socket", "auto").is(&["auto"])
        && let Some(path) = &mut settings.admin_socket
    {
        path.set_file_name(EDGE_SOCKET);
    }
    Ok(settings)
}

fn node(mut settings: Settings, explicit: &Table) -> Result<Settings> {
    if settings.announce.is_some() {
        let cause = "is not for the node role; use --kubernetes edge";
        return Err(explicit.error("announce", cause));
    }
    let or = |key, default| value_or(explicit, key, default);
    settings.instance = instance(&or("instance", "node"))?;
    if settings.replace_kube_proxy {
        settings.healthz_bind_address = binds(10256)(&or("healthz_bind_address", "0.0.0.0"))?;
        settings.metrics_bind_address = binds(10249)(&or("metrics_bind_address", "127.0.0.1"))?;
    }
    Ok(settings)
}

/// Finds the socket that a command such as `ringway status` connects to. The default is the edge
/// role's socket if that role is named, or if it is the only one running.
pub(super) fn admin_socket_to_call(mut explicit: Table) -> Result<Option<PathBuf>> {
    let roles = explicit.take("kubernetes");
    let is_edge = roles.iter().any(|role| role.is(&["edge"]));
    let is_default = value_or(&explicit, "admin_socket", "auto").is(&["auto"]);
    Ok(Settings::parse(&explicit)?.admin_socket.map(|usual| {
        let edge = usual.with_file_name(EDGE_SOCKET);
        let is_for_edge = is_default && (is_edge || edge.exists() && !usual.exists());
        if is_for_edge { edge } else { usual }
    }))
}

fn value_or(table: &Table, key: &str, default: &str) -> Value {
    let value = table.get(key).cloned();
    value.unwrap_or_else(|| Value::new(default, Origin::Default))
}
