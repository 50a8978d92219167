// The maps, and the records in them. `src/layout.rs` declares the same records for Rust.
//
// The maps outlive a process, so any change here needs a new `LAYOUT_VERSION` there.
#pragma once

#include <linux/bpf.h>
#include <linux/types.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

// The states of a flow. Both the programs and the process change them, always by compare-and-swap.
enum state {
    FREE,
    // The sockets carry the flow, while the programs learn about it.
    OFFERED,
    // The programs carry the flow.
    CARRIED,
    // TCP: the peers have ended the connection. Their last packets are still forwarded.
    CLOSED,
    // TCP: the process ends the connection, and its sockets' resets must reach the peers.
    ABORTED,
    // The programs leave the flow's packets alone.
    WITHDRAWN,
};

enum side { CLIENT, BACKEND };

enum leg_flags {
    // Our TCP socket has sent a segment since the offer, and the peer has sent one since then.
    SEEN_OUT = 1 << 0,
    SEEN_IN = 1 << 1,
    SENT_FIN = 1 << 2,
    SENT_FIRST_FIN = 1 << 3,
    FIN_WAS_ACKED = 1 << 4,
    SENT_RESET = 1 << 5,
    // The peer has yet to acknowledge something that it was sent.
    OWES_ACK = 1 << 6,
    WINDOW_IS_SHUT = 1 << 7,
    // UDP: the programs forward this peer's datagrams.
    FORWARDING = 1 << 8,
    // The peer has nearly used up a window that is being held.
    IS_HELD = 1 << 9,
    // A hold of the peer's window has come to nothing, and is not tried again in this period.
    IS_SPARED = 1 << 10,
};

enum request { NO_REQUEST, KEEPALIVE_PROBE, WINDOW_UPDATE };

// One peer's connection to us. All is in network byte order, and an IPv4 address is the first word.
struct key {
    __u32 remote[4];
    __u32 local[4];
    __u16 remote_port;
    __u16 local_port;
    __u16 protocol;
    __u16 is_ipv6;
};

// What the programs know of a TCP peer. Sequence numbers are those on this peer's leg.
struct tcp_leg {
    // The sequence numbers of the first byte from the peer, and of the first byte to it.
    __u32 first_in;
    __u32 first_out;
    // The peer's furthest acknowledgement, and the window that came with it.
    __u32 ack;
    __u32 window;
    // Our socket's last acknowledgement.
    __u32 our_ack;
    // The right edge of the widest window that the peer has been given.
    __u32 edge;
    __u32 timestamp;
    __u32 our_timestamp;
    // What turns the peer's sequence numbers and timestamps into those of the other leg.
    __u32 seq_offset;
    __u32 timestamp_offset;
};

// The datagrams that the sockets have had since the offer.
struct udp_leg {
    __u32 read;
    __u32 written;
};

struct leg {
    struct key key;
    // The `SO_COOKIE` of our socket.
    __u64 cookie;
    // TCP: the length of the peer's stream so far. UDP: the payload that the programs forwarded.
    __u64 bytes;
    __u64 datagrams;
    // How much of those two the process has counted.
    __u64 counted_bytes;
    __u64 counted_datagrams;
    // When the peer was last heard from.
    __u64 heard_ns;
    // When the peer last acknowledged something new, before the switch.
    __u64 acked_ns;
    __u32 flags;
    // What the process wants its socket's next empty segment to be sent as.
    __u32 request;
    // The programs set this to ask for a keepalive probe.
    __u32 needs_probe;
    // The bytes that the relay has added to the peer's stream, less those that it took out.
    __s32 added;
    // The window scales: the peer's, and the one that our socket told it.
    __u32 scale;
    __u32 our_scale;
    // The path MTU, or 0 if only the device's is known. ICMP messages lower it.
    __u32 mtu;
    // The device that leads to the peer.
    __u32 ifindex;
    union {
        struct tcp_leg tcp;
        struct udp_leg udp;
    };
};

struct flow {
    __u32 state;
    // The process that watches the flow, and what that process wants in the flow's events.
    __u32 process;
    __u64 owner;
    __u64 offered_ns;
    // When the flow last made progress.
    __u64 active_ns;
    struct leg legs[2];
};

_Static_assert(sizeof(struct flow) == 368, "src/layout.rs must agree");

// The maps of this form are pinned, and the loader sets their sizes.
#define MAP(name, kind, key_type, value_type, flags) \
    struct {                                         \
        __uint(type, kind);                          \
        __type(key, key_type);                       \
        __type(value, value_type);                   \
        __uint(map_flags, flags);                    \
        __uint(max_entries, 1);                      \
    } name SEC(".maps")

// The process maps this into its memory.
MAP(flows, BPF_MAP_TYPE_ARRAY, __u32, struct flow, BPF_F_MMAPABLE);

// A lock for each flow. The kernel allows none in a map that a process can map.
struct lock {
    struct bpf_spin_lock lock;
};
MAP(locks, BPF_MAP_TYPE_ARRAY, __u32, struct lock, 0);

// Each leg's place in `flows`: twice the index, plus the side.
MAP(keys, BPF_MAP_TYPE_HASH, struct key, __u32, BPF_F_NO_PREALLOC);

// What the next process needs to adopt each flow.
struct note {
    __u8 bytes[1920];
};
MAP(notes, BPF_MAP_TYPE_HASH, __u32, struct note, BPF_F_NO_PREALLOC);

// The TCP options to leave out of a socket's SYN, by the socket's cookie. Each bit stands for the
// option of that kind. An entry that is lost only keeps its connection in the relay.
struct {
    __uint(type, BPF_MAP_TYPE_LRU_HASH);
    __type(key, __u64);
    __type(value, __u32);
    __uint(max_entries, 8192);
} omissions SEC(".maps");

// The `owner` of each flow that needs the process's attention. The process also polls its flows, so
// an event may be lost.
struct {
    __uint(type, BPF_MAP_TYPE_RINGBUF);
    __uint(max_entries, 256 << 10);
} events SEC(".maps");

// A flow, as seen from one of its legs.
struct view {
    __u32 index;
    enum side side;
    struct flow *flow;
    struct leg *near;
    struct leg *far;
};

static __always_inline bool find_flow(const struct key *key, struct view *view)
{
    __u32 *place = bpf_map_lookup_elem(&keys, key);
    if (!place)
        return false;
    __u32 index = *place / 2;
    view->index = index;
    view->side = *place % 2;
    view->flow = bpf_map_lookup_elem(&flows, &index);
    if (!view->flow)
        return false;
    view->near = &view->flow->legs[view->side];
    view->far = &view->flow->legs[view->side ^ 1];
    return true;
}

static __always_inline struct lock *lock_of(const struct view *view)
{
    __u32 index = view->index;
    return bpf_map_lookup_elem(&locks, &index);
}

static __always_inline __u32 state_of(const struct flow *flow)
{
    return *(const volatile __u32 *)&flow->state;
}

static __always_inline bool change_state(struct flow *flow, __u32 from, __u32 to)
{
    return __sync_val_compare_and_swap(&flow->state, from, to) == from;
}

static __always_inline void notify(const struct flow *flow)
{
    __u64 owner = flow->owner;
    bpf_ringbuf_output(&events, &owner, sizeof(owner), 0);
}
