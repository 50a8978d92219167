//! Choosing a backend for one client.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::pool::{Method, Tier};
use super::{
    Backend, BackendId, BackendPermit, Balance, MAGLEV_SLOTS, Member, Pool, PoolState, client_slot,
    flow_slot,
};
use crate::addr::Protocol;
use crate::time::Time;

/// How many of the balancing method's choices are tried before any eligible backend is taken.
const DRAWS: usize = 64;

pub(crate) struct Request<'a> {
    pub(crate) protocol: Protocol,
    pub(crate) client: SocketAddr,
    pub(crate) destination_port: u16,
    /// The port that the client came in on. A PROXY header can claim another destination.
    pub(crate) local_port: u16,
    /// The client address to dial from in transparent mode. It rules out backends of the other
    /// family.
    pub(crate) transparent_source: Option<IpAddr>,
    /// Backends that have already failed this client.
    pub(crate) tried: &'a [BackendId],
    pub(crate) now: Time,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum PickError {
    NoBackend,
    /// The pool is still starting, or every eligible backend is at its limit.
    Wait,
}

impl Pool {
    /// Chooses a backend. Primaries come before backups, and both before ejected backends.
    pub(crate) fn pick(&self, request: &Request<'_>) -> Result<BackendPermit, PickError> {
        if self.is_starting() {
            return Err(PickError::Wait);
        }
        let Some(timeout) = self.settings.affinity else {
            return self.choose(request, None);
        };
        let affinity = self.state.affinity.get_or_init(Box::default);
        affinity.pick(request.client.ip(), request.now, timeout, |last| {
            self.choose(request, last)
                .map(|permit| (permit.backend.id, permit))
        })
    }

    /// Takes a permit for another flow to the backend that has a client's connection. The backend
    /// may have left its pool, `own`. Returns `None` if it is at its limit.
    pub(crate) fn rejoin(
        &self,
        own: &Arc<PoolState>,
        backend: &Arc<Backend>,
    ) -> Option<BackendPermit> {
        let member = self.member(backend.id);
        let mark = member.map_or(0, |member| member.mark);
        let has_room = backend.stats.active.raise_below(member.and_then(own_limit));
        has_room.then(|| BackendPermit::counted(own.clone(), backend.clone(), Protocol::Udp, mark))
    }

    /// Chooses from the first tier that has an eligible backend. It prefers `last`, the client's
    /// previous backend, if that is eligible in the tier.
    fn choose(
        &self,
        request: &Request<'_>,
        last: Option<BackendId>,
    ) -> Result<BackendPermit, PickError> {
        for heed_ejection in [self.settings.passive_health.is_some(), false] {
            for tier in &self.tiers {
                let search = Search {
                    pool: self,
                    tier,
                    request,
                    heed_ejection,
                };
                if search.eligible().next().is_some() {
                    let sticky = last.and_then(|last| search.sticky(last));
                    return sticky.or_else(|| search.run()).ok_or(PickError::Wait);
                }
            }
        }
        Err(PickError::NoBackend)
    }
}

/// One search for a backend within a tier, which is either the primaries or the backups.
struct Search<'a> {
    pool: &'a Pool,
    tier: &'a Tier,
    request: &'a Request<'a>,
    heed_ejection: bool,
}

impl<'a> Search<'a> {
    /// Picks within the tier. Returns `None` if every eligible backend is at its limit.
    fn run(&self) -> Option<BackendPermit> {
        let preferred = match &self.tier.method {
            Method::RoundRobin(round_robin) => self.draw(|_| {
                let turn = self.pool.state.turn.fetch_add(1, Relaxed);
                (self.tier.candidates[round_robin.at(turn)], turn)
            }),
            Method::Maglev(table) => {
                let first_slot = self.hash_slot();
                self.draw(|step| {
                    let slot = (first_slot + step) % MAGLEV_SLOTS;
                    (self.tier.candidates[table.owner(slot)], slot as u64)
                })
            }
            Method::LeastConnections => self.least_loaded(),
            Method::InOrder => self.active_backend(),
        };
        preferred.or_else(|| self.eligible().find_map(|member| self.permit(member)))
    }

    fn sticky(&self, last: BackendId) -> Option<BackendPermit> {
        self.permit(self.eligible().find(|member| member.backend.id == last)?)
    }

    /// Takes the first usable member that `next` yields. `next` also yields a number, whose hash
    /// decides whether a member in slow start is skipped.
    fn draw(&self, next: impl FnMut(usize) -> (u32, u64)) -> Option<BackendPermit> {
        (0..DRAWS).map(next).find_map(|(index, number)| {
            let member = self.member(index);
            let taken = self.is_eligible(member) && unit_hash(number) < self.ramp(member);
            taken.then(|| self.permit(member))?
        })
    }

    fn least_loaded(&self) -> Option<BackendPermit> {
        let load = |member: &Member| {
            let active = f64::from(member.backend.load());
            (active + 1.0) / (f64::from(member.weight) * self.ramp(member))
        };
        // Rotate the starting point. Otherwise an idle pool would always choose its first backend.
        let candidates = &self.tier.candidates;
        let turn = self.pool.state.turn.fetch_add(1, Relaxed);
        let (before, after) = candidates.split_at((turn % candidates.len() as u64) as usize);
        let rotated = after.iter().chain(before);
        let (_, best) = rotated
            .map(|&index| self.member(index))
            .filter(|member| self.is_eligible(member) && has_room(member))
            .map(|member| (load(member), member))
            .min_by(|a, b| a.0.total_cmp(&b.0))?;
        self.permit(best)
    }

    /// Picks for `first` without failback, which keeps one backend until it is out of service.
    fn active_backend(&self) -> Option<BackendPermit> {
        if self.pool.settings.balance != (Balance::First { failback: false }) {
            return None;
        }
        let current = &self.pool.state.current;
        let in_service = |member: &&Member| {
            member.backend.id.0 == current.load(Relaxed) && !self.is_ejected(member)
        };
        let candidates = self.pool.tiers.iter().flat_map(|tier| &tier.candidates);
        let active_backend = candidates.map(|&index| self.member(index)).find(in_service);
        let member = match active_backend {
            Some(member) if self.is_eligible(member) => member,
            // The active backend has failed this client. It stays active, since one failure is no
            // reason to move every client.
            Some(_) => return None,
            None => self.eligible().next()?,
        };
        self.pool.state.stay_on(&member.backend);
        self.permit(member)
    }

    fn hash_slot(&self) -> usize {
        match self.pool.settings.balance {
            Balance::ClientIp => client_slot(self.request.client.ip()),
            _ => flow_slot(self.request.client, self.request.destination_port),
        }
    }

    fn eligible(&self) -> impl Iterator<Item = &'a Member> {
        let members = self.tier.candidates.iter().map(|&index| self.member(index));
        members.filter(|member| self.is_eligible(member))
    }

    fn is_eligible(&self, member: &Member) -> bool {
        let can_reach = |from: IpAddr| from.is_ipv4() == member.backend.address.is_ipv4();
        !self.is_ejected(member)
            && !self.request.tried.contains(&member.backend.id)
            && self.request.transparent_source.is_none_or(can_reach)
    }

    fn is_ejected(&self, member: &Member) -> bool {
        self.heed_ejection && self.request.now < self.ejected_until(member)
    }

    fn ejected_until(&self, member: &Member) -> Time {
        let backend = &member.backend;
        backend.ejected_until(self.request.protocol, self.request.local_port)
    }

    /// The share of its weight that a backend in slow start has earned, in (0, 1].
    fn ramp(&self, member: &Member) -> f64 {
        let span = self.pool.settings.slow_start;
        if span.is_zero() {
            return 1.0;
        }
        let readmitted = Some(self.ejected_until(member)).filter(|&at| at > Time::default());
        let earned = |began| self.request.now.since(began).div_duration_f64(span);
        let began = member.up_since.max(readmitted);
        began.map_or(1.0, |began| earned(began).clamp(0.01, 1.0))
    }

    fn permit(&self, member: &Member) -> Option<BackendPermit> {
        let active = &member.backend.stats.active;
        let permit = || {
            BackendPermit::counted(
                self.pool.state.clone(),
                member.backend.clone(),
                self.request.protocol,
                member.mark,
            )
        };
        active.raise_below(own_limit(member)).then(permit)
    }

    fn member(&self, index: u32) -> &'a Member {
        &self.pool.members[index as usize]
    }
}

fn has_room(member: &Member) -> bool {
    own_limit(member).is_none_or(|limit| member.backend.stats.active.get() < limit)
}

/// Returns the backend's limit, less the connections that older processes still serve.
fn own_limit(member: &Member) -> Option<u32> {
    let limit = member.max_connections?;
    Some(limit.saturating_sub(member.backend.elsewhere.load(Relaxed)))
}

/// Spreads any arithmetic progression of numbers evenly over [0, 1).
fn unit_hash(number: u64) -> f64 {
    (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 11) as f64 / (1_u64 << 53) as f64
}
