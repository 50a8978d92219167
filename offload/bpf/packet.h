// Reading and readdressing IPv4 and IPv6 packets on Ethernet.
//
// Packets are changed only through helpers. One direct write would make the kernel copy every
// cloned packet that passes the hook, whether it is ours or not.
#pragma once

#include "layout.h"

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>

// Leaves a packet to the hook's next filter, and then to the kernel.
#define PASS TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT

#define HOP_LIMIT 64
#define ECN_MASK 3
#define IP_DONT_FRAGMENT 0x4000
#define IP_FRAGMENT_MASK 0x3fff
// No peer can make the other one lower its MTU below this, which is the least that IPv6 allows.
#define MTU_FLOOR 1280

union ip_header {
    struct iphdr v4;
    struct ipv6hdr v6;
};

struct ports {
    __u16 source;
    __u16 destination;
};

struct packet {
    union ip_header ip;
    struct key key;
    // The length of the IP header, and that of the packet from there on.
    __u32 ip_len;
    __u32 len;
};

// Whether the remote end of a key is a packet's source or its destination.
enum direction { INBOUND, OUTBOUND };

// Reads the IP header at `offset`, and the ports behind it. It refuses fragments and IPv4 options.
// An IPv6 extension header reads as an unknown protocol.
static __always_inline bool read_headers(struct __sk_buff *skb, __u32 offset,
                                         enum direction direction, struct packet *packet)
{
    struct key *key = &packet->key;
    __u32 *source = direction == INBOUND ? key->remote : key->local;
    __u32 *destination = direction == INBOUND ? key->local : key->remote;
    __builtin_memset(packet, 0, sizeof(*packet));

    if (skb->protocol == bpf_htons(ETH_P_IP)) {
        struct iphdr *ip = &packet->ip.v4;
        if (bpf_skb_load_bytes(skb, offset, ip, sizeof(*ip)) || ip->version != 4 || ip->ihl != 5 ||
            ip->frag_off & bpf_htons(IP_FRAGMENT_MASK))
            return false;
        *source = ip->saddr;
        *destination = ip->daddr;
        key->protocol = ip->protocol;
        packet->ip_len = sizeof(*ip);
        packet->len = bpf_ntohs(ip->tot_len);
    } else if (skb->protocol == bpf_htons(ETH_P_IPV6)) {
        struct ipv6hdr *ip = &packet->ip.v6;
        if (bpf_skb_load_bytes(skb, offset, ip, sizeof(*ip)) || ip->version != 6)
            return false;
        __builtin_memcpy(source, &ip->saddr, sizeof(ip->saddr));
        __builtin_memcpy(destination, &ip->daddr, sizeof(ip->daddr));
        key->protocol = ip->nexthdr;
        key->is_ipv6 = true;
        packet->ip_len = sizeof(*ip);
        packet->len = ip->payload_len ? sizeof(*ip) + bpf_ntohs(ip->payload_len) : 0;
    } else {
        return false;
    }
    // A GSO packet of more than 64 KiB states no length.
    if (!packet->len && skb->gso_size)
        packet->len = skb->len - offset;

    struct ports ports;
    if (bpf_skb_load_bytes(skb, offset + packet->ip_len, &ports, sizeof(ports)))
        return false;
    key->remote_port = direction == INBOUND ? ports.source : ports.destination;
    key->local_port = direction == INBOUND ? ports.destination : ports.source;
    return true;
}

// Where the header behind the IP header begins.
static __always_inline __u32 transport_offset(const struct packet *packet)
{
    return ETH_HLEN + packet->ip_len;
}

// Whether the packet has the bytes that it claims, and `header_len` of them behind its IP header.
static __always_inline bool is_whole(const struct __sk_buff *skb, const struct packet *packet,
                                     __u32 header_len)
{
    return packet->ip_len + header_len <= packet->len && ETH_HLEN + packet->len <= skb->len;
}

// The length on the wire of the packet, or of each segment that GSO will cut it into.
static __always_inline __u32 wire_len(const struct __sk_buff *skb, const struct packet *packet,
                                      __u32 header_len)
{
    __u32 segment_len = packet->ip_len + header_len + skb->gso_size;
    return skb->gso_size && segment_len < packet->len ? segment_len : packet->len;
}

// The MTU of the device that leads to a peer, or 0 if the device is gone.
static __always_inline __u32 device_mtu(struct __sk_buff *skb, const struct leg *leg)
{
    __u32 mtu = 0;
    bpf_check_mtu(skb, leg->ifindex, &mtu, 0, 0);
    return mtu;
}

static __always_inline __u16 fold_checksum(__u32 sum)
{
    sum = (sum & 0xffff) + (sum >> 16);
    return ~(sum + (sum >> 16));
}

// Turns a peer's packet into one from us to the peer of `to`. The transport checksum is at
// `checksum_offset`, and `checksum_flags` are for `bpf_l4_csum_replace`.
static __always_inline bool readdress(struct __sk_buff *skb, struct packet *packet,
                                      const struct leg *to, __u32 checksum_offset,
                                      __u64 checksum_flags)
{
    struct key *old = &packet->key;
    const struct key *new = &to->key;
    union ip_header ip = packet->ip;
    long failed;

    // As in the relay, a peer's DSCP does not pass.
    if (old->is_ipv6) {
        __builtin_memcpy(&ip.v6.saddr, new->local, sizeof(ip.v6.saddr));
        __builtin_memcpy(&ip.v6.daddr, new->remote, sizeof(ip.v6.daddr));
        ip.v6.hop_limit = HOP_LIMIT;
        ip.v6.priority = 0;
        ip.v6.flow_lbl[0] &= 0x3f;
        failed = bpf_skb_store_bytes(skb, ETH_HLEN, &ip.v6, sizeof(ip.v6), BPF_F_RECOMPUTE_CSUM);
    } else {
        ip.v4.saddr = new->local[0];
        ip.v4.daddr = new->remote[0];
        ip.v4.ttl = HOP_LIMIT;
        ip.v4.tos &= ECN_MASK;
        // A peer must not choose the id of our fragments, or they could join another flow's.
        ip.v4.frag_off = bpf_htons(IP_DONT_FRAGMENT);
        // The sender is not told of so narrow a path, so the router must fragment.
        if (to->mtu && to->mtu < MTU_FLOOR) {
            ip.v4.frag_off = 0;
            ip.v4.id = bpf_get_prandom_u32();
        }
        // The checksum is adjusted and not made anew, so that a damaged header stays invalid.
        __u32 sum = bpf_csum_diff((__be32 *)&packet->ip.v4, sizeof(ip.v4), (__be32 *)&ip.v4,
                                  sizeof(ip.v4), (__u16)~ip.v4.check);
        ip.v4.check = fold_checksum(sum);
        failed = bpf_skb_store_bytes(skb, ETH_HLEN, &ip.v4, sizeof(ip.v4), 0);
    }

    // The order of words does not matter to a checksum, so the two keys can be compared as they are.
    __u32 addresses_len = __builtin_offsetof(struct key, remote_port);
    __u32 change = bpf_csum_diff((__be32 *)old, addresses_len, (__be32 *)new, addresses_len, 0);
    __u32 old_ports = (__u32)old->remote_port << 16 | old->local_port;
    __u32 new_ports = (__u32)new->remote_port << 16 | new->local_port;
    struct ports ports = { new->local_port, new->remote_port };
    return !failed &&
           !bpf_skb_store_bytes(skb, transport_offset(packet), &ports, sizeof(ports), 0) &&
           !bpf_l4_csum_replace(skb, checksum_offset, 0, change, checksum_flags | BPF_F_PSEUDO_HDR) &&
           !bpf_l4_csum_replace(skb, checksum_offset, old_ports, new_ports, checksum_flags | 4);
}

// Sends a packet through a device, to the next hop that the routing table has for it there.
static __always_inline int send_through(__u32 ifindex)
{
    return bpf_redirect_neigh(ifindex, 0, 0, 0);
}
