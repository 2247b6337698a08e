//! Reads a pod's answer to `GET /v1/models`, and groups a pool's endpoints by their answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use podpick_wire::state::Catalog;
use serde::Deserialize;

pub const PATH: &str = "/v1/models";
/// A pod that lists more than this is taken to serve anything.
const MAX_NAME_BYTES: usize = 256 << 10;

#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ModelList {
    /// The names of the base model.
    pub models: BTreeSet<String>,
    pub adapters: BTreeSet<String>,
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
    }

    let cards = serde_json::from_slice::<Answer>(body).ok()?.data;
    if cards.is_empty() || cards.iter().map(|card| card.id.len() + 1).sum::<usize>() > MAX_NAME_BYTES {
        return None;
    }
    let mut list = ModelList::default();
    for card in cards {
        let names = if card.parent.is_some() { &mut list.adapters } else { &mut list.models };
        names.insert(card.id);
    }
    Some(list)
}

/// `lists` are those of a pool's endpoints, in their order.
pub fn catalogs(lists: impl Iterator<Item = Option<Arc<ModelList>>>) -> Vec<Catalog> {
    let mut places = BTreeMap::<Arc<ModelList>, Vec<u32>>::new();
    for (place, list) in lists.enumerate() {
        if let Some(list) = list {
            places.entry(list).or_default().push(place as u32);
        }
    }
    let catalog = |(list, endpoints): (Arc<ModelList>, _)| Catalog {
        endpoints,
        models: list.models.iter().cloned().collect(),
        adapters: list.adapters.iter().cloned().collect(),
    };
    places.into_iter().map(catalog).collect()
}
