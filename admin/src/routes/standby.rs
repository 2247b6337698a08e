//! A standby has no gateways, so it passes questions about them on to the leader.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;

use podpick_common::http::{REQUEST_TIMEOUT, exchange};
use podpick_controller::diagnostics::Diagnostics;
use podpick_controller::leader::Role;

use crate::Admin;
use crate::status::Status;

/// Marks a request that has been passed on, so that two replicas which disagree do not pass it back and forth.
const PASSED_ON: &str = "x-podpick-passed-on";

pub async fn pass_on(State(admin): State<Arc<Admin>>, mut request: Request, next: Next) -> Response {
    let leader = match admin.controller.leadership.role() {
        Role::Standby(Some(leader)) if !request.headers().contains_key(PASSED_ON) => leader,
        _ => return next.run(request).await,
    };
    request.headers_mut().insert(PASSED_ON, 1.into());
    // The leader would refuse this replica's name.
    request.headers_mut().remove(header::HOST);
    let is_status = request.uri().path() == "/status";
    match exchange(&leader, request, REQUEST_TIMEOUT).await {
        Ok(answer) if is_status && answer.status().is_success() => {
            with_own_notes(&admin.controller.diagnostics, answer.body())
        }
        Ok(answer) => answer.map(Body::from),
        Err(error) => {
            let problem = format!("this is a standby, and cannot ask the leader at {leader}: {error:#}");
            if !is_status {
                return (StatusCode::BAD_GATEWAY, problem + "\n").into_response();
            }
            let mut status = Status::clone(&*admin.status().await);
            status.warnings.push(problem);
            axum::Json(status).into_response()
        }
    }
}

/// The leader's status, as JSON since it may be of another release, with what this replica has to say for itself.
fn with_own_notes(diagnostics: &Diagnostics, leaders: &Bytes) -> Response {
    let Ok(mut status) = serde_json::from_slice::<serde_json::Map<_, _>>(leaders) else {
        return (StatusCode::BAD_GATEWAY, "the leader's status is not JSON\n").into_response();
    };
    status.insert("leader".to_owned(), false.into());
    for (key, notes) in [("errors", diagnostics.errors()), ("warnings", diagnostics.warnings())] {
        if let Some(list) = status.get_mut(key).and_then(serde_json::Value::as_array_mut) {
            let new: Vec<_> = notes.into_iter().map(Into::into).filter(|note| !list.contains(note)).collect();
            list.extend(new);
        }
    }
    axum::Json(status).into_response()
}
