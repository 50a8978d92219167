//! Turns flags, variables and a file into settings and a desired state.
//!
//! All three are first read into untyped [`Value`]s that record their origin. These are merged key
//! by key, and only the value with the highest precedence is parsed.

mod defaults;
mod explain;
mod include;
pub mod kube_proxy;
pub mod lint;
mod loops;
#[cfg(test)]
mod manual_tests;
mod merge;
mod modes;
mod overlaps;
mod preflight;
mod roles;
pub mod service_defaults;
#[cfg(test)]
mod tests;
mod tls;
mod unused;
mod validate;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;

pub use self::include::Files;
use self::merge::Layers;
pub use self::merge::Overrides;
use self::service_defaults::Defaults;
use crate::keys::expand::Environment;
use crate::keys::{Error, Mistakes, Origin, Result, Section, Table, file};
use crate::schema::{Desired, Name, Settings};
use crate::text::read_bounded;

/// Everything that a configuration is loaded from, at start and again at each reload.
#[derive(Debug, Default)]
pub struct Sources {
    pub overrides: Overrides,
    pub document: Document,
}

/// Where the TOML text comes from.
#[derive(Debug, Default)]
pub enum Document {
    #[default]
    None,
    File(PathBuf),
    BuiltIn(String),
}

/// A configuration that has been loaded and validated.
#[derive(Debug)]
pub struct Config {
    pub settings: Settings,
    /// The settings that were not left to their defaults, as written.
    pub explicit: Table,
    pub desired: Desired,
    /// Where each listener's addresses were written.
    pub listen_origins: HashMap<Name, Origin>,
    /// Warnings about what is allowed but may not be meant.
    pub warnings: Vec<Error>,
    /// Warnings that are not worth repeating at a reload.
    pub startup_warnings: Vec<Error>,
    /// In a Kubernetes role, the keys of a Service without annotations.
    pub service_defaults: Option<Defaults>,
    pub file_is_empty: bool,
    /// The keys, in any table, that have a value from `${file:PATH}`.
    pub secret_keys: BTreeSet<String>,
}

impl Sources {
    pub fn path(&self) -> Option<&PathBuf> {
        match &self.document {
            Document::File(path) => Some(path),
            Document::None | Document::BuiltIn(_) => None,
        }
    }

    /// Reads the document and the files that it includes, for [`load`](Self::load).
    pub fn read(&self) -> Result<Files> {
        match &self.document {
            Document::None => Ok(Files::default()),
            Document::BuiltIn(text) => Ok(text.as_bytes().into()),
            Document::File(path) => match read_bounded(path) {
                Ok(main) => Ok(Files::follow(path, main)),
                Err(error) => Err(Error::new(
                    &self.origin(),
                    format!("cannot read the file: {error}"),
                )),
            },
        }
    }

    /// Lays the overrides over `files`, and validates the result.
    pub fn load(&self, files: &Files) -> Result<Config> {
        self.build(files, None)
    }

    /// Loads as [`load`](Self::load) does, and also lists each effective value with its origin.
    pub fn explain(&self, files: &Files) -> Result<(Config, String)> {
        let mut report = String::new();
        Ok((self.build(files, Some(&mut report))?, report))
    }

    /// Finds the admin socket for a command. It parses no other key, so that a mistake elsewhere in
    /// the file does not cut the command off from the running process.
    pub fn admin_socket(&self) -> Result<Option<PathBuf>> {
        let mut explicit = Table::default();
        let file = match self.overrides.settings.get("admin_socket") {
            Some(_) => Table::default(),
            None => {
                let (files, env) = (self.read()?, Environment::new());
                let mut table = self.parse(&files.main, &env)?.0;
                let _ = files.join(&mut table, &env);
                table
            }
        };
        for key in ["admin_socket", "kubernetes"] {
            if let Some(value) = self.overrides.settings.get(key).or(file.get(key)) {
                explicit.set(key, value.clone());
            }
        }
        roles::admin_socket_to_call(explicit)
    }

    /// Returns the origin that stands for the document as a whole.
    pub fn origin(&self) -> Origin {
        self.path().map_or(Origin::Default, |path| Origin::File {
            path: path.as_path().into(),
            line: 0,
        })
    }

    fn parse(
        &self,
        document: &[u8],
        env: &Environment,
    ) -> Result<(Table, Option<kube_proxy::ProxyConfig>)> {
        let path = self.path().map_or("(built in)".as_ref(), PathBuf::as_path);
        let (mut table, config) = match file::parse(path, document, env) {
            Err(_) if kube_proxy::is_proxy_config(document) => {
                let config = kube_proxy::read(path, document)?;
                (config.settings.clone(), Some(config))
            }
            table => (table?, None),
        };
        table.origin = self.origin();
        Ok((table, config))
    }

    fn build(&self, files: &Files, report: Option<&mut String>) -> Result<Config> {
        crate::certs::forget_system_trust();
        let env = Environment::new();
        let mut mistakes = Mistakes::default();
        let (mut file, kube_proxy) = self.parse(&files.main, &env)?;
        let is_whole = mistakes.note(files.join(&mut file, &env)).is_some();
        let file_is_empty = file.entries.is_empty() && kube_proxy.is_none();
        kube_proxy::refuse_unless_replacing(&file, &self.overrides, kube_proxy.is_some())?;
        let mut layers = Layers::new(file, is_whole, &self.overrides, &mut mistakes);
        let mut warnings = Vec::new();
        let settings = mistakes.note(roles::settings(&layers.settings));
        let mut startup_warnings =
            kube_proxy::startup_warnings(&layers.settings, &self.overrides, kube_proxy.as_ref());
        startup_warnings.extend(self.overrides.repeated_flags.iter().cloned());
        lint::of_settings(&layers.settings, &mut |warning| warnings.push(warning));
        // If the settings have a mistake, their defaults do to find those of the listeners.
        let assumed = settings
            .clone()
            .map_or_else(|| Settings::parse(&Table::default()), Ok)?;
        let desired = mistakes.note(validate::build(&mut layers, &assumed, &mut warnings));
        if let Some(settings) = settings.as_ref().filter(|_| report.is_some()) {
            mistakes.note(preflight::check_logs(settings, &layers.settings));
        }
        let (settings, desired) = mistakes.or(settings.zip(desired))?;
        let service_defaults = settings.kubernetes.map(|_| Defaults::new(&self.overrides));
        let service_defaults = service_defaults.transpose()?;
        if let Some(defaults) = &service_defaults {
            warnings.extend(defaults.unused_flags(&settings));
        }
        let has_file = self.path().is_some();
        let warn = &mut |warning| warnings.push(warning);
        unused::settings(&settings, &layers.settings, &desired, has_file, warn);
        if let Some(report) = report {
            settings.explain(&layers.settings, &[], report);
            explain::explain(&desired, &layers, report);
        }
        let origin = |name: &Name| {
            let origin = layers.listeners[&**name].origin_of("listen");
            (name.clone(), origin.clone())
        };
        let listen_origins = desired.listeners.keys().map(origin).collect();
        let tables = layers.listeners.values().chain(layers.pools.values());
        let entries = tables.chain([&layers.settings]).flat_map(|it| &it.entries);
        let secret = entries.filter(|(_, value)| value.would_show_secret());
        let secret_keys = secret.map(|(key, _)| key.to_ascii_lowercase()).collect();
        Ok(Config {
            secret_keys,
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
