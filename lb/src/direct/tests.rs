//! Tests of packet parsing and of the look-up of backends.

use std::net::IpAddr;
use std::sync::Arc;

use super::packet::{Kind, parse};
use super::vip_table::{Fragments, Lookup};
use super::*;
use crate::addr::Protocol;
use crate::balance::{Backend, Balance, Member, Pool, PoolSettings, PoolState};
use crate::cow_table::Table;
use crate::snapshot::{Listener, ListenerState};

/// A client, the address it asks for, and a router between them, in each family.
const HOSTS: [[&str; 3]; 2] = [
    ["10.0.0.7", "192.0.2.1", "10.9.9.9"],
    ["fd00::7", "2001:db8::1", "fd09::9"],
];

/// `fragment` is an offset in units of 8 bytes. IPv4 gets options, and IPv6 an extension header.
fn ip(from: &str, to: &str, protocol: u8, fragment: Option<u16>, payload: &[u8]) -> Vec<u8> {
    match (from.parse().unwrap(), to.parse().unwrap()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            let [high, low] = fragment
                .map_or(0x4000, |offset| 0x2000 | offset)
                .to_be_bytes();
            let start = [0x46, 0, 0, 0, 0, 9, high, low, 64, protocol, 0, 0];
            [&start[..], &from.octets(), &to.octets(), &[1; 4], payload].concat()
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            let [high, low] = fragment.map_or(0, |offset| offset << 3 | 1).to_be_bytes();
            let more = [44, 0, 1, 4, 0, 0, 0, 0, protocol, 0, high, low, 0, 0, 0, 9];
            let start = [0x60, 0, 0, 0, 0, 0, 0, 64];
            [&start[..], &from.octets(), &to.octets(), &more, payload].concat()
        }
        _ => unreachable!(),
    }
}

fn ports(from: u16, to: u16) -> Vec<u8> {
    [from.to_be_bytes(), to.to_be_bytes()].concat()
}

fn too_big(router: &str, vip: &str, reply: &[u8]) -> Vec<u8> {
    let (protocol, kind) = if router.contains(':') {
        (58, 2)
    } else {
        (1, 3)
    };
    let error = [&[kind, 0, 0, 0, 0, 0, 0, 0], reply].concat();
    ip(router, vip, protocol, None, &error)
}

/// Makes a UDP listener on each port, with eight backends whose interface indices count up from the
/// port number.
fn table(ports: &[u16]) -> VipTable {
    let mut table = VipTable::default();
    for &port in ports {
        let backend = |n| Backend::new("", ([10, 1, 0, n], 0).into(), 1);
        let members: Vec<_> = (0..8).map(|n| Member::new(backend(n))).collect();
        let backend = |(member, device): (&Member, u32)| DsrBackend {
            backend: member.backend.clone(),
            next_hop: Some(L2NextHop {
                device,
                source: [0; 6],
                destination: [0; 6],
            }),
        };
        let backends = members.iter().zip(port.into()..).map(backend).collect();
        let settings = PoolSettings {
            balance: Balance::Maglev,
            ..PoolSettings::default()
        };
        let pool = Arc::new(Pool::new(PoolState::new(""), settings, members));
        let key = Table::default().insert(pool.clone());
        let service = Arc::new(Service {
            listener: Arc::new(Listener::new(ListenerState::new("", 1), key)),
            pool,
            backends,
        });
        for [_, vip, _] in HOSTS {
            table.add(
                vip.parse().unwrap(),
                Protocol::Udp,
                port..=port,
                service.clone(),
            );
        }
    }
    table
}

fn device(
    table: &VipTable,
    fragments: &mut Fragments,
    packet: &[u8],
) -> Result<u32, UnmatchedPacket> {
    match table.lookup(packet, fragments) {
        Lookup::Found(_, target) => Ok(target.unwrap().next_hop.device),
        Lookup::Unmatched(cause) => Err(cause),
        Lookup::Ignore => Err(UnmatchedPacket::NoListener),
    }
}

#[test]
fn an_error_belongs_to_the_flow_that_it_quotes() {
    for [client, vip, router] in HOSTS {
        let request = parse(&ip(client, vip, 6, None, &ports(5000, 80)));
        let reply = ip(vip, client, 6, None, &ports(80, 5000));
        assert!(matches!(
            request.as_ref().unwrap().kind,
            Kind::Flow { port: 80, .. }
        ));
        assert_eq!(parse(&too_big(router, vip, &reply)), request);
        let of_another = parse(&too_big(router, client, &reply));
        assert_eq!(of_another.unwrap().kind, Kind::Other);
    }
}

#[test]
fn fragments_stay_together_and_reach_their_own_listener() {
    for [client, vip, _] in HOSTS {
        let first = |from, to| ip(client, vip, 17, Some(0), &ports(from, to));
        let later = ip(client, vip, 17, Some(185), &[44; 16]);
        let (one, two) = (table(&[100]), table(&[200, 100]));
        let alone = device(&one, &mut Fragments::default(), &later).unwrap();
        let fragments = &mut Fragments::default();
        assert_eq!(
            device(&two, fragments, &later),
            Err(UnmatchedPacket::Fragment)
        );
        for (from, to) in (5000..5020).zip([100, 200].into_iter().cycle()) {
            let expected = Ok(alone - 100 + u32::from(to));
            assert_eq!(device(&two, fragments, &first(from, to)), expected);
            assert_eq!(device(&two, fragments, &later), expected);
        }
        assert_eq!(
            device(&two, fragments, &first(1, 150)),
            Err(UnmatchedPacket::NoListener)
        );
    }
}

#[test]
fn any_bytes_can_be_looked_up() {
    let (table, fragments) = (table(&[100, 200]), &mut Fragments::default());
    let mut rng = fastrand::Rng::with_seed(5);
    let mut forwarded = 0;
    for [client, vip, router] in HOSTS {
        let reply = ip(vip, client, 17, None, &ports(100, 5000));
        let request = ip(client, vip, 17, Some(0), &ports(5000, 100));
        for whole in [too_big(router, vip, &reply), request] {
            for len in 0..whole.len() {
                assert_eq!(
                    device(&table, fragments, &whole[..len]),
                    Err(UnmatchedPacket::Malformed)
                );
            }
            for _ in 0..50_000 {
                let mut packet = whole.clone();
                for _ in 0..rng.usize(1..5) {
                    packet[rng.usize(..whole.len())] = rng.u8(..);
                }
                forwarded += usize::from(device(&table, fragments, &packet).is_ok());
            }
        }
    }
    assert!(forwarded > 10_000, "{forwarded}");
}
