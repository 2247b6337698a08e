//! Works out which pod served a request, and which failed it, from what Envoy says about the attempts.

use crate::event::Attribution;

/// How the last attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The pod answered with this HTTP status.
    Answered(u16),
    /// The pod refused, reset or timed out.
    Broke,
    /// Through no fault of the pod: the client left, or Envoy gave up for reasons of its own.
    Abandoned,
}

impl Ending {
    /// `upstream.address` is set on Envoy's own replies too, so only the details tell them apart.
    pub fn of(details: &str, status: u16) -> Self {
        const POD_FAULTS: [&str; 4] = [
            "upstream_reset_before_response",
            "upstream_response_timeout",
            "upstream_per_try",
            "response_timeout",
        ];
        if details == "via_upstream" {
            Self::Answered(status)
        } else if POD_FAULTS.iter().any(|fault| details.starts_with(fault)) && !details.contains("overflow") {
            Self::Broke
        } else {
            Self::Abandoned
        }
    }
}

/// `last` is the host of the last attempt, which need not be in `list`.
pub fn attribute(
    list: &[String],
    last: String,
    attempts: impl FnOnce() -> u32,
    ending: Ending,
) -> Attribution {
    let ahead = list.iter().position(|entry| *entry == last).unwrap_or(list.len());
    // Envoy skips entries that it does not know yet. Unless there was an attempt for each entry ahead of
    // the last one, there is no telling which of them failed.
    let all_tried = ahead > 0 && attempts() as usize > ahead;
    let mut failed = if all_tried { list.iter().take(ahead).cloned().collect() } else { Vec::new() };
    match ending {
        Ending::Answered(status) if status < 500 && status != 429 => {
            let (fallback, unexpected) = (ahead > 0, ahead > 0 && !all_tried);
            Attribution {
                served: Some(last),
                failed,
                accepted: status < 300,
                fallback,
                unexpected,
                ..Attribution::default()
            }
        }
        Ending::Answered(_) | Ending::Broke => {
            failed.push(last);
            Attribution { failed, ..Attribution::default() }
        }
        Ending::Abandoned => Attribution { failed, ..Attribution::default() },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    /// Returns who served, and who failed.
    fn outcome(last: &str, attempts: u32, details: &str, status: u16) -> (Option<String>, String) {
        let list = ["a", "b", "c"].map(String::from);
        let attribution = attribute(&list, last.into(), || attempts, Ending::of(details, status));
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
        let unexpected = |attempts| {
            attribute(&["a".into(), "b".into()], "b".into(), || attempts, Ending::Answered(200)).unexpected
        };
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
        let attribution = attribute(&["a".into()], "a".into(), || 1, Ending::Answered(400));
        assert!(attribution.served.is_some() && !attribution.accepted && attribution.failed.is_empty());
    }
}
