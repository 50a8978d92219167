//! The rules of transparent mode. A backend replies to the client's address, and these deliver the
//! reply to the socket that we bound to that address.

use crate::{Chain, Family, Marks, Route, Rule, Ruleset, nft};

/// Matches a packet for a socket that has `IP_TRANSPARENT` and is bound to one address.
pub const TRANSPARENT_SOCKET: &str = "socket transparent 1 socket wildcard 0";

/// Adds the nftables chains, routing rules and routes of transparent mode.
pub fn declare(state: &mut Ruleset, marks: Marks, route_table: u32) {
    deliver_marked(state, marks, route_table);
    let chains = &mut state.table(Family::Inet).chains;
    let deliver = nft!("meta mark set meta mark | {}", marks.deliver);
    // The rule matches any protocol, so that ICMP errors arrive too.
    let ours = nft!("{} {}", TRANSPARENT_SOCKET, deliver);
    let hook = nft!("type filter hook prerouting priority mangle");
    chains.insert(nft!("prerouting"), Chain::hooked(hook, vec![ours]));
    // Nothing jumps to this chain. A fragment has no port to find its socket by, and the mere
    // presence of `tproxy` makes the kernel reassemble fragments first, without conntrack.
    let reassemble = vec![nft!("meta l4proto udp tproxy to :1")];
    chains.insert(nft!("reassemble"), Chain::plain(reassemble));
}

/// Adds the rules and routes that deliver to this host whatever bears [`Marks::deliver`].
pub fn deliver_marked(state: &mut Ruleset, marks: Marks, route_table: u32) {
    for version in crate::sysctl::versions() {
        let rule = Rule {
            version,
            priority: 101,
            mark: marks.deliver,
            from_this_host: false,
            table: route_table,
        };
        // With the sysctl `src_valid_mark`, the kernel's reverse path check uses the packet's mark.
        // This rule makes that check use the main table and not our `local` route.
        let reverse_path = Rule {
            priority: 100,
            from_this_host: true,
            table: Route::MAIN_TABLE,
            ..rule
        };
        state.rules.extend([rule, reverse_path]);
        state.routes.insert(Route {
            table: route_table,
            destination: version.everything(),
            device: None,
        });
    }
}
