//! The faults. Each is brought about under load, and undone.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::Frame;
use nix::sys::signal::Signal;
use podpick_harness::client::{
    CHAT, Connection, chat_body, get, post_frames, streamed_chat, try_send, with_header,
};
use podpick_harness::envoy::real_pid;
use podpick_harness::eventually;
use podpick_harness::podpick::pool_of;
use podpick_harness::process::send_signal;
use podpick_sim::Fault as PodFault;
use podpick_wire::stream::{MAX_MESSAGE_BYTES, ToGateway};
use prost::Message;
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::rig::{Needs, Rig, until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    PodKilled,
    PodHung,
    PodFlapping,
    ControllerKilled,
    /// For this many milliseconds.
    ControllerFrozen(u64),
    ControllerRestarted,
    ControllerFailedOver,
    ApiServerAway(u64),
    LeaderCutOff,
    OwnerTrapped,
    OwnerStalled,
    WorkerTrapped,
    WorkerTrappedFailOpen,
    ConfigReloaded,
    ModuleReloaded,
    CorruptMessage,
    OversizedMessage,
    OutOfOrderMessage,
    NewerMessage,
    GatewayNotReading,
    SlowAndVanishingClients,
}

use Fault::*;

pub const ALL: [(Fault, &str, Needs); 25] = [
    (PodKilled, "pod killed", Needs::Nothing),
    (PodHung, "pod hung", Needs::Nothing),
    (PodFlapping, "pod flapping", Needs::Nothing),
    (ControllerKilled, "controller killed", Needs::Nothing),
    (ControllerFrozen(500), "controller frozen for 0.5 s", Needs::Nothing),
    (ControllerFrozen(3000), "controller frozen for 3 s", Needs::Nothing),
    (ControllerFrozen(8000), "controller frozen for 8 s", Needs::Nothing),
    (ControllerFrozen(35_000), "controller frozen for 35 s", Needs::Nothing),
    (ControllerRestarted, "controller restarted", Needs::Nothing),
    (ControllerFailedOver, "controller failed over", Needs::Kubernetes),
    (ApiServerAway(0), "API server restarted", Needs::Kubernetes),
    (ApiServerAway(35_000), "API server away for 35 s", Needs::Kubernetes),
    (LeaderCutOff, "only the leader loses the API server", Needs::Kubernetes),
    (OwnerTrapped, "owner trapped", Needs::Faults("FAIL_RELOAD")),
    (OwnerStalled, "owner stalled", Needs::Faults("FAIL_RELOAD")),
    (WorkerTrapped, "worker trapped", Needs::Faults("FAIL_RELOAD")),
    (WorkerTrappedFailOpen, "worker trapped, FAIL_OPEN", Needs::Faults("FAIL_OPEN")),
    (ConfigReloaded, "plugin_config reloaded", Needs::Nothing),
    (ModuleReloaded, "module reloaded", Needs::Nothing),
    (CorruptMessage, "corrupt state", Needs::Meddler),
    (OversizedMessage, "oversized state", Needs::Meddler),
    (OutOfOrderMessage, "out-of-order state", Needs::Meddler),
    (NewerMessage, "newer-version state", Needs::Meddler),
    (GatewayNotReading, "a gateway stops reading", Needs::Nothing),
    (SlowAndVanishingClients, "slow and vanishing clients", Needs::Nothing),
];

pub const SHORT: [Fault; 7] = [
    PodKilled,
    ControllerKilled,
    OwnerTrapped,
    ModuleReloaded,
    OversizedMessage,
    OutOfOrderMessage,
    SlowAndVanishingClients,
];

const FLAPS: usize = 4;
/// A Router reports this often, at the least.
const REPORT_PERIOD: Duration = Duration::from_millis(200);
/// By this long after a trap or a stall, another VM has the Router.
const TAKEOVER: Duration = Duration::from_millis(1500);
const LONGER_THAN_THE_RUN: Duration = Duration::from_secs(60);

/// What a fault may cost, and how long the recovery took.
#[derive(Default)]
pub struct Effect {
    /// Requests that this pod had taken may fail.
    pub victim: Option<usize>,
    /// How often that pod died or hung.
    pub outages: usize,
    /// When a VM trapped. Envoy fails the requests that it had.
    pub trapped_at: Option<Instant>,
    /// Requests that were open at some time in one of these spans may never be reported.
    pub unreported: Vec<Range<Instant>>,
    pub recovery: Option<(&'static str, Duration)>,
}

impl Effect {
    fn recovered(what: &'static str, time: Duration) -> Self {
        Self { recovery: Some((what, time)), ..Self::default() }
    }
}

async fn pause(rng: &mut Rng, milliseconds: u64) {
    sleep(Duration::from_millis(rng.u64(milliseconds..milliseconds * 3 / 2))).await;
}

impl Fault {
    pub async fn bring_about(self, rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
        match self {
            PodKilled | PodHung | PodFlapping => self.on_a_pod(rig, rng).await,
            ControllerKilled | ControllerFrozen(_) | ControllerRestarted | ControllerFailedOver
            | ApiServerAway(_) | LeaderCutOff => self.on_the_controller(rig, rng).await,
            OwnerTrapped | OwnerStalled | WorkerTrapped | WorkerTrappedFailOpen => {
                self.in_the_filter(rig).await
            }
            ConfigReloaded | ModuleReloaded => self.reload(rig, rng).await,
            CorruptMessage | OversizedMessage | OutOfOrderMessage | NewerMessage => {
                self.on_the_stream(rig, rng).await
            }
            GatewayNotReading => freeze_another_gateway(rig, rng).await,
            SlowAndVanishingClients => misbehave(rig, rng).await,
        }
    }

    async fn on_a_pod(self, rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
        let victim = rng.usize(..rig.pods.len());
        let until_listed = async |rig: &Rig, wanted: bool| {
            let start = Instant::now();
            let is_listed = async || rig.note_on(victim).await.map(|note| note != "does not answer scrapes");
            eventually(
                async || if is_listed().await == Some(wanted) { Ok(()) } else { Err("no change".into()) },
            )
            .await;
            start.elapsed()
        };
        let mut left = None;
        if self == PodFlapping {
            for _ in 0..FLAPS {
                rig.pods[victim].set_fault(PodFault::Status(503));
                pause(rng, 200).await;
                rig.pods[victim].kill().await;
                pause(rng, 200).await;
                rig.pods[victim].set_fault(PodFault::None);
                rig.pods[victim].restart()?;
                pause(rng, 300).await;
            }
        } else if self == PodKilled {
            rig.pods[victim].kill().await;
            left = Some(until_listed(rig, false).await);
            rig.pods[victim].restart()?;
        } else {
            rig.pods[victim].set_fault(PodFault::Freeze);
            left = Some(until_listed(rig, false).await);
            pause(rng, 5000).await;
            rig.pods[victim].set_fault(PodFault::None);
        }
        until_listed(rig, true).await;
        Ok(Effect {
            victim: Some(victim),
            outages: if self == PodFlapping { FLAPS } else { 1 },
            recovery: left.map(|time| ("left the lists", time)),
            ..Effect::default()
        })
    }

    async fn on_the_controller(self, rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
        match self {
            ControllerKilled => {
                rig.controller.process.signal(Signal::SIGKILL);
                pause(rng, 2500).await;
                rig.controller.restart().await;
            }
            ControllerFrozen(milliseconds) => {
                let before = rig.controller.status().await.0["version"].clone();
                rig.controller.process.signal(Signal::SIGSTOP);
                sleep(Duration::from_millis(milliseconds)).await;
                // Only a stream that works can bring a new version.
                rig.controller.write("pools.yaml", pool_of(rig.pods.iter().rev()));
                rig.controller.process.signal(Signal::SIGCONT);
                let start = Instant::now();
                rig.controller.until(|status| status.0["version"] != before && status.is_current()).await;
                return Ok(Effect::recovered("current again", start.elapsed()));
            }
            LeaderCutOff => {
                rig.leaders_cable.as_ref().context("no cable")?.cut();
                let start = Instant::now();
                std::mem::swap(&mut rig.controller, rig.standby.as_mut().context("no standby")?);
                rig.controller.until(|status| status.0["leader"] == true && status.is_current()).await;
                return Ok(Effect::recovered("with the new leader", start.elapsed()));
            }
            ControllerRestarted => {
                rig.controller.process.stop();
                rig.controller.restart().await;
            }
            ControllerFailedOver => {
                rig.controller.process.signal(Signal::SIGKILL);
                // The old one's folder has the files that Envoy reads.
                std::mem::swap(&mut rig.controller, rig.standby.as_mut().context("no standby")?);
                until(|| rig.controller.process.log().contains("this replica leads")).await;
            }
            ApiServerAway(milliseconds) => {
                let cluster = rig.cluster.as_mut().context("no cluster")?;
                cluster.kill_api_server();
                sleep(Duration::from_millis(milliseconds)).await;
                cluster.start_api_server(cluster.address).await;
                rig.controller.until(|status| status.0["errors"][0].is_null()).await;
                return Ok(Effect::default());
            }
            _ => bail!("{self:?} is no fault of the controller"),
        }
        Ok(Effect::recovered("current again", rig.until_current().await))
    }

    /// Connections land on workers by chance, so it asks until it reaches one of the right kind.
    async fn in_the_filter(self, rig: &mut Rig) -> anyhow::Result<Effect> {
        let order = match self {
            OwnerTrapped => "trap-owner",
            OwnerStalled => "stall-owner",
            _ => "trap-worker",
        };
        let (streams, mut attempts) = (rig.streams(), 0..200);
        let start = loop {
            attempts.next().context("no request reached a VM of the right kind")?;
            let (start, request) = (Instant::now(), with_header(get("/v1/models"), "x-podpick-fault", order));
            let outcome =
                timeout(Duration::from_millis(500), tokio::spawn(try_send(rig.listen, request))).await;
            let has_trapped = rig.envoy.process.log().contains("asked to");
            if has_trapped || (self == OwnerStalled && outcome.is_err()) {
                break start;
            }
        };
        let mut recovery = None;
        if rig.is_wasm && matches!(self, OwnerTrapped | OwnerStalled) {
            until(|| rig.streams() > streams).await;
            recovery = Some(("ownership moved", start.elapsed()));
        }
        sleep(Duration::from_secs(4).saturating_sub(start.elapsed())).await;
        // A worker that fails open goes on serving, uncounted. Other VMs lose only what they had not yet reported.
        let is_bypassed = self == WorkerTrappedFailOpen;
        let end = if is_bypassed { Instant::now() + LONGER_THAN_THE_RUN } else { start + TAKEOVER };
        Ok(Effect {
            trapped_at: (rig.is_wasm && self != OwnerStalled).then_some(start),
            unreported: if rig.is_wasm { vec![start - REPORT_PERIOD..end] } else { Vec::new() },
            recovery,
            ..Effect::default()
        })
    }

    async fn reload(self, rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
        let (mut slowest, mut unreported) = (Duration::ZERO, Vec::new());
        for number in 1..=3 {
            let streams = rig.streams();
            if self == ConfigReloaded {
                rig.reload_config(&json!({"maxEndpoints": 1 + number})).await;
                slowest = slowest.max(until(|| rig.streams() > streams).await);
            } else {
                let start = Instant::now();
                rig.reload_module(number).await?;
                slowest = slowest.max(until(|| rig.streams() > streams).await);
                // A new copy of the native module is a new gateway, and the old one's last report is lost.
                if !rig.is_wasm {
                    unreported.push(start - REPORT_PERIOD..Instant::now());
                }
            }
            pause(rng, 500).await;
        }
        Ok(Effect { unreported, ..Effect::recovered("ownership moved", slowest) })
    }

    async fn on_the_stream(self, rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
        let meddler = rig.meddler.as_ref().context("no meddler")?;
        let (state, log) = (meddler.state(), || rig.envoy.process.log());
        let message = |state| ToGateway { state: Some(state), ..ToGateway::default() }.encode_to_vec();
        let history =
            async || rig.controller.status().await.gateways()[0]["history"].as_array().map_or(0, Vec::len);
        match self {
            CorruptMessage => {
                let mut twice = state.clone();
                twice.pools.extend(state.pools.clone());
                meddler.insert(&message(twice))?;
                meddler.insert(message(state).split_last().context("no bytes")?.1)?;
                until(|| log().contains("is listed twice") && log().contains("is corrupt")).await;
            }
            OversizedMessage => {
                meddler.insert(&vec![0; MAX_MESSAGE_BYTES + 1])?;
                return Ok(Effect::recovered("refused", until(|| log().contains("too large")).await));
            }
            OutOfOrderMessage => {
                rig.controller.write("pools.yaml", pool_of(rig.pods.iter().rev()));
                eventually(async || if history().await == 2 { Ok(()) } else { Err("no new version".into()) })
                    .await;
                meddler.insert(&message(state))?;
                let start = Instant::now();
                eventually(
                    async || if history().await == 4 { Ok(()) } else { Err("it stays behind".into()) },
                )
                .await;
                return Ok(Effect::recovered("current again", start.elapsed()));
            }
            _ => {
                // Field 1000, which this release does not know, in the state and beside it.
                let (unknown, mut bytes) = ([0xc2, 0x3e, 3, b'n', b'e', b'w'], vec![0x0a]);
                let newer = [&state.encode_to_vec()[..], &unknown].concat();
                prost::encode_length_delimiter(newer.len(), &mut bytes)?;
                meddler.insert(&[&bytes[..], &newer, &unknown].concat())?;
                pause(rng, 1000).await;
                ensure!(!log().contains("rejecting"), "the gateway rejected fields that it does not know");
            }
        }
        Ok(Effect::default())
    }
}

/// This gateway must go on taking new versions meanwhile.
async fn freeze_another_gateway(rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
    let ours = rig.controller.status().await.gateways()[0]["id"].clone();
    let (other, _) = rig.controller.gateway(1, &[]).await;
    send_signal(real_pid(other.process.pid()), Signal::SIGSTOP);
    for turn in 1..=4 {
        let before = rig.controller.status().await.0["version"].clone();
        rig.controller.write("pools.yaml", pool_of(rig.pods.iter().cycle().skip(turn).take(rig.pods.len())));
        let is_current = |gateway: &serde_json::Value| gateway["id"] == ours && gateway["current"] == true;
        rig.controller
            .until(|status| status.0["version"] != before && status.gateways().iter().any(is_current))
            .await;
        pause(rng, 500).await;
    }
    let change = rig.controller.status().await.0["version"].clone();
    rig.controller.write("pools.yaml", pool_of(rig.pods.iter().rev()));
    rig.controller.until(|status| status.0["version"] != change).await;
    send_signal(real_pid(other.process.pid()), Signal::SIGCONT);
    Ok(Effect::recovered("current again", rig.until_current().await))
}

async fn misbehave(rig: &mut Rig, rng: &mut Rng) -> anyhow::Result<Effect> {
    let clients = (0..30).map(|client| {
        let (listen, mut rng) = (rig.listen, rng.fork());
        async move {
            pause(&mut rng, 100 + 50 * client).await;
            let body = chat_body(client, 3).to_string().into_bytes();
            let drops: Vec<_> = body.chunks(100).map(|drop| Frame::data(drop.to_vec().into())).collect();
            let drip = stream::iter(drops).then(async |frame| {
                sleep(Duration::from_millis(40)).await;
                frame
            });
            match client % 3 {
                0 => ensure!(
                    try_send(listen, post_frames(CHAT, drip)).await?.status == 200,
                    "a slow upload failed"
                ),
                1 => {
                    drop(timeout(Duration::from_millis(300), try_send(listen, post_frames(CHAT, drip))).await)
                }
                _ => {
                    // It reads one event, stops reading, and leaves.
                    let mut connection = Connection::open(listen, client % 2 == 0).await?;
                    let mut events = connection.begin(streamed_chat(client, 100_000)).await?.into_body();
                    events.frame().await.context("no event")??;
                    pause(&mut rng, 500).await;
                }
            }
            Ok(())
        }
    });
    futures::future::try_join_all(clients).await.map(|_| Effect::default())
}
