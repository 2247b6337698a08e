//! The command line, and how `podpick run` looks after its Envoys.

use nix::sys::signal::Signal;
use podpick_harness::client::{chat, send};
use podpick_harness::process::{is_running, send_signal};
use podpick_harness::{envoy, free_address, pods};

use crate::*;

#[tokio::test]
async fn endpoints_may_be_names_and_urls_and_each_listener_gets_an_envoy() {
    let pods = pods(2);
    let (by_name, by_url) =
        (format!("localhost:{}", pods[0].address().port()), format!("http://{}/", pods[1].address()));
    let second = free_address();
    let endpoints =
        [&by_name, &by_url, &pods[1].address().to_string()].map(|address| format!("--endpoint={address}"));
    let podpick = podpick().args(endpoints).args(["--listen", &second.to_string()]).run(1).await;
    for address in [podpick.address, second] {
        send(address, chat("otters", 1)).await.ok();
    }
    let status = podpick.until(|status| status.total("served") == 2).await;
    assert_eq!((status.addresses("default"), status.gateways().len()), (sorted(&pods), 2));

    let text = podpick.ask(&["status"]).ok();
    assert!(
        text.contains("pool default: 2 ready") && text.contains(&by_name) && text.contains("current"),
        "{text}"
    );
    let json: serde_json::Value = serde_json::from_str(&podpick.ask(&["status", "--json"]).ok()).unwrap();
    assert_eq!(json["version"], status.0["version"]);
    let metrics = send(podpick.admin, get("/metrics")).await.ok().text();
    assert!(metrics.contains("inference_pool_ready_pods{name=\"default\"} 2\n"), "{metrics}");
}

#[tokio::test]
#[cfg_attr(not(target_os = "linux"), ignore = "only Linux ends a child with its killed parent")]
async fn run_leaves_no_envoy_behind_however_it_is_stopped() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGKILL] {
        let mut podpick = podpick().pools(pool_of(&[])).run(1).await;
        let envoy = envoy::real_pid(podpick.status().await.envoy().unwrap().1);
        assert!(is_running(envoy));
        podpick.process.signal(signal);
        let exit =
            eventually(async || podpick.process.exit_status().ok_or("podpick still runs".into())).await;
        if signal == Signal::SIGKILL {
            eventually(async || if is_running(envoy) { Err("Envoy still runs".into()) } else { Ok(()) })
                .await;
        } else {
            assert!(exit.success() && !is_running(envoy));
            assert_eq!(
                std::fs::read_dir(podpick.folder()).unwrap().count(),
                1,
                "only the pools file is left"
            );
        }
    }
}

#[tokio::test]
async fn run_replaces_an_envoy_that_dies() {
    let pods = pods(1);
    let mut podpick = run(&pods).await;
    let (_, first) = podpick.status().await.envoy().unwrap();
    send_signal(envoy::real_pid(first), Signal::SIGKILL);
    podpick.until(|status| status.envoy().is_some_and(|(_, pid)| pid != first)).await;
    podpick.until_ok("/readyz").await;
    podpick.send(chat("otters", 1)).await.ok();
}

#[test]
fn a_mistake_at_start_gets_a_message_that_says_what_to_do() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (taken, free, envoy) = (taken.local_addr().unwrap().to_string(), "127.0.0.1:0", envoy::program());
    let setup = podpick().file("bad.yaml", "pools:\n- nam: a\n").file("bad.json", r#"{"maxEndpoints": 0}"#);
    let run = |envoy: &str, listen: &str, admin: &str, more: &[&str]| {
        setup
            .output([&["run", "--envoy", envoy, "--listen", listen, "--admin", admin], more].concat())
            .error()
    };
    let (envoy, endpoint) = (envoy.to_str().unwrap(), "--endpoint=127.0.0.1:1");
    for (message, expected) in [
        (run(envoy, &taken, free, &[endpoint]), "choose another with --listen"),
        (run(envoy, free, &taken, &[endpoint]), "choose another with --admin"),
        (run("/no/envoy", free, free, &[endpoint]), "Install Envoy"),
        (run(envoy, free, free, &[]), "--file"),
        (run(envoy, free, free, &["--endpoint=gpu-1"]), "needs a port"),
        (run(envoy, free, free, &["--pools=missing.yaml"]), "missing.yaml: No such file"),
        (run(envoy, free, free, &["--pools=bad.yaml"]), "bad.yaml: line 2"),
        (run(envoy, free, free, &[endpoint, "--config=bad.json"]), "from 1 to 16"),
        (setup.output(["status", "--admin", &free_address().to_string()]).error(), "Connection refused"),
    ] {
        assert!(message.contains(expected), "expected {expected:?} in {message:?}");
    }
}
