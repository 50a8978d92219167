//! What a Service asks of the allocator: in its spec, and in MetalLB's annotations.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ringway_config::text::{bare_ip, quote};
use serde::Deserialize;
use serde_json::Value;

/// MetalLB's prefixes. Where a Service has an annotation under both, the first counts.
const PREFIXES: [&str; 2] = ["metallb.io", "metallb.universe.tf"];

#[derive(Debug, PartialEq)]
pub(super) struct Request {
    /// The addresses that it is pinned to, or why they cannot be read.
    pub(super) addresses: Result<Vec<IpAddr>, String>,
    /// The field or annotation that names them.
    pub(super) addresses_source: String,
    /// The annotation that names a pool, and that name.
    pub(super) pool: Option<(String, String)>,
    /// Services with the same key may share an address.
    pub(super) sharing_key: Option<String>,
    /// The selector of a Service with `externalTrafficPolicy: Local`, and otherwise empty. Services
    /// on one address must agree in it, since one node has to suit them all.
    pub(super) local_selector: BTreeMap<String, String>,
    pub(super) labels: BTreeMap<String, String>,
    /// Whether an address of one family is enough for a dual-stack Service.
    pub(super) prefers_dual_stack: bool,
}

impl Request {
    /// Returns the addresses that the Service asks for, or none if they cannot be read.
    pub(super) fn pins(&self) -> &[IpAddr] {
        self.addresses.as_deref().unwrap_or_default()
    }

    pub(super) fn read(metadata: &Value, spec: &Value) -> Self {
        let annotation = |key: &str| {
            let found = PREFIXES.into_iter().find_map(|prefix| {
                let name = format!("{prefix}/{key}");
                let text = metadata["annotations"][&name].as_str()?;
                Some((name, text.trim().to_owned()))
            });
            found.filter(|(_, text)| !text.is_empty())
        };
        let field = spec["loadBalancerIP"].as_str().unwrap_or_default().trim();
        let (addresses_source, text) = annotation("loadBalancerIPs")
            .unwrap_or_else(|| ("loadBalancerIP".to_owned(), field.to_owned()));
        let map = |value| BTreeMap::deserialize(value).unwrap_or_default();
        let is_local = spec["externalTrafficPolicy"] == "Local";
        Self {
            addresses: addresses(&text, field),
            addresses_source,
            pool: annotation("address-pool"),
            sharing_key: annotation("allow-shared-ip").map(|(_, key)| key),
            local_selector: map(if is_local {
                &spec["selector"]
            } else {
                &Value::Null
            }),
            labels: map(&metadata["labels"]),
            prefers_dual_stack: spec["ipFamilyPolicy"] == "PreferDualStack",
        }
    }
}

/// Parses a list of at most one address of each family, which must include that in `field`, if any.
fn addresses(text: &str, field: &str) -> Result<Vec<IpAddr>, String> {
    let parts = text.split(',').map(str::trim).filter(|it| !it.is_empty());
    let read = |part| bare_ip(part).ok_or_else(|| format!("{} is not an IP address", quote(part)));
    let addresses: Vec<IpAddr> = parts.map(read).collect::<Result<_, _>>()?;
    let ipv4_count = addresses.iter().filter(|ip| ip.is_ipv4()).count();
    if ipv4_count > 1 || addresses.len() - ipv4_count > 1 {
        return Err(format!("{} has two addresses of one family", quote(text)));
    }
    if !field.is_empty() && !bare_ip(field).is_some_and(|ip| addresses.contains(&ip)) {
        return Err(format!("{} disagrees with loadBalancerIP", quote(text)));
    }
    Ok(addresses)
}
