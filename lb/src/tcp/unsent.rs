//! Bytes that have been read from one side and not yet written to the other.

use std::mem;

use crate::context::Context;
use crate::io::{Buffer, Io, Pipe, Syscalls};

#[derive(Default)]
pub(super) enum Unsent {
    #[default]
    Nothing,
    /// Bytes that were received in this turn, and must be sent or stored by its end.
    Fresh(Buffer),
    /// Bytes that were copied to the heap. The vector is never empty.
    Stored(Vec<u8>),
    Piped {
        pipe: Pipe,
        len: usize,
    },
}

impl Unsent {
    pub(super) fn is_empty(&self) -> bool {
        matches!(self, Self::Nothing)
    }

    pub(super) fn len(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Fresh(buffer) => buffer.len(),
            Self::Stored(bytes) => bytes.len(),
            Self::Piped { len, .. } => *len,
        }
    }

    pub(super) fn append<I: Io>(&mut self, cx: &mut Context<I>, buffer: Buffer) {
        if self.is_empty() {
            *self = Self::Fresh(buffer);
            return;
        }
        let mut bytes = self.take_bytes(cx);
        bytes.extend_from_slice(cx.io.buffers().bytes(&buffer));
        cx.io.buffers().release(buffer);
        *self = Self::Stored(bytes);
    }

    pub(super) fn prepend<I: Io>(&mut self, cx: &mut Context<I>, mut first: Vec<u8>) {
        first.append(&mut self.take_bytes(cx));
        *self = Self::from(first);
    }

    /// Gives back the worker's buffer or pipe, by copying what it holds.
    pub(super) fn store<I: Io>(&mut self, cx: &mut Context<I>) {
        *self = Self::from(self.take_bytes(cx));
    }

    pub(super) fn discard<I: Io>(&mut self, cx: &mut Context<I>) {
        match mem::take(self) {
            Self::Nothing | Self::Stored(_) => {}
            Self::Fresh(buffer) => cx.io.buffers().release(buffer),
            Self::Piped { pipe, .. } => cx.pipes.discard(cx.io.syscalls(), pipe),
        }
    }

    pub(super) fn take_bytes<I: Io>(&mut self, cx: &mut Context<I>) -> Vec<u8> {
        match mem::take(self) {
            Self::Nothing => Vec::new(),
            Self::Stored(bytes) => bytes,
            Self::Fresh(buffer) => {
                let bytes = cx.io.buffers().bytes(&buffer).to_vec();
                cx.io.buffers().release(buffer);
                bytes
            }
            Self::Piped { pipe, len } => {
                let mut bytes = vec![0; len];
                cx.io.syscalls().read_pipe(&pipe, &mut bytes);
                cx.pipes.put_back(pipe);
                bytes
            }
        }
    }
}

impl From<Vec<u8>> for Unsent {
    fn from(bytes: Vec<u8>) -> Self {
        if bytes.is_empty() {
            Self::Nothing
        } else {
            Self::Stored(bytes)
        }
    }
}
