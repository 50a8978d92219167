//! `ringway top`.

use std::io::{self, IsTerminal, Write};

use ringway_config::load::Sources;

use super::client::{call, parse};
use super::table::{Table, size};
use crate::error::CommandError;
use crate::protocol::admin::{AdminRequest, TopQuery};
use crate::report::top::{Counts, Top};

/// Moves the cursor to the top left corner, and erases the screen.
const CLEAR: &str = "\x1b[H\x1b[2J";

/// Redraws a terminal until the command is interrupted. Otherwise it returns one measurement.
pub(crate) fn show(
    sources: &Sources,
    query: &TopQuery,
    json: bool,
) -> Result<String, CommandError> {
    loop {
        let answer = call(sources, &AdminRequest::Top(query.clone()))?;
        if json {
            return Ok(answer + "\n");
        }
        let screen = render(&parse(&answer)?);
        let mut out = io::stdout();
        if !out.is_terminal() || write!(out, "{CLEAR}{screen}").is_err() {
            return Ok(screen);
        }
    }
}

fn render(top: &Top) -> String {
    let [open, new, up, down] = [">OPEN", ">NEW/S", ">TO BACKEND/S", ">TO CLIENT/S"];
    let per_second = |count: u64| (count as f64 / top.interval_seconds).ceil() as u64;
    let cells = |counts: &Counts| {
        [
            counts.open.to_string(),
            per_second(counts.new).to_string(),
            size(per_second(counts.bytes_to_backend)),
            size(per_second(counts.bytes_to_client)),
        ]
    };
    let mut clients = Table::new(["CLIENT", open, new, up, down]);
    let mut backends = Table::new(["POOL", "BACKEND", open, new, up, down]);
    for row in &top.clients {
        let [open, new, up, down] = &cells(&row.counts);
        clients.row([&row.client, open, new, up, down]);
    }
    for row in &top.backends {
        let [open, new, up, down] = &cells(&row.counts);
        backends.row([&row.pool, &row.backend, open, new, up, down]);
    }
    let mut screen = format!("{}\n{}", clients.render(), backends.render());
    if top.truncated {
        screen += "\nSome clients are left out, since there are very many. Narrow by --listener or --client.\n";
    }
    if top.workers_stalled > 0 {
        screen += "\nThe lists are incomplete: a worker did not answer, and may be stalled.\n";
    }
    screen
}
