//! Stands between a gateway and the controller, and slips messages into the state stream.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use podpick_wire::names::GRPC_METHOD;
use podpick_wire::state::State;
use podpick_wire::stream::ToGateway;
use prost::Message;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::broadcast;
use tokio::task::JoinSet;

#[derive(Clone)]
struct Shared {
    controller: SocketAddr,
    extra: broadcast::Sender<Bytes>,
    state: Arc<Mutex<State>>,
}

pub struct Meddler {
    pub address: SocketAddr,
    shared: Shared,
    _server: JoinSet<()>,
}

impl Meddler {
    pub async fn start(controller: SocketAddr) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(podpick_harness::free_address()).await?;
        let shared = Shared { controller, extra: broadcast::Sender::new(16), state: Arc::default() };
        let (address, mut server, for_server) = (listener.local_addr()?, JoinSet::new(), shared.clone());
        server.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let shared = for_server.clone();
                let service = hyper::service::service_fn(move |request| forward(shared.clone(), request));
                tokio::spawn(
                    hyper::server::conn::http2::Builder::new(TokioExecutor::new())
                        .serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        Ok(Self { address, shared, _server: server })
    }

    /// The last one that the controller sent.
    pub fn state(&self) -> State {
        self.shared.state.lock().unwrap().clone()
    }

    pub fn insert(&self, message: &[u8]) -> anyhow::Result<()> {
        self.shared.extra.send([&[0], &(message.len() as u32).to_be_bytes()[..], message].concat().into())?;
        Ok(())
    }
}

async fn forward(
    shared: Shared,
    request: Request<Incoming>,
) -> anyhow::Result<Response<UnsyncBoxBody<Bytes, Infallible>>> {
    let socket = TokioIo::new(TcpStream::connect(shared.controller).await?);
    let (mut sender, connection) = http2::handshake(TokioExecutor::new(), socket).await?;
    tokio::spawn(connection);
    let is_state_stream = request.uri().path().ends_with(GRPC_METHOD);
    let (head, body) = sender.send_request(request).await?.into_parts();
    let (mut pending, state) = (BytesMut::new(), shared.state);
    let whole_messages = move |data: Bytes| {
        pending.extend_from_slice(&data);
        let mut whole = BytesMut::new();
        while let [_, a, b, c, d, ref rest @ ..] = pending[..]
            && let Some(message) = rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)
        {
            if let Some(new) =
                ToGateway::decode(message).ok().and_then(|message| message.state).filter(|_| is_state_stream)
            {
                *state.lock().unwrap() = new;
            }
            whole.unsplit(pending.split_to(5 + message.len()));
        }
        whole.freeze()
    };
    let own = body.into_data_stream().filter_map(async |data| data.ok()).map(whole_messages);
    let extra =
        stream::unfold(shared.extra.subscribe(), async |mut extra| Some((extra.recv().await.ok()?, extra)));
    let all = stream::select(own, extra.filter(move |_| std::future::ready(is_state_stream)));
    Ok(Response::from_parts(head, StreamBody::new(all.map(|data| Ok(Frame::data(data)))).boxed_unsync()))
}
