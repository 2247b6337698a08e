//! Manifests for gateways that another control plane configures.

use std::path::PathBuf;

use anyhow::ensure;
use podpick_wire::config::PluginConfig;
use podpick_wire::names::OWNED_HEADERS;
use serde_json::{Value, json};

use super::envoy::{config_defaults, filter, retry_on};
use super::memory::buffer_limit;
use super::{compact_config, fill, flow, quoted, read_config};
use crate::module::{self, Module};

/// The Helm chart fills in the same file.
const ENVOY_FILTER: &str = include_str!("../../../deploy/helm/podpick/files/envoyfilter.yaml.in");
const ISTIO_NATIVE: &str = include_str!("istio_native.yaml.in");
const ENVOY_GATEWAY: &str = include_str!("envoy_gateway.yaml.in");
/// The filter sends the cluster's name in a message of less than 128 bytes.
const MAX_CLUSTER_BYTES: usize = 125;

#[derive(clap::Args)]
#[group(skip)]
struct Common {
    /// The Gateway's name
    #[arg(long, value_name = "NAME", default_value = "inference-gateway", value_parser = name)]
    gateway: String,
    /// The Gateway's namespace
    #[arg(long, short, value_name = "NS", default_value = "default", value_parser = name)]
    namespace: String,
    /// The full name of the controller's Service
    #[arg(long, value_name = "HOST", default_value = "podpick.podpick.svc.cluster.local", value_parser = name)]
    controller: String,
    /// That Service's port for the state stream
    #[arg(long, value_name = "PORT", default_value_t = 9002)]
    grpc_port: u16,
    /// That Service's admin port, which serves the module
    #[arg(long, value_name = "PORT", default_value_t = 9090)]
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
    /// Also retry a request that a pod took and then dropped. A prompt that crashes one pod then crashes the whole list
    #[arg(long)]
    retry_taken: bool,
}

fn name(text: &str) -> Result<String, &'static str> {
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

impl Common {
    /// The module's URL and its hash.
    fn module(&self) -> anyhow::Result<(String, String)> {
        let sha256 = self.sha256.clone().unwrap_or_else(module::sha256);
        let Some(url) = self.module_url.clone() else {
            return Ok((
                format!("http://{}:{}/modules/{sha256}/podpick.wasm", self.controller, self.admin_port),
                sha256,
            ));
        };
        ensure!(
            ["oci://", "https://", "http://"].iter().any(|scheme| url.starts_with(scheme)),
            "--module-url must start with oci://, https:// or http://"
        );
        if !url.starts_with("oci://") || self.sha256.is_some() {
            return Ok((url, sha256));
        }
        let digest = url.split_once('@').and_then(|(_, digest)| self::sha256(digest).ok());
        Ok((
            url,
            digest.ok_or_else(|| {
                anyhow::anyhow!("an image is pinned by its digest: add @sha256:… to it, or pass --sha256")
            })?,
        ))
    }

    /// A gateway that starts while the controller is away must still serve.
    fn config(&self, mut defaults: Value) -> anyhow::Result<PluginConfig> {
        defaults["spareAttempts"] = config_defaults(self.retry_taken)["spareAttempts"].take();
        defaults["failureMode"] = json!("FailOpen");
        defaults["retryOn"] = json!(retry_on(self.retry_taken));
        let config = read_config(self.config.as_deref(), &defaults)?;
        ensure!(
            config.controller.cluster.len() <= MAX_CLUSTER_BYTES,
            "the name of the controller's cluster is longer than {MAX_CLUSTER_BYTES} bytes"
        );
        Ok(config)
    }
}

#[derive(clap::Args)]
pub struct IstioArgs {
    #[command(flatten)]
    common: Common,
    /// The build of the filter. Istio does not fetch the native one: mount it in the gateway's pods
    #[arg(long, default_value = "wasm")]
    module: Module,
    /// Where the native module is in those pods
    #[arg(long, value_name = "FILE", default_value = "/opt/podpick/libpodpick.so", conflicts_with_all = ["module_url", "sha256"])]
    module_path: String,
}

impl IstioArgs {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let common = &self.common;
        let cluster = |port| format!("outbound|{port}||{}", common.controller);
        let config = common.config(json!({"controller": {"cluster": cluster(common.grpc_port)}}))?;
        let (url, sha256) = common.module()?;
        let values = [
            ("name", quoted(&format!("podpick-{}", common.gateway))),
            ("gateway", quoted(&common.gateway)),
            ("namespace", quoted(&common.namespace)),
            ("controller", quoted(&common.controller)),
            ("module_cluster", quoted(&cluster(common.admin_port))),
            ("module_url", quoted(&url)),
            ("grpc_port", common.grpc_port.to_string()),
            ("sha256", quoted(&sha256)),
            ("plugin_config", quoted(&compact_config(&config))),
            ("remove_owned_headers", json!(OWNED_HEADERS.map(|name| json!({"remove": name}))).to_string()),
            ("buffer_limit", buffer_limit(&config).to_string()),
        ];
        let for_wasm = fill(ENVOY_FILTER, &values);
        if self.module == Module::Wasm {
            return Ok(for_wasm);
        }
        let typed_config = filter(Module::Native, &self.module_path, &config);
        let native = fill(ISTIO_NATIVE, &[("filter", typed_config.trim_end().replace('\n', "\n          "))]);
        Ok(with_native_patches(&for_wasm, &native))
    }
}

/// Leaves out the patch that fetches the wasm module, and puts `native` in place of those that run it.
fn with_native_patches(for_wasm: &str, native: &str) -> String {
    let start_of = |line: &str| for_wasm.find(line).expect("the template has this line");
    let [fetch, strip, run, rest] =
        ["  - applyTo: EXTENSION_CONFIG", "  # A client must not", "  # The filter", "  # The EPP"]
            .map(start_of);
    [&for_wasm[..fetch], &for_wasm[strip..run], native, &for_wasm[rest..]].concat()
}

#[derive(clap::Args)]
pub struct EnvoyGatewayArgs {
    #[command(flatten)]
    common: Common,
    /// The HTTPRoute, in the Gateway's namespace, whose backend is the pool
    #[arg(long, value_name = "NAME", default_value = "inference-route", value_parser = name)]
    route: String,
    /// The pool, as NAME or NAMESPACE/NAME [default: the route's name]
    #[arg(long, value_name = "POOL")]
    pool: Option<String>,
}

impl EnvoyGatewayArgs {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        let (common, route) = (&self.common, &self.route);
        // Envoy Gateway cannot set allow_on_headers_stop_iteration.
        let mut config = common.config(json!({"headersOnly": true}))?;
        let pool = config.pools.entry(self.pool.clone().unwrap_or_else(|| route.clone())).or_default();
        pool.clusters.push(format!("httproute/{}/{route}/rule/*", common.namespace));
        let (url, sha256) = common.module()?;
        let code = match url.strip_prefix("oci://") {
            Some(image) => json!({"type": "Image", "image": {"url": image, "sha256": sha256}}),
            None => json!({"type": "HTTP", "http": {"url": url, "sha256": sha256}}),
        };
        let values = [
            ("name", quoted(&format!("podpick-{route}"))),
            ("patch_name", quoted(&format!("podpick-{}", common.gateway))),
            ("gateway", quoted(&common.gateway)),
            ("route", quoted(route)),
            ("namespace", quoted(&common.namespace)),
            ("code", code.to_string()),
            ("owned_headers", json!(OWNED_HEADERS).to_string()),
            ("plugin_config", flow(&serde_json::from_str(&compact_config(&config))?)),
            ("controller_cluster", quoted(&config.controller.cluster)),
            ("controller", quoted(&common.controller)),
            ("grpc_port", common.grpc_port.to_string()),
        ];
        Ok(fill(ENVOY_GATEWAY, &values))
    }
}
