//! envoy.yaml, and Envoys that the user starts beside `podpick controller`.

use nix::sys::signal::Signal;
use podpick_harness::client::{chat, post, send, with_header};
use podpick_harness::envoy::{Envoy, MANAGER, static_cluster};
use podpick_harness::traffic::Traffic;
use podpick_harness::{free_address, pods, repository};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn the_checked_in_envoy_yaml_routes_and_falls_back() {
    let mut pods = pods(2);
    let controller = podpick()
        .args(["--endpoint", &pods[0].address().to_string(), &pods[1].address().to_string()])
        .controller()
        .await;
    // Only the two ports change, so that the test can run beside anything else.
    let listen = free_address();
    let config = std::fs::read_to_string(repository().join("envoy.yaml")).unwrap();
    let config = config.replace("port_value: 8080", &format!("port_value: {}", listen.port()));
    let config = config.replace("port_value: 9002", &format!("port_value: {}", controller.address.port()));
    let module = send(controller.admin, get("/podpick.wasm")).await.ok().body;
    let _envoy = Envoy::start_with(&config, WORKERS, |_, folder| {
        std::fs::write(folder.join("podpick.wasm"), module).unwrap()
    })
    .await;
    controller.until(|status| status.is_current()).await;

    let first = send(listen, chat("otters", 1)).await.ok();
    assert_eq!((send(listen, chat("otters", 2)).await.ok().pod(), first.header(SERVED)), (first.pod(), None));
    pods.iter_mut().find(|pod| pod.address() == first.pod()).unwrap().kill().await;
    assert_ne!(send(listen, chat("otters", 3)).await.ok().pod(), first.pod());
}

#[tokio::test]
async fn requests_succeed_while_the_controller_is_frozen_or_gone_and_are_counted_on_its_return() {
    let pods = pods(3);
    let mut controller = podpick().pools(pool_of(&pods)).controller().await;
    let (envoy, listen) = controller.gateway(WORKERS, &[]).await;
    let connected = async |expected| {
        let state = async || envoy.stat("controller_connected").await;
        eventually(
            async || if state().await == Some(expected) { Ok(()) } else { Err(format!("not {expected}")) },
        )
        .await;
    };
    let home = send(listen, chat("otters", 20)).await.ok().pod();
    let traffic = Traffic::start(listen);
    controller.process.signal(Signal::SIGSTOP);
    connected(0).await;
    controller.process.signal(Signal::SIGCONT);
    connected(1).await;
    controller.process.stop();
    connected(0).await;
    traffic.advance(200).await;
    let sent = traffic.stop().await;
    assert_eq!(send(listen, chat("otters", 21)).await.ok().pod(), home);

    controller.restart().await;
    controller
        .until(|status| {
            status.is_current() && status.total("served") == sent + 2 && status.total("inFlight") == 0
        })
        .await;
}

#[tokio::test]
async fn other_routes_pass_untouched_even_when_pool_routes_have_no_state() {
    let pods = pods(1);
    let mut controller = podpick().pools(pool_of(&pods)).controller().await;
    controller.write("small.json", r#"{"maxBodyBytes": 100}"#);
    let (mut bootstrap, listen) = controller.render_envoy(&["--config", "small.json"]);
    controller.process.stop();
    let routes = &mut bootstrap.pointer_mut(MANAGER).unwrap()["route_config"]["virtual_hosts"][0]["routes"];
    routes
        .as_array_mut()
        .unwrap()
        .insert(0, json!({"match": {"prefix": "/site"}, "route": {"cluster": "site"}}));
    bootstrap["static_resources"]["clusters"].as_array_mut().unwrap().push(static_cluster(
        "site",
        &addresses(&pods),
        false,
    ));
    let _envoy = Envoy::start(&bootstrap, WORKERS).await;

    let refused = send(listen, chat("otters", 1)).await;
    assert_eq!((refused.status, &refused.json()["error"]["code"]), (503, &json!("no_state")));
    // Far past Envoy's buffer limit, so it cannot have been held.
    let body = format!("{{\"user\": \"{}\"}}", "x".repeat(8 << 20));
    send(listen, with_header(post("/site/v1/chat/completions", body), DESTINATION, "mine")).await.ok();
    assert_eq!(pods[0].last_request().unwrap().headers[DESTINATION], "mine");

    controller.restart().await;
    controller.until(|status| status.is_current()).await;
    eventually(async || {
        if send(listen, get("/v1/models")).await.status == 200 { Ok(()) } else { Err("refused".into()) }
    })
    .await;
}
