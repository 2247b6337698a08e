//! The routes that take a request to the cluster of the pool that the filter chose.

use podpick_wire::names::{ANY_POOL_CLUSTER, POOL_HEADER, UNBUFFERED_HEADER};
use serde_json::{Value, json};

use super::memory::{BACK_PRESSURE_BYTES, retry_buffer_limit};
use super::{Bootstrap, NAME};

pub fn configuration(bootstrap: &Bootstrap) -> Value {
    let retry_buffer = retry_buffer_limit(&bootstrap.config);
    let mut routes = Vec::new();
    for pool in bootstrap.pool_clusters() {
        let is_this_pool = json!({"name": POOL_HEADER, "string_match": {"exact": pool.id}});
        routes.extend(routes_to(&pool.cluster_name(), vec![is_this_pool], retry_buffer));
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
