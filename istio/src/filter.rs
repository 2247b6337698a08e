//! `podpick render istio`: the EnvoyFilter that puts podpick on an Istio Gateway.

use serde_json::{Value, json};

use crate::patches::{self, Code, Patches};
use podpick_render::gateway_flags::GatewayFlags;
use podpick_render::module::Module;
use podpick_render::yaml::{self, Comment};

/// Ours go before other EnvoyFilters, so that the only ext_proc filter that they can match is Istio's own.
pub const PRIORITY: i32 = -10;
/// Keeps the controller's cluster on the gateway. Its value is the host name of the controller's Service.
pub const REFERENCED_SERVICES: &str = "envoyfilter.istio.io/referenced-services";

const HEADING: &str =
    "# Puts podpick in place of the EPP for every InferencePool on one Gateway. Delete it to go back.\n";
const COMMENTS: &[Comment] = &[
    Comment {
        on: REFERENCED_SERVICES,
        text: "Keeps the controller's cluster on the gateway under PILOT_FILTER_GATEWAY_CLUSTER_CONFIG.",
    },
    Comment {
        on: "priority",
        text: "Before other EnvoyFilters, which may add an ext_proc filter of their own.",
    },
    Comment {
        on: "REPLACE",
        text: "The EPP is no longer asked. Its filter's name stays, for others to insert theirs by.",
    },
    Comment {
        on: "podpick.destination",
        text: "Istio's clusters read the list from metadata, which wasm cannot write.",
    },
    Comment { on: "upstream_http_filters", text: "The gate holds a pod's headers until the first token." },
    Comment { on: "tcp_keepalive", text: "Ends the streams of a host that has vanished." },
    Comment { on: "request_body_buffer_limit", text: "A body is held while it is read." },
    Comment {
        on: "proxyVersion",
        text: "Its Envoy can hold a body only within the connection's own buffer.",
    },
];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flags: GatewayFlags,
    /// The build of the filter. Istio does not fetch the native one: mount it in the gateway's pods
    #[arg(long, default_value = "wasm")]
    module: Module,
    /// Where the native module is in those pods
    #[arg(long, value_name = "FILE", default_value = "/opt/podpick/libpodpick.so", conflicts_with_all = ["module_url", "sha256"])]
    module_path: String,
    /// A rule that leads to a pool, by its name or as NAMESPACE.HTTPROUTE.INDEX. Only these may hold large bodies [default: all]
    #[arg(long, value_name = "NAME", value_parser = rule_name)]
    rule: Vec<String>,
}

/// `render envoy-gateway --rule` takes an index, which would match no route here.
fn rule_name(text: &str) -> Result<String, String> {
    match text.parse::<usize>() {
        Ok(index) => Err(format!("Istio knows a rule without a name as NAMESPACE.HTTPROUTE.{index}")),
        Err(_) => Ok(text.to_owned()),
    }
}

impl Args {
    pub fn to_yaml(&self) -> anyhow::Result<String> {
        Ok(HEADING.to_owned() + &yaml::document(&self.envoy_filter()?, COMMENTS)?)
    }

    fn envoy_filter(&self) -> anyhow::Result<Value> {
        let flags = &self.flags;
        let controller = flags.service();
        let patches = Patches {
            config: flags.read_config(&patches::config_defaults(flags.retries, &controller))?,
            code: match self.module {
                Module::Wasm => Code::Wasm(flags.remote_module()?),
                Module::Native => Code::Native { path: self.module_path.clone() },
                Module::ExtProc => anyhow::bail!(
                    "a picker needs no EnvoyFilter: name its Service in the pool's endpointPickerRef"
                ),
            },
            pool_rules: (!self.rule.is_empty()).then(|| self.rule.clone()),
            controller,
        };
        Ok(json!({
            "apiVersion": "networking.istio.io/v1alpha3",
            "kind": "EnvoyFilter",
            "metadata": {
                "name": filter_name(&flags.gateway),
                "namespace": flags.namespace,
                "annotations": {REFERENCED_SERVICES: flags.controller},
            },
            "spec": {"targetRefs": [flags.target()], "priority": PRIORITY, "configPatches": patches.to_values()},
        }))
    }
}

/// The name of a Gateway's EnvoyFilter.
pub fn filter_name(gateway: &str) -> String {
    format!("podpick-{gateway}")
}
