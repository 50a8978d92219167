//! What is hard to reach through the binary: the record limit, and records that no peer sends.

mod moving;

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CipherSuiteCommon, CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, UnixTime};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{
    ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme, SupportedCipherSuite,
    Tls12CipherSuite,
};

use super::*;
use crate::tls::secrets;

#[test]
fn tls12_with_aes_gcm_ends_at_its_record_limit() {
    const LOWERED: u64 = 100;
    let suite = aws_lc_rs::cipher_suite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256;
    let SupportedCipherSuite::Tls12(real) = suite else {
        unreachable!("it is a suite of TLS 1.2");
    };
    assert_eq!(real.common.confidentiality_limit, 1 << 24);
    let common = CipherSuiteCommon {
        confidentiality_limit: LOWERED,
        ..real.common
    };
    let lowered = Box::leak(Box::new(Tls12CipherSuite { common, ..*real }));
    for mut codec in connect(SupportedCipherSuite::Tls12(lowered)) {
        let mut room = Vec::new();
        // The handshake's Finished was the first record.
        for _ in 1..LOWERED {
            codec.seal(b"x", &mut room).unwrap();
        }
        assert!(matches!(
            codec.seal(b"x", &mut room),
            Err(Error::RecordLimit)
        ));
    }
}

/// A client and a server that have finished their handshake.
fn connect(suite: SupportedCipherSuite) -> [Box<Codec>; 2] {
    const ED25519_PKCS8_PREFIX: [u8; 16] =
        [48, 46, 2, 1, 0, 48, 5, 6, 3, 43, 101, 112, 4, 34, 4, 32];
    let provider = Arc::new(secrets::provider(CryptoProvider {
        cipher_suites: vec![suite],
        ..aws_lc_rs::default_provider()
    }));
    let key = PrivatePkcs8KeyDer::from([&ED25519_PKCS8_PREFIX[..], &[1; 32]].concat());
    let key = provider.key_provider.load_private_key(key.into()).unwrap();
    let certified = CertifiedKey::new(vec![vec![0].into()], key);
    let mut server = ServerConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
    let mut client = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    server.enable_secret_extraction = true;
    client.enable_secret_extraction = true;
    let client = UnbufferedClientConnection::new(client.into(), "a.test".try_into().unwrap());
    let server = UnbufferedServerConnection::new(server.into());
    let mut ends = [Role::Client(client.unwrap()), Role::Server(server.unwrap())].map(Codec::new);
    let mut flight = Vec::new();
    for turn in 0..5 {
        let mut decrypted = Decrypted::default();
        ends[turn % 2].open(&mut flight, &mut decrypted).unwrap();
        flight = decrypted.reply;
    }
    ends
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }
}
