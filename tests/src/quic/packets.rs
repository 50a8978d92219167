//! Packets for the cases that no real stack makes on demand.

use rustls::Side;
use rustls::crypto::aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;

use crate::{noise, tls};

#[derive(Clone, Copy)]
pub enum Version {
    V1,
    V2,
}

/// A ClientHello without its record. An address in place of a name leaves the name out.
pub fn hello(name: &str) -> Vec<u8> {
    tls::hello(name).split_off(5)
}

/// A packet with a short header.
pub fn short(id: &[u8]) -> Vec<u8> {
    [&[0x40], id, noise(fastrand::usize(..1000), 40)].concat()
}

impl Version {
    /// A client's Initial packet with the whole hello for a name.
    pub fn opening(self, id: &[u8], name: &str) -> Vec<u8> {
        self.initial(id, 0, &hello(name))
    }

    /// A client's Initial packet of at least 1200 bytes, with this part of a hello.
    pub fn initial(self, id: &[u8], offset: usize, data: &[u8]) -> Vec<u8> {
        let mut payload = [&[6][..], &varint(offset), &varint(data.len()), data].concat();
        payload.resize(payload.len().max(1200), 0);
        let version = [rustls::quic::Version::V1, rustls::quic::Version::V2][self as usize];
        let suite = TLS13_AES_128_GCM_SHA256.tls13().unwrap().quic_suite();
        let keys = suite.unwrap().keys(id, Side::Client, version).local;

        let no_token = vec![0];
        let len = varint(1 + payload.len() + 16).to_vec();
        let mut header = [self.long_header(0, id, b""), no_token, len].concat();
        let mut number = [fastrand::u8(..)];
        let whole = [&header[..], &number].concat();
        let tag = (keys.packet).encrypt_in_place(number[0].into(), &whole, &mut payload);
        payload.extend(tag.unwrap().as_ref());
        let (sample, first) = (&payload[3..19], &mut header[0]);
        (keys.header.encrypt_in_place(sample, first, &mut number)).unwrap();
        [&header[..], &number, &payload].concat()
    }

    pub fn zero_rtt(self, id: &[u8]) -> Vec<u8> {
        self.opaque(1, id, b"")
    }

    /// A server's Handshake packet, which shows its ID.
    pub fn handshake_from(self, id: &[u8]) -> Vec<u8> {
        self.opaque(2, b"", id)
    }

    pub fn retry_from(self, id: &[u8]) -> Vec<u8> {
        self.opaque(3, b"", id)
    }

    fn opaque(self, kind: u8, to: &[u8], from: &[u8]) -> Vec<u8> {
        let payload = noise(fastrand::usize(..1000), 60);
        [&self.long_header(kind, to, from)[..], &varint(60), payload].concat()
    }

    /// `kind` is the packet's type in version 1.
    fn long_header(self, kind: u8, to: &[u8], from: &[u8]) -> Vec<u8> {
        let (kind, version) = match self {
            Self::V1 => (kind, 1_u32),
            Self::V2 => ((kind + 1) % 4, 0x6b33_43cf),
        };
        let (to_len, from_len) = ([to.len() as u8], [from.len() as u8]);
        let version = version.to_be_bytes();
        [
            &[0xc0 | kind << 4][..],
            &version,
            &to_len,
            to,
            &from_len,
            from,
        ]
        .concat()
    }
}

fn varint(number: usize) -> [u8; 4] {
    (number as u32 | 2 << 30).to_be_bytes()
}
