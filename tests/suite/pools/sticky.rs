//! Keeping a client on its backend, and using one backup at a time.

use ringway_tests::*;

fn backends_of(clients: &[&str]) -> Vec<String> {
    let greet = |client: &&str| Conn::open_from(ip(client), FRONT).read_line();
    clients.iter().map(greet).collect()
}

#[apply(both_engines)]
fn a_client_keeps_its_backend_through_an_upgrade_and_a_restart(lab: &Lab) {
    let servers = ["a", "b", "c"].map(Server::named);
    let config = format!(
        "state_file = 'state.json'\n{}",
        Service::tcp(&servers).pool("sticky = '30m'")
    );
    let mut old = lab.start(&config);
    let mut clients = ["127.0.0.2", "127.0.0.3", "127.0.0.4"];
    let mut chosen = backends_of(&clients);
    assert_eq!(tally(chosen.clone()), "a=1 b=1 c=1");
    clients.reverse();
    chosen.reverse();
    assert_eq!(backends_of(&clients), chosen);

    let mut new = lab.take_over(&mut old);
    assert_eq!(backends_of(&clients), chosen);
    new.signal(Signal::TERM);
    new.finish().success();
    let restarted = lab.start(&config);
    assert_eq!(backends_of(&clients), chosen);
    restarted.expect_metric("ringway_pool_affinity_clients", 3);

    let lost = servers
        .iter()
        .zip(["a", "b", "c"])
        .find(|(_, name)| *name == chosen[0]);
    lost.unwrap().0.stop();
    let moved = backends_of(&[clients[0]; 4]);
    assert!(
        moved
            .iter()
            .all(|name| *name == moved[0] && *name != chosen[0]),
        "{moved:?}"
    );
}

#[apply(both_engines)]
fn the_first_backup_that_works_takes_all_clients(lab: &Lab) {
    let [main, first, second, third] = ["main", "first", "second", "third"].map(Server::named);
    let backups = [&first, &second, &third].map(|it| it.with("backup = true"));
    let service = Service::tcp([main.to_string()].into_iter().chain(backups));
    let ringway = lab.start(service.clone().pool("backups = 'first'"));
    assert_eq!(tally(greetings(FRONT, 4)), "main=4");
    main.stop();
    assert_eq!(tally(greetings(FRONT, 6)), "first=6");
    first.stop();
    assert_eq!(tally(greetings(FRONT, 6)), "second=6");

    ringway.reload(service.checked("kind = 'tcp'"));
    ringway.expect_down(&first);
    assert_eq!(tally(greetings(FRONT, 6)), "second=3 third=3");
}
