//! One test's surroundings: its engine, its folder, its network and the programs it starts.

use std::ffi::OsStr;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, fs, thread};

use rustix::process::{Resource, Rlimit};

use crate::{Host, Launch, Outcome, Process, Ringway, skip, sys};

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Engine {
    Auto,
    IoUring,
    Epoll,
}

impl Engine {
    /// Returns the engine's name as the `io` setting spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::IoUring => "io_uring",
            Self::Epoll => "epoll",
        }
    }
}

pub struct Lab {
    pub engine: Engine,
    dir: PathBuf,
    /// The test's own host, or `None` if it has no namespaces.
    host: Option<Host>,
    processes: AtomicUsize,
}

impl Lab {
    pub(crate) fn new(engine: Engine, dir: PathBuf, isolated: bool) -> Self {
        let lab = Self {
            engine,
            dir,
            host: isolated.then(Host::current),
            processes: AtomicUsize::new(0),
        };
        if engine == Engine::IoUring {
            lab.needs_io_uring();
        }
        if Self::offloads_all() {
            lab.needs_offload();
        }
        let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
        rustix::process::setrlimit(
            Resource::Nofile,
            Rlimit {
                current: maximum,
                maximum,
            },
        )
        .unwrap();
        lab
    }

    /// Whether `LAB_OFFLOAD` asks for `offload = "auto"` on every listener.
    pub fn offloads_all() -> bool {
        env::var_os("LAB_OFFLOAD").is_some()
    }

    /// Runs Ringway on this configuration, and waits until it serves.
    pub fn start(&self, config: impl Display) -> Ringway<'_> {
        self.launch(config).start()
    }

    /// Prepares `ringway run --config` with two workers on the test's engine.
    pub fn launch(&self, config: impl Display) -> Launch<'_> {
        self.write("ringway.toml", config.to_string());
        self.ringway("run --config ringway.toml")
            .on_engine()
            .workers(2)
    }

    /// Starts a successor on the current file, and waits until `old` has handed over and exited.
    #[track_caller]
    pub fn take_over(&self, old: &mut Ringway<'_>) -> Ringway<'_> {
        let new = self.successor().start();
        old.finish().success();
        new
    }

    /// Prepares `ringway run --takeover`, with another number of workers than [`Self::launch`].
    pub fn successor(&self) -> Launch<'_> {
        self.ringway("run --config ringway.toml --takeover")
            .on_engine()
            .workers(3)
    }

    /// Prepares `ringway` with these arguments, split at spaces, and no other setting.
    pub fn ringway(&self, arguments: &str) -> Launch<'_> {
        Launch::new(self).args(arguments)
    }

    /// Runs `ringway check` on this configuration.
    pub fn check(&self, config: impl AsRef<[u8]>) -> Outcome {
        self.write("ringway.toml", config);
        self.ringway("check --config ringway.toml").finish()
    }

    /// The host that the test runs on, for changing its network. Skips the test if it has none.
    pub fn host(&self) -> &Host {
        self.host.as_ref().unwrap_or_else(|| {
            skip("needs namespaces: install iproute2, then run as root (a container needs --privileged) or allow user namespaces")
        })
    }

    /// Runs `mount` in the test's own mount namespace.
    pub fn mount(&self, arguments: &str) {
        self.host();
        self.run("mount", &format!("--no-mtab {arguments}"))
            .success();
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        path
    }

    /// A file's text, which is empty while there is no such file.
    pub fn read(&self, name: &str) -> String {
        crate::harness::read_lossy(&self.path(name))
    }

    /// A command that starts in the test's folder, with none of the user's environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(find_program(program.as_ref()));
        command.current_dir(&self.dir).env_clear();
        command
            .env("PATH", env::var_os("PATH").unwrap())
            .env("HOME", &self.dir)
            .env("TMPDIR", &self.dir);
        command
    }

    /// Starts a command with its output in the test's folder.
    pub fn spawn(&self, command: &mut Command) -> Process {
        let stem = self.output_stem(command);
        Process::capture(command, &stem);
        Process::spawn(command, stem)
    }

    /// Runs a program to its end, with arguments split at spaces.
    pub fn run(&self, program: impl AsRef<OsStr>, arguments: &str) -> Outcome {
        self.spawn(self.command(program).args(arguments.split_whitespace()))
            .finish()
    }

    /// Reports a measurement, even when the test passes.
    pub fn figure(&self, text: impl Display) {
        println!("figure: {text}");
    }

    pub fn needs_io_uring(&self) {
        // A ring's teardown later interrupts the thread that made it, so use a throw-away thread.
        if let Err(error) = thread::spawn(sys::try_io_uring).join().unwrap() {
            skip(&format!(
                "needs io_uring ({error}): use Linux 6.1 or later, with no seccomp profile or sysctl against it"
            ));
        }
    }

    /// Skips the test unless it runs as real root. The root of a user namespace is not enough.
    pub fn needs_root(&self) {
        let users = fs::read_to_string("/proc/self/uid_map").unwrap();
        if !rustix::process::geteuid().is_root() || !users.contains("4294967295") {
            skip("needs real root: run as root, outside a user namespace");
        }
    }

    pub fn needs_tun(&self) {
        if let Err(error) = fs::File::options().write(true).open("/dev/net/tun") {
            skip(&format!(
                "needs /dev/net/tun ({error}): load the tun module, or give the container that device"
            ));
        }
    }

    /// Skips the test unless Ringway can load BPF programs, and gives it a BPF file system of its own.
    pub fn needs_offload(&self) {
        self.host();
        let ids = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
        let is_real_root = ids.split_whitespace().eq(["0", "0", "4294967295"]);
        if !is_real_root
            || !self
                .run("mount", "--no-mtab -t bpf bpf /sys/fs/bpf")
                .status
                .success()
        {
            skip("needs BPF: run as root (a container needs --privileged)");
        }
    }

    pub fn needs_descriptors(&self, count: u64) {
        if rustix::process::getrlimit(Resource::Nofile)
            .current
            .is_some_and(|limit| limit < count)
        {
            skip(&format!("needs {count} descriptors: raise `ulimit -Hn`"));
        }
    }

    pub(crate) fn output_stem(&self, command: &Command) -> PathBuf {
        let number = self.processes.fetch_add(1, Ordering::Relaxed);
        let program = Path::new(command.get_program()).file_name().unwrap();
        self.path(&format!("{number:03}-{}", program.display()))
    }
}

/// Finds a program on PATH, or skips the test if it is not installed.
pub(crate) fn find_program(program: &OsStr) -> PathBuf {
    let path = env::var_os("PATH").unwrap();
    let folders = env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]);
    folders
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
        .unwrap_or_else(|| {
            skip(&format!(
                "needs {}: install the package that tests/run names for it",
                program.display()
            ))
        })
}
