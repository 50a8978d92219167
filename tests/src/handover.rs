//! Speaks the handover protocol, as one side or as a relay between the two.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

use rustix::event::PollFlags;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde_json::Value;

use crate::tcp::is_ready;
use crate::{Lab, Launch, Ringway, TIMEOUT};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(253));

/// Whether the process with this `pid`, from its status, has ended. It need not be the test's
/// child.
pub fn has_ended(pid: &Value) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).map_or(true, |arguments| arguments.is_empty())
}

pub struct Frame {
    pub message: Value,
    pub descriptors: Vec<OwnedFd>,
    pub bytes: Vec<u8>,
}

impl Frame {
    /// The message's kind. Sessions are told apart as `connections`, `flows` and `datagrams`.
    pub fn step(&self) -> &str {
        match (
            &self.message,
            &self.message["sessions"][0]["record"]["kind"],
        ) {
            (Value::String(word), _) => word,
            (_, Value::Object(kind)) if kind.contains_key("flow") => "flows",
            (_, Value::Object(kind)) if kind.contains_key("datagrams") => "datagrams",
            (_, Value::Object(_)) => "connections",
            (other, _) => other.as_object().unwrap().keys().next().unwrap(),
        }
    }
}

/// One end of an admin socket's stream.
pub struct Wire(UnixStream);

impl Wire {
    pub fn to_ringway(lab: &Lab) -> Self {
        Self::new(UnixStream::connect(lab.path("admin.sock")).unwrap())
    }

    /// Sends a message of one word, as a successor answers an offer.
    #[track_caller]
    pub fn say(&self, word: &str) {
        let frame = Frame {
            message: word.into(),
            descriptors: Vec::new(),
            bytes: Vec::new(),
        };
        self.send(&frame).unwrap();
    }

    #[track_caller]
    pub fn accept(listener: &UnixListener) -> Self {
        assert!(is_ready(listener, PollFlags::IN, TIMEOUT), "no one called");
        Self::new(listener.accept().unwrap().0)
    }

    fn new(stream: UnixStream) -> Self {
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        Self(stream)
    }

    pub fn send_line(&self, message: &Value) {
        writeln!(&self.0, "{message}").unwrap();
    }

    pub fn receive_line(&self) -> Value {
        let mut line = Vec::new();
        let mut byte = [0];
        while byte != *b"\n" {
            (&self.0).read_exact(&mut byte).unwrap();
            line.extend(byte);
        }
        serde_json::from_slice(&line).unwrap()
    }

    pub fn send(&self, frame: &Frame) -> io::Result<()> {
        let json = frame.message.to_string();
        let lengths = [json.len(), frame.bytes.len()].map(|len| (len as u32).to_le_bytes());
        let descriptors = Vec::from_iter(frame.descriptors.iter().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        let head = [IoSlice::new(lengths.as_flattened())];
        net::sendmsg(&self.0, &head, &mut control, SendFlags::NOSIGNAL)?;
        (&self.0).write_all(&[json.as_bytes(), &frame.bytes].concat())
    }

    /// Reads the next frame, or `None` at the end of the stream.
    pub fn receive(&self) -> Option<Frame> {
        let mut lengths = [[0; 4]; 2];
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let head = &mut [IoSliceMut::new(lengths.as_flattened_mut())];
        let received = net::recvmsg(&self.0, head, &mut control, RecvFlags::CMSG_CLOEXEC);
        received.ok().filter(|received| received.bytes == 8)?;
        let descriptors = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors,
            _ => unreachable!("nothing else was asked for"),
        });
        let descriptors = descriptors.collect();
        let [mut json, mut bytes] = lengths.map(|len| vec![0; u32::from_le_bytes(len) as usize]);
        (&self.0).read_exact(&mut json).ok()?;
        (&self.0).read_exact(&mut bytes).ok()?;
        Some(Frame {
            message: serde_json::from_slice(&json).unwrap(),
            descriptors,
            bytes,
        })
    }

    /// Reads the successor's next message that is not the heartbeat `working`.
    pub fn answer(&self) -> Value {
        let mut answers = std::iter::from_fn(|| self.receive()).map(|frame| frame.message);
        answers.find(|answer| answer != "working").unwrap()
    }
}

/// A relay between the running Ringway and a successor. The successor's messages pass at once, and
/// the old process's (its offers) when the test says so. Dropping it closes both streams.
pub struct Tap {
    old: Wire,
    new: Wire,
    /// The offers that have been passed on.
    pub passed: Vec<Value>,
}

impl Tap {
    pub fn start<'lab>(lab: &'lab Lab, successor: Launch<'lab>) -> (Self, Ringway<'lab>) {
        Self::start_with(lab, successor, |_| {})
    }

    /// Does as [`Self::start`], and lets `edit` change the successor's request.
    pub fn start_with<'lab>(
        lab: &'lab Lab,
        successor: Launch<'lab>,
        edit: impl FnOnce(&mut Value),
    ) -> (Self, Ringway<'lab>) {
        let _ = std::fs::remove_file(lab.path("tap.sock"));
        let listener = UnixListener::bind(lab.path("tap.sock")).unwrap();
        let ringway = successor.args("--admin-socket tap.sock").spawn();
        let new = Wire::accept(&listener);
        let old = Wire::to_ringway(lab);
        let mut request = new.receive_line();
        edit(&mut request["takeover"]);
        old.send_line(&request);
        new.send_line(&old.receive_line());
        let [mut from, mut to] = [&new, &old].map(|wire| wire.0.try_clone().unwrap());
        thread::spawn(move || io::copy(&mut from, &mut to));
        let passed = Vec::new();
        (Self { old, new, passed }, ringway)
    }

    /// Returns the first offer of this [step](Frame::step), having passed on those before it.
    #[track_caller]
    pub fn hold_at(&mut self, step: &str) -> Frame {
        loop {
            let frame = self.old.receive().expect("no such step came");
            if frame.step() == step {
                return frame;
            }
            self.pass(frame);
        }
    }

    pub fn pass(&mut self, frame: Frame) {
        self.new.send(&frame).unwrap();
        self.passed.push(frame.message);
    }

    /// Passes on all the remaining offers.
    #[track_caller]
    pub fn finish(&mut self) {
        let end = self.hold_at("end");
        self.pass(end);
    }

    /// Whether an offer that was passed on had the session of this client.
    pub fn has_passed(&self, client: std::net::SocketAddr) -> bool {
        let batches = self
            .passed
            .iter()
            .filter_map(|offer| offer["sessions"].as_array());
        batches
            .flatten()
            .any(|session| session["record"]["peer"] == client.to_string())
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        for wire in [&self.old, &self.new] {
            let _ = wire.0.shutdown(Shutdown::Both);
        }
    }
}
