//! The packages themselves. tests/packages builds them, and runs these tests.

#[path = "../suite/deploy/podman.rs"]
mod podman;
mod systemd;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;

use ringway_tests::*;

const NOBODY: u32 = 65534;

#[apply(one_engine)]
fn what_cargo_installs_forwards_without_root(lab: &Lab) {
    fs::copy(built("bin/ringway"), lab.path("ringway")).unwrap();
    let arguments = "run --listen tcp://127.0.0.1:8080 --to 127.0.0.1:8081";
    forwards_without_root(lab, "ringway", arguments);
}

#[apply(one_engine)]
fn the_unpacked_deb_forwards_without_root(lab: &Lab) {
    let extract = format!("--extract {} deb", built("1.deb").display());
    lab.run("dpkg-deb", &extract).success();
    for file in [
        "man/man1/ringway.1.gz",
        "man/man1/ringway-run.1.gz",
        "bash-completion/completions/ringway",
        "fish/vendor_completions.d/ringway.fish",
        "zsh/vendor-completions/_ringway",
        "ringway/sysctl/60-ringway.conf",
    ] {
        assert_ne!(lab.read(&format!("deb/usr/share/{file}")), "", "{file}");
    }
    let arguments = "run --config deb/etc/ringway/ringway.toml";
    forwards_without_root(lab, "deb/usr/bin/ringway", arguments);
}

/// Checks that the program forwards as `nobody`, on the addresses of the sample file.
fn forwards_without_root(lab: &Lab, program: &str, arguments: &str) {
    lab.host();
    lab.needs_root();
    fs::set_permissions(lab.path(""), Permissions::from_mode(0o755)).unwrap();
    let backend = Backend::at(addr("127.0.0.1:8081"));
    let mut command = lab.command(lab.path(program));
    command.args(arguments.split(' ')).arg("--health=off");
    let ringway = lab.spawn(command.uid(NOBODY).gid(NOBODY));
    ringway.expect_log(&["ready"]);
    assert_eq!(ringway.proc_number("status", "Uid:"), NOBODY as usize);
    let (client, server) = backend.connect(addr("127.0.0.1:8080"));
    client.stream_to(&server, 8 * MIB);
    server.stream_to(&client, 8 * MIB);
}

/// The path of something that tests/packages has made.
fn built(name: &str) -> PathBuf {
    let folder = std::env::var_os("LAB_BUILT");
    PathBuf::from(folder.unwrap_or_else(|| skip("needs the packages: run tests/packages")))
        .join(name)
}

fn main() -> std::process::ExitCode {
    ringway_tests::main()
}
