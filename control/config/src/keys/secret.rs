//! Text that is never printed.

use std::fmt;
use std::sync::Arc;

use crate::text::HIDDEN;

/// A password, or text that may hold one.
#[derive(Clone, Default, Hash, PartialEq)]
pub struct Secret(Arc<str>);

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(HIDDEN)
    }
}
