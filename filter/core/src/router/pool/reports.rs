//! What a pool tells of itself: its counters to the controller, and its pods' caches and health to the next Router.

use podpick_wire::counters::Counters;
use podpick_wire::report::{Levels, Report, Subject};
use prost::Message;

use super::Pool;
use super::models::OTHER_MODELS;
use crate::Micros;
use crate::client::Client;
use crate::router::health::{SavedLimit, Verdict};
use crate::router::series::{ReportScope, Series};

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
    #[prost(message, optional, tag = "4")]
    limit: Option<SavedLimit>,
}

impl Pool {
    pub fn counters(&mut self) -> &mut Counters {
        self.series.counters()
    }

    /// Gives a model counters of its own. Call it only once a pod has accepted `client`'s request for that model.
    pub fn register_model(&mut self, model: &str, client: Client) -> Option<&mut Series> {
        if model.is_empty() || self.models.has(model) {
            return self.models.get(model);
        }
        let made_up_by = (!self.catalogs.lists(model)).then_some(client);
        Some(self.models.add(model, made_up_by))
    }

    /// What metrics call a model.
    pub fn model_label<'a>(&self, model: &'a str) -> &'a str {
        let is_served = self.models.has(model) || self.catalogs.lists(model);
        if is_served { model } else { OTHER_MODELS }
    }

    pub fn model_series(&mut self, model: &str) -> Option<&mut Series> {
        self.models.get(model)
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
        for (model, series) in self.models.iter_mut() {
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
                if let Some(series) = self.register_model(model, Client::default()) {
                    series.continue_from(report);
                }
            }
        }
    }

    pub fn export_health(&self, now: Micros, id: &str) -> impl Iterator<Item = PodHealth> {
        self.pods.iter().filter_map(move |(_, pod)| {
            let (verdicts, limit) = (pod.health().verdicts(), pod.health().save_limit(now));
            (!verdicts.is_empty() || limit.is_some()).then(|| PodHealth {
                pool: id.to_owned(),
                address: pod.address().to_owned(),
                verdicts,
                limit,
            })
        })
    }

    pub fn import_health(&mut self, now: Micros, health: PodHealth) {
        let moment = self.moment(now, false);
        if let Some(pod) = self.slot(&health.address).and_then(|slot| self.pods.get_mut(slot)) {
            for verdict in health.verdicts {
                pod.health_mut().inherit(moment, verdict);
            }
            if let Some(limit) = health.limit {
                pod.health_mut().inherit_limit(now, limit);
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
