//! Podman with storage and a cgroup of its own. Its containers share the test's network, so it sets
//! up no bridge and no firewall rule.

use std::ffi::OsStr;
use std::process::Command;
use std::{fs, process};

use ringway_tests::*;

pub(super) struct Podman<'a> {
    lab: &'a Lab,
    cgroup: String,
}

impl<'a> Podman<'a> {
    pub(super) fn new(lab: &'a Lab) -> Self {
        lab.needs_root();
        // Podman's locks and caches have fixed paths, so hide those folders.
        for folder in ["/run", "/dev/shm", "/var/lib/containers"] {
            fs::create_dir_all(folder).unwrap();
            lab.mount(&format!("-t tmpfs tmpfs {folder}"));
        }
        lab.mount("-t cgroup2 cgroup2 /sys/fs/cgroup");
        let storage = lab.path("storage");
        fs::create_dir(&storage).unwrap();
        lab.mount("-t tmpfs tmpfs storage");
        lab.write(
            "storage.conf",
            format!("[storage]\ndriver = 'vfs'\ngraphroot = {storage:?}\nrunroot = '/run/storage'"),
        );
        lab.write(
            "containers.conf",
            "[containers]\nnetns = 'host'\npids_limit = 0\nlog_driver = 'k8s-file'\n\
             default_ulimits = ['nofile=4096:4096', 'nproc=4096:4096']\n\
             [engine]\nruntime = 'runc'\ncgroup_manager = 'cgroupfs'\nevents_logger = 'none'",
        );
        let cgroup = format!("/ringway-test-{}", process::id());
        Self { lab, cgroup }
    }

    /// A program that finds this Podman's settings.
    pub(super) fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.lab.command(program);
        command
            .env("CONTAINERS_CONF", self.lab.path("containers.conf"))
            .env("CONTAINERS_STORAGE_CONF", self.lab.path("storage.conf"));
        command
    }

    /// Runs `podman` with arguments split at spaces.
    #[track_caller]
    pub(super) fn call(&self, arguments: &str) -> Outcome {
        let mut command = self.command("podman");
        self.lab
            .spawn(command.args(arguments.split_whitespace()))
            .finish_within(secs(90))
    }

    /// Starts a container, which ends by itself if the test is killed.
    #[track_caller]
    pub(super) fn start(&self, name: &str, arguments: &str) {
        let Self { cgroup, .. } = self;
        self.call(&format!(
            "run --detach --name={name} --pull=never --timeout=180 --cgroup-parent={cgroup} {arguments}"
        ))
        .success();
    }
}

impl Drop for Podman<'_> {
    fn drop(&mut self) {
        self.call("rm --all --force --time=0");
        let cgroup = format!("/sys/fs/cgroup{}", self.cgroup);
        let remove = format!("{cgroup} -depth -type d -delete");
        eventually("the cgroup is gone", || {
            self.lab.run("find", &remove);
            !fs::exists(&cgroup).unwrap()
        });
    }
}
