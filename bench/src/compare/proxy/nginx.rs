//! nginx's stream module, in one process.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::{Case, Line, Proxy, Setup, Tuning, output_of};
use crate::endpoint::Protocol;
use crate::report::format::Kind;

pub(crate) struct Nginx {
    binary: PathBuf,
    version: String,
    /// The stream module, unless it is built in.
    module: Option<PathBuf>,
}

impl Nginx {
    pub(crate) fn new(binary: &Path) -> Result<Self> {
        let build = output_of(binary, "-V")?;
        let words = || build.split_whitespace();
        let option = |name| words().find_map(|word| word.strip_prefix(name));
        let is_dynamic = !words().any(|word| word == "--with-stream");
        let module = is_dynamic.then(|| {
            let prefix = Path::new(option("--prefix=").unwrap_or("/usr/local/nginx"));
            let modules = prefix.join(option("--modules-path=").unwrap_or("modules"));
            modules.join("ngx_stream_module.so")
        });
        ensure!(
            module.as_deref().is_none_or(Path::exists),
            "{} has no stream module; on Debian, install libnginx-mod-stream",
            binary.display()
        );
        let version = build.lines().next().unwrap_or_default();
        Ok(Self {
            binary: binary.into(),
            version: version.trim_start_matches("nginx version: ").into(),
            module,
        })
    }
}

impl Proxy for Nginx {
    fn version(&self) -> Option<&str> {
        Some(&self.version)
    }

    fn is_peer(&self) -> bool {
        true
    }

    fn tunings(&self, case: &Case) -> Vec<Tuning> {
        let plain = Tuning::new("plain", &[]);
        let buffer = |name, line| Tuning::new(name, &[&[(STREAM, line)]]);
        let small = buffer("4k", "proxy_buffer_size 4k");
        let large = buffer("64k", "proxy_buffer_size 64k");
        match case.traffic.kind {
            Kind::Connect if case.traffic.tls => vec![
                Tuning::new("multi-accept", &[MULTI_ACCEPT]),
                Tuning::new("no-sessions", &[MULTI_ACCEPT, NO_SESSIONS]),
            ],
            Kind::Idle => vec![buffer("1k", "proxy_buffer_size 1k"), plain],
            Kind::RoundTrip if case.traffic.size < 4096 => vec![plain, small],
            Kind::RoundTrip => vec![large, plain],
            Kind::Bulk => vec![buffer("1m", "proxy_buffer_size 1m"), large],
            Kind::Connect => vec![Tuning::new("light", &[MULTI_ACCEPT, LIGHT_SETUP]), plain],
            Kind::Udp => vec![
                Tuning::new("multi-accept", &[SOCKET_BUFFERS, MULTI_ACCEPT]),
                Tuning::new("single-accept", &[SOCKET_BUFFERS]),
            ],
        }
    }

    fn command(&self, setup: &Setup<'_>, tuning: &Tuning) -> Result<Command> {
        let load = |path| format!("load_module {path:?};\n");
        let mut config = self.module.as_ref().map_or(String::new(), load);
        config += &format!(
            "daemon off;\nmaster_process off;\npid nginx.pid;\nerror_log stderr;\n\
             events {{\nworker_connections {};\n{}}}\nstream {{\n{}",
            // nginx starts to close connections once fewer than a sixteenth are free.
            (2 * setup.connection_limit() + setup.listen.len()) * 16 / 15,
            tuning.section(EVENTS, ";\n"),
            tuning.section(STREAM, ";\n"),
        );
        if let Some(file) = setup.certificate()? {
            config += &format!(
                "ssl_protocols TLSv1.3;\nssl_certificate {file:?};\nssl_certificate_key {file:?};\n"
            );
        }
        let flags = tuning.section(LISTEN, " ")
            + match setup.protocol {
                Protocol::Tcp if setup.tls => "backlog=4096 ssl",
                Protocol::Tcp => "backlog=4096",
                Protocol::Udp => "udp",
            };
        for address in &setup.listen {
            config += &format!(
                "server {{ listen {address} {flags}; proxy_pass {}; }}\n",
                setup.backend
            );
        }
        config += "}\n";
        let mut command = Command::new(&self.binary);
        command.arg("-p").arg(setup.folder);
        command.arg("-c").arg(setup.write("nginx.conf", &config)?);
        Ok(command)
    }
}

const EVENTS: &str = "events";
const STREAM: &str = "stream";
const LISTEN: &str = "listen";

const MULTI_ACCEPT: &[Line] = &[(EVENTS, "multi_accept on")];
const NO_SESSIONS: &[Line] = &[
    (STREAM, "ssl_session_tickets off"),
    (STREAM, "ssl_session_cache off"),
];
/// Settings that save a large allocation and two system calls for each connection.
const LIGHT_SETUP: &[Line] = &[
    (STREAM, "proxy_buffer_size 4k"),
    (STREAM, "tcp_nodelay off"),
];
/// Larger buffers for the one UDP socket that all flows share, which overflows at the default size.
const SOCKET_BUFFERS: &[Line] = &[(LISTEN, "rcvbuf=4m"), (LISTEN, "sndbuf=4m")];
