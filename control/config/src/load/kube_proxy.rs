//! Reads kube-proxy's configuration file and flags, so that Ringway can run in kube-proxy's
//! DaemonSet with only the command changed.

use std::path::Path;

use serde_json::Value as Json;

use super::merge::Overrides;
use crate::keys::{Data, Error, Origin, Result, Table, Value, parse};

const KIND: &str = "KubeProxyConfiguration";
const VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";

/// The KubeProxyConfiguration fields that we use, each with the setting that it maps to.
/// [`masquerade_field`] names one more.
const FIELDS: [(&str, &str); 8] = [
    ("clientConnection.kubeconfig", "kubeconfig"),
    ("clusterCIDR", "cluster_cidr"),
    ("conntrack.tcpBeLiberal", "conntrack_tcp_be_liberal"),
    ("healthzBindAddress", "healthz_bind_address"),
    ("hostnameOverride", "node_name"),
    ("logging.format", "log_format"),
    ("metricsBindAddress", "metrics_bind_address"),
    ("nodePortAddresses", "nodeport_addresses"),
];

/// kube-proxy's names for flags of ours.
pub const ALIASES: [(&str, &str); 3] = [
    ("hostname-override", "node_name"),
    ("logging-format", "log_format"),
    ("master", "api_server"),
];

/// kube-proxy's flags that we accept and ignore. Flags that select another action, such as
/// `--cleanup`, are left out, so that they are refused.
pub const UNUSED_FLAGS: [&str; 35] = [
    "bind-address",
    "boot-id-file",
    "config-sync-period",
    "conntrack-max-per-core",
    "conntrack-min",
    "conntrack-tcp-timeout-close-wait",
    "conntrack-tcp-timeout-established",
    "conntrack-udp-timeout",
    "conntrack-udp-timeout-stream",
    "detect-local-mode",
    "feature-gates",
    "iptables-masquerade-bit",
    "iptables-min-sync-period",
    "iptables-sync-period",
    "ipvs-exclude-cidrs",
    "ipvs-min-sync-period",
    "ipvs-scheduler",
    "ipvs-sync-period",
    "ipvs-tcp-timeout",
    "ipvs-tcpfin-timeout",
    "ipvs-udp-timeout",
    "kube-api-burst",
    "kube-api-content-type",
    "kube-api-qps",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "machine-id-file",
    "oom-score-adj",
    "pod-bridge-interface",
    "pod-interface-name-prefix",
    "proxy-mode",
    "show-hidden-metrics-for-version",
    "v",
    "vmodule",
];

/// kube-proxy's unused flags that need no value.
pub const UNUSED_SWITCHES: [&str; 6] = [
    "bind-address-hard-fail",
    "iptables-localhost-nodeports",
    "ipvs-strict-arp",
    "log-json-split-stream",
    "log-text-split-stream",
    "profiling",
];

/// A KubeProxyConfiguration, translated into our settings.
pub struct ProxyConfig {
    pub settings: Table,
    /// The fields that we do not use.
    unused: Vec<String>,
    /// Whether kube-proxy would, by default, open NodePorts on every address of the host.
    has_wide_node_ports: bool,
}

/// Whether a file that is not TOML is meant as a KubeProxyConfiguration.
pub(crate) fn is_proxy_config(bytes: &[u8]) -> bool {
    let has_kind = |line: &str| !line.trim_start().starts_with('#') && line.contains(KIND);
    String::from_utf8_lossy(bytes).lines().any(has_kind)
}

/// Translates a KubeProxyConfiguration into our settings.
pub fn read(path: &Path, bytes: &[u8]) -> Result<ProxyConfig> {
    let text = String::from_utf8_lossy(bytes);
    let origin = |field: &str| Origin::File {
        path: path.into(),
        line: line_of(&text, field),
    };
    // kubeadm keeps the KubeProxyConfiguration among other YAML documents.
    let documents: Vec<Json> = serde_saphyr::from_multiple(&text).map_err(|error| {
        let error = error.to_string();
        let cause = error
            .lines()
            .next()
            .unwrap_or_default()
            .trim_start_matches("error: ");
        Error::new(&origin(""), format!("not valid YAML: {cause}"))
    })?;
    let Some(root) = documents.iter().find(|document| document["kind"] == KIND) else {
        let cause = format!(
            "has no `kind: {KIND}` at its top; of a ConfigMap, give the file that it holds"
        );
        return Err(Error::new(&origin(""), cause));
    };
    if root["apiVersion"] != VERSION {
        let cause = format!("only {VERSION} is known");
        return Err(Error::new(&origin("apiVersion"), cause).within("apiVersion"));
    }

    let fields = [&FIELDS[..], &[(masquerade_field(root), "masquerade_all")]].concat();
    let mut settings = Table::default();
    for (field, key) in &fields {
        let found = field.split('.').fold(root, |json, name| &json[name]);
        if let Some(value) = value(found, &origin(field)) {
            settings.set(key, value);
        }
    }
    let used: Vec<&str> = fields
        .iter()
        .map(|(field, _)| *field)
        .chain(["apiVersion", "kind"])
        .collect();
    Ok(ProxyConfig {
        settings,
        unused: unused(root, "", &used),
        has_wide_node_ports: root["mode"] != "nftables",
    })
}

/// Refuses kube-proxy's file and flags unless `replace_kube_proxy` is set.
pub(crate) fn refuse_unless_replacing(
    file: &Table,
    overrides: &Overrides,
    is_kube_proxy_file: bool,
) -> Result<()> {
    const KEY: &str = "replace_kube_proxy";
    let refuse = |origin, what: &str| {
        let hint = "is read only with --kubernetes node --replace-kube-proxy";
        let cause = format!("{what} is kube-proxy's, and {hint}");
        Err(Error::new(origin, cause))
    };
    let setting = overrides.settings.get(KEY).or(file.get(KEY));
    match overrides.kube_proxy_flags.first() {
        // A value that is neither true nor false gets its own error later.
        _ if setting.is_some_and(|value| parse::boolean(value).unwrap_or(true)) => Ok(()),
        _ if is_kube_proxy_file => refuse(&file.origin, "this file"),
        Some(flag) => refuse(&Origin::Default, &format!("--{flag}")),
        None => Ok(()),
    }
}

/// Returns the warnings for an operator who migrates from kube-proxy. They are logged only at
/// start.
pub fn startup_warnings(
    explicit: &Table,
    overrides: &Overrides,
    file: Option<&ProxyConfig>,
) -> Vec<Error> {
    let mut warnings = Vec::new();
    let mut name_all = |origin, kind, names: &[String]| {
        if !names.is_empty() {
            let names = names.join(", ");
            let cause = format!("these {kind} of kube-proxy mean nothing to Ringway: {names}");
            warnings.push(Error::new(origin, cause));
        }
    };
    if let Some(file) = file {
        name_all(&explicit.origin, "fields", &file.unused);
    }
    let flags = overrides.kube_proxy_flags.iter();
    let flags = Vec::from_iter(flags.map(|name| format!("--{name}")));
    name_all(&Origin::Default, "flags", &flags);
    if file.is_some_and(|file| file.has_wide_node_ports) && !explicit.has("nodeport_addresses") {
        let cause = "NodePorts are served only on the Node's primary addresses, where kube-proxy \
                     would use every address; set nodePortAddresses for more";
        warnings.push(Error::new(&explicit.origin, cause));
    }
    warnings
}

/// Names the `masqueradeAll` field of the proxy mode in use. IPVS mode uses that of iptables.
fn masquerade_field(root: &Json) -> &'static str {
    match root["mode"].as_str() {
        Some("nftables") => "nftables.masqueradeAll",
        _ => "iptables.masqueradeAll",
    }
}

/// Converts a field, unless it is empty: kubeadm writes every field, with an empty value for a
/// default.
fn value(json: &Json, origin: &Origin) -> Option<Value> {
    let data = match json {
        Json::Null => return None,
        Json::String(text) if text.is_empty() => return None,
        Json::Array(items) if items.is_empty() => return None,
        Json::String(text) => Data::Text(text.clone()),
        Json::Array(items) => Data::List(
            items
                .iter()
                .filter_map(|item| value(item, origin))
                .collect(),
        ),
        Json::Bool(_) | Json::Number(_) => Data::Text(json.to_string()),
        Json::Object(_) => Data::Table(Table::default()),
    };
    Some(Value::of(data, origin.clone()))
}

/// Lists the fields that are not in `used`. A section of which nothing is used is named as a whole.
fn unused(section: &Json, prefix: &str, used: &[&str]) -> Vec<String> {
    let mut names = Vec::new();
    for (name, inner) in section.as_object().into_iter().flatten() {
        let path = format!("{prefix}{name}");
        let inside = format!("{path}.");
        if used.iter().any(|field| field.starts_with(&inside)) {
            names.extend(unused(inner, &inside, used));
        } else if !used.contains(&path.as_str()) {
            names.push(path);
        }
    }
    names
}

/// Finds the line of a dotted `field` in block-style YAML. Returns 0 if that fails.
fn line_of(text: &str, field: &str) -> usize {
    let mut lines = text.lines().zip(1..);
    let mut find = |name: &str| {
        let opens = |line: &str| {
            let rest = line.trim_start().strip_prefix(name);
            rest.is_some_and(|rest| rest.starts_with(':'))
        };
        lines
            .find(|(line, _)| opens(line))
            .map_or(0, |(_, number)| number)
    };
    field.split('.').fold(0, |_, name| find(name))
}
