//! One request that has been sent. It is charged to one decode pod at a time, and released exactly once.

use podpick_wire::counters::{Count, Counters};

use super::index::Pins;
use super::pace;
use super::pod::Pod;
use super::pool::Pool;
use super::sessions::Sessions;
use crate::event::{Attribution, Live, Pick, Progress, Usage};
use crate::{Micros, SECOND};

/// What one request adds to one pod.
struct Charge {
    slot: usize,
    serial: u64,
    is_own: bool,
    tokens: u64,
    cached_tokens: u64,
    /// `None` once the prefill is over.
    prefill: Option<Micros>,
    first_token_due: Micros,
    /// Set if the time to its first token will show the pod's speed.
    nominal_seconds: Option<f64>,
    pins: Pins,
}

pub(super) struct Entry {
    pub live: Live,
    charge: Option<Charge>,
    /// On the prefill pod, until the first token.
    prefill: Option<Charge>,
    /// How long it waited in the queue. `None` if it is another gateway's, which does the counting.
    waited: Option<Micros>,
}

impl Entry {
    pub fn open(
        now: Micros,
        pool: &mut Pool,
        sessions: &mut Sessions,
        live: Live,
        waited: Option<Micros>,
    ) -> Self {
        let prefill = live
            .prefill
            .as_ref()
            .and_then(|address| Charge::new(now, pool, address, &live.pick, waited.is_some(), true));
        let mut entry = Self { live, charge: None, prefill, waited };
        entry.charge = Charge::new(
            now,
            pool,
            &entry.live.address,
            &entry.live.pick,
            waited.is_some(),
            entry.prefill.is_none(),
        );
        entry.remember(pool, sessions, entry.live.pick.session);
        if entry.live.decoding {
            entry.end_prefill(now, pool);
        }
        entry
    }

    /// A response that does not stream shows no first token, so we go by when that should have been ready.
    pub fn is_presumed_decoding(&self, now: Micros) -> bool {
        let prefilling = self.prefill.as_ref().or(self.charge.as_ref());
        !self.live.pick.stream
            && prefilling.is_some_and(|charge| charge.prefill.is_some() && charge.first_token_due <= now)
    }

    pub fn end_prefill(&mut self, now: Micros, pool: &mut Pool) {
        if let Some(charge) = &mut self.charge {
            charge.end_prefill(now, pool);
        }
        if let Some(charge) = self.prefill.take() {
            pool.index.confirm(&charge.pins, pool.capacity_bytes(charge.slot));
            if let Some(pod) = charge.pod(pool).filter(|_| charge.is_own) {
                pod.tally.add(Count::Prefills, 1);
            }
            charge.release(now, pool);
        }
    }

    pub fn advance(&mut self, now: Micros, pool: &mut Pool, sessions: &mut Sessions, progress: &Progress) {
        if let Some(attribution) = &progress.attribution {
            self.attribute(now, pool, attribution);
            self.remember(pool, sessions, self.live.pick.session);
        }
        if let Some(elapsed) = progress.first_token {
            self.time_first_token(pool, elapsed);
            self.end_prefill(now, pool);
        }
        self.remember(pool, sessions, progress.stored.unwrap_or(0));
        if let Some(usage) = progress.usage {
            self.count_usage(pool, usage);
        }
        if progress.finished {
            self.charge
                .take()
                .into_iter()
                .chain(self.prefill.take())
                .for_each(|charge| charge.release(now, pool));
        }
    }

    /// Moves the charge to the pod that served, if one did, and counts the failures.
    fn attribute(&mut self, now: Micros, pool: &mut Pool, attribution: &Attribution) {
        let is_own = self.waited.is_some();
        for address in &attribution.failed {
            if let Some(pod) = pool.slot(address).and_then(|slot| pool.pods.get_mut(slot)) {
                pod.tally.add(Count::Failed, is_own.into());
                pod.health.handle_failure(now);
            }
        }
        let served = attribution.served.as_deref();
        let has_moved = |charge: &mut Charge| {
            served.is_none() || charge.pod(pool).map(|pod| pod.address.as_str()) != served
        };
        if let Some(charge) = self.charge.take_if(has_moved) {
            charge.release(now, pool);
        }
        if let Some(charge) = self.prefill.take_if(|_| !attribution.accepted) {
            charge.release(now, pool);
        }
        if let Some(address) = served.filter(|_| self.charge.is_none()) {
            let charge =
                Charge::new(now, pool, address, &self.live.pick, is_own, self.live.prefill.is_none());
            self.charge = charge.map(|charge| Charge { nominal_seconds: None, ..charge });
        }
        if let Some(charge) = &self.charge {
            charge.pod(pool).into_iter().for_each(|pod| pod.health.handle_success());
            if attribution.accepted {
                pool.index.confirm(&charge.pins, pool.capacity_bytes(charge.slot));
            }
        }
        let is_error = !attribution.accepted && (served.is_some() || !attribution.failed.is_empty());
        self.count(pool, attribution.accepted, |counters| {
            counters.add(Count::Served, served.is_some().into());
            counters.add(Count::Fallbacks, attribution.fallback.into());
            counters.add(Count::Unexpected, attribution.unexpected.into());
            counters.add(Count::Errors, is_error.into());
        });
    }

    fn time_first_token(&self, pool: &mut Pool, elapsed: Micros) {
        let prefilled = self.prefill.as_ref().or(self.charge.as_ref());
        if let Some((nominal, pod)) =
            prefilled.and_then(|charge| charge.nominal_seconds.zip(charge.pod(pool)))
        {
            pod.pace.observe(nominal, elapsed);
        }
        self.count(pool, false, |counters| {
            counters.add_first_token(elapsed.saturating_add(self.waited.unwrap_or(0)))
        });
    }

    fn count_usage(&self, pool: &mut Pool, usage: Usage) {
        let pick = &self.live.pick;
        let estimated_prompt = usage.prompt.map_or(pool.tokens(pick.prompt.bytes) as u64, |_| 0);
        let predicted =
            self.charge.as_ref().filter(|_| usage.cached.is_some()).map_or(0, |charge| charge.cached_tokens);
        let [prompt, output, cached] =
            [usage.prompt, usage.output, usage.cached].map(|count| u64::from(count.unwrap_or(0)));
        self.count(pool, false, |counters| {
            counters.add(Count::PromptTokens, prompt);
            counters.add(Count::OutputTokens, output);
            counters.add(Count::CachedTokens, cached);
            counters.add(Count::EstimatedPromptTokens, estimated_prompt);
            counters.add(Count::EstimatedOutputTokens, usage.estimated_output.into());
            counters.add(Count::PredictedCachedTokens, predicted);
        });
        // The count for a continued response includes what was stored, which we did not read.
        if let Some(tokens) = usage.prompt.filter(|_| pick.continues == 0) {
            pool.calibrate(&pick.prompt, tokens);
        }
        if self.waited.is_some() {
            pool.queue.charge(pick, output + u64::from(usage.estimated_output));
        }
    }

    /// Adds to the counters of the pool, the serving pod and the model.
    fn count(&self, pool: &mut Pool, accepted: bool, add: impl Fn(&mut Counters)) {
        if self.waited.is_some() {
            add(pool.tally.counters());
            self.charge
                .as_ref()
                .and_then(|charge| charge.pod(pool))
                .into_iter()
                .for_each(|pod| add(pod.tally.counters()));
            pool.model_tally(&self.live.pick.model, accepted)
                .into_iter()
                .for_each(|tally| add(tally.counters()));
        }
    }

    /// Makes its pod the one for later requests with this key.
    fn remember(&self, pool: &mut Pool, sessions: &mut Sessions, key: u64) {
        let salt = pool.salt;
        if let Some(pod) = self.charge.as_ref().and_then(|charge| charge.pod(pool)) {
            sessions.set(salt, key, pod.identity);
        }
    }
}

impl Charge {
    /// Returns `None` if the pool has no such pod. Unless it `prefills`, the pod gets the prompt's KV from another.
    fn new(
        now: Micros,
        pool: &mut Pool,
        address: &str,
        pick: &Pick,
        is_own: bool,
        prefills: bool,
    ) -> Option<Self> {
        let slot = pool.slot(address)?;
        let (pins, cached) = pool.index.pin(slot, &pick.prompt);
        let (tokens, uncached) = pool.token_counts(pool.pods.get(slot)?, &pick.prompt, cached);
        let pod = pool.pods.get_mut(slot)?;
        let nominal = if prefills { pace::nominal_seconds(tokens, uncached) } else { 0.0 };
        let seconds = nominal * pod.slowdown;
        pool.turns += 1;
        let rate = 1.0 / pool.turns.min(50) as f64;
        pool.typical.tokens += (tokens - pool.typical.tokens) * rate;
        pool.typical.prefill += (seconds - pool.typical.prefill) * rate;

        let nominal_seconds =
            (pick.stream && pod.is_clear() && !pick.prompt.hashes.is_empty()).then_some(nominal);
        let (cached_tokens, tokens, prefill) =
            ((tokens - uncached) as u64, tokens as u64, (seconds * SECOND as f64) as Micros);
        pod.last_turn = pool.turns;
        pod.own_in_flight += u32::from(is_own);
        pod.health.handle_dispatch(now);
        let first_token_due = pod.admit(now, tokens, prefill);
        Some(Self {
            slot,
            serial: pod.serial,
            is_own,
            tokens,
            cached_tokens,
            prefill: Some(prefill),
            first_token_due,
            nominal_seconds,
            pins,
        })
    }

    /// The pod that it was made to, unless that has left the pool since.
    fn pod<'a>(&self, pool: &'a mut Pool) -> Option<&'a mut Pod> {
        pool.pods.get_mut(self.slot).filter(|pod| pod.serial == self.serial)
    }

    fn end_prefill(&mut self, now: Micros, pool: &mut Pool) {
        if let (Some(prefill), Some(pod)) = (self.prefill.take(), self.pod(pool)) {
            pod.end_prefill(now, prefill);
        }
    }

    fn release(mut self, now: Micros, pool: &mut Pool) {
        self.end_prefill(now, pool);
        if let Some(pod) = self.pod(pool) {
            pod.dismiss(self.tokens);
            pod.own_in_flight -= u32::from(self.is_own);
            pool.index.unpin(now, self.pins);
        }
    }
}
