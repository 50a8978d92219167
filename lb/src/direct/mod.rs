//! Direct server return (DSR): reads packets from a TUN device, and sends them to a backend's
//! Ethernet address.
//!
//! No state is kept for a flow, so every balancer with the same [`VipTable`] chooses alike. Plain
//! threads read the device's queues and send, since io_uring gains nothing here.

mod packet;
mod sys;
#[cfg(test)]
mod tests;
mod vip_table;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Once};
use std::thread::JoinHandle;

use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::io::Errno;

pub use self::sys::open_queue;
pub use self::vip_table::{DsrBackend, L2NextHop, Service, VipTable};
use self::vip_table::{Fragments, Lookup, Target};
use crate::stats::{DropReason, LocalCounter, UnmatchedPacket};

/// The size of `struct virtio_net_hdr`, the header that describes a packet's checksum and
/// segmentation offloads.
const OFFLOAD_LEN: usize = 10;
const ETHERNET_LEN: usize = 14;
const MAX_PACKET_LEN: usize = 40 + 65_535;

/// The device and its threads. They read nothing before the first [`publish`](Self::publish).
pub struct Forwarder(Arc<Shared>);

#[derive(Default)]
#[repr(align(64))]
pub struct ThreadStats {
    pub forwarded: LocalCounter,
    pub unmatched: [LocalCounter; UnmatchedPacket::COUNT],
}

struct Shared {
    table: Mutex<Arc<VipTable>>,
    version: AtomicU64,
    published: Once,
    /// The counters of each thread.
    stats: Box<[ThreadStats]>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// The current TUN device, or `None` once stopped.
    device: Mutex<Option<Arc<Device>>>,
}

/// One instance of the TUN device. Its threads end with it.
struct Device {
    queues: Vec<Arc<OwnedFd>>,
    /// Whether we have released the device, or someone has deleted it.
    is_detached: AtomicBool,
    /// An eventfd that wakes the threads once the device is detached.
    wake: OwnedFd,
}

impl Forwarder {
    /// Makes the device, which is down, with a queue for each worker; or reads the `inherited`
    /// queues of another process's device. Needs CAP_NET_ADMIN and CAP_NET_RAW.
    pub fn start(device: &str, workers: usize, inherited: Vec<OwnedFd>) -> io::Result<Self> {
        /// The kernel's limit on the queues of a TUN device.
        const MAX_QUEUES: usize = 256;
        let tuns = if inherited.is_empty() {
            open_queues(device, workers.min(MAX_QUEUES))?
        } else {
            inherited
        };
        // We keep every inherited queue, even with fewer workers, because the kernel drops the
        // packets of a queue that is closed.
        let threads = 0..tuns.len().min(workers);
        let forwarder = Self(Arc::new(Shared {
            published: Once::new(),
            device: Mutex::default(),
            table: Mutex::default(),
            version: AtomicU64::new(0),
            stats: threads.map(|_| ThreadStats::default()).collect(),
            threads: Mutex::default(),
        }));
        let attached = forwarder.attach(tuns);
        if attached.is_err() {
            forwarder.stop();
        }
        *forwarder.0.device.lock() = Some(attached?);
        Ok(forwarder)
    }

    /// Releases the device and creates a new one, which is down.
    pub fn remake(&self, device: &str) -> io::Result<()> {
        if let Some(current) = &mut *self.0.device.lock() {
            current.detach();
            *current = self.attach(open_queues(device, self.0.stats.len())?)?;
        }
        Ok(())
    }

    /// Whether the threads have lost their device.
    pub fn is_detached(&self) -> bool {
        let is_detached = |device: &Device| device.is_detached.load(Acquire);
        self.0.device.lock().as_deref().is_none_or(is_detached)
    }

    pub fn publish(&self, table: VipTable) {
        *self.0.table.lock() = Arc::new(table);
        self.0.version.fetch_add(1, Release);
        self.0.published.call_once(|| ());
    }

    /// The device's queues, for a successor.
    pub fn descriptors(&self) -> Vec<Arc<OwnedFd>> {
        let device = self.0.device.lock().clone();
        device.map_or_else(Vec::new, |device| device.queues.clone())
    }

    /// Releases the device, and waits until each thread has sent the packet that it had read.
    pub fn stop(&self) {
        if let Some(device) = self.0.device.lock().take() {
            device.detach();
        }
        self.0.published.call_once(|| ());
        for thread in self.0.threads.lock().drain(..) {
            let _ = thread.join();
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.0.device.lock().is_none()
    }

    pub fn stats(&self) -> &[ThreadStats] {
        &self.0.stats
    }

    /// Starts the threads that read these queues.
    fn attach(&self, tuns: Vec<OwnedFd>) -> io::Result<Arc<Device>> {
        let device = Arc::new(Device {
            queues: tuns.into_iter().map(Arc::new).collect(),
            is_detached: AtomicBool::new(false),
            wake: eventfd(0, EventfdFlags::CLOEXEC)?,
        });
        let start = |index| {
            let sender = sys::open_sender()?;
            let shared = self.0.clone();
            let device = device.clone();
            let thread = std::thread::Builder::new().name(format!("packets-{index}"));
            thread.spawn(move || serve(&shared, &device, index, &sender))
        };
        let mut threads = self.0.threads.lock();
        threads.retain(|thread| !thread.is_finished());
        for index in 0..self.0.stats.len() {
            threads.push(start(index).inspect_err(|_| device.detach())?);
        }
        Ok(device)
    }
}

impl Device {
    fn detach(&self) {
        self.is_detached.store(true, Release);
        let _ = rustix::io::write(&self.wake, &1_u64.to_ne_bytes());
    }
}

fn open_queues(device: &str, count: usize) -> io::Result<Vec<OwnedFd>> {
    let open = |index| sys::open_queue(device, index == 0);
    (0..count).map(open).collect()
}

/// Forwards from one thread's share of the queues, a packet from each in turn.
fn serve(shared: &Shared, device: &Device, thread: usize, sender: &OwnedFd) {
    let tuns = device.queues[thread..].iter().step_by(shared.stats.len());
    let watched = tuns.clone().map(Arc::as_ref).chain([&device.wake]);
    let mut watched = Vec::from_iter(watched.map(|fd| PollFd::new(fd, PollFlags::IN)));
    let mut empty_in_a_row = 0;
    let mut buffer = vec![0; ETHERNET_LEN + OFFLOAD_LEN + MAX_PACKET_LEN];
    let mut version = 0;
    let mut table = Arc::<VipTable>::default();
    let mut fragments = Fragments::default();
    let stats = &shared.stats[thread];
    shared.published.wait();
    let turns = tuns.clone().cycle();
    for tun in turns.take_while(|_| !device.is_detached.load(Acquire)) {
        // Leave room for the Ethernet header, so that the packet need not move.
        let frame = match rustix::io::read(tun, &mut buffer[ETHERNET_LEN..]) {
            Ok(len) if len > OFFLOAD_LEN => &mut buffer[..ETHERNET_LEN + len],
            // Someone has deleted the device.
            Err(Errno::BADFD | Errno::FAULT) => return device.detach(),
            Err(Errno::AGAIN) => {
                empty_in_a_row += 1;
                if empty_in_a_row == tuns.len() {
                    empty_in_a_row = 0;
                    let _ = poll(&mut watched, None);
                }
                continue;
            }
            _ => continue,
        };
        empty_in_a_row = 0;
        let latest = shared.version.load(Acquire);
        if std::mem::replace(&mut version, latest) != latest {
            table = shared.table.lock().clone();
        }
        let packet = &frame[ETHERNET_LEN + OFFLOAD_LEN..];
        let len = packet.len() as u64;
        let (service, outcome) = match table.lookup(packet, &mut fragments) {
            Lookup::Ignore => continue,
            Lookup::Unmatched(cause) => {
                stats.unmatched[cause].add(1);
                continue;
            }
            Lookup::Found(service, target) => (service, target),
        };
        let sent = outcome.and_then(|target| send(sender, frame, &target).map(|()| target.backend));
        let traffic = service.listener.state.stats.traffic.of_direct(thread);
        match sent {
            Ok(DsrBackend { backend, .. }) => {
                stats.forwarded.add(1);
                traffic.forwarded.add_packets(1, len);
                backend.stats.traffic.of_direct(thread).add_packets(1, len);
            }
            Err(cause) => traffic.drops[cause].add(1),
        }
    }
}

fn send(sender: &OwnedFd, frame: &mut [u8], target: &Target<'_>) -> Result<(), DropReason> {
    let ether_type = add_ethernet_header(frame, target.next_hop);
    match sys::send(sender, target.next_hop.device, ether_type, frame) {
        Ok(()) => Ok(()),
        Err(Errno::MSGSIZE) => Err(DropReason::TooBig),
        Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => Err(DropReason::SendOverflow),
        Err(_) => Err(DropReason::Unreachable),
    }
}

/// Inserts the Ethernet header, and returns the EtherType. `frame` holds spare room, the offload
/// header and the packet; afterwards it holds the offload header, the Ethernet header and the
/// packet.
fn add_ethernet_header(frame: &mut [u8], next_hop: &L2NextHop) -> u16 {
    frame.copy_within(ETHERNET_LEN..ETHERNET_LEN + OFFLOAD_LEN, 0);
    // `hdr_len` and `csum_start` count from the start of the frame, and are 0 if unused.
    for at in [2, 6] {
        let offset = u16::from_ne_bytes([frame[at], frame[at + 1]]);
        if offset != 0 {
            let moved = offset.saturating_add(ETHERNET_LEN as u16);
            frame[at..at + 2].copy_from_slice(&moved.to_ne_bytes());
        }
    }
    let (header, packet) = frame[OFFLOAD_LEN..].split_at_mut(ETHERNET_LEN);
    let ether_type = match packet[0] >> 4 {
        4 => libc::ETH_P_IP as u16,
        _ => libc::ETH_P_IPV6 as u16,
    };
    header[..6].copy_from_slice(&next_hop.destination);
    header[6..12].copy_from_slice(&next_hop.source);
    header[12..].copy_from_slice(&ether_type.to_be_bytes());
    ether_type
}
