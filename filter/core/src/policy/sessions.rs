//! The pod of each session and stored response, and the API keys that each pool has accepted, for as many as fit.

use rustc_hash::FxHashMap;

use crate::request::prompt::mix;
use crate::shared::SessionPod;

/// At least this many are remembered, and at most twice as many.
const GENERATION: usize = 100_000;
/// The entry that says that a pool has accepted some API key.
const ANY_KEY: u64 = 0;

/// From a key within a pool to a pod's identity.
#[derive(Default)]
pub struct Sessions {
    recent: FxHashMap<u64, u64>,
    older: FxHashMap<u64, u64>,
}

impl Sessions {
    pub fn get(&self, pool_salt: u64, key: Option<u64>) -> Option<u64> {
        let key = mix(pool_salt, key?);
        self.recent.get(&key).or_else(|| self.older.get(&key)).copied()
    }

    pub fn set(&mut self, pool_salt: u64, key: u64, pod: u64) {
        if self.recent.len() >= GENERATION {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(mix(pool_salt, key), pod);
    }

    /// `api_key` is a hash, or 0 for a request that has none.
    pub fn handle_accepted(&mut self, pool_salt: u64, api_key: u64) {
        if api_key != 0 {
            self.set(pool_salt, api_key, 0);
            self.set(pool_salt, ANY_KEY, 0);
        }
    }

    pub fn has_accepted(&self, pool_salt: u64, api_key: u64) -> bool {
        api_key != 0 && self.get(pool_salt, Some(api_key)).is_some()
    }

    pub fn has_accepted_any_key(&self, pool_salt: u64) -> bool {
        self.get(pool_salt, Some(ANY_KEY)).is_some()
    }

    pub fn export(&self) -> Vec<SessionPod> {
        let older = self.older.iter().filter(|(key, _)| !self.recent.contains_key(key));
        self.recent.iter().chain(older).take(GENERATION).map(|(&key, &pod)| SessionPod { key, pod }).collect()
    }

    pub fn import(&mut self, sessions: Vec<SessionPod>) {
        let room = GENERATION.saturating_sub(self.older.len());
        self.older.extend(sessions.into_iter().take(room).map(|session| (session.key, session.pod)));
    }
}
