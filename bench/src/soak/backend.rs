//! A TCP and UDP backend that can be killed.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;

use super::flag::Flag;
use super::state::{SoakState, TICK};
use super::{network, tcp};

pub(super) struct Backend {
    dead: Arc<Flag>,
    thread: Option<JoinHandle<()>>,
}

impl Backend {
    pub(super) fn on_loopback(state: &Arc<SoakState>, index: usize) -> Result<Self> {
        Self::start(state, state.addresses.backend(index), None)
    }

    /// Starts the servers on a backend's own host: one for each mode that is routed.
    pub(super) fn on_own_host(state: &Arc<SoakState>, index: usize) -> Result<Vec<Self>> {
        let Some(hosts) = &state.network else {
            return Ok(Vec::new());
        };
        hosts.backends[index].enter()?;
        let client = Some(network::CLIENT.into());
        let servers = [
            Self::start(state, network::backend(index), client),
            Self::start(state, network::VIP, client),
            Self::start(state, network::offload_backend(index), None),
        ];
        hosts.balancer.enter()?;
        servers.into_iter().collect()
    }

    /// Starts a backend. If `client` is given, a datagram from any other address is a failure.
    fn start(state: &Arc<SoakState>, address: SocketAddr, client: Option<IpAddr>) -> Result<Self> {
        let bind = || {
            let listener = TcpListener::bind(address)?;
            let socket = UdpSocket::bind(address)?;
            SockRef::from(&listener).listen(i32::MAX)?;
            SockRef::from(&socket).set_recv_buffer_size(4 << 20)?;
            listener.set_nonblocking(true)?;
            socket.set_nonblocking(true)?;
            io::Result::Ok((listener, socket))
        };
        let (listener, socket) = bind()
            .with_context(|| format!("cannot listen on {address}; choose another --address"))?;
        let state = state.clone();
        let dead = Arc::<Flag>::default();
        let flag = dead.clone();
        let thread = thread::spawn(move || serve(&listener, &socket, client, &state, &flag));
        Ok(Self {
            dead,
            thread: Some(thread),
        })
    }

    /// Stops the backend, and waits until its ports are closed. Its connections are reset within a
    /// tick.
    pub(super) fn kill(&mut self) {
        self.dead.set(true);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        self.kill();
    }
}

fn serve(
    listener: &TcpListener,
    socket: &UdpSocket,
    client: Option<IpAddr>,
    state: &Arc<SoakState>,
    dead: &Arc<Flag>,
) {
    let tick = Timespec::try_from(TICK).ok();
    let mut datagram = vec![0; 1 << 16];
    while !dead.get() {
        let mut both = [
            PollFd::new(listener, PollFlags::IN),
            PollFd::new(socket, PollFlags::IN),
        ];
        _ = poll(&mut both, tick.as_ref());
        while let Ok((len, sender)) = socket.recv_from(&mut datagram) {
            if let Some(client) = client.filter(|&client| client != sender.ip()) {
                state.fail(format!(
                    "a backend got a datagram from {sender}, and not from {client}"
                ));
            }
            _ = socket.send_to(&datagram[..len], sender);
        }
        while let Ok((stream, source)) = listener.accept() {
            let state = state.clone();
            let dead = dead.clone();
            thread::spawn(move || tcp::serve(&state, &stream, source, &dead));
        }
    }
}
