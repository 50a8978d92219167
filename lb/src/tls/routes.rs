//! Choosing a pool by what a client says first.

use super::hello::HANDSHAKE_RECORD;
use super::names::Names;
use crate::balance::Pool;
use crate::cow_table::Key;
use crate::opening::{GSSENC_REQUEST, Opening, SSL_REQUEST};

/// The pool for each server name, and for each way to begin without TLS.
#[derive(Default)]
pub struct Routes {
    pub names: Names<Key<Pool>>,
    /// The pool for other names, for a hello without a name, and for other first bytes.
    pub fallback: Option<Key<Pool>>,
    /// The pools for clients that do not speak TLS, by how their stream begins.
    pub first_bytes: Vec<(Box<[u8]>, Key<Pool>)>,
    pub on_silence: Option<Key<Pool>>,
    /// Whether PostgreSQL's SSLRequest may come before the hello.
    pub starttls: bool,
}

/// What the bytes that a client has sent so far turn out to be.
#[derive(Debug, Eq, PartialEq)]
pub(crate) enum Start {
    Incomplete,
    GssEncRequest,
    Known(Opening),
}

impl Routes {
    pub(crate) fn get(&self, name: Option<&str>) -> Option<Key<Pool>> {
        let named = name.and_then(|name| self.names.get(name));
        named.copied().or(self.fallback)
    }

    pub(crate) fn for_first_bytes(&self, bytes: &[u8]) -> Option<Key<Pool>> {
        let entry = self.first_bytes.iter().find(|entry| *entry.0 == *bytes);
        entry.map(|entry| entry.1)
    }

    /// Recognises the start of a client's stream. With `is_final`, no more bytes are waited for.
    pub(crate) fn recognise(&self, stream: &[u8], is_final: bool) -> Start {
        let requests = [&SSL_REQUEST[..], &GSSENC_REQUEST];
        let requests = requests.into_iter().filter(|_| self.starttls);
        let entries = || self.first_bytes.iter().map(|entry| &entry.0);
        let mut awaited = requests.chain(entries().map(|bytes| &**bytes));
        let may_follow = |bytes: &[u8]| bytes.len() > stream.len() && bytes.starts_with(stream);
        Start::Known(match stream {
            [] | [HANDSHAKE_RECORD] if !is_final => return Start::Incomplete,
            [] if self.on_silence.is_some() => Opening::Silence,
            [] | [HANDSHAKE_RECORD] | [HANDSHAKE_RECORD, 3, ..] => Opening::Usual,
            _ if self.starttls && stream.starts_with(&SSL_REQUEST) => Opening::SslRequest,
            _ if self.starttls && stream.starts_with(&GSSENC_REQUEST) => {
                return Start::GssEncRequest;
            }
            _ if !is_final && awaited.any(may_follow) => return Start::Incomplete,
            _ => entries()
                .filter(|bytes| stream.starts_with(bytes))
                .max_by_key(|bytes| bytes.len())
                .map_or(Opening::Usual, |bytes| Opening::FirstBytes(bytes.clone())),
        })
    }
}
