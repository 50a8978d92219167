// The tc programs of `ringway backend`. After a change, run `build` beside this file.
//
// After a change of the pool, a balancer sends some connections to a backend that has no socket
// for them. That backend offers each such packet to its peers, one after the other, through a VXLAN
// device. A peer takes the packet if it has the socket, and returns it otherwise:
//
//   balancer ──> backend ── OFFER ──> peer in slot 0
//                        <─ RETURN ──
//                        ── OFFER ──> peer in slot 1, which has the socket
//
// The backend notes whom it asked last, and offers the connection's next packet there first. Only
// it chooses where a packet goes next, and it visits each slot once, so no packet can loop. A peer
// sends only to the allowed address that a packet came from.
//
// Backends of different releases talk to each other, so `struct message` must keep its meaning.
// `src/backend.rs` declares the records of the maps for Rust.

#include "backend_packet.h"

#include <linux/if_packet.h>
#include <linux/pkt_cls.h>
#include <stddef.h>

// Leaves a packet to the hook's next filter, and then to the kernel.
#define PASS TC_ACT_UNSPEC
#define DROP TC_ACT_SHOT

#define SLOTS 256
// The VXLAN id between peers, which is the version of their messages.
#define VERSION 1
#define HOP_LIMIT 64
#define MSS_OPTION 2
// Linux 5.10 refuses the later fields of a tunnel key.
#define TUNNEL_KEY_LEN offsetof(struct bpf_tunnel_key, local_ipv4)

#define MILLISECONDS 1000000ULL
// How long a connection that no peer has is not searched for again.
#define NOT_FOUND_TIME (1000 * MILLISECONDS)
// How far a late packet of a closed connection may be from its closure: what the client has yet to
// acknowledge, and what it may send again or still have in flight.
#define MAX_UNACKNOWLEDGED (1 << 24)
#define MAX_IN_FLIGHT (1 << 18)
// A stray packet costs an offer for each peer, so searches have a budget against floods.
#define BUDGET_PERIOD (100 * MILLISECONDS)
#define OFFERS_PER_PERIOD 10000

enum kind {
    // The peer takes the packet if the connection is its own, and returns it otherwise.
    OFFER = 1,
    RETURN,
    // The peer takes the packet in any case. This is for later fragments, which have no ports.
    DELIVER,
    // These have no packet. The programs answer, so a backend counts while its process is away. In
    // place of a packet, a probe has the addresses of two of the sender's peers.
    PROBE,
    ANSWER,
};

// What peers tell each other. It takes the place of the frame's destination address.
struct message {
    // A locally administered unicast address begins with 2.
    __u8 prefix;
    __u8 kind;
    // The slots of the searching backend: where the search began, and where it is.
    __u8 first_slot;
    __u8 slot;
    __u8 unused[2];
};

struct settings {
    // The index of the VXLAN device to the peers.
    __u32 device;
    // The largest packet that fits through it.
    __u32 mtu;
    // Whether some backend may be missing from `peers`, so that a failed search proves nothing.
    __u32 is_incomplete;
};

struct peer {
    struct address address;
    __u32 slot;
};

struct search {
    // If this is not 0, no peer had the connection, and that holds until this time.
    __u64 not_found_until;
    __u64 slot;
};

// The sequence numbers at which this host closed a connection.
struct closure {
    __u32 sent;
    __u32 received;
};

struct budget {
    __u64 period;
    __u64 offers;
    __u64 dropped;
};

struct network {
    __u32 prefix_len;
    struct address address;
};

#define MAP(name, map_type, key_type, value_type, entries, flags) \
    struct {                                                      \
        __uint(type, BPF_MAP_TYPE_##map_type);                    \
        __uint(max_entries, entries);                             \
        __uint(map_flags, flags);                                 \
        __type(key, key_type);                                    \
        __type(value, value_type);                                \
    } name SEC(".maps")

// The process writes these.
MAP(settings, ARRAY, __u32, struct settings, 1, 0);
MAP(vips, HASH, struct address, __u8, 1024, BPF_F_NO_PREALLOC);
MAP(allowed, LPM_TRIE, struct network, __u8, 4096, BPF_F_NO_PREALLOC);
// For each slot, the first peer that answers in that slot or after it, counting round.
MAP(peers, HASH, __u32, struct peer, SLOTS, BPF_F_NO_PREALLOC);

// The process reads these: each peer's PROBE or ANSWER, and the last prober that is not allowed.
MAP(heard, HASH, struct address, __u8, 4 * SLOTS, 0);
MAP(stranger, ARRAY, __u32, struct address, 1, 0);
MAP(budget, ARRAY, __u32, struct budget, 1, 0);

// These are caches. Losing an entry costs another search, or one fragmented packet.
MAP(searches, LRU_HASH, struct flow, struct search, 131072, 0);
MAP(closures, LRU_HASH, struct flow, struct closure, 65536, 0);
// The slot to which a first fragment went.
MAP(fragments, LRU_HASH, struct flow, __u32, 4096, 0);

static __always_inline void *only_entry(void *map)
{
    __u32 zero = 0;
    return bpf_map_lookup_elem(map, &zero);
}

static __always_inline bool is_vip(const struct address *address)
{
    return bpf_map_lookup_elem(&vips, address);
}

static __always_inline struct peer *peer_from(__u32 slot)
{
    slot %= SLOTS;
    return bpf_map_lookup_elem(&peers, &slot);
}

static __always_inline struct flow fragment_key(const struct ip *ip)
{
    return (struct flow){ ip->source, ip->destination, .fragment_id = ip->fragment_id };
}

static __always_inline int send_to(struct __sk_buff *skb, const struct address *peer,
                                   struct message *message, enum kind kind)
{
    struct settings *current = only_entry(&settings);
    struct bpf_tunnel_key key = { .tunnel_id = VERSION, .tunnel_ttl = HOP_LIMIT };
    __u64 flags = 0;
    if (is_mapped(peer)) {
        key.remote_ipv4 = bpf_ntohl(peer->words[3]);
    } else {
        __builtin_memcpy(key.remote_ipv6, peer, sizeof(*peer));
        flags = BPF_F_TUNINFO_IPV6;
    }
    message->prefix = 2;
    message->kind = kind;
    if (!current || bpf_skb_store_bytes(skb, 0, message, sizeof(*message), 0) ||
        bpf_skb_set_tunnel_key(skb, &key, TUNNEL_KEY_LEN, flags))
        return DROP;
    return bpf_redirect(current->device, 0);
}

// Whether the packet's connection is on this host, or has been closed here.
static __always_inline bool is_ours(struct __sk_buff *skb, struct packet *packet)
{
    const struct tcphdr *tcp = &packet->tcp;
    enum socket_kind socket = find_socket(skb, packet);
    if (socket == LIVE_SOCKET)
        return true;
    // A socket in TIME_WAIT proves little, since a peer may have a newer connection with the same
    // ports. The sequence numbers tell the two apart.
    struct closure *closed = bpf_map_lookup_elem(&closures, &packet->flow);
    if (!closed)
        return socket == TIME_WAIT_SOCKET && (tcp->fin || tcp->rst);
    return bpf_ntohl(tcp->seq) - closed->received + MAX_IN_FLIGHT < 2 * MAX_IN_FLIGHT &&
           (!tcp->ack || closed->sent - bpf_ntohl(tcp->ack_seq) < MAX_UNACKNOWLEDGED);
}

// Offers a packet to a peer, and has its other fragments follow.
static __always_inline int offer(struct __sk_buff *skb, const struct ip *ip,
                                 const struct peer *peer, struct message *message)
{
    if (ip->fragment == FIRST_FRAGMENT) {
        struct flow key = fragment_key(ip);
        bpf_map_update_elem(&fragments, &key, &peer->slot, BPF_ANY);
    }
    message->slot = peer->slot;
    return send_to(skb, &peer->address, message, OFFER);
}

static __always_inline int keep(const struct ip *ip)
{
    if (ip->fragment == FIRST_FRAGMENT) {
        struct flow key = fragment_key(ip);
        bpf_map_delete_elem(&fragments, &key);
    }
    return PASS;
}

static __always_inline bool spend_offer(void)
{
    struct budget *spent = only_entry(&budget);
    if (!spent)
        return false;
    __u64 period = bpf_ktime_get_ns() / BUDGET_PERIOD;
    if (spent->period != period) {
        spent->period = period;
        spent->offers = 0;
    }
    bool has_room = spent->offers < OFFERS_PER_PERIOD;
    __sync_fetch_and_add(has_room ? &spent->offers : &spent->dropped, 1);
    return has_room;
}

// Ends a search in which no peer had the connection.
static __always_inline int give_up(const struct packet *packet)
{
    // The client will send the packet again, whereas a reset is final.
    struct settings *current = only_entry(&settings);
    if (!current || current->is_incomplete) {
        bpf_map_delete_elem(&searches, &packet->flow);
        return DROP;
    }
    struct search failed = { .not_found_until = bpf_ktime_get_ns() + NOT_FOUND_TIME };
    bpf_map_update_elem(&searches, &packet->flow, &failed, BPF_ANY);
    return keep(&packet->ip);
}

static __always_inline int follow_first_fragment(struct __sk_buff *skb, const struct ip *ip)
{
    struct flow key = fragment_key(ip);
    __u32 *slot = bpf_map_lookup_elem(&fragments, &key);
    struct peer *peer = slot ? peer_from(*slot) : NULL;
    struct message message = {};
    return peer ? send_to(skb, &peer->address, &message, DELIVER) : PASS;
}

// Keeps a packet for a VIP, or offers it to the first peer.
static __always_inline int from_balancer(struct __sk_buff *skb, struct packet *packet)
{
    const struct ip *ip = &packet->ip;
    if (ip->fragment == LATER_FRAGMENT && ip->protocol == IPPROTO_TCP)
        return follow_first_fragment(skb, ip);
    if (!read_flow(skb, packet))
        return PASS;
    if (packet->tcp.syn || is_ours(skb, packet))
        return keep(ip);

    struct search *search = bpf_map_lookup_elem(&searches, &packet->flow);
    if (search && search->not_found_until) {
        if (bpf_ktime_get_ns() < search->not_found_until)
            return keep(ip);
        search = NULL;
    }
    struct peer *peer = peer_from(search ? search->slot : 0);
    if (!peer)
        return give_up(packet);
    if (!search || search->slot != peer->slot) {
        if (!spend_offer())
            return DROP;
        struct search begun = { .slot = peer->slot };
        bpf_map_update_elem(&searches, &packet->flow, &begun, BPF_ANY);
    }
    struct message message = { .first_slot = peer->slot };
    return offer(skb, ip, peer, &message);
}

// Offers a returned packet to the next peer.
static __always_inline int search_on(struct __sk_buff *skb, struct packet *packet,
                                     struct message *message)
{
    struct peer *next = peer_from(message->slot + 1);
    __u8 passed = message->slot - message->first_slot;
    if (!next || (__u8)(next->slot - message->first_slot) <= passed)
        return give_up(packet);
    // Only the leading packet of a connection moves the note, or the others would move it back.
    struct search *search = bpf_map_lookup_elem(&searches, &packet->flow);
    if (search && search->slot == message->slot)
        search->slot = next->slot;
    return spend_offer() ? offer(skb, &packet->ip, next, message) : DROP;
}

static __always_inline bool read_sender(struct __sk_buff *skb, struct address *sender)
{
    struct bpf_tunnel_key key = {};
    if (!bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_LEN, 0))
        *sender = mapped(bpf_htonl(key.remote_ipv4));
    else if (!bpf_skb_get_tunnel_key(skb, &key, TUNNEL_KEY_LEN, BPF_F_TUNINFO_IPV6))
        __builtin_memcpy(sender, key.remote_ipv6, sizeof(*sender));
    else
        return false;
    return key.tunnel_id == VERSION;
}

// Notes a peer of a probe's sender as if it had probed too, provided that it is allowed.
static __always_inline void note_introduction(struct __sk_buff *skb, __u32 index)
{
    struct network peer = { .prefix_len = 128 };
    __u32 offset = ETH_HLEN + index * sizeof(peer.address);
    __u8 kind = PROBE;
    if (!bpf_skb_load_bytes(skb, offset, &peer.address, sizeof(peer.address)) &&
        bpf_map_lookup_elem(&allowed, &peer))
        bpf_map_update_elem(&heard, &peer.address, &kind, BPF_NOEXIST);
}

// Sees what arrives on the host's own devices.
SEC("classifier")
int from_link(struct __sk_buff *skb)
{
    struct packet packet;
    // A tagged frame comes by again on its VLAN device.
    if (skb->pkt_type != PACKET_HOST || skb->vlan_present || !read_ip(skb, ETH_HLEN, &packet.ip) ||
        !is_vip(&packet.ip.destination))
        return PASS;
    return from_balancer(skb, &packet);
}

// Sees what the balancers send through VXLAN. Nothing but packets for a VIP may enter that way.
SEC("classifier")
int from_tunnel(struct __sk_buff *skb)
{
    struct packet packet;
    if (!read_ip(skb, ETH_HLEN, &packet.ip) || !is_vip(&packet.ip.destination))
        return DROP;
    // The frame's address is made of the one by which the pool names us, which may be any of ours.
    bpf_skb_change_type(skb, PACKET_HOST);
    return from_balancer(skb, &packet);
}

// Sees what the peers send.
SEC("classifier")
int from_peer(struct __sk_buff *skb)
{
    struct network sender = { .prefix_len = 128 };
    struct message message;
    if (!read_sender(skb, &sender.address) || bpf_skb_load_bytes(skb, 0, &message, sizeof(message)))
        return DROP;
    if (!bpf_map_lookup_elem(&allowed, &sender)) {
        struct address *last = only_entry(&stranger);
        if (last && message.kind == PROBE)
            *last = sender.address;
        return DROP;
    }
    if (message.kind == PROBE) {
        // An answer says more than a probe, and is not overwritten.
        bpf_map_update_elem(&heard, &sender.address, &message.kind, BPF_NOEXIST);
        note_introduction(skb, 0);
        note_introduction(skb, 1);
        return send_to(skb, &sender.address, &message, ANSWER);
    }
    if (message.kind == ANSWER) {
        bpf_map_update_elem(&heard, &sender.address, &message.kind, BPF_ANY);
        return DROP;
    }

    struct packet packet;
    if (!read_ip(skb, ETH_HLEN, &packet.ip))
        return DROP;
    // A peer may serve another pool, with other VIPs.
    if (!is_vip(&packet.ip.destination))
        return message.kind == OFFER ? send_to(skb, &sender.address, &message, RETURN) : DROP;
    bpf_skb_change_type(skb, PACKET_HOST);
    if (message.kind == DELIVER)
        return PASS;
    if (!read_flow(skb, &packet))
        return DROP;
    if (message.kind == RETURN)
        return search_on(skb, &packet, &message);
    if (message.kind != OFFER)
        return DROP;
    return is_ours(skb, &packet) ? PASS : send_to(skb, &sender.address, &message, RETURN);
}

// Lowers the MSS in a SYN-ACK, so that the client's segments fit through the tunnel to a peer. The
// kernel does not fragment VXLAN packets over IPv6.
static __always_inline void clamp_mss(struct __sk_buff *skb, __u32 tcp_offset)
{
    // Linux puts the MSS first among the options.
    __u32 offset = tcp_offset + sizeof(struct tcphdr);
    struct {
        __u8 kind;
        __u8 len;
        __be16 mss;
    } option;
    struct settings *current = only_entry(&settings);
    if (!current || bpf_skb_load_bytes(skb, offset, &option, sizeof(option)) ||
        option.kind != MSS_OPTION || option.len != sizeof(option))
        return;
    __u32 ip_len = is_ipv4(skb) ? sizeof(struct iphdr) : sizeof(struct ipv6hdr);
    __u32 largest = current->mtu - ip_len - sizeof(struct tcphdr);
    __be16 old = option.mss;
    option.mss = bpf_htons(largest);
    if (bpf_ntohs(old) > largest && !bpf_skb_store_bytes(skb, offset, &option, sizeof(option), 0))
        bpf_l4_csum_replace(skb, tcp_offset + offsetof(struct tcphdr, check), old, option.mss,
                            sizeof(old));
}

// Sees what this host sends.
SEC("classifier")
int to_client(struct __sk_buff *skb)
{
    struct ip ip;
    struct tcphdr tcp;
    if (!read_ip(skb, ETH_HLEN, &ip) || ip.protocol != IPPROTO_TCP || ip.fragment != WHOLE ||
        bpf_skb_load_bytes(skb, ip.payload, &tcp, sizeof(tcp)) || !tcp.ack ||
        !(tcp.syn || tcp.fin || tcp.rst) || !is_vip(&ip.source))
        return PASS;
    if (tcp.syn) {
        clamp_mss(skb, ip.payload);
        return PASS;
    }
    // Clients often send more after a close, such as TLS's `close_notify`. That needs no search.
    struct flow flow = { ip.destination, ip.source, .client_port = tcp.dest, .port = tcp.source };
    __u32 data_len = skb->len - ip.payload - 4 * tcp.doff;
    struct closure closed = { bpf_ntohl(tcp.seq) + data_len + tcp.fin, bpf_ntohl(tcp.ack_seq) };
    bpf_map_update_elem(&closures, &flow, &closed, BPF_ANY);
    return PASS;
}

// The kernel offers `bpf_tcp_check_syncookie` only under a licence that is compatible with the GPL.
char LICENSE[] SEC("license") = "Dual MIT/GPL";
