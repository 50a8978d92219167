//! Tests `soak` against a Ringway that has been made to misbehave. The end-to-end tests soak a
//! sound one.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};

use ringway_tests::{apply, plain};

use crate::faulty;
use crate::support::{BINARY, needs, run, run_in};

#[apply(plain)]
fn changed_lost_and_repeated_bytes_are_caught() {
    let tampers: [fn(&mut Vec<u8>); 3] = [
        |piece| piece[0] ^= 1,
        |piece| piece.truncate(piece.len() - 1),
        |piece| piece.push(piece[0]),
    ];
    for tamper in tampers {
        let address = own_address();
        let mut is_done = false;
        let backend = SocketAddr::from((address, 17_910));
        let proxy = faulty::tcp(backend, b"", move |before, piece| {
            if before > 1000 && !std::mem::replace(&mut is_done, true) {
                tamper(piece);
            }
            true
        });
        let extra = format!("[listener.front]\nlisten = 'tcp://{address}:17900'\nto = '{proxy}'");
        let causes = ["corrupt bytes", "lost bytes", "more than the"];
        expect_failure(
            address,
            "--faults stalls --duration 1m",
            &replacing_front(&extra),
            &causes,
        );
    }
}

#[apply(plain)]
fn a_cut_that_no_fault_explains_is_caught() {
    let script = r#"exec "$ringway" "$@" --idle-timeout 100ms"#;
    let options = "--faults backend-death --duration 1m";
    expect_failure(own_address(), options, script, &["was cut off"]);
}

#[apply(plain)]
fn a_lost_datagram_is_caught() {
    let script = r#"exec "$ringway" "$@" --udp-replies 0"#;
    let options = "--faults resets --duration 1s --timeout 5s";
    expect_failure(own_address(), options, script, &["was lost"]);
}

#[apply(plain)]
fn descriptors_that_stay_open_are_caught() {
    let script = r#"exec "$ringway" "$@" --udp-idle-timeout 1h"#;
    let options = "--faults resets --duration 1s --timeout 8s";
    expect_failure(
        own_address(),
        options,
        script,
        &["descriptors are not flat"],
    );
}

#[apply(plain)]
fn bad_usage_is_refused() {
    run("soak --address 192.0.2.1").refused(2, "127.0.0.0/8");
    run("soak --timeout 1s").refused(2, "at least 5s");
    run("soak --faults earthquake").refused(2, "backend-death");
    run("soak --modes transparent --address 127.0.0.9").refused(2, "needs network namespaces");
    run("soak --ringway ./absent").refused(1, "cannot start ./absent");
}

/// Soaks a Ringway whose `run` is done by `script`. A failure must name one of `causes`.
#[track_caller]
fn expect_failure(address: Ipv4Addr, options: &str, script: &str, causes: &[&str]) {
    needs("ringway");
    let folder = tempfile::tempdir().unwrap();
    let ringway = Path::new(BINARY).with_file_name("ringway");
    let wrapper = format!("ringway={ringway:?}\nset -- run \"$@\"\n{script}\n");
    fs::write(folder.path().join("run"), wrapper).unwrap();
    for command in ["reload", "status", "resume", "connections"] {
        let wrapper = format!("exec {ringway:?} {command} \"$@\"\n");
        fs::write(folder.path().join(command), wrapper).unwrap();
    }
    // The shell stands in for Ringway, and reads its subcommand as a script's name. Executing a
    // fresh file could fail with ETXTBSY while another fork holds it open.
    symlink("/bin/sh", folder.path().join("sh")).unwrap();
    let arguments = format!(
        "soak --ringway ./sh --address {address} --seed 1 --connections 8 --json {options}"
    );
    let finished = run_in(folder.path(), &arguments).exited(1);
    let failures = finished.json()["failures"].to_string();
    assert!(
        causes.iter().any(|cause| failures.contains(cause)),
        "{failures}"
    );
    let log = finished.stderr.split_once("log is ").unwrap().1.trim();
    assert!(fs::read_to_string(log).unwrap().contains("ready"));
    fs::remove_dir_all(Path::new(log).parent().unwrap()).unwrap();
}

/// A script that runs on a copy of the soak's first file, with `listener` in front for TCP.
fn replacing_front(listener: &str) -> String {
    format!(
        r#"for file; do :; done
sed -e 's/listener.front/listener.udp/; s/"tcp:[^"]*17900", //; s/100ms/1m/' "$file" >copy.toml
echo "{listener}" >>copy.toml
exec "$ringway" "$@" --config copy.toml"#
    )
}

fn own_address() -> Ipv4Addr {
    static TAKEN: AtomicU32 = AtomicU32::new(1);
    let number = TAKEN.fetch_add(1, Ordering::Relaxed);
    Ipv4Addr::from_bits(0x7f40_0000 | (std::process::id() & 0x3_ffff) << 4 | number)
}
