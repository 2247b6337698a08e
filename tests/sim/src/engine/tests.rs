use super::*;

const SMALL: Shape = Shape { block_tokens: 100, blocks: 10, ..Shape::DEFAULT };

fn job(id: u64, blocks: std::ops::Range<u64>) -> Job {
    Job {
        id,
        prompt_tokens: blocks.clone().count() * 100 + 1,
        hashes: blocks.collect(),
        output_tokens: 3,
        ..Job::default()
    }
}

/// Steps until the engine is idle, and returns each token with its time.
fn drain(engine: &mut Engine) -> Vec<(f64, Token)> {
    let (mut clock, mut timed, mut tokens) = (0.0, Vec::new(), Vec::new());
    while let Some(seconds) = engine.step(|token| tokens.push(token)) {
        clock += seconds;
        timed.extend(tokens.drain(..).map(|token| (clock, token)));
    }
    assert_eq!(engine.gauges().kv_usage, 0.0);
    timed
}

/// The job's time to first token and its cached tokens.
fn run(engine: &mut Engine, job: Job) -> (f64, usize) {
    assert!(engine.submit(job));
    let (seconds, first) = drain(engine)[0];
    (seconds, first.cached_tokens)
}

#[test]
fn a_cached_prefix_is_faster_until_it_is_evicted_from_its_end() {
    let mut engine = Engine::new(SMALL);
    let (cold, warm) = (run(&mut engine, job(1, 0..6)), run(&mut engine, job(2, 0..6)));
    assert!((cold.1, warm.1) == (0, 600) && warm.0 < cold.0 / 2.0);
    run(&mut engine, job(3, 100..106));
    assert_eq!(run(&mut engine, job(4, 0..6)).1, 300);
}

#[test]
fn a_job_waits_for_room_and_gets_it_when_another_is_cancelled_and_gauges_lag_by_a_step() {
    let mut engine = Engine::new(SMALL);
    assert!(engine.submit(job(1, 0..6)) && engine.submit(job(2, 10..16)) && !engine.submit(job(3, 20..40)));
    for expected in [(0, 0), (1, 1)] {
        engine.step(drop);
        assert_eq!((engine.gauges().running, engine.gauges().waiting), expected);
    }
    engine.cancel(1);
    assert_eq!(drain(&mut engine)[0].1.id, 2);
}

#[test]
fn jobs_grow_until_the_newest_is_preempted_and_it_goes_on_where_it_was() {
    let mut engine = Engine::new(SMALL);
    for id in [1, 2] {
        engine.submit(Job { output_tokens: 400, ..job(id, id * 10..id * 10 + 3) });
    }
    let tokens = drain(&mut engine);
    let ids: Vec<_> = tokens.iter().map(|(_, token)| token.id).collect();
    assert_eq!((&ids[..2], &ids[400..600]), (&[1, 2][..], &[1; 200][..]));
    assert!(tokens.iter().filter(|(_, token)| token.id == 2).map(|(_, token)| token.index).eq(0..400));
}

#[test]
fn output_pushes_prompts_out_of_the_gpu_and_a_host_tier_keeps_them() {
    for (host_blocks, cached) in [(0, 100), (40, 600)] {
        let mut engine = Engine::new(Shape { host_blocks, ..SMALL });
        run(&mut engine, job(1, 0..6));
        run(&mut engine, Job { output_tokens: 750, ..job(2, 10..11) });
        assert_eq!(run(&mut engine, job(3, 0..6)).1, cached);
    }
}

#[test]
fn a_request_waits_for_a_slot_and_one_whose_adapter_has_no_room_is_passed_over() {
    let first_tokens = |max_running| {
        let mut engine = Engine::new(Shape { max_running, adapter_slots: 1, ..SMALL });
        for (id, adapter) in [(0, Some(7)), (1, Some(8)), (2, None)] {
            engine.submit(Job { adapter, ..job(id, id..id + 1) });
        }
        let tokens = drain(&mut engine).into_iter().map(|(_, token)| token).enumerate();
        Vec::from_iter(tokens.filter(|(_, token)| token.index == 0).map(|(place, token)| (place, token.id)))
    };
    assert_eq!(first_tokens(1), [(0, 0), (3, 1), (6, 2)]);
    assert_eq!(first_tokens(3), [(0, 0), (1, 2), (6, 1)]);
}

#[test]
fn a_cold_engine_is_slow_over_its_first_three_prompts() {
    let mut engine = Engine::new(Shape { warm_up: 2.0, ..SMALL });
    assert_eq!(
        [0, 1, 2, 3].map(|id| run(&mut engine, job(id, id..id + 1)).0 > 2.0),
        [true, true, true, false]
    );
}
