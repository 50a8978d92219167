//! Tests of the reconciler alone, with one worker and sockets on loopback.

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use ringway_config::load::{Config, Sources};
use ringway_config::schema::{Change, Desired};
use ringway_lb::{
    Backend, BindError, CloseReason, DataPlane, Engine, EngineChoice, ListenSocket, Observer, Port,
    Session, Status, WorkerEvent,
};
use tokio::runtime::Runtime;

use super::Override;
use super::{Event, Reconciler};
use crate::dns::{Outcome, Query, Record};
use crate::modes::Modes;
use crate::protocol::handover::ControlState;
use crate::task;
use crate::views::PoolView;

/// The tests write this port to mean port 0, which a configuration cannot name.
const ANY_PORT: u16 = 1;
const DNS_NAME: &str = "localhost";

struct Unobserved;

impl Observer for Unobserved {
    fn notice(&self, _: WorkerEvent) {}
    fn session_ended(&self, _: Session, _: CloseReason) {}
}

struct Fixture {
    reconciler: Reconciler,
    /// Never run, so that no probe, look-up or timer happens and the tests supply every event.
    runtime: Runtime,
}

impl Fixture {
    fn new() -> Self {
        let runtime = task::runtime().unwrap();
        let epoll = EngineChoice::Only(Engine::Epoll);
        let plane = DataPlane::start(NonZeroUsize::MIN, epoll, Arc::new(Unobserved)).unwrap();
        let modes = Modes::new(&load(&web(&["127.0.0.1:81"])).settings);
        let (reconciler, _) = Reconciler::new(
            Arc::new(plane),
            Arc::default(),
            Arc::new(modes),
            Arc::default(),
            runtime.handle().clone(),
        );
        Self {
            reconciler,
            runtime,
        }
    }

    fn serving(toml: &str) -> Self {
        let mut fixture = Self::new();
        fixture.apply(toml);
        fixture
    }

    fn change_to(&self, toml: &str) -> Change {
        let mut next: Desired = load(toml).desired;
        for listener in next.listeners.values_mut() {
            for listen in &mut Arc::make_mut(listener).listen {
                if *listen.ports.start() == ANY_PORT {
                    listen.ports = 0..=0;
                }
            }
        }
        self.reconciler.desired().change_to(&next)
    }

    fn apply(&mut self, toml: &str) {
        let _runtime = self.runtime.enter();
        let change = self.change_to(toml);
        let bound = self.reconciler.bind(&change).map_err(|error| error.cause);
        self.reconciler.commit(change, bound.unwrap(), false);
    }

    fn resolve(&mut self, outcome: Outcome) {
        let query = Query::Host(DNS_NAME.into());
        self.reconciler.handle(Event::Resolved(query, outcome));
        self.reconciler.publish();
    }

    fn pool(&self, name: &str) -> Arc<PoolView> {
        self.reconciler.views.lock().pools[name].clone()
    }

    /// The first backend of the pool `web`.
    fn backend(&self) -> Arc<Backend> {
        self.pool("web").serving.members()[0].backend.clone()
    }

    /// The members of the pool `web` in the snapshot, each as its address and status.
    fn members(&self) -> Vec<String> {
        let key = self.reconciler.pools["web"].key;
        let members = self.reconciler.snapshot.pools.get(key).unwrap().members();
        let describe = |member: &ringway_lb::Member| {
            let status = match member.status {
                Status::Up => "up",
                Status::Draining => "draining",
                Status::Down => "down",
            };
            format!("{} {status}", member.backend.address)
        };
        members.iter().map(describe).collect()
    }

    /// The ports that a listener has in the snapshot.
    fn ports(&self, listener: &str) -> Vec<Arc<Port>> {
        let ports = self.reconciler.snapshot.ports.iter().map(|(_, port)| port);
        let own = ports.filter(|port| port.listener.state.name == listener);
        own.cloned().collect()
    }

    fn socket(&self, listener: &str) -> Arc<ListenSocket> {
        self.ports(listener)[0].socket.clone()
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.reconciler.plane.stop(Duration::from_secs(5));
    }
}

fn load(toml: &str) -> Config {
    Sources::default().load(&toml.as_bytes().into()).unwrap()
}

/// A listener and a pool of one name.
fn service(name: &str, listen: &[&str], backends: &[&str]) -> String {
    format!(
        "[listener.{name}]\nlisten = {listen:?}\npool = {name:?}\n\
         [pool.{name}]\nbackends = {backends:?}\n"
    )
}

fn web(backends: &[&str]) -> String {
    service("web", &["127.0.0.1:1"], backends)
}

/// The pool `web` with one backend, which has a name.
fn web_named(name: &str) -> String {
    let backend = format!("{{ name = {name:?}, address = \"127.0.0.1:81\" }}");
    web(&["BACKEND"]).replace("\"BACKEND\"", &backend)
}

/// A socket that holds a port, and a service `api` with a free address and then that one.
fn api_with_taken_port() -> (TcpListener, String) {
    let owner = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = owner.local_addr().unwrap().to_string();
    let api = service("api", &["127.0.0.2:1", &taken], &["127.0.0.1:91"]);
    (owner, api)
}

fn answer(ips: &[&str]) -> Outcome {
    let record = |ip: &&str| Record {
        ip: ip.parse().unwrap(),
        zone: 0,
        host: DNS_NAME.into(),
        service: None,
    };
    Ok(ips.iter().map(record).collect())
}

#[test]
fn a_change_leaves_other_listeners_and_pools_untouched() {
    let api = |backend| service("api", &["127.0.0.2:1"], &[backend]);
    let mut lb = Fixture::serving(&(web(&["127.0.0.1:81"]) + &api("127.0.0.1:91")));
    let port = lb.ports("web").remove(0);
    let view = lb.reconciler.views.lock().listeners["web"].clone();
    let web_pool = lb.pool("web");
    let api_pool = lb.pool("api");

    lb.apply(&(web(&["127.0.0.1:81"]) + &api("127.0.0.1:92")));

    assert!(Arc::ptr_eq(&port, &lb.ports("web")[0]));
    assert!(Arc::ptr_eq(
        &view,
        &lb.reconciler.views.lock().listeners["web"]
    ));
    assert!(Arc::ptr_eq(&web_pool, &lb.pool("web")));
    assert!(!Arc::ptr_eq(&api_pool.serving, &lb.pool("api").serving));
}

#[test]
fn a_socket_stays_while_any_listener_has_its_address() {
    let mut lb = Fixture::serving(&web(&["127.0.0.1:81"]));
    let socket = lb.socket("web");

    lb.apply(&service("api", &["127.0.0.1:1"], &["127.0.0.1:91"]));
    assert!(Arc::ptr_eq(&socket, &lb.socket("api")));
    assert!(lb.ports("web").is_empty());

    lb.apply(&service("api", &["127.0.0.2:1"], &["127.0.0.1:91"]));
    assert_eq!(lb.ports("api").len(), 1);
    assert!(!Arc::ptr_eq(&socket, &lb.socket("api")));
}

#[test]
fn a_failed_bind_changes_nothing() {
    let lb = Fixture::serving(&web(&["127.0.0.1:81"]));
    let port = lb.ports("web").remove(0);
    let (_owner, api) = api_with_taken_port();

    let change = lb.change_to(&(web(&["127.0.0.1:82"]) + &api));
    let error = lb.reconciler.bind(&change).err().unwrap();

    assert_eq!(&*error.listener, "api");
    assert!(matches!(error.cause, BindError::InUse(_)));
    assert!(lb.ports("api").is_empty());
    assert!(Arc::ptr_eq(&port, &lb.ports("web")[0]));
    assert_eq!(lb.members(), ["127.0.0.1:81 up"]);
    assert_eq!(lb.reconciler.views.lock().listeners.len(), 1);
}

#[test]
fn best_effort_skips_only_the_address_that_fails() {
    let mut lb = Fixture::serving(&web(&["127.0.0.1:81"]));
    let (owner, api) = api_with_taken_port();

    let change = lb.change_to(&(web(&["127.0.0.1:82"]) + &api));
    let failures = lb.reconciler.apply_best_effort(change);

    let skipped: Vec<_> = failures.iter().map(|(at, _)| at.local()).collect();
    assert_eq!(skipped, [owner.local_addr().unwrap()]);
    assert_eq!(lb.ports("api").len(), 1);
    assert_eq!(
        lb.socket("api").address().local().ip().to_string(),
        "127.0.0.2"
    );
    assert_eq!(lb.members(), ["127.0.0.1:82 up"]);
}

#[test]
fn a_renamed_backend_keeps_its_connection_count_and_its_drain() {
    let mut lb = Fixture::serving(&web_named("old"));
    let old = lb.backend();
    lb.reconciler
        .set_backends("web", "old", Override::Drained(true))
        .unwrap();

    lb.apply(&web_named("new"));

    let new = lb.backend();
    assert_eq!(new.name, "new");
    assert!(Arc::ptr_eq(&old.stats.active, &new.stats.active));
    assert_eq!(lb.members(), ["127.0.0.1:81 draining"]);
}

#[test]
fn a_backend_that_returns_is_the_same_one() {
    let mut lb = Fixture::serving(&web(&["127.0.0.1:81"]));
    // This reference stands for a connection that outlives the removal.
    let first = lb.backend();

    lb.apply(&web(&["127.0.0.1:82"]));
    assert_eq!(lb.members(), ["127.0.0.1:82 up"]);
    lb.apply(&web(&["127.0.0.1:81"]));

    assert!(Arc::ptr_eq(&first, &lb.backend()));
}

#[test]
fn a_drain_outlives_a_change_until_it_is_resumed() {
    let mut lb = Fixture::serving(&web(&["127.0.0.1:81"]));
    let names = lb
        .reconciler
        .set_backends("web", "127.0.0.1:81", Override::Drained(true))
        .unwrap();
    assert_eq!(names, ["127.0.0.1:81"]);

    lb.apply(&web(&["127.0.0.1:81", "127.0.0.1:82"]));
    assert_eq!(lb.members(), ["127.0.0.1:81 draining", "127.0.0.1:82 up"]);

    lb.reconciler
        .set_backends("web", "127.0.0.1:81", Override::Drained(false))
        .unwrap();
    assert_eq!(lb.members(), ["127.0.0.1:81 up", "127.0.0.1:82 up"]);
}

#[test]
fn a_drain_of_nothing_names_what_is_missing() {
    let mut lb = Fixture::serving(&web_named("blue"));
    let mut error = |pool, backend| {
        lb.reconciler
            .set_backends(pool, backend, Override::Drained(true))
            .unwrap_err()
            .to_string()
    };
    let no_pool = error("wbe", "blue");
    assert!(
        no_pool.starts_with("there is no pool \"wbe\"; "),
        "{no_pool}"
    );
    let no_backend = error("web", "bleu");
    assert!(
        no_backend.starts_with("pool \"web\" has no backend \"bleu\"; "),
        "{no_backend}"
    );
    assert_eq!(lb.members(), ["127.0.0.1:81 up"]);
}

#[test]
fn members_follow_dns_answers_and_outlive_a_failed_lookup() {
    let mut lb = Fixture::serving(&web(&["localhost:81"]));
    assert!(lb.reconciler.is_starting());
    assert!(lb.members().is_empty());

    lb.resolve(answer(&["127.0.0.1", "127.0.0.2"]));
    assert!(!lb.reconciler.is_starting());
    assert_eq!(lb.members(), ["127.0.0.1:81 up", "127.0.0.2:81 up"]);

    lb.resolve(answer(&["127.0.0.3"]));
    assert_eq!(lb.members(), ["127.0.0.3:81 up"]);

    lb.resolve(Err("timed out".into()));
    assert_eq!(lb.members(), ["127.0.0.3:81 up"]);
    assert_eq!(
        lb.pool("web").unresolved,
        [("localhost:81".into(), "timed out".into())]
    );
}

#[test]
fn a_drained_name_drains_its_new_addresses() {
    let mut lb = Fixture::serving(&web(&["localhost:81"]));
    lb.resolve(answer(&["127.0.0.1"]));
    lb.reconciler
        .set_backends("web", DNS_NAME, Override::Drained(true))
        .unwrap();

    lb.resolve(answer(&["127.0.0.2"]));

    assert_eq!(lb.members(), ["127.0.0.2:81 draining"]);
}

#[test]
fn health_drains_and_dns_answers_survive_a_handover() {
    let toml = web(&["localhost:81"]) + "health = \"tcp\"\n";
    let mut old = Fixture::serving(&toml);
    let runtime = old.runtime.handle().clone();
    let _runtime = runtime.enter();
    old.resolve(answer(&["127.0.0.1", "127.0.0.2", "127.0.0.3"]));
    for (backend, up) in old.pool("web").backends.iter().zip([true, true, false]) {
        backend.health.as_ref().unwrap().state().up = Some(up);
    }
    old.reconciler.handle(Event::HealthChanged("web".into()));
    old.reconciler
        .set_backends("web", "127.0.0.2:81", Override::Drained(true))
        .unwrap();
    let expected = [
        "127.0.0.1:81 up",
        "127.0.0.2:81 draining",
        "127.0.0.3:81 down",
    ];
    assert_eq!(old.members(), expected);

    let payload = old.reconciler.handover_payload(ControlState::default());
    let json = serde_json::to_string(&payload.control_state).unwrap();
    let saved: ControlState = serde_json::from_str(&json).unwrap();
    let mut new = Fixture::new();
    new.reconciler.inherit(saved.pools, saved.names).unwrap();
    new.apply(&toml);

    assert_eq!(new.members(), expected);
    assert!(!new.reconciler.is_starting());
    assert!(Arc::ptr_eq(&payload.ports[0].1, &old.socket("web")));
}
