//! The routes that take a request to the cluster of the pool that the filter chose.

use podpick_common::reach::FallbackTarget;
use podpick_wire::names::{ANY_POOL_CLUSTER, POOL_HEADER, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::memory::{BACK_PRESSURE_BYTES, retry_buffer_limit};
use super::{Bootstrap, NAME};

pub fn configuration(bootstrap: &Bootstrap) -> Value {
    let retry_buffer = retry_buffer_limit(&bootstrap.config);
    let mut routes = Vec::new();
    for pool in bootstrap.pool_clusters() {
        let is_this_pool = json!({"name": POOL_HEADER, "string_match": {"exact": pool.id}});
        for mut route in routes_to(&pool.cluster_name(), vec![is_this_pool], retry_buffer) {
            if let Some(target) = &pool.as_fallback {
                address_to(&mut route, target);
            }
            routes.push(route);
        }
    }
    routes.extend(routes_to(ANY_POOL_CLUSTER, Vec::new(), retry_buffer));
    json!({
        "name": NAME,
        "request_headers_to_remove": [POOL_HEADER, UNBUFFERED_HEADER],
        "virtual_hosts": [{
            "name": NAME,
            "domains": ["*"],
            "retry_policy": bootstrap.retries.policy(&bootstrap.config),
            "routes": routes,
        }],
    })
}

/// OpenAI's API reads the first of the key's headers, and Anthropic's the second.
fn address_to(route: &mut Value, target: &FallbackTarget) {
    if let Some(host) = &target.host {
        route["route"]["host_rewrite_literal"] = json!(host);
    }
    if let Some(variable) = &target.key_variable {
        let header = |name, scheme| json!({"header": {"key": name, "value": format!("{scheme}%ENVIRONMENT({variable})%")}});
        route["request_headers_to_add"] =
            json!([header("authorization", "Bearer "), header("x-api-key", "")]);
    }
}

/// One route for bodies that pass through unread, and then one for all others.
fn routes_to(cluster: &str, headers: Vec<Value>, retry_buffer: usize) -> [Value; 2] {
    let mut unbuffered = headers.clone();
    unbuffered.push(json!({"name": UNBUFFERED_HEADER, "present_match": true}));
    [route(cluster, unbuffered, BACK_PRESSURE_BYTES), route(cluster, headers, retry_buffer)]
}

fn route(cluster: &str, headers: Vec<Value>, buffer_limit: usize) -> Value {
    let mut condition = json!({"prefix": "/"});
    if !headers.is_empty() {
        condition["headers"] = headers.into();
    }
    json!({
        "match": condition,
        "route": {"cluster": cluster, "timeout": "0s"},
        "request_body_buffer_limit": buffer_limit,
    })
}
