// Joins the two legs of a UDP flow.
//
// The sockets stay in use. They get whatever is not forwarded here: fragments, datagrams that are
// too big for the way out, those from an unusual device, and ICMP errors.
#pragma once

#include "packet.h"

#include <linux/udp.h>

// Forwarding waits until the relay has passed on the datagrams that it got, so as not to overtake
// them. It waits no longer than this, since the relay may have dropped some.
#define MAX_WAIT_NS (1000 * 1000 * 1000)

static __always_inline __u32 count_datagrams(const struct __sk_buff *skb, __u32 payload_len)
{
    return skb->gso_size ? (payload_len + skb->gso_size - 1) / skb->gso_size : 1;
}

static __always_inline int udp_from_peer(struct __sk_buff *skb, struct packet *packet,
                                         const struct view *view)
{
    struct leg *from = view->near, *to = view->far;
    struct flow *flow = view->flow;
    struct udphdr header;
    __u32 offset = transport_offset(packet);
    __u32 state = state_of(flow);
    if ((state != OFFERED && state != CARRIED) || !is_whole(skb, packet, sizeof(header)) ||
        bpf_skb_load_bytes(skb, offset, &header, sizeof(header)) ||
        packet->ip_len + bpf_ntohs(header.len) != packet->len)
        return PASS;
    __u32 payload_len = bpf_ntohs(header.len) - sizeof(header);
    __u32 datagrams = count_datagrams(skb, payload_len);
    __u64 now = bpf_ktime_get_ns();

    bool has_path = from->ifindex == skb->ifindex && to->ifindex;
    if (!(from->flags & FORWARDING)) {
        bool is_relay_behind = (__s32)(from->udp.read - to->udp.written) > 0;
        if (!has_path || (is_relay_behind && now - flow->offered_ns < MAX_WAIT_NS)) {
            __sync_fetch_and_add(&from->udp.read, datagrams);
            return PASS;
        }
        __sync_fetch_and_or(&from->flags, FORWARDING);
        change_state(flow, OFFERED, CARRIED);
    }
    __u32 len = wire_len(skb, packet, sizeof(header));
    if (!has_path || len > device_mtu(skb, to) || (to->mtu && len > to->mtu))
        return PASS;

    __u32 checksum_offset = offset + __builtin_offsetof(struct udphdr, check);
    if (!readdress(skb, packet, to, checksum_offset, BPF_F_MARK_MANGLED_0))
        return DROP;
    __sync_fetch_and_add(&from->bytes, payload_len);
    __sync_fetch_and_add(&from->datagrams, datagrams);
    flow->active_ns = now;
    return send_through(to->ifindex);
}

// Learns the device that leads to a peer.
static __always_inline int udp_from_socket(struct __sk_buff *skb, const struct packet *packet,
                                           const struct view *view)
{
    struct leg *leg = view->near;
    // Under NAT, another socket's packets can bear this leg's addresses.
    if (bpf_get_socket_cookie(skb) != leg->cookie || !is_whole(skb, packet, sizeof(struct udphdr)))
        return PASS;
    // The route has changed, or one device is stacked on another.
    if (leg->ifindex && leg->ifindex != skb->ifindex) {
        change_state(view->flow, OFFERED, WITHDRAWN);
        change_state(view->flow, CARRIED, WITHDRAWN);
        return PASS;
    }
    leg->ifindex = skb->ifindex;
    __u32 payload_len = packet->len - packet->ip_len - sizeof(struct udphdr);
    __sync_fetch_and_add(&leg->udp.written, count_datagrams(skb, payload_len));
    return PASS;
}
