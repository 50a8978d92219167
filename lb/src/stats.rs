//! Counters that the workers write and anyone may read.
//!
//! What changes per read or datagram is kept per worker, in [`Traffic`]. What changes when a
//! connection opens or closes is shared.

mod inherit;

use std::ops::Index;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::inherit::{Count, Counters, Counts, Visitor};

/// An enum that indexes counters, with the label that each variant has in metrics and logs.
macro_rules! labels {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $label:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Eq, PartialEq)]
        pub enum $name { $($(#[$doc])* $variant,)+ }

        impl $name {
            pub const ALL: [Self; Self::COUNT] = [$(Self::$variant,)+];
            pub const COUNT: usize = [$($label,)+].len();

            pub fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)+ }
            }
        }

        impl<T> Index<$name> for [T; $name::COUNT] {
            type Output = T;

            fn index(&self, label: $name) -> &T {
                &self[label as usize]
            }
        }

        impl<T> std::ops::IndexMut<$name> for [T; $name::COUNT] {
            fn index_mut(&mut self, label: $name) -> &mut T {
                &mut self[label as usize]
            }
        }
    };
}

labels! {
    Direction {
        ToBackend = "to_backend",
        ToClient = "to_client",
    }
}

labels! {
    /// Why a TCP connection did not end with a FIN from each side.
    TcpError {
        Denied = "denied",
        ListenerLimit = "listener_limit",
        ClientLimit = "client_limit",
        TotalLimit = "total_limit",
        RateLimit = "rate_limit",
        ClientRateLimit = "client_rate_limit",
        ProxyMissing = "proxy_missing",
        ProxyMalformed = "proxy_malformed",
        ProxyTooLong = "proxy_too_long",
        ProxyChecksum = "proxy_checksum",
        ProxyTimeout = "proxy_timeout",
        /// The client does not speak TLS.
        TlsMissing = "tls_missing",
        TlsMalformed = "tls_malformed",
        TlsTooLong = "tls_too_long",
        TlsTimeout = "tls_timeout",
        TlsUnknownName = "tls_unknown_name",
        TlsHandshake = "tls_handshake",
        TlsClientCertificate = "tls_client_certificate",
        NoBackend = "no_backend",
        QueueTimeout = "queue_timeout",
        QueueFull = "queue_full",
        /// The backend's address is the one that the client came in on.
        Loop = "loop",
        OutOfResources = "out_of_resources",
        ClientReset = "client_reset",
        BackendReset = "backend_reset",
        /// Keepalive or retransmission gave up.
        ClientVanished = "client_vanished",
        BackendVanished = "backend_vanished",
        /// A bad record or a fatal alert, after the handshake.
        ClientTlsError = "client_tls_error",
        BackendTlsError = "backend_tls_error",
        /// TLS 1.2 has sent as many records as one AES-GCM key may protect.
        TlsRecordLimit = "tls_record_limit",
        /// A FIN without close_notify.
        ClientTruncated = "client_truncated",
        BackendTruncated = "backend_truncated",
        IdleTimeout = "idle_timeout",
        HalfCloseTimeout = "half_close_timeout",
        BackendRemoved = "backend_removed",
        BackendDown = "backend_down",
        /// An operator has ended it.
        Killed = "killed",
        Shutdown = "shutdown",
    }
}

labels! {
    /// Why a datagram was not forwarded.
    DropReason {
        Denied = "denied",
        RateLimit = "rate_limit",
        ClientRateLimit = "client_rate_limit",
        ProxyMissing = "proxy_missing",
        ProxyMalformed = "proxy_malformed",
        ProxyTooLong = "proxy_too_long",
        ProxyChecksum = "proxy_checksum",
        NoBackend = "no_backend",
        Loop = "loop",
        OutOfResources = "out_of_resources",
        TooBig = "too_big",
        /// The kernel dropped the datagram before we read it. This is counted up to a second late.
        ReceiveOverflow = "receive_overflow",
        SendOverflow = "send_overflow",
        Unreachable = "unreachable",
        TlsMalformed = "tls_malformed",
        TlsTooLong = "tls_too_long",
        TlsTimeout = "tls_timeout",
        TlsUnknownName = "tls_unknown_name",
        QuicUnknownId = "quic_unknown_id",
        QuicUnknownVersion = "quic_unknown_version",
        QuicHoldLimit = "quic_hold_limit",
        QuicFlowLimit = "quic_flow_limit",
    }
}

labels! {
    /// Why a session that had earned offload stayed in the relay.
    NotOffloaded {
        /// The programs are not loaded.
        Unavailable = "unavailable",
        Mode = "mode",
        Tls = "tls",
        /// Each datagram has a PROXY header, must be counted or read, or may come from another port.
        PerDatagram = "per_datagram",
        Family = "family",
        /// The programs do not see a leg's packets as its socket does, or not on one device.
        Path = "path",
        Timestamps = "timestamps",
        Sack = "sack",
        Ecn = "ecn",
        Mss = "mss",
        Distance = "distance",
        Closing = "closing",
        /// There was no moment at which all bytes had been acknowledged.
        Busy = "busy",
        Full = "full",
    }
}

labels! {
    BackendError {
        Refused = "refused",
        Timeout = "timeout",
        Unreachable = "unreachable",
        Reset = "reset",
        Loop = "loop",
        Tls = "tls",
    }
}

labels! {
    /// How a client's TLS session came about.
    Handshake {
        Full = "full",
        Resumed = "resumed",
    }
}

labels! {
    /// A resource of ours that can run out.
    Resource {
        Descriptors = "descriptors",
        Ports = "ports",
        Memory = "memory",
        /// A worker's receive buffers. When they run out, reads wait for the worker's next turn.
        Buffers = "buffers",
        /// A worker's splice pipes. When they run out, streams share the last one and move less at
        /// a time.
        Pipes = "pipes",
        /// An io_uring completion queue. When it is full, the kernel uses a slower overflow list.
        Completions = "completions",
    }
}

labels! {
    /// Why a packet that came to a DSR address belongs to no listener.
    UnmatchedPacket {
        Malformed = "malformed",
        NoListener = "no_listener",
        /// Several listeners share the address, and the datagram's first fragment has not been
        /// seen.
        Fragment = "fragment",
    }
}

pub struct ListenerStats {
    /// Every TCP connection accepted, refused ones too.
    pub connections: Counter,
    pub connections_active: Gauge,
    /// The connections that waited in the backlog for room under a limit.
    pub connections_delayed: Counter,
    pub errors: [Counter; TcpError::COUNT],
    pub handshakes: [Counter; Handshake::COUNT],
    pub flows: Counter,
    pub flows_active: Gauge,
    pub flows_evicted: Counter,
    /// The flows that began with a connection ID that was known from another address.
    pub quic_rebindings: Counter,
    pub quic_datagrams_held: Gauge,
    /// The connections and flows that the kernel has carried, and those that it carries now.
    pub offloaded: Counter,
    pub offloaded_active: Gauge,
    pub not_offloaded: [Counter; NotOffloaded::COUNT],
    pub traffic: PerWorker<ListenerTraffic>,
}

pub struct BackendStats {
    /// TCP connections that were established, and UDP flows.
    pub connections: Counter,
    /// The sessions that count against the limit, including connections that are still being
    /// dialled. A renamed backend shares this gauge.
    pub active: Arc<Gauge>,
    pub errors: [Counter; BackendError::COUNT],
    pub ejections: Counter,
    pub connect_time: Histogram,
    pub traffic: PerWorker<Traffic>,
}

#[derive(Default)]
#[repr(align(64))]
pub struct WorkerStats {
    pub connections: LocalCounter,
    pub exhausted: [LocalCounter; Resource::COUNT],
    /// A count that grows at least once a second, unless the worker is stuck.
    pub heartbeats: LocalCounter,
}

/// Counts of forwarded payload, without PROXY headers.
#[derive(Default)]
#[repr(align(64))]
pub struct Traffic {
    pub bytes: [LocalCounter; Direction::COUNT],
    pub datagrams: [LocalCounter; Direction::COUNT],
}

#[derive(Default)]
pub struct ListenerTraffic {
    pub forwarded: Traffic,
    pub spliced_bytes: LocalCounter,
    pub offloaded_bytes: LocalCounter,
    pub segmented_datagrams: LocalCounter,
    pub drops: [LocalCounter; DropReason::COUNT],
}

/// One `T` for each worker, made when that worker first needs it.
pub struct PerWorker<T> {
    workers: Box<[OnceLock<Arc<T>>]>,
    /// The counters of DSR: one `T` for each thread that reads the TUN device, and a last one for
    /// the nftables fast path.
    direct: OnceLock<Box<[T]>>,
    /// What earlier processes have counted.
    inherited: OnceLock<Box<T>>,
}

/// A count with any number of writers.
#[derive(Default)]
pub struct Counter(AtomicU64);

/// A count with one writer, which spares it a locked instruction.
#[derive(Default)]
pub struct LocalCounter(AtomicU64);

#[derive(Default)]
pub struct Gauge(AtomicU32);

#[derive(Default)]
pub struct Histogram {
    /// The samples in each bucket, not cumulative. The last is for those above all
    /// [`Self::BOUNDS`].
    pub buckets: [Counter; Self::BOUNDS.len() + 1],
    pub sum_micros: Counter,
}

impl ListenerStats {
    /// Counts what nftables has forwarded. Only one thread may call this.
    pub fn add_from_kernel(&self, direction: Direction, datagrams: u64, bytes: u64) {
        let forwarded = &self.traffic.of_fast_path().forwarded;
        forwarded.datagrams[direction].add(datagrams);
        forwarded.bytes[direction].add(bytes);
    }

    pub(crate) fn new(workers: usize) -> Self {
        Self {
            connections: Counter::default(),
            connections_active: Gauge::default(),
            connections_delayed: Counter::default(),
            errors: TcpError::ALL.map(|_| Counter::default()),
            handshakes: Default::default(),
            flows: Counter::default(),
            flows_active: Gauge::default(),
            flows_evicted: Counter::default(),
            quic_rebindings: Counter::default(),
            quic_datagrams_held: Gauge::default(),
            offloaded: Counter::default(),
            offloaded_active: Gauge::default(),
            not_offloaded: Default::default(),
            traffic: PerWorker::new(workers),
        }
    }
}

impl BackendStats {
    /// Counts what nftables has forwarded. Only one thread may call this.
    pub fn add_fast_path(&self, packets: u64, bytes: u64) {
        self.traffic.of_fast_path().add_packets(packets, bytes);
    }

    pub(crate) fn new(workers: usize) -> Self {
        Self {
            connections: Counter::default(),
            active: Arc::default(),
            errors: Default::default(),
            ejections: Counter::default(),
            connect_time: Histogram::default(),
            traffic: PerWorker::new(workers),
        }
    }
}

impl Traffic {
    /// Counts DSR traffic, which is whole packets and only those that go to a backend.
    pub(crate) fn add_packets(&self, packets: u64, bytes: u64) {
        self.datagrams[Direction::ToBackend].add(packets);
        self.bytes[Direction::ToBackend].add(bytes);
    }
}

impl<T: Default> PerWorker<T> {
    /// Adds up one count over all workers.
    pub fn sum(&self, count: impl Fn(&T) -> &LocalCounter) -> u64 {
        let workers = self.workers.iter().filter_map(OnceLock::get);
        let direct = self.direct.get().into_iter().flatten();
        let shards = workers.map(Arc::as_ref).chain(direct);
        let shards = shards.chain(self.inherited.get().map(Box::as_ref));
        shards.map(|shard| count(shard).get()).sum()
    }

    pub(crate) fn of(&self, worker: usize) -> &Arc<T> {
        self.workers[worker].get_or_init(Arc::default)
    }

    pub(crate) fn of_direct(&self, thread: usize) -> &T {
        let shards = || (0..=self.workers.len()).map(|_| T::default()).collect();
        &self.direct.get_or_init(shards)[thread]
    }

    fn of_fast_path(&self) -> &T {
        self.of_direct(self.workers.len())
    }

    fn new(workers: usize) -> Self {
        Self {
            workers: (0..workers).map(|_| OnceLock::new()).collect(),
            direct: OnceLock::new(),
            inherited: OnceLock::new(),
        }
    }
}

impl Counter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }
}

impl LocalCounter {
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }
}

// A gauge is sequentially consistent to prevent a lost wake-up: either a client that joins a queue
// sees the freed capacity, or the connection that closes sees the queued client.
impl Gauge {
    pub fn get(&self) -> u32 {
        self.0.load(SeqCst)
    }

    /// Adds one, unless that would pass `limit`.
    pub(crate) fn raise_below(&self, limit: Option<u32>) -> bool {
        let Some(limit) = limit else {
            self.raise();
            return true;
        };
        let next = |count: u32| (count < limit).then_some(count + 1);
        self.0.fetch_update(SeqCst, SeqCst, next).is_ok()
    }

    pub(crate) fn raise(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub(crate) fn lower(&self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Histogram {
    pub const BOUNDS: [Duration; 9] = [
        Duration::from_micros(250),
        Duration::from_millis(1),
        Duration::from_micros(2500),
        Duration::from_millis(10),
        Duration::from_millis(25),
        Duration::from_millis(100),
        Duration::from_millis(250),
        Duration::from_secs(1),
        Duration::from_millis(2500),
    ];

    pub(crate) fn record(&self, sample: Duration) {
        self.buckets[Self::BOUNDS.partition_point(|&bound| bound < sample)].add(1);
        self.sum_micros.add(sample.as_micros() as u64);
    }
}
