//! From ranked candidates to a list.
//!
//! Envoy sends the same headers with every attempt. So the first choice settles the rank and the prefill pod, and the
//! rest of the list must suit both.

use podpick_wire::routing::PolicyName;
use podpick_wire::state::Absence;

use super::Candidate;
use super::affinity::Affinities;
use super::ranking::Ranking;
use super::split::Split;
use crate::event::{Choice, Forecast, Pick, Reason, Rejection};
use crate::pod::Pod;
use crate::pod::Standing;
use crate::pod::adapters::Fit;
use crate::pool::View;

pub fn choose(view: View, pick: &Pick, affinities: &Affinities) -> Result<Choice, Rejection> {
    let View { pool, settings, now, .. } = view;
    let mut ranking = Ranking::new(view, pick, affinities);
    let split = Split::new(&ranking);
    let mut candidates = ranking.candidates(|pod| ranking.may_decode(pod) && !split.is_stranded(pod));
    let Some(&first) = ranking.best(1, &candidates).first() else {
        let has_decode_pod = pool.pods.iter().any(|(_, pod)| ranking.may_decode(pod));
        return Err(if has_decode_pod { Rejection::NoPrefillPod } else { Rejection::NoneEligible });
    };
    let is_search = ranking.is_search();
    let may_name_rank = ranking.fixed_rank().is_none() && settings.names_ranks();
    let rank = (may_name_rank && first.pod.ranks().len() > 1).then(|| first.rank.number());
    let prefill_pods = split.prefill_pods(&mut ranking, &first);
    let prefill = prefill_pods.first().copied();
    let suits = |pod: &Pod| pod.rank(rank.unwrap_or(0)).is_some() && split.suits(pod, prefill);
    candidates
        .retain(|other| (!may_name_rank || other.rank.number() == first.rank.number()) && suits(other.pod));
    if !settings.names_ranks() {
        // Another lane may have the ranks modelled apart. A pod is listed once, by its best one.
        let of_each_pod = candidates.chunk_by(|a, b| a.pod.serial() == b.pod.serial());
        candidates = of_each_pod.flat_map(|ranks| ranking.best(1, ranks)).collect();
    }
    let list = ranking.best(pick.list_length(is_search).max(1), &candidates);
    if list.is_empty() {
        return Err(Rejection::NoPrefillPod);
    }
    let must_be_avoided = |pod: &Pod| {
        !ranking.may_decode(pod)
            || !suits(pod)
            || pod.spec.is_cordoned
            || pod.absence(now) == Some(Absence::Asleep)
    };
    let suits_the_list = |spare: &&&Pod| list.iter().all(|entry| split.suits(entry.pod, Some(spare)));
    let mut choice = Choice {
        endpoints: list.iter().map(|candidate| candidate.pod.address().to_owned()).collect(),
        reason: reason(&ranking, &first).into(),
        prefill: prefill.map(|pod| pod.address().to_owned()),
        spare_prefill: prefill_pods.get(1).filter(suits_the_list).map(|pod| pod.address().to_owned()),
        needs_prefill: list.iter().any(|entry| split.is_required_by(entry.pod)),
        lacks_gate: pool.lacks_gate,
        long_wait: pool.waits.long(pick.stream).unwrap_or(0),
        rank,
        is_restricted: pool.pods.iter().any(|(_, pod)| must_be_avoided(pod)),
        is_search,
        forecast: Forecast {
            prompt_tokens: pool.calibration.tokens(pick.prompt.bytes) as u32,
            cached_tokens: first.cached as u32,
        },
        ..Choice::default()
    };
    // More attempts would only add to the load of a pool that is full.
    if first.standing < Standing::Full {
        choice.allow_spare_attempts(settings.spare_attempts, pool.pods.len());
    }
    Ok(choice)
}

fn reason(ranking: &Ranking, first: &Candidate) -> Reason {
    if ranking.affinity.stored == Some(first.pod.identity()) {
        Reason::Session
    } else if ranking.view.settings.policy == PolicyName::RoundRobin {
        Reason::Load
    } else if first.has_unseen_prefix
        || (first.has_session && ranking.view.settings.policy == PolicyName::Weighted)
    {
        Reason::Session
    } else if first.cached > 0.0 {
        Reason::Prefix
    } else if ranking.view.pool.has_lora() && first.fit == Fit::Ready {
        Reason::Adapter
    } else {
        Reason::Load
    }
}
