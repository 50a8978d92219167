//! Runs the real ufw on the test's host, with a private copy of its configuration.

use std::fs;
use std::sync::Once;

use ringway_tests::Lab;

/// Turns ufw on with the package's defaults, which deny incoming and routed packets, and then with
/// these commands.
pub(super) fn enable(lab: &Lab, commands: &[&str]) {
    // This skips the test if ufw or the namespaces are missing.
    let _ = (lab.command("ufw"), lab.host());
    let copy = |from: &str, to: &str| lab.write(to, fs::read(from).unwrap());
    // The machine's own rules in /etc/ufw may differ from these, which the package ships.
    for stage in ["before", "before6", "user", "user6", "after", "after6"] {
        let rules = format!("/usr/share/ufw/{stage}.rules");
        copy(&rules, &format!("ufw/{stage}.rules"));
    }
    copy("/usr/share/ufw/ufw.conf", "ufw/ufw.conf");
    lab.write(
        "ufw-defaults",
        "IPV6=yes\nDEFAULT_INPUT_POLICY=DROP\nDEFAULT_OUTPUT_POLICY=ACCEPT\n\
         DEFAULT_FORWARD_POLICY=DROP\nDEFAULT_APPLICATION_POLICY=SKIP\nMANAGE_BUILTINS=no\n",
    );
    static MOUNTS: Once = Once::new();
    MOUNTS.call_once(|| {
        fs::create_dir(lab.path("ufw/applications.d")).unwrap();
        lab.mount("--bind ufw /etc/ufw");
        lab.mount("--bind ufw-defaults /etc/default/ufw");
    });
    for command in commands {
        run(lab, command);
    }
    run(lab, "--force enable");
}

/// Turns ufw off, which leaves its chains in place and empty.
pub(super) fn disable(lab: &Lab) {
    run(lab, "disable");
}

fn run(lab: &Lab, command: &str) {
    lab.host().run("ufw", command);
}
