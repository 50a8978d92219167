//! Greets a mail server, and says goodbye (RFC 5321).

use super::io::{Dialogue, ProbeError, Stream};

pub(super) async fn greet(server: &mut Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    let verdict = introduce(server).await;
    // A server logs a connection that ends without QUIT as lost.
    let _ = server.send(b"QUIT\r\n").await;
    verdict
}

async fn introduce(server: &mut Dialogue<'_, impl Stream>) -> Result<(), ProbeError> {
    let greeting = reply(server).await?;
    if !greeting.starts_with(b"220") {
        return Err(server.failure("the SMTP greeting is not 220", &greeting));
    }
    let mut answer = hello(server, "EHLO").await?;
    if answer.starts_with(b"5") {
        answer = hello(server, "HELO").await?;
    }
    if !answer.starts_with(b"250") {
        return Err(server.failure("the SMTP server refuses our hello", &answer));
    }
    Ok(())
}

async fn hello(server: &mut Dialogue<'_, impl Stream>, verb: &str) -> Result<Vec<u8>, ProbeError> {
    let command = format!("{verb} {}\r\n", server.check.helo);
    server.send(command.as_bytes()).await?;
    reply(server).await
}

/// Returns the last line of a reply. The earlier ones have a hyphen after the code.
async fn reply(server: &mut Dialogue<'_, impl Stream>) -> Result<Vec<u8>, ProbeError> {
    loop {
        let line = server.line().await?;
        if !matches!(line[..], [b'0'..=b'9', _, _, b'-', ..]) {
            return Ok(line);
        }
    }
}
