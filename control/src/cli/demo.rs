//! `ringway demo`: runs the load balancer between built-in clients and backends, on loopback.

use std::io::{self, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use ringway_config::keys::Table;
use ringway_config::load::{Document, Overrides, Sources};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{Instant, sleep, timeout};

use crate::error::CommandError;
use crate::task;

const ANY_PORT: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 0);
/// The flaky backend works for this long, then fails for as long.
const HALF_CYCLE: Duration = Duration::from_secs(6);
const TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) fn run(settings: Table) -> Result<(), CommandError> {
    let failed =
        |error| CommandError::Runtime(format!("cannot set up the demo on loopback: {error}"));
    let runtime = task::runtime_thread("demo").map_err(failed)?;
    let (config, web, echo) = runtime.block_on(set_up()).map_err(failed)?;
    let overrides = Overrides {
        settings,
        ..Overrides::default()
    };
    let sources = Sources {
        overrides,
        document: Document::BuiltIn(config),
    };
    crate::run::run(sources, false, |pages| {
        runtime.spawn(browse(web));
        runtime.spawn(ping(echo));
        let page = pages
            .first()
            .map_or("off".to_owned(), |page| format!("http://{page}/"));
        let _ = writeln!(
            io::stdout(),
            "\nRingway is balancing light traffic over built-in backends.\n\n  \
             Status page   {page}\n  \
             Try TCP       curl http://{web}/\n  \
             Try UDP       echo hello | nc -u -w1 {} {}\n  \
             Look inside   ringway status, ringway connections, ringway drain web web-1\n\n\
             Backend web-3 fails and comes back every {:?}. Ctrl-C stops the demo.\n",
            echo.ip(),
            echo.port(),
            2 * HALF_CYCLE,
        );
    })
}

/// Starts the backends. Returns a configuration for them, and its TCP and UDP addresses.
async fn set_up() -> io::Result<(String, SocketAddr, SocketAddr)> {
    let mut webs = String::new();
    for (name, weight, is_flaky) in [("web-1", 2, false), ("web-2", 1, false), ("web-3", 1, true)] {
        let listener = TcpListener::bind(ANY_PORT).await?;
        webs += &format!(
            "{{ name = '{name}', address = '{}', weight = {weight} }},",
            listener.local_addr()?
        );
        tokio::spawn(serve_web(listener, name, is_flaky));
    }
    let mut echoes = String::new();
    for name in ["echo-1", "echo-2"] {
        let socket = UdpSocket::bind(ANY_PORT).await?;
        echoes += &format!(
            "{{ name = '{name}', address = '{}' }},",
            socket.local_addr()?
        );
        tokio::spawn(serve_echo(socket));
    }
    let web = TcpListener::bind(ANY_PORT).await?.local_addr()?;
    let echo = UdpSocket::bind(ANY_PORT).await?.local_addr()?;
    // The demo needs its status page, so it takes any free port if the usual one is in use.
    let usual_is_free = TcpListener::bind((Ipv4Addr::LOCALHOST, 7249)).await.is_ok();
    let page = if usual_is_free {
        ""
    } else {
        "metrics_bind_address = '127.0.0.1:0'"
    };
    let config = format!(
        "{page}
        drain_timeout = '2s'
        listener.web = {{ listen = 'tcp://{web}', pool = 'web' }}
        listener.echo = {{ listen = 'udp://{echo}', pool = 'echo', udp_idle_timeout = '5s' }}
        [pool.web]
        backends = [{webs}]
        health = {{ kind = 'http', path = '/healthz', interval = '500ms', fall = 2 }}
        [pool.echo]
        backends = [{echoes}]
        balance = 'maglev'
        health = {{ kind = 'udp', steps = [{{ send = 'ping', expect = 'ping' }}] }}"
    );
    Ok((config, web, echo))
}

async fn serve_web(listener: TcpListener, name: &'static str, is_flaky: bool) {
    let started = Instant::now();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(TIMEOUT).await;
            continue;
        };
        let is_failing = is_flaky && started.elapsed().as_secs() / HALF_CYCLE.as_secs() % 2 == 1;
        tokio::spawn(timeout(TIMEOUT, answer(stream, name, is_failing)));
    }
}

async fn answer(mut stream: TcpStream, name: &str, is_failing: bool) -> io::Result<()> {
    let mut request = [0; 4096];
    let length = stream.read(&mut request).await?;
    let (status, body) = match request[..length].split(|&byte| byte == b' ').nth(1) {
        Some(b"/healthz") if is_failing => ("503 Service Unavailable", "resting\n".to_owned()),
        Some(b"/picture") => ("200 OK", ".".repeat(24_000)),
        _ => ("200 OK", format!("Hello from {name}\n")),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all((head + &body).as_bytes()).await
}

async fn serve_echo(socket: UdpSocket) {
    let mut datagram = vec![0; 65_536];
    while let Ok((length, client)) = socket.recv_from(&mut datagram).await {
        let _ = socket.send_to(&datagram[..length], client).await;
    }
}

/// Generates the TCP traffic.
async fn browse(web: SocketAddr) {
    let started = Instant::now();
    loop {
        tokio::spawn(timeout(TIMEOUT, async move {
            let mut stream = TcpStream::connect(web).await?;
            // The pause keeps some connections open whenever the user looks.
            sleep(Duration::from_millis(400)).await;
            stream.write_all(b"GET /picture HTTP/1.0\r\n\r\n").await?;
            tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
        }));
        // The rate follows a slow sine wave, which gives the charts something to draw.
        let per_second = 22.0 + 12.0 * (started.elapsed().as_secs_f64() / 4.0).sin();
        sleep(Duration::from_secs_f64(1.0 / per_second)).await;
    }
}

/// Generates the UDP traffic, with a new flow for every ten datagrams.
async fn ping(echo: SocketAddr) -> io::Result<()> {
    loop {
        let socket = UdpSocket::bind(ANY_PORT).await?;
        for _ in 0..10 {
            socket.send_to(&[0; 512], echo).await?;
            let _ = timeout(TIMEOUT, socket.recv(&mut [0; 512])).await;
            sleep(Duration::from_millis(40)).await;
        }
    }
}
