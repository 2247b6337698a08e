//! One simulated pod: its socket, its faults, and its record of what it was sent.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, Response, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{oneshot, watch};
use tokio::task::{JoinHandle, JoinSet};

use crate::driver::Driver;
use crate::engine::{Gauges, Shape};
use crate::fault::Fault;
use crate::responses::Body;
use crate::routes;

#[derive(Clone)]
pub struct Options {
    pub listen: SocketAddr,
    /// That of each rank.
    pub shape: Shape,
    /// The data-parallel engines behind its port.
    pub ranks: usize,
    /// llm-d's sidecar is in front of it, and sends requests to the prefill pod that they name.
    pub has_sidecar: bool,
    /// Its chat template puts the system prompt ahead of the tools.
    pub system_first: bool,
    /// Real seconds to a simulated one. At 0, tokens come as fast as they can be sent.
    pub time_scale: f64,
    /// Answers at once, with no engine and without looking at the body, so as to cost a benchmark little.
    pub hollow: bool,
    pub http2_only: bool,
    /// A stream sends one event for this many tokens, so that a replay at speed does not drown in them.
    pub tokens_per_event: usize,
    pub flavor: Flavor,
    /// The one base model that it serves. Without one it lists `sim`, and takes any name.
    pub model: Option<String>,
    /// Its `max_model_len`. Without one, only the size of its cache limits a request.
    pub context_tokens: Option<usize>,
    /// The proxy that it is behind.
    pub site: Option<Site>,
    /// As Starlette can, it redirects `/metrics` to `/metrics/`, and a path of its API to that without a final slash.
    pub redirects: bool,
    /// Statuses and bodies by path and query, which the controller gets in place of the pod's own.
    pub recorded_pages: BTreeMap<String, (u16, String)>,
}

/// A proxy that routes by name, and removes a prefix from each path. It answers 404 to all else.
#[derive(Clone)]
pub struct Site {
    /// Without the port.
    pub host: &'static str,
    pub base_path: &'static str,
}

impl Default for Options {
    fn default() -> Self {
        let listen = (Ipv4Addr::LOCALHOST, 0).into();
        Self {
            listen,
            shape: Shape::DEFAULT,
            ranks: 1,
            has_sidecar: false,
            system_first: false,
            time_scale: 0.0,
            hollow: false,
            http2_only: false,
            tokens_per_event: 1,
            flavor: Flavor::Vllm,
            model: None,
            context_tokens: None,
            site: None,
            redirects: false,
            recorded_pages: BTreeMap::new(),
        }
    }
}

/// The engine that a pod imitates. A test compares each with the recordings of the real one.
#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    Vllm,
    /// Its `/metrics` keeps the last gauges for 30 s once it is idle. Without `loads`, `/v1/loads` wants an API key.
    Sglang {
        loads: bool,
    },
    LlamaCpp,
    /// It has no metrics, and loads a model at its first request.
    Ollama,
}

/// A request as the pod received it.
#[derive(Clone, Debug)]
pub struct Seen {
    pub path: String,
    pub query: Option<String>,
    pub version: Version,
    pub headers: HeaderMap,
    pub trailers: Option<HeaderMap>,
    pub body: Bytes,
}

#[derive(Default)]
pub(crate) struct Record {
    pub fault: Fault,
    /// Added to the engine's waiting and running counts, as if sent around the gateway.
    pub extra_load: (usize, usize),
    pub last: Option<Seen>,
    pub received: u64,
    pub served: u64,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    /// Since it last started.
    pub generated_tokens: u64,
    /// The prompt tokens that were not cached, over the same time.
    pub computed_tokens: u64,
    pub adapters: Vec<String>,
    /// The models that it has in memory, if it loads them on demand.
    pub loaded: BTreeSet<String>,
    /// The path of each request from the controller.
    pub probes: HashMap<String, u64>,
    /// The gauges of the last page that showed work, and when that was.
    pub held_gauges: Option<(Gauges, Instant)>,
}

pub(crate) struct Server {
    pub options: Options,
    pub ranks: Vec<Driver>,
    record: Arc<Mutex<Record>>,
}

impl Server {
    /// The rank that a request asks for, or else the least busy. `None` if there is no such rank.
    pub fn rank_for(&self, path: &str, headers: &HeaderMap, body: &[u8]) -> Option<&Driver> {
        let asked = if path == "/generate" && matches!(self.options.flavor, Flavor::Sglang { .. }) {
            let body: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
            body["routed_dp_rank"].as_u64()
        } else {
            headers.get("x-data-parallel-rank").and_then(|value| value.to_str().ok()?.parse().ok())
        };
        match asked {
            Some(number) => self.ranks.get(number as usize),
            None => self.ranks.iter().min_by_key(|rank| rank.requests()),
        }
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }
}

pub struct Pod {
    options: Options,
    record: Arc<Mutex<Record>>,
    serving: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Pod {
    pub fn start(options: Options) -> std::io::Result<Self> {
        let mut pod = Self { options, record: Arc::default(), serving: None };
        pod.restart()?;
        Ok(pod)
    }

    pub fn address(&self) -> SocketAddr {
        self.options.listen
    }

    /// Closes the port and every connection, and waits until the other ends have noticed. A request that Envoy sent
    /// before that would look like one that the pod had taken, and not be retried.
    pub async fn kill(&mut self) {
        if let Some((stop, task)) = self.serving.take() {
            drop(stop);
            let _ = task.await;
        }
    }

    /// Listens again after [`Self::kill`], with an empty cache.
    pub fn restart(&mut self) -> std::io::Result<()> {
        let socket = if self.address().is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(self.address())?;
        let listener = socket.listen(4096)?;
        self.options.listen = listener.local_addr()?;
        self.record().generated_tokens = 0;
        self.record().computed_tokens = 0;
        let server = Server {
            options: self.options.clone(),
            ranks: (0..self.options.ranks).map(|_| Driver::new(self.options.shape)).collect(),
            record: self.record.clone(),
        };
        let (stop, stopped) = oneshot::channel();
        self.serving = Some((stop, tokio::spawn(serve(listener, Arc::new(server), stopped))));
        Ok(())
    }

    pub fn set_fault(&self, fault: Fault) {
        self.record().fault = fault;
    }

    pub fn set_extra_load(&self, waiting: usize, running: usize) {
        self.record().extra_load = (waiting, running);
    }

    pub fn load_adapter(&self, name: &str) {
        self.record().adapters.push(name.to_owned());
    }

    /// How often the controller has asked for this path.
    pub fn probes(&self, path: &str) -> u64 {
        self.record().probes.get(path).copied().unwrap_or(0)
    }

    /// The clients' requests that reached it, whatever became of them.
    pub fn received(&self) -> u64 {
        self.record().received
    }

    /// The requests that it began a successful response to.
    pub fn served(&self) -> u64 {
        self.record().served
    }

    /// The prompt tokens of those, and how many were cached.
    pub fn prompt_tokens(&self) -> (u64, u64) {
        let record = self.record();
        (record.prompt_tokens, record.cached_tokens)
    }

    pub fn last_request(&self) -> Option<Seen> {
        self.record().last.clone()
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap()
    }
}

async fn serve(listener: TcpListener, server: Arc<Server>, mut stopped: oneshot::Receiver<()>) {
    let (mut connections, (alive, dying)) = (JoinSet::new(), watch::channel(()));
    let engine = server.clone();
    let engine = tokio::spawn(async move {
        futures::future::join_all(engine.ranks.iter().map(|rank| rank.run(engine.options.time_scale))).await;
    });
    loop {
        tokio::select! {
            Ok((stream, _)) = listener.accept() => drop(connections.spawn(converse(stream, server.clone(), dying.clone()))),
            Some(_) = connections.join_next() => {}
            _ = &mut stopped => break,
        }
    }
    drop((listener, alive));
    engine.abort();
    let _ = tokio::time::timeout(Duration::from_secs(1), connections.join_all()).await;
}

async fn converse(
    stream: TcpStream,
    server: Arc<Server>,
    mut dying: watch::Receiver<()>,
) -> std::io::Result<()> {
    stream.set_nodelay(true)?;
    let socket = stream.as_fd().try_clone_to_owned()?;
    let builder = auto::Builder::new(TokioExecutor::new());
    let builder = if server.options.http2_only { builder.http2_only() } else { builder };
    let is_spent = Arc::new(AtomicBool::new(false));
    let service = service_fn(|request| answer(server.clone(), is_spent.clone(), request));
    tokio::select! {
        _ = builder.serve_connection(TokioIo::new(stream), service) => return Ok(()),
        _ = dying.changed() => {}
    }
    let mut stream = TcpStream::from_std(socket.into())?;
    stream.shutdown().await?;
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}

/// llama.cpp promises to keep a connection, and then closes it after a stream. Here the next request always gets in first.
async fn answer(
    server: Arc<Server>,
    is_spent: Arc<AtomicBool>,
    request: Request<Incoming>,
) -> anyhow::Result<Response<Body>> {
    anyhow::ensure!(!is_spent.load(Relaxed), "the connection was being closed");
    let closes = server.options.flavor == Flavor::LlamaCpp && request.version() == Version::HTTP_11;
    let response = routes::handle(server, request).await?;
    let is_stream = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == routes::EVENTS);
    is_spent.store(closes && is_stream, Relaxed);
    Ok(response)
}
