//! Real clients, and real model servers.

use podpick_harness::client::{CHAT, post, send, try_send};
use podpick_harness::podpick::Finished;
use podpick_harness::process::Process;
use podpick_harness::{free_address, given, pods, repository, tool};
use serde_json::json;

use crate::*;

#[tokio::test]
async fn the_official_python_clients_work_through_the_gateway() {
    let pods = pods(2);
    let pools = json!({"pools": [
        {"name": "a", "models": ["sim"], "endpoints": addresses(&pods), "rewrites": [{"matches": [{"model": {"value": "alias"}}], "targets": [{"modelRewrite": "sim"}]}]},
        {"name": "b", "models": ["other"], "endpoints": []},
    ]});
    let podpick = podpick().pools(pools).run(WORKERS).await;
    let mut python = tokio::process::Command::new("python3");
    python.arg(repository().join("tests/clients/official.py")).arg(format!("http://{}", podpick.address));
    python
        .env("PYTHONPATH", std::env::join_paths(["openai-package", "anthropic-package"].map(tool)).unwrap())
        .env("NO_PROXY", "*");
    Finished::from(python.output().await.unwrap()).ok();
    podpick.until(|status| status.total("served") == 11 && status.total("outputTokens") == 7 * 4).await;
}

/// Five conversations of four turns. Returns the prompt tokens and the cached ones, by the servers' own counts.
async fn converse(run: &str, mut address: impl FnMut() -> SocketAddr) -> (u64, u64) {
    let mut chats = ["otters", "comets", "violins", "glaciers", "bread"].map(|topic| (topic, Vec::new()));
    let (mut prompt, mut cached) = (0, 0);
    for turn in 0..4 {
        for (topic, messages) in &mut chats {
            messages.push(json!({"role": "user", "content": format!("{topic}, {run}, part {turn}: tell me one more fact. ").repeat(8)}));
            let reply = send(
                address(),
                post(CHAT, json!({"messages": messages, "max_tokens": 8, "temperature": 0}).to_string()),
            )
            .await
            .ok()
            .json();
            messages.push(reply["choices"][0]["message"].clone());
            prompt += reply["usage"]["prompt_tokens"].as_u64().unwrap();
            cached += reply["timings"]["cache_n"].as_u64().unwrap();
        }
    }
    (prompt, cached)
}

#[tokio::test]
#[ignore = "needs llama.cpp and a model: make test-llama LLAMA_SERVER=path MODEL=file.gguf"]
async fn two_real_llama_cpp_servers_cache_more_than_under_round_robin() {
    let servers = [(); 2].map(|()| {
        let (address, mut command) = (free_address(), std::process::Command::new(given("LLAMA_SERVER")));
        command.arg("--model").arg(given("MODEL")).args([
            "--host",
            "127.0.0.1",
            "--port",
            &address.port().to_string(),
        ]);
        (
            address,
            Process::start(command.args([
                "--metrics",
                "--parallel",
                "8",
                "--ctx-size",
                "16384",
                "--threads",
                "1",
                "--slot-prompt-similarity",
                "0.3",
            ])),
        )
    });
    for (address, _) in &servers {
        eventually(async || {
            try_send(*address, get("/health"))
                .await
                .ok()
                .filter(|reply| reply.status == 200)
                .ok_or("it is loading".into())
        })
        .await;
    }
    let podpick =
        podpick().args(servers.iter().map(|(address, _)| format!("--endpoint={address}"))).run(WORKERS).await;
    podpick.until(|status| status.endpoints().all(|pod| pod["load"]["engine"] == "llama.cpp")).await;
    let ours = converse("one", || podpick.address).await;
    let mut turns = servers.iter().cycle();
    let round_robin = converse("two", || turns.next().unwrap().0).await;
    println!("prompt and cached tokens: podpick {ours:?}, round robin {round_robin:?}");
    assert!(ours.1 > round_robin.1);
    podpick.until(|status| (status.total("promptTokens"), status.total("cachedTokens")) == ours).await;
}
