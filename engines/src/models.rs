//! Reads a server's lists of its models, and sums up those of a pool.

use std::collections::{BTreeMap, BTreeSet};

use podpick_wire::state::{Catalog, LoadedModels, ModelCard, Pool};
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

/// A pod that lists more than this is taken to serve anything.
const MAX_NAME_BYTES: usize = 256 << 10;
/// A longer card is not passed on to clients.
const MAX_CARD_BYTES: usize = 4 << 10;
/// Where vLLM and SGLang have a model's context limit, and where llama.cpp has that of one slot.
const CONTEXT_LIMITS: [&str; 2] = ["/max_model_len", "/meta/n_ctx"];
/// llama.cpp gives this as the owner of its models, even where it has no metrics to be known by.
const LLAMA_CPP: &str = "llamacpp";

#[derive(Debug, Default, PartialEq)]
pub struct ModelList {
    /// The names of the base models.
    pub models: BTreeSet<String>,
    pub adapters: BTreeSet<String>,
    /// Further names, each with the model that it stands for.
    aliases: BTreeMap<String, String>,
    /// The most tokens that a request may have, or 0 if the pod does not tell.
    pub context_tokens: u32,
    /// The server closes its connection after a stream, although it has promised to keep it.
    pub closes_connections: bool,
    cards: BTreeMap<String, ModelCard>,
    /// Each model's `created`, as it was first seen. vLLM and SGLang give the present time there.
    created: BTreeMap<String, Value>,
}

impl ModelList {
    /// `None` unless `body` is an answer to `GET /v1/models` with something in it.
    pub fn parse(body: &[u8], before: Option<&Self>) -> Option<Self> {
        let (mut list, mut name_bytes) = (Self::default(), 0);
        for (name, mut card) in entries(body, "data", "id")? {
            name_bytes +=
                name.len() + 1 + aliases_in(&card).map(|alias| alias.len() + name.len()).sum::<usize>();
            if name_bytes > MAX_NAME_BYTES {
                return None;
            }
            list.aliases.extend(
                aliases_in(&card)
                    .filter(|&alias| alias != name)
                    .map(|alias| (alias.to_owned(), name.clone())),
            );
            // vLLM makes up the first for each answer. The second is a path on the server, and gateways ask for no key.
            card.retain(|key, _| key != "permission" && key != "root");
            let first_seen = before.and_then(|before| before.created.get(&name));
            let created = first_seen
                .or(card.get("created"))
                .filter(|time| time.is_number())
                .cloned()
                .unwrap_or(0.into());
            card.insert("created".to_owned(), created.clone());
            list.created.insert(name.clone(), created);
            list.add(name, &Value::Object(card));
        }
        (name_bytes > 0).then_some(list)
    }

    /// Takes in a list in the shape of Ollama's `/api/tags`. Returns whether `body` is one.
    pub fn add_tags(&mut self, body: &[u8]) -> bool {
        let Some(entries) = entries(body, "models", "name") else { return false };
        for (name, entry) in entries {
            if let Some(card) = self.cards.get_mut(&name) {
                card.ollama = bounded(&Value::Object(entry));
            }
        }
        true
    }

    /// Lets clients leave out this tag, as in `llama3` for `llama3:latest`.
    pub fn add_names_without(&mut self, default_tag: &str) {
        for name in &self.models {
            if let Some((short, _)) = name.rsplit_once(':').filter(|&(_, tag)| tag == default_tag) {
                self.aliases.insert(short.to_owned(), name.clone());
            }
        }
    }

    /// `None` unless `body` is a list in the shape of Ollama's `/api/ps`.
    pub fn loaded(&self, body: &[u8]) -> Option<LoadedModels> {
        let mut loaded: BTreeSet<_> =
            entries(body, "models", "name")?.into_iter().map(|(name, _)| name).collect();
        loaded.retain(|name| self.models.contains(name));
        let aliases = self.aliases.iter().filter(|(_, model)| loaded.contains(*model));
        let names = loaded.iter().chain(aliases.map(|(alias, _)| alias));
        Some(LoadedModels { names: names.map(|name| xxh3_64(name.as_bytes())).collect() })
    }

    fn add(&mut self, name: String, card: &Value) {
        let limit = CONTEXT_LIMITS.iter().find_map(|place| card.pointer(place)?.as_u64()?.try_into().ok());
        self.context_tokens = self.context_tokens.max(limit.unwrap_or(0));
        self.closes_connections |= card["owned_by"] == LLAMA_CPP;
        // vLLM and SGLang give an adapter's base model here.
        let names = if card["parent"].is_string() { &mut self.adapters } else { &mut self.models };
        names.insert(name.clone());
        self.cards.insert(name, ModelCard { openai: bounded(card), ollama: String::new() });
    }
}

/// Fills in what a pool's endpoints serve. `lists` are theirs, in their order.
pub fn describe_pool(pool: &mut Pool, lists: &[Option<&ModelList>]) {
    let mut known: Vec<_> =
        lists.iter().zip(0..).filter_map(|(list, place)| Some(((*list)?, place))).collect();
    let mut places = BTreeMap::<_, Vec<u32>>::new();
    for (list, place) in &known {
        places.entry((&list.models, &list.adapters, &list.aliases)).or_default().push(*place);
    }
    for ((models, adapters, aliases), endpoints) in places {
        let [models, adapters] = [models, adapters].map(|names| names.iter().cloned().collect());
        pool.catalogs.push(Catalog { endpoints, models, adapters, aliases: aliases.clone() });
    }
    pool.has_closing_servers = known.iter().any(|(list, _)| list.closes_connections);

    // Long prompts go to the pods that have room for them, so clients may count on the largest limit.
    known.sort_by_key(|(list, _)| std::cmp::Reverse(list.context_tokens));
    pool.has_mixed_limits = known.windows(2).any(|pair| pair[0].0.context_tokens != pair[1].0.context_tokens);
    for (name, card) in known.iter().flat_map(|(list, _)| &list.cards) {
        let kept = pool.cards.entry(name.clone()).or_insert_with(|| card.clone());
        if kept.ollama.is_empty() {
            kept.ollama.clone_from(&card.ollama);
        }
    }
}

/// The objects in the list under `key`, each with its name.
fn entries(body: &[u8], key: &str, name_key: &str) -> Option<Vec<(String, Map<String, Value>)>> {
    let list = serde_json::from_slice::<Map<String, Value>>(body).ok()?.remove(key)?;
    let objects: Vec<Map<String, Value>> = serde_json::from_value(list).ok()?;
    objects.into_iter().map(|object| Some((object.get(name_key)?.as_str()?.to_owned(), object))).collect()
}

/// llama.cpp lists these.
fn aliases_in(card: &Map<String, Value>) -> impl Iterator<Item = &str> {
    card.get("aliases").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}

fn bounded(card: &Value) -> String {
    Some(card.to_string()).filter(|json| json.len() <= MAX_CARD_BYTES).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn list_of(card: Value, before: Option<&ModelList>) -> ModelList {
        ModelList::parse(json!({"data": [card]}).to_string().as_bytes(), before).unwrap()
    }

    #[test]
    fn what_a_server_makes_up_for_each_answer_is_no_change() {
        let card = |time: u64| json!({"id": "m", "created": time, "permission": [{"id": time}]});
        let first = list_of(card(1), None);
        assert_eq!(list_of(card(2), Some(&first)), first);
    }

    #[test]
    fn a_pool_has_the_card_with_the_largest_context_limit() {
        let small = list_of(json!({"id": "m", "meta": {"n_ctx": 2048}}), None);
        let large = list_of(json!({"id": "m", "max_model_len": 8192}), None);
        let mut pool = Pool::default();
        describe_pool(&mut pool, &[Some(&small), None, Some(&large)]);
        assert_eq!((small.context_tokens, pool.has_mixed_limits), (2048, true));
        assert_eq!(pool.catalogs[0].endpoints, [0, 2]);
        assert!(pool.cards["m"].openai.contains("8192"));
    }

    #[test]
    fn one_llama_cpp_closes_the_connections_of_a_pool_from_a_file_but_not_of_one_from_kubernetes() {
        let [vllm, llama_cpp] =
            ["vllm", "llamacpp"].map(|owner| list_of(json!({"id": "m", "owned_by": owner}), None));
        for (namespace, other, closes) in
            [("", &llama_cpp, true), ("", &vllm, false), ("a", &llama_cpp, false)]
        {
            let mut pool = Pool { namespace: namespace.into(), ..Pool::default() };
            describe_pool(&mut pool, &[Some(&vllm), Some(other)]);
            assert_eq!(pool.closes_connections(), closes);
        }
    }

    #[test]
    fn only_the_default_tag_may_be_left_out() {
        let mut list = ModelList::parse(br#"{"data": [{"id": "a:latest"}, {"id": "b:q4"}]}"#, None).unwrap();
        assert!(!list.add_tags(br#"{"model": "a"}"#));
        assert!(list.add_tags(br#"{"models": [{"name": "a:latest"}, {"name": "b:q4"}]}"#));
        list.add_names_without("latest");
        assert_eq!(list.aliases, BTreeMap::from([("a".to_owned(), "a:latest".to_owned())]));
        let loaded = list.loaded(br#"{"models": [{"name": "a:latest"}]}"#).unwrap();
        assert_eq!(loaded.names, [xxh3_64(b"a:latest"), xxh3_64(b"a")]);
    }

    #[test]
    fn each_alias_counts_its_models_name_against_the_limit() {
        let aliases = Vec::from_iter((0..1000).map(|number| number.to_string()));
        let body = json!({"data": [{"id": "m".repeat(1000), "aliases": aliases}]});
        assert_eq!(ModelList::parse(body.to_string().as_bytes(), None), None);
    }

    #[test]
    fn an_answer_that_is_no_list_of_models_says_nothing() {
        for body in ["", "[]", r#"{"data": null}"#, r#"{"data": []}"#, r#"{"data": [{"id": 7}]}"#] {
            assert_eq!(ModelList::parse(body.as_bytes(), None), None, "{body}");
        }
    }
}
