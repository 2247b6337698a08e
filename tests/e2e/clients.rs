//! The official clients.

use podpick_harness::podpick::Finished;
use podpick_harness::{pods, repository, tool};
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
