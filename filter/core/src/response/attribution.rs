//! Works out which pod served a request, and which failed it, from what Envoy says about the attempts.

use crate::event::Attribution;
use crate::response::outcome::Outcome;

/// `last` is the host of the last attempt, which need not be in `list`. `outcome` is how that attempt ended, or `None`
/// if the pod has accepted the request.
pub fn attribute(
    list: &[String],
    last: String,
    attempts: impl FnOnce() -> u32,
    outcome: Option<Outcome>,
) -> Attribution {
    let ahead = list.iter().position(|entry| *entry == last).unwrap_or(list.len());
    // Envoy skips entries that it does not know yet. Unless there was an attempt for each entry ahead of
    // the last one, there is no telling which of them failed.
    let all_tried = ahead > 0 && attempts() as usize > ahead;
    let mut attribution = Attribution::default();
    if all_tried {
        attribution.failed.extend(list.iter().take(ahead).cloned());
    }
    match outcome {
        Some(outcome) if outcome.is_failure() => attribution.failed.push(last),
        Some(outcome) if outcome.status.is_none() => attribution.unanswered = Some(last),
        _ => {
            attribution.served = Some(last);
            attribution.accepted = outcome.is_none();
            attribution.fallback = ahead > 0;
            attribution.unexpected = ahead > 0 && !all_tried;
        }
    }
    attribution
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    /// Returns who served, and who failed.
    fn outcome(last: &str, attempts: u32, details: &str, status: u16) -> (Option<String>, String) {
        let list = ["a", "b", "c"].map(String::from);
        let outcome = match (details, status) {
            ("via_upstream", 200) => None,
            ("via_upstream", _) => Some(Outcome::of_error(status)),
            _ => Some(Outcome::of_details(details)),
        };
        let attribution = attribute(&list, last.into(), || attempts, outcome);
        (attribution.served, attribution.failed.concat())
    }

    #[portable_test]
    fn the_pod_that_answered_is_credited_and_those_before_it_are_charged() {
        assert_eq!(outcome("a", 1, "via_upstream", 200), (Some("a".into()), "".into()));
        assert_eq!(outcome("c", 3, "via_upstream", 200), (Some("c".into()), "ab".into()));
        assert_eq!(outcome("z", 4, "via_upstream", 200), (Some("z".into()), "abc".into()));
    }

    #[portable_test]
    fn entries_that_envoy_may_have_skipped_are_not_charged() {
        assert_eq!(outcome("c", 2, "via_upstream", 200), (Some("c".into()), "".into()));
        assert_eq!(outcome("z", 1, "via_upstream", 200), (Some("z".into()), "".into()));
        let unexpected =
            |attempts| attribute(&["a".into(), "b".into()], "b".into(), || attempts, None).unexpected;
        assert_eq!([1, 2].map(unexpected), [true, false]);
    }

    #[portable_test]
    fn errors_and_envoys_own_replies_credit_nobody() {
        let refused = "upstream_reset_before_response_started{remote_connection_failure}";
        assert_eq!(outcome("c", 3, refused, 503), (None, "abc".into()));
        assert_eq!(outcome("c", 3, "via_upstream", 503), (None, "abc".into()));
        assert_eq!(outcome("a", 1, "via_upstream", 429), (None, "a".into()));
        assert_eq!(outcome("b", 2, "downstream_remote_disconnect", 0), (None, "a".into()));
        assert_eq!(
            outcome("a", 1, "upstream_reset_before_response_started{overflow}", 503),
            (None, "".into())
        );
    }

    #[portable_test]
    fn a_request_that_the_pod_turned_down_is_served_but_not_accepted() {
        for status in [400, 501] {
            let attribution = attribute(&["a".into()], "a".into(), || 1, Some(Outcome::of_error(status)));
            assert!(attribution.served.is_some() && !attribution.accepted && attribution.failed.is_empty());
        }
    }
}
