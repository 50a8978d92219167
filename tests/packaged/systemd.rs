//! The .deb on a bare Debian whose first process is systemd, in a container on the test's network.

use std::fs;

use ringway_tests::kube::{Protocol, call};
use ringway_tests::*;

use super::built;
use super::podman::Podman;

const CONFIG: &str = "/etc/ringway/ringway.toml";
const DROP_INS: &str = "/etc/systemd/system/ringway.service.d";

#[apply(one_engine)]
fn the_service_reloads_upgrades_and_drains_under_its_connections(lab: &Lab) {
    lab.needs_io_uring();
    let machine = Machine::with_the_package(lab);
    assert_eq!(machine.show("ActiveState"), "inactive");
    let [a, b] = ["a", "b"].map(Server::named);
    let front = addr("127.0.0.1:80");
    let config = |backend: &Server| {
        let service = Service::tcp([backend]).on(front);
        format!("access_log = '/var/log/ringway/access.log'\n{service}")
    };
    machine.write(CONFIG, &config(&a));
    machine.run("systemctl enable --now ringway").success();
    let (_, conn) = greeted(front);
    let status = machine.run("ringway status").success();
    assert!(status.contains("io_uring"), "{status}");
    let first = machine.show("MainPID");
    assert_eq!(
        machine.run(&format!("stat -c %U /proc/{first}")).success(),
        "ringway\n"
    );

    machine.write(CONFIG, &config(&b));
    machine.run("systemctl reload ringway").success();
    assert_eq!(greeted(front).0, "b");

    machine.write(CONFIG, "[listener");
    machine.run("systemctl reload ringway").failure(1, &[]);
    let metrics = Metrics::parse(&http::get(METRICS, "/metrics").ok());
    assert_eq!(
        metrics.sum("ringway_config_reloads_total{result=refused}"),
        1
    );
    machine
        .run("dpkg --install /built/2.deb")
        .failure(0, &["not upgraded", "ringway.toml"]);
    assert_eq!(machine.show("MainPID"), first);
    conn.ping();

    machine.write(CONFIG, &config(&a));
    let mut pids = vec![first];
    for _ in 0..2 {
        let said = machine.run("dpkg --install /built/2.deb").failure(0, &[]);
        assert!(!said.contains("not upgraded"), "{said}");
        eventually("systemd follows the new process", || {
            !pids.contains(&machine.show("MainPID"))
        });
        pids.push(machine.show("MainPID"));
        conn.ping();
        assert_eq!(greeted(front).0, "a");
        machine.run("systemctl reload ringway").success();
    }
    assert_eq!(machine.show("ActiveState"), "active");
    assert_eq!(machine.show("NRestarts"), "0");

    machine.run("systemctl stop --no-block ringway").success();
    eventually("it drains", || !http::serves(HEALTH, "/healthz"));
    throughout(secs(1), || conn.ping());
    drop(conn);
    eventually_eq("ActiveState", || machine.show("ActiveState"), "inactive");
    machine.restart().success();
    eventually("the access log has lines", || {
        machine
            .run("cat /var/log/ringway/access.log")
            .success()
            .contains("reason=closed")
    });

    machine.run("dpkg --purge ringway").success();
    assert!(Conn::is_refused(front));
    assert_eq!(
        machine
            .run("find /etc /run /usr /var/log -name *ringway*")
            .success(),
        ""
    );
}

#[apply(one_engine)]
fn the_service_is_restarted_when_it_hangs_or_dies(lab: &Lab) {
    let machine = Machine::with_the_package(lab);
    let backend = Server::echo();
    let quick = "[Service]\nWatchdogSec=3s\nLimitCORE=0";
    machine.write(&format!("{DROP_INS}/quick.conf"), quick);
    machine.write(CONFIG, &Service::tcp([&backend]).to_string());
    machine.restart().success();
    // The watchdog must pass to a successor.
    machine.run("ringway upgrade").success();
    let conn = Conn::open(FRONT);
    throughout(secs(7), || conn.ping());

    for (signal, restarts) in [("STOP", "1"), ("KILL", "2")] {
        let kill = format!("systemctl kill --signal={signal} ringway");
        machine.run(&kill).success();
        eventually_eq("NRestarts", || machine.show("NRestarts"), restarts);
        eventually_eq("SubState", || machine.show("SubState"), "running");
        Conn::open(FRONT).ping();
    }

    machine.write(CONFIG, "[listener");
    machine.restart().failure(1, &[]);
    throughout(secs(1), || {
        assert_eq!(machine.show("ActiveState"), "failed")
    });
}

#[apply(one_engine)]
fn the_drop_ins_allow_the_privileged_modes(lab: &Lab) {
    let machine = Machine::with_the_package(lab);
    let host = lab.host();
    host.sysctl("net.ipv4.ip_forward", "1");
    let [(client, front), (server, back)] = [(); 2].map(|()| host.add_neighbour());
    let address = server.add_address("203.0.113.10");
    let _backend = server.enter(|| {
        Server::serve(addr("0.0.0.0:80"), |conn| {
            conn.send(format!("server {}\n", conn.peer().ip()));
            Ok(())
        })
    });
    let try_with = |drop_in: &str, config: &str, ip| {
        machine.write(CONFIG, config);
        machine.restart().failure(1, &[]);
        let copy = format!("install -Dt {DROP_INS} /usr/share/ringway/systemd/{drop_in}");
        machine.run(&copy).success();
        machine.restart().success();
        let reach = || call(&client, Protocol::Tcp, (ip, 80).into());
        eventually_eq("a call", reach, "server:caller");
        machine.run("ringway upgrade").success();
        eventually_eq("a call", reach, "server:caller");
    };

    let service = Service::tcp([back.far[0]]);
    let transparent = service.clone().on(":80").listener("mode = 'transparent'");
    try_with(
        "net-admin.conf",
        &format!("notrack = true\n{transparent}"),
        front.near[0],
    );
    let direct = service
        .on(format!("{address}:80"))
        .listener("mode = 'direct_return'\nannounce = 'route'");
    try_with("net-raw.conf", &direct.to_string(), address);

    machine.run("systemctl stop ringway").success();
    assert_eq!(machine.show("Result"), "success");
    assert_eq!(host.nft("list tables"), "");
}

#[apply(one_engine)]
fn with_its_drop_in_an_offloaded_connection_outlives_a_crash(lab: &Lab) {
    lab.needs_offload();
    // systemd mounts the host's BPF file system with this mode.
    lab.run("chmod", "700 /sys/fs/bpf").success();
    let machine = Machine::with(
        lab,
        "--cap-add=BPF,PERFMON --volume=/sys/fs/bpf:/sys/fs/bpf",
    );
    let backend = Server::echo();
    let service = Service::tcp([&backend]).listener("offload = 'auto'");
    machine.write(CONFIG, &service.to_string());
    let copy = format!("install -Dt {DROP_INS} /usr/share/ringway/systemd/offload.conf");
    machine.run(&copy).success();
    machine.restart().success();
    let conn = Conn::open(FRONT);
    let expect_offloaded = || {
        eventually("the connection is offloaded", || {
            conn.ping();
            machine
                .run("ringway connections")
                .stdout
                .contains("offloaded")
        });
    };
    expect_offloaded();
    machine
        .run("systemctl kill --signal=KILL ringway")
        .success();
    eventually_eq("NRestarts", || machine.show("NRestarts"), "1");
    expect_offloaded();
    machine.run("ringway upgrade").success();
    expect_offloaded();

    drop(conn);
    machine.run("systemctl stop ringway").success();
    assert_eq!(machine.show("Result"), "success");
    assert!(!fs::exists("/sys/fs/bpf/ringway").unwrap());
    assert!(!lab.host().run("tc", "qdisc").contains("clsact"));
}

#[apply(one_engine)]
fn the_backends_service_holds_its_vip_until_it_is_stopped(lab: &Lab) {
    lab.needs_offload();
    let machine = Machine::with(lab, "--cap-add=BPF,PERFMON");
    let host = lab.host();
    // The container cannot write sysctls, so they have the values that the service needs.
    for (key, value) in [
        ("arp_ignore", "1"),
        ("arp_announce", "2"),
        ("rp_filter", "2"),
    ] {
        host.sysctl(&format!("net.ipv4.conf.all.{key}"), value);
    }
    let start = || machine.run("systemctl restart ringway-backend");
    start().failure(1, &[]);
    machine.write("/etc/ringway/backend.env", "RINGWAY_VIP=192.0.2.10");
    start().success();
    assert!(host.ip("address").contains("192.0.2.10"));
    machine.run("dpkg --purge ringway").success();
    assert!(!host.ip("address").contains("rwp-backend"));
}

struct Machine<'a> {
    lab: &'a Lab,
    podman: Podman<'a>,
}

impl<'a> Machine<'a> {
    fn with_the_package(lab: &'a Lab) -> Self {
        Self::with(lab, "")
    }

    /// Takes more options for `podman run`.
    fn with(lab: &'a Lab, options: &str) -> Self {
        let podman = Podman::new(lab);
        fs::create_dir(lab.path("shared")).unwrap();
        // The container gets its own device node, with the mode that udev would give it.
        lab.run("mknod", "--mode=666 tun c 10 200").success();
        // systemd needs SYS_ADMIN for its services' sandboxes. /proc/sys and /sys stay read-only.
        let arguments = format!(
            "{options} --systemd=always --cap-add=NET_ADMIN,NET_RAW,SYS_ADMIN,SYS_PTRACE --device={}:/dev/net/tun \
             --security-opt=seccomp=unconfined --volume={}:/built:ro --volume={}:/shared:ro \
             --rootfs {}:O /lib/systemd/systemd",
            lab.path("tun").display(),
            built("").display(),
            lab.path("shared").display(),
            built("debian").canonicalize().unwrap().display(),
        );
        podman.start("machine", &arguments);
        let machine = Self { lab, podman };
        eventually("systemd has booted", || {
            let state = machine.run("systemctl is-system-running").stdout;
            ["running\n", "degraded\n"].contains(&&*state)
        });
        machine.run("dpkg --install /built/1.deb").success();
        machine
    }

    #[track_caller]
    fn run(&self, command: &str) -> Outcome {
        self.podman.call(&format!("exec machine {command}"))
    }

    fn write(&self, path: &str, text: &str) {
        self.lab.write("shared/file", text);
        self.run(&format!("install -D --mode=644 /shared/file {path}"))
            .success();
    }

    fn restart(&self) -> Outcome {
        self.run("systemctl daemon-reload").success();
        self.run("systemctl restart ringway")
    }

    /// Returns a property of the service, from `systemctl show`.
    fn show(&self, property: &str) -> String {
        let show = format!("systemctl show --value --property={property} ringway");
        self.run(&show).success().trim().to_owned()
    }
}

impl Drop for Machine<'_> {
    /// Saves the journal as a `.log` file, which the harness shows after a failure.
    fn drop(&mut self) {
        let journal = self.run("journalctl --unit=ringway --output=cat");
        self.lab.write("journal.log", journal.stdout);
    }
}
