//! Proxies that misbehave on cue. Their threads end with the test process.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex};
use std::thread;

/// A TCP proxy that sends `preamble` to the backend on each connection, and shows `tamper` every
/// piece of a reply with the count of reply bytes before it. All connections wait while it runs.
/// If it returns false, that connection is cut.
pub(crate) fn tcp(
    backend: SocketAddr,
    preamble: &'static [u8],
    tamper: impl FnMut(usize, &mut Vec<u8>) -> bool + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let shared = Arc::new(Mutex::new((0, tamper)));
    thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(backend).unwrap();
            client.set_nodelay(true).unwrap();
            server.set_nodelay(true).unwrap();
            server.write_all(preamble).unwrap();
            let mut from = client.try_clone().unwrap();
            let mut to = server.try_clone().unwrap();
            thread::spawn(move || {
                _ = io::copy(&mut from, &mut to);
                to.shutdown(Shutdown::Write)
            });
            let shared = shared.clone();
            thread::spawn(move || {
                let mut buffer = [0; 16384];
                while let Ok(len @ 1..) = server.read(&mut buffer) {
                    let mut piece = buffer[..len].to_vec();
                    let keep = {
                        let (total, tamper) = &mut *shared.lock().unwrap();
                        *total += len;
                        tamper(*total - len, &mut piece)
                    };
                    if !keep || client.write_all(&piece).is_err() {
                        return client.shutdown(Shutdown::Both);
                    }
                }
                client.shutdown(Shutdown::Write)
            });
        }
    });
    address
}

/// A UDP proxy for one flow. `tamper` gets each reply with its number, and says what to deliver.
pub(crate) fn udp(
    backend: SocketAddr,
    preamble: &'static [u8],
    mut tamper: impl FnMut(usize, Vec<u8>) -> Vec<Vec<u8>> + Send + 'static,
) -> SocketAddr {
    let front = UdpSocket::bind("127.0.0.1:0").unwrap();
    let back = UdpSocket::bind("127.0.0.1:0").unwrap();
    back.connect(backend).unwrap();
    let address = front.local_addr().unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 2048];
        let mut preamble = preamble;
        for number in 0.. {
            let (len, client) = front.recv_from(&mut buffer)?;
            back.send(&[std::mem::take(&mut preamble), &buffer[..len]].concat())?;
            let len = back.recv(&mut buffer)?;
            for datagram in tamper(number, buffer[..len].to_vec()) {
                front.send_to(&datagram, client)?;
            }
        }
        io::Result::Ok(())
    });
    address
}
