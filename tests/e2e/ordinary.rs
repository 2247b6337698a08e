//! Servers and clients as people have them: behind proxies, with jobs and large media, and with odd habits.

use podpick_harness::client::{CHAT, chat, chat_body, post, streamed_chat, with_header};
use podpick_harness::{pods, pods_with};
use podpick_sim::{Fault, Flavor, Options, Site};
use serde_json::{Value, json};

use crate::*;

fn pod_behind(host: &'static str, base_path: &'static str) -> Pod {
    pods_with(1, Options { site: Some(Site { host, base_path }), ..Options::default() }).remove(0)
}

fn pod_of(model: &str, context_tokens: usize) -> Pod {
    let options =
        Options { model: Some(model.into()), context_tokens: Some(context_tokens), ..Options::default() };
    pods_with(1, options).remove(0)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_behind_a_proxy_is_asked_under_its_own_name_and_path_on_every_attempt() {
    let pods = [pod_behind("localhost", "/llm/small"), pod_behind("127.0.0.1", "/llm/small")];
    let [first, second] = pods.each_ref().map(|pod| pod.address().port());
    let urls = [format!("http://localhost:{first}/llm/small/v1"), format!("127.0.0.1:{second}/llm/small/")];
    let podpick = podpick().args(urls.map(|url| format!("--endpoint={url}"))).run(WORKERS).await;
    podpick
        .until(|status| status.endpoints().all(|pod| pod["load"].is_object() && pod["models"][0] == "sim"))
        .await;
    let ask = async || {
        let request = post("/v1/chat/completions?a=%20b", chat_body(0, 5).to_string());
        podpick.send(with_header(request, "host", "llm.example.test")).await.ok().pod()
    };
    let home = pod_at(&pods, ask().await);
    assert_eq!(home.last_request().unwrap().query.as_deref(), Some("a=%20b"));
    home.set_fault(Fault::Status(503));
    assert_ne!(ask().await, home.address());
    assert_eq!(home.received(), 2);
    home.set_fault(Fault::None);
    assert!(podpick.ask(&["send", "GET", "/v1/models"]).ok().matches("\"sim\"").count() >= 2);
}

#[tokio::test]
async fn a_request_that_falls_back_has_the_path_of_the_fallback_pool_alone() {
    let pod = pod_behind("localhost", "/api");
    let pools = json!({"pools": [
        {"name": "own", "endpoints": [format!("{}/own", podpick_harness::free_address())], "fallback": {"pool": "hosted"}},
        {"name": "hosted", "endpoints": [format!("http://localhost:{}/api/v1", pod.address().port())]},
    ]});
    let podpick = podpick().pools(pools).run(WORKERS).await;
    podpick.until(|status| status.pool("own")["endpoints"][0]["state"] == "silent").await;
    assert_eq!(podpick.send(chat(0, 1)).await.ok().pod(), pod.address());
}

#[tokio::test]
async fn status_names_the_url_of_a_server_that_is_listed_under_the_wrong_path() {
    let pod = pod_behind("localhost", "/llm");
    let url = format!("http://localhost:{}/lm/v1", pod.address().port());
    let controller = podpick().args(["--endpoint", &url]).controller().await;
    controller
        .until(|status| status.pool("default")["warnings"].to_string().contains(&format!("{url}/models")))
        .await;
}

#[test]
fn endpoints_of_one_pool_with_different_paths_are_refused_with_both() {
    let pools =
        json!({"pools": [{"name": "p", "endpoints": ["http://proxy/gpu0/v1", "http://proxy/gpu1/v1"]}]});
    let error = podpick().file("pools.yaml", pools).output(["check", "pools.yaml"]).error();
    assert!(error.contains("same path") && error.contains("/gpu0") && error.contains("/gpu1"), "{error}");
}

#[tokio::test]
async fn a_metrics_page_is_followed_to_where_it_redirects() {
    let pods = pods_with(1, Options { redirects: true, ..Options::default() });
    pods[0].set_extra_load(3, 0);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    controller.until(|status| status.endpoint(pods[0].address())["load"]["waiting"] == 3).await;
}

#[tokio::test]
async fn a_servers_redirect_to_itself_leads_back_to_the_gateway() {
    let pods = pods_with(1, Options { redirects: true, ..Options::default() });
    let podpick = run(&pods).await;
    let reply = podpick.send(post("/v1/chat/completions/", chat_body(0, 1).to_string())).await;
    assert_eq!((reply.status, reply.header("location")), (307, Some(CHAT)));
}

#[tokio::test]
async fn a_pod_whose_sidecar_answers_for_a_dead_engine_is_absent_until_the_engine_is_back() {
    let pods = pods(2);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let until_state = async |state: &str| {
        controller
            .until(|status| {
                status.endpoints().all(|pod| pod["engine"] == "vllm")
                    && status.endpoint(pods[0].address())["state"] == state
            })
            .await
    };
    until_state("ok").await;
    pods[0].set_fault(Fault::EngineDown);
    until_state("loading").await;
    let (asked, health) = (pods[0].probes("/v1/models"), pods[0].probes("/health"));
    eventually(async || {
        if pods[0].probes("/v1/models") > asked + 2 { Ok(()) } else { Err("it is not asked again".into()) }
    })
    .await;
    assert_eq!(pods[0].probes("/health"), health, "the sidecar's word would bring it back");
    pods[0].set_fault(Fault::None);
    until_state("ok").await;
}

#[tokio::test]
async fn the_model_list_has_every_usable_name_with_its_limit_for_one_pool_and_for_many() {
    let pods = [pod_of("coder", 8192), pod_of("coder", 32_768), pod_of("small talk", 2048)];
    let rule = json!({"matches": [{"model": {"value": "auto"}}], "targets": [{"modelRewrite": "coder"}]});
    let pool = |name: &str, pods: &[Pod]| json!({"name": name, "endpoints": addresses(pods)});
    let with_rule = |mut pool: Value| {
        pool["rewrites"] = json!([rule]);
        pool
    };
    for pools in [
        json!([with_rule(pool("all", &pods))]),
        json!([with_rule(pool("a", &pods[..2])), pool("b", &pods[2..])]),
    ] {
        let podpick = podpick().pools(json!({"pools": pools})).run(1).await;
        eventually(async || {
            let list = podpick.send(get("/v1/models")).await.ok().json();
            let limit = |card: &Value| json!([card["id"], card["max_model_len"], card["owned_by"]]);
            let limits = Value::from_iter(list["data"].as_array().unwrap().iter().map(limit));
            let expected =
                json!([["auto", 32_768, "vllm"], ["coder", 32_768, "vllm"], ["small talk", 2048, "vllm"]]);
            if limits == expected { Ok(()) } else { Err(list.to_string()) }
        })
        .await;
    }
}

#[tokio::test]
async fn polls_for_a_video_go_straight_to_the_pod_that_has_the_job() {
    let pods = pods(4);
    let podpick = run(&pods).await;
    let mut jobs = Vec::new();
    for _ in 0..4 {
        let mut request = post(
            "/v1/videos",
            "--b\r\nContent-Disposition: form-data; name=\"prompt\"\r\n\r\na kite\r\n--b--\r\n",
        );
        request.headers_mut().insert("content-type", "multipart/form-data; boundary=b".parse().unwrap());
        jobs.push(podpick.send(request).await.ok());
    }
    podpick.until(|status| status.total("served") == 4 && status.total("inFlight") == 0).await;
    for job in jobs.iter().rev() {
        for tail in ["", "/content"] {
            let path = format!("/v1/videos/{}{tail}", job.json()["id"].as_str().unwrap());
            assert_eq!(podpick.send(get(&path)).await.ok().pod(), job.pod());
        }
    }
    assert_eq!(pods.iter().map(Pod::received).sum::<u64>(), 12);
}

#[tokio::test]
async fn a_prompt_over_the_default_cap_is_passed_on_if_any_pod_could_take_it() {
    let body = bytes::Bytes::from(format!(r#"{{"model": "sim", "video": "{}"}}"#, "QUJD".repeat(9 << 20)));
    let pods = pods_with(1, Options { hollow: true, ..Options::default() });
    let podpick = run(&pods).await;
    let reply = podpick.send(post(CHAT, body.clone())).await.ok();
    assert_eq!(reply.json()["usage"]["prompt_tokens"], body.len() / 4);

    let pods = [pod_of("sim", 4096), pod_of("other", 4096)];
    let podpick = run(&pods).await;
    eventually(async || {
        let list = podpick.send(get("/v1/models")).await.ok().json();
        if list["data"][1].is_object() { Ok(()) } else { Err(list.to_string()) }
    })
    .await;
    let declared = with_header(post(CHAT, ""), "content-length", body.len().to_string());
    assert_eq!(podpick.send(declared).await.status, 413);
}

#[tokio::test]
async fn the_upgrades_that_java_clients_offer_are_ignored() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    for offer in ["TLS/1.2", "h2c"] {
        let request = with_header(with_header(get("/v1/models"), "connection", "Upgrade"), "upgrade", offer);
        assert_eq!(podpick.send(request).await.ok().json()["data"][0]["id"], "sim");
    }
}

#[tokio::test]
async fn a_server_that_closes_connections_unannounced_fails_no_request_and_others_keep_theirs() {
    let pod = |flavor, model: &str| {
        pods_with(1, Options { flavor, model: Some(model.into()), ..Options::default() }).remove(0)
    };
    let (closing, on_h2c, lasting) =
        (pod(Flavor::LlamaCpp, "sim"), pod(Flavor::LlamaCpp, "b"), pod(Flavor::Vllm, "c"));
    let pools = json!({"pools": [
        {"name": "a", "endpoints": [closing.address()]},
        {"name": "b", "endpoints": [on_h2c.address()], "appProtocol": "h2c"},
        {"name": "c", "endpoints": [lasting.address()]},
    ]});
    let podpick = podpick().pools(pools).run(1).await;
    eventually(async || {
        let listed = podpick.send(get("/v1/models")).await.json();
        if listed["data"].as_array().is_some_and(|models| models.len() == 3) {
            Ok(())
        } else {
            Err(listed.to_string())
        }
    })
    .await;
    for topic in 0..5 {
        podpick.send(streamed_chat(topic, 2)).await.ok();
    }
    assert_eq!(podpick.until(|status| status.total("served") == 5).await.total("failed"), 0);
    assert_eq!(closing.last_request().unwrap().headers["connection"], "close");
    for (pod, model) in [(on_h2c, "b"), (lasting, "c")] {
        podpick.send(post("/v1/completions", json!({"model": model, "prompt": "a"}).to_string())).await.ok();
        assert_eq!(pod.last_request().unwrap().headers.get("connection"), None);
    }
}
