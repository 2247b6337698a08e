//! One gateway's stream: state, load and others' events go out; acknowledgements, reports and events come in.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use podpick_common::access::Credential;
use podpick_core::directory::Directory;
use podpick_wire::state::{Loads, State};
use podpick_wire::stream::{CHECKS_KEYS_SINCE, MAX_MESSAGE_BYTES, ToController, ToGateway};
use tokio::sync::{mpsc, watch};
use tonic::{Request, Response, Status, Streaming};
use xxhash_rust::xxh3::xxh3_64;

use self::generated::controller_server::{self, ControllerServer};
use super::gateways::Command;
use super::relay::Subscription;
use crate::Controller;
use crate::publish::Offer;
use podpick_common::text::one_line;

mod generated {
    tonic::include_proto!("podpick.v1");
}

/// A gateway sends its hello at once, so a stream without one is somebody else's.
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);
/// Ids are kept and shown. Istio's node ids are about a fifth of this.
const MAX_ID_BYTES: usize = 512;

pub struct SyncService {
    controller: Arc<Controller>,
}

impl SyncService {
    pub fn server(controller: Arc<Controller>) -> ControllerServer<Self> {
        ControllerServer::new(Self { controller }).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }
}

#[tonic::async_trait]
impl controller_server::Controller for SyncService {
    type SyncStream = BoxStream<'static, Result<ToGateway, Status>>;

    async fn sync(
        &self,
        request: Request<Streaming<ToController>>,
    ) -> Result<Response<Self::SyncStream>, Status> {
        let credential = self.controller.access.credential(request.metadata().as_ref());
        let credential =
            credential.ok_or_else(|| Status::unauthenticated("the token is missing or wrong"))?;
        let (mut inbound, controller) = (request.into_inner(), self.controller.clone());
        let first = tokio::time::timeout(HELLO_TIMEOUT, inbound.message()).await.unwrap_or(Ok(None))?;
        let mut hello = first
            .and_then(|message| message.hello)
            .filter(|hello| (1..=MAX_ID_BYTES).contains(&hello.gateway.len()))
            .ok_or_else(|| Status::invalid_argument("the first message must name the gateway"))?;
        // A tenant must not be able to speak for another's gateway.
        if let Some(tenant) = &credential.tenant {
            hello.gateway = format!("{tenant}/{}", hello.gateway);
        }
        let accepted = controller.gateways.lock().handle_hello(&hello, credential.clone());
        let (stream, commands) = accepted.ok_or_else(|| {
            Status::aborted("a later owner speaks for this gateway, or its tenant is at a limit")
        })?;
        tracing::info!("gateway {} connected", one_line(&hello.gateway));

        let origin = xxh3_64(hello.gateway.as_bytes());
        let relay = controller.relays.of(credential.tenant.as_deref());
        let outbound = Outbound {
            controller: controller.clone(),
            offers: controller.offer.subscribe(),
            events: relay.subscribe(origin, hello.last_relayed),
            commands,
            sent: None,
            checks_keys: hello.protocol >= CHECKS_KEYS_SINCE,
            credential,
        };
        // This gateway gets the offer at once, and the others hear that they have a peer.
        controller.offer.send_modify(|_| {});
        let receiving = tokio::spawn(async move {
            while let Ok(Some(mut message)) = inbound.message().await {
                relay.inherit(origin, std::mem::take(&mut message.past));
                relay.publish(origin, std::mem::take(&mut message.events));
                controller.gateways.lock().handle_message(&hello.gateway, stream, message);
            }
            let is_still_connected = controller.gateways.lock().handle_close(&hello.gateway, stream);
            if !is_still_connected {
                tracing::info!("gateway {} disconnected", one_line(&hello.gateway));
            }
        });
        // A message is made only when the connection can take it, so a slow gateway skips to the newest.
        let messages = futures::stream::unfold(outbound, |mut outbound| async {
            Some((Ok(outbound.next().await?), outbound))
        });
        let until_standby = self.controller.leadership.until_not_serving();
        Ok(Response::new(messages.take_until(receiving).take_until(until_standby).boxed()))
    }
}

struct Outbound {
    controller: Arc<Controller>,
    offers: watch::Receiver<Option<Offer>>,
    events: Subscription,
    commands: mpsc::Receiver<Command>,
    /// The revision of the state that was last sent.
    sent: Option<u64>,
    checks_keys: bool,
    credential: Credential,
}

impl Outbound {
    async fn next(&mut self) -> Option<ToGateway> {
        tokio::select! {
            biased;
            changed = self.offers.changed() => changed.ok()?,
            Some(command) = self.commands.recv() => match command {
                Command::Resync => self.sent = None,
                Command::Ask(question) => return Some(ToGateway { question: Some(question), ..ToGateway::default() }),
            },
            // Without a state, a gateway would drop them.
            relayed = self.events.next(), if self.sent.is_some() => {
                return Some(ToGateway { relayed, ..ToGateway::default() });
            }
        }
        let peers =
            self.controller.gateways.lock().count_of(self.credential.tenant.as_deref()).saturating_sub(1);
        let mut message = ToGateway { peers: Some(peers as u32), ..ToGateway::default() };
        let offer = self.offers.borrow_and_update().clone();
        if let Some(Offer { published, loads, .. }) = offer {
            let directory = &published.directory;
            let own_loads =
                directory.pools().zip(&loads.pools).filter(|((id, _), _)| self.credential.opens(id));
            let pools = own_loads.map(|(_, loads)| loads.clone()).collect();
            message.loads = Some(Loads { version: loads.version, pools });
            if self.sent.replace(published.revision) != Some(published.revision) {
                message.state = Some(self.state_from(directory));
            }
        }
        Some(message)
    }

    fn state_from(&self, directory: &Directory) -> State {
        let State { version, hash_key, unlisted, client_keys, .. } = directory.state();
        // Without pools an older gateway answers 503, where it would otherwise let anyone in.
        let is_safe = client_keys.is_none() || self.checks_keys;
        let own = directory.pools().filter(|(id, _)| is_safe && self.credential.opens(id));
        State {
            version: *version,
            hash_key: *hash_key,
            pools: own.map(|(_, pool)| pool.clone()).collect(),
            unlisted: unlisted.clone(),
            client_keys: client_keys.clone().filter(|_| self.credential.tenant.is_none()),
        }
    }
}
