//! Sends log lines to a syslog daemon, one in each datagram.

use std::io;
use std::net::ToSocketAddrs;
use std::time::{Duration, SystemTime};

use ringway_config::schema::{Syslog, SyslogServer};
use socket2::{SockAddr, Socket, Type};
use tracing::Level;

use super::timestamp;

/// The longest message that rsyslog takes by default, with room for the header.
const MAX_LINE_BYTES: usize = 7680;
/// How long one send waits for a daemon whose queue is full.
const SEND_TIMEOUT: Duration = Duration::from_millis(100);

/// A socket that is not connected, so that it outlives a restart of the daemon.
pub(super) struct SyslogSender {
    socket: Socket,
    address: SockAddr,
    facility: u8,
    /// This host's name, for a server on the network. A local daemon adds that and the time itself.
    host_name: Option<String>,
}

impl SyslogSender {
    /// Makes the socket. It blocks while it looks up the server's name.
    pub(super) fn open(syslog: &Syslog) -> io::Result<Self> {
        let (address, host_name) = match &syslog.server {
            SyslogServer::Local(path) => (SockAddr::unix(path)?, None),
            SyslogServer::Remote(host, port) => {
                // UDP cannot tell whether anyone listens, and more daemons do on IPv4.
                let addresses = (&**host, *port).to_socket_addrs()?;
                let address = addresses.min_by_key(|address| address.is_ipv6());
                (
                    address.ok_or(io::ErrorKind::NotFound)?.into(),
                    Some(host_name()),
                )
            }
        };
        let socket = Socket::new(address.domain(), Type::DGRAM, None)?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        Ok(Self {
            socket,
            address,
            facility: syslog.facility.1,
            host_name,
        })
    }

    /// Sends one line, in the format of RFC 5424 or as `syslog(3)` does. It fails with `WouldBlock`
    /// if the daemon has no room.
    pub(super) fn send(&self, level: Level, line: &[u8]) -> io::Result<()> {
        let severity = match level {
            Level::ERROR => 3,
            Level::WARN => 4,
            Level::INFO => 6,
            _ => 7,
        };
        let (priority, pid) = (self.facility * 8 + severity, std::process::id());
        let header = match &self.host_name {
            Some(host) => {
                let time = timestamp(SystemTime::now());
                format!("<{priority}>1 {time} {host} ringway {pid} - - ")
            }
            None => format!("<{priority}>ringway[{pid}]: "),
        };
        let line = String::from_utf8_lossy(line.trim_ascii_end());
        let message = header + &line[..line.floor_char_boundary(MAX_LINE_BYTES)];
        self.socket
            .send_to(message.as_bytes(), &self.address)
            .map(drop)
    }
}

/// Returns the host's name, or RFC 5424's hyphen if it has none that a header can hold.
fn host_name() -> String {
    let system = rustix::system::uname();
    let is_plain = |name: &&str| !name.is_empty() && name.bytes().all(|it| it.is_ascii_graphic());
    system
        .nodename()
        .to_str()
        .ok()
        .filter(is_plain)
        .unwrap_or("-")
        .to_owned()
}
