//! HAProxy in TCP mode, on one thread. The community edition forwards no plain UDP.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::{Case, Line, Proxy, Setup, Tuning, output_of};
use crate::report::format::Kind;

pub(crate) struct Haproxy {
    binary: PathBuf,
    version: String,
}

impl Haproxy {
    pub(crate) fn new(binary: &Path) -> Result<Self> {
        let banner = output_of(binary, "-v")?;
        let words: Vec<_> = banner.split_whitespace().take(3).collect();
        Ok(Self {
            binary: binary.into(),
            version: words.join(" "),
        })
    }

    /// The version without its packager's suffix, such as `3.2.26`.
    pub(crate) fn release(&self) -> &str {
        let number = self.version.rsplit(' ').next().unwrap_or_default();
        number.split('-').next().unwrap_or_default()
    }
}

impl Proxy for Haproxy {
    fn version(&self) -> Option<&str> {
        Some(&self.version)
    }

    fn is_peer(&self) -> bool {
        true
    }

    fn tunings(&self, case: &Case) -> Vec<Tuning> {
        let plain = Tuning::new("plain", &[]);
        let splice = Tuning::new("splice", &[SPLICE]);
        let big_pipes = Tuning::new("big-pipes", &[SPLICE, BIG_PIPES]);
        let big_buffers = Tuning::new("big-buffers", &[BIG_BUFFERS]);
        match case.traffic.kind {
            Kind::Udp => vec![],
            Kind::Bulk if case.traffic.tls => vec![
                Tuning::new("huge-buffers", &[HUGE_BUFFERS]),
                big_buffers,
                plain,
            ],
            Kind::Connect if case.traffic.tls => vec![
                Tuning::new("no-sessions", &[SMART_CONNECT, NO_SESSIONS]),
                Tuning::new("smart-connect", &[SMART_CONNECT]),
            ],
            Kind::Idle => vec![plain],
            Kind::RoundTrip if case.traffic.size < 4096 => vec![plain, splice],
            Kind::RoundTrip => vec![splice, big_buffers, plain],
            Kind::Bulk => vec![big_pipes, splice, big_buffers],
            Kind::Connect => vec![
                Tuning::new("smart-connect", &[SMART_CONNECT]),
                Tuning::new("smart-accept", &[SMART_CONNECT, SMART_ACCEPT]),
                plain,
            ],
        }
    }

    fn command(&self, setup: &Setup<'_>, tuning: &Tuning) -> Result<Command> {
        let limit = setup.connection_limit();
        let (global, defaults) = (tuning.section(GLOBAL, "\n"), tuning.section(DEFAULTS, "\n"));
        let mut config = format!(
            "global\nnbthread 1\nnoreuseport\nmaxconn {limit}\n{global}\n\
             defaults\nmode tcp\nmaxconn {limit}\nbacklog 4096\n\
             timeout connect 5s\ntimeout client 1d\ntimeout server 1d\n{defaults}\n"
        );
        let tls = setup
            .certificate()?
            .map_or(String::new(), |file| format!(" ssl crt {file:?}"));
        for (index, address) in setup.listen.iter().enumerate() {
            config += &format!(
                "listen l{index}\nbind {address}{tls}\nserver backend {}\n",
                setup.backend
            );
        }
        let mut command = Command::new(&self.binary);
        command
            .args(["-db", "-f"])
            .arg(setup.write("haproxy.cfg", &config)?);
        Ok(command)
    }
}

const GLOBAL: &str = "global";
const DEFAULTS: &str = "defaults";

const SPLICE: &[Line] = &[
    (DEFAULTS, "option splice-request"),
    (DEFAULTS, "option splice-response"),
];
const BIG_PIPES: &[Line] = &[(GLOBAL, "tune.pipesize 1048576")];
const BIG_BUFFERS: &[Line] = &[(GLOBAL, "tune.bufsize 65536")];
const HUGE_BUFFERS: &[Line] = &[(GLOBAL, "tune.bufsize 262144")];
const NO_SESSIONS: &[Line] = &[
    (GLOBAL, "ssl-default-bind-options no-tls-tickets"),
    (GLOBAL, "tune.ssl.cachesize 0"),
];
const SMART_CONNECT: &[Line] = &[(DEFAULTS, "option tcp-smart-connect")];
const SMART_ACCEPT: &[Line] = &[(DEFAULTS, "option tcp-smart-accept")];
