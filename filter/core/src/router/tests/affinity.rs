//! What draws a request to a pod besides its prefix, and what the Router learns of pods.

use podpick_wire::state::Lora;
use xxhash_rust::xxh3::xxh3_64;

use super::*;
use crate::eligibility::Subset;

#[portable_test]
fn a_session_stays_on_its_pod_unless_that_is_swamped_and_a_stored_response_always_does() {
    let mut rig = Rig::new(4);
    let in_session = |n| Pick { session: Some(5), ..pick([n]) };
    let (id, list) = rig.start(in_session(0));
    rig.end(id, served_by(&list[1], &list[..1]));
    assert!((1..9).all(|n| rig.serve(in_session(n)) == list[1]));

    let (id, _) = rig.start(in_session(9));
    rig.tell(id, Progress { stored: Some(77), finished: true, ..Progress::default() });
    rig.set_loads(PODS.iter().map(|pod| fresh(if *pod == list[1] { 500 } else { 0 }, 0)).collect());
    assert_eq!(rig.peek(Pick { continues: Some(77), ..pick([10]) })[0], list[1]);
    assert_ne!(rig.peek(in_session(11))[0], list[1]);
}

#[portable_test]
fn pods_with_the_adapter_come_first_and_then_those_with_room() {
    let load = |active: &[&str]| {
        let active = active.iter().map(|name| xxh3_64(name.as_bytes())).collect();
        Load { lora: Some(Lora { slots: 2, active, base_model: xxh3_64(b"base") }), ..fresh(0, 0) }
    };
    for config in ["{}", r#"{"policy": "weighted", "scorers": {"lora": 1}}"#] {
        let mut rig = Rig::with_config(3, config);
        rig.set_loads(vec![load(&["a", "b"]), load(&["a"]), load(&["sql"])]);
        // It has no requests now, but is still loaded.
        rig.set_loads(vec![load(&["a", "b"]), load(&["a"]), load(&[])]);
        assert!(
            (0..3)
                .all(|n| rig.peek(Pick { model: "sql".into(), ..pick([n]) }) == [PODS[2], PODS[1], PODS[0]])
        );
        let firsts: BTreeSet<_> =
            (0..3).map(|n| rig.serve(Pick { model: "base".into(), ..pick([n]) })).collect();
        assert_eq!(firsts.len(), 3);
    }
}

#[portable_test]
fn the_weighted_policy_follows_its_weights_and_its_selector() {
    let first = |scorers: &str| {
        let selector =
            r#"{"matchExpressions": [{"key": "llm-d.ai/role", "operator": "NotIn", "values": ["both"]}]}"#;
        let mut rig = Rig::with_config(
            4,
            &format!(r#"{{"policy": "weighted", "scorers": {scorers}, "selector": {selector}}}"#),
        );
        rig.set_roles(&["", "", "", "both"]);
        rig.serve(Pick { subset: Some(Subset::new(&[PODS[2].into()])), ..pick(0..9) });
        rig.set_loads(
            [(0, 9, 0.9), (1, 0, 0.1), (2, 5, 0.5), (0, 0, 0.0)]
                .map(|(waiting, running, kv_usage)| Load { kv_usage, ..fresh(waiting, running) })
                .into(),
        );
        rig.peek(pick(0..10)).remove(0)
    };
    let scorers =
        [r#"{"queue": 1}"#, r#"{"kv": 1}"#, r#"{"activeRequests": 1}"#, r#"{"prefix": 3, "queue": "1.5"}"#];
    assert_eq!(scorers.map(first), [PODS[0], PODS[1], PODS[1], PODS[2]]);
}

#[portable_test]
fn a_subset_limits_the_list_and_one_with_no_pod_in_it_is_refused() {
    let mut rig = Rig::new(4);
    let mut within =
        |entries: &str| rig.decide(Pick { subset: Some(Subset::new(&[entries.into()])), ..pick([1]) }).1;
    let decision = within("10.0.0.2, 10.0.0.3:81").into_choice().unwrap();
    assert!(decision.endpoints == [PODS[1]] && decision.is_restricted);
    assert_eq!(
        [within(""), within("10.9.9.9")],
        [Decision::Refuse(Rejection::NoneEligible), Decision::Refuse(Rejection::NoneEligible)]
    );
}

#[portable_test]
fn a_slow_pod_is_learned_and_gets_less_of_a_wave() {
    let mut rig = Rig::new(3);
    for n in 0..15 {
        let (id, list) = rig.start(pick((0..40).map(|block| n * 100 + block)));
        let first_token = Some(if list[0] == PODS[0] { 1300 } else { 320 + n } * MILLISECOND);
        rig.tell(id, Progress { first_token, finished: true, ..Progress::default() });
    }
    rig.wait(SECOND);
    (100..190).for_each(|n| drop(rig.start(pick((0..40).map(|block| n * 100 + block)))));
    let counts = rig.in_flight();
    assert!((4..14).contains(&counts[0]) && counts[1].abs_diff(counts[2]) <= 1, "{counts:?}");
}

#[portable_test]
fn counts_calibrate_bytes_per_token_and_estimates_stay_apart_from_them() {
    let mut rig = Rig::new(1);
    let counted = Usage { prompt: Some(5000), output: Some(7), ..Usage::default() };
    for usage in [counted, counted, Usage { estimated_output: 3, ..Usage::default() }] {
        let (id, _) = rig.start(pick(0..10));
        rig.tell(id, Progress { usage: Some(usage), finished: true, ..Progress::default() });
    }
    let counters = rig.report(PODS[0]).counters;
    assert_eq!(
        [Count::PromptTokens, Count::OutputTokens, Count::EstimatedOutputTokens]
            .map(|count| counters.get(count)),
        [10_000, 14, 3]
    );
    assert!((4900..=5000).contains(&counters.get(Count::EstimatedPromptTokens)));
}

#[portable_test]
fn model_names_cannot_grow_the_reports_without_bound() {
    let mut rig = Rig::new(1);
    rig.peek(Pick { model: "never accepted".into(), ..pick([]) });
    assert_eq!(rig.router.poll_reports(rig.now, ReportScope::All).len(), 3);
    (0..500).for_each(|n| drop(rig.serve(Pick { model: format!("m{n}"), ..pick([]) })));
    assert_eq!(rig.router.poll_reports(rig.now, ReportScope::All).len(), 3 + 101);
}

#[portable_test]
fn explaining_changes_nothing_and_agrees_with_the_pick() {
    let mut rig = Rig::new(3);
    rig.serve(pick(0..9));
    rig.set_loads(vec![fresh(0, 0), fresh(0, 0), silent()]);
    let explanation = rig.router.explain(rig.now, &pick(0..10));
    assert_eq!(rig.router.explain(rig.now, &pick(0..10)), explanation);
    assert_eq!(
        (explanation.pods[2].cost, explanation.pods[2].note.as_str()),
        (None, "does not answer scrapes")
    );
    assert_eq!(
        rig.peek(pick(0..10)),
        explanation.pods[..2].iter().map(|pod| pod.address.clone()).collect::<Vec<_>>()
    );
}
