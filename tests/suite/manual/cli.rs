//! Commands and flags, as `--help` lists them.

use std::collections::BTreeSet;

use ringway_tests::*;

use super::assert_same;
use super::page::Page;

#[apply(one_engine)]
fn each_command_has_a_section_with_just_its_flags(lab: &Lab) {
    let page = Page::read("docs/cli.md");
    let mut documented = BTreeSet::new();
    for section in &page.sections {
        let headings = section.heading.split(", ");
        for command in headings.filter_map(|it| it.strip_prefix("ringway ")) {
            documented.insert(command.to_owned());
            let in_first_column = section.rows.iter().flat_map(|row| &row[0].code);
            let mut flags = flags_in(in_first_column.map(String::as_str));
            if section.code.iter().any(|code| code == "SETTINGS") {
                flags.extend(flags_of_keys(&["Settings", "Kubernetes"]));
            }
            if section.code.iter().any(|code| code == "KEYS") {
                flags.extend(flags_of_keys(&["Listeners", "Pools"]));
            }
            assert_same(command, flags, Help::of(lab, "ringway", command).flags());
        }
    }
    let commands = Help::of(lab, "ringway", "").commands();
    assert_same("commands", documented, commands);
}

#[apply(one_engine)]
fn the_page_on_ringway_bench_has_its_commands_and_flags(lab: &Lab) {
    let sections = Page::read("docs/bench.md").sections;
    let code = || sections.iter().flat_map(|section| &section.code);
    let mut flags = BTreeSet::new();
    let mut unread = vec![String::new()];
    while let Some(path) = unread.pop() {
        let help = Help::of(lab, "ringway-bench", &path);
        flags.extend(help.flags());
        for command in help.commands() {
            assert!(code().any(|it| *it == command), "no {command}");
            unread.push(format!("{path} {command}"));
        }
    }
    let ours = code()
        .map(String::as_str)
        .filter(|it| !it.starts_with("cargo ") && !it.starts_with("ulimit "));
    assert_same("flags", flags_in(ours), flags);
}

/// The flags that `docs/configuration.md` promises for the keys under these headings.
fn flags_of_keys(headings: &[&str]) -> BTreeSet<String> {
    let mut sections = Page::read("docs/configuration.md").sections;
    sections.retain(|section| headings.contains(&&*section.heading));
    let rows = sections.iter().flat_map(|section| &section.rows);
    let mut flags = BTreeSet::new();
    for row in rows.filter(|row| !row[2].text.contains("No flag.")) {
        flags.extend(
            row[0]
                .code
                .iter()
                .map(|key| format!("--{}", key.replace('_', "-"))),
        );
        if row[2].text.contains("Also --") {
            flags.extend(flags_in(row[2].code.iter().map(String::as_str)));
        }
    }
    flags
}

/// Collects the flags in these texts, except those that every program has.
fn flags_in<'a>(texts: impl Iterator<Item = &'a str>) -> BTreeSet<String> {
    let words = texts.flat_map(|text| text.split([' ', ',', '=', ']']));
    let common = ["-h", "--help", "-V", "--version"];
    let flags = words.filter(|word| word.starts_with('-') && !common.contains(word));
    flags.map(str::to_owned).collect()
}

struct Help(String);

impl Help {
    fn of(lab: &Lab, program: &str, command: &str) -> Self {
        Self(
            lab.run(binary(program), &format!("{command} --help"))
                .success(),
        )
    }

    fn commands(&self) -> BTreeSet<String> {
        let lines = self.0.lines().skip_while(|line| *line != "Commands:");
        let entries = lines.skip(1).take_while(|line| !line.is_empty());
        let names = entries.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        let ours = names.filter(|name| !["", "help"].contains(name));
        ours.map(str::to_owned).collect()
    }

    fn flags(&self) -> BTreeSet<String> {
        let is_entry = |line: &&str| line.starts_with("  -") || line.starts_with("      --");
        let entries = self.0.lines().filter(is_entry);
        let names = entries.filter_map(|line| line.trim().split("  ").next());
        let notes = self.0.split("[alias").skip(1);
        let aliases = notes.filter_map(|note| note.split(']').next());
        flags_in(names.chain(aliases))
    }
}
