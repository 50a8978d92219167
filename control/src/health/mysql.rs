//! Logs in to a MySQL or MariaDB server.
//!
//! The server counts a connection that ends during the handshake against its host, and blocks the
//! host after `max_connect_errors` of them. A refused login does not count. So a probe always
//! answers until the server has judged its login.

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};

use super::io::{Dialogue, MAX_ANSWER_BYTES, ProbeError, Stream};

/// The user that a probe names if the check has none.
const ANY_USER: &str = "ringway";
const NATIVE_PASSWORD: &[u8] = b"mysql_native_password";
/// The most times that the server may ask for more, before it judges the login.
const MAX_ROUNDS: usize = 8;

const PROTOCOL_VERSION: u8 = 10;
const OK: u8 = 0x00;
const MORE_DATA: u8 = 0x01;
const AUTH_SWITCH: u8 = 0xfe;
const ERROR: u8 = 0xff;
const COM_QUIT: u8 = 0x01;
const UTF8MB4: u8 = 45;

const CLIENT_LONG_PASSWORD: u32 = 1;
const CLIENT_CONNECT_WITH_DB: u32 = 1 << 3;
const CLIENT_PROTOCOL_41: u32 = 1 << 9;
const CLIENT_SECURE_CONNECTION: u32 = 1 << 15;
const CLIENT_PLUGIN_AUTH: u32 = 1 << 19;

/// The errors that refuse a login and say nothing against the server: access denied, with and
/// without a password; an unsupported or missing plug-in; and TLS required.
const REFUSED_LOGIN: [u16; 5] = [1045, 1698, 1251, 1524, 3159];

pub(super) async fn log_in(server: &mut Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    let check = server.check;
    let password = check.password.expose().as_bytes();
    let (number, greeting) = read_packet(server).await?;
    let salt = match greeting.split_first() {
        Some((&ERROR, error)) => return Err(failure(server, error)),
        Some((&PROTOCOL_VERSION, rest)) => salt_of_greeting(rest),
        _ => None,
    };
    let salt = salt.ok_or_else(|| server.failure("the greeting is not MySQL's", &greeting))?;
    let user = Some(&*check.user).filter(|user| !user.is_empty());
    let login = login(
        user.unwrap_or(ANY_USER),
        &scramble(password, &salt),
        &check.database,
    );
    send_packet(server, number.wrapping_add(1), &login).await?;

    let mut other_plugin = None;
    for _ in 0..MAX_ROUNDS {
        let (number, packet) = read_packet(server).await?;
        let answer = match packet.split_first() {
            Some((&OK, _)) => return Ok(send_packet(server, 0, &[COM_QUIT]).await?),
            Some((&ERROR, error)) => {
                let is_refusal = REFUSED_LOGIN.contains(&code(error));
                return match other_plugin.filter(|_| is_refusal && !password.is_empty()) {
                    _ if is_refusal && user.is_none() => Ok(()),
                    Some::<Vec<u8>>(plugin) => Err(server.failure(
                        "`password` needs an account with mysql_native_password, and the server asks for another plug-in",
                        &plugin,
                    )),
                    None => Err(failure(server, error)),
                };
            }
            Some((&AUTH_SWITCH, request)) => match split_at_zero(request).unwrap_or_default() {
                (NATIVE_PASSWORD, salt) => scramble(password, salt),
                (plugin, _) => {
                    other_plugin = Some(plugin.to_vec());
                    no_password(plugin)
                }
            },
            // `caching_sha2_password` says this just before its OK.
            Some((&MORE_DATA, [3])) => continue,
            Some(_) => Vec::new(),
            None => break,
        };
        send_packet(server, number.wrapping_add(1), &answer).await?;
    }
    Err(server.failure("the server does not finish the login", &[]))
}

/// Finds the two parts of the salt in a greeting, after its first byte.
fn salt_of_greeting(greeting: &[u8]) -> Option<Vec<u8>> {
    let (_version, rest) = split_at_zero(greeting)?;
    Some([rest.get(4..12)?, rest.get(31..43)?].concat())
}

/// Makes a `HandshakeResponse41`.
fn login(user: &str, scramble: &[u8], database: &str) -> Vec<u8> {
    let mut flags =
        CLIENT_LONG_PASSWORD | CLIENT_PROTOCOL_41 | CLIENT_SECURE_CONNECTION | CLIENT_PLUGIN_AUTH;
    let mut rest = [user.as_bytes(), &[0, scramble.len() as u8], scramble].concat();
    if !database.is_empty() {
        flags |= CLIENT_CONNECT_WITH_DB;
        rest.extend(database.bytes().chain([0]));
    }
    let max_packet = (MAX_ANSWER_BYTES as u32).to_le_bytes();
    let head = [&flags.to_le_bytes()[..], &max_packet, &[UTF8MB4], &[0; 23]].concat();
    [&head[..], &rest, NATIVE_PASSWORD, &[0]].concat()
}

/// Proves the password as `mysql_native_password` does.
fn scramble(password: &[u8], salt: &[u8]) -> Vec<u8> {
    const SALT_BYTES: usize = 20;
    if password.is_empty() {
        return Vec::new();
    }
    let sha1 = |bytes: &[u8]| digest(&SHA1_FOR_LEGACY_USE_ONLY, bytes).as_ref().to_vec();
    let hash = sha1(password);
    let mask = sha1(&[&salt[..salt.len().min(SALT_BYTES)], &sha1(&hash)].concat());
    hash.iter().zip(mask).map(|(a, b)| a ^ b).collect()
}

/// Makes an answer that `plugin` takes for no password, or a wrong one, and not for a broken
/// handshake.
fn no_password(plugin: &[u8]) -> Vec<u8> {
    const ED25519_SIGNATURE_BYTES: usize = 64;
    match plugin {
        b"client_ed25519" => vec![0xff; ED25519_SIGNATURE_BYTES],
        _ => vec![0],
    }
}

fn split_at_zero(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let at = memchr::memchr(0, bytes)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

fn code(error: &[u8]) -> u16 {
    error.first_chunk().map_or(0, |&it| u16::from_le_bytes(it))
}

/// Describes an error packet, given without its first byte.
fn failure(server: &Dialogue<'_, impl Stream>, error: &[u8]) -> ProbeError {
    let message = match error {
        [_, _, b'#', _, _, _, _, _, message @ ..] | [_, _, message @ ..] => message,
        _ => &[],
    };
    server.failure(format!("MySQL error {}", code(error)), message)
}

/// Returns a packet's sequence number and payload.
async fn read_packet(server: &mut Dialogue<'_, impl Stream>) -> Result<(u8, Vec<u8>), ProbeError> {
    let [low, high, 0, number] = server.peek().await? else {
        return Err(server.failure("the answer is not MySQL's", server.unread()));
    };
    let len = u16::from_le_bytes([low, high]).into();
    server.take(4).await?;
    Ok((number, server.take(len).await?))
}

async fn send_packet(
    server: &mut Dialogue<'_, impl Stream>,
    number: u8,
    payload: &[u8],
) -> std::io::Result<()> {
    let mut head = (payload.len() as u32).to_le_bytes();
    head[3] = number;
    server.send(&[&head[..], payload].concat()).await
}
