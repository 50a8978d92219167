//! `ringway cleanup`: removes the host state that killed processes have left.

use std::fmt::Write;

use ringway_host::lock::{self, Running};
use ringway_host::{Capability, Instance, TaggedObjects};

use crate::error::CommandError;
use crate::log::print_warning;

/// Removes the state of one instance, or of all that are not running. Returns what to print.
pub(crate) fn cleanup(only: Option<&Instance>) -> Result<String, CommandError> {
    let needs = |error| CommandError::Runtime(format!("cleanup {error}"));
    Capability::NetAdmin.require().map_err(needs)?;
    // Running instances are listed last, so that one that starts meanwhile counts as running.
    let mut found = TaggedObjects::find()?;
    let running = Running::find()?;
    if let Some(instance) = only.filter(|instance| running.contains(instance)) {
        let refusal = format!("instance \"{instance}\" is running; stop it first");
        return Err(CommandError::Runtime(refusal));
    }
    let owners: Vec<Instance> = found.instances().into_iter().cloned().collect();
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
    let live = owners.iter().filter(|owner| running.contains(owner));
    for instance in live.filter(|_| only.is_none()) {
        let _ = writeln!(report, "left instance \"{instance}\" alone: it is running");
    }
    if report.is_empty() {
        report.push_str("nothing to remove\n");
    }
    Ok(report)
}
