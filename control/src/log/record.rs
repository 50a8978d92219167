//! One finished session, and its line in the access log.

use std::time::SystemTime;

use ringway_config::keys::parse::Keyword;
use ringway_config::schema::LogFormat;
use ringway_lb::stats::Direction;
use ringway_lb::tls::TlsInfo;
use ringway_lb::{CloseReason, Session, Side};

use super::line::Line;

pub(super) struct Record {
    pub(super) time: SystemTime,
    pub(super) session: Session,
    pub(super) reason: CloseReason,
}

impl Record {
    /// About how much memory the record holds while it is queued.
    pub(super) fn size(&self) -> usize {
        // An allowance for the TLS strings, each of which has a bounded length.
        const TLS: usize = 1024;
        let tls = self.session.tls.as_ref().map_or(0, |_| TLS);
        let tlvs = self.session.tlvs.iter().map(|(_, value)| value.len() + 3);
        size_of::<Self>() + tls + tlvs.sum::<usize>()
    }

    pub(super) fn format(&self, out: &mut String, format: LogFormat) {
        let session = &self.session;
        let mut line = Line::start(out, format, self.time);
        line.text("listener", &session.listener.name);
        line.text("protocol", session.protocol.word());
        line.text("client", &session.client.to_string());
        line.text("destination", &session.destination.to_string());
        if session.peer != session.client {
            line.text("peer", &session.peer.to_string());
        }
        if let Some((pool, backend, address)) = &session.backend {
            line.text("pool", &pool.name);
            line.text("backend", &backend.name);
            line.text("backend_address", &backend.describe(address));
        }
        line.bare("bytes_to_backend", session.bytes[Direction::ToBackend]);
        line.bare("bytes_to_client", session.bytes[Direction::ToClient]);
        let seconds = session.age.as_secs_f64();
        line.bare("duration_seconds", format_args!("{seconds:.3}"));
        let (side, reason) = match self.reason {
            CloseReason::Closed(side) => (Some(side), "closed"),
            CloseReason::Failed(error) => (error.side(), error.label()),
            CloseReason::Expired => (None, "idle_timeout"),
            CloseReason::Answered => (None, "answered"),
            CloseReason::Evicted => (None, "evicted"),
            CloseReason::Moved => (None, "moved"),
            CloseReason::Stopped => (None, "stopped"),
        };
        let closed_by = match side {
            Some(Side::Client) => "client",
            Some(Side::Backend) => "backend",
            None => "ringway",
        };
        line.text("closed_by", closed_by);
        line.text("reason", reason);
        if session.is_offloaded {
            line.bare("offloaded", true);
        }
        // Hexadecimal, so that a reader can get the exact bytes back.
        let to_hex = |(kind, value)| format!("{kind:02x}:{}", hex::encode(value));
        let tlvs: Vec<String> = session.tlvs.iter().map(to_hex).collect();
        if !tlvs.is_empty() {
            line.text("tlvs", &tlvs.join(","));
        }
        if let Some(tls) = &session.tls {
            format_tls(tls, &mut line);
        }
        line.finish();
    }
}

fn format_tls(tls: &TlsInfo, line: &mut Line<'_>) {
    if let Some(name) = &tls.server_name {
        line.text("server_name", name);
    }
    if let Some(negotiated) = &tls.negotiated {
        line.text("tls_version", negotiated.version);
        line.text("tls_cipher", negotiated.cipher);
        if let Some(Ok(alpn)) = negotiated.alpn.as_deref().map(str::from_utf8) {
            line.text("tls_alpn", alpn);
        }
        if let Some(name) = &negotiated.common_name {
            line.text("tls_client_name", name);
        }
    }
    if let Some(error) = &tls.error {
        line.text("tls_error", error);
    }
}
