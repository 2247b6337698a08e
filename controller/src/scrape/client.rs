//! One kept-alive connection to one port of a pod.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::{models, tls};
use crate::document;
use crate::model::Metrics;

/// A hundred times the page of a vLLM.
const MAX_BODY_BYTES: usize = 8 << 20;
/// Pages are read as they arrive, so this is all the buffer that a connection costs.
const READ_BUFFER_BYTES: usize = 32 << 10;

/// What a pod does that wants another protocol than ours, such as a mesh's mutual TLS.
pub const HUNG_UP: &str = "it closed the connection without an answer";

pub enum Failure {
    /// Nothing listens on the port.
    Refused(String),
    NoAnswer(String),
    /// The pod is alive, but what it said is of no use.
    Unusable(String),
}

impl Failure {
    pub fn into_text(self) -> String {
        let (Self::Refused(text) | Self::NoAnswer(text) | Self::Unusable(text)) = self;
        text
    }

    fn unusable(cause: impl Into<anyhow::Error>) -> Self {
        Self::Unusable(format!("{:#}", cause.into()))
    }

    fn of_exchange(error: hyper::Error) -> Self {
        if error.is_parse() { Self::no_answer(error) } else { Self::no_answer(HUNG_UP) }
    }

    fn no_answer(cause: impl ToString) -> Self {
        Self::NoAnswer(cause.to_string())
    }
}

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

struct Connection {
    sender: Sender,
    /// The value of the `authorization` header.
    bearer: Option<String>,
    /// Dropping this closes the connection.
    driver: JoinSet<hyper::Result<()>>,
}

/// A way of speaking to a pod.
#[derive(Clone, PartialEq)]
enum Way {
    Http1,
    Http2,
    /// HTTP/1.1 over mutual TLS, with the mesh's certificates in this folder.
    Mesh(PathBuf),
}

pub struct Client {
    address: SocketAddr,
    /// For TLS and the token.
    settings: Metrics,
    /// The ways that may work, starting with the one that last did.
    ways: Vec<Way>,
    connection: Option<Connection>,
}

impl Client {
    pub fn new(
        address: SocketAddr,
        settings: Metrics,
        h2c: bool,
        mesh_certificates: Option<PathBuf>,
    ) -> Self {
        let mut ways = vec![Way::Http1];
        if !settings.uses_tls() {
            // A server in an h2c pool may or may not speak HTTP/1.1 as well.
            if h2c {
                ways.push(Way::Http2);
            }
            ways.extend(mesh_certificates.map(Way::Mesh));
        }
        Self { address, settings, ways, connection: None }
    }

    /// Gives `take` the body as it arrives.
    pub async fn get(
        &mut self,
        path: &str,
        timeout: Duration,
        take: impl FnMut(&[u8]),
    ) -> Result<StatusCode, Failure> {
        let deadline = Instant::now() + timeout;
        let Ok(answer) = timeout_at(deadline, self.request(path)).await else {
            return Err(Failure::NoAnswer(format!("no response within {timeout:?}")));
        };
        let (connection, response) = answer?;
        let status = response.status();
        let Ok(body) = timeout_at(deadline, read(response.into_body(), take)).await else {
            return Err(Failure::Unusable(format!("the page took more than {timeout:?}")));
        };
        body?;
        // The token is read again for each connection, and a newer one may be accepted.
        if status.is_success() || connection.bearer.is_none() {
            self.connection = Some(connection);
        }
        Ok(status)
    }

    /// Sends a request that may change the pod, and so must not be repeated. `take` gets the body as it arrives.
    pub async fn send_once(
        mut self,
        request: Request<Bytes>,
        deadline: Instant,
        take: impl FnMut(&[u8]),
    ) -> Result<StatusCode, Failure> {
        let exchange = async {
            if self.ways.len() > 1 {
                // A harmless request finds the way that works.
                self.request(models::PATH).await?;
            }
            let mut connection = self.start(self.connect().await?).await?;
            let (head, body) = self.send(&mut connection, request).await?.into_parts();
            read(body, take).await.map(|()| head.status)
        };
        timeout_at(deadline, exchange).await.unwrap_or_else(|_| Err(Failure::no_answer("it took too long")))
    }

    pub fn is_connected(&mut self) -> bool {
        self.connection.take_if(|connection| connection.driver.try_join_next().is_some());
        self.connection.is_some()
    }

    /// Waits until the pod closes the connection, as it does when its process ends.
    pub async fn until_closed(&mut self) {
        match &mut self.connection {
            Some(connection) => drop(connection.driver.join_next().await),
            None => std::future::pending().await,
        }
        self.connection = None;
    }

    async fn request(&mut self, path: &str) -> Result<(Connection, Response<Incoming>), Failure> {
        let request = Request::get(path)
            .header(header::ACCEPT, "text/plain, */*;q=0.1")
            .header(header::USER_AGENT, "podpick")
            .body(Bytes::new())
            .map_err(Failure::unusable)?;
        // The pod may have closed a kept connection for no worse reason than its age.
        if let Some(mut connection) = self.connection.take()
            && let Ok(response) = self.send(&mut connection, request.clone()).await
        {
            return Ok((connection, response));
        }
        let mut failure = Failure::no_answer(HUNG_UP);
        for _ in 0..self.ways.len() {
            let stream = self.connect().await?;
            match self.start(stream).await {
                Ok(mut connection) => match self.send(&mut connection, request.clone()).await {
                    Ok(response) => return Ok((connection, response)),
                    Err(cause) => failure = cause,
                },
                Err(cause) => failure = cause,
            }
            self.ways.rotate_left(1);
        }
        Err(failure)
    }

    async fn connect(&self) -> Result<TcpStream, Failure> {
        TcpStream::connect(self.address).await.map_err(|error| match error.kind() {
            ErrorKind::ConnectionRefused => Failure::Refused(error.to_string()),
            // We are out of file descriptors, which is no fault of the pod's.
            _ if error.raw_os_error() == Some(nix::errno::Errno::EMFILE as i32) => Failure::unusable(error),
            _ => Failure::no_answer(error),
        })
    }

    /// Starts TLS if that is called for, and then HTTP.
    async fn start(&self, stream: TcpStream) -> Result<Connection, Failure> {
        let ip = self.address.ip();
        if let Way::Mesh(folder) = &self.ways[0] {
            // The pod has hung up on plain text, so a failure here is no sign of life.
            let failed = |cause| Failure::NoAnswer(format!("{HUNG_UP}, and mutual TLS failed: {cause:#}"));
            let connector = tls::mesh_connector(folder).map_err(failed)?;
            let stream = connector.connect(ip.into(), stream).await.map_err(|error| failed(error.into()))?;
            return self.handshake(stream).await;
        }
        if !self.settings.uses_tls() {
            return self.handshake(stream).await;
        }
        let (connector, name) = tls::connector(&self.settings, ip).map_err(Failure::unusable)?;
        let stream = connector
            .connect(name, stream)
            .await
            .map_err(|error| Failure::Unusable(format!("TLS failed: {error}")))?;
        self.handshake(stream).await
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> Result<Connection, Failure> {
        let token = self.settings.token_file.as_deref().map(document::read).transpose();
        let bearer = token.map_err(Failure::unusable)?.map(|token| format!("Bearer {}", token.trim()));
        let (io, mut driver) = (TokioIo::new(stream), JoinSet::new());
        let sender = if self.ways[0] == Way::Http2 {
            let (sender, connection) =
                http2::handshake(TokioExecutor::new(), io).await.map_err(Failure::no_answer)?;
            driver.spawn(connection);
            Sender::Http2(sender)
        } else {
            let handshake = http1::Builder::new().max_buf_size(READ_BUFFER_BYTES).handshake(io);
            let (sender, connection) = handshake.await.map_err(Failure::no_answer)?;
            driver.spawn(connection);
            Sender::Http1(sender)
        };
        Ok(Connection { sender, bearer, driver })
    }

    /// Adds the pod's address, and the token unless the request has a key of its own.
    async fn send(
        &self,
        connection: &mut Connection,
        request: Request<Bytes>,
    ) -> Result<Response<Incoming>, Failure> {
        let mut request = request.map(Full::new);
        let value = |text: &str| HeaderValue::from_str(text).map_err(Failure::unusable);
        if let Some(bearer) = &connection.bearer {
            request.headers_mut().entry(header::AUTHORIZATION).or_insert(value(bearer)?);
        }
        if let Sender::Http2(_) = connection.sender {
            let uri = format!("http://{}{}", self.address, request.uri());
            *request.uri_mut() = uri.parse::<http::Uri>().map_err(Failure::unusable)?;
        } else {
            request.headers_mut().entry(header::HOST).or_insert(value(&self.address.to_string())?);
        }
        let response = match &mut connection.sender {
            Sender::Http1(sender) => {
                sender.ready().await.map_err(Failure::of_exchange)?;
                sender.send_request(request).await
            }
            Sender::Http2(sender) => sender.send_request(request).await,
        };
        response.map_err(Failure::of_exchange)
    }
}

async fn read(mut body: Incoming, mut take: impl FnMut(&[u8])) -> Result<(), Failure> {
    let mut size = 0;
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::Unusable(format!("the page broke off: {error}")))?;
        let Some(data) = frame.data_ref() else { continue };
        size += data.len();
        if size > MAX_BODY_BYTES {
            return Err(Failure::Unusable(format!("the page is over {} MiB", MAX_BODY_BYTES >> 20)));
        }
        take(data);
    }
    Ok(())
}
