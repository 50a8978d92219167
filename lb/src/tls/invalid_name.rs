//! Serves clients whose server name is not a DNS name, such as `a.test:7000`.
//!
//! rustls 0.23 refuses their hello, and has no setting against that. So it is shown the
//! `server_name` extension under a private-use type, which it skips. The transcript must still hold
//! the bytes that the client sent, so its hash swaps the two types back. A swap is its own inverse,
//! so a hello that was changed on the way still fails the handshake.

use std::ops::Range;

use rustls::crypto::hash::{Context, Hash, HashAlgorithm, Output};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider};
use rustls::{SupportedCipherSuite, Tls12CipherSuite, Tls13CipherSuite};

use super::hello::{CLIENT_HELLO, HANDSHAKE_RECORD, extension_offsets};

const SERVER_NAME: [u8; 2] = [0, 0];
const PRIVATE_USE: [u8; 2] = [0xff, 0x7e];

/// Returns `base` with transcript hashes that undo the swap. Call it only once: it leaks the cipher
/// suites, since rustls needs them to be `'static`.
pub fn provider(base: &CryptoProvider) -> CryptoProvider {
    let common = |base: &CipherSuiteCommon| CipherSuiteCommon {
        hash_provider: Box::leak(Box::new(Restoring(base.hash_provider))),
        ..*base
    };
    let suites = base.cipher_suites.iter().map(|&suite| match suite {
        SupportedCipherSuite::Tls12(base) => {
            let common = common(&base.common);
            SupportedCipherSuite::Tls12(Box::leak(Box::new(Tls12CipherSuite { common, ..*base })))
        }
        SupportedCipherSuite::Tls13(base) => {
            let common = common(&base.common);
            SupportedCipherSuite::Tls13(Box::leak(Box::new(Tls13CipherSuite { common, ..*base })))
        }
    });
    CryptoProvider {
        cipher_suites: suites.collect(),
        ..base.clone()
    }
}

/// Swaps the two types in the ClientHello that `messages` begins with, if it begins with one.
pub fn swap(messages: &mut [u8]) {
    for offset in extension_offsets(messages) {
        let kind = &mut messages[offset..offset + 2];
        if *kind == SERVER_NAME {
            kind.copy_from_slice(&PRIVATE_USE);
        } else if *kind == PRIVATE_USE {
            kind.copy_from_slice(&SERVER_NAME);
        }
    }
}

/// Does a [`swap`] in the first handshake message in `records`. Returns false, and changes nothing,
/// while that message is incomplete.
pub(super) fn swap_in_records(records: &mut [u8]) -> bool {
    let fragments = handshake_fragments(records);
    let offsets = || fragments.iter().cloned().flatten();
    let header: Vec<u8> = offsets().take(4).map(|at| records[at]).collect();
    let [_, high, middle, low] = header[..] else {
        return false;
    };
    let len = 4 + u32::from_be_bytes([0, high, middle, low]) as usize;
    if fragments.iter().map(Range::len).sum::<usize>() < len {
        return false;
    }
    let mut message: Vec<u8> = offsets().take(len).map(|at| records[at]).collect();
    swap(&mut message);
    for (at, byte) in offsets().zip(message) {
        records[at] = byte;
    }
    true
}

/// Where the contents of the complete handshake records are.
fn handshake_fragments(records: &[u8]) -> Vec<Range<usize>> {
    let mut fragments = Vec::new();
    let mut at = 0;
    while let [kind, _, _, high, low, ref rest @ ..] = records[at..] {
        let len = usize::from(u16::from_be_bytes([high, low]));
        if len > rest.len() {
            break;
        }
        at += 5 + len;
        if kind == HANDSHAKE_RECORD {
            fragments.push(at - len..at);
        }
    }
    fragments
}

struct Restoring(&'static dyn Hash);

impl Hash for Restoring {
    fn start(&self) -> Box<dyn Context> {
        Box::new(Transcript(self.0.start()))
    }

    fn hash(&self, data: &[u8]) -> Output {
        self.0.hash(data)
    }

    fn output_len(&self) -> usize {
        self.0.output_len()
    }

    fn algorithm(&self) -> HashAlgorithm {
        self.0.algorithm()
    }
}

struct Transcript(Box<dyn Context>);

impl Context for Transcript {
    /// rustls passes each received message whole.
    fn update(&mut self, data: &[u8]) {
        if data.first() != Some(&CLIENT_HELLO) {
            return self.0.update(data);
        }
        let mut original = data.to_vec();
        swap(&mut original);
        self.0.update(&original);
    }

    fn fork_finish(&self) -> Output {
        self.0.fork_finish()
    }

    fn fork(&self) -> Box<dyn Context> {
        Box::new(Self(self.0.fork()))
    }

    fn finish(self: Box<Self>) -> Output {
        self.0.finish()
    }
}
