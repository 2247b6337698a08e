//! The rules of an InferenceModelRewrite, which the pools file has too.

use podpick_wire::lenient::Whole;
use podpick_wire::state;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// The rule applies if any of these does. With none it applies to every request that no other rule names.
    #[serde(default)]
    matches: Vec<Match>,
    /// One is drawn for each request.
    #[serde(default)]
    targets: Vec<Target>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Match {
    /// A test of the body's model.
    model: ModelMatch,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ModelMatch {
    /// The only kind of test.
    #[serde(default, rename = "type")]
    kind: MatchKind,
    /// The model that clients ask for.
    value: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
enum MatchKind {
    #[default]
    Exact,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Target {
    /// The model that the pod is asked for.
    model_rewrite: String,
    /// From 1 to 1,000,000. If no target has one, all are equal. Otherwise those without are never drawn.
    #[serde(default, with = "Whole::<1, 1_000_000>", skip_serializing_if = "Option::is_none")]
    weight: Option<u32>,
}

impl From<&Rule> for state::Rewrite {
    fn from(rule: &Rule) -> Self {
        let target = |target: &Target| state::Target {
            model: target.model_rewrite.clone(),
            weight: target.weight.unwrap_or(0),
        };
        Self {
            models: rule.matches.iter().map(|test| test.model.value.clone()).collect(),
            targets: rule.targets.iter().map(target).collect(),
        }
    }
}
