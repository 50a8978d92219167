//! aioquic, as a client and as a server. Unlike quinn, it speaks QUIC version 2.

use std::io::{PipeWriter, Write};
use std::net::SocketAddr;
use std::process::Command;

use super::{ALPN, Version};
use crate::{Lab, Process, eventually, skip, unused};

pub struct Server {
    pub addr: SocketAddr,
    _process: Process,
}

pub struct Conn {
    process: Process,
    requests: PipeWriter,
}

impl Server {
    /// Starts a server with the certificate `site`. It sends each client a Retry.
    pub fn start(lab: &Lab, name: &str) -> Self {
        let addr = unused();
        let process = lab.spawn(&mut peer(lab, "serve", addr, name));
        process.expect_log(&["ready"]);
        Self {
            addr,
            _process: process,
        }
    }
}

impl Conn {
    /// Connects, and trusts the CA `ca`.
    pub fn open(lab: &Lab, to: SocketAddr, name: &str, version: Version) -> Self {
        let (stdin, requests) = std::io::pipe().unwrap();
        let role = ["connect-v1", "connect-v2"][version as usize];
        let process = lab.spawn(peer(lab, role, to, name).stdin(stdin));
        Self { process, requests }
    }

    /// Returns the name of the server.
    #[track_caller]
    pub fn ask(&self) -> String {
        let earlier = self.process.stdout().len();
        writeln!(&self.requests, "who?").unwrap();
        let reply = || self.process.stdout().split_off(earlier);
        eventually("aioquic has an answer", || reply().ends_with('\n'));
        reply().strip_suffix(" who?\n").unwrap().to_owned()
    }
}

fn peer(lab: &Lab, role: &str, addr: SocketAddr, name: &str) -> Command {
    let python = std::env::var_os("LAB_AIOQUIC");
    let python = python.unwrap_or_else(|| skip("needs aioquic: use tests/run, with micromamba"));
    let mut command = lab.command(python);
    command.args(["-c", include_str!("peer.py"), role, name, ALPN]);
    command.args([addr.ip().to_string(), addr.port().to_string()]);
    command
}
