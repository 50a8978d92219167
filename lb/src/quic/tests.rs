use std::sync::{Arc, Mutex};

use rustls::Side;
use rustls::crypto::cipher::{AeadKey, Iv};
use rustls::quic::{Algorithm, HeaderProtectionKey, Keys, PacketKey, Version};

use super::header::LongHeader;
use super::initial::suite;
use super::sample::{ID, crypto_frame, initial};
use super::*;
use crate::addr::Protocol;
use crate::balance::{Backend, BackendPermit, PoolState};
use crate::record::IdOrigin;
use crate::tls::Invalid;

/// Notes the keys that rustls derives, which it does not otherwise show.
struct KeyRecorder(Mutex<Vec<String>>);

impl KeyRecorder {
    fn note(&self, bytes: &[u8]) {
        let hex = bytes.iter().map(|byte| format!("{byte:02x}"));
        self.0.lock().unwrap().push(hex.collect());
    }
}

impl Algorithm for KeyRecorder {
    fn packet_key(&self, key: AeadKey, iv: Iv) -> Box<dyn PacketKey> {
        self.note(key.as_ref());
        self.note(iv.as_ref());
        suite().quic.packet_key(key, iv)
    }

    fn header_protection_key(&self, key: AeadKey) -> Box<dyn HeaderProtectionKey> {
        self.note(key.as_ref());
        suite().quic.header_protection_key(key)
    }

    fn aead_key_len(&self) -> usize {
        suite().quic.aead_key_len()
    }
}

/// The values are those of appendix A.1 in each RFC: hp, key and iv, of the server and the client.
#[test]
fn the_keys_are_those_of_rfc_9001_and_rfc_9369() {
    static RECORDER: KeyRecorder = KeyRecorder(Mutex::new(Vec::new()));
    let version_1 = [
        "c206b8d9b9f0f37644430b490eeaa314",
        "cf3a5331653c364c88f0f379b6067e37",
        "0ac1493ca1905853b0bba03e",
        "9f50449e04a0e810283a1e9933adedd2",
        "1f369613dd76d5467730efcbe3b1a22d",
        "fa044b2f42a3fd3b46fb255c",
    ];
    let version_2 = [
        "edf6d05c83121201b436e16877593c3a",
        "82db637861d55e1d011f19ea71d5d2a7",
        "dd13c276499c0249d3310652",
        "45b95e15235d6f45a6b19cbcb0294ba9",
        "8b1a0bc121284290a29e0971b5cd045d",
        "91f73e2351d8fa91660e909f",
    ];
    for (start, keys) in [
        ([0xc0, 0, 0, 0, 1], version_1),
        ([0xd7, 0x6b, 0x33, 0x43, 0xcf], version_2),
    ] {
        let packet = [&start[..], &[8], &ID, &[0]].concat();
        assert_eq!(Destination::of(&packet), Destination::Initial(id(&ID)));
        let header = LongHeader::parse(&packet).unwrap();
        let (version, id) = (header.version, header.destination);
        Keys::initial(version, suite().suite, &RECORDER, &id, Side::Server);
        assert_eq!(std::mem::take(&mut *RECORDER.0.lock().unwrap()), keys);
    }
}

fn hello(name: &str) -> Vec<u8> {
    let vector = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let list = vector(&[&[0][..], &vector(name.as_bytes())].concat());
    let extensions = [&[0, 21][..], &vector(&[0; 2000]), &[0, 0], &vector(&list)].concat();
    let fixed = [&[3; 34][..], &[0], &vector(&[0x13, 1]), &[1, 0]].concat();
    [&[1, 0][..], &vector(&[fixed, vector(&extensions)].concat())].concat()
}

fn name_in(reader: &mut InitialReader, datagram: &[u8]) -> Result<Option<Box<str>>, Invalid> {
    Ok(reader.read(datagram)?.map(|hello| hello.name.unwrap()))
}

#[test]
fn finds_the_name_however_the_hello_is_cut_repeated_and_coalesced() {
    let hello = hello("Api.Example.Test");
    let mut rng = fastrand::Rng::with_seed(1);
    for version in [Version::V1, Version::V2].repeat(100) {
        let mut reader = InitialReader::default();
        let mut is_sent = vec![false; hello.len()];
        while is_sent.contains(&false) {
            let mut packet = |_| {
                let middle = rng.usize(..hello.len());
                let part = middle.saturating_sub(rng.usize(..400))..hello.len().min(middle + 400);
                is_sent[part.clone()].fill(true);
                let crypto = crypto_frame(part.start, &hello[part]);
                let ack_with_ecn = [3, 9, 0, 1, 0, 0, 0, 1, 2, 3];
                let frames = [&[0, 1][..], &ack_with_ecn, &crypto, &[0; 9]].concat();
                initial(version, rng.u32(..), &frames)
            };
            let datagram = [packet(0), packet(1), vec![0; 30]].concat();
            let name = (!is_sent.contains(&false)).then(|| "api.example.test".into());
            assert_eq!(name_in(&mut reader, &datagram), Ok(name));
        }
    }
}

#[test]
fn a_damaged_datagram_changes_nothing() {
    let hello = hello("a.test");
    let mut reader = InitialReader::default();
    let first = initial(Version::V1, 0, &crypto_frame(0, &hello[..2000]));
    assert_eq!(name_in(&mut reader, &first), Ok(None));
    let second = initial(Version::V1, 1, &crypto_frame(2000, &hello[2000..]));
    for at in 0..second.len() {
        let mut damaged = second.clone();
        damaged[at] ^= 1;
        assert_eq!(name_in(&mut reader, &damaged), Err(Invalid::NotTls));
        assert_eq!(name_in(&mut reader, &second[..at]), Err(Invalid::NotTls));
    }
    assert_eq!(name_in(&mut reader, &second), Ok(Some("a.test".into())));
}

#[test]
fn tells_the_ways_of_being_wrong_apart() {
    let two_names = ["a.test", "b.test"].map(|name| crypto_frame(0, &hello(name)));
    let endless_ack = [&[2, 0, 0][..], &[0xff; 8]].concat();
    for (frames, error) in [
        (two_names.concat(), Invalid::Malformed),
        (vec![0x08, 0, 0], Invalid::Malformed),
        (endless_ack, Invalid::Malformed),
        (crypto_frame(0, b"GET /"), Invalid::Malformed),
        (crypto_frame(0, &[1, 1, 0, 0]), Invalid::TooLong),
        ([&[6][..], &[0xff; 8], &[1, 0]].concat(), Invalid::TooLong),
    ] {
        let datagram = initial(Version::V1, 0, &frames);
        assert_eq!(InitialReader::default().read(&datagram), Err(error));
    }
}

fn id(bytes: &[u8]) -> ConnectionId {
    ConnectionId::new(bytes).unwrap()
}

fn short(id: &[u8]) -> Destination {
    Destination::of(&[&[0x40], id, &[0xee; 30]].concat())
}

#[test]
fn an_id_keeps_its_first_backend_while_any_flow_has_it() {
    let table = Arc::new(IdTable::default());
    let [a, b] = ["a", "b"].map(|name| {
        let backend = Backend::new(name, ([127, 0, 0, 1], 443).into(), 1);
        BackendPermit::resumed(PoolState::new(name), backend, Protocol::Udp)
    });
    let owner = |id: &[u8]| Some(table.find(&short(id))?.owner.backend.name.clone());
    let [mut first, mut moved, mut other] =
        [&a, &a, &b].map(|permit| FlowIds::new(table.clone(), None, permit));
    first.add(id(b"chosen"), IdOrigin::Initial);
    first.add(id(b"aaaa"), IdOrigin::Backend);
    moved.add(id(b"aaaa"), IdOrigin::Backend);
    other.add(id(b"bbbb"), IdOrigin::Backend);
    other.read_request(&short(b"aaaa"));
    assert!(!other.has(&short(b"aaaa")) && !first.has(&short(b"chosen")));
    assert_eq!(owner(b"chosen"), None);
    drop(first);
    assert_eq!(owner(b"aaaa").as_deref(), Some("a"));
    drop(moved);
    assert_eq!(owner(b"aaaa"), None);

    for number in 0..100 {
        other.read_request(&short(&[number; 4]));
    }
    assert_eq!((0..100).filter_map(|it| owner(&[it; 4])).count(), 8);
    assert!(owner(&[99; 4]).is_some() && owner(b"bbbb").is_some());
}
