//! The host's side of direct server return (DSR): a TUN device that can take any packet for a VIP,
//! and ahead of it an nftables fast path for the plain ones.
//!
//! The `direct` thread applies each change of the listeners and their pools, and scans the host's
//! devices and neighbours once a second.

mod fast_path;
mod ruleset;
mod topology;

use std::net::IpAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ringway_config::schema::{self, Encapsulation, Settings};
use ringway_host::{Device, Error, Family, Feature, HostState, IpVersion, Rtnetlink};
use ringway_lb::direct::{self, DsrBackend, Forwarder, VipTable};
use ringway_lb::{Listener, Pool};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use self::fast_path::FastPath;
pub(crate) use self::topology::tunnel_mac;
use self::topology::{MIN_MTU, Topology};
use crate::fds::InheritedFds;
use crate::protocol::handover::FdKind;

const SCAN_INTERVAL: Duration = Duration::from_secs(1);
/// How long the old process's fast path may keep serving while our first health checks run.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(3);

const FEATURE: &str = "direct";
/// How long a refused reload waits for the kernel to remove the device.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(2);

/// The handle to DSR. It does nothing until a listener needs it.
pub(crate) struct Direct {
    options: Options,
    /// The services last published, and their version.
    wanted: watch::Sender<(u64, Arc<[Service]>)>,
    shared: OnceLock<Arc<Shared>>,
    /// The runtime of the `direct` thread. The thread never ends, so it is reused after a refused
    /// reload.
    runtime: OnceLock<Handle>,
}

/// The TUN device and its threads, created but not yet serving.
pub(super) struct Pending {
    forwarder: Forwarder,
    rtnetlink: Rtnetlink,
    runtime: Handle,
}

/// A direct-return listener with its current pool.
#[derive(Clone)]
pub(crate) struct Service {
    pub(crate) spec: Arc<schema::Listener>,
    pub(crate) listener: Arc<Listener>,
    pub(crate) pool: Arc<Pool>,
    pub(crate) encapsulation: Encapsulation,
}

/// What the `direct` thread shares with the rest of the process.
pub(crate) struct Shared {
    pub(crate) forwarder: Forwarder,
    /// The packets that nftables has forwarded, as of the last scan.
    pub(crate) fast_packets: AtomicU64,
    /// The version of the services that was last applied, and the outcome.
    progress: watch::Sender<(u64, Result<(), Error>)>,
}

#[derive(Clone)]
struct Options {
    host_state: HostState,
    workers: usize,
    fast_path: bool,
    vxlan_id: u32,
    vxlan_port: u16,
}

impl Direct {
    pub(super) fn new(host_state: &HostState, settings: &Settings) -> Self {
        Self {
            options: Options {
                host_state: host_state.clone(),
                workers: settings.workers as usize,
                fast_path: settings.fast_path,
                vxlan_id: settings.vxlan_id,
                vxlan_port: settings.vxlan_port,
            },
            wanted: watch::Sender::default(),
            shared: OnceLock::new(),
            runtime: OnceLock::new(),
        }
    }

    /// Creates the TUN device, and leaves it down. Follow with [`start`](Self::start) or, also
    /// after an error, with [`abandon`](Self::abandon).
    pub(super) async fn prepare(&self, inherited_fds: &InheritedFds) -> Result<Pending, Error> {
        let queues = inherited_fds.take_all(FdKind::DirectQueue);
        if queues.is_empty() {
            // Applying an empty table acquires the instance's lock, which we must hold before we
            // create a device with the instance's name.
            let feature = self.options.host_state.feature(FEATURE);
            feature.edit(|state| _ = state.table(Family::Inet));
            feature.applied().await?;
        }
        let runtime = match self.runtime.get() {
            Some(runtime) => runtime,
            None => {
                let runtime = crate::task::runtime_thread("direct")
                    .map_err(|error| Error::system("start a thread", error))?;
                self.runtime.get_or_init(|| runtime)
            }
        };
        let rtnetlink = Rtnetlink::open()?;
        let tun = self.options.tun();
        let forwarder = Forwarder::start(tun.as_str(), self.options.workers, queues);
        Ok(Pending {
            forwarder: forwarder.map_err(|error| tun_error(&tun, error))?,
            rtnetlink,
            runtime: runtime.clone(),
        })
    }

    /// Starts to apply the published services.
    pub(super) fn start(&self, pending: Pending) {
        let shared = self.shared.get_or_init(|| {
            Arc::new(Shared {
                forwarder: pending.forwarder,
                fast_packets: AtomicU64::new(0),
                progress: watch::Sender::new((0, Ok(()))),
            })
        });
        let sync = DsrSync {
            fast_path: FastPath::new(&self.options.host_state),
            options: self.options.clone(),
            shared: shared.clone(),
            topology: Topology::default(),
            rtnetlink: pending.rtnetlink,
            feature: self.options.host_state.feature(FEATURE),
            lacks_device: false,
        };
        pending.runtime.spawn(sync.run(self.wanted.subscribe()));
    }

    /// Undoes [`prepare`](Self::prepare), and waits for the device to go.
    pub(super) async fn abandon(&self, pending: Option<Pending>) {
        if let Some(pending) = pending {
            // The device goes when the last thread has closed its queue.
            pending.forwarder.stop();
            let deadline = Instant::now() + REMOVAL_TIMEOUT;
            let is_there = || matches!(pending.rtnetlink.link(&self.options.tun()), Ok(Some(_)));
            while is_there() && Instant::now() < deadline {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        }
        self.options.host_state.feature(FEATURE).remove();
    }

    /// Returns the shared state, or `None` until some listener has needed DSR.
    pub(crate) fn running(&self) -> Option<&Shared> {
        self.shared.get().map(|shared| &**shared)
    }

    /// Hands the current services to the `direct` thread, if they have changed.
    pub(crate) fn publish(&self, services: Vec<Service>) {
        self.wanted.send_if_modified(|(version, wanted)| {
            let is_same = |(old, new): (&Service, &Service)| {
                Arc::ptr_eq(&old.listener, &new.listener) && Arc::ptr_eq(&old.pool, &new.pool)
            };
            if wanted.len() == services.len() && wanted.iter().zip(&services).all(is_same) {
                return false;
            }
            *version += 1;
            *wanted = services.into();
            true
        });
    }

    /// Waits until the services last published are in force. Returns at once while another process
    /// owns the host state.
    pub(crate) async fn applied(&self) -> Result<(), Error> {
        let is_ours = |shared: &&Arc<Shared>| {
            !self.options.host_state.is_suspended() && !shared.forwarder.is_stopped()
        };
        let Some(shared) = self.shared.get().filter(is_ours) else {
            return Ok(());
        };
        let version = self.wanted.borrow().0;
        let mut progress = shared.progress.subscribe();
        let done = progress.wait_for(|(done, _)| *done >= version).await;
        done.map_or(Ok(()), |done| done.1.clone())
    }
}

impl Service {
    fn addresses(&self) -> impl Iterator<Item = (IpAddr, &schema::Listen)> {
        let listens = self.spec.listen.iter();
        listens.filter_map(|listen| Some((listen.host.ip()?, listen)))
    }

    fn addresses_in(&self, version: IpVersion) -> impl Iterator<Item = (IpAddr, &schema::Listen)> {
        let addresses = self.addresses();
        addresses.filter(move |(ip, _)| IpVersion::of(*ip) == version)
    }

    fn backends(&self) -> impl Iterator<Item = (IpAddr, Encapsulation)> {
        let members = self.pool.members().iter();
        members.map(|member| (member.backend.address.ip(), self.encapsulation))
    }
}

impl Options {
    fn tun(&self) -> Device {
        self.host_state.instance().device('t')
    }

    fn tunnel(&self, version: IpVersion) -> Device {
        self.host_state.instance().device(version.pick('4', '6'))
    }
}

/// The task that keeps the host, the forwarder and the fast path in line with the services.
struct DsrSync {
    options: Options,
    shared: Arc<Shared>,
    rtnetlink: Rtnetlink,
    feature: Feature,
    topology: Topology,
    fast_path: FastPath,
    /// The loss of the TUN device has been logged, and it has not been made again yet.
    lacks_device: bool,
}

impl DsrSync {
    async fn run(mut self, mut wanted: watch::Receiver<(u64, Arc<[Service]>)>) {
        let _ = wanted.wait_for(|(version, _)| *version > 0).await;
        let is_warm = |(_, services): &(u64, Arc<[Service]>)| {
            !services.iter().any(|service| service.pool.is_starting())
        };
        let _ = timeout(WARM_UP_TIMEOUT, wanted.wait_for(is_warm)).await;
        let mut applied_version = 0;
        let mut outcome = Ok(());
        loop {
            // While suspended, the device and the tables are another process's.
            self.options.host_state.until_resumed().await;
            let (version, services) = wanted.borrow_and_update().clone();
            let next_scan = Instant::now() + SCAN_INTERVAL;
            if self.shared.forwarder.is_stopped() {
                return;
            }
            let forwarded = self.fast_path.collect_counts();
            self.shared.fast_packets.fetch_add(forwarded, Relaxed);
            let is_new = version != applied_version || outcome.is_err();
            outcome = self.apply(&services, is_new).await;
            applied_version = version;
            let progress = &self.shared.progress;
            progress.send_modify(|last| *last = (version, outcome.clone()));
            if let Ok(Err(_)) = timeout_at(next_scan, wanted.changed()).await {
                return;
            }
        }
    }

    /// Scans the host, and applies the services if they are new or the scan differs.
    async fn apply(&mut self, services: &[Service], is_new: bool) -> Result<(), Error> {
        // Without the device, the fast path must still follow the pools.
        let device = self.repair_device();
        let is_new = is_new || !matches!(device, Ok(false));
        let has_device = device.is_ok();
        let mut outcome = device.map(drop);
        if is_new {
            let state = ruleset::build(&self.options, services);
            self.feature.edit(|old| *old = state);
            outcome = outcome.and(self.feature.applied().await);
        }
        let topology = self.topology.scan(&self.rtnetlink, &self.options, services);
        let topology = topology.await?;
        if !is_new && topology == self.topology {
            return Ok(());
        }
        self.report_changes(&topology);
        self.topology = topology;

        if has_device {
            // With this MTU, the kernel sends clients an ICMP "too big" for larger packets.
            let tun = self.options.tun();
            outcome = outcome.and(self.rtnetlink.set_link_up(&tun, self.topology.mtu));
        }
        self.shared.forwarder.publish(self.vip_table(services));
        if self.options.fast_path {
            self.fast_path.apply(services, &self.topology).await;
        }
        outcome
    }

    /// Makes the TUN device again if someone has deleted or renamed it, and brings it up. Returns
    /// whether it was not as we left it.
    fn repair_device(&mut self) -> Result<bool, Error> {
        let tun = self.options.tun();
        let forwarder = &self.shared.forwarder;
        let mtu = match self.rtnetlink.link(&tun)? {
            Some(link) if !forwarder.is_detached() && link.is_up => {
                return Ok(link.mtu != self.topology.mtu);
            }
            Some(link) if !forwarder.is_detached() => link.mtu,
            _ => {
                if !std::mem::replace(&mut self.lacks_device, true) {
                    warn!(device = %tun, "someone removed our device; making it again");
                }
                let made = forwarder.remake(tun.as_str());
                made.map_err(|error| tun_error(&tun, error))?;
                self.lacks_device = false;
                self.topology.mtu.max(MIN_MTU)
            }
        };
        self.rtnetlink.set_link_up(&tun, mtu)?;
        // The kernel has removed the routes through the device, so they must be restored.
        self.options.host_state.audit();
        Ok(true)
    }

    fn vip_table(&self, services: &[Service]) -> VipTable {
        let mut vip_table = VipTable::default();
        for service in services {
            let hop = |(member, key): (&ringway_lb::Member, _)| DsrBackend {
                backend: member.backend.clone(),
                next_hop: self.topology.next_hop(key),
            };
            let members = service.pool.members().iter();
            let shared = Arc::new(direct::Service {
                listener: service.listener.clone(),
                pool: service.pool.clone(),
                backends: members.zip(service.backends()).map(hop).collect(),
            });
            for (ip, listen) in service.addresses() {
                vip_table.add(ip, listen.protocol, listen.ports.clone(), shared.clone());
            }
        }
        vip_table
    }

    /// Logs the backends that have become reachable or unreachable.
    fn report_changes(&self, new: &Topology) {
        for (key @ (backend, encapsulation), next_hop) in &new.next_hops {
            match (self.topology.next_hops.get(key), next_hop) {
                (Some(old), _) if old == next_hop => {}
                (_, Err(cause)) => warn!(%backend, "direct return drops its packets: {cause}"),
                (Some(Err(_)), Ok(_)) => info!(%backend, "direct return reaches it again"),
                (None, Ok(_)) if *encapsulation == Encapsulation::Vxlan => {
                    let mac = tunnel_mac(*backend);
                    info!(%backend, %mac, "it needs `ringway backend --encapsulation vxlan`, or a VXLAN device with this address");
                }
                (_, Ok(_)) => {}
            }
        }
    }
}

fn tun_error(tun: &Device, error: std::io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EBUSY) => Error::DeviceTaken(tun.clone()),
        _ => Error::system(format!("make {tun} with /dev/net/tun"), error),
    }
}

/// Returns why this host cannot take the packets of a direct-return listener, if it cannot.
pub(crate) fn host_conflict(listener: &schema::Listener) -> Option<String> {
    let local = ringway_host::process::LocalAddresses::now();
    listener.listen.iter().find_map(|listen| match listen.host.ip()? {
        ip if local.contains(ip) => Some(format!(
            "{ip} is an address of this host, which would answer for it; remove it, and route it here"
        )),
        ip if !forwards(IpVersion::of(ip)) => {
            let key = IpVersion::of(ip).pick("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding");
            Some(format!("needs forwarding; run `sysctl -w {key}=1`"))
        }
        _ => None,
    })
}

/// Whether the sysctls let this host forward packets of this IP version.
fn forwards(version: IpVersion) -> bool {
    let is_on = |path: &str| ringway_host::sysctl::read(path).is_some_and(|value| value > 0);
    if version == IpVersion::V6 {
        return is_on("net/ipv6/conf/all/forwarding");
    }
    // IPv4 may be forwarded from some devices only.
    let entries = std::fs::read_dir("/proc/sys/net/ipv4/conf").into_iter();
    let names = entries.flatten().flatten().map(|entry| entry.file_name());
    let mut devices = names.filter(|name| name != "default");
    devices.any(|name| is_on(&format!("net/ipv4/conf/{}/forwarding", name.display())))
}
