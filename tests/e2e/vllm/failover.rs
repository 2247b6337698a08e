//! A real server's engine freezes, and then the server is killed.

use std::time::Instant;

use futures::future::join_all;
use nix::sys::signal::Signal;
use podpick_harness::process::send_signal;

use super::*;

/// Eight new conversations at once, of which half stream. All must get a whole answer.
async fn burst(podpick: &Podpick, name: &str) {
    let ask = async |n: usize| {
        let stream = n.is_multiple_of(2);
        let reply = podpick.send(request(CHAT, KEY, chat_about(&format!("{name} {n}"), stream))).await.ok();
        assert_eq!(reply.text().matches(r#""total_tokens""#).count(), 1, "{reply:?}");
    };
    // The order gives each server both kinds.
    join_all([0, 2, 1, 3, 4, 6, 5, 7].map(ask)).await;
}

async fn failed_attempts(podpick: &Podpick, server: &Server, more_than: u64) -> u64 {
    let failed = |status: &podpick_harness::podpick::Status| {
        status.endpoint(server.address)["failed"].as_u64().unwrap()
    };
    failed(&podpick.until(|status| failed(status) > more_than && status.total("inFlight") == 0).await)
        - more_than
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs vLLM: make test-vllm VLLM=path"]
async fn no_request_without_a_token_fails_when_an_engine_freezes_or_a_server_is_killed() {
    let mut servers = [Server::start(0, &[KEY]), Server::start(1, &[KEY])];
    for server in &mut servers {
        server.until_ready().await;
    }
    let mut gateways = Vec::new();
    for module in ["wasm", "native"] {
        let podpick = run_before(&servers, module).await;
        burst(&podpick, "warm").await;
        servers[0].signal_engine(Signal::SIGSTOP);
        let start = Instant::now();
        burst(&podpick, "frozen").await;
        let (took, moved) = (start.elapsed(), failed_attempts(&podpick, &servers[0], 0).await);
        println!(
            "{module}, a frozen engine: {moved} of 8 requests moved, and the last ended after {took:.1?}"
        );
        servers[0].signal_engine(Signal::SIGCONT);
        eventually(async || {
            burst(&podpick, &format!("{:?}", start.elapsed())).await;
            let state = podpick.status().await.endpoint(servers[0].address)["state"].clone();
            if state == "ok" { Ok(()) } else { Err(format!("it is {state}")) }
        })
        .await;
        gateways.push((module, podpick, moved));
    }

    // With its engine stopped, none of the requests on it can have a token when it dies.
    servers[0].signal_engine(Signal::SIGSTOP);
    let kill = async {
        for (_, podpick, _) in &gateways {
            podpick.until(|status| status.endpoint(servers[0].address)["inFlight"].as_u64() > Some(0)).await;
        }
        servers[0].signal_engine(Signal::SIGKILL);
        send_signal(servers[0].process.pid(), Signal::SIGKILL);
    };
    tokio::join!(join_all(gateways.iter().map(|(module, podpick, _)| burst(podpick, module))), kill);
    for (module, podpick, before) in &gateways {
        println!(
            "{module}, a killed server: {} of 8 requests moved",
            failed_attempts(podpick, &servers[0], *before).await
        );
    }
}
