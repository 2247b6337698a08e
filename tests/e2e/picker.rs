//! `podpick picker` behind gateways that podpick has not configured.

use bytes::Bytes;
use futures::StreamExt;
use hyper::body::Frame;
use nix::sys::signal::Signal;
use podpick_harness::client::{
    CHAT, Connection, chat, chat_body, post, post_frames, send, streamed_chat, with_header,
};
use podpick_harness::envoy::{Envoy, socket_address, static_cluster};
use podpick_harness::kube::objects::{pod, pool};
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::{free_address, pods, pods_with};
use podpick_sim::{Fault, Options};
use serde_json::{Value, json};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::*;

const TYPES: &str = "type.googleapis.com/envoy.extensions";

/// A gateway that knows nothing but the endpoint-picker protocol.
#[derive(Clone, Copy)]
pub struct Gateway<'a> {
    pub body_mode: &'a str,
    /// It has Istio's clusters, which walk a list in metadata and report the pod that served. Otherwise it dials the header.
    pub walks_lists: bool,
    /// The name of the picker's cluster, which Envoy sends as the authority.
    pub service: &'a str,
    pub tls: bool,
    /// Its calls have none of the headers that show it to be Envoy.
    pub hides_envoy: bool,
}

pub const ISTIO: Gateway = Gateway {
    body_mode: "FULL_DUPLEX_STREAMED",
    walks_lists: true,
    service: "outbound|9002||picker.a.svc.cluster.local",
    tls: true,
    hides_envoy: false,
};

impl Gateway<'_> {
    pub async fn start(self, picker: &Podpick, pods: &[Pod]) -> (Envoy, SocketAddr) {
        let (bootstrap, listen) = self.bootstrap(picker.address, pods);
        (Envoy::start(&bootstrap, 1).await, listen)
    }

    /// Also returns the address that it listens on.
    pub fn bootstrap(self, picker: SocketAddr, pods: &[Pod]) -> (Value, SocketAddr) {
        let trailers = if self.body_mode == ISTIO.body_mode { "SEND" } else { "SKIP" };
        let ext_proc = json!({
            "@type": format!("{TYPES}.filters.http.ext_proc.v3.ExternalProcessor"),
            "grpc_service": {"envoy_grpc": {"cluster_name": self.service, "skip_envoy_headers": self.hides_envoy}},
            "message_timeout": "30s",
            "processing_mode": {
                "request_body_mode": self.body_mode, "response_body_mode": self.body_mode,
                "request_trailer_mode": trailers, "response_trailer_mode": trailers,
            },
            "metadata_options": {
                "forwarding_namespaces": {"untyped": ["envoy.lb", "envoy.lb.subset_hint"]},
                "receiving_namespaces": {"untyped": ["envoy.lb"]},
            },
        });
        let hint = json!({"metadata_namespace": "envoy.lb.subset_hint", "key": "x-gateway-destination-endpoint-subset", "type": "STRING"});
        let filters = json!([
            {"name": "hint", "typed_config": {
                "@type": format!("{TYPES}.filters.http.header_to_metadata.v3.Config"),
                "request_rules": [{"header": "x-hint", "on_header_present": hint}],
            }},
            {"name": "envoy.filters.http.ext_proc", "typed_config": ext_proc},
            {"name": "router", "typed_config": {"@type": format!("{TYPES}.filters.http.router.v3.Router")}},
        ]);
        let retries = json!({"retry_on": "connect-failure,retriable-status-codes", "retriable_status_codes": [503], "num_retries": 2});
        let routes = json!([{"match": {"prefix": "/"}, "route": {"cluster": "pods", "retry_policy": retries, "timeout": "0s"}}]);
        let manager = json!({
            "@type": format!("{TYPES}.filters.network.http_connection_manager.v3.HttpConnectionManager"),
            "stat_prefix": "gw",
            "http_filters": filters,
            "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": routes}]},
        });
        let mut to_picker = static_cluster(self.service, &[picker], true);
        if self.tls {
            let context = json!({"@type": format!("{TYPES}.transport_sockets.tls.v3.UpstreamTlsContext")});
            to_picker["transport_socket"] = json!({"name": "tls", "typed_config": context});
        }
        let listen = free_address();
        let listener = json!({"address": socket_address(listen), "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]});
        let bootstrap = json!({"static_resources": {"listeners": [listener], "clusters": [self.pod_cluster(pods), to_picker]}});
        (bootstrap, listen)
    }

    fn pod_cluster(self, pods: &[Pod]) -> Value {
        if !self.walks_lists {
            let by_header = json!({"use_http_header": true, "http_header_name": DESTINATION});
            return json!({"name": "pods", "type": "ORIGINAL_DST", "lb_policy": "CLUSTER_PROVIDED", "original_dst_lb_config": by_header});
        }
        let mut cluster = static_cluster("pods", &addresses(pods), false);
        cluster["load_balancing_policy"] = istio::list_policy();
        cluster
    }
}

pub async fn health(picker: &Podpick, service: &str) -> Option<ServingStatus> {
    let channel = tonic::transport::Endpoint::from_shared(format!("http://{}", picker.admin))
        .unwrap()
        .connect()
        .await
        .ok()?;
    let answer = HealthClient::new(channel).check(HealthCheckRequest { service: service.into() }).await;
    Some(answer.ok()?.into_inner().status())
}

async fn until_health(picker: &Podpick, service: &str, expected: ServingStatus) {
    eventually(async || {
        (health(picker, service).await == Some(expected)).then_some(()).ok_or(format!("{service}?"))
    })
    .await;
}

pub async fn ready_picker(setup: Setup, controller: &Podpick) -> Podpick {
    let picker = setup.picker(controller.address);
    until_health(&picker, "readiness", ServingStatus::Serving).await;
    picker
}

#[tokio::test]
async fn in_either_body_mode_it_picks_by_prompt_rewrites_falls_back_and_credits_the_pod_that_served() {
    for body_mode in [ISTIO.body_mode, "BUFFERED"] {
        let pods = pods(3);
        let mut pools = pool_of(&pods);
        pools["pools"][0]["rewrites"] =
            json!([{"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "sim"}]}]);
        let controller = podpick().pools(pools).controller().await;
        let picker = ready_picker(podpick(), &controller).await;
        let (_envoy, gateway) = Gateway { body_mode, ..ISTIO }.start(&picker, &pods).await;

        let home = send(gateway, chat("otters", 1)).await.ok().pod();
        assert_eq!(list_seen_by(pod_at(&pods, home)), [home], "it is not known yet to take lists");
        let mut aliased = chat_body("otters", 2);
        aliased["model"] = json!("alias");
        aliased["user"] = json!("x".repeat(200_000));
        let reply = send(gateway, with_header(post(CHAT, aliased.to_string()), DESTINATION, "10.0.0.1:80"))
            .await
            .ok();
        assert_eq!((reply.pod(), &reply.json()["model"]), (home, &json!("alias")));
        let seen = pod_at(&pods, home).last_request().unwrap();
        assert_eq!(seen.body, aliased.to_string().replace("alias", "sim"));
        assert!(seen.headers.keys().all(|name| !name.as_str().starts_with("x-podpick")), "{seen:?}");

        pod_at(&pods, home).set_fault(Fault::Status(503));
        let fallback = send(gateway, chat("otters", 3)).await.ok().pod();
        assert_eq!(list_seen_by(pod_at(&pods, fallback))[..2], [home, fallback]);
        let status = controller
            .until(|status| status.endpoint(fallback)["fallbacks"] == 1 && status.total("inFlight") == 0)
            .await;
        assert_eq!((&status.endpoint(home)["failed"], &status.0["warnings"]), (&json!(1), &json!([])));
        assert!(status.total("outputTokens") > 0);

        let hinted = |hint: String| with_header(chat("comets", 1), "x-hint", hint);
        assert_eq!(send(gateway, hinted(fallback.to_string())).await.ok().pod(), fallback);
        assert_eq!(send(gateway, hinted("10.9.9.9:80".into())).await.status, 503);
    }
}

#[tokio::test]
async fn a_body_that_passes_unread_reaches_the_pod_once_whatever_its_pace() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick().config("headersOnly: true"), &controller).await;
    let (_envoy, gateway) = ISTIO.start(&picker, &pods).await;
    for (size, pause) in [(300_000, 0), (300_000, 5), (300_000, 60), (9 << 20, 0)].repeat(3) {
        let body = Bytes::from(json!({"prompt": "a", "user": "x".repeat(size)}).to_string());
        let chunks: Vec<_> = body.chunks(65_536).map(Bytes::copy_from_slice).collect();
        let frames = futures::stream::iter(chunks).then(move |chunk| async move {
            tokio::time::sleep(std::time::Duration::from_millis(pause)).await;
            hyper::body::Frame::data(chunk)
        });
        send(gateway, post_frames("/v1/completions", frames)).await.ok();
        assert!(pods[0].last_request().unwrap().body == body, "{size} bytes, {pause} ms apart");
    }
}

#[tokio::test]
async fn a_body_with_trailers_is_refused_where_envoy_would_send_it_twice() {
    let pods = pods(1);
    let podpick = podpick().pools(pool_of(&pods)).module("ext-proc").run(WORKERS).await;
    let trailers = [("x-sum".parse().unwrap(), "1".parse().unwrap())].into_iter().collect();
    let frames = [Frame::data(Bytes::from(chat_body("otters", 1).to_string())), Frame::trailers(trailers)];
    let mut http2 = Connection::open(podpick.address, true).await.unwrap();
    let reply = http2.send(post_frames(CHAT, futures::stream::iter(frames))).await.unwrap();
    assert_eq!((reply.status, &reply.json()["error"]["code"]), (400, &json!("trailers_unsupported")));
}

#[tokio::test]
async fn a_gateway_that_does_not_report_the_pod_gets_no_list_and_status_says_so() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick().args(["--plain"]), &controller).await;
    for (round, body_mode) in (1..).zip([ISTIO.body_mode, "STREAMED", "NONE"]) {
        let (_envoy, gateway) =
            Gateway { body_mode, walks_lists: false, tls: false, ..ISTIO }.start(&picker, &pods).await;
        for topic in 0..3 {
            let pod = send(gateway, chat(topic, 1)).await.ok().pod();
            assert_eq!(list_seen_by(pod_at(&pods, pod)), [pod]);
        }
        controller.until(|status| status.total("served") == 3 * round && status.total("inFlight") == 0).await;
    }
    controller
        .until(|status| status.0["warnings"].to_string().contains("does not report which pod served"))
        .await;
}

#[tokio::test]
async fn a_pod_that_the_gateway_does_not_know_yet_is_not_blamed() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick(), &controller).await;
    let ((_late, behind), (_envoy, current)) =
        (ISTIO.start(&picker, &[]).await, ISTIO.start(&picker, &pods).await);
    for topic in 0..3 {
        assert_eq!(send(behind, chat(topic, 1)).await.text(), "no healthy upstream");
    }
    send(current, chat("otters", 1)).await.ok();
    let status =
        controller.until(|status| status.total("served") == 1 && status.total("inFlight") == 0).await;
    assert_eq!(status.total("failed"), 0);
}

#[tokio::test]
async fn a_gateway_that_is_not_envoy_gets_no_list_although_it_reports_the_pod() {
    let pods = pods(3);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let picker = ready_picker(podpick(), &controller).await;
    let (_envoy, gateway) = Gateway { hides_envoy: true, ..ISTIO }.start(&picker, &pods).await;
    for topic in 0..3 {
        let pod = send(gateway, chat(topic, 1)).await.ok().pod();
        assert_eq!(list_seen_by(pod_at(&pods, pod)), [pod]);
    }
    let status = controller.until(|status| status.total("served") == 3).await;
    assert_eq!(status.0["warnings"], json!([]));
}

#[tokio::test]
async fn a_conversation_keeps_its_pod_between_a_filter_and_two_pickers() {
    let pods = pods(4);
    let controller = podpick().module("wasm").pools(pool_of(&pods)).controller().await;
    let (_filter, first) = controller.gateway(2, &[]).await;
    let pickers = [ready_picker(podpick(), &controller).await, ready_picker(podpick(), &controller).await];
    let ((_a, second), (_b, third)) =
        (ISTIO.start(&pickers[0], &pods).await, ISTIO.start(&pickers[1], &pods).await);
    let gateways = [first, second, third];
    let mut homes = Vec::new();
    for topic in 0..9 {
        homes.push(send(gateways[topic % 3], chat(topic, 1)).await.ok().pod());
    }
    for turn in 1..3 {
        for topic in (0..9).rev() {
            // An idle pod would beat a busy one for so short a prefix. Events are sent no later than the counts.
            let sent = (9 * turn + 8 - topic) as u64;
            controller.until(|status| status.total("served") == sent && status.total("inFlight") == 0).await;
            assert_eq!(
                send(gateways[(topic + turn) % 3], chat(topic, turn + 1)).await.ok().pod(),
                homes[topic]
            );
        }
    }
}

#[tokio::test]
async fn health_follows_state_and_protocol_and_sigterm_lets_streams_finish() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    let mut controller = podpick().pools(pool_of(&pods)).controller().await;
    controller.process.stop();
    let mut picker = podpick().config("{}").args(["--linger=0.2"]).picker(controller.address);
    until_health(&picker, "liveness", ServingStatus::Serving).await;
    until_health(&picker, "readiness", ServingStatus::NotServing).await;
    controller.restart().await;
    until_health(&picker, "envoy.service.ext_proc.v3.ExternalProcessor", ServingStatus::Serving).await;
    picker.write("config.json", "parsers: [vllm-grpc]");
    until_health(&picker, "pools/llama", ServingStatus::NotServing).await;
    until_health(&picker, "", ServingStatus::NotServing).await;
    picker.write("config.json", "parser: []");
    controller.until(|status| status.0["warnings"].to_string().contains("unknown field `parser`")).await;
    picker.write("config.json", "{}");
    until_health(&picker, "", ServingStatus::Serving).await;

    let (_envoy, gateway) = ISTIO.start(&picker, &pods).await;
    let stream = tokio::spawn(send(gateway, streamed_chat("long", 300)));
    controller.until(|status| status.total("inFlight") == 1).await;
    picker.process.signal(Signal::SIGTERM);
    until_health(&picker, "readiness", ServingStatus::NotServing).await;
    assert!(stream.await.unwrap().ok().body.ends_with(b"data: [DONE]\n\n"));
    let exit = eventually(async || picker.process.exit_status().ok_or("it is still running".into())).await;
    assert!(exit.success() && !picker.process.log().contains("--grace is over"));
    controller
        .until(|status| status.total("outputTokens") + status.total("estimatedOutputTokens") >= 300)
        .await;
}

#[tokio::test]
async fn a_gateway_that_dies_or_freezes_leaves_nothing_in_flight_or_queued() {
    let pods = pods(1);
    pods[0].set_fault(Fault::NoTokens);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let config = json!({"flowControl": {}, "saturation": {"maxRequests": 2}});
    let picker = ready_picker(podpick().config(config), &controller).await;
    for signal in [Signal::SIGKILL, Signal::SIGSTOP] {
        let (mut envoy, gateway) = ISTIO.start(&picker, &pods).await;
        let connection = Connection::open(gateway, true).await.unwrap();
        let _requests: Vec<_> = (0..5).map(|topic| connection.spawn(streamed_chat(topic, 10))).collect();
        controller.until(|status| status.total("inFlight") == 2 && status.pool("llama")["queued"] == 3).await;
        envoy.process.signal(signal);
        controller.until(|status| status.total("inFlight") == 0 && status.pool("llama")["queued"] == 0).await;
    }
}

#[test]
fn pools_are_told_apart_by_the_service_that_was_called_and_then_by_model() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        let mut pods = Vec::new();
        for (number, (name, service, models)) in
            (1..).zip([("own", "own", "sim"), ("one", "shared", "sim"), ("two", "shared", "other")])
        {
            let mut pool = pool(&format!("a/{name}"), name, &[8000]);
            pool["spec"]["endpointPickerRef"] = json!({"name": service, "port": {"number": 9002}});
            pool["metadata"]["annotations"] = json!({"podpick/models": models});
            cluster.apply(pool).await;
            cluster.apply_with_status(pod(&format!("a/{name}"), name, ipv4(number))).await;
            pods.push(
                Pod::start(Options { listen: (ipv4(number), 8000).into(), ..Options::default() }).unwrap(),
            );
        }
        let controller = podpick()
            .args(["--kube"])
            .env("KUBECONFIG", cluster.kubeconfig(CONTROLLER).display())
            .controller()
            .await;
        let picker = ready_picker(podpick(), &controller).await;
        let asking =
            |model: &str| post("/v1/completions", json!({"model": model, "prompt": "a"}).to_string());
        for (service, model, pod) in [
            ("outbound|9002||own.a.svc.cluster.local", "sim", 0),
            ("shared.a.svc.cluster.local:9002", "sim", 1),
            ("shared.a:9002", "other", 2),
        ] {
            let (_envoy, gateway) = Gateway { service, ..ISTIO }.start(&picker, &pods).await;
            assert_eq!(send(gateway, asking(model)).await.pod(), pods[pod].address());
        }
        assert_eq!(controller.until(|status| status.total("served") == 3).await.0["warnings"], json!([]));

        let (_envoy, gateway) = Gateway { service: "unnamed.b:9002", ..ISTIO }.start(&picker, &pods).await;
        assert_eq!(send(gateway, asking("sim")).await.json()["error"]["code"], "unknown_pool");

        let (_envoy, gateway) = Gateway { service: "unnamed", ..ISTIO }.start(&picker, &pods).await;
        send(gateway, asking("sim")).await.ok();
        controller
            .until(|status| {
                status.0["warnings"].to_string().contains("the pools a/one and a/own both serve it")
            })
            .await;
    });
}
