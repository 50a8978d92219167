//! A worker's pipes for `splice`.

use crate::io::{Pipe, Syscalls};

/// The most pipes that a worker opens. Stalled streams may keep all but one. The last pipe is
/// always emptied after use, so that other streams can still splice.
pub(crate) const MAX_PIPES: usize = 16;

#[derive(Default)]
pub(crate) struct Pipes {
    /// The pipes that are not in use. All are empty.
    idle: Vec<Pipe>,
    open: usize,
    used_this_second: bool,
    refused_this_second: bool,
}

impl Pipes {
    /// Returns an empty pipe, and whether it is the last one, which the caller may not keep.
    pub(crate) fn take(&mut self, syscalls: &mut impl Syscalls) -> Option<(Pipe, bool)> {
        self.used_this_second = true;
        while self.idle.len() < 2 && self.open < MAX_PIPES && !self.refused_this_second {
            match syscalls.open_pipe() {
                Ok(pipe) => {
                    self.idle.insert(0, pipe);
                    self.open += 1;
                }
                Err(_) => self.refused_this_second = true,
            }
        }
        Some((self.idle.pop()?, self.idle.is_empty()))
    }

    pub(crate) fn put_back(&mut self, empty: Pipe) {
        self.idle.push(empty);
    }

    /// Closes a pipe, which may still hold bytes.
    pub(crate) fn discard(&mut self, syscalls: &mut impl Syscalls, pipe: Pipe) {
        syscalls.close_pipe(pipe);
        self.open -= 1;
    }

    /// Closes the idle pipes if none was used since the last call. Call it once a second.
    pub(crate) fn trim(&mut self, syscalls: &mut impl Syscalls) {
        self.refused_this_second = false;
        if !std::mem::take(&mut self.used_this_second) {
            while let Some(pipe) = self.idle.pop() {
                self.discard(syscalls, pipe);
            }
        }
    }
}
