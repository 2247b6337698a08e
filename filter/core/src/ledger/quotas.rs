//! The limits of client keys. Other gateways' requests are in the ledger too, so a limit holds for all of them together.

use rustc_hash::FxHashMap;

use crate::event::{OverQuota, Quota};
use crate::shared::SpentTokens;
use crate::{Micros, seconds};

/// What a key's open requests add up to.
#[derive(Default)]
pub struct InUse {
    pub requests: u32,
    /// An estimate of their prompts. Their output counts once they have ended.
    pub tokens: f64,
}

/// The tokens that a key has used. Each second, a sixtieth of its limit is forgiven.
struct Spent {
    tokens: f64,
    at: Micros,
    per_minute: u64,
}

impl Spent {
    fn tokens_at(&self, now: Micros) -> f64 {
        let forgiven = seconds(now.saturating_sub(self.at)) * self.per_minute as f64 / 60.0;
        (self.tokens - forgiven).max(0.0)
    }
}

#[derive(Default)]
pub struct Quotas {
    spent: FxHashMap<u64, Spent>,
}

impl Quotas {
    /// A request may go while any of the limit is left, so that a prompt above the limit is not refused for ever.
    pub fn check(&self, now: Micros, quota: Quota, in_use: InUse) -> Result<(), OverQuota> {
        if quota.max_requests > 0 && in_use.requests >= quota.max_requests {
            return Err(OverQuota::default());
        }
        let limit = quota.tokens_per_minute as f64;
        let excess = self.spent_by(now, quota.key) + in_use.tokens - limit;
        if quota.tokens_per_minute > 0 && excess >= 0.0 {
            let wait = (excess / limit * 60.0) as u32;
            return Err(OverQuota { seconds_until_tokens: Some(wait.saturating_add(1)) });
        }
        Ok(())
    }

    pub fn charge(&mut self, now: Micros, quota: Quota, tokens: u64) {
        if quota.tokens_per_minute > 0 {
            let tokens = self.spent_by(now, quota.key) + tokens as f64;
            self.spent.insert(quota.key, Spent { tokens, at: now, per_minute: quota.tokens_per_minute });
        }
    }

    pub fn handle_tick(&mut self, now: Micros) {
        self.spent.retain(|_, spent| spent.tokens_at(now) > 0.0);
    }

    pub fn export(&self, now: Micros) -> Vec<SpentTokens> {
        let save = |(&key, spent): (&u64, &Spent)| SpentTokens {
            quota: Some(Quota { key, max_requests: 0, tokens_per_minute: spent.per_minute }),
            tokens: spent.tokens_at(now) as u64,
        };
        self.spent.iter().map(save).collect()
    }

    fn spent_by(&self, now: Micros, key: u64) -> f64 {
        self.spent.get(&key).map_or(0.0, |spent| spent.tokens_at(now))
    }
}
