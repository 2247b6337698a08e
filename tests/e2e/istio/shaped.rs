//! An Envoy whose static configuration has the shape that Istio generates.

use podpick_harness::client::Connection;
use podpick_harness::envoy::{Envoy, is_oldest, parse_yaml, real_pid, socket_address, static_cluster};
use podpick_harness::process::memory_mib;
use podpick_harness::{free_address, pods};
use sha2::Digest;

use super::*;

const SITE: &str = "outbound|80||site.a.svc.cluster.local";
const TYPES: &str = "type.googleapis.com/envoy.extensions";

fn cluster_name(service: &str) -> String {
    format!("outbound|54321||{service}.a.svc.cluster.local")
}

/// It reads the list from metadata only, and writes the pod that served there.
pub fn list_policy() -> Value {
    let policy = |name: &str, kind: &str, mut config: Value| {
        config["@type"] = json!(format!("{TYPES}.load_balancing_policies.{name}.v3.{kind}"));
        json!({"policies": [{"typed_extension_config": {"name": format!("envoy.load_balancing_policies.{name}"), "typed_config": config}}]})
    };
    let key = |name| json!({"key": "envoy.lb", "path": [{"key": name}]});
    let mut config = json!({
        "override_host_sources": [{"metadata": key(DESTINATION)}],
        "fallback_policy": policy("round_robin", "RoundRobin", json!({})),
    });
    if !is_oldest() {
        config["selected_host_key"] = key(SERVED);
    }
    policy("override_host", "OverrideHost", config)
}

fn pool_cluster(service: &str, pods: &[Pod]) -> Value {
    let mut cluster = static_cluster(&cluster_name(service), &addresses(pods), false);
    cluster["load_balancing_policy"] = list_policy();
    cluster
}

/// Routes to pools turn the EPP's filter on.
fn routes() -> Vec<Value> {
    let retries = json!({"retry_on": "connect-failure,refused-stream,unavailable,cancelled,retriable-status-codes", "num_retries": 2});
    let split = [SERVICE_A, SERVICE_B].map(|service| json!({"name": cluster_name(service), "weight": 1}));
    let epp = json!({EXT_PROC: {
        "@type": format!("{TYPES}.filters.http.ext_proc.v3.ExtProcPerRoute"),
        "overrides": {"processing_mode": {"request_header_mode": "SEND"}, "grpc_service": {"envoy_grpc": {"cluster_name": "gone"}}},
    }});
    vec![
        json!({"name": "a.llm.0", "match": {"prefix": "/a"}, "route": {"cluster": cluster_name(SERVICE_A), "retry_policy": retries}, "typed_per_filter_config": epp}),
        json!({"name": "a.llm.1", "match": {"prefix": "/split"}, "route": {"weighted_clusters": {"clusters": split}, "retry_policy": retries}, "typed_per_filter_config": epp}),
        json!({"name": "a.llm.2", "match": {"prefix": "/site"}, "route": {"cluster": SITE, "retry_policy": retries}}),
    ]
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

/// Gives an Envoy the filter's extension config over xDS from a file, as the agent does from istiod.
async fn send_extension(filter: &Value, controller: &Podpick, file: &str) {
    send_extension_of(&filter["spec"]["configPatches"][0], controller, file).await;
}

async fn send_extension_of(patch: &Value, controller: &Podpick, file: &str) {
    let mut extension = patch["patch"]["value"].clone();
    localize(&mut extension, controller).await;
    extension["@type"] = json!("type.googleapis.com/envoy.config.core.v3.TypedExtensionConfig");
    controller.write(file, json!({"resources": [extension]}));
}

/// A gateway with one EnvoyFilter.
struct Gateway {
    bootstrap: Value,
    listen: SocketAddr,
    /// The file in the controller's folder that has its extension config.
    extension_file: String,
}

impl Gateway {
    async fn new(filter: &Value, pods: &[Pod], controller: &Podpick) -> Self {
        Self::with_others(filter, &[], pods, controller).await
    }

    /// `older` are the user's own EnvoyFilters.
    async fn with_others(filter: &Value, older: &[&Value], pods: &[Pod], controller: &Podpick) -> Self {
        let version = if is_oldest() { "1.28.3" } else { "1.31.0" };
        let patches = patching::in_order(&[older, &[filter]].concat(), version);
        let listen = free_address();
        let extension_file = format!("extension-{}.json", listen.port());
        let mut chain = vec![
            json!({"name": EXT_PROC}),
            json!({"name": "envoy.filters.http.router", "typed_config": {"@type": format!("{TYPES}.filters.http.router.v3.Router")}}),
        ];
        patching::patch_filters(&mut chain, &patches);
        if let Some(discovery) = chain.iter_mut().find_map(|filter| filter.get_mut("config_discovery")) {
            send_extension(filter, controller, &extension_file).await;
            discovery["config_source"] =
                json!({"path_config_source": {"path": controller.folder().join(&extension_file)}});
        }
        let router = chain.last_mut().unwrap();
        if let Some(discovery) = router.pointer_mut("/typed_config/upstream_http_filters/0/config_discovery")
        {
            let gate_file = format!("gate-{}.json", listen.port());
            send_extension_of(&filter["spec"]["configPatches"][1], controller, &gate_file).await;
            discovery["config_source"] =
                json!({"path_config_source": {"path": controller.folder().join(gate_file)}});
        }
        let mut routes = routes();
        for route in &mut routes {
            patching::patch_route(route, &patches);
        }
        let mut manager = json!({"name": "http", "typed_config": {
            "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "gw",
            "use_remote_address": true,
            "http_filters": chain,
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        }});
        patching::merge_all(&mut manager, &patches, "NETWORK_FILTER");
        let mut listener =
            json!({"address": socket_address(listen), "filter_chains": [{"filters": [manager]}]});
        patching::merge_all(&mut listener, &patches, "LISTENER");
        let mut to_controller =
            static_cluster(&format!("outbound|9002||{CONTROLLER}"), &[controller.address], true);
        patching::merge_all(&mut to_controller, &patches, "CLUSTER");
        let clusters = [
            pool_cluster(SERVICE_A, &pods[..3]),
            pool_cluster(SERVICE_B, &pods[3..]),
            static_cluster(SITE, &addresses(&pods[3..]), false),
            to_controller,
        ];
        let bootstrap = json!({
            "node": {"id": "gw", "cluster": "gw"},
            "static_resources": {"listeners": [listener], "clusters": clusters},
        });
        Self { bootstrap, listen, extension_file }
    }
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
    let Gateway { bootstrap, listen: gateway, .. } =
        Gateway::new(&envoy_filter_under_test(&controller), &pods, &controller).await;
    let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;
    check_routing(gateway, &pods, &controller).await;
    check_gate(gateway, &pods, &controller).await;
    controller.write("pools.yaml", pools(&pods[..3], &[]));
    controller.until(|status| status.pool("pool-b")["ready"] == 0 && status.is_current()).await;
    check_empty_share(gateway).await;
}

#[tokio::test]
async fn a_gateway_without_the_module_or_the_controller_serves_and_still_ignores_the_clients_choice() {
    let pods = pods(4);
    let mut controller = podpick().pools(pools(&pods[..3], &pods[3..])).controller().await;
    let bootstraps = [
        Gateway::new(&bypassed(envoy_filter()), &pods, &controller).await,
        Gateway::new(&envoy_filter_under_test(&controller), &pods, &controller).await,
    ];
    assert_eq!(send(controller.admin, get("/modules/0123/podpick.wasm")).await.status, 503);
    controller.process.stop();
    let mut envoys = Vec::new();
    for Gateway { bootstrap, listen: gateway, .. } in &bootstraps {
        envoys.push(Envoy::start(bootstrap, 1).await);
        assert!(is_round_robin(*gateway, &pods).await);
    }
    controller.restart().await;
    controller.until(|status| status.is_current()).await;
    assert!(!is_round_robin(bootstraps[1].listen, &pods).await);
}

#[tokio::test]
async fn an_envoy_filter_that_an_earlier_release_rendered_routes_with_the_new_module() {
    for release in released::RELEASES {
        let pods = pods(4);
        let controller = podpick().pools(pools(&pods[..3], &pods[3..])).controller().await;
        let hash = send(controller.admin, get("/podpick.wasm.sha256")).await.ok().text();
        let stored = released::read_stored(release, "istio.yaml").replace(&"0a".repeat(32), &hash[..64]);
        let Gateway { bootstrap, listen: gateway, .. } =
            Gateway::new(&parse_yaml(&stored), &pods, &controller).await;
        let _envoy = controller.start_gateway(&bootstrap, WORKERS).await;
        check_routing(gateway, &pods, &controller).await;
    }
}

#[tokio::test]
async fn a_failed_fetch_or_a_bad_config_costs_a_gateway_neither_its_module_nor_a_route() {
    let pods = pods(4);
    let controller = podpick().pools(pools(&pods[..3], &pods[3..])).controller().await;
    let mut misspelt = envoy_filter();
    misspelt["spec"]["configPatches"][0]["patch"]["value"]["typed_config"]["config"]["configuration"]["value"] =
        json!(r#"{"maxEndpoint": 3}"#);

    let running = Gateway::new(&envoy_filter(), &pods, &controller).await;
    let envoy = controller.start_gateway(&running.bootstrap, WORKERS).await;
    let hash = send(controller.admin, get("/podpick.wasm.sha256")).await.ok().text();
    assert_eq!(controller.status().await.gateways()[0]["module"], hash.trim());
    for (count, update) in (1..).zip([bypassed(envoy_filter()), misspelt.clone()]) {
        send_extension(&update, &controller, &running.extension_file).await;
        let rejected =
            async || envoy.stat("extension_config_discovery.http_filter.podpick.update_rejected").await;
        eventually(async || (rejected().await == Some(count)).then_some(()).ok_or("not rejected".into()))
            .await;
        assert!(!is_round_robin(running.listen, &pods).await);
    }

    let fresh = Gateway::new(&misspelt, &pods, &controller).await;
    let _envoy = Envoy::start(&fresh.bootstrap, 1).await;
    send(fresh.listen, chat_at("/site", "otters", 1)).await.ok();
    assert!(is_round_robin(fresh.listen, &pods).await);
    send_extension(&envoy_filter(), &controller, &fresh.extension_file).await;
    controller.until(|status| status.gateways().len() == 2 && status.is_current()).await;
    assert!(!is_round_robin(fresh.listen, &pods).await);
}

#[tokio::test]
async fn the_users_own_filters_stay_and_run_first_even_if_named_or_placed_by_ext_proc() {
    let pods = pods(4);
    let controller = podpick().pools(pools(&pods[..3], &[])).controller().await;
    let [first, second] = users_filters();
    let gateway =
        Gateway::with_others(&envoy_filter_under_test(&controller), &[&first, &second], &pods, &controller)
            .await;
    let _envoy = controller.start_gateway(&gateway.bootstrap, WORKERS).await;
    check_users_filters(gateway.listen).await;
}

#[tokio::test]
async fn slow_downloads_and_large_uploads_on_other_routes_are_not_buffered() {
    if is_oldest() {
        return println!("skipped: Istio 1.28 needs the large buffers");
    }
    const CLIENTS: usize = 30;
    let pods = pods(4);
    pods[3].set_fault(Fault::MetricsPage("#".repeat(30 << 20)));
    let controller = podpick().pools(pools(&pods[..3], &[])).controller().await;
    let mut gateway = Gateway::new(&rendered(&["--rule=a.llm.0"]), &pods, &controller).await;
    let manager = gateway.bootstrap.pointer_mut(podpick_harness::envoy::MANAGER).unwrap();
    let routes = manager["route_config"]["virtual_hosts"][0]["routes"].as_array_mut().unwrap();
    assert_eq!(
        Vec::from_iter(routes.iter().map(|route| route["request_body_buffer_limit"].is_u64())),
        [true, false, false]
    );
    routes.push(json!({"match": {"prefix": "/metrics"}, "route": {"cluster": SITE}}));
    let envoy = controller.start_gateway(&gateway.bootstrap, WORKERS).await;

    let memory = || memory_mib(real_pid(envoy.process.pid()), "VmRSS");
    let before = memory();
    let mut downloads = Vec::new();
    for _ in 0..CLIENTS {
        let mut connection = Connection::open(gateway.listen, false).await.unwrap();
        downloads.push((connection.begin(get("/metrics")).await.unwrap(), connection));
    }
    let paused =
        async || envoy.stat(&format!("cluster.{SITE}.upstream_flow_control_paused_reading_total")).await;
    eventually(async || (paused().await >= Some(CLIENTS as u64)).then_some(()).ok_or("still reading".into()))
        .await;
    assert!(memory() - before < 3.0 * CLIENTS as f64, "it grew from {before} to {} MiB", memory());
}
