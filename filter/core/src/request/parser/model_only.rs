//! Reads a body that no parser claims, for its model alone.

use super::json_api::Field::Model;
use super::json_api::{JsonApi, USUAL};
use super::{Api, ModelPlace, Request, multipart};
use crate::request::body::{self, Body, Unreadable};
use crate::request::url;

const JSON: JsonApi = JsonApi { fields: &[("model", Model)], ..USUAL };

/// A kind of body in which a server may look for a model.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Json,
    Multipart,
    /// `curl -d` sends JSON under this type too, and some servers accept that.
    UrlEncoded,
    /// The same goes for `fetch` and plain text.
    Text,
}

fn kind(content_type: &str) -> Option<Kind> {
    let media_type = content_type.split(';').next()?.trim().to_ascii_lowercase();
    match media_type.as_str() {
        "" | "application/json" => Some(Kind::Json),
        "multipart/form-data" => Some(Kind::Multipart),
        "application/x-www-form-urlencoded" => Some(Kind::UrlEncoded),
        "text/plain" => Some(Kind::Text),
        other => other.ends_with("+json").then_some(Kind::Json),
    }
}

pub fn may_name_model(content_type: &str) -> bool {
    kind(content_type).is_some()
}

pub fn read_model(body: &dyn Body, content_type: &str) -> Result<Request, Unreadable> {
    let mut request = match kind(content_type) {
        Some(Kind::Json) => JSON.read(body)?,
        Some(Kind::Multipart) => multipart::read(body, content_type)?,
        Some(Kind::UrlEncoded) => JSON.read(body).unwrap_or_else(|_| read_form(body)),
        Some(Kind::Text) | None => JSON.read(body).unwrap_or_default(),
    };
    // There is no telling whether this path takes a model, so none is added.
    if request.model.is_none() {
        request.model_place = None;
    }
    Ok(request)
}

/// Ollama's own command leaves `model` empty on `/api/show`, and has the model in `name`.
pub fn read_shown_model(body: &dyn Body) -> Result<Request, Unreadable> {
    const BY_NAME: JsonApi = JsonApi { fields: &[("name", Model)], ..USUAL };
    let request = JSON.read(body)?;
    if request.model.as_ref().is_some_and(|model| !model.is_empty()) {
        Ok(request)
    } else {
        BY_NAME.read(body)
    }
}

fn read_form(body: &dyn Body) -> Request {
    let (fields, mut request) = (body::to_vec(body), Request::default());
    if let Some((model, place)) = url::model_field(&fields) {
        request.model = Some(model.chars().take(super::json_api::MAX_NAME_BYTES).collect());
        request.model_place = Some(ModelPlace::UrlEncoded(place));
        // It may be JSON that only a laxer reader than ours accepts.
        request.is_model_in_doubt = true;
    }
    request
}
