//! `quic = true`: routing datagrams by server name and by connection ID.

mod keys;
mod moving;
mod peers;
mod routing;

use std::net::SocketAddr;

use ringway_tests::quic::Version::V1;
use ringway_tests::*;

const API: &str = "api.example.test";
const WEB: &str = "www.example.test";

/// Backends that the test drives itself. The pool `api` has two, which take turns.
struct Site {
    api: [Udp; 2],
    web: Udp,
    other: Udp,
}

impl Site {
    fn new() -> Self {
        Self {
            api: [Udp::backend(), Udp::backend()],
            web: Udp::backend(),
            other: Udp::backend(),
        }
    }

    /// The pool `other` exists only if `keys` names it.
    fn config(&self, keys: &str) -> String {
        let Self { api, web, other } = self;
        let mut config = config(keys, &api.each_ref().map(|it| it.addr), web.addr);
        if keys.contains("'other'") {
            config += &format!("[pool.other]\nbackends = '{other}'\n");
        }
        config
    }

    #[track_caller]
    fn expect_silence(&self) {
        self.web.expect_silence();
        for backend in [&self.api[0], &self.api[1], &self.other] {
            assert_eq!(backend.receive_within(millis(0)), None);
        }
    }
}

fn config(keys: &str, api: &[SocketAddr], web: SocketAddr) -> String {
    let api = Vec::from_iter(api.iter().map(ToString::to_string));
    format!(
        "[listener.front]\nlisten = 'udp://{FRONT}'\nquic = true\n{keys}\n\
         sni = {{ '{API}' = 'api', '*.example.test' = 'web' }}\n\
         [pool.api]\nbackends = {api:?}\n[pool.web]\nbackends = '{web}'\n"
    )
}

fn client() -> Udp {
    Udp::client(FRONT.ip())
}

fn random_id() -> [u8; 8] {
    fastrand::u64(..).to_be_bytes()
}

/// Sends a datagram, and expects exactly that at `backend`. Returns the address of its flow.
#[track_caller]
fn pass(client: &Udp, datagram: &[u8], backend: &Udp) -> SocketAddr {
    client.send(FRONT, datagram);
    backend.expect(datagram)
}

#[track_caller]
fn reply(backend: &Udp, flow: SocketAddr, datagram: &[u8], client: &Udp) {
    backend.send(flow, datagram);
    assert_eq!(client.expect(datagram), FRONT);
}

/// Opens a connection whose backend takes `id`. Returns the address of its flow.
#[track_caller]
fn connect(client: &Udp, name: &str, backend: &Udp, id: &[u8]) -> SocketAddr {
    let flow = pass(client, &V1.opening(&random_id(), name), backend);
    reply(backend, flow, &V1.handshake_from(id), client);
    flow
}
