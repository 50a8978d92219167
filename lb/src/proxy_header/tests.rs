//! Tests of the PROXY header codec, with the `ppp` crate as a second opinion.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::addr::Protocol;

fn seeded(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    }
}

/// Two addresses of one family.
fn addresses() -> impl Strategy<Value = Addresses> {
    let v4 = any::<[Ipv4Addr; 2]>().prop_map(|ips| ips.map(IpAddr::from));
    let v6 = any::<[u128; 2]>().prop_map(|ips| ips.map(|ip| Ipv6Addr::from(ip | 1 << 125).into()));
    (prop_oneof![v4, v6], any::<[u16; 2]>()).prop_map(|(ips, ports)| Addresses {
        source: SocketAddr::new(ips[0], ports[0]),
        destination: SocketAddr::new(ips[1], ports[1]),
    })
}

fn tlv_list() -> impl Strategy<Value = Vec<(u8, Vec<u8>)>> {
    vec((4..=u8::MAX, vec(any::<u8>(), 0..40)), 0..5)
}

fn ppp_v1(addresses: Addresses) -> Vec<u8> {
    ppp::v1::Addresses::from((addresses.source, addresses.destination))
        .to_string()
        .into_bytes()
}

fn ppp_v2(addresses: Addresses, tlvs: &[(u8, Vec<u8>)]) -> Vec<u8> {
    use ppp::v2::{Builder, Command, Protocol, Version};
    let pair = (addresses.source, addresses.destination);
    let builder = Builder::with_addresses(Version::Two | Command::Proxy, Protocol::Stream, pair);
    let add =
        |builder: Builder, (kind, value): &(u8, Vec<u8>)| builder.write_tlv(*kind, value).unwrap();
    tlvs.iter().fold(builder, add).build().unwrap()
}

fn any_header() -> impl Strategy<Value = (Addresses, Vec<u8>)> {
    (addresses(), tlv_list(), any::<bool>()).prop_map(|(addresses, tlvs, v1)| {
        (
            addresses,
            if v1 {
                ppp_v1(addresses)
            } else {
                ppp_v2(addresses, &tlvs)
            },
        )
    })
}

fn whole(bytes: &[u8]) -> Decoded<'_> {
    decode(bytes)
        .expect("a valid header")
        .expect("a whole header")
}

fn with_checksum(addresses: Addresses, tlvs: &[(u8, Vec<u8>)]) -> Vec<u8> {
    let mut header = ppp_v2(addresses, &[tlvs, &[(tlv::CRC32C, vec![0; 4])]].concat());
    let checksum = crc32c::crc32c(&header).to_be_bytes();
    *header.last_chunk_mut().unwrap() = checksum;
    header
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_header_cut_at_any_byte_asks_for_more((_, header) in any_header()) {
        for cut in 0..header.len() {
            prop_assert_eq!(decode(&header[..cut]), Ok(None), "cut at {}", cut);
        }
    }

    #[test]
    fn exactly_one_header_is_taken((addresses, header) in any_header(), payload in vec(any::<u8>(), 0..50)) {
        for rest in [payload, header.clone()] {
            let bytes = [header.clone(), rest].concat();
            let decoded = whole(&bytes);
            prop_assert_eq!((decoded.len, decoded.addresses), (header.len(), Some(addresses)));
        }
    }

    #[test]
    fn we_write_what_ppp_writes(addresses in addresses(), tlvs in tlv_list()) {
        let theirs = ppp_v2(addresses, &tlvs);
        let ours = Tlvs::copy_of(whole(&theirs).tlvs);
        prop_assert!(ours.iter().eq(tlvs.iter().map(|(kind, value)| (*kind, &value[..]))));
        prop_assert_eq!(encode(Version::V2, Protocol::Tcp, addresses, &ours), theirs);
        prop_assert_eq!(encode(Version::V1, Protocol::Tcp, addresses, &ours), ppp_v1(addresses));
    }

    #[test]
    fn the_checksum_is_checked_and_made_anew(
        before in addresses(), after in addresses(), tlvs in tlv_list(), bit in 0..96_usize,
    ) {
        let mut header = with_checksum(before, &tlvs);
        let kept = Tlvs::copy_of(whole(&header).tlvs);
        let passed_on = encode(Version::V2, Protocol::Tcp, after, &kept);
        prop_assert_eq!(&passed_on, &with_checksum(after, &tlvs));
        prop_assert!(kept.matches(whole(&passed_on).tlvs));

        header[V2_FIXED_LEN + bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(decode(&header), Err(Invalid::Checksum));
    }
}

proptest! {
    #![proptest_config(seeded(30_000))]

    /// Our decoder may be stricter than `ppp`, but both must agree on every header that ours
    /// accepts.
    #[test]
    fn damaged_headers_never_panic_and_agree_with_ppp(
        (_, mut header) in any_header(),
        edits in vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(b' '), Just(b'\r'), Just(b'0')], 0..3), 1..4),
    ) {
        for (place, byte, kind) in edits {
            let place = place.index(header.len());
            match kind {
                0 => header[place] = byte,
                1 => header.insert(place, byte),
                _ => drop(header.remove(place)),
            }
        }
        if let Ok(Some(Decoded { len, addresses: Some(ours), version, .. })) = decode(&header) {
            let theirs = match version {
                Version::V1 => ppp::v1::Header::try_from(&header[..len]).unwrap().addresses.to_string().into_bytes(),
                Version::V2 => ppp::v2::Header::try_from(&header[..]).unwrap().address_bytes().to_vec(),
            };
            let ours = if version == Version::V1 { ppp_v1(ours) } else { ppp_v2(ours, &[]).split_off(V2_FIXED_LEN) };
            prop_assert_eq!(ours, theirs);
        }
    }
}

#[test]
fn bad_text_is_refused() {
    for line in [
        "PROXY TXX4 1.2.3.4 5.6.7.8 1 2\r\n",
        "PROXY TCP4_1.2.3.4 5.6.7.8 1 2\r\n",
        "PROXY Uxxxxxx\r\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 +80 2\r\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 080 2\r\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 65536 2\r\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 1\r\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 1 2\n",
        "PROXY TCP4 1.2.3.4 5.6.7.8 1 2\rX",
        "PROXY TCP4 ::1 ::1 1 2\r\n",
        "PROXY TCP4    \r\n",
        "PROXY \r\n",
    ] {
        assert_eq!(decode(line.as_bytes()), Err(Invalid::Malformed), "{line:?}");
    }
    assert_eq!(decode(b"GET / HTTP/1.1\r\n"), Err(Invalid::Missing));
}

#[test]
fn the_shortest_and_longest_lines_are_taken() {
    assert!(whole(b"PROXY TCP6 :: :: 0 0\r\n").addresses.is_some());
    let unknown = |len: usize| format!("{:x<1$}\r\n", "PROXY UNKNOWN ", len - 2);
    assert_eq!(whole(unknown(107).as_bytes()).addresses, None);
    assert_eq!(decode(unknown(108).as_bytes()), Err(Invalid::TooLong));
}

#[test]
fn local_is_skipped_whatever_it_holds() {
    for (family, len) in [(0x11, 0), (0x00, 5), (0xff, 300_u16)] {
        let header = [
            &V2_SIGNATURE[..],
            &[0x20, family],
            &len.to_be_bytes(),
            &vec![9; len.into()],
        ]
        .concat();
        assert_eq!(
            (whole(&header).len, whole(&header).addresses),
            (header.len(), None)
        );
    }
    for version in [Version::V1, Version::V2] {
        assert_eq!(whole(&encode_local(version)).addresses, None);
    }
}

#[test]
fn the_cap_is_judged_from_the_length_alone() {
    let start = |len: usize| {
        [
            &V2_SIGNATURE[..],
            &[0x21, 0x11],
            &(len as u16).to_be_bytes(),
        ]
        .concat()
    };
    assert_eq!(decode(&start(MAX_LEN - V2_FIXED_LEN)), Ok(None));
    assert_eq!(
        decode(&start(MAX_LEN - V2_FIXED_LEN + 1)),
        Err(Invalid::TooLong)
    );
}

#[test]
fn families_are_never_mixed() {
    let mixed = Addresses {
        source: "1.2.3.4:5".parse().unwrap(),
        destination: "[::1]:6".parse().unwrap(),
    };
    let header = encode(Version::V1, Protocol::Tcp, mixed, &Tlvs::default());
    assert_eq!(header, b"PROXY TCP6 ::ffff:1.2.3.4 ::1 5 6\r\n");
    assert_eq!(whole(&header).addresses, Some(mixed));
}
