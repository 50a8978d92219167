//! Files that never answer.

use std::fs;

use ringway_tests::tls::{Ca, pair};
use ringway_tests::*;

#[apply(one_engine)]
fn a_key_that_is_a_fifo_is_refused_until_it_is_a_file_again(lab: &Lab) {
    Ca::new(lab, "ca").issue("web", &["web.test"]);
    let backend = Server::echo();
    let ringway =
        lab.start(Service::tcp([&backend]).listener(&format!("tls = {{ {} }}", pair("web"))));
    fs::rename(lab.path("web.key"), lab.path("kept.key")).unwrap();
    lab.run("mkfifo", "web.key").success();

    let outcome = lab
        .ringway("reload")
        .spawn()
        .finish_within(secs(10) + TIMEOUT);
    outcome.failure(2, &["web.key", "does not answer"]);
    ringway.admin("drain").success();
    fs::rename(lab.path("kept.key"), lab.path("web.key")).unwrap();
    ringway.admin("reload").success();
    eventually("no thread waits for the FIFO", || {
        ringway.threads().iter().all(|(_, name)| name != "file")
    });
}

#[apply(one_engine)]
fn a_dead_mount_costs_only_the_files_on_it(lab: &Lab) {
    lab.host();
    let Ok(server) = fs::File::options().read(true).write(true).open("/dev/fuse") else {
        skip("needs /dev/fuse: load the fuse module, or give the container that device");
    };
    let ca = Ca::new(lab, "ca");
    ca.issue("live", &["live.test"]);
    ca.issue("dead", &["dead.test"]);
    lab.write("mount/dead.pem", lab.read("dead.pem"));
    lab.write("mount/dead.key", lab.read("dead.key"));
    let service = |certificates: &[&str]| {
        let pairs = Vec::from_iter(
            certificates
                .iter()
                .map(|stem| format!("{{ {} }}", pair(stem))),
        );
        Service::tcp([unused()]).listener(&format!("tls = [{}]", pairs.join(", ")))
    };
    let mut ringway = lab.start(service(&["mount/dead", "live"]));

    // No one reads the descriptor, so every request to this file system waits.
    let mut mount = lab.command("mount");
    mount.args([
        "--no-mtab",
        "--internal-only",
        "--no-canonicalize",
        "-t",
        "fuse",
        "-o",
    ]);
    mount.args(["fd=0,rootmode=40000,user_id=0,group_id=0", "dead"]);
    mount
        .arg(lab.path("mount"))
        .stdin(server.try_clone().unwrap());
    lab.spawn(&mut mount).finish().success();

    let outcome = lab
        .ringway("reload")
        .spawn()
        .finish_within(secs(10) + TIMEOUT);
    outcome.failure(2, &["dead.pem", "does not answer"]);
    ca.issue("live", &["live.test"]);
    ringway.expect_log(&["certificates renewed"]);
    ringway.reload(service(&["live"]));
    ringway.signal(Signal::TERM);
    ringway.finish().success();
    drop((mount, server));
    lab.run("umount", "--no-mtab --lazy mount").success();
}
