//! The flags that `render istio` and `render envoy-gateway` share.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use podpick_wire::config::PluginConfig;
use serde_json::{Value, json};

use super::envoy::retries::Retries;
use crate::module::wasm_sha256;
use crate::plugin_config;

pub const GATEWAY_API: &str = "gateway.networking.k8s.io";
/// The ports of the chart's Service.
const GRPC_PORT: u16 = 9002;
const ADMIN_PORT: u16 = 9090;
/// The filter sends the cluster's name in a message of less than 128 bytes.
const MAX_CLUSTER_BYTES: usize = 125;

#[derive(clap::Args)]
#[group(skip)]
pub struct GatewayFlags {
    /// The Gateway's name
    #[arg(long, value_name = "NAME", default_value = "inference-gateway", value_parser = name)]
    pub gateway: String,
    /// The Gateway's namespace
    #[arg(long, short, value_name = "NS", default_value = "default", value_parser = name)]
    pub namespace: String,
    /// The full name of the controller's Service
    #[arg(long, value_name = "HOST", default_value = "podpick.podpick.svc.cluster.local", value_parser = name)]
    pub controller: String,
    /// That Service's port for the state stream
    #[arg(long, value_name = "PORT", default_value_t = GRPC_PORT)]
    pub grpc_port: u16,
    /// That Service's admin port, which serves the module
    #[arg(long, value_name = "PORT", default_value_t = ADMIN_PORT)]
    admin_port: u16,
    /// Fetch the module from this oci://, https:// or http:// URL in place of the controller
    #[arg(long, value_name = "URL")]
    module_url: Option<String>,
    /// The module's SHA-256, or for oci:// the image's digest [default: that of this binary's module]
    #[arg(long, value_name = "HEX", value_parser = sha256)]
    sha256: Option<String>,
    /// plugin_config, as JSON or YAML
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    pub retries: Retries,
}

pub fn name(text: &str) -> Result<String, &'static str> {
    let is_name = (1..=253).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'.'));
    is_name
        .then(|| text.to_owned())
        .ok_or("a Kubernetes name has only lower-case letters, digits, `-` and `.`")
}

fn sha256(text: &str) -> Result<String, &'static str> {
    let hex = text.trim().trim_start_matches("sha256:").to_ascii_lowercase();
    (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .then_some(hex)
        .ok_or("expected 64 hexadecimal digits")
}

/// Where a gateway fetches the wasm module.
pub struct RemoteModule {
    pub url: String,
    /// The module's hash, or for oci:// the image's digest.
    pub sha256: String,
}

/// The controller's Service.
pub struct Service {
    pub host: String,
    pub grpc_port: u16,
    pub admin_port: u16,
}

impl Service {
    pub fn of_chart(host: &str) -> Self {
        Self { host: host.to_owned(), grpc_port: GRPC_PORT, admin_port: ADMIN_PORT }
    }

    pub fn module_url(&self, sha256: &str) -> String {
        format!("http://{}:{}/modules/{sha256}/podpick.wasm", self.host, self.admin_port)
    }
}

/// What plugin_config has on a gateway that another control plane configures, unless the user says otherwise.
pub fn config_defaults(retries: Retries) -> Value {
    let mut defaults = retries.config_defaults();
    // A gateway that starts while the controller is away must still serve.
    defaults["failureMode"] = json!("FailOpen");
    // The routes are not ours, so the filter asks for retries itself.
    defaults["retryOn"] = json!(retries.conditions());
    defaults
}

impl GatewayFlags {
    pub fn service(&self) -> Service {
        Service { host: self.controller.clone(), grpc_port: self.grpc_port, admin_port: self.admin_port }
    }

    pub fn remote_module(&self) -> anyhow::Result<RemoteModule> {
        let mut hash = self.sha256.clone().unwrap_or_else(wasm_sha256);
        let url = match &self.module_url {
            Some(url) => url.clone(),
            None => self.service().module_url(&hash),
        };
        ensure!(
            ["oci://", "https://", "http://"].iter().any(|scheme| url.starts_with(scheme)),
            "--module-url must start with oci://, https:// or http://"
        );
        if url.starts_with("oci://") && self.sha256.is_none() {
            let digest = url.split_once('@').and_then(|(_, digest)| sha256(digest).ok());
            hash =
                digest.context("an image is pinned by its digest: add @sha256:… to it, or pass --sha256")?;
        }
        Ok(RemoteModule { url, sha256: hash })
    }

    pub fn read_config(&self, defaults: &Value) -> anyhow::Result<PluginConfig> {
        let config = plugin_config::read(self.config.as_deref(), defaults)?;
        ensure!(
            config.controller.cluster.len() <= MAX_CLUSTER_BYTES,
            "the name of the controller's cluster is longer than {MAX_CLUSTER_BYTES} bytes"
        );
        Ok(config)
    }

    /// A reference to the Gateway, for a policy's `targetRefs`.
    pub fn target(&self) -> Value {
        json!({"group": GATEWAY_API, "kind": "Gateway", "name": self.gateway})
    }
}
