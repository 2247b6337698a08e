//! The controller's flags, which `run` and `controller` share, and the options that they stand for.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use podpick_controller::model::{Metrics, Tls};
use podpick_controller::source::address::Server;
use podpick_controller::source::{Kind, kube};
use podpick_controller::{Options, access, scrape, source};
use tokio::sync::watch;

use super::DEFAULT_ADMIN;
use super::values::{listen_address, scrape_interval};
use crate::module::WASM;

#[derive(clap::Args)]
pub struct ControllerFlags {
    #[command(flatten)]
    source: SourceFlags,
    /// Where to serve /status, /readyz, /metrics and the other admin routes
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = listen_address)]
    admin: SocketAddr,
    /// Seeds the hashes of prompts, which does not make them secret. Give all controllers of a pool the same one
    #[arg(
        long,
        value_name = "TEXT",
        env = "PODPICK_HASH_KEY",
        default_value = "podpick",
        hide_env_values = true
    )]
    hash_key: String,
    /// Ignore the routing that owners set on their pools
    #[arg(long)]
    no_pool_routing: bool,
    #[command(flatten)]
    scrape: ScrapeFlags,
    #[command(flatten)]
    access: AccessFlags,
}

impl ControllerFlags {
    /// The options of a lone controller that supervises no Envoy.
    pub fn into_options(self, grpc: SocketAddr) -> Options {
        let scrape = self.scrape.into_options();
        Options {
            source: self.source.into_options(&scrape.metrics),
            scrape,
            access: access::Options {
                token_file: self.access.token_file,
                allow_unauthenticated: self.access.allow_unauthenticated,
            },
            grpc,
            admin: self.admin,
            hash_key: self.hash_key,
            allows_pool_routing: !self.no_pool_routing,
            lease: None,
            wasm_module: WASM,
            envoys: watch::channel(Vec::new()).1,
            missing_gateways: watch::channel(Vec::new()).1,
            more_routes: axum::Router::new(),
        }
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["endpoint", "pools", "kube"]))]
struct SourceFlags {
    /// A model server, as HOST:PORT or an http:// or https:// URL. Repeat it, or list several, for a pool
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    endpoint: Vec<Server>,
    /// A YAML or JSON file of pools, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    pools: Option<PathBuf>,
    /// Follow InferencePools, and Services annotated podpick/pool: "true"
    #[arg(long)]
    kube: bool,
    /// With --kube: only this namespace [default: all]
    #[arg(long, short, value_name = "NS", conflicts_with_all = ["endpoint", "pools"])]
    namespace: Option<String>,
    /// With --kube: make this Service a pool, annotated or not
    #[arg(long, value_name = "[NS/]NAME[:PORT]", conflicts_with_all = ["endpoint", "pools"])]
    service: Vec<kube::ServiceFlag>,
    /// With --kube: send --metrics-token-file to the pools of this namespace, and no others [default: InferencePools and --service]
    #[arg(long, value_name = "NS", value_delimiter = ',', conflicts_with_all = ["endpoint", "pools"])]
    metrics_token_namespace: Vec<String>,
    #[command(flatten)]
    tls: EndpointTls,
}

impl SourceFlags {
    fn into_options(self, metrics: &Metrics) -> source::Options {
        let kind = if self.kube {
            Kind::Kube(kube::Options {
                namespace: self.namespace,
                services: self.service,
                token_namespaces: metrics.token_file.is_some().then_some(self.metrics_token_namespace),
            })
        } else if let Some(path) = self.pools {
            Kind::File(path)
        } else {
            Kind::Endpoints(self.endpoint)
        };
        source::Options { kind, tls: self.tls.into_settings() }
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct EndpointTls {
    /// The certificates to trust, as PEM, in place of the system's
    #[arg(long, value_name = "FILE")]
    endpoint_ca_file: Option<PathBuf>,
    /// The name that the pods' certificates must have, if that is not their host
    #[arg(long, value_name = "NAME")]
    endpoint_server_name: Option<String>,
    /// Accept any certificate from a pod
    #[arg(long)]
    endpoint_insecure_skip_verify: bool,
}

impl EndpointTls {
    /// Any of the flags turns TLS on.
    pub fn into_settings(self) -> Option<Tls> {
        let tls = Tls {
            ca_file: self.endpoint_ca_file,
            server_name: self.endpoint_server_name,
            insecure_skip_verify: self.endpoint_insecure_skip_verify,
        };
        (tls != Tls::default()).then_some(tls)
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Scraping")]
struct ScrapeFlags {
    /// How often to read each pod's metrics [default: from 250ms up, by its traffic and by what its page costs]
    #[arg(long, value_name = "TIME", value_parser = scrape_interval)]
    scrape_interval: Option<Duration>,
    /// Metric names of further kinds of model server, as YAML or JSON
    #[arg(long, value_name = "FILE")]
    engines: Option<PathBuf>,
    /// The path of the metrics page, if it is not /metrics
    #[arg(long, value_name = "PATH")]
    metrics_path: Option<String>,
    /// Its port, if that is not the endpoint's own
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    metrics_port: Option<u16>,
    /// Read it over TLS
    #[arg(long)]
    metrics_tls: bool,
    /// The certificates to trust, as PEM, in place of the system's. Turns TLS on
    #[arg(long, value_name = "FILE")]
    metrics_ca_file: Option<PathBuf>,
    /// The name that the certificate must have, if that is not the pod's IP address. Turns TLS on
    #[arg(long, value_name = "NAME")]
    metrics_server_name: Option<String>,
    /// Accept any certificate. Turns TLS on
    #[arg(long)]
    metrics_insecure_skip_verify: bool,
    /// A file with a bearer token. It is read again for each new connection
    #[arg(long, value_name = "FILE")]
    metrics_token_file: Option<PathBuf>,
    /// For pods that take only mutual TLS: the folder that Istio's agent writes under OUTPUT_CERTS
    #[arg(long, value_name = "FOLDER")]
    mesh_certificates: Option<PathBuf>,
}

impl ScrapeFlags {
    fn into_options(self) -> scrape::Options {
        let metrics = Metrics {
            path: self.metrics_path,
            port: self.metrics_port,
            tls: self.metrics_tls.then_some(true),
            ca_file: self.metrics_ca_file,
            server_name: self.metrics_server_name,
            insecure_skip_verify: self.metrics_insecure_skip_verify.then_some(true),
            token_file: self.metrics_token_file,
        };
        scrape::Options {
            interval: self.scrape_interval,
            engines: self.engines,
            metrics,
            mesh_certificates: self.mesh_certificates,
        }
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Access")]
struct AccessFlags {
    /// A file with the token that Envoys and commands must have [default: our own $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Listen beyond loopback without a token, as when a mesh's mutual TLS guards the ports
    #[arg(long, env = "PODPICK_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
}
