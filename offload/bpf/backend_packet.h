// Finding the TCP connection that a packet belongs to, and this host's socket for it.
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/tcp.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define IP_MORE_FRAGMENTS 0x2000
#define IP_FRAGMENT_OFFSET 0x1fff
#define IPV6_FRAGMENT_OFFSET 0xfff8
#define MAX_EXTENSION_HEADERS 4
#define ICMP_HEADER_LEN 8

// An IPv6 address, or an IPv4 address that is mapped to one.
struct address {
    __u32 words[4];
};

struct flow {
    struct address client;
    struct address vip;
    union {
        struct {
            __u16 client_port;
            __u16 port;
        };
        // In the key of a fragmented packet.
        __u32 fragment_id;
    };
};

enum fragment { WHOLE, FIRST_FRAGMENT, LATER_FRAGMENT };

struct ip {
    struct address source;
    struct address destination;
    // Where the next header begins, and what it is.
    __u32 payload;
    __u32 protocol;
    enum fragment fragment;
    __u32 fragment_id;
};

// A TCP segment, or an ICMP error about one that a backend has sent.
struct packet {
    struct ip ip;
    struct flow flow;
    // All zero for an ICMP error.
    struct tcphdr tcp;
};

enum socket_kind { NO_SOCKET, TIME_WAIT_SOCKET, LIVE_SOCKET };

static __always_inline struct address mapped(__be32 ipv4)
{
    return (struct address){ { 0, 0, bpf_htonl(0xffff), ipv4 } };
}

static __always_inline bool is_mapped(const struct address *address)
{
    return !address->words[0] && !address->words[1] && address->words[2] == bpf_htonl(0xffff);
}

static __always_inline bool is_ipv4(const struct __sk_buff *skb)
{
    return skb->protocol == bpf_htons(ETH_P_IP);
}

static __always_inline bool read_ipv4(struct __sk_buff *skb, __u32 offset, struct ip *ip)
{
    struct iphdr header;
    if (bpf_skb_load_bytes(skb, offset, &header, sizeof(header)) || header.ihl < 5)
        return false;
    ip->source = mapped(header.saddr);
    ip->destination = mapped(header.daddr);
    ip->payload = offset + 4 * header.ihl;
    ip->protocol = header.protocol;
    ip->fragment_id = header.id;
    if (header.frag_off & bpf_htons(IP_FRAGMENT_OFFSET))
        ip->fragment = LATER_FRAGMENT;
    else if (header.frag_off & bpf_htons(IP_MORE_FRAGMENTS))
        ip->fragment = FIRST_FRAGMENT;
    return true;
}

static __always_inline bool read_ipv6(struct __sk_buff *skb, __u32 offset, struct ip *ip)
{
    struct ipv6hdr header;
    if (bpf_skb_load_bytes(skb, offset, &header, sizeof(header)))
        return false;
    __builtin_memcpy(&ip->source, &header.saddr, sizeof(ip->source));
    __builtin_memcpy(&ip->destination, &header.daddr, sizeof(ip->destination));
    ip->payload = offset + sizeof(header);
    ip->protocol = header.nexthdr;

    for (int i = 0; i < MAX_EXTENSION_HEADERS && ip->fragment != LATER_FRAGMENT; i++) {
        // The last two fields are those of a Fragment header.
        struct {
            __u8 next;
            __u8 len;
            __be16 offset;
            __be32 id;
        } extension;
        bool is_fragment = ip->protocol == IPPROTO_FRAGMENT;
        if (!is_fragment && ip->protocol != IPPROTO_HOPOPTS && ip->protocol != IPPROTO_ROUTING &&
            ip->protocol != IPPROTO_DSTOPTS)
            break;
        if (bpf_skb_load_bytes(skb, ip->payload, &extension, sizeof(extension)))
            return false;
        ip->protocol = extension.next;
        ip->payload += sizeof(extension) * (is_fragment ? 1 : 1 + extension.len);
        if (is_fragment) {
            bool is_later = extension.offset & bpf_htons(IPV6_FRAGMENT_OFFSET);
            ip->fragment = is_later ? LATER_FRAGMENT : FIRST_FRAGMENT;
            ip->fragment_id = extension.id;
        }
    }
    return true;
}

// Reads the IP header at `offset`, which is of the frame's own version.
static __always_inline bool read_ip(struct __sk_buff *skb, __u32 offset, struct ip *ip)
{
    __builtin_memset(ip, 0, sizeof(*ip));
    if (is_ipv4(skb))
        return read_ipv4(skb, offset, ip);
    return skb->protocol == bpf_htons(ETH_P_IPV6) && read_ipv6(skb, offset, ip);
}

static __always_inline bool is_icmp_error(struct __sk_buff *skb, const struct ip *ip)
{
    __u8 type;
    if (ip->protocol != (is_ipv4(skb) ? IPPROTO_ICMP : IPPROTO_ICMPV6) ||
        bpf_skb_load_bytes(skb, ip->payload, &type, sizeof(type)))
        return false;
    return is_ipv4(skb) ? type == 3 || type == 11 || type == 12 : type >= 1 && type <= 4;
}

// Completes a packet whose IP header has been read. Returns false if it names no TCP connection.
static __always_inline bool read_flow(struct __sk_buff *skb, struct packet *packet)
{
    const struct ip *ip = &packet->ip;
    struct flow *flow = &packet->flow;
    __builtin_memset(&packet->tcp, 0, sizeof(packet->tcp));
    flow->vip = ip->destination;
    if (ip->fragment == LATER_FRAGMENT)
        return false;
    if (ip->protocol == IPPROTO_TCP) {
        if (bpf_skb_load_bytes(skb, ip->payload, &packet->tcp, sizeof(packet->tcp)))
            return false;
        flow->client = ip->source;
        flow->client_port = packet->tcp.source;
        flow->port = packet->tcp.dest;
        return true;
    }

    // An error quotes a reply, so the client is the quoted packet's destination.
    struct ip reply;
    __u16 ports[2];
    if (!is_icmp_error(skb, ip) || !read_ip(skb, ip->payload + ICMP_HEADER_LEN, &reply) ||
        reply.protocol != IPPROTO_TCP || reply.fragment == LATER_FRAGMENT ||
        bpf_skb_load_bytes(skb, reply.payload, ports, sizeof(ports)))
        return false;
    flow->client = reply.destination;
    flow->client_port = ports[1];
    flow->port = ports[0];
    return true;
}

// Whether the packet completes a handshake for which the listener has sent a SYN cookie.
static __always_inline bool has_cookie(struct __sk_buff *skb, struct packet *packet,
                                       struct bpf_sock *listener)
{
    // An IPv4 header is shorter, but a TCP header follows it.
    struct ipv6hdr ip;
    return packet->tcp.ack && !bpf_skb_load_bytes(skb, ETH_HLEN, &ip, sizeof(ip)) &&
           !bpf_tcp_check_syncookie(listener, &ip, sizeof(ip), &packet->tcp, sizeof(packet->tcp));
}

// Looks for the packet's connection on this host. A handshake counts, and a listener does not.
static __always_inline enum socket_kind find_socket(struct __sk_buff *skb, struct packet *packet)
{
    const struct flow *flow = &packet->flow;
    struct bpf_sock_tuple tuple;
    struct bpf_sock *socket;
    if (is_ipv4(skb)) {
        tuple.ipv4.saddr = flow->client.words[3];
        tuple.ipv4.daddr = flow->vip.words[3];
        tuple.ipv4.sport = flow->client_port;
        tuple.ipv4.dport = flow->port;
        socket = bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
    } else {
        __builtin_memcpy(tuple.ipv6.saddr, &flow->client, sizeof(flow->client));
        __builtin_memcpy(tuple.ipv6.daddr, &flow->vip, sizeof(flow->vip));
        tuple.ipv6.sport = flow->client_port;
        tuple.ipv6.dport = flow->port;
        socket = bpf_skc_lookup_tcp(skb, &tuple, sizeof(tuple.ipv6), BPF_F_CURRENT_NETNS, 0);
    }
    if (!socket)
        return NO_SOCKET;

    enum socket_kind found = LIVE_SOCKET;
    __u32 state = socket->state;
    if (state == BPF_TCP_TIME_WAIT)
        found = TIME_WAIT_SOCKET;
    else if (state == BPF_TCP_LISTEN && !has_cookie(skb, packet, socket))
        found = NO_SOCKET;
    bpf_sk_release(socket);
    return found;
}
