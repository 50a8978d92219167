//! A child process, and what the kernel tells of it.

use std::fs::{self, File};
use std::io::{self, PipeReader, PipeWriter, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal};

use crate::harness::read_lossy;
use crate::{TIMEOUT, eventually, millis, secs, skip, sys, within};

/// A child process, which is killed when dropped.
pub struct Process {
    child: Child,
    /// The path of its output files, without their extensions.
    stem: PathBuf,
}

impl Process {
    pub(crate) fn capture(command: &mut Command, stem: &Path) {
        command.stdout(File::create(stem.with_extension("out")).unwrap());
        command.stderr(File::create(stem.with_extension("log")).unwrap());
    }

    pub(crate) fn spawn(command: &mut Command, stem: PathBuf) -> Self {
        sys::die_with_parent(command);
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        Self { child, stem }
    }

    pub fn stdout(&self) -> String {
        read_lossy(&self.stem.with_extension("out"))
    }

    /// Returns what the process has written to stderr.
    pub fn log(&self) -> String {
        read_lossy(&self.stem.with_extension("log"))
    }

    /// Waits for a line of the log that has all of `words`, and returns it.
    #[track_caller]
    pub fn expect_log(&self, words: &[&str]) -> String {
        let find = || {
            self.log()
                .lines()
                .find(|line| words.iter().all(|word| line.contains(word)))
                .map(str::to_owned)
        };
        eventually(&format!("a line of the log has {words:?}"), || {
            find().is_some()
        });
        find().unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid(), signal).unwrap();
    }

    /// Runs `action` while the process is stopped by SIGSTOP, so that it then finds all the events
    /// at once.
    pub fn while_stopped<T>(&self, action: impl FnOnce() -> T) -> T {
        self.signal(Signal::STOP);
        let stopped = |(id, _): &(Pid, String)| {
            self.proc(&format!("task/{}/status", id.as_raw_nonzero()))
                .contains("(stopped)")
        };
        eventually("every thread has stopped", || {
            self.threads().iter().all(stopped)
        });
        let result = action();
        self.signal(Signal::CONT);
        result
    }

    /// Runs `action` while one thread of the process is stopped with ptrace.
    pub fn while_thread_stopped<T>(&self, thread: &str, action: impl FnOnce() -> T) -> T {
        struct Thaw(Pid);
        impl Drop for Thaw {
            fn drop(&mut self) {
                sys::thaw(self.0);
            }
        }

        let (id, _) = self
            .threads()
            .into_iter()
            .find(|(_, name)| name == thread)
            .expect("no such thread");
        if let Err(error) = sys::freeze(id) {
            skip(&format!(
                "needs ptrace ({error}): run as root, or lower kernel.yama.ptrace_scope"
            ));
        }
        let _thaw = Thaw(id);
        action()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        self.finish_within(TIMEOUT)
    }

    #[track_caller]
    pub fn finish_within(&mut self, time: Duration) -> Outcome {
        let what = format!("{} ends", self.stem.file_name().unwrap().display());
        within(time, &what, || !self.is_running());
        Outcome {
            status: self.child.wait().unwrap(),
            stdout: self.stdout(),
            stderr: self.log(),
        }
    }

    /// Sends SIGKILL, and reaps the process.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.child.id()))
            .unwrap()
            .count()
    }

    pub fn resident_bytes(&self) -> usize {
        // Unlike the counter in `status`, this walks the page tables, and is exact.
        self.proc_number("smaps_rollup", "Rss:") * 1024
    }

    /// The first number after `label` in one of the process's files under /proc.
    pub fn proc_number(&self, file: &str, label: &str) -> usize {
        let text = self.proc(file);
        let rest = text
            .lines()
            .find_map(|line| line.strip_prefix(label))
            .expect(label);
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    /// Watches for a second, and fails if the process is busy.
    #[track_caller]
    pub fn expect_no_spin(&self) {
        // The threshold is low, since a spinning thread gets only its share of a loaded machine.
        // Real work may be finishing, so any quiet second will do.
        eventually("the process is idle", || {
            let before = self.cpu_time();
            std::thread::sleep(secs(1));
            self.cpu_time() - before < millis(50)
        });
    }

    pub fn threads(&self) -> Vec<(Pid, String)> {
        let tasks = fs::read_dir(format!("/proc/{}/task", self.child.id())).unwrap();
        let describe = |task: fs::DirEntry| {
            let id = Pid::from_raw(task.file_name().to_str()?.parse().ok()?)?;
            Some((
                id,
                fs::read_to_string(task.path().join("comm"))
                    .ok()?
                    .trim()
                    .to_owned(),
            ))
        };
        tasks.flatten().filter_map(describe).collect()
    }

    fn cpu_time(&self) -> Duration {
        let stat = self.proc("stat");
        let (_, fields) = stat.rsplit_once(") ").unwrap();
        let user_and_system = fields.split(' ').skip(11).take(2);
        let ticks: u64 = user_and_system
            .map(|field| field.parse::<u64>().unwrap())
            .sum();
        millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }

    /// Changes the soft limit on descriptors.
    pub fn limit_descriptors(&self, count: usize) {
        let maximum = Some(self.proc_hard_descriptor_limit());
        let limit = Rlimit {
            current: Some(count as u64),
            maximum,
        };
        rustix::process::prlimit(Some(self.pid()), Resource::Nofile, limit).unwrap();
    }

    fn proc_hard_descriptor_limit(&self) -> u64 {
        let limits = self.proc("limits");
        let line = limits
            .lines()
            .find(|line| line.starts_with("Max open files"))
            .unwrap();
        line.split_whitespace().nth(4).unwrap().parse().unwrap()
    }

    fn proc(&self, file: &str) -> String {
        read_lossy(format!("/proc/{}/{file}", self.child.id()).as_ref())
    }

    fn pid(&self) -> Pid {
        Pid::from_child(&self.child)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// How a process ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts exit status 0, and returns stdout.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(
            self.status.success(),
            "{}\n{}{}",
            self.status,
            self.stdout,
            self.stderr
        );
        self.stdout
    }

    /// Asserts this exit status with all of `words` on stderr, which it returns.
    #[track_caller]
    pub fn failure(self, code: i32, words: &[&str]) -> String {
        assert_eq!(
            self.status.code(),
            Some(code),
            "{}{}",
            self.stdout,
            self.stderr
        );
        for word in words {
            assert!(
                self.stderr.contains(word),
                "no {word:?} in:\n{}",
                self.stderr
            );
        }
        self.stderr
    }
}

/// A full pipe, in which a write blocks for as long as the reader is kept and not read.
pub fn blocked_pipe() -> (PipeReader, PipeWriter) {
    let (reader, mut writer) = io::pipe().unwrap();
    let capacity = rustix::pipe::fcntl_getpipe_size(&writer).unwrap();
    writer.write_all(&vec![b'\n'; capacity]).unwrap();
    (reader, writer)
}
