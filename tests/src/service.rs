//! The configuration that most tests need: one listener and its pool.

use std::fmt::{self, Display};

use crate::{FRONT, FRONT6};

/// A listener and a pool, both named `main`, on [`FRONT`] and [`FRONT6`]. It displays as TOML.
#[derive(Clone)]
pub struct Service {
    name: String,
    schemes: &'static [&'static str],
    addresses: Vec<String>,
    backends: Vec<String>,
    listener_keys: String,
    pool_keys: String,
}

impl Service {
    /// Makes a TCP service. Each backend is an address, a name, or an inline table.
    pub fn tcp(backends: impl IntoIterator<Item: Display>) -> Self {
        Self::new(&["tcp"], backends)
    }

    pub fn udp(backends: impl IntoIterator<Item: Display>) -> Self {
        Self::new(&["udp"], backends)
    }

    pub fn tcp_and_udp(backends: impl IntoIterator<Item: Display>) -> Self {
        Self::new(&["tcp", "udp"], backends)
    }

    fn new(schemes: &'static [&str], backends: impl IntoIterator<Item: Display>) -> Self {
        let addresses = vec![FRONT.to_string(), FRONT6.to_string()];
        let (listener_keys, pool_keys) = Default::default();
        Self {
            name: "main".into(),
            schemes,
            addresses,
            backends: vec![],
            listener_keys,
            pool_keys,
        }
        .to(backends)
    }

    pub fn named(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    /// Listens on this address alone.
    pub fn on(mut self, address: impl Display) -> Self {
        self.addresses = vec![address.to_string()];
        self
    }

    /// Replaces the backends.
    pub fn to(mut self, backends: impl IntoIterator<Item: Display>) -> Self {
        let quote = |text: String| {
            if text.starts_with('{') {
                text
            } else {
                format!("'{text}'")
            }
        };
        self.backends = backends
            .into_iter()
            .map(|backend| quote(backend.to_string()))
            .collect();
        self
    }

    /// Adds a line to the listener's table.
    pub fn listener(mut self, line: &str) -> Self {
        self.listener_keys += &format!("{line}\n");
        self
    }

    /// Adds a health check with these keys, quick enough for a test.
    pub fn checked(self, keys: &str) -> Self {
        self.pool(&format!(
            "health = {{ interval = '100ms', rise = 1, fall = 2, {keys} }}"
        ))
    }

    /// Adds a line to the pool's table.
    pub fn pool(mut self, line: &str) -> Self {
        self.pool_keys += &format!("{line}\n");
        self
    }
}

impl Display for Service {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            name,
            schemes,
            addresses,
            backends,
            listener_keys,
            pool_keys,
        } = self;
        let urls = |scheme| {
            addresses
                .iter()
                .map(move |address| format!("{scheme}://{address}"))
        };
        let listen: Vec<_> = schemes.iter().flat_map(urls).collect();
        writeln!(
            out,
            "[listener.{name:?}]\nlisten = {listen:?}\npool = {name:?}\n{listener_keys}"
        )?;
        writeln!(
            out,
            "[pool.{name:?}]\nbackends = [{}]\n{pool_keys}",
            backends.join(", ")
        )
    }
}
