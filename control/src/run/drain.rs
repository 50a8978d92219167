//! `ringway drain` and `ringway resume`, for a backend or for the whole process.

use tracing::info;

use super::Process;
use crate::error::CommandError;
use crate::protocol::admin::CommandResult;

impl Process {
    pub(super) async fn drain(
        &self,
        backend: Option<(String, String)>,
        drained: bool,
    ) -> Result<CommandResult, CommandError> {
        let message = match backend {
            Some((pool, backend)) => {
                let names = self.reconciler.borrow_mut().drain(&pool, &backend, drained);
                let names = names.map_err(|error| CommandError::Usage(error.to_string()))?;
                let names = names.join(", ");
                self.settle().await?;
                format!(
                    "{} {names} in pool {pool}",
                    if drained { "draining" } else { "resumed" }
                )
            }
            None if self.state.lifecycle.now().is_stopping => return Err(stopping()),
            None => {
                self.state.lifecycle.set_drained(drained);
                let message = if drained {
                    "draining: /healthz fails, and traffic is still served"
                } else {
                    "resumed"
                };
                message.to_owned()
            }
        };
        info!("{message}");
        Ok(CommandResult {
            message,
            warnings: Vec::new(),
        })
    }
}

pub(super) fn stopping() -> CommandError {
    CommandError::Runtime("the process is shutting down".to_owned())
}
