//! The alert rules, the dashboard, and the page in a real browser.

use std::collections::BTreeSet;
use std::process::Command;

use podpick_harness::browser::{REBOUND_HOST, Tab, chromium};
use podpick_harness::client::{CHAT, chat, chat_body, post, send};
use podpick_harness::podpick::Finished;
use podpick_harness::{given, pods, repository};
use podpick_sim::Fault;
use serde_json::{Value, json};

use crate::*;

fn promtool(args: &[&str]) {
    Finished::from(Command::new(given("PROMTOOL")).current_dir(repository()).args(args).output().unwrap())
        .ok();
}

fn read(name: &str) -> String {
    std::fs::read_to_string(repository().join("deploy/monitoring").join(name)).unwrap()
}

#[test]
#[ignore = "needs promtool: make test-monitoring"]
fn the_rules_and_the_dashboards_queries_pass_promtool() {
    promtool(&["check", "rules", "deploy/monitoring/alerts.yaml"]);
    promtool(&["test", "rules", "tests/e2e/alerts.yaml"]);
    let dashboard: Value = serde_json::from_str(&read("dashboard.json")).unwrap();
    let queries =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let as_rule = |query: &Value| json!({"record": "panel", "expr": query["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let (rules, file) = (queries.map(as_rule).collect::<Vec<_>>(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, json!({"groups": [{"name": "panels", "rules": rules}]}).to_string()).unwrap();
    promtool(&["check", "rules", file.path().to_str().unwrap()]);
}

#[tokio::test]
async fn the_rules_and_the_dashboard_use_only_metrics_that_exist() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    podpick.send(chat("otters", 1)).await.ok();
    podpick
        .until(|status| {
            status.total("outputTokens") > 0 && status.endpoints().all(|pod| pod["load"].is_object())
        })
        .await;
    let names = |text: &str| -> BTreeSet<String> {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        words
            .filter(|word| word.starts_with("podpick_") || word.starts_with("inference_"))
            .map(String::from)
            .collect()
    };
    let page = send(podpick.admin, get("/metrics")).await.text();
    let samples = page.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    // That one needs a cluster. kube::life_cycle finds its sample.
    let unseen = &names(&(read("alerts.yaml") + &read("dashboard.json"))) - &names(&samples);
    assert_eq!(Vec::from_iter(unseen), ["podpick_gateway_missing"]);
    let mut buckets = samples.lines().filter(|line| line.starts_with("podpick_first_token_seconds_bucket"));
    assert!(buckets.next_back().unwrap().contains("le=\"+Inf\""), "{samples}");
    assert!(samples.contains("reason=\"no_endpoints\""));
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn the_page_shows_pods_gateways_fallbacks_and_warnings_with_hostile_names_as_text() {
    const HOSTILE: &str =
        "<img src=x onerror=\"document.title='owned'\"></td><script>document.title='owned'</script>";
    let pods = pods(2);
    let endpoints = json!([{"address": pods[0].address(), "name": HOSTILE}, {"address": pods[1].address(), "name": "plain"}]);
    let podpick =
        podpick().pools(json!({"pools": [{"name": "llama", "endpoints": endpoints}]})).run(WORKERS).await;
    let history = async || send(podpick.admin, get("/history")).await.text();
    eventually(async || {
        Some(history().await).filter(|text| text.contains("inFlight")).ok_or("no history".into())
    })
    .await;
    let mut body = chat_body("otters", 1);
    body["model"] = json!(HOSTILE);
    let home = podpick.send(post(CHAT, body.to_string())).await.ok().pod();
    pod_at(&pods, home).set_fault(Fault::Status(503));
    podpick.send(post(CHAT, body.to_string())).await.ok();
    podpick.write("pools.yaml", "pools: [<b>");
    podpick.until(|status| status.total("fallbacks") == 1 && status.0["errors"][0].is_string()).await;
    pod_at(&pods, home).set_fault(Fault::Asleep);
    podpick.until(|status| status.endpoint(home)["state"] == "asleep").await;
    // Only the controller's history can give a plot a second point so soon after the page has opened.
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;

    let mut browser = chromium(&podpick.folder().join("browser"));
    browser.args(["--virtual-time-budget=2500", "--dump-dom", &format!("http://{}/", podpick.admin)]);
    let dom = Finished::from(
        tokio::time::timeout(podpick_harness::PATIENCE, browser.output()).await.unwrap().unwrap(),
    )
    .ok();
    let main = dom.split_once("<main>").unwrap().1.split_once("</main>").unwrap().0;
    let escaped = HOSTILE.replace('<', "&lt;").replace('>', "&gt;");
    let expected = [
        &format!("<td class=\"\">{escaped}"),
        &format!("Models served: {escaped} (2)"),
        "Pool llama",
        "<polyline",
        " ms<svg",
        "It gets no requests until it is woken.",
        ">current<",
        "served 1 in another's place",
        "pools.yaml",
    ];
    for text in &expected {
        assert!(main.contains(text), "no {text} in {main}");
    }
    let mut lines = main.split("points=\"").skip(1).map(|rest| rest.split('"').next().unwrap());
    assert!(lines.any(|points| points.matches(',').count() > 1), "the page has no past: {main}");
    assert!(
        dom.contains("<title>podpick</title>") && !main.contains("<img") && !main.contains("<script"),
        "{dom}"
    );
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn the_page_asks_for_the_token_once_and_keeps_it_out_of_urls() {
    let pods = pods(1);
    let setup = podpick().pools(pool_of(&pods)).file("token", "correct-horse");
    let controller = setup.args(["--token-file=token"]).controller().await;
    let url = format!("http://{}/", controller.admin);
    let mut tab = Tab::open(&controller.folder().join("browser"), &url).await;
    tab.until_it_shows("This controller needs its token").await;

    for (token, expected) in [("wrong", "That token is wrong."), ("correct-horse", "Pool llama")] {
        tab.evaluate(&format!("document.querySelector('input').value = '{token}'")).await;
        tab.evaluate("document.querySelector('button').click()").await;
        tab.until_it_shows(expected).await;
    }
    let urls = tab.evaluate("location.href + performance.getEntries().map(entry => entry.name)").await;
    assert!(urls.as_str().is_some_and(|urls| urls.contains("/status") && !urls.contains("horse")), "{urls}");

    tab.evaluate("document.body.innerText = ''; location.reload()").await;
    tab.until_it_shows("Pool llama").await;
    assert_eq!(tab.evaluate("document.querySelector('form').hidden").await, true);
}

#[tokio::test]
#[ignore = "needs Chromium: make test-monitoring"]
async fn a_page_whose_name_resolves_to_the_admin_port_can_read_nothing() {
    let pods = pods(1);
    let controller = podpick().pools(pool_of(&pods)).controller().await;
    let url = format!("http://{REBOUND_HOST}:{}/", controller.admin.port());
    let mut tab = Tab::open(&controller.folder().join("browser"), &url).await;
    tab.until_it_shows("is not this port's own").await;
    for path in ["status", "history", "metrics"] {
        for headers in ["{}", "{'accept-language': ''}"] {
            let script = format!("fetch('{path}', {{headers: {headers}}}).then(response => response.status)");
            assert_eq!(tab.evaluate(&script).await, 403, "{path} with {headers}");
        }
    }
}
