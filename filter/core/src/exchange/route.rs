//! What a request's head settles, before any of its body has come. `pool_id` is empty while that depends on the model.

use podpick_wire::config::{ControlHeader, PluginConfig};

use super::head::Head;
use crate::directory::Directory;
use crate::refusal::Refusal;
use crate::request::parser::{self, Api};
use crate::request::paths;

/// No real chain of proxies is longer.
const MAX_HOPS: usize = 16;
/// A refusal repeats this much of a request's method and path.
const LONGEST_QUOTE: usize = 200;

/// What depends on reading a body, from least to most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum BodyUse {
    #[default]
    Nothing,
    /// The choice of a good pod.
    Pod,
    /// Its place in the queue, or its move to a fallback pool. Both need the whole body.
    Admission,
    /// Its pool or its rewrite.
    Model,
}

/// These hold even on a gateway that has no state and fails open.
pub(super) fn refusal(head: &Head, config: &PluginConfig) -> Option<Refusal> {
    let Head { method, url, hops, .. } = head;
    if !paths::is_allowed(method, url, &config.allow_paths) {
        let path = if url.path().is_empty() { "/" } else { url.path() };
        let quote = format!("{method} {path}").chars().take(LONGEST_QUOTE).collect();
        let can_be_opened = paths::has_one_reading(path);
        return Some(if can_be_opened {
            Refusal::PathNotAllowed(quote)
        } else {
            Refusal::AmbiguousPath(quote)
        });
    }
    (*hops > MAX_HOPS).then_some(Refusal::Loop)
}

pub(super) fn body_use(
    head: &Head,
    pool_id: &str,
    has_api: bool,
    config: &PluginConfig,
    directory: &Directory,
) -> BodyUse {
    let is_readable = has_api || parser::may_name_model(&head.content_type);
    if head.is_upgrade || !is_readable {
        return BodyUse::Nothing;
    }
    let Some((id, pool)) = directory.pool(pool_id) else { return BodyUse::Model };
    let has_fallback = config.fallback_of(id, directory.owners_settings(id)).is_some();
    if !pool.rewrites.is_empty() || head.control(ControlHeader::Rewrite).is_some() {
        BodyUse::Model
    } else if has_api && (has_fallback || config.has_flow_control(id, directory.owners_settings(id))) {
        BodyUse::Admission
    } else if has_api || has_fallback || pool.catalogs.len() > 1 {
        BodyUse::Pod
    } else {
        BodyUse::Nothing
    }
}

pub(super) fn choose_api(
    head: &Head,
    pool_id: &str,
    config: &PluginConfig,
    directory: &Directory,
) -> Option<&'static dyn Api> {
    let url = &head.url;
    if !head.is_post() {
        None
    } else if pool_id.is_empty() {
        directory.pools().find_map(|(id, _)| parser::select(config.parsers_of(id), url))
    } else {
        parser::select(config.parsers_of(pool_id), url)
    }
}
