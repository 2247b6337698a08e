//! What one Router passes on to the next, as on a reload.

use podpick_wire::report::{Report, Subject, WHOLE_GATEWAY};

use super::{ReportScope, Router};
use crate::Micros;
use crate::admission::residents;
use crate::client::Client;
use crate::event::Live;
use crate::ledger::{Key, Origin};
use crate::pool::Pool;
use crate::shared::{PodCache, PodHealth, PoolTraffic, SavedRequest, Snapshot};

/// Taking in this many holds up picks for some tens of milliseconds.
const MAX_EXPORTED_BLOCKS: usize = 250_000;

/// It has only the most recently used part of the prefix index.
pub fn export(router: &mut Router, now: Micros) -> Snapshot {
    let save_request = |(key, live): (Key, &Live)| SavedRequest {
        id: key.id,
        live: Some(live.clone()),
        peer: match key.origin {
            Origin::Local => None,
            Origin::Peer(peer) => Some(peer),
        },
    };
    let mut snapshot = Snapshot {
        reports: router.poll_reports(now, ReportScope::All).into_iter().map(Into::into).collect(),
        requests: router.ledger.without_token().map(save_request).collect(),
        loads: router.loads.as_ref().map(|(loads, _)| loads.clone()),
        sessions: router.affinities.sessions.export(),
        last_relayed: router.ledger.peers.last_relayed,
        events: router.poll_events(),
        spent: router.ledger.quotas.export(now),
        ..Snapshot::default()
    };
    for (id, pool) in &router.pools {
        export_pool(now, id, pool, MAX_EXPORTED_BLOCKS / router.endpoints.max(1), &mut snapshot);
    }
    snapshot
}

fn export_pool(now: Micros, id: &str, pool: &Pool, blocks_per_pod: usize, snapshot: &mut Snapshot) {
    let mut traffic = PoolTraffic { pool: id.into(), ..PoolTraffic::default() };
    pool.requests.export(&mut traffic);
    pool.calibration.export(&mut traffic);
    pool.contention.export(&mut traffic);
    pool.residents.demand.export(&mut traffic);
    snapshot.traffic.push(traffic);
    snapshot.residents.extend(residents::export(&pool.residents, now, id));
    snapshot
        .waits
        .extend(pool.lanes.requests().map(|request| (request.id, now.saturating_sub(request.since))));
    for (_, pod) in &pool.pods {
        let marks: Vec<_> = pod.health.marks().cloned().collect();
        if !marks.is_empty() {
            snapshot.health.push(PodHealth { pool: id.into(), address: pod.address().into(), marks });
        }
        for rank in pod.ranks() {
            let blocks = pool.index.export(rank.cache()).take(blocks_per_pod / pod.ranks().len());
            let (hashes, sizes) = blocks.unzip();
            let (address, identity) = (pod.address().into(), pod.identity());
            snapshot.caches.push(PodCache {
                pool: id.into(),
                address,
                identity,
                hashes,
                sizes,
                rank: rank.number(),
                most_running: rank.slots.own().most,
                is_slot_limit: rank.slots.own().is_limit,
                log_answers: pod.speed.log_answers.export().filter(|_| rank.number() == 0),
            });
        }
    }
}

pub fn import(router: &mut Router, now: Micros, snapshot: Snapshot) {
    if let (None, Some(loads)) = (&router.loads, snapshot.loads) {
        router.handle_loads(now, &loads);
    }
    let since = |(id, waited)| (id, now.saturating_sub(waited));
    router.admission.inherited.extend(snapshot.waits.into_iter().map(since));
    router.affinities.sessions.import(snapshot.sessions);
    router.ledger.peers.inherit(snapshot.events, snapshot.last_relayed);
    for report in snapshot.reports.into_iter().map(Report::from) {
        if let Some(pool) = router.pools.get_mut(&report.pool) {
            import_report(pool, &report);
        } else if report.pool == WHOLE_GATEWAY {
            router.series.continue_from(&report);
        }
    }
    for spent in snapshot.spent {
        router.ledger.quotas.charge(now, spent.quota.unwrap_or_default(), spent.tokens);
    }
    for health in snapshot.health {
        if let Some(pool) = router.pools.get_mut(&health.pool) {
            import_health(now, pool, health);
        }
    }
    for session in snapshot.residents {
        if let Some(pool) = router.pools.get_mut(&session.pool) {
            residents::import(&mut pool.residents, now, session);
        }
    }
    // The caches' sizes in bytes depend on this.
    for traffic in snapshot.traffic {
        if let Some(pool) = router.pools.get_mut(&traffic.pool) {
            pool.requests.import(&traffic);
            pool.calibration.import(&traffic);
            pool.contention.import(&traffic);
            pool.residents.demand.import(&traffic);
        }
    }
    for cache in snapshot.caches {
        if let Some(pool) = router.pools.get_mut(&cache.pool) {
            import_rank(now, pool, cache);
        }
    }
    for pool in router.pools.values_mut() {
        pool.refresh(now);
    }
    for request in snapshot.requests {
        import_request(router, now, request);
    }
}

fn import_report(pool: &mut Pool, report: &Report) {
    match &report.subject {
        Subject::Pool => pool.tally.of_pool.continue_from(report),
        Subject::Endpoint(address) => {
            if let Some((pod, condition)) = pool.pod_mut(address).zip(report.levels.condition.as_ref()) {
                pod.speed.inherit(condition.prefill_tokens_per_second.into());
                pod.series.continue_from(report);
            }
        }
        Subject::Team(team) => pool.tally.team(team).continue_from(report),
        // These begin a new series, which the controller adds to the old.
        Subject::Class(_) => {}
        Subject::Model(model) => {
            if let Some(series) = pool.tally.register(model, Client::default(), &pool.catalogs) {
                series.continue_from(report);
            }
        }
    }
}

fn import_health(now: Micros, pool: &mut Pool, saved: PodHealth) {
    let Some(slot) = pool.slot(&saved.address) else { return };
    for mark in saved.marks {
        pool.add_mark(now, slot, mark);
    }
}

fn import_rank(now: Micros, pool: &mut Pool, saved: PodCache) {
    let Some(pod) = pool.pod(&saved.address).filter(|pod| pod.identity() == saved.identity) else { return };
    let capacity = pool.capacity(pod);
    let Some(pod) = pool.pod_mut(&saved.address) else { return };
    pod.speed.log_answers.import(saved.log_answers);
    let Some(rank) = pod.rank_mut(saved.rank) else { return };
    rank.slots.observe_gauges(now, saved.most_running, saved.is_slot_limit);
    let cache = rank.cache();
    pool.index.import(cache, saved.hashes.into_iter().zip(saved.sizes), capacity);
}

fn import_request(router: &mut Router, now: Micros, SavedRequest { id, live, peer }: SavedRequest) {
    let live = live.unwrap_or_default();
    let pod = router.pools.get(&live.pick.pool).and_then(|pool| pool.pod(&live.address));
    match (peer, pod.map(|pod| pod.identity())) {
        (None, _) if !router.knows(id) => router.adopt(now, id, live),
        (Some(peer), Some(identity)) => {
            let Router { ledger, pools, affinities, .. } = router;
            let key = Key { origin: Origin::Peer(peer), id };
            ledger.peers.handle_sign_of_life(now, peer);
            ledger.open_for_peer(now, pools, &mut affinities.sessions, key, live, identity);
        }
        _ => {}
    }
}
