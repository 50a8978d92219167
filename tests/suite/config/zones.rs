//! IPv6 zones. Two links have the same link-local addresses, so only the zone tells them apart.

use std::net::SocketAddr;

use ringway_tests::tls::{Ca, TLS13, Tls};
use ringway_tests::*;

use super::warnings::{expect_silence, expect_warning};

/// A link on which we are fe80::1 and fe80::3, and `far` is fe80::2.
struct Zone {
    far: Host,
    name: String,
    /// The interface's index on this host, and on the far one.
    index: String,
    far_index: String,
    link: Link,
}

impl Zone {
    fn new(lab: &Lab) -> Self {
        let (far, link) = lab.host().add_neighbour();
        let name = link.device.clone();
        for (host, ip) in [
            (lab.host(), "fe80::1"),
            (lab.host(), "fe80::3"),
            (&far, "fe80::2"),
        ] {
            host.ip(&format!("address add {ip}/64 dev {name} nodad"));
            eventually("the address is local", || {
                !host
                    .ip(&format!("-6 route show table local {ip} dev {name}"))
                    .is_empty()
            });
        }
        let index_on = |host: &Host| {
            let shown = host.ip(&format!("link show {name}"));
            shown.split(':').next().unwrap().to_owned()
        };
        Self {
            index: index_on(lab.host()),
            far_index: index_on(&far),
            far,
            name,
            link,
        }
    }

    /// An address on the link, as the far end writes it.
    fn at(&self, ip: &str, port: u16) -> SocketAddr {
        addr(&format!("[{ip}%{}]:{port}", self.far_index))
    }

    fn open(&self, port: u16) -> Conn {
        self.far.enter(|| Conn::open(self.at("fe80::1", port)))
    }
}

#[apply(both_engines)]
fn listeners_and_backends_in_two_zones_stay_apart_through_an_upgrade(lab: &Lab) {
    let zones = [Zone::new(lab), Zone::new(lab)];
    let service = |front: &str, back: &str| {
        Service::tcp_and_udp([format!("[fe80::2%{back}]:8000")])
            .named(front)
            .on(format!("[fe80::1%{front}]:7000"))
            .listener(&format!("allow = 'fe80::%{front}/64'"))
            .pool(&format!(
                "source_address = ['fe80::1%{front}', 'fe80::3%{back}']"
            ))
            .checked("port = 8001")
    };
    let _checked = zones
        .each_ref()
        .map(|z| z.far.enter(|| Server::echo_at(z.at("fe80::2", 8001))));
    let [one, two] = &zones;
    let file = format!(
        "{}{}",
        service(&one.name, &two.index),
        service(&two.index, &one.name)
    );
    let mut old = lab.start(file);
    old.expect_count_up(2);
    old.expect_log(&["listening", &format!("udp://[fe80::1%{}]:7000", two.name)]);

    let sessions = [(one, two), (two, one)].map(|(front, back)| {
        let backend = back.far.enter(|| Backend::at(back.at("fe80::2", 8000)));
        let client = front.open(7000);
        let server = backend.accept();
        assert_eq!(server.peer().ip(), ip("fe80::3"));
        let udp_backend = back.far.enter(|| Udp::at(back.at("fe80::2", 8000)));
        let udp_client = front.far.enter(|| Udp::at(front.at("fe80::2", 5000)));
        let address = front.at("fe80::1", 7000);
        let flow = udp_client.reach(address, &udp_backend);
        assert_eq!(flow.ip(), ip("fe80::3"));
        move || {
            client.send("up");
            server.expect("up");
            assert_eq!(udp_client.reach(address, &udp_backend), flow);
            udp_backend.send(flow, "down");
            assert_eq!(udp_client.expect("down"), address);
            drop(front.open(7000));
            backend.accept();
        }
    });
    for session in &sessions {
        session();
    }
    let new = lab.take_over(&mut old);
    for session in &sessions {
        session();
    }

    let count = |options: String| {
        let listing = new.admin_json(&format!("connections {options}"));
        listing["connections"].as_array().unwrap().len()
    };
    for zone in [&one.name, &one.index] {
        eventually_eq("clients", || count(format!("--client fe80::2%{zone}")), 2);
        eventually_eq(
            "backends",
            || count(format!("--backend [fe80::2%{zone}]:8000")),
            2,
        );
    }
    eventually_eq("both zones", || count("--client fe80::2".into()), 4);
    let shown = format!("[fe80::2%{}]:8000", two.name);
    assert!(new.status().to_string().contains(&shown));
    new.admin(&format!("drain {} fe80::2%{}", one.name, two.index))
        .success();
    new.admin(&format!("drain {} fe80::2%{}", one.name, one.name))
        .failure(2, &[]);
}

#[apply(both_engines)]
fn a_link_local_client_keeps_its_flow_as_the_listener_narrows(lab: &Lab) {
    let zone = Zone::new(lab);
    let (backend, udp_backend) = (Backend::new(), Udp::backend());
    let file = |host: &str| {
        let tcp = Service::tcp([&backend]).listener("send_proxy = 'v1'");
        let udp = Service::udp([&udp_backend]).named("udp");
        format!(
            "{}{}",
            tcp.on(format!("{host}:7000")),
            udp.on(format!("{host}:7000"))
        )
    };
    let ringway = lab.start(file(""));
    let front = zone.at("fe80::1", 7000);
    let udp_client = zone.far.enter(|| Udp::at(zone.at("fe80::2", 5000)));
    let flow = udp_client.reach(front, &udp_backend);
    for host in [String::new(), format!("[fe80::1%{}]", zone.name)] {
        ringway.reload(file(&host));
        let client = zone.open(7000);
        let header = format!(
            "PROXY TCP6 fe80::2 fe80::1 {} 7000\r\n",
            client.local().port()
        );
        backend.accept().expect(header);
        udp_backend.send(flow, "down");
        assert_eq!(udp_client.expect("down"), front);
    }
}

#[apply(both_engines)]
fn flags_take_a_zone_and_a_link_local_source_reaches_a_global_backend(lab: &Lab) {
    let zone = Zone::new(lab);
    let name = &zone.name;
    let global = SocketAddr::new(zone.link.far[1], 8000);
    let backend = zone.far.enter(|| Server::named_at("far", global));
    let flags = format!(
        "run --listen [fe80::1%{name}]:7000 --to {backend} --source-address fe80::3%{name} \
         --health tcp --healthz-bind-address [fe80::1%{name}]:7001"
    );
    let ringway = lab.ringway(&flags).on_engine().start();
    ringway.expect_up(&backend);
    assert_eq!(zone.open(7000).read_line(), "far");
    let probe = zone.open(7001);
    probe.send("GET /healthz HTTP/1.1\r\nHost: lb\r\n\r\n");
    probe.expect("HTTP/1.1 200");
}

#[apply(one_engine)]
fn a_check_leaves_the_zone_out_of_the_server_name_and_host(lab: &Lab) {
    let zone = Zone::new(lab);
    let ca = Ca::new(lab, "ca");
    ca.issue("web", &["web.test"]);
    let backend = zone.far.enter(|| Backend::at(zone.at("fe80::2", 8000)));
    let service = Service::tcp([format!("[fe80::2%{}]:8000", zone.name)]);
    let _ringway = lab.start(service.checked("kind = 'https', verify = false, timeout = '10s'"));
    let mut server = Tls::accept(backend.accept(), &ca.server(&TLS13, "web", false)).unwrap();
    server.expect("GET / HTTP/1.1\r\nHost: [fe80::2]:8000\r\n");
}

#[apply(one_engine)]
fn a_wrong_or_missing_zone_is_named(lab: &Lab) {
    let tcp = || Service::tcp(["192.0.2.1:80"]);
    for file in [
        tcp().on("[fe80::1%nowhere]:80").to_string(),
        tcp().to(["fe80::1%nowhere"]).to_string(),
        tcp().pool("source_address = 'fe80::1%nowhere'").to_string(),
        format!("metrics_bind_address = '[fe80::1%nowhere]:80'\n{}", tcp()),
    ] {
        lab.check(file).failure(2, &["\"nowhere\"", "no interface"]);
    }
    for (service, words) in [
        (tcp().to(["fe80::1%lo:80"]), "write [fe80::1%lo]:80"),
        (tcp().listener("allow = 'fe80::2%lo'"), "every interface"),
        (tcp().on("[fe80::1%lo]:80").to(["fe80::1%1"]), "loop"),
    ] {
        lab.check(service.to_string()).failure(2, &[words]);
    }
    expect_warning(lab, &tcp().to(["[fe80::1]:80"]).to_string(), "fe80::1%eth0");
    expect_silence(lab, &tcp().to(["[fe80::1%lo]:80"]).to_string());
    let bare = lab.launch(tcp().on("[fe80::1]:18000")).finish();
    bare.failure(1, &["link-local", "zone"]);
}
