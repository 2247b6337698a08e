//! Reads a pod's answer to `GET /v1/models`, and groups a pool's endpoints by their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use podpick_wire::state::Catalog;
use serde::Deserialize;

pub const PATH: &str = "/v1/models";
/// A pod that lists more than this is taken to serve anything.
const MAX_NAME_BYTES: usize = 256 << 10;

#[derive(Debug, Default, PartialEq)]
pub struct ModelList {
    /// The names of the base model.
    pub models: BTreeSet<String>,
    pub adapters: BTreeSet<String>,
    /// The most tokens that a request may have, or 0 if the pod does not tell.
    pub context_tokens: u32,
}

/// `None` unless `body` is a model list with something in it.
pub fn parse(body: &[u8]) -> Option<ModelList> {
    #[derive(Deserialize)]
    struct Answer {
        data: Vec<Card>,
    }
    #[derive(Deserialize)]
    struct Card {
        id: String,
        /// vLLM and SGLang give an adapter's base model here.
        parent: Option<String>,
        #[serde(default)]
        max_model_len: serde_json::Value,
    }

    let cards = serde_json::from_slice::<Answer>(body).ok()?.data;
    if cards.is_empty() || cards.iter().map(|card| card.id.len() + 1).sum::<usize>() > MAX_NAME_BYTES {
        return None;
    }
    let mut list = ModelList::default();
    for card in cards {
        let names = if card.parent.is_some() { &mut list.adapters } else { &mut list.models };
        names.insert(card.id);
        let limit = card.max_model_len.as_u64().and_then(|limit| limit.try_into().ok());
        list.context_tokens = list.context_tokens.max(limit.unwrap_or(0));
    }
    Some(list)
}

/// `lists` are those of a pool's endpoints, in their order.
pub fn catalogs(lists: impl Iterator<Item = Option<Arc<ModelList>>>) -> Vec<Catalog> {
    let (lists, mut places) = (Vec::from_iter(lists), BTreeMap::<_, Vec<u32>>::new());
    for (list, place) in lists.iter().zip(0..).filter_map(|(list, place)| Some((list.as_ref()?, place))) {
        places.entry((&list.models, &list.adapters)).or_default().push(place);
    }
    let names = |names: &BTreeSet<String>| names.iter().cloned().collect();
    let catalog = |((models, adapters), endpoints)| Catalog {
        endpoints,
        models: names(models),
        adapters: names(adapters),
    };
    places.into_iter().map(catalog).collect()
}
