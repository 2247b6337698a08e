//! Shows how a pool's pods rank for a request, and why. It changes nothing.

use podpick_wire::state::Absence;
use podpick_wire::stream::{CostTerm, Explanation, Ranked};
use rustc_hash::FxHashSet;

use super::adapters::Fit;
use super::health::Standing;
use super::pod::{Pod, Rank};
use super::policy::{self, Candidate, Term};
use super::pool::Pool;
use super::ranking::{Affinity, Ranking};
use super::split::Split;
use crate::Micros;
use crate::event::Pick;

pub(super) fn explain(pool: &Pool, now: Micros, pick: &Pick, affinity: Affinity) -> Explanation {
    let ranking = Ranking::new(pool, now, pick, affinity);
    let split = Split::new(&ranking);
    let candidates = ranking.candidates(|pod| ranking.may_decode(pod) && !split.is_stranded(pod));
    let mut ranked = ranking.best(candidates.len(), &candidates);
    let row = |pod: &Pod, rank: &Rank, cost, note: &str| Ranked {
        address: pod.address().to_owned(),
        cached_tokens: pool.tokens(ranking.matches.sure_bytes(rank.cache())) as u32,
        requests: rank.requests(),
        backlog_seconds: rank.backlog(now, pool.typical()),
        cost,
        note: if pod.ranks().len() > 1 {
            format!("rank {} {note}", rank.number()).trim_end().to_owned()
        } else {
            note.to_owned()
        },
        terms: Vec::new(),
    };
    let mut pods = Vec::new();
    for candidate in &ranked {
        pods.push(row(candidate.pod, candidate.rank, Some(candidate.cost), note(&ranking, candidate)));
    }
    policy::price_and_show(pool.settings(), &mut ranked, |place, Term { name, value }| {
        if value != 0.0
            && let Some(row) = pods.get_mut(place)
        {
            row.terms.push(CostTerm { name: name.to_owned(), value });
        }
    });
    // Each pod is shown with its best rank.
    let mut shown = FxHashSet::default();
    pods.retain(|row| shown.insert(row.address.clone()));
    for (_, pod) in pool.pods.iter().filter(|(_, pod)| !shown.contains(pod.address())) {
        let why = if ranking.may_decode(pod) && split.is_stranded(pod) {
            "has no prefill pod to pair with"
        } else {
            why_left_out(&ranking, pod)
        };
        pods.extend(pod.rank(0).map(|rank| row(pod, rank, None, why)));
    }
    let prompt_tokens = pool.tokens(pick.prompt.bytes) as u32;
    Explanation { id: 0, pods, prompt_tokens, saturated: pool.is_saturated(now) }
}

/// What moved a pod up or down, besides its cache and load.
fn note(ranking: &Ranking, candidate: &Candidate) -> &'static str {
    let (pod, cache) = (candidate.pod, candidate.rank.cache());
    if ranking.affinity.stored == Some(pod.identity()) {
        return "has the stored response";
    }
    match (candidate.standing, candidate.fit) {
        (Standing::Failing, _) => "keeps failing",
        (Standing::Absent | Standing::Asleep, _) => why_left_out(ranking, pod),
        (Standing::Full, _) => "has said that it is full",
        (Standing::FailedThis, _) => "has just failed this conversation",
        (Standing::Cordoned, _) => "is cordoned",
        (Standing::Doubted(0), _) => "has not answered the controller yet",
        (Standing::Doubted(_), _) => "rests after a failure",
        _ if candidate.has_session => "has the session",
        (_, Fit::Full) => "has no room for the adapter",
        (_, Fit::Room) => "would have to load the adapter",
        _ if candidate.copies => "is idle, and takes a copy of a popular prefix",
        _ if pod.is_full_at(candidate.rank, ranking.now, &ranking.pool.settings().saturation) => "is full",
        _ if ranking.matches.sure_bytes(cache) < ranking.matches.cached_bytes(cache) => {
            "may have lost its cache"
        }
        _ if ranking.matches.offloaded_bytes(cache) > 0 => "has offloaded some of the prompt",
        _ => "",
    }
}

fn why_left_out(ranking: &Ranking, pod: &Pod) -> &'static str {
    match pod.absence(ranking.now) {
        _ if !pod.role().decode && pod.role().prefill => "is a prefill pod",
        _ if !pod.role().decode => "is left out by the selector or its role",
        _ if !ranking.servers.include(pod.catalog()) => "does not serve the model",
        Some(Absence::NoAnswer) => "does not answer scrapes",
        Some(Absence::NotReady) => "is not ready",
        Some(Absence::Asleep) => "is asleep",
        None if pod.is_cordoned() => "is cordoned",
        None => "is not in the subset hint",
    }
}
