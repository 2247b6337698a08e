use podpick_wire::state::{Load, Loads, PoolLoads, Scrape};
use podpick_wire::stream::{Ack, Relayed};

use super::*;
use crate::directory::test_state;
use crate::{SECOND, portable_test};

type TestCoordinator = Coordinator<&'static str>;

/// A coordinator whose stream is up, and whose pool has one pod.
fn connected(config: &str) -> TestCoordinator {
    let config = PluginConfig::parse(config.as_bytes()).unwrap();
    let mut coordinator =
        Coordinator::new(&config, Hello { gateway: "g".into(), epoch: 1, ..Hello::default() }, 1);
    coordinator.handle_timeout(0);
    let state = Some(test_state(&[("p", &["10.0.0.1:80"])]));
    coordinator.handle_message(0, Ok(ToGateway { state, ..ToGateway::default() }));
    effects(&mut coordinator, 0);
    coordinator
}

fn effects(coordinator: &mut TestCoordinator, now: Micros) -> Vec<Effect> {
    std::iter::from_fn(|| coordinator.poll_effect(now)).filter(|effect| *effect != Effect::Upkeep).collect()
}

#[portable_test]
fn a_state_is_handed_to_the_host_once_and_acknowledged_once_it_is_in_use() {
    let mut coordinator = connected("{}");
    let version = coordinator.poll_state().unwrap().state().version;
    assert!(coordinator.poll_state().is_none());
    coordinator.handle_state_in_use(version);
    coordinator.handle_state_in_use(version);
    let ack =
        ToController { ack: Some(Ack { version, rejection: String::new() }), ..ToController::default() };
    assert_eq!(effects(&mut coordinator, 0), [Effect::Send(Box::new(ack))]);
}

#[portable_test]
fn a_new_controller_takes_away_nothing_of_a_kind_that_it_cannot_list_yet() {
    let mut coordinator = connected("{}");
    let mut offer = |has_objective: bool, unlisted: &[Kind]| {
        let mut state = test_state(&[("p", &["10.0.0.1:80"])]);
        state.pools[0].objectives.extend(has_objective.then(|| ("batch".to_owned(), -1)));
        state.unlisted = unlisted.iter().map(|&kind| kind.into()).collect();
        coordinator.handle_message(0, Ok(ToGateway { state: Some(state), ..ToGateway::default() }));
        coordinator.poll_state().is_some()
    };
    assert!(offer(true, &[Kind::Rewrites]));
    assert!(!offer(false, &[Kind::Objectives]));
    assert!(offer(false, &[]));
}

#[portable_test]
fn a_silent_stream_is_closed_and_nothing_is_sent_on_one_that_cannot_be_opened() {
    let mut coordinator = connected("{}");
    coordinator.handle_timeout(2 * SECOND);
    assert_eq!(effects(&mut coordinator, 2 * SECOND), [Effect::CloseStream]);
    coordinator.handle_timeout(3 * SECOND);
    assert_eq!(coordinator.poll_effect(3 * SECOND), Some(Effect::OpenStream));
    coordinator.handle_stream_closed(3 * SECOND, Closure::NoCluster);
    assert_eq!(effects(&mut coordinator, 3 * SECOND), [Effect::CloseStream]);
}

#[portable_test]
fn a_waiter_comes_back_with_its_decision_unless_its_request_has_ended_and_ticks_are_fast_meanwhile() {
    let mut coordinator = connected(r#"{"flowControl": {}, "saturation": {"maxRequests": 1}}"#);
    let pick = Pick { pool: "p".into(), max_endpoints: 1, may_wait: true, ..Pick::default() };
    assert_eq!(coordinator.poll_timeout(), UPKEEP);
    for (id, name) in [(1, "runs"), (2, "leaves"), (3, "waits")] {
        assert_eq!(coordinator.handle_pick(0, id, pick.clone(), None, || name) == Decision::Queued, id > 1);
    }
    assert_eq!(coordinator.poll_timeout(), QUEUE_REVIEW);
    for id in [2, 1] {
        coordinator.handle_progress(0, id, &Progress::finished());
    }
    assert!(matches!(coordinator.poll_decision(), Some(("waits", Decision::Send(_)))));
    assert!(coordinator.poll_decision().is_none() && coordinator.waiters.is_empty());
    assert_eq!(coordinator.poll_timeout(), UPKEEP);
}

#[portable_test]
fn events_that_a_coordinator_has_not_sent_go_out_once_its_successor_has_a_stream() {
    let mut first = connected("{}");
    first.handle_pick(0, 1, Pick { pool: "p".into(), max_endpoints: 1, ..Pick::default() }, None, || "");
    let mut next = TestCoordinator::new(
        &PluginConfig::default(),
        Hello { gateway: "g".into(), epoch: 2, ..Hello::default() },
        1,
    );
    next.handle_snapshot(0, first.snapshot(0));
    next.handle_timeout(0);
    next.handle_message(0, Ok(ToGateway::default()));
    next.handle_timeout(SECOND);
    let has_events = |effect: &Effect| matches!(effect, Effect::Send(message) if !message.events.is_empty());
    assert!(effects(&mut next, SECOND).iter().any(has_events));
}

#[portable_test]
fn a_limit_on_requests_holds_while_no_pod_answers_the_controller() {
    let mut coordinator =
        connected(r#"{"flowControl": {"holdWhenEmpty": false}, "saturation": {"maxRequests": 1}}"#);
    let version = coordinator.poll_state().unwrap().state().version;
    let silent = Load { scrape: Scrape::Silent.into(), ..Load::default() };
    let loads = Some(Loads { version, pools: vec![PoolLoads { endpoints: vec![silent] }] });
    coordinator.handle_message(0, Ok(ToGateway { loads, ..ToGateway::default() }));
    let pick = Pick { pool: "p".into(), max_endpoints: 1, may_wait: true, ..Pick::default() };
    assert_eq!(
        [1, 2].map(|id| coordinator.handle_pick(0, id, pick.clone(), None, || "") == Decision::Queued),
        [false, true]
    );
}

#[portable_test]
fn the_next_coordinator_asks_for_the_events_that_came_after_the_last_one_had_any() {
    let mut first = connected("{}");
    let relayed = vec![Relayed { origin: 5, events: Vec::new(), id: 77, is_past: false }];
    first.handle_message(0, Ok(ToGateway { relayed, ..ToGateway::default() }));
    let mut next = TestCoordinator::new(&PluginConfig::default(), Hello::default(), 1);
    next.handle_snapshot(0, first.snapshot(0));
    next.handle_timeout(0);
    let effects = effects(&mut next, 0);
    let [Effect::OpenStream, Effect::Send(message)] = effects.as_slice() else { panic!("{effects:?}") };
    assert_eq!(message.hello.as_ref().unwrap().last_relayed, 77);
}

#[portable_test]
fn a_new_config_opens_a_stream_in_the_next_epoch_even_if_the_old_stream_speaks_first() {
    let mut coordinator = connected("{}");
    coordinator.handle_config(0, &PluginConfig::default());
    coordinator.handle_message(0, Ok(ToGateway::default()));
    coordinator.handle_timeout(0);
    let effects = effects(&mut coordinator, 0);
    let [Effect::OpenStream, Effect::Send(message)] = effects.as_slice() else { panic!("{effects:?}") };
    let hello = message.hello.as_ref().unwrap();
    assert_eq!((hello.gateway.as_str(), hello.epoch), ("g", 2));
}
