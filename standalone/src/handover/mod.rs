//! Lets a new podpick take over from a running one. docs/architecture.md has the steps and their reasons.

mod channel;
mod spawn;
mod steering;

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use futures::future::{OptionFuture, join_all};
use podpick_common::port::Port;
use podpick_controller::Controller;
use sd_notify::NotifyState;
use tokio::sync::{mpsc, oneshot, watch};

pub use self::channel::Predecessor;
use self::channel::{Door, Greeting, Successor};
use self::spawn::Spawned;
pub use self::spawn::{TAKE_OVER_VARIABLE, spawn_detached};
use crate::supervisor::{EnvoyStatus, drain};

/// Asks for a restart. The answer is the id of the process that has taken over, or why none has.
pub type RestartRequest = oneshot::Sender<Result<u32, String>>;

/// How a podpick that is starting stands with its ports.
pub enum Standing {
    /// It has them.
    Alone(Door),
    /// It gets them once it can route.
    Succeeding(Predecessor),
}

pub struct Handover {
    pub controller: Arc<Controller>,
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    /// Each Envoy has a socket for each worker.
    pub workers: u32,
    pub admin_port: Port,
    /// That of `--grpc`, if the flag is given.
    pub grpc_port: Option<Port>,
}

impl Handover {
    /// Opens the ports that no predecessor has, so that a busy one ends us while that one still serves.
    pub async fn open_free_ports(&self, predecessor: Option<Predecessor>) -> anyhow::Result<Standing> {
        let Some(predecessor) = predecessor else { return self.open_ports().await.map(Standing::Alone) };
        if let Some(port) = &self.grpc_port
            && predecessor.greeting.grpc_port != Some(port.address().port().into())
        {
            port.open().await?;
        }
        Ok(Standing::Succeeding(predecessor))
    }

    /// The door opens with the ports, so that whoever finds those busy also finds us.
    async fn open_ports(&self) -> anyhow::Result<Door> {
        for port in self.ports().filter(|port| !port.is_open()) {
            port.open().await?;
        }
        tracing::info!("admin on http://{}", self.admin_port.address());
        Ok(Door::open(self.admin_port.address()))
    }

    /// Call it once our Envoys can route.
    pub async fn take_over(&self, predecessor: Predecessor) -> anyhow::Result<Door> {
        let pid = predecessor.greeting.pid;
        // When its sockets close, the last of ours move to their places. The first of ours stays where it is.
        self.steer(|listen| predecessor.sockets_on(listen)..predecessor.sockets_on(listen) + 1).await;
        predecessor.relieve().await;
        tracing::info!("took over from process {pid}");
        self.open_ports().await
    }

    /// Serves restarts and successors, and returns once one of those has our ports.
    pub async fn until_taken_over(&self, door: Door, mut restarts: mpsc::Receiver<RestartRequest>) {
        let (mut envoys, mut spawned) = (self.envoys.subscribe(), None::<Spawned>);
        let _ = sd_notify::notify(&[NotifyState::Ready]);
        envoys.mark_changed();
        let mut caller = None;
        let successor = loop {
            tokio::select! {
                biased;
                _ = envoys.changed() => {
                    if self.is_stopping() && let Some(spawned) = &spawned {
                        spawned.stop();
                    }
                    // An Envoy that has started anew has new sockets.
                    self.steer(|_| 0..self.workers).await;
                }
                successor = door.accept(), if caller.is_none() => {
                    caller = Some(Box::pin(successor.greet_and_wait(self.greeting())));
                }
                Some(ready) = OptionFuture::from(caller.as_mut()) => match ready {
                    Some(successor) => break successor,
                    None => caller = None,
                },
                Some(request) = restarts.recv() => self.restart(&mut spawned, request),
                Some(()) = OptionFuture::from(spawned.as_mut().map(Spawned::until_gone)) => {
                    let cause = "the restart failed, so this podpick goes on. The new one's error is in the log".to_owned();
                    self.controller.diagnostics.set_warning("restart", Some(cause.clone()));
                    answer(spawned.take(), Err(cause));
                }
            }
        };
        drop(door);
        self.give_way(successor, spawned).await;
    }

    async fn give_way(&self, successor: Successor, spawned: Option<Spawned>) {
        let pid = successor.pid;
        tracing::info!("process {pid} takes over");
        drain::stop_listening(&self.envoys).await;
        for port in self.ports() {
            port.close().await;
        }
        // Otherwise systemd would take our exit for the end of the service.
        if spawned.is_some() {
            let _ = sd_notify::notify(&[NotifyState::MainPid(pid)]);
        }
        drop(successor);
        answer(spawned, Ok(pid));
    }

    fn restart(&self, spawned: &mut Option<Spawned>, request: RestartRequest) {
        if self.is_stopping() {
            return drop(request.send(Err("it is stopping".to_owned())));
        }
        match spawned.take().map_or_else(Spawned::start, Ok) {
            Ok(new) => spawned.insert(new).askers.push(request),
            Err(error) => {
                let cause = format!("cannot restart: {error:#}");
                self.controller.diagnostics.set_warning("restart", Some(cause.clone()));
                let _ = request.send(Err(cause));
            }
        }
    }

    fn greeting(&self) -> Greeting {
        Greeting {
            pid: std::process::id(),
            is_stopping: self.is_stopping(),
            listeners: self.envoys.borrow().iter().map(|envoy| envoy.listen.to_string()).collect(),
            workers: self.workers,
            history: self.controller.relays.of(None).history(),
            grpc_port: self.grpc_port.as_ref().map(|port| port.address().port().into()),
            has_client_keys: self
                .controller
                .state()
                .is_some_and(|held| held.directory.state().client_keys.is_some()),
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.envoys.borrow().iter().any(|envoy| envoy.draining)
    }

    fn ports(&self) -> impl Iterator<Item = &Port> {
        std::iter::once(&self.admin_port).chain(&self.grpc_port)
    }

    async fn steer(&self, places: impl Fn(SocketAddr) -> Range<u32>) {
        let listening: Vec<_> = self
            .envoys
            .borrow()
            .iter()
            .filter(|envoy| envoy.listening && !envoy.draining)
            .map(|envoy| envoy.listen)
            .collect();
        let outcomes =
            join_all(listening.into_iter().map(|listen| steering::steer(listen, places(listen)))).await;
        if let Some(error) = outcomes.into_iter().find_map(Result::err) {
            tracing::info!("this system cannot steer connections, so a restart may lose a few: {error}");
        }
    }
}

fn answer(spawned: Option<Spawned>, outcome: Result<u32, String>) {
    for asker in spawned.into_iter().flat_map(|spawned| spawned.askers) {
        let _ = asker.send(outcome.clone());
    }
}
