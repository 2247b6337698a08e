mod fake;

use std::collections::BTreeMap;

use podpick_core::memory_stream::MemoryStream;
use podpick_core::{MILLISECOND, SECOND};
use podpick_wire::config::MIB;
use podpick_wire::counters::Count;
use podpick_wire::names::UNBUFFERED_HEADER;
use podpick_wire::report::{Report, Subject};
use podpick_wire::state::{Endpoint, Pool, State};
use podpick_wire::stream::{Ack, ToGateway};
use prost::Message;

use self::fake::FakeEnvoy;
use crate::host::Stat;

const PODS: [&str; 4] = ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80", "10.0.0.4:80"];

fn state(version: u64, addresses: &[&str]) -> Vec<u8> {
    let endpoints =
        addresses.iter().map(|&address| Endpoint { address: address.into(), ..Endpoint::default() });
    let pool = Pool { name: "p".into(), endpoints: endpoints.collect(), ..Pool::default() };
    ToGateway {
        state: Some(State { version, hash_key: 1, pools: vec![pool], ..State::default() }),
        ..ToGateway::default()
    }
    .encode_to_vec()
}

/// Three VMs that hold version 1. The first is the owner, and stays so since it has had a request.
fn envoy(config: &str) -> FakeEnvoy {
    let mut envoy = FakeEnvoy::default();
    envoy.add_vms(3, config, 1);
    envoy.run(20 * MILLISECOND);
    envoy.push(&state(1, &PODS));
    envoy.vms[0].handle_request_headers(0, &mut MemoryStream::default(), true);
    envoy.run(200 * MILLISECOND);
    envoy
}

fn last_ack(envoy: &FakeEnvoy) -> Ack {
    envoy.process.borrow().received.iter().rev().find_map(|message| message.ack.clone()).unwrap()
}

fn owners(envoy: &FakeEnvoy) -> Vec<usize> {
    envoy.process.borrow().streams.values().copied().filter(|vm| !envoy.stopped.contains(vm)).collect()
}

/// The requests in flight and served, as the controller would work them out from the reports.
fn totals(envoy: &FakeEnvoy) -> (u32, u64) {
    let (mut in_flight, mut served) = (BTreeMap::new(), BTreeMap::new());
    for message in &envoy.process.borrow().received {
        for report in message.reports.iter().cloned().map(Report::from) {
            if matches!(report.subject, Subject::Endpoint(_)) {
                served.insert(report.series, report.counters.get(Count::Served));
                in_flight.insert(report.subject, report.levels.in_flight);
            }
        }
    }
    (in_flight.values().sum(), served.values().sum())
}

#[test]
fn one_vm_owns_the_stream_and_all_share_its_view() {
    let mut envoy = envoy("{}");
    let homes = ["a", "b", "c", "d"].map(|prompt| envoy.serve(1, prompt));
    assert_eq!(
        ["d", "c", "b", "a"].map(|prompt| envoy.serve(2, prompt)).iter().rev().collect::<Vec<_>>(),
        homes.each_ref()
    );
    envoy.run(5 * SECOND);
    assert_eq!((owners(&envoy), totals(&envoy)), (vec![0], (0, 8)));
    assert!(!envoy.process.borrow().stats.contains_key(&Stat::LocalPicks));
}

#[test]
fn a_clients_next_request_is_decided_after_the_end_of_its_last_whichever_workers_have_them() {
    let mut envoy = envoy("{}");
    let mut pods = Vec::new();
    // Between these, no worker ticks. The owner is the first VM.
    for (letter, vm) in ('a'..).zip([1, 1, 2, 2, 2, 2, 1, 0, 0, 0, 0, 0]) {
        let context = envoy.start(vm, &letter.to_string(), None);
        pods.push(envoy.respond(vm, context));
    }
    // On idle pods, new prompts take turns. A pod that still looked busy would miss its turn.
    assert_eq!(pods, [&pods[..PODS.len()]; 3].concat());
}

#[test]
fn a_conversation_keeps_its_pod_although_its_worker_has_a_long_stream_open() {
    let mut envoy = envoy("{}");
    envoy.start(1, "a stream", None);
    envoy.run(SECOND);
    let turns = (1..=6).map(|length| {
        let context = envoy.start(1, &"words ".repeat(length), None);
        envoy.respond(1, context)
    });
    let pods = Vec::from_iter(turns);
    assert!(pods.iter().all(|pod| *pod == pods[0]), "{pods:?}");
}

#[test]
fn a_body_evicts_one_on_another_worker() {
    let mut envoy = envoy(r#"{"bodyBudgetBytes": 0, "maxBodyBytes": 1073741824}"#);
    let stalled: Vec<_> = (0..64).map(|_| envoy.start(1, "", Some(MIB))).collect();
    let newcomer = envoy.start(2, "", Some(MIB));
    envoy.run(400 * MILLISECOND);
    let refusals =
        [stalled[0], stalled[1], newcomer].map(|context| envoy.request(context).stream.replies.len());
    assert_eq!(refusals, [1, 0, 0]);
}

#[test]
fn a_version_is_acknowledged_only_once_every_vm_uses_it() {
    let mut envoy = envoy("{}");
    envoy.stopped.insert(2);
    envoy.push(&state(2, &PODS[..1]));
    envoy.run(500 * MILLISECOND);
    assert_eq!(last_ack(&envoy).version, 1);
    envoy.stopped.clear();
    envoy.deliver_mail();
    assert_eq!(last_ack(&envoy), Ack { version: 2, rejection: String::new() });
}

#[test]
fn a_bad_or_corrupt_state_is_rejected_and_the_last_good_one_stays() {
    let mut envoy = envoy("{}");
    for (message, cause) in [(state(2, &["nonsense"]), "is not ip:port"), (vec![0xff; 9], "corrupt")] {
        envoy.push(&message);
        assert!(last_ack(&envoy).rejection.contains(cause));
        assert!(PODS.contains(&envoy.serve(1, "a").as_str()));
    }
}

#[test]
fn when_the_owner_dies_workers_pick_alone_and_then_a_new_owner_recovers_the_ledger() {
    let mut envoy = envoy("{}");
    let long = envoy.start(1, "long", None);
    envoy.stopped.insert(0);
    let waiting = envoy.start(2, "a", None);
    assert!(!envoy.request(waiting).forwarded);
    envoy.run(120 * MILLISECOND);
    assert!(envoy.request(waiting).forwarded);
    envoy.run(300 * MILLISECOND);
    envoy.start(2, "b", None);
    envoy.run(120 * MILLISECOND);
    let next = envoy.start(2, "c", None);
    assert!(envoy.request(next).forwarded, "an owner that has not answered is not asked again");
    envoy.run(1400 * MILLISECOND);
    assert_eq!((owners(&envoy).len(), totals(&envoy).0), (1, 4));
    envoy.finish(1, long);
    envoy.run(200 * MILLISECOND);
    assert_eq!(totals(&envoy), (3, 1));
}

#[test]
fn an_owner_that_stalled_gives_way_and_cannot_publish_an_old_state() {
    let mut envoy = envoy("{}");
    envoy.serve(1, "a");
    envoy.stopped.insert(0);
    envoy.run(2 * SECOND);
    envoy.push(&state(3, &PODS[3..]));
    envoy.vms[0].handle_stream_message(1, Some(&state(2, &PODS[..1])));
    envoy.stopped.clear();
    envoy.run(SECOND);
    assert_eq!((owners(&envoy), last_ack(&envoy).version), (vec![1], 3));
    assert_eq!(envoy.serve(0, "a"), PODS[3]);
}

#[test]
fn a_jump_of_the_clock_moves_nothing() {
    let mut envoy = envoy("{}");
    for now in [3600 * SECOND, SECOND] {
        envoy.process.borrow_mut().now = now;
        envoy.run(2 * SECOND);
        assert_eq!(owners(&envoy), [0]);
    }
}

#[test]
fn a_dead_workers_requests_and_memory_come_back() {
    let mut envoy = envoy(r#"{"bodyBudgetBytes": 10000000}"#);
    let is_held = |envoy: &mut FakeEnvoy, vm| {
        let context = envoy.start(vm, "", Some(8 * MIB));
        !envoy.request(context).stream.request.contains_key(UNBUFFERED_HEADER)
    };
    envoy.start(1, "a", None);
    assert_eq!([is_held(&mut envoy, 1), is_held(&mut envoy, 2)], [true, false]);
    envoy.stopped.insert(1);
    envoy.run(4 * SECOND);
    assert_eq!(totals(&envoy).0, 1);
    assert!(is_held(&mut envoy, 2));
}

#[test]
fn a_reload_moves_the_router_with_its_index_ledger_and_counters_and_reuses_queues() {
    let mut envoy = envoy("{}");
    let prompts = ["a", "b", "c", "d", "e", "f"];
    let homes = prompts.map(|prompt| envoy.serve(1, prompt));
    for generation in 2..7 {
        let old = envoy.vms.len() - 3;
        let draining = envoy.start(old + 1, "long", None);
        envoy.add_vms(3, "{}", generation);
        envoy.run(200 * MILLISECOND);
        assert!(matches!(owners(&envoy)[..], [owner] if owner >= old + 3) && totals(&envoy).0 == 1);
        envoy.finish(old + 1, draining);
        for vm in old..old + 3 {
            envoy.vms[vm].handle_shutdown();
            envoy.stopped.insert(vm);
        }
        assert!(prompts.iter().zip(&homes).rev().all(|(prompt, home)| envoy.serve(old + 4, prompt) == *home));
    }
    envoy.run(SECOND);
    assert_eq!(totals(&envoy), (0, 6 + 5 * 7));
    assert_eq!(envoy.process.borrow().queues.len(), 7);
}

#[test]
fn the_router_moves_from_the_main_thread_to_a_worker_with_all_it_knows() {
    let mut envoy = FakeEnvoy::default();
    envoy.add_vms(3, "{}", 1);
    envoy.run(20 * MILLISECOND);
    envoy.push(&state(1, &PODS));
    let homes = ["a", "b", "c"].map(|prompt| envoy.serve(2, prompt));
    envoy.run(SECOND);
    assert_eq!((owners(&envoy), totals(&envoy)), (vec![2], (0, 3)));
    assert_eq!(["c", "a"].map(|prompt| envoy.serve(1, prompt)).each_ref(), [&homes[2], &homes[0]]);
}

#[test]
fn what_a_stalled_owner_hands_over_late_survives_the_next_move_of_the_lease() {
    let mut envoy = envoy("{}");
    let prompts = ["a", "b", "c", "d"];
    let homes = prompts.map(|prompt| envoy.serve(1, prompt));
    envoy.stopped.extend([0, 1, 2]);
    envoy.add_vms(1, "{}", 2);
    envoy.run(1500 * MILLISECOND);
    // While the new owner is busy, the old one comes back, and a worker joins that is to have the lease.
    envoy.stopped = [3].into();
    envoy.add_vms(1, "{}", 2);
    envoy.vms[4].handle_request_headers(0, &mut MemoryStream::default(), true);
    envoy.run(400 * MILLISECOND);
    envoy.stopped.clear();
    envoy.run(SECOND);
    assert_eq!(owners(&envoy), [4]);
    assert!(prompts.iter().zip(&homes).rev().all(|(prompt, home)| envoy.serve(4, prompt) == *home));
}

#[test]
fn a_request_that_ends_before_its_worker_hears_of_the_new_owner_still_leaves_its_prefix() {
    let mut envoy = envoy("{}");
    let under_way = envoy.start(1, "a", None);
    envoy.stopped.insert(1);
    envoy.add_vms(3, "{}", 2);
    envoy.run(200 * MILLISECOND);
    envoy.stopped.clear();
    let home = envoy.finish(1, under_way);
    assert_eq!(envoy.serve(4, "a"), home);
    envoy.run(SECOND);
    assert_eq!(totals(&envoy), (0, 2));
}

#[test]
fn queued_requests_outlive_their_owner_and_are_not_picked_for_locally() {
    let mut envoy = envoy(r#"{"flowControl": {}}"#);
    envoy.push(&state(2, &[]));
    let waiting = [1, 2].map(|vm| envoy.start(vm, "a", None));
    envoy.run(SECOND);
    envoy.stopped.insert(0);
    envoy.run(2 * SECOND);
    assert!(waiting.iter().all(
        |&context| !envoy.request(context).forwarded && envoy.request(context).stream.replies.is_empty()
    ));
    envoy.push(&state(3, &PODS));
    envoy.run(2 * SECOND);
    assert!(waiting.iter().all(|&context| envoy.request(context).forwarded));
    assert!(!envoy.process.borrow().stats.contains_key(&Stat::LocalPicks));
}

#[test]
fn reloads_do_not_start_a_queued_requests_timeout_again() {
    let config = r#"{"flowControl": {"timeoutMs": 4000}}"#;
    let mut envoy = FakeEnvoy::default();
    // As in a real Envoy, the wall clock is far from 0.
    envoy.process.borrow_mut().now = 1_000_000 * SECOND;
    envoy.add_vms(3, config, 1);
    envoy.run(20 * MILLISECOND);
    envoy.push(&state(1, &[]));
    let waiting = envoy.start(1, "a", None);
    let mut refusals = Vec::new();
    for generation in 2..5 {
        envoy.add_vms(3, config, generation);
        envoy.run(1400 * MILLISECOND);
        refusals.push(envoy.request(waiting).stream.replies.len());
    }
    assert_eq!(refusals, [0, 0, 1]);
}

#[test]
fn a_reload_applies_to_waiting_requests_however_the_lease_reaches_the_new_config() {
    for fate in ["passes the lease on", "leaves", "stalls"] {
        let mut envoy = envoy(r#"{"flowControl": {}}"#);
        envoy.push(&state(2, &[]));
        let waiting = [envoy.start(1, "a", None), envoy.start(1, "b", None)];
        // The old config's workers are too busy to take the lease.
        envoy.stopped.extend([1, 2]);
        if fate == "leaves" {
            envoy.vms[0].handle_shutdown();
        }
        if fate != "passes the lease on" {
            envoy.stopped.insert(0);
        }
        envoy.add_vms(3, r#"{"flowControl": {"maxRequests": 1}}"#, 2);
        envoy.run(1500 * MILLISECOND);
        envoy.stopped.remove(&1);
        envoy.run(500 * MILLISECOND);
        let refusals = waiting.map(|context| envoy.request(context).stream.replies.len());
        assert_eq!(refusals, [0, 1], "the old owner {fate}");
    }
}

#[test]
fn a_worker_whose_owner_is_dead_leaves_admission_to_the_next_one() {
    let mut envoy = envoy(r#"{"flowControl": {}}"#);
    envoy.run(SECOND);
    envoy.stopped.insert(0);
    let waiting = [envoy.start(1, "a", None), envoy.start(2, "b", None)];
    envoy.run(500 * MILLISECOND);
    assert!(waiting.iter().all(|&context| !envoy.request(context).forwarded));
    envoy.run(3 * SECOND);
    assert!(waiting.iter().all(|&context| envoy.request(context).forwarded));
    assert!(!envoy.process.borrow().stats.contains_key(&Stat::LocalPicks));
}

#[test]
fn a_new_owner_keeps_its_queue_shut_until_a_slow_worker_has_listed_its_requests() {
    let config = r#"{"flowControl": {}, "saturation": {"maxRequests": 1}}"#;
    let mut envoy = envoy(config);
    envoy.push(&state(2, &PODS[..1]));
    envoy.run(2 * SECOND);
    let running = envoy.start(1, "a", None);
    envoy.stopped.insert(1);
    envoy.add_vms(3, config, 2);
    envoy.run(200 * MILLISECOND);
    let waiting = envoy.start(4, "b", None);
    envoy.run(2 * SECOND);
    envoy.stopped.clear();
    envoy.run(SECOND);
    assert!(!envoy.request(waiting).forwarded);
    envoy.finish(1, running);
    envoy.run(200 * MILLISECOND);
    assert!(envoy.request(waiting).forwarded);
}
