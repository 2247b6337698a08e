//! The listener and its HTTP connection manager.

use std::net::Ipv6Addr;

use podpick_wire::config::PluginConfig;
use podpick_wire::names::{OWNED_HEADERS, ROUTE_HEADERS};
use serde_json::{Value, json};

use super::filter::early_header_removal;
use super::memory::{buffer_limit, connection_buffer_limit};
use super::telemetry::{LogFormat, access_log};
use super::{Bootstrap, NAME, socket_address};
use crate::module::Module;

pub const MANAGER_NAME: &str = "envoy.filters.network.http_connection_manager";
pub const MANAGER_TYPE: &str =
    "type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager";

const UPLOAD_SECONDS: u64 = 300;
/// A pool's owner can set a wait too, long after the listener is made. This much is allowed for that.
const OWNERS_WAIT_SECONDS: u64 = 600;

/// Where the connection manager gets its routes.
pub enum Routes {
    Inline(Value),
    /// Over xDS, from this `config_source`.
    Discovered(Value),
}

pub fn listener(bootstrap: &Bootstrap, routes: Routes, filters: &[Value], tls: Option<Value>) -> Value {
    let mut address = socket_address(bootstrap.listen.ip(), bootstrap.listen.port());
    if bootstrap.listen.ip() == Ipv6Addr::UNSPECIFIED {
        address["socket_address"]["ipv4_compat"] = json!(true);
    }
    let mut chain =
        json!({"filters": [{"name": MANAGER_NAME, "typed_config": manager(bootstrap, routes, filters)}]});
    if let Some(socket) = tls {
        chain["transport_socket"] = socket;
    }
    json!({
        "name": NAME,
        "address": address,
        "per_connection_buffer_limit_bytes": connection_buffer_limit(&bootstrap.config, bootstrap.envoy_version),
        "filter_chains": [chain],
    })
}

fn manager(bootstrap: &Bootstrap, routes: Routes, filters: &[Value]) -> Value {
    // Without its picker, an Envoy that fails open would pass on a client's own choice of pod.
    let stripped: &[_] = if bootstrap.module == Module::ExtProc { &OWNED_HEADERS } else { &ROUTE_HEADERS };
    let mut manager = json!({
        "@type": MANAGER_TYPE,
        "stat_prefix": NAME,
        "http_protocol_options": {
            "accept_http_10": true,
            "default_host_for_http_10": NAME,
            // Apache HttpClient offers this on each GET, and Envoy would answer 403.
            "ignore_http_11_upgrade": [{"prefix": "TLS/", "ignore_case": true}],
        },
        "http2_protocol_options": {
            "max_concurrent_streams": 1024,
            "initial_stream_window_size": connection_buffer_limit(&bootstrap.config, bootstrap.envoy_version),
            "initial_connection_window_size": buffer_limit(&bootstrap.config),
        },
        "upgrade_configs": [{"upgrade_type": "websocket"}],
        "early_header_mutation_extensions": [early_header_removal(stripped)],
        "use_remote_address": true,
        "request_timeout": format!("{}s", request_timeout_seconds(&bootstrap.config)),
        "stream_idle_timeout": "3600s",
        "local_reply_config": no_pod_answered(),
    });
    let by_config = bootstrap.config.access_log.then_some(LogFormat::Text);
    if let Some(format) = bootstrap.telemetry.access_log.or(by_config) {
        manager["access_log"] = json!([access_log(bootstrap.module, format)]);
    }
    if let Some(tracing) = bootstrap.telemetry.tracing(bootstrap.module) {
        manager["tracing"] = tracing;
    }
    match routes {
        Routes::Inline(routes) => manager["route_config"] = routes,
        Routes::Discovered(source) => {
            manager["rds"] = json!({"route_config_name": NAME, "config_source": source})
        }
    }
    manager["http_filters"] = json!(filters);
    manager
}

/// Envoy's timer runs on while the filter keeps a request in its queue.
fn request_timeout_seconds(config: &PluginConfig) -> u64 {
    let flows =
        config.pools.values().filter_map(|pool| pool.flow_control.as_ref()).chain(&config.flow_control);
    let waits_ms =
        flows.map(|flow| flow.timeout_ms.max(flow.sessions.map_or(0, |sessions| sessions.max_wait_ms)));
    UPLOAD_SECONDS + waits_ms.max().unwrap_or(0).div_ceil(1000).max(OWNERS_WAIT_SECONDS)
}

/// Gives Envoy's own replies for upstream failures the shape of an OpenAI error.
fn no_pod_answered() -> Value {
    let error = json!({
        "message": "podpick: no pod answered: %LOCAL_REPLY_BODY%",
        "type": "server_error",
        "code": "no_pod_answered",
    });
    json!({"mappers": [{
        "filter": {"response_flag_filter": {"flags": ["UF", "UH", "UC", "UR", "UPE"]}},
        "body_format_override": {"json_format": {"error": error}},
    }]})
}
