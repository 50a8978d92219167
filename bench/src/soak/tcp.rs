//! Both ends of a TCP connection, and the verdict on it.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;

use super::channel::Channel;
use super::injector::Fault;
use super::mode::Mode;
use super::network;
use super::state::{Flag, Loss, SoakState, TICK, lock};
use crate::payload::{CHUNK, Cursor, fill_datagram, verify_datagram};
use crate::report::format::Delivered;

/// A client opens with its connection's id, and enough of the pattern to vouch for that.
const GREETING_LEN: usize = 24;

/// How long a connection of direct return may take to notice that it has moved. A stall delays that.
const MOVE_NOTICED_WITHIN: Duration = Duration::from_secs(5);

/// The parts that wait for a backend to play them, by connection id.
#[derive(Default)]
pub(super) struct ScriptTable(Mutex<HashMap<u64, PendingScript>>);

struct PendingScript {
    script: Script,
    /// The address that the backend must see, in the modes that keep it.
    source: Option<IpAddr>,
    /// Tells the backend that nothing more will reach it.
    abandoned: Arc<Flag>,
    report: mpsc::Sender<Ending>,
}

pub(super) fn run_client(state: &SoakState, index: u16, mut rng: Rng) {
    while state.traffic_on.get() && !state.has_failed() {
        let mode = state.modes[rng.usize(..state.modes.len())];
        match state.enter(mode, &mut rng) {
            Ok(listener) => run_connection(state, mode, listener, index, &mut rng),
            Err(error) => state.fail(format!("{error:#}")),
        }
        thread::sleep(Duration::from_millis(rng.u64(..100)));
    }
}

fn run_connection(state: &SoakState, mode: Mode, listener: SocketAddr, index: u16, rng: &mut Rng) {
    let (id, began) = (rng.u64(..), Instant::now());
    let (ours, theirs) = Script::pair(index, rng);
    let (sender, report) = mpsc::channel();
    let abandoned = Arc::<Flag>::default();
    let pending = PendingScript {
        script: theirs,
        source: mode.is_routed().then_some(network::CLIENT.into()),
        abandoned: abandoned.clone(),
        report: sender,
    };
    lock(&state.scripts.0).insert(id, pending);
    let client = run_client_script(state, mode, listener, id, ours);
    lock(&state.scripts.0).remove(&id);

    let (backend, verdict);
    if mode == Mode::DirectReturn {
        let since = began + began.elapsed().saturating_sub(MOVE_NOTICED_WITHIN);
        let explanation = || state.explained_by(Loss::DirectFlow, since..Instant::now());
        backend = await_direct_backend(&client, &report, &abandoned, explanation);
        verdict = match (&client, &backend) {
            // The new backend sends no reset if an earlier connection has left it these ports in TIME_WAIT.
            (Ending::Hung(_), _) | (_, Ending::Hung(_)) => {
                let hung_since = began + began.elapsed().saturating_sub(state.timeout);
                judge_direct(&client, &backend, || {
                    state.explained_by(Loss::DirectFlow, began..hung_since)
                })
            }
            _ => judge_direct(&client, &backend, explanation),
        };
    } else {
        backend = report.recv().unwrap_or(Ending::Unreached);
        verdict = judge(&client, &backend, || {
            state.explained_by(Loss::NewConnection, began..Instant::now())
        });
    }
    match verdict {
        Verdict::Whole => {
            let bytes = (ours.send.len + ours.receive.len) as u64;
            state.count(mode, Delivered { connections: 1, bytes, datagrams: 0 });
        }
        Verdict::Explained(fault) => {
            *state.tally().connections_cut.entry(fault.to_string()).or_default() += 1;
        }
        Verdict::Failed => state.fail(format!(
            "TCP connection {id:016x} to {listener} ({mode}), {:.3} s old: the client {client}; the backend {backend}",
            began.elapsed().as_secs_f64()
        )),
    }
}

fn run_client_script(
    state: &SoakState,
    mode: Mode,
    listener: SocketAddr,
    id: u64,
    script: Script,
) -> Ending {
    let stream = match TcpStream::connect_timeout(&listener, state.timeout) {
        Ok(stream) => stream,
        // The reset of a connection that was accepted can overtake the news of that.
        Err(error) if error.kind() == ErrorKind::ConnectionReset => return Ending::Cut(error),
        // In direct return a dead backend answers the client itself.
        Err(error)
            if error.kind() == ErrorKind::ConnectionRefused && mode == Mode::DirectReturn =>
        {
            return Ending::Cut(error);
        }
        Err(error) => return Ending::Wrong(format!("cannot connect: {error}")),
    };
    match greet(state, mode, &stream, id) {
        Ok(channel) => script.run(state, channel, || None),
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Ending::Wrong("hung in the TLS handshake".into())
        }
        Err(error) => error.into(),
    }
}

/// The backend of a connection that has moved hears nothing more, not even a reset, so it is told.
fn await_direct_backend(
    client: &Ending,
    report: &mpsc::Receiver<Ending>,
    abandoned: &Flag,
    explanation: impl Fn() -> Option<Fault>,
) -> Ending {
    loop {
        match report.recv_timeout(Duration::from_secs(1)) {
            Ok(ending) => return ending,
            Err(mpsc::RecvTimeoutError::Disconnected) => return Ending::Unreached,
            Err(mpsc::RecvTimeoutError::Timeout) => {
                abandoned.set(
                    matches!(client, Ending::Cut(_) | Ending::Hung(_) | Ending::Wrong(_))
                        || explanation().is_some(),
                );
            }
        }
    }
}

/// Plays the backend's part of whichever connection this is.
pub(super) fn serve(state: &SoakState, mut stream: &TcpStream, source: SocketAddr, dead: &Flag) {
    let mut greeting = [0; GREETING_LEN];
    _ = stream.set_read_timeout(Some(state.timeout));
    // Without a greeting it is a probe, or a connection whose client will speak for it.
    if stream.read_exact(&mut greeting).is_ok() {
        match verify_datagram(&greeting, 0) {
            None => state.fail("a backend got corrupt bytes at the start of a connection".into()),
            Some(id) => {
                let waiting = lock(&state.scripts.0).remove(&id);
                if let Some(pending) = waiting {
                    let interruption = || {
                        if pending.source.is_some_and(|client| client != source.ip()) {
                            Some(Ending::Wrong(format!(
                                "saw {source}, which is not the client"
                            )))
                        } else if dead.get() {
                            Some(Ending::Reset(Fault::BackendDeath))
                        } else {
                            pending.abandoned.get().then_some(Ending::Abandoned)
                        }
                    };
                    _ = pending.report.send(pending.script.run(
                        state,
                        Channel::plain(stream),
                        interruption,
                    ));
                    return;
                }
            }
        }
    }
    reset_on_close(stream);
}

fn greet<'a>(
    state: &SoakState,
    mode: Mode,
    stream: &'a TcpStream,
    id: u64,
) -> io::Result<Channel<'a>> {
    let mut channel = match mode {
        Mode::Tls => Channel::secure(stream, state.timeout)?,
        _ => Channel::plain(stream),
    };
    let mut greeting = [0; GREETING_LEN];
    fill_datagram(&mut greeting, 0, id);
    channel.write_all(&greeting)?;
    Ok(channel)
}

fn reset_on_close(stream: &TcpStream) {
    _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

#[derive(Debug, Eq, PartialEq)]
enum Verdict {
    Whole,
    Explained(Fault),
    Failed,
}

fn judge(client: &Ending, backend: &Ending, explanation: impl Fn() -> Option<Fault>) -> Verdict {
    match (client, backend) {
        (Ending::Whole, Ending::Whole) => Verdict::Whole,
        (Ending::Wrong(_) | Ending::Hung(_), _) | (_, Ending::Wrong(_) | Ending::Hung(_)) => {
            Verdict::Failed
        }
        (Ending::Reset(fault), _) | (_, Ending::Reset(fault)) => Verdict::Explained(*fault),
        (Ending::Cut(_), Ending::Unreached) => {
            explanation().map_or(Verdict::Failed, Verdict::Explained)
        }
        _ => Verdict::Failed,
    }
}

/// A change of backends may also cut an established connection, but never change its bytes.
fn judge_direct(
    client: &Ending,
    backend: &Ending,
    explanation: impl Fn() -> Option<Fault>,
) -> Verdict {
    match (client, backend) {
        (Ending::Wrong(_), _) | (_, Ending::Wrong(_)) => Verdict::Failed,
        _ => match judge(client, backend, &explanation) {
            Verdict::Failed => explanation().map_or(Verdict::Failed, Verdict::Explained),
            verdict => verdict,
        },
    }
}

/// How one end saw the connection end.
enum Ending {
    /// Every byte and a FIN, both ways.
    Whole,
    /// This end reset it, as a fault demanded.
    Reset(Fault),
    Cut(io::Error),
    Unreached,
    /// The backend stopped waiting for a client of direct return that had gone.
    Abandoned,
    /// It made no progress for the whole timeout.
    Hung(String),
    /// What nothing can excuse.
    Wrong(String),
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole => f.write_str("got every byte"),
            Self::Reset(fault) => write!(f, "reset it for {fault}"),
            Self::Cut(error) => write!(f, "was cut off: {error}"),
            Self::Unreached => f.write_str("never saw it"),
            Self::Abandoned => f.write_str("heard no more of it"),
            Self::Hung(what) | Self::Wrong(what) => f.write_str(what),
        }
    }
}

/// What one end sends and expects, and which faults it joins in.
#[derive(Clone, Copy)]
struct Script {
    send: Flow,
    receive: Flow,
    /// While there are resets, it makes one once it has moved this many bytes.
    resets_after: Option<usize>,
}

/// One direction.
#[derive(Clone, Copy)]
struct Flow {
    key: u64,
    len: usize,
    piece_len: usize,
    pause: Duration,
    /// Whether its reader joins in stalls.
    stalls: bool,
}

impl Script {
    /// An eighth of the clients move bulk, a quarter trickle for seconds, and the rest are brief.
    fn pair(client: u16, rng: &mut Rng) -> (Self, Self) {
        let (max_piece_len, max_pieces, max_pause_ms) = match client % 8 {
            0 => (CHUNK, 128, 100),
            1 | 2 => (2000, 100, 300),
            _ => (1 << rng.u8(4..=17), 3, 2),
        };
        let mut flow = || {
            let piece_len = rng.usize(1..=max_piece_len);
            Flow {
                key: rng.u64(..),
                len: piece_len * rng.usize(..=max_pieces),
                piece_len,
                pause: Duration::from_millis(rng.u64(max_pause_ms / 2..=max_pause_ms)),
                stalls: rng.bool(),
            }
        };
        let (up, down) = (flow(), flow());
        let mut script = |send, receive| Self {
            send,
            receive,
            resets_after: (rng.u8(..4) == 0).then(|| rng.usize(..=up.len + down.len) / 2),
        };
        (script(up, down), script(down, up))
    }

    /// Plays to the end, unless `interruption` gives another one first.
    fn run(
        self,
        state: &SoakState,
        channel: Channel<'_>,
        interruption: impl Fn() -> Option<Ending>,
    ) -> Ending {
        let mut end = End {
            script: self,
            channel,
            sent: 0,
            received: 0,
            has_sent_fin: false,
            has_got_fin: false,
            next_send: Instant::now(),
        };
        let Err(ending) = end.run(state, interruption) else {
            return Ending::Whole;
        };
        reset_on_close(end.channel.socket);
        ending
    }
}

impl From<io::Error> for Ending {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData => Self::Wrong(format!("got corrupt bytes in TLS: {error}")),
            _ => Self::Cut(error),
        }
    }
}

struct End<'a> {
    script: Script,
    channel: Channel<'a>,
    sent: usize,
    received: usize,
    has_sent_fin: bool,
    has_got_fin: bool,
    next_send: Instant,
}

impl End<'_> {
    fn run(
        &mut self,
        state: &SoakState,
        interruption: impl Fn() -> Option<Ending>,
    ) -> Result<(), Ending> {
        self.channel.socket.set_nonblocking(true)?;
        self.channel.socket.set_nodelay(true)?;
        // Fixed, so that a stall soon reaches Ringway.
        SockRef::from(self.channel.socket).set_recv_buffer_size(128 << 10)?;
        let mut buffer = vec![0; (self.script.receive.len + 1).min(CHUNK)];
        let mut last_progress = Instant::now();
        while !(self.has_sent_fin && self.has_got_fin) || self.channel.has_output() {
            let moved = self.sent + self.received;
            if let Some(ending) = interruption() {
                return Err(ending);
            }
            if state.resetting.get() && self.script.resets_after.is_some_and(|after| moved >= after)
            {
                return Err(Ending::Reset(Fault::Resets));
            }
            let stalling = state.stalling.get();
            if !state.traffic_on.get() || (stalling && self.script.send.stalls) {
                self.next_send = Instant::now();
            }
            let may_read = !(stalling && self.script.receive.stalls);
            let ready = self.wait(may_read);
            if ready.contains(PollFlags::IN) {
                self.read(&mut buffer)?;
            }
            if ready.contains(PollFlags::OUT) {
                self.write()?;
            }
            if stalling || self.sent + self.received > moved {
                last_progress = Instant::now();
            } else if last_progress.elapsed() > state.timeout {
                return Err(Ending::Hung(format!(
                    "hung, having sent {} bytes of {} and got {} of {}",
                    self.sent, self.script.send.len, self.received, self.script.receive.len
                )));
            }
        }
        Ok(())
    }

    /// Waits a tick at most, and says what is worth trying.
    fn wait(&self, may_read: bool) -> PollFlags {
        let until_send = self.next_send.saturating_duration_since(Instant::now());
        let mut wanted = PollFlags::empty();
        wanted.set(PollFlags::IN, may_read && !self.has_got_fin);
        let may_send = until_send.is_zero() && !self.has_sent_fin;
        wanted.set(PollFlags::OUT, may_send || self.channel.has_output());
        if wanted.contains(PollFlags::IN) && self.channel.has_input() {
            return PollFlags::IN;
        }
        let timeout = if until_send.is_zero() {
            TICK
        } else {
            until_send.min(TICK)
        };
        if wanted.is_empty() {
            thread::sleep(timeout);
            return wanted;
        }
        let mut socket = [PollFd::new(self.channel.socket, wanted)];
        _ = poll(&mut socket, Timespec::try_from(timeout).ok().as_ref());
        // A socket with an error counts as ready for both.
        socket[0].revents() & wanted
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<(), Ending> {
        let (
            Flow {
                key, len: total, ..
            },
            at,
        ) = (self.script.receive, self.received);
        let len = match self.channel.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            result => result?,
        };
        self.received += len;
        self.has_got_fin = len == 0;
        let wrong = if !cursor(key, at).verify(&buffer[..len]) {
            format!("got corrupt bytes between {at} and {} of {total}", at + len)
        } else if self.received > total {
            format!("got more than the {total} bytes that were sent")
        } else if self.has_got_fin && at < total {
            format!("lost bytes: a FIN came after {at} of {total}")
        } else {
            return Ok(());
        };
        Err(Ending::Wrong(wrong))
    }

    fn write(&mut self) -> io::Result<()> {
        if self.channel.has_output() {
            return self.channel.flush();
        }
        let flow = self.script.send;
        if self.sent < flow.len {
            let rest_of_piece = flow.piece_len - self.sent % flow.piece_len;
            self.sent += match self
                .channel
                .write(cursor(flow.key, self.sent).peek(rest_of_piece))
            {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
                result => result?,
            };
        }
        if self.sent == flow.len {
            self.has_sent_fin = true;
            return self.channel.finish();
        }
        if self.sent.is_multiple_of(flow.piece_len) {
            self.next_send = Instant::now() + flow.pause;
        }
        Ok(())
    }
}

fn cursor(key: u64, offset: usize) -> Cursor {
    let mut cursor = Cursor::new(key);
    cursor.advance(offset);
    cursor
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_needs_a_fault_that_touched_it() {
        let cut = || Ending::Cut(ErrorKind::ConnectionReset.into());
        let (shortage, calm) = (|| Some(Fault::Descriptors), || None);
        let killed = Ending::Reset(Fault::BackendDeath);
        assert_eq!(
            judge(&cut(), &killed, calm),
            Verdict::Explained(Fault::BackendDeath)
        );
        assert_eq!(
            judge(&cut(), &Ending::Unreached, shortage),
            Verdict::Explained(Fault::Descriptors)
        );
        assert_eq!(judge(&cut(), &Ending::Unreached, calm), Verdict::Failed);
        assert_eq!(judge(&cut(), &cut(), shortage), Verdict::Failed);
        assert_eq!(judge(&Ending::Whole, &cut(), shortage), Verdict::Failed);
        assert_eq!(
            judge(&Ending::Wrong(String::new()), &killed, shortage),
            Verdict::Failed
        );
    }

    #[test]
    fn in_direct_return_a_change_of_backends_excuses_a_cut_and_no_wrong_byte() {
        let cut = Ending::Cut(ErrorKind::ConnectionReset.into());
        let (change, calm) = (|| Some(Fault::Reload), || None);
        for client in [&cut, &Ending::Whole] {
            assert_eq!(
                judge_direct(client, &Ending::Abandoned, change),
                Verdict::Explained(Fault::Reload)
            );
            assert_eq!(
                judge_direct(client, &Ending::Abandoned, calm),
                Verdict::Failed
            );
        }
        assert_eq!(
            judge_direct(&cut, &Ending::Wrong(String::new()), change),
            Verdict::Failed
        );
    }
}
