//! The Router's answer to a [`Pick`](super::Pick).

use super::pick::MAX_SEARCHED_PODS;
use super::{Choice, OverQuota, Rejection};
use crate::shared;

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    Send(Choice),
    /// The request waits in the gateway's queue. Another decision will follow.
    Queued,
    Refuse(Rejection),
    OverQuota(OverQuota),
    /// The pool has just gone, or had no pods when the controller was last heard. Envoy may know better, and chooses.
    LeftToEnvoy,
}

impl Decision {
    /// A search of these pods, or of as many as one request may ask.
    pub fn search<'a>(addresses: impl Iterator<Item = &'a str>) -> Self {
        let mut endpoints: Vec<String> = Vec::new();
        for address in addresses {
            if endpoints.len() < MAX_SEARCHED_PODS as usize && endpoints.iter().all(|known| known != address)
            {
                endpoints.push(address.to_owned());
            }
        }
        if endpoints.is_empty() {
            return Self::Refuse(Rejection::NoEndpoints);
        }
        Self::Send(Choice { endpoints, is_search: true, ..Choice::default() })
    }

    pub fn into_choice(self) -> Option<Choice> {
        if let Self::Send(choice) = self { Some(choice) } else { None }
    }

    /// What stats and access logs call it. Users match on these names.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Send(choice) => choice.reason().as_str_name(),
            Self::Queued => "Queued",
            Self::OverQuota(_) => "OverQuota",
            Self::LeftToEnvoy => "LeftToEnvoy",
            Self::Refuse(rejection) => rejection.as_str_name(),
        }
    }
}

impl Choice {
    /// Lets Envoy try up to `most` more of the pool's `pods`, for when all those on the list have died together.
    pub fn allow_spare_attempts(&mut self, most: u32, pods: usize) {
        if !self.is_restricted && self.endpoints.len() > 1 {
            self.spare_attempts = most.min(pods.saturating_sub(self.endpoints.len()) as u32);
        }
    }
}

impl From<Decision> for shared::Decision {
    fn from(decision: Decision) -> Self {
        match decision {
            Decision::Send(choice) => Self { choice: Some(choice), ..Self::default() },
            Decision::Refuse(rejection) => Self { rejection: Some(rejection.into()), ..Self::default() },
            Decision::OverQuota(over) => Self { over_quota: Some(over), ..Self::default() },
            Decision::Queued => Self { is_queued: true, ..Self::default() },
            Decision::LeftToEnvoy => Self::default(),
        }
    }
}

impl From<shared::Decision> for Decision {
    fn from(message: shared::Decision) -> Self {
        match message.choice {
            Some(choice) if choice.endpoints.is_empty() => Self::Refuse(Rejection::NoEndpoints),
            Some(choice) => Self::Send(choice),
            None if message.rejection.is_some() => Self::Refuse(message.rejection()),
            None if message.is_queued => Self::Queued,
            None => message.over_quota.map_or(Self::LeftToEnvoy, Self::OverQuota),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_decision_comes_back_as_it_was_and_a_list_with_a_reason_from_a_newer_release_is_still_a_list() {
        let list = Decision::Send(Choice { reason: 99, endpoints: vec!["a".into()], ..Choice::default() });
        assert_eq!(list.name(), "Load");
        let refusals = [Rejection::NoEndpoints, Rejection::Expired].map(Decision::Refuse);
        for decision in
            [list, Decision::Queued, Decision::LeftToEnvoy, Decision::OverQuota(OverQuota::default())]
                .into_iter()
                .chain(refusals)
        {
            assert_eq!(Decision::from(shared::Decision::from(decision.clone())), decision);
        }
    }
}
