//! `/requests`: the latest requests to have ended, newest first.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use podpick_controller::publish::Published;
use podpick_core::event::Reason;
use podpick_wire::recent::RequestRecord;
use serde::{Deserialize, Serialize};

use crate::Admin;

#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Request {
    pub ended_at: String,
    pub team: String,
    pub model: String,
    pub pool: String,
    /// The name of the last server that it was sent to. Empty if podpick refused it.
    pub server: String,
    /// Why it went there, in words, or the code of its refusal.
    pub why: String,
    /// Empty if it was served.
    pub problem: String,
    /// The names of the servers that failed it.
    pub failed: Vec<String>,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cached_tokens: Option<u64>,
    /// The server gave no count of some of the tokens.
    pub estimated: bool,
    /// `None` unless it is a stream.
    pub first_token_ms: Option<u64>,
}

pub(super) async fn handle(State(admin): State<Arc<Admin>>) -> Json<Vec<Request>> {
    let mut records = Vec::from_iter(admin.controller.gateways.lock().requests.recent.iter().cloned());
    records.sort_by_key(|(ended, _)| Reverse(*ended));
    let published = admin.controller.state();
    Json(records.into_iter().map(|(ended, record)| describe(ended, record, published.as_deref())).collect())
}

fn describe(ended: SystemTime, record: RequestRecord, published: Option<&Published>) -> Request {
    let pool = published.and_then(|published| published.directory.pool(&record.pool));
    let name_of = |address: &String| {
        let endpoint =
            pool.and_then(|(_, pool)| pool.endpoints.iter().find(|known| known.address == *address));
        endpoint.map_or(address, |endpoint| &endpoint.name).clone()
    };
    let has_moved = record.failed.first().is_some_and(|first| *first != record.endpoint);
    let why = match Reason::from_str_name(&record.reason) {
        _ if has_moved => "an earlier choice failed",
        Some(Reason::Prefix) => "it had the prompt cached",
        Some(Reason::Session) => "it had the session",
        Some(Reason::Adapter) => "it had the adapter loaded",
        Some(Reason::Load) => "by load",
        Some(Reason::Local) => "a worker picked alone",
        None => &record.reason,
    };
    Request {
        ended_at: humantime::format_rfc3339_millis(ended).to_string(),
        server: name_of(&record.endpoint),
        why: why.to_owned(),
        failed: record.failed.iter().map(name_of).collect(),
        team: record.team,
        model: record.model,
        pool: record.pool,
        problem: record.problem,
        prompt_tokens: record.prompt_tokens,
        output_tokens: record.output_tokens,
        cached_tokens: record.cached_tokens,
        estimated: record.is_estimate,
        first_token_ms: record.first_token_micros.map(|micros| micros / 1000),
    }
}
