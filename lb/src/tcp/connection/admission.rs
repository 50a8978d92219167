//! Learning who the client is, from its address or its PROXY header, and deciding to let it in.

use super::{Connection, Stage};
use crate::context::Context;
use crate::io::Io;
use crate::proxy_header::{self, Invalid, Tlvs};
use crate::record::ProxyInfo;
use crate::report::CloseReason;
use crate::side::Side;
use crate::stats::TcpError;
use crate::time::Time;

impl Connection {
    pub(super) fn admit<I>(&mut self, cx: &Context<I>) -> Result<(), TcpError> {
        let owes_header = self.listener.accept_proxy_from.contains(self.peer.ip());
        // A denied client must not take the room of one that would be refused for lack of it.
        if !owes_header && !self.listener.permits(self.peer.ip()) {
            return Err(TcpError::Denied);
        }
        if !self.admission.is_counted {
            self.admission = cx.admit(&self.listener)?;
        }
        if owes_header {
            return Ok(());
        }
        self.admit_client(cx.now)
    }

    pub(super) fn read_header<I: Io>(&mut self, cx: &mut Context<I>) -> Result<(), CloseReason> {
        let mut outcome = Ok(None);
        self.relay.consume_early_bytes(cx, |bytes| {
            let (len, decoded) = match proxy_header::decode(bytes) {
                Ok(Some(header)) => {
                    let tlvs = Tlvs::copy_of(header.tlvs);
                    let addresses = header.addresses;
                    (header.len, Ok(Some(ProxyInfo { addresses, tlvs })))
                }
                other => (0, other.map(|_| None)),
            };
            outcome = decoded;
            if let Some(offload) = &mut self.offload {
                offload.removed = len as u32;
            }
            len
        });
        let has_ended = self.relay.has_ended(Side::Client);
        let fault = match outcome {
            Ok(Some(proxied)) => {
                self.proxied = Some(Box::new(proxied));
                return self.admit_client(cx.now).map_err(CloseReason::Failed);
            }
            // A client that closes without a byte is a port scan or a health check, and not an
            // error.
            Ok(None) if has_ended && !self.relay.has_unsent(Side::Backend) => {
                return Err(CloseReason::Closed(Side::Client));
            }
            Ok(None) if has_ended => TcpError::ProxyMalformed,
            Ok(None) if cx.now >= self.opened + self.listener.handshake_timeout => {
                TcpError::ProxyTimeout
            }
            Ok(None) => return Ok(()),
            Err(Invalid::Missing) => TcpError::ProxyMissing,
            Err(Invalid::Malformed) => TcpError::ProxyMalformed,
            Err(Invalid::TooLong) => TcpError::ProxyTooLong,
            Err(Invalid::Checksum) => TcpError::ProxyChecksum,
        };
        Err(CloseReason::Failed(fault))
    }

    fn admit_client(&mut self, now: Time) -> Result<(), TcpError> {
        let client = self.client().ip();
        self.listener
            .admit_client(&mut self.admission, client, now)?;
        self.stage = if self.listener.reads_hello() {
            Stage::ClientTls
        } else {
            Stage::Dialing
        };
        Ok(())
    }
}
