//! The successor's side. What waits for the predecessor blocks.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ringway_host::process;
use ringway_lb::handover::DetachedSession;
use ringway_lb::{ListenAddress, Time};
use tracing::info;

use super::resolve::SessionResolver;
use super::{Handover, TakeoverRequest, Transferred};
use crate::error::CommandError;
use crate::protocol::admin::{AdminRequest, ReplyStatus};
use crate::protocol::framing::{Frame, FramedSocket, is_hang_up, protocol_error};
use crate::protocol::handover::{
    self, ControlState, FdKind, Header, Hello, HostParams, ReceiverMsg, SenderMsg,
};

/// It may be in the middle of another hand-over.
const TIMEOUT: Duration = Duration::from_secs(60);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// For the host's rules, and for clients that come while we get ready.
const SPARE_DESCRIPTORS: usize = 8;

/// The process that we take over from.
#[derive(Clone)]
pub(crate) struct Receiver(Arc<Shared>);

struct Shared {
    socket: FramedSocket,
    /// Held while writing, so that the pulse and an answer do not mix.
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The pulse beats for as long as this is here.
    heartbeat: Option<mpsc::Sender<()>>,
    /// How many the predecessor's connections and flows had, when it told us.
    descriptors_to_come: usize,
    /// The predecessor's.
    revision: u32,
    is_committed: bool,
    /// We have said our last word.
    has_refused: bool,
    taken: Transferred,
}

/// What the main thread must do next.
pub(crate) enum Step {
    /// Take charge of the host, and then [acknowledge](Receiver::acknowledge).
    Host {
        lock: Option<OwnedFd>,
        failing: Vec<String>,
    },
    /// Take new clients.
    Commit,
    End,
    /// The predecessor has died or gone silent, and what is not done must be done without it.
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
                // It was itself being replaced, or stopping.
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

    /// Fills the inventory's estate. `None` if the predecessor has died meanwhile.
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
                    (self.0.socket).set_revocation_fd(
                        revocation.ok_or_else(|| protocol_error("incomplete terms"))?,
                    );
                    info!(release = header.release, "taking over");
                    self.progress().descriptors_to_come = header.descriptors;
                    self.progress().revision = header.revision;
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
                let stale_successors = parts
                    .inherited_fds
                    .take_all(FdKind::StaleSuccessor)
                    .into_iter();
                stale_successors.for_each(|stream| parts.stale_successors.watch(stream));
                Ok(Some(memory))
            }
            Err(error) => {
                parts.inherited_fds.clear();
                self.ignore_peer_exit(error).map(|()| None)
            }
        }
    }

    /// Says that we could serve, if there is room for what is to come.
    pub(crate) fn send_ready(&self, parts: &Handover) -> Result<(), CommandError> {
        parts.ledgers.follow(&parts.inherited_fds);
        let mut progress = self.progress();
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

    /// Adopts what comes until there is something for the main thread to do.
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
                    let (sockets, bytes) = (frame.descriptors, &frame.bytes);
                    let parcels = resolver.parcels(&parts.views.lock(), sessions, sockets, bytes);
                    self.adopt(parts, parcels.map_err(cannot_take_over)?)?;
                }
                SenderMsg::BalancerState(pools) => {
                    for (name, balancer_state) in pools {
                        let pool = parts.views.lock().pools.get(&*name).cloned();
                        pool.inspect(|pool| {
                            pool.serving.import_state(&balancer_state, Time::now())
                        });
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

    /// Tells it why we will not serve. Nothing is acknowledged after this.
    pub(crate) fn refuse(&self, failure: &CommandError) {
        let (cause, mut progress) = (failure.to_string(), self.progress());
        let _ = self.send(&mut progress, &ReceiverMsg::Refused { cause });
        progress.has_refused = true;
    }

    /// Says that we have let go of its ports.
    pub(crate) fn hang_up(&self) {
        self.0.socket.hang_up();
    }

    /// Whether it has given up on us, and serves again.
    pub(crate) fn has_revoked(&self) -> bool {
        self.0.socket.is_revoked()
    }

    pub(crate) fn taken(&self) -> Transferred {
        self.progress().taken
    }

    fn adopt(
        &self,
        parts: &Handover,
        mut parcels: Vec<DetachedSession>,
    ) -> Result<(), CommandError> {
        let unacknowledged = parcels.len();
        parts.plane.retain_served(&mut parcels);
        let flows = unacknowledged - parcels.len();
        let mut progress = self.progress();
        if flows > 0 && progress.revision >= 1 {
            self.send(&mut progress, &ReceiverMsg::Unserved { flows })?;
        }
        self.send(&mut progress, &ReceiverMsg::Ack)?;
        progress.taken.count(&parcels);
        progress.taken.unserved_flows += flows;
        // The ledger no longer has these connections, which must not count twice.
        parts.ledgers.read();
        parts.plane.adopt(parcels);
        Ok(())
    }

    /// Keeps saying so until the next answer.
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

    /// An answer to the dead counts as given: what it offered is ours.
    fn send(&self, progress: &mut Progress, reply: &ReceiverMsg) -> Result<(), CommandError> {
        progress.heartbeat = None;
        if progress.has_refused {
            return Err(cannot_take_over("we have refused"));
        }
        (self.0.socket.send(reply, &[], &[])).or_else(|error| self.ignore_peer_exit(error))
    }

    fn finish_without_peer(&self, error: io::Error) -> Result<(), CommandError> {
        let mut progress = self.progress();
        match error.kind() == ErrorKind::TimedOut && progress.is_committed {
            true => self.send(&mut progress, &ReceiverMsg::Finished),
            false => self.ignore_peer_exit(error),
        }
    }

    fn ignore_peer_exit(&self, error: io::Error) -> Result<(), CommandError> {
        if self.has_revoked() {
            return Err(cannot_take_over("it has given up on us, and serves on"));
        }
        match is_hang_up(&error) {
            true => Ok(()),
            false => Err(cannot_take_over(error)),
        }
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        (self.0.progress.lock()).unwrap_or_else(PoisonError::into_inner)
    }
}

fn connect(path: &Path) -> io::Result<(FramedSocket, ReplyStatus)> {
    let stream = UnixStream::connect(path)?;
    // rustix cannot read the credentials of a peer in another PID namespace, whose id is 0.
    stream.set_nonblocking(true)?;
    let stream = tokio::net::UnixStream::from_std(stream)?;
    // Nor do we take sockets and state from another user.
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
    let (Some(theirs), ours) = (&header.host, &parts.modes) else {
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
    match needed <= limit {
        true => Ok(()),
        false => Err(format!(
            "that needs {needed} descriptors and our limit is {limit}; raise it (ulimit -n, or LimitNOFILE)"
        )),
    }
}

fn cannot_take_over(cause: impl std::fmt::Display) -> CommandError {
    CommandError::Runtime(format!(
        "cannot take over from the running process: {cause}"
    ))
}
