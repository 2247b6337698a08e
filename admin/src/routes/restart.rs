//! `/restart`: has `podpick run` start a successor, and answers once that has taken over.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use tokio::sync::oneshot;

use super::Failure;
use super::connections::Caller;
use crate::Admin;

/// Returns the id of the new process.
pub(super) async fn handle(
    State(admin): State<Arc<Admin>>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<u32>, Failure> {
    caller.check_is_trusted(&admin.controller.access)?;
    let conflict = |cause: &str| (StatusCode::CONFLICT, format!("{cause}\n"));
    let restarts =
        admin.restarts.as_ref().ok_or_else(|| conflict("only `podpick run` can restart itself"))?;
    caller.keep_open();
    let (request, answer) = oneshot::channel();
    let _ = restarts.send(request).await;
    match answer.await {
        Ok(outcome) => outcome.map(Json).map_err(|cause| conflict(&cause)),
        Err(_) => Err(conflict("it has stopped, or another podpick has taken over")),
    }
}
