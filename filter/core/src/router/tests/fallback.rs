//! When a request leaves its pool.

use super::*;
use crate::event::FallsBack;

fn request(falls_back: FallsBack, number: u64) -> Pick {
    Pick { falls_back: falls_back.into(), may_wait: true, ..conversation(number) }
}

impl Rig {
    /// The requests that have left for the fallback pool, and those that have been shed.
    fn moved_and_shed(&mut self) -> [u64; 2] {
        let reports = self.router.poll_reports(self.now, ReportScope::All);
        [Count::SentToFallbackPool, Count::RefusedExpired].map(|count| reports[0].counters.get(count))
    }
}

#[portable_test]
fn it_leaves_a_pool_that_has_no_usable_pod_even_from_the_queue() {
    let mut rig = Rig::with_config(2, r#"{"flowControl": {}}"#);
    rig.set_loads(vec![silent(), fresh(0, 0)]);
    assert_eq!(rig.decide(request(FallsBack::WhenDown, 0)).1.name(), "Load");
    rig.set_loads(vec![silent(), fresh(9, 9)]);
    let [(staying, _), (leaving, _)] = [FallsBack::Never, FallsBack::WhenDown]
        .map(|when| rig.decide(Pick { tenant: Some(when as u64), ..request(when, 1) }));
    rig.set_loads(vec![silent(), silent()]);
    assert_eq!(rig.router.poll_decision(), Some((leaving, Decision::Refuse(Rejection::NoneEligible))));
    assert_eq!(rig.decide(request(FallsBack::WhenDown, 2)).1.name(), "NoneEligible");
    assert!(rig.router.knows(staying));
    assert_eq!(rig.moved_and_shed(), [2, 0]);
}

#[portable_test]
fn it_leaves_the_queue_when_its_own_pods_go_down_and_others_stay_up() {
    let mut rig = Rig::with_config(2, r#"{"flowControl": {}}"#);
    rig.set_loads(vec![fresh(9, 9), fresh(0, 0)]);
    let subset = Some(Subset::new(&[PODS[0].into()]));
    let (id, decision) = rig.decide(Pick { subset, ..request(FallsBack::WhenDown, 0) });
    assert_eq!(decision, Decision::Queued);
    rig.set_loads(vec![silent(), fresh(0, 0)]);
    assert_eq!(rig.router.poll_decision(), Some((id, Decision::Refuse(Rejection::NoneEligible))));
}

#[portable_test]
fn it_leaves_a_full_pool_only_if_the_operator_says_so() {
    for (when, counts) in [(FallsBack::WhenDown, [0, 1]), (FallsBack::WhenDownOrShed, [1, 0])] {
        let mut rig = Rig::with_config(1, r#"{"flowControl": {"timeoutMs": 100}}"#);
        rig.set_loads(vec![fresh(9, 9)]);
        assert_eq!(rig.decide(request(when, 0)).1, Decision::Queued);
        rig.wait(SECOND);
        assert_eq!(rig.moved_and_shed(), counts);
    }
}
