//! An endpoint that leads back to the gateway.

use podpick_harness::client::{chat, send};
use podpick_harness::{free_address, pods};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn run_refuses_to_start_with_its_own_address_as_an_endpoint_and_leaves_out_one_that_is_added() {
    let (port, envoy) = (free_address().port(), podpick_harness::envoy::program());
    let flags = [
        format!("--listen={port}"),
        format!("--admin={}", free_address()),
        format!("--envoy={}", envoy.display()),
    ];
    for host in ["localhost", "127.0.0.1"] {
        let command =
            ["run".to_owned(), format!("--endpoint={host}:{port}")].into_iter().chain(flags.clone());
        assert!(podpick().output(command).error().contains("is podpick's own address"));
    }

    let pods = pods(1);
    let podpick = run(&pods).await;
    podpick.write(
        "pools.yaml",
        json!({"pools": [{"name": "llama", "endpoints": [podpick.address, pods[0].address()]}]}),
    );
    let status =
        podpick.until(|status| status.pool("llama")["warnings"].to_string().contains("own address")).await;
    assert_eq!(status.addresses("llama"), addresses(&pods));
}

#[tokio::test]
async fn a_loop_that_the_controller_cannot_see_ends_with_an_error_that_names_it() {
    let controller = podpick().pools(pool_of(&[])).controller().await;
    let (_envoy, gateway) = controller.gateway(2, &[]).await;
    controller.write("pools.yaml", json!({"pools": [{"name": "llama", "endpoints": [gateway]}]}));
    controller.until(|status| status.pool("llama")["ready"] == 1 && status.is_current()).await;
    let reply = send(gateway, chat("otters", 1)).await;
    assert_eq!((reply.status, &reply.json()["error"]["code"]), (508, &json!("loop_detected")));
}
