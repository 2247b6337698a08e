//! An HTTP client with one connection, so that the caller decides what is reused.

use std::convert::Infallible;
use std::net::SocketAddr;

use anyhow::Context;
use bytes::Bytes;
use futures::{Stream, StreamExt};
use http::{HeaderMap, Request, Response, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::task::{JoinHandle, JoinSet};

use crate::PATIENCE;

pub type Body = UnsyncBoxBody<Bytes, Infallible>;

pub const CHAT: &str = "/v1/chat/completions";

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub trailers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// The simulated pod that made this reply, by its own word.
    pub fn pod(&self) -> SocketAddr {
        self.header("x-sim-pod").unwrap_or_else(|| panic!("not from a pod: {self:?}")).parse().unwrap()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.status, 200, "{self:?}");
        self
    }
}

enum Sender {
    Http1(http1::SendRequest<Body>),
    Http2(http2::SendRequest<Body>),
}

/// Dropping it closes the connection, whatever is under way.
pub struct Connection {
    address: SocketAddr,
    sender: Sender,
    _driver: JoinSet<hyper::Result<()>>,
}

impl Connection {
    pub async fn open(address: SocketAddr, http2: bool) -> anyhow::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut driver = JoinSet::new();
        let sender = if http2 {
            let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await?;
            driver.spawn(connection);
            Sender::Http2(sender)
        } else {
            let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
            driver.spawn(connection);
            Sender::Http1(sender)
        };
        Ok(Self { address, sender, _driver: driver })
    }

    /// Returns as soon as the response's headers have come.
    pub async fn begin(&mut self, mut request: Request<Body>) -> anyhow::Result<Response<Incoming>> {
        Ok(match &mut self.sender {
            Sender::Http1(sender) => {
                request.headers_mut().entry(header::HOST).or_insert(self.address.to_string().parse()?);
                sender.ready().await?;
                sender.send_request(request).await?
            }
            Sender::Http2(sender) => {
                *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse()?;
                sender.send_request(request).await?
            }
        })
    }

    /// Starts a request on an HTTP/2 connection, beside those that are under way.
    pub fn spawn(&self, mut request: Request<Body>) -> JoinHandle<hyper::Result<Response<Incoming>>> {
        let Sender::Http2(sender) = &self.sender else { panic!("only HTTP/2 has several requests at once") };
        *request.uri_mut() = format!("http://{}{}", self.address, request.uri()).parse().unwrap();
        tokio::spawn(sender.clone().send_request(request))
    }

    pub async fn send(&mut self, request: Request<Body>) -> anyhow::Result<Reply> {
        let exchange = async {
            let (head, body) = self.begin(request).await?.into_parts();
            let body = body.collect().await?;
            let trailers = body.trailers().cloned().unwrap_or_default();
            Ok(Reply { status: head.status.as_u16(), headers: head.headers, trailers, body: body.to_bytes() })
        };
        tokio::time::timeout(PATIENCE, exchange).await.context("the request hung")?
    }
}

/// Sends one request on a new HTTP/1.1 connection.
pub async fn try_send(address: SocketAddr, request: Request<Body>) -> anyhow::Result<Reply> {
    Connection::open(address, false).await?.send(request).await
}

pub async fn send(address: SocketAddr, request: Request<Body>) -> Reply {
    try_send(address, request).await.unwrap()
}

pub fn get(path: &str) -> Request<Body> {
    Request::get(path).body(Body::default()).unwrap()
}

pub fn post(path: &str, body: impl Into<Bytes>) -> Request<Body> {
    Request::post(path)
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::new(body.into()).boxed_unsync())
        .unwrap()
}

/// A POST of unknown length.
pub fn post_frames(path: &str, frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> Request<Body> {
    post(path, "").map(|_| StreamBody::new(frames.map(Ok)).boxed_unsync())
}

pub fn with_header(mut request: Request<Body>, name: &'static str, value: impl AsRef<[u8]>) -> Request<Body> {
    request.headers_mut().append(name, header::HeaderValue::from_bytes(value.as_ref()).unwrap());
    request
}

/// The body of a chat about `topic` in which the user has spoken `turns` times.
pub fn chat_body(topic: impl std::fmt::Display, turns: usize) -> Value {
    let mut messages = vec![json!({"role": "system", "content": "You are a helpful assistant. ".repeat(8)})];
    for turn in 0..turns {
        messages.extend((turn > 0).then(|| json!({"role": "assistant", "content": " sim sim sim sim"})));
        messages.push(
            json!({"role": "user", "content": format!("Tell me about {topic}, part {turn}. ").repeat(10)}),
        );
    }
    json!({"model": "sim", "messages": messages, "max_tokens": 4})
}

pub fn chat(topic: impl std::fmt::Display, turns: usize) -> Request<Body> {
    post(CHAT, chat_body(topic, turns).to_string())
}

pub fn streamed_chat(topic: impl std::fmt::Display, tokens: usize) -> Request<Body> {
    let mut body = chat_body(topic, 1);
    body["stream"] = true.into();
    body["max_tokens"] = tokens.into();
    post(CHAT, body.to_string())
}
