//! `podpick run` through changes, bad reloads and its own end.

use http_body_util::BodyExt;
use nix::sys::signal::Signal;
use podpick_harness::client::{Connection, chat, send, streamed_chat, try_send};
use podpick_harness::process::send_signal;
use podpick_harness::traffic::Traffic;
use podpick_harness::{envoy, pods, pods_with};
use podpick_sim::Options;
use serde_json::json;

use crate::*;

async fn until_error(podpick: &Podpick, words: &str) {
    podpick.until(|status| status.0["errors"].to_string().contains(words)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn adding_renaming_and_removing_pools_under_load_fails_no_request() {
    let pods = pods(3);
    let pool = |name: String, model: &str, pod: &Pod| json!({"name": name, "models": [model], "endpoints": [pod.address()]});
    let podpick =
        podpick().pools(json!({"pools": [pool("first".into(), "sim", &pods[0])]})).run(WORKERS).await;
    let traffic = Traffic::start(podpick.address);
    for change in 0..12 {
        let name = format!("name-{change}");
        let mut pools = vec![pool(name.clone(), "sim", &pods[change % 2])];
        if change % 3 != 2 {
            pools.insert(0, pool(format!("other-{change}"), "other", &pods[2]));
        }
        podpick.write("pools.yaml", json!({"pools": pools}));
        podpick.until(|status| status.pool(&name).is_object()).await;
        podpick.ask(&["wait"]).ok();
        traffic.advance(20).await;
    }
    traffic.stop().await;
    assert_eq!(pods[2].received(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_signal_lets_streams_finish_until_the_grace_is_over_or_another_comes() {
    let pods = pods_with(1, Options { time_scale: 1.0, ..Options::default() });
    for (grace, tokens, signals_twice) in
        [("30s", 300, false), ("300ms", 100_000, false), ("1h", 100_000, true)]
    {
        let mut podpick = podpick().pools(pool_of(&pods)).args(["--grace", grace]).run(2).await;
        let mut connection = Connection::open(podpick.address, false).await.unwrap();
        let events = connection.begin(streamed_chat("otters", tokens)).await.unwrap().into_body();
        podpick.process.signal(Signal::SIGTERM);
        if signals_twice {
            eventually(async || {
                let is_closed = try_send(podpick.address, chat("late", 1)).await.is_err();
                let reply = send(podpick.admin, get("/readyz")).await;
                if is_closed && reply.status == 503 { Ok(()) } else { Err(reply.text()) }
            })
            .await;
            podpick.process.signal(Signal::SIGINT);
        }
        let is_whole =
            events.collect().await.is_ok_and(|body| body.to_bytes().ends_with(b"data: [DONE]\n\n"));
        assert_eq!(is_whole, tokens == 300, "--grace {grace}");
        assert!(
            eventually(async || podpick.process.exit_status().ok_or("it still runs".into())).await.success()
        );
    }
}

#[tokio::test]
async fn reloads_and_restarts_work_without_the_temporary_folder_and_with_any_character() {
    let pods = pods(3);
    let podpick = podpick().pools(pool_of(&pods)).config("{}").run(2).await;
    let remove_folder = || {
        let paths = std::fs::read_dir(podpick.folder()).unwrap().map(|entry| entry.unwrap().path());
        assert_eq!(
            paths.filter(|path| path.is_dir()).map(|path| std::fs::remove_dir_all(path).unwrap()).count(),
            1
        );
    };
    let until_list_has = async |length: usize| {
        eventually(async || {
            let reply =
                try_send(podpick.address, chat("otters", 1)).await.map_err(|error| error.to_string())?;
            let is_done = reply.status == 200 && list_seen_by(pod_at(&pods, reply.pod())).len() == length;
            if is_done { Ok(()) } else { Err(reply.text()) }
        })
        .await;
    };
    remove_folder();
    let odd = r#""a\u007f\u0085\u2028\ufffe\ud83d\ude00 ${x}'""#;
    podpick.write("config.json", format!(r#"{{"maxEndpoints": 2, "selector": {{"matchExpressions": [{{"key": {odd}, "operator": "DoesNotExist"}}]}}}}"#));
    until_list_has(2).await;
    remove_folder();
    send_signal(envoy::real_pid(podpick.status().await.envoy().unwrap().1), Signal::SIGKILL);
    until_list_has(2).await;
}

#[tokio::test]
async fn a_file_that_is_caught_half_written_leaves_the_last_good_state() {
    let pods = pods(2);
    let whole = format!(
        "pools:\n- name: spare\n  endpoints:\n- name: llama\n  models: [sim]\n  endpoints:\n  - {}\n",
        pods[0].address()
    );
    let podpick = podpick().pools(&whole).config("maxEndpoints: 1").run(2).await;
    for (text, words) in [
        (whole.rsplit_once("  - ").unwrap().0, "ends at `endpoints:`"),
        ("pools:\n", "ends at `pools:`"),
        ("pools:\n- name: llama\n  endpoints:\n  models: [sim]\n", "has no value"),
        ("", "the file is empty"),
    ] {
        podpick.write("pools.yaml", text);
        until_error(&podpick, words).await;
        podpick.send(chat("otters", 1)).await.ok();
    }
    podpick.write("pools.yaml", format!("{whole}  - {}\n", pods[1].address()));
    podpick.until(|status| status.pool("llama")["ready"] == 2 && status.0["errors"][0].is_null()).await;

    for (text, words) in
        [("\n", "config.json: the file is empty"), ("flowControl:\n", "ends at `flowControl:`")]
    {
        podpick.write("config.json", text);
        until_error(&podpick, words).await;
        assert_eq!(list_seen_by(pod_at(&pods, podpick.send(chat("otters", 1)).await.ok().pod())).len(), 1);
    }
    podpick.write("pools.yaml", "pools:\n- name: llama\n  endpoints: []\n");
    podpick.until(|status| status.pool("llama")["ready"] == 0).await;
}

#[tokio::test]
async fn what_envoy_rejects_shows_in_status_until_it_is_mended() {
    let pods = pods(1);
    let podpick = run(&pods).await;
    let mut pools = pool_of(&pods);
    let broken = json!({"name": "b", "models": ["b"], "endpoints": [], "tls": {"caFile": "missing.pem"}});
    pools["pools"].as_array_mut().unwrap().push(broken);
    podpick.write("pools.yaml", pools);
    until_error(&podpick, "rejected its new clusters").await;
    podpick.send(chat("otters", 1)).await.ok();
    podpick.write("pools.yaml", pool_of(&pods));
    podpick.until(|status| status.0["errors"][0].is_null()).await;
}

#[tokio::test]
async fn a_cordoned_pod_keeps_its_conversations_and_can_be_waited_for() {
    let pods = pods_with(2, Options { time_scale: 1.0, ..Options::default() });
    let podpick = run(&pods).await;
    let mut connection = Connection::open(podpick.address, false).await.unwrap();
    let stream = connection.begin(streamed_chat("otters", 100_000)).await.unwrap();
    let home: SocketAddr = stream.headers()["x-sim-pod"].to_str().unwrap().parse().unwrap();
    let wait = |timeout| podpick.ask(&["wait", "--idle", &home.to_string(), "--timeout", timeout]);
    assert!(wait("0").error().contains("is not cordoned"));

    let entry = |pod: &Pod| json!({"address": pod.address(), "cordoned": pod.address() == home});
    podpick.write(
        "pools.yaml",
        json!({"pools": [{"name": "llama", "endpoints": Vec::from_iter(pods.iter().map(entry))}]}),
    );
    podpick.until(|status| status.endpoint(home)["cordoned"] == true && status.is_current()).await;
    for topic in 0..10 {
        let pod = podpick.send(chat(topic, 1)).await.ok().pod();
        assert!(!list_seen_by(pod_at(&pods, pod)).contains(&home));
    }
    assert!(wait("0").error().contains("still has"));
    drop((stream, connection));
    podpick.until(|status| status.total("inFlight") == 0).await;
    assert_eq!(podpick.send(chat("otters", 2)).await.ok().pod(), home);
    wait("30s").ok();
}

#[test]
fn check_agrees_with_run_in_a_users_words() {
    let check = |text: String| podpick().file("file.yaml", text).output(["check", "file.yaml"]);
    let aliases: String =
        (2..300).map(|port| format!("  - {{address: 'a:{port}', labels: *gpu}}\n")).collect();
    check(format!(
        "pools:\n- name: a\n  endpoints:\n  - {{address: 'a:1', labels: &gpu {{gpu: h100}}}}\n{aliases}"
    ))
    .ok();
    let pools: String = (0..1100).map(|n| format!("- {{name: p{n}, endpoints: []}}\n")).collect();
    assert!(check(format!("pools:\n{pools}")).error().contains("at most 1024 pools"));
    assert!(check("retryOn: 5xxx".into()).stderr.contains("Envoy ignores `5xxx`"));
    for (text, words) in [
        ("pools:\n- name:\n  endpoints: []", "a value is missing"),
        ("pools:\n- name: a\n  endpoints: a:1", "expected a list"),
        ("pools:\n- name: [a]\n  endpoints: []", "expected a single value"),
        ("saturation: 3", "expected keys with values"),
    ] {
        let error = check(text.into()).error();
        assert!(error.contains(words), "{error}");
    }
}
