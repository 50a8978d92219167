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
    /// With the port that the kernel chose, if 0 was asked for.
    address: SocketAddr,
    /// An IPv6 wildcard that takes IPv4 too.
    dual_stack: bool,
    routes: RouteSet,
}

impl<'a> Servers<'a> {
    /// An address that was asked for must bind. Outside Kubernetes, a default one may be another
    /// instance's.
    pub(crate) fn bind(
        config: &Config,
        inherited_fds: &'a InheritedFds,
    ) -> Result<Self, CommandError> {
        let bound = Vec::new();
        let mut servers = Self {
            bound,
            inherited_fds,
        };
        let mut settings = [
            (
                "healthz_bind_address",
                &config.settings.healthz_bind_address,
                RouteSet::HEALTH,
            ),
            (
                "metrics_bind_address",
                &config.settings.metrics_bind_address,
                RouteSet::METRICS,
            ),
        ];
        // So that a default never takes the port of one that was asked for.
        settings.sort_by_key(|(key, ..)| config.explicit.get(key).is_none());
        for (key, binds, routes) in settings {
            // As in kube-proxy, where either family's wildcard stands for both.
            let widen = |&bind: &Bind| match bind.hosts {
                Hosts::One(ip) if ip.is_unspecified() && config.settings.replace_kube_proxy => {
                    Bind {
                        hosts: Hosts::Any,
                        ..bind
                    }
                }
                _ => bind,
            };
            let Err(mut cause) =
                servers.add_all(&binds.iter().map(widen).collect::<Vec<_>>(), routes)
            else {
                continue;
            };
            if config.settings.replace_kube_proxy && cause.contains("in use") {
                cause += " (is kube-proxy still running?)";
            }
            let error = config.explicit.error(key, cause);
            if config.explicit.get(key).is_some() || config.settings.kubernetes.is_some() {
                return Err(CommandError::Runtime(error.to_string()));
            }
            warn!("{error}; going on without it");
        }
        Ok(servers)
    }

    /// Returns the addresses of the status page.
    pub(crate) fn start(self, context: &super::Context) -> Vec<SocketAddr> {
        let mut pages = Vec::new();
        for Server {
            socket,
            requested,
            address,
            dual_stack,
            routes,
        } in self.bound
        {
            if routes.health {
                info!("health checks at http://{address}/healthz");
            }
            if routes.metrics {
                info!("status page and /metrics at http://{address}/");
                pages.push(address);
            }
            let fd_kind = FdKind::Http {
                address: requested,
                dual_stack,
            };
            let listener = context.control_sockets.open(fd_kind, socket);
            context.runtime.spawn(super::serve(
                listener,
                ServerKind::Process(routes),
                context.process.clone(),
            ));
        }
        pages
    }

    fn add_all(&mut self, binds: &[Bind], routes: RouteSet) -> Result<(), String> {
        let mut wanted = Vec::new();
        for bind in binds {
            let port = bind.port;
            match bind.hosts {
                Hosts::Any => wanted.push((bind.address(), true)),
                Hosts::One(_) => wanted.push((bind.address(), false)),
                Hosts::Within(network) => {
                    let ips: Vec<IpAddr> = LocalAddresses::now().within(network).collect();
                    wanted.extend(ips.into_iter().map(|ip| (SocketAddr::new(ip, port), false)));
                }
            }
        }
        // One list can serve hosts on different networks, so only finding nothing at all is wrong.
        if let ([], [first, ..]) = (&wanted[..], binds) {
            return Err(format!(
                "this host has no address in {first}; name a network that it is on"
            ));
        }
        // Wildcards first, since they stand in for the addresses that they cover.
        wanted.sort_by_key(|(address, dual_stack)| (!dual_stack, !address.ip().is_unspecified()));
        for (address, dual_stack) in wanted {
            self.add(address, dual_stack, routes)
                .map_err(|error| match error.kind() {
                    io::ErrorKind::AddrInUse => {
                        format!("{address} is in use; stop its owner or choose another address")
                    }
                    io::ErrorKind::AddrNotAvailable => {
                        format!("{} is not an address of this host", address.ip())
                    }
                    _ => format!("cannot bind {address}: {error}"),
                })?;
        }
        Ok(())
    }

    fn add(&mut self, address: SocketAddr, dual_stack: bool, routes: RouteSet) -> io::Result<()> {
        for server in self
            .bound
            .iter_mut()
            .filter(|server| server.address.port() == address.port())
        {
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
                return self.add(
                    SocketAddr::new([0u8; 4].into(), address.port()),
                    false,
                    routes,
                );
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
    let socket = Socket::new(
        Domain::for_address(address),
        Type::STREAM.nonblocking(),
        None,
    )?;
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
