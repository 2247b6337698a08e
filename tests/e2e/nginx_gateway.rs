//! The picker, called as NGINX Gateway Fabric's shim calls it: with no path, no method, and nothing of the response.

use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue};
use envoy_types::pb::envoy::service::ext_proc::v3::external_processor_client::ExternalProcessorClient;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_request::Request as Part;
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response as Answer;
use envoy_types::pb::envoy::service::ext_proc::v3::{HttpBody, HttpHeaders, ProcessingRequest};
use podpick_harness::client::chat_body;
use podpick_harness::pods;
use serde_json::{Value, json};

use crate::picker::ready_picker;
use crate::*;

/// The shim opens a connection for each request, closes its side after the body, and reads to the end. Null is no body.
async fn pick(picker: SocketAddr, body: Value) -> SocketAddr {
    let header = HeaderValue {
        key: "Content-Type".into(),
        value: "application/json".into(),
        ..HeaderValue::default()
    };
    let (headers, end_of_stream) = (Some(HeaderMap { headers: vec![header] }), body.is_null());
    let mut parts =
        vec![Part::RequestHeaders(HttpHeaders { headers, end_of_stream, ..HttpHeaders::default() })];
    if !end_of_stream {
        parts.push(Part::RequestBody(HttpBody {
            body: body.to_string().into(),
            end_of_stream: true,
            ..HttpBody::default()
        }));
    }
    let messages = parts
        .into_iter()
        .map(|part| ProcessingRequest { request: Some(part), ..ProcessingRequest::default() });
    let channel =
        tonic::transport::Endpoint::from_shared(format!("http://{picker}")).unwrap().connect().await.unwrap();
    let call = ExternalProcessorClient::new(channel).process(futures::stream::iter(messages)).await;
    let (mut answers, mut headers) = (call.unwrap().into_inner(), Vec::new());
    while let Some(answer) = answers.message().await.unwrap() {
        if let Some(Answer::RequestHeaders(answer)) = answer.response {
            headers.extend(answer.response.unwrap().header_mutation.unwrap().set_headers);
        }
    }
    let destination =
        headers.into_iter().filter_map(|set| set.header).find(|header| header.key == DESTINATION);
    String::from_utf8(destination.unwrap().raw_value).unwrap().parse().unwrap()
}

#[tokio::test]
async fn conversations_keep_their_pods_on_each_api_and_nothing_stays_charged() {
    let pods = pods(4);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick().args(["--plain"]), &controller).await;
    let body = |topic: usize, turns: usize| match topic % 3 {
        0 => chat_body(topic, turns),
        1 => json!({"model": "sim", "prompt": format!("Part {topic} of a long story. ").repeat(10 * turns)}),
        _ => json!({"model": "sim", "input": chat_body(topic, turns)["messages"]}),
    };
    let mut homes = Vec::new();
    for topic in 0..9 {
        homes.push(pick(picker.address, body(topic, 40)).await);
    }
    assert!(homes.iter().any(|home| *home != homes[0]), "all went to one pod");
    controller.until(|status| status.total("served") == 9 && status.total("inFlight") == 0).await;
    for (topic, home) in homes.into_iter().enumerate().rev() {
        assert_eq!(pick(picker.address, body(topic, 41)).await, home, "topic {topic}");
    }
    assert!(addresses(&pods).contains(&pick(picker.address, Value::Null).await));
}

#[tokio::test]
async fn a_burst_with_one_system_prompt_does_not_all_go_to_the_pod_that_has_it() {
    let pods = pods(4);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick().args(["--plain"]), &controller).await;
    let body =
        |topic| json!({"model": "sim", "prompt": format!("{} Part {topic}", "One long story. ".repeat(100))});
    pick(picker.address, body(0)).await;
    let chosen = futures::future::join_all((1..=80).map(|topic| pick(picker.address, body(topic)))).await;
    for pod in &pods {
        let count = chosen.iter().filter(|&&address| address == pod.address()).count();
        assert!(count <= 40, "one pod of four got {count} of 80");
    }
    controller.until(|status| status.total("served") == 81 && status.total("inFlight") == 0).await;
}

#[tokio::test]
async fn a_request_waits_in_the_queue_although_its_call_is_half_closed() {
    let pods = pods(1);
    pods[0].set_extra_load(9, 0);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick().args(["--plain"]).config("flowControl: {}"), &controller).await;
    controller.until(|status| status.pool("llama")["saturated"] == true).await;
    let waiting = tokio::spawn(pick(picker.address, chat_body("otters", 1)));
    controller.until(|status| status.pool("llama")["queued"] == 1).await;
    pods[0].set_extra_load(0, 0);
    assert_eq!(waiting.await.unwrap(), pods[0].address());
}
