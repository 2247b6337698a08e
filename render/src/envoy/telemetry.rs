//! What Envoy tells of each request: a line of access log, and a span for an OpenTelemetry collector.

use crate::address::Address;
use anyhow::ensure;
use serde_json::{Map, Value, json};

use super::NAME;
use crate::module::{Module, Version};

pub const COLLECTOR_CLUSTER: &str = "podpick_otlp";
/// Before this, a span's tags cannot come from filter state.
const TAGS_SINCE: Version = Version { major: 1, minor: 37 };

/// What the filter records of a request. docs/operations.md says what each is.
const ANNOTATIONS: [&str; 14] = [
    "pool",
    "fell_back_from",
    "model",
    "tenant",
    "reason",
    "list",
    "wait_ms",
    "predicted_cached_tokens",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "total_tokens",
    "estimated",
    "first_token_ms",
];
/// What Envoy knows of the pick's outcome.
const UPSTREAM: [(&str, &str); 2] =
    [("pod", "%UPSTREAM_HOST%"), ("attempts", "%UPSTREAM_REQUEST_ATTEMPT_COUNT%")];
/// The path is without its query, which may hold a key or a prompt.
const REQUEST: [(&str, &str); 7] = [
    ("time", "%START_TIME%"),
    ("request_id", "%REQ(X-REQUEST-ID)%"),
    ("method", "%REQ(:METHOD)%"),
    ("path", "%PATH(NQ:ORIG_OR_PATH)%"),
    ("status", "%RESPONSE_CODE%"),
    ("flags", "%RESPONSE_FLAGS%"),
    ("duration_ms", "%DURATION%"),
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Json,
    Text,
}

#[derive(Clone, Default, clap::Args)]
#[group(skip)]
pub struct Telemetry {
    /// Log each request to standard output. With only accessLog in plugin_config, `run` logs json and `render envoy` text
    #[arg(long, value_name = "FORMAT", num_args = 0..=1, default_missing_value = "json")]
    pub access_log: Option<LogFormat>,
    /// Send a span for each request to this OpenTelemetry collector, by OTLP over plain gRPC
    #[arg(long, value_name = "HOST:PORT")]
    pub otlp: Option<Address>,
    /// The percentage of requests that are traced [default: 100]
    #[arg(long, value_name = "PERCENT", requires = "otlp", value_parser = percentage)]
    trace_percent: Option<f64>,
}

fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.trim_end_matches('%').parse().ok();
    number.filter(|number| (0.0..=100.0).contains(number)).ok_or("expected a number from 0 to 100")
}

impl Telemetry {
    /// Adds what these flags need to the defaults of plugin_config.
    pub fn add_config_defaults(&self, defaults: &mut Value) {
        if self.access_log.is_some() || self.otlp.is_some() {
            defaults["annotations"] = true.into();
        }
    }

    pub fn check(&self, envoy: Version) -> anyhow::Result<()> {
        ensure!(
            self.otlp.is_none() || envoy >= TAGS_SINCE,
            "--otlp needs Envoy {TAGS_SINCE} or later, and this is for {envoy}"
        );
        Ok(())
    }

    /// The connection manager's `tracing`, if there is a collector.
    pub fn tracing(&self, module: Module) -> Option<Value> {
        self.otlp.as_ref()?;
        let tag = |(name, value)| json!({"tag": format!("{NAME}.{name}"), "value": value});
        Some(json!({
            "random_sampling": {"value": self.trace_percent.unwrap_or(100.0)},
            "custom_tags": Value::from_iter(fields(module, &[]).into_iter().map(tag)),
            "provider": {"name": "envoy.tracers.opentelemetry", "typed_config": {
                "@type": "type.googleapis.com/envoy.config.trace.v3.OpenTelemetryConfig",
                "grpc_service": {"envoy_grpc": {"cluster_name": COLLECTOR_CLUSTER}, "timeout": "5s"},
                "service_name": NAME,
            }},
        }))
    }
}

pub fn access_log(module: Module, format: LogFormat) -> Value {
    let [reason, list, left] = ["reason", "list", "fell_back_from"].map(|key| annotation(module, key));
    let line = format!(
        "%START_TIME% %RESPONSE_CODE% %DURATION%ms pod=%UPSTREAM_HOST% attempts=%UPSTREAM_REQUEST_ATTEMPT_COUNT% \
         reason={reason} list={list} fell_back_from={left}\n"
    );
    let log_format = match format {
        LogFormat::Json => json!({"json_format": fields(module, &REQUEST)}),
        LogFormat::Text => json!({"text_format_source": {"inline_string": line}}),
    };
    json!({
        "name": "stdout",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog",
            "log_format": log_format,
        },
    })
}

/// These fields, and then those of the pick, each with its format string.
fn fields(module: Module, first: &[(&str, &str)]) -> Map<String, Value> {
    let by_envoy = first.iter().chain(&UPSTREAM).map(|&(name, format)| (name.to_owned(), format.into()));
    by_envoy.chain(ANNOTATIONS.map(|key| (key.to_owned(), annotation(module, key).into()))).collect()
}

fn annotation(module: Module, key: &str) -> String {
    match module {
        Module::ExtProc => format!("%DYNAMIC_METADATA({NAME}:{key})%"),
        Module::Wasm | Module::Native => format!("%FILTER_STATE(wasm.podpick.{key}:PLAIN)%"),
    }
}
