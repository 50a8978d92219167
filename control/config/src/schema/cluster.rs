//! Parsers for the settings that concern Kubernetes.

use hyper::Uri;
use ipnet::IpNet;

use crate::keys::parse::{self, UNSET};
use crate::keys::show::{Show, show_as, string};
use crate::keys::{Result, Value};

show_as!(string: Uri);

/// Where NodePorts are served.
#[derive(Clone, Debug, PartialEq)]
pub struct NodePortAddresses {
    /// Whether they are served on the Node's primary address of each family.
    pub primary: bool,
    /// They are also served on the host's addresses within these networks.
    pub networks: Vec<IpNet>,
}

impl NodePortAddresses {
    pub fn parse(value: &Value) -> Result<Self> {
        let items = value.list(|item| {
            if item.is(&["primary"]) {
                return Ok(None);
            }
            parse::networks(item).map(Some)
        })?;
        let addresses = Self {
            primary: items.contains(&None),
            networks: items.into_iter().flatten().flatten().collect(),
        };
        if !addresses.primary && addresses.networks.is_empty() {
            return Err(value.error("names no address; write primary, or some CIDRs"));
        }
        Ok(addresses)
    }
}

impl Show for NodePortAddresses {
    fn show(&self) -> String {
        let mut items = Vec::from_iter(self.networks.iter().map(IpNet::to_string));
        if self.primary {
            items.insert(0, "primary".to_owned());
        }
        string(items.join(","))
    }
}

pub(crate) fn api_server(value: &Value) -> Result<Uri> {
    let url = value.text()?.parse::<Uri>().ok();
    url.filter(|url| matches!(url.scheme_str(), Some("https" | "http")))
        .ok_or_else(|| value.invalid("is not a URL such as https://192.0.2.1:6443"))
}

/// Parses a Node's name, or takes the host's. Either is in lower case, as the kubelet registers it.
pub(crate) fn node_name(value: &Value) -> Result<String> {
    if value.is(UNSET) {
        let host = rustix::system::uname();
        return Ok(host.nodename().to_string_lossy().to_lowercase());
    }
    let name = parse::name(value)?.to_ascii_lowercase();
    if name.contains(|c: char| !c.is_ascii_alphanumeric() && !"-.".contains(c)) {
        return Err(value.invalid("is not a Node's name, which has letters, digits, `-` and `.`"));
    }
    Ok(name)
}
