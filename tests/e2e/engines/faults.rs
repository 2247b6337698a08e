//! A server freezes, is killed, starts again and drains. No request that has had no token may fail.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use futures::future::join_all;
use http_body_util::BodyExt;
use nix::sys::signal::Signal;
use podpick_harness::PATIENCE;
use podpick_harness::client::{CHAT, Connection};

use super::apis::reported;
use super::server::LONGEST_START;
use super::*;

/// Eight new conversations at once, of which half stream unless `all_stream`. Each must get a whole answer.
async fn burst(podpick: &Podpick, all_stream: bool) {
    static NEXT_TOPIC: AtomicU32 = AtomicU32::new(0);
    let ask = async |n: usize| {
        let body = chat_about(
            &NEXT_TOPIC.fetch_add(1, Ordering::Relaxed).to_string(),
            all_stream || n.is_multiple_of(2),
        );
        let reply = podpick.send(request(CHAT, KEY, body)).await.ok();
        assert!(reported(&reply.text())[1] > Some(0), "{reply:?}");
    };
    // The order gives each server both kinds.
    join_all([0, 2, 1, 3, 4, 6, 5, 7].map(ask)).await;
}

async fn count(podpick: &Podpick, server: &Server, field: &str) -> u64 {
    podpick.status().await.endpoint(server.address)[field].as_u64().unwrap()
}

/// Sends bursts until the server is trusted, and has served some of one.
async fn until_serving(podpick: &Podpick, server: &Server) {
    let served = count(podpick, server, "served").await;
    let mut deadline = Instant::now() + LONGEST_START;
    loop {
        burst(podpick, false).await;
        let pod = podpick.status().await.endpoint(server.address).clone();
        if pod["state"] == "ok" && pod["served"].as_u64() > Some(served) {
            return;
        }
        if pod["state"] == "ok" {
            deadline = deadline.min(Instant::now() + PATIENCE);
        }
        assert!(Instant::now() < deadline, "it does not serve: {pod}");
        tokio::time::sleep(Duration::from_secs(2)).await;
    }
}

pub async fn freeze(engine: &Engine, podpick: &Podpick, server: &Server) {
    let freeze_by = async |what: &str, signal: fn(&Server, Signal), all_stream: bool| {
        let failed = count(podpick, server, "failed").await;
        signal(server, Signal::SIGSTOP);
        let start = Instant::now();
        burst(podpick, all_stream).await;
        println!("a frozen {what}: the last of 8 requests ended after {:.1?}", start.elapsed());
        podpick.until(|status| status.endpoint(server.address)["failed"].as_u64() > Some(failed)).await;
        signal(server, Signal::SIGCONT);
        until_serving(podpick, server).await;
    };
    until_serving(podpick, server).await;
    freeze_by("server", Server::signal_all, false).await;
    if !engine.has_worker {
        return report_lack(engine, "a worker that could freeze alone");
    }
    if !engine.counts_each_token {
        report_lack(engine, "a sign that its worker has frozen, for a request that does not stream");
    }
    freeze_by("worker", Server::signal_workers, !engine.counts_each_token).await;
}

pub async fn kill_and_restart(podpick: &Podpick, server: &mut Server) {
    let (address, failed) = (server.address, count(podpick, server, "failed").await);
    // Stopped, it gives none of its requests a token before it dies.
    server.signal_all(Signal::SIGSTOP);
    let kill = async {
        podpick.until(|status| status.endpoint(address)["inFlight"].as_u64() > Some(0)).await;
        server.kill();
    };
    tokio::join!(burst(podpick, false), kill);
    let is_gone = |pod: &Value| {
        pod["state"] == "silent" && pod["inFlight"] == 0 && pod["failed"].as_u64() > Some(failed)
    };
    let failed =
        podpick.until(|status| is_gone(status.endpoint(address))).await.endpoint(address)["failed"].as_u64();

    let start = Instant::now();
    server.restart();
    until_serving(podpick, server).await;
    println!("a restart: it served again after {:.0?}", start.elapsed());
    assert_eq!(Some(count(podpick, server, "failed").await), failed, "it got requests before it was ready");
}

pub async fn use_a_wrong_key(engine: &Engine, podpick: &Podpick, lacks_key: &Server) {
    if !engine.takes_several_keys {
        return report_lack(engine, "a second API key");
    }
    for n in 0..30 {
        podpick.send(request(CHAT, KEY_OF_ONE, chat_about(&format!("Hello {n}"), true))).await.ok();
    }
    let status = podpick.until(|status| status.endpoint(lacks_key.address)["state"] == "failing").await;
    assert_eq!(status.endpoint(lacks_key.address)["reason"], "answered 401");
}

pub async fn drain(engine: &Engine, podpick: &Podpick, server: &mut Server) {
    let mut connection = Connection::open(server.address, false).await.unwrap();
    let mut stream = connection.begin(long_stream(100)).await.unwrap().into_body();
    stream.frame().await.unwrap().unwrap();
    server.process.signal(Signal::SIGTERM);
    if engine.drains {
        send_until_it_has_gone(podpick, server).await;
        let rest = stream.collect().await.unwrap().to_bytes();
        assert_eq!(reported(&String::from_utf8_lossy(&rest))[1], Some(100));
    } else {
        report_lack(engine, "a drain: SIGTERM may end or stall the streams that it has");
        // llama.cpp stops computing at once, but does not exit while a client waits for a token.
        drop((stream, connection));
        send_until_it_has_gone(podpick, server).await;
    }
}

async fn send_until_it_has_gone(podpick: &Podpick, server: &mut Server) {
    let start = Instant::now();
    while server.process.exit_status().is_none() {
        burst(podpick, false).await;
        assert!(start.elapsed() < LONGEST_START, "requests keep it from draining");
    }
    burst(podpick, false).await;
}
