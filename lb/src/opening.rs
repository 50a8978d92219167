//! What a client may send ahead of a TLS hello, or in place of one.

use serde::{Deserialize, Serialize};

/// The messages with which a PostgreSQL client asks for TLS and for GSSAPI encryption, and the start
/// of the one that cancels a query. Each is a length and a code.
pub const SSL_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 47];
pub(crate) const GSSENC_REQUEST: [u8; 8] = [0, 0, 0, 8, 4, 210, 22, 48];
pub const CANCEL_REQUEST: [u8; 8] = [0, 0, 0, 16, 4, 210, 22, 46];

/// A PostgreSQL server's whole answer to a request for encryption.
pub const ACCEPTED: u8 = b'S';
pub const DECLINED: u8 = b'N';

/// How a client began. Together with its server name, this chooses its pool.
#[derive(Clone, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Opening {
    /// It sent a hello, or something that has no route of its own.
    #[default]
    Usual,
    /// It sent PostgreSQL's SSLRequest, which we answered, and then a hello.
    SslRequest,
    /// It sent these bytes, which are an entry of `first_bytes`.
    FirstBytes(Box<[u8]>),
    /// It sent nothing until `handshake_timeout`.
    Silence,
}

impl Opening {
    /// Whether the client has its pool without a hello.
    pub(crate) fn skips_tls(&self) -> bool {
        matches!(self, Self::FirstBytes(_) | Self::Silence)
    }

    pub(crate) fn is_usual(&self) -> bool {
        *self == Self::Usual
    }
}
