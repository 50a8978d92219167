//! TLS after the handshake, for a connection that has moved in a handover.
//!
//! rustls can give up a connection, but cannot take one in. So this frames the records, and answers
//! the few messages that may follow a handshake, by the rules that rustls has for them.

use rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES;
use rustls::crypto::cipher::{InboundOpaqueMessage, InboundPlainMessage};
use rustls::{
    AlertDescription, ContentType, HandshakeType, InvalidMessage, PeerMisbehaved,
    SupportedCipherSuite, Tls13CipherSuite,
};

use super::error::Error;
use super::keys::{Opener, Sealer};
use crate::record::RecordLayerRecord;
use crate::side::Side;

pub(super) const HEADER_LEN: usize = 5;
const MAX_PLAINTEXT: usize = 1 << 14;
const MAX_CIPHERTEXT: usize = MAX_PLAINTEXT + 2048;
const MAX_HANDSHAKE_MESSAGE: usize = 0xffff;

const WARNING: u8 = 1;
const FATAL: u8 = 2;
/// A KeyUpdate that asks for none in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];

pub(super) struct RecordLayer {
    peer: Side,
    suite: SupportedCipherSuite,
    sealer: Sealer,
    opener: Opener,
    /// The start of a handshake message that goes on in the next record.
    message: Vec<u8>,
    /// How much is still to come of a handshake message whose contents do not matter.
    to_skip: usize,
    /// Whether the peer has asked for a key update. It is sent ahead of our next data, so a peer
    /// that only asks makes nothing pile up.
    owes_key_update: bool,
    allowance: Allowance,
}

/// How many more records of each kind that carries no data the peer may send.
struct Allowance {
    warnings: u8,
    renegotiations: u8,
    /// This and the next count only those in a row.
    key_updates: u8,
    empty_records: u8,
}

/// What the records that were opened came to.
pub(super) enum Opened {
    /// This many bytes were whole records.
    Used(usize),
    CloseNotify,
}

impl RecordLayer {
    /// Returns `None` if the record has an unknown suite, or does not fit its suite.
    pub(super) fn unpack(peer: Side, record: RecordLayerRecord) -> Option<Self> {
        let mut suites = ALL_CIPHER_SUITES.iter().copied();
        let suite = suites.find(|it| u16::from(it.suite()) == record.cipher_suite)?;
        (record.message.len() < KEY_UPDATE.len()).then_some(Self {
            peer,
            suite,
            sealer: Sealer::new(suite, record.send)?,
            opener: Opener::new(suite, record.receive)?,
            message: record.message,
            to_skip: record.to_skip,
            owes_key_update: record.owes_key_update,
            allowance: Allowance::FULL,
        })
    }

    pub(super) fn pack(self) -> RecordLayerRecord {
        RecordLayerRecord {
            cipher_suite: self.suite.suite().into(),
            send: self.sealer.into_record(),
            receive: self.opener.into_record(),
            message: self.message,
            to_skip: self.to_skip,
            owes_key_update: self.owes_key_update,
        }
    }

    /// Decrypts the whole records in `wire`. `reply` gets our alerts, and is `None` once we have
    /// closed.
    pub(super) fn open(
        &mut self,
        wire: &mut [u8],
        plain: &mut Vec<u8>,
        mut reply: Option<&mut Vec<u8>>,
    ) -> Result<Opened, Error> {
        let renegotiations = self.allowance.renegotiations;
        let result = self.open_records(wire, plain);
        let refusal = (self.allowance.renegotiations < renegotiations)
            .then_some((WARNING, AlertDescription::NoRenegotiation));
        let fatal = result.as_ref().err().and_then(alert_for);
        for (level, description) in refusal.into_iter().chain(fatal.map(|it| (FATAL, it))) {
            if let Some(reply) = &mut reply {
                reply.extend(self.alert(level, description)?);
            }
        }
        Ok(result?)
    }

    /// Encrypts `plain`, and gives each record to `emit`.
    pub(super) fn seal(&mut self, plain: &[u8], mut emit: impl FnMut(&[u8])) -> Result<(), Error> {
        for part in plain.chunks(MAX_PLAINTEXT) {
            match self.suite.tls13() {
                // The KeyUpdate is the last record that the old key allows.
                Some(suite) if self.owes_key_update || self.sealer.records_left() <= 1 => {
                    emit(&self.sealer.seal(ContentType::Handshake, &KEY_UPDATE)?);
                    self.sealer.update(suite);
                    self.owes_key_update = false;
                }
                None if self.sealer.records_left() == 0 => return Err(Error::RecordLimit),
                _ => {}
            }
            emit(&self.sealer.seal(ContentType::ApplicationData, part)?);
        }
        Ok(())
    }

    pub(super) fn close_notify(&mut self) -> Result<Vec<u8>, Error> {
        self.alert(WARNING, AlertDescription::CloseNotify)
    }

    fn alert(&mut self, level: u8, description: AlertDescription) -> Result<Vec<u8>, Error> {
        let alert = [level, description.into()];
        Ok(self.sealer.seal(ContentType::Alert, &alert)?)
    }

    fn open_records(
        &mut self,
        wire: &mut [u8],
        plain: &mut Vec<u8>,
    ) -> Result<Opened, rustls::Error> {
        let mut used = 0;
        while let [typ, major, minor, high, low, ref mut rest @ ..] = wire[used..] {
            let typ = match (ContentType::from(typ), self.suite.tls13()) {
                (typ @ ContentType::ApplicationData, _)
                | (typ @ (ContentType::Alert | ContentType::Handshake), None) => typ,
                (other, _) => return Err(unexpected_record(other)),
            };
            let len = usize::from(u16::from_be_bytes([high, low]));
            if len > MAX_CIPHERTEXT {
                return Err(rustls::Error::PeerSentOversizedRecord);
            }
            let Some(payload) = rest.get_mut(..len) else {
                break;
            };
            let version = u16::from_be_bytes([major, minor]).into();
            let record = InboundOpaqueMessage::new(typ, version, payload);
            let record = self.opener.open(record)?;
            if self.handle_record(&record, plain)? {
                return Ok(Opened::CloseNotify);
            }
            used += HEADER_LEN + len;
        }
        Ok(Opened::Used(used))
    }

    /// Returns whether the record is a close_notify.
    fn handle_record(
        &mut self,
        record: &InboundPlainMessage<'_>,
        plain: &mut Vec<u8>,
    ) -> Result<bool, rustls::Error> {
        let is_in_message = !self.message.is_empty() || self.to_skip > 0;
        match (record.typ, record.payload) {
            (ContentType::Handshake, []) => return Err(InvalidMessage::InvalidEmptyPayload.into()),
            (ContentType::Handshake, fragment) => self.handle_handshake(fragment)?,
            _ if is_in_message => {
                return Err(PeerMisbehaved::MessageInterleavedWithHandshakeMessage.into());
            }
            (ContentType::ApplicationData, []) => {
                let left = &mut self.allowance.empty_records;
                spend(left, PeerMisbehaved::TooManyEmptyFragments)?;
            }
            (ContentType::ApplicationData, data) => {
                self.allowance.key_updates = Allowance::FULL.key_updates;
                self.allowance.empty_records = Allowance::FULL.empty_records;
                plain.extend_from_slice(data);
            }
            (ContentType::Alert, &[level, description]) => {
                return self.handle_alert(level, description.into());
            }
            (ContentType::Alert, _) => return Err(InvalidMessage::MissingData("Alert").into()),
            (other, _) => return Err(unexpected_record(other)),
        }
        Ok(false)
    }

    /// Returns whether the alert is a close_notify.
    fn handle_alert(&mut self, level: u8, alert: AlertDescription) -> Result<bool, rustls::Error> {
        // TLS 1.3 has only one warning that does not end the connection.
        let is_harmless = self.suite.tls13().is_none() || alert == AlertDescription::UserCanceled;
        match level {
            WARNING | FATAL if alert == AlertDescription::CloseNotify => Ok(true),
            WARNING if is_harmless => {
                let left = &mut self.allowance.warnings;
                spend(left, PeerMisbehaved::TooManyWarningAlertsReceived).map(|()| false)
            }
            _ => Err(rustls::Error::AlertReceived(alert)),
        }
    }

    /// Reads one record's part of the handshake messages.
    fn handle_handshake(&mut self, mut fragment: &[u8]) -> Result<(), rustls::Error> {
        loop {
            let skipped = self.to_skip.min(fragment.len());
            self.to_skip -= skipped;
            let Some((&next, rest)) = fragment[skipped..].split_first() else {
                return Ok(());
            };
            fragment = rest;
            self.message.push(next);
            let [typ, high, middle, low, ref body @ ..] = self.message[..] else {
                continue;
            };
            let len = u32::from_be_bytes([0, high, middle, low]) as usize;
            if len > MAX_HANDSHAKE_MESSAGE {
                return Err(InvalidMessage::HandshakePayloadTooLarge.into());
            }
            match (HandshakeType::from(typ), self.peer, self.suite.tls13()) {
                (HandshakeType::KeyUpdate, _, Some(suite)) => match (len, body) {
                    (1, []) => continue,
                    (1, &[request @ (0 | 1)]) if fragment.is_empty() => {
                        self.handle_key_update(suite, request == 1)?;
                    }
                    (1, [0 | 1]) => return Err(PeerMisbehaved::KeyEpochWithPendingFragment.into()),
                    _ => return Err(InvalidMessage::InvalidKeyUpdate.into()),
                },
                // A ticket is of no use without the resumption secret, which rustls does not give up.
                (HandshakeType::NewSessionTicket, Side::Backend, Some(_)) => self.to_skip = len,
                (HandshakeType::ClientHello, Side::Client, None)
                | (HandshakeType::HelloRequest, Side::Backend, None) => {
                    let left = &mut self.allowance.renegotiations;
                    spend(left, PeerMisbehaved::TooManyRenegotiationRequests)?;
                    self.to_skip = len;
                }
                _ => return Err(unexpected_record(ContentType::Handshake)),
            }
            self.message.clear();
        }
    }

    fn handle_key_update(
        &mut self,
        suite: &Tls13CipherSuite,
        is_requested: bool,
    ) -> Result<(), rustls::Error> {
        let left = &mut self.allowance.key_updates;
        spend(left, PeerMisbehaved::TooManyKeyUpdateRequests)?;
        self.opener.update(suite);
        self.owes_key_update |= is_requested;
        Ok(())
    }
}

impl Allowance {
    const FULL: Self = Self {
        warnings: 4,
        renegotiations: 1,
        key_updates: 32,
        empty_records: 32,
    };
}

fn spend(left: &mut u8, excess: PeerMisbehaved) -> Result<(), rustls::Error> {
    *left = left.checked_sub(1).ok_or(excess)?;
    Ok(())
}

fn unexpected_record(got_type: ContentType) -> rustls::Error {
    rustls::Error::InappropriateMessage {
        expect_types: vec![ContentType::ApplicationData],
        got_type,
    }
}

/// The alert that tells the peer of an error, unless the peer has told us.
fn alert_for(error: &rustls::Error) -> Option<AlertDescription> {
    Some(match error {
        rustls::Error::AlertReceived(_) => return None,
        rustls::Error::DecryptError => AlertDescription::BadRecordMac,
        rustls::Error::PeerSentOversizedRecord => AlertDescription::RecordOverflow,
        rustls::Error::InvalidMessage(InvalidMessage::InvalidKeyUpdate) => {
            AlertDescription::IllegalParameter
        }
        rustls::Error::InvalidMessage(_) => AlertDescription::DecodeError,
        _ => AlertDescription::UnexpectedMessage,
    })
}
