//! Caches that go on beyond the GPU, and output that fills them.

use super::*;

/// Pods with room for two [`long`] prompts on the GPU.
fn small_pods(count: usize, config: &str, offload_tokens: u64) -> Rig {
    let mut rig = Rig::with_config(count, config);
    rig.set_loads(vec![
        Load { capacity_tokens: 4000, offload_tokens, block_tokens: 16, ..fresh(0, 0) };
        count
    ]);
    rig
}

#[portable_test]
fn a_tier_from_metrics_or_a_setting_keeps_prompts_at_a_discount() {
    for mut rig in [small_pods(1, "{}", 8000), small_pods(1, r#"{"offloadTokens": 8000}"#, 0)] {
        for number in 0..5 {
            rig.serve(long(number));
        }
        assert_eq!([0, 1, 4].map(|number| rig.believed(long(number))), [0, 2000, 2000]);
        let [evicted, offloaded, on_gpu] =
            [9, 1, 4].map(|number| rig.router.explain(rig.now, &long(number)).pods[0].cost.unwrap());
        assert!(on_gpu < offloaded && offloaded < evicted / 2.0, "{on_gpu} {offloaded} {evicted}");
        rig.serve(long(1));
        assert_eq!(rig.router.explain(rig.now, &long(1)).pods[0].cost, Some(on_gpu));
    }
}

#[portable_test]
fn a_tier_that_nobody_told_of_is_learned_from_hits_and_unlearned_from_misses() {
    let mut rig = small_pods(4, "{}", 0);
    let prompt = |number: u64| pick(number * 100..number * 100 + 12);
    let homes: Vec<_> = (0..40).map(|number| rig.serve(prompt(number))).collect();
    let round = |rig: &mut Rig, prompts: usize, cached: u32| {
        let stays = |&(number, home): &(u64, &String)| {
            let usage_on =
                |pod: &str| Usage { cached: Some(if pod == home { cached } else { 0 }), ..Usage::default() };
            rig.serve_with_usage(prompt(number), usage_on) == *home
        };
        (0..40).rev().zip(homes.iter().rev()).take(prompts).filter(stays).count()
    };
    assert!(round(&mut rig, 40, 3000) >= 30);
    assert!(rig.router.pools["p"].index.learned_multiple() > 5.0);
    // Only a prompt that the index still has can show that the engine lacks it.
    for _ in 0..20 {
        round(&mut rig, 8, 0);
    }
    assert!(rig.router.pools["p"].index.learned_multiple() < 2.0);
}

#[portable_test]
fn output_fills_the_cache_and_is_not_counted_again_when_the_next_turn_repeats_it() {
    let output = |tokens| move |_: &str| Usage { output: Some(tokens), ..Usage::default() };
    let mut rig = small_pods(1, "{}", 0);
    rig.serve(long(0));
    rig.serve_with_usage(pick([50]), output(2500));
    rig.serve(pick([51]));
    assert_eq!(rig.believed(long(0)), 1000);

    let mut rig = small_pods(1, "{}", 0);
    rig.serve(long(0));
    rig.serve_with_usage(pick([50]), output(1500));
    rig.serve(pick(50..57));
    assert_eq!(rig.believed(long(0)), 2000);
}

#[portable_test]
fn a_count_that_is_left_out_is_a_miss_once_that_api_has_counted_a_hit() {
    let mut rig = Rig::new(1);
    let mut predicted_after = |cached| {
        rig.serve_with_usage(pick(0..10), |_| Usage { cached, may_omit_miss: true, ..Usage::default() });
        rig.router.pools.get_mut("p").unwrap().tally.counters().get(Count::PredictedCachedTokens)
    };
    let predicted = [None, None, Some(2400), None].map(&mut predicted_after);
    assert!(predicted[1] == 0 && predicted[2] > 0 && predicted[3] > predicted[2], "{predicted:?}");
}

#[portable_test]
fn the_zeros_of_a_server_that_does_not_count_cached_tokens_are_no_misses() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![Load { lacks_cached_count: true, ..Load::default() }]);
    for _ in 0..2 {
        rig.serve_with_usage(pick(0..10), |_| Usage { cached: Some(0), ..Usage::default() });
    }
    assert_eq!(rig.router.pools.get_mut("p").unwrap().tally.counters().get(Count::PredictedCachedTokens), 0);
}

#[portable_test]
fn a_list_of_answers_to_one_prompt_teaches_nothing_of_its_tokens() {
    let tokens_after = |items| {
        let mut rig = Rig::new(1);
        let (id, list) = rig.start(pick(0..10));
        let usage = Some(Usage { prompt: Some(7500), items, ..Usage::default() });
        let attribution = Some(served_by(&list[0], &[]));
        rig.tell(id, Progress { attribution, usage, finished: true, ..Progress::default() });
        rig.router.pools["p"].calibration.tokens(10_000)
    };
    assert!(tokens_after(3) == 2500.0 && tokens_after(1) > 2500.0);
}
