//! TLS towards pods and from clients. One podpick with a TLS listener is the other's `https://` pod.

use std::sync::Arc;

use podpick_harness::client::chat;
use podpick_harness::{free_address, pods};
use serde_json::json;
use tokio_rustls::TlsAcceptor;

use crate::*;

/// The server's side of TLS under this name, and its certificate as PEM.
pub fn self_signed_acceptor(name: &str) -> (TlsAcceptor, String) {
    let identity = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let key = identity.signing_key.serialize_der().try_into().unwrap();
    #[expect(deprecated, reason = "it takes ring, as the controller does")]
    let config = rustls::ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key);
    (TlsAcceptor::from(Arc::new(config.unwrap())), identity.cert.pem())
}

#[tokio::test]
async fn pods_are_reached_over_tls_only_with_a_certificate_that_fits() {
    let pods = pods(1);
    let identity =
        rcgen::generate_simple_self_signed(["model.test".to_owned(), "localhost".to_owned()]).unwrap();
    let (certificate, key) = (identity.cert.pem(), identity.signing_key.serialize_pem());
    let server = podpick().pools(pool_of(&pods)).file("cert.pem", &certificate).file("key.pem", key);
    let server = server
        .config("allowPaths: [GET /metrics]")
        .args(["--tls-cert=cert.pem", "--tls-key=key.pem"])
        .run(1)
        .await;
    let stranger = rcgen::generate_simple_self_signed(["model.test".to_owned()]).unwrap().cert.pem();
    let (by_ip, by_name) =
        (format!("https://{}", server.address), format!("https://localhost:{}", server.address.port()));

    let client = podpick().file("ca.pem", &certificate).file("other.pem", stranger);
    let client = client.pools(pool_of(&[])).run(1).await;
    for (number, (endpoint, tls, is_accepted)) in [
        (&by_name, json!({"caFile": "ca.pem"}), true),
        (&by_ip, json!({"caFile": "ca.pem"}), false),
        (&by_ip, json!({"caFile": "ca.pem", "serverName": "model.test"}), true),
        (&by_ip, json!({"caFile": "other.pem", "serverName": "model.test"}), false),
        (&by_ip, json!({"insecureSkipVerify": true}), true),
    ]
    .into_iter()
    .enumerate()
    {
        let name = format!("pool-{number}");
        client.write("pools.yaml", json!({"pools": [{"name": name, "endpoints": [endpoint], "tls": tls}]}));
        client
            .until(|status| {
                let pod = &status.pool(&name)["endpoints"][0];
                let is_scraped = pod["load"].is_object();
                status.is_current()
                    && if is_accepted { is_scraped } else { pod["scrapeError"].to_string().contains("TLS") }
            })
            .await;
        assert_eq!(client.send(chat("otters", 1)).await.status, if is_accepted { 200 } else { 503 }, "{tls}");
    }

    let flags = ["--endpoint", &by_ip, "--endpoint-ca-file=ca.pem", "--endpoint-server-name=model.test"];
    podpick().file("ca.pem", certificate).args(flags).run(1).await.send(chat("otters", 1)).await.ok();
    let mixed =
        podpick().output(["controller", "--admin=0", "--grpc=0", "--endpoint", &by_ip, "http://127.0.0.1:1"]);
    assert!(mixed.error().contains("none of its endpoints can be http://"));
}

#[tokio::test]
async fn each_endpoint_of_a_pool_is_asked_for_under_its_own_name_in_the_handshake() {
    let ((acceptor, certificate), pods) = (self_signed_acceptor("localhost"), pods(1));
    let listener = tokio::net::TcpListener::bind(free_address()).await.unwrap();
    let (port, pod) = (listener.local_addr().unwrap().port(), pods[0].address());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let Ok(mut stream) = acceptor.accept(stream).await else { continue };
            if stream.get_ref().1.server_name() == Some("localhost") {
                let mut to_pod = tokio::net::TcpStream::connect(pod).await.unwrap();
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut stream, &mut to_pod).await });
            }
        }
    });
    let endpoints = [format!("https://localhost:{port}"), format!("https://{}", free_address())];
    let pools = json!({"pools": [{"name": "p", "endpoints": endpoints, "tls": {"caFile": "ca.pem"}}]});
    let podpick = podpick().file("ca.pem", certificate).pools(pools).run(1).await;
    podpick.send(chat("otters", 1)).await.ok();
    assert_eq!(pods[0].last_request().unwrap().headers["host"], format!("localhost:{port}"));
}
