//! The files of the .deb. tests/packaged has the tests of the package itself.

use std::fs;

use ringway_tests::*;

use super::read_shipped;

#[apply(one_engine)]
fn systemd_accepts_the_unit_and_its_drop_ins(lab: &Lab) {
    let ringway = binary("ringway");
    let unit = read_shipped("systemd/ringway.service");
    lab.write(
        "ringway.service",
        unit.replace("/usr/bin/ringway", ringway.to_str().unwrap()),
    );
    let analyze = |arguments: &str| lab.run("systemd-analyze", arguments);
    let verify = || {
        let outcome = analyze("verify --man=no --recursive-errors=no ./ringway.service");
        // An unknown key draws only a warning.
        assert!(!outcome.stderr.contains("ringway"), "{}", outcome.stderr);
        outcome.success();
    };
    verify();
    // The threshold is in tenths of the exposure score, which runs from 0 to 10.
    analyze("security --offline=yes --threshold=20 ./ringway.service").success();

    for name in ["net-admin.conf", "net-raw.conf", "offload.conf"] {
        let drop_in = read_shipped(&format!("systemd/{name}"));
        lab.write(&format!("ringway.service.d/{name}"), drop_in);
        verify();
    }
}

#[apply(one_engine)]
fn systemd_accepts_the_backends_unit(lab: &Lab) {
    let unit = read_shipped("systemd/ringway-backend.service");
    let unit = unit.replace("/usr/bin/ringway", binary("ringway").to_str().unwrap());
    lab.write("ringway-backend.service", unit);
    let verify = "verify --man=no --recursive-errors=no ./ringway-backend.service";
    let outcome = lab.run("systemd-analyze", verify);
    assert!(!outcome.stderr.contains("ringway"), "{}", outcome.stderr);
    outcome.success();
}

#[apply(one_engine)]
fn the_sample_file_forwards_on_loopback_alone(lab: &Lab) {
    let host = lab.host();
    let _backend = Server::echo_at(addr("127.0.0.1:8081"));
    let _ringway = lab.start(read_shipped("ringway.toml"));
    Conn::open(addr("127.0.0.1:8080")).ping();
    for socket in host.run("ss", "-Hltun").lines() {
        assert!(socket.contains(" 127.0.0.1:"), "{socket}");
    }
}

#[apply(one_engine)]
fn the_man_pages_have_every_command_and_flag(lab: &Lab) {
    lab.ringway("man new/folder").finish().success();
    let read = |page: &str| lab.read(&format!("new/folder/{page}")).replace("\\-", "-");
    let overview = read("ringway.1");
    assert!(overview.contains("EXIT STATUS"));

    let help = lab.ringway("--help").finish().success();
    let commands = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands = commands.filter(|line| !line.starts_with("   "));
    let commands: Vec<_> = commands
        .map_while(|line| line.split_whitespace().next())
        .filter(|command| *command != "help")
        .collect();
    let pages = fs::read_dir(lab.path("new/folder")).unwrap().count();
    assert_eq!(pages, commands.len() + 1);
    for command in commands {
        assert!(overview.contains(&format!("ringway-{command}(1)")));
        let page = read(&format!("ringway-{command}.1"));
        let help = lab.ringway(&format!("{command} --help")).finish().success();
        let words = help.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-');
        for flag in words.filter(|word| word.starts_with("--")) {
            assert!(page.contains(flag), "the page of {command} lacks {flag}");
        }
    }

    lab.write("file", "");
    lab.ringway("man file")
        .finish()
        .failure(1, &["cannot write into file"]);
}
