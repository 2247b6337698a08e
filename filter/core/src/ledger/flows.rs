//! Generations that are open or waiting, by model, tenant and priority.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use podpick_wire::report::Flow;
use rustc_hash::FxHashMap;

use crate::client::Client;
use crate::event::Pick;

/// Clients make up names, so further ones are counted together, under [`OTHERS`].
const MAX_FLOWS: usize = 32;
pub const OTHERS: &str = "other";
const LONGEST_MODEL: usize = 256;

/// A name in a URL can be of any length, and would go into every report.
pub fn model_label(name: &str) -> &str {
    if name.len() <= LONGEST_MODEL { name } else { OTHERS }
}

/// A model, a tenant and a priority.
type Key = (String, String, i32);

/// Each flow comes with the client of one of its requests.
#[derive(Default)]
pub struct Flows(BTreeMap<Key, (Client, Flow)>);

impl Flows {
    /// `model` is what metrics call the request's model.
    pub fn entry(&mut self, model: &str, pick: &Pick) -> &mut Flow {
        let key = (model_label(model).to_owned(), pick.tenant_name.clone(), pick.priority);
        &mut self.0.entry(key).or_insert((pick.client, Flow::default())).1
    }

    /// If there are too many, the client that has the most flows is the first to lose their names. A model keeps
    /// its name if it `is_known`.
    pub fn take(&mut self, is_known: impl Fn(&str) -> bool) -> Vec<Flow> {
        let mut flows = Vec::from_iter(std::mem::take(&mut self.0));
        let (mut by_address, mut by_client) =
            (FxHashMap::<u64, u32>::default(), FxHashMap::<Client, u32>::default());
        for (_, (client, _)) in &flows {
            *by_address.entry(client.address).or_default() += 1;
            *by_client.entry(*client).or_default() += 1;
        }
        flows.sort_by_key(|(_, (client, flow))| {
            (by_address.get(&client.address), by_client.get(client), Reverse(flow.requests))
        });
        let mut merged = BTreeMap::<Key, Flow>::new();
        for (place, ((model, tenant, priority), (_, flow))) in flows.into_iter().enumerate() {
            let tenant = if place < MAX_FLOWS { tenant } else { OTHERS.to_owned() };
            let model = if place < MAX_FLOWS || is_known(&model) { model } else { OTHERS.to_owned() };
            let sum = merged.entry((model, tenant, priority)).or_default();
            sum.requests += flow.requests;
            sum.prefills += flow.prefills;
            sum.uncached_tokens += flow.uncached_tokens;
        }
        let named = |((model, tenant, priority), flow)| Flow { model, tenant, priority, ..flow };
        merged.into_iter().map(named).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn a_client_that_makes_up_tenants_loses_only_its_own_names() {
        let mut flows = Flows::default();
        let made_up = (0..100).map(|number| (Client { address: 1, key: number }, number.to_string()));
        for (client, tenant_name) in made_up.chain([(Client { address: 2, key: 0 }, "team".to_owned())]) {
            flows.entry("m", &Pick { client, tenant_name, ..Pick::default() }).requests += 1;
        }
        let flows = flows.take(|_| true);
        assert!(flows.iter().any(|flow| flow.tenant == "team"));
        assert_eq!((flows.len(), flows.iter().map(|flow| flow.requests).sum()), (MAX_FLOWS + 1, 101));
    }
}
