use super::{Scenario, Verdict, WORST_RATIO, shrink};
use crate::in_parallel;

/// Release 0.2.0 lost each of these.
const ONCE_LOST: [&str; 7] = [
    r#"{"slots": 8, "traffic": "systemPrompt", "keys": "shared"}"#,
    r#"{"pods": 2, "slots": 4, "beside": "agents", "load": 0.6}"#,
    r#"{"slots": 2, "gauges": "neverZero", "traffic": "nothingShared", "load": 0.2}"#,
    r#"{"speed": 0.25, "warmUp": 1, "traffic": "fewShot", "streams": false, "admission": "flowControl"}"#,
    r#"{"oddContext": true, "traffic": "nothingShared"}"#,
    r#"{"beside": "evaluation"}"#,
    r#"{"change": "cordon", "traffic": "fewShot"}"#,
];

#[test]
fn podpick_loses_none_of_the_scenarios_that_it_once_did() {
    let scenarios = ONCE_LOST.map(|json| serde_json::from_str::<Scenario>(json).unwrap());
    for (scenario, verdict) in scenarios.iter().zip(in_parallel(&scenarios, Verdict::of)) {
        assert!(!verdict.is_loss(), "{scenario}: {verdict}");
    }
}

#[test]
fn the_first_forty_scenarios_have_no_fault_and_at_most_two_small_losses() {
    let scenarios: Vec<_> = (0..40).map(Scenario::draw).collect();
    let mut losses = Vec::new();
    for (scenario, verdict) in scenarios.iter().zip(in_parallel(&scenarios, Verdict::of)) {
        assert!(!verdict.has_fault() && verdict.ratio() <= WORST_RATIO, "{scenario}: {verdict}");
        losses.extend(verdict.is_loss().then(|| format!("{scenario}: {verdict}")));
    }
    assert!(losses.len() <= 2, "{losses:#?}");
}

#[test]
fn a_printed_scenario_is_the_same_when_it_is_read_back() {
    for scenario in (0..50).map(Scenario::draw) {
        assert_eq!(serde_json::from_str::<Scenario>(&scenario.to_string()).unwrap(), scenario);
    }
}

#[test]
fn shrinking_drops_what_a_loss_does_not_need() {
    let drawn = Scenario::draw(7);
    let is_lost = |scenario: &Scenario| scenario.slots == drawn.slots && scenario.load == drawn.load;
    let keys = shrink(drawn.clone(), is_lost).differences().into_iter().map(|(key, _)| key);
    assert_eq!(Vec::from_iter(keys), ["seed", "slots", "load"]);
}
