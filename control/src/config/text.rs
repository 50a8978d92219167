//! Reads a text file, however an editor saved it.

use std::io;
use std::path::Path;

const MAX_FILE_MIB: u64 = 16;

/// Reads a whole file, up to a bound in size and time.
pub(crate) fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    crate::files::read(path, MAX_FILE_MIB << 20)
}

/// Undecodable bytes become U+FFFD, which is harmless in a comment and refused in a value.
pub(crate) fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    let text = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches('\u{1a}');
    let text = text
        .replace("\r\r\n", "\n")
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    // Files joined by `cat` have a byte-order mark at the start of each part.
    text.replace("\n\u{feff}", "\n")
}
