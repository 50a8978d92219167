//! Columns of text for a terminal, and the short forms of sizes and times that go in them.

use std::fmt::Write;

use ringway_config::text::printable;

pub(super) struct Table<const N: usize> {
    rows: Vec<[String; N]>,
    right_aligned: [bool; N],
}

impl<const N: usize> Table<N> {
    /// Starts a table. A heading that begins with `>` marks a right-aligned column. A column with
    /// no text at all is left out.
    pub(super) fn new(headings: [&str; N]) -> Self {
        Self {
            rows: vec![headings.map(|heading| heading.trim_start_matches('>').to_owned())],
            right_aligned: headings.map(|heading| heading.starts_with('>')),
        }
    }

    pub(super) fn row(&mut self, cells: [&dyn ToString; N]) {
        self.rows
            .push(cells.map(|cell| printable(&cell.to_string()).into_owned()));
    }

    pub(super) fn render(&self) -> String {
        // One very long cell shifts its own row and no other.
        const MAX_WIDTH: usize = 64;
        let widths: [usize; N] = std::array::from_fn(|column| {
            let lengths = self.rows.iter().map(|row| row[column].chars().count());
            lengths.max().unwrap_or(0).min(MAX_WIDTH)
        });
        let mut out = String::new();
        for row in &self.rows {
            for ((cell, width), right_aligned) in row.iter().zip(widths).zip(self.right_aligned) {
                if width == 0 {
                    continue;
                }
                let _ = if right_aligned {
                    write!(out, "{cell:>width$}  ")
                } else {
                    write!(out, "{cell:width$}  ")
                };
            }
            out.truncate(out.trim_end().len());
            out.push('\n');
        }
        out
    }
}

/// Formats a byte count in decimal units, as in `1.5 MB`.
pub(super) fn size(bytes: u64) -> String {
    const UNITS: [&str; 7] = ["B", "kB", "MB", "GB", "TB", "PB", "EB"];
    match bytes.max(1).ilog(1000) {
        0 => format!("{bytes} B"),
        power => format!(
            "{:.1} {}",
            bytes as f64 / 1000_f64.powi(power as i32),
            UNITS[power as usize]
        ),
    }
}

/// Formats a duration in its two largest units, as in `3h05m`.
pub(super) fn duration(seconds: f64) -> String {
    match seconds as u64 {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}
