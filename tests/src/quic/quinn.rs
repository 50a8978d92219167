//! quinn, as a client and as a server.

use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};

use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{ClientConfig, Connection, Endpoint, ServerConfig};
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{default_provider, kx_group};
use tokio::runtime::{Builder, Handle};

use super::ALPN;
use crate::tls::{Ca, TLS13};
use crate::{MIB, TIMEOUT, unused};

static RUNTIME: LazyLock<Handle> = LazyLock::new(|| {
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let handle = runtime.handle().clone();
    std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
    handle
});

/// Starts a server with the certificate `site`, and returns its address. With `retries`, it sends
/// each client a Retry.
pub fn serve(ca: &Ca<'_>, name: &'static str, retries: bool) -> SocketAddr {
    let mut tls = ca.server(&TLS13, "site", false);
    tls.alpn_protocols = vec![ALPN.into()];
    let config = ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls).unwrap()));
    let _context = RUNTIME.enter();
    let endpoint = Endpoint::server(config, unused()).unwrap();
    let addr = endpoint.local_addr().unwrap();
    tokio::spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            if retries && !incoming.remote_address_validated() {
                incoming.retry().unwrap();
            } else {
                tokio::spawn(async move { answer(incoming.await.ok()?, name).await });
            }
        }
    });
    addr
}

async fn answer(connection: Connection, name: &str) -> Option<()> {
    loop {
        let (mut send, mut receive) = connection.accept_bi().await.ok()?;
        let request = receive.read_to_end(MIB).await.ok()?;
        let reply = [name.as_bytes(), b" ", &request].concat();
        send.write_all(&reply).await.ok()?;
    }
}

/// One socket, for any number of connections. Its hellos have a post-quantum key share, and so
/// need two datagrams.
pub struct Client(Endpoint);

pub struct Conn(Connection);

impl Client {
    pub fn new(ca: &Ca<'_>) -> Self {
        let provider = CryptoProvider {
            kx_groups: vec![kx_group::X25519MLKEM768, kx_group::X25519],
            ..default_provider()
        };
        let mut tls = rustls::ClientConfig::builder_with_provider(provider.into())
            .with_protocol_versions(&[&TLS13])
            .unwrap()
            .with_root_certificates(ca.roots())
            .with_no_client_auth();
        tls.alpn_protocols = vec![ALPN.into()];
        let config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).unwrap()));
        let _context = RUNTIME.enter();
        let mut endpoint = Endpoint::client(unused()).unwrap();
        endpoint.set_default_client_config(config);
        Self(endpoint)
    }

    #[track_caller]
    pub fn connect(&self, to: SocketAddr, name: &str) -> Conn {
        Conn(wait(async { self.0.connect(to, name).unwrap().await }).unwrap())
    }
}

impl Conn {
    /// Returns the name of the server, which must echo 30 KB.
    #[track_caller]
    pub fn ask(&self) -> String {
        let request = "who?".repeat(7500);
        let reply = wait(async {
            let (mut send, mut receive) = self.0.open_bi().await.unwrap();
            send.write_all(request.as_bytes()).await.unwrap();
            send.finish().unwrap();
            String::from_utf8(receive.read_to_end(MIB).await.unwrap()).unwrap()
        });
        let (name, echo) = reply.split_once(' ').unwrap();
        assert!(echo == request, "the echo differs");
        name.to_owned()
    }
}

#[track_caller]
fn wait<T>(future: impl Future<Output = T>) -> T {
    let limited = async { tokio::time::timeout(TIMEOUT, future).await };
    RUNTIME.block_on(limited).expect("no answer came")
}
