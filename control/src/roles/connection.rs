//! The thread from which a role talks to the API server.

use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::Config;
use ringway_kube::client::Api;
use ringway_kube::events::Recorder;
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::{self, Kind, Selector, Update};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::timeout;

use crate::error::CommandError;
use crate::task;

/// How many updates may wait for a role.
pub(super) const QUEUE: usize = 1024;

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Connection {
    pub(super) api: Api,
    pub(super) sync_status: Arc<SyncStatus>,
    pub(super) runtime: Handle,
}

impl Connection {
    /// Reads the credentials, and asks for nothing yet.
    pub(super) async fn open(
        config: &Config,
        sync_status: Arc<SyncStatus>,
    ) -> Result<Self, CommandError> {
        let runtime = task::runtime_thread("kubernetes")
            .and_then(|runtime| task::reserve_blocking_thread(&runtime).map(|()| runtime))
            .map_err(|error| CommandError::Runtime(format!("cannot start a thread: {error}")))?;
        let settings = &config.settings;
        let (file, server) = (settings.kubeconfig.0.clone(), settings.api_server.0.clone());
        let api = runtime.spawn(async move { Api::new(file.as_deref(), server).await });
        let no_answer = format!(
            "its credential files or its exec plugin do not answer within {CREDENTIALS_TIMEOUT:?}"
        );
        let api = timeout(CREDENTIALS_TIMEOUT, api)
            .await
            .map_err(|_| config.explicit.error("kubeconfig", no_answer))?
            .map_err(|error| CommandError::Runtime(error.to_string()))?
            .map_err(|cause| config.explicit.error("kubeconfig", cause))?;
        Ok(Self {
            api,
            sync_status,
            runtime,
        })
    }

    /// Follows `T` for as long as anyone takes the updates.
    pub(super) fn follow<T: Kind, M: Send + 'static>(
        &self,
        selector: Selector,
        updates: &mpsc::Sender<M>,
        wrap: fn(Update<T>) -> M,
    ) {
        let (api, sync_status, updates) =
            (self.api.clone(), self.sync_status.clone(), updates.clone());
        self.runtime.spawn(async move {
            tokio::select! {
                () = updates.closed() => {}
                never = watch::follow(api, sync_status, selector, &updates, wrap) => never,
            }
        });
    }

    /// `host` is shown as the Events' source.
    pub(super) fn recorder(&self, host: &str) -> Recorder {
        let _entered = self.runtime.enter();
        Recorder::start(self.api.clone(), host.to_owned(), self.sync_status.clone())
    }
}
