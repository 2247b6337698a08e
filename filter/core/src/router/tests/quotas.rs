//! The limits of client keys.

use super::*;
use crate::event::{OverQuota, Quota};

const TWO_AT_ONCE: Quota = Quota { key: 1, max_requests: 2, tokens_per_minute: 0 };
const FEW_TOKENS: Quota = Quota { key: 2, max_requests: 0, tokens_per_minute: 3000 };

/// Its prompt has 2,000 tokens.
fn under(quota: Quota) -> Pick {
    Pick { quota: Some(quota), ..long(1) }
}

fn seconds_to_wait(rig: &mut Rig) -> Option<u32> {
    let (id, decision) = rig.decide(under(FEW_TOKENS));
    rig.tell(id, Progress::finished());
    if let Decision::OverQuota(over) = decision { over.seconds_until_tokens } else { None }
}

fn use_6000_tokens(rig: &mut Rig) {
    rig.serve_with_usage(under(FEW_TOKENS), |_| Usage { output: Some(4000), ..Usage::default() });
}

#[portable_test]
fn requests_that_wait_and_those_of_other_gateways_count_against_their_own_key_only() {
    let (mut other, mut rig) = (Rig::new(1), Rig::with_config(0, r#"{"flowControl": {}}"#));
    let queued = [(); 2].map(|()| rig.decide(Pick { may_wait: true, ..under(TWO_AT_ONCE) }));
    assert!(queued.iter().all(|(_, decision)| *decision == Decision::Queued));
    assert_eq!(rig.decide(under(TWO_AT_ONCE)).1, Decision::OverQuota(OverQuota::default()));
    rig.tell(queued[0].0, Progress::finished());
    rig.set_pods(&PODS[..1]);

    other.start(under(TWO_AT_ONCE));
    rig.router.handle_events(rig.now, 9, &other.router.poll_events());
    assert_eq!(rig.decide(under(TWO_AT_ONCE)).1, Decision::OverQuota(OverQuota::default()));
    assert!(!rig.start(under(Quota { key: 3, ..TWO_AT_ONCE })).1.is_empty());
}

#[portable_test]
fn a_key_waits_as_long_as_it_is_told_even_through_a_reload() {
    let mut rig = Rig::new(1);
    use_6000_tokens(&mut rig);
    assert_eq!(seconds_to_wait(&mut rig), Some(61));
    let mut next = Rig::new(1);
    snapshot::import(&mut next.router, next.now, snapshot::export(&mut rig.router, rig.now));
    next.wait(59 * SECOND);
    assert_eq!(seconds_to_wait(&mut next), Some(2));
    next.wait(2 * SECOND);
    assert_eq!(seconds_to_wait(&mut next), None);
}

#[portable_test]
fn open_and_abandoned_prompts_count_and_those_that_no_pod_took_do_not() {
    for (outcome, is_limited) in [(OutcomeKind::ClientLeft, true), (OutcomeKind::Unreachable, false)] {
        let mut rig = Rig::new(1);
        let open = [(); 2].map(|()| rig.start(under(FEW_TOKENS)).0);
        assert!(seconds_to_wait(&mut rig).is_some());
        for id in open {
            rig.tell(id, Progress { outcome: Some(outcome.into()), ..Progress::finished() });
        }
        assert_eq!(seconds_to_wait(&mut rig).is_some(), is_limited, "{outcome:?}");
    }
}

#[portable_test]
fn another_gateways_tokens_count_unless_they_come_from_the_controllers_history() {
    for is_past in [false, true] {
        let (mut other, mut rig) = (Rig::new(1), Rig::new(1));
        use_6000_tokens(&mut other);
        rig.router.handle_relayed(
            rig.now,
            &Relayed { origin: 9, events: other.router.poll_events(), id: 1, is_past },
        );
        assert_eq!(seconds_to_wait(&mut rig).is_none(), is_past);
    }
}
