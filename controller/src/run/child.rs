//! Keeps one Envoy running.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::bail;
use http::Method;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::launcher::Launcher;
use crate::admin::Children;
use crate::admin::status::EnvoyStatus;
use crate::commands::client::fetch;
use crate::hub::lock;

const RESTART_PAUSE: Duration = Duration::from_millis(500);
const STOP_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Child {
    pub launcher: Launcher,
    pub bootstrap: PathBuf,
    pub children: Children,
    pub index: usize,
}

impl Child {
    /// Restarts an Envoy that dies. One that never got to listen would only fail again, and is an error.
    pub async fn supervise(self, mut stopping: watch::Receiver<bool>) -> anyhow::Result<()> {
        let admin_file = self.bootstrap.with_extension("admin");
        let (listen, node) = self.update(|status| (status.listen, status.node.clone()));
        let mut has_listened = false;
        while !*stopping.borrow() {
            let _ = std::fs::remove_file(&admin_file);
            let mut process =
                self.launcher.spawn(node.trim_end_matches('#'), &self.bootstrap, &admin_file)?;
            let group = process.id().map(|pid| Pid::from_raw(pid as i32));
            let signal_group = |signal| group.map(|group| killpg(group, signal));
            self.update(|status| status.pid = process.id());
            let watch_start = async {
                let admin = wait_until_listening(&admin_file, listen).await;
                self.update(|status| (status.admin, status.listening) = (Some(admin), true));
                tracing::info!("taking requests on http://{listen}");
                has_listened = true;
                std::future::pending().await
            };
            let exit = tokio::select! {
                exit = process.wait() => Some(exit?),
                _ = stopping.changed() => None,
                never = watch_start => never,
            };
            if exit.is_none() {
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
                Some(exit) => {
                    tracing::error!("the Envoy for {listen} stopped ({exit}); starting another");
                    sleep(RESTART_PAUSE).await;
                }
                None => break,
            }
        }
        Ok(())
    }

    fn update<T>(&self, change: impl FnOnce(&mut EnvoyStatus) -> T) -> T {
        change(&mut lock(&self.children.0)[self.index])
    }
}

/// Returns Envoy's admin address once its workers are up.
async fn wait_until_listening(admin_file: &Path, listen: SocketAddr) -> SocketAddr {
    loop {
        if let Some(admin) =
            std::fs::read_to_string(admin_file).ok().and_then(|text| text.trim().parse::<SocketAddr>().ok())
            && fetch(&admin.to_string(), Method::GET, "/ready", Vec::new()).await.is_ok()
            && tokio::net::TcpStream::connect(listen).await.is_ok()
        {
            return admin;
        }
        sleep(Duration::from_millis(20)).await;
    }
}
