//! A NAT for one client, which changes the client's outer address without telling it.

use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::{Udp, millis};

pub struct Nat {
    /// Where the client sends to.
    pub addr: SocketAddr,
    outer: Arc<Mutex<Udp>>,
}

impl Nat {
    pub fn to(server: SocketAddr) -> Self {
        let inner = Udp::backend();
        let addr = inner.addr;
        let outer = Arc::new(Mutex::new(Udp::client(server.ip())));
        let current = Arc::downgrade(&outer);
        thread::spawn(move || {
            let mut client = None;
            while let Some(outer) = current.upgrade() {
                let request = inner.receive_within(millis(1));
                let outer = outer.lock().unwrap();
                if let Some((request, from)) = request {
                    client = Some(from);
                    outer.send(server, request);
                }
                while let Some(((reply, _), client)) =
                    outer.receive_within(Duration::ZERO).zip(client)
                {
                    inner.send(client, reply);
                }
            }
        });
        Self { addr, outer }
    }

    /// Closes the outer port, and goes on from a new one at this address.
    pub fn rebind(&self, ip: IpAddr) {
        *self.outer.lock().unwrap() = Udp::client(ip);
    }
}
