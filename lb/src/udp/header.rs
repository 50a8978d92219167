//! The UDP header, for replies from an address and port that no socket has bound.

use std::net::{IpAddr, SocketAddr};

pub(super) const HEADER_LEN: usize = 8;

/// Returns the header with its checksum. A payload too long for the length field is left for the
/// kernel to refuse.
pub(super) fn encode(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> [u8; HEADER_LEN] {
    let len = (HEADER_LEN + payload.len()) as u16;
    let fields = [from.port(), to.port(), len];
    let pseudo = [libc::IPPROTO_UDP as u16, len];
    let words = fields.into_iter().chain(pseudo).map(u64::from);
    let mut total = words.sum::<u64>() + sum_of(from.ip()) + sum_of(to.ip()) + sum(payload);
    while total > 0xffff {
        total = (total & 0xffff) + (total >> 16);
    }
    // Zero would mean that there is no checksum.
    let checksum = match !(total as u16) {
        0 => 0xffff,
        other => other,
    };
    let [source, destination, len] = fields.map(u64::from);
    (source << 48 | destination << 32 | len << 16 | u64::from(checksum)).to_be_bytes()
}

fn sum_of(ip: IpAddr) -> u64 {
    match ip {
        IpAddr::V4(ip) => sum(&ip.octets()),
        IpAddr::V6(ip) => sum(&ip.octets()),
    }
}

/// Sums bytes for the checksum. Words of 32 bits fold to the same sum as those of 16, in half the
/// steps.
fn sum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks();
    let mut last = [0; 4];
    last[..rest.len()].copy_from_slice(rest);
    let value = |&word| u64::from(u32::from_be_bytes(word));
    words.iter().map(value).sum::<u64>() + value(&last)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Verifies a checksum word by word, as a receiver does.
    fn verifies(ips: &[u8], header: [u8; HEADER_LEN], payload: &[u8]) -> bool {
        let all = [ips, &[0, 17], &header[4..6], &header, payload, &[0]].concat();
        let words = all
            .as_chunks()
            .0
            .iter()
            .map(|&word| u16::from_be_bytes(word));
        let add = |sum: u16, word| {
            let (sum, carry) = sum.overflowing_add(word);
            sum + u16::from(carry)
        };
        header[6..] != [0, 0] && words.fold(0, add) == 0xffff
    }

    #[test]
    fn every_sum_and_length_verifies() {
        let (from, to) = (
            ([10, 96, 0, 10], 53).into(),
            ([10, 244, 1, 2], 40_000).into(),
        );
        for number in 0..=u16::MAX {
            let payload = [
                &number.to_be_bytes()[..],
                &[0xff; 7][..usize::from(number % 8)],
            ]
            .concat();
            for payload in [&payload[..2], &payload] {
                let ips = [10, 96, 0, 10, 10, 244, 1, 2];
                assert!(verifies(&ips, encode(from, to, payload), payload));
            }
        }
    }
}
