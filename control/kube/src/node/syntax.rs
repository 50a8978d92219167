//! The pieces of nftables syntax that the rules of both paths use.

use ringway_host::{Chain, IpVersion, NftExpr, nft};

/// The chain that refuses a packet, with a reset or an ICMP error.
pub(super) const REFUSE: &str = "refuse";

/// Matches a TCP packet that does not open a connection.
pub(super) const NOT_SYN: &str = "tcp flags & (syn | ack) != syn";

/// Returns the name of a set, of which there is one for each IP version.
pub(super) fn set(version: IpVersion, name: &'static str) -> NftExpr {
    nft!("{}_{}", version, name)
}

/// Returns the type of an IP address.
pub(super) fn address_type(version: IpVersion) -> &'static str {
    version.pick("ipv4_addr", "ipv6_addr")
}

/// Returns the definition of a set of frontends, without its flags.
pub(super) fn frontends_type(version: IpVersion) -> NftExpr {
    nft!("type {} . inet_proto . inet_service", address_type(version))
}

/// Returns the key of a packet's destination in a set of frontends.
pub(super) fn destination(version: IpVersion) -> NftExpr {
    nft!("{} daddr . meta l4proto . th dport", version)
}

/// Matches packets whose destination is in the set of frontends `name`.
pub(super) fn to(version: IpVersion, name: &'static str) -> NftExpr {
    nft!("{} @{}", destination(version), set(version, name))
}

/// Matches packets whose source is in the set of frontends `name`.
pub(super) fn from(version: IpVersion, name: &'static str) -> NftExpr {
    nft!(
        "{} saddr . meta l4proto . th sport @{}",
        version,
        set(version, name)
    )
}

pub(super) fn refuse_chain() -> Chain {
    let reset = nft!("meta l4proto tcp reject with tcp reset");
    Chain::plain(vec![reset, nft!("reject")])
}
