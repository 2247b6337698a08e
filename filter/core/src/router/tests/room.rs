//! Whose turn it is when room comes free: among requests for different pods, and among gateways.

use podpick_wire::state::{Catalog, Lora};

use super::*;

const ONE_AT_A_TIME: &str = r#"{"saturation": {"maxRequests": 1}, "flowControl": {}}"#;

fn request(priority: i32) -> Pick {
    Pick { priority, may_wait: true, model: "m".into(), ..long(0) }
}

fn released(rig: &mut Rig) -> Vec<RequestId> {
    std::iter::from_fn(|| rig.router.poll_decision()).map(|(id, _)| id).collect()
}

fn exchange_events(first: &mut Rig, second: &mut Rig) {
    second.router.handle_events(second.now, 1, &first.router.poll_events());
    first.router.handle_events(first.now, 2, &second.router.poll_events());
}

#[portable_test]
fn a_request_waits_for_the_pods_that_can_take_it_and_holds_up_no_other() {
    let by_adapter = Pick { model: "sql".into(), ..request(0) };
    let by_subset = Pick { subset: Some(Subset::new(&[PODS[0].into()])), ..request(0) };
    for picky in [by_adapter, by_subset, Pick { max_output_tokens: 50_000, ..request(0) }] {
        let (mut rig, mut state) = (Rig::with_config(2, ONE_AT_A_TIME), test_state(&[("p", &PODS[..2])]));
        let catalog = |place, adapters| Catalog {
            endpoints: vec![place],
            models: vec!["m".into()],
            adapters,
            ..Catalog::default()
        };
        state.pools[0].catalogs = vec![catalog(0, vec!["sql".into()]), catalog(1, Vec::new())];
        rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
        rig.set_loads([65_536, 8192].map(|context_tokens| Load { context_tokens, ..fresh(0, 0) }).into());
        let [running, waiting, other, next] =
            [picky.clone(), picky, request(0), request(0)].map(|pick| rig.decide(pick).0);
        assert_eq!(rig.in_flight(), [1, 1]);
        for (ended, goes) in [(other, next), (running, waiting)] {
            rig.tell(ended, Progress::finished());
            assert_eq!(released(&mut rig), [goes]);
        }
    }
}

#[portable_test]
fn a_pod_whose_adapters_compete_takes_more_only_of_the_requests_that_have_no_other_pod() {
    let mut rig = Rig::with_config(2, r#"{"flowControl": {}}"#);
    let mut state = test_state(&[("p", &PODS[..2])]);
    let catalog = |place, adapters| Catalog {
        endpoints: vec![place],
        models: vec!["m".into()],
        adapters,
        ..Catalog::default()
    };
    state.pools[0].catalogs = vec![catalog(0, vec!["sql".into(), "go".into()]), catalog(1, Vec::new())];
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    let lora = Lora { slots: 1, active: vec![1], base_model: 2 };
    rig.set_loads(vec![Load { lora: Some(lora), ..fresh(9, 0) }, fresh(9, 0)]);
    assert_eq!(rig.decide(request(0)).1, Decision::Queued);
    rig.decide(Pick { model: "sql".into(), ..request(0) });
    rig.wait(0);
    assert_eq!(rig.in_flight(), [1, 0]);
}

/// Two pods that list two adapters each.
fn with_adapters(loads: Vec<Load>) -> Rig {
    let mut rig = Rig::with_config(2, r#"{"flowControl": {}}"#);
    let mut state = test_state(&[("p", &PODS[..2])]);
    let (models, adapters) = (vec!["m".into()], vec!["sql".into(), "go".into()]);
    state.pools[0].catalogs = vec![Catalog { endpoints: vec![0, 1], models, adapters, ..Catalog::default() }];
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    rig.set_loads(loads);
    rig
}

#[portable_test]
fn long_queues_for_adapters_are_spread_over_their_pods_with_or_without_gauges() {
    let running = |active| Load { lora: Some(Lora { slots: 1, active, base_model: 2 }), ..fresh(0, 0) };
    for loads in [vec![running(vec![1]), running(Vec::new())], vec![Load::default(); 2]] {
        let mut rig = with_adapters(loads);
        for number in 0..40 {
            rig.decide(Pick { model: "m".into(), may_wait: true, ..conversation(number) });
        }
        let in_flight = rig.in_flight();
        assert!(in_flight.iter().all(|count| (18..=22).contains(count)), "{in_flight:?}");
    }
}

#[portable_test]
fn the_last_pod_that_seems_to_have_room_does_not_get_the_whole_queue() {
    let mut rig = Rig::with_config(2, r#"{"flowControl": {}}"#);
    rig.set_loads(vec![fresh(0, 40); 2]);
    rig.set_loads(vec![Load { kv_usage: 0.8, ..fresh(0, 10) }, fresh(0, 10)]);
    for number in 0..60 {
        rig.decide(Pick { may_wait: true, stream: false, ..long(number) });
    }
    let in_flight = rig.in_flight();
    assert!(in_flight[1] < 2 * in_flight[0], "{in_flight:?}");
}

#[portable_test]
fn a_busy_gateway_gives_way_to_a_higher_priority_at_once_and_to_an_equal_one_that_is_stuck() {
    for (priority, turns_ahead) in [(5, 0), (0, 3)] {
        let [mut busy, mut quiet] = [(); 2].map(|()| Rig::with_config(1, ONE_AT_A_TIME));
        let mut running = busy.decide(request(0)).0;
        for _ in 0..20 {
            busy.decide(request(0));
        }
        exchange_events(&mut busy, &mut quiet);
        let (stuck, _) = quiet.decide(request(priority));
        quiet.wait(0);
        let turns = (0..20).position(|_| {
            for rig in [&mut busy, &mut quiet] {
                rig.wait(450 * MILLISECOND);
            }
            exchange_events(&mut busy, &mut quiet);
            busy.tell(running, Progress::finished());
            running = released(&mut busy).first().copied().unwrap_or(running);
            exchange_events(&mut busy, &mut quiet);
            released(&mut quiet) == [stuck]
        });
        assert_eq!(turns, Some(turns_ahead));
        quiet.tell(stuck, Progress::finished());
        exchange_events(&mut busy, &mut quiet);
        assert_eq!(released(&mut busy).len(), 1);
    }
}

#[portable_test]
fn the_claim_of_a_gateway_that_has_gone_expires() {
    let [mut gone, mut left] = [(); 2].map(|()| Rig::with_config(1, ONE_AT_A_TIME));
    gone.set_loads(vec![fresh(9, 0)]);
    gone.decide(request(5));
    gone.wait(0);
    exchange_events(&mut gone, &mut left);
    let (waiting, decision) = left.decide(request(0));
    assert_eq!(decision, Decision::Queued);
    left.wait(3 * SECOND);
    assert_eq!(released(&mut left), [waiting]);
}
