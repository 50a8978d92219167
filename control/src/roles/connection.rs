//! A role's connection to the API server, which has a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::Config;
use ringway_kube::client::Api;
use ringway_kube::events::Recorder;
use ringway_kube::objects::Kind;
use ringway_kube::store::Store;
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::{self, Selector, Update};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::error::CommandError;
use crate::state_file::{Owner, StateFile};
use crate::task;

/// How many watch events may wait for a role.
const QUEUE_LEN: usize = 1024;

const CREDENTIALS_TIMEOUT: Duration = Duration::from_secs(60);

/// A role's client of the API server. Its watches deliver events of type `E`.
pub(super) struct Connection<E> {
    pub(super) api: Api,
    pub(super) sync_status: Arc<SyncStatus>,
    pub(super) runtime: Handle,
    /// How many events have been received since the role last counted them as applied.
    pub(super) received: usize,
    /// The copy for the state file, if there is one.
    store: Option<Arc<Store>>,
    sender: mpsc::Sender<E>,
    receiver: mpsc::Receiver<E>,
}

impl<E: Send + 'static> Connection<E> {
    /// Starts the thread, and reads the credentials and the state file. No request is sent yet.
    pub(super) async fn open(
        config: &Config,
        sync_status: Arc<SyncStatus>,
        state_file: &StateFile,
    ) -> Result<Self, CommandError> {
        let runtime = task::runtime_thread("kubernetes")
            .and_then(|runtime| task::reserve_blocking_thread(&runtime).map(|()| runtime))
            .map_err(|error| CommandError::Runtime(format!("cannot start a thread: {error}")))?;
        let settings = &config.settings;
        let file = settings.kubeconfig.0.clone();
        let server = settings.api_server.0.clone();
        let api = runtime.spawn(async move { Api::new(file.as_deref(), server).await });
        let api = finish_loading(config, api).await?;
        let opened = state_file.open(Owner::of_role(settings, &api));
        // With a stored state to serve, credentials that fail are left to the watches to retry.
        // A plugin's own server may be as unreachable as the API server.
        if !opened.as_ref().is_some_and(|opened| opened.has_earlier) {
            let api = api.clone();
            let loading = runtime.spawn(async move { api.load_credentials().await });
            finish_loading(config, loading).await?;
        }
        let (sender, receiver) = mpsc::channel(QUEUE_LEN);
        Ok(Self {
            api,
            sync_status,
            runtime,
            received: 0,
            store: opened.map(|opened| opened.store),
            sender,
            receiver,
        })
    }

    /// Watches the selected objects until the connection is dropped.
    pub(super) fn follow<T: Kind>(&self, selector: Selector, wrap: fn(Update<T>) -> E) {
        let api = self.api.clone();
        let sync_status = self.sync_status.clone();
        let store = self.store.clone().inspect(|store| store.expect::<T>());
        let sender = self.sender.clone();
        self.runtime.spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                never = watch::follow(api, sync_status, store, selector, &sender, wrap) => never,
            }
        });
    }

    /// Waits for an event, and returns all that are queued. It is cancel safe.
    pub(super) async fn next_events(&mut self) -> Vec<E> {
        let mut events = Vec::new();
        self.received += self.receiver.recv_many(&mut events, QUEUE_LEN).await;
        events
    }

    /// Starts a recorder of Events, with `host` as their source.
    pub(super) fn recorder(&self, host: &str) -> Recorder {
        let _entered = self.runtime.enter();
        Recorder::start(self.api.clone(), host.to_owned(), self.sync_status.clone())
    }
}

/// Waits for a task that reads credentials, and blames its failure on the key `kubeconfig`.
async fn finish_loading<T>(
    config: &Config,
    task: JoinHandle<Result<T, String>>,
) -> Result<T, CommandError> {
    let no_answer = format!("its credential files do not answer within {CREDENTIALS_TIMEOUT:?}");
    let result = timeout(CREDENTIALS_TIMEOUT, task)
        .await
        .map_err(|_| config.explicit.error("kubeconfig", no_answer))?
        .map_err(|error| CommandError::Runtime(error.to_string()))?;
    Ok(result.map_err(|cause| config.explicit.error("kubeconfig", cause))?)
}
