//! Codecs that have moved. The peer is rustls, except where a test writes records of its own.

use rustls::crypto::aws_lc_rs::ALL_CIPHER_SUITES;
use rustls::crypto::aws_lc_rs::cipher_suite::{
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256 as TLS12, TLS13_AES_128_GCM_SHA256 as TLS13,
};
use rustls::{ContentType, SignatureAlgorithm};

use super::*;
use crate::record::CodecRecord;
use crate::side::Side;
use crate::tls::keys::Sealer;

const KEY_UPDATE: &[u8] = &[24, 0, 0, 1, 1];
const TICKET: &[u8] = &[4, 0, 0, 14, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 1, 7, 0, 0];

#[test]
fn every_suite_moves_at_any_byte_and_any_sequence_number() {
    let can_sign =
        |it: &&SupportedCipherSuite| it.usable_for_signature_algorithm(SignatureAlgorithm::ED25519);
    for &suite in ALL_CIPHER_SUITES.iter().filter(can_sign) {
        for side in Side::BOTH {
            let (mut ours, mut peer) = pair(suite, side);
            for round in 0..40 {
                let mut wire = seal(&mut peer, b"a question");
                let (start, rest) = wire.split_at_mut(round % 30);
                let mut plain = open(&mut ours, start);
                ours = moved(ours, side);
                plain.extend(open(&mut ours, rest));
                assert_eq!(plain, b"a question");
                for _ in 0..round {
                    assert_eq!(open(&mut peer, &mut seal(&mut ours, b"x")), b"x");
                }
            }
            let long = [7; 40_000];
            assert_eq!(open(&mut peer, &mut seal(&mut ours, &long)), long);
            open(
                &mut peer,
                &mut ours.close(&mut Vec::new()).unwrap().to_vec(),
            );
            assert!(peer.peer_has_closed());
            assert_eq!(moved(ours, side).close(&mut Vec::new()).unwrap(), b"");
        }
    }
}

#[test]
fn at_the_record_limit_tls13_changes_its_key_and_tls12_ends() {
    for suite in [TLS12, TLS13] {
        let (ours, peer) = pair(suite, Side::Client);
        let [mut ours, mut peer] = [ours, peer].map(|it| it.pack(&mut Vec::new()).unwrap().0);
        ours.layer.send.sequence = (1 << 24) - 3;
        peer.layer.receive.sequence = ours.layer.send.sequence;
        let (mut ours, mut peer) = (unpack(ours, Side::Client), unpack(peer, Side::Backend));
        for _ in 0..3 {
            assert_eq!(open(&mut peer, &mut seal(&mut ours, b"x")), b"x");
        }
        if suite == TLS13 {
            let (record, _) = ours.pack(&mut Vec::new()).unwrap();
            assert_eq!(record.layer.send.sequence, 1);
        } else {
            let error = ours.seal(b"x", &mut Vec::new()).unwrap_err();
            assert!(matches!(error, Error::RecordLimit));
        }
    }
}

#[test]
fn a_handshake_message_may_be_split_over_records_and_moves() {
    let messages = [TICKET, TICKET, KEY_UPDATE].concat();
    for has_moved in [false, true] {
        let (mut ours, mut peer) = with_raw_peer(TLS13, Side::Backend);
        if has_moved {
            ours = moved(ours, Side::Backend);
        }
        let (last, others) = messages.split_last().unwrap();
        for part in others.chunks(5) {
            open(
                &mut ours,
                &mut peer.seal(ContentType::Handshake, part).unwrap(),
            );
            assert_eq!(ours.is_in_message(), !has_moved);
            if has_moved {
                ours = moved(ours, Side::Backend);
            }
        }
        open(
            &mut ours,
            &mut peer.seal(ContentType::Handshake, &[*last]).unwrap(),
        );
        assert!(!ours.is_in_message());
        peer.update(TLS13.tls13().unwrap());
        let mut data = peer.seal(ContentType::ApplicationData, b"after").unwrap();
        assert_eq!(open(&mut moved(ours, Side::Backend), &mut data), b"after");
    }
}

#[test]
fn what_a_peer_may_send_is_the_same_before_and_after_a_move() {
    use ContentType::{Alert, ApplicationData, Handshake};
    type Records<'a> = &'a [(ContentType, &'a [u8])];
    let hello_request: &[u8] = &[0; 4];
    let cases: &[Records<'_>] = &[
        &[(Alert, &[1, 0]), (ApplicationData, b"too late")],
        &[(Alert, &[2, 40])],
        &[(Alert, &[1, 100]), (ApplicationData, b"on")],
        &[(Alert, &[1, 90]), (ApplicationData, b"on")],
        &[(Alert, &[1_u8, 90] as &[u8]); 5],
        &[(Alert, &[3, 0])],
        &[(Alert, &[1])],
        &[(Alert, &[1, 0, 0])],
        &[(ApplicationData, b"" as &[u8]); 32],
        &[(ApplicationData, b"" as &[u8]); 33],
        &[(Handshake, TICKET), (ApplicationData, b"on")],
        &[(Handshake, &TICKET[..6]), (ApplicationData, b"between")],
        &[(Handshake, hello_request), (ApplicationData, b"on")],
        &[(Handshake, hello_request); 2],
        &[(Handshake, &[24, 0, 0, 1, 2])],
        &[(Handshake, &[24, 0, 0, 2, 0, 0])],
        &[(Handshake, &[24, 0, 0, 1, 0, 24])],
        &[(Handshake, &[4, 1, 0, 0])],
        &[(Handshake, &[20, 0, 0, 1, 0])],
        &[(ContentType::Heartbeat, &[1])],
    ];
    for suite in [TLS12, TLS13] {
        for (side, case) in Side::BOTH
            .iter()
            .flat_map(|&side| cases.iter().map(move |it| (side, it)))
        {
            let [before, after] = [false, true].map(|moves| {
                let (mut ours, mut peer) = with_raw_peer(suite, side);
                if moves {
                    ours = moved(ours, side);
                }
                let records = case
                    .iter()
                    .map(|&(typ, body)| peer.seal(typ, body).unwrap());
                let mut out = Decrypted::default();
                let result = ours.open(&mut Vec::from_iter(records.flatten()), &mut out);
                let outcome = result
                    .ok()
                    .map(|()| (ours.peer_has_closed(), out.reply.len()));
                (outcome, out.plain)
            });
            assert_eq!(before, after, "{suite:?} {side:?} {case:?}");
        }
    }
}

#[test]
fn no_key_is_in_debug_output_and_a_damaged_record_is_refused() {
    let (ours, _) = pair(TLS13, Side::Client);
    let (record, _) = ours.pack(&mut Vec::new()).unwrap();
    assert!(format!("{record:?}").contains("secret: Secret, "));
    let damages: [fn(&mut CodecRecord); 4] = [
        |it| it.layer.cipher_suite = 5,
        |it| it.layer.send.secret = vec![0; 100].into(),
        |it| it.layer.message = KEY_UPDATE.to_vec(),
        |it| it.undecrypted = 1,
    ];
    assert!(Codec::can_unpack(Side::Client, &record, &[]));
    for damage in damages {
        let mut record = record.clone();
        damage(&mut record);
        assert!(!Codec::can_unpack(Side::Client, &record, &[]));
    }
}

/// Our codec for a peer on `side`, and that peer's.
fn pair(suite: SupportedCipherSuite, side: Side) -> (Box<Codec>, Box<Codec>) {
    let [client, server] = connect(suite);
    match side {
        Side::Client => (server, client),
        Side::Backend => (client, server),
    }
}

fn with_raw_peer(suite: SupportedCipherSuite, side: Side) -> (Box<Codec>, Sealer) {
    let (ours, peer) = pair(suite, side);
    let (peer, _) = peer.pack(&mut Vec::new()).unwrap();
    (ours, Sealer::new(suite, peer.layer.send).unwrap())
}

/// Moves a codec by way of JSON. The records that it still held are lost.
fn moved(codec: Box<Codec>, side: Side) -> Box<Codec> {
    let (record, mut undecrypted) = codec.pack(&mut Vec::new()).unwrap();
    let record = serde_json::from_str(&serde_json::to_string(&record).unwrap());
    Codec::unpack(side, record.unwrap(), &mut undecrypted).unwrap()
}

fn unpack(record: CodecRecord, side: Side) -> Box<Codec> {
    Codec::unpack(side, record, &mut Vec::new()).unwrap()
}

fn seal(codec: &mut Codec, plain: &[u8]) -> Vec<u8> {
    codec.seal(plain, &mut Vec::new()).unwrap().to_vec()
}

#[track_caller]
fn open(codec: &mut Codec, wire: &mut [u8]) -> Vec<u8> {
    let mut out = Decrypted::default();
    codec.open(wire, &mut out).unwrap();
    out.plain
}
