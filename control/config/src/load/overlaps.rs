//! Finds the listener of each address, and refuses two that claim the same one.

use std::collections::HashMap;

use ringway_lb::{Host, ListenAddress};

use super::merge::Layers;
use crate::keys::{Mistakes, Result};
use crate::schema::{Desired, Name};
use crate::text::quote;

/// Bounds the work done on a mistyped range. It is far above any descriptor limit in use.
const MAX_ADDRESSES: usize = 1 << 20;

pub(super) type Owners<'a> = HashMap<ListenAddress, &'a Name>;

pub(super) fn assign<'a>(desired: &'a Desired, layers: &Layers) -> Result<Owners<'a>> {
    let mut owners = Owners::new();
    let mut mistakes = Mistakes::default();
    for (name, listener) in &desired.listeners {
        let refuse = |cause| {
            layers.listeners[&**name]
                .error("listen", cause)
                .within(name)
                .within("listener")
        };
        let ports = listener.listen.iter().map(|listen| listen.ports.len());
        if owners.len() + ports.sum::<usize>() > MAX_ADDRESSES {
            return Err(refuse(format!(
                "makes over {MAX_ADDRESSES} ports in all; narrow the ranges"
            )));
        }
        for address in listener.listen.iter().flat_map(|listen| listen.addresses()) {
            // A specific address may share a port with a wildcard, and takes precedence. Two
            // wildcards that overlap are a conflict.
            let conflicting: &[Host] = match address.host {
                Host::Any => &[
                    Host::Any,
                    Host::Ip([0u8; 4].into()),
                    Host::Ip([0u8; 16].into()),
                ],
                Host::Ip(ip) if ip.is_unspecified() => &[Host::Any, address.host],
                host => &[host],
            };
            if let Some(owner) = conflicting
                .iter()
                .find_map(|&host| owners.get(&ListenAddress { host, ..address }))
            {
                let origin = layers.listeners[&***owner].origin_of("listen");
                let owner = quote(owner);
                mistakes.add(refuse(format!(
                    "{address} is taken by listener {owner} ({origin}); change one"
                )));
                break;
            }
            owners.insert(address, name);
        }
    }
    mistakes.or(Some(owners))
}
