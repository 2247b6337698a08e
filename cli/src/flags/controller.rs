//! The controller's flags, which `run` and `controller` share, and the options that they stand for.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use podpick_common::access::{Access, checked_token, read_token};
use podpick_common::document;
use podpick_common::reach::{Metrics, Tls};
use podpick_controller::scrape::{self, Scraper};
use podpick_controller::{Controller, kube};
use podpick_engines::{Engines, EnginesFile};
use podpick_render::address::Server;
use podpick_standalone::pools::listed::Listed;

use super::values::scrape_interval;
use super::{DEFAULT_ADMIN, listen_address};

#[derive(clap::Args)]
pub struct ControllerFlags {
    #[command(flatten)]
    pub source: SourceFlags,
    /// Where to serve /status, /readyz, /metrics and the other admin routes
    #[arg(long, value_name = "ADDR", default_value = DEFAULT_ADMIN, value_parser = listen_address)]
    pub admin: SocketAddr,
    /// Seeds the hashes of prompts, which does not make them secret
    #[arg(long, env = "PODPICK_HASH_KEY", default_value = "podpick", hide = true)]
    pub hash_key: String,
    /// Ignore the routing that owners set on their pools
    #[arg(long)]
    pub no_pool_routing: bool,
    #[command(flatten)]
    scrape: ScrapeFlags,
    #[command(flatten)]
    access: AccessFlags,
}

pub enum Source {
    Kube(kube::Options),
    Listed(Box<Listed>),
}

impl ControllerFlags {
    /// It does nothing until it is started.
    pub fn controller(&self, grpc: SocketAddr) -> anyhow::Result<Arc<Controller>> {
        let token = read_token(self.access.token_file.as_deref())?;
        let mut access = Access::new(
            token,
            [(grpc, "--grpc"), (self.admin, "--admin")],
            self.access.allow_unauthenticated,
        )?;
        let previous = self.access.previous_tokens.iter().flat_map(|list| list.split_whitespace());
        access.previous_tokens =
            previous.map(checked_token).collect::<Result<_, _>>().context("--previous-tokens")?;
        Ok(Controller::new(access, self.scraper()?))
    }

    pub fn source(&self) -> anyhow::Result<Source> {
        let (flags, tls) = (&self.source, self.source.tls.settings());
        if let Some(path) = &flags.tls.endpoint_ca_file {
            document::read(path)?;
        }
        Ok(match &flags.pools {
            _ if flags.kube => Source::Kube(kube::Options {
                namespaces: flags.namespace.iter().cloned().collect(),
                is_opt_in: flags.opt_in,
                services: flags.service.clone(),
                token_namespaces: self
                    .scrape
                    .metrics_token_file
                    .as_ref()
                    .map(|_| flags.metrics_token_namespace.clone()),
                tls,
            }),
            Some(path) => Source::Listed(Listed::of_file(path, tls)?.into()),
            None => Source::Listed(Listed::of_servers(flags.endpoint.clone(), tls)?.into()),
        })
    }

    fn scraper(&self) -> anyhow::Result<Scraper> {
        let flags = self.scrape.clone();
        for file in flags.metrics_ca_file.iter().chain(&flags.metrics_token_file) {
            document::read(file)?;
        }
        let own_engines = flags.engines.as_deref().map(document::load::<EnginesFile>).transpose()?;
        Ok(Scraper::new(scrape::Options {
            interval: flags.scrape_interval,
            engines: Engines::new(own_engines.map(|file| file.engines).unwrap_or_default()),
            metrics: Metrics {
                path: flags.metrics_path,
                port: flags.metrics_port,
                tls: flags.metrics_tls.then_some(true),
                ca_file: flags.metrics_ca_file,
                server_name: flags.metrics_server_name,
                insecure_skip_verify: flags.metrics_insecure_skip_verify.then_some(true),
                token_file: flags.metrics_token_file,
            },
            mesh_certificates: flags.mesh_certificates,
        }))
    }
}

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["endpoint", "pools", "kube"]))]
pub struct SourceFlags {
    /// A model server, as HOST:PORT or an http:// or https:// URL. Repeat it, or list several, for a pool
    #[arg(long, value_name = "HOST:PORT", num_args = 1.., value_delimiter = ',')]
    endpoint: Vec<Server>,
    /// The pools file, which can hold the whole set-up. It is YAML or JSON, and is reloaded when it changes
    #[arg(long = "file", short = 'f', visible_alias = "pools", value_name = "FILE")]
    pools: Option<PathBuf>,
    /// Follow InferencePools, and Services annotated podpick/pool: "true"
    #[arg(long)]
    pub kube: bool,
    /// With --kube: only these namespaces [default: all]
    #[arg(long, short, value_name = "NS", value_delimiter = ',', conflicts_with_all = ["endpoint", "pools"])]
    pub namespace: Vec<String>,
    /// With --kube: only the InferencePools that are annotated podpick/pool: "true"
    #[arg(long, conflicts_with_all = ["endpoint", "pools"])]
    opt_in: bool,
    /// With --kube: make this Service a pool, annotated or not
    #[arg(long, value_name = "[NS/]NAME[:PORT]", conflicts_with_all = ["endpoint", "pools"])]
    service: Vec<kube::ServiceFlag>,
    /// With --kube: send --metrics-token-file to the pools of this namespace, and no others [default: InferencePools and --service]
    #[arg(long, value_name = "NS", value_delimiter = ',', conflicts_with_all = ["endpoint", "pools"])]
    metrics_token_namespace: Vec<String>,
    #[command(flatten)]
    tls: EndpointTls,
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
    pub fn settings(&self) -> Option<Tls> {
        let tls = Tls {
            ca_file: self.endpoint_ca_file.clone(),
            server_name: self.endpoint_server_name.clone(),
            insecure_skip_verify: self.endpoint_insecure_skip_verify,
        };
        (tls != Tls::default()).then_some(tls)
    }
}

#[derive(clap::Args, Clone)]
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
    /// A file with a bearer token. It is read again whenever a request fails
    #[arg(long, value_name = "FILE")]
    metrics_token_file: Option<PathBuf>,
    /// For pods that take only mutual TLS: the folder that Istio's agent writes under OUTPUT_CERTS
    #[arg(long, value_name = "FOLDER")]
    mesh_certificates: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(skip)]
#[command(next_help_heading = "Access")]
struct AccessFlags {
    /// A file with the token that Envoys and commands must have [default: our own $PODPICK_TOKEN]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// Tokens to accept as well while gateways move to a new one, separated by spaces
    #[arg(long, value_name = "TOKENS", env = "PODPICK_PREVIOUS_TOKENS", hide_env_values = true)]
    previous_tokens: Option<String>,
    /// Listen beyond loopback without a token, as when a mesh's mutual TLS guards the ports
    #[arg(long, env = "PODPICK_ALLOW_UNAUTHENTICATED")]
    allow_unauthenticated: bool,
}
