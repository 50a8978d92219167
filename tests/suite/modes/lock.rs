//! The lock that keeps two processes off one instance's host state.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::*;

fn config() -> String {
    format!("notrack = true\n{}", Service::tcp([unused()]))
}

/// Binds the abstract socket that earlier builds hold as their lock. That takes no privilege.
fn bind_abstract_socket() -> std::io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name("ringway/instance/default")?)
}

#[apply(one_engine)]
fn a_local_user_cannot_hold_it(lab: &Lab) {
    let before = host_state(lab.host());
    let _socket = bind_abstract_socket().unwrap();
    lab.start(config()).kill();
    let mut ringway = lab.start(config());
    let second = lab.launch(config()).args("--admin-socket off");
    second.finish().failure(1, &["another Ringway"]);
    ringway
        .admin("cleanup --instance default")
        .failure(1, &["running"]);
    ringway.kill();
    ringway.admin("cleanup").success();
    assert_eq!(host_state(lab.host()), before);
}

#[apply(one_engine)]
fn an_earlier_build_and_this_one_see_each_other(lab: &Lab) {
    let host = lab.host();
    let socket = bind_abstract_socket().unwrap();
    host.nft("table inet ringway-default-notrack { chain output { }; }");
    let running = host_state(host);
    lab.launch(config())
        .finish()
        .failure(1, &["another Ringway"]);
    assert!(
        lab.ringway("cleanup")
            .finish()
            .success()
            .contains("running")
    );
    assert_eq!(host_state(host), running);

    drop(socket);
    let mut old = lab.start(config());
    assert!(bind_abstract_socket().is_err());
    let _new = lab.take_over(&mut old);
    let sockets = || std::fs::read_to_string("/proc/thread-self/net/unix").unwrap();
    eventually("the successor has bound it", || {
        sockets().contains("@ringway/instance/default")
    });
}
