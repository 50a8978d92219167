//! The keys `first_bytes` and `starttls`.

use std::collections::BTreeMap;

use crate::keys::parse::{OFF, keywords};
use crate::keys::show::Show;
use crate::keys::{Result, Value};
use crate::text::quote;

use super::tls::show_routes;

/// The most entries, and the longest one. Each client is compared with all of them.
const MAX_ENTRIES: usize = 256;
const MAX_LEN: usize = 256;

/// The pool for each start of a stream.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FirstBytes(pub BTreeMap<String, String>);

/// The protocol in which a client asks for TLS before it sends its hello.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum StartTls {
    Postgresql,
}

keywords!(StartTls { "postgresql" => StartTls::Postgresql });

impl FirstBytes {
    pub fn read(value: &Value) -> Result<Self> {
        let mut routes = BTreeMap::new();
        if value.is(OFF) {
            return Ok(Self(routes));
        }
        for (bytes, pool) in &value.table()?.entries {
            let refuse = |problem: &str| Err(pool.error(format!("{} {problem}", quote(bytes))));
            if pool.table().is_ok() {
                return refuse("is followed by a dot; put the whole text in quotes");
            }
            if let Some(problem) = Self::problem_with(bytes) {
                return refuse(&problem);
            }
            if routes
                .insert(bytes.clone(), pool.text()?.to_owned())
                .is_some()
            {
                return refuse("is listed twice; keep one");
            }
        }
        match routes.len() {
            0 => Err(value.error("is empty; write { \"SSH-\" = \"POOL\" }, or \"off\"")),
            1..=MAX_ENTRIES => Ok(Self(routes)),
            _ => Err(value.error(format!(
                "has over {MAX_ENTRIES} entries; merge some into a shorter one"
            ))),
        }
    }

    /// Says why `bytes` cannot be an entry, if it cannot.
    pub fn problem_with(bytes: &str) -> Option<String> {
        match bytes.as_bytes() {
            [22] | [22, 3, ..] => Some("is how TLS begins; route that with `sni` or `pool`".into()),
            long if long.len() > MAX_LEN => Some(format!("is over {MAX_LEN} bytes; shorten it")),
            _ => None,
        }
    }
}

impl Show for FirstBytes {
    fn show(&self) -> String {
        show_routes(&self.0)
    }
}
