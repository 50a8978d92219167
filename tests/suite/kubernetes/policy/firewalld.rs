//! Rules in the shape that firewalld gives nftables and iptables, with its default zone.

use ringway_tests::Lab;

use super::iptables::{Backend, FAMILIES};

pub(super) fn install_in_nftables(lab: &Lab) {
    let start = "ct state { established, related } accept; ct status dnat accept; \
                 iifname lo accept; ct state invalid drop";
    let reject = "reject with icmpx admin-prohibited";
    lab.host().nft(&format!(
        "table inet firewalld {{
           chain filter_IN_public {{ meta l4proto {{ icmp, ipv6-icmp }} accept;
             tcp dport 22 accept; {reject}; }};
           chain filter_FWD_public {{ oifname eth0 accept; {reject}; }};
           chain filter_INPUT_ZONES {{ iifname eth0 goto filter_IN_public; goto filter_IN_public; }};
           chain filter_FORWARD_ZONES {{ iifname eth0 goto filter_FWD_public; goto filter_FWD_public; }};
           chain filter_INPUT {{ type filter hook input priority 10;
             {start}; jump filter_INPUT_ZONES; {reject}; }};
           chain filter_FORWARD {{ type filter hook forward priority 10;
             {start}; jump filter_FORWARD_ZONES; {reject}; }}; }}"
    ));
}

pub(super) fn install_in_iptables(lab: &Lab, backend: Backend) {
    for family in FAMILIES {
        let icmp = ["icmp", "ipv6-icmp"][family];
        let mut rules = format!(
            "-A IN_public -p {icmp} -j ACCEPT
             -A IN_public -p tcp --dport 22 -j ACCEPT
             -A FWD_public -o eth0 -j ACCEPT\n"
        );
        for (hook, zone) in [("INPUT", "IN_public"), ("FORWARD", "FWD_public")] {
            rules += &format!(
                "-A {hook} -m conntrack --ctstate RELATED,ESTABLISHED,DNAT -j ACCEPT
                 -A {hook} -i lo -j ACCEPT
                 -A {hook} -m conntrack --ctstate INVALID -j DROP
                 -A {hook} -j {hook}_ZONES
                 -A {hook} -j REJECT
                 -A {hook}_ZONES -i eth0 -g {zone}
                 -A {hook}_ZONES -g {zone}
                 -A {zone} -j REJECT\n"
            );
        }
        backend.add(lab, family, "filter", &rules);
    }
}
