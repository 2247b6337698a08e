//! Ticks the coordinator, and carries its stream to the controller.

use std::convert::Infallible;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt, TryFutureExt};
use podpick_core::coordinator::{Closure, Effect};
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE, TOKEN_HEADER};
use podpick_wire::stream::{MAX_MESSAGE_BYTES, ToController, ToGateway};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::Endpoint;
use tonic::{Code, Request, Status, Streaming};
use tonic_prost::ProstCodec;

use crate::past::Past;
use crate::picker::Picker;

/// How to reach the controller.
#[derive(Clone)]
pub struct Controller {
    /// As `HOST:PORT`.
    pub address: String,
    pub token: Option<String>,
}

/// One stream to the controller. Dropping it closes that.
struct Call {
    /// The coordinator gives up on a controller that is silent, so this cannot grow for long.
    outbound: mpsc::UnboundedSender<ToController>,
    inbound: BoxStream<'static, Result<ToGateway, Status>>,
}

impl Controller {
    /// Keeps `picker` current, and reports for it.
    pub async fn link(self, picker: &Picker) -> Infallible {
        let (mut call, mut past, mut services_told) = (Call::closed(), Past::default(), 0);
        loop {
            let pause = picker.with(|shared, now| {
                if now >= shared.coordinator.poll_timeout() {
                    shared.coordinator.handle_timeout(now);
                }
                while let Some(effect) = shared.coordinator.poll_effect(now) {
                    match effect {
                        Effect::OpenStream => (call, services_told) = (self.call(), 0),
                        Effect::Send(mut message) => {
                            past.keep(0, &message.events);
                            if message.hello.is_none() && services_told < shared.services.len() {
                                services_told = shared.services.len();
                                message.picker_services = shared.services.iter().cloned().collect();
                            }
                            let _ = call.outbound.send(*message);
                        }
                        Effect::CloseStream => call = Call::closed(),
                        Effect::Connected => {
                            let _ = call
                                .outbound
                                .send(ToController { past: past.batches(), ..ToController::default() });
                        }
                        Effect::Upkeep => shared.report_warnings(now),
                    }
                }
                shared.next_tick = shared.coordinator.poll_timeout();
                shared.next_tick.saturating_sub(now)
            });
            tokio::select! {
                message = call.inbound.next() => match message {
                    Some(Ok(message)) => {
                        for batch in &message.relayed {
                            past.keep(batch.origin, &batch.events);
                        }
                        handle_message(picker, message);
                    }
                    ended => {
                        call = Call::closed();
                        let code = ended.and_then(Result::err).map_or(Code::Ok, |status| status.code());
                        picker.with(|shared, now| shared.coordinator.handle_stream_closed(now, Closure::GrpcStatus(code as u32)));
                    }
                },
                () = sleep(Duration::from_micros(pause)) => {}
                () = picker.tick_sooner.notified() => {}
            }
        }
    }

    fn call(&self) -> Call {
        let (outbound, messages) = mpsc::unbounded_channel();
        let inbound = self.clone().open(UnboundedReceiverStream::new(messages)).boxed().try_flatten_stream();
        Call { outbound, inbound: inbound.boxed() }
    }

    /// Each stream has a connection of its own, so that the next can reach another replica.
    async fn open(
        self,
        messages: UnboundedReceiverStream<ToController>,
    ) -> Result<Streaming<ToGateway>, Status> {
        let unavailable = |error: tonic::transport::Error| Status::unavailable(error.to_string());
        let endpoint = Endpoint::from_shared(format!("http://{}", self.address)).map_err(unavailable)?;
        let channel = endpoint.connect().await.map_err(unavailable)?;
        let mut client = tonic::client::Grpc::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES);
        client.ready().await.map_err(unavailable)?;
        let mut request = Request::new(messages);
        if let Some(token) = self.token.and_then(|token| token.parse().ok()) {
            request.metadata_mut().insert(TOKEN_HEADER, token);
        }
        let path = format!("/{GRPC_SERVICE}/{GRPC_METHOD}")
            .try_into()
            .map_err(|_| Status::internal("a bad path"))?;
        Ok(client.streaming(request, path, ProstCodec::default()).await?.into_inner())
    }
}

impl Call {
    fn closed() -> Self {
        Self { outbound: mpsc::unbounded_channel().0, inbound: stream::pending().boxed() }
    }
}

fn handle_message(picker: &Picker, message: ToGateway) {
    let state = picker.with(|shared, now| {
        shared.coordinator.handle_message(now, Ok(message));
        shared.coordinator.poll_state()
    });
    if let Some(directory) = state {
        let version = directory.state().version;
        picker.set_directory(directory);
        picker.with(|shared, _| shared.coordinator.handle_state_in_use(version));
    }
}
