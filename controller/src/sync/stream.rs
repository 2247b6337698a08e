//! One gateway's stream: state, load and others' events go out; acknowledgements, reports and events come in.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use podpick_wire::state::{Loads, Scrape};
use podpick_wire::stream::{MAX_MESSAGE_BYTES, ToController, ToGateway};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tonic::{Request, Response, Status, Streaming};
use xxhash_rust::xxh3::xxh3_64;

use self::generated::controller_server::{Controller, ControllerServer};
use super::gateways::{AcceptedStream, Command, SharedGateways};
use super::relay::{Relay, Start, Subscription};
use crate::leader::Leadership;
use crate::model::{Published, States};
use crate::text::one_line;
use crate::xds::{Acks, LONGEST_WAIT};

mod generated {
    tonic::include_proto!("podpick.v1");
}

/// A gateway sends its hello at once, so a stream without one is somebody else's.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// Gateways put a pod last until it has answered us. A state waits this long for that, so that new pods work at once.
const FIRST_ANSWER: Duration = Duration::from_millis(200);
/// Ids are kept and shown. Istio's node ids are about a fifth of this.
const MAX_ID_BYTES: usize = 512;

pub struct SyncService {
    states: States,
    loads: watch::Receiver<Arc<Loads>>,
    gateways: SharedGateways,
    acks: Acks,
    leadership: Leadership,
    relay: Arc<Relay>,
    /// Changes whenever a gateway connects, so that the others hear at once that they have a peer.
    arrivals: watch::Sender<()>,
}

impl SyncService {
    pub fn new(
        states: States,
        loads: watch::Receiver<Arc<Loads>>,
        gateways: SharedGateways,
        acks: Acks,
        leadership: Leadership,
    ) -> Self {
        Self {
            states,
            loads,
            gateways,
            acks,
            leadership,
            relay: Arc::default(),
            arrivals: watch::Sender::default(),
        }
    }

    pub fn into_server(self) -> ControllerServer<Self> {
        ControllerServer::new(self).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl Controller for SyncService {
    type SyncStream = BoxStream<'static, Result<ToGateway, Status>>;

    async fn sync(
        &self,
        request: Request<Streaming<ToController>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let mut inbound = request.into_inner();
        let first = tokio::time::timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?;
        let hello = first
            .and_then(|message| message.hello)
            .filter(|hello| (1..=MAX_ID_BYTES).contains(&hello.gateway.len()))
            .ok_or_else(|| Status::invalid_argument("the first message must name the gateway"))?;
        let AcceptedStream { stream, commands, is_new } = self
            .gateways
            .with(|gateways| gateways.handle_hello(&hello))
            .ok_or_else(|| Status::aborted("a later owner speaks for this gateway"))?;
        tracing::info!("gateway {} connected", one_line(&hello.gateway));

        // Gateways of release 0.1.0 take the origin 0 for their own.
        let origin = xxh3_64(hello.gateway.as_bytes()).max(1);
        let start = match hello.last_relayed {
            Some(id) => Start::After(id),
            None if is_new => Start::Oldest,
            None => Start::Now,
        };
        let outbound = Outbound {
            states: self.states.subscribe(),
            loads: self.loads.clone(),
            arrivals: self.arrivals.subscribe(),
            gateways: self.gateways.clone(),
            acks: self.acks.clone(),
            events: self.relay.subscribe(origin, start),
            commands,
            sent: None,
            held_since: None,
        };
        self.arrivals.send_replace(());
        let (relay, gateways) = (self.relay.clone(), self.gateways.clone());
        let receiving = tokio::spawn(async move {
            while let Ok(Some(mut message)) = inbound.message().await {
                relay.publish(origin, std::mem::take(&mut message.events));
                gateways.with(|gateways| gateways.handle_message(&hello.gateway, stream, message));
            }
            let is_still_connected = gateways.with(|gateways| gateways.handle_close(&hello.gateway, stream));
            if !is_still_connected {
                tracing::info!("gateway {} disconnected", one_line(&hello.gateway));
            }
        });
        // A message is made only when the connection can take it, so a slow gateway skips to the newest.
        let messages = futures::stream::unfold(outbound, |mut outbound| async {
            Some((Ok(outbound.next().await?), outbound))
        });
        Ok(Response::new(
            messages.take_until(receiving).take_until(self.leadership.until_not_serving()).boxed(),
        ))
    }
}

struct Outbound {
    states: States,
    loads: watch::Receiver<Arc<Loads>>,
    arrivals: watch::Receiver<()>,
    gateways: SharedGateways,
    acks: Acks,
    events: Subscription,
    commands: mpsc::Receiver<Command>,
    /// The revision of the state that was last sent.
    sent: Option<u64>,
    /// Since when a newer one has been waiting for Envoys to acknowledge its endpoints, or for new pods to answer.
    held_since: Option<Instant>,
}

impl Outbound {
    async fn next(&mut self) -> Option<ToGateway> {
        let revision = self.states.current().map_or(0, |published| published.revision);
        let answers_due = self.held_since.unwrap_or_else(Instant::now) + FIRST_ANSWER;
        let has_answers =
            self.states.current().is_some_and(|published| has_tried_all(&self.loads.borrow(), &published));
        let may_release = async {
            self.acks.until_reached(revision).await;
            if !has_answers {
                tokio::time::sleep_until(answers_due).await;
            }
        };
        tokio::select! {
            biased;
            _ = self.states.next() => {}
            changed = self.loads.changed() => changed.ok()?,
            changed = self.arrivals.changed() => changed.ok()?,
            () = may_release, if self.held_since.is_some() => {}
            Some(command) = self.commands.recv() => match command {
                Command::Resync => self.sent = None,
                Command::Ask(question) => {
                    return Some(ToGateway { question: Some(*question), ..ToGateway::default() });
                }
            },
            // Without a state, a gateway would drop them.
            relayed = self.events.next(), if self.sent.is_some() => {
                return Some(ToGateway { relayed, ..ToGateway::default() });
            }
        }
        let loads = self.loads.borrow_and_update().clone();
        let mut message = ToGateway {
            loads: Some(Loads::clone(&loads)),
            peers: Some(self.gateways.with(|gateways| gateways.present().count()).saturating_sub(1) as u32),
            ..ToGateway::default()
        };
        if let Some(published) = self.states.current()
            && self.release(&published, &loads)
        {
            message.state = Some(published.directory.state().clone());
        }
        Some(message)
    }

    /// Whether to send this state now. A gateway that has none waits for nothing.
    fn release(&mut self, published: &Published, loads: &Loads) -> bool {
        if self.sent == Some(published.revision) || published.is_provisional {
            return false;
        }
        let held = self.held_since.get_or_insert_with(Instant::now).elapsed();
        let is_reachable = held >= LONGEST_WAIT || self.acks.have_reached(published.revision);
        let is_tried = held >= FIRST_ANSWER || has_tried_all(loads, published);
        let is_released = self.sent.is_none() || (is_reachable && is_tried);
        if is_released {
            self.sent = Some(published.revision);
            self.held_since = None;
        }
        is_released
    }
}

/// Whether `loads` says of each pod of this state if it can take requests.
fn has_tried_all(loads: &Loads, published: &Published) -> bool {
    let mut pods = loads.pools.iter().flat_map(|pool| &pool.endpoints);
    loads.version == published.version() && pods.all(|pod| !pod.is_untried || pod.scrape() == Scrape::Silent)
}
