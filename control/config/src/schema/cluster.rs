//! The settings that concern Kubernetes, and the defaults that depend on them.

use std::path::PathBuf;

use hyper::Uri;
use ipnet::IpNet;

use super::settings::binds;
use super::{KubernetesRole, Settings};
use crate::keys::parse::{self, Auto};
use crate::keys::show::{Show, show_as, string};
use crate::keys::{Origin, Result, Section, Table, Value};

const EDGE_SOCKET: &str = "edge.sock";

show_as!(string: Uri);

/// Where NodePorts are served.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePortAddresses {
    /// On the Node's primary address of each family.
    pub primary: bool,
    /// On the host's addresses within these.
    pub networks: Vec<IpNet>,
}

impl NodePortAddresses {
    pub fn parse(value: &Value) -> Result<Self> {
        let items = value.list(|item| match item.is(&["primary"]) {
            true => Ok(None),
            false => parse::networks(item).map(Some),
        })?;
        let addresses = Self {
            primary: items.contains(&None),
            networks: items.into_iter().flatten().flatten().collect(),
        };
        match addresses.primary || !addresses.networks.is_empty() {
            true => Ok(addresses),
            false => Err(value.error("names no address; write primary, or some CIDRs")),
        }
    }
}

impl Show for NodePortAddresses {
    fn show(&self) -> String {
        let primary = self.primary.then(|| "primary".to_owned());
        let items = primary
            .into_iter()
            .chain(self.networks.iter().map(IpNet::to_string));
        string(items.collect::<Vec<_>>().join(","))
    }
}

/// Gives the settings their types, with the defaults of the role that they choose.
pub(crate) fn settings(given: &Table) -> Result<Settings> {
    let mut settings = Settings::parse(given)?;
    let role = settings.kubernetes;
    settings.from_host = ["workers", "node_name"]
        .into_iter()
        .filter(|key| given.get(key).is_none_or(|value| value.is(&["auto", ""])))
        .collect();
    if settings.announce_table == settings.route_table {
        return Err(given.error(
            "announce_table",
            "is the same as `route_table`; give each its own",
        ));
    }
    if role.is_none() {
        return Ok(settings);
    }
    let or = |key, default: &str| {
        (given.get(key).cloned()).unwrap_or_else(|| Value::new(default, Origin::Default))
    };
    if role == Some(KubernetesRole::Edge) {
        if settings.replace_kube_proxy {
            return Err(given.error("replace_kube_proxy", "needs --kubernetes node"));
        }
        if settings.address_pool.is_empty() {
            let cause = "edge needs addresses to give out, such as --address-pool 192.0.2.16/28";
            return Err(given.error("kubernetes", cause));
        }
        if settings.announce.is_some() && settings.address_pool.has_loopback() {
            let cause = "has loopback addresses, which cannot be announced; choose others";
            return Err(given.error("address_pool", cause));
        }
        // So that both roles fit on one host.
        settings.instance = super::settings::instance(&or("instance", "edge"))?;
        settings.healthz_bind_address = binds(7257)(&or("healthz_bind_address", "127.0.0.1"))?;
        settings.metrics_bind_address = binds(7250)(&or("metrics_bind_address", "127.0.0.1"))?;
        if or("admin_socket", "auto").is(&["auto"]) {
            settings.admin_socket = settings
                .admin_socket
                .map(|path| path.with_file_name(EDGE_SOCKET));
        }
        return Ok(settings);
    }
    if settings.announce.is_some() {
        return Err(given.error(
            "announce",
            "is not for the node role; use --kubernetes edge",
        ));
    }
    settings.instance = super::settings::instance(&or("instance", "node"))?;
    if settings.replace_kube_proxy {
        settings.healthz_bind_address = binds(10256)(&or("healthz_bind_address", "0.0.0.0"))?;
        settings.metrics_bind_address = binds(10249)(&or("metrics_bind_address", "127.0.0.1"))?;
    }
    Ok(settings)
}

/// For a command. The default leads to the edge role if that is named, or is all that runs.
pub(crate) fn admin_socket_to_call(mut given: Table) -> Result<Option<PathBuf>> {
    let is_edge = given
        .take("kubernetes")
        .iter()
        .any(|role| role.is(&["edge"]));
    let is_default = given
        .get("admin_socket")
        .is_none_or(|value| value.is(&["auto"]));
    Ok(Settings::parse(&given)?.admin_socket.map(|usual| {
        let edge = usual.with_file_name(EDGE_SOCKET);
        let is_for_edge = is_default && (is_edge || edge.exists() && !usual.exists());
        if is_for_edge { edge } else { usual }
    }))
}

/// Also empty, as a DaemonSet's unset variable leaves a flag.
pub(crate) fn or_unset<T>(
    parse: impl Fn(&Value) -> Result<T>,
) -> impl Fn(&Value) -> Result<Auto<T>> {
    move |value| match value.is(&["auto", ""]) {
        true => Ok(Auto(None)),
        false => parse(value).map(|parsed| Auto(Some(parsed))),
    }
}

pub(crate) fn api_server(value: &Value) -> Result<Uri> {
    let url = value.text()?.parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("https" | "http")))
        .ok_or_else(|| value.invalid("is not a URL such as https://192.0.2.1:6443"))
}

/// In lower case, as the kubelet registers it.
pub(crate) fn node_name(value: &Value) -> Result<String> {
    if value.is(&["auto", ""]) {
        return Ok(rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .to_lowercase());
    }
    let name = parse::name(value)?.to_ascii_lowercase();
    match name
        .bytes()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-.".contains(&byte))
    {
        true => Ok(name),
        false => Err(value.invalid("is not a Node's name, which has letters, digits, `-` and `.`")),
    }
}
