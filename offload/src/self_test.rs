//! Has the programs carry one connection on the loopback device.
//!
//! They work out sequence numbers from the kernel's byte counts, whose details no interface
//! promises. A kernel that counts differently must be found before it gets a client's flow.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};

use crate::entry::{Entry, Offer, State, now};
use crate::error::{Error, Refusal};
use crate::layout::Endpoints;
use crate::socket;
use crate::table::Table;

const TIMEOUT: Duration = Duration::from_secs(3);
const HEADER: &[u8] = b"header";
const MESSAGE: &[u8] = b"message";
/// The programs switch within two round trips.
const ROUND_TRIPS: u64 = 5;

/// A peer's socket, and ours to it.
struct Leg {
    peer: TcpStream,
    ours: TcpStream,
}

/// Runs the test. The programs must be attached to the loopback device.
pub fn self_test(table: &Arc<Table>) -> Result<(), Error> {
    let result = carry_one(table);
    table.free_ended_since(Duration::ZERO);
    result
}

fn carry_one(table: &Arc<Table>) -> Result<(), Error> {
    let (peer, ours) = connect()?;
    let client = Leg { peer, ours };
    let (ours, peer) = connect()?;
    let backend = Leg { peer, ours };
    (&backend.ours).write_all(HEADER)?;
    expect(&backend.peer, HEADER)?;

    let offer = Offer {
        sockets: [client.ours.as_fd(), backend.ours.as_fd()],
        endpoints: [client.endpoints()?, backend.endpoints()?],
        owner: 0,
        note: &[],
    };
    let entry = match Entry::offer_tcp(table, &offer, HEADER.len() as i32, Duration::MAX) {
        // The maps are full of an earlier process's flows, so this kernel has passed before.
        Err(Refusal::Full) if table.has_flows() => return Ok(()),
        result => result.map_err(io::Error::other)?,
    };
    let began = now();
    for _ in 0..ROUND_TRIPS {
        client.send_to(&backend)?;
        backend.send_to(&client)?;
    }
    check(entry.state() == State::Carried, "the flow was not taken")?;
    offer.sockets.into_iter().for_each(socket::silence);

    for (from, to) in [(&client, &backend), (&backend, &client)] {
        from.peer.shutdown(Shutdown::Write)?;
        check((&to.peer).read(&mut [0])? == 0, "a FIN was not passed on")?;
    }
    let deadline = Instant::now() + TIMEOUT;
    while entry.state() != State::Closed {
        check(Instant::now() < deadline, "the close was not seen")?;
        thread::sleep(Duration::from_millis(1));
    }
    let is_counted = |side| entry.peer(side).bytes == ROUND_TRIPS * MESSAGE.len() as u64;
    check(is_counted(0) && is_counted(1), "bytes were miscounted")?;
    let is_timely = (began..=now()).contains(&entry.last_active());
    Ok(check(is_timely, "the kernel's clock is not ours")?)
}

impl Leg {
    fn endpoints(&self) -> io::Result<Endpoints> {
        Ok(Endpoints {
            local: self.ours.local_addr()?,
            remote: self.ours.peer_addr()?,
        })
    }

    /// Sends a message from this leg's peer to the other's, and relays it unless the programs do.
    fn send_to(&self, other: &Self) -> io::Result<()> {
        (&self.peer).write_all(MESSAGE)?;
        let mut sockets = [&self.ours, &other.peer].map(|it| PollFd::new(it, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut sockets, TIMEOUT.try_into().ok().as_ref()))?;
        if !sockets[0].revents().is_empty() {
            expect(&self.ours, MESSAGE)?;
            (&other.ours).write_all(MESSAGE)?;
        }
        expect(&other.peer, MESSAGE)
    }
}

/// Returns the dialling and the accepting end of a new connection.
fn connect() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let dialled = TcpStream::connect_timeout(&listener.local_addr()?, TIMEOUT)?;
    let (accepted, from) = listener.accept()?;
    check(from == dialled.local_addr()?, "a stranger has connected")?;
    for stream in [&dialled, &accepted] {
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TIMEOUT))?;
    }
    Ok((dialled, accepted))
}

fn expect(mut stream: &TcpStream, expected: &[u8]) -> io::Result<()> {
    let mut bytes = vec![0; expected.len()];
    let has_read = stream.read_exact(&mut bytes).is_ok();
    check(has_read && bytes == expected, "bytes were lost")
}

fn check(holds: bool, otherwise: &'static str) -> io::Result<()> {
    if holds {
        Ok(())
    } else {
        Err(io::Error::other(otherwise))
    }
}
