//! Which backend gets a client.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use ringway_tests::*;

pub(super) const METHODS: [&str; 5] = [
    "round_robin",
    "least_connections",
    "maglev",
    "client_ip",
    "first",
];

fn count(names: &[String], name: &str) -> usize {
    names.iter().filter(|other| *other == name).count()
}

#[apply(both_engines)]
fn round_robin_follows_the_weights_and_interleaves(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let backends = [
        a.with("weight = 30"),
        b.with("weight = 20"),
        c.with("weight = 10"),
    ];
    let _ringway = lab.launch(Service::tcp(backends)).workers(1).start();
    let names = greetings(FRONT, 120);
    assert_eq!(tally(names.clone()), "a=60 b=40 c=20");
    assert!(!names.concat().contains("aaaa"), "{}", names.concat());
}

#[apply(both_engines)]
fn round_robin_is_even_with_many_workers(lab: &Lab) {
    let backends = ["a", "b", "c"].map(Server::named);
    let _ringway = lab.launch(Service::tcp(&backends)).workers(4).start();
    let names = greetings(FRONT, 300);
    assert!(
        ["a", "b", "c"]
            .iter()
            .all(|name| count(&names, name).abs_diff(100) <= 4),
        "{}",
        tally(names)
    );
}

#[apply(both_engines)]
fn least_connections_goes_by_the_whole_processs_counts(lab: &Lab) {
    let backends = ["a", "b", "c"].map(Server::named);
    let ringway = lab
        .launch(Service::tcp(&backends).pool("balance = 'least_connections'"))
        .workers(4)
        .start();
    let mut held = Vec::new();
    for _ in 0..10 {
        let round = [(); 3].map(|()| greeted(FRONT));
        assert_eq!(
            tally(round.iter().map(|(name, _)| name.clone())),
            "a=1 b=1 c=1"
        );
        held.extend(round);
    }

    held.retain(|(name, _)| name != "b");
    ringway.expect_metric("ringway_backend_connections_active", 20);
    let refill = [(); 10].map(|()| greeted(FRONT));
    assert_eq!(tally(refill.iter().map(|(name, _)| name.clone())), "b=10");
}

#[apply(both_engines)]
fn least_connections_follows_the_weights_and_shares_ties(lab: &Lab) {
    let [a, b] = ["a", "b"].map(Server::named);
    let service = Service::tcp([&a, &b]).pool("balance = 'least_connections'");
    {
        let _ringway = lab.start(service.clone().to([a.with("weight = 3"), b.to_string()]));
        let held = [(); 40].map(|()| greeted(FRONT));
        assert_eq!(tally(held.map(|(name, _)| name)), "a=30 b=10");
    }
    let ringway = lab.start(service);
    let alone = |_| {
        ringway.expect_metric("ringway_backend_connections_active", 0);
        greeted(FRONT).0
    };
    let names: Vec<_> = (0..30).map(alone).collect();
    assert!(
        count(&names, "a") >= 5 && count(&names, "b") >= 5,
        "{}",
        tally(names)
    );
}

#[apply(both_engines)]
fn first_fills_one_backend_at_a_time(lab: &Lab) {
    let [a, b, c] = ["a", "b", "c"].map(Server::named);
    let backends = [
        a.with("max_connections = 2"),
        b.with("max_connections = 3"),
        c.to_string(),
    ];
    let _ringway = lab.start(Service::tcp(backends).pool("balance = 'first'"));
    assert_eq!(
        [(); 7]
            .map(|()| greeted(FRONT))
            .map(|(name, _)| name)
            .concat(),
        "aabbbcc"
    );
}

#[apply(both_engines)]
fn first_fails_back_unless_told_to_stay(lab: &Lab) {
    for (failback, afterwards) in [(true, "a=4"), (false, "b=4")] {
        let [a, b] = ["a", "b"].map(Server::named);
        let service =
            Service::tcp([&a, &b]).pool(&format!("balance = 'first'\nfailback = {failback}"));
        let ringway = lab.start(service.checked("kind = 'tcp'"));
        ringway.expect_up(&a);
        assert_eq!(tally(greetings(FRONT, 4)), "a=4");

        a.stop();
        ringway.expect_down(&a);
        assert_eq!(tally(greetings(FRONT, 4)), "b=4");

        let _a = Server::named_at("a", a.addr);
        ringway.expect_up(&a);
        assert_eq!(tally(greetings(FRONT, 4)), afterwards);

        b.stop();
        ringway.expect_down(&b);
        assert_eq!(tally(greetings(FRONT, 4)), "a=4");
    }
}

#[apply(both_engines)]
fn backups_share_the_load_only_while_no_other_is_up(lab: &Lab) {
    for balance in ["round_robin", "least_connections", "maglev"] {
        let [a, x, y] = ["a", "x", "y"].map(Server::named);
        let service = Service::tcp([
            x.with("backup = true"),
            a.to_string(),
            y.with("backup = true"),
        ]);
        let ringway = lab.start(
            service
                .pool(&format!("balance = '{balance}'"))
                .checked("kind = 'tcp'"),
        );
        ringway.expect_count_up(3);
        assert_eq!(tally(greetings(FRONT, 10)), "a=10");

        a.stop();
        ringway.expect_down(&a);
        let names = greetings(FRONT, 60);
        assert!(
            count(&names, "x") > 5 && count(&names, "y") > 5,
            "{balance}: {}",
            tally(names)
        );

        let _a = Server::named_at("a", a.addr);
        ringway.expect_up(&a);
        assert_eq!(tally(greetings(FRONT, 10)), "a=10");
    }
}

#[apply(both_engines)]
fn every_method_retries_on_another_backend_and_at_last_on_a_backup(lab: &Lab) {
    let live = Server::named("live");
    for balance in METHODS {
        for last in [live.to_string(), live.with("backup = true")] {
            let service = Service::tcp([unused().to_string(), unused().to_string(), last]);
            let _ringway =
                lab.start(service.pool(&format!("balance = '{balance}'\npassive_health = 'off'")));
            assert_eq!(tally(greetings(FRONT, 12)), "live=12", "{balance}");
        }
    }
}

#[apply(both_engines)]
fn a_backend_that_has_just_come_up_gets_its_share_gradually(lab: &Lab) {
    let share_of_newcomer = |slow_start: &str, settled: fn(usize) -> bool| {
        let old = Server::named("old");
        let new = unused();
        let ringway = lab.start(
            Service::tcp([old.addr, new])
                .pool(slow_start)
                .checked("kind = 'tcp'"),
        );
        ringway.expect_down(new);
        ringway.expect_up(&old);
        let _new = Server::named_at("new", new);
        ringway.expect_up(new);
        eventually(slow_start, || settled(count(&greetings(FRONT, 100), "new")));
    };
    share_of_newcomer("slow_start = '1h'", |share| {
        assert!(share < 20, "it got {share}% at once");
        true
    });
    share_of_newcomer("slow_start = '2s'", |share| share.abs_diff(50) <= 2);
}

/// Ten backends, each known by its place in the list.
struct TenBackends<'lab> {
    lab: &'lab Lab,
    backends: Vec<Server>,
}

impl<'lab> TenBackends<'lab> {
    fn new(lab: &'lab Lab) -> Self {
        let backend =
            |index| Server::named_at(&format!("{index}"), addr(&format!("127.0.1.{index}:18080")));
        Self {
            lab,
            backends: (0..10).map(backend).collect(),
        }
    }

    fn start(
        &self,
        balance: &str,
        backends: impl IntoIterator<Item: std::fmt::Display>,
    ) -> Ringway<'lab> {
        let service = Service::tcp(backends).listener("accept_proxy_from = ['127.0.0.1/32']");
        self.lab
            .start(service.pool(&format!("balance = '{balance}'")))
    }
}

fn choice_for(source: SocketAddr) -> String {
    let client = Conn::open(FRONT);
    let destination = if source.is_ipv4() {
        "198.51.100.1:443"
    } else {
        "[2001:db8:1::1]:443"
    };
    client.send(header::v2(source, addr(destination)));
    client.read_line()
}

fn choices(clients: u32) -> Vec<String> {
    (0..clients)
        .map(|index| choice_for((Ipv4Addr::from_bits(0x0A00_0000 + index), 40_000).into()))
        .collect()
}

#[apply(both_engines)]
fn maglev_chooses_alike_on_every_node_whatever_the_order(lab: &Lab) {
    let pool = TenBackends::new(lab);
    for balance in ["maglev", "client_ip"] {
        let first = {
            let _ringway = pool.start(balance, &pool.backends);
            choices(200)
        };
        let _ringway = pool.start(balance, pool.backends.iter().rev());
        assert_eq!(choices(200), first);
    }
}

/// Nodes that run different releases share traffic, so these choices may never change.
#[apply(one_engine)]
fn maglev_chooses_as_it_always_has(lab: &Lab) {
    let pool = TenBackends::new(lab);
    for (balance, ipv4, ipv6) in [
        ("maglev", "27749522859286540197", "26113315717581540562"),
        ("client_ip", "07527669225363202010", "62983900895913734910"),
    ] {
        let _ringway = pool.start(balance, &pool.backends);
        let ipv6_choices: String = (1..=20)
            .map(|index| choice_for(addr(&format!("[2001:db8::{index}]:40000"))))
            .collect();
        assert_eq!(
            (choices(20).concat().as_str(), ipv6_choices.as_str()),
            (ipv4, ipv6),
            "{balance}"
        );
    }
}

#[apply(both_engines)]
fn removing_one_of_ten_maglev_backends_moves_under_2_percent_of_the_others_clients(lab: &Lab) {
    let pool = TenBackends::new(lab);
    let before = {
        let _ringway = pool.start("maglev", &pool.backends);
        choices(3000)
    };
    for index in 0..10 {
        assert!(
            count(&before, &index.to_string()).abs_diff(300) < 75,
            "{}",
            tally(before)
        );
    }

    let _ringway = pool.start("maglev", &pool.backends[1..]);
    let others: Vec<_> = before
        .into_iter()
        .zip(choices(3000))
        .filter(|(before, _)| before != "0")
        .collect();
    let moved = others
        .iter()
        .filter(|(before, after)| before != after)
        .count();
    lab.figure(format!(
        "{moved} of the other backends' {} clients moved",
        others.len()
    ));
    assert!(moved * 50 < others.len());
}

#[apply(both_engines)]
fn maglev_follows_the_weights(lab: &Lab) {
    let pool = TenBackends::new(lab);
    let _ringway = pool.start(
        "maglev",
        [
            pool.backends[0].with("weight = 3"),
            pool.backends[1].to_string(),
        ],
    );
    let names = choices(1000);
    assert!(count(&names, "0").abs_diff(750) < 60, "{}", tally(names));
}

#[apply(both_engines)]
fn maglev_goes_by_the_flow_and_client_ip_by_the_address_alone(lab: &Lab) {
    let pool = TenBackends::new(lab);
    let backends_reached = |client: IpAddr| {
        let mut names: Vec<_> = (1..=60)
            .map(|port| choice_for((client, port).into()))
            .collect();
        names.sort();
        names.dedup();
        names
    };
    {
        let _ringway = pool.start("maglev", &pool.backends);
        assert!(backends_reached(ip("192.0.2.1")).len() > 5);
    }
    let _ringway = pool.start("client_ip", &pool.backends);
    for host in 1..5 {
        let names = backends_reached(ip(&format!("192.0.2.{host}")));
        assert_eq!(names.len(), 1);
        assert_eq!(
            backends_reached(ip(&format!("::ffff:192.0.2.{host}"))),
            names
        );
    }
}

#[apply(both_engines)]
fn client_ip_gives_a_client_one_backend_over_tcp_and_udp_on_any_socket(lab: &Lab) {
    lab.host();
    let names = ["a", "b", "c", "d"];
    let backends = names.map(Server::named);
    let _udp: Vec<_> = names
        .iter()
        .zip(&backends)
        .map(|(name, tcp)| UdpServer::named_at(name, tcp.addr))
        .collect();
    let service = Service::tcp_and_udp(&backends).pool("balance = 'client_ip'");
    let [plain, dual_stack] = [FRONT.to_string(), format!(":{PORT}")].map(|listen| {
        let _ringway = lab.start(service.clone().on(listen));
        let choice = |host| {
            let from = ip(&format!("127.0.2.{host}"));
            let over_tcp = Conn::open_from(from, FRONT).read_line();
            assert_eq!(Udp::client(from).ask(FRONT), over_tcp);
            over_tcp
        };
        (1..=30).map(choice).collect::<String>()
    });
    assert_eq!(plain, dual_stack);
    assert!(names.iter().all(|name| plain.contains(name)), "{plain}");
}
