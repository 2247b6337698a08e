//! From a pool's pods to a list: who may take the request, how each stands, and the policy's order of them.

use std::cmp::Ordering;

use podpick_wire::state::Absence;
use xxhash_rust::xxh3::xxh3_64;

use super::adapters::Fit;
use super::estimate::Estimate;
use super::health::{Source, Standing};
use super::index::Matches;
use super::pod::Pod;
use super::policy::{self, Candidate};
use super::pool::Pool;
use super::reach::Reach;
use super::sessions::Sessions;
use crate::Micros;
use crate::catalog::Servers;
use crate::event::{Choice, Pick, Reason};
use crate::local::distance;

/// The identities of the pods that a request has ties to.
#[derive(Clone, Copy, Default)]
pub(super) struct Affinity {
    pub session: Option<u64>,
    /// It has the response that the request continues. No other pod can serve that.
    pub stored: Option<u64>,
    /// A conversation that we do not know has a home by its hash.
    pub by_hash: bool,
}

/// What comes before cost in the order of a list. The least is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    lacks_stored_response: bool,
    standing: Standing,
    is_crowded: bool,
}

/// One request's view of a pool.
pub(super) struct Ranking<'a> {
    pub pool: &'a Pool,
    pub now: Micros,
    pub affinity: Affinity,
    pub matches: Matches,
    pub servers: Servers,
    pick: &'a Pick,
    /// The identities of the pods that have just failed this request.
    avoided: Vec<u64>,
}

impl Affinity {
    pub fn of(pool: &Pool, pick: &Pick, sessions: &Sessions, reach: Reach) -> Self {
        Self {
            session: sessions.get(pool.salt(), pick.session),
            stored: sessions.get(pool.salt(), pick.continues),
            by_hash: reach == Reach::CutOffFromPeers,
        }
    }
}

/// Returns `None` if no pod may take the request.
pub(super) fn choose(pool: &Pool, now: Micros, pick: &Pick, affinity: Affinity) -> Option<Choice> {
    let mut ranking = Ranking::new(pool, now, pick, affinity);
    let is_search = pick.may_search() && affinity.stored.is_none();
    let best = ranking.best(pick.list_length(is_search), |pod| ranking.may_decode(pod));
    let first = *best.first()?;
    let reason = if first.has_session || affinity.stored == Some(first.pod.identity()) {
        Reason::Session
    } else if first.cached > 0.0 {
        Reason::Prefix
    } else if pool.has_lora() && first.fit == Fit::Ready {
        Reason::Adapter
    } else {
        Reason::Load
    };
    let endpoints = best.iter().map(|candidate| candidate.pod.address().to_owned()).collect();
    let mut choice = Choice { endpoints, reason, is_search, ..Choice::default() };

    let mut has_prefill_pods = false;
    for (_, pod) in &pool.pods {
        choice.is_restricted |=
            !ranking.may_decode(pod) || pod.is_cordoned() || pod.absence(now) == Some(Absence::Asleep);
        has_prefill_pods |= pod.role().prefill;
    }
    // More attempts would only add to the load of a pool that is full.
    if first.standing < Standing::Full {
        choice.allow_spare_attempts(pool.settings().spare_attempts, pool.pods.len());
    }

    let threshold = f64::from(pool.settings().min_prefill_tokens);
    let is_long = !pick.prompt.hashes.is_empty() && first.estimate.tokens - first.cached >= threshold;
    if has_prefill_pods && threshold > 0.0 && is_long && !is_search {
        choice.prefill = ranking.prefill_pod(&choice.endpoints);
    }
    Some(choice)
}

impl<'a> Ranking<'a> {
    pub fn new(pool: &'a Pool, now: Micros, pick: &'a Pick, affinity: Affinity) -> Self {
        Self {
            pool,
            now,
            affinity,
            matches: pool.index.find(&pick.prompt, pool.pods.capacity()),
            servers: pool.catalogs().servers(&pick.model),
            pick,
            avoided: pool.failure_history.avoided_by(Source::of(pick)),
        }
    }

    pub fn may_decode(&self, pod: &Pod) -> bool {
        pod.role().decode && pod.is_in(self.pick.subset.as_ref()) && self.servers.include(pod.catalog())
    }

    /// The best `wanted` of the pods that are `eligible`, best first.
    pub fn best(&self, wanted: usize, eligible: impl Fn(&Pod) -> bool) -> Vec<Candidate<'a>> {
        let pool = self.pool;
        let pods = self.usable(eligible);
        let home = self.home_by_hash(&pods);
        let needs_room =
            pool.settings().flow_control.is_some() && !pool.queue.is_overtaken_by(self.pick.priority);
        let model = xxh3_64(self.pick.model.as_bytes());
        let mut candidates: Vec<_> = pods
            .into_iter()
            .map(|(slot, pod, standing)| {
                let mut candidate = self.candidate(slot, pod, standing, home == Some(slot));
                candidate.fit = self.fit(pod, model);
                if needs_room {
                    candidate.is_crowded = !pod.has_room(self.now, pool.settings());
                } else {
                    candidate.overflow = pod.overflow(candidate.estimate.uncached, pool.typical());
                }
                candidate
            })
            .collect();
        if needs_room {
            self.exempt_pods_with_affinity(&mut candidates);
        }
        policy::price(pool.settings(), &mut candidates);

        let mut best: Vec<Candidate> = Vec::with_capacity(wanted.min(candidates.len()) + 1);
        // The class and cost of the last entry of a full list. Most candidates are ruled out by that alone.
        let mut to_beat = None;
        for candidate in &candidates {
            if to_beat.is_some_and(|to_beat| (self.class(candidate), candidate.cost) > to_beat) {
                continue;
            }
            let is_beaten = |last| best.len() == wanted && self.compare(candidate, last).is_ge();
            if best.last().is_some_and(is_beaten) {
                continue;
            }
            best.insert(best.partition_point(|better| self.compare(better, candidate).is_lt()), *candidate);
            best.truncate(wanted);
            if best.len() == wanted {
                to_beat = best.last().map(|last| (self.class(last), last.cost));
            }
        }
        best
    }

    /// The address of the best prefill pod that is not among `decoders`.
    fn prefill_pod(&mut self, decoders: &[String]) -> Option<String> {
        self.affinity = Affinity { by_hash: self.affinity.by_hash, ..Affinity::default() };
        let may_prefill = |pod: &Pod| {
            pod.role().prefill
                && self.servers.include(pod.catalog())
                && decoders.iter().all(|address| address != pod.address())
        };
        let best = *self.best(1, may_prefill).first()?;
        // The sidecar has no second prefill pod to try, so one that is down is worse than none.
        (best.standing < Standing::Absent).then(|| best.pod.address().to_owned())
    }

    /// The eligible pods with their slot and standing. Those that are down or cordoned are left out, unless nothing better is left.
    fn usable(&self, eligible: impl Fn(&Pod) -> bool) -> Vec<(usize, &'a Pod, Standing)> {
        let mut pods = Vec::with_capacity(self.pool.pods.len());
        let mut best = Standing::Asleep;
        for (slot, pod) in self.pool.pods.iter().filter(|(_, pod)| eligible(pod)) {
            let standing = self.standing(slot, pod);
            best = best.min(standing);
            pods.push((slot, pod, standing));
        }
        pods.retain(|(_, pod, standing)| match pod.absence(self.now) {
            None => {
                *standing != Standing::Cordoned || best >= Standing::Cordoned || self.pick.continues.is_some()
            }
            Some(Absence::Asleep) => best == Standing::Asleep,
            // No other pod can serve a stored response, so this one is worth a try.
            Some(_) => best >= Standing::Absent || self.affinity.stored == Some(pod.identity()),
        });
        pods
    }

    fn standing(&self, slot: usize, pod: &Pod) -> Standing {
        let standing = pod.standing(self.pool.moment(self.now, self.pick.is_auxiliary), &self.pick.model);
        if pod.is_cordoned() && !self.has_conversation(slot, pod) {
            standing.max(Standing::Cordoned)
        } else if self.avoided.contains(&pod.identity()) {
            standing.max(Standing::FailedThis)
        } else if matches!(standing, Standing::Doubted(_)) && self.has_conversation(slot, pod) {
            // The failure may have been another client's doing, which must not cost this one its cache.
            Standing::Good
        } else {
            standing
        }
    }

    /// Whether the pod has more of the prompt than a system prompt that many conversations share.
    fn has_conversation(&self, slot: usize, pod: &Pod) -> bool {
        self.affinity.session == Some(pod.identity())
            || self.matches.cached_bytes(slot) >= self.pick.prompt.conversation_bytes.max(1)
    }

    /// The slot that gateways which cannot hear each other all choose for a new conversation.
    fn home_by_hash(&self, pods: &[(usize, &Pod, Standing)]) -> Option<usize> {
        let prompt = &self.pick.prompt;
        if !self.affinity.by_hash || self.matches.known_bytes >= prompt.conversation_bytes {
            return None;
        }
        let conversation = prompt.conversation?;
        let healthy = pods.iter().filter(|(_, _, standing)| *standing < Standing::Failing);
        healthy.min_by_key(|(_, pod, _)| distance(conversation, pod.address())).map(|&(slot, ..)| slot)
    }

    fn candidate(&self, slot: usize, pod: &'a Pod, standing: Standing, is_home: bool) -> Candidate<'a> {
        let (pool, found) = (self.pool, &self.matches);
        // Blocks in doubt count half. That is enough to send a request that will show whether they are there.
        let cached = found.sure_bytes(slot).midpoint(found.cached_bytes(slot));
        // An idle pod takes a copy of a popular prefix for free, and ahead of pods that have one.
        let copies = cached < found.popular_bytes && pod.requests() == 0;
        let counted = if copies || is_home { found.known_bytes } else { cached };
        Candidate {
            slot,
            pod,
            standing,
            estimate: Estimate::new(self.now, pool, pod, self.pick, counted),
            cached: pool.tokens(cached),
            eviction_loss: pool.index.eviction_loss(self.now, slot),
            has_session: self.affinity.session == Some(pod.identity()),
            is_home,
            copies,
            fit: Fit::Ready,
            overflow: 0.0,
            is_crowded: false,
            cost: 0.0,
        }
    }

    /// `model` is the hash of the request's model.
    fn fit(&self, pod: &Pod, model: u64) -> Fit {
        let name = &self.pick.model;
        let is_base =
            || pod.catalog().is_some_and(|catalog| self.pool.catalogs().is_base_model(catalog, name));
        if !self.pool.has_lora() || name.is_empty() || is_base() {
            Fit::Ready
        } else {
            pod.adapters().fit(model)
        }
    }

    fn class(&self, candidate: &Candidate) -> Class {
        Class {
            lacks_stored_response: self.affinity.stored != Some(candidate.pod.identity()),
            standing: candidate.standing,
            is_crowded: candidate.is_crowded,
        }
    }

    fn compare(&self, a: &Candidate, b: &Candidate) -> Ordering {
        let tie = |candidate: &Candidate| {
            let last_turn = candidate.pod.last_turn(self.pick.is_auxiliary);
            (!candidate.is_home, !candidate.copies, last_turn, candidate.pod.serial())
        };
        self.class(a).cmp(&self.class(b)).then(a.cost.total_cmp(&b.cost)).then_with(|| tie(a).cmp(&tie(b)))
    }

    /// The queue lets a request go because some pod has room, so it must go there, or that room would let the next
    /// go too. The exception is a pod that is not full, and has the session or much more of the prompt.
    fn exempt_pods_with_affinity(&self, candidates: &mut [Candidate]) {
        let with_room = candidates.iter().filter(|candidate| !candidate.is_crowded);
        let cached_elsewhere = with_room.map(|candidate| candidate.cached).fold(0.0, f64::max);
        for candidate in candidates {
            let is_worth_it = candidate.has_session
                || candidate.cached - cached_elsewhere >= candidate.estimate.tokens / 2.0;
            if is_worth_it && !candidate.pod.is_full(self.now, &self.pool.settings().saturation) {
                candidate.is_crowded = false;
            }
        }
    }
}
