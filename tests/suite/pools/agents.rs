//! HAProxy's agent protocol.

use std::io::{BufRead, BufReader, Write};
use std::sync::{Arc, Mutex};

use ringway_tests::*;

/// Two backends, `a` and `b`. The agent of `a` says what the test tells it to, and `b` has none.
struct Site {
    answer: Arc<Mutex<&'static str>>,
    agent: Server,
    config: Service,
    _backends: [Server; 2],
}

impl Site {
    fn new(first_answer: &'static str) -> Self {
        let (port, agent_port) = (unused().port(), unused().port());
        let backends = [("a", 1), ("b", 2)]
            .map(|(name, host)| Server::named_at(name, ([127, 0, 0, host], port).into()));
        let answer = Arc::new(Mutex::new(first_answer));
        let shared = answer.clone();
        let agent = Server::serve(([127, 0, 0, 1], agent_port).into(), move |stream| {
            let mut question = String::new();
            BufReader::new(stream.io()).read_line(&mut question)?;
            let answer = if question == "state?\n" {
                *shared.lock().unwrap()
            } else {
                ""
            };
            stream.io().write_all(answer.as_bytes())
        });
        let config = Service::tcp([backends[0].with("name = 'a'"), backends[1].with("name = 'b'")])
            .pool(&format!("agent = {{ port = {agent_port}, interval = '20ms', timeout = '20s', send = \"state?\\n\" }}"));
        Self {
            answer,
            agent,
            config,
            _backends: backends,
        }
    }

    /// Has the agent give this answer, and waits until the workers follow it.
    fn say(&self, ringway: &Ringway<'_>, answer: &'static str) {
        *self.answer.lock().unwrap() = answer;
        let before = self.agent.accepted();
        eventually("the agent is asked", || self.agent.accepted() > before + 1);
        ringway.expect_up("b");
    }
}

#[apply(both_engines)]
fn an_agent_sets_the_weight_and_the_state(lab: &Lab) {
    let site = Site::new("down #warming up\n");
    let ringway = lab.start(&site.config);
    assert_eq!(tally(greetings(FRONT, 12)), "b=12");
    ringway.expect_log(&["backend is down", "warming up"]);
    ringway.expect_log(&["agent does not answer", "backend=b"]);
    for (answer, shares) in [
        ("UP, 50%\r\n", "a=4 b=8"),
        ("nonsense\n", "a=4 b=8"),
        ("0%", "b=12"),
        ("300%\tdrain\n", "b=12"),
        ("ready\n", "a=9 b=3"),
        ("maint 100%\n", "b=12"),
        ("ready stopped\n", "b=12"),
        ("up\n", "a=6 b=6"),
    ] {
        site.say(&ringway, answer);
        assert_eq!(tally(greetings(FRONT, 12)), shares, "{answer}");
    }

    ringway.admin("drain main a").success();
    site.say(&ringway, "ready maxconn:1\n");
    assert_eq!(tally(greetings(FRONT, 4)), "b=4");
    ringway.admin("resume main a").success();
    ringway.expect_metric("ringway_backend_connections_active", 0);
    let open = [(); 4].map(|()| greeted(FRONT));
    assert_eq!(tally(open.iter().map(|(name, _)| name.clone())), "a=1 b=3");
}

#[apply(one_engine)]
fn what_an_agent_said_outlives_it_a_reload_and_an_upgrade(lab: &Lab) {
    let site = Site::new("50%\n");
    let mut old = lab.start(&site.config);
    site.say(&old, "50%\n");
    site.agent.stop();
    old.reload(site.config.to_string().replace("20ms", "30ms"));
    let new = lab.take_over(&mut old);
    assert_eq!(tally(greetings(FRONT, 12)), "a=4 b=8");
    new.expect_metric("ringway_backend_agent_weight_percent{backend=a}", 50);
    assert_fields(
        &new.backends()[0],
        json!({ "weight": 1, "agent": { "weight_percent": 50 } }),
    );
}
