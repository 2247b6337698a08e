//! An Envoy whose static configuration has the shape that Istio generates.

use podpick_harness::envoy::{Envoy, parse_yaml, socket_address, static_cluster};
use podpick_harness::{free_address, pods};
use sha2::Digest;

use super::*;

const TYPES: &str = "type.googleapis.com/envoy.extensions";

fn cluster_name(service: &str) -> String {
    format!("outbound|54321||{service}.a.svc.cluster.local")
}

/// It reads the list from metadata only.
fn pool_cluster(service: &str, pods: &[Pod]) -> Value {
    let policy = |name: &str, kind: &str, mut config: Value| {
        config["@type"] = json!(format!("{TYPES}.load_balancing_policies.{name}.v3.{kind}"));
        json!({"policies": [{"typed_extension_config": {"name": format!("envoy.load_balancing_policies.{name}"), "typed_config": config}}]})
    };
    let sources = json!([{"metadata": {"key": "envoy.lb", "path": [{"key": DESTINATION}]}}]);
    let mut cluster = static_cluster(&cluster_name(service), &addresses(pods), false);
    cluster["load_balancing_policy"] = policy(
        "override_host",
        "OverrideHost",
        json!({"override_host_sources": sources, "fallback_policy": policy("round_robin", "RoundRobin", json!({}))}),
    );
    cluster
}

fn routes() -> Value {
    let retries = json!({"retry_on": "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes", "num_retries": 2});
    let split = [SERVICE_A, SERVICE_B].map(|service| json!({"name": cluster_name(service), "weight": 1}));
    json!([
        {"match": {"prefix": "/a"}, "route": {"cluster": cluster_name(SERVICE_A), "retry_policy": retries}},
        {"match": {"prefix": "/split"}, "route": {"weighted_clusters": {"clusters": split}, "retry_policy": retries}},
        {"match": {"prefix": "/site"}, "route": {"cluster": "outbound|80||site.a.svc.cluster.local", "retry_policy": retries}},
    ])
}

/// Does to a module's configuration what Istio's agent does: fetches the module, checks it, and names the file.
async fn localize(extension: &mut Value, controller: &Podpick) {
    let Some(code) = extension.pointer_mut("/typed_config/config/vm_config/code") else { return };
    let path = code["remote"]["http_uri"]["uri"]
        .as_str()
        .unwrap()
        .strip_prefix(&format!("http://{CONTROLLER}:9090"))
        .unwrap();
    let module = send(controller.admin, get(path)).await.ok().body;
    assert_eq!(code["remote"]["sha256"], format!("{:x}", sha2::Sha256::digest(&module)));
    std::fs::write(controller.folder().join("fetched.wasm"), module).unwrap();
    *code = json!({"local": {"filename": controller.folder().join("fetched.wasm")}});
}

async fn bootstrap(filter: &Value, pods: &[Pod], controller: &Podpick) -> (Value, SocketAddr) {
    let patches = filter["spec"]["configPatches"].as_array().unwrap();
    let values = |kind: &'static str| {
        patches
            .iter()
            .filter(move |patch| patch["applyTo"] == kind)
            .filter_map(|patch| patch["patch"].get("value").cloned())
    };
    let mut extension = values("EXTENSION_CONFIG").next().unwrap_or_default();
    localize(&mut extension, controller).await;
    let mut filters: Vec<_> = values("HTTP_FILTER")
        .map(|filter| if filter["name"] == extension["name"] { extension.clone() } else { filter })
        .collect();
    filters.push(json!({"name": "router", "typed_config": {"@type": format!("{TYPES}.filters.http.router.v3.Router")}}));

    let mut manager = values("NETWORK_FILTER").next().unwrap()["typed_config"].take();
    (manager["stat_prefix"], manager["use_remote_address"], manager["http_filters"]) =
        (json!("gw"), json!(true), json!(filters));
    manager["route_config"] =
        json!({"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes()}]});
    let (mut listener, listen) = (values("LISTENER").next().unwrap(), free_address());
    (listener["address"], listener["filter_chains"]) =
        (socket_address(listen), json!([{"filters": [{"name": "http", "typed_config": manager}]}]));
    let mut to_controller =
        static_cluster(&format!("outbound|9002||{CONTROLLER}"), &[controller.address], true);
    to_controller
        .as_object_mut()
        .unwrap()
        .extend(values("CLUSTER").flat_map(|patch| patch.as_object().unwrap().clone()));
    let clusters = [
        pool_cluster(SERVICE_A, &pods[..3]),
        pool_cluster(SERVICE_B, &pods[3..]),
        static_cluster("outbound|80||site.a.svc.cluster.local", &addresses(&pods[3..]), false),
        to_controller,
    ];
    (json!({"static_resources": {"listeners": [listener], "clusters": clusters}}), listen)
}

fn pools(a: &[Pod], b: &[Pod]) -> Value {
    json!({"pools": [{"name": "pool-a", "endpoints": addresses(a)}, {"name": "pool-b", "endpoints": addresses(b)}]})
}

#[tokio::test]
async fn picks_are_honoured_with_fallbacks_and_weighted_pools() {
    let pods = pods(4);
    let controller = podpick()
        .pools(pools(&pods[..3], &pods[3..]))
        .env("PODPICK_TOKEN", "from-a-secret")
        .controller()
        .await;
    let (bootstrap, gateway) = bootstrap(&envoy_filter_under_test(&controller), &pods, &controller).await;
    let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;
    check_routing(gateway, &pods, &controller).await;
    controller.write("pools.yaml", pools(&pods[..3], &[]));
    controller.until(|status| status.pool("pool-b")["ready"] == 0 && status.is_current()).await;
    check_empty_share(gateway).await;
}

#[tokio::test]
async fn a_gateway_without_the_module_or_the_controller_serves_and_still_ignores_the_clients_choice() {
    let pods = pods(4);
    let mut controller = podpick().pools(pools(&pods[..3], &pods[3..])).controller().await;
    let bootstraps = [
        bootstrap(&bypassed(envoy_filter()), &pods, &controller).await,
        bootstrap(&envoy_filter_under_test(&controller), &pods, &controller).await,
    ];
    assert_eq!(send(controller.admin, get("/modules/0123/podpick.wasm")).await.status, 503);
    controller.process.stop();
    let mut envoys = Vec::new();
    for (bootstrap, gateway) in &bootstraps {
        envoys.push(Envoy::start(bootstrap, 1).await);
        assert!(is_round_robin(*gateway, &pods).await);
    }
    controller.restart().await;
    controller.until(|status| status.is_current()).await;
    assert!(!is_round_robin(bootstraps[1].1, &pods).await);
}

#[tokio::test]
async fn an_envoy_filter_that_the_first_release_rendered_routes_with_the_new_module() {
    let pods = pods(4);
    let controller = podpick().pools(pools(&pods[..3], &pods[3..])).controller().await;
    let hash = send(controller.admin, get("/podpick.wasm.sha256")).await.ok().text();
    let stored = released::read_stored("istio.yaml").replace(&"0a".repeat(32), &hash[..64]);
    let (bootstrap, gateway) = bootstrap(&parse_yaml(&stored), &pods, &controller).await;
    let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;
    check_routing(gateway, &pods, &controller).await;
}
