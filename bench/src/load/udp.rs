//! The UDP client: one flow that sends a burst and waits for its echoes.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;

use mio::event::Event;
use mio::net::UdpSocket;
use mio::{Interest, Token};
use socket2::{Domain, Socket, Type};

use super::Nanos;
use super::clients::{Client, Context, Status};
use super::tally::{Failure, Tally};
use crate::payload::{fill_datagram, verify_datagram};
use crate::report::format::Traffic;

pub(super) struct UdpClient {
    target: SocketAddr,
    token: Token,
    flow: u64,
    size: usize,
    burst: usize,
    socket: Option<UdpSocket>,
    echoes: EchoTracker,
}

impl Client for UdpClient {
    fn new(traffic: &Traffic, target: SocketAddr, token: Token, id: u64) -> Self {
        Self {
            target,
            token,
            flow: id,
            size: traffic.size,
            burst: traffic.burst,
            socket: None,
            echoes: EchoTracker::default(),
        }
    }

    fn begin(&mut self, cx: &mut Context<'_>, intended: Nanos) -> Result<(), Failure> {
        let socket = match &mut self.socket {
            Some(socket) => socket,
            None => self.socket.insert(self.connect(cx)?),
        };
        for (index, sequence) in (0..self.burst).zip(self.echoes.next..) {
            fill_datagram(cx.batch.buffer(index, self.size), self.flow, sequence);
        }
        let sent = cx.batch.send(&*socket, self.burst, self.size)?;
        self.echoes.sent(sent, intended, &mut cx.tally);
        Ok(())
    }

    fn handle(&mut self, cx: &mut Context<'_>, _: &Event) -> Result<Status, Failure> {
        let Some(socket) = &mut self.socket else {
            return Ok(Status::Waiting);
        };
        // Asking for one more datagram than is due shows whether the socket is drained.
        let limit = self.burst + 1;
        let count = match cx.batch.receive(&*socket, limit) {
            Ok(count) => count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(error) => {
                self.echoes.mark_overdue();
                return Err(error.into());
            }
        };
        let now = cx.shared.now();
        for index in 0..count {
            let (datagram, _) = cx.batch.received(index);
            match verify_datagram(datagram, self.flow) {
                Some(sequence) if datagram.len() == self.size && sequence < self.echoes.next => {
                    if let Some(intended) = self.echoes.arrived(sequence, &mut cx.tally) {
                        cx.tally.received(self.size, now);
                        cx.tally.completed(intended, now);
                    }
                }
                _ => cx.tally.failed(self.target, &Failure::Corrupt),
            }
        }
        if count == limit {
            cx.registry
                .reregister(socket, self.token, Interest::READABLE)?;
        }
        Ok(match self.echoes.awaited {
            0 if count > 0 => Status::Done,
            _ => Status::Waiting,
        })
    }

    fn time_out(&mut self, _: &mut Context<'_>) -> Result<(), Failure> {
        self.echoes.mark_overdue();
        Ok(())
    }

    fn reset(self) {}
}

impl UdpClient {
    fn connect(&self, cx: &Context<'_>) -> io::Result<UdpSocket> {
        let socket = Socket::new(
            Domain::for_address(self.target),
            Type::DGRAM.nonblocking(),
            None,
        )?;
        socket.set_recv_buffer_size(4 << 20)?;
        socket.set_send_buffer_size(4 << 20)?;
        socket.connect(&self.target.into())?;
        let mut socket = UdpSocket::from_std(socket.into());
        cx.registry
            .register(&mut socket, self.token, Interest::READABLE)?;
        Ok(socket)
    }
}

/// Tracks which of a flow's datagrams have been echoed. Each counts as lost until then.
#[derive(Default)]
struct EchoTracker {
    /// The sequence numbers of the current burst's first datagram, and of the next burst's.
    first: u64,
    next: u64,
    /// One bit for each datagram of the current burst that is still out.
    awaited: u64,
    intended: Nanos,
    highest_seen: u64,
    /// The datagrams that timed out but may still arrive, with their intended send times.
    overdue: BTreeMap<u64, Nanos>,
}

impl EchoTracker {
    const MAX_OVERDUE: usize = 1024;

    fn sent(&mut self, count: usize, intended: Nanos, tally: &mut Tally) {
        self.first = self.next;
        self.next += count as u64;
        self.awaited = ((1u128 << count) - 1) as u64;
        self.intended = intended;
        tally.datagrams.sent += count as u64;
        tally.datagrams.lost += count as u64;
    }

    /// Records an echo. Returns its intended send time, or `None` for a duplicate.
    fn arrived(&mut self, sequence: u64, tally: &mut Tally) -> Option<Nanos> {
        let bit = sequence
            .checked_sub(self.first)
            .map_or(0, |index| 1 << index);
        let intended = if self.awaited & bit != 0 {
            self.awaited &= !bit;
            self.intended
        } else if let Some(intended) = self.overdue.remove(&sequence) {
            intended
        } else {
            tally.datagrams.duplicated += 1;
            return None;
        };
        tally.datagrams.lost -= 1;
        tally.datagrams.reordered += u64::from(sequence < self.highest_seen);
        self.highest_seen = self.highest_seen.max(sequence);
        Some(intended)
    }

    fn mark_overdue(&mut self) {
        while self.awaited != 0 {
            let index = self.awaited.trailing_zeros();
            self.awaited &= !(1 << index);
            self.overdue
                .insert(self.first + u64::from(index), self.intended);
            if self.overdue.len() > Self::MAX_OVERDUE {
                self.overdue.pop_first();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::format::Datagrams;

    #[test]
    fn late_lost_reordered_and_repeated_datagrams_are_told_apart() {
        let mut echoes = EchoTracker::default();
        let mut tally = Tally::new();
        echoes.sent(64, 100, &mut tally);
        for sequence in [1, 0, 0].into_iter().chain(4..64) {
            echoes.arrived(sequence, &mut tally);
        }
        echoes.mark_overdue();
        echoes.sent(1, 200, &mut tally);
        assert_eq!(echoes.arrived(2, &mut tally), Some(100));
        assert_eq!(echoes.arrived(64, &mut tally), Some(200));
        let expected = Datagrams {
            sent: 65,
            lost: 1,
            reordered: 2,
            duplicated: 1,
        };
        assert_eq!(tally.datagrams, expected);
    }
}
