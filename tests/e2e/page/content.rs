//! What the page says of pools, teams and requests.

use podpick_harness::kube::objects::{pod, pool};
use podpick_harness::kube::{CONTROLLER, Cluster};
use podpick_harness::netns::{ipv4, isolated};
use podpick_harness::pods_with;
use podpick_sim::{Flavor, Options};

use super::*;
use crate::keys::{bearing, chat_with, entry, with_keys};

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn hostile_names_of_servers_teams_and_models_stay_text() {
    const HOSTILE: &str = "</td><img src=x onerror=\"document.title='owned'\"><script>";
    let pods = pods(2);
    let endpoints = pods.iter().map(|pod| json!({"address": pod.address(), "name": HOSTILE}));
    let file = json!({"pools": [{"name": "llama", "endpoints": Value::from_iter(endpoints), "aliases": {HOSTILE: "sim"}}]});
    let podpick = podpick().pools(with_keys(file, [entry(HOSTILE, "key", json!({}))])).run(WORKERS).await;
    let request = || bearing("key", chat_with(&format!("{HOSTILE}2")));
    let home = podpick.send(request()).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::Status(503));
    podpick.send(request()).await.ok();
    podpick.write("pools.yaml", "pools: [<b>");

    let mut tab = open(&podpick).await;
    tab.until(&column("fallbacks", "Failed on"), |names| *names == json!([HOSTILE])).await;
    for (section, title) in
        [("pool llama", "Server"), ("teams", "Team"), ("requests", "Team"), ("requests", "Model")]
    {
        tab.until(&column(section, title), |names| starts_with(&names[0], HOSTILE)).await;
    }
    tab.until_it_shows(&format!("Models: {HOSTILE}")).await;
    tab.until_it_shows("pools.yaml").await;
    let damage =
        tab.evaluate("[document.title, document.querySelectorAll('main :is(img, script, b)').length]").await;
    assert_eq!(damage, json!(["podpick", 0]));
    assert!(!tab.evaluate("document.body.innerText").await.to_string().contains("otters"));
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn each_pool_has_its_models_before_any_request_and_each_server_its_own_count_and_state() {
    let with_model = |model: &str| pods_with(2, Options { model: Some(model.into()), ..Options::default() });
    let (llamas, qwens) = (with_model("llama-8b"), with_model("qwen-32b"));
    let pools = json!([{"name": "a", "endpoints": addresses(&llamas)}, {"name": "b", "endpoints": addresses(&qwens)}]);
    let podpick = podpick().pools(json!({"pools": pools})).run(WORKERS).await;
    let mut tab = open(&podpick).await;
    for text in ["Models: llama-8b", "Models: qwen-32b", "policy default"] {
        tab.until_it_shows(text).await;
    }
    llamas[0].set_extra_load(0, 7);
    tab.until(&column("pool a", "Running"), |counts| *counts == json!(["7", "0"])).await;

    qwens[1].set_fault(Fault::Asleep);
    tab.until(&column("pool b", "State"), |states| starts_with(&states[0], "asleep")).await;
    for pod in &llamas {
        pod.set_extra_load(3, 7);
        pod.set_fault(Fault::Status(503));
    }
    tab.until(&column("pool a", "Waiting"), |counts| *counts == json!(["3", "3"])).await;
    podpick.send(chat_with("llama-8b")).await;
    tab.until(&column("pool a", "State"), |states| starts_with(&states[0], "full")).await;
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn only_streams_count_for_the_first_token_and_a_missing_count_is_not_zero() {
    let pods = pods_with(1, Options { flavor: Flavor::Ollama, ..Options::default() });
    let podpick = run(&pods).await;
    let mut tab = open(&podpick).await;
    podpick.send(chat("otters", 1)).await.ok();
    tab.until(&column("pool llama", "Cached"), |shares| *shares == json!(["not reported"])).await;
    let_it_refresh(&mut tab).await;
    assert_eq!(tab.evaluate(&column("pool llama", "First token")).await, json!(["–"]));
    podpick.send(streamed_chat("otters", 4)).await.ok();
    tab.until(&column("pool llama", "First token"), |times| times.to_string().contains(" ms")).await;
}

#[test]
#[ignore = "needs Chromium: make test-monitoring"]
fn a_standby_says_so_and_shows_its_leaders_pools_from_kubernetes() {
    isolated(async {
        let cluster = Cluster::start_installed().await;
        for namespace in ["a", "b"] {
            cluster.apply(pool(&format!("{namespace}/llama"), "llama", &[8000])).await;
        }
        cluster.apply_with_status(pod("a/one", "llama", ipv4(1))).await;
        let setup = || {
            podpick()
                .args(["--kube", "--lease=podpick/podpick"])
                .env("KUBECONFIG", cluster.kubeconfig(CONTROLLER).display())
        };
        let leader = setup().controller().await;
        leader.until(|status| status.0["leader"] == true).await;
        let _gateway = leader.gateway(1, &[]).await;
        let standby = setup().controller().await;

        let mut tab = open(&standby).await;
        for text in ["This replica is a standby", "Pool b/llama", "0 of 0 ready"] {
            tab.until_it_shows(text).await;
        }
        tab.until(&column("pool a/llama", "Server"), |names| starts_with(&names[0], "one")).await;
        tab.until(&column("gateways", "State"), |states| *states == json!(["current"])).await;
    });
}
