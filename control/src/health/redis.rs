//! Asks a Redis server whether it serves, and in which role.

use ringway_config::schema::RedisRole;

use super::io::{Dialogue, ProbeError, Stream};

pub(super) async fn ask(server: &mut Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    let check = server.check;
    match (&*check.user, check.password.expose()) {
        ("", "") => {}
        ("", password) => expect(server, &["AUTH", password], b"+OK").await?,
        (user, password) => expect(server, &["AUTH", user, password], b"+OK").await?,
    }
    expect(server, &["PING"], b"+PONG").await?;
    if check.role == RedisRole::Any {
        return Ok(());
    }
    let head = call(server, &["INFO", "replication"]).await?;
    let len = head
        .strip_prefix(b"$")
        .and_then(|it| str::from_utf8(it).ok()?.parse().ok());
    let len = len.ok_or_else(|| server.failure("Redis refuses INFO", &head))?;
    let info = server.take(len).await?;
    let has = |line: &str| {
        info.split(u8::is_ascii_whitespace)
            .any(|it| it == line.as_bytes())
    };
    let is_master = has("role:master");
    let reason = match check.role {
        _ if !is_master && !has("role:slave") => "it is neither a master nor a replica",
        RedisRole::Master if !is_master => "it is a replica, and not the master",
        RedisRole::Replica if is_master => "it is the master, and not a replica",
        RedisRole::Replica if !has("master_link_status:up") => "its link to the master is down",
        _ => return Ok(()),
    };
    Err(server.failure(reason, &[]))
}

async fn expect(
    server: &mut Dialogue<'_, impl Stream>,
    command: &[&str],
    wanted: &[u8],
) -> Result<(), ProbeError> {
    match call(server, command).await? {
        reply if reply == wanted => Ok(()),
        reply if reply.starts_with(b"-NOAUTH") => {
            Err(server.failure("Redis needs a `password`", &reply))
        }
        reply => Err(server.failure(format!("Redis refuses {}", command[0]), &reply)),
    }
}

/// Sends a command, and returns the first line of the reply. Each word goes with its length, so a
/// password may have any character.
async fn call(
    server: &mut Dialogue<'_, impl Stream>,
    command: &[&str],
) -> Result<Vec<u8>, ProbeError> {
    let words = command
        .iter()
        .map(|word| format!("${}\r\n{word}\r\n", word.len()));
    let request = format!("*{}\r\n{}", command.len(), String::from_iter(words));
    server.send(request.as_bytes()).await?;
    server.line().await
}
