//! Names one metric of a page, and reads its value for each engine behind the port.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::Deserialize;

use super::page::{Page, Sample, parse_labels};

/// Series that differ only in these labels are copies of one number.
const COPY_LABELS: [&str; 4] = ["tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"];

/// `name`, `name{label=value,...}`, or either with `@label` after it for a number held in that label.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String")]
pub struct Series {
    pub name: String,
    labels: Vec<(String, String)>,
    value_label: Option<String>,
}

impl TryFrom<String> for Series {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let problem = || format!("{text:?} is not of the form name, name{{label=value}} or name@label");
        let (name, rest) = text.trim().split_at(text.trim().find(['{', '@']).unwrap_or(text.trim().len()));
        let (labels, rest) =
            rest.strip_prefix('{').map_or(Some((Vec::new(), rest)), parse_labels).ok_or_else(problem)?;
        let value_label = rest.strip_prefix('@').map(str::to_owned);
        let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c));
        if !is_name || (value_label.is_none() && !rest.is_empty()) {
            return Err(problem());
        }
        Ok(Self { name: name.to_owned(), labels, value_label })
    }
}

impl Series {
    /// One sane value for each engine behind the port.
    pub fn values(&self, page: &Page, max: f64) -> Vec<f64> {
        let mut by_engine = BTreeMap::<Vec<_>, f64>::new();
        for sample in page.samples.iter().filter(|sample| self.matches(sample)) {
            let value = match &self.value_label {
                Some(label) => sample.label(label).and_then(number),
                None => Some(sample.value),
            };
            if let Some(value) = value.filter(|value| (0.0..=max).contains(value)) {
                let engine = sample.labels.iter().filter(|(name, _)| !COPY_LABELS.contains(&name.as_str()));
                let largest = by_engine.entry(engine.collect()).or_default();
                *largest = largest.max(value);
            }
        }
        by_engine.into_values().collect()
    }

    /// For `name@label`: that label, and the whole numbers that it has on the page, if there are any.
    pub fn label_numbers(&self, page: &Page) -> Option<(&str, BTreeSet<u32>)> {
        let label = self.value_label.as_deref()?;
        let samples = page.samples.iter().filter(|sample| self.matches(sample));
        let numbers: BTreeSet<_> = samples.filter_map(|sample| sample.label(label)?.parse().ok()).collect();
        (!numbers.is_empty()).then_some((label, numbers))
    }

    /// As in PromQL, a label that is absent is empty.
    pub fn matches(&self, sample: &Sample) -> bool {
        sample.name == self.name
            && self.labels.iter().all(|(name, value)| sample.label(name).unwrap_or_default() == value)
    }
}

/// A label's value as a number. Python writes its booleans as words.
fn number(text: &str) -> Option<f64> {
    match text {
        "True" | "true" => Some(1.0),
        "False" | "false" => Some(0.0),
        _ => text.parse().ok(),
    }
}
