//! Writes the process log on a thread of its own, since stderr may be slow, blocked or gone.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::{io, thread};

use super::output::Output;
use super::queue::Queue;

const MAX_QUEUED_BYTES: usize = 1 << 20;

/// A queue of formatted lines. What does not fit is dropped and counted.
pub(super) type Sink = Queue<String, MAX_QUEUED_BYTES>;

/// Starts the thread that writes the returned queue to `file`.
pub(super) fn start(file: OwnedFd) -> io::Result<Arc<Sink>> {
    let sink = Arc::new(Sink::default());
    let queue = sink.clone();
    let thread = thread::Builder::new().name("log".into());
    thread.spawn(move || write(&queue, &Output::new(file)))?;
    Ok(sink)
}

fn write(sink: &Sink, output: &Output) {
    let receiver = sink.receiver.lock();
    while let Ok(mut lines) = receiver.recv() {
        lines.extend(receiver.try_iter());
        if let Err(lost) = output.write(lines.as_bytes(), || true) {
            sink.dropped.fetch_add(lost.lines, Relaxed);
        }
        sink.release(lines.len());
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_blocked_file_costs_lines_and_never_time() {
        let (mut reader, writer) = io::pipe().unwrap();
        let sink = start(writer.into()).unwrap();
        let line = "x".repeat(999) + "\n";
        for _ in 0..5000 {
            sink.push(line.len(), line.clone());
        }
        let dropped = sink.dropped.load(Relaxed) as usize;
        assert!(dropped > 2000);
        let mut kept = vec![0; (5000 - dropped) * line.len()];
        reader.read_exact(&mut kept).unwrap();
        assert!(
            kept.chunks(line.len())
                .all(|chunk| chunk == line.as_bytes())
        );
    }
}
