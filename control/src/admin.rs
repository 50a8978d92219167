//! The server of the admin socket.

mod sessions;

use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::Config;
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use serde::Serialize;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::runtime::Handle;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::error::CommandError;
use crate::fds::{ControlSockets, GatedListener, InheritedFds};
use crate::handover::TakeoverRequest;
use crate::protocol::admin::{AdminRequest, CommandResult, ReplyStatus, Request};
use crate::protocol::handover::{FdKind, Hello};
use crate::report::status::{self, Selection};
use crate::report::{connections, top};
use crate::state::ProcessState;

/// How many clients are served at once. Further ones wait in the socket's backlog.
pub(crate) const MAX_CLIENTS: usize = 16;
const MAX_REQUEST_BYTES: u64 = 16 << 10;
/// After an answer larger than this, the freed heap is returned to the kernel.
const LARGE_REPLY_BYTES: usize = 256 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// A client that has not read its answer after this long stops counting against [`MAX_CLIENTS`].
const PROMPT_READ_TIMEOUT: Duration = Duration::from_millis(250);
/// How many slow readers may each hold an answer in memory. One more evicts the oldest.
const MAX_SLOW_READERS: usize = 16;

static REPORTS: BlockingPool = BlockingPool::new("admin-report", 4);
/// A measurement takes long, so it must not hold up the reports.
static MEASUREMENTS: BlockingPool = BlockingPool::new("admin-top", 4);

/// An admin request that only the main thread can carry out.
pub(crate) enum ControlMsg {
    /// A command, with the channel for its result.
    Change(
        Request,
        oneshot::Sender<Result<CommandResult, CommandError>>,
    ),
    /// A new process asks to take over.
    HandOver(TakeoverRequest),
}

/// The admin socket, bound but not yet served.
pub(crate) struct Server {
    socket: Socket,
    file: SocketFile,
}

/// Removes the socket's file when dropped, unless another file has replaced it at that path.
pub(crate) struct SocketFile {
    path: PathBuf,
    /// The file's inode, or `None` while the file is another process's to remove.
    inode: Option<u64>,
}

impl Server {
    /// Binds or inherits the admin socket, if one is configured.
    ///
    /// Failing on the default path is only a warning, since another instance may have it.
    pub(crate) fn bind(
        config: &Config,
        inherited_fds: &InheritedFds,
    ) -> Result<Option<Self>, CommandError> {
        const KEY: &str = "admin_socket";
        let Some(path) = &config.settings.admin_socket else {
            return Ok(None);
        };
        if let Some(socket) = inherited_fds.take(FdKind::Admin).map(Socket::from) {
            let path = path.clone();
            let file = SocketFile { path, inode: None };
            return Ok(Some(Self { socket, file }));
        }
        let explain = |cause| {
            let message = format!("cannot use {}: {cause}", path.display());
            config.explicit.error(KEY, message)
        };
        match Self::bind_at(path).map_err(explain) {
            Ok(server) => Ok(Some(server)),
            Err(error) if config.explicit.get(KEY).is_some() => Err(failed(error)),
            Err(error) => {
                warn!("{error}; going on without it");
                Ok(None)
            }
        }
    }

    /// Serves the socket on `runtime`. Requests for the main thread go to `control`.
    pub(crate) fn start(
        self,
        runtime: &Handle,
        process: Arc<ProcessState>,
        control_sockets: &ControlSockets,
        control: mpsc::Sender<ControlMsg>,
    ) -> SocketFile {
        info!("admin socket at {}", self.file.path.display());
        let listener = control_sockets.open(FdKind::Admin, self.socket);
        let handler = Handler {
            process,
            control,
            slow_readers: SlowReaders {
                slots: Semaphore::new(MAX_SLOW_READERS),
                eviction: Notify::new(),
            },
        };
        runtime.spawn(serve(listener, Arc::new(handler)));
        self.file
    }

    fn bind_at(path: &Path) -> io::Result<Self> {
        let address = SockAddr::unix(path)?;
        let open = || Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(path.parent().unwrap_or(path))?;
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.file_type().is_socket() {
                return Err(io::Error::other(
                    "it exists and is not a socket; choose another path",
                ));
            }
            match open()?.connect(&address) {
                // No one listens, so the file was left by a process that was killed.
                Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                    fs::remove_file(path)?
                }
                _ => {
                    return Err(io::Error::other(
                        "it is in use; stop its owner or choose another path",
                    ));
                }
            }
        }
        let socket = open()?;
        socket.bind(&address)?;
        let file = SocketFile {
            path: path.to_owned(),
            inode: Some(fs::symlink_metadata(path)?.ino()),
        };
        // No one can connect before `listen`, so it is safe to restrict the file's mode only now.
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        socket.listen(128)?;
        Ok(Self { socket, file })
    }
}

impl SocketFile {
    /// Says whether this process removes the file. A handover passes that duty on.
    pub(crate) fn set_owned(&mut self, is_ours: bool) {
        self.inode = self.present_inode().filter(|_| is_ours);
    }

    fn present_inode(&self) -> Option<u64> {
        let metadata = files::access(&self.path, Path::symlink_metadata);
        Some(metadata.ok()?.ino())
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.inode.is_some() && self.inode == self.present_inode() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

async fn serve(mut listener: GatedListener, handler: Arc<Handler>) {
    let permits = Arc::new(Semaphore::new(MAX_CLIENTS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Some(client) = listener.accept().await else {
            return;
        };
        let Ok((socket, request_guard)) = client else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let handler = handler.clone();
        tokio::spawn(async move {
            if let Ok(stream) = UnixStream::from_std(socket.into()) {
                handler.handle(stream, permit).await;
            }
            drop(request_guard);
        });
    }
}

/// Answers each client: a line with the status, then the body.
struct Handler {
    process: Arc<ProcessState>,
    control: mpsc::Sender<ControlMsg>,
    slow_readers: SlowReaders,
}

/// The clients that are slow to read their answers. They must not keep others out.
struct SlowReaders {
    slots: Semaphore,
    /// Wakes the reader that has waited longest.
    eviction: Notify,
}

impl SlowReaders {
    /// Counts the client as a slow reader and releases its `permit`. Then continues `write` until
    /// it ends or the client is evicted.
    async fn finish(&self, write: impl Future, permit: OwnedSemaphorePermit) {
        if self.slots.available_permits() == 0 {
            self.eviction.notify_one();
        }
        let _slot = self.slots.acquire().await;
        drop(permit);
        tokio::select! {
            _ = timeout(WRITE_TIMEOUT, write) => {}
            () = self.eviction.notified() => {}
        }
    }
}

impl Handler {
    async fn handle(&self, mut stream: UnixStream, permit: OwnedSemaphorePermit) {
        let answer = match read_request(&mut stream).await {
            Ok(AdminRequest::Takeover(hello)) => return self.forward_takeover(stream, hello).await,
            Ok(AdminRequest::Status) => self.report(&REPORTS, status_json).await,
            Ok(AdminRequest::Connections(query)) => {
                self.report(&REPORTS, |it| json(connections::list(it, query)))
                    .await
            }
            Ok(AdminRequest::Kill(filter)) => {
                self.report(&REPORTS, |it| json(sessions::kill(it, filter)))
                    .await
            }
            Ok(AdminRequest::Load { pool, backend }) => {
                self.report(&REPORTS, |it| json(sessions::load(it, pool, backend)))
                    .await
            }
            Ok(AdminRequest::Top(query)) => {
                self.report(&MEASUREMENTS, |it| json(top::measure(it, query)))
                    .await
            }
            Ok(AdminRequest::Change(request)) => self.forward(request).await,
            Err(failure) => Err(failure),
        };
        let (reply_status, answer): (ReplyStatus, _) = match answer {
            Ok(answer) => (Ok(()), answer),
            Err(failure) => (Err(failure), Vec::new()),
        };
        let mut write = Box::pin(async {
            let line = serde_json::to_string(&reply_status)? + "\n";
            stream.write_all(line.as_bytes()).await?;
            stream.write_all(&answer).await
        });
        if timeout(PROMPT_READ_TIMEOUT, &mut write).await.is_err() {
            self.slow_readers.finish(&mut write, permit).await;
        }
        drop(write);
        // The client reads up to the end of the stream.
        drop(stream);
        if answer.len() > LARGE_REPLY_BYTES {
            drop(answer);
            let _ = REPORTS.run(ringway_lb::trim_heap).await;
        }
    }

    /// Writes a report on a blocking thread, since it can be large.
    async fn report(
        &self,
        threads: &'static BlockingPool,
        write: impl FnOnce(&ProcessState) -> Result<Vec<u8>, CommandError> + Send + 'static,
    ) -> Result<Vec<u8>, CommandError> {
        let process = self.process.clone();
        let report = threads.run(move || write(&process));
        report.await.map_err(failed)?
    }

    /// Passes a request to the main thread, and waits for its result.
    async fn forward(&self, request: Request) -> Result<Vec<u8>, CommandError> {
        let (reply, done) = oneshot::channel();
        let _ = self.control.send(ControlMsg::Change(request, reply)).await;
        let cut_off = |_| {
            if self.process.lifecycle.now().phase.accepts() {
                failed("the process is shutting down")
            } else {
                failed("another process has just taken over; ask again")
            }
        };
        json(done.await.map_err(cut_off)?)
    }

    /// Passes the stream to the main thread, if the new process runs as the same user.
    async fn forward_takeover(&self, stream: UnixStream, hello: Hello) {
        let (Ok(peer), Ok(stream)) = (stream.peer_cred(), stream.into_std()) else {
            return;
        };
        let pid = peer.pid().and_then(|pid| u32::try_from(pid).ok());
        let pid = pid.filter(|&pid| pid > 0);
        let successor = TakeoverRequest { stream, hello, pid };
        if peer.uid() == rustix::process::geteuid().as_raw() {
            let _ = self.control.send(ControlMsg::HandOver(successor)).await;
        } else {
            successor.refuse(TakeoverRequest::NOT_THE_OWNER.to_owned());
        }
    }
}

/// Reads one line of JSON, within limits of time and size, from the socket's owner or root.
async fn read_request(stream: &mut UnixStream) -> Result<AdminRequest, CommandError> {
    // The file's mode also keeps other users out, but an administrator or a volume driver may widen
    // it.
    let owner = rustix::process::geteuid().as_raw();
    let is_owner = stream
        .peer_cred()
        .is_ok_and(|peer| [owner, 0].contains(&peer.uid()));
    let mut line = Vec::new();
    let mut reader = BufReader::new(stream.take(MAX_REQUEST_BYTES));
    let read = timeout(REQUEST_TIMEOUT, reader.read_until(b'\n', &mut line)).await;
    if !is_owner {
        return Err(failed(
            "permission denied: only the socket's owner and root may use it",
        ));
    }
    if read.is_err() {
        let cause = format!("no request came within {REQUEST_TIMEOUT:?}");
        return Err(CommandError::Usage(cause));
    }
    if line.len() as u64 == MAX_REQUEST_BYTES && !line.ends_with(b"\n") {
        let limit = MAX_REQUEST_BYTES >> 10;
        let cause = format!("the request is over the limit of {limit} KiB");
        return Err(CommandError::Usage(cause));
    }
    serde_json::from_slice(&line).map_err(|_| {
        let cause = format!("not a request that ringway {} knows", crate::VERSION);
        CommandError::Usage(cause)
    })
}

fn failed(cause: impl std::fmt::Display) -> CommandError {
    CommandError::Runtime(cause.to_string())
}

fn json(answer: Result<impl Serialize, CommandError>) -> Result<Vec<u8>, CommandError> {
    serde_json::to_vec(&answer?).map_err(failed)
}

fn status_json(process: &ProcessState) -> Result<Vec<u8>, CommandError> {
    let mut out = Vec::new();
    status::write(process, &Selection::default(), &mut out).map_err(failed)?;
    Ok(out)
}
