//! Conversations keep their server, and find there what podpick has predicted.

use podpick_harness::client::{CHAT, send};

use super::apis::reported;
use super::*;

const CONVERSATIONS: usize = 3;
const TURNS: usize = 3;

pub async fn check_conversations(engine: &Engine, podpick: &Podpick, servers: &[Server; 2]) {
    let before = podpick.status().await;
    let ours = converse("picked", || podpick.address).await;
    for served in &ours.servers {
        assert!(
            served[0].is_some() && served.iter().all(|server| *server == served[0]),
            "{:?}",
            ours.servers
        );
    }
    if !engine.tells_cached_tokens {
        return report_lack(engine, "a count of cached tokens to compare predictions with");
    }
    let cached_before = before.total("cachedTokens");
    let after = podpick.until(|status| status.total("cachedTokens") == cached_before + ours.cached).await;
    let predicted = after.total("predictedCachedTokens") - before.total("predictedCachedTokens");
    let mut turns = servers.iter().cycle();
    let round_robin = converse("in turn", || turns.next().unwrap().address).await;
    println!(
        "of {} prompt tokens, {} were cached and {predicted} predicted. Round robin had {} of {}",
        ours.prompt, ours.cached, round_robin.cached, round_robin.prompt
    );
    assert!(ours.cached > round_robin.cached && ours.cached.abs_diff(predicted) < ours.cached / 4);
}

#[derive(Default)]
struct Outcome {
    /// For each conversation, the server of each turn as podpick names it.
    servers: [Vec<Option<String>>; CONVERSATIONS],
    prompt: u64,
    cached: u64,
}

async fn converse(name: &str, mut address: impl FnMut() -> SocketAddr) -> Outcome {
    let mut outcome = Outcome::default();
    for turn in 0..TURNS {
        for (number, servers) in outcome.servers.iter_mut().enumerate() {
            let mut body = chat_about(&text(&format!("{number} {name}"), 400), true);
            for earlier in 0..turn {
                let messages = body["messages"].as_array_mut().unwrap();
                messages.push(json!({"role": "assistant", "content": "Counted."}));
                messages.push(json!({"role": "user", "content": format!("And on bank {earlier}?")}));
            }
            let reply = send(address(), request(CHAT, KEY, body)).await.ok();
            let [prompt, _, cached] = reported(&reply.text());
            outcome.prompt += prompt.unwrap();
            outcome.cached += cached.unwrap_or(0);
            servers.push(reply.header(SERVED).map(str::to_owned));
        }
    }
    outcome
}
