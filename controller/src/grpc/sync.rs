//! One gateway's stream: state, load and others' events go out; acknowledgements, reports and events come in.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use futures::{Stream, StreamExt};
use podpick_wire::state::Loads;
use podpick_wire::stream::{MAX_MESSAGE_BYTES, ToController, ToGateway};
use tokio::sync::{mpsc, watch};
use tokio::time::Instant;
use tonic::server::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;
use xxhash_rust::xxh3::xxh3_64;

use crate::acks::LONGEST_WAIT;
use crate::gateways::{Greeted, Order};
use crate::hub::{Hub, Published, one_line};
use crate::relay::Subscription;

const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_ID_BYTES: usize = 512;

pub async fn handle(State(hub): State<Arc<Hub>>, request: Request) -> http::Response<tonic::body::Body> {
    let service =
        tower::service_fn(move |request: tonic::Request<_>| open(hub.clone(), request.into_inner()));
    Grpc::new(ProstCodec::default())
        .max_decoding_message_size(MAX_MESSAGE_BYTES)
        .streaming(service, request)
        .await
}

async fn open(
    hub: Arc<Hub>,
    mut inbound: Streaming<ToController>,
) -> Result<tonic::Response<impl Stream<Item = Result<ToGateway, Status>>>, Status> {
    let first = tokio::time::timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?;
    let hello = first
        .and_then(|message| message.hello)
        .filter(|hello| (1..=MAX_ID_BYTES).contains(&hello.gateway.len()));
    let hello = hello.ok_or_else(|| Status::invalid_argument("the first message must name the gateway"))?;
    let greeted = hub.gateways().handle_hello(&hello);
    let Greeted { stream, orders, is_new } =
        greeted.ok_or_else(|| Status::aborted("a later owner speaks for this gateway"))?;
    tracing::info!("gateway {} connected", one_line(&hello.gateway));

    let origin = xxh3_64(hello.gateway.as_bytes()).max(1);
    let (published, loads, events) =
        (hub.subscribe(), hub.loads.subscribe(), hub.relay.subscribe(origin, is_new));
    let outbound =
        Outbound { hub: hub.clone(), published, loads, events, orders, sent: None, held_since: None };
    // The others must hear that they have a peer.
    hub.loads.send_modify(|_| {});
    let deposed = hub.until_leading(false);
    let receiving = tokio::spawn(async move {
        while let Ok(Some(mut message)) = inbound.message().await {
            hub.relay.publish(origin, std::mem::take(&mut message.events));
            hub.gateways().handle_message(&hello.gateway, stream, message);
        }
        hub.gateways().handle_close(&hello.gateway, stream);
        tracing::info!("gateway {} disconnected", one_line(&hello.gateway));
    });
    // A message is made only when the connection can take it, so a slow gateway skips to the newest.
    let messages = futures::stream::unfold(outbound, |mut outbound| async {
        Some((Ok(outbound.next().await?), outbound))
    });
    Ok(tonic::Response::new(messages.take_until(receiving).take_until(deposed)))
}

struct Outbound {
    hub: Arc<Hub>,
    published: watch::Receiver<Option<Arc<Published>>>,
    loads: watch::Receiver<Arc<Loads>>,
    events: Subscription,
    orders: mpsc::Receiver<Order>,
    /// The revision of the state that was last sent.
    sent: Option<u64>,
    /// Since when a newer one has been waiting for Envoys to acknowledge its endpoints.
    held_since: Option<Instant>,
}

impl Outbound {
    async fn next(&mut self) -> Option<ToGateway> {
        let hub = self.hub.clone();
        let acknowledged = async {
            let mut acks = hub.acks.watch();
            while !hub.published().is_some_and(|published| hub.acks.have_reached(published.revision)) {
                let _ = acks.changed().await;
            }
        };
        tokio::select! {
            biased;
            changed = self.published.changed() => changed.ok()?,
            changed = self.loads.changed() => changed.ok()?,
            () = acknowledged, if self.held_since.is_some() => {}
            Some(order) = self.orders.recv() => match order {
                Order::Resync => self.sent = None,
                Order::Ask(question) => {
                    return Some(ToGateway { question: Some(question), ..ToGateway::default() });
                }
            },
            // Without a state, a gateway would drop them.
            relayed = self.events.next(), if self.sent.is_some() => {
                return Some(ToGateway { relayed, ..ToGateway::default() });
            }
        }
        let published = self.published.borrow_and_update().clone();
        let state = published.filter(|published| self.release(published.revision));
        let loads = Loads::clone(&self.loads.borrow_and_update());
        Some(ToGateway {
            state: state.map(|published| published.directory.state().clone()),
            loads: Some(loads),
            peers: Some(self.hub.gateways().present().count().saturating_sub(1) as u32),
            ..ToGateway::default()
        })
    }

    /// Whether to send the state of this revision now. A gateway that has none waits for nothing.
    fn release(&mut self, revision: u64) -> bool {
        if self.sent == Some(revision) {
            return false;
        }
        let is_overdue = self.held_since.get_or_insert_with(Instant::now).elapsed() >= LONGEST_WAIT;
        let is_released = self.sent.is_none() || is_overdue || self.hub.acks.have_reached(revision);
        if is_released {
            self.sent = Some(revision);
            self.held_since = None;
        }
        is_released
    }
}
