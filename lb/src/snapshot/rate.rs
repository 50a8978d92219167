//! Limits on how many sessions may begin in a span of time.
//!
//! A token bucket would admit nearly twice its size within one span. So admissions are logged
//! instead, and those that are close in time share an entry, which bounds the log.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use foldhash::fast::RandomState;
use lru::LruCache;

use crate::record::{RatesRecord, WindowRecord};
use crate::time::{Time, micros};

/// The most clients that a listener remembers. One more evicts the least recently seen.
const MAX_CLIENTS: usize = 131_072;
/// The parts into which a span is cut. A log has an entry for each part, and one more.
const PARTS_FOR_CLIENT: u64 = 15;
const PARTS_FOR_ALL: u64 = 1023;
/// The most idle clients that one admission forgets. It is above one, so that the table shrinks.
const FORGOTTEN_AT_ONCE: usize = 8;

/// At most `count` new sessions in any `span`.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Rate {
    pub count: u32,
    pub span: Duration,
}

/// A listener's two rate limits.
#[derive(Clone, Copy, Default)]
pub struct RateLimits {
    pub all: Option<Rate>,
    pub per_client: Option<Rate>,
}

/// The limit that a new session would exceed.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Exceeded {
    All,
    PerClient,
}

/// A listener's recent admissions. One lock covers both limits, so that a client that one refuses
/// uses up nothing of the other.
pub(crate) struct Rates {
    all: Window,
    /// The hash is randomly seeded, since clients choose the keys.
    clients: LruCache<u64, Window, RandomState>,
}

/// The admissions of the last span, oldest first.
#[derive(Default)]
struct Window {
    /// Each entry has a number of admissions, and the time of the last of them.
    entries: VecDeque<(u32, Time)>,
    total: u32,
}

impl Rates {
    /// Counts a new session, unless it would exceed a limit.
    pub(crate) fn admit(
        &mut self,
        limits: RateLimits,
        client: IpAddr,
        now: Time,
    ) -> Result<(), Exceeded> {
        self.forget_idle(limits.per_client, now);
        let key = key_of(client);
        if let Some(rate) = limits.per_client
            && let Some(window) = self.clients.get_mut(&key)
            && !window.has_room(rate, now)
        {
            return Err(Exceeded::PerClient);
        }
        if let Some(rate) = limits.all {
            if !self.all.has_room(rate, now) {
                return Err(Exceeded::All);
            }
            self.all.add(now, rate.span, PARTS_FOR_ALL);
        }
        if let Some(rate) = limits.per_client {
            self.window_of(key).add(now, rate.span, PARTS_FOR_CLIENT);
        }
        Ok(())
    }

    pub(crate) fn clients(&self) -> usize {
        self.clients.len()
    }

    pub(crate) fn export(&self, now: Time) -> RatesRecord {
        let clients = self.clients.iter().rev();
        RatesRecord {
            all: self.all.export(now),
            clients: clients.map(|(&key, it)| (key, it.export(now))).collect(),
        }
    }

    pub(crate) fn import(record: &RatesRecord, now: Time) -> Self {
        let mut rates = Self {
            all: Window::import(&record.all, now),
            ..Self::default()
        };
        for (key, window) in &record.clients {
            *rates.window_of(*key) = Window::import(window, now);
        }
        rates
    }

    fn window_of(&mut self, key: u64) -> &mut Window {
        if self.clients.len() >= MAX_CLIENTS && !self.clients.contains(&key) {
            self.clients.pop_lru();
        }
        self.clients.get_or_insert_mut(key, Window::default)
    }

    fn forget_idle(&mut self, rate: Option<Rate>, now: Time) {
        let span = rate.map_or(Duration::ZERO, |rate| rate.span);
        for _ in 0..FORGOTTEN_AT_ONCE {
            let oldest = self.clients.peek_lru();
            match oldest.and_then(|(_, window)| window.entries.back()) {
                Some(&(_, last)) if now < last + span => break,
                _ => self.clients.pop_lru(),
            };
        }
    }
}

impl Default for Rates {
    fn default() -> Self {
        Self {
            all: Window::default(),
            clients: LruCache::unbounded_with_hasher(RandomState::default()),
        }
    }
}

impl Window {
    fn has_room(&mut self, rate: Rate, now: Time) -> bool {
        let has_expired = |&mut (_, last): &mut (u32, Time)| now >= last + rate.span;
        while let Some((count, _)) = self.entries.pop_front_if(has_expired) {
            self.total = self.total.saturating_sub(count);
        }
        self.total < rate.count
    }

    fn add(&mut self, now: Time, span: Duration, parts: u64) {
        let part = |time: Time| time.0 / micros(span).div_ceil(parts).max(1);
        self.total += 1;
        match self.entries.back_mut() {
            // Another worker's clock may be ahead of this one's.
            Some((count, last)) if part(*last) >= part(now) => {
                *count += 1;
                *last = now.max(*last);
            }
            _ => {
                // Most clients need one entry, and the default growth would allocate four.
                self.entries.reserve_exact(1);
                self.entries.push_back((1, now));
            }
        }
    }

    fn export(&self, now: Time) -> WindowRecord {
        let entries = self.entries.iter();
        Vec::from_iter(entries.map(|&(count, last)| (count, now.micros_since(last))))
    }

    fn import(record: &WindowRecord, now: Time) -> Self {
        let entries = record.iter();
        let counts = entries.clone().map(|&(count, _)| count);
        Self {
            total: counts.fold(0, u32::saturating_add),
            entries: entries
                .map(|&(n, age)| (n, now.minus_micros(age)))
                .collect(),
        }
    }
}

/// Returns an IPv6 client's /64, or an IPv4 client's address in the multicast range, where no
/// client is.
fn key_of(client: IpAddr) -> u64 {
    match client.to_canonical() {
        IpAddr::V4(ip) => 0xff << 56 | u64::from(ip.to_bits()),
        IpAddr::V6(ip) => (ip.to_bits() >> 64) as u64,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SPAN: Duration = Duration::from_secs(3);

    fn limits(all: Option<u32>, per_client: Option<u32>) -> RateLimits {
        let rate = |count| Rate { count, span: SPAN };
        RateLimits {
            all: all.map(rate),
            per_client: per_client.map(rate),
        }
    }

    fn host(number: u32) -> IpAddr {
        IpAddr::V4(number.into())
    }

    #[test]
    fn no_span_holds_more_than_the_limit_and_no_client_waits_much_longer() {
        for seed in 0..50 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let limit = rng.u32(1..100);
            let (mut rates, mut now, mut admitted) = (Rates::default(), Time(1 << 30), Vec::new());
            let longest_gap = rng.u64(1..500_000);
            for _ in 0..2000 {
                now = now.plus_micros(rng.u64(..longest_gap));
                let within = |span| admitted.iter().filter(|&&at| now < at + span).count() as u32;
                match rates.admit(limits(None, Some(limit)), host(1), now) {
                    Ok(()) => {
                        assert!(within(SPAN) < limit, "seed {seed}");
                        admitted.push(now);
                    }
                    Err(_) => assert!(within(SPAN + SPAN / 15) >= limit, "seed {seed}"),
                }
                let (_, window) = rates.clients.peek_lru().unwrap();
                assert!(window.entries.capacity() <= 16, "seed {seed}");
            }
        }
    }

    #[test]
    fn a_refusal_by_one_limit_uses_up_nothing_of_the_other() {
        let (mut rates, limits) = (Rates::default(), limits(Some(2), Some(1)));
        let mut admit = |client, at| rates.admit(limits, host(client), Time(at));
        assert_eq!(admit(1, 0), Ok(()));
        assert_eq!(admit(1, 1), Err(Exceeded::PerClient));
        assert_eq!(admit(2, 2_000_000), Ok(()));
        assert_eq!(admit(3, 2_000_000), Err(Exceeded::All));
        assert_eq!(admit(3, 3_000_000), Ok(()));
    }

    #[test]
    fn a_full_table_keeps_the_clients_that_keep_coming() {
        let (mut rates, limits) = (Rates::default(), limits(None, Some(1)));
        assert_eq!(rates.admit(limits, host(0), Time(0)), Ok(()));
        for number in 1..MAX_CLIENTS as u32 + 2000 {
            assert_eq!(rates.admit(limits, host(number), Time(0)), Ok(()));
            if number % 1000 == 0 {
                let again = rates.admit(limits, host(0), Time(0));
                assert_eq!(again, Err(Exceeded::PerClient));
            }
        }
        assert_eq!(rates.clients(), MAX_CLIENTS);
    }
}
