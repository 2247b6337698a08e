//! From a pool's pods to a list: who may take the request, how each stands, and the policy's order of them.

use podpick_wire::stream::{Explanation, Ranked};
use xxhash_rust::xxh3::xxh3_64;

use super::index::Found;
use super::pod::{Fit, Pod};
use super::policy::{self, Candidate};
use super::pool::Pool;
use crate::Micros;
use crate::event::{Decision, Pick, Verdict};
use crate::local::distance;

/// The identities of the pods that a request has ties to.
#[derive(Clone, Copy, Default)]
pub(super) struct Homes {
    pub session: Option<u64>,
    /// It has the response that the request continues. No other pod can serve that.
    pub stored: Option<u64>,
    /// A conversation that we do not know has a home by its hash.
    pub by_hash: bool,
}

impl Pool {
    pub fn decide(&self, now: Micros, pick: &Pick, homes: Homes) -> Decision {
        let found = self.index.find(&pick.prompt, self.pods.capacity());
        let may_decode = |pod: &Pod| pod.role.decode && pod.is_in(pick.subset.as_ref());
        let best = self.rank(now, pick, &found, homes, pick.max_endpoints as usize, may_decode);
        let Some(first) = best.first() else { return Verdict::NoneEligible.into() };
        let verdict = if first.has_session || homes.stored == Some(first.pod.identity) {
            Verdict::Session
        } else if first.cached > 0.0 {
            Verdict::Prefix
        } else if self.has_lora && first.fit == Fit::Ready {
            Verdict::Adapter
        } else {
            Verdict::Load
        };

        let (mut restricted, mut has_prefill_pods) = (false, false);
        for (_, pod) in &self.pods {
            restricted |= !may_decode(pod);
            has_prefill_pods |= pod.role.prefill;
        }
        let threshold = f64::from(self.settings.min_prefill_tokens);
        let splits = has_prefill_pods
            && threshold > 0.0
            && !pick.prompt.hashes.is_empty()
            && first.tokens - first.cached >= threshold;
        let endpoints: Vec<_> = best.iter().map(|candidate| candidate.pod.address.clone()).collect();
        // The sidecar has no second prefill pod to try, so a doubtful one is worse than none.
        let may_prefill = |pod: &Pod| {
            pod.role.prefill
                && !pod.silent
                && !pod.health.is_demoted(now)
                && !endpoints.contains(&pod.address)
        };
        let prefill = splits.then(|| {
            self.rank(now, pick, &found, Homes { by_hash: homes.by_hash, ..Homes::default() }, 1, may_prefill)
        });
        let prefill = prefill.and_then(|best| Some(best.first()?.pod.address.clone()));
        Decision { endpoints, prefill, restricted, ..verdict.into() }
    }

    pub fn explain(&self, now: Micros, pick: &Pick, homes: Homes) -> Explanation {
        let found = self.index.find(&pick.prompt, self.pods.capacity());
        let ranked = self.rank(now, pick, &found, homes, self.pods.len(), |pod| {
            pod.role.decode && pod.is_in(pick.subset.as_ref())
        });
        let row = |slot, pod: &Pod, cost, note: &str| Ranked {
            address: pod.address.clone(),
            cached_tokens: self.tokens(found.cached_bytes(slot)) as u32,
            requests: pod.requests(),
            backlog_seconds: pod.backlog(now, self.typical),
            cost,
            note: note.to_owned(),
        };
        let note = |candidate: &Candidate| match candidate.fit {
            _ if homes.stored == Some(candidate.pod.identity) => "has the stored response",
            _ if candidate.pod.health.is_demoted(now) => "keeps failing",
            _ if candidate.has_session => "has the session",
            Fit::Full => "has no room for the adapter",
            Fit::Room => "would have to load the adapter",
            _ if candidate.copies => "is idle, and takes a copy of a popular prefix",
            _ if candidate.pod.is_full(&self.settings.saturation) => "is full",
            Fit::Ready => "",
        };
        let why_not = |pod: &Pod| match pod.role.decode {
            false if pod.role.prefill => "is a prefill pod",
            false => "is left out by the selector or its role",
            true if pod.silent => "does not answer scrapes",
            true => "is not in the subset hint",
        };
        let left_out =
            self.pods.iter().filter(|(slot, _)| ranked.iter().all(|candidate| candidate.slot != *slot));
        let pods = (ranked
            .iter()
            .map(|candidate| row(candidate.slot, candidate.pod, Some(candidate.cost), note(candidate))))
        .chain(left_out.map(|(slot, pod)| row(slot, pod, None, why_not(pod))));
        Explanation {
            id: 0,
            pods: pods.collect(),
            prompt_tokens: self.tokens(pick.prompt.bytes) as u32,
            saturated: self.is_saturated(now),
        }
    }

    /// The best `wanted` of the pods that are `eligible`, best first.
    fn rank(
        &self,
        now: Micros,
        pick: &Pick,
        found: &Found,
        homes: Homes,
        wanted: usize,
        eligible: impl Fn(&Pod) -> bool,
    ) -> Vec<Candidate<'_>> {
        let eligible = || self.pods.iter().filter(|(_, pod)| eligible(pod));
        let all_silent = eligible().all(|(_, pod)| pod.silent);
        let usable = || eligible().filter(|(_, pod)| all_silent || !pod.silent);
        let prompt = &pick.prompt;
        let home = (homes.by_hash && found.known_bytes < prompt.conversation_bytes).then(|| {
            let healthy = usable().filter(|(_, pod)| !pod.health.is_demoted(now));
            healthy.min_by_key(|(_, pod)| distance(prompt.conversation, &pod.address)).map(|(slot, _)| slot)
        });
        let adapter = (self.has_lora && !pick.model.is_empty()).then(|| xxh3_64(pick.model.as_bytes()));

        let needs_room = self.settings.flow_control.is_some() && !self.queue.is_overtaken_by(pick.priority);
        let mut candidates = Vec::with_capacity(self.pods.len());
        candidates.extend(usable().map(|(slot, pod)| {
            let (cached, is_home) = (found.cached_bytes(slot), home == Some(Some(slot)));
            // An idle pod takes a copy of a popular prefix for free, and ahead of pods that have one.
            let copies = cached < found.popular_bytes && pod.requests() == 0;
            let counted = if copies || is_home { found.known_bytes } else { cached };
            let (tokens, uncached) = self.token_counts(pod, prompt, counted);
            Candidate {
                slot,
                pod,
                tokens,
                uncached,
                cached: self.tokens(cached),
                backlog: pod.backlog(now, self.typical),
                resident_tokens: pod.resident_tokens(self.typical),
                eviction_loss: self.eviction_loss(now, slot),
                fit: adapter.map_or(Fit::Ready, |adapter| pod.fit(adapter)),
                has_session: homes.session == Some(pod.identity),
                overflow: if needs_room { 0.0 } else { pod.overflow(uncached, self.typical) },
                is_crowded: needs_room && !pod.has_room(now, &self.settings),
                is_home,
                copies,
                cost: 0.0,
            }
        }));
        if needs_room {
            self.excuse_crowding(&mut candidates);
        }
        policy::price(&self.settings, &mut candidates);

        let class = |&Candidate { pod, is_crowded, .. }: &Candidate| {
            u8::from(homes.stored != Some(pod.identity)) << 2
                | u8::from(pod.health.is_demoted(now)) << 1
                | u8::from(is_crowded)
        };
        let tie = |candidate: &Candidate| {
            (!candidate.is_home, !candidate.copies, candidate.pod.last_turn, candidate.pod.serial)
        };
        let order = |a: &Candidate, b: &Candidate| {
            class(a).cmp(&class(b)).then(a.cost.total_cmp(&b.cost)).then_with(|| tie(a).cmp(&tie(b)))
        };
        let mut best: Vec<Candidate> = Vec::with_capacity(wanted.min(candidates.len()) + 1);
        // Most candidates are no match for the last of a full list, which this shows without a look at it.
        let mut to_beat = (u8::MAX, f64::INFINITY);
        for candidate in &candidates {
            let is_beaten = |last| best.len() == wanted && order(candidate, last).is_ge();
            if (class(candidate), candidate.cost) > to_beat || best.last().is_some_and(is_beaten) {
                continue;
            }
            best.insert(best.partition_point(|better| order(better, candidate).is_lt()), *candidate);
            best.truncate(wanted);
            to_beat =
                best.last().filter(|_| best.len() == wanted).map_or(to_beat, |last| (class(last), last.cost));
        }
        best
    }

    /// The queue lets a request go because some pod has room, so it must go there, or that room would let the next
    /// go too. The exception is a pod that is not full, and has the session or much more of the prompt.
    fn excuse_crowding(&self, candidates: &mut [Candidate]) {
        let with_room = candidates.iter().filter(|candidate| !candidate.is_crowded);
        let cached_elsewhere = with_room.map(|candidate| candidate.cached).fold(0.0, f64::max);
        for candidate in candidates {
            let is_worth_it =
                candidate.has_session || candidate.cached - cached_elsewhere >= candidate.tokens / 2.0;
            candidate.is_crowded &= !is_worth_it || candidate.pod.is_full(&self.settings.saturation);
        }
    }

    fn eviction_loss(&self, now: Micros, slot: usize) -> f64 {
        match self.index.eviction_age(now, slot) {
            Some(age) if age < self.stale_age => 1.0 - age as f64 / self.stale_age as f64,
            _ => 0.0,
        }
    }
}
