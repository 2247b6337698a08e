//! What a pool tells of itself: its counters to the controller, and its caches and failing pods to the next Router.

use podpick_wire::counters::Counters;
use podpick_wire::report::{Levels, Report, Subject};
use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use super::Pool;
use crate::Micros;
use crate::request::prompt::mix;
use crate::router::health::Verdict;
use crate::router::series::{ReportScope, Series};

/// Further models of a pool are counted together, under [`OTHER_MODELS`], to bound the number of metrics.
const MAX_MODELS: usize = 100;
const OTHER_MODELS: &str = "other";

/// The blocks that one rank of a pod is believed to have, most recently used first.
#[derive(Clone, PartialEq, Message)]
pub(in crate::router) struct PodCache {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(fixed64, tag = "3")]
    identity: u64,
    #[prost(fixed64, repeated, tag = "4")]
    hashes: Vec<u64>,
    #[prost(uint32, repeated, tag = "5")]
    sizes: Vec<u32>,
    #[prost(uint32, tag = "6")]
    rank: u32,
}

/// What is wrong with one pod.
#[derive(Clone, PartialEq, Message)]
pub(in crate::router) struct PodHealth {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(message, repeated, tag = "3")]
    verdicts: Vec<Verdict>,
}

impl Pool {
    pub fn counters(&mut self) -> &mut Counters {
        self.series.counters()
    }

    /// Gives a model counters of its own. That waits until a pod has accepted it, so that clients cannot make up names.
    pub fn register_model(&mut self, model: &str) -> Option<&mut Series> {
        if model.is_empty() || self.models.contains_key(model) {
            return self.models.get_mut(model);
        }
        let name = if self.models.len() < MAX_MODELS { model } else { OTHER_MODELS };
        let id = mix(self.series_seed, xxh3_64(name.as_bytes()));
        Some(self.models.entry(name.to_owned()).or_insert_with(|| Series::new(id)))
    }

    /// What metrics call a model.
    pub fn model_label<'a>(&self, model: &'a str) -> &'a str {
        let is_served = self.models.contains_key(model) || self.catalogs.lists(model);
        if is_served { model } else { OTHER_MODELS }
    }

    pub fn model_series(&mut self, model: &str) -> Option<&mut Series> {
        self.models.get_mut(model)
    }

    pub fn poll_reports(&mut self, now: Micros, id: &str, scope: ReportScope) -> Vec<Report> {
        let levels = Levels {
            queued: self.queued() as u32,
            saturated: self.is_saturated(now),
            sessions: self.session_levels(now),
            ..Levels::default()
        };
        let mut reports = Vec::from_iter(self.series.poll(id, || Subject::Pool, levels, scope));
        for (_, pod) in &mut self.pods {
            reports.extend(pod.poll_report(now, id, scope));
        }
        for (model, series) in &mut self.models {
            reports.extend(series.poll(id, || Subject::Model(model.clone()), Levels::default(), scope));
        }
        reports
    }

    pub fn import_report(&mut self, now: Micros, report: &Report) {
        match &report.subject {
            Subject::Pool => self.series.continue_from(report),
            Subject::Endpoint(address) => {
                let moment = self.moment(now, false);
                if let Some(pod) = self.slot(address).and_then(|slot| self.pods.get_mut(slot)) {
                    pod.inherit(moment, report);
                }
            }
            Subject::Model(model) => {
                if let Some(series) = self.register_model(model) {
                    series.continue_from(report);
                }
            }
        }
    }

    pub fn export_health(&self, id: &str) -> impl Iterator<Item = PodHealth> {
        self.pods.iter().filter_map(move |(_, pod)| {
            let verdicts = pod.health().verdicts();
            (!verdicts.is_empty()).then(|| PodHealth {
                pool: id.to_owned(),
                address: pod.address().to_owned(),
                verdicts,
            })
        })
    }

    pub fn import_health(&mut self, now: Micros, health: PodHealth) {
        let moment = self.moment(now, false);
        if let Some(pod) = self.slot(&health.address).and_then(|slot| self.pods.get_mut(slot)) {
            for verdict in health.verdicts {
                pod.health_mut().inherit(moment, verdict);
            }
        }
    }

    pub fn export_caches(&self, id: &str, blocks_per_pod: usize) -> impl Iterator<Item = PodCache> {
        let ranks = self.pods.iter().flat_map(|(_, pod)| pod.ranks().iter().map(move |rank| (pod, rank)));
        ranks.map(move |(pod, rank)| {
            let (hashes, sizes) =
                self.index.export(rank.cache()).take(blocks_per_pod / pod.ranks().len()).unzip();
            PodCache {
                pool: id.to_owned(),
                address: pod.address().to_owned(),
                identity: pod.identity(),
                hashes,
                sizes,
                rank: rank.number(),
            }
        })
    }

    pub fn import_cache(&mut self, cache: PodCache) {
        if let Some(pod) = self.pod(&cache.address).filter(|pod| pod.identity() == cache.identity)
            && let Some(rank) = pod.rank(cache.rank)
        {
            let (id, capacity) = (rank.cache(), self.capacity(pod));
            self.index.import(id, cache.hashes.into_iter().zip(cache.sizes), capacity);
        }
    }
}
