//! A hash for names that other processes must compute alike.

/// Hashes with FNV-1a, since the standard hasher may differ between releases in one cluster.
pub(crate) fn digest<const N: usize>(parts: [&str; N]) -> u64 {
    let bytes = parts.iter().flat_map(|part| part.bytes().chain([0]));
    bytes.fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}
