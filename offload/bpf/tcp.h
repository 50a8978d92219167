// Joins two TCP connections.
//
// While a flow is OFFERED, the relay goes on, and the programs watch both legs. They switch to
// CARRIED at a moment when each peer has acknowledged exactly what our sockets took from the other.
// From then on they translate each peer's segments for the other, and silence our sockets.
//
// No byte can be lost. The relay owes only what our sockets have acknowledged, and each of their
// acknowledgements passes the lock under which the switch is made. A byte that reaches a socket
// later is never acknowledged, so its sender repeats it.
#pragma once

#include "icmp.h"

// A busy sender may never leave such a moment, so its window is held still for part of each period.
// Most flows have switched before the first hold.
#define HOLD_PERIOD_NS (1ULL << 32)
#define HOLD_START_NS (20 * 1000 * 1000)
#define HOLD_END_NS (500 * 1000 * 1000)
// A hold costs nothing while the other peer is still taking in what the relay has. It ends once that
// peer has acknowledged nothing for longer than a delayed ACK takes, since two holds can deadlock.
#define HOLD_PATIENCE_NS (50 * 1000 * 1000)

// How far a sequence number or an acknowledgement may lie outside its window, and still be believed.
#define SLACK (1 << 16)

#define MAX_SEGMENT_LEN 0xffff
#define LOOPBACK_IFINDEX 1

// The sequence number behind the furthest byte from a peer.
static __always_inline __u32 end_of_data(const struct leg *leg)
{
    return leg->tcp.first_in + leg->bytes;
}

// The same, but behind its FIN if it has sent one.
static __always_inline __u32 end_of_stream(const struct leg *leg)
{
    return end_of_data(leg) + !!(leg->flags & SENT_FIN);
}

static __always_inline __u32 seq_offset(const struct leg *from, const struct leg *to)
{
    return to->tcp.first_out + from->added - from->tcp.first_in;
}

// Whether `to` has acknowledged all that `from` has sent.
static __always_inline bool is_delivered(const struct leg *from, const struct leg *to)
{
    return end_of_stream(from) + seq_offset(from, to) == to->tcp.ack;
}

static __always_inline void set_flag(struct leg *leg, __u32 flag, bool is_set)
{
    leg->flags = is_set ? leg->flags | flag : leg->flags & ~flag;
}

static __always_inline enum request take_request(struct leg *leg)
{
    return __sync_lock_test_and_set(&leg->request, NO_REQUEST);
}

static __always_inline __u32 window_of(const struct segment *segment, const struct leg *from)
{
    return (__u32)bpf_ntohs(segment->header.window) << from->scale;
}

static __always_inline void widen_window(struct leg *leg, __u32 ack, __u32 scaled_window)
{
    __u32 edge = ack + (scaled_window << leg->our_scale);
    if (is_after(edge, leg->tcp.edge))
        leg->tcp.edge = edge;
}

// Notes the end of a segment's data. Returns whether any of it is new.
static __always_inline bool note_data(struct leg *from, const struct segment *segment)
{
    __s32 growth = segment->seq + segment->payload_len - end_of_data(from);
    if (growth <= 0 || from->flags & SENT_FIN || !(segment->payload_len || segment->header.fin))
        return false;
    from->bytes += growth;
    return true;
}

static __always_inline void note_ack(struct leg *from, const struct segment *segment)
{
    bool is_first = !(from->flags & SEEN_IN);
    if (is_first || !is_after(from->tcp.ack, segment->ack)) {
        from->tcp.ack = segment->ack;
        from->tcp.window = window_of(segment, from);
    }
    if (segment->timestamps_offset && (is_first || is_after(segment->timestamp, from->tcp.timestamp)))
        from->tcp.timestamp = segment->timestamp;
    from->flags |= SEEN_IN;
}

// Learns from a peer's segment, and switches if it can. The lock must be held.
static __always_inline void watch_peer(const struct view *view, const struct segment *segment,
                                       __u32 ifindex, __u64 now)
{
    struct leg *from = view->near, *to = view->far;
    const struct tcphdr *header = &segment->header;
    // A reserved bit means Accurate ECN, whose counters cannot be translated.
    if (header->fin || header->rst || header->res1) {
        change_state(view->flow, OFFERED, WITHDRAWN);
        return;
    }
    if (!(from->flags & SEEN_OUT) || from->ifindex != ifindex || !header->ack ||
        !is_between(segment->seq, from->tcp.our_ack - SLACK, from->tcp.edge + SLACK))
        return;
    if (is_after(segment->ack, from->tcp.ack) && from->flags & SEEN_IN)
        view->flow->active_ns = from->acked_ns = now;
    note_ack(from, segment);
    from->heard_ns = now;

    // A peer that our socket still owes an acknowledgement must draw one from the other peer.
    bool gets_its_ack = segment->payload_len || from->tcp.our_ack == end_of_data(from);
    if (!(to->flags & SEEN_IN) || !is_delivered(from, to) || !is_delivered(to, from) ||
        !gets_its_ack) {
        note_data(from, segment);
        return;
    }
    from->tcp.seq_offset = seq_offset(from, to);
    to->tcp.seq_offset = seq_offset(to, from);
    from->tcp.timestamp_offset = to->tcp.our_timestamp - from->tcp.timestamp;
    to->tcp.timestamp_offset = from->tcp.our_timestamp - to->tcp.timestamp;
    change_state(view->flow, OFFERED, CARRIED);
}

// Whether a segment's numbers fit the connection, so that it is not a blind forgery.
static __always_inline bool is_plausible(const struct view *view, const struct segment *segment)
{
    const struct leg *from = view->near, *to = view->far;
    __u32 acknowledged = to->tcp.ack - from->tcp.seq_offset;
    if (!is_between(segment->seq, acknowledged - SLACK, from->tcp.edge + SLACK))
        return false;
    if (segment->header.rst)
        return true;
    __u32 sent = end_of_stream(to) + to->tcp.seq_offset;
    return segment->header.ack && is_between(segment->ack, from->tcp.ack - SLACK, sent + SLACK);
}

// Follows a carried connection's progress and its end. The lock must be held.
static __always_inline void follow_peer(const struct view *view, const struct segment *segment,
                                        __u64 now)
{
    struct leg *from = view->near, *to = view->far;
    struct flow *flow = view->flow;
    if (segment->header.rst) {
        // Only an exact sequence number counts (RFC 5961).
        if (segment->seq == end_of_stream(from) || segment->seq == end_of_data(from) ||
            segment->seq + from->tcp.seq_offset == to->tcp.ack) {
            from->flags |= SENT_RESET;
            change_state(flow, CARRIED, CLOSED);
        }
        return;
    }
    from->heard_ns = now;
    if (note_data(from, segment) || is_after(segment->ack, from->tcp.ack))
        flow->active_ns = now;
    if (segment->header.fin && !(from->flags & SENT_FIN) &&
        segment->seq + segment->payload_len == end_of_data(from)) {
        from->flags |= to->flags & SENT_FIN ? SENT_FIN : SENT_FIN | SENT_FIRST_FIN;
        flow->active_ns = now;
    }
    note_ack(from, segment);
    widen_window(to, from->tcp.ack - to->tcp.seq_offset,
                 scale_window(from->tcp.window, to->our_scale));

    set_flag(from, WINDOW_IS_SHUT, !from->tcp.window);
    set_flag(from, OWES_ACK, !is_delivered(to, from));
    set_flag(to, OWES_ACK, !is_delivered(from, to));
    if (to->flags & SENT_FIN && is_delivered(to, from))
        to->flags |= FIN_WAS_ACKED;
    if (from->flags & to->flags & FIN_WAS_ACKED)
        change_state(flow, CARRIED, CLOSED);
}

// Whether a peer's packets may have moved to this device. They skip the kernel's reverse path
// filter, so the other peer's device and the loopback device are ruled out here.
static __always_inline bool may_have_moved(const struct view *view, __u32 ifindex)
{
    return ifindex != view->far->ifindex && view->near->ifindex != LOOPBACK_IFINDEX;
}

static __always_inline int forward_segment(struct __sk_buff *skb, struct packet *packet,
                                           struct segment *segment, const struct view *view)
{
    const struct leg *from = view->near, *to = view->far;
    __u32 ack = segment->header.ack ? segment->ack - to->tcp.seq_offset : 0;
    if (!renumber(skb, segment, segment->seq + from->tcp.seq_offset, ack,
                  scale_window(window_of(segment, from), to->our_scale)) ||
        !shift_timestamps(skb, segment, from->tcp.timestamp_offset, -to->tcp.timestamp_offset) ||
        !shift_sack_blocks(skb, segment, -to->tcp.seq_offset) ||
        !readdress(skb, packet, to, checksum_offset_of(segment), 0))
        return DROP;
    return send_through(to->ifindex);
}

// A SYN is never forwarded. A backend that had lost its state would take it for a new connection,
// which could then begin with a PROXY header of the client's making.
static __always_inline int handle_syn(const struct view *view)
{
    if (state_of(view->flow) == CARRIED) {
        // The probe serves as a challenge ACK, which a peer that has restarted answers with a reset.
        view->near->needs_probe = true;
        return DROP;
    }
    // The ports are being used for a new connection.
    change_state(view->flow, CLOSED, WITHDRAWN);
    change_state(view->flow, ABORTED, WITHDRAWN);
    return PASS;
}

static __always_inline int tcp_from_peer(struct __sk_buff *skb, struct packet *packet,
                                         const struct view *view)
{
    struct segment segment;
    struct lock *lock = lock_of(view);
    if (!lock || !read_segment(skb, packet, &segment))
        return PASS;
    __u32 ifindex = skb->ifindex;
    bool is_usual_device = ifindex == view->near->ifindex;
    if (!is_usual_device && state_of(view->flow) == CARRIED) {
        // Our socket's probe shows whether the route to the peer has changed.
        view->near->needs_probe = true;
        if (!may_have_moved(view, ifindex))
            return DROP;
    }
    if (segment.header.syn)
        return handle_syn(view);
    __u64 now = bpf_ktime_get_ns();

    bpf_spin_lock(&lock->lock);
    __u32 before = state_of(view->flow);
    if (before == OFFERED)
        watch_peer(view, &segment, ifindex, now);
    bool is_believed = state_of(view->flow) == CARRIED && is_plausible(view, &segment);
    if (is_believed)
        follow_peer(view, &segment, now);
    __u32 state = state_of(view->flow);
    bpf_spin_unlock(&lock->lock);

    if (state != before)
        notify(view->flow);
    if (state != CARRIED && state != CLOSED)
        return PASS;
    // On the usual device, the other peer judges a doubtful segment, as it would without us.
    if (!is_believed && !is_usual_device)
        return DROP;

    __u32 mtu = device_mtu(skb, view->far);
    __u32 path_mtu = view->far->mtu;
    if (path_mtu && path_mtu < MTU_FLOOR)
        path_mtu = MTU_FLOOR;
    if (path_mtu && path_mtu < mtu)
        mtu = path_mtu;
    if (wire_len(skb, packet, segment.header_len) > mtu)
        return mtu && is_believed ? answer_too_big(skb, packet, &segment, mtu) : DROP;
    return forward_segment(skb, packet, &segment, view);
}

// Returns the window to give a peer in place of the one that our socket offers. The lock must be held.
static __always_inline __u32 choose_window(const struct view *view, __u32 ack, __u32 offered,
                                           __u64 now)
{
    struct leg *leg = view->near;
    __u64 phase = (now - view->flow->offered_ns) % HOLD_PERIOD_NS;
    bool is_time = phase >= HOLD_START_NS && phase < HOLD_END_NS;
    bool is_draining = now < view->far->acked_ns + HOLD_PATIENCE_NS;
    if (!is_time || (!is_draining && leg->flags & IS_HELD))
        set_flag(leg, IS_SPARED, is_time);
    if (!is_time || !is_draining || leg->flags & IS_SPARED || !(leg->flags & SEEN_IN)) {
        set_flag(leg, IS_HELD, false);
        widen_window(leg, ack, offered);
        return offered;
    }
    __s32 room = leg->tcp.edge - ack;
    __u32 window = room > 0 ? room >> leg->our_scale : 0;
    set_flag(leg, IS_HELD, room < MAX_SEGMENT_LEN);
    return window < offered ? window : offered;
}

// Learns from a segment of our socket, and holds its window still if that is due.
static __always_inline int watch_socket(struct __sk_buff *skb, struct segment *segment,
                                        const struct view *view, struct lock *lock)
{
    struct leg *leg = view->near;
    struct bpf_sock *socket = skb->sk;
    if (socket)
        socket = bpf_sk_fullsock(socket);
    struct bpf_tcp_sock *tcp = socket ? bpf_tcp_sock(socket) : 0;
    // Under NAT, another socket's packets can bear this leg's addresses.
    bool is_ours = bpf_get_socket_cookie(skb) == leg->cookie;
    bool is_usable = false;
    __u64 received = 0;
    __u32 first_in = 0, first_out = 0, unacknowledged = 0;
    if (socket && tcp) {
        is_usable = is_ours && socket->state == BPF_TCP_ESTABLISHED && !segment->header.rst;
        received = tcp->bytes_received;
        unacknowledged = tcp->snd_una;
        first_in = tcp->rcv_nxt - received;
        // A socket that has dialled counts its SYN among the acknowledged bytes.
        first_out = unacknowledged - tcp->bytes_acked + (view->side == BACKEND);
    }
    __u32 ifindex = skb->ifindex;
    __u32 offered = bpf_ntohs(segment->header.window);
    __u32 window = offered;
    __u64 now = bpf_ktime_get_ns();

    bpf_spin_lock(&lock->lock);
    bool is_first = !(leg->flags & SEEN_OUT);
    bool was_held = leg->flags & IS_HELD;
    // A packet passes two devices if one is stacked on the other, as with macvlan.
    if (!is_usable || (!is_first && leg->ifindex != ifindex))
        change_state(view->flow, OFFERED, WITHDRAWN);
    __u32 state = state_of(view->flow);
    if (state == OFFERED) {
        if (is_first)
            leg->tcp.edge = segment->ack;
        window = choose_window(view, segment->ack, offered, now);
        if (received > leg->bytes)
            leg->bytes = received;
        leg->tcp.first_in = first_in;
        leg->tcp.first_out = first_out;
        leg->tcp.our_ack = segment->ack;
        leg->tcp.our_timestamp = segment->timestamp;
        leg->ifindex = ifindex;
        leg->flags |= SEEN_OUT;
    }
    bpf_spin_unlock(&lock->lock);

    if (state != OFFERED && state != WITHDRAWN)
        return TC_ACT_STOLEN;
    // A held peer sends nothing that our socket would answer, so the process must end the hold.
    if (!was_held && leg->flags & IS_HELD)
        notify(view->flow);
    // It does so with a window probe, whose own window would be ignored for its old sequence number.
    bool is_update = !segment->payload_len && segment->seq + 1 == unacknowledged &&
                     take_request(leg) == WINDOW_UPDATE;
    if ((is_update || window < offered) &&
        !renumber(skb, segment, segment->seq + is_update, segment->ack, window))
        return DROP;
    return PASS;
}

// Makes a segment of our socket look like one from the other peer, with this sequence number.
static __always_inline int speak_for_far_peer(struct __sk_buff *skb, struct segment *segment,
                                              const struct view *view, __u32 seq)
{
    const struct leg *near = view->near, *far = view->far;
    __u32 timestamp = far->tcp.timestamp + far->tcp.timestamp_offset;
    if (!renumber(skb, segment, seq, far->tcp.ack - near->tcp.seq_offset,
                  scale_window(far->tcp.window, near->our_scale)) ||
        !shift_timestamps(skb, segment, timestamp - segment->timestamp, 0))
        return DROP;
    return PASS;
}

// The sequence number that a peer expects next, if no segment to it has been lost. Otherwise it
// answers a reset with a challenge ACK, and the kernel answers that with an exact reset.
static __always_inline __u32 next_expected(const struct view *view)
{
    __u32 sent = end_of_stream(view->far) + view->far->tcp.seq_offset;
    __u32 edge = view->near->tcp.ack + view->near->tcp.window;
    return is_after(sent, edge) ? view->near->tcp.ack : sent;
}

static __always_inline int tcp_from_socket(struct __sk_buff *skb, const struct packet *packet,
                                           const struct view *view)
{
    struct segment segment;
    struct lock *lock = lock_of(view);
    if (!lock || !read_segment(skb, packet, &segment))
        return PASS;
    const struct tcphdr *header = &segment.header;
    if (header->syn)
        return handle_syn(view);

    switch (state_of(view->flow)) {
    case OFFERED:
        return watch_socket(skb, &segment, view, lock);
    case CARRIED: {
        bool is_empty = !segment.payload_len && !header->fin && !header->rst;
        enum request request = is_empty ? take_request(view->near) : NO_REQUEST;
        if (request == NO_REQUEST)
            break;
        view->near->ifindex = skb->ifindex;
        __u32 seq = view->near->tcp.ack - (request == KEEPALIVE_PROBE);
        return speak_for_far_peer(skb, &segment, view, seq);
    }
    case CLOSED:
        break;
    case ABORTED:
        if (!header->rst)
            break;
        // A reset without an ACK comes from no socket, and has its number from the peer's segment.
        return header->ack ? speak_for_far_peer(skb, &segment, view, next_expected(view)) : PASS;
    default:
        return PASS;
    }
    // A drop would look like local congestion, and the socket would retry without backing off.
    return TC_ACT_STOLEN;
}

// Makes our SYN to a backend offer only the options that its client has, since the two connections
// cannot be joined otherwise.
static __always_inline int omit_options(struct __sk_buff *skb, const struct packet *packet)
{
    struct tcphdr header;
    if (bpf_skb_load_bytes(skb, transport_offset(packet), &header, sizeof(header)) || !header.syn)
        return PASS;
    __u64 cookie = bpf_get_socket_cookie(skb);
    __u32 *kinds = bpf_map_lookup_elem(&omissions, &cookie);
    struct segment segment;
    if (!kinds || !read_segment(skb, packet, &segment))
        return PASS;
    if (*kinds & 1 << OPTION_SACK_PERMITTED && !erase_option(skb, &segment, OPTION_SACK_PERMITTED, 0))
        return DROP;
    if (*kinds & 1 << OPTION_TIMESTAMPS &&
        !erase_option(skb, &segment, OPTION_TIMESTAMPS, TIMESTAMPS_LEN))
        return DROP;
    return PASS;
}
