//! `ringway drain` and `ringway resume` for the whole process.

use tracing::info;

use super::Process;
use crate::error::CommandError;
use crate::protocol::admin::CommandResult;

impl Process {
    pub(super) fn drain(&self, drained: bool) -> Result<CommandResult, CommandError> {
        if self.state.lifecycle.now().is_stopping {
            return Err(stopping());
        }
        self.state.lifecycle.set_drained(drained);
        let message = if drained {
            "draining: /healthz fails, and traffic is still served"
        } else {
            "resumed"
        };
        info!("{message}");
        Ok(CommandResult::new(message))
    }
}

pub(super) fn stopping() -> CommandError {
    CommandError::Runtime("the process is shutting down".to_owned())
}
