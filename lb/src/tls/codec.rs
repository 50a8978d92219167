//! One end of a TLS connection, as a function from bytes to bytes.
//!
//! It uses rustls's unbuffered interface, so an idle connection holds its keys and no buffer.
//! After a handover, a [`RecordLayer`] takes rustls's place.

mod handover;

use std::mem;

use rustls::client::UnbufferedClientConnection;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::unbuffered::{ConnectionState, EncodeError, EncryptError, UnbufferedStatus};
use rustls::{CommonState, HandshakeKind};

use super::error::Error;
use super::record_layer::{HEADER_LEN, Opened, RecordLayer};
use super::{Hello, Identity, Negotiated, invalid_name};
use crate::tls_client::BackendTlsConfig;

/// The most incomplete input to keep: twice rustls's longest handshake message, to allow for record
/// headers.
const MAX_PENDING: usize = 128 * 1024;

pub(crate) struct Codec {
    role: Role,
    /// Received bytes that do not yet make a record, or a handshake message.
    pending: Vec<u8>,
    peer_has_closed: bool,
    has_closed: bool,
    /// How many more ClientHellos may arrive that must pass through [`invalid_name::swap`].
    hellos_to_swap: u8,
}

enum Role {
    Server(UnbufferedServerConnection),
    Client(UnbufferedClientConnection),
    Moved(RecordLayer),
}

/// The output of decrypting received records.
#[derive(Default)]
pub(crate) struct Decrypted {
    pub(crate) plain: Vec<u8>,
    /// Records to send back: a handshake's next flight, or an alert.
    pub(crate) reply: Vec<u8>,
}

/// A worker's reusable buffers, for whichever connection it is serving.
#[derive(Default)]
pub(crate) struct Scratch {
    pub(crate) decrypted: Decrypted,
    pub(crate) sealed: Vec<u8>,
}

impl Codec {
    /// Makes the server's end for a client that has sent `hello`. [Open](Self::open) the hello's
    /// bytes first.
    pub(crate) fn server(identity: &Identity, hello: &Hello) -> Result<Box<Self>, Error> {
        let (config, hellos_to_swap) = if hello.name_is_invalid {
            (&identity.config_for_invalid_names, 2)
        } else {
            (&identity.config, 0)
        };
        let connection = UnbufferedServerConnection::new(config.clone())?;
        let mut codec = Self::new(Role::Server(connection));
        codec.hellos_to_swap = hellos_to_swap;
        Ok(codec)
    }

    /// Makes the client's end. [Open](Self::open) an empty slice to get its hello.
    pub(crate) fn client(
        config: &BackendTlsConfig,
        name: ServerName<'static>,
        alpn: Option<&[u8]>,
    ) -> Result<Box<Self>, Error> {
        let config = config.configs.current();
        let alpn = Vec::from_iter(alpn.map(Vec::from));
        let connection = UnbufferedClientConnection::new_with_alpn(config, name, alpn)?;
        Ok(Self::new(Role::Client(connection)))
    }

    /// Decrypts `wire` in place and appends to `out`. After an error, `out` may still hold
    /// plaintext and an alert.
    pub(crate) fn open(&mut self, wire: &mut [u8], out: &mut Decrypted) -> Result<(), Error> {
        if self.hellos_to_swap == 0 {
            return self.open_records(wire, out);
        }
        self.pending.extend_from_slice(wire);
        if !invalid_name::swap_in_records(&mut self.pending) {
            return self.check_pending();
        }
        let mut records = mem::take(&mut self.pending);
        self.open_records(&mut records, out)?;
        // Only a HelloRetryRequest is followed by a second hello.
        self.hellos_to_swap = match self.state().handshake_kind() {
            Some(HandshakeKind::FullWithHelloRetryRequest) => self.hellos_to_swap - 1,
            _ => 0,
        };
        Ok(())
    }

    fn open_records(&mut self, mut wire: &mut [u8], out: &mut Decrypted) -> Result<(), Error> {
        // Only the record that straddles two reads is copied.
        let mut pending = mem::take(&mut self.pending);
        while !pending.is_empty() && !wire.is_empty() {
            let (part, rest) = wire.split_at_mut(missing_from(&pending).min(wire.len()));
            pending.extend_from_slice(part);
            let used = self.process(&mut pending, out)?;
            pending.drain(..used);
            wire = rest;
        }
        if pending.is_empty() {
            let used = self.process(wire, out)?;
            pending = wire[used..].to_vec();
        }
        self.pending = pending;
        self.check_pending()
    }

    fn check_pending(&self) -> Result<(), Error> {
        if self.pending.len() > MAX_PENDING {
            return Err(Error::general("a handshake message is too long"));
        }
        Ok(())
    }

    /// Returns the records for `plain`, which it puts in `room`.
    pub(crate) fn seal<'a>(
        &mut self,
        plain: &[u8],
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Error> {
        self.write(Some(plain), room)
    }

    /// Returns our close_notify the first time, and then nothing.
    pub(crate) fn close<'a>(&mut self, room: &'a mut Vec<u8>) -> Result<&'a [u8], Error> {
        if mem::replace(&mut self.has_closed, true) {
            return Ok(&[]);
        }
        self.write(None, room)
    }

    pub(crate) fn is_handshaking(&self) -> bool {
        !matches!(self.role, Role::Moved(_)) && self.state().is_handshaking()
    }

    /// Whether the peer's close_notify has come, so that its stream is known to be complete.
    pub(crate) fn peer_has_closed(&self) -> bool {
        self.peer_has_closed
    }

    pub(crate) fn negotiated(&self) -> Negotiated {
        Negotiated::of(self.state())
    }

    fn new(role: Role) -> Box<Self> {
        Box::new(Self {
            role,
            pending: Vec::new(),
            peer_has_closed: false,
            has_closed: false,
            hellos_to_swap: 0,
        })
    }

    /// Processes the complete records in `wire`, and returns how many bytes that used.
    fn process(&mut self, wire: &mut [u8], out: &mut Decrypted) -> Result<usize, Error> {
        if let (Role::Moved(layer), false) = (&mut self.role, self.peer_has_closed) {
            let reply = (!self.has_closed).then_some(&mut out.reply);
            match layer.open(wire, &mut out.plain, reply)? {
                Opened::Used(len) => return Ok(len),
                Opened::CloseNotify => self.peer_has_closed = true,
            }
        }
        let mut used = 0;
        while !self.peer_has_closed {
            let (len, step) = self.step(&mut wire[used..], out);
            used += len;
            match step {
                Ok(Step::Again) => {}
                Ok(Step::Blocked) => return Ok(used),
                Ok(Step::PeerClosed) => self.peer_has_closed = true,
                Err(error) => {
                    // rustls has queued an alert that tells the peer why.
                    while self.state().wants_write() && self.step(&mut [], out).1.is_ok() {}
                    return Err(error);
                }
            }
        }
        // Whatever follows a close_notify is to be ignored.
        Ok(wire.len())
    }

    fn step(&mut self, wire: &mut [u8], out: &mut Decrypted) -> (usize, Result<Step, Error>) {
        match &mut self.role {
            Role::Server(server) => collect(server.process_tls_records(wire), out),
            Role::Client(client) => collect(client.process_tls_records(wire), out),
            Role::Moved(_) => unreachable!("rustls no longer has the connection"),
        }
    }

    fn write<'a>(
        &mut self,
        plain: Option<&[u8]>,
        room: &'a mut Vec<u8>,
    ) -> Result<&'a [u8], Error> {
        // `open` has taken all that could be taken from `pending`.
        let pending = &mut self.pending;
        match &mut self.role {
            Role::Server(server) => encrypt(server.process_tls_records(pending), plain, room),
            Role::Client(client) => encrypt(client.process_tls_records(pending), plain, room),
            Role::Moved(layer) => encrypt_moved(layer, plain, room),
        }
    }

    fn state(&self) -> &CommonState {
        match &self.role {
            Role::Server(server) => server,
            Role::Client(client) => client,
            Role::Moved(_) => unreachable!("rustls no longer has the connection"),
        }
    }
}

enum Step {
    Again,
    Blocked,
    PeerClosed,
}

fn collect<Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    out: &mut Decrypted,
) -> (usize, Result<Step, Error>) {
    let mut used = status.discard;
    let step = status.state.map_err(Error::from).and_then(|state| {
        match state {
            ConnectionState::ReadTraffic(mut traffic) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    used += record.discard;
                    out.plain.extend_from_slice(record.payload);
                }
            }
            ConnectionState::EncodeTlsData(mut record) => {
                let start = out.reply.len();
                while let Err(EncodeError::InsufficientSize(lack)) =
                    record.encode(&mut out.reply[start..])
                {
                    out.reply.resize(start + lack.required_size, 0);
                }
            }
            ConnectionState::TransmitTlsData(records) => records.done(),
            ConnectionState::PeerClosed | ConnectionState::Closed => return Ok(Step::PeerClosed),
            _ => return Ok(Step::Blocked),
        }
        Ok(Step::Again)
    });
    (used, step)
}

/// Encrypts `plain`, or a close_notify if it is `None`. `room` only ever grows, so that it is not
/// zeroed again.
fn encrypt<'a, Data>(
    status: UnbufferedStatus<'_, '_, Data>,
    plain: Option<&[u8]>,
    room: &'a mut Vec<u8>,
) -> Result<&'a [u8], Error> {
    let ConnectionState::WriteTraffic(mut traffic) = status.state? else {
        return Err(Error::general("the connection is closed"));
    };
    loop {
        let written = match plain {
            Some(plain) => traffic.encrypt(plain, room),
            None => traffic.queue_close_notify(room),
        };
        match written {
            Ok(len) => return Ok(&room[..len]),
            Err(EncryptError::InsufficientSize(lack)) => room.resize(lack.required_size, 0),
            Err(EncryptError::EncryptExhausted) => return Err(Error::RecordLimit),
        }
    }
}

/// Does as [`encrypt`], for a connection that has moved.
fn encrypt_moved<'a>(
    layer: &mut RecordLayer,
    plain: Option<&[u8]>,
    room: &'a mut Vec<u8>,
) -> Result<&'a [u8], Error> {
    let mut len = 0;
    let mut emit = |record: &[u8]| {
        let start = len;
        len += record.len();
        room.resize(room.len().max(len), 0);
        room[start..len].copy_from_slice(record);
    };
    match plain {
        Some(plain) => layer.seal(plain, emit)?,
        None => emit(&layer.close_notify()?),
    }
    Ok(&room[..len])
}

/// Returns how many more bytes complete the record that `start` begins, or `usize::MAX` if
/// it is complete. That happens when `start` holds part of a handshake message.
fn missing_from(start: &[u8]) -> usize {
    let whole = match *start {
        [_, _, _, high, low, ..] => HEADER_LEN + usize::from(u16::from_be_bytes([high, low])),
        _ => HEADER_LEN,
    };
    match whole.saturating_sub(start.len()) {
        0 => usize::MAX,
        missing => missing,
    }
}

#[cfg(test)]
mod tests;
