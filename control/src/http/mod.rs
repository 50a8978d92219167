//! The read-only HTTP endpoints.

mod bind;
mod body;
mod cluster;
mod response;
mod routes;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

pub(crate) use self::bind::Servers;
pub(crate) use self::cluster::ServiceHealth;
use self::routes::ServerKind;
use crate::fds::{GatedListener, RequestGuard};
use crate::protocol::handover::FdKind;
use crate::state::ProcessState;
use crate::task::Task;

/// The most connections on each listening address. One more evicts the oldest, so idle clients
/// cannot lock out a health checker.
const MAX_CONNECTIONS: usize = 64;
/// After this many failed accepts in a row, each further one evicts the oldest connection.
const FAILURES_BEFORE_EVICTING: u64 = 10;
/// The limit on a request's size. A browser behind a single sign-on proxy can send tens of
/// kilobytes of cookies.
const MAX_REQUEST_BYTES: usize = 64 << 10;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection takes new requests for this long, and has as long again to read its last answer.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(30);

/// What every HTTP server is started with.
#[derive(Clone)]
pub(crate) struct Context {
    /// The thread that answers.
    pub(crate) runtime: tokio::runtime::Handle,
    pub(crate) process: Arc<ProcessState>,
    pub(crate) control_sockets: Arc<crate::fds::ControlSockets>,
    pub(crate) inherited_fds: Arc<crate::fds::InheritedFds>,
}

/// Binds a Service's health-check port, which is served for as long as the future runs.
pub(crate) fn serve_service_health(
    address: SocketAddr,
    health: Arc<ServiceHealth>,
    context: &Context,
) -> std::io::Result<impl Future<Output = ()> + use<>> {
    let dual_stack = false;
    let fd_kind = FdKind::Http {
        address,
        dual_stack,
    };
    let socket = bind::listen(address, dual_stack, &context.inherited_fds)?;
    let listener = context.control_sockets.open(fd_kind, socket);
    let kind = ServerKind::Service(health);
    Ok(serve(listener, kind, context.process.clone()))
}

/// Accepts and serves connections until `listener` is retired.
async fn serve(mut listener: GatedListener, kind: ServerKind, process: Arc<ProcessState>) {
    let mut connections: VecDeque<Task> = VecDeque::new();
    let mut failures = 0_u64;
    while let Some(accepted) = listener.accept().await {
        connections.retain(|task| !task.is_finished());
        // Under a low `RLIMIT_NOFILE`, HTTP has few descriptors, and all its servers share them.
        let room = MAX_CONNECTIONS
            .min(ringway_host::process::descriptor_limit() / 64)
            .max(4);
        // With no descriptor left, `accept` fails even if the backlog is empty. Evicting at the
        // first failure could cut off the client that has just taken the last descriptor.
        failures = if accepted.is_err() { failures + 1 } else { 0 };
        if failures > FAILURES_BEFORE_EVICTING || connections.len() >= room {
            connections.pop_front();
        }
        match accepted {
            Ok((socket, guard)) => {
                let serving = serve_connection(socket, guard, kind.clone(), process.clone());
                connections.push_back(Task::spawn(serving));
            }
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
        // In a burst, this lets each connection run before the next can evict it.
        tokio::task::yield_now().await;
    }
    listener.close().await;
}

async fn serve_connection(
    socket: OwnedFd,
    _guard: RequestGuard,
    kind: ServerKind,
    process: Arc<ProcessState>,
) {
    let Ok(stream) = TcpStream::from_std(socket.into()) else {
        return;
    };
    let _ = stream.set_nodelay(true);
    let service = service_fn(|request| {
        let (process, kind) = (process.clone(), &kind);
        async move { Ok::<_, Infallible>(routes::respond(&request, kind, process).await) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(REQUEST_TIMEOUT)
        .max_buf_size(MAX_REQUEST_BYTES)
        .max_header_size(MAX_REQUEST_BYTES)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service);
    let mut connection = std::pin::pin!(connection);
    if timeout(CONNECTION_LIFETIME, &mut connection).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(CONNECTION_LIFETIME, connection).await;
    }
}
