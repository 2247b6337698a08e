//! One file for all of a machine's set-up, and what `check` and `wait` say of it.

use std::sync::Arc;

use podpick_harness::client::{chat, send};
use podpick_harness::process::Process;
use podpick_harness::{envoy, free_address, pods};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::keys::entry;
use crate::*;

/// A certificate for localhost and its key, as PEM.
fn identity() -> [String; 2] {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    [made.cert.pem(), made.signing_key.serialize_pem()]
}

/// The answer to a chat over TLS, by a client that trusts only this certificate.
async fn chat_trusting(certificate: &str, address: SocketAddr, model: &str) -> Result<String, String> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()).unwrap();
    #[expect(deprecated, reason = "it takes ring, as the controller does")]
    let config = rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth();
    let body = json!({"model": model, "messages": [{"role": "user", "content": "Hello"}]}).to_string();
    let head =
        "POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\nx-api-key: right";
    let exchange = async {
        let socket = tokio::net::TcpStream::connect(address).await?;
        let connector = tokio_rustls::TlsConnector::from(Arc::new(config));
        let (mut stream, mut answer) =
            (connector.connect("localhost".try_into().unwrap(), socket).await?, String::new());
        stream
            .write_all(format!("{head}\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
            .await?;
        stream.read_to_string(&mut answer).await.map(|_| answer)
    };
    let answer = exchange.await.map_err(|error: std::io::Error| error.to_string())?;
    if answer.starts_with("HTTP/1.1 200") { Ok(answer) } else { Err(answer) }
}

#[tokio::test(flavor = "multi_thread")]
async fn one_file_has_the_address_tls_aliases_keys_and_settings_and_its_paths_start_at_its_folder() {
    let (pods, [certificate, key], listen, admin) = (pods(1), identity(), free_address(), free_address());
    let file = json!({
        "listen": listen,
        "tls": {"certFile": "cert.pem", "keyFile": "key.pem"},
        "pools": [{"name": "p", "endpoints": [pods[0].address()], "aliases": {"coder": "sim"}, "apiKeyFile": "server.key"}],
        "keys": [entry("search", "right", json!({}))],
        "settings": {"policy": "round-robin"},
    });
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("podpick.yaml", &*file.to_string()),
        ("cert.pem", &certificate),
        ("key.pem", &key),
        ("server.key", "own"),
    ] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_podpick"));
    command
        .args(["run", "--workers=1", "--admin", &admin.to_string(), "--file"])
        .arg(folder.path().join("podpick.yaml"));
    let _process = Process::start(command.env("ENVOY_PATH", envoy::program()));

    let answer = eventually(async || chat_trusting(&certificate, listen, "coder").await).await;
    let seen = pods[0].last_request().unwrap();
    assert!(
        answer.contains(r#""model":"coder""#)
            && str::from_utf8(&seen.body).unwrap().contains(r#""model":"sim""#)
    );
    assert_eq!(seen.headers["authorization"], "Bearer own");
    let status = podpick().output(["status", "--admin", &admin.to_string()]).ok();
    assert!(status.contains("policy round-robin") && status.contains("coder"), "{status}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_certificate_needs_no_restart_and_is_taken_only_with_its_own_key() {
    let (pods, [old, old_key], [new, new_key]) = (pods(1), identity(), identity());
    let mut in_file = pool_of(&pods);
    in_file["tls"] = json!({"certFile": "cert.pem", "keyFile": "key.pem"});
    let by_flags = podpick().pools(pool_of(&pods)).args(["--tls-cert=cert.pem", "--tls-key=key.pem"]);
    for setup in [by_flags, podpick().pools(in_file)] {
        let podpick = setup.file("cert.pem", &old).file("key.pem", &old_key).run(1).await;
        podpick.write("cert.pem", &new);
        assert!(podpick.ask(&["wait"]).error().contains("is not that of the certificate"));
        chat_trusting(&old, podpick.address, "sim").await.unwrap();
        podpick.write("key.pem", &new_key);
        podpick.ask(&["wait"]).ok();
        eventually(async || chat_trusting(&new, podpick.address, "sim").await).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn wait_covers_a_file_that_has_only_just_been_written_and_fails_if_that_is_rejected() {
    let pods = pods(2);
    let podpick = podpick().pools(pool_of(&pods)).config("{}").run(WORKERS).await;
    for pod in pods.iter().cycle().take(4) {
        podpick.write("pools.yaml", pool_of([pod]));
        podpick.ask(&["wait"]).ok();
        assert_eq!(podpick.send(chat("otters", 1)).await.ok().pod(), pod.address());
    }
    for (name, text, cause) in [
        ("pools.yaml", "pools: [{name: p, endpoints: [], cordon: true}]", "unknown field `cordon`"),
        (
            "pools.yaml",
            "pools: [{name: p, endpoints: [], routing: {policy: best}}]",
            "its routing cannot be used",
        ),
        ("pools.yaml", "pools: []\nsettings: {}", "cannot go with --config"),
        ("config.json", "maxBodyBytes: 1000000000", "needs a restart"),
    ] {
        podpick.write(name, text);
        let error = podpick.ask(&["wait"]).error();
        assert!(error.contains("rejected") && error.contains(cause), "{error}");
    }
}

#[test]
fn check_finds_what_run_would_refuse_and_what_status_would_warn_of() {
    let pool = "pools:\n- {name: p, models: [m], endpoints: ['127.0.0.1:8080']";
    let key = entry("search", "right", json!({"models": ["typo"]}));
    for (text, is_usable, words) in [
        (format!("{pool}, apiKeyFile: gone.key}}"), false, "gone.key"),
        (format!("{pool}, apiKeyFile: sk-pasted}}"), false, "\"p\": no such file. Give the path"),
        (
            format!("{pool}}}\ntls: {{certFile: file.yaml, keyFile: file.yaml}}"),
            false,
            "no certificate in PEM",
        ),
        (format!("{pool}}}\nlisten: ':9'"), false, "allowAnyClient"),
        (format!("{pool}}}\nlisten: 8080"), false, "podpick's own address"),
        (format!("{pool}, metrics: {{tokenFile: gone.token}}}}"), true, "gone.token"),
        (format!("{pool}}}\nkeys: [{key}]"), true, "the model typo, which no pool has"),
        (format!("{pool}}}\n- {{name: q, models: [m], endpoints: []}}"), true, "claimed it first"),
        (format!("{pool}}}\nsettings: {{parsers: [vllm-grpc]}}"), true, "does not support appProtocol"),
    ] {
        let checked = podpick().file("file.yaml", &text).output(["check", "file.yaml"]);
        assert!(checked.success == is_usable && checked.stderr.contains(words), "{text}: {checked:?}");
    }
}

#[tokio::test]
async fn a_load_balancers_path_fails_while_no_server_is_usable_and_needs_no_key() {
    let mut pods = pods(1);
    let podpick = podpick().pools(keys::with_keys(pool_of(&pods), [])).run(1).await;
    for expected in [200, 503] {
        eventually(async || {
            let on_own_port = podpick.send(get("/podpick/ready")).await.status;
            let statuses = [on_own_port, send(podpick.admin, get("/readyz/usable")).await.status];
            if statuses == [expected; 2] { Ok(()) } else { Err(format!("{statuses:?}")) }
        })
        .await;
        pods.clear();
    }
}

#[tokio::test]
async fn status_names_an_alias_that_leads_to_no_model() {
    let pods = pods(1);
    let pool = json!({"name": "p", "endpoints": [pods[0].address()], "aliases": {"a": "sim", "b": "smi"}});
    let controller = podpick().pools(json!({"pools": [pool]})).controller().await;
    let expected = "an alias or rewrite leads to the model smi, which none of its endpoints lists";
    controller.until(|status| status.pool("p")["warnings"] == json!([expected])).await;
}
