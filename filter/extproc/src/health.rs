//! `grpc.health.v1`, with the services that the endpoint-picker protocol names.

use podpick_common::grpc_health::Judge;
use podpick_wire::state::Pool;

use crate::picker::{Picker, Stage};

impl Judge for Picker {
    async fn reasons(&self, service: &str) -> Option<Vec<String>> {
        let view = self.view.borrow();
        let pools: Vec<_> = view.pools.iter().flat_map(|pools| pools.all.directory.pools()).collect();
        let is_fit = |pool: &Pool| view.config.unfit_parsers(pool).next().is_none();
        let has_parsers = match service {
            "liveness" => return Some(Vec::new()),
            // One bad pool must not take the picker away from the others.
            "" | "readiness" | "envoy.service.ext_proc.v3.ExternalProcessor" => {
                pools.is_empty() || pools.iter().any(|(_, pool)| is_fit(pool))
            }
            _ => is_fit(pools.iter().find(|(id, _)| Some(*id) == service.strip_prefix("pools/"))?.1),
        };
        let faults = [
            (*self.stage.borrow() != Stage::Serving, "the picker is stopping"),
            (view.pools.is_none(), "the pools are not known yet"),
            (!has_parsers, "a parser does not support the pool's appProtocol"),
        ];
        Some(faults.into_iter().filter(|(holds, _)| *holds).map(|(_, reason)| reason.to_owned()).collect())
    }
}
