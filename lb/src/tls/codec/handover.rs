//! Packing a codec for another process, and unpacking it.

use rustls::unbuffered::{ConnectionState, UnbufferedStatus};
use rustls::{ExtractedSecrets, ProtocolVersion};

use super::{Codec, Decrypted, Role, missing_from};
use crate::record::{CodecRecord, RecordLayerRecord};
use crate::side::Side;
use crate::tls::error::Error;
use crate::tls::record_layer::RecordLayer;
use crate::tls::secrets;

impl Codec {
    /// Whether rustls holds part of a handshake message, which it cannot give up. It leaves that
    /// message's records in `pending` until the last has come.
    pub(crate) fn is_in_message(&self) -> bool {
        !matches!(self.role, Role::Moved(_)) && missing_from(&self.pending) == usize::MAX
    }

    pub(crate) fn pending_len(&self) -> usize {
        self.pending.len()
    }

    /// Gives up the keys of a codec that has finished its handshake, and is not [in a
    /// message](Self::is_in_message). Returns them with the start of the next record. `unsent` gets
    /// the records that rustls still held.
    pub(crate) fn pack(
        mut self: Box<Self>,
        unsent: &mut Vec<u8>,
    ) -> Result<(CodecRecord, Vec<u8>), Error> {
        let layer = match self.role {
            Role::Moved(layer) => layer.pack(),
            _ => {
                unsent.append(&mut self.take_held_records()?);
                let suite = self.state().negotiated_cipher_suite();
                let suite = suite.ok_or(rustls::Error::HandshakeNotComplete)?;
                let role = self.role;
                let [send, receive] = secrets::extract(suite, || role.give_up())?;
                RecordLayerRecord {
                    cipher_suite: suite.suite().into(),
                    send,
                    receive,
                    message: Vec::new(),
                    to_skip: 0,
                    owes_key_update: false,
                }
            }
        };
        let record = CodecRecord {
            layer,
            undecrypted: self.pending.len(),
            has_closed: self.has_closed,
            peer_has_closed: self.peer_has_closed,
        };
        Ok((record, self.pending))
    }

    /// Rebuilds the codec for `peer`, and takes the start of its next record from the end of
    /// `onward`. Returns `None` if the record cannot be used.
    pub(crate) fn unpack(
        peer: Side,
        record: CodecRecord,
        onward: &mut Vec<u8>,
    ) -> Option<Box<Self>> {
        let pending = onward.split_off(onward.len().checked_sub(record.undecrypted)?);
        Some(Box::new(Self {
            role: Role::Moved(RecordLayer::unpack(peer, record.layer)?),
            pending,
            peer_has_closed: record.peer_has_closed,
            has_closed: record.has_closed,
            hellos_to_swap: 0,
        }))
    }

    /// Whether [`unpack`](Self::unpack) would succeed.
    pub(crate) fn can_unpack(peer: Side, record: &CodecRecord, onward: &[u8]) -> bool {
        record.undecrypted <= onward.len()
            && RecordLayer::unpack(peer, record.layer.clone()).is_some()
    }

    /// Returns the records that rustls has encrypted and not given out.
    ///
    /// rustls answers a KeyUpdate at once, and changes its key, but holds the answer back until the
    /// next write. A write into no room at all releases it, and encrypts nothing.
    fn take_held_records(&mut self) -> Result<Vec<u8>, Error> {
        if !self.has_closed && self.state().protocol_version() == Some(ProtocolVersion::TLSv1_3) {
            match &mut self.role {
                Role::Server(server) => begin_write(server.process_tls_records(&mut [])),
                Role::Client(client) => begin_write(client.process_tls_records(&mut [])),
                Role::Moved(_) => {}
            }
        }
        let mut out = Decrypted::default();
        while self.state().wants_write() {
            self.step(&mut [], &mut out).1?;
        }
        Ok(out.reply)
    }
}

impl Role {
    fn give_up(self) -> Result<ExtractedSecrets, rustls::Error> {
        match self {
            Self::Server(server) => Ok(server.dangerous_into_kernel_connection()?.0),
            Self::Client(client) => Ok(client.dangerous_into_kernel_connection()?.0),
            Self::Moved(_) => unreachable!("rustls no longer has the connection"),
        }
    }
}

fn begin_write<Data>(status: UnbufferedStatus<'_, '_, Data>) {
    if let Ok(ConnectionState::WriteTraffic(mut traffic)) = status.state {
        let _ = traffic.encrypt(&[0], &mut []);
    }
}
