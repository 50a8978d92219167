//! What docs/migrating.md tells its reader to write must be accepted.

use ringway_tests::*;

const PAGE: &str = include_str!("../../docs/migrating.md");

/// The text in backticks in that column of the table under a heading.
fn cells(heading: &str, column: usize) -> Vec<&'static str> {
    let (_, below) = PAGE.split_once(&format!("# {heading}\n")).unwrap();
    let rows = below
        .lines()
        .skip_while(|line| !line.starts_with('|'))
        .take_while(|line| line.starts_with('|'));
    let quoted = |row: &'static str| {
        let cell = row.split('|').nth(column).unwrap();
        cell.split('`').skip(1).step_by(2)
    };
    rows.flat_map(quoted).collect()
}

#[apply(one_engine)]
fn each_setting_in_the_tables_passes_check(lab: &Lab) {
    let file = "[listener.db]\nlisten = ':80'\npool = 'db'\n[pool.db]\nbackends = '203.0.113.1'\n";
    for (heading, table) in [
        ("In a listener", "[listener.db]\n"),
        ("In a pool", "[pool.db]\n"),
        ("The process", ""),
    ] {
        let mut settings = cells(heading, 3);
        settings.retain(|text| text.contains(" = "));
        assert!(settings.len() > 5);
        for setting in settings {
            let (key, _) = setting.split_once('=').unwrap();
            let others = file.split_inclusive('\n');
            let others = String::from_iter(others.filter(|line| !line.starts_with(key)));
            lab.check(others.replacen(table, &format!("{table}{setting}\n"), 1))
                .success();
        }
    }
}

#[apply(one_engine)]
fn each_flag_for_kube_proxys_fields_exists(lab: &Lab) {
    let help = lab.ringway("run --help").finish().success();
    let mut flags = cells("kube-proxy", 2);
    flags.retain(|text| text.starts_with("--"));
    assert!(flags.len() > 5);
    for flag in flags {
        if flag.contains(' ') {
            let check = format!("check --kubernetes node {flag}");
            lab.ringway(&check).finish().success();
        } else {
            assert!(help.contains(&format!("{flag} <")), "there is no {flag}");
        }
    }
}
