//! The clusters of pods, of the controller, of a picker and of a collector.

use crate::address::Address;
use crate::transport::Transport;
use podpick_wire::names::{ANY_POOL_CLUSTER, DESTINATION_HEADER, TOKEN_HEADER, TOKEN_VARIABLE};
use serde_json::{Value, json};

use super::memory::BACK_PRESSURE_BYTES;
use super::telemetry::COLLECTOR_CLUSTER;
use super::{Bootstrap, PICKER_CLUSTER, filter, socket_address, tls};

/// A circuit breaker's threshold that is never reached. The filter does the limiting.
pub const NO_BREAKER: u32 = 100_000;
/// Together, these give up a connection ten seconds after its last packet.
pub const KEEPALIVE_IDLE_SECONDS: u32 = 4;
pub const KEEPALIVE_INTERVAL_SECONDS: u32 = 2;
pub const KEEPALIVE_PROBES: u32 = 3;
const HTTP_OPTIONS: &str = "envoy.extensions.upstreams.http.v3.HttpProtocolOptions";

/// The cluster of routes that name no pool, and then the pools' own.
pub fn of_pods(bootstrap: &Bootstrap) -> Vec<Value> {
    let any_transport = match bootstrap.open_pools().next() {
        // A second pool may have come after the first, which Envoy must reach for as long as it lingers.
        Some(first) => first.transport.clone(),
        None => Transport::new(false, bootstrap.endpoint_tls.clone(), std::iter::empty()),
    };
    let discovered = |name: &str| by_eds(name, &bootstrap.config.controller.cluster);
    let any = if bootstrap.original_dst { by_header(ANY_POOL_CLUSTER) } else { discovered(ANY_POOL_CLUSTER) };
    let mut clusters = vec![with_connections(any, &any_transport)];
    for pool in bootstrap.pool_clusters() {
        clusters.push(with_connections(discovered(&pool.cluster_name()), &pool.transport));
    }
    clusters
}

/// A cluster that gets its pods from the controller, and walks the filter's list.
fn by_eds(name: &str, controller_cluster: &str) -> Value {
    let controller = json!({
        "cluster_name": controller_cluster,
        "retry_policy": {"retry_back_off": {"base_interval": "0.1s", "max_interval": "0.5s"}},
    });
    let least_request = json!({
        "name": "envoy.load_balancing_policies.least_request",
        "typed_config": {"@type": "type.googleapis.com/envoy.extensions.load_balancing_policies.least_request.v3.LeastRequest"},
    });
    let override_host = json!({
        "name": "envoy.load_balancing_policies.override_host",
        "typed_config": {
            "@type": "type.googleapis.com/envoy.extensions.load_balancing_policies.override_host.v3.OverrideHost",
            "override_host_sources": [{"header": DESTINATION_HEADER}],
            "fallback_policy": {"policies": [{"typed_extension_config": least_request}]},
        },
    });
    json!({
        "name": name,
        "type": "EDS",
        "eds_cluster_config": {"eds_config": {
            "initial_fetch_timeout": "2s",
            "api_config_source": {"api_type": "GRPC", "grpc_services": [{"envoy_grpc": controller}]},
        }},
        "load_balancing_policy": {"policies": [{"typed_extension_config": override_host}]},
    })
}

/// A cluster that dials whatever the filter names.
fn by_header(name: &str) -> Value {
    json!({
        "name": name,
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"use_http_header": true, "http_header_name": DESTINATION_HEADER},
    })
}

/// Adds how the cluster connects to its pods.
fn with_connections(mut cluster: Value, transport: &Transport) -> Value {
    if let Some(socket) = tls::towards_pods(transport) {
        cluster["transport_socket"] = socket;
    }
    let by_name = tls::towards_each_name(transport);
    if !by_name.is_empty() {
        cluster["transport_socket_matches"] = by_name.into();
    }
    cluster["connect_timeout"] = json!("3s");
    cluster["upstream_connection_options"] = tcp_keepalive();
    cluster["circuit_breakers"] = no_breakers();
    let protocol = if transport.h2c {
        json!({"http2_protocol_options": {"initial_stream_window_size": BACK_PRESSURE_BYTES}})
    } else {
        json!({"http_protocol_options": {}})
    };
    cluster["typed_extension_protocol_options"] = json!({HTTP_OPTIONS: {
        "@type": format!("type.googleapis.com/{HTTP_OPTIONS}"),
        "common_http_protocol_options": {"idle_timeout": "4s"},
        "explicit_http_config": protocol,
    }});
    cluster
}

/// A host that vanishes sends no reset, so only probes can end its streams.
pub fn tcp_keepalive() -> Value {
    json!({"tcp_keepalive": {
        "keepalive_time": KEEPALIVE_IDLE_SECONDS,
        "keepalive_interval": KEEPALIVE_INTERVAL_SECONDS,
        "keepalive_probes": KEEPALIVE_PROBES,
    }})
}

fn no_breakers() -> Value {
    json!({"thresholds": [{
        "max_connections": NO_BREAKER,
        "max_pending_requests": NO_BREAKER,
        "max_requests": NO_BREAKER,
        "max_retries": NO_BREAKER,
    }]})
}

pub fn picker(address: &Address) -> Value {
    let mut cluster = at_address(PICKER_CLUSTER, address);
    cluster["circuit_breakers"] = no_breakers();
    cluster["typed_extension_protocol_options"] = json!({HTTP_OPTIONS: {
        "@type": format!("type.googleapis.com/{HTTP_OPTIONS}"),
        "explicit_http_config": {"http2_protocol_options": {"initial_stream_window_size": BACK_PRESSURE_BYTES}},
    }});
    cluster
}

pub fn collector(address: &Address) -> Value {
    let mut cluster = at_address(COLLECTOR_CLUSTER, address);
    cluster["typed_extension_protocol_options"] = json!({HTTP_OPTIONS: {
        "@type": format!("type.googleapis.com/{HTTP_OPTIONS}"),
        "explicit_http_config": {"http2_protocol_options": {}},
    }});
    cluster
}

pub fn controller(name: &str, address: &Address) -> Value {
    let mut cluster = at_address(name, address);
    cluster["typed_extension_protocol_options"] = controller_protocol();
    cluster
}

pub fn at_address(name: &str, address: &Address) -> Value {
    let (discovery, address) = match address {
        Address::Ip(address) => ("STATIC", socket_address(address.ip(), address.port())),
        Address::Name(host, port) => ("STRICT_DNS", socket_address(host, *port)),
    };
    json!({
        "name": name,
        "type": discovery,
        "connect_timeout": "1s",
        "load_assignment": {"cluster_name": name, "endpoints": [{"lb_endpoints": [{"endpoint": {"address": address}}]}]},
    })
}

/// HTTP/2 with pings, which notice a controller that has gone silent, and the token on every call.
pub fn controller_protocol() -> Value {
    let token = json!({"key": TOKEN_HEADER, "value": format!("%ENVIRONMENT({TOKEN_VARIABLE})%")});
    json!({HTTP_OPTIONS: {
        "@type": format!("type.googleapis.com/{HTTP_OPTIONS}"),
        "explicit_http_config": {"http2_protocol_options": {"connection_keepalive": {"interval": "2s", "timeout": "3s"}}},
        "http_filters": [filter::header_mutation("podpick.token", json!([{"append": {"header": token}}])), filter::upstream_codec()],
    }})
}
