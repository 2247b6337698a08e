//! What the probes of the current endpoints have read, for status.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::client::{Client, HUNG_UP};
use super::models::ModelLists;
use super::observations::Reading;
use super::probe::Probe;
use crate::model::PoolSpec;

#[derive(Clone, Default)]
pub struct Readings {
    /// By pool and address.
    pub(super) probes: Arc<HashMap<(String, String), Arc<Probe>>>,
    /// The shortest time between two readings of a page.
    pub interval: Duration,
}

impl Readings {
    pub fn get(&self, pool: &str, address: &str) -> Reading {
        self.probes
            .get(&(pool.to_owned(), address.to_owned()))
            .map(|probe| probe.reading())
            .unwrap_or_default()
    }

    /// A new client for the endpoint's serving port, with the TLS settings and the token of its heartbeats.
    pub fn serving_client(&self, pool: &str, address: &str) -> Option<Client> {
        Some(self.probes.get(&(pool.to_owned(), address.to_owned()))?.target.serving_client())
    }

    pub(super) fn model_lists(&self) -> ModelLists {
        let list = |((_, address), probe): (&(_, String), &Arc<Probe>)| {
            Some((address.clone(), probe.reading().models?))
        };
        self.probes.iter().filter_map(list).collect()
    }

    /// What to tell an operator when no endpoint of a pool has metrics.
    pub fn pool_warning(&self, spec: &PoolSpec) -> Option<String> {
        let id = spec.pool.id();
        let readings = spec.pool.endpoints.iter().map(|pod| self.get(&id, &pod.address));
        let problems: Vec<_> =
            readings.map(|reading| Some((reading.problem?, reading.ever_answered))).collect::<Option<_>>()?;
        let (pod, (problem, _)) = (&spec.pool.endpoints.first()?.address, problems.first()?);
        let mut warning = format!(
            "no endpoint has metrics, so routing goes by the gateways' own counts ({pod}: {problem})"
        );
        if problems.iter().all(|(problem, _)| problem.ends_with(HUNG_UP)) {
            warning += ". Pods do that under a mesh's STRICT mutual TLS: install the chart with auth.mode=mesh, or \
                        pass --mesh-certificates. If they serve TLS themselves, pass --metrics-tls";
        } else if problems.iter().all(|(_, ever_answered)| !ever_answered) {
            warning += ". None has ever answered: do the pods listen on another port?";
            if !spec.declared_ports.is_empty() {
                warning += &format!(" Their containers declare {:?}", Vec::from_iter(&spec.declared_ports));
            }
        }
        Some(warning)
    }
}
