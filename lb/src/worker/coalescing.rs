//! Coalescing of wake-ups, as network cards do with interrupts.
//!
//! Sleeping and waking cost more than forwarding a small message. A worker that is nearly always
//! awake can save most of that with a short pause. It pauses only while its clients wait much longer
//! for their backends anyway.

use std::net::SocketAddr;
use std::time::Duration;

use crate::context::ReplyTimes;
use crate::io::{BatchWait, Completion, Event, Op, RECEIVE_LIMIT, Token};
use crate::time::Time;

/// The length of one measurement window. Whether to pause is decided at the end of each.
const WINDOW: Duration = Duration::from_millis(4);

/// The fewest arrivals per second at which to pause. With fewer, a pause gathers next to nothing.
const MIN_RATE: f64 = 40_000.0;
/// The largest mean message size at which to pause. Larger ones are better sent while in cache.
const MAX_MEAN_LEN: usize = 4096;
/// The share of its time that a worker must be busy before it pauses. The threshold is lower for
/// bursts of datagrams, since a pause also merges their many sends into one.
const MIN_LOAD: f64 = 0.75;
const MIN_LOAD_FOR_BURSTS: f64 = 0.4;

/// A rate below this share of the unpaused rate means that pausing slows the clients. That happens
/// when a few clients each wait for their reply.
const SLOWDOWN: f64 = 0.85;
const SLOW_WINDOWS_TO_STOP: u8 = 3;
/// How many windows a decision stands, before the worker's unpaused load is measured again.
const WINDOWS_PER_DECISION: u8 = 50;

const BATCH_WAIT: BatchWait = BatchWait {
    count: 64,
    max_delay: Duration::from_micros(200),
};

#[derive(Default)]
pub(super) struct Coalescing {
    mode: Mode,
    window: Window,
    last_sender: Option<(Token, SocketAddr)>,
    /// Whether the last turn had completions. A pause that gathered nothing is not repeated.
    last_turn_had_work: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Mode {
    #[default]
    Eager,
    Batching {
        eager_rate: f64,
        windows_left: u8,
        slow_windows: u8,
    },
    /// Batching was tried, and slowed the clients.
    Backoff { windows_left: u8 },
}

#[derive(Default)]
struct Window {
    began: Time,
    cpu_at_start: Option<Duration>,
    arrivals: usize,
    bytes: usize,
    /// Datagrams that followed one of the same flow.
    in_bursts: usize,
}

impl Coalescing {
    pub(super) fn batch_wait(&self) -> Option<BatchWait> {
        (matches!(self.mode, Mode::Batching { .. }) && self.last_turn_had_work)
            .then_some(BATCH_WAIT)
    }

    /// Counts a turn's completions, and decides anew at the end of a window. `cpu_time` costs a
    /// system call, so it is called only under load.
    pub(super) fn record(
        &mut self,
        completions: &[Completion],
        reply_times: &mut ReplyTimes,
        now: Time,
        cpu_time: impl FnOnce() -> Duration,
    ) {
        self.last_turn_had_work = !completions.is_empty();
        for completion in completions {
            self.count(completion);
        }
        let span = now.since(self.window.began);
        if span < WINDOW {
            return;
        }
        let window = &self.window;
        let rate = window.arrivals as f64 / span.as_secs_f64();
        let is_bursty = window.in_bursts * 2 > window.arrivals;
        // The replies to a burst begin before its last request has come, so their time says nothing.
        let is_noticed = std::mem::take(reply_times).are_mostly_quick() && !is_bursty;
        let is_small = window.bytes <= window.arrivals * MAX_MEAN_LEN;
        let suits = rate >= MIN_RATE && is_small && !is_noticed;
        let cpu = suits.then(cpu_time);
        let load = cpu.zip(window.cpu_at_start).map_or(0.0, |(end, start)| {
            end.saturating_sub(start).div_duration_f64(span)
        });
        let is_busy = load >= MIN_LOAD || is_bursty && load >= MIN_LOAD_FOR_BURSTS;
        self.mode = self.mode.next(rate, suits, is_busy);
        self.window = Window {
            began: now,
            cpu_at_start: cpu,
            ..Window::default()
        };
    }

    fn count(&mut self, completion: &Completion) {
        let len = match &completion.event {
            Event::Received {
                result: Ok(buffer), ..
            } => buffer.as_ref().map_or(0, |buffer| buffer.len()),
            Event::Datagrams {
                result: Ok(datagrams),
                ..
            } => {
                let sender = Some((completion.token, datagrams.meta.from));
                self.window.in_bursts +=
                    usize::from(std::mem::replace(&mut self.last_sender, sender) == sender);
                datagrams.buffer.len()
            }
            Event::Ready { .. } if completion.token.op == Op::Readable => RECEIVE_LIMIT,
            Event::Accepted(_) | Event::Ready { .. } => 0,
            _ => return,
        };
        self.window.arrivals += 1;
        self.window.bytes += len;
    }
}

impl Mode {
    fn next(self, rate: f64, suits: bool, is_busy: bool) -> Self {
        match self {
            Self::Eager if is_busy => Self::Batching {
                eager_rate: rate,
                windows_left: WINDOWS_PER_DECISION,
                slow_windows: 0,
            },
            Self::Eager
            | Self::Batching {
                windows_left: 0, ..
            }
            | Self::Backoff { windows_left: 0 } => Self::Eager,
            Self::Backoff { windows_left } => Self::Backoff {
                windows_left: windows_left - 1,
            },
            Self::Batching {
                eager_rate,
                windows_left,
                slow_windows,
            } => {
                let is_slow = !suits || rate < eager_rate * SLOWDOWN;
                match if is_slow { slow_windows + 1 } else { 0 } {
                    SLOW_WINDOWS_TO_STOP => Self::Backoff {
                        windows_left: WINDOWS_PER_DECISION,
                    },
                    slow_windows => Self::Batching {
                        eager_rate,
                        windows_left: windows_left - 1,
                        slow_windows,
                    },
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::io::Errno;

    /// Simulates windows of accepts at `rate` per second and `load`. Returns whether the worker
    /// then pauses.
    fn run(
        coalescing: &mut Coalescing,
        cpu: &mut Duration,
        windows: usize,
        rate: f64,
        load: f64,
    ) -> bool {
        run_with_replies(coalescing, cpu, windows, [rate, load], WINDOW)
    }

    fn run_with_replies(
        coalescing: &mut Coalescing,
        cpu: &mut Duration,
        windows: usize,
        [rate, load]: [f64; 2],
        reply_time: Duration,
    ) -> bool {
        let accept = |_| Completion {
            token: Token::new(Op::Accept, 0),
            event: Event::Accepted(Err(Errno::AGAIN)),
        };
        let completions: Vec<_> = (0..(rate * WINDOW.as_secs_f64()) as usize)
            .map(accept)
            .collect();
        for _ in 0..windows {
            *cpu += WINDOW.mul_f64(load);
            let mut replies = ReplyTimes::default();
            replies.add(reply_time);
            coalescing.record(
                &completions,
                &mut replies,
                coalescing.window.began + WINDOW,
                || *cpu,
            );
        }
        coalescing.batch_wait().is_some()
    }

    #[test]
    fn only_a_busy_worker_with_many_arrivals_gathers() {
        for (rate, load, gathers) in [(200e3, 0.9, true), (200e3, 0.6, false), (10e3, 1.0, false)] {
            assert_eq!(
                run(
                    &mut Coalescing::default(),
                    &mut Duration::default(),
                    5,
                    rate,
                    load
                ),
                gathers
            );
        }
    }

    #[test]
    fn a_worker_whose_backends_reply_at_once_does_not_gather() {
        let (coalescing, cpu) = (&mut Coalescing::default(), &mut Duration::default());
        let mut gathers = |micros| {
            run_with_replies(
                coalescing,
                cpu,
                5,
                [200e3, 0.9],
                Duration::from_micros(micros),
            )
        };
        assert_eq!([30, 2000, 300].map(&mut gathers), [false, true, false]);
    }

    #[test]
    fn gathering_stops_if_it_slows_the_clients_and_is_tried_again_later() {
        let (coalescing, cpu) = (&mut Coalescing::default(), &mut Duration::default());
        assert!(run(coalescing, cpu, 5, 200e3, 0.9));
        assert!(
            run(coalescing, cpu, 10, 200e3, 0.5),
            "a lighter load is what it is for"
        );
        assert!(!run(
            coalescing,
            cpu,
            SLOW_WINDOWS_TO_STOP.into(),
            100e3,
            0.5
        ));
        assert!(!run(
            coalescing,
            cpu,
            WINDOWS_PER_DECISION.into(),
            200e3,
            0.9
        ));
        assert!(run(coalescing, cpu, 3, 200e3, 0.9));
    }
}
