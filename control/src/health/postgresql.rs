//! Starts a session with a PostgreSQL server, as far as that goes without a password.

use ringway_lb::opening::{ACCEPTED, DECLINED, SSL_REQUEST};

use super::io::{Dialogue, ProbeError, Stream};

/// The user that a probe names if the check has none. Most servers have it, and so log no error.
const ANY_USER: &str = "postgres";
const VERSION_3_0: [u8; 4] = [0, 3, 0, 0];
const AUTHENTICATION_OK: [u8; 4] = [0; 4];
const TERMINATE: &[u8] = b"X\0\0\0\x04";

/// The starts of the SQLSTATEs that refuse a login and say nothing against the server: invalid
/// authorization, an unknown database, a missing privilege, and the one that PgBouncer gives.
const REFUSED_LOGIN: [&str; 4] = ["28", "3D000", "42501", "08P01"];

/// Asks for TLS. After it, the handshake can begin.
pub(super) async fn request_tls(mut server: Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    server.send(&SSL_REQUEST).await?;
    server.peek::<1>().await?;
    match server.unread() {
        [ACCEPTED] => Ok(()),
        [DECLINED] => Err(ProbeError::Backend(
            "TLS: the server has `ssl = off`".into(),
        )),
        other => Err(server.failure("the answer is not PostgreSQL's", other)),
    }
}

pub(super) async fn start_up(server: &mut Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    let check = server.check;
    let user = Some(&*check.user).filter(|user| !user.is_empty());
    let name = user.unwrap_or(ANY_USER);
    // An empty database stands for the one that bears the user's name.
    let database = &check.database;
    let parameters = format!("user\0{name}\0database\0{database}\0application_name\0ringway\0\0");
    let len = (8 + parameters.len() as u32).to_be_bytes();
    server
        .send(&[&len[..], &VERSION_3_0, parameters.as_bytes()].concat())
        .await?;
    loop {
        let [
            kind @ (b'R' | b'E' | b'N' | b'S' | b'K' | b'Z'),
            0,
            0,
            high,
            low,
        ] = server.peek().await?
        else {
            return Err(server.failure("the answer is not PostgreSQL's", server.unread()));
        };
        let len = usize::from(u16::from_be_bytes([high, low])).saturating_sub(4);
        server.take(5).await?;
        let body = server.take(len).await?;
        match kind {
            // The server wants a password. It logs nothing about a client that leaves now.
            b'R' if body != AUTHENTICATION_OK => return Ok(()),
            b'Z' => return Ok(server.send(TERMINATE).await?),
            b'E' => {
                let field = |kind| {
                    let mut fields = body.split(|&byte| byte == 0);
                    fields
                        .find_map(|it| it.strip_prefix(&[kind]))
                        .unwrap_or_default()
                };
                let state = field(b'C');
                if user.is_none()
                    && REFUSED_LOGIN
                        .iter()
                        .any(|it| state.starts_with(it.as_bytes()))
                {
                    return Ok(());
                }
                let state = state.get(..5).unwrap_or_default().escape_ascii();
                return Err(server.failure(format!("PostgreSQL error {state}"), field(b'M')));
            }
            _ => {}
        }
    }
}
