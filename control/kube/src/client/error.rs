//! Why a request to the API server has failed.

use std::error::Error;

use hyper::StatusCode;
use serde::Deserialize;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("{message} (HTTP {code})")]
    Refused { code: u16, message: String },
    #[error("{0}")]
    Unreachable(String),
    #[error("{0}")]
    Credentials(String),
    #[error("it does not answer")]
    Timeout,
    #[error("it sent an object of over {0} bytes")]
    ObjectTooLarge(u64),
    #[error("the answer cannot be read: {0}")]
    InvalidJson(#[from] serde_json::Error),
}

/// The `Status` object with which the API server explains a refusal.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Status {
    pub(super) code: u16,
    message: String,
}

impl ApiError {
    pub(crate) fn is(&self, status: StatusCode) -> bool {
        matches!(self, Self::Refused { code, .. } if *code == status.as_u16())
    }

    pub(crate) fn unreachable(error: &dyn Error) -> Self {
        Self::Unreachable(error_chain(error))
    }
}

impl From<Status> for ApiError {
    fn from(Status { code, mut message }: Status) -> Self {
        const MAX_BYTES: usize = 500;
        message.truncate(message.floor_char_boundary(MAX_BYTES));
        Self::Refused { code, message }
    }
}

/// Formats an error and its sources, without repeats. Each is cut to its first line, because a YAML
/// error goes on to quote the file, which may hold a token.
pub(super) fn error_chain(error: &dyn Error) -> String {
    let mut text = String::new();
    let mut next = Some(error);
    while let Some(error) = next {
        let message = error.to_string();
        let line = message.lines().next().unwrap_or_default();
        if !text.contains(line) {
            text += if text.is_empty() { "" } else { ": " };
            text += line;
        }
        next = error.source();
    }
    text
}
