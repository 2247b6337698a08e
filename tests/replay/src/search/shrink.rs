//! Makes a scenario that podpick loses as plain as it can be, while the loss stays.

use serde_json::Value;

use super::{ALLOWED_RATIO, Scenario, Verdict};

/// Each step must keep this share of what the first loss had beyond the allowed ratio.
const KEPT_SHARE: f64 = 0.5;

pub fn shrink(mut scenario: Scenario) -> (Scenario, Verdict) {
    let mut verdict = Verdict::of(&scenario);
    let (has_fault, least_ratio) =
        (verdict.has_fault(), ALLOWED_RATIO + (verdict.ratio() - ALLOWED_RATIO) * KEPT_SHARE);
    let keys: Vec<_> =
        scenario.differences().into_iter().map(|(key, _)| key).filter(|key| key != "seed").collect();
    for key in keys {
        let mut differences = scenario.differences();
        differences.shift_remove(&key);
        let plainer = serde_json::from_value(Value::Object(differences)).expect("any key can be left out");
        let next = Verdict::of(&plainer);
        if (has_fault && next.has_fault()) || (!has_fault && next.ratio() >= least_ratio) {
            (scenario, verdict) = (plainer, next);
        }
    }
    (scenario, verdict)
}
