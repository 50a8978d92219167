//! Reading a ClientHello as it trickles in.
//!
//! rustls's own reader refuses hellos that it could not answer, such as those of TLS 1.0. Where we
//! only route, that is for the backend to decide.

use rustls::pki_types::ServerName;

/// The longest hello that we take. Post-quantum ones take about 2 KiB.
const MAX_LEN: usize = 32 * 1024;
const MAX_RECORD_LEN: usize = 16 * 1024;
const MAX_NAME_LEN: usize = 255;

pub(super) const HANDSHAKE_RECORD: u8 = 22;
pub(super) const CLIENT_HELLO: u8 = 1;
const SERVER_NAME: usize = 0;
const SIGNATURE_ALGORITHMS: usize = 13;

/// Joins the records that a hello is spread over. Each is looked at once.
#[derive(Default)]
pub(crate) struct HelloReader {
    /// How many bytes of the stream have gone into `message`.
    position: usize,
    message: Vec<u8>,
}

#[derive(Debug, Default, Eq, PartialEq)]
pub(crate) struct Hello {
    /// The server name: printable ASCII in lower case, without a final dot.
    pub(crate) name: Option<Box<str>>,
    /// The name is neither a DNS name nor an address.
    pub(super) name_is_invalid: bool,
    pub(super) cipher_suites: Vec<u16>,
    pub(super) signature_schemes: Vec<u16>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Invalid {
    NotTls,
    Malformed,
    TooLong,
}

impl HelloReader {
    /// Reads the hello from all that the client has sent so far. Returns `None` while it is
    /// incomplete.
    pub(crate) fn read(&mut self, stream: &[u8]) -> Result<Option<Hello>, Invalid> {
        loop {
            let (len, rest) = match stream[self.position..] {
                [HANDSHAKE_RECORD, 3, _, high, low, ref rest @ ..] => {
                    (usize::from(u16::from_be_bytes([high, low])), rest)
                }
                [] | [HANDSHAKE_RECORD] | [HANDSHAKE_RECORD, 3, ..] => return Ok(None),
                _ if self.position == 0 => return Err(Invalid::NotTls),
                _ => return Err(Invalid::Malformed),
            };
            match len {
                0 => return Err(Invalid::Malformed),
                1..=MAX_RECORD_LEN => {}
                _ => return Err(Invalid::TooLong),
            }
            let Some(fragment) = rest.get(..len) else {
                return Ok(None);
            };
            self.message.extend_from_slice(fragment);
            self.position += 5 + len;
            if let Some(hello) = Hello::from_message(&self.message)? {
                return Ok(Some(hello));
            }
        }
    }
}

impl Hello {
    /// Reads a handshake message without its records. Returns `None` while it is incomplete.
    pub(crate) fn from_message(message: &[u8]) -> Result<Option<Self>, Invalid> {
        if message.is_empty() {
            return Ok(None);
        }
        let parse = |body| parse(Cursor(body)).ok_or(Invalid::Malformed);
        body_of(message)?.map(parse).transpose()
    }
}

fn body_of(message: &[u8]) -> Result<Option<&[u8]>, Invalid> {
    let mut message = Cursor(message);
    if message.number(1) != Some(CLIENT_HELLO.into()) {
        return Err(Invalid::Malformed);
    }
    match message.number(3) {
        Some(len) if len > MAX_LEN => Err(Invalid::TooLong),
        len => Ok(len.and_then(|len| message.take(len))),
    }
}

/// Where each extension begins in the ClientHello that `messages` begins with.
pub(super) fn extension_offsets(messages: &[u8]) -> Vec<usize> {
    let mut offsets = Vec::new();
    let mut walk = || {
        let whole = body_of(messages).ok()??;
        let mut body = Cursor(whole);
        cipher_suites(&mut body)?;
        let mut extensions = body.vector(2)?;
        let end = 4 + whole.len() - body.0.len();
        while !extensions.0.is_empty() {
            let offset = end - extensions.0.len();
            extensions.number(2)?;
            extensions.vector(2)?;
            offsets.push(offset);
        }
        Some(())
    };
    walk();
    offsets
}

/// Skips to the extensions, and returns the cipher suites on the way.
fn cipher_suites<'a>(body: &mut Cursor<'a>) -> Option<Cursor<'a>> {
    let _version_and_random = body.take(34)?;
    let _session_id = body.vector(1)?;
    let suites = body.vector(2)?;
    let _compression = body.vector(1)?;
    Some(suites)
}

fn parse(mut body: Cursor<'_>) -> Option<Hello> {
    let mut hello = Hello {
        cipher_suites: cipher_suites(&mut body)?.codes(),
        ..Hello::default()
    };
    if body.0.is_empty() {
        return Some(hello);
    }
    let mut extensions = body.vector(2)?;
    while !extensions.0.is_empty() {
        let kind = extensions.number(2)?;
        let mut data = extensions.vector(2)?;
        match kind {
            // Refuse a second name, since a backend might use the one that we did not route by.
            SERVER_NAME if hello.name.is_some() => return None,
            SERVER_NAME => {
                let name = host_name(data.vector(2)?)?;
                hello.name_is_invalid = ServerName::try_from(name).is_err();
                let name = name.strip_suffix('.').unwrap_or(name);
                hello.name = Some(name.to_ascii_lowercase().into());
            }
            SIGNATURE_ALGORITHMS => hello.signature_schemes = data.vector(2)?.codes(),
            _ => {}
        }
    }
    Some(hello)
}

fn host_name(mut list: Cursor<'_>) -> Option<&str> {
    let kind = list.number(1)?;
    let name = list.vector(2)?.0;
    let len = name.strip_suffix(b".").unwrap_or(name).len();
    let is_sound = kind == 0
        && list.0.is_empty()
        && (1..=MAX_NAME_LEN).contains(&len)
        && name.iter().all(u8::is_ascii_graphic);
    str::from_utf8(name).ok().filter(|_| is_sound)
}

struct Cursor<'a>(&'a [u8]);

impl<'a> Cursor<'a> {
    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        self.0.split_off(..len)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        let digits = self.take(width)?.iter();
        Some(digits.fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    /// Reads a vector whose length prefix has `width` bytes.
    fn vector(&mut self, width: usize) -> Option<Self> {
        let len = self.number(width)?;
        self.take(len).map(Self)
    }

    fn codes(self) -> Vec<u16> {
        let pairs = self.0.as_chunks().0.iter();
        pairs.map(|&pair| u16::from_be_bytes(pair)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn vector(bytes: &[u8]) -> Vec<u8> {
        [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
    }

    fn message(names: &[&str]) -> Vec<u8> {
        let mut extensions = [&[0, 21][..], &vector(&[0; 200])].concat();
        for name in names {
            let list = vector(&[&[0][..], &vector(name.as_bytes())].concat());
            extensions.extend([&[0, 0][..], &vector(&list)].concat());
        }
        let fixed = [&[3; 34][..], &[0], &vector(&[0x13, 1]), &[1, 0]].concat();
        let body = [fixed, vector(&extensions)].concat();
        [&[CLIENT_HELLO, 0][..], &vector(&body)].concat()
    }

    fn records(message: &[u8], len: usize) -> Vec<u8> {
        let record = |part| [&[HANDSHAKE_RECORD, 3, 1][..], &vector(part)].concat();
        message.chunks(len).flat_map(record).collect()
    }

    fn read(stream: &[u8]) -> Result<Option<Hello>, Invalid> {
        HelloReader::default().read(stream)
    }

    #[test]
    fn finds_the_name_however_the_hello_is_cut() {
        let message = message(&["Api.Example.COM."]);
        for record_len in 1..=message.len() {
            let stream = records(&message, record_len);
            let mut reader = HelloReader::default();
            for cut in 0..stream.len() {
                assert_eq!(reader.read(&stream[..cut]), Ok(None));
            }
            let hello = reader.read(&stream).unwrap().unwrap();
            assert_eq!(hello.name.as_deref(), Some("api.example.com"));
            assert_eq!(hello.cipher_suites, [0x1301]);
        }
    }

    #[test]
    fn tells_the_ways_of_being_wrong_apart() {
        assert_eq!(read(b"G"), Err(Invalid::NotTls));
        assert_eq!(read(&[22, 3, 1, 0, 0]), Err(Invalid::Malformed));
        assert_eq!(read(&[22, 3, 1, 0xff, 0]), Err(Invalid::TooLong));
        assert_eq!(read(&records(&[1, 1, 0, 0], 1)), Err(Invalid::TooLong));
        for names in [&["a", "b"][..], &[""], &["a\nb"], &["\u{e9}"]] {
            let stream = records(&message(names), 99);
            assert_eq!(read(&stream), Err(Invalid::Malformed), "{names:?}");
        }
    }

    #[test]
    fn survives_any_damage() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let mut stream = records(&message(&["a.test"]), rng.usize(1..400));
            for _ in 0..3 {
                let at = rng.usize(..stream.len());
                stream[at] = rng.u8(..);
            }
            let mut swapped = stream.clone();
            for _ in 0..2 {
                crate::tls::invalid_name::swap_in_records(&mut swapped);
            }
            assert_eq!(swapped, stream);
            if let Ok(Some(Hello {
                name: Some(name), ..
            })) = read(&stream)
            {
                assert!(name.bytes().all(|byte| byte.is_ascii_graphic()));
            }
        }
    }
}
