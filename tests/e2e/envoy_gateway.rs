//! `podpick render envoy-gateway`, through a real Envoy Gateway that reads files and runs its Envoy on the host.

use std::path::Path;
use std::process::Command;

use podpick_harness::client::{CHAT, chat, chat_body, post, send, streamed_chat, try_send, with_header};
use podpick_harness::kube::gateway_api::{gateway, route, with_spec};
use podpick_harness::netns::{ipv4, isolated, set_hosts};
use podpick_harness::process::Process;
use podpick_harness::{envoy, given};
use podpick_sim::{Fault, Options};
use serde_json::{Value, json};

use crate::*;

const API: &str = "gateway.envoyproxy.io/v1alpha1";
/// Envoy Gateway looks for its Envoy under this version, and downloads nothing if it is there.
const ENVOY_VERSION: &str = "1.40.0";

/// A Gateway with policies of its own, and a route whose second rule leads to the pods.
fn users_objects(pods: &[Pod]) -> Vec<Value> {
    let endpoint = |pod: &Pod| json!({"ip": {"address": pod.address().ip(), "port": pod.address().port()}});
    let backend = |place, pods: &[Pod]| {
        with_spec(API, "Backend", place, json!({"endpoints": Vec::from_iter(pods.iter().map(endpoint))}))
    };
    let to = |name| json!({"group": "gateway.envoyproxy.io", "kind": "Backend", "name": name});
    let policy = |kind, mut spec: Value| {
        spec["targetRefs"] = json!([{"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "gw"}]);
        with_spec(API, kind, "a/users", spec)
    };
    let proxy =
        json!({"group": "gateway.envoyproxy.io", "kind": "EnvoyProxy", "namespace": "a", "name": "proxy"});
    let lua = "function envoy_on_response(response) response:headers():add('x-lua', 'ran') end";
    vec![
        json!({"apiVersion": "gateway.networking.k8s.io/v1", "kind": "GatewayClass", "metadata": {"name": "eg"},
            "spec": {"controllerName": "gateway.envoyproxy.io/gatewayclass-controller", "parametersRef": proxy}}),
        with_spec(
            API,
            "EnvoyProxy",
            "a/proxy",
            json!({"concurrency": 2, "provider": {"type": "Host", "host": {"envoyVersion": ENVOY_VERSION}}}),
        ),
        gateway("a/gw", "eg"),
        backend("a/pods", &pods[..3]),
        backend("a/site", &pods[3..]),
        route("a/llama", &[("/site", &[to("site")]), ("/v1", &[to("pods")])]),
        policy(
            "BackendTrafficPolicy",
            json!({"rateLimit": {"local": {"rules": [{
                "clientSelectors": [{"headers": [{"name": "x-user", "value": "greedy"}]}],
                "limit": {"requests": 1, "unit": "Hour"},
            }]}}}),
        ),
        policy(
            "ClientTrafficPolicy",
            json!({"headers": {"earlyRequestHeaders": {"set": [{"name": "x-early", "value": "set"}]}}}),
        ),
        policy("EnvoyExtensionPolicy", json!({"lua": [{"type": "Inline", "inline": lua}]})),
    ]
}

/// The cluster from which Envoy fetches modules. Envoy Gateway makes it by itself only in Kubernetes.
fn module_cluster(folder: &Path) -> Value {
    let file = |name| json!({"filename": folder.join("certs/envoy").join(name)});
    let context = json!({"tls_certificates": [{"certificate_chain": file("tls.crt"), "private_key": file("tls.key")}],
        "alpn_protocols": ["h2"], "tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}});
    let mut cluster = envoy::static_cluster("wasm_cluster", &[([127, 0, 0, 1], 18002).into()], true);
    cluster["transport_socket"] = json!({"name": "tls", "typed_config": {
        "@type": "type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext",
        "common_tls_context": context,
    }});
    let operation = json!({"op": "add", "path": "", "value": cluster});
    let patch = json!({"type": "type.googleapis.com/envoy.config.cluster.v3.Cluster", "name": "wasm_cluster", "operation": operation});
    let target = json!({"group": "gateway.networking.k8s.io", "kind": "Gateway", "name": "gw"});
    with_spec(
        API,
        "EnvoyPatchPolicy",
        "a/modules",
        json!({"targetRef": target, "type": "JSONPatch", "jsonPatches": [patch]}),
    )
}

fn start_envoy_gateway(folder: &Path, manifests: String) -> Process {
    let manifests = format!("{manifests}---\n{}\n", module_cluster(folder));
    let bin = folder.join(format!("envoy-versions/{ENVOY_VERSION}/bin"));
    std::fs::create_dir_all(&bin).unwrap();
    std::os::unix::fs::symlink(envoy::program(), bin.join("envoy")).unwrap();
    std::fs::write(folder.join("resources.yaml"), manifests).unwrap();
    let config = json!({
        "apiVersion": API,
        "kind": "EnvoyGateway",
        "gateway": {"controllerName": "gateway.envoyproxy.io/gatewayclass-controller"},
        "provider": {"type": "Custom", "custom": {
            "resource": {"type": "File", "file": {"paths": [folder.join("resources.yaml")]}},
            "infrastructure": {"type": "Host", "host": {"configHome": folder, "dataHome": folder, "stateHome": folder, "runtimeDir": folder.join("run")}},
        }},
        "extensionApis": {"enableBackend": true, "enableEnvoyPatchPolicy": true, "enableLua": true},
    });
    std::fs::write(folder.join("config.yaml"), config.to_string()).unwrap();
    let certificates = Command::new(given("ENVOY_GATEWAY"))
        .args(["certgen", "--local", "--config-home"])
        .arg(folder)
        .output();
    podpick_harness::podpick::Finished::from(certificates.unwrap()).ok();
    let mut command = Command::new(given("ENVOY_GATEWAY"));
    command.current_dir(folder).env("HOME", folder).env("PODPICK_TOKEN", "from-a-secret");
    Process::start(command.args(["server", "--config-path=config.yaml"]))
}

#[test]
#[ignore = "needs Envoy Gateway: make test-envoy-gateway ENVOY_GATEWAY=path ENVOY_GATEWAY_CRDS=folder"]
fn it_picks_by_prompt_retries_large_bodies_and_keeps_the_users_policies() {
    isolated(async {
        set_hosts(&[(ipv4(40), "podpick.test")]);
        let server =
            |n| Pod::start(Options { listen: (ipv4(n), 8000).into(), ..Options::default() }).unwrap();
        let pods: Vec<_> = (1..=4).map(server).collect();
        let controller = podpick()
            .pools(pool_of(&pods[..3]))
            .env("PODPICK_TOKEN", "from-a-secret")
            .host(ipv4(40))
            .controller()
            .await;
        let render = format!(
            "render envoy-gateway --gateway=gw --namespace=a --route=llama --rule=1 --controller=podpick.test --grpc-port={} --admin-port={}",
            controller.address.port(),
            controller.admin.port()
        );
        let users: String = users_objects(&pods).iter().map(|object| format!("{object}\n---\n")).collect();
        let folder = tempfile::tempdir().unwrap();
        let _gateway = start_envoy_gateway(folder.path(), users + &podpick().output(render.split(' ')).ok());
        let gateway = SocketAddr::from(([127, 0, 0, 1], 8080));
        controller.until(|status| status.is_current()).await;
        eventually(async || try_send(gateway, get("/site")).await.map_err(|error| error.to_string())).await;

        let mut homes = Vec::new();
        for topic in 0..7 {
            homes.push(send(gateway, chat(topic, 1)).await.ok().pod());
        }
        for topic in (0..7).rev() {
            let reply =
                send(gateway, with_header(chat(topic, 2), DESTINATION, pods[0].address().to_string()))
                    .await
                    .ok();
            assert_eq!((reply.pod(), reply.header("x-lua")), (homes[topic], Some("ran")));
        }
        assert_eq!(pod_at(&pods, homes[0]).last_request().unwrap().headers["x-early"], "set");
        let greedy = async || send(gateway, with_header(chat(0, 2), "x-user", "greedy")).await.status;
        assert_eq!([greedy().await, greedy().await], [200, 429]);

        pod_at(&pods, homes[1]).set_fault(Fault::ErrorEvent(500));
        assert_ne!(send(gateway, streamed_chat(1, 3)).await.ok().pod(), homes[1], "there is no gate");
        pod_at(&pods, homes[1]).set_fault(Fault::None);

        pod_at(&pods, homes[0]).set_fault(Fault::Status(503));
        let mut large = chat_body(0, 3);
        large["user"] = json!("x".repeat(6 << 20));
        assert_ne!(send(gateway, post(CHAT, large.to_string())).await.ok().pod(), homes[0]);

        let request = with_header(
            post(&format!("/site{CHAT}"), chat_body(0, 1).to_string()),
            "x-prefiller-host-port",
            "evil:1",
        );
        assert_eq!(send(gateway, request).await.ok().pod(), pods[3].address());
        let seen = pods[3].last_request().unwrap().headers;
        assert!(!seen.contains_key(DESTINATION) && !seen.contains_key("x-prefiller-host-port"), "{seen:?}");
    });
}
