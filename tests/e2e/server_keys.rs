//! The keys that servers want, which podpick adds.

use podpick_harness::client::{chat, post, send, with_header};
use podpick_harness::{envoy, free_address, pods};
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::keys::bearing;
use crate::*;

/// The first two servers have a key each, and the third has none.
fn with_own_keys(pods: &[Pod]) -> Value {
    let endpoints = json!([
        {"address": pods[0].address(), "apiKeyFile": "0.key"},
        {"address": pods[1].address(), "apiKeyFile": "1.key"},
        pods[2].address(),
    ]);
    json!({"pools": [{"name": "llama", "endpoints": endpoints}]})
}

fn key_files() -> Setup {
    podpick().file("0.key", "secret-0\n").file("1.key", "\u{feff}secret-1\r\n")
}

fn keys_seen_by(pod: &Pod) -> [Option<String>; 2] {
    let headers = pod.last_request().unwrap().headers;
    ["authorization", "x-api-key"]
        .map(|name| headers.get(name).map(|value| value.to_str().unwrap().to_owned()))
}

async fn check_each_attempt(gateway: SocketAddr, pods: &[Pod]) {
    for pod in pods {
        pod.set_fault(Fault::Status(503));
    }
    send(gateway, bearing("the-clients", chat("otters", 1))).await;
    let own = |key: &str| [Some(format!("Bearer {key}")), Some(key.to_owned())];
    assert_eq!(
        Vec::from_iter(pods.iter().map(keys_seen_by)),
        [own("secret-0"), own("secret-1"), [None, None]]
    );
}

#[tokio::test]
async fn each_attempt_has_its_own_servers_key_and_no_other() {
    let pods = pods(3);
    let podpick = key_files().pools(with_own_keys(&pods)).run(WORKERS).await;
    rank_in_order(&pods);
    until_listed_in_order(&podpick, &pods).await;
    check_each_attempt(podpick.address, &pods).await;
}

#[tokio::test]
async fn an_envoy_of_the_users_own_gets_the_keys_only_by_the_token() {
    let pods = pods(3);
    let setup = key_files().pools(with_own_keys(&pods));
    assert!(setup.output(["controller", "--pools=pools.yaml"]).error().contains("apiKeyFile needs a token"));
    let controller = setup.env("PODPICK_TOKEN", "correct-horse").controller().await;
    let (_envoy, gateway) = controller.gateway(2, &["--pools=pools.yaml"]).await;
    check_each_attempt(gateway, &pods).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn scrapes_have_the_key_too_and_a_new_one_needs_no_restart() {
    let pods = pods(1);
    pods[0].set_fault(Fault::ApiKey("new".into()));
    let file =
        json!({"pools": [{"name": "llama", "apiKeyFile": "server.key", "endpoints": [pods[0].address()]}]});
    let podpick = podpick().file("server.key", "old").pools(file).run(WORKERS).await;
    assert_eq!(podpick.send(chat("otters", 1)).await.status, 401);
    assert_eq!(podpick.status().await.endpoint(pods[0].address())["models"], json!([]));
    podpick.write("server.key", "new");
    podpick.ask(&["wait"]).ok();
    podpick.send(chat("otters", 1)).await.ok();
    podpick.until(|status| status.endpoint(pods[0].address())["models"] == json!(["sim"])).await;

    podpick.write("server.key", "mistyped");
    podpick.until(|status| status.endpoint(pods[0].address())["models"] == json!([])).await;
    podpick.write("server.key", "new");
    podpick.ask(&["wait"]).ok();

    std::fs::remove_file(podpick.folder().join("server.key")).unwrap();
    assert!(podpick.ask(&["wait"]).error().contains("server.key"));
    podpick.send(chat("otters", 1)).await.ok();
}

#[tokio::test]
async fn other_users_of_the_machine_get_no_key_from_any_of_its_ports() {
    let (pods, grpc) = (pods(3), free_address());
    let podpick = key_files().pools(with_own_keys(&pods)).args([format!("--grpc={grpc}")]).run(1).await;
    let status = podpick.status().await;
    let form = "application/x-www-form-urlencoded";
    for (request, is_allowed) in [
        (get("/config_dump?include_eds"), false),
        (with_header(post("/config_dump", "include_eds"), "content-type", form), false),
        (post("/logging?level=debug", ""), false),
        (get("/clusters?format=json"), true),
        (get("/stats"), true),
    ] {
        let path = request.uri().clone();
        let reply = send(status.envoy().unwrap().0, request).await;
        assert_eq!(reply.status == 200, is_allowed, "{path}");
        assert!(!reply.text().contains("secret-"), "{path}");
    }
    assert!(!status.0.to_string().contains("secret-"));
    let mut connection = podpick_harness::client::Connection::open(grpc, true).await.unwrap();
    assert_eq!(connection.send(post("/v3/discovery:secrets", "{}")).await.unwrap().status, 401);

    let strangers_files = crate::podpick();
    let (bootstrap, _) = strangers_files.render_envoy(grpc, &[]);
    let stranger = envoy::Envoy::start(&bootstrap, 1).await;
    let dump = eventually(async || {
        let dump = send(stranger.admin, get("/config_dump?include_eds")).await.text();
        if dump.contains(&pods[0].address().port().to_string()) {
            Ok(dump)
        } else {
            Err("no endpoints".into())
        }
    })
    .await;
    assert!(!dump.contains("secret-"));
}

#[tokio::test]
async fn a_server_that_wants_a_key_is_named_with_what_to_set() {
    let pages = [("/metrics".to_owned(), (401, String::new()))].into();
    let pods =
        podpick_harness::pods_with(1, podpick_sim::Options { recorded_pages: pages, ..Default::default() });
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    controller
        .until(|status| status.endpoint(pods[0].address())["scrapeError"].to_string().contains("apiKeyFile"))
        .await;
}
