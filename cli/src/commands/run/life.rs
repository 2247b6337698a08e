//! The life of `podpick run`, from its Envoys' start to their last request.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use podpick_admin::Admin;
use podpick_standalone::handover::{Handover, RestartRequest, Standing};
use podpick_standalone::supervisor::drain;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use crate::signals::StopSignals;

const READY_POLL: Duration = Duration::from_millis(20);
/// Nobody waits for a podpick that has been replaced, so its streams get at least this long.
const GRACE_WHEN_REPLACED: Duration = Duration::from_secs(3600);
/// Closing a connection just as its client sends a request would fail that. A client that has been quiet for this long is
/// unlikely to, and a busier one is told with its next response to connect anew.
const QUIET_WHEN_REPLACED: Duration = Duration::from_secs(5);

/// SIGUSR2 asks for a restart too, since a package's script knows neither the admin port nor the token.
pub fn restart_channel() -> std::io::Result<(mpsc::Sender<RestartRequest>, mpsc::Receiver<RestartRequest>)> {
    let (sender, receiver) = mpsc::channel(1);
    let (mut signals, on_signal) = (signal(SignalKind::user_defined2())?, sender.clone());
    tokio::spawn(async move {
        while signals.recv().await.is_some() {
            let _ = on_signal.send(oneshot::channel().0).await;
        }
    });
    Ok((sender, receiver))
}

pub struct Life {
    pub admin: Arc<Admin>,
    pub handover: Handover,
    pub standing: Standing,
    pub restart_requests: mpsc::Receiver<RestartRequest>,
    pub signals: StopSignals,
    pub grace: Duration,
}

impl Life {
    /// Returns when the Envoys are to be stopped.
    pub async fn until_over(self) -> anyhow::Result<()> {
        let Self { admin, handover, standing, restart_requests, mut signals, grace } = self;
        let until_replaced = async {
            // One that is told to stop just as it becomes ready has streams to finish, and ports for a successor.
            let is_leaving = || matches!(standing, Standing::Alone(_)) && handover.is_stopping();
            while !admin.envoys_can_route().await && !is_leaving() {
                sleep(READY_POLL).await;
            }
            let door = match standing {
                Standing::Alone(door) => door,
                Standing::Succeeding(predecessor) => handover.take_over(predecessor).await?,
            };
            handover.until_taken_over(door, restart_requests).await;
            anyhow::Ok(())
        };
        let mut until_replaced = pin!(until_replaced.fuse());
        let (grace, quiet) = tokio::select! {
            replaced = &mut until_replaced => {
                replaced?;
                (grace.max(GRACE_WHEN_REPLACED), QUIET_WHEN_REPLACED)
            }
            () = signals.next() => (grace, Duration::ZERO),
        };
        tracing::info!(
            "finishing open requests, for up to {}. Signal again to stop now",
            humantime::format_duration(grace)
        );
        let finish = async {
            drain::stop_listening(&admin.envoys).await;
            drain::until_idle(&admin.envoys, quiet).await;
        };
        // A successor may yet come for the admin port.
        let serve_successors = until_replaced.then(|_| std::future::pending());
        tokio::select! {
            () = finish => {}
            () = signals.next() => {}
            () = sleep(grace) => tracing::warn!("--grace is over, so the open requests are cut"),
            () = serve_successors => {}
        }
        Ok(())
    }
}
