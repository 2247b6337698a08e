//! Checks the other EnvoyFilters that may apply to a Gateway, for what they do with ext_proc.

use kube::ResourceExt;
use kube::api::DynamicObject;

use super::report::Report;
use crate::filter::{PRIORITY, filter_name};
use crate::patches::EXT_PROC;
use crate::{ObjectName, items, patches_of};

/// EnvoyFilters in this namespace apply to the whole mesh, unless Istio has been given another.
pub const ROOT_NAMESPACE: &str = "istio-system";

pub fn check(gateway: &ObjectName, filters: &[DynamicObject], report: &mut Report) {
    let mut is_alone = true;
    for filter in filters.iter().filter(|filter| may_apply(filter, gateway)) {
        let name = format!("{}/{}", filter.namespace().unwrap_or_default(), filter.name_any());
        let comes_first = filter.data["spec"]["priority"].as_i64().is_some_and(|own| own <= PRIORITY.into());
        for patch in patches_of(filter).iter().filter(|patch| patch["applyTo"] == "HTTP_FILTER") {
            let anchor = &patch["match"]["listener"]["filterChain"]["filter"]["subFilter"]["name"];
            let operation = patch["patch"]["operation"].as_str().unwrap_or_default();
            if anchor == EXT_PROC && ["MERGE", "REPLACE", "REMOVE"].contains(&operation) {
                report.problem(
                    format!("the EnvoyFilter {name} changes the EPP's filter, whose place podpick takes"),
                    format!("Delete its {operation} patch on {EXT_PROC}."),
                );
            } else if patch["patch"]["value"]["name"] != EXT_PROC {
                continue;
            } else if comes_first {
                report.problem(
                    format!("the EnvoyFilter {name} adds an ext_proc filter first, and podpick would take it for the EPP's"),
                    format!("Give that EnvoyFilter a priority above {PRIORITY}, or its filter another name."),
                );
            } else {
                report.ok(format!(
                    "the EnvoyFilter {name} adds another ext_proc filter, which podpick leaves alone"
                ));
            }
            is_alone = false;
        }
    }
    if is_alone {
        report.ok("no other EnvoyFilter adds or changes an ext_proc filter");
    }
}

/// A workload selector is taken to match.
fn may_apply(filter: &DynamicObject, gateway: &ObjectName) -> bool {
    let targets = items(&filter.data["spec"]["targetRefs"]);
    let is_for_it = targets.is_empty()
        || targets.iter().any(|target| target["kind"] != "Gateway" || target["name"] == gateway.name);
    is_for_it && filter.name_any() != filter_name(&gateway.name)
}
