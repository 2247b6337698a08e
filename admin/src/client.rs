//! Requests to a controller's admin port.

use std::time::Duration;

use anyhow::Context;
use http::request::Builder;
use http::{Request, header};
use podpick_common::http::body_of;
use podpick_render::address::Address;
use podpick_wire::names::TOKEN_HEADER;
use serde::de::DeserializeOwned;

/// Adds what a controller needs to let the request in.
pub fn admitted(request: Builder, token: Option<&str>) -> Builder {
    match token {
        // The API server's proxy would take `authorization` for its own.
        Some(token) => request.header(TOKEN_HEADER, token),
        // The controller does not know by which names it can be reached.
        None => request.header(header::HOST, "localhost"),
    }
}

pub async fn ask<T: DeserializeOwned>(
    admin: &Address,
    request: Request<Vec<u8>>,
    patience: Duration,
) -> anyhow::Result<T> {
    let body = body_of(&admin.to_string(), request, patience).await;
    let body = body.with_context(|| format!("the controller at {admin} (--admin)"))?;
    serde_json::from_slice(&body).with_context(|| format!("{admin} is not a podpick admin port"))
}
