//! From ranked candidates to a list.
//!
//! Envoy sends the same headers with every attempt. So the first choice settles the rank and the prefill pod, and the
//! rest of the list must suit both.

use podpick_wire::routing::PolicyName;
use podpick_wire::state::Absence;

use super::adapters::Fit;
use super::health::Standing;
use super::pod::Pod;
use super::policy::Candidate;
use super::pool::Pool;
use super::ranking::{Affinity, Ranking};
use super::split::Split;
use crate::Micros;
use crate::event::{Choice, Forecast, Pick, Reason, Rejection};

pub(super) fn choose(pool: &Pool, now: Micros, pick: &Pick, affinity: Affinity) -> Result<Choice, Rejection> {
    let mut ranking = Ranking::new(pool, now, pick, affinity);
    let split = Split::new(&ranking);
    let mut candidates = ranking.candidates(|pod| ranking.may_decode(pod) && !split.is_stranded(pod));
    let Some(&first) = ranking.best(1, &candidates).first() else {
        let has_decode_pod = pool.pods.iter().any(|(_, pod)| ranking.may_decode(pod));
        return Err(if has_decode_pod { Rejection::NoPrefillPod } else { Rejection::NoneEligible });
    };
    let (is_search, may_name_rank) = (ranking.is_search(), ranking.fixed_rank().is_none());
    let rank = (may_name_rank && first.pod.ranks().len() > 1).then(|| first.rank.number());
    let prefill = split.prefill_pod(&mut ranking, &first);
    let suits = |pod: &Pod| pod.rank(rank.unwrap_or(0)).is_some() && split.suits(pod, prefill);
    candidates
        .retain(|other| (!may_name_rank || other.rank.number() == first.rank.number()) && suits(other.pod));
    let list = ranking.best(pick.list_length(is_search).max(1), &candidates);
    if list.is_empty() {
        return Err(Rejection::NoPrefillPod);
    }
    let must_be_avoided = |pod: &Pod| {
        !ranking.may_decode(pod)
            || !suits(pod)
            || pod.is_cordoned()
            || pod.absence(now) == Some(Absence::Asleep)
    };
    let mut choice = Choice {
        endpoints: list.iter().map(|candidate| candidate.pod.address().to_owned()).collect(),
        reason: reason(&ranking, &first),
        prefill: prefill.map(|pod| pod.address().to_owned()),
        rank,
        is_restricted: pool.pods.iter().any(|(_, pod)| must_be_avoided(pod)),
        is_search,
        forecast: Forecast {
            prompt_tokens: pool.tokens(pick.prompt.bytes) as u32,
            cached_tokens: first.cached as u32,
        },
        ..Choice::default()
    };
    // More attempts would only add to the load of a pool that is full.
    if first.standing < Standing::Full {
        choice.allow_spare_attempts(pool.settings().spare_attempts, pool.pods.len());
    }
    Ok(choice)
}

fn reason(ranking: &Ranking, first: &Candidate) -> Reason {
    if ranking.affinity.stored == Some(first.pod.identity()) {
        Reason::Session
    } else if ranking.pool.settings().policy == PolicyName::RoundRobin {
        Reason::Load
    } else if first.has_session {
        Reason::Session
    } else if first.cached > 0.0 {
        Reason::Prefix
    } else if ranking.pool.has_lora() && first.fit == Fit::Ready {
        Reason::Adapter
    } else {
        Reason::Load
    }
}
