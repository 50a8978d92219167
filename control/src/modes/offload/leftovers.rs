//! The programs and maps that are on the host, for `ringway cleanup` and `ringway doctor`.

use std::collections::BTreeSet;
use std::path::Path;

use ringway_host::lock::OffloadLock;
use ringway_host::{Instance, tc_programs};
use ringway_offload::Pins;

use crate::error::CommandError;

/// An instance that has programs or maps.
pub(crate) struct Found {
    pub(crate) instance: Instance,
    pub(crate) is_running: bool,
}

/// Lists the instances that have programs, or maps under `root`.
pub(crate) fn find(root: &Path) -> Result<Vec<Found>, CommandError> {
    let pinned = Pins::instances(root);
    let pinned = BTreeSet::from_iter(pinned.iter().filter_map(|name| Instance::new(name)));
    let describe = |instance| {
        Ok(Found {
            is_running: OffloadLock::is_held(&instance)?,
            instance,
        })
    };
    let instances = &tc_programs::instances()? | &pinned;
    instances.into_iter().map(describe).collect()
}

/// Removes an instance's programs, and its maps under `root`. No other process may have them.
pub(crate) fn remove(instance: &Instance, root: &Path) -> Result<(), CommandError> {
    tc_programs::detach(instance)?;
    let removed = Pins::remove(root, &instance.to_string());
    removed.map_err(|error| CommandError::Runtime(error.to_string()))
}
