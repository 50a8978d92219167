//! Elects the balancer that holds one VIP on a link. This is a state machine without I/O: it is
//! handed the time and the messages received.
//!
//! The holder claims the VIP each second, and sends heartbeats in between. When it releases the VIP
//! or goes silent, each of the others waits for a different time, and the first to claim takes
//! over. A balancer whose preference is high also takes over from one whose preference is low. Of
//! two holders, the one with the higher preference stays, or else the one with the lower MAC
//! address. The election does not involve the Kubernetes API server, so it works without one.
//!
//! Removing an address cuts its connections. So a holder that has open connections, and cannot take
//! new ones, sends a release but keeps the address until another balancer claims it.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use ringway_config::schema::Preference;
use ringway_host::Mac;

/// The kernel removes an address that has not been renewed for this long.
pub(super) const LIFETIME: Duration = Duration::from_secs(3);
const CLAIM_INTERVAL: Duration = Duration::from_secs(1);
/// A dead holder answers ARP until its address expires. A new holder claims this often meanwhile,
/// to correct the hosts that have believed such an answer.
const FIRST_CLAIM_INTERVAL: Duration = Duration::from_millis(250);
/// How long a holder whose heartbeats we hear may be silent.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(600);
/// How long a holder may go without a claim. The first release sends no heartbeats, and a link may
/// filter them.
const HOLDER_TIMEOUT: Duration = Duration::from_millis(3500);
/// How long a balancer that has just started listens for a holder before it claims the VIP.
const FIRST_WAIT: Duration = Duration::from_millis(1500);
const MAX_SKEW: Duration = Duration::from_millis(120);
/// The extra wait of a balancer that could not serve, or was not running. It lets one that still
/// has the address be heard first.
const HEAD_START: Duration = Duration::from_millis(300);
/// A gap of this length between two polls means that we were not running.
const PAUSE: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    Claim,
    Release,
}

/// A balancer on the link.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub(super) struct Peer {
    pub(super) mac: Mac,
    /// The hash of its instance's name, which tells two Ringways on a host apart. `None` for the
    /// first release, and for any other program.
    pub(super) instance: Option<u32>,
}

/// What this balancer can do for the address.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ServeState {
    Serve(Preference),
    /// The balancer has open connections, and should get no new ones.
    Finish,
    None,
}

pub(super) struct Election {
    own: Mac,
    /// The time added to each wait. It differs by VIP too, which spreads VIPs over the balancers.
    skew: Duration,
    state: State,
    /// Our preference and the time, at the last poll.
    preference: Preference,
    polled: Instant,
}

#[derive(Clone, Copy)]
enum State {
    /// Another balancer holds the VIP, or none does. We do not claim it before `until`.
    Waiting {
        until: Instant,
        holder: Option<Holder>,
    },
    /// We hold the VIP. `rival` is the best other balancer that has claimed it since we did.
    Holding {
        taken: Option<Instant>,
        claimed: Instant,
        rival: Option<Holder>,
    },
    /// We have released the VIP, but keep the address for its open connections.
    Leaving { renewed: Instant },
}

/// Another balancer that has claimed the VIP.
#[derive(Clone, Copy)]
struct Holder {
    peer: Peer,
    preference: Preference,
    claimed: Instant,
    heartbeat: Option<Instant>,
}

impl Election {
    pub(super) fn new(ip: IpAddr, own: Mac, now: Instant) -> Self {
        let mut hasher = DefaultHasher::new();
        (ip, own.0).hash(&mut hasher);
        Self {
            own,
            skew: Duration::from_micros(hasher.finish() % MAX_SKEW.as_micros() as u64),
            state: State::Waiting {
                until: now + FIRST_WAIT,
                holder: None,
            },
            preference: Preference::Normal,
            polled: now,
        }
    }

    /// Starts as the holder, with a claim due. This is for an address that the old process of a
    /// handover holds.
    pub(super) fn inherit(&mut self, now: Instant) {
        self.state = State::Holding {
            taken: None,
            claimed: now.checked_sub(CLAIM_INTERVAL).unwrap_or(now),
            rival: None,
        };
    }

    /// Shortens the first wait. This is for an address that a killed process has left: if another
    /// balancer has taken it since, that one claims it often.
    pub(super) fn resume(&mut self, now: Instant) {
        self.wait(now + FIRST_CLAIM_INTERVAL + HEAD_START / 2, None);
    }

    pub(super) fn is_held(&self) -> bool {
        matches!(self.state, State::Holding { .. })
    }

    /// Whether the address belongs on our device.
    pub(super) fn needs_address(&self) -> bool {
        !matches!(self.state, State::Waiting { .. })
    }

    /// Returns the holder that a high preference would displace, if there is one.
    pub(super) fn displaceable_holder(&self) -> Option<Mac> {
        match self.state {
            State::Waiting {
                holder: Some(holder),
                ..
            } if holder.preference == Preference::Low => Some(holder.peer.mac),
            _ => None,
        }
    }

    /// Returns when we claim the VIP, if we wait for it and hear nothing more.
    pub(super) fn deadline(&self) -> Option<Instant> {
        let State::Waiting { until, holder } = self.state else {
            return None;
        };
        let is_outranked =
            |it: &Holder| (it.preference, self.preference) == (Preference::Low, Preference::High);
        let gone = holder.map(|it| {
            if is_outranked(&it) {
                it.claimed
            } else {
                it.timeout()
            }
        });
        let deference = MAX_SKEW * u32::from(self.preference == Preference::Low);
        Some(gone.map_or(until, |gone| gone.max(until)) + self.skew + deference)
    }

    pub(super) fn handle_message(
        &mut self,
        kind: Kind,
        from: Peer,
        preference: Preference,
        now: Instant,
    ) {
        let sender = Holder {
            peer: from,
            preference,
            claimed: now,
            heartbeat: None,
        };
        match (kind, &mut self.state) {
            _ if from.mac == self.own => {}
            (Kind::Claim, State::Waiting { .. } | State::Leaving { .. }) => {
                self.wait(now, Some(sender));
            }
            (Kind::Claim, State::Holding { rival, .. }) => {
                *rival = rival
                    .filter(|it| it.rank() > sender.rank())
                    .or(Some(sender));
            }
            (Kind::Release, State::Waiting { holder, .. })
                if holder.is_some_and(|holder| holder.peer.mac == from.mac) =>
            {
                self.wait(now, None);
            }
            (Kind::Release, _) => {}
        }
    }

    /// Notes the holder's last heartbeat. Call it after the messages, and before each poll.
    pub(super) fn handle_heartbeats(&mut self, last_heard: impl Fn(Peer) -> Option<Instant>) {
        if let State::Waiting {
            holder: Some(holder),
            ..
        } = &mut self.state
        {
            holder.heartbeat = last_heard(holder.peer).or(holder.heartbeat);
        }
    }

    /// Returns the message to send now, if any. If the election [needs the
    /// address](Self::needs_address), the caller renews that before it sends.
    pub(super) fn poll(&mut self, serve_state: ServeState, now: Instant) -> Option<Kind> {
        let was_paused = now >= std::mem::replace(&mut self.polled, now) + PAUSE;
        let old_preference = self.preference;
        if let ServeState::Serve(preference) = serve_state {
            self.preference = preference;
        }
        let can_serve = matches!(serve_state, ServeState::Serve(_));
        let (taken, renewed, rival) = match &mut self.state {
            // After a pause of ours, the holder may have been paused too.
            State::Waiting { until, .. } if !can_serve || was_paused => {
                *until = (*until).max(now + HEAD_START);
                return None;
            }
            State::Waiting { .. } => {
                let is_due = self.deadline().is_some_and(|deadline| now >= deadline);
                return is_due.then(|| self.claim(Some(now), now));
            }
            State::Holding {
                taken,
                claimed,
                rival,
            } => (*taken, *claimed, *rival),
            State::Leaving { renewed } => (None, *renewed, None),
        };
        let is_new = taken.is_some_and(|taken| now < taken + LIFETIME);
        let is_due = now
            >= renewed
                + if is_new {
                    FIRST_CLAIM_INTERVAL
                } else {
                    CLAIM_INTERVAL
                };
        match serve_state {
            // We were stopped for so long that the address has expired, and may be another's.
            _ if now >= renewed + LIFETIME => {
                self.wait(now + FIRST_WAIT, rival);
                None
            }
            // A rival that took over during our pause has the clients by now.
            _ if rival.is_some_and(|rival| self.loses_to(rival) || !can_serve || was_paused) => {
                self.wait(now, rival);
                None
            }
            ServeState::Serve(_) => {
                let has_news = rival.is_some() || self.preference != old_preference;
                (is_due || has_news || !self.is_held()).then(|| self.claim(taken, now))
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

    fn loses_to(&self, rival: Holder) -> bool {
        match rival.peer.instance {
            Some(_) => rival.rank() > (self.preference, Reverse(self.own)),
            // The first release knows no preferences.
            None => rival.peer.mac < self.own,
        }
    }

    fn claim(&mut self, taken: Option<Instant>, now: Instant) -> Kind {
        self.state = State::Holding {
            taken,
            claimed: now,
            rival: None,
        };
        Kind::Claim
    }

    fn wait(&mut self, until: Instant, holder: Option<Holder>) {
        self.state = State::Waiting { until, holder };
    }
}

impl Holder {
    fn rank(self) -> (Preference, Reverse<Mac>) {
        (self.preference, Reverse(self.peer.mac))
    }

    /// Returns when it counts as gone.
    fn timeout(self) -> Instant {
        let unclaimed = self.claimed + HOLDER_TIMEOUT;
        let silent = self
            .heartbeat
            .map(|it| it.max(self.claimed) + HEARTBEAT_TIMEOUT);
        silent.map_or(unclaimed, |silent| silent.min(unclaimed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SERVE: ServeState = ServeState::Serve(Preference::Normal);

    /// Three balancers on a fake clock. What one says, the others hear at their next turn.
    struct Link {
        elections: [Election; 3],
        now: Instant,
        serve_states: [ServeState; 3],
        running: [bool; 3],
        is_cut: bool,
        has_heartbeats: bool,
    }

    impl Link {
        fn new(number: u8) -> Self {
            let now = Instant::now();
            let ip = [192, 0, 2, number].into();
            Self {
                elections: [1, 2, 3].map(|n| Election::new(ip, Mac([n; 6]), now)),
                now,
                serve_states: [SERVE; 3],
                running: [true; 3],
                is_cut: false,
                has_heartbeats: true,
            }
        }

        /// Advances the clock by `tenths` of a second. Returns the running balancers that have the
        /// address.
        fn pass(&mut self, tenths: u32) -> Vec<usize> {
            let running: Vec<usize> = (0..3).filter(|&n| self.running[n]).collect();
            for _ in 0..tenths * 2 {
                self.now += Duration::from_millis(50);
                let say = |&n: &usize| {
                    let election = &mut self.elections[n];
                    let kind = election.poll(self.serve_states[n], self.now)?;
                    let from = Peer {
                        mac: election.own,
                        instance: Some(1),
                    };
                    Some((kind, from, election.preference))
                };
                let said: Vec<_> = running.iter().filter_map(say).collect();
                let runs = |peer: Peer| self.running[usize::from(peer.mac.0[0]) - 1];
                let last_heard = |peer| (self.has_heartbeats && runs(peer)).then_some(self.now);
                // A stopped balancer's socket queues the messages.
                for election in self.elections.iter_mut().filter(|_| !self.is_cut) {
                    for &(kind, from, preference) in &said {
                        election.handle_message(kind, from, preference, self.now);
                    }
                    election.handle_heartbeats(last_heard);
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
            link.serve_states[first] = SERVE;
            assert_ne!(second, first);
            assert_eq!(link.holder_after(100), second);

            link.running[second] = false;
            assert_eq!(link.pass(5), [0; 0], "taken during a short pause");
            let third = link.holder_after(4);
            link.running[second] = true;
            assert_eq!(link.holder_after(100), third);

            link.is_cut = true;
            assert_eq!(link.pass(50).len(), 3);
            link.is_cut = false;
            link.holder_after(12);
        }
    }

    #[test]
    fn a_holder_without_heartbeats_is_timed_by_its_claims() {
        for number in 0..=255 {
            let mut link = Link::new(number);
            link.has_heartbeats = false;
            let first = link.holder_after(25);
            assert_eq!(link.holder_after(100), first);
            link.running[first] = false;
            assert_eq!(link.pass(24), [0; 0], "taken before it could expire");
            link.holder_after(15);
        }
    }

    #[test]
    fn a_pause_of_all_moves_nothing() {
        for number in 0..=255 {
            let mut link = Link::new(number);
            let first = link.holder_after(100);
            link.running = [false; 3];
            link.pass(15);
            link.running = [0, 1, 2].map(|n| n != first);
            assert_eq!(link.pass(2), [0; 0]);
            link.running = [true; 3];
            assert_eq!(link.holder_after(50), first);
        }
    }

    #[test]
    fn only_a_high_preference_displaces_a_low_one() {
        let [low, high] = [Preference::Low, Preference::High].map(ServeState::Serve);
        for number in 0..=255 {
            let mut link = Link::new(number);
            let first = link.holder_after(100);
            let other = (first + 1) % 3;
            link.serve_states[other] = high;
            assert_eq!(link.holder_after(50), first);
            link.serve_states[other] = SERVE;
            link.serve_states[first] = low;
            assert_eq!(link.holder_after(50), first);
            link.serve_states[other] = high;
            assert_eq!(link.holder_after(3), other);
            assert_eq!(link.holder_after(100), other);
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
            link.serve_states = [SERVE; 3];
            assert_eq!(link.holder_after(100), first);

            lose_backends(&mut link);
            let other = (first + 1) % 3;
            link.serve_states[other] = SERVE;
            assert_eq!(link.holder_after(12), other);
        }
    }
}
