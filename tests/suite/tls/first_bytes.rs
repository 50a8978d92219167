//! A port that TLS shares with other protocols: `first_bytes` and `on_silence`.

use ringway_tests::tls::{Ca, TLS13, Tls, hello, pair};
use ringway_tests::*;

const POOLS: [&str; 4] = ["web", "ssh", "old", "other"];

/// A listener with these keys, and a pool of one server for each name. Each server says its name.
fn shared_port(servers: &[Server; 4], keys: &str) -> String {
    let pools = POOLS.iter().zip(servers);
    let pools = pools.map(|(name, server)| format!("[pool.{name}]\nbackends = '{server}'\n"));
    let pools = String::from_iter(pools);
    format!("[listener.front]\nlisten = 'tcp://{FRONT}'\n{keys}\n{pools}")
}

fn pool_for(bytes: &[u8]) -> String {
    let client = Conn::open(FRONT);
    client.send(bytes);
    client.try_read_line().unwrap_or_else(|_| "refused".into())
}

#[apply(both_engines)]
fn the_longest_entry_chooses_the_pool_however_the_bytes_are_cut(lab: &Lab) {
    let servers = POOLS.map(Server::named);
    let keys = "sni = { 'a.test' = 'web' }\nhandshake_timeout = '1m'\n\
        first_bytes = { 'SSH-' = 'ssh', 'SSH-1.' = 'old', \"\\u0003\\u0000\" = 'old' }";
    let ringway = lab.start(shared_port(&servers, &format!("{keys}\npool = 'other'")));
    for (stream, pool) in [
        (&b"SSH-2.0-x\r\n"[..], "ssh"),
        (b"SSH-1.5-x\r\n", "old"),
        (b"\x03\0\0\x13", "old"),
        (b"ssh-2.0", "other"),
        (b"SSX", "other"),
        (&hello("a.test")[..], "web"),
        (&hello("b.test")[..], "other"),
    ] {
        let clients = Vec::from_iter((0..stream.len().min(7)).map(|cut| (Conn::open(FRONT), cut)));
        for (client, cut) in &clients {
            client.send(&stream[..*cut]);
        }
        ringway.expect_metric("ringway_connections_active", clients.len());
        for (client, cut) in clients {
            client.send(&stream[cut..]);
            assert_eq!(client.read_line(), pool);
            client.expect(stream);
        }
        ringway.expect_metric("ringway_connections_active", 0);
    }
    // After a FIN, no longer entry can follow.
    let client = Conn::open(FRONT);
    client.send("SSH-1");
    client.finish();
    assert_eq!(client.read_line(), "ssh");
    assert_eq!(
        ringway.status()["listeners"][0]["first_bytes"]["SSH-"],
        "ssh"
    );

    ringway.reload(shared_port(&servers, keys));
    assert_eq!(pool_for(b"GET /"), "refused");
    ringway.expect_errors("tls_missing", 1);

    ringway.reload(shared_port(
        &servers,
        "first_bytes = { '' = 'ssh' }\npool = 'web'",
    ));
    assert_eq!(pool_for(b"GET /"), "ssh");
    assert_eq!(pool_for(&hello("b.test")), "web");
}

#[apply(both_engines)]
fn only_a_client_that_has_sent_nothing_is_silent(lab: &Lab) {
    let servers = POOLS.map(Server::named);
    let keys = "on_silence = 'ssh'\nfirst_bytes = { 'ABC' = 'old' }\npool = 'other'\n\
        handshake_timeout = '1s'\naccept_proxy_from = '127.0.0.2'";
    let ringway = lab.start(shared_port(&servers, keys));
    let proxied = || Conn::open_from(ip("127.0.0.2"), FRONT);
    let [silent, begun, half_hello] = [(); 3].map(|()| Conn::open(FRONT));
    let (with_header, without_header) = (proxied(), proxied());
    begun.send("AB");
    half_hello.send(&hello("a.test")[..20]);
    with_header.send(header::v2(addr("192.0.2.1:1"), FRONT));

    for client in [&silent, &with_header] {
        assert_eq!(client.read_line(), "ssh");
        client.ping();
    }
    assert_eq!(begun.read_line(), "other");
    begun.expect("AB");
    half_hello.expect_reset();
    without_header.expect_reset();
    ringway.expect_errors("tls_timeout", 1);
}

#[apply(both_engines)]
fn a_queued_client_keeps_its_route_through_an_upgrade(lab: &Lab) {
    let (web, ssh) = (Server::named("web"), Server::named("ssh"));
    Ca::new(lab, "ca").issue("site", &["a.test"]);
    let mut old = lab.start(format!(
        "[listener.front]\nlisten = 'tcp://{FRONT}'\nto = '{web}'\ntls = {{ {} }}\n\
         first_bytes = {{ 'SSH-' = 'ssh' }}\n\
         [pool.ssh]\nbackends = [{}]\nqueue_timeout = '1m'",
        pair("site"),
        ssh.with("max_connections = 1"),
    ));
    let [holder, queued] = [(); 2].map(|()| Conn::open(FRONT));
    holder.send("SSH-");
    holder.expect("ssh\nSSH-");
    queued.send("SSH-");
    eventually("it is queued", || {
        old.status()["pools"]
            .to_string()
            .contains("\"connections_queued\":1")
    });
    let _new = lab.take_over(&mut old);

    holder.ping();
    drop(holder);
    queued.expect("ssh\nSSH-");
}

#[apply(both_engines)]
fn ssh_shares_a_port_with_terminated_https(lab: &Lab) {
    let (sshd, nginx) = (unused(), unused());
    let _sshd = peers::sshd(lab, sshd);
    let _nginx = peers::nginx_http(
        lab,
        nginx,
        &format!("server {{ listen {nginx}; return 200 page; }}"),
    );
    let ca = Ca::new(lab, "ca");
    ca.issue("site", &["a.test"]);
    let config = |keys: &str| {
        format!(
            "[listener.front]\nlisten = 'tcp://{FRONT}'\nto = '{nginx}'\ntls = {{ {} }}\n{keys}\n\
             [pool.ssh]\nbackends = '{sshd}'",
            pair("site")
        )
    };
    let ringway = lab.start(config("first_bytes = { 'SSH-' = 'ssh' }"));
    let ssh = format!(
        "-F none -i ssh-key -o UserKnownHostsFile=known_hosts -p {PORT} root@{} echo in",
        FRONT.ip()
    );
    assert_eq!(lab.run("ssh", &ssh).success(), "in\n");
    let curl = format!(
        "-sS --cacert ca.pem --resolve a.test:{PORT}:{} https://a.test:{PORT}",
        FRONT.ip()
    );
    assert_eq!(lab.run("curl", &curl).success(), "page");
    // What has no entry must not get around TLS.
    assert_eq!(pool_for(b"GET / HTTP/1.0\r\n\r\n"), "refused");

    ringway.reload(config("on_silence = 'ssh'\nhandshake_timeout = '2s'"));
    let mut secure = Tls::open(FRONT, &ca.client(&TLS13, None), "a.test");
    assert!(Conn::open(FRONT).read_line().starts_with("SSH-2.0-OpenSSH"));
    secure.send("GET / HTTP/1.0\r\n\r\n");
    secure.expect("HTTP/1.1 200");
}

#[apply(one_engine)]
fn mistakes_are_named(lab: &Lab) {
    Ca::new(lab, "ca").issue("site", &["a.test"]);
    let tls = format!("tls = {{ {} }}", pair("site"));
    let check = |keys: &str| {
        lab.check(format!(
            "[listener.a]\nlisten = 'tcp://:1'\n{keys}\n[pool.ssh]\nbackends = '127.0.0.1:2'"
        ))
    };
    check("on_silence = 'ssh'").success();
    // Datagrams go to the fall-back alone.
    let with_udp = "[listener.a]\nlisten = ['tcp://:1', 'udp://:1']\nto = '127.0.0.1:2'\n\
        on_silence = 'ssh'\n[pool.ssh]\nbackends = 'unix:/run/ssh'\nsend_proxy = 'v2'";
    assert_eq!(lab.check(with_udp).stderr, "");
    check("first_bytes = { 'SSH-' = 'ssh', 'ssh-' = 'ssh' }\non_silence = 'off'").success();
    for (keys, words) in [
        (
            "first_bytes = { 'SSH-' = 'shh' }",
            &["first_bytes", "shh"][..],
        ),
        ("on_silence = 'shh'", &["on_silence", "shh"]),
        ("first_bytes = {}", &["is empty"]),
        ("first_bytes = { SSH-2.0 = 'ssh' }", &["in quotes"]),
        (
            "first_bytes = { \"\\u0016\\u0003\" = 'ssh' }",
            &["how TLS begins"],
        ),
        (
            &format!("on_silence = 'ssh'\n{tls}"),
            &["no pool for its clients"],
        ),
        (
            "pool = 'ssh'\nstarttls = 'smtp'",
            &["starttls", "postgresql"],
        ),
    ] {
        check(keys).failure(2, words);
    }
    assert!(
        check("pool = 'ssh'\nstarttls = 'postgresql'")
            .stderr
            .contains("`sni` or `tls`")
    );
}
