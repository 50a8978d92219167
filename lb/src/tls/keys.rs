//! rustls's ciphers, keyed again from the secrets of a connection that has moved.
//!
//! Each direction owns its sequence number, and cannot be cloned, so no number is used twice.

use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384};
use rustls::crypto::cipher::{
    AeadKey, InboundOpaqueMessage, InboundPlainMessage, Iv, MessageDecrypter, MessageEncrypter,
    NONCE_LEN, OutboundPlainMessage,
};
use rustls::crypto::tls13::{HkdfExpander, OkmBlock, OutputLengthError};
use rustls::internal::{derive_traffic_iv, derive_traffic_key};
use rustls::{ContentType, Error, ProtocolVersion, SupportedCipherSuite, Tls13CipherSuite};

use crate::record::KeyRecord;

/// The direction in which we send.
pub(crate) struct Sealer {
    keys: Keys,
    /// The cipher, and the sequence number at which it must be made anew.
    cipher: Option<(Box<dyn MessageEncrypter>, Option<u64>)>,
}

/// The direction in which we receive.
pub(super) struct Opener {
    keys: Keys,
    cipher: Option<Box<dyn MessageDecrypter>>,
}

/// A secret of the length that its suite needs, and the next sequence number.
struct Keys {
    suite: SupportedCipherSuite,
    record: KeyRecord,
}

impl Sealer {
    pub(crate) fn new(suite: SupportedCipherSuite, record: KeyRecord) -> Option<Self> {
        let keys = Keys::new(suite, record)?;
        Some(Self { keys, cipher: None })
    }

    /// Returns one record, with its header.
    pub(crate) fn seal(&mut self, typ: ContentType, payload: &[u8]) -> Result<Vec<u8>, Error> {
        let sequence = self.keys.next_sequence().ok_or(Error::EncryptError)?;
        // aws-lc's AES-GCM refuses nonces that do not rise, and takes the first that it sees for
        // that of record 0. So it sees `sequence ^ first`, which rises only until a carry reaches
        // the lowest set bit of `first`. Each new cipher lasts at least twice as long as the last.
        self.cipher.take_if(|(_, end)| *end == Some(sequence));
        let (cipher, _) = self.cipher.get_or_insert_with(|| {
            let lowest_bit = 1_u64.checked_shl(sequence.trailing_zeros());
            let end = lowest_bit.and_then(|bit| sequence.checked_add(bit));
            (self.keys.encrypter(), end)
        });
        let message = OutboundPlainMessage {
            typ,
            version: ProtocolVersion::TLSv1_2,
            payload: payload.into(),
        };
        Ok(cipher.encrypt(message, sequence)?.encode())
    }

    /// How many more records the suite allows under this key.
    pub(super) fn records_left(&self) -> u64 {
        let limit = match self.keys.suite {
            SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit,
            SupportedCipherSuite::Tls13(suite) => suite.common.confidentiality_limit,
        };
        limit.saturating_sub(self.keys.record.sequence)
    }

    pub(super) fn update(&mut self, suite: &Tls13CipherSuite) {
        self.keys.update(suite);
        self.cipher = None;
    }

    pub(super) fn into_record(self) -> KeyRecord {
        self.keys.record
    }
}

impl Opener {
    pub(super) fn new(suite: SupportedCipherSuite, record: KeyRecord) -> Option<Self> {
        let keys = Keys::new(suite, record)?;
        Some(Self { keys, cipher: None })
    }

    pub(super) fn open<'a>(
        &mut self,
        record: InboundOpaqueMessage<'a>,
    ) -> Result<InboundPlainMessage<'a>, Error> {
        let sequence = self.keys.next_sequence().ok_or(Error::DecryptError)?;
        let cipher = self.cipher.get_or_insert_with(|| self.keys.decrypter());
        cipher.decrypt(record, sequence)
    }

    pub(super) fn update(&mut self, suite: &Tls13CipherSuite) {
        self.keys.update(suite);
        self.cipher = None;
    }

    pub(super) fn into_record(self) -> KeyRecord {
        self.keys.record
    }
}

/// Derives a key and an IV from a traffic secret of TLS 1.3.
pub(super) fn derive(suite: &Tls13CipherSuite, secret: &OkmBlock) -> (AeadKey, Iv) {
    let expander = suite.hkdf_provider.expander_for_okm(secret);
    let key = derive_traffic_key(&*expander, suite.aead_alg);
    (key, derive_traffic_iv(&*expander))
}

impl Keys {
    fn new(suite: SupportedCipherSuite, record: KeyRecord) -> Option<Self> {
        let len = match suite {
            SupportedCipherSuite::Tls12(it) => {
                it.aead_alg.key_block_shape().enc_key_len + NONCE_LEN
            }
            SupportedCipherSuite::Tls13(it) => it.common.hash_provider.output_len(),
        };
        (record.secret.len() == len).then_some(Self { suite, record })
    }

    fn next_sequence(&mut self) -> Option<u64> {
        let sequence = self.record.sequence;
        self.record.sequence = sequence.checked_add(1)?;
        Some(sequence)
    }

    /// Moves on to the next traffic secret, as in section 7.2 of RFC 8446.
    fn update(&mut self, suite: &Tls13CipherSuite) {
        const LABEL: &[u8] = b"tls13 traffic upd";
        let expander = suite.hkdf_provider.expander_for_okm(&self.block());
        let len = (expander.hash_len() as u16).to_be_bytes();
        let next = expander.expand_block(&[&len, &[LABEL.len() as u8], LABEL, &[0]]);
        self.record = KeyRecord {
            secret: next.as_ref().to_vec().into(),
            sequence: 0,
        };
    }

    fn encrypter(&self) -> Box<dyn MessageEncrypter> {
        match self.suite {
            SupportedCipherSuite::Tls12(suite) => {
                let (key, iv) = self.tls12_key();
                let (fixed, explicit) = iv.split_at(suite.aead_alg.key_block_shape().fixed_iv_len);
                suite.aead_alg.encrypter(key, fixed, explicit)
            }
            SupportedCipherSuite::Tls13(suite) => {
                let (key, iv) = derive(suite, &self.block());
                suite.aead_alg.encrypter(key, iv)
            }
        }
    }

    fn decrypter(&self) -> Box<dyn MessageDecrypter> {
        match self.suite {
            SupportedCipherSuite::Tls12(suite) => {
                let (key, iv) = self.tls12_key();
                let fixed = &iv[..suite.aead_alg.key_block_shape().fixed_iv_len];
                suite.aead_alg.decrypter(key, fixed)
            }
            SupportedCipherSuite::Tls13(suite) => {
                let (key, iv) = derive(suite, &self.block());
                suite.aead_alg.decrypter(key, iv)
            }
        }
    }

    fn block(&self) -> OkmBlock {
        OkmBlock::new(&self.record.secret)
    }

    /// Splits a secret of TLS 1.2 into its key and its IV.
    fn tls12_key(&self) -> (AeadKey, &[u8]) {
        let secret = &self.record.secret;
        let (key, iv) = secret.split_at(secret.len() - NONCE_LEN);
        // rustls makes a key of 16 bytes only by derivation, so it is given one that copies.
        let of_that_length = [TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384]
            .iter()
            .filter_map(|suite| Some(suite.tls13()?.aead_alg))
            .find(|aead| aead.key_len() == key.len())
            .expect("every suite has keys of 16 or 32 bytes");
        (derive_traffic_key(&Verbatim(key), of_that_length), iv)
    }
}

/// Stands in for HKDF, and gives a key as it is.
struct Verbatim<'a>(&'a [u8]);

impl HkdfExpander for Verbatim<'_> {
    fn expand_slice(&self, _: &[&[u8]], output: &mut [u8]) -> Result<(), OutputLengthError> {
        let start = output.get_mut(..self.0.len()).ok_or(OutputLengthError)?;
        start.copy_from_slice(self.0);
        Ok(())
    }

    fn expand_block(&self, _: &[&[u8]]) -> OkmBlock {
        OkmBlock::new(self.0)
    }

    fn hash_len(&self) -> usize {
        self.0.len()
    }
}
