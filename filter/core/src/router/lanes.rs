//! Listeners of one Envoy share its Router, and may have different plugin_configs.
//!
//! A pool goes by the settings of the Router's own config. A request that came under other settings is handled in a
//! lane: those settings and a queue of their own take the place of the pool's for that while.

use std::mem;

use podpick_wire::config::PluginConfig;
use podpick_wire::routing::Routing;

use super::Router;
use super::pool::Pool;
use super::queue::Queue;
use crate::Micros;
use crate::eligibility::Role;
use crate::event::{Decision, Pick, RequestId};

pub(super) struct Lane {
    pub settings: Routing,
    pub queue: Queue,
}

impl Router {
    /// Like [`Self::pick`], for a request that came under another config than the Router's.
    pub fn pick_under(
        &mut self,
        config: &PluginConfig,
        now: Micros,
        id: RequestId,
        mut pick: Pick,
    ) -> Decision {
        self.release(now, id);
        let found = self.find_pool(&mut pick);
        let (pool_id, settings) = (pick.pool.clone(), config.routing_of(&pick.pool));
        Decision { pool: found, ..self.in_lane(&pool_id, settings, |router| router.pick(now, id, pick)) }
    }

    pub(super) fn in_lane<T>(
        &mut self,
        pool_id: &str,
        settings: Routing,
        act: impl FnOnce(&mut Self) -> T,
    ) -> T {
        let Some(pool) = self.pools.get_mut(pool_id) else { return act(self) };
        // A lane lasts until it is empty, even if a reload has made its settings the pool's own.
        let mut lane = match pool.lanes.iter().position(|lane| lane.settings == settings) {
            Some(place) => pool.lanes.swap_remove(place),
            None if pool.settings == settings => return act(self),
            None => Lane { settings, queue: Queue::default() },
        };
        pool.swap_with(&mut lane);
        let result = act(self);
        if let Some(pool) = self.pools.get_mut(pool_id) {
            pool.swap_with(&mut lane);
            if lane.queue.len() > 0 {
                pool.lanes.push(lane);
            }
        }
        result
    }
}

impl Pool {
    /// The requests that wait, in all lanes.
    pub fn queued(&self) -> usize {
        self.queue.len() + self.lanes.iter().map(|lane| lane.queue.len()).sum::<usize>()
    }

    fn swap_with(&mut self, lane: &mut Lane) {
        mem::swap(&mut self.settings, &mut lane.settings);
        mem::swap(&mut self.queue, &mut lane.queue);
        if self.settings.selector != lane.settings.selector {
            for (_, pod) in &mut self.pods {
                pod.role = Role::of(&pod.labels, &self.settings.selector);
            }
        }
    }
}
