//! Writes the process log on a thread of its own, since its output may be slow, blocked or gone.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use parking_lot::{Condvar, Mutex};
use tracing::Level;

use super::output::Output;
use super::queue::Queue;

const MAX_QUEUED_BYTES: usize = 1 << 20;

pub(super) struct Sink {
    /// The formatted lines. What does not fit is dropped and counted.
    pub(super) queue: Queue<(Level, String), MAX_QUEUED_BYTES>,
    stderr: Arc<Output>,
    /// Where the lines go. They wait while this is `None`, which it is until `log_to` is open.
    output: Mutex<Option<Arc<Output>>>,
    has_output: Condvar,
}

impl Sink {
    /// Starts the writer's thread.
    pub(super) fn start(stderr: OwnedFd) -> io::Result<Arc<Self>> {
        let sink = Arc::new(Self {
            queue: Queue::default(),
            stderr: Arc::new(Output::new(stderr)),
            output: Mutex::default(),
            has_output: Condvar::new(),
        });
        let writer = sink.clone();
        let thread = thread::Builder::new().name("log".into());
        thread.spawn(move || writer.write())?;
        Ok(sink)
    }

    /// Switches to `output`, or with `None` to stderr. Returns the old output, unless that was
    /// stderr or there was none.
    pub(super) fn switch(&self, output: Option<Output>) -> Option<Arc<Output>> {
        let output = output.map_or_else(|| self.stderr.clone(), Arc::new);
        let old = self.output.lock().replace(output);
        self.has_output.notify_one();
        old.filter(|old| !Arc::ptr_eq(old, &self.stderr))
    }

    /// Sends the waiting lines to stderr, if no output has been opened.
    pub(super) fn stop_waiting(&self) {
        self.output
            .lock()
            .get_or_insert_with(|| self.stderr.clone());
        self.has_output.notify_one();
    }

    fn write(&self) {
        let receiver = self.queue.receiver.lock();
        while let Ok(first) = receiver.recv() {
            let entries = Vec::from_iter([first].into_iter().chain(receiver.try_iter()));
            for run in entries.chunk_by(|a, b| a.0 == b.0) {
                let lines = String::from_iter(run.iter().map(|(_, line)| &**line));
                self.write_lines(lines.as_bytes(), run[0].0);
                self.queue.release(lines.len());
            }
        }
    }

    /// Writes to the current output. The lines that it refuses go to stderr.
    fn write_lines(&self, mut lines: &[u8], level: Level) {
        let mut has_failed = false;
        while !lines.is_empty() {
            let output = if has_failed {
                self.stderr.clone()
            } else {
                self.current()
            };
            let is_wanted = || has_failed || Arc::ptr_eq(&output, &self.current());
            match output.write(lines, level, is_wanted) {
                Ok(rest) => lines = rest,
                Err(lost) if Arc::ptr_eq(&output, &self.stderr) => {
                    self.queue.dropped.fetch_add(lost.lines, Relaxed);
                    return;
                }
                Err(lost) => {
                    let mut ends = memchr::memrchr_iter(b'\n', lines);
                    lines = &lines[ends.nth(lost.lines as usize).map_or(0, |at| at + 1)..];
                    has_failed = true;
                }
            }
        }
    }

    fn current(&self) -> Arc<Output> {
        let mut output = self.output.lock();
        loop {
            match &*output {
                Some(output) => return output.clone(),
                None => self.has_output.wait(&mut output),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_blocked_file_costs_lines_and_never_time() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = Sink::start(writer.into()).unwrap();
        sink.switch(None);
        let line = "x".repeat(999) + "\n";
        for _ in 0..5000 {
            sink.queue.push(line.len(), (Level::INFO, line.clone()));
        }
        let dropped = sink.queue.dropped.load(Relaxed) as usize;
        assert!(dropped > 2000);
        let mut kept = vec![0; (5000 - dropped) * line.len()];
        reader.read_exact(&mut kept).unwrap();
        assert!(
            kept.chunks(line.len())
                .all(|chunk| chunk == line.as_bytes())
        );
    }
}
