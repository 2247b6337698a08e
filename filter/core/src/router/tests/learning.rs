//! What the Router makes of old gauges, of batches, and of counts that contradict its index.

use super::*;

#[portable_test]
fn a_miss_puts_the_cache_in_doubt_and_the_next_request_settles_it() {
    for (next_is_cached, left) in [(true, [2000; 3]), (false, [0, 2000, 0])] {
        let mut rig = Rig::new(1);
        for (number, cached) in [(0, 0), (0, 2000), (1, 0), (2, 0), (3, 0)] {
            rig.serve_with_cached(long(number), cached);
        }
        rig.serve_with_cached(long(3), 0);
        assert_eq!([0, 1, 2, 3].map(|number| rig.believed(long(number))), [0, 0, 0, 2000]);
        rig.serve_with_cached(long(1), if next_is_cached { 1990 } else { 0 });
        assert_eq!([0, 1, 2].map(|number| rig.believed(long(number))), left);
        assert_eq!(rig.blocks(), if next_is_cached { 32 } else { 24 });
    }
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
