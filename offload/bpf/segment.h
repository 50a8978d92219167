// Reading and editing TCP segments.
#pragma once

#include "packet.h"

#include <linux/tcp.h>

enum option {
    OPTION_END = 0,
    OPTION_NOP = 1,
    OPTION_SACK_PERMITTED = 4,
    OPTION_SACK = 5,
    OPTION_TIMESTAMPS = 8,
};

#define MAX_OPTIONS_LEN 40
#define USUAL_HEADER_LEN 32
#define MAX_SACK_BLOCKS 4
#define SACK_BLOCK_LEN 8
#define TIMESTAMPS_LEN 8
#define MAX_WINDOW 0xffff

// Numbers are in host byte order.
struct segment {
    struct tcphdr header;
    // Where the header begins, and its length with options.
    __u32 offset;
    __u32 header_len;
    __u32 payload_len;
    __u32 seq;
    __u32 ack;
    // Where the two timestamps are, or 0, and the sender's own.
    __u32 timestamps_offset;
    __u32 timestamp;
};

// Compares sequence numbers or timestamps, which wrap.
static __always_inline bool is_after(__u32 a, __u32 b)
{
    return (__s32)(a - b) > 0;
}

static __always_inline bool is_between(__u32 number, __u32 first, __u32 last)
{
    return number - first <= last - first;
}

// Finds an option between two offsets. Returns the offset of its value in the low 16 bits and the
// value's length above them, or 0. Global functions such as this are verified only once.
__noinline int find_option(struct __sk_buff *skb, __u32 offset, __u32 end, __u32 kind)
{
    for (int i = 0; i < MAX_OPTIONS_LEN && offset + 2 <= end; i++) {
        struct {
            __u8 kind;
            __u8 len;
        } option = {};
        if (bpf_skb_load_bytes(skb, offset, &option, sizeof(option)) || option.kind == OPTION_END)
            break;
        if (option.kind == OPTION_NOP) {
            // NOPs mostly come in pairs.
            offset += option.len == OPTION_NOP ? 2 : 1;
            continue;
        }
        if (option.len < sizeof(option) || offset + option.len > end)
            break;
        if (option.kind == kind)
            return (option.len - sizeof(option)) << 16 | (offset + sizeof(option));
        offset += option.len;
    }
    return 0;
}

// Adds to the two 32-bit numbers at `offset`, and adjusts the checksum. Returns 0 on success.
__noinline int add_to_pair(struct __sk_buff *skb, __u32 offset, __u32 first, __u32 second,
                           __u32 checksum_offset)
{
    __u32 old[2] = {};
    if (bpf_skb_load_bytes(skb, offset, old, sizeof(old)))
        return -1;
    __u32 new[2] = { bpf_htonl(bpf_ntohl(old[0]) + first), bpf_htonl(bpf_ntohl(old[1]) + second) };
    __u32 change = bpf_csum_diff(old, sizeof(old), new, sizeof(new), 0);
    // At an odd offset, each byte falls into the other half of the checksum.
    if (offset % 2)
        change = __builtin_bswap32(change);
    return bpf_skb_store_bytes(skb, offset, new, sizeof(new), 0) ||
           bpf_l4_csum_replace(skb, checksum_offset, 0, change, 0);
}

static __always_inline __u32 checksum_offset_of(const struct segment *segment)
{
    return segment->offset + __builtin_offsetof(struct tcphdr, check);
}

static __always_inline __u32 option_of(struct __sk_buff *skb, const struct segment *segment,
                                       enum option kind)
{
    return find_option(skb, segment->offset + sizeof(struct tcphdr),
                       segment->offset + segment->header_len, kind);
}

static __always_inline bool read_segment(struct __sk_buff *skb, const struct packet *packet,
                                         struct segment *segment)
{
    struct tcphdr *header = &segment->header;
    __builtin_memset(segment, 0, sizeof(*segment));
    segment->offset = transport_offset(packet);
    if (bpf_skb_load_bytes(skb, segment->offset, header, sizeof(*header)))
        return false;
    segment->header_len = header->doff * 4;
    if (segment->header_len < sizeof(*header) || !is_whole(skb, packet, segment->header_len))
        return false;
    segment->payload_len = packet->len - packet->ip_len - segment->header_len;
    segment->seq = bpf_ntohl(header->seq);
    segment->ack = bpf_ntohl(header->ack_seq);

    __u32 option = option_of(skb, segment, OPTION_TIMESTAMPS);
    __u32 timestamp = 0;
    if (option >> 16 == TIMESTAMPS_LEN &&
        !bpf_skb_load_bytes(skb, option & 0xffff, &timestamp, sizeof(timestamp)))
        segment->timestamps_offset = option & 0xffff;
    segment->timestamp = bpf_ntohl(timestamp);
    return true;
}

// Writes new values for three fields of the header.
static __always_inline bool renumber(struct __sk_buff *skb, struct segment *segment, __u32 seq,
                                     __u32 ack, __u16 window)
{
    struct tcphdr new = segment->header;
    new.seq = bpf_htonl(seq);
    new.ack_seq = bpf_htonl(ack);
    new.window = bpf_htons(window);
    // These fields lie between the ports and the checksum.
    __u32 start = __builtin_offsetof(struct tcphdr, seq);
    __u32 len = __builtin_offsetof(struct tcphdr, check) - start;
    __u32 change = bpf_csum_diff(&segment->header.seq, len, &new.seq, len, 0);
    return !bpf_skb_store_bytes(skb, segment->offset + start, &new.seq, len, 0) &&
           !bpf_l4_csum_replace(skb, checksum_offset_of(segment), 0, change, 0);
}

// Adds to the sender's timestamp and to the one that it echoes, if it has any.
static __always_inline bool shift_timestamps(struct __sk_buff *skb, const struct segment *segment,
                                             __u32 own, __u32 echoed)
{
    __u32 offset = segment->timestamps_offset;
    return !offset || !add_to_pair(skb, offset, own, echoed, checksum_offset_of(segment));
}

// Adds to both edges of each SACK block.
static __always_inline bool shift_sack_blocks(struct __sk_buff *skb, const struct segment *segment,
                                              __u32 amount)
{
    // Most segments have the timestamps, and no room for more.
    if (segment->timestamps_offset && segment->header_len == USUAL_HEADER_LEN)
        return true;
    __u32 option = option_of(skb, segment, OPTION_SACK);
    for (__u32 block = 0; block < MAX_SACK_BLOCKS && block < (option >> 16) / SACK_BLOCK_LEN; block++) {
        __u32 offset = (option & 0xffff) + block * SACK_BLOCK_LEN;
        if (add_to_pair(skb, offset, amount, amount, checksum_offset_of(segment)))
            return false;
    }
    return true;
}

// Overwrites an option with NOPs, if the segment has it with a value of `value_len` bytes. Linux puts
// each option at an even offset.
static __always_inline bool erase_option(struct __sk_buff *skb, const struct segment *segment,
                                         enum option kind, __u32 value_len)
{
    __u32 option = option_of(skb, segment, kind);
    if (!option || option >> 16 != value_len || option % 2)
        return true;
    __u16 old = 0, nops = OPTION_NOP << 8 | OPTION_NOP;
    for (__u32 done = 0; done < sizeof(nops) + value_len; done += sizeof(nops)) {
        __u32 offset = (option & 0xffff) - sizeof(nops) + done;
        if (bpf_skb_load_bytes(skb, offset, &old, sizeof(old)) ||
            bpf_skb_store_bytes(skb, offset, &nops, sizeof(nops), 0) ||
            bpf_l4_csum_replace(skb, checksum_offset_of(segment), old, nops, sizeof(nops)))
            return false;
    }
    return true;
}

// Expresses a window under a scale. It rounds down, but does not shut a window that is open.
static __always_inline __u16 scale_window(__u32 window, __u32 scale)
{
    __u32 scaled = window >> scale;
    if (scaled > MAX_WINDOW)
        return MAX_WINDOW;
    return scaled ? scaled : window > 0;
}
