//! The flags of `podpick run`, and the files that they name.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use podpick_common::watched::Watched;
use podpick_render::envoy::memory::HeapArgs;
use podpick_render::envoy::retries::Retries;
use podpick_render::envoy::telemetry::Telemetry;
use podpick_render::envoy::tls::{Certificate, ListenerTls};
use podpick_render::module::Module;
use podpick_standalone::handover::TAKE_OVER_VARIABLE;
use podpick_standalone::pools::loaded::Loaded;
use podpick_standalone::settings::{Flags, Settings};

use crate::flags::{ControllerFlags, Source, duration, listen_address};

#[derive(clap::Args)]
pub struct Args {
    /// Where to take requests. Each one gets an Envoy of its own [default: the file's `listen`, or 127.0.0.1:8080]
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    listen: Vec<SocketAddr>,
    /// Listen beyond loopback without client keys, as when something ahead of podpick checks clients
    #[arg(long)]
    allow_any_client: bool,
    /// Replace the podpick that has the same --admin. That one finishes its open requests, and exits
    #[arg(long, env = TAKE_OVER_VARIABLE, hide_env = true)]
    pub take_over: bool,
    /// Worker threads for each Envoy [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=256))]
    pub workers: Option<u32>,
    /// plugin_config, as JSON or YAML, reloaded when it changes
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Also serve state, xDS and gRPC health here
    #[arg(long, value_name = "ADDR", value_parser = listen_address)]
    pub grpc: Option<SocketAddr>,
    /// The build of the filter to run
    #[arg(long, default_value = "wasm")]
    pub module: Module,
    /// The Envoy binary [default: $ENVOY_PATH, then func-e or envoy on the PATH, then envoy beside podpick]
    #[arg(long, value_name = "PATH")]
    pub envoy: Option<PathBuf>,
    #[command(flatten)]
    pub retries: Retries,
    /// After SIGTERM or SIGINT, how long open requests get to finish
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub grace: Duration,
    #[command(flatten)]
    pub heap: HeapArgs,
    #[command(flatten)]
    pub telemetry: Telemetry,
    #[command(flatten)]
    pub listener_tls: ListenerTls,
    #[command(flatten)]
    pub controller: ControllerFlags,
}

pub struct Files {
    pub source: Source,
    /// What they and the flags say together.
    pub settings: Settings,
    pub config_file: Option<Watched>,
    pub certificate_file: Option<Watched>,
}

impl Args {
    pub fn flags(&self) -> Flags {
        Flags {
            listen: self.listen.clone(),
            allow_any_client: self.allow_any_client,
            has_config: self.config.is_some(),
            has_certificate: self.listener_tls.files().is_some(),
            retries: self.retries,
            telemetry: self.telemetry.clone(),
        }
    }

    pub fn read_files(&self) -> anyhow::Result<Files> {
        let (flags, mut settings) = (self.flags(), Settings::default());
        let config_file;
        (config_file, settings.config) =
            Watched::open_if_given(self.config.as_deref(), |text| flags.read_config(text))?;
        let mut certificate_file = None;
        if let Some((chain, key)) = self.listener_tls.files() {
            let read = Watched::open(chain, |_, sources| Certificate::read(chain, key, sources));
            let (file, certificate) = read.context("--tls-cert and --tls-key")?;
            certificate_file = Some(file);
            settings.certificate = Some(certificate);
        }
        let source = self.controller.source()?;
        match &source {
            Source::Listed(listed) => flags.apply_file(&listed.loaded, &mut settings)?,
            Source::Kube(_) => flags.apply_file(&Loaded::default(), &mut settings)?,
        }
        settings.check()?;
        Ok(Files { source, settings, config_file, certificate_file })
    }
}
