//! Brings the replies for a client's address to the socket that we dialled from it.

use crate::{Chain, Family, IpVersion, Marks, Route, Rule, Ruleset, nft};

pub fn declare(state: &mut Ruleset, marks: Marks, route_table: u32) {
    deliver_marked(state, marks, route_table);
    let chains = &mut state.table(Family::Inet).chains;
    // Of any protocol, so that ICMP errors arrive too.
    let ours = nft!(
        "socket transparent 1 socket wildcard 0 meta mark set meta mark | {}",
        marks.deliver
    );
    let hook = nft!("type filter hook prerouting priority mangle");
    chains.insert(nft!("prerouting"), Chain::hooked(hook, vec![ours]));
    // Nothing jumps here. A fragment has no port to find its socket by, and the mere presence of
    // `tproxy` has the kernel join fragments first, without conntrack.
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
        // With `src_valid_mark`, the way back to a packet's source is looked up with its mark.
        let reverse_path = Rule {
            priority: 100,
            from_this_host: true,
            table: Route::MAIN_TABLE,
            ..rule
        };
        state.rules.extend([rule, reverse_path]);
        state.routes.insert(Route {
            table: route_table,
            destination: IpVersion::everything(version),
            device: None,
        });
    }
}
