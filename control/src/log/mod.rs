//! The process log and the access log. Writing to either never waits for a file.

mod access;
mod destination;
mod line;
mod output;
mod queue;
mod record;
mod sink;
mod sys;
mod syslog;

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use ringway_config::schema::{LogDestination, LogFormat};
use ringway_config::text::printable;
use tracing::{Event, Level, Metadata, Subscriber, span};

pub(crate) use self::access::AccessLog;
pub(crate) use self::destination::LogFile;
use self::line::Line;
use self::sink::Sink;

static SINK: OnceLock<Arc<Sink>> = OnceLock::new();
static LEVEL: RwLock<Level> = RwLock::new(Level::INFO);
static FORMAT: RwLock<LogFormat> = RwLock::new(LogFormat::Text);

/// Logs `tracing` events from now on. Unless they are for stderr, they wait for [`write_to`].
pub(crate) fn start(destination: &LogDestination) -> io::Result<()> {
    let sink = Sink::start(io::stderr().as_fd().try_clone_to_owned()?)?;
    if *destination == LogDestination::Stderr {
        sink.switch(None);
    }
    let sink = SINK.get_or_init(|| sink).clone();
    tracing::subscriber::set_global_default(Logger(sink)).map_err(io::Error::other)
}

/// Switches the process log to `file`, or with `None` to stderr.
pub(crate) fn write_to(file: Option<LogFile>) {
    if let Some(sink) = SINK.get() {
        destination::close(sink.switch(file.map(|file| file.output)));
    }
}

/// Opens the process log again, after it has been rotated. On an error it stays where it was.
pub(crate) async fn reopen(destination: &LogDestination) -> io::Result<()> {
    if *destination != LogDestination::Stderr {
        write_to(Some(LogFile::open(destination).await?));
    }
    Ok(())
}

pub(crate) fn configure(format: LogFormat, level: Level) {
    *FORMAT.write() = format;
    *LEVEL.write() = level;
    tracing::callsite::rebuild_interest_cache();
}

/// Reports why the process ends: in the log if it has started, and in any case on stderr.
pub(crate) fn fatal(causes: &[&str]) {
    let Some(sink) = SINK.get() else {
        for cause in causes {
            let _ = writeln!(io::stderr(), "error: {}", printable(cause));
        }
        return;
    };
    let log = || causes.iter().for_each(|cause| tracing::error!("{cause}"));
    log();
    flush();
    if sink.switch(None).is_some() {
        log();
    }
}

/// Prints a warning to stderr, for a command that keeps no log.
pub(crate) fn print_warning(message: &str) {
    let _ = writeln!(io::stderr(), "warning: {}", printable(message));
}

/// Gives queued lines a moment to get out before the process ends.
pub(crate) fn flush() {
    if let Some(sink) = SINK.get() {
        sink.stop_waiting();
        sink.queue.flush(Duration::from_millis(500));
    }
}

pub(crate) fn lines_dropped() -> u64 {
    SINK.get()
        .map_or(0, |sink| sink.queue.dropped.load(Relaxed))
}

/// Formats `time` as RFC 3339 in UTC, to the millisecond.
pub(crate) fn timestamp(time: SystemTime) -> String {
    format!("{:.3}", jiff::Timestamp::try_from(time).unwrap_or_default())
}

/// A `tracing` subscriber that formats each event as a line, and ignores spans.
struct Logger(Arc<Sink>);

impl Subscriber for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = *LEVEL.read();
        // Libraries repeat our own reports for each packet, so they are shown only at trace level.
        let wanted = level == Level::TRACE || metadata.target().starts_with("ringway");
        metadata.is_event() && wanted && *metadata.level() <= level
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        let mut line = Line::start(&mut text, *FORMAT.read(), SystemTime::now());
        line.level(*event.metadata().level());
        event.record(&mut line);
        line.finish();
        self.0
            .queue
            .push(text.len(), (*event.metadata().level(), text));
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
