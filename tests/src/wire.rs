//! A faulty cable between two hosts, made of two TAP devices.
//!
//! It has no offloads, so each frame on it is one segment, and every checksum is really verified.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use crate::tcp::is_ready;
use crate::{Host, Link, millis, sys};

/// How much longer a reordered frame takes.
const DETOUR: Duration = millis(2);
const ETHERTYPE_ARP: [u8; 2] = [8, 6];
const IPPROTO_ICMPV6: u8 = 58;

/// What a wire does to the frames in each direction. It spares ARP and neighbour discovery.
#[derive(Clone, Copy, Default)]
pub struct Faults {
    pub delay: Duration,
    pub lost_percent: u8,
    pub late_percent: u8,
}

pub struct Wire(Arc<Mutex<Faults>>);

impl Wire {
    /// Joins two hosts like [`Host::link_to`]. The wire has no faults at first.
    pub fn between(near: &Host, far: &Host) -> (Self, Link) {
        let device = Host::next_device("tap");
        let [a, b] = [near, far].map(|host| {
            let tap = host.enter(|| sys::open_tap(&device));
            host.ip(&format!("link set {device} txqueuelen 10000 up"));
            Arc::new(tap)
        });
        let faults = Arc::<Mutex<Faults>>::default();
        for (seed, from, to) in [(1, a.clone(), b.clone()), (2, b, a)] {
            let faults = Arc::downgrade(&faults);
            thread::spawn(move || carry(&from, &to, &faults, fastrand::Rng::with_seed(seed)));
        }
        (Self(faults), near.address_link(far, device))
    }

    pub fn set(&self, faults: Faults) {
        *self.0.lock().unwrap() = faults;
    }
}

/// Carries one direction, until the wire is dropped.
fn carry(mut from: &File, mut to: &File, faults: &Weak<Mutex<Faults>>, mut random: fastrand::Rng) {
    let mut in_flight: VecDeque<(Instant, Vec<u8>)> = VecDeque::new();
    let mut buffer = [0; 2048];
    while let Some(faults) = faults.upgrade().map(|faults| *faults.lock().unwrap()) {
        while let Some((_, frame)) = in_flight.pop_front_if(|(due, _)| *due <= Instant::now()) {
            // A device that is down takes nothing.
            let _ = to.write(&frame);
        }
        let next = in_flight.front().map(|&(due, _)| due - Instant::now());
        if !is_ready(from, PollFlags::IN, next.unwrap_or(millis(100))) {
            continue;
        }
        let Ok(len) = from.read(&mut buffer) else {
            return;
        };
        let frame = &buffer[..len];
        let is_ipv6 = frame[14] >> 4 == 6;
        let is_spared = frame[12..14] == ETHERTYPE_ARP || is_ipv6 && frame[20] == IPPROTO_ICMPV6;
        let mut happens = |percent| !is_spared && random.u8(..100) < percent;
        if !happens(faults.lost_percent) {
            let detour = DETOUR * happens(faults.late_percent).into();
            let due = Instant::now() + faults.delay + detour;
            let place = in_flight.partition_point(|&(other, _)| other <= due);
            in_flight.insert(place, (due, frame.to_vec()));
        }
    }
}
