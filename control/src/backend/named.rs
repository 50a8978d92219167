//! The addresses that `--peers` names, with its DNS names kept resolved.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use ringway_config::schema::Target;
use tokio::runtime::Handle;
use tracing::warn;

use crate::dns::{Outcome, Query, Resolver};
use crate::task::Task;

pub(super) struct NamedPeers {
    fixed: BTreeSet<IpAddr>,
    names: Vec<Name>,
}

struct Name {
    /// The last good answer, or `None` until the first look-up has ended.
    addresses: Arc<Mutex<Option<Vec<IpAddr>>>>,
    _task: Task,
}

impl NamedPeers {
    pub(super) fn follow(targets: &[Target]) -> Self {
        let mut resolver = Resolver::new(Handle::current());
        let names = targets.iter().filter_map(|target| match target {
            Target::Name(name, _) => Some(Name::follow(name, &mut resolver)),
            _ => None,
        });
        let fixed = targets.iter().filter_map(Target::socket_address);
        Self {
            fixed: fixed.map(|address| address.ip().to_canonical()).collect(),
            names: names.collect(),
        }
    }

    pub(super) fn addresses(&self) -> BTreeSet<IpAddr> {
        let mut all = self.fixed.clone();
        for name in &self.names {
            all.extend(name.addresses.lock().iter().flatten());
        }
        all
    }

    /// Whether some first look-up is still under way.
    pub(super) fn is_pending(&self) -> bool {
        let mut names = self.names.iter();
        names.any(|name| name.addresses.lock().is_none())
    }
}

impl Name {
    fn follow(name: &str, resolver: &mut Resolver) -> Self {
        let addresses = Arc::<Mutex<Option<Vec<IpAddr>>>>::default();
        let (shared, name) = (addresses.clone(), Arc::<str>::from(name));
        let query = Query::Host(name.clone());
        let changed = move |outcome: Outcome| match outcome {
            Ok(records) => *shared.lock() = Some(records.iter().map(|it| it.ip).collect()),
            Err(cause) => {
                warn!(name = &*name, "cannot resolve a peer's name: {cause}");
                shared.lock().get_or_insert_default();
            }
        };
        Self {
            addresses,
            _task: resolver.follow(query, changed),
        }
    }
}
