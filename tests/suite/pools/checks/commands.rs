//! Checks that run a program.

use std::path::Path;

use ringway_tests::*;

use super::protocols::expect_verdicts;

#[apply(one_engine)]
fn the_status_and_the_output_decide(lab: &Lab) {
    let keys = |rest: &str| format!("kind = 'command', command = {rest}");
    lab.write("words", "the disk is full");
    expect_verdicts(
        lab,
        addr("127.0.0.9:18001"),
        &[
            (&keys("'true'"), "passes"),
            (
                &keys("['sh', '-c', 'cat words >&2; exit 3']"),
                "status 3; the reply starts \"the disk is full\"",
            ),
            (
                &keys(
                    "['echo', '{address}', '{port}', '$HOME;'], expect = '127.0.0.9 18001 $HOME;'",
                ),
                "passes",
            ),
            (
                &keys("'env', expect_regex = '(?m)^RINGWAY_BACKEND_PORT=18001$'"),
                "passes",
            ),
            (&keys("'env', expect = 'HOME='"), "lacks the expected text"),
            (&keys("['head', '-c', '1000000', '/dev/zero']"), "passes"),
            (&keys("'./missing'"), "No such file"),
        ],
    );
}

#[apply(one_engine)]
fn a_command_and_its_children_end_at_the_timeout_and_with_ringway(lab: &Lab) {
    for timeout in ["1s", "1h"] {
        let script = format!("sleep 300 & echo $! > {timeout}; wait");
        let health = format!(
            "health = {{ kind = 'command', command = ['sh', '-c', '{script}'], timeout = '{timeout}', interval = '1h' }}"
        );
        let mut ringway = lab.start(Service::tcp([unused()]).pool(&health));
        eventually("the child runs", || lab.read(timeout).ends_with('\n'));
        if timeout == "1s" {
            ringway.expect_log(&["backend is down", "timed out after 1s"]);
        } else {
            ringway.signal(Signal::TERM);
            ringway.finish().success();
        }
        // A zombie has no program.
        let program = format!("/proc/{}/exe", lab.read(timeout).trim());
        eventually("the child has ended", || !Path::new(&program).exists());
    }
}

#[apply(one_engine)]
fn only_a_file_may_name_a_command_or_an_address(lab: &Lab) {
    for health in ["{kind='command',command='true'}", "{address='127.0.0.2'}"] {
        let outcome = lab
            .ringway(&format!("check --listen :1 --to a:1 --health {health}"))
            .finish();
        outcome.failure(2, &["only be set in a configuration file"]);
    }
    let as_one_text = Service::tcp(["a:1"]).checked("kind = 'command', command = 'test -e x'");
    lab.check(as_one_text.to_string()).failure(2, &["no shell"]);
}
