//! A configuration in several files, and the report of its mistakes.

use std::fs;

use ringway_tests::*;
use rustix::thread::CapabilitySet;

const MAIN: &str = "include = ['conf.d/*.toml']\n";

fn listener(name: &str, port: u16) -> String {
    format!("[listener.{name}]\nlisten = '127.0.0.1:{port}'\nto = '127.0.0.1:18001'\n")
}

#[apply(one_engine)]
fn included_files_are_served_and_watched(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let pool = |backend: &Server| format!("[pool.p]\nbackends = '{backend}'");
    lab.write(
        "conf.d/front.toml",
        format!("[listener.front]\nlisten = '{FRONT}'\npool = 'p'"),
    );
    lab.write("conf.d/pool.toml", pool(&a));
    lab.write("conf.d/.pool.toml", "an editor's file");
    let ringway = lab.start(format!("watch_config = true\n{MAIN}"));
    assert_eq!(greeted(FRONT).0, "a");

    lab.write("conf.d/other.toml", pool(&b));
    ringway.expect_log(&[
        "reload refused",
        "conf.d/other.toml:1",
        "conf.d/pool.toml:1",
    ]);
    fs::remove_file(lab.path("conf.d/pool.toml")).unwrap();
    eventually_eq("the backend", || greeted(FRONT).0, "b");
}

#[apply(one_engine)]
fn check_names_the_file_and_line_of_each_value(lab: &Lab) {
    lab.write(
        "etc[1]/main.toml",
        "include = ['*.toml', 'conf.d/*.toml', 'none/*']",
    );
    lab.write(
        "etc[1]/conf.d/a.toml",
        "include = 'deep/b'\naccess_log = 'access.log'",
    );
    lab.write(
        "etc[1]/conf.d/deep/b",
        format!("include = '../../main.toml'\n{}", listener("b", 81)),
    );
    let report = lab.ringway("check -c etc[1]/main.toml").finish().success();
    for (value, place) in [
        (
            "access_log = \"etc[1]/conf.d/access.log\"",
            "conf.d/a.toml:2",
        ),
        ("listen = ", "conf.d/deep/b:3"),
    ] {
        let is_it = |line: &str| line.starts_with(value) && line.ends_with(place);
        assert!(report.lines().any(is_it), "{report}");
    }
}

#[apply(one_engine)]
fn included_files_as_people_save_them_read_alike(lab: &Lab) {
    let report = |save: &dyn Fn(&str) -> Vec<u8>| {
        lab.write("conf.d/a.toml", save("# caf\u{e9}\ninclude = 'b.inc'\n"));
        lab.write("conf.d/b.inc", save(&listener("a", 81)));
        lab.check(save(MAIN)).success()
    };
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let clean = report(&|text| text.into());
    assert_eq!(report(&|text| windows(text).into()), clean);
    for order in [u16::to_le_bytes, u16::to_be_bytes] {
        assert_eq!(
            report(&|text| windows(text).encode_utf16().flat_map(order).collect()),
            clean
        );
    }
}

#[apply(one_engine)]
fn what_is_defined_twice_is_named_with_both_places(lab: &Lab) {
    for twice in [
        &listener("web", 81),
        "[pool.p]\nbackends = 'a:1'",
        "workers = 1",
        "defaults.pool.retries = 1",
    ] {
        lab.write("conf.d/a.toml", twice);
        lab.write("conf.d/b.toml", format!("\n\n{twice}"));
        lab.check(format!("{MAIN}{}", listener("other", 82)))
            .failure(2, &["duplicate", "conf.d/a.toml:1", "conf.d/b.toml:3"]);
    }
    let in_one_file = format!(
        "[pool.web]\nbackends = 'a:1'\n{}{}",
        listener("web", 81),
        listener("web", 82)
    );
    lab.check(in_one_file)
        .failure(2, &["ringway.toml:6: duplicate", "also at ringway.toml:3"]);
}

#[apply(one_engine)]
fn all_mistakes_are_reported_at_once_and_each_once(lab: &Lab) {
    lab.write(
        "conf.d/a.toml",
        listener("a", 81) + "idle_timeout = 5\nkeepaliv = '1s'\nallow = ['x', 'y']",
    );
    lab.write(
        "conf.d/b.toml",
        "[listener.b]\nlisten = ':82'\npool = 'lost'\nshards = 0\nworkers = 1",
    );
    lab.write(
        "conf.d/c.toml",
        "[pool.c]\nbackends = 'a:1'\nhealth = { rise = 0, fall = 0 }",
    );
    lab.write("conf.d/d.toml", listener("d", 83) + &listener("e", 83));
    let main = format!("{MAIN}io = 'fast'\n[defaults.pool]\nretries = -1");
    let errors = lab.check(&main).failure(2, &[]);
    let places = Vec::from_iter(errors.lines().map(|line| line.split(": ").nth(1).unwrap()));
    let places = places.join(" ").replace("conf.d/", "").replace(".toml", "");
    assert_eq!(
        places, "a:4 a:5 a:6 a:6 b:3 b:4 b:5 c:3 c:3 d:5 ringway:2 ringway:4",
        "{errors}"
    );

    // The pool that seems lost may be in the file that cannot be read.
    lab.write("conf.d/c.toml", "[pool.lost");
    let errors = lab
        .check(&main)
        .failure(2, &["c.toml:1: not valid TOML", "a.toml:4"]);
    assert!(!errors.contains("there is no pool"), "{errors}");
    lab.check("include = 'gone.toml'")
        .failure(2, &["ringway.toml:1: include: cannot read gone.toml"]);
}

#[apply(one_engine)]
fn a_pattern_below_a_folder_that_cannot_be_entered_is_an_error(lab: &Lab) {
    lab.write("private/conf.d/a.toml", listener("a", 1));
    lab.write("main.toml", "include = ['private/conf.d/*.toml']");
    lab.run("chmod", "0 private").success();
    let check = lab.ringway("check -c main.toml");
    let check = check
        .without(CapabilitySet::DAC_OVERRIDE)
        .without(CapabilitySet::DAC_READ_SEARCH);
    let outcome = check.finish();
    lab.run("chmod", "700 private").success();
    outcome.failure(2, &["main.toml:1", "cannot list", "Permission denied"]);
}
