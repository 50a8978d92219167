//! HAProxy's agent protocol: a program on the backend answers each connection with one line, which
//! sets the backend's state and weight.

use std::sync::Arc;

use parking_lot::Mutex;
use ringway_config::schema::Agent;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::endpoint::Endpoint;
use super::excerpt::quote;
use super::io::{ProbeError, close_gracefully, read_more};
use crate::protocol::handover::Advice;

/// The largest share of its weight that an agent can give a backend.
const MAX_PERCENT: u32 = 25_600;

/// Everything that determines how one backend's agent is asked.
#[derive(Clone, PartialEq)]
pub(crate) struct AgentQuestion {
    pub(crate) agent: Arc<Agent>,
    pub(crate) endpoint: Endpoint,
}

pub(crate) type SharedAgentState = Arc<Mutex<AgentState>>;

/// What has been heard from one backend's agent.
#[derive(Default)]
pub(crate) struct AgentState {
    pub(crate) advice: Advice,
    /// Why the last question got no answer that could be used.
    pub(crate) error: Option<String>,
    pub(crate) answered: u64,
    pub(crate) failed: u64,
}

impl AgentState {
    pub(crate) fn was_asked(&self) -> bool {
        self.answered + self.failed > 0
    }

    /// Counts the outcome of a question. Returns whether it is news.
    pub(super) fn record(&mut self, answer: Result<Advice, ProbeError>) -> bool {
        match answer {
            Ok(advice) => {
                self.answered += 1;
                let is_news = self.error.take().is_some() || self.advice != advice;
                self.advice = advice;
                is_news
            }
            Err(error) => {
                self.failed += 1;
                self.error.replace(error.to_string()).is_none()
            }
        }
    }
}

impl AgentQuestion {
    /// Asks the agent, and returns `advice` as its answer has changed it.
    pub(super) async fn ask(&self, mut advice: Advice) -> Result<Advice, ProbeError> {
        let Agent {
            send,
            timeout: limit,
            ..
        } = &*self.agent;
        let exchange = async {
            let mut stream = self.endpoint.connect().await?;
            stream.write_all(send.expose().as_bytes()).await?;
            let mut answer = Vec::new();
            while !answer.iter().any(is_line_end) && read_more(&mut stream, &mut answer).await? {}
            Ok::<_, ProbeError>((stream, answer))
        };
        let timed_out =
            |_| ProbeError::Backend(format!("timed out after {limit:?} waiting for a line"));
        let (mut stream, answer) = timeout(*limit, exchange).await.map_err(timed_out)??;
        close_gracefully(&mut stream).await;

        let line = answer.split(is_line_end).next().unwrap_or_default();
        let quote = |text: &[u8]| quote(text, [send.expose().as_bytes()].into_iter());
        let words = line.split(|&byte| byte == b'#').next().unwrap_or_default();
        let words = String::from_utf8_lossy(words).to_ascii_lowercase();
        let reason = format!("the agent says {}", quote(line).unwrap_or_default());
        let mut is_understood = line.trim_ascii().is_empty() && !answer.is_empty();
        for word in words.split([' ', '\t', ',']) {
            is_understood |= follow(word, &reason, &mut advice).is_some();
        }
        match quote(line) {
            _ if is_understood => Ok(advice),
            Some(line) => Err(ProbeError::Backend(format!("no word of {line} is known"))),
            None => Err(ProbeError::Backend("closed without an answer".to_owned())),
        }
    }
}

/// Applies one word to `advice`. Returns `None` for a word that the protocol does not have.
fn follow(word: &str, reason: &str, advice: &mut Advice) -> Option<()> {
    match word {
        "up" => advice.down = None,
        // The first reason stands, or an agent that quotes its load would make each answer a change.
        "down" | "fail" | "stopped" => drop(advice.down.get_or_insert_with(|| reason.to_owned())),
        "ready" => advice.drained = false,
        "drain" | "maint" => advice.drained = true,
        _ => match word.strip_prefix("maxconn:") {
            Some(limit) => advice.max_connections = Some(limit.parse().ok()?),
            None => {
                let percent: f64 = word
                    .strip_suffix('%')?
                    .parse()
                    .ok()
                    .filter(|&it| it >= 0.0)?;
                advice.percent = Some(MAX_PERCENT.min(percent.ceil() as u32));
            }
        },
    }
    Some(())
}

fn is_line_end(byte: &u8) -> bool {
    b"\r\n".contains(byte)
}
