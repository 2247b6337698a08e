//! `grpc.health.v1`, with the services that the endpoint-picker protocol names.

use std::collections::BTreeSet;
use std::convert::Infallible;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::picker::{Picker, Stage};

const READINESS: [&str; 3] = ["", "readiness", "envoy.service.ext_proc.v3.ExternalProcessor"];

/// Keeps `reporter` current.
pub async fn follow(picker: &Picker, mut reporter: HealthReporter) -> Infallible {
    let (mut views, mut stages) = (picker.view.subscribe(), picker.stage.subscribe());
    let status = |is_serving| if is_serving { ServingStatus::Serving } else { ServingStatus::NotServing };
    let mut pool_services = BTreeSet::new();
    loop {
        let view = views.borrow_and_update().clone();
        let is_up = *stages.borrow_and_update() == Stage::Serving && view.pools.is_some();
        let pools = view.pools.iter().flat_map(|pools| pools.all.directory.pools());
        let fits: Vec<_> = pools
            .map(|(id, pool)| (format!("pools/{id}"), view.config.unfit_parsers(pool).next().is_none()))
            .collect();
        // One bad pool must not take the picker away from the others.
        let is_ready = is_up && (fits.is_empty() || fits.iter().any(|(_, fits)| *fits));
        for service in READINESS {
            reporter.set_service_status(service, status(is_ready)).await;
        }
        reporter.set_service_status("liveness", ServingStatus::Serving).await;
        let before = std::mem::take(&mut pool_services);
        for (service, fits) in fits {
            reporter.set_service_status(&service, status(is_up && fits)).await;
            pool_services.insert(service);
        }
        for gone in before.difference(&pool_services) {
            reporter.clear_service_status(gone).await;
        }
        tokio::select! {
            _ = views.changed() => {}
            _ = stages.changed() => {}
        }
    }
}
