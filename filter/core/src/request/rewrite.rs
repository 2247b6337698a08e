//! Model rewrites: which name a request goes to its pod with.

use fastrand::Rng;
use podpick_wire::state::Rewrite;

/// The one of `rules` that applies to a request for `model`.
pub(crate) fn rule<'a>(rules: &'a [Rewrite], model: Option<&str>) -> Option<&'a Rewrite> {
    let exact = rules.iter().find(|rule| rule.models.iter().any(|name| Some(name.as_str()) == model));
    exact.or_else(|| rules.iter().find(|rule| rule.models.is_empty()))
}

/// The name that `rules` give to a request for `model`, if any of them applies.
pub(crate) fn target<'a>(rules: &'a [Rewrite], model: Option<&str>, rng: &mut Rng) -> Option<&'a str> {
    let targets = &rule(rules, model)?.targets;
    // If no target has a weight, all have the same.
    let total: u64 = targets.iter().map(|target| u64::from(target.weight)).sum();
    let weight = |weight: u32| if total == 0 { 1 } else { u64::from(weight) };
    let mut left = rng.u64(..if total == 0 { targets.len().max(1) as u64 } else { total });
    for target in targets {
        if left < weight(target.weight) {
            return Some(&target.model);
        }
        left -= weight(target.weight);
    }
    None
}

#[cfg(test)]
mod tests {
    use podpick_wire::state::Target;

    use super::*;
    use crate::portable_test;

    fn rule(models: &[&str], targets: &[(&str, u32)]) -> Rewrite {
        Rewrite {
            models: models.iter().map(|&model| model.into()).collect(),
            targets: targets.iter().map(|&(model, weight)| Target { model: model.into(), weight }).collect(),
        }
    }

    #[portable_test]
    fn an_exact_rule_beats_a_catch_all_and_then_the_earlier_rule_wins() {
        let rules = [
            rule(&[], &[("any", 0)]),
            rule(&["a", "b"], &[("first", 0)]),
            rule(&["b"], &[("second", 0)]),
            rule(&["c"], &[]),
        ];
        let rng = &mut Rng::with_seed(1);
        let targets = [Some("b"), Some("x"), None, Some("c")].map(|model| target(&rules, model, rng));
        assert_eq!(targets, [Some("first"), Some("any"), Some("any"), None]);
        assert_eq!(target(&rules[1..], Some("x"), rng), None);
    }

    #[portable_test]
    fn targets_are_drawn_by_weight_or_evenly_if_none_has_one() {
        let rng = &mut Rng::with_seed(1);
        for (weights, expected) in [([3, 1], 700..800), ([0, 0], 450..550), ([0, 5], 0..1)] {
            let rules = [rule(&[], &[("a", weights[0]), ("b", weights[1])])];
            let drawn = (0..1000).filter(|_| target(&rules, None, rng) == Some("a")).count();
            assert!(expected.contains(&drawn), "{weights:?} gave {drawn}");
        }
    }
}
