//! Automatic reloads with `watch_config`.

use std::fs;
use std::os::unix::fs::symlink;

use ringway_tests::*;

/// Has `replace` put three files in place, one after another, and expects each to be served.
fn expect_each_noticed(lab: &Lab, replace: impl Fn(String)) {
    let backends = ["a", "b"].map(Server::named);
    replace(Service::tcp([&backends[0]]).to_string());
    let _ringway = lab
        .ringway("run --config ringway.toml --watch-config=true")
        .on_engine()
        .start();
    for (name, index) in [("b", 1), ("a", 0), ("b", 1)] {
        replace(Service::tcp([&backends[index]]).to_string());
        eventually_eq("the backend", || greeted(FRONT).0, name);
    }
}

/// The versions have the same size and modification time, as after `rsync -t` or in an image.
#[apply(both_engines)]
fn a_file_replaced_by_a_rename_is_noticed_every_time(lab: &Lab) {
    expect_each_noticed(lab, |config| {
        let staged = lab.write("staged", config);
        fs::File::open(&staged)
            .unwrap()
            .set_modified(std::time::UNIX_EPOCH)
            .unwrap();
        fs::rename(staged, lab.path("ringway.toml")).unwrap();
    });
}

/// The kubelet writes a new folder, and swaps the link `..data` over to it.
#[apply(both_engines)]
fn a_configmap_swap_is_noticed_every_time(lab: &Lab) {
    symlink("..data/ringway.toml", lab.path("ringway.toml")).unwrap();
    expect_each_noticed(lab, |config| {
        let old = fs::canonicalize(lab.path("..data"));
        let new = format!("..{}", unused().port());
        lab.write(&format!("{new}/ringway.toml"), config);
        symlink(new, lab.path("..data_tmp")).unwrap();
        fs::rename(lab.path("..data_tmp"), lab.path("..data")).unwrap();
        if let Ok(folder) = old {
            fs::remove_dir_all(folder).unwrap();
        }
    });
}

#[apply(one_engine)]
fn a_bad_file_is_refused_once_and_its_repair_is_noticed(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let ringway = lab
        .launch(Service::tcp([&a]))
        .args("--watch-config=true")
        .start();
    lab.write("ringway.toml", "[listener");
    let refusals = "ringway_config_reloads_total{result=refused}";
    ringway.expect_metric(refusals, 1);
    throughout(secs(4), || {
        assert_eq!(
            (ringway.metric(refusals), greeted(FRONT).0),
            (1, "a".into())
        )
    });

    lab.write("ringway.toml", Service::tcp([&b]).to_string());
    eventually_eq("the backend", || greeted(FRONT).0, "b");
}

#[apply(one_engine)]
fn by_default_the_file_is_not_watched(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let _ringway = lab.start(Service::tcp([&a]));
    lab.write("ringway.toml", Service::tcp([&b]).to_string());
    throughout(secs(5), || assert_eq!(greeted(FRONT).0, "a"));
}
