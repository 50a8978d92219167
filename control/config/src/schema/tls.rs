//! The keys `sni` and `tls`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ringway_lb::tls::BackendTlsConfig;
use rustls::pki_types::ServerName;

use super::ciphers::{Ciphers, MinVersion};
use crate::certs::{self, Client, ClientRule, Loaded, Pair, Server, Validity};
use crate::keys::parse::{self, Auto, OFF, keyword, keywords, or_auto, or_off};
use crate::keys::section::keys;
use crate::keys::show::{self, Show};
use crate::keys::{Result, Section, Table, Value};
use crate::text::quote;

keys! {
    struct Certificate {
        /// The certificate, followed by its issuers.
        cert: PathBuf => parse::path,
        /// Its key, unless that is in the same file.
        key: Auto<PathBuf> = "auto" => or_auto(parse::path),
        /// The issuers of the certificates that clients must show.
        client_ca: Option<PathBuf> = "none" => or_off(parse::path),
        /// With `client_ca`: whether a client without a certificate is refused.
        client_auth: ClientAuth = "required" => keyword,
        /// The application protocols on offer, the preferred one first.
        alpn: Vec<String> = "none" => alpn,
        /// The oldest version of TLS that is spoken.
        min_version: MinVersion = "1.2" => MinVersion::read,
        /// The cipher suites on offer, the preferred one first.
        ciphers: Ciphers = "auto" => Ciphers::read,
    }
    derived {
        loaded: Option<Loaded<Server>>,
    }
}

keys! {
    struct BackendTls {
        /// Whether the backend's certificate is checked.
        verify: bool = "true" => parse::boolean,
        /// The certificates to trust, in place of the system's.
        ca: Option<PathBuf> = "none" => or_off(parse::path),
        /// The name to ask for and to expect, if not each backend's own.
        server_name: Auto<String> = "auto" => or_auto(server_name),
        /// The certificate to show to a backend that asks for one.
        cert: Option<PathBuf> = "none" => or_off(parse::path),
        /// Its key, unless that is in the same file.
        key: Auto<PathBuf> = "auto" => or_auto(parse::path),
        /// The oldest version of TLS that is spoken.
        min_version: MinVersion = "1.2" => MinVersion::read,
        /// The cipher suites on offer, the preferred one first.
        ciphers: Ciphers = "auto" => Ciphers::read,
    }
    derived {
        loaded: Option<Loaded<Client>>,
        /// Whether its listeners have `starttls`, so that an SSLRequest comes before the handshake.
        starttls: bool,
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClientAuth {
    Required,
    Optional,
}

keywords!(ClientAuth { "required" => ClientAuth::Required, "optional" => ClientAuth::Optional });

/// The pool for each server name or wildcard, in lower case.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sni(pub BTreeMap<String, String>);

/// A table of keys that name certificate files, with the TLS configuration made from them.
pub trait Credentials: Clone + PartialEq {
    fn files(&self) -> impl Iterator<Item = &Path>;

    /// Reads the files, and replaces what was loaded before.
    fn load(&mut self) -> Result<(), certs::Error>;

    /// Returns the validity of the certificate that we present.
    fn validity(&self) -> Option<&Validity>;

    fn ciphers(&self) -> &Ciphers;
}

impl Certificate {
    /// Reads `off`, a table or a list of tables, and loads their files.
    pub(crate) fn read_all(value: &Value) -> Result<Vec<Self>> {
        if value.is(OFF) {
            return Ok(Vec::new());
        }
        let all = value.list(|item| {
            let table = item.table()?;
            let certificate = Self::parse(table)?;
            if certificate.client_ca.is_none() && table.has("client_auth") {
                return Err(table.error("client_auth", "needs `client_ca`"));
            }
            check_ciphers(&certificate.ciphers, certificate.min_version, table)?;
            loaded(certificate, table)
        })?;
        if all.is_empty() {
            let cause = "names no certificate; write { cert = \"FILE\" }, or \"off\"";
            return Err(value.error(cause).mentioning_off());
        }
        Ok(all)
    }
}

impl Credentials for Certificate {
    fn files(&self) -> impl Iterator<Item = &Path> {
        let client_ca = self.client_ca.as_deref();
        let files = [Some(&*self.cert), self.key.path(), client_ca];
        files.into_iter().flatten()
    }

    fn load(&mut self) -> Result<(), certs::Error> {
        let pair = Pair {
            cert: &self.cert,
            key: self.key.path(),
        };
        let is_required = self.client_auth == ClientAuth::Required;
        let clients = self
            .client_ca
            .as_deref()
            .map(|ca| ClientRule { ca, is_required });
        let suites = self.ciphers.offered(self.min_version);
        self.loaded = Some(Server::load(pair, clients, &self.alpn, suites.as_deref())?);
        Ok(())
    }

    fn validity(&self) -> Option<&Validity> {
        Some(&self.loaded.as_ref()?.validity)
    }

    fn ciphers(&self) -> &Ciphers {
        &self.ciphers
    }
}

impl BackendTls {
    /// Reads a table, or `true` for the defaults.
    pub fn read(value: &Value) -> Result<Self> {
        let defaults = Table {
            entries: Vec::new(),
            origin: value.origin.clone(),
        };
        let table = if value.is(&["true", "on"]) {
            &defaults
        } else {
            value.table()?
        };
        let tls = Self::parse(table)?;
        if tls.cert.is_none() && tls.key.get().is_some() {
            return Err(table.error("key", "needs `cert`"));
        }
        check_ciphers(&tls.ciphers, tls.min_version, table)?;
        loaded(tls, table)
    }

    /// Translates the keys into the data plane's settings.
    pub(crate) fn encryption(&self) -> BackendTlsConfig {
        let client = self.loaded.as_ref().expect("loaded when it was read");
        let name = self.server_name.get().cloned();
        BackendTlsConfig {
            configs: client.for_traffic.clone(),
            server_name: name.and_then(|name| name.try_into().ok()),
            starttls: self.starttls,
        }
    }
}

impl Credentials for BackendTls {
    fn files(&self) -> impl Iterator<Item = &Path> {
        let files = [self.ca.as_deref(), self.cert.as_deref(), self.key.path()];
        files.into_iter().flatten()
    }

    fn load(&mut self) -> Result<(), certs::Error> {
        let key = self.key.path();
        let pair = self.cert.as_deref().map(|cert| Pair { cert, key });
        let suites = self.ciphers.offered(self.min_version);
        self.loaded = Some(Client::load(
            self.verify,
            self.ca.as_deref(),
            pair,
            suites.as_deref(),
        )?);
        Ok(())
    }

    fn validity(&self) -> Option<&Validity> {
        self.loaded.as_ref()?.validity.as_ref()
    }

    fn ciphers(&self) -> &Ciphers {
        &self.ciphers
    }
}

impl Sni {
    pub fn read(value: &Value) -> Result<Self> {
        let mut routes = BTreeMap::new();
        if value.is(OFF) {
            return Ok(Self(routes));
        }
        for (written, pool) in &value.table()?.entries {
            let refuse = |problem: &str| Err(pool.error(format!("{} {problem}", quote(written))));
            if pool.table().is_ok() {
                return refuse("is followed by a dot; put the whole name in quotes");
            }
            let name = written
                .strip_suffix('.')
                .unwrap_or(written)
                .to_ascii_lowercase();
            let host = name.strip_prefix("*.").unwrap_or(&name);
            if host.contains('*') {
                return refuse(
                    "has a misplaced `*`; write *.example.com, or `pool` for every other name",
                );
            }
            if !matches!(ServerName::try_from(host), Ok(ServerName::DnsName(_))) {
                return refuse(
                    "is not a name that clients send; use no port or address, and the xn-- form",
                );
            }
            if routes.insert(name, pool.text()?.to_owned()).is_some() {
                return refuse("is listed twice; keep one");
            }
        }
        if routes.is_empty() {
            return Err(value.error("is empty; write { \"example.com\" = \"POOL\" }, or \"off\""));
        }
        Ok(Self(routes))
    }
}

impl Show for Sni {
    fn show(&self) -> String {
        show_routes(&self.0)
    }
}

pub(super) fn show_routes(routes: &BTreeMap<String, String>) -> String {
    if routes.is_empty() {
        return show::string("off");
    }
    let route = |(key, pool): (&String, &String)| format!("{} = {}", key.show(), pool.show());
    let routes = Vec::from_iter(routes.iter().map(route));
    format!("{{ {} }}", routes.join(", "))
}

impl Show for Certificate {
    fn show(&self) -> String {
        self.show_inline(self.client_ca.as_ref().map_or(&["client_auth"], |_| &[]))
    }
}

impl Show for BackendTls {
    fn show(&self) -> String {
        self.show_inline(&[])
    }
}

fn check_ciphers(ciphers: &Ciphers, min_version: MinVersion, table: &Table) -> Result<()> {
    if ciphers.are_all_below(min_version) {
        let cause =
            "names only suites of TLS 1.2, which `min_version` rules out; remove one of them";
        return Err(table.error("ciphers", cause));
    }
    Ok(())
}

fn loaded<T: Credentials>(mut credentials: T, table: &Table) -> Result<T> {
    credentials
        .load()
        .map_err(|error| table.error(error.key, error.cause))?;
    Ok(credentials)
}

fn alpn(value: &Value) -> Result<Vec<String>> {
    if value.is(OFF) {
        return Ok(Vec::new());
    }
    value.list(parse::name)
}

fn server_name(value: &Value) -> Result<String> {
    match value.text()? {
        name if ServerName::try_from(name).is_ok() => Ok(name.to_owned()),
        _ => Err(value.invalid("is neither a DNS name nor an address")),
    }
}
