//! A refused reload leaves the host as it was.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use super::*;

const TRANSPARENT: &str = "mode = 'transparent'";

fn listener(name: &str, address: &str, keys: &str) -> String {
    format!("[listener.{name}]\nlisten = '{address}'\nto = '10.0.0.9'\n{keys}\n")
}

#[apply(one_engine)]
fn a_port_that_is_taken_leaves_nothing_on_the_host(lab: &Lab) {
    lab.needs_tun();
    let host = lab.host();
    let backend = Server::echo();
    forward(host);
    let plain = Service::tcp([&backend]).on(FRONT).to_string();
    let ringway = lab.start(&plain);
    let before = host_state(host);
    let client = Conn::open(FRONT);
    // On a port that Ringway serves elsewhere, the bind fails only after the host was prepared.
    for taken in ["127.0.0.2:81".to_owned(), format!("127.0.0.2:{PORT}")] {
        let _owner = TcpListener::bind(&taken).unwrap();
        let config = [
            format!("access_log = 'new.log'\n{plain}\n"),
            listener("a", &taken, TRANSPARENT),
            listener("b", "192.0.2.1:80", "mode = 'direct_return'"),
            listener("c", "192.0.2.2:80", "announce = 'route'"),
        ];
        ringway.try_reload(config.concat()).failure(1, &["in use"]);
        assert_eq!(host_state(host), before);
        assert!(!lab.path("new.log").exists());
        // The instance's lock is free too.
        ringway.admin("cleanup --instance default").success();
        client.ping();
    }
    ringway.reload(
        listener("a", "127.0.0.2:81", TRANSPARENT)
            + &listener("b", "192.0.2.1:80", "mode = 'direct_return'"),
    );
    for ours in ["ringway-default-transparent", "192.0.2.1 dev rwt-default"] {
        assert!(host_state(host).contains(ours), "{ours}");
    }
}

#[apply(one_engine)]
fn an_nft_that_hangs_is_killed_and_the_reload_refused(lab: &Lab) {
    let host = lab.host();
    let nft = lab.write(
        "bin/nft",
        "#!/bin/sh\n/bin/sleep 100 &\necho $! >>pids\nwait\n",
    );
    fs::set_permissions(&nft, fs::Permissions::from_mode(0o755)).unwrap();
    let real = lab.command("nft").get_program().to_owned();
    let launch = lab.launch(Service::tcp([unused()]));
    let mut ringway = launch.env("PATH", lab.path("bin")).start();
    let before = host_state(host);

    lab.write("ringway.toml", listener("a", ":81", TRANSPARENT));
    let outcome = lab
        .ringway("reload")
        .spawn()
        .finish_within(secs(10) + TIMEOUT);
    outcome.failure(1, &["nft", "within 10s"]);
    assert_eq!(host_state(host), before);
    let pids = lab.read("pids");
    assert_eq!(pids.lines().count(), 1);
    eventually("its child is gone too", || {
        fs::read(format!("/proc/{}/cmdline", pids.trim()))
            .unwrap_or_default()
            .is_empty()
    });

    fs::remove_file(&nft).unwrap();
    std::os::unix::fs::symlink(real, &nft).unwrap();
    ringway.admin("reload").success();
    assert!(host_state(host).contains("ringway-default-transparent"));
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    assert_eq!(host_state(host), before);
}
