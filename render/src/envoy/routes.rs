//! The routes that take a request to the cluster of the pool that the filter chose.

use podpick_wire::names::{ANY_POOL_CLUSTER, FALLBACK_HEADER, POOL_HEADER, ROUTE_HEADERS, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::memory::{BACK_PRESSURE_BYTES, retry_buffer_limit};
use super::{Bootstrap, NAME, filter};
use crate::transport::KEY_HEADERS;

pub fn configuration(bootstrap: &Bootstrap) -> Value {
    let retry_buffer = retry_buffer_limit(&bootstrap.config);
    let mut routes = Vec::new();
    for pool in bootstrap.pool_clusters() {
        let routes_by = |header| {
            let is_this_pool = json!({"name": header, "string_match": {"exact": pool.id}});
            routes_to(&pool.cluster_name(), vec![is_this_pool], retry_buffer, pool.has_server_keys)
        };
        // Only a request that has fallen back gets the key, whatever the pools file says by now.
        if let Some(variable) = pool.as_fallback.as_ref().and_then(|target| target.key_variable.as_ref()) {
            let [_, mut route] = routes_by(FALLBACK_HEADER);
            add_key(&mut route, variable);
            routes.push(route);
        }
        routes.extend(routes_by(POOL_HEADER));
    }
    let has_server_keys = bootstrap.open_pools().any(|pool| pool.has_server_keys);
    routes.extend(routes_to(ANY_POOL_CLUSTER, Vec::new(), retry_buffer, has_server_keys));
    // The hosts of an original-destination cluster have names that Envoy has made up.
    let has_host_names =
        |route: &Value| !bootstrap.original_dst || route["route"]["cluster"] != ANY_POOL_CLUSTER;
    for route in routes.iter_mut().filter(|route| has_host_names(route)) {
        route["route"]["auto_host_rewrite"] = json!(true);
    }
    json!({
        "name": NAME,
        "request_headers_to_remove": ROUTE_HEADERS,
        "virtual_hosts": [{
            "name": NAME,
            "domains": ["*"],
            "retry_policy": bootstrap.retries.policy(&bootstrap.config),
            "routes": routes,
        }],
    })
}

/// A route on which the controller answers `path` itself.
pub fn to_controller(bootstrap: &Bootstrap, path: &str) -> Value {
    json!({"match": {"path": path}, "route": {"cluster": bootstrap.config.controller.cluster, "retry_policy": {}}})
}

fn add_key(route: &mut Value, variable: &str) {
    let header = |(name, scheme)| json!({"header": {"key": name, "value": format!("{scheme}%ENVIRONMENT({variable})%")}});
    route["request_headers_to_add"] = json!(KEY_HEADERS.map(header));
}

/// One route for bodies that pass through unread, and then one for all others.
fn routes_to(cluster: &str, headers: Vec<Value>, retry_buffer: usize, has_server_keys: bool) -> [Value; 2] {
    let mut unbuffered = headers.clone();
    unbuffered.push(json!({"name": UNBUFFERED_HEADER, "present_match": true}));
    let mut routes = [route(cluster, unbuffered, BACK_PRESSURE_BYTES), route(cluster, headers, retry_buffer)];
    for route in routes.iter_mut().filter(|_| has_server_keys) {
        let turned_on =
            json!({"@type": "type.googleapis.com/envoy.config.route.v3.FilterConfig", "config": {}});
        route["typed_per_filter_config"] = json!({filter::SERVER_KEYS: turned_on});
    }
    routes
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
