//! Helpers that run `ringway-bench`.

use std::env;
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_ringway-bench");

pub(crate) struct Finished {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

impl Finished {
    #[track_caller]
    pub(crate) fn exited(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "{}{}", self.stderr, self.stdout);
        self
    }

    /// Asserts that the run failed with this status and explanation, and printed no results.
    #[track_caller]
    pub(crate) fn refused(self, status: i32, explanation: &str) {
        let Self { stdout, stderr, .. } = self.exited(status);
        assert!(stderr.contains(explanation), "{stderr}");
        assert_eq!(stdout, "");
    }

    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }
}

/// Runs the binary in `folder`. The arguments are split as a shell would.
pub(crate) fn run_in(folder: &Path, arguments: &str) -> Finished {
    let arguments = shlex::split(arguments).unwrap();
    let output = Command::new(BINARY)
        .args(arguments)
        .current_dir(folder)
        .output()
        .unwrap();
    Finished {
        status: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

pub(crate) fn run(arguments: &str) -> Finished {
    run_in(tempfile::tempdir().unwrap().path(), arguments)
}

/// A running `ringway-bench serve`.
pub(crate) struct Backend {
    pub(crate) tcp: SocketAddr,
    pub(crate) udp: SocketAddr,
    child: Child,
}

impl Backend {
    pub(crate) fn start(options: &[&str]) -> Self {
        let mut child = Command::new(BINARY)
            .args([
                "serve",
                "--listen",
                "tcp://127.0.0.1:0",
                "--listen",
                "udp://127.0.0.1:0",
            ])
            .args(options)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut log = BufReader::new(child.stderr.as_mut().unwrap()).lines();
        let mut line = || log.next().unwrap().unwrap();
        let mut address = || line().split_once("://").unwrap().1.parse().unwrap();
        let (tcp, udp) = (address(), address());
        assert_eq!(line(), "ready");
        Self { tcp, udp, child }
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Skips the test unless `program` is installed, or built beside `ringway-bench`.
pub(crate) fn needs(program: &str) {
    let path = env::var_os("PATH").unwrap_or_default();
    let beside = Path::new(BINARY).with_file_name("");
    let mut folders = env::split_paths(&path).chain(["/usr/sbin".into(), beside]);
    if !folders.any(|folder| folder.join(program).exists()) {
        ringway_tests::skip(&format!("needs {program}: tests/run builds or installs it"));
    }
}

#[track_caller]
pub(crate) fn number(json: &Value, pointer: &str) -> f64 {
    let value = json.pointer(pointer).and_then(Value::as_f64);
    value.unwrap_or_else(|| panic!("no {pointer} in {json:#}"))
}
