//! What the Router makes of old gauges, of batches, and of counts that contradict its index.

use super::*;

#[portable_test]
fn misses_of_one_client_cost_no_other_its_blocks() {
    let mut rig = Rig::new(1);
    for (number, cached) in [(0, 0), (0, 2000), (1, 0)] {
        rig.serve_with_cached(long(number), cached);
    }
    for number in [8, 9, 8, 9, 8] {
        rig.serve_with_cached(long(number), 0);
    }
    assert_eq!([0, 1].map(|number| rig.believed(long(number))), [2000; 2]);
}

/// Runs a stream of 2,000 tokens, and returns the speed that its pod has then.
fn speed_after_first_token(rig: &mut Rig, number: u64, elapsed: Micros) -> f32 {
    let (id, _) = rig.start(long(number));
    rig.tell(id, Progress { first_token: Some(elapsed), finished: true, ..Progress::default() });
    rig.wait(100 * MILLISECOND);
    rig.report(PODS[0]).levels.condition.unwrap().prefill_tokens_per_second
}

#[portable_test]
fn a_slow_start_is_corrected_by_fast_answers_and_fades_without_any() {
    let cold = || {
        let mut rig = Rig::new(1);
        let speeds = [0, 1, 2].map(|number| speed_after_first_token(&mut rig, number, 3 * SECOND));
        assert!(speeds[2] < 1000.0, "{speeds:?}");
        rig
    };
    let mut rig = cold();
    let last = (3..60).map(|number| speed_after_first_token(&mut rig, number, 20 * MILLISECOND)).last();
    assert!(last > Some(25_000.0), "{last:?}");

    let (mut rig, cost) = (cold(), |rig: &Rig| rig.router.explain(rig.now, &long(99)).pods[0].cost.unwrap());
    assert!(cost(&rig) > 10.0 * cost(&Rig::new(1)));
    rig.wait(3600 * SECOND);
    assert_eq!(cost(&rig), cost(&Rig::new(1)));
}

#[portable_test]
fn one_stall_counts_once_however_many_requests_wait_through_it() {
    let speed_after_stall = |waiting: u64| {
        let mut rig = Rig::new(1);
        speed_after_first_token(&mut rig, 99, 200 * MILLISECOND);
        let ids: Vec<_> = (100..100 + waiting).map(|number| rig.start(long(number)).0).collect();
        rig.wait(30 * SECOND);
        for id in ids {
            rig.tell(id, Progress { first_token: Some(30 * SECOND), ..Progress::finished() });
        }
        [0, 1, 2].map(|number| speed_after_first_token(&mut rig, number, 200 * MILLISECOND))
    };
    assert_eq!(speed_after_stall(40), speed_after_stall(1));
}

#[portable_test]
fn one_burst_shows_that_a_pod_is_slow() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![fresh(0, 0)]);
    let (start, ids) = (rig.now, Vec::from_iter((0..20).map(|number| rig.start(long(number)).0)));
    for id in ids {
        rig.wait(SECOND);
        rig.set_loads(vec![fresh(0, 0)]);
        rig.tell(id, Progress { first_token: Some(rig.now - start), ..Progress::finished() });
    }
    let speed = rig.report(PODS[0]).levels.condition.unwrap().prefill_tokens_per_second;
    assert!((1500.0..3000.0).contains(&speed), "{speed}");
}

#[portable_test]
fn a_pods_first_request_says_nothing_of_its_speed() {
    let speed_after = |first: Micros| {
        let mut rig = Rig::new(1);
        speed_after_first_token(&mut rig, 99, first);
        [0, 1, 2].map(|number| speed_after_first_token(&mut rig, number, 200 * MILLISECOND))
    };
    assert_eq!(speed_after(30 * SECOND), speed_after(200 * MILLISECOND));
}

#[portable_test]
fn a_late_reading_of_our_own_requests_is_not_taken_for_other_peoples_load() {
    let mut rig = Rig::new(1);
    let ids: Vec<_> = (0..8).map(|number| rig.start(conversation(number)).0).collect();
    for id in ids {
        rig.tell(id, Progress::finished());
    }
    let mut requests_after = |running| {
        rig.set_loads(vec![fresh(0, running)]);
        rig.router.explain(rig.now, &long(1)).pods[0].requests
    };
    assert_eq!([0, 2, 4, 6, 8, 7, 6].map(&mut requests_after), [0, 0, 0, 0, 0, 0, 6]);
}

#[portable_test]
fn a_slow_spell_that_has_passed_does_not_inflate_the_requests_that_only_gauges_show() {
    let backlog_after = |first_tokens: Micros| {
        let mut rig = Rig::new(1);
        for number in 0..300 {
            speed_after_first_token(
                &mut rig,
                number,
                if number < 20 { first_tokens } else { 60 * MILLISECOND },
            );
        }
        rig.set_loads(vec![fresh(1, 1)]);
        rig.router.explain(rig.now, &long(999)).pods[0].backlog_seconds
    };
    let (usual, after_spell) = (backlog_after(60 * MILLISECOND), backlog_after(5 * SECOND));
    assert!(usual > 0.0 && after_spell < 1.5 * usual, "{after_spell} against {usual}");
}

#[portable_test]
fn an_engine_without_a_prefix_cache_is_credited_with_none() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![Load { lacks_prefix_cache: true, ..fresh(0, 0) }]);
    rig.serve(long(0));
    assert_eq!(rig.blocks(), 0);
}

#[portable_test]
fn several_answers_to_one_request_are_not_taken_for_other_peoples_load() {
    let mut rig = Rig::new(1);
    rig.start(Pick { choices: 16, ..long(0) });
    rig.set_loads(vec![fresh(0, 16)]);
    assert_eq!(rig.router.explain(rig.now, &long(1)).pods[0].requests, 1);
}

#[portable_test]
fn a_batch_is_priced_by_the_length_of_each_prompt() {
    let backlog = |batch| {
        let mut rig = Rig::new(1);
        rig.start(Pick { batch, ..pick(0..524) });
        rig.router.explain(rig.now, &long(9)).pods[0].backlog_seconds
    };
    assert!(backlog(256) < 4.0 && backlog(0) > 11.0);
}

#[portable_test]
fn gauges_that_showed_our_requests_fall_when_those_end_however_often_they_are_repeated() {
    let mut rig = Rig::new(1);
    let ids: Vec<_> = (0..8).map(|n| rig.start(conversation(n)).0).collect();
    let load = || vec![Load { kv_usage: 0.9, ..fresh(6, 2) }];
    let is_saturated = |rig: &Rig| rig.router.explain(rig.now, &long(0)).saturated;
    rig.set_loads(load());
    assert!(is_saturated(&rig));
    for id in ids {
        rig.tell(id, Progress::finished());
    }
    for _ in 0..5 {
        rig.set_loads(load());
        assert!(!is_saturated(&rig));
    }
}
