//! The process stays usable when threads, readers, files or `nft` fail it.

mod files;
mod logs;

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use ringway_tests::*;
use rustix::process::{Resource, Uid, getuid};
use rustix::thread::{CapabilitySet, set_thread_res_uid};

/// Returns a service whose metrics and status are far larger than a socket buffer.
fn large_service() -> Service {
    Service::tcp((1..=3000).map(|port| format!("127.0.0.9:{port}")))
}

fn slow_scraper() -> Conn {
    let client = Conn::open(METRICS);
    client.send("GET /metrics HTTP/1.1\r\nConnection: close\r\n\r\n");
    client
}

#[apply(one_engine)]
fn without_a_thread_to_spare_requests_wait(lab: &Lab) {
    const LIMIT: u64 = 300;
    lab.host();
    let backend = Server::echo();
    // RLIMIT_NPROC does not apply to root's real user ID. In a user namespace the change fails, and
    // is not needed.
    let user = getuid();
    let _ = set_thread_res_uid(Uid::from_raw(1 << 24 | std::process::id()), None, None);
    let mut ringway = lab
        .launch(Service::tcp([&backend]))
        .limit(Resource::Nproc, LIMIT, LIMIT)
        .without(CapabilitySet::SYS_ADMIN)
        .without(CapabilitySet::SYS_RESOURCE)
        .start();
    // These threads of the same user take all that the limit allows.
    let park = |_| {
        let (sender, ended) = mpsc::channel::<()>();
        thread::spawn(move || ended.recv());
        sender
    };
    let others = Vec::from_iter((0..LIMIT).map(park));
    set_thread_res_uid(user, None, None).unwrap();

    let scraper = slow_scraper();
    let mut status = lab.ringway("status").spawn();
    ringway.signal(Signal::HUP);
    scraper.expect_silence(millis(500));
    assert_eq!(ringway.probe("/healthz"), 200);
    Conn::open(FRONT).ping();

    drop(others);
    scraper.expect("HTTP/1.1 200");
    status.finish().success();
    ringway.expect_log(&["reloaded"]);
    assert!(ringway.is_running());
}

#[apply(one_engine)]
fn slow_scrapers_take_few_threads_and_keep_no_one_out(lab: &Lab) {
    lab.host().sysctl("net.ipv4.tcp_wmem", "4096 16384 16384");
    let ringway = lab.start(large_service());
    let before = ringway.threads().len();
    let scrapers = Vec::from_iter((0..14).map(|_| slow_scraper()));
    for scraper in &scrapers {
        scraper.expect("HTTP/1.1 200");
    }
    assert!(ringway.threads().len() <= before + 8);
    ringway.admin("reload").success();
    assert_eq!(ringway.metric("ringway_backend_up"), 3000);

    // An answer that was cut off does not end like a whole one.
    let mut whole = 0;
    for scraper in scrapers {
        let mut rest = Vec::new();
        let _ = scraper.io().read_to_end(&mut rest);
        whole += usize::from(rest.ends_with(b"\r\n0\r\n\r\n"));
    }
    assert!((1..=6).contains(&whole), "{whole}");
}

#[apply(one_engine)]
fn slow_readers_of_the_status_do_not_stop_an_upgrade(lab: &Lab) {
    let mut ringway = lab.start(large_service());
    let reader = |_| {
        let mut client = UnixStream::connect(lab.path("admin.sock")).unwrap();
        client.set_read_timeout(Some(TIMEOUT)).unwrap();
        client.write_all(b"\"status\"\n").unwrap();
        client.read_exact(&mut [0; 4]).unwrap();
        client
    };
    let _readers = Vec::from_iter((0..20).map(reader));
    assert!(ringway.admin("upgrade").success().contains("upgraded"));
    ringway.finish().success();
    let pid = ringway.admin_json("status")["pid"].as_i64().unwrap();
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, Signal::KILL).unwrap();
}

#[apply(one_engine)]
fn connections_refuses_a_name_that_matches_nothing(lab: &Lab) {
    lab.host();
    let resolver = lab.write("resolv.conf", "nameserver 127.0.0.1\n");
    lab.mount(&format!("--bind {} /etc/resolv.conf", resolver.display()));
    let (old, new) = (Server::echo(), Server::echo());
    let ringway = lab.start(Service::tcp([&old]).named("web"));
    let count = |filter: String| {
        let listed = ringway.admin_json(&format!("connections {filter}"));
        listed["connections"].as_array().unwrap().len()
    };
    assert_eq!(count(format!("--listener web --backend {old}")), 0);
    let refusal = ringway.admin("connections --backend typo");
    refusal.failure(2, &["no backend", "typo", &old.to_string()]);
    let refusal = ringway.admin("connections --listener wbe --json");
    refusal.failure(2, &["no listener", "wbe", "web"]);

    let client = Conn::open(FRONT);
    client.ping();
    let backends = [new.to_string(), "absent.invalid:80".to_owned()];
    ringway.reload(Service::tcp(backends).named("other"));
    assert_eq!(count(format!("--backend {old}")), 1);
    assert_eq!(count(format!("--backend {old} --client 192.0.2.1")), 0);
    assert_eq!(count("--listener web".to_owned()), 1);
    assert_eq!(count("--backend absent.invalid".to_owned()), 0);
}

#[apply(both_engines)]
fn connections_says_when_a_worker_is_stalled(lab: &Lab) {
    let ringway = lab.start(Service::tcp([unused()]));
    let whole = json!({ "truncated": false, "workers_stalled": 0 });
    assert_fields(&ringway.admin_json("connections"), whole);
    let outcome = ringway.while_thread_stopped("worker-0", || ringway.admin("connections --json"));
    assert!(outcome.stderr.contains("stalled"), "{outcome:?}");
    let listed = serde_json::from_str(&outcome.success()).unwrap();
    assert_fields(&listed, json!({ "truncated": true, "workers_stalled": 1 }));
}
