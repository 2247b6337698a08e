//! Makes the status document from what the controller's parts know.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use podpick_controller::leader::Role;
use podpick_controller::model::PoolSpec;
use podpick_controller::scrape::{Observations, Probe, shortest_pause};
use podpick_controller::stream::{Gateway, Gateways};
use podpick_standalone::settings::check_for_keys;
use podpick_wire::config::PluginConfig;
use podpick_wire::counters::Count;
use podpick_wire::report::{Condition, SessionLevels, Subject, WHOLE_GATEWAY};
use podpick_wire::state::{ClientKeys, Endpoint, Scrape};
use podpick_wire::stream::PROTOCOL;

use super::chooser::Chooser;
use super::document::{
    Classes, EndpointState, EndpointStatus, GatewayStatus, Held, LoadStatus, MissingGateway, PoolStatus,
    Rejected, SessionsStatus, Status, TeamStatus,
};
use super::{advice, saturation, warnings};
use crate::Admin;

/// Each by its `error.code`.
const GATEWAY_REFUSALS: [(&str, Count); 5] = [
    ("path_not_allowed", Count::RefusedPath),
    ("body_budget_exhausted", Count::RefusedBodyBudget),
    ("loop_detected", Count::RefusedLoop),
    ("invalid_api_key", Count::RefusedKey),
    ("model_not_found", Count::RefusedModel),
];
const TEAM_REFUSALS: [(&str, Count); 2] =
    [("key_request_limit", Count::RefusedKeyRequests), ("key_token_limit", Count::RefusedKeyTokens)];
const POOL_REFUSALS: [(&str, Count); 4] = [
    ("no_endpoints", Count::RefusedNoEndpoints),
    ("saturated", Count::RefusedSaturated),
    ("queue_full", Count::RefusedQueueFull),
    ("queue_timeout", Count::RefusedExpired),
];

pub fn collect(admin: &Admin) -> Status {
    let (controller, published) = (&admin.controller, admin.controller.state());
    let version = published.as_ref().map(|published| published.version());
    let gateways = &*controller.gateways.lock();
    let counters = gateways.totals.get(&(WHOLE_GATEWAY.to_owned(), Subject::Pool));
    // Borrowing it twice in one statement would deadlock with a change that comes in between.
    let envoys = admin.envoys.borrow().clone();
    let mut status = Status {
        version: version.map(|version| version.to_string()),
        leader: controller.leadership.role() == Role::Leader,
        started_at: humantime::format_rfc3339_millis(admin.started_at).to_string(),
        uptime_ms: admin.started.elapsed().as_millis() as u64,
        draining: envoys.iter().any(|envoy| envoy.draining),
        gateways: gateways.present().map(|(id, held)| gateway(id, held, version)).collect(),
        missing_gateways: admin.missing_gateways.borrow().clone(),
        envoys,
        errors: controller.diagnostics.errors().into_iter().chain(admin.acks.rejections()).collect(),
        warnings: controller.diagnostics.warnings().into_iter().chain(controller.access.warning()).collect(),
        refused: GATEWAY_REFUSALS.map(|(code, count)| (code.to_owned(), counters.get(count))).into(),
        ..Status::default()
    };
    for (id, gateway) in gateways.present() {
        status.warnings.extend(gateway.warnings.iter().map(|warning| format!("{id}: {warning}")));
        if gateway.credential.is_previous {
            status
                .warnings
                .push(format!("{id} still has a previous token. Restart it before you revoke that"));
        }
        if gateway.protocol < PROTOCOL {
            status.warnings.push(format!(
                "{id} is too old: it speaks protocol {}, and this controller {PROTOCOL}. It routes and is counted, but \
                 its view of the pods' states is not shown, it ignores the path of a base URL, and it gets no pools while there \
                 are client keys. Upgrade its module",
                gateway.protocol
            ));
        }
    }
    for MissingGateway { namespace, gateway, pod, cause } in &status.missing_gateways {
        status.warnings.push(format!("the pod {pod} of the Gateway {namespace}/{gateway} {cause}"));
    }
    let Some(published) = published else { return status };
    status.state_age_ms = published.since.elapsed().as_millis() as u64;
    let (directory, clusters, configs) =
        (&published.directory, admin.acks.clusters(), gateways.configs(None));
    status.warnings.extend(advice::on_gateways(directory, &configs));
    if let Some(keys) = &directory.state().client_keys {
        status.teams = Some(teams(keys, gateways));
        let unfit = configs.iter().filter_map(|config| check_for_keys(config).err());
        status.errors.extend(unfit.map(|error| format!("a gateway's plugin_config: {error}")));
    }
    let model_names = directory.models();
    for (spec, probes) in published.specs.iter().zip(&published.probes) {
        let mut pool = pool(spec, probes, gateways);
        let id = pool.id();
        let configs = gateways.configs(Some(&id));
        // A standby has no gateways to tell by.
        if status.leader {
            let chooser =
                Chooser::of(admin, gateways, &spec.pool, advice::has_cluster(directory, &id, &clusters));
            (pool.on_epp, pool.picker_lost) = (chooser == Chooser::Epp, chooser == Chooser::LostPicker);
        }
        if pool.picker_lost {
            pool.warnings.push(format!(
                "no picker behind its Service {} is connected, so its requests fail or go by round robin",
                spec.pool.picker
            ));
        }
        let own_names = model_names.iter().filter(|(_, owner)| **owner == id);
        pool.model_names = own_names.map(|(name, _)| (*name).to_owned()).collect();
        let policy = |config: &&PluginConfig| {
            config.settings_of(&id, directory.owners_settings(&id)).policy.to_string()
        };
        pool.policies = configs.iter().map(policy).collect();
        pool.errors = advice::mismatches(&spec.pool, &configs);
        pool.warnings.extend(advice::on_pool(directory, &spec.pool, &configs, &clusters));
        pool.saturation =
            saturation::by_stage(directory, &spec.pool, &pool.endpoints, configs.first().copied());
        status.pools.push(pool);
    }
    let asked = controller.scraper.options.interval;
    let interval = shortest_pause(asked, status.pools.iter().map(|pool| pool.usable).sum());
    status.scrape_interval_ms = interval.as_millis() as u64;
    if asked.is_some_and(|asked| interval > asked) {
        status.warnings.push(format!("with this many endpoints, each is scraped every {interval:?}"));
    }
    status
}

fn teams(listed: &ClientKeys, gateways: &Gateways) -> BTreeMap<String, TeamStatus> {
    let mut teams = BTreeMap::new();
    for (name, counters) in &gateways.totals.teams {
        let refused = TEAM_REFUSALS.map(|(code, count)| (code.to_owned(), counters.get(count))).into();
        let keys = listed.keys.iter().filter(|key| key.team == *name).count();
        teams.insert(name.clone(), TeamStatus { keys, totals: counters.clone().into(), refused });
    }
    teams
}

fn pool(spec: &PoolSpec, probes: &[Arc<Probe>], gateways: &Gateways) -> PoolStatus {
    let id = spec.pool.id();
    let members = spec.pool.endpoints.iter().zip(probes);
    let endpoints: Vec<_> =
        members.map(|(member, probe)| endpoint(&id, member, &probe.seen(), gateways)).collect();
    let key = (id.clone(), Subject::Pool);
    let counters = gateways.totals.get(&key);
    let sessions = gateways
        .levels(&key)
        .map(|levels| levels.sessions)
        .fold(SessionLevels::default(), SessionLevels::merge);
    let mut warnings = spec.warnings.clone();
    warnings.extend(warnings::on_scrapes(spec, probes));
    warnings.extend(warnings::on_endpoints(&endpoints));
    warnings.extend(warnings::on_traffic(&id, gateways, sessions));
    warnings
        .extend(gateways.levels(&key).any(|levels| levels.lacks_gate).then(|| warnings::NO_GATE.to_owned()));
    PoolStatus {
        name: spec.pool.name.clone(),
        namespace: spec.pool.namespace.clone(),
        app_protocol: spec.pool.app_protocol().to_owned(),
        resource_version: spec.resource_version.clone(),
        models: spec.pool.models.clone(),
        ready: endpoints.len(),
        usable: endpoints.iter().filter(|endpoint| endpoint.state.is_usable()).count(),
        endpoints,
        queued: gateways.levels(&key).map(|levels| u64::from(levels.queued)).sum(),
        saturated: gateways.levels(&key).any(|levels| levels.saturated),
        sessions: SessionsStatus {
            live: sessions.live,
            waiting: sessions.waiting,
            displaced: sessions.displaced,
            needed_tokens: sessions.live_tokens.saturating_add(sessions.waiting_tokens),
            capacity_tokens: sessions.capacity_tokens,
        },
        picks_ignored: gateways.totals.unexpected_share(&id) > warnings::IGNORED_SHARE,
        refused: POOL_REFUSALS.map(|(code, count)| (code.to_owned(), counters.get(count))).into(),
        totals: counters.into(),
        by_model: gateways
            .totals
            .models(&id)
            .map(|(model, counters)| (model.to_owned(), counters.clone().into()))
            .collect(),
        classes: Classes {
            queued: gateways.levels(&key).flat_map(|levels| levels.queued_flows.clone()).collect(),
            on_departed_pods: gateways.levels(&key).flat_map(|levels| levels.flows.clone()).collect(),
            measured: gateways
                .totals
                .classes(&id)
                .map(|(class, counters)| (class.clone(), counters.clone()))
                .collect(),
        },
        warnings,
        ..PoolStatus::default()
    }
}

fn endpoint(pool_id: &str, endpoint: &Endpoint, seen: &Observations, gateways: &Gateways) -> EndpointStatus {
    let key = (pool_id.to_owned(), Subject::Endpoint(endpoint.address.clone()));
    let conditions = gateways.levels(&key).filter_map(|levels| levels.condition.as_ref());
    let worst = conditions.max_by_key(|condition| condition.state).cloned().unwrap_or_default();
    let (state, reason) = state_of(&worst, seen);
    let (load, list) = (&seen.published, seen.models.clone().unwrap_or_default());
    let learned = |speed: f32| (speed > 0.0).then_some(speed);
    EndpointStatus {
        address: endpoint.address.clone(),
        name: endpoint.name.clone(),
        in_flight: gateways.levels(&key).map(|levels| u64::from(levels.in_flight)).sum(),
        totals: gateways.totals.get(&key).into(),
        state,
        reason,
        engine: seen.engine.clone(),
        loads_on_demand: load.loaded.is_some(),
        context_tokens: (load.context_tokens > 0).then_some(load.context_tokens),
        failing: matches!(state, EndpointState::Failing | EndpointState::Refusing),
        cordoned: endpoint.cordoned,
        silent: state == EndpointState::Silent,
        models: list.models.iter().cloned().collect(),
        closes_connections: list.closes_connections,
        adapters: list.adapters.iter().cloned().collect(),
        prefill_tokens_per_second: learned(worst.prefill_tokens_per_second),
        output_tokens_per_second: learned(worst.output_tokens_per_second),
        scrape_interval_ms: seen.pause.as_millis() as u64,
        load: (load.scrape() == Scrape::Fresh).then(|| LoadStatus {
            engine: seen.engine.clone().unwrap_or_default(),
            waiting: load.waiting,
            running: load.running,
            kv_usage: load.kv_usage,
            capacity_tokens: load.capacity_tokens,
            offload_tokens: load.offload_tokens,
            ranks: load.ranks.len().max(1),
        }),
        scrape_error: seen.problem(Instant::now().into()),
        flows: gateways.levels(&key).flat_map(|levels| levels.flows.iter().cloned()).collect(),
    }
}

/// The state is the one that gateways go by. Until one has told, it is what they will hear from the scrapes.
fn state_of(told: &Condition, seen: &Observations) -> (EndpointState, Option<String>) {
    let state = match told.state {
        Some(_) => told.state(),
        None if seen.published.scrape() == Scrape::Silent => seen.published.absence().into(),
        None => EndpointState::Ok,
    };
    match state {
        EndpointState::Silent | EndpointState::Loading => (state, seen.problem(Instant::now().into())),
        _ => (state, Some(told.reason.clone()).filter(|reason| !reason.is_empty())),
    }
}

pub fn gateway(id: &str, gateway: &Gateway, current: Option<u64>) -> GatewayStatus {
    let held = |&(version, at): &(u64, _)| Held {
        version: version.to_string(),
        at: humantime::format_rfc3339_millis(at).to_string(),
    };
    GatewayStatus {
        id: id.to_owned(),
        version: gateway.version().map(|version| version.to_string()),
        current: current.is_some() && gateway.version() == current,
        connected: gateway.is_connected(),
        last_connected: if gateway.is_connected() { Some(Instant::now()) } else { gateway.last_close },
        module: gateway.module.clone(),
        lag_ms: gateway.behind_since.map_or(0, |since| since.elapsed().as_millis() as u64),
        history: gateway.history.iter().map(held).collect(),
        rejected: gateway
            .rejection
            .as_ref()
            .map(|ack| Rejected { version: ack.version.to_string(), reason: ack.rejection.clone() }),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use podpick_common::access::Access;
    use podpick_controller::Controller;
    use podpick_controller::scrape::{Options, Scraper};
    use podpick_engines::Engines;

    use super::*;

    #[test]
    fn a_change_to_the_envoys_never_deadlocks_with_it() {
        let access = Access::new(None, [(([127, 0, 0, 1], 0).into(), ""); 2], false).unwrap();
        let options = Options {
            interval: None,
            engines: Engines::new(Vec::new()),
            metrics: Default::default(),
            mesh_certificates: None,
        };
        let admin = Admin::new(Controller::new(access, Scraper::new(options)), Default::default());
        let (envoys, (done, is_done)) = (admin.envoys.clone(), mpsc::channel());
        let reader = thread::spawn(move || {
            for _ in 0..20_000 {
                collect(&admin);
            }
        });
        thread::spawn(move || {
            while !reader.is_finished() {
                envoys.send_modify(|_| {});
            }
            done.send(reader.join().is_ok())
        });
        assert_eq!(is_done.recv_timeout(Duration::from_secs(40)), Ok(true));
    }
}
