//! Turns flags, variables and a file into settings and a desired state.
//!
//! All three are first read into untyped [`Value`]s that remember their origin. These are laid over
//! one another key by key, and only the winners are given a type.

mod address_pool;
mod cluster;
pub(crate) mod doubts;
mod error;
mod expand;
mod file;
pub(crate) mod keys;
pub(crate) mod kube_proxy;
mod layers;
mod loops;
#[cfg(test)]
mod manual;
mod modes;
mod nesting;
mod owners;
pub(crate) mod parse;
mod rehearsal;
mod report;
mod routes;
mod scoped_ip;
mod settings;
pub(crate) mod show;
mod syntax;
#[cfg(test)]
mod tests;
mod text;
mod tls;
mod unused;
mod value;

use std::collections::HashMap;
use std::path::PathBuf;

pub(crate) use self::address_pool::AddressPool;
pub(crate) use self::error::{Error, Origin, Result, quote, suggest};
pub(crate) use self::file::parse_argument;
use self::keys::Section;
use self::layers::Layers;
pub(crate) use self::layers::Overrides;
pub(crate) use self::scoped_ip::ScopedIp;
pub(crate) use self::settings::{AfterTakeover, Bind, Hosts, Settings};
pub(crate) use self::text::{decode, read_bounded};
pub(crate) use self::value::{Data, Table, Value};
use crate::desired::{Desired, Name};
use crate::kubernetes::annotations::Defaults;

/// Everything that a configuration is loaded from, at start and again at each reload.
#[derive(Debug, Default)]
pub(crate) struct Sources {
    pub(crate) overrides: Overrides,
    pub(crate) document: Document,
}

#[derive(Debug, Default)]
pub(crate) enum Document {
    #[default]
    None,
    File(PathBuf),
    BuiltIn(String),
}

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) settings: Settings,
    /// The settings that were not left to their defaults, as written.
    pub(crate) explicit: Table,
    pub(crate) desired: Desired,
    /// Where each listener's addresses were written.
    pub(crate) listen_origins: HashMap<Name, Origin>,
    /// What is allowed but may not be meant.
    pub(crate) warnings: Vec<Error>,
    /// Like warnings, but not worth repeating at a reload.
    pub(crate) startup_warnings: Vec<Error>,
    /// In a Kubernetes role, the keys of a Service without annotations.
    pub(crate) service_defaults: Option<Defaults>,
    pub(crate) file_is_empty: bool,
}

impl Sources {
    pub(crate) fn path(&self) -> Option<&PathBuf> {
        match &self.document {
            Document::File(path) => Some(path),
            Document::None | Document::BuiltIn(_) => None,
        }
    }

    /// The bytes of the document, for [`load`](Self::load).
    pub(crate) fn read(&self) -> Result<Vec<u8>> {
        match &self.document {
            Document::None => Ok(Vec::new()),
            Document::BuiltIn(text) => Ok(text.clone().into()),
            Document::File(path) => read_bounded(path).map_err(|error| {
                Error::new(&self.origin(), format!("cannot read the file: {error}"))
            }),
        }
    }

    pub(crate) fn load(&self, document: &[u8]) -> Result<Config> {
        self.build(document, None)
    }

    /// Also lists each effective value with its origin.
    pub(crate) fn explain(&self, document: &[u8]) -> Result<(Config, String)> {
        let mut report = String::new();
        Ok((self.build(document, Some(&mut report))?, report))
    }

    /// Reads no more than it must, so that a mistake elsewhere does not cut a command off from the
    /// process that it wants to tell about it.
    pub(crate) fn admin_socket(&self) -> Result<Option<PathBuf>> {
        let mut explicit = Table::default();
        let file = match self.overrides.settings.get("admin_socket") {
            Some(_) => Table::default(),
            None => self.parse(&self.read()?)?.0,
        };
        for key in ["admin_socket", "kubernetes"] {
            if let Some(value) = self.overrides.settings.get(key).or(file.get(key)) {
                explicit.set(key, value.clone());
            }
        }
        cluster::admin_socket_to_call(explicit)
    }

    /// The document as a whole.
    pub(crate) fn origin(&self) -> Origin {
        self.path().map_or(Origin::Default, |path| Origin::File {
            path: path.as_path().into(),
            line: 0,
        })
    }

    fn parse(&self, document: &[u8]) -> Result<(Table, Option<kube_proxy::Reading>)> {
        let path = self.path().map_or("(built in)".as_ref(), PathBuf::as_path);
        let (mut table, reading) = match file::parse(path, document, &|name| std::env::var(name)) {
            Err(_) if kube_proxy::is_meant(document) => {
                let reading = kube_proxy::read(path, document)?;
                (reading.settings.clone(), Some(reading))
            }
            table => (table?, None),
        };
        table.origin = self.origin();
        Ok((table, reading))
    }

    fn build(&self, document: &[u8], report: Option<&mut String>) -> Result<Config> {
        crate::tls::forget_system_trust();
        let (file, kube_proxy) = self.parse(document)?;
        let file_is_empty = file.entries.is_empty() && kube_proxy.is_none();
        kube_proxy::refuse_unless_replacing(&file, &self.overrides, kube_proxy.is_some())?;
        let layers = Layers::new(file, &self.overrides)?;
        let mut warnings = Vec::new();
        let settings = cluster::settings(&layers.settings)?;
        let mut startup_warnings =
            kube_proxy::startup_warnings(&layers.settings, &self.overrides, kube_proxy.as_ref());
        startup_warnings.extend(self.overrides.repeated_flags.iter().cloned());
        doubts::of_settings(&layers.settings, &mut |warning| warnings.push(warning));
        let desired = routes::build(&layers, &settings, &mut warnings)?;
        let service_defaults = settings.kubernetes.map(|_| Defaults::new(&self.overrides));
        let service_defaults = service_defaults.transpose()?;
        warnings.extend(service_defaults.iter().flat_map(Defaults::unused_flags));
        let has_file = self.path().is_some();
        warnings.extend(unused::settings(
            &settings,
            &layers.settings,
            &desired,
            has_file,
        ));
        if let Some(report) = report {
            settings.explain(&layers.settings, &[], report);
            report::explain(&desired, &layers, report);
        }
        let origin = |name: &Name| {
            (
                name.clone(),
                layers.listeners[&**name].origin_of("listen").clone(),
            )
        };
        let listen_origins = desired.listeners.keys().map(origin).collect();
        Ok(Config {
            settings,
            explicit: layers.settings,
            desired,
            listen_origins,
            warnings,
            startup_warnings,
            service_defaults,
            file_is_empty,
        })
    }
}
