//! Binds the health and metrics addresses.

use std::io;
use std::net::{IpAddr, SocketAddr};

use ringway_config::load::Config;
use ringway_config::schema::{Bind, Hosts};
use ringway_host::process::LocalAddresses;
use socket2::{Domain, Socket, Type};
use tracing::{info, warn};

use super::routes::{RouteSet, ServerKind};
use crate::error::CommandError;
use crate::fds::InheritedFds;
use crate::protocol::handover::FdKind;

/// Sockets that are bound and not served yet.
pub(crate) struct Servers<'a> {
    bound: Vec<Server>,
    inherited_fds: &'a InheritedFds,
}

struct Server {
    socket: Socket,
    requested: SocketAddr,
    /// The bound address, with the port that the kernel chose if 0 was requested.
    address: SocketAddr,
    /// Whether it is an IPv6 wildcard that accepts IPv4 too.
    dual_stack: bool,
    routes: RouteSet,
}

#[derive(Debug, thiserror::Error)]
enum BindError {
    #[error("this host has no address in {0}; name a network that it is on")]
    NoAddressIn(Bind),
    #[error("{0} is in use; stop its owner or choose another address")]
    InUse(SocketAddr),
    #[error("{0} is not an address of this host")]
    NotLocal(IpAddr),
    #[error("cannot bind {0}: {1}")]
    Other(SocketAddr, io::Error),
}

impl<'a> Servers<'a> {
    /// Binds the configured addresses. An explicit one must bind. Outside Kubernetes, a default one
    /// may belong to another instance, and is then skipped with a warning.
    pub(crate) fn bind(
        config: &Config,
        inherited_fds: &'a InheritedFds,
    ) -> Result<Self, CommandError> {
        let mut servers = Self {
            bound: Vec::new(),
            inherited_fds,
        };
        let settings = &config.settings;
        let health = &settings.healthz_bind_address;
        let metrics = &settings.metrics_bind_address;
        let mut keys = [
            ("healthz_bind_address", health, RouteSet::HEALTH),
            ("metrics_bind_address", metrics, RouteSet::METRICS),
        ];
        // Explicit addresses go first, so that a default never takes the port of one.
        keys.sort_by_key(|(key, ..)| config.explicit.get(key).is_none());
        for (key, binds, routes) in keys {
            let Err(cause) = servers.add_all(binds, routes, settings.replace_kube_proxy) else {
                continue;
            };
            let hint = match cause {
                BindError::InUse(_) if settings.replace_kube_proxy => {
                    " (is kube-proxy still running?)"
                }
                _ => "",
            };
            let error = config.explicit.error(key, format!("{cause}{hint}"));
            if config.explicit.get(key).is_some() || settings.kubernetes.is_some() {
                return Err(CommandError::Runtime(error.to_string()));
            }
            warn!("{error}; going on without it");
        }
        Ok(servers)
    }

    /// Starts serving. Returns the addresses of the status page.
    pub(crate) fn start(self, context: &super::Context) -> Vec<SocketAddr> {
        let mut pages = Vec::new();
        for server in self.bound {
            let address = server.address;
            if server.routes.health {
                info!("health checks at http://{address}/healthz");
            }
            if server.routes.metrics {
                info!("status page and /metrics at http://{address}/");
                pages.push(address);
            }
            let fd_kind = FdKind::Http {
                address: server.requested,
                dual_stack: server.dual_stack,
            };
            let listener = context.control_sockets.open(fd_kind, server.socket);
            let kind = ServerKind::Process(server.routes);
            let serving = super::serve(listener, kind, context.process.clone());
            context.runtime.spawn(serving);
        }
        pages
    }

    /// Binds the addresses of one key. With `like_kube_proxy`, either family's wildcard stands
    /// for both.
    fn add_all(
        &mut self,
        binds: &[Bind],
        routes: RouteSet,
        like_kube_proxy: bool,
    ) -> Result<(), BindError> {
        let mut wanted = Vec::new();
        for &(mut bind) in binds {
            if like_kube_proxy && matches!(bind.hosts, Hosts::One(ip) if ip.is_unspecified()) {
                bind.hosts = Hosts::Any;
            }
            match bind.hosts {
                Hosts::Any => wanted.push((bind.address(), true)),
                Hosts::One(_) => wanted.push((bind.address(), false)),
                Hosts::Within(network) => {
                    for ip in LocalAddresses::now().within(network) {
                        wanted.push((SocketAddr::new(ip, bind.port), false));
                    }
                }
            }
        }
        // Hosts on different networks may share one list, so it is an error only if no entry
        // matches.
        if let ([], [first, ..]) = (&wanted[..], binds) {
            return Err(BindError::NoAddressIn(*first));
        }
        // Wildcards are bound first, since their sockets also serve the addresses that they cover.
        wanted.sort_by_key(|(address, dual_stack)| (!dual_stack, !address.ip().is_unspecified()));
        for (address, dual_stack) in wanted {
            self.add(address, dual_stack, routes)
                .map_err(|error| match error.kind() {
                    io::ErrorKind::AddrInUse => BindError::InUse(address),
                    io::ErrorKind::AddrNotAvailable => BindError::NotLocal(address.ip()),
                    _ => BindError::Other(address, error),
                })?;
        }
        Ok(())
    }

    /// Binds `address`, unless a socket that is already bound can serve `routes` there.
    fn add(&mut self, address: SocketAddr, dual_stack: bool, routes: RouteSet) -> io::Result<()> {
        let has_port = |server: &&mut Server| server.address.port() == address.port();
        for server in self.bound.iter_mut().filter(has_port) {
            let is_wider = server.address.ip().is_unspecified()
                && (server.dual_stack || server.address.is_ipv4() == address.is_ipv4());
            if (server.address, server.dual_stack) == (address, dual_stack)
                || is_wider && server.routes == routes
            {
                server.routes = server.routes.with(routes);
                return Ok(());
            }
        }
        let socket = match listen(address, dual_stack, self.inherited_fds) {
            Err(error) if dual_stack && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                let ipv4_wildcard = SocketAddr::new([0u8; 4].into(), address.port());
                return self.add(ipv4_wildcard, false, routes);
            }
            socket => socket?,
        };
        self.bound.push(Server {
            requested: address,
            address: socket.local_addr()?.as_socket().unwrap_or(address),
            socket,
            dual_stack,
            routes,
        });
        Ok(())
    }
}

/// Returns the inherited socket for `address` if there is one, and otherwise binds a new one.
pub(super) fn listen(
    address: SocketAddr,
    dual_stack: bool,
    inherited_fds: &InheritedFds,
) -> io::Result<Socket> {
    let fd_kind = FdKind::Http {
        address,
        dual_stack,
    };
    if let Some(inherited) = inherited_fds.take(fd_kind) {
        return Ok(inherited.into());
    }
    let domain = Domain::for_address(address);
    let socket = Socket::new(domain, Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!dual_stack)?;
    }
    socket.set_reuse_address(true)?;
    let join = address.port() != 0 && inherited_fds.share_http_port(address.port());
    socket.set_reuse_port(join)?;
    socket.bind(&address.into())?;
    socket.listen(1024)?;
    Ok(socket)
}
