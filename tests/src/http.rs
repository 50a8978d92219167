//! Just enough HTTP to ask Ringway's endpoints and to answer its probes.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::{Arc, Mutex};

use crate::{Server, TIMEOUT, eventually};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    /// The status line and the headers, in lower case.
    pub head: String,
    pub body: String,
}

impl Response {
    /// Asserts status 200, and returns the body.
    #[track_caller]
    pub fn ok(self) -> String {
        assert_eq!(self.status, 200, "{}", self.body);
        self.body
    }
}

#[track_caller]
pub fn get(server: SocketAddr, path: &str) -> Response {
    match request(server, "GET", path) {
        Ok(response) => response,
        Err(error) => panic!("GET http://{server}{path}: {error}"),
    }
}

/// Whether `server` answers a GET of `path` with status 200.
pub fn serves(server: SocketAddr, path: &str) -> bool {
    request(server, "GET", path).is_ok_and(|response| response.status == 200)
}

pub fn request(server: SocketAddr, method: &str, path: &str) -> io::Result<Response> {
    let mut stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    // Version 1.0 has no chunks, and ends the body by closing.
    stream.write_all(format!("{method} {path} HTTP/1.0\r\nHost: {server}\r\n\r\n").as_bytes())?;
    let mut text = String::new();
    stream.read_to_string(&mut text)?;
    parse(&text).ok_or_else(|| io::Error::other(format!("not an HTTP response: {text:?}")))
}

/// A backend's health endpoint, whose answer the test can change.
pub struct Endpoint {
    pub server: Server,
    state: Arc<Mutex<EndpointState>>,
}

#[derive(Default)]
struct EndpointState {
    response: String,
    requests: Vec<String>,
}

impl Endpoint {
    pub fn at(addr: SocketAddr, status: u16) -> Self {
        let state = Arc::<Mutex<EndpointState>>::default();
        let shared = state.clone();
        let server = Server::serve(addr, move |conn| {
            let mut request = String::new();
            while !request.ends_with("\n\n") {
                request += &(conn.try_read_line()? + "\n");
            }
            let mut state = shared.lock().unwrap();
            state.requests.push(request);
            conn.io().write_all(state.response.as_bytes())
        });
        let endpoint = Self { server, state };
        endpoint.answer(status, "");
        endpoint
    }

    pub fn answer(&self, status: u16, body: &str) {
        let response = format!(
            "HTTP/1.1 {status} Status\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        self.state.lock().unwrap().response = response;
    }

    /// The heads of the requests so far, with plain newlines.
    pub fn requests(&self) -> Vec<String> {
        self.state.lock().unwrap().requests.clone()
    }

    /// Waits for `count` more requests.
    #[track_caller]
    pub fn expect_requests(&self, count: usize) {
        let before = self.requests().len();
        eventually("the endpoint is probed", || {
            self.requests().len() >= before + count
        });
    }
}

pub(crate) fn parse(text: &str) -> Option<Response> {
    let (head, body) = text.split_once("\r\n\r\n")?;
    let status = head.split(' ').nth(1)?.parse().ok()?;
    Some(Response {
        status,
        head: head.to_lowercase(),
        body: body.to_owned(),
    })
}
