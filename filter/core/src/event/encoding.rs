//! Turns events into the messages of `request.proto`, and checks those on their way back.

use podpick_wire::proto::{self, Verdict};

use super::decision::{Choice, Decision, Forecast, Reason, Rejection};
use super::pick::Pick;
use super::progress::{Live, Progress};
use crate::client::Client;
use crate::eligibility::Subset;
use crate::request::prompt::Prompt;
use crate::response::outcome::Outcome;

/// proto3 cannot tell 0 from a number that is absent.
fn unless_zero<T: Default + PartialEq>(number: T) -> Option<T> {
    (number != T::default()).then_some(number)
}

impl From<Pick> for proto::Pick {
    fn from(pick: Pick) -> Self {
        Self {
            pool: pick.pool,
            namespace: pick.namespace,
            prompt: Some(pick.prompt.into()),
            stream: pick.stream,
            max_endpoints: pick.max_endpoints,
            model: pick.model,
            session: pick.session.unwrap_or(0),
            continues: pick.continues.unwrap_or(0),
            subset: pick.subset.map(|subset| proto::Subset { entries: subset.into_entries() }),
            priority: pick.priority,
            tenant: pick.tenant.unwrap_or(0),
            queueable_bytes: pick.may_wait.then_some(pick.body_bytes),
            waited_micros: pick.waited,
            is_auxiliary: pick.is_auxiliary,
            client_address: pick.client.address,
            client_key: pick.client.key,
            client_tag: pick.client_tag.unwrap_or(0),
            batch: pick.batch,
            choices: pick.choices,
            is_uploading: pick.is_uploading,
            tenant_name: pick.tenant_name,
            may_split: pick.may_split,
            rank: pick.rank,
        }
    }
}

impl From<proto::Pick> for Pick {
    fn from(pick: proto::Pick) -> Self {
        Self {
            pool: pick.pool,
            namespace: pick.namespace,
            prompt: pick.prompt.unwrap_or_default().into(),
            stream: pick.stream,
            max_endpoints: pick.max_endpoints,
            model: pick.model,
            session: unless_zero(pick.session),
            continues: unless_zero(pick.continues),
            subset: pick.subset.map(|subset| Subset::new(&subset.entries)),
            priority: pick.priority,
            tenant: unless_zero(pick.tenant),
            may_wait: pick.queueable_bytes.is_some(),
            waited: pick.waited_micros,
            body_bytes: pick.queueable_bytes.unwrap_or(0),
            is_auxiliary: pick.is_auxiliary,
            client: Client { address: pick.client_address, key: pick.client_key },
            client_tag: unless_zero(pick.client_tag),
            batch: pick.batch,
            choices: pick.choices,
            is_uploading: pick.is_uploading,
            tenant_name: pick.tenant_name,
            may_split: pick.may_split,
            rank: pick.rank,
        }
    }
}

impl From<Prompt> for proto::Prompt {
    fn from(prompt: Prompt) -> Self {
        let Prompt { hashes, ends, bytes, open_ended, conversation, conversation_bytes } = prompt;
        Self { hashes, ends, bytes, open_ended, conversation: conversation.unwrap_or(0), conversation_bytes }
    }
}

impl From<proto::Prompt> for Prompt {
    /// Of a prompt whose blocks make no sense, only the size is kept.
    fn from(prompt: proto::Prompt) -> Self {
        let proto::Prompt { hashes, ends, bytes, open_ended, conversation, conversation_bytes } = prompt;
        if hashes.len() != ends.len() || !ends.is_sorted() {
            return Self::opaque(bytes as usize);
        }
        Self { hashes, ends, bytes, open_ended, conversation: unless_zero(conversation), conversation_bytes }
    }
}

impl From<Decision> for proto::Decision {
    fn from(decision: Decision) -> Self {
        let verdict = match &decision {
            Decision::Send(choice) => match choice.reason {
                Reason::Load => Verdict::Load,
                Reason::Prefix => Verdict::Prefix,
                Reason::Session => Verdict::Session,
                Reason::Adapter => Verdict::Adapter,
                Reason::Local => Verdict::Local,
            },
            Decision::Queued => Verdict::Queued,
            Decision::LeftToEnvoy => Verdict::LeftToEnvoy,
            Decision::Refuse(Rejection::NoEndpoints) => Verdict::NoEndpoints,
            Decision::Refuse(Rejection::NoneEligible) => Verdict::NoneEligible,
            Decision::Refuse(Rejection::NoPrefillPod) => Verdict::NoPrefillPod,
            Decision::Refuse(Rejection::NoPoolToSearch) => Verdict::NoPoolToSearch,
            Decision::Refuse(Rejection::Saturated) => Verdict::Saturated,
            Decision::Refuse(Rejection::QueueFull) => Verdict::QueueFull,
            Decision::Refuse(Rejection::Expired) => Verdict::Expired,
        };
        let Choice {
            endpoints,
            prefill,
            rank,
            is_restricted,
            spare_attempts,
            is_search,
            pool,
            forecast,
            waited,
            ..
        } = decision.into_choice().unwrap_or_default();
        Self {
            verdict: verdict.into(),
            endpoints,
            prefill,
            rank,
            is_restricted,
            spare_attempts,
            is_search,
            pool,
            prompt_tokens: forecast.prompt_tokens,
            cached_tokens: forecast.cached_tokens,
            waited_micros: waited,
        }
    }
}

impl From<proto::Decision> for Decision {
    fn from(decision: proto::Decision) -> Self {
        let verdict = decision.verdict();
        let proto::Decision {
            endpoints, prefill, rank, is_restricted, spare_attempts, is_search, pool, ..
        } = decision;
        if endpoints.is_empty() {
            return match verdict {
                Verdict::Queued => Self::Queued,
                Verdict::LeftToEnvoy => Self::LeftToEnvoy,
                Verdict::NoneEligible => Self::Refuse(Rejection::NoneEligible),
                Verdict::NoPrefillPod => Self::Refuse(Rejection::NoPrefillPod),
                Verdict::NoPoolToSearch => Self::Refuse(Rejection::NoPoolToSearch),
                Verdict::Saturated => Self::Refuse(Rejection::Saturated),
                Verdict::QueueFull => Self::Refuse(Rejection::QueueFull),
                Verdict::Expired => Self::Refuse(Rejection::Expired),
                _ => Self::Refuse(Rejection::NoEndpoints),
            };
        }
        let reason = match verdict {
            Verdict::Prefix => Reason::Prefix,
            Verdict::Session => Reason::Session,
            Verdict::Adapter => Reason::Adapter,
            Verdict::Local => Reason::Local,
            _ => Reason::Load,
        };
        Self::Send(Choice {
            endpoints,
            reason,
            prefill,
            rank,
            is_restricted,
            spare_attempts,
            is_search,
            pool,
            forecast: Forecast {
                prompt_tokens: decision.prompt_tokens,
                cached_tokens: decision.cached_tokens,
            },
            waited: decision.waited_micros,
        })
    }
}

impl From<Live> for proto::Live {
    fn from(Live { pick, address, decoding, prefill, rank, awaits_token }: Live) -> Self {
        Self { pick: Some(pick.into()), address, decoding, prefill, rank, awaits_token }
    }
}

impl From<proto::Live> for Live {
    fn from(proto::Live { pick, address, decoding, prefill, rank, awaits_token }: proto::Live) -> Self {
        Self { pick: pick.unwrap_or_default().into(), address, decoding, prefill, rank, awaits_token }
    }
}

impl From<Progress> for proto::Progress {
    fn from(progress: Progress) -> Self {
        let Progress { attribution, first_token, stored, usage, outcome, finished, refused } = progress;
        let (outcome, refused) = (outcome.map(Into::into), refused.map(Into::into));
        Self { attribution, first_token, stored, usage, outcome, finished, refused }
    }
}

impl From<proto::Progress> for Progress {
    fn from(progress: proto::Progress) -> Self {
        let proto::Progress { attribution, first_token, stored, usage, outcome, finished, refused } =
            progress;
        let (outcome, refused) = (outcome.map(Into::into), refused.and_then(|count| count.try_into().ok()));
        Self { attribution, first_token, stored, usage, outcome, finished, refused }
    }
}

impl From<Outcome> for proto::Outcome {
    fn from(Outcome { kind, status }: Outcome) -> Self {
        Self { kind: kind.into(), status: status.unwrap_or(0).into() }
    }
}

impl From<proto::Outcome> for Outcome {
    fn from(outcome: proto::Outcome) -> Self {
        Self { kind: outcome.kind(), status: u16::try_from(outcome.status).ok().and_then(unless_zero) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_pick_comes_back_whole_and_blocks_that_make_no_sense_are_dropped() {
        let prompt = Prompt { hashes: vec![1, 2], ends: vec![64, 128], bytes: 130, ..Prompt::default() };
        let subset = Some(Subset::new(&["10.0.0.1, [::1]:80, ::2".to_owned()]));
        let pick = Pick { prompt, subset, session: Some(7), may_wait: true, ..Pick::default() };
        let mut message = proto::Pick::from(pick.clone());
        assert_eq!(Pick::from(message.clone()), pick);
        message.prompt.as_mut().unwrap().ends.reverse();
        assert_eq!(Pick::from(message).prompt, Prompt::opaque(130));
    }

    #[portable_test]
    fn a_list_with_a_reason_from_a_newer_release_is_still_a_list() {
        let message = proto::Decision { verdict: 99, endpoints: vec!["a".into()], ..Default::default() };
        assert_eq!(Decision::from(message).into_choice().unwrap().endpoints, ["a"]);
    }
}
