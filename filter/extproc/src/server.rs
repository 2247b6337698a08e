//! Takes gateways' connections, and gives each call a session.

use std::sync::Arc;
use std::time::Duration;

use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_server::{
    ExternalProcessor, ExternalProcessorServer,
};
use envoy_types::pb::envoy::service::ext_proc::v3::{ProcessingRequest, ProcessingResponse};
use futures::stream::{self, BoxStream};
use http::uri::Authority;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use podpick_common::{grpc_health, net};
use podpick_wire::config::MIB;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};
use tower::ServiceExt;

use crate::authority::Repaired;
use crate::caller::Caller;
use crate::picker::{Picker, Stage};
use crate::pools::Service;
use crate::session::Session;

/// What a gateway may send ahead on one stream.
const STREAM_WINDOW: u32 = 256 << 10;
/// Enough for all of its streams, so that those that are held up cannot starve the others.
const CONNECTION_WINDOW: u32 = STREAM_WINDOW * STREAMS_PER_CONNECTION;
/// Past this many, Envoy opens another connection.
const STREAMS_PER_CONNECTION: u32 = 4096;
/// A gateway that has gone without a word is noticed within twice this time, and its requests are released.
const PING: Duration = Duration::from_secs(3);
const TLS_HANDSHAKE: Duration = Duration::from_secs(10);

/// Serves ext_proc and health. Returns once the picker is draining, and its last request has ended.
pub async fn serve(picker: Arc<Picker>, listener: TcpListener, tls: Option<TlsAcceptor>) {
    let mut connections = JoinSet::new();
    let accepting = async {
        loop {
            let (socket, peer) = net::accept(&listener).await;
            while connections.try_join_next().is_some() {}
            // A gateway that buffers sends a whole body as one message.
            let largest = picker.view.borrow().config.max_body_bytes + 4 * MIB;
            let processor = Processor { picker: picker.clone(), caller: Arc::new(Caller::new(peer.ip())) };
            let routes = Routes::new(grpc_health::server(picker.clone()))
                .add_service(ExternalProcessorServer::new(processor).max_decoding_message_size(largest));
            connections.spawn(secure(picker.clone(), socket, tls.clone(), routes.prepare()));
        }
    };
    tokio::select! {
        biased;
        () = until_draining(&picker) => {}
        () = accepting => {}
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

/// Serves only health, in plain text, for probes that cannot speak TLS. It never returns.
pub async fn serve_health(picker: Arc<Picker>, listener: TcpListener) {
    loop {
        let (socket, _) = net::accept(&listener).await;
        let routes = Routes::new(grpc_health::server(picker.clone()));
        tokio::spawn(secure(picker.clone(), socket, None, routes.prepare()));
    }
}

async fn until_draining(picker: &Picker) {
    let _ = picker.stage.subscribe().wait_for(|&stage| stage == Stage::Draining).await;
}

async fn secure(picker: Arc<Picker>, socket: TcpStream, tls: Option<TlsAcceptor>, routes: Routes) {
    let Some(tls) = tls else { return converse(&picker, socket, routes).await };
    match timeout(TLS_HANDSHAKE, tls.accept(socket)).await {
        Ok(Ok(socket)) => converse(&picker, socket, routes).await,
        Ok(Err(error)) if error.kind() == std::io::ErrorKind::InvalidData => picker.with(|shared, now| {
            shared.warn(
                now,
                "a caller's TLS failed. If a gateway speaks plain text, give the picker --plain".to_owned(),
            );
        }),
        _ => {}
    }
}

async fn converse(
    picker: &Picker,
    socket: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    routes: Routes,
) {
    // tonic shows a call's extensions to its handler, and not its URI.
    let service = routes.map_request(|mut call: http::Request<hyper::body::Incoming>| {
        if let Some(authority) = call.uri().authority().cloned() {
            call.extensions_mut().insert(authority);
        }
        call
    });
    let connection = http2::Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        // Envoy resets the stream of each client that leaves, and many may leave at once.
        .max_pending_accept_reset_streams(STREAMS_PER_CONNECTION as usize)
        .keep_alive_interval(PING)
        .keep_alive_timeout(PING)
        .serve_connection(TokioIo::new(Repaired::new(socket)), TowerToHyperService::new(service));
    let mut connection = std::pin::pin!(connection);
    tokio::select! {
        _ = &mut connection => return,
        () = until_draining(picker) => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

struct Processor {
    picker: Arc<Picker>,
    caller: Arc<Caller>,
}

#[tonic::async_trait]
impl ExternalProcessor for Processor {
    type ProcessStream = BoxStream<'static, Result<ProcessingResponse, Status>>;

    async fn process(
        &self,
        call: Request<Streaming<ProcessingRequest>>,
    ) -> Result<Response<Self::ProcessStream>, Status> {
        let permit = self.picker.streams.clone().try_acquire_owned();
        let permit = permit
            .map_err(|_| Status::resource_exhausted("podpick: the picker has too many open requests"))?;
        self.caller.handle_call(call.metadata());
        let service =
            call.extensions().get::<Authority>().and_then(|authority| Service::of(authority.as_str()));
        if let Some(service) = &service {
            self.picker.add_service(&service.id);
        }
        let session = Box::new(Session::new(self.picker.clone(), self.caller.clone(), service, permit));
        // A message is read only when the gateway can take the answer, so a slow gateway fills no buffer here.
        let answers =
            stream::unfold((session, Box::new(call.into_inner())), async |(mut session, mut messages)| {
                let Some(answer) = session.next_answer(&mut messages).await else {
                    session.end();
                    return None;
                };
                Some((Ok(answer), (session, messages)))
            });
        Ok(Response::new(Box::pin(answers)))
    }
}
