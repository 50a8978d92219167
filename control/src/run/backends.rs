//! `ringway drain`, `ringway resume` and `ringway weight` for a backend.

use ringway_lb::{Balance, Pool};
use tracing::info;

use super::Process;
use crate::error::CommandError;
use crate::protocol::admin::CommandResult;
use crate::reconcile::Override;

impl Process {
    /// Returns once the workers follow the change, and the state file has it.
    pub(super) async fn set_backends(
        &self,
        pool: &str,
        backend: &str,
        value: Override,
    ) -> Result<CommandResult, CommandError> {
        let names = self
            .reconciler
            .borrow_mut()
            .set_backends(pool, backend, value);
        let names = names.map_err(|error| CommandError::Usage(error.to_string()))?;
        let names = names.join(", ");
        let saved = self.state.state_file.save().await;
        self.settle().await?;
        let mut result = CommandResult::new(match value {
            Override::Drained(true) => format!("draining {names} in pool {pool}"),
            Override::Drained(false) => format!("resumed {names} in pool {pool}"),
            Override::Weight(Some(weight)) => {
                format!("set weight {weight} for {names} in pool {pool}")
            }
            Override::Weight(None) => format!("reset the weight of {names} in pool {pool}"),
        });
        info!("{}", result.message);
        let unsaved =
            |cause| format!("the change is in force, but a restart would undo it: {cause}");
        result.warnings.extend(saved.err().map(unsaved));
        let is_first = |it: &Pool| matches!(it.settings().balance, Balance::First { .. });
        if matches!(value, Override::Weight(Some(2..)))
            && self.reconciler.borrow().pool(pool).is_some_and(is_first)
        {
            let cause =
                "a weight above 1 has no effect with balance = \"first\", which goes by the order";
            result.warnings.push(cause.to_owned());
        }
        Ok(result)
    }
}
