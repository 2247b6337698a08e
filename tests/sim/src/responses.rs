//! Builds HTTP responses.

use bytes::Bytes;
use futures::Stream;
use http::{Response, StatusCode, header};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::json;

pub type Body = UnsyncBoxBody<Bytes, anyhow::Error>;

pub const JSON: &str = "application/json";

pub fn error(status: u16, message: &str) -> Response<Body> {
    whole(status, JSON, json!({"error": {"message": message, "code": status}}).to_string())
}

pub fn redirect(location: &str) -> Response<Body> {
    let mut response = whole(307, JSON, "");
    response
        .headers_mut()
        .insert(header::LOCATION, location.parse().expect("it is made of a header and a path"));
    response
}

pub fn whole(status: u16, content_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    let mut response =
        typed(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    response
}

pub fn streamed(
    content_type: &'static str,
    frames: impl Stream<Item = anyhow::Result<Frame<Bytes>>> + Send + 'static,
) -> Response<Body> {
    typed(content_type, StreamBody::new(frames).boxed_unsync())
}

fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static(content_type));
    response
}
