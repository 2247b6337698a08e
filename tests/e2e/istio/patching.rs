//! Applies EnvoyFilters to one listener by istiod's rules, for the kinds of patch that the tests use.

use serde_json::{Value, json};

/// The patches for a proxy of this version of Istio, in order. `filters` come oldest first.
pub fn in_order<'a>(filters: &[&'a Value], version: &str) -> Vec<&'a Value> {
    let mut filters = filters.to_vec();
    filters.sort_by_key(|filter| filter["spec"]["priority"].as_i64().unwrap_or(0));
    let patches = filters.into_iter().flat_map(|filter| filter["spec"]["configPatches"].as_array().unwrap());
    let suits_proxy = |patch: &&Value| {
        let pattern = patch["match"]["proxy"]["proxyVersion"].as_str().unwrap_or_default();
        version.starts_with(&pattern.trim_start_matches('^').trim_end_matches(".*").replace('\\', ""))
    };
    patches.filter(suits_proxy).collect()
}

pub fn of_kind<'a>(patches: &[&'a Value], kind: &str) -> Vec<&'a Value> {
    patches.iter().copied().filter(|patch| patch["applyTo"] == kind).collect()
}

pub fn patch_filters(chain: &mut Vec<Value>, patches: &[&Value]) {
    for patch in of_kind(patches, "HTTP_FILTER") {
        let anchor = &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
        let value = patch["patch"]["value"].clone();
        let first = chain.iter().position(|filter| filter["name"] == *anchor);
        match (patch["patch"]["operation"].as_str().unwrap(), first) {
            ("INSERT_FIRST", _) => chain.insert(0, value),
            ("INSERT_BEFORE", Some(place)) => chain.insert(place, value),
            ("INSERT_AFTER", Some(place)) => chain.insert(place + 1, value),
            ("REPLACE", Some(place)) => chain[place] = value,
            ("MERGE", Some(place)) => merge(&mut chain[place], &value),
            ("REMOVE", _) => chain.retain(|filter| filter["name"] != *anchor),
            (_, None) => {}
            (other, _) => panic!("the tests do not know {other}"),
        }
    }
}

pub fn patch_route(route: &mut Value, patches: &[&Value]) {
    for patch in of_kind(patches, "HTTP_ROUTE") {
        let name = &patch["match"]["routeConfiguration"]["vhost"]["route"]["name"];
        if name.is_null() || *name == route["name"] {
            merge(route, &patch["patch"]["value"]);
        }
    }
}

/// Merges each patch of this kind into `target`, whatever its condition.
pub fn merge_all(target: &mut Value, patches: &[&Value], kind: &str) {
    for patch in of_kind(patches, kind) {
        merge(target, &patch["patch"]["value"]);
    }
}

fn merge(target: &mut Value, value: &Value) {
    match value {
        Value::Object(members) => {
            for (key, member) in members {
                merge(&mut target[key], member);
            }
        }
        _ => *target = json!(value),
    }
}
