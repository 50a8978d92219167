//! The successor's side of a handover. The methods that wait for the predecessor block.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use ringway_host::process;
use ringway_lb::handover::DetachedSession;
use ringway_lb::{ListenAddress, Time};
use tracing::info;

use super::resolve::SessionResolver;
use super::{Handover, TakeoverRequest, Transferred, counts};
use crate::error::CommandError;
use crate::protocol::admin::{AdminRequest, ReplyStatus};
use crate::protocol::framing::{Frame, FramedSocket, is_hang_up, protocol_error};
use crate::protocol::handover::{
    self, ControlState, FdKind, Header, Hello, HostParams, ReceiverMsg, SenderMsg,
};

/// How long the predecessor may be silent. It is long, because another handover may be under way
/// there.
const TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// Descriptors to keep free for the host state, and for clients that come while we get ready.
const SPARE_DESCRIPTORS: usize = 8;

/// The connection to the process that this one takes over from.
#[derive(Clone)]
pub(crate) struct Receiver(Arc<Shared>);

struct Shared {
    socket: FramedSocket,
    /// The lock is held during each write, so that a heartbeat and a reply do not mix.
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The heartbeat thread runs for as long as this sender exists.
    heartbeat: Option<mpsc::Sender<()>>,
    /// How many descriptors the predecessor's connections and flows had when it sent its header.
    descriptors_to_come: usize,
    /// The protocol revision that the predecessor speaks.
    revision: u32,
    /// The maps that hold the predecessor's offloaded sessions.
    offload_table: Option<u32>,
    is_committed: bool,
    /// Whether we have sent `Refused`. No message may follow that one.
    has_refused: bool,
    taken: Transferred,
}

/// What the main thread must do next.
pub(crate) enum Step {
    /// Take charge of the host state, and then [acknowledge](Receiver::acknowledge).
    Host {
        lock: Option<OwnedFd>,
        failing: Vec<String>,
    },
    /// Take new clients.
    Commit,
    End,
    /// The predecessor has died or gone silent. Finish the takeover without it.
    PeerGone,
}

impl Receiver {
    /// Asks the process on this admin socket to hand over. `None` if there is none.
    pub(crate) fn call(path: &Path) -> Result<Option<Self>, CommandError> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let advice = match connect(path) {
                Ok((socket, Ok(()))) => {
                    let progress = Mutex::default();
                    return Ok(Some(Self(Arc::new(Shared { socket, progress }))));
                }
                Ok((_, Err(refusal))) => refusal.to_string(),
                // That process was stopping or being replaced, so its successor may answer the next
                // call.
                Err(error) if is_hang_up(&error) && Instant::now() < deadline => {
                    thread::sleep(Duration::from_millis(20));
                    continue;
                }
                Err(error) => match error.kind() {
                    ErrorKind::NotFound | ErrorKind::ConnectionRefused => return Ok(None),
                    ErrorKind::PermissionDenied => TakeoverRequest::NOT_THE_OWNER.to_owned(),
                    _ => error.to_string(),
                },
            };
            return Err(CommandError::Runtime(format!(
                "cannot take over from the process at {}: {advice}",
                path.display()
            )));
        }
    }

    /// Receives the predecessor's sockets into `inherited_fds`, and returns its state. Returns
    /// `None` if it has died meanwhile.
    pub(crate) fn receive_fds(
        &self,
        parts: &Handover,
    ) -> Result<Option<ControlState>, CommandError> {
        self.start_heartbeat()?;
        let mut has_header = false;
        let mut receive = || loop {
            let frame: Frame<SenderMsg> = self.0.socket.receive()?;
            let mut descriptors = frame.descriptors.into_iter();
            match frame.message {
                SenderMsg::Header(header) if !has_header => {
                    check_header(&header, parts).map_err(io::Error::other)?;
                    let revocation = descriptors.next();
                    self.0.socket.set_revocation_fd(
                        revocation.ok_or_else(|| protocol_error("incomplete terms"))?,
                    );
                    info!(release = header.release, "taking over");
                    self.progress().descriptors_to_come = header.descriptors;
                    self.progress().revision = header.revision;
                    self.progress().offload_table = header.offload_table;
                    has_header = true;
                }
                SenderMsg::Sockets(kinds) if has_header && kinds.len() == descriptors.len() => {
                    let to_come = &mut self.progress().descriptors_to_come;
                    *to_come = to_come.saturating_sub(kinds.len());
                    parts.inherited_fds.add(kinds.into_iter().zip(descriptors));
                }
                SenderMsg::ControlState(memory) if has_header => return Ok(memory),
                _ => return Err(protocol_error("an offer out of turn")),
            }
        };
        match receive() {
            Ok(memory) => {
                for stream in parts.inherited_fds.take_all(FdKind::StaleSuccessor) {
                    parts.stale_successors.watch(stream);
                }
                Ok(Some(memory))
            }
            Err(error) => {
                parts.inherited_fds.clear();
                self.ignore_peer_exit(error).map(|()| None)
            }
        }
    }

    /// Tells the predecessor that we are ready, unless we lack the descriptors for its sessions.
    pub(crate) fn send_ready(&self, parts: &Handover) -> Result<(), CommandError> {
        parts.ledgers.follow(&parts.inherited_fds);
        let mut progress = self.progress();
        let our_table = parts.modes.offload.running().map(|it| it.table.id());
        if progress
            .offload_table
            .is_some_and(|id| Some(id) != our_table)
        {
            return Err(cannot_take_over(
                "its offloaded flows are in maps that we cannot open; both processes need the same \
                 `instance`, `offload_pins`, capabilities and layout of the maps",
            ));
        }
        let open = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        check_room(open, progress.descriptors_to_come).map_err(cannot_take_over)?;
        self.0
            .socket
            .grow_descriptor_table(open + progress.descriptors_to_come);
        self.send(&mut progress, &ReceiverMsg::Ready)
    }

    pub(crate) fn acknowledge(&self) -> Result<(), CommandError> {
        self.send(&mut self.progress(), &ReceiverMsg::Ack)
    }

    /// Adopts the sessions that arrive, until there is a step for the main thread.
    pub(crate) fn next_step(&self, parts: &Handover) -> Result<Step, CommandError> {
        let mut resolver = SessionResolver::new(parts.plane.workers().len());
        loop {
            let frame: Frame<SenderMsg> = match self.0.socket.receive() {
                Ok(frame) => frame,
                Err(error) => return self.finish_without_peer(error).map(|()| Step::PeerGone),
            };
            match frame.message {
                SenderMsg::Host { failing } => {
                    self.start_heartbeat()?;
                    let lock = frame.descriptors.into_iter().next();
                    return Ok(Step::Host { lock, failing });
                }
                SenderMsg::Sessions(sessions) => {
                    let sockets = frame.descriptors;
                    let bytes = &frame.bytes;
                    let detached_sessions =
                        resolver.resolve_sessions(&parts.views.lock(), sessions, sockets, bytes);
                    self.adopt(parts, detached_sessions.map_err(cannot_take_over)?)?;
                }
                SenderMsg::BalancerState(pools) => {
                    for (name, balancer_state) in pools {
                        let pool = parts.views.lock().pools.get(&*name).cloned();
                        if let Some(pool) = pool {
                            pool.serving.import_state(&balancer_state, Time::now());
                        }
                    }
                    self.acknowledge()?;
                }
                SenderMsg::Rates { listener, rates } => {
                    let view = parts.views.lock().listeners.get(&*listener).cloned();
                    if let Some(view) = view {
                        view.state.import_rates(&rates, Time::now());
                    }
                    self.acknowledge()?;
                }
                SenderMsg::Ports {
                    addresses,
                    connections,
                } => {
                    parts.plane.set_connections_elsewhere(connections);
                    parts.ledgers.read();
                    self.acknowledge()?;
                    let addresses = addresses.into_iter().map(ListenAddress::from);
                    parts.plane.resume_ports(&Vec::from_iter(addresses));
                }
                SenderMsg::Counts(gains) => {
                    counts::inherit(&parts.state, &gains);
                    self.acknowledge()?;
                }
                SenderMsg::Commit { connections } => {
                    parts.ledgers.read();
                    parts.plane.set_connections_elsewhere(connections);
                    self.acknowledge()?;
                    self.progress().is_committed = true;
                    return Ok(Step::Commit);
                }
                SenderMsg::Wait => self.acknowledge()?,
                SenderMsg::End => return self.acknowledge().map(|()| Step::End),
                SenderMsg::Header(_) | SenderMsg::Sockets(_) | SenderMsg::ControlState(_) => {
                    return Err(cannot_take_over(protocol_error("an offer out of turn")));
                }
            }
        }
    }

    /// Tells the predecessor why we will not serve. Nothing is acknowledged after this.
    pub(crate) fn refuse(&self, failure: &CommandError) {
        let cause = failure.to_string();
        let mut progress = self.progress();
        let _ = self.send(&mut progress, &ReceiverMsg::Refused { cause });
        progress.has_refused = true;
    }

    /// Closes the connection, which tells the predecessor that we have let go of its ports.
    pub(crate) fn hang_up(&self) {
        self.0.socket.hang_up();
    }

    /// Whether the predecessor has called the handover off, and serves again.
    pub(crate) fn has_revoked(&self) -> bool {
        self.0.socket.is_revoked()
    }

    pub(crate) fn taken(&self) -> Transferred {
        self.progress().taken
    }

    fn adopt(
        &self,
        parts: &Handover,
        mut detached_sessions: Vec<DetachedSession>,
    ) -> Result<(), CommandError> {
        let unacknowledged = detached_sessions.len();
        parts.plane.retain_served(&mut detached_sessions);
        let flows = unacknowledged - detached_sessions.len();
        let mut progress = self.progress();
        if flows > 0 && progress.revision >= 1 {
            self.send(&mut progress, &ReceiverMsg::Unserved { flows })?;
        }
        self.send(&mut progress, &ReceiverMsg::Ack)?;
        progress.taken.count(&detached_sessions);
        progress.taken.unserved_flows += flows;
        // The predecessor has taken these connections out of its ledger. Read that first, so that
        // they do not count twice.
        parts.ledgers.read();
        parts.plane.adopt(detached_sessions);
        Ok(())
    }

    /// Sends a heartbeat each second, until the next reply is sent.
    fn start_heartbeat(&self) -> Result<(), CommandError> {
        let (heartbeat, stopped) = mpsc::channel();
        let shared = Arc::downgrade(&self.0);
        let beat = move || {
            while stopped.recv_timeout(HEARTBEAT_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let Some(this) = shared.upgrade().map(Self) else {
                    return;
                };
                let progress = this.progress();
                if progress.heartbeat.is_some() {
                    let _ = this.0.socket.send(&ReceiverMsg::Heartbeat, &[], &[]);
                }
            }
        };
        self.progress().heartbeat = Some(heartbeat);
        let spawned = thread::Builder::new().name("takeover".into()).spawn(beat);
        spawned.map(drop).map_err(cannot_take_over)
    }

    /// Sends a reply. If the predecessor has exited, that counts as success, because we already
    /// hold the descriptors that it sent.
    fn send(&self, progress: &mut Progress, reply: &ReceiverMsg) -> Result<(), CommandError> {
        progress.heartbeat = None;
        if progress.has_refused {
            return Err(cannot_take_over("we have refused"));
        }
        self.0
            .socket
            .send(reply, &[], &[])
            .or_else(|error| self.ignore_peer_exit(error))
    }

    fn finish_without_peer(&self, error: io::Error) -> Result<(), CommandError> {
        let mut progress = self.progress();
        if error.kind() == ErrorKind::TimedOut && progress.is_committed {
            self.send(&mut progress, &ReceiverMsg::Finished)
        } else {
            self.ignore_peer_exit(error)
        }
    }

    fn ignore_peer_exit(&self, error: io::Error) -> Result<(), CommandError> {
        if self.has_revoked() {
            return Err(cannot_take_over("it has given up on us, and serves on"));
        }
        if is_hang_up(&error) {
            Ok(())
        } else {
            Err(cannot_take_over(error))
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.progress.lock()
    }
}

fn connect(path: &Path) -> io::Result<(FramedSocket, ReplyStatus)> {
    let stream = UnixStream::connect(path)?;
    // tokio reads `SO_PEERCRED` for us. rustix fails when the pid is 0, as it is for a peer in
    // another PID namespace.
    stream.set_nonblocking(true)?;
    let stream = tokio::net::UnixStream::from_std(stream)?;
    // Sockets and state are taken only from a process of the same user.
    if stream.peer_cred()?.uid() != rustix::process::geteuid().as_raw() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    let socket = FramedSocket::new(stream.into_std()?, TIMEOUT)?;
    socket.send_line(&AdminRequest::Takeover(Hello {
        formats: vec![handover::VERSION],
        revision: handover::REVISION,
        release: crate::VERSION.to_owned(),
    }))?;
    let status = socket.receive_line()?;
    Ok((socket, status))
}

fn check_header(header: &Header, parts: &Handover) -> Result<(), String> {
    if header.format != handover::VERSION {
        return Err(format!(
            "it hands over in format {}, which ringway {} cannot read; restart in place of taking over",
            header.format,
            crate::VERSION
        ));
    }
    let namespaces = header.network_namespace.zip(process::network_namespace());
    if namespaces.is_some_and(|(theirs, ours)| theirs != ours) {
        return Err("it is in another network namespace; run both in the same".to_owned());
    }
    check_room(0, header.descriptors)?;
    let ours = &parts.modes;
    let Some(theirs) = &header.host else {
        return Ok(());
    };
    let HostParams {
        instance,
        mark_bits,
        route_table,
    } = theirs;
    let settings = [
        (
            "instance",
            *instance == ours.host_state.instance().to_string(),
        ),
        ("mark_bits", *mark_bits == ours.marks.bits()),
        ("route_table", *route_table == ours.route_table),
    ];
    match settings.into_iter().find(|(_, agree)| !agree) {
        Some((key, _)) => Err(format!(
            "its `{key}` is not ours, and its connections depend on it; that change needs a restart"
        )),
        None => Ok(()),
    }
}

fn check_room(open: usize, to_come: usize) -> Result<(), String> {
    let needed = to_come.saturating_add(open + SPARE_DESCRIPTORS);
    let limit = process::descriptor_limit();
    if needed <= limit {
        Ok(())
    } else {
        Err(format!(
            "that needs {needed} descriptors and our limit is {limit}; raise it (ulimit -n, or LimitNOFILE)"
        ))
    }
}

fn cannot_take_over(cause: impl std::fmt::Display) -> CommandError {
    CommandError::Runtime(format!(
        "cannot take over from the running process: {cause}"
    ))
}
