//! The routes that take a request to the cluster of the pool that the filter chose.

use podpick_wire::names::{ANY_POOL_CLUSTER, FALLBACK_HEADER, POOL_HEADER, ROUTE_HEADERS, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::memory::{BACK_PRESSURE_BYTES, retry_buffer_limit};
use super::{Bootstrap, NAME};

pub fn configuration(bootstrap: &Bootstrap) -> Value {
    let retry_buffer = retry_buffer_limit(&bootstrap.config);
    let mut routes = Vec::new();
    for pool in bootstrap.pool_clusters() {
        let routes_by = |header| {
            let is_this_pool = json!({"name": header, "string_match": {"exact": pool.id}});
            routes_to(&pool.cluster_name(), vec![is_this_pool], retry_buffer)
        };
        // Only a request that has fallen back gets the key, whatever the pools file says by now.
        if let Some(variable) = pool.as_fallback.as_ref().and_then(|target| target.key_variable.as_ref()) {
            let [_, mut route] = routes_by(FALLBACK_HEADER);
            add_key(&mut route, variable);
            routes.push(route);
        }
        routes.extend(routes_by(POOL_HEADER));
    }
    routes.extend(routes_to(ANY_POOL_CLUSTER, Vec::new(), retry_buffer));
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

/// OpenAI's API reads the first of these headers, and Anthropic's the second.
fn add_key(route: &mut Value, variable: &str) {
    let header = |name, scheme| json!({"header": {"key": name, "value": format!("{scheme}%ENVIRONMENT({variable})%")}});
    route["request_headers_to_add"] = json!([header("authorization", "Bearer "), header("x-api-key", "")]);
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
