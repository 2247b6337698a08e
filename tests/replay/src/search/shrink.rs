//! Makes a scenario that podpick loses as plain as it can be, while the loss stays.

use serde_json::Value;

use super::Scenario;

pub fn shrink(mut scenario: Scenario, is_lost: impl Fn(&Scenario) -> bool) -> Scenario {
    for (key, _) in scenario.differences().into_iter().filter(|(key, _)| key != "seed") {
        let mut differences = scenario.differences();
        differences.shift_remove(&key);
        let plainer = serde_json::from_value(Value::Object(differences)).expect("any key can be left out");
        if is_lost(&plainer) {
            scenario = plainer;
        }
    }
    scenario
}
