//! Sets up what a configuration needs on the host before it is served, in a way that a refused
//! reload can roll back.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;

use ringway_config::load::Config;
use ringway_config::schema::{Listener, Mode, Name};
use ringway_host::{Capability, Error, sysctl};

use super::{Modes, direct, notrack};
use crate::error::CommandError;
use crate::fds::InheritedFds;

const BE_LIBERAL: &str = "net/netfilter/nf_conntrack_tcp_be_liberal";

/// What [`Modes::prepare`] has added. It must be committed or rolled back.
#[derive(Default)]
pub(crate) struct Preparation {
    added_transparent: bool,
    added_direct: bool,
    direct: Option<direct::Pending>,
    set_be_liberal: bool,
}

impl Modes {
    /// Finds what would stop [`prepare`](Self::prepare), without changing the host. Returns whether
    /// `config` needs something that the host does not have yet.
    pub(crate) fn check(&self, config: &Config) -> Result<bool, CommandError> {
        let mut is_new = false;
        if let Some((name, _)) = in_mode(config, Mode::Transparent).next() {
            let refuse = |error| mode_error(config, name, error);
            Capability::NetAdmin.require().map_err(refuse)?;
            is_new |= !self.was_transparent();
        }
        for (name, spec) in in_mode(config, Mode::DirectReturn) {
            if let Some(conflict) = direct::host_conflict(spec) {
                return Err(mode_error(config, name, conflict));
            }
            let refuse = |error| mode_error(config, name, error);
            Capability::NetAdmin.require().map_err(refuse)?;
            Capability::NetRaw.require().map_err(refuse)?;
            is_new |= self.direct.running().is_none();
        }
        Ok(is_new || lacks_be_liberal(config))
    }

    /// Puts in place what must be there before `config` is served. `added` records it, also when
    /// a later step fails.
    pub(crate) async fn prepare(
        &self,
        config: &Config,
        inherited_fds: &InheritedFds,
        added: &mut Preparation,
    ) -> Result<(), CommandError> {
        let setting_error = |key, error: Error| {
            CommandError::Runtime(config.explicit.error(key, error.to_string()).to_string())
        };
        if let Some(feature) = &self.notrack {
            feature.edit(|state| notrack::declare(state, self.marks));
            let applied = feature.applied().await;
            applied.map_err(|error| setting_error("notrack", error))?;
        }
        if let Some((name, _)) = in_mode(config, Mode::Transparent).next() {
            added.added_transparent = !self.was_transparent();
            self.allow_transparency();
            let applied = self.transparent.applied().await;
            applied.map_err(|error| mode_error(config, name, error))?;
        }
        if let Some((name, _)) = in_mode(config, Mode::DirectReturn).next()
            && self.direct.running().is_none()
        {
            added.added_direct = true;
            let pending = self.direct.prepare(inherited_fds).await;
            added.direct = Some(pending.map_err(|error| mode_error(config, name, error))?);
        }
        if lacks_be_liberal(config) {
            set_be_liberal("1")
                .map_err(|error| setting_error("conntrack_tcp_be_liberal", error))?;
            added.set_be_liberal = true;
        }
        Ok(())
    }

    /// Keeps what was added until we exit, since connections outlive their listeners.
    pub(crate) fn commit(&self, added: Preparation) {
        if let Some(pending) = added.direct {
            self.direct.start(pending);
        }
    }

    /// Removes what was added, and waits until it is gone.
    pub(crate) async fn roll_back(&self, added: Preparation) {
        if added.set_be_liberal {
            let _ = set_be_liberal("0");
        }
        if added.added_direct {
            self.direct.abandon(added.direct).await;
        }
        if added.added_transparent {
            self.was_transparent.store(false, Relaxed);
            self.transparent.remove();
        }
        if added.added_direct || added.added_transparent {
            self.host_state.caught_up().await;
        }
    }
}

fn in_mode(config: &Config, mode: Mode) -> impl Iterator<Item = (&Name, &Listener)> {
    let listeners = config.desired.listeners.iter();
    listeners.filter_map(move |(name, spec)| (spec.mode == mode).then_some((name, &**spec)))
}

fn lacks_be_liberal(config: &Config) -> bool {
    config.settings.conntrack_tcp_be_liberal && sysctl::read(BE_LIBERAL) != Some(1)
}

fn set_be_liberal(value: &str) -> Result<(), Error> {
    Capability::NetAdmin.require()?;
    fs::write(format!("/proc/sys/{BE_LIBERAL}"), value).map_err(|error| {
        let action =
            format!("write /proc/sys/{BE_LIBERAL} (it must be writable, and nf_conntrack loaded)");
        Error::system(action, error)
    })
}

/// Returns an error that points at the listener's `mode` key.
fn mode_error(config: &Config, listener: &str, cause: impl ToString) -> CommandError {
    let error =
        ringway_config::keys::Error::new(&config.listen_origins[listener], cause.to_string());
    let error = error.within("mode").within(listener).within("listener");
    CommandError::Runtime(error.to_string())
}
