//! Asks a DNS server one question over UDP.

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::Name;
use ringway_config::schema::Check;
use ringway_lb::proxy_header::encode_local;

use super::endpoint::Endpoint;
use super::io::{ProbeError, receive};

pub(super) async fn query(check: &Check, endpoint: &Endpoint) -> Result<(), ProbeError> {
    let id = fastrand::u16(..);
    let request = Name::from_ascii(&check.query).and_then(|name| {
        let mut request = Message::new(id, MessageType::Query, OpCode::Query);
        request.metadata.recursion_desired = true;
        request.add_query(Query::query(name, check.record_type().into()));
        request.to_vec()
    });
    let request = request.map_err(|_| ProbeError::Backend("`query` is no DNS name".to_owned()))?;
    let header = endpoint.header.map(encode_local).unwrap_or_default();
    let socket = endpoint.connect_udp().await?;
    socket.send(&[&header[..], &request].concat()).await?;
    let datagram = receive(&socket).await?;
    let is_answer =
        |it: &Message| it.metadata.id == id && it.metadata.message_type == MessageType::Response;
    let Some(answer) = Message::from_vec(&datagram).ok().filter(is_answer) else {
        let failure = ProbeError::Backend("the reply is no answer to our DNS query".to_owned());
        return Err(failure.with_reply(check, &datagram));
    };

    let records = Vec::from_iter(answer.answers.iter().map(|record| record.data.to_string()));
    let reason = match answer.metadata.response_code {
        // A long answer may be cut down to its header.
        ResponseCode::NoError
            if records.is_empty() && answer.metadata.truncation && check.is_met_by(b"") =>
        {
            return Ok(());
        }
        ResponseCode::NoError if records.is_empty() => "the DNS answer has no record".to_owned(),
        ResponseCode::NoError if records.iter().any(|it| check.is_met_by(it.as_bytes())) => {
            return Ok(());
        }
        ResponseCode::NoError => {
            let failure = ProbeError::Backend("no DNS record has the expected text".to_owned());
            return Err(failure.with_reply(check, records.join(", ").as_bytes()));
        }
        code => format!("the DNS answer is {}", format!("{code:?}").to_uppercase()),
    };
    Err(ProbeError::Backend(match &*check.query {
        "." => format!("{reason}; unless the server is a resolver, set `query`"),
        _ => reason,
    }))
}
