//! Sends systemd the notifications of `sd_notify`. The `sd-notify` crate cannot reach an abstract
//! socket.

use std::convert::Infallible;
use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tracing::warn;

use crate::lifecycle::Lifecycle;

/// The variable in which systemd names the process that must ping its watchdog. A successor has
/// another pid, so it must not inherit the variable.
pub(super) const WATCHDOG_PID: &str = "WATCHDOG_PID";

pub(crate) fn ready() {
    send("READY=1");
}

pub(super) fn reloading() {
    let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    send(&format!("RELOADING=1\nMONOTONIC_USEC={}", now.as_micros()));
}

pub(super) fn stopping() {
    send("STOPPING=1");
}

/// Tells systemd that the successor is the unit's main process, and is ready. We send `READY=1` for
/// it, because systemd accepts notifications only from the main process.
pub(super) fn succeeded_by(pid: u32) {
    send(&format!("MAINPID={pid}\nREADY=1"));
}

/// Feeds systemd's watchdog. It stops while a worker is stalled, so that systemd restarts the
/// process.
pub(super) async fn feed_watchdog(lifecycle: &Lifecycle) -> ! {
    let number = |name| env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number(WATCHDOG_PID).is_none_or(|pid| pid == u64::from(std::process::id()));
    let Some(micros) = number("WATCHDOG_USEC").filter(|&micros| micros > 0 && is_ours) else {
        match std::future::pending::<Infallible>().await {}
    };
    loop {
        if lifecycle.now().is_live() {
            send("WATCHDOG=1");
        }
        tokio::time::sleep(Duration::from_micros(micros) / 3).await;
    }
}

fn send(state: &str) {
    let Some(name) = env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return;
    };
    let sent = || {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name)?,
            None => SocketAddr::from_pathname(&name)?,
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(1)))?;
        socket.send_to_addr(format!("{state}\n").as_bytes(), &address)
    };
    if let Err(error) = sent() {
        warn!(state, "cannot notify systemd: {error}");
    }
}
