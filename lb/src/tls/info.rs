//! What is known of a connection's TLS, for logs and for the backend's PROXY header.

use rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES;
use rustls::{CipherSuite, CommonState, HandshakeKind, ProtocolVersion};

use super::x509::Certificate;
use crate::opening::Opening;
use crate::proxy_header::Tlvs;
use crate::record::NegotiatedRecord;

const ALPN: u8 = 0x01;
const AUTHORITY: u8 = 0x02;
const SSL: u8 = 0x20;
const SSL_VERSION: u8 = 0x21;
const SSL_COMMON_NAME: u8 = 0x22;
const SSL_CIPHER: u8 = 0x23;

const CLIENT_USED_TLS: u8 = 1;
const CERTIFICATE_IN_CONNECTION: u8 = 2;
const CERTIFICATE_IN_SESSION: u8 = 4;

#[derive(Clone, Debug, Default)]
pub struct TlsInfo {
    pub opening: Opening,
    /// The name that the client asked for.
    pub server_name: Option<Box<str>>,
    /// The session's parameters, once we have finished a handshake with the client.
    pub negotiated: Option<Negotiated>,
    /// Why TLS failed, on either side.
    pub error: Option<Box<str>>,
}

/// The parameters of a TLS session. Versions and ciphers are spelt as OpenSSL does, which is what
/// readers of the TLVs expect.
#[derive(Clone, Debug)]
pub struct Negotiated {
    pub version: &'static str,
    pub cipher: &'static str,
    pub alpn: Option<Box<[u8]>>,
    pub resumed: bool,
    /// The client has shown a certificate, and we trust it.
    pub verified: bool,
    pub common_name: Option<Box<str>>,
}

impl TlsInfo {
    pub(crate) fn alpn(&self) -> Option<&[u8]> {
        self.negotiated.as_ref()?.alpn.as_deref()
    }

    /// Returns a client's TLVs with those about TLS replaced by ours, or `None` if we did not
    /// terminate TLS.
    pub(crate) fn tlvs(&self, claimed: &Tlvs) -> Option<Tlvs> {
        let ssl = self.negotiated.as_ref()?.ssl_tlv();
        Some(claimed.replacing(&[
            (ALPN, self.alpn()),
            (AUTHORITY, self.server_name.as_deref().map(str::as_bytes)),
            (SSL, Some(&ssl)),
        ]))
    }
}

impl Negotiated {
    pub(super) fn of(state: &CommonState) -> Self {
        let leaf = state.peer_certificates().and_then(<[_]>::first);
        let common_name = leaf.and_then(|leaf| Certificate::parse(leaf)?.common_name());
        let suite = state.negotiated_cipher_suite();
        Self {
            version: version_name(state.protocol_version()),
            cipher: suite.map_or("unknown", |suite| cipher_name(suite.suite())),
            alpn: state.alpn_protocol().map(Box::from),
            resumed: state.handshake_kind() == Some(HandshakeKind::Resumed),
            verified: leaf.is_some(),
            common_name: common_name.map(Box::from),
        }
    }

    pub(crate) fn pack(&self) -> NegotiatedRecord {
        NegotiatedRecord {
            cipher: self.cipher.to_owned(),
            alpn: self.alpn.clone(),
            resumed: self.resumed,
            verified: self.verified,
            common_name: self.common_name.clone(),
        }
    }

    pub(crate) fn unpack(record: NegotiatedRecord) -> Self {
        let mut suites = ALL_CIPHER_SUITES.iter();
        let suite = suites.find(|suite| cipher_name(suite.suite()) == record.cipher);
        Self {
            version: version_name(suite.map(|suite| suite.version().version)),
            cipher: suite.map_or("unknown", |suite| cipher_name(suite.suite())),
            alpn: record.alpn,
            resumed: record.resumed,
            verified: record.verified,
            common_name: record.common_name,
        }
    }

    fn ssl_tlv(&self) -> Vec<u8> {
        let certificate = match (self.verified, self.resumed) {
            (false, _) => 0,
            (true, true) => CERTIFICATE_IN_SESSION,
            (true, false) => CERTIFICATE_IN_SESSION | CERTIFICATE_IN_CONNECTION,
        };
        let unverified = u32::from(!self.verified).to_be_bytes();
        let common_name = self.common_name.as_deref().map(str::as_bytes);
        let details = Tlvs::default().replacing(&[
            (SSL_VERSION, Some(self.version.as_bytes())),
            (SSL_COMMON_NAME, common_name),
            (SSL_CIPHER, Some(self.cipher.as_bytes())),
        ]);
        let flags = [CLIENT_USED_TLS | certificate];
        [&flags[..], &unverified, details.as_bytes()].concat()
    }
}

fn version_name(version: Option<ProtocolVersion>) -> &'static str {
    match version {
        Some(ProtocolVersion::TLSv1_2) => "TLSv1.2",
        _ => "TLSv1.3",
    }
}

fn cipher_name(suite: CipherSuite) -> &'static str {
    use CipherSuite::*;
    match suite {
        TLS13_AES_128_GCM_SHA256 => "TLS_AES_128_GCM_SHA256",
        TLS13_AES_256_GCM_SHA384 => "TLS_AES_256_GCM_SHA384",
        TLS13_CHACHA20_POLY1305_SHA256 => "TLS_CHACHA20_POLY1305_SHA256",
        TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 => "ECDHE-ECDSA-AES128-GCM-SHA256",
        TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384 => "ECDHE-ECDSA-AES256-GCM-SHA384",
        TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256 => "ECDHE-ECDSA-CHACHA20-POLY1305",
        TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256 => "ECDHE-RSA-AES128-GCM-SHA256",
        TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384 => "ECDHE-RSA-AES256-GCM-SHA384",
        TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256 => "ECDHE-RSA-CHACHA20-POLY1305",
        other => other.as_str().unwrap_or("unknown"),
    }
}
