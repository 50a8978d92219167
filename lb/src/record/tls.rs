//! The state of the TLS that we speak on a connection. It holds keys, so it goes only over the admin
//! socket.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

#[derive(Debug, Default, Deserialize, Serialize)]
pub(crate) struct TlsRecord {
    /// The client's leg and the backend's. One without TLS, or whose TLS has failed, is `None`.
    pub(crate) legs: [Option<CodecRecord>; 2],
    /// The outcome of our handshake with the client.
    pub(crate) negotiated: Option<NegotiatedRecord>,
    /// A digest of the rules that the client was verified under. Only a queued client needs it.
    pub(crate) client_rules: Option<u64>,
    /// Why TLS failed, on either side.
    pub(crate) error: Option<Box<str>>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct CodecRecord {
    pub(crate) layer: RecordLayerRecord,
    /// How many bytes have come of a record that is not whole yet. They travel as the last of the
    /// bytes that are unsent to the other side.
    pub(crate) undecrypted: usize,
    /// Whether we have sent our close_notify, and whether the peer's has come.
    pub(crate) has_closed: bool,
    pub(crate) peer_has_closed: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct RecordLayerRecord {
    /// The suite's number at IANA.
    pub(crate) cipher_suite: u16,
    pub(crate) send: KeyRecord,
    pub(crate) receive: KeyRecord,
    /// The first bytes of a handshake message, or else how many more of one are to be ignored.
    pub(crate) message: Vec<u8>,
    pub(crate) to_skip: usize,
    pub(crate) owes_key_update: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct KeyRecord {
    /// In TLS 1.3 the traffic secret. In TLS 1.2 the key, and then the 12 bytes of its IV.
    pub(crate) secret: Secret,
    /// The sequence number of the next record.
    pub(crate) sequence: u64,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct NegotiatedRecord {
    /// The suite as OpenSSL names it.
    pub(crate) cipher: String,
    pub(crate) alpn: Option<Box<[u8]>>,
    pub(crate) resumed: bool,
    pub(crate) verified: bool,
    pub(crate) common_name: Option<Box<str>>,
}

/// Key material, which `Debug` does not show. On the wire it is a list of numbers, because a JSON
/// parser's errors quote strings.
#[derive(Clone, Deserialize, Serialize)]
pub struct Secret(Vec<u8>);

impl From<Vec<u8>> for Secret {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Deref for Secret {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}
