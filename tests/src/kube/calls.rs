//! Calls a Service, and describes the result.

use std::collections::BTreeSet;
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use crate::{Conn, Host, eventually, millis};

/// How long a call waits for an answer. A slow answer counts as none, so callers must retry.
const SILENCE: Duration = millis(700);
/// How long a TCP call waits to connect. The kernel acts on an ICMP refusal that arrives during
/// `connect` only at the second SYN.
const SYN_SILENCE: Duration = millis(1300);

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const BOTH: [Self; 2] = [Self::Tcp, Self::Udp];
}

/// One call from a new port: `POD:caller` if the pod saw the caller's own address and `POD:node`
/// if it saw another, or else `refused`, `reset` or `silent`.
pub fn call(from: &Host, protocol: Protocol, to: SocketAddr) -> String {
    let result = from.enter(|| match protocol {
        Protocol::Tcp => call_tcp(to),
        Protocol::Udp => call_udp(to),
    });
    match result {
        Ok((line, own)) => match line.lines().next().and_then(|line| line.split_once(' ')) {
            Some((pod, seen)) if seen == own.to_string() => format!("{pod}:caller"),
            Some((pod, _)) => format!("{pod}:node"),
            None => format!("{line:?}"),
        },
        Err(error) => match error.kind() {
            // `PermissionDenied` means that the sender's own firewall refused the datagram.
            ErrorKind::ConnectionRefused | ErrorKind::PermissionDenied => "refused".into(),
            ErrorKind::ConnectionReset => "reset".into(),
            ErrorKind::TimedOut | ErrorKind::WouldBlock => "silent".into(),
            _ => error.to_string(),
        },
    }
}

/// The different results of several [`call`]s, in order and joined by spaces, or the first that
/// reached no pod.
pub fn survey(from: &Host, protocol: Protocol, to: SocketAddr) -> String {
    let mut results = BTreeSet::new();
    for _ in 0..12 {
        match call(from, protocol, to) {
            reached if reached.contains(':') => results.insert(reached),
            failure => return failure,
        };
    }
    Vec::from_iter(results).join(" ")
}

/// Connects to a pod as soon as that is possible, and reads its greeting.
#[track_caller]
pub fn open(from: &Host, to: SocketAddr) -> Conn {
    eventually("a pod answers", || {
        call(from, Protocol::Tcp, to).contains(':')
    });
    let conn = from.enter(|| Conn::open(to));
    conn.read_line();
    conn
}

/// Repeats `check` on another thread while `action` runs, and once more after it.
pub fn during<T>(check: impl Fn() + Sync, action: impl FnOnce() -> T) -> T {
    let check = &check;
    let result = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(millis(2)) == Err(RecvTimeoutError::Timeout) {
                check();
            }
        });
        action()
    });
    check();
    result
}

fn call_tcp(to: SocketAddr) -> io::Result<(String, IpAddr)> {
    let stream = TcpStream::connect_timeout(&to, SYN_SILENCE)?;
    let mut line = String::new();
    stream.set_read_timeout(Some(SILENCE))?;
    BufReader::new(&stream).read_line(&mut line)?;
    Ok((line, stream.local_addr()?.ip()))
}

fn call_udp(to: SocketAddr) -> io::Result<(String, IpAddr)> {
    let any: IpAddr = match to {
        SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    // A connected socket takes an answer only from the address that it asked.
    let socket = UdpSocket::bind((any, 0))?;
    let mut buffer = [0; 200];
    socket.connect(to)?;
    socket.set_read_timeout(Some(SILENCE))?;
    socket.send(b"?")?;
    let len = socket.recv(&mut buffer)?;
    let line = String::from_utf8_lossy(&buffer[..len]).into_owned();
    Ok((line, socket.local_addr()?.ip()))
}
