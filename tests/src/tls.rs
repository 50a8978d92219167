//! Certificates made on the spot, and both ends of a TLS connection.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
pub use rustls::version::{TLS12, TLS13};
use rustls::{
    ClientConfig, ClientConnection, Connection, RootCertStore, ServerConfig, ServerConnection,
    SupportedProtocolVersion,
};

use crate::{Conn, KIB, Lab, noise};

pub const P256: &str = "ec -pkeyopt ec_paramgen_curve:P-256";
pub const RSA: &str = "rsa:2048";

/// A CA, whose certificate is in `NAME.pem`.
pub struct Ca<'lab> {
    lab: &'lab Lab,
    name: &'static str,
}

impl<'lab> Ca<'lab> {
    pub fn new(lab: &'lab Lab, name: &'static str) -> Self {
        request(lab, name, P256, "");
        Self { lab, name }
    }

    pub fn intermediate(&self, name: &'static str) -> Self {
        request(self.lab, name, P256, &self.signs());
        Self { name, ..*self }
    }

    /// Writes `STEM.pem` and `STEM.key` for these DNS names. The common name is `stem`.
    pub fn issue(&self, stem: &str, names: &[&str]) {
        self.issue_with(P256, stem, names);
    }

    pub fn issue_with(&self, key: &str, stem: &str, names: &[&str]) {
        let mut options = self.signs() + " -addext basicConstraints=CA:FALSE";
        if !names.is_empty() {
            options += &format!(" -addext subjectAltName=DNS:{}", names.join(",DNS:"));
        }
        request(self.lab, stem, key, &options);
    }

    /// Issues a certificate that expires `seconds` from now, which may be negative.
    pub fn issue_until(&self, stem: &str, name: &str, seconds: i64) {
        self.issue(stem, &[name]);
        self.sign_again(stem, stem, name, seconds);
    }

    /// Writes `STEM.pem`, valid for a day, for the key in `OLD.key`.
    pub fn renew(&self, old: &str, stem: &str, name: &str) {
        self.sign_again(old, stem, name, 86_400);
    }

    /// Signs a certificate for an existing key. It uses `openssl ca`, since `openssl req` counts
    /// only in days.
    fn sign_again(&self, key: &str, stem: &str, name: &str, seconds: i64) {
        let lab = self.lab;
        let ca = self.name;
        let request = format!("req -new -key {key}.key -subj /CN={stem} -out {stem}.csr");
        lab.run("openssl", &request).success();
        lab.write("index", "");
        lab.write(
            "ca.cnf",
            format!(
                "[ca]\ndefault_ca=own\n[own]\ndatabase=index\nrand_serial=yes\nnew_certs_dir=.\n\
                 default_md=sha256\npolicy=any\nx509_extensions=names\n\
                 [any]\ncommonName=supplied\n[names]\nsubjectAltName=DNS:{name}\n"
            ),
        );
        let end = lab.run("date", &format!("-u -d {seconds}seconds +%Y%m%d%H%M%SZ"));
        let arguments = format!(
            "ca -batch -notext -config ca.cnf -cert {ca}.pem -keyfile {ca}.key -in {stem}.csr \
             -out {stem}.pem -startdate 20000101000000Z -enddate {}",
            end.success()
        );
        lab.run("openssl", &arguments).success();
    }

    /// Returns client settings that trust this CA, and present the certificate `own` if asked.
    pub fn client(
        &self,
        version: &'static SupportedProtocolVersion,
        own: Option<&str>,
    ) -> ClientConfig {
        let builder = ClientConfig::builder_with_provider(default_provider().into())
            .with_protocol_versions(&[version])
            .unwrap()
            .with_root_certificates(self.roots());
        match own {
            Some(stem) => builder
                .with_client_auth_cert(self.chain(stem), self.key(stem))
                .unwrap(),
            None => builder.with_no_client_auth(),
        }
    }

    /// Returns server settings that present the certificate `own`. With `verifies`, they require a
    /// client certificate from this CA.
    pub fn server(
        &self,
        version: &'static SupportedProtocolVersion,
        own: &str,
        verifies: bool,
    ) -> ServerConfig {
        let provider = Arc::new(default_provider());
        let clients = if verifies {
            WebPkiClientVerifier::builder_with_provider(self.roots().into(), provider.clone())
                .build()
                .unwrap()
        } else {
            WebPkiClientVerifier::no_client_auth()
        };
        ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[version])
            .unwrap()
            .with_client_cert_verifier(clients)
            .with_single_cert(self.chain(own), self.key(own))
            .unwrap()
    }

    pub fn chain(&self, stem: &str) -> Vec<CertificateDer<'static>> {
        let all = CertificateDer::pem_file_iter(self.lab.path(&format!("{stem}.pem")));
        all.unwrap().map(Result::unwrap).collect()
    }

    fn key(&self, stem: &str) -> PrivateKeyDer<'static> {
        PrivateKeyDer::from_pem_file(self.lab.path(&format!("{stem}.key"))).unwrap()
    }

    pub(crate) fn roots(&self) -> RootCertStore {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.chain(self.name));
        roots
    }

    fn signs(&self) -> String {
        format!("-CA {0}.pem -CAkey {0}.key", self.name)
    }
}

/// Returns the configuration keys that name `STEM.pem` and `STEM.key`.
pub fn pair(stem: &str) -> String {
    format!("cert = '{stem}.pem', key = '{stem}.key'")
}

/// A real ClientHello in one record. An address in place of a name leaves the name out.
pub fn hello(name: &str) -> Vec<u8> {
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut record = Vec::new();
    connection(&config, name).write_tls(&mut record).unwrap();
    record
}

/// One end of a TLS connection. It sends a close_notify only when told to.
pub struct Tls {
    pub tcp: Conn,
    pub state: Connection,
}

impl Tls {
    #[track_caller]
    pub fn open(to: SocketAddr, config: &ClientConfig, name: &str) -> Self {
        Self::connect(Conn::open(to), config, name).unwrap()
    }

    pub fn connect(tcp: Conn, config: &ClientConfig, name: &str) -> io::Result<Self> {
        Self::shake_hands(tcp, connection(config, name).into())
    }

    pub fn accept(tcp: Conn, config: &ServerConfig) -> io::Result<Self> {
        Self::shake_hands(
            tcp,
            ServerConnection::new(config.clone().into()).unwrap().into(),
        )
    }

    #[track_caller]
    pub fn send(&mut self, bytes: impl AsRef<[u8]>) {
        for part in bytes.as_ref().chunks(32 * KIB) {
            self.state.writer().write_all(part).unwrap();
            self.flush().unwrap();
        }
    }

    /// Encrypts `bytes` into records, for the test to send as it likes.
    pub fn seal(&mut self, bytes: impl AsRef<[u8]>) -> Vec<u8> {
        self.state.writer().write_all(bytes.as_ref()).unwrap();
        let mut records = Vec::new();
        while self.state.wants_write() {
            self.state.write_tls(&mut records).unwrap();
        }
        records
    }

    #[track_caller]
    pub fn expect(&mut self, bytes: impl AsRef<[u8]>) {
        let mut received = vec![0; bytes.as_ref().len()];
        self.read_exact(&mut received).unwrap();
        assert!(received == bytes.as_ref(), "other bytes came");
    }

    /// Sends the next `len` bytes of the stream. For the other end, see [`Conn::paired_with_tls`].
    #[track_caller]
    pub fn send_stream(&mut self, len: usize) {
        for part in stream(len) {
            self.send(part);
        }
    }

    #[track_caller]
    pub fn expect_stream(&mut self, len: usize) {
        for part in stream(len) {
            self.expect(part);
        }
    }

    /// Sends a close_notify, and no FIN.
    #[track_caller]
    pub fn finish(&mut self) {
        self.state.send_close_notify();
        self.flush().unwrap();
    }

    #[track_caller]
    pub fn expect_close_notify(&mut self) {
        assert_eq!(self.read(&mut [0]).unwrap(), 0);
    }

    /// Expects a reset or an alert, and no close_notify.
    #[track_caller]
    pub fn expect_abort(&mut self) {
        let error = self
            .read(&mut [0])
            .expect_err("the stream should not go on, or look whole");
        let kind = error.kind();
        assert!(
            matches!(
                kind,
                io::ErrorKind::ConnectionReset | io::ErrorKind::InvalidData
            ),
            "{error}"
        );
    }

    pub fn update_keys(&mut self) {
        self.state.refresh_traffic_keys().unwrap();
    }

    pub fn was_resumed(&self) -> bool {
        self.state.handshake_kind() == Some(rustls::HandshakeKind::Resumed)
    }

    pub fn peer_certificate(&self) -> CertificateDer<'static> {
        self.state.peer_certificates().unwrap()[0].clone()
    }

    fn shake_hands(tcp: Conn, mut state: Connection) -> io::Result<Self> {
        while state.is_handshaking() {
            state.complete_io(&mut tcp.io())?;
        }
        Ok(Self { tcp, state })
    }

    fn flush(&mut self) -> io::Result<()> {
        while self.state.wants_write() {
            self.state.write_tls(&mut self.tcp.io())?;
        }
        Ok(())
    }
}

impl Read for Tls {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        while self.state.wants_read() && self.state.read_tls(&mut self.tcp.io())? > 0 {
            let processed = self.state.process_new_packets();
            processed.map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        }
        self.state.reader().read(room)
    }
}

fn stream(len: usize) -> impl Iterator<Item = &'static [u8]> {
    const PART: usize = 30_000;
    (0..len)
        .step_by(PART)
        .map(move |at| noise(at, PART.min(len - at)))
}

fn connection(config: &ClientConfig, name: &str) -> ClientConnection {
    ClientConnection::new(config.clone().into(), name.to_owned().try_into().unwrap()).unwrap()
}

fn request(lab: &Lab, stem: &str, key: &str, options: &str) {
    let files = format!("-keyout {stem}.key -out {stem}.pem");
    let arguments =
        format!("req -x509 -nodes -days 2 -newkey {key} -subj /CN={stem} {files} {options}");
    lab.run("openssl", &arguments).success();
}
