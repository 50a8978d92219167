//! The TLS keys `min_version` and `ciphers`.

use rustls::{CipherSuite, ProtocolVersion};

use crate::keys::show::{self, Show};
use crate::keys::{Result, Value};
use crate::text::{quote, suggest};

/// Each cipher suite that rustls has, with its IANA name and its OpenSSL name.
#[rustfmt::skip]
const SUITES: [Suite; 9] = {
    use CipherSuite::*;
    [
        (TLS13_AES_256_GCM_SHA384, "TLS_AES_256_GCM_SHA384", None),
        (TLS13_AES_128_GCM_SHA256, "TLS_AES_128_GCM_SHA256", None),
        (TLS13_CHACHA20_POLY1305_SHA256, "TLS_CHACHA20_POLY1305_SHA256", None),
        (TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384, "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", Some("ECDHE-ECDSA-AES256-GCM-SHA384")),
        (TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", Some("ECDHE-ECDSA-AES128-GCM-SHA256")),
        (TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256, "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", Some("ECDHE-ECDSA-CHACHA20-POLY1305")),
        (TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384, "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", Some("ECDHE-RSA-AES256-GCM-SHA384")),
        (TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256, "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", Some("ECDHE-RSA-AES128-GCM-SHA256")),
        (TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256, "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", Some("ECDHE-RSA-CHACHA20-POLY1305")),
    ]
};

/// Lists the suites of TLS 1.2 by OpenSSL's names.
pub fn tls12_suites() -> Vec<&'static str> {
    SUITES.iter().filter_map(|&(.., openssl)| openssl).collect()
}

/// Lists the suites of TLS 1.3, for which OpenSSL has IANA's names.
pub fn tls13_suites() -> Vec<&'static str> {
    let suites = SUITES.iter().filter(|(.., openssl)| openssl.is_none());
    suites.map(|&(_, iana, _)| iana).collect()
}

/// The words in the names of common suites. A name of these words alone is taken for a suite that
/// we lack, and not for a typing error.
const WORDS_OF_SUITES: &str = "TLS WITH ECDHE ECDH DHE EDH RSA ECDSA DSS AES AES128 AES256 128 256 \
    CAMELLIA CAMELLIA128 CAMELLIA256 ARIA128 ARIA256 CHACHA20 POLY1305 3DES DES EDE CBC CBC3 GCM CCM \
    CCM8 8 SHA SHA256 SHA384";

/// A suite of TLS 1.3 has no OpenSSL name of its own.
type Suite = (CipherSuite, &'static str, Option<&'static str>);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MinVersion {
    Tls12,
    Tls13,
}

/// The cipher suites that were named, the preferred one first. An empty list stands for all.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Ciphers {
    named: Vec<Suite>,
    /// The named suites that rustls does not have.
    lacking: Vec<String>,
}

impl MinVersion {
    /// Reads `1.3`, also as OpenSSL's `TLSv1.3` or as `TLS 1.3`.
    pub(super) fn read(value: &Value) -> Result<Self> {
        let text = value.text()?.to_ascii_lowercase();
        match text
            .trim_start_matches("tls")
            .trim_start_matches(['v', ' '])
        {
            "1.2" => Ok(Self::Tls12),
            "1.3" => Ok(Self::Tls13),
            "1" | "1.0" | "1.1" | "sslv3" => {
                Err(value.invalid("is older than Ringway speaks; write \"1.2\" or \"1.3\""))
            }
            _ => Err(value.invalid("is no TLS version; write \"1.2\" or \"1.3\"")),
        }
    }
}

impl Ciphers {
    /// Reads a list, whose items may also be joined by colons, as OpenSSL has them.
    pub(super) fn read(value: &Value) -> Result<Self> {
        let mut ciphers = Self::default();
        if value.is(&["auto"]) {
            return Ok(ciphers);
        }
        for item in value.list(|item| Ok(item.text()?.to_ascii_uppercase()))? {
            for name in item.split([':', ' ']).filter(|name| !name.is_empty()) {
                ciphers.add(name).map_err(|cause| value.error(cause))?;
            }
        }
        if ciphers.named.is_empty() {
            let all = SUITES.map(|(_, iana, openssl)| openssl.unwrap_or(iana));
            return Err(value.error(format!(
                "names no suite that Ringway has: {}",
                all.join(", ")
            )));
        }
        Ok(ciphers)
    }

    fn add(&mut self, name: &str) -> Result<(), String> {
        // rustls, and so the access log, writes `TLS13_` for the suites of TLS 1.3.
        let iana_name = name.replacen("TLS13_", "TLS_", 1);
        let is_named = |(_, iana, openssl): &Suite| *iana == iana_name || *openssl == Some(name);
        let is_word = |word| WORDS_OF_SUITES.split(' ').any(|known| known == word);
        match SUITES.into_iter().find(is_named) {
            Some(suite) if self.named.contains(&suite) => {}
            Some(suite) => self.named.push(suite),
            None if name.contains(['-', '_']) && name.split(['-', '_']).all(is_word) => {
                self.lacking.push(name.to_owned());
            }
            None if name.contains(['!', '+', '@']) || !name.contains(['-', '_']) => {
                let name = quote(name);
                return Err(format!(
                    "{name} is no suite; name each one, without OpenSSL's groups and operators"
                ));
            }
            None => {
                let names = SUITES
                    .iter()
                    .flat_map(|&(_, iana, openssl)| [Some(iana), openssl]);
                let names = Vec::from_iter(names.flatten().map(str::to_ascii_lowercase));
                let hint = suggest(name, names.iter().map(String::as_str));
                return Err(format!("{} is not known; {hint}", quote(name)));
            }
        }
        Ok(())
    }

    /// Lists the suites to offer, or `None` for rustls's own choice.
    ///
    /// A list without a suite of TLS 1.3 leaves that version all of its own, as it does in OpenSSL.
    pub(super) fn offered(&self, min_version: MinVersion) -> Option<Vec<CipherSuite>> {
        if self.named.is_empty() && min_version == MinVersion::Tls12 {
            return None;
        }
        let of = |version, suites: &[Suite]| {
            let suites = suites.iter().filter(|suite| version_of(suite) == version);
            Vec::from_iter(suites.map(|&(suite, ..)| suite))
        };
        let mut offered = of(ProtocolVersion::TLSv1_3, &self.named);
        if offered.is_empty() {
            offered = of(ProtocolVersion::TLSv1_3, &SUITES);
        }
        if min_version == MinVersion::Tls12 {
            offered.extend(of(ProtocolVersion::TLSv1_2, &self.named));
        }
        Some(offered)
    }

    /// Whether `min_version` rules out every suite that was named.
    pub(super) fn are_all_below(&self, min_version: MinVersion) -> bool {
        let is_old = |suite: &Suite| version_of(suite) == ProtocolVersion::TLSv1_2;
        min_version == MinVersion::Tls13 && !self.named.is_empty() && self.named.iter().all(is_old)
    }

    pub(crate) fn warning(&self) -> Option<String> {
        let lacking = quote(&self.lacking.join(", "));
        let warning =
            format!("`ciphers` names suites that Ringway lacks and leaves out: {lacking}");
        (!self.lacking.is_empty()).then_some(warning)
    }
}

fn version_of((_, _, openssl): &Suite) -> ProtocolVersion {
    openssl.map_or(ProtocolVersion::TLSv1_3, |_| ProtocolVersion::TLSv1_2)
}

impl Show for MinVersion {
    fn show(&self) -> String {
        show::string(match self {
            Self::Tls12 => "1.2",
            Self::Tls13 => "1.3",
        })
    }
}

impl Show for Ciphers {
    fn show(&self) -> String {
        if self.named.is_empty() {
            return show::string("auto");
        }
        Vec::from_iter(self.named.iter().map(|&(_, iana, _)| iana.to_owned())).show()
    }
}
