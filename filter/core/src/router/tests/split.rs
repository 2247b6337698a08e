//! Prefill and decode on different pods.

use super::*;

fn sglang() -> Load {
    Load { needs_prefill_pod: true, ..fresh(0, 0) }
}

/// Two prefill pods and two decode pods get 120 requests, and those that touch `broken` end with `status`. Returns
/// how many did, and the failures that each pod was charged with.
fn with_broken_pod(broken: &str, status: u16) -> (usize, [u64; 4]) {
    let mut rig = Rig::new(0);
    rig.set_roles(&["prefill", "prefill", "decode", "decode"]);
    let mut failed = 0;
    for number in 0..120 {
        rig.wait(20 * MILLISECOND);
        let (id, decision) = rig.decide(long(number));
        let choice = decision.into_choice().unwrap();
        let fails = choice.endpoints[0] == broken || choice.prefill.as_deref() == Some(broken);
        let outcome = if fails { Outcome::of_error(status) } else { OutcomeKind::Delivered.into() };
        rig.conclude(id, &choice.endpoints[0], !fails, outcome);
        failed += usize::from(fails);
    }
    (failed, PODS.map(|pod| rig.report(pod).counters.get(Count::Failed)))
}

#[portable_test]
fn a_failing_prefill_pod_is_blamed_and_avoided() {
    for status in [500, 502, 503] {
        let (failed, blamed) = with_broken_pod(PODS[0], status);
        assert!((1..=6).contains(&failed), "{status}: {failed}");
        assert_eq!(blamed, [failed as u64, 0, 0, 0], "{status}");
    }
    assert!(with_broken_pod(PODS[0], 401).0 <= 6);
}

#[portable_test]
fn a_failing_decode_pod_cannot_hide_behind_the_prefill_pods() {
    let (failed, blamed) = with_broken_pod(PODS[2], 500);
    assert!(failed <= 8 && blamed[0] + blamed[1] <= 1 && blamed[3] == 0, "{failed} {blamed:?}");
}

#[portable_test]
fn a_prefill_pod_that_hangs_is_the_one_that_has_stalled() {
    let mut rig = Rig::new(0);
    rig.set_roles(&["prefill", "decode"]);
    rig.start(long(0));
    rig.wait(20 * SECOND);
    assert_eq!([0, 1].map(|pod| rig.status(PODS[pod]).0), [EndpointState::Doubted, EndpointState::Ok]);
}

#[portable_test]
fn sglang_gets_a_prefill_pod_for_any_prompt_or_a_refusal_but_only_on_paths_that_are_split() {
    let mut rig = Rig::new(0);
    rig.set_roles(&["prefill", "decode"]);
    rig.set_loads(vec![sglang(); 2]);
    let mut prefill_for = |pick| rig.decide(pick).1.into_choice().unwrap().prefill;
    assert_eq!(prefill_for(pick([])).as_deref(), Some(PODS[0]));
    assert_eq!(prefill_for(Pick { may_split: false, ..long(0) }), None);
    rig.set_loads(vec![silent(), sglang()]);
    assert_eq!(rig.decide(long(0)).1.name(), "NoPrefillPod");

    for (config, verdict) in [("{}", "Load"), (r#"{"alwaysSplit": true}"#, "NoPrefillPod")] {
        let mut rig = Rig::with_config(0, config);
        rig.set_roles(&["decode"]);
        rig.set_loads(vec![sglang()]);
        assert_eq!(rig.decide(long(0)).1.name(), verdict);
    }
}
