//! A boolean that threads share.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    pub(super) fn get(&self) -> bool {
        self.0.load(SeqCst)
    }

    pub(super) fn set(&self, value: bool) {
        self.0.store(value, SeqCst);
    }
}
