//! The epoll engine: waits for readiness, does the operation, and reports it as a completion.

use std::mem;
use std::os::fd::OwnedFd;
use std::time::Duration;

use foldhash::HashMap;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::net::{self, RecvFlags};

use super::kernel::Kernel;
use super::{
    BatchWait, Buffer, Buffers, Completion, Errno, Event, Fd, Io, Op, Result, Syscalls, Token,
    message,
};
use crate::time::Time;

const EVENTS_PER_WAIT: usize = 128;

const READING: EventFlags = EventFlags::IN
    .union(EventFlags::RDHUP)
    .union(EventFlags::PRI)
    .union(EventFlags::ET);

pub(crate) struct Epoll {
    epoll: OwnedFd,
    kernel: Kernel,
    buffers: Buffers,
    sockets: HashMap<Fd, Socket>,
    /// Sockets that were already readable when a receive was started on them.
    due: Vec<Fd>,
    /// Operations that have finished since the last wait.
    finished: Vec<Completion>,
    polled_last_time: bool,
    last_batch: usize,
    events: Vec<epoll::Event>,
    next_serial: u32,
}

/// The state of one socket. It is kept small, since each idle connection has two.
#[derive(Default)]
struct Socket {
    /// Distinguishes this socket's events from late events of a closed socket that had the same
    /// descriptor number.
    serial: u32,
    /// What the socket is registered for, if it is.
    interest: Option<Interest>,
    /// Whether the socket may have data. Edge-triggered epoll reports that only once, so the flag
    /// stays set until a read drains the socket.
    readable: bool,
    /// Whether a short read may have left data behind, as it can at a FIN or an urgent mark.
    read_until_empty: bool,
    reader: Option<Token>,
    writer: Option<Token>,
}

/// The sets of events that a socket can be registered for.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Interest {
    Accept,
    /// Other workers accept from the listener too.
    AcceptShared,
    Read,
    ReadOnce,
    ReadAndWrite,
}

impl Interest {
    fn flags(self) -> EventFlags {
        match self {
            Self::Accept => EventFlags::IN,
            Self::AcceptShared => EventFlags::IN | EventFlags::EXCLUSIVE,
            Self::Read => READING,
            Self::ReadOnce => READING | EventFlags::ONESHOT,
            Self::ReadAndWrite => READING | EventFlags::OUT,
        }
    }
}

impl Epoll {
    pub(crate) fn new() -> std::io::Result<Self> {
        Ok(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            kernel: Kernel,
            buffers: Buffers::new(Buffers::COUNT)?,
            sockets: HashMap::default(),
            due: Vec::new(),
            finished: Vec::new(),
            polled_last_time: false,
            last_batch: 0,
            events: Vec::with_capacity(EVENTS_PER_WAIT),
            next_serial: 0,
        })
    }

    fn socket(&mut self, fd: Fd) -> &mut Socket {
        self.sockets.entry(fd).or_insert_with(|| {
            self.next_serial = self.next_serial.wrapping_add(1);
            Socket {
                serial: self.next_serial,
                ..Socket::default()
            }
        })
    }

    /// Adds or modifies a registration, which also makes the kernel report whatever is ready now.
    /// If the kernel is out of memory, the operation fails and its caller tries again.
    fn register(&mut self, token: Token, fd: Fd, interest: Interest) {
        let socket = self.socket(fd);
        let data = EventData::new_u64(u64::from(socket.serial) << 32 | fd.0 as u64);
        let before = socket.interest.replace(interest);
        let result = if before.is_none() {
            epoll::add(&self.epoll, fd, data, interest.flags())
        } else {
            epoll::modify(&self.epoll, fd, data, interest.flags())
        };
        if result.is_err() {
            self.socket(fd).interest = before;
            self.fail(token, fd, Errno::NOMEM);
        }
    }

    fn fail(&mut self, token: Token, fd: Fd, error: Errno) {
        let Some(socket) = self.sockets.get_mut(&fd) else {
            return;
        };
        let is_it = |pending: &mut Token| *pending == token;
        if socket.reader.take_if(is_it).is_some() || socket.writer.take_if(is_it).is_some() {
            let event = Event::failed(token.op, error);
            self.finished.push(Completion { token, event });
        }
    }

    fn poll(&mut self, timeout: Duration) {
        // Round up to milliseconds, so that kernels without `epoll_pwait2` work.
        let timeout = Duration::from_millis(timeout.as_micros().div_ceil(1000) as u64);
        let timeout = Timespec::try_from(timeout).ok();
        let mut events = mem::take(&mut self.events);
        match epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => panic!("epoll_wait failed: {error}"),
        }
        for event in events.drain(..) {
            let data = event.data.u64();
            self.handle_event(Fd(data as _), (data >> 32) as u32, event.flags);
        }
        self.events = events;
    }

    fn handle_event(&mut self, fd: Fd, serial: u32, flags: EventFlags) {
        let Some(socket) = self.sockets.get_mut(&fd).filter(|s| s.serial == serial) else {
            return;
        };
        if let None | Some(Interest::Accept | Interest::AcceptShared) = socket.interest {
            return self.accept_waiting(fd);
        }
        let failed = flags.intersects(EventFlags::ERR | EventFlags::HUP);
        if (failed || flags.contains(EventFlags::OUT))
            && let Some(token) = socket.writer.take()
        {
            let event = Event::Ready { failed };
            self.finished.push(Completion { token, event });
        }
        socket.read_until_empty |= failed || flags.intersects(EventFlags::RDHUP | EventFlags::PRI);
        if (failed || flags.intersects(READING)) && !mem::replace(&mut socket.readable, true) {
            self.due.push(fd);
        }
    }

    fn accept_waiting(&mut self, fd: Fd) {
        let socket = self.sockets.get_mut(&fd).expect("the caller found it");
        // Remove a paused listener, which must not wake us. Remove and add a shared one, which
        // moves us to the back of its wait queue. Otherwise the kernel would wake the same worker
        // every time.
        if socket.reader.is_none() || socket.interest == Some(Interest::AcceptShared) {
            let _ = epoll::delete(&self.epoll, fd);
            if let (Some(interest), Some(token)) = (socket.interest.take(), socket.reader) {
                self.register(token, fd, interest);
            }
        }
        if let Some(token) = self.socket(fd).reader.take() {
            match self.kernel.accept_now(fd) {
                Err(Errno::AGAIN) => self.socket(fd).reader = Some(token),
                result => self.finished.push(Completion {
                    token,
                    event: Event::Accepted(result),
                }),
            }
        }
    }

    fn read(&mut self, fd: Fd) {
        let Some(socket) = self.sockets.get_mut(&fd).filter(|socket| socket.readable) else {
            return;
        };
        let Some(token) = socket.reader else {
            return;
        };
        let event = match token.op {
            Op::Receive => {
                let is_short = |buffer: &Buffer| buffer.len() < Buffers::CAPACITY;
                let mut result = read_stream(fd, &mut self.buffers);
                if matches!(&result, Ok(Some(buffer)) if is_short(buffer)) {
                    socket.readable = socket.read_until_empty;
                    if socket.read_until_empty {
                        // Report the FIN in this turn too, so that it can leave with these bytes.
                        let event = Event::Received { result, more: true };
                        self.finished.push(Completion { token, event });
                        result = read_stream(fd, &mut self.buffers).map_err(|error| match error {
                            Errno::AGAIN => Errno::CANCELED,
                            other => other,
                        });
                    }
                }
                if matches!(result, Err(Errno::AGAIN)) {
                    return socket.readable = false;
                }
                Event::Received {
                    result,
                    more: false,
                }
            }
            Op::Requests | Op::Replies | Op::GroReplies => {
                let deliver = |datagrams| {
                    let event = Event::Datagrams {
                        result: Ok(datagrams),
                        more: true,
                    };
                    self.finished.push(Completion { token, event });
                };
                match message::receive(fd, &mut self.buffers, deliver) {
                    Ok(true) => return self.due.push(fd),
                    Ok(false) | Err(Errno::AGAIN) => return socket.readable = false,
                    Err(error) => Event::failed(token.op, error),
                }
            }
            _ => Event::Ready { failed: false },
        };
        socket.reader = None;
        self.finished.push(Completion { token, event });
    }
}

impl Io for Epoll {
    type Syscalls = Kernel;

    fn wait(
        &mut self,
        deadline: Time,
        batch_wait: Option<BatchWait>,
        completions: &mut Vec<Completion>,
    ) -> Time {
        // Return the results of sends without polling, but never twice in a row.
        self.polled_last_time = self.finished.is_empty() || !self.polled_last_time;
        if self.polled_last_time {
            let has_work = !self.finished.is_empty() || !self.due.is_empty();
            // epoll cannot wait for a number of events, so the size of the last batch is used to
            // predict the next.
            if let Some(batch_wait) =
                batch_wait.filter(|batch_wait| !has_work && self.last_batch < batch_wait.count)
            {
                std::thread::sleep((batch_wait.max_delay / 2).min(deadline.since(Time::now())));
            }
            let until = if has_work { Time::default() } else { deadline };
            self.poll(until.since(Time::now()));
            let count = self.due.len();
            for index in 0..count {
                self.read(self.due[index]);
            }
            self.due.drain(..count);
            self.last_batch = self.finished.len();
        }
        completions.append(&mut self.finished);
        Time::now()
    }

    fn accept(&mut self, token: Token, listener: Fd, shared: bool) {
        let socket = self.socket(listener);
        socket.reader = Some(token);
        if socket.interest.is_none() {
            let interest = if shared {
                Interest::AcceptShared
            } else {
                Interest::Accept
            };
            self.register(token, listener, interest);
        }
    }

    fn receive(&mut self, token: Token, fd: Fd) {
        let socket = self.socket(fd);
        socket.reader = Some(token);
        if let None | Some(Interest::ReadOnce) = socket.interest {
            socket.readable = false;
            self.register(token, fd, Interest::Read);
        } else if socket.readable {
            self.due.push(fd);
        }
    }

    fn receive_datagrams(&mut self, token: Token, fd: Fd) {
        self.receive(token, fd);
    }

    fn send(&mut self, token: Token, fd: Fd, buffer: Buffer, fin_follows: bool) {
        let bytes = self.buffers.bytes(&buffer);
        let result = self.kernel.write(fd, bytes, fin_follows);
        let event = Event::Sent { buffer, result };
        self.finished.push(Completion { token, event });
    }

    fn watch(&mut self, token: Token, fd: Fd) {
        let socket = self.socket(fd);
        if matches!(token.op, Op::Connect | Op::Writable) {
            socket.writer = Some(token);
        } else {
            // The caller has read the socket directly, so only the kernel knows what is left.
            socket.reader = Some(token);
            socket.readable = false;
        }
        // A splice may leave its socket unread for long, and each arrival would wake us meanwhile.
        let interest = match socket.writer {
            Some(_) => Interest::ReadAndWrite,
            None => Interest::ReadOnce,
        };
        self.register(token, fd, interest);
    }

    fn cancel(&mut self, token: Token, fd: Fd) {
        self.fail(token, fd, Errno::CANCELED);
    }

    fn forget(&mut self, fd: Fd) {
        if self.sockets.remove(&fd).is_some() {
            let _ = epoll::delete(&self.epoll, fd);
        }
    }

    fn close(&mut self, socket: OwnedFd) {
        self.sockets.remove(&Fd::of(&socket));
    }

    fn trim(&mut self) {
        if self.sockets.len() < self.sockets.capacity() / 8 {
            self.sockets.shrink_to_fit();
        }
        self.buffers.trim();
    }

    fn buffers(&mut self) -> &mut Buffers {
        &mut self.buffers
    }

    fn parts(&mut self) -> (&mut Kernel, &Buffers) {
        (&mut self.kernel, &self.buffers)
    }
}

fn read_stream(fd: Fd, buffers: &mut Buffers) -> Result<Option<Buffer>> {
    let read = |space: &mut [u8]| Ok(net::recv(fd, space, RecvFlags::empty())?.0);
    let buffer = buffers.fill(read).ok_or(Errno::NOBUFS)??;
    if buffer.len() == 0 {
        buffers.release(buffer);
        return Ok(None);
    }
    Ok(Some(buffer))
}
