//! Credentials that change while we run: a token file, or the output of an exec plugin.
//!
//! kube-rs would read and run these itself, but with no deadline, and partly on the thread of the
//! watches.

use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use hyper::header::HeaderValue;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig};
use ringway_host::blocking::BlockingPool;
use ringway_host::files;
use rustix::process::{Pid, Signal, kill_process_group};
use serde::Deserialize;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio::process::Command;
use tokio::time::{Instant, timeout};
use tracing::warn;

/// The kubelet replaces a token well before it expires, and client-go reads it this often.
const TOKEN_FILE_LIFE: Duration = Duration::from_secs(60);
/// How long before their expiry a plugin's credentials are renewed.
const EXPIRY_MARGIN: Duration = Duration::from_secs(60);
/// The life of credentials that name no expiry. A refusal ends it early.
const MAX_LIFE: Duration = Duration::from_hours(24);
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BYTES: u64 = 1 << 20;

pub(super) static THREADS: BlockingPool = BlockingPool::new("credentials", 4);

pub(super) enum Source {
    TokenFile(PathBuf),
    Plugin(Box<ExecConfig>),
}

pub(super) struct Credentials {
    pub(super) authorization: Option<HeaderValue>,
    /// A client certificate and its key, in PEM.
    pub(super) identity: Option<(String, String)>,
    pub(super) renew_at: Instant,
}

#[derive(Deserialize)]
struct ExecCredential {
    status: ExecStatus,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ExecStatus {
    token: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    expiration_timestamp: Option<String>,
}

impl Source {
    /// Takes the token file and the plugin out of `user`. Returns the one that applies, unless
    /// fixed credentials come first.
    pub(super) fn take_from(user: &mut AuthInfo) -> Option<Self> {
        let file = user.token_file.take().map(|it| Self::TokenFile(it.into()));
        let plugin = user.exec.take().map(|it| Self::Plugin(Box::new(it)));
        let has_password = user.username.is_some() && user.password.is_some();
        let is_fixed = user.auth_provider.is_some() || has_password || user.token.is_some();
        file.or(plugin).filter(|_| !is_fixed)
    }

    /// Replaces `current` with new credentials. A token file that can no longer be read keeps its
    /// last token, as in client-go.
    pub(super) async fn renew(&self, current: &mut Option<Credentials>) -> Result<(), String> {
        match self {
            Self::TokenFile(path) => match (read_token(path.clone()).await, current.as_mut()) {
                (Ok(fresh), _) => *current = Some(fresh),
                (Err(cause), Some(old)) => {
                    warn!(path = %path.display(), cause, "cannot read the token again; keeping the last one");
                    old.renew_at = Instant::now() + TOKEN_FILE_LIFE;
                }
                (Err(cause), None) => {
                    return Err(format!("cannot read {}: {cause}", path.display()));
                }
            },
            Self::Plugin(plugin) => {
                let program = plugin.command.as_deref().unwrap_or_default();
                let fresh = ask_plugin(program, plugin).await;
                let explain = |cause| format!("the exec plugin {program:?} {cause}");
                *current = Some(fresh.map_err(explain)?);
            }
        }
        Ok(())
    }
}

async fn read_token(path: PathBuf) -> Result<Credentials, String> {
    let bytes = THREADS.run(move || files::read(&path, MAX_BYTES)).await;
    let bytes = bytes.map_err(|error| error.to_string())?;
    let bytes = bytes.map_err(|error| error.to_string())?;
    let token = bearer(&String::from_utf8_lossy(&bytes)).ok_or("it holds no token")?;
    Ok(Credentials {
        authorization: Some(token),
        identity: None,
        renew_at: Instant::now() + TOKEN_FILE_LIFE,
    })
}

async fn ask_plugin(program: &str, plugin: &ExecConfig) -> Result<Credentials, String> {
    let output = run_plugin(program, plugin).await?;
    // The parser's message is left out, since it may quote a token. client-go takes YAML too.
    let answer = serde_saphyr::from_slice(&output);
    let ExecCredential { status } = answer.map_err(|_| "has printed no ExecCredential")?;
    let expiry = status
        .expiration_timestamp
        .map(|it| it.parse::<Timestamp>());
    let expiry = expiry.transpose();
    let expiry = expiry.map_err(|_| "has printed an invalid expirationTimestamp")?;
    let life = expiry.map_or(MAX_LIFE, |expiry| {
        let left = Duration::try_from(Timestamp::now().duration_until(expiry));
        let left = left.unwrap_or_default().min(MAX_LIFE);
        left.saturating_sub(EXPIRY_MARGIN).max(left / 2)
    });
    let credentials = Credentials {
        authorization: status.token.as_deref().and_then(bearer),
        identity: status.client_certificate_data.zip(status.client_key_data),
        renew_at: Instant::now() + life,
    };
    if credentials.authorization.is_none() && credentials.identity.is_none() {
        return Err("has printed neither a token nor a certificate with its key".into());
    }
    Ok(credentials)
}

/// Runs the plugin, and returns its output. Its errors go to our standard error.
async fn run_plugin(program: &str, plugin: &ExecConfig) -> Result<Vec<u8>, String> {
    let mut spec = json!({"interactive": false});
    if plugin.provide_cluster_info {
        spec["cluster"] = json!(plugin.cluster);
    }
    let info = json!({"kind": "ExecCredential", "apiVersion": plugin.api_version, "spec": spec});
    let variables = plugin.env.iter().flatten();
    let mut command = Command::new(program);
    command
        .args(plugin.args.iter().flatten())
        .envs(variables.filter_map(|it| it.get("name").zip(it.get("value"))))
        .env("KUBERNETES_EXEC_INFO", info.to_string())
        .process_group(0)
        .kill_on_drop(true)
        .stdin(Stdio::null())
        .stdout(Stdio::piped());
    for name in plugin.drop_env.iter().flatten() {
        command.env_remove(name);
    }
    let cannot_run = |error| format!("cannot be run: {error}");
    let mut child = command.spawn().map_err(cannot_run)?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let stdout = child.stdout.take().expect("it is piped");
    let mut output = Vec::new();
    let finished = timeout(PLUGIN_TIMEOUT, async {
        stdout.take(MAX_BYTES).read_to_end(&mut output).await?;
        child.wait().await
    });
    match finished.await {
        Ok(Ok(status)) if status.success() => Ok(output),
        Ok(Ok(status)) => Err(format!("has failed with {status}")),
        Ok(Err(error)) => Err(cannot_run(error)),
        Err(_) => {
            // The whole group is killed, since the plugin may be a wrapper script.
            let _ = group.map(|group| kill_process_group(group, Signal::KILL));
            Err(format!("does not answer within {PLUGIN_TIMEOUT:?}"))
        }
    }
}

fn bearer(token: &str) -> Option<HeaderValue> {
    let token = Some(token.trim()).filter(|token| !token.is_empty())?;
    let mut value = HeaderValue::try_from(format!("Bearer {token}")).ok()?;
    value.set_sensitive(true);
    Some(value)
}
