//! Whether a direction's reads are large enough to be worth splicing.

/// A copy this large costs more than a splice's extra system calls.
const LARGE_READ: usize = 12 * 1024;
const SMALL_READ: usize = 4 * 1024;

const LARGE_READS_TO_START: u8 = 2;
const SMALL_READS_TO_STOP: u8 = 4;

#[derive(Clone, Copy, Default)]
pub(super) struct SpliceHeuristic {
    pub(super) streaming: bool,
    /// How many reads in a row have favoured switching between copy and splice.
    streak: u8,
}

impl SpliceHeuristic {
    pub(super) fn record(&mut self, len: usize) {
        let (favours_switch, enough) = if self.streaming {
            (len < SMALL_READ, SMALL_READS_TO_STOP)
        } else {
            (len >= LARGE_READ, LARGE_READS_TO_START)
        };
        self.streak = if favours_switch { self.streak + 1 } else { 0 };
        if self.streak == enough {
            *self = Self {
                streaming: !self.streaming,
                streak: 0,
            };
        }
    }
}
