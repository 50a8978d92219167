//! Bob Jenkins's lookup3, seeded as Linux's `jhash` seeds it, so that nftables can make the same
//! choice of backend as we do.

pub(super) fn jhash(key: &[u8], seed: u32) -> u32 {
    let start = 0xdead_beef_u32
        .wrapping_add(key.len() as u32)
        .wrapping_add(seed);
    let mut state = [start; 3];
    let mut blocks = key.chunks(12).peekable();
    while let Some(block) = blocks.next() {
        if blocks.peek().is_some() {
            add_block(&mut state, block, u32::from_ne_bytes);
            mix(&mut state);
        } else {
            add_block(&mut state, block, u32::from_le_bytes);
            finish(&mut state);
        }
    }
    state[2]
}

fn add_block(state: &mut [u32; 3], block: &[u8], word: fn([u8; 4]) -> u32) {
    for (lane, bytes) in state.iter_mut().zip(block.chunks(4)) {
        let mut padded = [0; 4];
        padded[..bytes.len()].copy_from_slice(bytes);
        *lane = lane.wrapping_add(word(padded));
    }
}

fn mix(state: &mut [u32; 3]) {
    for (round, shift) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
        let (x, y, z) = (round % 3, (round + 1) % 3, (round + 2) % 3);
        state[x] = state[x].wrapping_sub(state[z]) ^ state[z].rotate_left(shift);
        state[z] = state[z].wrapping_add(state[y]);
    }
}

fn finish(state: &mut [u32; 3]) {
    for (round, shift) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (x, y) = ((round + 2) % 3, (round + 1) % 3);
        state[x] = (state[x] ^ state[y]).wrapping_sub(state[y].rotate_left(shift));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_endian = "little")]
    fn matches_the_published_lookup3_values() {
        assert_eq!(jhash(b"", 0), 0xdead_beef);
        assert_eq!(jhash(b"Four score and seven years ago", 0), 0x1777_0551);
        assert_eq!(jhash(b"Four score and seven years ago", 1), 0xcd62_8161);
    }
}
