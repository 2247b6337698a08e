//! A request's path and query, read as a server reads them: with percent escapes decoded.

use std::borrow::Cow;
use std::ops::Range;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, utf8_percent_encode};

const MODELS_PATH: &str = "/v1/models";
/// The paths on which llm-d's sidecar uses a prefill pod. It passes all others straight to its own engine.
const SPLIT_PATHS: [&str; 5] =
    ["/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses", "/inference/v1/generate"];
/// A POST to one of these can make something that only its pod has, and that clients then ask for by its id.
const JOB_PATHS: [&str; 3] = ["/v1/videos", "/v1/images/generations", "/v1/images/edits"];
/// In a path, such an id follows one of these.
const STORES: [&str; 3] = ["/responses/", "/v1/videos/", "/v1/images/"];
/// These are APIs of their own, in the place of an id.
const NOT_IDS: [&str; 5] = ["input_tokens", "compact", "sync", "generations", "edits"];
/// What must be escaped in a model's name. Names often have a slash, which is safe in both places.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'_').remove(b'.');

#[derive(Default)]
pub struct Url {
    /// Decoded, and without trailing slashes.
    path: String,
    /// As it came.
    query: Option<Vec<u8>>,
}

impl Url {
    pub fn new(text: &[u8]) -> Self {
        let mut parts = text.splitn(2, |&byte| byte == b'?');
        let path = percent_decode(parts.next().unwrap_or_default()).decode_utf8_lossy();
        Self { path: path.trim_end_matches('/').to_owned(), query: parts.next().map(<[u8]>::to_vec) }
    }

    pub fn path(&self) -> &str {
        &self.path
    }

    pub fn has_parameter(&self, wanted: &str) -> bool {
        self.query.as_ref().is_some_and(|query| form_urlencoded::parse(query).any(|(name, _)| name == wanted))
    }

    pub fn is_model_list(&self) -> bool {
        self.path.ends_with(MODELS_PATH)
    }

    /// A route may still remove a prefix from the path, so only its end counts.
    pub fn is_split_by_sidecar(&self) -> bool {
        SPLIT_PATHS.iter().any(|path| self.path.ends_with(path))
    }

    pub fn is_tag_list(&self) -> bool {
        self.path.ends_with("/api/tags")
    }

    pub fn is_model_show(&self) -> bool {
        self.path.ends_with("/api/show")
    }

    pub fn makes_job(&self) -> bool {
        JOB_PATHS.iter().any(|path| self.path.ends_with(path))
    }

    /// The id in `/responses/ID/cancel`, `/v1/videos/ID` and the like.
    pub fn stored_response(&self) -> Option<&str> {
        // Most paths have none, and `contains` tells that for a fraction of what `split_once` costs.
        let store = STORES.iter().find(|store| self.path.contains(**store))?;
        let (_, rest) = self.path.split_once(store)?;
        rest.split('/').next().filter(|id| !NOT_IDS.contains(id))
    }

    /// The model of `/v1/models/NAME` or of `?model=NAME`.
    pub fn model(&self) -> Option<Cow<'_, str>> {
        let in_path = self.split_at_model().map(|(_, name)| Cow::Borrowed(name));
        in_path.or_else(|| Some(model_field(self.query.as_ref()?)?.0)).filter(|name| !name.is_empty())
    }

    /// The value of `:path` that asks for `target` in place of [`Self::model`].
    pub fn with_model(&self, target: &str) -> String {
        let mut query = self.query.clone();
        let path = if let Some((prefix, _)) = self.split_at_model() {
            format!("{prefix}{MODELS_PATH}/{target}")
        } else {
            if let Some(query) = &mut query
                && let Some((_, place)) = model_field(query)
            {
                query.splice(place, escape(target).into_bytes());
            }
            self.path.clone()
        };
        match query {
            Some(query) => format!("{}?{}", escape(&path), String::from_utf8_lossy(&query)),
            None => escape(&path),
        }
    }

    fn split_at_model(&self) -> Option<(&str, &str)> {
        let (prefix, rest) = self.path.split_once(MODELS_PATH)?;
        Some((prefix, rest.strip_prefix('/')?))
    }
}

pub fn escape(name: &str) -> String {
    utf8_percent_encode(name, RESERVED).to_string()
}

/// The last `model` of a query or of a URL-encoded form, and the place of its value.
pub fn model_field(fields: &[u8]) -> Option<(Cow<'_, str>, Range<usize>)> {
    let mut end = fields.len();
    for field in fields.rsplit(|&byte| byte == b'&') {
        let start = end - field.len();
        if let Some((name, value)) = form_urlencoded::parse(field).next()
            && let (Some(equals), "model") = (memchr::memchr(b'=', field), name.as_ref())
        {
            return Some((value, start + equals + 1..end));
        }
        end = start.saturating_sub(1);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_model_is_found_and_replaced_in_any_spelling() {
        for (text, model, rewritten) in [
            ("/v1/realtime?a=%20&model=org%2Fm+1&b", "org/m 1", "/v1/realtime?a=%20&model=new/x%26y&b"),
            ("/v1/realtime?model=first&%6dodel=last", "last", "/v1/realtime?model=first&%6dodel=new/x%26y"),
            ("/api/v1/%6dodels/org/m/?x=1", "org/m", "/api/v1/models/new/x%26y?x=1"),
        ] {
            let url = Url::new(text.as_bytes());
            assert_eq!(
                (url.model().unwrap().as_ref(), url.with_model("new/x&y").as_str()),
                (model, rewritten)
            );
        }
        for text in ["/v1/models", "/v1/models/", "/x?model", "/x?model=", "/x?a_model=m", "/v1/modelsx/m"] {
            assert_eq!(Url::new(text.as_bytes()).model(), None, "{text}");
        }
    }
}
