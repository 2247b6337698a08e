//! Model pods whose sidecar takes nothing but mutual TLS.

use podpick_harness::envoy::{Envoy, socket_address, static_cluster};
use podpick_harness::{free_address, pods};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, IsCa, KeyPair, SanType};

use super::*;

const TYPES: &str = "type.googleapis.com/envoy.extensions";

fn authority() -> CertifiedIssuer<'static, KeyPair> {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap()
}

/// A certificate that names only a service account, as Istio's do, and its key.
fn identity(authority: &CertifiedIssuer<KeyPair>) -> [String; 2] {
    let (mut params, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    params.distinguished_name = rcgen::DistinguishedName::new();
    params.subject_alt_names =
        vec![SanType::URI("spiffe://cluster.local/ns/a/sa/default".try_into().unwrap())];
    [params.signed_by(&key, authority).unwrap().pem(), key.serialize_pem()]
}

/// Like Istio's inbound listener under STRICT, it has no filter chain for plain text.
async fn sidecar(pod: &Pod, authority: &CertifiedIssuer<'_, KeyPair>) -> (Envoy, SocketAddr) {
    let ([certificate, key], listen) = (identity(authority), free_address());
    let context = json!({
        "tls_certificates": [{"certificate_chain": {"inline_string": certificate}, "private_key": {"inline_string": key}}],
        "validation_context": {"trusted_ca": {"inline_string": authority.pem()}},
    });
    let chain = json!({
        "filter_chain_match": {"transport_protocol": "tls"},
        "transport_socket": {"name": "tls", "typed_config": {
            "@type": format!("{TYPES}.transport_sockets.tls.v3.DownstreamTlsContext"),
            "require_client_certificate": true,
            "common_tls_context": context,
        }},
        "filters": [{"name": "tcp", "typed_config": {
            "@type": format!("{TYPES}.filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": "in", "cluster": "pod",
        }}],
    });
    let inspector = json!({"name": "tls", "typed_config": {"@type": format!("{TYPES}.filters.listener.tls_inspector.v3.TlsInspector")}});
    let listener =
        json!({"address": socket_address(listen), "listener_filters": [inspector], "filter_chains": [chain]});
    let clusters = [static_cluster("pod", &[pod.address()], false)];
    (
        Envoy::start(&json!({"static_resources": {"listeners": [listener], "clusters": clusters}}), 1).await,
        listen,
    )
}

#[tokio::test]
async fn they_are_scraped_with_the_meshs_certificates_and_without_those_status_says_what_to_do() {
    let (pods, mesh) = (pods(3), authority());
    let (_sidecar, strict) = sidecar(&pods[0], &mesh).await;
    let (_stranger, foreign) = sidecar(&pods[1], &authority()).await;
    let pool = |endpoints: &[SocketAddr]| json!({"pools": [{"name": "llama", "endpoints": endpoints}]});

    let outside = podpick().pools(pool(&[strict])).controller().await;
    let advice = |status: &podpick_harness::podpick::Status| status.pool("llama")["warnings"].to_string();
    let status = outside.until(|status| advice(status).contains("auth.mode=mesh")).await;
    assert!(!advice(&status).contains("another port"), "{}", advice(&status));

    let [certificate, key] = identity(&mesh);
    let inside =
        podpick().file("cert-chain.pem", certificate).file("key.pem", key).file("root-cert.pem", mesh.pem());
    let inside = inside
        .args(["--mesh-certificates=."])
        .pools(pool(&[strict, foreign, pods[2].address()]))
        .controller()
        .await;
    inside
        .until(|status| {
            [strict, pods[2].address()].iter().all(|&pod| status.endpoint(pod)["load"].is_object())
                && status.endpoint(foreign)["scrapeError"].to_string().contains("mutual TLS failed")
        })
        .await;
}

#[test]
fn in_mesh_mode_the_controller_does_not_start_without_its_sidecar() {
    let error =
        podpick().env("PODPICK_SIDECAR_STATUS", "").output(["controller", "--endpoint=127.0.0.1:1"]).error();
    assert!(error.contains("none was injected"), "{error}");
}
