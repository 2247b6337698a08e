//! HTTP requests to one port of a pod.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use nix::errno::Errno;
use tokio::time::timeout;

use super::connection::{Connection, SendError};
use super::origin::Origin;
use super::tls;
use podpick_common::document;
use podpick_common::reach::Metrics;

pub const MODELS_PATH: &str = "/v1/models";
/// A hundred times the page of a vLLM.
const MAX_BODY_BYTES: usize = 8 << 20;
/// A timeout runs in this many steps. While the controller gets no CPU, at most one of them passes.
const TIMEOUT_STEPS: u32 = 4;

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

    fn of(error: &SendError, way: &Way) -> Self {
        let causes = || std::iter::successors(Some(&*error.cause as &dyn Error), |&cause| cause.source());
        let cause = causes().last().map(ToString::to_string).unwrap_or_default();
        let errno = causes().find_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
        let is_garbled = causes().any(|cause| cause.downcast_ref().is_some_and(hyper::Error::is_parse));
        match (error.is_connect, errno.map(Errno::from_raw), way) {
            (false, ..) => Self::NoAnswer(if is_garbled { cause } else { HUNG_UP.to_owned() }),
            (_, Some(Errno::ECONNREFUSED), _) => Self::Refused(cause),
            // We are out of file descriptors, which is no fault of the pod's.
            (_, Some(Errno::EMFILE), _) => Self::Unusable(cause),
            (_, Some(_), _) => Self::NoAnswer(cause),
            // The pod has hung up on plain text, so a failure here is no sign of life.
            (_, None, Way::Mesh(_)) => Self::NoAnswer(format!("{HUNG_UP}, and mutual TLS failed: {cause}")),
            (_, None, _) => Self::Unusable(format!("TLS failed: {cause}")),
        }
    }
}

/// A way of speaking to a pod.
#[derive(PartialEq)]
enum Way {
    Http1,
    Http2,
    /// HTTP/1.1 over mutual TLS, with the mesh's certificates in this folder.
    Mesh(PathBuf),
}

/// One way, with the token and the certificates as they were when it was made.
struct Link {
    connection: Connection,
    scheme: &'static str,
    authorization: Option<HeaderValue>,
}

pub struct Client {
    origin: Origin,
    /// For TLS and the token.
    settings: Metrics,
    /// The ways that may work, starting with the one that last did.
    ways: Vec<Way>,
    /// It is kept for as long as it works, so a renewed token or certificate is read once the old one has failed.
    link: Option<Link>,
}

impl Client {
    pub(super) fn new(
        origin: Origin,
        settings: Metrics,
        h2c: bool,
        mesh_certificates: Option<PathBuf>,
    ) -> Self {
        let mut ways = vec![Way::Http1];
        if !settings.uses_tls() {
            // A server in an h2c pool may or may not speak HTTP/1.1 as well.
            ways.extend(h2c.then_some(Way::Http2));
            ways.extend(mesh_certificates.map(Way::Mesh));
        }
        Self { origin, settings, ways, link: None }
    }

    /// Gives `take` the body as it arrives.
    pub async fn get(
        &mut self,
        path: &str,
        patience: Duration,
        take: impl FnMut(&[u8]),
    ) -> Result<StatusCode, Failure> {
        let late = || Failure::NoAnswer(format!("no response within {patience:?}"));
        let path = format!("{}{path}", self.origin.base_path);
        let (mut link, mut response) = within(patience, self.find_way(&path)).await.ok_or_else(late)??;
        // Starlette sends /metrics on to /metrics/.
        if let Some(path) = self.origin.redirect_of(&response) {
            let again = async {
                link.connection.finish(read(response, |_| {})).await?;
                self.send(&mut link, get_request(&path)?).await
            };
            response = within(patience, again).await.ok_or_else(late)??;
        }
        let slow = || Failure::Unusable(format!("the page took more than {patience:?}"));
        let status =
            within(patience, link.connection.finish(read(response, take))).await.ok_or_else(slow)??;
        if status.is_success() || link.authorization.is_none() {
            self.link = Some(link);
        }
        Ok(status)
    }

    /// Sends a request that may change the pod, and so must not be repeated. `take` gets the body as it arrives.
    pub async fn send_once(
        mut self,
        mut request: Request<Bytes>,
        take: impl FnMut(&[u8]),
    ) -> Result<StatusCode, Failure> {
        if self.ways.len() > 1 {
            // A harmless request finds the way that works.
            self.find_way(&format!("{}{MODELS_PATH}", self.origin.base_path)).await?;
        }
        *request.uri_mut() =
            format!("{}{}", self.origin.base_path, request.uri()).parse().map_err(Failure::unusable)?;
        let mut link = self.new_link()?;
        let response = self.send(&mut link, request).await?;
        link.connection.finish(read(response, take)).await
    }

    /// Asks for `path` on the link that is kept, and else on a new one for each way in turn.
    async fn find_way(&mut self, path: &str) -> Result<(Link, Response<Incoming>), Failure> {
        let request = get_request(path)?;
        if let Some(mut link) = self.link.take()
            && let Ok(response) = self.send(&mut link, request.clone()).await
        {
            return Ok((link, response));
        }
        let mut failure = Failure::NoAnswer(HUNG_UP.to_owned());
        for _ in 0..self.ways.len() {
            let attempt = async {
                let mut link = self.new_link()?;
                self.send(&mut link, request.clone()).await.map(|response| (link, response))
            };
            match attempt.await {
                Err(no_answer @ Failure::NoAnswer(_)) => failure = no_answer,
                settled => return settled,
            }
            self.ways.rotate_left(1);
        }
        Err(failure)
    }

    fn new_link(&self) -> Result<Link, Failure> {
        let (scheme, connector) = match &self.ways[0] {
            Way::Mesh(folder) => {
                let failed =
                    |cause| Failure::NoAnswer(format!("{HUNG_UP}, and mutual TLS failed: {cause:#}"));
                ("https", tls::mesh_connector(folder).map_err(failed)?)
            }
            _ if self.settings.uses_tls() => {
                ("https", tls::connector(&self.settings).map_err(Failure::unusable)?)
            }
            _ => ("http", tls::PLAIN.clone()),
        };
        let token =
            self.settings.token_file.as_deref().map(document::read).transpose().map_err(Failure::unusable)?;
        let authorization = token.map(|token| format!("Bearer {}", token.trim()).parse());
        Ok(Link {
            connection: match self.ways[0] {
                Way::Http2 => Connection::http2(connector),
                Way::Http1 | Way::Mesh(_) => Connection::http1(connector),
            },
            scheme,
            authorization: authorization.transpose().map_err(Failure::unusable)?,
        })
    }

    /// Adds the token, unless the request has a key of its own.
    async fn send(&self, link: &mut Link, request: Request<Bytes>) -> Result<Response<Incoming>, Failure> {
        let mut request = request.map(Full::new);
        let url = format!("{}://{}{}", link.scheme, self.origin.address, request.uri());
        *request.uri_mut() = url.parse().map_err(Failure::unusable)?;
        // HTTP/2 has the address as its authority, and forbids a header that differs from that.
        if let Some(authority) = self.origin.authority.as_ref().filter(|_| self.ways[0] != Way::Http2) {
            request
                .headers_mut()
                .entry(header::HOST)
                .or_insert(authority.parse().map_err(Failure::unusable)?);
        }
        if let Some(authorization) = &link.authorization {
            request.headers_mut().entry(header::AUTHORIZATION).or_insert(authorization.clone());
        }
        link.connection.send(request).await.map_err(|error| Failure::of(&error, &self.ways[0]))
    }
}

fn get_request(path: &str) -> Result<Request<Bytes>, Failure> {
    Request::get(path)
        .header(header::ACCEPT, "text/plain, */*;q=0.1")
        .header(header::USER_AGENT, "podpick")
        .body(Bytes::new())
        .map_err(Failure::unusable)
}

/// A timeout that holds none of the controller's own delays against a pod.
async fn within<T>(patience: Duration, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    for _ in 0..TIMEOUT_STEPS {
        if let Ok(done) = timeout(patience / TIMEOUT_STEPS, &mut work).await {
            return Some(done);
        }
    }
    None
}

async fn read(response: Response<Incoming>, mut take: impl FnMut(&[u8])) -> Result<StatusCode, Failure> {
    let ((head, mut body), mut size) = (response.into_parts(), 0);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::Unusable(format!("the page broke off: {error}")))?;
        let Some(data) = frame.data_ref() else { continue };
        size += data.len();
        if size > MAX_BODY_BYTES {
            return Err(Failure::Unusable(format!("the page is over {} MiB", MAX_BODY_BYTES >> 20)));
        }
        take(data);
    }
    Ok(head.status)
}
