//! The keys of a pool's agent.

use std::time::Duration;

use super::check::interval;
use crate::keys::parse::{self, Auto, or_auto};
use crate::keys::section::keys;
use crate::keys::show::Show;
use crate::keys::{Result, ScopedIp, Secret, Section, Table, Value};

keys! {
    struct Agent {
        /// The agent's TCP port.
        port: u16 => parse::port,
        /// The agent's address, if not the backend's own.
        address: Auto<ScopedIp> = "auto" => or_auto(parse::ip),
        /// The time from one question to the next.
        interval: Duration = "2s" => interval,
        /// The time for the connection and the answer.
        timeout: Duration = "1s" => parse::timeout,
        /// Text to send first.
        send: Secret = "" => parse::secret,
    }
}

impl Agent {
    /// Reads a table, or a bare port.
    pub(super) fn read(value: &Value) -> Result<Self> {
        if value.text().is_err() {
            return Self::parse(value.table()?);
        }
        Self::parse(&Table {
            entries: vec![("port".into(), value.clone())],
            origin: value.origin.clone(),
        })
    }
}

impl Show for Agent {
    fn show(&self) -> String {
        self.show_inline(&[])
    }
}
