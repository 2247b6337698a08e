//! Where the operator lists client keys: whose request this is, and whether its key allows it.

use std::sync::Arc;

use super::head::{Head, KEY_HEADERS};
use super::intake::{Content, Intake};
use super::route::BodyUse;
use crate::directory::Directory;
use crate::event::Quota;
use crate::host::Stream;
use crate::keys::{Grant, Keys};
use crate::refusal::Refusal;
use crate::request::parser::Request;
use crate::request::paths;

/// Some clients copy their key into these too.
const OTHER_KEY_HEADERS: [&str; 2] = ["api-key", "x-goog-api-key"];
/// A refusal lists this many of the models that a client may use.
const MOST_MODELS_LISTED: usize = 20;

/// Takes the client's key out of the request. Returns `None` for a request that has no good key and needs none.
pub(super) fn authenticate(
    keys: &Keys,
    head: &mut Head,
    stream: &mut dyn Stream,
    has_body: bool,
) -> Result<Option<Arc<Grant>>, Refusal> {
    let (mut grant, mut has_sent_one) = (None, false);
    // Anthropic's clients may send both headers, and one of them with a stand-in.
    stream.request_headers(&mut |name, value| {
        if grant.is_none() && KEY_HEADERS.contains(&name) && !value.is_empty() {
            has_sent_one = true;
            grant = keys.find(without_scheme(value)).cloned();
        }
    });
    for name in KEY_HEADERS.into_iter().chain(OTHER_KEY_HEADERS) {
        stream.set_request_header(name, None);
    }
    head.set_team(grant.as_ref().map(|grant| grant.team()));
    head.client.key = grant.as_ref().map_or(0, |grant| grant.id);
    match grant {
        Some(grant) => Ok(Some(grant)),
        None if !has_body && needs_no_key(head) => Ok(None),
        None if has_sent_one => Err(Refusal::WrongKey),
        None => Err(Refusal::MissingKey),
    }
}

fn without_scheme(value: &[u8]) -> &[u8] {
    match value.split_at_checked("Bearer ".len()) {
        Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"Bearer ") => key.trim_ascii(),
        _ => value.trim_ascii(),
    }
}

/// A browser sends no key with its preflight, nor does a health check. A model or a response may be named `health` too.
fn needs_no_key(head: &Head) -> bool {
    let is_probe = paths::is_probe(&head.url) && head.url.path().matches('/').count() <= 1;
    head.method == "OPTIONS" || (is_probe && head.only_asks())
}

impl Intake {
    /// The limits that this request counts against.
    pub fn quota(&self) -> Option<Quota> {
        self.grant.as_ref().filter(|_| !self.head.only_asks())?.quota()
    }

    /// How much of the body must be read for its key's sake. Only the Router can apply limits, and under wasm only to a
    /// request that has come whole.
    pub fn body_use_for_key(&self) -> BodyUse {
        match &self.grant {
            _ if self.head.is_upgrade => BodyUse::Nothing,
            Some(grant) if !grant.allows_any_model() => BodyUse::Model,
            _ if self.quota().is_some() => BodyUse::Admission,
            _ => BodyUse::Nothing,
        }
    }

    /// A key that has a list of models must name one of them where any server would look for it.
    pub fn check_models(&self, request: &Request, content: Content) -> Result<(), Refusal> {
        let Some(grant) = self.grant.as_ref().filter(|grant| !grant.allows_any_model()) else {
            return Ok(());
        };
        let in_body = request.model.as_deref().filter(|name| !name.is_empty());
        let in_url = self.head.url.model();
        let is_clear = match content {
            _ if self.head.is_upgrade => in_url.is_some(),
            // Any other page, such as `/api/ps`, may tell of all the pod's models.
            Content::None => {
                let url = &self.head.url;
                let is_list = url.is_model_list() || url.is_tag_list();
                (in_url.is_some() && !is_list) || url.stored_response().is_some() || self.suits_any_pool()
            }
            Content::Whole => in_body.is_some() && !request.is_model_in_doubt,
            Content::Unread => false,
        };
        if !is_clear {
            return Err(Refusal::KeyNeedsModel);
        }
        let adapter = request.adapter.as_deref().filter(|name| !name.is_empty());
        match [in_body, in_url.as_deref(), adapter].into_iter().flatten().find(|name| !grant.allows(name)) {
            Some(model) => Err(Refusal::unknown_model(model)),
            None => Ok(()),
        }
    }

    /// Adds the models that the client may use to the refusal of another.
    pub fn with_models(&self, mut refusal: Refusal, directory: Option<&Directory>) -> Refusal {
        if let (Refusal::UnknownModel { choices, .. }, Some(directory)) = (&mut refusal, directory)
            && (directory.keys.is_none() || self.grant.is_some())
        {
            let allowed = directory.models().into_keys().filter(|name| self.may_use(name));
            *choices = allowed.take(MOST_MODELS_LISTED).map(str::to_owned).collect();
        }
        refusal
    }

    pub fn has_model_list(&self) -> bool {
        self.grant.as_ref().is_some_and(|grant| !grant.allows_any_model())
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.grant.as_ref().is_none_or(|grant| grant.allows(model))
    }
}
