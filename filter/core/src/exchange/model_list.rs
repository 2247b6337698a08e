//! Answers `GET /v1/models` and Ollama's `GET /api/tags`, where no one pod knows all that a client can ask for.

use podpick_wire::state::{ModelCard, Pool};
use serde_json::{Map, Value, json};

use super::intake::Intake;
use crate::directory::Directory;
use crate::request::rewrite;

/// `None` if the request is for something else, or a pod can answer it.
pub(super) fn answer(intake: &Intake, directory: &Directory) -> Option<Value> {
    let head = &intake.head;
    if !head.is_get() || !(head.url.is_model_list() || head.url.is_tag_list()) {
        return None;
    }
    let sees_all = intake.grant.as_ref().is_none_or(|grant| grant.allows_any_model());
    let mut names = match directory.pool(&intake.pick.pool) {
        None => directory.models(),
        Some((_, pool)) if sees_all && is_for_a_pod_to_answer(pool) => return None,
        Some((id, pool)) => names_in(pool).map(|name| (name.as_str(), id)).collect(),
    };
    names.retain(|name, _| intake.may_use(name));
    let models = names.iter().filter_map(|(&name, &id)| Some((name, id, directory.pool(id)?.1)));
    if head.url.is_model_list() {
        let mut cards: Vec<_> = models.map(|(name, id, pool)| openai_card(name, id, pool)).collect();
        // A pool that lists its models keeps its pods' own names for them private.
        let is_shown = |parent: &Value| parent.as_str().is_none_or(|name| names.contains_key(name));
        for card in &mut cards {
            card.retain(|key, value| key != "parent" || is_shown(value));
        }
        return Some(json!({"object": "list", "data": cards}));
    }
    let cards: Vec<_> = models.filter_map(|(name, _, pool)| ollama_card(name, pool)).collect();
    (!cards.is_empty() || !sees_all).then(|| json!({"models": cards}))
}

/// Either any pod's list is the whole truth, or we know none.
fn is_for_a_pod_to_answer(pool: &Pool) -> bool {
    let has_own_names = pool.rewrites.iter().any(|rule| !rule.models.is_empty());
    pool.catalogs.is_empty() || (pool.catalogs.len() == 1 && !pool.has_mixed_limits && !has_own_names)
}

fn names_in(pool: &Pool) -> impl Iterator<Item = &String> {
    let served = pool.catalogs.iter().flat_map(|own| own.models.iter().chain(&own.adapters));
    served.chain(pool.rewrites.iter().flat_map(|rule| &rule.models))
}

fn openai_card(name: &str, pool_id: &str, pool: &Pool) -> Map<String, Value> {
    let mut card = card(name, pool, |card| &card.openai).unwrap_or_default();
    card.insert("id".to_owned(), name.into());
    for (key, value) in [("object", json!("model")), ("created", json!(0)), ("owned_by", json!(pool_id))] {
        card.entry(key).or_insert(value);
    }
    card
}

fn ollama_card(name: &str, pool: &Pool) -> Option<Map<String, Value>> {
    let mut card = card(name, pool, |card| &card.ollama)?;
    card.extend(["name", "model"].map(|key| (key.to_owned(), name.into())));
    Some(card)
}

/// What the servers say of the model that a request for `name` ends up with. Of a rewrite's targets, a client can count
/// only on the smallest.
fn card(name: &str, pool: &Pool, text: fn(&ModelCard) -> &String) -> Option<Map<String, Value>> {
    let of_model = |model: &str| {
        let in_full = pool.catalogs.iter().find_map(|catalog| catalog.aliases.get(model));
        let card = pool.cards.get(model).or_else(|| pool.cards.get(in_full?))?;
        serde_json::from_str::<Map<String, Value>>(text(card)).ok()
    };
    let Some(rule) = rewrite::rule(&pool.rewrites, Some(name)) else { return of_model(name) };
    let cards = rule.targets.iter().filter_map(|target| of_model(&target.model));
    let mut card =
        cards.min_by_key(|card| card.get("max_model_len").and_then(Value::as_u64).unwrap_or(u64::MAX))?;
    // A rewrite keeps its targets' names from clients.
    card.retain(|key, _| key != "parent" && key != "aliases");
    Some(card)
}
