//! Turns BGP peers into values for the Helm chart, which runs the BGP daemon.

use ringway_config::keys::{self, Origin, parse};
use ringway_config::text::bare_ip;

use super::object::Object;
use super::yaml::field;
use crate::directive::Directive;
use crate::plan::Table;

/// MetalLB's defaults.
const HOLD_SECS: u64 = 90;
const BFD_MILLIS: u32 = 300;

/// What the chart has once for all peers.
#[derive(Clone, Copy, PartialEq)]
struct Shared {
    local_asn: u32,
    hold_secs: u64,
    bfd_millis: Option<u32>,
}

/// Returns the lines of a values file, or none if there is no peer.
pub(super) fn values(
    peers: &[Object<'_>],
    profiles: &[Object<'_>],
    pools: &[Table],
) -> Vec<String> {
    let mut common = None;
    let mut entries = Vec::new();
    for peer in peers {
        let Some((entry, shared)) = read(peer, profiles) else {
            let reason = "the chart needs a peer's address and both AS numbers";
            peer.root.take_whole().left_out(reason);
            continue;
        };
        let first = *common.get_or_insert(shared);
        if first.local_asn != shared.local_asn {
            peer.root
                .left_out("the chart has one `localASN` for all peers");
            continue;
        } else if first != shared {
            peer.root
                .approximated("all peers have the first one's hold time and BFD");
        }
        let how = "the edge speaks no BGP itself; the chart's values at the end run BIRD";
        peer.root.approximated(how);
        entries.push(format!("      - {{ {entry} }}"));
    }
    for profile in profiles {
        profile
            .root
            .take_whole()
            .approximated("of a profile, the chart takes the interval");
    }
    let Some(shared) = common else {
        return Vec::new();
    };
    let mut lines = Vec::from(
        [
            "The same as values for the Helm chart, with the BGP peers:",
            "edge:",
            "  enabled: true",
            "  claimClassless: true",
            "  announce: route",
            "  addressPools:",
        ]
        .map(str::to_owned),
    );
    for pool in pools.iter().filter(|pool| !pool.is_commented_out) {
        lines.push(format!(
            "    {}:",
            pool.header.trim_start_matches("address_pools.")
        ));
        for entry in &pool.keys.0 {
            let key = entry.key.replace("_a", "A").replace("_s", "S");
            lines.push(format!("      {key}: {}", entry.value));
        }
    }
    lines.push("  bgp:".to_owned());
    lines.push(format!("    localASN: {}", shared.local_asn));
    lines.push(format!("    holdTimeSeconds: {}", shared.hold_secs));
    if let Some(millis) = shared.bfd_millis {
        lines.push("    bfd: true".to_owned());
        lines.push(format!("    bfdIntervalMilliseconds: {millis}"));
    }
    lines.push("    peers:".to_owned());
    lines.extend(entries);
    lines
}

/// Reads a peer as the fields of its entry in `peers`, and what it shares with the others.
fn read(peer: &Object<'_>, profiles: &[Object<'_>]) -> Option<(String, Shared)> {
    let number = |field: &Directive| field.number(field.arg(0), 1..=u32::MAX);
    let address = bare_ip(peer.field("peerAddress", "peer-address")?.arg(0))?;
    let asn = number(peer.field("peerASN", "peer-asn")?)?;
    let mut entry = format!("address: \"{address}\", asn: {asn}");
    let port = peer.field("peerPort", "peer-port");
    if let Some(port) = port.and_then(|it| it.number(it.arg(0), 1..=65535)) {
        entry += &format!(", port: {port}");
    }
    if peer
        .field("ebgpMultiHop", "ebgp-multihop")
        .is_some_and(|it| it.arg(0) == "true")
    {
        entry += ", multihop: true";
    }
    for secret in ["password", "passwordSecret"] {
        if let Some(secret) = field(peer.spec, secret).filter(|it| it.has_text()) {
            let reason = "a secret is not copied; add it to the peer's values as `password`";
            secret.take_whole().left_out(reason);
        }
    }
    for (new, old) in [
        ("keepaliveTime", "keepalive-time"),
        ("connectTime", "connect-time"),
        ("routerID", "router-id"),
    ] {
        if let Some(field) = peer.field(new, old) {
            field.approximated("BIRD makes its own choice");
        }
    }
    let hold_time = peer.field("holdTime", "hold-time").and_then(|field| {
        let time = parse::duration(&keys::Value::new(field.arg(0), Origin::Default));
        time.inspect_err(|error| field.left_out(error.to_string()))
            .ok()
    });
    let bfd_millis = peer.field("bfdProfile", "bfd-profile").map(|name| {
        let profile = profiles.iter().find(|it| it.name == name.arg(0));
        let interval = profile.and_then(|it| it.field("receiveInterval", "receive-interval"));
        interval.and_then(number).unwrap_or(BFD_MILLIS)
    });
    let shared = Shared {
        local_asn: number(peer.field("myASN", "my-asn")?)?,
        hold_secs: hold_time
            .map(|it| it.as_secs())
            .filter(|&it| it > 0)
            .unwrap_or(HOLD_SECS),
        bfd_millis,
    };
    Some((entry, shared))
}
