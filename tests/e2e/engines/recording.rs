//! What a real server has answered in a run of the suite. `tests/recordings` has one file for each engine.

use std::collections::BTreeMap;
use std::path::PathBuf;

use podpick_harness::client::{Reply, send};
use podpick_harness::repository;
use serde::{Deserialize, Serialize};

use super::apis::Api;
use super::profile::Engine;
use super::server::Server;

/// All that the controller asks of any engine.
const PAGES: [&str; 8] = [
    "/metrics",
    "/v1/loads?format=prometheus",
    "/v1/models",
    "/health",
    "/ready",
    "/api/tags",
    "/api/ps",
    "/api/version",
];

#[derive(Deserialize, Serialize)]
pub struct Recording {
    pub version: String,
    pub pages: BTreeMap<String, Answer>,
    pub exchanges: Vec<Exchange>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Answer {
    pub status: u16,
    /// Without its parameters.
    pub content_type: String,
    lines: Vec<String>,
}

/// The answer to [`Api::request`].
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Exchange {
    pub api: Api,
    pub is_second: bool,
    pub answer: Answer,
}

impl Answer {
    pub fn of(reply: &Reply) -> Self {
        let content_type =
            reply.header("content-type").unwrap_or_default().split(';').next().unwrap().to_owned();
        Self {
            status: reply.status,
            content_type,
            lines: reply.text().split('\n').map(str::to_owned).collect(),
        }
    }

    pub fn body(&self) -> String {
        self.lines.join("\n")
    }
}

impl Exchange {
    pub fn new(api: Api, is_second: bool, reply: &Reply) -> Self {
        Self { api, is_second, answer: Answer::of(reply) }
    }
}

fn path(engine: &Engine) -> PathBuf {
    repository().join(format!("tests/recordings/{}.json", engine.name))
}

pub fn load(engine: &Engine) -> Recording {
    serde_json::from_slice(&std::fs::read(path(engine)).unwrap()).unwrap()
}

pub async fn save_if_asked(engine: &Engine, server: &Server, exchanges: Vec<Exchange>) {
    if std::env::var_os("RECORD").is_none_or(|value| value.is_empty()) {
        return;
    }
    // The pages are to be those of a server that has worked.
    send(server.address, Api::Chat.request(false)).await.ok();
    let mut pages = BTreeMap::new();
    for page in PAGES {
        let mut answer = Answer::of(&server.page(page).await.unwrap());
        // Comments and buckets are nine tenths of a metrics page.
        answer.lines.retain(|line| !line.starts_with('#') && !line.contains("_bucket{"));
        pages.insert(page.to_owned(), answer);
    }
    let recording = Recording { version: server.version().await, pages, exchanges };
    std::fs::write(path(engine), serde_json::to_string_pretty(&recording).unwrap() + "\n").unwrap();
}
