// Path MTU discovery for carried flows.
//
// An ICMP "too big" is never passed from one leg to the other. Its MTU is noted, and the sender of
// a later segment that does not fit gets a message of our own making.
#pragma once

#include "segment.h"

#define ICMP_UNREACHABLE 3
#define ICMP_FRAGMENTATION_NEEDED 4
#define ICMPV6_PACKET_TOO_BIG 2

// The header is the same in both families, but for IPv4 the MTU has only the low 16 bits.
struct too_big {
    __u8 type;
    __u8 code;
    __u16 checksum;
    __u32 mtu;
};

// Notes the MTU in an ICMP message about a packet that we sent.
static __always_inline void note_too_big(struct __sk_buff *skb, struct packet *packet)
{
    struct too_big icmp;
    __u32 offset = transport_offset(packet);
    if (bpf_skb_load_bytes(skb, offset, &icmp, sizeof(icmp)))
        return;
    __u32 mtu = bpf_ntohl(icmp.mtu);
    if (packet->key.is_ipv6) {
        if (icmp.type != ICMPV6_PACKET_TOO_BIG)
            return;
    } else {
        if (icmp.type != ICMP_UNREACHABLE || icmp.code != ICMP_FRAGMENTATION_NEEDED)
            return;
        mtu &= 0xffff;
    }

    struct view view;
    offset += sizeof(icmp);
    if (!read_headers(skb, offset, OUTBOUND, packet) || !find_flow(&packet->key, &view) ||
        view.near->ifindex != skb->ifindex)
        return;
    if (packet->key.protocol == IPPROTO_TCP) {
        // The quoted segment must be one that is in flight (RFC 5927).
        __u32 seq = 0;
        offset += packet->ip_len + __builtin_offsetof(struct tcphdr, seq);
        if (bpf_skb_load_bytes(skb, offset, &seq, sizeof(seq)) ||
            !is_between(bpf_ntohl(seq), view.near->tcp.ack,
                        view.near->tcp.first_out + view.far->added + view.far->bytes))
            return;
    }
    if (mtu && (!view.near->mtu || mtu < view.near->mtu))
        view.near->mtu = mtu;
}

// Turns a segment into an ICMP message, which tells its sender that only `mtu` bytes fit.
static __always_inline int answer_too_big(struct __sk_buff *skb, struct packet *packet,
                                          const struct segment *segment, __u32 mtu)
{
    // A pending checksum offload may still fill in the quoted checksum. The quote is made to sum to
    // zero, so that this changes nothing, and so that it adds nothing to the ICMP checksum.
    struct tcphdr quote = {
        .source = segment->header.source,
        .dest = segment->header.dest,
        .seq = segment->header.seq,
        .doff = sizeof(quote) / 4,
    };
    quote.window = fold_checksum(bpf_csum_diff(0, 0, (__be32 *)&quote, sizeof(quote), 0));

    struct too_big icmp = { .mtu = bpf_htonl(mtu) };
    __u32 ip_len = packet->key.is_ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
    __u32 icmp_len = sizeof(icmp) + ip_len + sizeof(quote);
    union ip_header ip = {};
    // The bytes behind an IPv4 header are zero in this union.
    __u32 sum = bpf_csum_diff(0, 0, (__be32 *)&packet->ip, sizeof(packet->ip), 0);
    if (packet->key.is_ipv6) {
        ip.v6.version = 6;
        ip.v6.payload_len = bpf_htons(icmp_len);
        ip.v6.nexthdr = IPPROTO_ICMPV6;
        ip.v6.hop_limit = HOP_LIMIT;
        ip.v6.saddr = packet->ip.v6.daddr;
        ip.v6.daddr = packet->ip.v6.saddr;
        icmp.type = ICMPV6_PACKET_TOO_BIG;
        __u32 rest_of_pseudo_header = bpf_htonl(icmp_len + IPPROTO_ICMPV6);
        sum = bpf_csum_diff(0, 0, (__be32 *)&ip.v6.saddr, 2 * sizeof(ip.v6.saddr), sum);
        sum = bpf_csum_diff(0, 0, &rest_of_pseudo_header, sizeof(rest_of_pseudo_header), sum);
    } else {
        ip.v4.version = 4;
        ip.v4.ihl = sizeof(ip.v4) / 4;
        ip.v4.tot_len = bpf_htons(ip_len + icmp_len);
        ip.v4.ttl = HOP_LIMIT;
        ip.v4.protocol = IPPROTO_ICMP;
        ip.v4.saddr = packet->ip.v4.daddr;
        ip.v4.daddr = packet->ip.v4.saddr;
        ip.v4.check = fold_checksum(bpf_csum_diff(0, 0, (__be32 *)&ip.v4, sizeof(ip.v4), 0));
        icmp.type = ICMP_UNREACHABLE;
        icmp.code = ICMP_FRAGMENTATION_NEEDED;
    }
    icmp.checksum = fold_checksum(bpf_csum_diff(0, 0, (__be32 *)&icmp, sizeof(icmp), sum));

    if (bpf_skb_change_tail(skb, segment->offset + sizeof(quote), 0) ||
        bpf_skb_store_bytes(skb, segment->offset, &quote, sizeof(quote), BPF_F_RECOMPUTE_CSUM) ||
        bpf_skb_adjust_room(skb, ip_len + sizeof(icmp), BPF_ADJ_ROOM_MAC, 0) ||
        bpf_skb_store_bytes(skb, ETH_HLEN, &ip, ip_len, BPF_F_RECOMPUTE_CSUM) ||
        bpf_skb_store_bytes(skb, ETH_HLEN + ip_len, &icmp, sizeof(icmp), BPF_F_RECOMPUTE_CSUM))
        return DROP;
    return send_through(skb->ifindex);
}
