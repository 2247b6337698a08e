//! One kept-alive connection to one pod's metrics page.

use std::io::ErrorKind;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Empty};
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout_at};

use super::engines::Engines;
use super::page::Page;
use super::probe::Target;
use super::tls;
use crate::document;

const TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PAGE_BYTES: usize = 8 << 20;
/// Pages are read as they arrive, so this is all the buffer that a pod costs.
const READ_BUFFER_BYTES: usize = 32 << 10;

pub enum Failure {
    NoAnswer {
        cause: String,
        refused: bool,
    },
    /// The pod is alive, but its load is not known.
    Unusable(String),
}

impl Failure {
    fn unusable(cause: impl Into<anyhow::Error>) -> Self {
        Self::Unusable(format!("{:#}", cause.into()))
    }

    fn no_answer(cause: impl ToString) -> Self {
        Self::NoAnswer { cause: cause.to_string(), refused: false }
    }
}

enum Sender {
    Http1(http1::SendRequest<Empty<Bytes>>),
    Http2(http2::SendRequest<Empty<Bytes>>),
}

struct Connection {
    sender: Sender,
    request: Request<Empty<Bytes>>,
    /// Dropping this closes the connection.
    _driver: JoinSet<hyper::Result<()>>,
}

pub struct Client {
    target: Target,
    connection: Option<Connection>,
    use_http2: bool,
}

impl Client {
    pub fn new(target: Target) -> Self {
        Self { target, connection: None, use_http2: false }
    }

    pub async fn scrape(&mut self, engines: &Engines) -> Result<Page, Failure> {
        let deadline = Instant::now() + TIMEOUT;
        let answered = timeout_at(deadline, self.request()).await;
        let (connection, response) = answered.map_err(|_| Failure::no_answer("no response within 1s"))??;
        let status = response.status();
        let page = timeout_at(deadline, read(response.into_body(), engines)).await;
        let page = page.map_err(|_| Failure::Unusable("the metrics page took more than 1s".to_owned()))??;
        if status.is_success() {
            // After an error it is dropped, since the next may have a newer token.
            self.connection = Some(connection);
            Ok(page)
        } else {
            Err(Failure::Unusable(format!("the metrics page gave {status}")))
        }
    }

    async fn request(&mut self) -> Result<(Connection, Response<Incoming>), Failure> {
        // The pod may have closed a kept connection for no worse reason than its age.
        if let Some(mut connection) = self.connection.take()
            && let Ok(response) = connection.send().await
        {
            return Ok((connection, response));
        }
        let mut connection = self.connect().await?;
        match connection.send().await {
            Ok(response) => Ok((connection, response)),
            Err(error) => {
                // A server in an h2c pool may or may not speak HTTP/1.1 as well.
                self.use_http2 = self.target.h2c && !self.use_http2;
                Err(Failure::no_answer(error))
            }
        }
    }

    async fn connect(&self) -> Result<Connection, Failure> {
        let stream = TcpStream::connect(self.target.address).await.map_err(|error| Failure::NoAnswer {
            refused: error.kind() == ErrorKind::ConnectionRefused,
            cause: error.to_string(),
        })?;
        if !self.target.metrics.uses_tls() {
            return self.handshake(stream, self.use_http2).await;
        }
        let (connector, name) =
            tls::connector(&self.target.metrics, self.target.address.ip()).map_err(Failure::unusable)?;
        let stream = connector
            .connect(name, stream)
            .await
            .map_err(|error| Failure::Unusable(format!("TLS failed: {error}")))?;
        self.handshake(stream, false).await
    }

    async fn handshake(
        &self,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        use_http2: bool,
    ) -> Result<Connection, Failure> {
        let request = self.build_request(use_http2).map_err(Failure::unusable)?;
        let (io, mut driver) = (TokioIo::new(stream), JoinSet::new());
        let sender = if use_http2 {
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
        Ok(Connection { sender, request, _driver: driver })
    }

    fn build_request(&self, use_http2: bool) -> anyhow::Result<Request<Empty<Bytes>>> {
        let (address, path) = (self.target.address, self.target.metrics.path());
        let mut request =
            Request::builder().header(header::ACCEPT, "text/plain").header(header::USER_AGENT, "podpick");
        if let Some(file) = &self.target.metrics.token_file {
            request =
                request.header(header::AUTHORIZATION, format!("Bearer {}", document::read(file)?.trim()));
        }
        let request = if use_http2 {
            request.uri(format!("http://{address}{path}"))
        } else {
            request.uri(path).header(header::HOST, address.to_string())
        };
        Ok(request.body(Empty::new())?)
    }
}

impl Connection {
    async fn send(&mut self) -> hyper::Result<Response<Incoming>> {
        match &mut self.sender {
            Sender::Http1(sender) => {
                sender.ready().await?;
                sender.send_request(self.request.clone()).await
            }
            Sender::Http2(sender) => sender.send_request(self.request.clone()).await,
        }
    }
}

async fn read(mut body: Incoming, engines: &Engines) -> Result<Page, Failure> {
    let (mut page, mut size) = (Page::default(), 0);
    while let Some(frame) = body.frame().await {
        let frame =
            frame.map_err(|error| Failure::Unusable(format!("the metrics page broke off: {error}")))?;
        let Some(data) = frame.data_ref() else { continue };
        size += data.len();
        if size > MAX_PAGE_BYTES {
            return Err(Failure::Unusable(format!("the metrics page is over {} MiB", MAX_PAGE_BYTES >> 20)));
        }
        page.feed(data, engines.names());
    }
    page.feed(b"\n", engines.names());
    Ok(page)
}
