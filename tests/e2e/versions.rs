//! The version that each gateway holds, and health over gRPC.

use futures::StreamExt;
use nix::sys::signal::Signal;
use podpick_harness::client::send;
use podpick_harness::envoy::real_pid;
use podpick_harness::process::send_signal;
use podpick_harness::{free_address, pods};
use podpick_wire::stream::{Ack, Hello, ToController, ToGateway};
use serde_json::json;
use tokio::sync::mpsc::UnboundedSender;
use tonic::Streaming;
use tonic::transport::Channel;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus::{NotServing, Serving};
use tonic_health::pb::health_client::HealthClient;

use crate::*;

async fn channel(controller: &Podpick) -> Channel {
    Channel::from_shared(format!("http://{}", controller.address)).unwrap().connect().await.unwrap()
}

async fn connect_as_old_gateway(
    controller: &Podpick,
) -> (UnboundedSender<ToController>, Streaming<ToGateway>) {
    let (sender, receiver) = tokio::sync::mpsc::unbounded_channel();
    let hello = Hello { gateway: "old&odd#1".into(), epoch: 1, config: "{}".into(), ..Hello::default() };
    sender.send(ToController { hello: Some(hello), ..ToController::default() }).unwrap();
    let mut client = tonic::client::Grpc::new(channel(controller).await);
    client.ready().await.unwrap();
    let request = tonic::Request::new(tokio_stream::wrappers::UnboundedReceiverStream::new(receiver));
    let codec = tonic_prost::ProstCodec::<ToController, ToGateway>::default();
    let response = client.streaming(request, "/podpick.v1.Controller/Sync".parse().unwrap(), codec).await;
    (sender, response.unwrap().into_inner())
}

#[tokio::test]
async fn a_controller_that_knows_no_pools_yet_keeps_its_streams_alive() {
    let kubeconfig = json!({
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c"}}],
        "clusters": [{"name": "c", "cluster": {"server": format!("http://{}", free_address())}}],
    });
    let setup = podpick().file("kubeconfig", kubeconfig).env("KUBECONFIG", "kubeconfig");
    let controller = setup.args(["--kube"]).controller().await;
    let (_sender, mut messages) = connect_as_old_gateway(&controller).await;
    for _ in 0..3 {
        let message = tokio::time::timeout(podpick_harness::PATIENCE, messages.message()).await;
        assert_eq!(message.unwrap().unwrap().unwrap().state, None);
    }
}

#[tokio::test]
async fn wait_names_a_gateway_that_is_behind_and_versions_outlive_the_controller() {
    let pods = pods(2);
    let mut controller = podpick().pools(pool_of(&pods[..1])).controller().await;
    assert!(
        controller.ask(&["wait", "--timeout", "100ms"]).error().contains("0 of 1 gateways are connected")
    );
    let said = controller.ask(&["wait", "--timeout", "4s"]).error();
    assert_eq!(said.matches("still waiting: 0 of 1 gateways").count(), 1, "{said}");
    let (running, _) = controller.gateway(WORKERS, &[]).await;
    let running_id = controller.status().await.gateways()[0]["id"].clone();
    let (frozen, _) = controller.gateway(1, &[]).await;
    let first = controller.status().await.0["version"].as_str().unwrap().to_owned();

    send_signal(real_pid(frozen.process.pid()), Signal::SIGSTOP);
    controller.write("pools.yaml", pool_of(&pods));
    let status = controller
        .until(|status| {
            status.0["version"] != first && status.gateways().iter().any(|g| g["current"] == true)
        })
        .await;
    let second = status.0["version"].as_str().unwrap();
    let behind = status.gateways().iter().find(|gateway| gateway["id"] != running_id).unwrap();
    let complaint = controller.ask(&["wait", "--timeout", "0.2"]).error();
    assert!(
        complaint.ends_with(&format!(
            "behind version {second}\n  {} holds {first}\n",
            behind["id"].as_str().unwrap()
        )),
        "{complaint}"
    );
    assert!(controller.ask(&["status"]).ok().contains("behind"));
    controller.ask(&["wait", "--version", &first]).ok();
    send_signal(real_pid(frozen.process.pid()), Signal::SIGCONT);

    assert_eq!(
        controller.ask(&["wait", "--gateways", "2"]).ok(),
        format!("2 of 2 gateways hold version {second}\n")
    );
    assert_eq!(running.stat("state_version").await, second.parse().ok());
    let status = controller.status().await;
    let history = status.gateways()[0]["history"].as_array().unwrap();
    assert_eq!(
        history.iter().map(|held| held["version"].as_str().unwrap()).collect::<Vec<_>>(),
        [&first, second]
    );

    controller.process.stop();
    controller.restart().await;
    controller.ask(&["wait", "--gateways", "2", "--version", second]).ok();
    assert_eq!(controller.status().await.0["version"], second);
}

/// No state that this controller publishes is one that this filter rejects, so the test plays the gateway.
#[tokio::test]
async fn an_old_gateway_and_its_rejection_are_shown_and_resync_sends_the_state_again() {
    let controller = podpick().pools(pool_of(&[])).controller().await;
    let (sender, messages) = connect_as_old_gateway(&controller).await;
    let mut states = messages.filter_map(async |message| message.unwrap().state).boxed();

    let version = states.next().await.unwrap().version;
    let warnings = controller.status().await.0["warnings"].to_string();
    assert!(warnings.contains("old&odd#1 is too old: it speaks protocol 0"), "{warnings}");
    sender
        .send(ToController {
            ack: Some(Ack { version, rejection: "too\nnew".into() }),
            ..ToController::default()
        })
        .unwrap();
    controller.until(|status| status.gateways()[0]["rejected"]["reason"] == "too\nnew").await;
    assert!(
        controller.ask(&["wait", "--timeout=0"]).error().contains(&format!("rejected {version}: too\\nnew"))
    );
    assert!(controller.ask(&["resync", "nobody"]).error().contains("no gateway \"nobody\""));
    for args in [&["resync"][..], &["resync", "old&odd#1"]] {
        assert_eq!(controller.ask(args).ok(), "sent the state again to old&odd#1\n");
        assert_eq!(
            tokio::time::timeout(podpick_harness::PATIENCE, states.next()).await.unwrap().unwrap().version,
            version
        );
    }
}

#[tokio::test]
async fn grpc_health_judges_each_pool_by_the_parsers_that_gateways_report() {
    let pools = |protocol| json!({"pools": [{"name": "chat", "endpoints": []}, {"name": "grpc", "appProtocol": protocol, "endpoints": []}]});
    let config = json!({"pools": {"grpc": {"parsers": ["vllm-grpc"]}}});
    let controller = podpick().pools(pools("http")).file("config.json", config).controller().await;
    let health = HealthClient::new(channel(&controller).await);
    let request = |service: &str| HealthCheckRequest { service: service.into() };
    let mut watch = health.clone().watch(request("grpc")).await.unwrap().into_inner();
    assert_eq!(watch.message().await.unwrap().unwrap().status(), Serving);

    let _gateway = controller.gateway(1, &["--config", "config.json"]).await;
    assert_eq!(watch.message().await.unwrap().unwrap().status(), NotServing);
    for (service, expected) in [
        ("", NotServing),
        ("readiness", NotServing),
        ("pools/grpc", NotServing),
        ("chat", Serving),
        ("liveness", Serving),
        ("controller", Serving),
    ] {
        let response = health.clone().check(request(service)).await.unwrap();
        let reason = response.metadata().get("podpick-reason").map(|reason| reason.to_str().unwrap());
        let names_all = reason.is_some_and(|reason| {
            ["pool grpc", "vllm-grpc", "appProtocol http"].iter().all(|word| reason.contains(word))
        });
        assert_eq!((response.get_ref().status(), names_all), (expected, expected == NotServing), "{service}");
    }
    assert_eq!(health.clone().check(request("other")).await.unwrap_err().code(), tonic::Code::NotFound);

    controller.write("pools.yaml", pools("kubernetes.io/h2c"));
    assert_eq!(watch.message().await.unwrap().unwrap().status(), Serving);
    assert_eq!(send(controller.admin, get("/readyz")).await.status, 200);
}
