//! The data plane's targets. Built as a module of `ringway-lb`, whose parsers are private.

use rustls::crypto::aws_lc_rs::cipher_suite::*;
use rustls::quic::Version as QuicVersion;

use crate::addr::Protocol;
use crate::proxy_header::{self, Addresses, MAX_LEN, Tlvs, Version};
use crate::quic::sample::{crypto_frame, initial};
use crate::quic::{Destination, InitialReader};
use crate::record::{CodecRecord, KeyRecord, Record, RecordLayerRecord};
use crate::side::Side;
use crate::tls::x509::Certificate;
use crate::tls::{Codec, Decrypted, Hello, HelloReader, Invalid, Sealer};

#[path = "../lb/src/direct/packet.rs"]
mod packet;

/// No cut changes a header's meaning, and what we send on says what we were told.
pub fn proxy(data: &[u8]) {
    // The signatures are compared a byte at a time, which gives the search little to go by.
    for signature in [
        &b""[..],
        b"PROXY TCP4 ",
        b"PROXY TCP6 ",
        b"\r\n\r\n\0\r\nQUIT\n",
    ] {
        let bytes = [signature, data].concat();
        let header = match proxy_header::decode(&bytes) {
            Ok(Some(header)) => header,
            Ok(None) => {
                assert!(bytes.len() < MAX_LEN);
                continue;
            }
            Err(_) => continue,
        };
        for cut in 0..header.len {
            assert_eq!(proxy_header::decode(&bytes[..cut]), Ok(None));
        }
        let alone = proxy_header::decode(&bytes[..header.len]).unwrap().unwrap();
        assert_eq!(alone, header);
        let Some(addresses) = header.addresses else {
            continue;
        };
        let tlvs = Tlvs::copy_of(header.tlvs);
        let sent = proxy_header::encode(header.version, Protocol::Tcp, addresses, &tlvs);
        let heard = proxy_header::decode(&sent).unwrap().unwrap();
        assert_eq!((heard.addresses, heard.len), (Some(addresses), sent.len()));
        assert!(tlvs.matches(heard.tlvs));
    }
}

/// What a predecessor says that a client claimed makes a sound header.
pub fn claim_of(record: &Record) {
    let Some(proxied) = &record.proxied else {
        return;
    };
    let addresses = proxied.addresses.unwrap_or(Addresses {
        source: record.peer,
        destination: record.local,
    });
    for version in [Version::V1, Version::V2] {
        let sent = proxy_header::encode(version, Protocol::Tcp, addresses, &proxied.tlvs);
        let heard = proxy_header::decode(&sent).unwrap().unwrap();
        assert_eq!(heard.len, sent.len());
    }
}

/// Neither segments nor records change the verdict, and a name is plain text.
pub fn hello(data: &[u8]) {
    let Some((&step, data)) = data.split_first() else {
        return;
    };
    let step = usize::from(step) + 1;
    let read = |stream: &[u8]| {
        let whole = HelloReader::default().read(stream);
        let mut reader = HelloReader::default();
        let cuts = (0..stream.len()).step_by(step).chain([stream.len()]);
        let mut verdicts = cuts.map(|cut| reader.read(&stream[..cut]));
        assert_eq!(
            verdicts.find(|it| *it != Ok(None)).unwrap_or(Ok(None)),
            whole
        );
        if let Some(name) = whole.iter().flatten().find_map(|hello| hello.name.as_ref()) {
            assert!(
                name.bytes()
                    .all(|b| b.is_ascii_graphic() && !b.is_ascii_uppercase())
            );
        }
        whole
    };
    let _ = read(data);

    // Lengths within lengths are seldom right by chance, so the input is also tried further in.
    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let fixed = [&[3; 34][..], &[0], &vector(&[0x13, 1]), &[1, 0]].concat();
    for body in [data.to_vec(), [fixed, vector(data)].concat()] {
        let message = [&[1, 0][..], &vector(&body)].concat();
        let in_records_of = |len| {
            let record = |part| [&[22, 3, 1][..], &vector(part)].concat();
            message.chunks(len).flat_map(record).collect::<Vec<_>>()
        };
        assert_eq!(read(&in_records_of(step)), read(&in_records_of(1 << 14)));
    }
}

/// No way of cutting, ordering or coalescing a hello changes the verdict on it.
pub fn quic(data: &[u8]) {
    let Some((&[step, order], data)) = data.split_first_chunk() else {
        return;
    };
    let version = [QuicVersion::V1, QuicVersion::V2][usize::from(order & 1)];
    let _ = Destination::of(data);
    let _ = InitialReader::default().read(data);

    // No search finds a valid tag, so the input is also tried as the frames of a sound packet, and
    // as what is coalesced behind that.
    let (frames, trailer) = data.split_at(data.len().saturating_sub(step.into()));
    let datagram = [&initial(version, order.into(), frames), trailer].concat();
    let mut reader = InitialReader::default();
    let verdict = reader.read(&datagram);
    assert_ne!(verdict, Err(Invalid::NotTls));
    assert_eq!(reader.read(&datagram), verdict);

    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let fixed = [&[3; 34][..], &[0], &vector(&[0x13, 1]), &[1, 0]].concat();
    let message = [&[1, 0][..], &vector(&[fixed, vector(data)].concat())].concat();
    let step = (usize::from(step) + 1).max(message.len() / 16);
    let mut packets = Vec::from_iter((0..message.len()).step_by(step).map(|start| {
        let end = message.len().min(start + step + usize::from(order >> 4));
        initial(
            version,
            start as u32,
            &crypto_frame(start, &message[start..end]),
        )
    }));
    let turn = usize::from(order) % packets.len();
    packets.rotate_left(turn);
    let mut reader = InitialReader::default();
    let datagrams = packets.chunks(usize::from(order >> 1 & 3) + 1);
    let mut verdicts = datagrams.map(|packets| reader.read(&packets.concat()));
    let verdict = verdicts.find(|it| *it != Ok(None));
    assert_eq!(verdict, Some(Hello::from_message(&message)));
}

/// Neither segments nor moves change what a connection that has moved decrypts.
pub fn records(data: &[u8]) {
    let [choice, step, ref data @ ..] = *data else {
        return;
    };
    let suites = [
        (TLS13_AES_128_GCM_SHA256, 32),
        (TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, 28),
    ];
    let (suite, secret_len) = suites[usize::from(choice & 1)];
    let peer = Side::BOTH[usize::from(choice >> 1 & 1)];
    let key = || KeyRecord {
        secret: vec![1; secret_len].into(),
        sequence: u64::from(choice),
    };
    // No input would decrypt by chance, so its parts are encrypted. The input itself follows them.
    let mut sealer = Sealer::new(suite, key()).unwrap();
    let parts = data
        .split(|&byte| byte == 0xff)
        .filter_map(<[u8]>::split_first);
    let sealed = parts.flat_map(|(&typ, body)| sealer.seal(typ.into(), body).unwrap());
    let wire = Vec::from_iter(sealed.chain(data.iter().copied()));
    let read = |step: usize| {
        let layer = RecordLayerRecord {
            cipher_suite: suite.suite().into(),
            send: key(),
            receive: key(),
            message: Vec::new(),
            to_skip: 0,
            owes_key_update: false,
        };
        let record = CodecRecord {
            layer,
            undecrypted: 0,
            has_closed: false,
            peer_has_closed: false,
        };
        let mut packed = (record, Vec::new());
        let mut out = Decrypted::default();
        for segment in wire.clone().chunks_mut(step) {
            let mut codec = Codec::unpack(peer, packed.0, &mut packed.1).unwrap();
            if codec.open(segment, &mut out).is_err() {
                break;
            }
            packed = codec.pack(&mut Vec::new()).unwrap();
        }
        out.plain
    };
    // A move forgets how many records without data have come, so the cut stream may get further.
    assert!(read(usize::from(step) + 1).starts_with(&read(usize::MAX)));
}

pub fn x509(data: &[u8]) {
    if let Some(certificate) = Certificate::parse(data) {
        let _ = (certificate.validity(), certificate.names());
        assert!(
            certificate
                .common_name()
                .is_none_or(|name| name.len() <= 384)
        );
    }
}

/// Only headers count, so more payload changes nothing.
pub fn packet(data: &[u8]) {
    if let Some(packet) = packet::parse(data) {
        assert_eq!(packet::parse(&[data, &[0xff; 64]].concat()), Some(packet));
    }
}
