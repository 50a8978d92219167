//! Elects the balancer that holds one VIP on a link. This is a state machine without I/O: it is
//! handed the time and the messages received.
//!
//! The holder claims the VIP each second. When it releases the VIP or goes silent, each of the
//! others waits for a different time, and the first to claim takes over. Of two holders, the one
//! with the lower MAC address stays. The election does not involve the Kubernetes API server, so it
//! works without one.
//!
//! Removing an address cuts its connections. So a holder that has open connections, and cannot take
//! new ones, sends a release but keeps the address until another balancer claims it.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_host::Mac;

use super::arp_ndp::Kind;

/// The kernel removes an address that has not been renewed for this long.
pub(super) const LIFETIME: Duration = Duration::from_secs(3);
const CLAIM_INTERVAL: Duration = Duration::from_secs(1);
/// How long a holder may be silent. By then a dead holder's address has expired.
const HOLDER_TIMEOUT: Duration = Duration::from_millis(3500);
/// How long a balancer that has just started listens for a holder before it claims the VIP.
const FIRST_WAIT: Duration = Duration::from_millis(1500);
const MAX_SKEW_MILLIS: u64 = 600;
/// The extra wait of a balancer that could not serve. When backends return to all balancers at
/// once, it lets one that still has the address claim first.
const HEAD_START: Duration = Duration::from_millis(300);

/// What this balancer can do for the address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ServeState {
    Serve,
    /// The balancer has open connections, and should get no new ones.
    Finish,
    None,
}

pub(super) struct Election {
    own: Mac,
    /// The time added to each wait. It differs by VIP too, which spreads VIPs over the balancers.
    skew: Duration,
    state: State,
}

#[derive(Clone, Copy)]
enum State {
    /// Another balancer holds the VIP, or none does. We claim it at `until`.
    Waiting { until: Instant, holder: Option<Mac> },
    /// We hold the VIP. `rival` is the lowest other MAC address that has claimed it since we did.
    Holding {
        claimed: Instant,
        rival: Option<Mac>,
    },
    /// We have released the VIP, but keep the address for its open connections.
    Leaving { renewed: Instant },
}

impl Election {
    pub(super) fn new(ip: IpAddr, own: Mac, now: Instant) -> Self {
        let mut hasher = DefaultHasher::new();
        (ip, own.0).hash(&mut hasher);
        let skew = Duration::from_millis(hasher.finish() % MAX_SKEW_MILLIS);
        let until = now + FIRST_WAIT + skew;
        let state = State::Waiting {
            until,
            holder: None,
        };
        Self { own, skew, state }
    }

    /// Starts as the holder, with a claim due. This is for an address that the old process left on
    /// the device: it has not expired, so no other balancer has taken it.
    pub(super) fn inherit(&mut self, now: Instant) {
        self.claim(now.checked_sub(CLAIM_INTERVAL).unwrap_or(now));
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.state, State::Holding { .. })
    }

    /// Whether the address belongs on our device.
    pub(super) fn needs_address(&self) -> bool {
        !matches!(self.state, State::Waiting { .. })
    }

    pub(super) fn handle_message(&mut self, kind: Kind, from: Mac, now: Instant) {
        match (kind, &mut self.state) {
            _ if from == self.own => {}
            (Kind::Claim, State::Waiting { .. } | State::Leaving { .. }) => {
                self.wait(now + HOLDER_TIMEOUT, Some(from))
            }
            (Kind::Claim, State::Holding { rival, .. }) => {
                *rival = Some(rival.map_or(from, |other| other.min(from)));
            }
            (Kind::Release, State::Waiting { holder, .. }) if *holder == Some(from) => {
                self.wait(now, None);
            }
            (Kind::Release, _) => {}
        }
    }

    /// Returns the message to send now, if any. If the election [needs the
    /// address](Self::needs_address), the caller renews that before it sends.
    pub(super) fn poll(&mut self, serve_state: ServeState, now: Instant) -> Option<Kind> {
        let (renewed, rival) = match &mut self.state {
            State::Waiting { until, .. } if serve_state != ServeState::Serve => {
                *until = (*until).max(now + HEAD_START + self.skew);
                return None;
            }
            State::Waiting { until, .. } => return (now >= *until).then(|| self.claim(now)),
            State::Holding { claimed, rival } => (*claimed, *rival),
            State::Leaving { renewed } => (*renewed, None),
        };
        let is_due = now >= renewed + CLAIM_INTERVAL;
        match serve_state {
            // We were stopped for so long that the address has expired, and may be another's.
            _ if now >= renewed + LIFETIME => {
                self.wait(now + FIRST_WAIT, rival);
                None
            }
            _ if rival
                .is_some_and(|rival| rival < self.own || serve_state != ServeState::Serve) =>
            {
                self.wait(now + HOLDER_TIMEOUT, rival);
                None
            }
            ServeState::Serve => {
                (is_due || rival.is_some() || !self.is_held()).then(|| self.claim(now))
            }
            ServeState::Finish => (is_due || self.is_held()).then(|| {
                self.state = State::Leaving { renewed: now };
                Kind::Release
            }),
            ServeState::None => {
                self.wait(now + FIRST_WAIT, None);
                Some(Kind::Release)
            }
        }
    }

    fn claim(&mut self, now: Instant) -> Kind {
        self.state = State::Holding {
            claimed: now,
            rival: None,
        };
        Kind::Claim
    }

    fn wait(&mut self, until: Instant, holder: Option<Mac>) {
        let until = until + self.skew;
        self.state = State::Waiting { until, holder };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Three balancers on a fake clock. What one says, the others hear at their next turn.
    struct Link {
        elections: [Election; 3],
        now: Instant,
        serve_states: [ServeState; 3],
        running: [bool; 3],
        is_cut: bool,
    }

    impl Link {
        fn new(number: u8) -> Self {
            let now = Instant::now();
            let ip = [192, 0, 2, number].into();
            Self {
                elections: [1, 2, 3].map(|n| Election::new(ip, Mac([n; 6]), now)),
                now,
                serve_states: [ServeState::Serve; 3],
                running: [true; 3],
                is_cut: false,
            }
        }

        /// Advances the clock by `tenths` of a second. Returns the running balancers that have the
        /// address.
        fn pass(&mut self, tenths: u32) -> Vec<usize> {
            let running: Vec<usize> = (0..3).filter(|&n| self.running[n]).collect();
            for _ in 0..tenths {
                self.now += Duration::from_millis(100);
                let say = |&n: &usize| {
                    let election = &mut self.elections[n];
                    Some((election.poll(self.serve_states[n], self.now)?, election.own))
                };
                let said: Vec<_> = running.iter().filter_map(say).collect();
                for &(kind, from) in said.iter().filter(|_| !self.is_cut) {
                    for &n in &running {
                        self.elections[n].handle_message(kind, from, self.now);
                    }
                }
            }
            let holders = running.into_iter();
            holders
                .filter(|&n| self.elections[n].needs_address())
                .collect()
        }

        #[track_caller]
        fn holder_after(&mut self, tenths: u32) -> usize {
            let holders = self.pass(tenths);
            assert_eq!(holders.len(), 1, "{holders:?}");
            holders[0]
        }
    }

    #[test]
    fn one_holds_through_releases_pauses_and_partitions() {
        for number in 0..=255 {
            let mut link = Link::new(number);
            let first = link.holder_after(25);
            assert_eq!(link.holder_after(100), first);

            link.serve_states[first] = ServeState::None;
            let second = link.holder_after(10);
            link.serve_states[first] = ServeState::Serve;
            assert_ne!(second, first);
            assert_eq!(link.holder_after(100), second);

            link.running[second] = false;
            assert_eq!(link.pass(20), [0; 0], "taken before it could expire");
            let third = link.holder_after(25);
            link.running[second] = true;
            assert_eq!(link.holder_after(100), third);

            link.is_cut = true;
            assert_eq!(link.pass(50).len(), 3);
            link.is_cut = false;
            link.holder_after(12);
        }
    }

    #[test]
    fn open_connections_keep_the_address_until_another_can_serve() {
        for number in 0..=255 {
            let mut link = Link::new(number);
            let first = link.holder_after(25);
            let lose_backends = |link: &mut Link| {
                link.serve_states = [ServeState::None; 3];
                link.serve_states[first] = ServeState::Finish;
                assert_eq!(link.holder_after(100), first);
            };
            lose_backends(&mut link);
            link.serve_states = [ServeState::Serve; 3];
            assert_eq!(link.holder_after(100), first);

            lose_backends(&mut link);
            let other = (first + 1) % 3;
            link.serve_states[other] = ServeState::Serve;
            assert_eq!(link.holder_after(12), other);
        }
    }
}
