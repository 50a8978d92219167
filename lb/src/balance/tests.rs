//! Tests of the balancing methods, passive health and affinity.

use std::net::SocketAddr;
use std::time::Duration;

use super::*;
use crate::addr::Protocol;
use crate::time::Time;

const NOW: Time = Time(100_000_000);

fn members(weights: &[u32]) -> Vec<Member> {
    let member = |(n, &weight)| Member {
        weight,
        ..Member::new(Backend::new("", ([10, 0, 0, n], 80).into(), 1))
    };
    (0..).zip(weights).map(member).collect()
}

fn settings(balance: Balance) -> PoolSettings {
    PoolSettings {
        balance,
        ..PoolSettings::default()
    }
}

fn pool(balance: Balance, members: &[Member]) -> Pool {
    Pool::new(PoolState::new(""), settings(balance), members.to_vec())
}

fn permit(pool: &Pool, client: u32) -> Result<BackendPermit, PickError> {
    let client = SocketAddr::from((client.to_be_bytes(), 4000));
    pool.pick(&Request {
        protocol: Protocol::Tcp,
        transparent_source: None,
        client,
        destination_port: 443,
        local_port: 443,
        tried: &[],
        now: NOW,
    })
}

fn number(permit: &BackendPermit) -> usize {
    match permit.backend.address {
        SocketAddr::V4(address) => address.ip().octets()[3].into(),
        SocketAddr::V6(_) => unreachable!(),
    }
}

fn picks(pool: &Pool, count: u32) -> Vec<usize> {
    (0..count)
        .map(|client| number(&permit(pool, client).unwrap()))
        .collect()
}

fn shares(picks: &[usize], backends: usize) -> Vec<usize> {
    (0..backends)
        .map(|n| picks.iter().filter(|&&pick| pick == n).count())
        .collect()
}

fn eject(member: &Member) {
    let passive = PassiveHealth {
        fall: 1,
        ..PassiveHealth::default()
    };
    assert!(
        member
            .backend
            .record_failure(Protocol::Tcp, 443, Step::Connect, Some(passive), NOW)
    );
}

#[test]
fn round_robin_is_exact_in_each_cycle_and_spread_within_it() {
    assert_eq!(
        picks(&pool(Balance::RoundRobin, &members(&[7, 7, 7])), 4),
        [0, 1, 2, 0]
    );
    let cycle = picks(&pool(Balance::RoundRobin, &members(&[50, 31, 0, 19])), 100);
    assert_eq!(shares(&cycle, 4), [50, 31, 0, 19]);
    assert!(
        cycle
            .windows(4)
            .all(|run| run.iter().any(|&pick| pick != run[0]))
    );
}

#[test]
fn least_connections_follows_the_weights() {
    let pool = pool(Balance::LeastConnections, &members(&[1, 3]));
    let held: Vec<_> = (0..40)
        .map(|client| permit(&pool, client).unwrap())
        .collect();
    assert_eq!(
        shares(&held.iter().map(number).collect::<Vec<_>>(), 2),
        [10, 30]
    );
}

#[test]
fn maglev_ignores_order_follows_weights_and_moves_few() {
    let mut ten = members(&[1; 10]);
    let before = picks(&pool(Balance::Maglev, &ten), 20_000);
    ten.reverse();
    assert_eq!(picks(&pool(Balance::Maglev, &ten), 20_000), before);

    ten.retain(|member| member.backend.address != ([10, 0, 0, 4], 80).into());
    let after = picks(&pool(Balance::Maglev, &ten), 20_000);
    let moved = before
        .iter()
        .zip(&after)
        .filter(|&(&was, &is)| was != 4 && was != is)
        .count();
    assert!(
        moved < 18_000 / 100,
        "{moved} clients of other backends moved"
    );

    let weighted = pool(Balance::Maglev, &members(&[1, 3]));
    let light = weighted
        .maglev_slots()
        .unwrap()
        .iter()
        .filter(|&&owner| weighted.members()[owner as usize].weight == 1)
        .count();
    assert!(light.abs_diff(MAGLEV_SLOTS / 4) <= 1);
}

/// If this fails, clients would change backend during an upgrade.
#[test]
#[cfg(target_endian = "little")]
fn maglev_chooses_as_every_release_has() {
    let members = members(&[1, 2, 1, 1, 3]);
    assert_eq!(
        picks(&pool(Balance::Maglev, &members), 16),
        [1, 4, 2, 3, 4, 1, 3, 3, 1, 1, 3, 1, 4, 0, 1, 4]
    );
    assert_eq!(
        picks(&pool(Balance::ClientIp, &members), 16),
        [1, 1, 1, 2, 1, 4, 3, 4, 1, 4, 1, 3, 4, 4, 1, 2]
    );
    assert_eq!(
        flow_slot("[2001:db8::7]:4000".parse().unwrap(), 443),
        11_192
    );
}

#[test]
fn backups_then_ejected_backends_are_the_last_resorts() {
    let mut members = members(&[1, 1, 1]);
    members[2].backup = true;
    let pool = pool(Balance::RoundRobin, &members);
    eject(&members[0]);
    assert_eq!(picks(&pool, 3), [1, 1, 1]);
    eject(&members[1]);
    assert_eq!(picks(&pool, 3), [2, 2, 2]);
    eject(&members[2]);
    assert_eq!(shares(&picks(&pool, 4), 3), [2, 2, 0]);
}

#[test]
fn a_full_pool_waits_and_a_dead_one_refuses_unless_told_to_try() {
    let mut members = members(&[1]);
    members[0].max_connections = Some(1);
    let limited = pool(Balance::RoundRobin, &members);
    let held = permit(&limited, 0).unwrap();
    assert_eq!(permit(&limited, 1).err(), Some(PickError::Wait));
    drop(held);
    assert!(permit(&limited, 1).is_ok());

    members[0].status = Status::Down;
    assert_eq!(
        permit(&pool(Balance::RoundRobin, &members), 0).err(),
        Some(PickError::NoBackend)
    );
    let trying = PoolSettings {
        on_all_down: OnAllDown::Try,
        ..PoolSettings::default()
    };
    assert!(permit(&Pool::new(PoolState::new(""), trying, members), 0).is_ok());
}

#[test]
fn first_returns_to_a_recovered_backend_only_with_failback() {
    for (failback, expected) in [(true, 0), (false, 1)] {
        let (state, mut members) = (PoolState::new(""), members(&[1, 1]));
        let mut pick_with_first = |status| {
            members[0].status = status;
            picks(
                &Pool::new(
                    state.clone(),
                    settings(Balance::First { failback }),
                    members.clone(),
                ),
                1,
            )[0]
        };
        assert_eq!(
            [Status::Up, Status::Down, Status::Up].map(&mut pick_with_first),
            [0, 1, expected]
        );
    }
}

#[test]
fn first_without_failback_moves_on_even_with_no_client_to_see_it() {
    let (state, mut members) = (PoolState::new(""), members(&[1, 1]));
    let pools = [Status::Up, Status::Down, Status::Up].map(|status| {
        members[0].status = status;
        Pool::new(
            state.clone(),
            settings(Balance::First { failback: false }),
            members.clone(),
        )
    });
    assert_eq!(picks(&pools[2], 1), [1]);
}

#[test]
fn slow_start_gives_a_share_that_follows_the_ramp() {
    for balance in [Balance::RoundRobin, Balance::Maglev] {
        let mut members = members(&[1, 1]);
        members[1].up_since = Some(NOW.before(Duration::from_secs(1)));
        let settings = PoolSettings {
            slow_start: Duration::from_secs(10),
            ..settings(balance)
        };
        let share = shares(
            &picks(&Pool::new(PoolState::new(""), settings, members), 2200),
            2,
        )[1];
        assert!(
            (150..250).contains(&share),
            "{balance:?} gave {share} of 2200"
        );
    }
}

#[test]
fn affinity_is_bounded_and_makes_room_as_clients_time_out() {
    let settings = PoolSettings {
        affinity: Some(Duration::from_secs(60)),
        ..PoolSettings::default()
    };
    let pool = Pool::new(PoolState::new(""), settings, members(&[1, 1, 1]));
    let clients = affinity::MAX_CLIENTS as u32;
    let first = picks(&pool, clients + 2);
    assert_eq!(picks(&pool, clients), first[..clients as usize]);
    let table = pool.state().affinity().unwrap();
    assert_eq!(
        (table.clients(), table.overflows.get()),
        (affinity::MAX_CLIENTS, 2)
    );

    let later = Request {
        protocol: Protocol::Tcp,
        transparent_source: None,
        client: ([192, 0, 2, 1], 4000).into(),
        destination_port: 443,
        local_port: 443,
        tried: &[],
        now: NOW + Duration::from_secs(60),
    };
    pool.pick(&later).unwrap();
    assert_eq!((table.clients(), table.overflows.get()), (1, 2));
}
