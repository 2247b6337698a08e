//! The client keys of the pools file.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use podpick_wire::lenient::Whole;
use podpick_wire::state::ClientKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_saphyr::Spanned;
use sha2::{Digest, Sha256};

/// The filter cuts a longer name short.
const LONGEST_TEAM: usize = 64;

/// One client key, and what it allows.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct KeyEntry {
    /// Its requests and tokens are counted under this name. Several keys can have one team.
    pub team: String,
    /// The SHA-256 of the key, in hexadecimal.
    pub sha256: String,
    /// The models and aliases that it may ask for. By default it may ask for any.
    #[serde(default, deserialize_with = "listed", skip_serializing_if = "Option::is_none")]
    pub models: Option<Vec<String>>,
    /// Higher goes first under `flowControl`. Below 0, its requests are refused while the servers are full.
    #[serde(
        default,
        with = "Whole::<{ i32::MIN as i64 }, { i32::MAX as i64 }>",
        skip_serializing_if = "Option::is_none"
    )]
    pub priority: Option<i32>,
    /// The most requests that it may have at once.
    #[serde(default, with = "Whole::<1, 1_000_000>", skip_serializing_if = "Option::is_none")]
    pub max_requests: Option<u32>,
    /// The most prompt and output tokens that it may use in a minute.
    #[serde(default, with = "Whole::<1, { 1 << 40 }>", skip_serializing_if = "Option::is_none")]
    pub tokens_per_minute: Option<u64>,
}

/// A list that has lost its last entry must not read as no limit.
fn listed<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<Vec<String>>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

pub fn hash(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

impl KeyEntry {
    pub fn check(&self) -> anyhow::Result<()> {
        ensure!(
            (1..=LONGEST_TEAM).contains(&self.team.chars().count()) && !self.team.contains(char::is_control),
            "a team's name must have 1 to {LONGEST_TEAM} characters, on one line"
        );
        // It may be the key itself, so the error does not repeat it.
        ensure!(
            hex::decode(&self.sha256).is_ok_and(|bytes| bytes.len() == Sha256::output_size()),
            "sha256 must be the key's hash, as 64 hexadecimal digits. `podpick key` makes a key and adds its hash"
        );
        ensure!(self.sha256 != hash(""), "sha256 is the hash of an empty key");
        ensure!(
            self.models.as_ref().is_none_or(|models| !models.is_empty()),
            "the key's list of models is empty. To allow every model, leave `models` out"
        );
        Ok(())
    }
}

pub(super) fn checked(written: Vec<Spanned<KeyEntry>>) -> anyhow::Result<Vec<KeyEntry>> {
    let (mut keys, mut hashes) = (Vec::new(), BTreeSet::new());
    for Spanned { value: mut key, referenced, .. } in written {
        let line = referenced.line();
        key.sha256 = key.sha256.trim().to_ascii_lowercase();
        key.check().with_context(|| format!("line {line}"))?;
        ensure!(hashes.insert(key.sha256.clone()), "line {line}: this key is already in the list");
        keys.push(key);
    }
    Ok(keys)
}

impl From<&KeyEntry> for ClientKey {
    fn from(key: &KeyEntry) -> Self {
        Self {
            sha256: hex::decode(&key.sha256).unwrap_or_default(),
            team: key.team.clone(),
            models: key.models.clone().unwrap_or_default(),
            priority: key.priority.unwrap_or(0),
            max_requests: key.max_requests.unwrap_or(0),
            tokens_per_minute: key.tokens_per_minute.unwrap_or(0),
        }
    }
}
