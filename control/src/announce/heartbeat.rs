//! The frames by which a balancer that holds VIPs on a link shows that it runs.
//!
//! One frame speaks for all of a balancer's VIPs, and has an EtherType of its own. Claims at this
//! rate would trip the limits that switches put on ARP. A thread of its own sends the frames, since
//! the `announce` thread may wait for the kernel's routing lock on a busy host.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ringway_host::Mac;
use socket2::{Domain, SockAddr, Socket, Type};

use super::election::{LIFETIME, Peer};
use super::sys;

const INTERVAL: Duration = Duration::from_millis(100);
/// IEEE 802's first EtherType for local use.
const ETHER_TYPE: u16 = 0x88b5;
/// A frame has this, then the sender's MAC address and the hash of its instance's name.
const MAGIC: &[u8] = b"Ringway1";
const MAX_READS: usize = 8192;
const MAX_PEERS: usize = 4096;

pub(super) struct Heartbeats {
    sockets: BTreeMap<u32, Arc<HeartbeatSocket>>,
    /// When each balancer was last heard on each device.
    heard: HashMap<(u32, Peer), Instant>,
    schedule: Arc<Mutex<Schedule>>,
}

/// What the thread sends on each device, and when that was last confirmed.
type Schedule = BTreeMap<u32, (Arc<HeartbeatSocket>, Peer, Instant)>;

struct HeartbeatSocket {
    socket: Socket,
    broadcast: SockAddr,
}

impl Heartbeats {
    /// Starts the thread, which ends when this is dropped.
    pub(super) fn start() -> io::Result<Self> {
        let schedule = Arc::default();
        let shared = Arc::downgrade(&schedule);
        let thread = thread::Builder::new().name("heartbeat".into());
        thread.spawn(move || send_regularly(&shared))?;
        Ok(Self {
            sockets: BTreeMap::new(),
            heard: HashMap::new(),
            schedule,
        })
    }

    /// Listens on a device, unless we do already.
    pub(super) fn open(&mut self, device: u32) -> io::Result<()> {
        if let Entry::Vacant(free) = self.sockets.entry(device) {
            let socket = Socket::new(Domain::PACKET, Type::DGRAM, None)?;
            let broadcast = sys::broadcast(device, ETHER_TYPE);
            socket.bind(&broadcast)?;
            socket.set_nonblocking(true)?;
            let socket = HeartbeatSocket { socket, broadcast };
            free.insert(Arc::new(socket));
        }
        Ok(())
    }

    pub(super) fn retain_devices(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.sockets.retain(|&device, _| is_kept(device));
    }

    /// Has heartbeats sent on a device for an address's lifetime from `now`, the first at once.
    pub(super) fn send_on(&self, device: u32, own: Peer, now: Instant) {
        if let Some(socket) = self.sockets.get(&device) {
            let entry = (socket.clone(), own, now);
            let old = self.schedule.lock().insert(device, entry);
            if old.is_none() {
                socket.send(own);
            }
        }
    }

    /// Reads the heartbeats that have arrived.
    pub(super) fn receive(&mut self, now: Instant) {
        self.heard.retain(|_, &mut heard| now < heard + LIFETIME);
        for (&device, socket) in &self.sockets {
            let mut buffer = [0; 64];
            let read = || {
                let len = (&socket.socket).read(&mut buffer).ok()?;
                Some(decode(&buffer[..len]))
            };
            for peer in std::iter::from_fn(read).take(MAX_READS).flatten() {
                if self.heard.len() < MAX_PEERS || self.heard.contains_key(&(device, peer)) {
                    self.heard.insert((device, peer), now);
                }
            }
        }
    }

    pub(super) fn last_heard(&self, device: u32, peer: Peer) -> Option<Instant> {
        self.heard.get(&(device, peer)).copied()
    }
}

impl HeartbeatSocket {
    fn send(&self, own: Peer) {
        let instance = own.instance.unwrap_or_default().to_be_bytes();
        let frame = [MAGIC, &own.mac.0, &instance].concat();
        // A device that cannot send also fails the claims, which are reported.
        let _ = self.socket.send_to(&frame, &self.broadcast);
    }
}

/// The body of the `heartbeat` thread.
fn send_regularly(schedule: &Weak<Mutex<Schedule>>) {
    while let Some(schedule) = schedule.upgrade() {
        let mut entries = schedule.lock();
        entries.retain(|_, (_, _, confirmed)| confirmed.elapsed() < LIFETIME);
        for (socket, own, _) in entries.values() {
            socket.send(*own);
        }
        drop(entries);
        drop(schedule);
        thread::sleep(INTERVAL);
    }
}

fn decode(frame: &[u8]) -> Option<Peer> {
    let (mac, rest) = frame.strip_prefix(MAGIC)?.split_first_chunk()?;
    Some(Peer {
        mac: Mac(*mac),
        instance: Some(u32::from_be_bytes(*rest.first_chunk()?)),
    })
}
