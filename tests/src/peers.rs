//! Real servers, each run in the foreground from the test's folder.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};

use crate::lab::find_program;
use crate::{Conn, Lab, Process, Server, TIMEOUT, UdpServer, eventually, skip};

/// Runs HAProxy in TCP mode with these sections, and waits for it on `addr`.
pub fn haproxy(lab: &Lab, addr: SocketAddr, sections: &str) -> Process {
    let defaults = "global\n maxconn 200\n nbthread 1\n\
        defaults\n mode tcp\n timeout connect 20s\n timeout client 20s\n timeout server 20s\n";
    let config = lab.write(
        &format!("haproxy-{}.cfg", addr.port()),
        format!("{defaults}{sections}\n"),
    );
    listening(
        lab.spawn(lab.command("haproxy").arg("-db").arg("-f").arg(config)),
        addr,
    )
}

/// Runs nginx with this in its `http` block, and waits for it on `addr`.
pub fn nginx_http(lab: &Lab, addr: SocketAddr, body: &str) -> Process {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path nginx-temp;"));
    nginx(
        lab,
        addr,
        &format!(
            "events {{}} http {{ access_log off; {} {body} }}",
            folders.concat()
        ),
    )
}

/// Runs nginx with this in its `stream` block, and waits for it on `addr`.
pub fn nginx_stream(lab: &Lab, addr: SocketAddr, body: &str) -> Process {
    let module = "/usr/lib/nginx/modules/ngx_stream_module.so";
    if !Path::new(module).exists() {
        skip(&format!("needs {module}: install libnginx-mod-stream"));
    }
    nginx(
        lab,
        addr,
        &format!("load_module {module}; events {{}} stream {{ {body} }}"),
    )
}

fn nginx(lab: &Lab, addr: SocketAddr, blocks: &str) -> Process {
    let name = format!("nginx-{}", addr.port());
    let main =
        format!("daemon off; master_process off; user root; pid {name}.pid; error_log stderr;");
    let config = lab.write(&format!("{name}.conf"), format!("{main} {blocks}"));
    let mut command = lab.command("nginx");
    command
        .args(["-e", "stderr", "-p"])
        .arg(lab.path(""))
        .arg("-c")
        .arg(config);
    listening(lab.spawn(&mut command), addr)
}

/// Runs dnsmasq on `addr` as the authority for `.test`, with a TTL of a second and these options.
pub fn dnsmasq(lab: &Lab, addr: SocketAddr, options: &str) -> Process {
    let mut command = lab.command("dnsmasq");
    command
        .args([
            "--keep-in-foreground",
            "--conf-file=/dev/null",
            "--pid-file=",
            "--user=",
            "--group=",
        ])
        .args([
            "--log-facility=-",
            "--log-queries",
            "--no-resolv",
            "--no-hosts",
            "--bind-interfaces",
        ])
        .args(["--local=/test/", "--local-ttl=1"])
        .args([
            format!("--listen-address={}", addr.ip()),
            format!("--port={}", addr.port()),
        ])
        .args(options.split_whitespace());
    listening(lab.spawn(&mut command), addr)
}

/// What a [`dns_server`] does with a query.
#[derive(Clone)]
pub enum Reply {
    /// One record of the type asked for, with this data and a TTL of a second.
    Record(Vec<u8>),
    /// This RCODE, and no record.
    Code(u8),
    Truncated,
    Silence,
}

impl Reply {
    pub const SERVFAIL: Self = Self::Code(2);
    pub const NXDOMAIN: Self = Self::Code(3);
    pub const REFUSED: Self = Self::Code(5);

    pub fn address(ip: impl Into<IpAddr>) -> Self {
        Self::Record(match ip.into() {
            IpAddr::V4(ip) => ip.octets().into(),
            IpAddr::V6(ip) => ip.octets().into(),
        })
    }

    pub fn service(target: &str, port: u16) -> Self {
        let mut data = [0, 0, port].map(u16::to_be_bytes).concat();
        for label in target.split('.').chain([""]) {
            data.push(label.len() as u8);
            data.extend(label.bytes());
        }
        Self::Record(data)
    }
}

/// A DNS server over UDP, for what dnsmasq will not do. `reply` gets the name and the record type.
pub fn dns_server(
    addr: SocketAddr,
    reply: impl Fn(&str, u16) -> Reply + Send + 'static,
) -> UdpServer {
    const HEADER_BYTES: usize = 12;
    UdpServer::serve(addr, move |query| {
        let mut labels = Vec::new();
        let mut at = HEADER_BYTES;
        while query[at] != 0 {
            let end = at + 1 + usize::from(query[at]);
            labels.push(String::from_utf8_lossy(&query[at + 1..end]));
            at = end;
        }
        let record_type = [query[at + 1], query[at + 2]];
        let mut response = query[..at + 5].to_vec();
        // A response with recursion available, one question and no records.
        response[2..HEADER_BYTES].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0]);
        match reply(&labels.join("."), u16::from_be_bytes(record_type)) {
            Reply::Record(data) => {
                response[7] = 1;
                response.extend([0xc0, HEADER_BYTES as u8]);
                response.extend(record_type);
                response.extend([0, 1, 0, 0, 0, 1, 0, data.len() as u8]);
                response.extend(data);
            }
            Reply::Code(code) => response[3] |= code,
            Reply::Truncated => response[2] |= 0x02,
            Reply::Silence => return None,
        }
        Some(response)
    })
}

/// Points `resolv.conf` at a new address for the programs that the test starts from now on, and
/// returns that address.
pub fn own_resolver(lab: &Lab) -> SocketAddr {
    let server = crate::addr("127.0.0.53:53");
    lab.write(
        "resolv.conf",
        format!("nameserver {}\noptions timeout:1\n", server.ip()),
    );
    lab.mount("--bind resolv.conf /etc/resolv.conf");
    server
}

/// Writes `ca.pem`, and a certificate that it signed for these names as `cert.pem` and `key.pem`.
pub fn certificate(lab: &Lab, alternative_names: &str) {
    let new = "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:P-256";
    lab.run(
        "openssl",
        &format!("{new} -subj /CN=ca -keyout ca-key.pem -out ca.pem"),
    )
    .success();
    let extensions =
        format!("-addext subjectAltName={alternative_names} -addext basicConstraints=CA:FALSE");
    let files = "-CA ca.pem -CAkey ca-key.pem -keyout key.pem -out cert.pem";
    lab.run(
        "openssl",
        &format!("{new} -subj /CN=server {extensions} {files}"),
    )
    .success();
}

/// Runs Redis on `addr` with these options, storing nothing.
pub fn redis(lab: &Lab, addr: SocketAddr, options: &str) -> Process {
    let ip = addr.ip();
    let port = addr.port();
    let mut command = lab.command("redis-server");
    command
        .args([
            "--bind",
            &ip.to_string(),
            "--port",
            &port.to_string(),
            "--save",
            "",
        ])
        .args([
            "--dbfilename",
            &format!("{ip}-{port}.rdb"),
            "--repl-diskless-sync-delay",
            "0",
        ])
        .args(options.split_whitespace());
    listening(lab.spawn(&mut command), addr)
}

/// Runs PostgreSQL on `addr`, trusting every client. It refuses to run as root, so it runs as nobody.
pub fn postgres(lab: &Lab, addr: SocketAddr) -> Process {
    postgres_in(lab, "postgres", addr, "")
}

/// Runs PostgreSQL with the certificate `STEM.pem`. A test may run several.
pub fn postgres_with_tls(lab: &Lab, addr: SocketAddr, stem: &str) -> Process {
    lab.needs_root();
    let folder = format!("postgres-{}", addr.port());
    let both = lab.read(&format!("{stem}.pem")) + &lab.read(&format!("{stem}.key"));
    lab.write(&format!("{folder}/tls"), both);
    lab.run("chmod", &format!("600 {folder}/tls")).success();
    let options = "-c ssl=on -c ssl_cert_file=../tls -c ssl_key_file=../tls";
    postgres_in(lab, &folder, addr, options)
}

fn postgres_in(lab: &Lab, folder: &str, addr: SocketAddr, own_options: &str) -> Process {
    let hba = lab.write(&format!("{folder}/hba"), "host all all all trust");
    lab.run("chown", &format!("-R nobody {folder}")).success();
    lab.run("chmod", "a+x .").success();
    let start = |program, arguments: &str| {
        let mut command = lab.command("setpriv");
        command.args([
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "--pdeathsig=KILL",
        ]);
        lab.spawn(
            command
                .arg(postgres_program(program))
                .args(arguments.split_whitespace()),
        )
    };
    let mut initdb = start("initdb", &format!("-D {folder}/data -U postgres --no-sync"));
    initdb.finish_within(3 * TIMEOUT).success();
    let (ip, port) = (addr.ip(), addr.port());
    let options = format!(
        "-c hba_file={} -c unix_socket_directories= -c shared_memory_type=mmap -c dynamic_shared_memory_type=mmap",
        hba.display()
    );
    let server = start(
        "postgres",
        &format!("-D {folder}/data -h {ip} -p {port} {options} {own_options}"),
    );
    server.expect_log(&["ready to accept connections"]);
    server
}

/// Finds one of PostgreSQL's programs, which Debian keeps off `PATH`.
pub fn postgres_program(name: &str) -> PathBuf {
    let versions = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let paths = versions.map(|version| version.path().join("bin").join(name));
    let newest = paths.filter(|path| path.is_file()).max();
    newest.unwrap_or_else(|| find_program(name.as_ref()))
}

/// Runs MariaDB on `addr`, after the statements of `sql`.
pub fn mariadb(lab: &Lab, addr: SocketAddr, sql: &str) -> Process {
    let (ip, port) = (addr.ip(), addr.port());
    let folder = lab.path(&format!("mariadb-{ip}-{port}"));
    let options = format!(
        "--no-defaults --datadir={} --skip-innodb --default-storage-engine=Aria --aria-sync-log-dir=never",
        folder.display()
    );
    let mut install = lab.command("mariadb-install-db");
    install.args(options.split(' '));
    install.args(["--force", "--skip-test-db", "--skip-name-resolve"]);
    lab.spawn(&mut install).finish_within(3 * TIMEOUT).success();
    let init = lab.write(
        &format!("mariadb-{ip}-{port}.sql"),
        sql.replace("; ", ";\n") + "\n",
    );
    let mut command = lab.command("mariadbd");
    command
        .args(options.split(' '))
        .args(["--user=root", "--socket=socket"]);
    command.args([format!("--bind-address={ip}"), format!("--port={port}")]);
    let server = lab.spawn(command.arg(format!("--init-file={}", init.display())));
    server.expect_log(&["ready for connections"]);
    server
}

/// Runs OpenSSH on `addr`. It admits root with the key `ssh-key`, and `known_hosts` has its own.
pub fn sshd(lab: &Lab, addr: SocketAddr) -> Process {
    lab.needs_root();
    let mut keygen = lab.command("ssh-keygen");
    keygen.args(["-t", "ed25519", "-N", "", "-f", "ssh-key"]);
    lab.spawn(&mut keygen).finish().success();
    lab.write("known_hosts", format!("* {}", lab.read("ssh-key.pub")));
    // It needs a folder under /run, and an account that is not locked.
    lab.mount("-t tmpfs -o mode=755 none /run");
    lab.run("mkdir", "-m 755 /run/sshd").success();
    lab.write("shadow", "root:*:::::::\n");
    lab.mount("--bind shadow /etc/shadow");
    let key = lab.path("ssh-key");
    let config = format!(
        "ListenAddress {addr}\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none",
        key = key.display()
    );
    let mut command = lab.command("sshd");
    command
        .args(["-D", "-e", "-f"])
        .arg(lab.write("sshd_config", config));
    listening(lab.spawn(&mut command), addr)
}

/// Runs rsyslog on the Unix socket `log.sock` and on `addr`. It writes each message to `syslog.txt`
/// as `FACILITY.SEVERITY PROGRAM TEXT`.
pub fn rsyslog(lab: &Lab, addr: SocketAddr) -> Process {
    let (socket, file) = (lab.path("log.sock"), lab.path("syslog.txt"));
    let (ip, port) = (addr.ip(), addr.port());
    let config = format!(
        r#"module(load="imudp") input(type="imudp" address="{ip}" port="{port}")
        module(load="imuxsock" SysSock.Use="off") input(type="imuxsock" socket={socket:?})
        template(name="line" type="string" string="%syslogfacility-text%.%syslogseverity-text% %programname% %msg%\n")
        action(type="omfile" file={file:?} template="line")"#
    );
    let mut command = lab.command("rsyslogd");
    command.args(["-n", "-iNONE", "-f"]);
    let _ = fs::remove_file(&socket);
    let server = lab.spawn(command.arg(lab.write("rsyslog.conf", config)));
    eventually("rsyslog listens", || socket.exists());
    server
}

/// Runs a stand-in for a mail server, which gives this greeting and accepts the hellos in `verbs`.
pub fn mail_server(addr: SocketAddr, greeting: &'static str, verbs: &'static [&str]) -> Server {
    Server::serve(addr, move |stream| {
        let mut lines = BufReader::new(stream.io()).lines();
        let mut reply = greeting;
        loop {
            stream.io().write_all(format!("{reply}\r\n").as_bytes())?;
            reply = match lines.next().transpose()? {
                Some(line) if verbs.iter().any(|verb| line.starts_with(verb)) => {
                    "250-mail.test\r\n250 8BITMIME"
                }
                Some(line) if line != "QUIT" => "502 not here",
                _ => return Ok(()),
            };
        }
    })
}

pub(crate) const CHROMIUM_OPTIONS: [&str; 11] = [
    "--headless",
    "--disable-gpu",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--user-data-dir=chromium",
    "--window-size=1280,900",
    "--enable-logging=stderr",
    // A test is root in its namespaces, and Chromium's sandbox does not start as root.
    "--no-sandbox",
];

/// Loads a page in headless Chromium, and returns its document once its scripts have run.
/// It leaves a picture in the folder `LAB_SCREENSHOTS`, if that is set.
pub fn chromium(lab: &Lab, url: &str, picture: &str) -> String {
    chromium_with(lab, &[], url, picture)
}

pub fn chromium_with(lab: &Lab, options: &[&str], url: &str, picture: &str) -> String {
    // With no route out of the namespace, the browser can load nothing from elsewhere.
    lab.host();
    let mut command = lab.command("chromium");
    command
        .args(CHROMIUM_OPTIONS)
        .args(["--virtual-time-budget=4000", "--dump-dom"])
        .args(options);
    if let Some(folder) = std::env::var_os("LAB_SCREENSHOTS") {
        fs::create_dir_all(&folder).unwrap();
        command.arg(format!("--screenshot={}/{picture}.png", folder.display()));
    }
    let outcome = lab
        .spawn(command.arg(url))
        .finish_within(crate::TIMEOUT * 4);
    assert!(!outcome.stderr.contains("Uncaught"), "a script failed");
    outcome.success()
}

fn listening(mut process: Process, addr: SocketAddr) -> Process {
    eventually(&format!("{addr} accepts"), || {
        assert!(process.is_running(), "the server for {addr} ended at start");
        Conn::try_open(None, addr).is_ok()
    });
    process
}
