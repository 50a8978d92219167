//! A worker's pipes for `splice`.

use crate::io::{Pipe, Syscalls};

/// Stalled streams may keep all but one; that one is always emptied after use.
pub(crate) const MAX_PIPES: usize = 16;

#[derive(Default)]
pub(crate) struct Pipes {
    /// All empty.
    idle: Vec<Pipe>,
    open: usize,
    used_this_second: bool,
    refused_this_second: bool,
}

impl Pipes {
    /// An empty pipe, and whether it is the last, which the caller may not keep.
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

    /// For a pipe that still holds bytes.
    pub(crate) fn discard(&mut self, syscalls: &mut impl Syscalls, pipe: Pipe) {
        syscalls.close_pipe(pipe);
        self.open -= 1;
    }

    /// Call once a second.
    pub(crate) fn trim(&mut self, syscalls: &mut impl Syscalls) {
        self.refused_this_second = false;
        if !std::mem::take(&mut self.used_this_second) {
            while let Some(pipe) = self.idle.pop() {
                self.discard(syscalls, pipe);
            }
        }
    }
}
