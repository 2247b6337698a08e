//! Metrics pages that are elsewhere, guarded, unknown or broken.

use podpick_harness::client::chat;
use podpick_harness::{free_address, pods};
use podpick_sim::Fault;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::tls::self_signed_acceptor;
use crate::*;

/// Serves one gauge at `/stats` over TLS, to the bearer of `secret`. Returns its certificate.
async fn guarded_page(address: SocketAddr) -> String {
    let (acceptor, certificate) = self_signed_acceptor("model.test");
    let listener = tokio::net::TcpListener::bind(address).await.unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(mut stream) = acceptor.accept(stream).await else { continue };
            let mut head = [0; 1024];
            let head = stream
                .read(&mut head)
                .await
                .map(|length| String::from_utf8_lossy(&head[..length]))
                .unwrap_or_default();
            let status =
                if head.starts_with("GET /stats ") && head.contains("authorization: Bearer secret\r\n") {
                    200
                } else {
                    401
                };
            let _ = stream.write_all(format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: 23\r\n\r\nhome_queue{{kind=\"a\"}} 7\n").as_bytes()).await;
            let _ = stream.shutdown().await;
        }
    });
    certificate
}

#[tokio::test]
async fn a_page_of_a_users_own_engine_is_read_at_its_own_path_and_port_with_tls_and_a_token() {
    let (pods, page) = (pods(1), free_address());
    let pool = |name, metrics| json!({"name": name, "metrics": metrics, "endpoints": [{"address": pods[0].address(), "metricsPort": page.port()}]});
    let pools = json!({"pools": [
        pool("verified", json!({"caFile": "ca.pem", "serverName": "model.test"})),
        pool("unverified", json!({"insecureSkipVerify": "true"})),
        pool("misnamed", json!({"caFile": "ca.pem"})),
    ]});
    let engines = json!({"engines": [{"name": "homegrown", "waiting": ["home_queue{kind=a}"]}]});
    let setup = podpick()
        .pools(pools)
        .file("ca.pem", guarded_page(page).await)
        .file("token", "stale")
        .file("engines.yaml", engines);
    let controller = setup
        .args(["--engines=engines.yaml", "--metrics-path=stats", "--metrics-token-file=token"])
        .controller()
        .await;
    let pod = |status: &podpick_harness::podpick::Status, pool| status.pool(pool)["endpoints"][0].clone();
    controller.until(|status| pod(status, "verified")["scrapeError"].to_string().contains("401")).await;
    controller.write("token", "secret\n");
    let status = controller
        .until(|status| {
            ["verified", "unverified"].iter().all(|pool| pod(status, pool)["load"]["waiting"] == 7)
        })
        .await;
    assert_eq!(pod(&status, "verified")["load"]["engine"], "homegrown");
    controller
        .until(|status| pod(status, "misnamed")["scrapeError"].to_string().contains("TLS failed"))
        .await;
}

#[tokio::test]
async fn a_broken_huge_or_slow_page_affects_only_its_pod() {
    let pods = pods(5);
    pods[1].set_fault(Fault::MetricsPage("sglang:num_queue_reqs 2\n".into()));
    pods[2].set_fault(Fault::MetricsPage(
        "vllm:num_requests_waiting NaN\nvllm:num_requests_running 1e300\n".into(),
    ));
    pods[3].set_fault(Fault::MetricsPage("x".repeat(9 << 20)));
    pods[4].set_fault(Fault::Freeze);
    let podpick = run(&pods).await;
    let expected = [
        ("load", "vllm"),
        ("load", "sglang"),
        ("scrapeError", "no usable"),
        ("scrapeError", "over 8 MiB"),
        ("silent", "true"),
    ];
    podpick
        .until(|status| {
            status
                .endpoints()
                .zip(expected)
                .all(|(pod, (field, words))| pod[field].to_string().contains(words))
        })
        .await;
    pods[4].set_fault(Fault::None);
    podpick.send(chat("otters", 1)).await.ok();
}
