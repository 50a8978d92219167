//! Runs both ends of a TCP connection, and judges the result.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use socket2::SockRef;

use super::channel::Channel;
use super::fault::{Fault, Loss};
use super::flag::Flag;
use super::mode::Mode;
use super::network;
use super::script::{Ending, PendingScript, Script};
use super::state::{SoakState, TICK};
use crate::payload::{CHUNK, Cursor, fill_datagram, verify_datagram};
use crate::report::format::Delivered;
use crate::sys::reset_on_close;

/// The length of a client's first message: its connection's id, and enough of the pattern to verify
/// that.
const GREETING_LEN: usize = 24;

/// How long a direct-return connection may take to notice that it has moved. A stall delays that.
const MOVE_NOTICED_WITHIN: Duration = Duration::from_secs(5);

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
    let id = rng.u64(..);
    let began = Instant::now();
    let (ours, theirs) = Script::pair(index, rng);
    let (sender, report) = mpsc::channel();
    let abandoned = Arc::<Flag>::default();
    let pending = PendingScript {
        script: theirs,
        source: mode.keeps_source().then_some(network::CLIENT.into()),
        abandoned: abandoned.clone(),
        report: sender,
    };
    state.scripts.lock().insert(id, pending);
    let client = run_client_script(state, mode, listener, id, ours);
    state.scripts.lock().remove(&id);

    let (backend, verdict);
    if mode == Mode::DirectReturn {
        let since = began + began.elapsed().saturating_sub(MOVE_NOTICED_WITHIN);
        let explanation = || state.explained_by(Loss::DirectFlow, since..Instant::now());
        backend = await_direct_backend(&client, &report, &abandoned, explanation);
        verdict = match (&client, &backend) {
            // A connection that moved to another backend can hang. That backend sends no RST if it
            // has the same addresses and ports in TIME_WAIT.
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
            *state.tally.lock().connections_cut.entry(fault.to_string()).or_default() += 1;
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
        // The reset of an accepted connection can arrive before `connect` has returned.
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

/// Waits for the backend's report. If the connection has moved, its backend gets no packet, not
/// even a reset, so `abandoned` tells it to stop.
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

/// Runs the backend's script for whichever connection this is.
pub(super) fn serve(state: &SoakState, mut stream: &TcpStream, source: SocketAddr, dead: &Flag) {
    let mut greeting = [0; GREETING_LEN];
    _ = stream.set_read_timeout(Some(state.timeout));
    // A connection without a greeting is a probe, or a failure that its client will report.
    if stream.read_exact(&mut greeting).is_ok() {
        match verify_datagram(&greeting, 0) {
            None => state.fail("a backend got corrupt bytes at the start of a connection".into()),
            Some(id) => {
                let waiting = state.scripts.lock().remove(&id);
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
                    let channel = Channel::plain(stream);
                    let ending = pending.script.run(state, channel, interruption);
                    _ = pending.report.send(ending);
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

/// Judges a direct-return connection. A change of backends may cut it, but never change its bytes.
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

impl Script {
    /// Runs the script to its end, unless `interruption` returns an ending first.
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
        // A fixed buffer does not grow, so a stall soon reaches Ringway.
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

    /// Waits a tick at most, and returns the directions that are ready.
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
        let total = self.script.receive.len;
        let at = self.received;
        let len = match self.channel.read(buffer) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            result => result?,
        };
        self.received += len;
        self.has_got_fin = len == 0;
        let wrong = if !cursor(self.script.receive.key, at).verify(&buffer[..len]) {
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
            let bytes = cursor(flow.key, self.sent).peek(rest_of_piece);
            self.sent += match self.channel.write(bytes) {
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
        let shortage = || Some(Fault::Descriptors);
        let calm = || None;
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
        let change = || Some(Fault::Reload);
        let calm = || None;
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
