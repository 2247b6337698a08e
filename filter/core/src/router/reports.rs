//! What a pool tells of itself: its numbers to the controller, and its load to workers that pick alone.

use podpick_wire::report::{EndpointState, Levels, Report, Subject};

use crate::Micros;
use crate::admission::lanes::LaneId;
use crate::admission::{room, seats};
use crate::ledger::flows::Flows;
use crate::ledger::series::ReportScope;
use crate::local::UNHEALTHY;
use crate::pod::Pod;
use crate::pod::health::Asker;
use crate::pool::{Pool, View};
use crate::shared::PoolLoadSummary;

pub fn poll(now: Micros, id: &str, pool: &mut Pool, scope: ReportScope) -> Vec<Report> {
    let moment = pool.moment(now, Asker::Status);
    let mut view = View::new(pool, LaneId::Own, now);
    view.asker = Asker::Status;
    // A pool that scales from zero has no pod to list its models, so these go by what clients have asked for.
    let mut waiting = Flows::default();
    for request in pool.lanes.requests() {
        waiting.entry(&request.pick.model, &request.pick).requests += 1;
    }
    let levels = Levels {
        queued: pool.lanes.waiting() as u32,
        queued_flows: waiting.take(|model| pool.catalogs.lists(model)),
        saturated: room::is_saturated(view),
        sessions: seats::levels(view),
        lacks_gate: pool.lacks_gate,
        flows: pool.tally.departed.take(|_| true),
        ..Levels::default()
    };
    let mut reports = Vec::from_iter(pool.tally.of_pool.poll(id, || Subject::Pool, levels, scope));
    for (_, pod) in &mut pool.pods {
        reports.extend(pod.poll_report(moment, id, scope));
    }
    for (model, series) in pool.tally.models.iter_mut() {
        reports.extend(series.poll(id, || Subject::Model(model.clone()), Levels::default(), scope));
    }
    for (class, series) in pool.tally.classes.iter_mut() {
        reports.extend(series.poll(id, || Subject::Class(class.clone()), Levels::default(), scope));
    }
    for (team, series) in &mut pool.tally.teams {
        reports.extend(series.poll(id, || Subject::Team(team.clone()), Levels::default(), scope));
    }
    reports
}

pub fn load_summary(now: Micros, pool: &Pool) -> PoolLoadSummary {
    let view = View::new(pool, LaneId::Own, now);
    let requests = |pod: &Pod| match view.state(pod).name() {
        EndpointState::Ok | EndpointState::Doubted | EndpointState::Full => pod.requests(),
        _ => UNHEALTHY,
    };
    PoolLoadSummary {
        requests: pool.pods_in_order().map(requests).collect(),
        saturated: room::is_saturated(view),
    }
}
