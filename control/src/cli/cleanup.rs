//! `ringway cleanup`: removes the host state that killed processes have left.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::Path;

use ringway_host::lock::{self, OffloadLock, Running};
use ringway_host::{Capability, Instance, TaggedObjects, tc_programs};

use crate::error::CommandError;
use crate::log::print_warning;
use crate::modes::offload::leftovers;

/// Removes the state of one instance, or of all that are not running. Returns what to print.
pub(crate) fn cleanup(
    only: Option<&Instance>,
    offload_pins: &Path,
) -> Result<String, CommandError> {
    let needs = |error| CommandError::Runtime(format!("cleanup {error}"));
    Capability::NetAdmin.require().map_err(needs)?;
    // Running instances are listed last, so that one that starts meanwhile counts as running.
    let mut found = TaggedObjects::find()?;
    let offloads = leftovers::find(offload_pins)?;
    let backends = tc_programs::backend_instances()?;
    let running = Running::find()?;
    let is_running = |instance: &Instance| {
        let mut own = offloads.iter().filter(|it| it.instance == *instance);
        running.contains(instance) || own.any(|it| it.is_running)
    };
    if let Some(instance) = only.filter(|instance| is_running(instance)) {
        let refusal = format!("instance \"{instance}\" is running; stop it first");
        return Err(CommandError::Runtime(refusal));
    }
    let mut owners = BTreeSet::from_iter(found.instances().into_iter().cloned());
    owners.extend(offloads.iter().map(|it| it.instance.clone()));
    owners.extend(backends.iter().cloned());
    found.exclude_running(&running);
    if let Some(instance) = only {
        if !owners.contains(instance) {
            let names: Vec<String> = owners.iter().map(Instance::to_string).collect();
            // This is no error by itself, since an instance that has exited leaves nothing.
            let hint = match &names[..] {
                [] => String::new(),
                names => format!("; these have some: {}", names.join(", ")),
            };
            print_warning(&format!(
                "instance \"{instance}\" has no table or device{hint}"
            ));
        }
        found.keep_only(instance);
    }
    // Holding their locks keeps these instances from starting during the removal.
    let lock = |instance| lock::acquire(instance).map(|held| (held, lock::bind_legacy(instance)));
    let locks = found.instances().into_iter().map(lock);
    let _locks = locks.collect::<Result<Vec<_>, _>>()?;

    let mut report = String::new();
    for line in found.describe() {
        let _ = writeln!(report, "removed {line}");
    }
    found.remove()?;
    for offload in &offloads {
        let instance = &offload.instance;
        if only.is_none_or(|only| only == instance) && !is_running(instance) {
            let _lock = OffloadLock::acquire(instance)?;
            leftovers::remove(instance, offload_pins)?;
            let _ = writeln!(
                report,
                "removed the offload programs of instance \"{instance}\""
            );
        }
    }
    for instance in &backends {
        if only.is_none_or(|only| only == instance) && !is_running(instance) {
            tc_programs::detach(instance)?;
            let _ = writeln!(
                report,
                "removed the backend programs of instance \"{instance}\""
            );
        }
    }
    let live = owners.iter().filter(|owner| is_running(owner));
    for instance in live.filter(|_| only.is_none()) {
        let _ = writeln!(report, "left instance \"{instance}\" alone: it is running");
    }
    if report.is_empty() {
        report.push_str("nothing to remove\n");
    }
    Ok(report)
}
