//! Running one TCP scenario in every way that Ringway can carry it.

use std::net::SocketAddr;
use std::thread;

use crate::{Backend, Conn, Lab, MIB, Ringway, Service, eventually, unused, unused6};

/// A Ringway with a listener and a backend for each family, direction and path.
pub struct Relay<'lab> {
    pub ringway: Ringway<'lab>,
    ways: Vec<Way>,
}

/// A family, a direction, and the path that the connection is on when the scenario starts.
struct Way {
    name: String,
    front: SocketAddr,
    backend: Backend,
    from_client: bool,
    spliced: bool,
}

impl<'lab> Relay<'lab> {
    pub const WAYS: usize = 8;

    /// Starts Ringway with `keys` in each listener's table.
    pub fn start(lab: &'lab Lab, keys: &str) -> Self {
        let mut ways = Vec::new();
        for (family, unused) in [("ipv4", unused as fn() -> _), ("ipv6", unused6)] {
            for (sender, from_client) in [("client", true), ("backend", false)] {
                for (path, spliced) in [("copied", false), ("spliced", true)] {
                    let name = format!("{family}_{path}_from_{sender}");
                    ways.push(Way {
                        name,
                        front: unused(),
                        backend: Backend::at(unused()),
                        from_client,
                        spliced,
                    });
                }
            }
        }
        let service = |way: &Way| {
            Service::tcp([&way.backend])
                .named(&way.name)
                .on(way.front)
                .listener(keys)
                .to_string()
        };
        Self {
            ringway: lab.start(ways.iter().map(service).collect::<String>()),
            ways,
        }
    }

    /// Runs `scenario(sender, receiver)` in all ways at once, each on a thread named for its way.
    pub fn every_way(&self, scenario: impl Fn(Conn, Conn) + Sync) {
        thread::scope(|scope| {
            for way in &self.ways {
                let run = || {
                    let (sender, receiver) = way.connect(&self.ringway);
                    scenario(sender, receiver);
                };
                thread::Builder::new()
                    .name(way.name.clone())
                    .spawn_scoped(scope, run)
                    .unwrap();
            }
        });
    }

    /// Like [`every_way`](Self::every_way), but one way after another, for a scenario that acts on
    /// the whole process.
    pub fn each_way_in_turn(&self, scenario: impl Fn(Conn, Conn)) {
        for way in &self.ways {
            println!("{}", way.name);
            let (sender, receiver) = way.connect(&self.ringway);
            scenario(sender, receiver);
        }
    }
}

impl Way {
    fn connect(&self, ringway: &Ringway) -> (Conn, Conn) {
        let (client, server) = self.backend.connect(self.front);
        let (sender, receiver) = if self.from_client {
            (client, server)
        } else {
            (server, client)
        };
        if self.spliced && Lab::offloads_all() {
            let selector = format!("ringway_offloaded_total{{listener={}}}", self.name);
            let before = ringway.metric(&selector);
            eventually("the connection is offloaded", || {
                sender.stream_to(&receiver, 2 * MIB);
                ringway.metric(&selector) > before
            });
        } else if self.spliced {
            let spliced = || {
                ringway.metric(&format!(
                    "ringway_spliced_bytes_total{{listener={}}}",
                    self.name
                ))
            };
            let before = spliced();
            eventually("the stream is spliced", || {
                sender.stream_to(&receiver, 2 * MIB);
                spliced() > before
            });
            // The scrape was a pause, after which the direction may have gone back to copying.
            sender.stream_to(&receiver, 2 * MIB);
        } else {
            sender.stream_to(&receiver, 1);
        }
        (sender, receiver)
    }
}
