//! What podpick reads of a server: its sizes, and the requests that others send it.

use podpick_harness::client::{CHAT, send};
use tokio::task::JoinSet;

use super::*;

pub async fn check_sizes(engine: &Engine, podpick: &Podpick, servers: &[Server; 2]) {
    let status = podpick.status().await;
    let pods = servers.each_ref().map(|server| status.endpoint(server.address));
    assert!(pods[0]["models"][0].as_str().unwrap().starts_with(MODEL));
    match engine.capacity_tokens {
        Some(tokens) => assert_eq!(pods[0]["load"]["capacityTokens"], tokens),
        None => report_lack(engine, "a report of its cache's size"),
    }
    if !engine.tells_context_limit {
        return report_lack(engine, "a context limit, and cuts long prompts short");
    }
    assert_eq!(
        pods.map(|pod| pod["contextTokens"].as_u64()),
        SIZES.map(|sizes| Some(sizes.context_tokens as u64))
    );
    let card = podpick.send(get("/v1/models")).await.ok().json()["data"][0].take();
    assert!(card["max_model_len"] == 2048 || card["meta"]["n_ctx"] == 2048, "{card}");
    for number in 0..2 {
        let fits_one = chat_about(&text(&format!("Long {number}"), 1100), false);
        let reply = podpick.send(request(CHAT, KEY, fits_one)).await.ok();
        assert_eq!(reply.header(SERVED), Some(&*servers[1].address.to_string()));
    }
    let fits_none = podpick.send(request(CHAT, KEY, chat_about(&text("Too long", 3000), false))).await;
    assert_eq!(fits_none.status, 400, "{fits_none:?}");
    let status = podpick.until(|status| status.total("inFlight") == 0).await;
    assert_eq!((status.total("failed"), status.total("fallbacks")), (0, 0));
}

/// Each follows the last at once, so it meets any connection that the server is about to close.
pub async fn check_streams_in_a_row(podpick: &Podpick) {
    let client = async |name: usize| {
        for _ in 0..20 {
            podpick.send(request(CHAT, KEY, chat_about(&format!("Client {name}"), true))).await.ok();
        }
    };
    futures::future::join_all((0..3).map(client)).await;
    assert_eq!(podpick.until(|status| status.total("inFlight") == 0).await.total("failed"), 0);
}

pub async fn check_gauges(engine: &Engine, podpick: &Podpick, server: &Server) {
    if !engine.tells_load {
        return report_lack(engine, "gauges of its load");
    }
    let until_load = async |running: u64, waiting: u64| {
        podpick
            .until(|status| {
                let load = &status.endpoint(server.address)["load"];
                load["running"] == running && load["waiting"] == waiting
            })
            .await
    };
    // One by one, because llama.cpp can leave a connection unread when several arrive at once.
    let mut around_podpick = JoinSet::new();
    for (running, waiting) in [(1, 0), (2, 0), (2, 1), (2, 2), (2, 3)] {
        around_podpick.spawn(send(server.address, long_stream(900)));
        until_load(running, waiting).await;
    }
    around_podpick.shutdown().await;
    until_load(0, 0).await;
}
