//! Keeps one Envoy running.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::bail;
use http::Method;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::launcher::Launcher;
use super::setup::Setup;
use podpick_common::http::fetch;

/// Keeps an Envoy that dies at once from being restarted in a tight loop.
const RESTART_PAUSE: Duration = Duration::from_millis(500);
/// How long Envoy gets between SIGTERM and SIGKILL. It has been drained by then.
const STOP_TIMEOUT: Duration = Duration::from_secs(3);
/// Short, since `run` is not ready until Envoy is.
const READY_POLL: Duration = Duration::from_millis(20);
/// A start that takes longer says so this often.
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

#[derive(Clone, Deserialize, Serialize)]
pub struct EnvoyStatus {
    pub listen: SocketAddr,
    /// The start of its gateway's id.
    pub node: String,
    pub pid: Option<u32>,
    /// Envoy's own admin port.
    pub admin: Option<SocketAddr>,
    pub listening: bool,
    pub draining: bool,
    /// When its present process began.
    #[serde(skip)]
    pub started: Option<Instant>,
}

impl EnvoyStatus {
    pub fn not_started(listen: SocketAddr) -> Self {
        let node = format!("podpick@{listen}#");
        Self { listen, node, pid: None, admin: None, listening: false, draining: false, started: None }
    }

    pub fn node_id(&self) -> &str {
        self.node.trim_end_matches('#')
    }
}

pub struct Child {
    pub launcher: Launcher,
    pub setup: Arc<Mutex<Setup>>,
    /// The status of all Envoys. This one's is at `index`.
    pub envoys: watch::Sender<Vec<EnvoyStatus>>,
    pub index: usize,
}

impl Child {
    /// Restarts an Envoy that dies. One that never got to listen would only fail again, and is an error.
    pub async fn supervise(self, mut stopping: watch::Receiver<bool>) -> anyhow::Result<()> {
        let envoy @ EnvoyStatus { listen, .. } = self.status();
        let mut has_listened = false;
        while !*stopping.borrow() {
            let (mut process, admin_file) = match self.start(envoy.node_id(), listen) {
                Ok(started) => started,
                Err(error) if has_listened => {
                    tracing::error!("cannot start another Envoy for {listen}, and will try again: {error:#}");
                    sleep(RESTART_PAUSE).await;
                    continue;
                }
                Err(error) => return Err(error),
            };
            let group = process.id().map(|pid| Pid::from_raw(pid as i32));
            let signal_group = |signal| group.map(|group| killpg(group, signal));
            self.update(|status| (status.pid, status.started) = (process.id(), Some(Instant::now())));
            let watch_start = async {
                let admin = tokio::select! {
                    admin = wait_until_listening(&admin_file, listen) => admin,
                    never = self.show_progress() => match never {},
                };
                self.update(|status| (status.admin, status.listening) = (Some(admin), true));
                let scheme =
                    if self.setup.lock().template().certificate.is_some() { "https" } else { "http" };
                tracing::info!("taking requests on {scheme}://{listen}");
                has_listened = true;
                std::future::pending().await
            };
            let exit = tokio::select! {
                exit = process.wait() => Some(exit?),
                _ = stopping.changed() => None,
                never = watch_start => never,
            };
            if exit.is_none() {
                // Envoy would warn of each xDS request that its own stop cuts short.
                if let Some(admin) = self.status().admin {
                    let _ = timeout(
                        STOP_TIMEOUT,
                        fetch(&admin.to_string(), Method::POST, "/logging?level=error"),
                    )
                    .await;
                }
                signal_group(Signal::SIGTERM);
                let _ = timeout(STOP_TIMEOUT, process.wait()).await;
            }
            // Under func-e, Envoy is a grandchild.
            signal_group(Signal::SIGKILL);
            process.wait().await?;
            self.update(|status| (status.pid, status.admin, status.listening) = (None, None, false));
            match exit {
                Some(exit) if !has_listened => {
                    bail!("Envoy stopped before it could listen on {listen} ({exit}). Its log is above")
                }
                Some(_) if self.status().draining => drop(stopping.changed().await),
                Some(exit) => {
                    tracing::error!("the Envoy for {listen} stopped ({exit}); starting another");
                    sleep(RESTART_PAUSE).await;
                }
                None => break,
            }
        }
        Ok(())
    }

    /// Also returns the file in which Envoy will write its admin address.
    fn start(&self, node: &str, listen: SocketAddr) -> anyhow::Result<(tokio::process::Child, PathBuf)> {
        let bootstrap = self.setup.lock().prepare(self.index, node, listen)?;
        let admin_file = bootstrap.with_extension("admin");
        let _ = std::fs::remove_file(&admin_file);
        Ok((self.launcher.spawn(node, &bootstrap, &admin_file)?, admin_file))
    }

    async fn show_progress(&self) -> Infallible {
        let (version, start) = (self.launcher.version, Instant::now());
        tracing::info!("starting Envoy {version}");
        loop {
            sleep(PROGRESS_EVERY).await;
            tracing::info!("Envoy is still loading the filter, after {} s", start.elapsed().as_secs());
        }
    }

    fn status(&self) -> EnvoyStatus {
        self.envoys.borrow()[self.index].clone()
    }

    fn update(&self, change: impl FnOnce(&mut EnvoyStatus)) {
        self.envoys.send_modify(|envoys| change(&mut envoys[self.index]));
    }
}

/// Returns Envoy's admin address once its workers are up.
pub async fn wait_until_listening(admin_file: &Path, listen: SocketAddr) -> SocketAddr {
    loop {
        if let Some(admin) =
            std::fs::read_to_string(admin_file).ok().and_then(|text| text.trim().parse::<SocketAddr>().ok())
            && fetch(&admin.to_string(), Method::GET, "/ready").await.is_ok()
            && tokio::net::TcpStream::connect(listen).await.is_ok()
        {
            return admin;
        }
        sleep(READY_POLL).await;
    }
}
