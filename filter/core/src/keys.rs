//! The client keys of a state, and what each one allows.

use std::collections::BTreeMap;
use std::sync::Arc;

use podpick_wire::state::{ClientKey, ClientKeys};
use sha2::{Digest, Sha256};

use crate::event::Quota;

type KeyHash = [u8; 32];

#[derive(Clone)]
pub struct Keys(BTreeMap<KeyHash, Arc<Grant>>);

/// What the holder of one key may do.
pub struct Grant {
    /// Tells it from other keys, on every gateway.
    pub id: u64,
    key: ClientKey,
}

impl Keys {
    pub fn new(listed: &ClientKeys) -> Result<Self, String> {
        let mut by_hash = BTreeMap::new();
        for key in &listed.keys {
            let hash = KeyHash::try_from(key.sha256.as_slice())
                .map_err(|_| format!("a key of the team {:?} has no SHA-256", key.team))?;
            let id = u64::from_le_bytes(hash.first_chunk().copied().unwrap_or_default());
            by_hash.insert(hash, Arc::new(Grant { id, key: key.clone() }));
        }
        Ok(Self(by_hash))
    }

    pub fn find(&self, key: &[u8]) -> Option<&Arc<Grant>> {
        self.0.get(Sha256::digest(key).as_slice())
    }
}

impl Grant {
    pub fn team(&self) -> &str {
        &self.key.team
    }

    pub fn priority(&self) -> i32 {
        self.key.priority
    }

    pub fn quota(&self) -> Option<Quota> {
        let ClientKey { max_requests, tokens_per_minute, .. } = self.key;
        (max_requests > 0 || tokens_per_minute > 0).then_some(Quota {
            key: self.id,
            max_requests,
            tokens_per_minute,
        })
    }

    pub fn allows_any_model(&self) -> bool {
        self.key.models.is_empty()
    }

    pub fn allows(&self, model: &str) -> bool {
        self.allows_any_model()
            || self.key.models.iter().any(|own| without_default_tag(own) == without_default_tag(model))
    }
}

/// To Ollama, `llama3` and `llama3:latest` are one model.
fn without_default_tag(model: &str) -> &str {
    model.strip_suffix(":latest").unwrap_or(model)
}
