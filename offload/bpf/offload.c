// The two tc programs that carry offloaded flows. After a change, run `build` beside this file.

#include "tcp.h"
#include "udp.h"

#include <linux/if_packet.h>

// Sees what the peers send.
SEC("classifier")
int ringway_ingress(struct __sk_buff *skb)
{
    struct packet packet;
    struct view view;
    // A map lives as long as a program names it, and the next process may find no pin.
    asm volatile("" : : "r"(&notes));
    // A tagged frame comes by again on its VLAN device.
    if (skb->pkt_type != PACKET_HOST || skb->vlan_present ||
        !read_headers(skb, ETH_HLEN, INBOUND, &packet))
        return PASS;
    switch (packet.key.protocol) {
    case IPPROTO_TCP:
        return find_flow(&packet.key, &view) ? tcp_from_peer(skb, &packet, &view) : PASS;
    case IPPROTO_UDP:
        return find_flow(&packet.key, &view) ? udp_from_peer(skb, &packet, &view) : PASS;
    case IPPROTO_ICMP:
    case IPPROTO_ICMPV6:
        note_too_big(skb, &packet);
    }
    return PASS;
}

// Sees what our own sockets send.
SEC("classifier")
int ringway_egress(struct __sk_buff *skb)
{
    struct packet packet;
    struct view view;
    // A packet that came in on some device is being forwarded, by us or by the kernel.
    if (skb->ingress_ifindex || skb->vlan_present ||
        !read_headers(skb, ETH_HLEN, OUTBOUND, &packet))
        return PASS;
    switch (packet.key.protocol) {
    case IPPROTO_TCP: {
        int verdict = find_flow(&packet.key, &view) ? tcp_from_socket(skb, &packet, &view) : PASS;
        return verdict == PASS ? omit_options(skb, &packet) : verdict;
    }
    case IPPROTO_UDP:
        return find_flow(&packet.key, &view) ? udp_from_socket(skb, &packet, &view) : PASS;
    }
    return PASS;
}

// The kernel offers `bpf_check_mtu` only to programs under a licence that is compatible with the GPL.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
