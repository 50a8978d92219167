//! Why a command failed.

/// Why a command failed, which decides the exit status.
#[derive(Debug, thiserror::Error, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum CommandError {
    #[error("{0}")]
    #[serde(rename = "running")]
    Runtime(String),
    /// Bad usage or configuration. Each mistake has a line.
    #[error("{0}")]
    Usage(String),
}

impl From<ringway_config::keys::Error> for CommandError {
    fn from(error: ringway_config::keys::Error) -> Self {
        Self::Usage(error.lines().join("\n"))
    }
}

impl From<ringway_host::Error> for CommandError {
    fn from(error: ringway_host::Error) -> Self {
        Self::Runtime(error.to_string())
    }
}
