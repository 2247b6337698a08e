//! A pod's open generations, by model, tenant and priority.

use std::collections::BTreeMap;

use podpick_wire::report::Flow;

/// Clients make up tenants, so further ones are counted together, under [`OTHER_TENANTS`].
const MAX_FLOWS: usize = 32;
const OTHER_TENANTS: &str = "other";

#[derive(Default)]
pub(in crate::router) struct Flows(BTreeMap<(String, String, i32), Flow>);

impl Flows {
    pub fn entry(&mut self, model: &str, tenant: &str, priority: i32) -> &mut Flow {
        let mut key = (model.to_owned(), tenant.to_owned(), priority);
        if self.0.len() >= MAX_FLOWS && !self.0.contains_key(&key) {
            key.1 = OTHER_TENANTS.to_owned();
        }
        self.0.entry(key).or_default()
    }

    pub(super) fn take(&mut self) -> Vec<Flow> {
        let flows = std::mem::take(&mut self.0).into_iter();
        flows.map(|((model, tenant, priority), flow)| Flow { model, tenant, priority, ..flow }).collect()
    }
}
