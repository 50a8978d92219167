//! UDP clients and echoing backends.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;

use super::stream::PATTERN;
use crate::io::{Errno, RecvMeta, Transmit};
use crate::proxy_header;

const CLIENTS: u8 = 12;

/// A UDP socket of ours.
#[derive(Default)]
pub(super) struct DatagramSocket {
    pub(super) queue: VecDeque<(RecvMeta, Vec<u8>)>,
    pub(super) error: Option<Errno>,
    pub(super) gro_enabled: bool,
    /// The backend that a flow's socket is connected to.
    pub(super) backend: Option<SocketAddr>,
    /// The one client that has used it, and the number of its last datagram.
    last: Option<(u8, u16)>,
}

/// What the clients have sent and seen.
#[derive(Default)]
pub(super) struct DatagramLog {
    /// The length of each client's datagrams, by number.
    lens: BTreeMap<u8, Vec<usize>>,
    forwarded: BTreeSet<(u8, u16)>,
    answered: BTreeSet<(u8, u16)>,
    pub(super) requests_sent: u64,
    pub(super) requests_forwarded: u64,
}

impl DatagramLog {
    /// Lets one client send a burst, which GRO may join.
    pub(super) fn send_burst(&mut self, rng: &mut Rng, shard: &mut DatagramSocket) {
        let client = rng.u8(..CLIENTS);
        let usual = [3, 100, 1200, 9000][rng.usize(..4)];
        let meta = RecvMeta {
            from: client_address(client),
            to: Some(asked_by(client)),
            ..RecvMeta::BLANK
        };
        let count = rng.usize(1..=7);
        self.requests_sent += count as u64;
        if rng.u8(..4) == 0 {
            let lens = (1..count).map(|_| usual).chain([rng.usize(3..=usual)]);
            let joined = lens.flat_map(|len| self.next(client, len)).collect();
            let segment_len = Some(usual as u16);
            return shard.queue.push_back((
                RecvMeta {
                    segment_len,
                    ..meta
                },
                joined,
            ));
        }
        for _ in 0..count {
            let len = [usual, usual, usual, 0, rng.usize(3..2000), 65_400][rng.usize(..6)];
            shard.queue.push_back((meta, self.next(client, len)));
        }
    }

    /// Checks requests on their way to a backend, which echoes them unless it is dead.
    pub(super) fn forward(
        &mut self,
        socket: &mut DatagramSocket,
        transmit: &Transmit<'_>,
        headers: bool,
        dead: bool,
    ) {
        for datagram in split(transmit) {
            self.requests_forwarded += 1;
            let header = headers.then(|| proxy_header::decode(&datagram).unwrap().unwrap());
            let payload = &datagram[header.as_ref().map_or(0, |header| header.len)..];
            if let Some((client, number)) = self.identify(payload) {
                assert!(
                    self.forwarded.insert((client, number)),
                    "a request was repeated"
                );
                let earlier = socket.last.replace((client, number));
                assert!(
                    earlier.is_none_or(|e| e.0 == client),
                    "two clients shared a flow"
                );
                assert!(
                    earlier.is_none_or(|e| e.1 < number),
                    "requests were reordered"
                );
                let claimed = header.map(|header| header.addresses.unwrap().source);
                assert!(claimed.is_none_or(|source| source == client_address(client)));
            }
            if dead {
                socket.error = Some(Errno::CONNREFUSED);
            } else {
                let meta = RecvMeta {
                    from: socket.backend.unwrap(),
                    ..RecvMeta::BLANK
                };
                socket.queue.push_back((meta, payload.to_vec()));
            }
        }
    }

    pub(super) fn answer(&mut self, transmit: &Transmit<'_>) {
        for datagram in split(transmit) {
            if let Some((client, number)) = self.identify(&datagram) {
                assert!(
                    self.answered.insert((client, number)),
                    "a reply was repeated"
                );
                assert_eq!(
                    transmit.to,
                    Some(client_address(client)),
                    "a reply went astray"
                );
                assert_eq!(
                    transmit.from,
                    Some(asked_by(client)),
                    "a reply had the wrong source"
                );
            }
        }
    }

    fn next(&mut self, client: u8, len: usize) -> Vec<u8> {
        let lens = self.lens.entry(client).or_default();
        lens.push(len);
        content(client, lens.len() as u16 - 1, len)
    }

    /// Checks a payload, and returns its client and number. An empty datagram has neither.
    fn identify(&self, payload: &[u8]) -> Option<(u8, u16)> {
        let (client, number) = match *payload {
            [] => return None,
            [client, high, low, ..] => (client, u16::from_be_bytes([high, low])),
            _ => panic!("a datagram was cut"),
        };
        let len = self.lens[&client][usize::from(number)];
        assert!(
            payload == content(client, number, len),
            "a datagram was cut, merged or changed"
        );
        Some((client, number))
    }
}

/// Cuts a transmit into datagrams, as GSO would.
fn split(transmit: &Transmit<'_>) -> Vec<Vec<u8>> {
    let whole = transmit
        .parts
        .iter()
        .map(|part| &**part)
        .collect::<Vec<&[u8]>>()
        .concat();
    assert!(whole.len() <= 65_507, "too much for one send");
    match transmit.segment_len {
        Some(len) => whole.chunks(len.into()).map(<[u8]>::to_vec).collect(),
        None => vec![whole],
    }
}

fn content(client: u8, number: u16, len: usize) -> Vec<u8> {
    let mut bytes = PATTERN[usize::from(number)..][..len].to_vec();
    if len > 0 {
        bytes[0] = client;
        bytes[1..3].copy_from_slice(&number.to_be_bytes());
    }
    bytes
}

fn client_address(client: u8) -> SocketAddr {
    ([198, 51, 100, client / 2], 4000 + u16::from(client)).into()
}

fn asked_by(client: u8) -> IpAddr {
    [192, 0, 2, 1 + client % 3].into()
}
