//! One connection to a pod, which is opened again whenever the pod has closed it.
//!
//! hyper keeps 30 to 60 KiB for an HTTP/1 connection, even an idle one, and each pod has two. So hyper has the socket
//! only while a request is open.

use std::error::Error;
use std::pin::pin;

use bytes::Bytes;
use futures::FutureExt;
use http::{HeaderValue, Request, Response, Uri, header};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_rustls::MaybeHttpsStream;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tower::ServiceExt;

use super::tls::Connector;

/// Pages are read as they arrive, so this is all the buffer that a request costs.
const READ_BUFFER_BYTES: usize = 32 << 10;

type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

/// Why a request got no response.
pub struct SendError {
    /// No connection came about.
    pub is_connect: bool,
    pub cause: Box<dyn Error + Send + Sync>,
}

impl From<hyper::Error> for SendError {
    fn from(cause: hyper::Error) -> Self {
        Self { is_connect: false, cause: cause.into() }
    }
}

pub enum Connection {
    Http1(Http1),
    Http2(Box<legacy::Client<Connector, Full<Bytes>>>),
}

impl Connection {
    pub fn http1(connector: Connector) -> Self {
        Self::Http1(Http1 { connector, idle: None, open: None })
    }

    pub fn http2(connector: Connector) -> Self {
        Self::Http2(Box::new(legacy::Client::builder(TokioExecutor::new()).http2_only(true).build(connector)))
    }

    /// The request has a whole URL. The response's body comes only within [`Self::finish`].
    pub async fn send(&mut self, request: Request<Full<Bytes>>) -> Result<Response<Incoming>, SendError> {
        match self {
            Self::Http1(http) => Box::pin(http.send(request)).await,
            Self::Http2(http) => http
                .request(request)
                .await
                .map_err(|error| SendError { is_connect: error.is_connect(), cause: error.into() }),
        }
    }

    /// Runs `reading`, which reads the body of the latest response.
    pub async fn finish<T, E>(&mut self, reading: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let Self::Http1(http) = self else { return reading.await };
        let read = drive(&mut http.open, reading).await?;
        http.take_socket_back();
        Ok(read)
    }
}

pub struct Http1 {
    connector: Connector,
    /// The socket between two requests.
    idle: Option<Box<Socket>>,
    open: Option<Box<Open>>,
}

/// A socket that hyper has.
struct Open {
    sender: http1::SendRequest<Full<Bytes>>,
    /// Nothing is sent or received unless this is polled.
    driver: http1::Connection<Box<Socket>, Full<Bytes>>,
}

impl Http1 {
    async fn send(&mut self, mut request: Request<Full<Bytes>>) -> Result<Response<Incoming>, SendError> {
        let mut open = match self.reuse().await {
            Some(open) => open,
            None => self.connect(request.uri().clone()).await?,
        };
        move_host_to_header(&mut request);
        let response = open.sender.send_request(request);
        self.open = Some(open);
        Ok(drive(&mut self.open, response).await?)
    }

    /// `None` if there is no idle socket, or the pod has closed it.
    async fn reuse(&mut self) -> Option<Box<Open>> {
        let mut open = Open::new(self.idle.take()?).await.ok()?;
        open.is_ready().await.then_some(open)
    }

    async fn connect(&mut self, url: Uri) -> Result<Box<Open>, SendError> {
        let socket = self.connector.clone().oneshot(url).await;
        let socket = socket.map_err(|cause| SendError { is_connect: true, cause })?;
        Ok(Open::new(Box::new(socket)).await?)
    }

    /// Keeps the socket if it can take another request at once.
    fn take_socket_back(&mut self) {
        if let Some(mut open) = self.open.take()
            && open.is_ready().now_or_never() == Some(true)
        {
            let parts = open.driver.into_parts();
            self.idle = parts.read_buf.is_empty().then_some(parts.io);
        }
    }
}

impl Open {
    async fn new(socket: Box<Socket>) -> hyper::Result<Box<Self>> {
        let (sender, driver) =
            http1::Builder::new().max_buf_size(READ_BUFFER_BYTES).handshake(socket).await?;
        Ok(Box::new(Self { sender, driver }))
    }

    /// Waits until it can take a request, or is closed.
    async fn is_ready(&mut self) -> bool {
        tokio::select! {
            biased;
            _ = &mut self.driver => false,
            ready = self.sender.ready() => ready.is_ok(),
        }
    }
}

/// Keeps the connection going until `work` is done. If the connection ends first, `work` hears of that from hyper.
async fn drive<T>(open: &mut Option<Box<Open>>, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    if let Some(Open { driver, .. }) = open.as_deref_mut() {
        tokio::select! {
            biased;
            _ = driver => *open = None,
            done = &mut work => return done,
        }
    }
    work.await
}

/// HTTP/1 has only the path in its first line. A `host` header that is there already stays.
fn move_host_to_header(request: &mut Request<Full<Bytes>>) {
    let url = std::mem::take(request.uri_mut());
    let has_usual_port =
        matches!((url.scheme_str(), url.port_u16()), (Some("http"), Some(80)) | (Some("https"), Some(443)));
    let host = if has_usual_port { url.host() } else { url.authority().map(|authority| authority.as_str()) };
    if let Some(host) = host.and_then(|host| HeaderValue::from_str(host).ok()) {
        request.headers_mut().entry(header::HOST).or_insert(host);
    }
    if let Some(path) = url.into_parts().path_and_query {
        *request.uri_mut() = path.into();
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::super::tls;
    use super::*;

    /// Answers two requests on each connection, with the connection's number and the request's head.
    async fn serve(listener: TcpListener, last_headers: &str) {
        for number in 0.. {
            let mut socket = BufReader::new(listener.accept().await.unwrap().0);
            for headers in ["", last_headers] {
                let mut body = format!("{number} ");
                while !body.ends_with("\r\n\r\n") {
                    assert_ne!(socket.read_line(&mut body).await.unwrap(), 0);
                }
                let response =
                    format!("HTTP/1.1 200 OK\r\n{headers}content-length: {}\r\n\r\n{body}", body.len());
                socket.write_all(response.as_bytes()).await.unwrap();
            }
        }
    }

    #[tokio::test]
    async fn a_socket_is_used_again_until_the_pod_closes_it_with_or_without_a_word() {
        for last_headers in ["", "connection: close\r\n"] {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let address = listener.local_addr().unwrap();
            tokio::spawn(serve(listener, last_headers));
            let mut connection = Connection::http1(tls::PLAIN.clone());
            for number in [0, 0, 1, 1, 2] {
                let request = Request::get(format!("http://{address}/a?b")).body(Full::default()).unwrap();
                let response = connection.send(request).await.map_err(|error| error.cause).unwrap();
                let body = connection.finish(response.into_body().collect()).await.unwrap().to_bytes();
                assert_eq!(body, format!("{number} GET /a?b HTTP/1.1\r\nhost: {address}\r\n\r\n"));
                tokio::task::yield_now().await;
            }
        }
    }
}
