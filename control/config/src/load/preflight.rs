//! Finds what would stop `ringway run` at start, as far as `check` can tell without opening
//! anything.

use std::path::Path;

use ringway_host::process::LocalAddresses;
use ringway_lb::{Host, Protocol};

use super::Config;
use crate::keys::{Error, Mistakes, Result, Table};
use crate::schema::{Bind, Hosts, Listen, LogDestination, Settings};
use crate::text::quote;

impl Config {
    /// Checks the HTTP servers' addresses. Returns the warnings.
    pub fn preflight(&self) -> Result<Vec<Error>> {
        let mut warnings = Vec::new();
        for (key, binds) in [
            ("healthz_bind_address", &self.settings.healthz_bind_address),
            ("metrics_bind_address", &self.settings.metrics_bind_address),
        ] {
            let Some(conflict) = binds.iter().find_map(|&bind| self.conflict(bind)) else {
                continue;
            };
            if self.explicit.has(key) {
                return Err(self.explicit.error(key, format!("{conflict}; change one")));
            }
            let cause = format!("{conflict}, and will not be served; choose another address");
            warnings.push(self.explicit.error(key, cause));
        }
        Ok(warnings)
    }

    /// Returns the socket where `--takeover` looks for the running process.
    pub fn takeover_socket(&self) -> Result<&Path> {
        let cause = "is off, and --takeover needs it; name the running process's socket";
        let socket = self.settings.admin_socket.as_deref();
        socket.ok_or_else(|| self.explicit.error("admin_socket", cause))
    }

    /// Describes the listener that has `bind`'s address, if there is one.
    fn conflict(&self, bind: Bind) -> Option<String> {
        let hosts: Vec<Host> = match bind.hosts {
            Hosts::Any => vec![Host::Any],
            Hosts::One(ip) => vec![ip.into()],
            Hosts::Within(network) => LocalAddresses::now()
                .within(network)
                .map(Host::Ip)
                .collect(),
        };
        let conflicts = |listen: &Listen| {
            listen.protocol == Protocol::Tcp
                && listen.ports.contains(&bind.port)
                && hosts
                    .iter()
                    .any(|&host| host.covers(listen.host) || listen.host.covers(host))
        };
        let mut listeners = self.desired.listeners.iter();
        let (name, _) = listeners.find(|(_, listener)| listener.sockets().iter().any(conflicts))?;
        let origin = &self.listen_origins[name];
        Some(format!(
            "{bind} is taken by listener {} ({origin})",
            quote(name)
        ))
    }
}

/// Checks that each log file has a folder to be created in.
pub(super) fn check_logs(settings: &Settings, explicit: &Table) -> Result<()> {
    // A permission error is ignored, since `ringway run` may be started by another user.
    let is_missing = |folder: &&Path| match folder.metadata() {
        Ok(found) => !found.is_dir(),
        Err(error) => error.kind() != std::io::ErrorKind::PermissionDenied,
    };
    let mut mistakes = Mistakes::default();
    for (key, destination) in settings.logs() {
        let LogDestination::File(path) = destination else {
            continue;
        };
        let folder = path.parent().filter(|folder| *folder != Path::new(""));
        let cause = match folder.filter(is_missing) {
            Some(folder) if folder.to_string_lossy().contains(':') => {
                "is read as a file's path; write syslog:///dev/log or syslog://HOST:PORT".to_owned()
            }
            Some(folder) => format!("there is no folder {}; create it", folder.display()),
            None if path.is_dir() => format!("{} is a folder; name a file in it", path.display()),
            None => continue,
        };
        mistakes.add(explicit.error(key, cause));
    }
    mistakes.finish()
}
