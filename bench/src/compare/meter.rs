//! Measures a proxy's CPU time, memory, packets and wake-ups.
//!
//! The scheduler updates a task's run time when the task leaves the core. The meter runs on the
//! proxy's core, so the run time is current whenever the meter reads it.
//!
//! Softirqs that run on the way out of a system call or an interrupt are in the run time of the
//! interrupted task, unless the kernel has `CONFIG_IRQ_TIME_ACCOUNTING`; then they are added from
//! `/proc/stat`. Softirqs deferred to the core's own kernel threads are added on every kernel.
//!
//! Where RPS keeps each host on its own cores, all the work of the proxy's core is counted instead.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::spinner::Spinner;
use crate::load::Observer;
use crate::report::format::Usage;
use crate::{host, sys};

pub(super) struct Meter {
    root: i32,
    cpu: usize,
    tasks: Tasks,
    opened: Option<Reading>,
    closed: Option<Reading>,
    pub(super) usage: Usage,
    interrupts_apart: bool,
    /// One for each core whose whole work counts, the proxy's first.
    spinners: Vec<Spinner>,
}

impl Meter {
    /// Follows process `root` and its descendants, which are pinned to `cpu`.
    pub(super) fn new(root: i32, cpu: usize) -> Self {
        let tasks = Tasks::find(root, cpu);
        Self {
            root,
            cpu,
            usage: Usage {
                resident_bytes_before: tasks.resident_bytes(),
                ..Usage::default()
            },
            tasks,
            opened: None,
            closed: None,
            interrupts_apart: accounts_interrupts_apart(),
            spinners: Vec::new(),
        }
    }

    /// Counts all the work of the proxy's core as the proxy's, and that of `others` as the machine's.
    pub(super) fn count_whole_cores(&mut self, others: &[usize]) -> Result<()> {
        let others = others.iter().filter(|&&cpu| cpu != self.cpu);
        let cpus = [&self.cpu].into_iter().chain(others).copied();
        self.spinners = cpus.map(Spinner::start).collect::<Result<_>>()?;
        Ok(())
    }

    fn read(&self) -> Reading {
        let kernel = self.tasks.kernel.iter().copied();
        Reading {
            at: Instant::now(),
            spare: self.spinners.iter().map(Spinner::spare).collect(),
            proxy: self.tasks.proxy.iter().map(|&pid| cpu_time(pid)).sum(),
            kernel: kernel.map(sys::process_cpu_time).collect(),
            core: Core::read(self.cpu).unwrap_or_default(),
            packets: packets(self.root),
            wake_ups: self
                .tasks
                .proxy
                .iter()
                .filter_map(|&pid| wake_ups(pid))
                .sum(),
        }
    }
}

impl Observer for Meter {
    /// Finds the proxy's tasks. Searching `/proc` delays the proxy, so it is done outside the
    /// window.
    fn connected(&mut self) {
        self.tasks = Tasks::find(self.root, self.cpu);
    }

    fn window_opens(&mut self) {
        self.opened = Some(self.read());
    }

    fn window_closed(&mut self) {
        self.closed = Some(self.read());
    }

    fn at_rest(&mut self) {
        let (Some(start), Some(end)) = (self.opened.take(), self.closed.take()) else {
            return;
        };
        let tasks = Tasks::find(self.root, self.cpu);
        let known = &self.tasks.proxy;
        let newcomers = tasks.proxy.iter().filter(|pid| !known.contains(pid));
        let proxy = end.proxy + newcomers.map(|&pid| cpu_time(pid)).sum::<Duration>();
        let proxy = proxy.saturating_sub(start.proxy);

        let kernel = start.kernel.iter().zip(&end.kernel);
        let mut deferred = kernel
            .filter_map(|(&start, &end)| end?.checked_sub(start?))
            .sum();
        if self.interrupts_apart {
            deferred += end.core.interrupts.saturating_sub(start.core.interrupts);
        }
        let idle = end.core.idle.saturating_sub(start.core.idle);
        self.usage = Usage {
            cpu_seconds: (proxy + deferred).as_secs_f64(),
            deferred_cpu_seconds: Duration::as_secs_f64(&deferred),
            foreign_cpu_seconds: (end.at - start.at)
                .saturating_sub(idle + proxy + deferred)
                .as_secs_f64(),
            resident_bytes: tasks.resident_bytes(),
            packets: end
                .packets
                .zip(start.packets)
                .map(|(end, start)| end.saturating_sub(start)),
            wake_ups: Some(end.wake_ups.saturating_sub(start.wake_ups)),
            ..self.usage
        };
        let spare = start.spare.iter().zip(&end.spare);
        let busy =
            spare.map(|(&before, &after)| (end.at - start.at).saturating_sub(after - before));
        if let busy @ [own, ..] = &Vec::from_iter(busy)[..] {
            self.usage = Usage {
                cpu_seconds: own.as_secs_f64(),
                deferred_cpu_seconds: own.saturating_sub(proxy).as_secs_f64(),
                foreign_cpu_seconds: 0.0,
                machine_cpu_seconds: Some(busy.iter().sum::<Duration>().as_secs_f64()),
                ..self.usage
            };
        }
    }
}

struct Reading {
    at: Instant,
    spare: Vec<Duration>,
    proxy: Duration,
    kernel: Vec<Option<Duration>>,
    core: Core,
    packets: Option<u64>,
    wake_ups: u64,
}

struct Tasks {
    proxy: Vec<i32>,
    /// The kernel threads that do one core's deferred work. A container cannot see them.
    kernel: Vec<i32>,
}

impl Tasks {
    fn find(root: i32, cpu: usize) -> Self {
        let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
        let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
        let all: Vec<_> = pids.filter_map(Stat::read).collect();

        let mut proxy = vec![root];
        while let Some(child) = all.iter().find(|stat| {
            (stat.group == root || proxy.contains(&stat.parent)) && !proxy.contains(&stat.pid)
        }) {
            proxy.push(child.pid);
        }
        let kernel = all
            .iter()
            .filter(|stat| stat.group == 0 && serves_core(&stat.name, cpu));
        Self {
            proxy,
            kernel: kernel.map(|stat| stat.pid).collect(),
        }
    }

    fn resident_bytes(&self) -> u64 {
        let resident = |&pid| host::memory_bytes(pid, "Rss:");
        self.proxy.iter().filter_map(resident).sum()
    }
}

/// The fields that the meter needs from `/proc/PID/stat`.
struct Stat {
    pid: i32,
    name: String,
    parent: i32,
    group: i32,
    /// The CPU time of the children that it has waited for.
    reaped: Duration,
}

impl Stat {
    fn read(pid: i32) -> Option<Self> {
        let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
        let stat = String::from_utf8_lossy(&stat);
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let fields: Vec<_> = rest.split_whitespace().collect();
        Some(Self {
            pid,
            name: name.into(),
            parent: fields.get(1)?.parse().ok()?,
            group: fields.get(2)?.parse().ok()?,
            reaped: ticks(fields.get(13)?)? + ticks(fields.get(14)?)?,
        })
    }
}

/// One core's times, from its line in `/proc/stat`.
#[derive(Default)]
struct Core {
    idle: Duration,
    interrupts: Duration,
}

impl Core {
    fn read(cpu: usize) -> Option<Self> {
        let stat = fs::read_to_string("/proc/stat").ok()?;
        let label = format!("cpu{cpu} ");
        let line = stat.lines().find_map(|line| line.strip_prefix(&label))?;
        let times: Vec<_> = line.split_whitespace().filter_map(ticks).collect();
        let [_user, _nice, _system, idle, io_wait, hard, soft, ..] = times[..] else {
            return None;
        };
        Some(Self {
            idle: idle + io_wait,
            interrupts: hard + soft,
        })
    }
}

/// Returns the CPU time of a process and its reaped children. An exited process reads as zero,
/// because its time has moved to its parent.
fn cpu_time(pid: i32) -> Duration {
    let reaped = Stat::read(pid).map(|stat| stat.reaped);
    sys::process_cpu_time(pid).into_iter().chain(reaped).sum()
}

/// Counts the packets that have passed the loopback device and the links of a
/// [`Host`](crate::netns::Host), in the network namespace of a process.
fn packets(pid: i32) -> Option<u64> {
    let devices = fs::read_to_string(format!("/proc/{pid}/net/dev")).ok()?;
    let count = |line: &str| {
        let (name, counters) = line.trim_start().split_once(':')?;
        let counter = |index| counters.split_whitespace().nth(index)?.parse::<u64>().ok();
        let (received, sent) = (counter(1)?, counter(9)?);
        match name {
            "lo" => Some(sent),
            _ => name.starts_with("link").then_some(received + sent),
        }
    };
    Some(devices.lines().filter_map(count).sum())
}

/// Counts the voluntary context switches of a process's living threads.
fn wake_ups(pid: i32) -> Option<u64> {
    let of_thread = |thread: fs::DirEntry| {
        let status = fs::read_to_string(thread.path().join("status")).ok()?;
        let (_, rest) = status.split_once("\nvoluntary_ctxt_switches:")?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).ok()?;
    Some(threads.flatten().filter_map(of_thread).sum())
}

fn ticks(count: &str) -> Option<Duration> {
    let per_second = rustix::param::clock_ticks_per_second() as f64;
    Some(Duration::from_secs_f64(
        count.parse::<u64>().ok()? as f64 / per_second,
    ))
}

fn serves_core(thread: &str, cpu: usize) -> bool {
    let Some((kind, rest)) = thread.split_once('/') else {
        return false;
    };
    ["ksoftirqd", "kworker", "ktimers", "rcuc", "backlog_napi"].contains(&kind)
        && rest.split(':').next() == Some(&cpu.to_string())
}

/// Whether the kernel leaves interrupts out of the run time of the task that they hit.
fn accounts_interrupts_apart() -> bool {
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let config = fs::read_to_string(format!("/boot/config-{release}")).unwrap_or_default();
    // This file exists only with `CONFIG_IRQ_TIME_ACCOUNTING`.
    fs::read("/proc/pressure/irq").is_ok() || config.contains("\nCONFIG_IRQ_TIME_ACCOUNTING=y")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cores_own_kernel_threads_count() {
        assert!(serves_core("ksoftirqd/1", 1) && serves_core("kworker/1:0H-events", 1));
        for other in ["ksoftirqd/10", "kworker/u8:1", "migration/1", "nginx"] {
            assert!(!serves_core(other, 1), "{other}");
        }
    }

    #[test]
    fn a_thread_that_has_ended_still_counts() {
        let pid = std::process::id() as i32;
        let before = cpu_time(pid);
        let clock = || rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
        let burn = move || while clock().tv_nsec < 30_000_000 {};
        std::thread::spawn(burn).join().unwrap();
        assert!(cpu_time(pid) - before >= Duration::from_millis(30));
    }
}
