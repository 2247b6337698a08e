//! One request's view of a pool: how each rank of each pod stands, and the policy's order of them.

use std::cmp::Ordering;

use podpick_wire::state::Absence;
use xxhash_rust::xxh3::xxh3_64;

use super::Candidate;
use super::affinity::{Affinities, Affinity};
use super::estimate::{Cached, Estimate};
use crate::admission::room;
use crate::admission::seats::SeatRequest;
use crate::cache::{CacheId, Matches};
use crate::catalog::Servers;
use crate::event::Pick;
use crate::local::distance;
use crate::pod::PodState;
use crate::pod::Standing;
use crate::pod::adapters::Fit;
use crate::pod::{Pod, Rank};
use crate::pool::View;
use crate::request::prompt::mix;

/// What comes before cost in the order of a list. The least is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    lacks_stored_response: bool,
    standing: Standing,
    is_at_limit: bool,
    lacks_seat: bool,
}

/// One request's view of a pool.
pub struct Ranking<'a> {
    pub view: View<'a>,
    pub affinity: Affinity,
    pub matches: Matches,
    pub servers: Servers,
    pub pick: &'a Pick,
}

impl<'a> Ranking<'a> {
    pub fn new(view: View<'a>, pick: &'a Pick, affinities: &Affinities) -> Self {
        let pool = view.pool;
        Self {
            view: view.for_request(pick),
            affinity: affinities.of(pool, pick),
            matches: pool.index.find(&pick.prompt),
            servers: pool.catalogs.servers(&pick.model),
            pick,
        }
    }

    pub fn may_decode(&self, pod: &Pod) -> bool {
        self.view.may_decode(pod, self.pick) && self.servers.include(pod.spec.catalog)
    }

    pub fn state(&self, pod: &Pod) -> PodState {
        self.view.state(pod)
    }

    /// Whether the request goes from pod to pod, in search of a stored response.
    pub fn is_search(&self) -> bool {
        self.pick.may_search() && self.affinity.stored.is_none()
    }

    /// The number of the only rank that may be asked on each pod, if we cannot choose.
    pub fn fixed_rank(&self) -> Option<u32> {
        self.pick.rank.or(self.is_search().then_some(0))
    }

    /// The ranks of the pods that are `eligible`, each with its cost.
    pub fn candidates(&self, eligible: impl Fn(&Pod) -> bool) -> Vec<Candidate<'a>> {
        let view @ View { pool, settings, .. } = self.view;
        let usable = self.usable(eligible);
        let home = self.home_by_hash(&usable);
        let seat = SeatRequest::of(view, self.pick).filter(|_| self.affinity.knows_seats);
        let has_queue = settings.flow_control.is_some();
        let model = xxh3_64(self.pick.model.as_bytes());
        let mut candidates: Vec<_> = usable
            .into_iter()
            .map(|(pod, rank, standing)| {
                let mut candidate = self.candidate(pod, rank, standing, home == Some(rank.cache()));
                candidate.fit = self.fit(pod, model);
                candidate.overflow = rank.overflow(candidate.estimate.uncached, pool.typical());
                candidate.is_at_limit = has_queue && room::is_at_limit(view, pod);
                candidate.lacks_seat = seat.as_ref().is_some_and(|seat| !seat.fits(pool, pod, rank));
                candidate
            })
            .collect();
        super::price(view, &mut candidates);
        candidates
    }

    /// The best `wanted` of `candidates`, best first.
    pub fn best(&self, wanted: usize, candidates: &[Candidate<'a>]) -> Vec<Candidate<'a>> {
        let mut best: Vec<Candidate> = Vec::with_capacity(wanted.min(candidates.len()) + 1);
        // The class and cost of the last entry of a full list. Most candidates are ruled out by that alone.
        let mut to_beat = None;
        for candidate in candidates {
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

    /// The ranks of the eligible pods. Those that are down or cordoned are left out, unless nothing better is left.
    fn usable(&self, eligible: impl Fn(&Pod) -> bool) -> Vec<(&'a Pod, &'a Rank, Standing)> {
        let mut ranks = Vec::with_capacity(self.view.pool.pods.len());
        let (mut best, mut worst, fixed_rank) = (Standing::Asleep, Standing::Good, self.fixed_rank());
        for pod in self.view.pods().filter(|pod| eligible(pod)) {
            let only = fixed_rank.map(|number| if pod.rank(number).is_some() { number } else { 0 });
            let by_state = self.state(pod).standing();
            for rank in pod.ranks().iter().filter(|rank| only.is_none_or(|only| only == rank.number())) {
                let standing = self.standing(pod, rank, by_state);
                best = best.min(standing);
                worst = worst.max(standing);
                ranks.push((pod, rank, standing));
            }
        }
        if worst < Standing::Cordoned {
            return ranks;
        }
        ranks.retain(|(pod, _, standing)| match self.state(pod) {
            PodState::Absent { why: Absence::Asleep, .. } => best == Standing::Asleep,
            // No other pod can serve a stored response, so this one is worth a try.
            PodState::Absent { .. } => {
                best >= Standing::Absent || self.affinity.stored == Some(pod.identity())
            }
            _ => {
                *standing != Standing::Cordoned || best >= Standing::Cordoned || self.pick.continues.is_some()
            }
        });
        ranks
    }

    /// `standing` is what the pod's state alone would give it.
    fn standing(&self, pod: &Pod, rank: &Rank, standing: Standing) -> Standing {
        if pod.spec.is_cordoned && !self.has_conversation(pod, rank) {
            standing.max(Standing::Cordoned)
        } else if pod.health.has_failed(self.pick) {
            standing.max(Standing::FailedThis)
        } else if matches!(standing, Standing::Untried | Standing::Doubted)
            && self.has_conversation(pod, rank)
        {
            // The failure may have been another client's doing, which must not cost this one its cache.
            Standing::Good
        } else {
            standing
        }
    }

    /// Whether the pod has more of the prompt than a start that many conversations share.
    fn has_conversation(&self, pod: &Pod, rank: &Rank) -> bool {
        let prompt = &self.pick.prompt;
        if prompt.hashes.is_empty() {
            return self.has_session(pod, rank);
        }
        !self.matches.is_shared && self.matches.cached_bytes(rank.cache()) >= prompt.conversation_bytes.max(1)
    }

    fn has_session(&self, pod: &Pod, rank: &Rank) -> bool {
        self.affinity.session == Some(pod.identity_of_rank(rank.number()))
    }

    /// The cache that gateways which cannot hear each other all choose for a new conversation.
    fn home_by_hash(&self, usable: &[(&Pod, &Rank, Standing)]) -> Option<CacheId> {
        let prompt = &self.pick.prompt;
        if !self.affinity.by_hash || self.matches.known_bytes >= prompt.conversation_bytes {
            return None;
        }
        let conversation = prompt.conversation?;
        let healthy = usable.iter().filter(|(_, _, standing)| *standing < Standing::Failing);
        let (_, home, _) = healthy.min_by_key(|(pod, rank, _)| {
            (distance(conversation, pod.address()), mix(conversation, rank.number().into()))
        })?;
        Some(home.cache())
    }

    fn candidate(&self, pod: &'a Pod, rank: &'a Rank, standing: Standing, is_home: bool) -> Candidate<'a> {
        let View { pool, now, .. } = self.view;
        let (found, cache) = (&self.matches, rank.cache());
        let cached = found.cached_bytes(cache);
        // An idle pod takes a copy of a popular prefix for free, and ahead of pods that have one.
        let copies = cached < found.popular_bytes && rank.requests() == 0;
        let hoped_for = (f64::from(found.evicted_bytes(cache)) * pool.index.evicted_hit_rate()) as u32;
        let counted = Cached {
            bytes: (if copies || is_home { found.known_bytes } else { cached }).saturating_add(hoped_for),
            offloaded_bytes: found.offloaded_bytes(cache).saturating_add(hoped_for),
        };
        Candidate {
            pod,
            rank,
            last_turn: pod.last_turn(self.pick.is_auxiliary),
            standing,
            estimate: Estimate::new(now, pool, pod, rank, self.pick, counted),
            cached: pool.calibration.tokens(cached),
            eviction_loss: pool.index.eviction_loss(now, cache) * pool.index.return_rate(),
            has_session: self.has_session(pod, rank),
            has_unseen_prefix: self.pick.prompt.hashes.is_empty() && self.has_session(pod, rank),
            is_home,
            copies,
            fit: Fit::Ready,
            overflow: 0.0,
            is_at_limit: false,
            lacks_seat: false,
            cost: 0.0,
        }
    }

    /// `model` is the hash of the request's model.
    fn fit(&self, pod: &Pod, model: u64) -> Fit {
        let (pool, name) = (self.view.pool, &self.pick.model);
        let is_base = || pod.spec.catalog.is_some_and(|catalog| pool.catalogs.is_base_model(catalog, name));
        if pod.server.loaded.lacks(model) && !name.is_empty() {
            Fit::Unloaded
        } else if !pool.has_lora() || name.is_empty() || is_base() {
            Fit::Ready
        } else {
            pod.server.adapters.fit(model)
        }
    }

    fn class(&self, candidate: &Candidate) -> Class {
        Class {
            lacks_stored_response: self.affinity.stored != Some(candidate.pod.identity()),
            standing: candidate.standing,
            is_at_limit: candidate.is_at_limit,
            lacks_seat: candidate.lacks_seat,
        }
    }

    fn compare(&self, a: &Candidate, b: &Candidate) -> Ordering {
        let tie = |candidate: &Candidate| {
            let turns = (candidate.last_turn, candidate.rank.last_turn());
            (!candidate.is_home, !candidate.copies, !candidate.has_session, turns, candidate.pod.serial())
        };
        self.class(a).cmp(&self.class(b)).then(a.cost.total_cmp(&b.cost)).then_with(|| tie(a).cmp(&tie(b)))
    }
}
