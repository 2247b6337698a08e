//! The wait for a slot, what a key is worth beside it, and which pods a prompt fits.

use podpick_wire::state::LoadedModels;
use xxhash_rust::xxh3::xxh3_64;

use super::*;

fn queue_cost(rig: &Rig, address: &str) -> f64 {
    let pods = rig.router.explain(rig.now, &long(99)).pods;
    let terms = &pods.iter().find(|pod| pod.address == address).unwrap().terms;
    terms.iter().filter(|term| term.name == "queue").map(|term| term.value).sum()
}

#[portable_test]
fn a_key_that_all_share_draws_nothing_to_one_pod() {
    let mut rig = Rig::new(4);
    rig.set_loads(vec![fresh(0, 0); 4]);
    for number in 0..40 {
        rig.start(Pick { session: Some(7), ..conversation(number) });
    }
    assert_eq!(rig.in_flight(), [10; 4]);
}

#[portable_test]
fn a_queue_shows_the_slots_of_a_pod_and_of_its_like_until_it_runs_more_or_time_passes() {
    let mut rig = Rig::new(2);
    let costs = |rig: &mut Rig, loads: [Load; 2]| {
        rig.set_loads(loads.into());
        rig.wait(MILLISECOND);
        [0, 1].map(|pod| (queue_cost(rig, PODS[pod]) * 8.0).round())
    };
    // A slot is held for a second at first, so each request beyond eight costs an eighth, less for the time that has passed.
    assert_eq!(costs(&mut rig, [fresh(4, 8), fresh(0, 7)]), [5.0, 0.0]);
    assert_eq!(costs(&mut rig, [fresh(4, 8), fresh(4, 8)]), [5.0, 5.0]);
    assert_eq!(costs(&mut rig, [fresh(0, 12), fresh(4, 8)]), [0.0, 5.0]);
    rig.wait(600 * SECOND);
    assert_eq!(costs(&mut rig, [fresh(0, 4), fresh(0, 4)]), [0.0, 0.0]);
}

#[portable_test]
fn a_queue_behind_a_full_kv_cache_shows_no_limit_on_slots() {
    let cost_with = |kv_usage| {
        let mut rig = Rig::new(1);
        rig.set_loads(vec![Load { kv_usage, ..fresh(1, 50) }]);
        rig.set_loads(vec![fresh(0, 50)]);
        queue_cost(&rig, PODS[0])
    };
    assert!(cost_with(0.98) < cost_with(0.2) / 10.0);
}

#[portable_test]
fn where_pods_differ_in_slots_an_untried_one_may_be_like_the_smallest() {
    let mut rig = Rig::new(4);
    rig.set_loads(vec![fresh(1, 2), fresh(1, 8), fresh(0, 2), fresh(0, 3)]);
    rig.wait(MILLISECOND);
    assert_eq!([2, 3].map(|pod| queue_cost(&rig, PODS[pod]) > 0.0), [true, false]);
}

#[portable_test]
fn a_cached_prefix_is_worth_more_in_a_busy_pool() {
    let prefill_cost = |load: Load| {
        let mut rig = Rig::new(1);
        rig.set_loads(vec![load]);
        let terms = rig.router.explain(rig.now, &long(99)).pods.remove(0).terms;
        terms.into_iter().find(|term| term.name == "prefill").unwrap().value
    };
    let busy = Load { kv_usage: 0.6, capacity_tokens: 500_000, ..fresh(0, 100) };
    assert!(prefill_cost(busy) > 1.5 * prefill_cost(fresh(0, 0)));
}

#[portable_test]
fn a_prefill_goes_where_it_pauses_fewer_answers() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![fresh(0, 100); 2]);
    rig.set_loads(vec![fresh(0, 0); 2]);
    let mut decode = |pod: &str, pick| {
        let (id, _) = rig.start(Pick { subset: Some(Subset::new(&[pod.into()])), ..pick });
        rig.tell(id, Progress { first_token: Some(MILLISECOND), ..Progress::default() });
    };
    for number in 0..7 {
        decode(PODS[0], pick([number]));
    }
    decode(PODS[1], long(1));
    assert_eq!(rig.peek(long(2))[0], PODS[1]);
}

#[portable_test]
fn a_new_pod_is_taken_to_have_the_slots_of_the_others_at_once() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![fresh(0, 6); 2]);
    rig.router.handle_state(rig.now, &Directory::new(test_state(&[("p", &PODS[..3])])).unwrap());
    rig.set_loads(vec![fresh(0, 6), fresh(0, 6), fresh(0, 5)]);
    assert_eq!(
        PODS[..3].iter().map(|pod| queue_cost(&rig, pod) > 0.0).collect::<Vec<_>>(),
        [true, true, false]
    );
}

#[portable_test]
fn idle_pods_whose_kv_gauge_never_reaches_zero_share_new_conversations() {
    let mut rig = Rig::new(4);
    let homes = (0..40).map(|number| {
        rig.set_loads(vec![Load { kv_usage: 0.1, ..fresh(0, 0) }; 4]);
        rig.serve(conversation(number))
    });
    let homes: Vec<_> = homes.collect();
    assert_eq!(PODS.map(|pod| homes.iter().filter(|home| *home == pod).count()), [10; 4]);
}

#[portable_test]
fn a_request_gets_the_pods_that_it_fits_with_its_output_or_else_the_largest_that_are_up() {
    let mut rig = Rig::new(3);
    let loads = || [4096, 16_384, 65_536].map(|context_tokens| Load { context_tokens, ..fresh(0, 0) });
    rig.set_loads(loads().into());
    let pods_for = |rig: &mut Rig, blocks, max_output_tokens| {
        BTreeSet::from_iter(rig.peek(Pick { max_output_tokens, ..pick(0..blocks) }))
    };
    let from = |first: usize| PODS[first..3].iter().map(|pod| pod.to_string()).collect::<BTreeSet<_>>();
    assert_eq!(pods_for(&mut rig, 4, 0), from(0));
    assert_eq!(pods_for(&mut rig, 4, 4000), from(1));
    assert_eq!(pods_for(&mut rig, 80, 0), from(2));
    assert_eq!(pods_for(&mut rig, 400, 0), from(2));
    let [small, middle, large] = loads();
    rig.set_loads(vec![small, middle, Load { scrape: Scrape::Silent.into(), ..large }]);
    assert_eq!(rig.peek(pick(0..80)), [PODS[1]]);
}

#[portable_test]
fn a_pod_that_tells_no_limit_does_not_get_all_the_long_prompts() {
    let mut rig = Rig::new(3);
    rig.set_loads([4096, 16_384, 0].map(|context_tokens| Load { context_tokens, ..fresh(0, 0) }).into());
    assert_eq!(BTreeSet::from_iter(rig.peek(pick(0..80))), [PODS[1], PODS[2]].map(String::from).into());
}

#[portable_test]
fn an_idle_websocket_does_not_lengthen_the_time_that_a_slot_is_held() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![fresh(0, 0)]);
    rig.start(Pick { is_auxiliary: true, ..pick([]) });
    rig.wait(SECOND);
    rig.wait(60 * SECOND);
    assert_eq!(rig.router.pools["p"].typical().hold, 1.0);
}

#[portable_test]
fn a_cordoned_pod_keeps_its_conversations_but_gets_none_for_a_shared_start_or_key() {
    let mut rig = Rig::new(2);
    let going_on = |number: u64, blocks: &[u64]| {
        let prompt = pick([number, number].into_iter().chain(blocks.iter().copied())).prompt;
        Pick {
            prompt: Prompt { conversation_bytes: 2000, ..prompt },
            session: Some(7),
            ..conversation(number)
        }
    };
    let only_first = |pick| Pick { subset: Some(Subset::new(&[PODS[0].into()])), ..pick };
    rig.serve(only_first(going_on(1, &[])));
    for question in 10..15 {
        rig.serve(only_first(going_on(2, &[question])));
    }
    let mut state = test_state(&[("p", &PODS[..2])]);
    state.pools[0].endpoints[0].cordoned = true;
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    let firsts = [going_on(1, &[5]), going_on(2, &[99]), going_on(3, &[])].map(|pick| rig.serve(pick));
    assert_eq!(firsts, [PODS[0], PODS[1], PODS[1]]);
}

#[portable_test]
fn a_model_that_no_pod_has_in_memory_is_loaded_on_one_and_is_given_time_for_that() {
    let mut rig = Rig::new(3);
    rig.set_loads(vec![Load { loaded: Some(Default::default()), ..Load::default() }; 3]);
    let ask = |number| Pick { model: "mini".into(), ..conversation(number) };
    let first = rig.serve(ask(0));
    assert!((1..6).all(|number| rig.serve(ask(number)) == first));
    let other_model = Pick { model: "large".into(), ..conversation(9) };
    rig.start(other_model);
    let pool = &rig.router.pools["p"];
    assert!(pool.ranks().any(|rank| rank.backlog(rig.now, pool.typical(), 1.0) >= 10.0));
}

#[portable_test]
fn a_second_pod_loads_the_model_once_requests_queue_on_the_first() {
    let mut rig = Rig::new(2);
    let with = |names| Load { loaded: Some(LoadedModels { names }), ..Load::default() };
    rig.set_loads(vec![with(vec![xxh3_64(b"mini")]), with(Vec::new())]);
    let in_flight = [0, 1, 2, 3].map(|number| {
        rig.start(Pick { model: "mini".into(), ..conversation(number) });
        rig.in_flight()
    });
    assert_eq!((&in_flight[0][..], &in_flight[3][..]), (&[1, 0][..], &[3, 1][..]));
}
