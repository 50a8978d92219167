//! Starts the node role: checks the host, starts the watches and opens the TPROXY sockets.

use std::cell::RefCell;
use std::io::ErrorKind;
use std::sync::Arc;

use ringway_config::load::Config;
use ringway_config::load::service_defaults::Defaults;
use ringway_config::schema::{KubernetesRole, ServicePath, Settings};
use ringway_host::{Capability, kube_proxy, nftables};
use ringway_kube::node::capture::Capture;
use ringway_kube::node::host_scan::HostChanges;
use ringway_kube::node::info::Privileges;
use ringway_kube::node::rules::NodeRules;
use ringway_kube::objects::{NOT_HEADLESS, PROXY_LABEL, PROXY_NAME};
use ringway_kube::sync_status::SyncStatus;
use ringway_kube::watch::Selector;
use ringway_lb::Protocol;
use tracing::{info, warn};

use super::{NodeRole, WatchEvent};
use crate::error::CommandError;
use crate::modes::Modes;
use crate::reconcile::Reconciler;
use crate::roles::connection::Connection;
use crate::state_file::StateFile;

impl NodeRole {
    /// Starts the watches, if the node role is configured. The host is not changed until
    /// [`serve`](Self::serve).
    pub(crate) async fn start(
        config: &Config,
        reconciler: &RefCell<Reconciler>,
        modes: &Modes,
        sync_status: Arc<SyncStatus>,
        state_file: &StateFile,
    ) -> Result<Option<Self>, CommandError> {
        let (Some(KubernetesRole::Node), Some(defaults)) =
            (config.settings.kubernetes, config.service_defaults.clone())
        else {
            return Ok(None);
        };
        let settings = config.settings.clone();
        let cannot = |what, error| CommandError::Runtime(format!("cannot {what}: {error}"));
        if let Some(found) = settings.replace_kube_proxy.then(kube_proxy::find).flatten() {
            return Err(CommandError::Runtime(format!(
                "cannot replace kube-proxy: {found}"
            )));
        }
        let connection = Connection::open(config, sync_status, state_file).await?;
        start_watches(&connection, &settings)
            .map_err(|cause| config.explicit.error("kubeconfig", cause))?;

        let changes =
            HostChanges::subscribe().map_err(|e| cannot("follow the host's devices", e))?;
        let (privileges, rules) = open_capture(&mut reconciler.borrow_mut(), &defaults, modes)
            .map_err(|e| cannot("open the sockets for Service addresses", e))?;
        if settings.service_path == ServicePath::Kernel {
            if let Privileges::BindOnly(missing) = privileges {
                let cause = format!("kernel needs {missing}; provide it, or use auto");
                return Err(config.explicit.error("service_path", cause).into());
            }
        } else if let Some(missing) = privileges.missing_for_tproxy(Protocol::Udp) {
            let effect = if privileges.has_rules() {
                "UDP is served only on NodePorts and this host's addresses"
            } else {
                "only NodePorts and this host's addresses are served, and pods see the node's address"
            };
            warn!("without {missing}, {effect}");
        }
        Ok(Some(Self {
            connection,
            settings,
            defaults,
            privileges,
            rules,
            changes,
        }))
    }
}

fn start_watches(connection: &Connection<WatchEvent>, settings: &Settings) -> Result<(), String> {
    let api = &connection.api;
    if settings.replace_kube_proxy && is_in_cluster_address(api.server.host().unwrap_or_default()) {
        return Err(format!(
            "{} is the API server's Service, which nothing serves until we do; give its real address \
             with --api-server, in a kubeconfig, or in KUBERNETES_SERVICE_HOST and _PORT",
            api.server
        ));
    }
    info!(server = %api.server, node_name = settings.node_name, "following the cluster");
    // No label selector can say "without this label, or with this value of it".
    let services = if settings.replace_kube_proxy {
        Selector::All
    } else {
        Selector::Labels(format!("{PROXY_LABEL}={PROXY_NAME}"))
    };
    // EndpointSlices are not selected by that label: one that the EndpointSlice controller did not
    // create may lack its Service's labels.
    let slices = Selector::Labels(NOT_HEADLESS.to_owned());
    let node = Selector::Name(settings.node_name.clone());
    connection.follow(services, WatchEvent::Services);
    connection.follow(slices, WatchEvent::Slices);
    connection.follow(node, WatchEvent::Node);
    Ok(())
}

/// Whether `host` is the API server's own Service, by its ClusterIP or its name.
fn is_in_cluster_address(host: &str) -> bool {
    // The kubelet sets this to the ClusterIP, even where KUBERNETES_SERVICE_HOST is overridden.
    let cluster_ip = std::env::var("KUBERNETES_PORT_443_TCP_ADDR");
    cluster_ip.is_ok_and(|ip| ip == host.trim_matches(['[', ']']))
        || host == "kubernetes.default"
        || host.starts_with("kubernetes.default.svc")
}

/// Opens the TPROXY sockets that our privileges allow, and says what those privileges are.
fn open_capture(
    reconciler: &mut Reconciler,
    defaults: &Defaults,
    modes: &Modes,
) -> std::io::Result<(Privileges, Option<NodeRules>)> {
    if Capability::NetAdmin.require().is_err() {
        return Ok((Privileges::BindOnly("the capability NET_ADMIN"), None));
    }
    if nftables::find("nft").is_none() {
        return Ok((Privileges::BindOnly("the program nft"), None));
    }
    let mut sockets = reconciler.open_tproxy(Protocol::Tcp, defaults.listener())?;
    let privileges = match reconciler.open_tproxy(Protocol::Udp, defaults.listener()) {
        Ok(more) => {
            sockets.extend(more);
            Privileges::All
        }
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Privileges::NoRawSockets,
        Err(error) => return Err(error),
    };
    let capture = Capture {
        marks: modes.marks,
        route_table: modes.route_table,
        sockets,
    };
    Ok((privileges, Some(NodeRules::new(&modes.host_state, capture))))
}
