//! The man pages, made from the definition of the command line.

use std::path::Path;
use std::{fs, io};

use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, roman};

use super::args::Cli;
use crate::VERSION;
use crate::error::CommandError;

/// The extra sections of `ringway.1`, each a list of terms and their meanings.
const SECTIONS: &[(&str, &[(&str, &str)])] = &[
    (
        "SIGNALS",
        &[
            ("SIGHUP", "Reload the file, and reopen the access log."),
            (
                "SIGTERM, SIGINT",
                "Fail /healthz, drain and exit. A second SIGINT stops at once.",
            ),
        ],
    ),
    (
        "EXIT STATUS",
        &[
            ("0", "Done."),
            ("1", "It failed while running."),
            ("2", "Bad usage or configuration."),
        ],
    ),
    (
        "FILES",
        &[
            ("/etc/ringway/ringway.toml", "What ringway.service serves."),
            ("/run/ringway/admin.sock", "Its admin socket."),
            (
                "/etc/ringway/backend.env",
                "The settings of ringway-backend.service.",
            ),
            ("/usr/share/doc/ringway", "The manual, and examples."),
        ],
    ),
];

/// Writes `ringway.1`, and `ringway-COMMAND.1` for each command.
pub(crate) fn write(folder: &Path) -> Result<(), CommandError> {
    write_pages(folder).map_err(|error| {
        CommandError::Runtime(format!("cannot write into {}: {error}", folder.display()))
    })
}

fn write_pages(folder: &Path) -> io::Result<()> {
    let page =
        |command: &clap::Command| Man::new(command.clone()).source(format!("ringway {VERSION}"));
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    fs::create_dir_all(folder)?;
    for command in command.get_subcommands().filter(|it| !it.is_hide_set()) {
        page(&command.clone().mut_args(mention_aliases)).generate_to(folder)?;
    }

    let mut text = Vec::new();
    page(&command).render(&mut text)?;
    let mut more = Roff::new();
    for (heading, entries) in SECTIONS {
        more.control("SH", [*heading]);
        for &(term, meaning) in *entries {
            more.control("TP", [])
                .text([bold(term)])
                .text([roman(meaning)]);
        }
    }
    more.to_writer(&mut text)?;
    fs::write(folder.join("ringway.1"), text)
}

/// Adds a flag's aliases to its help. `--help` lists them, but clap_mangen does not.
fn mention_aliases(flag: clap::Arg) -> clap::Arg {
    let (Some(help), Some(aliases)) = (flag.get_help(), flag.get_visible_aliases()) else {
        return flag;
    };
    let help = format!("{help} [aliases: --{}]", aliases.join(", --"));
    flag.help(help)
}
