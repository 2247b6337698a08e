//! Shows in which order a request would get a pool's pods, and why. It changes nothing.

use podpick_wire::stream::{CostTerm, Explanation, Ranked};
use rustc_hash::FxHashSet;

use super::affinity::Affinities;
use super::ranking::Ranking;
use super::split::Split;
use super::{Candidate, Term};
use crate::admission::room;
use crate::event::Pick;
use crate::pod::PodState;
use crate::pod::Standing;
use crate::pod::adapters::Fit;
use crate::pod::{Pod, Rank};
use crate::pool::View;

pub fn explain(view: View, pick: &Pick, affinities: &Affinities) -> Explanation {
    let View { pool, now, .. } = view;
    let ranking = Ranking::new(view, pick, affinities);
    let split = Split::new(&ranking);
    let candidates = ranking.candidates(|pod| ranking.may_decode(pod) && !split.is_stranded(pod));
    let mut ranked = ranking.best(candidates.len(), &candidates);
    let row = |pod: &Pod, rank: &Rank, cost, note: &str| Ranked {
        address: pod.address().to_owned(),
        cached_tokens: pool.calibration.tokens(ranking.matches.cached_bytes(rank.cache())) as u32,
        requests: rank.requests(),
        backlog_seconds: rank.backlog(now, pool.typical(), pod.speed.slowdown()),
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
        pods.push(row(candidate.pod, candidate.rank, Some(candidate.cost), &note(&ranking, candidate)));
    }
    super::price_and_show(view, &mut ranked, |place, Term { name, value }| {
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
            "has no prefill pod to pair with".to_owned()
        } else {
            why_left_out(&ranking, pod)
        };
        pods.extend(pod.rank(0).map(|rank| row(pod, rank, None, &why)));
    }
    let prompt_tokens = pool.calibration.tokens(pick.prompt.bytes) as u32;
    Explanation { id: 0, pods, prompt_tokens, saturated: room::is_saturated(ranking.view) }
}

/// What moved a pod up or down, besides its cache and load.
fn note(ranking: &Ranking, candidate: &Candidate) -> String {
    let (pod, cache) = (candidate.pod, candidate.rank.cache());
    let note = match (candidate.standing, candidate.fit) {
        _ if ranking.affinity.stored == Some(pod.identity()) => "has the stored response",
        (Standing::FailedThis, _) => "has just failed this conversation",
        (Standing::Cordoned, _) => "is cordoned",
        _ if ranking.state(pod) != PodState::Ok => return ranking.state(pod).to_string(),
        _ if candidate.has_session => "has the session",
        (_, Fit::Unloaded) if !ranking.view.pool.catalogs.lists(&ranking.pick.model) => {
            "does not list the model"
        }
        (_, Fit::Unloaded) => "would have to load the model",
        (_, Fit::Full) => "has no room for the adapter",
        (_, Fit::Room) => "would have to load the adapter",
        _ if candidate.copies => "is idle, and takes a copy of a popular prefix",
        _ if room::is_saturated_at(ranking.view, pod, candidate.rank) => "is saturated",
        _ if ranking.matches.offloaded_bytes(cache) > 0 => "has offloaded some of the prompt",
        _ => "",
    };
    note.to_owned()
}

fn why_left_out(ranking: &Ranking, pod: &Pod) -> String {
    let role = ranking.view.role(pod);
    let why = match ranking.state(pod) {
        _ if !role.decode && role.prefill => "is a prefill pod",
        _ if !role.decode => "is left out by the selector or its role",
        _ if !ranking.servers.include(pod.spec.catalog) => "does not serve the model",
        _ if !ranking.view.has_context(pod) => "has too small a context",
        state @ PodState::Absent { .. } => return state.to_string(),
        _ if pod.spec.is_cordoned => "is cordoned",
        _ => "is not in the subset hint",
    };
    why.to_owned()
}
