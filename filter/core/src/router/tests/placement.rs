//! Where requests go, and what the index and the ledger keep of them.

use super::*;

#[portable_test]
fn conversations_spread_over_the_pool_and_return_to_their_pod() {
    let mut rig = Rig::new(4);
    let homes: Vec<_> = (0..8).map(|n| rig.serve(pick([n]))).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 4);
    for turns in 1..6 {
        for (n, home) in homes.iter().enumerate() {
            assert_eq!(&rig.serve(pick([n as u64].into_iter().chain(0..turns))), home);
        }
    }
}

#[portable_test]
fn conversations_that_share_a_system_prompt_still_use_every_pod() {
    let mut rig = Rig::new(4);
    let homes: Vec<_> = (0..12).map(|n| rig.serve(pick([99, n]))).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 4);
    assert!((0..12).all(|n| rig.serve(pick([99, n, 1])) == homes[n as usize]));
}

#[portable_test]
fn a_few_questions_about_a_long_document_stay_with_it() {
    let mut rig = Rig::new(4);
    let pods: BTreeSet<_> = (0..20).map(|n| rig.serve(pick((0..100).chain([1000 + n])))).collect();
    assert_eq!(pods.len(), 1);
}

#[portable_test]
fn a_burst_that_shares_a_long_prefix_spreads_over_idle_pods() {
    let mut rig = Rig::new(4);
    (0..24).for_each(|n| drop(rig.start(pick((0..100).chain([1000 + n])))));
    assert!(rig.in_flight().iter().all(|count| (4..=8).contains(count)), "{:?}", rig.in_flight());
}

#[portable_test]
fn a_wave_between_two_scrapes_spreads_evenly() {
    let mut rig = Rig::new(4);
    for n in 0..40 {
        rig.start(pick([n, n]));
    }
    assert_eq!(rig.in_flight(), [10; 4]);
}

#[portable_test]
fn a_cached_prefix_outweighs_a_little_load_but_not_a_long_queue() {
    let mut rig = Rig::new(2);
    let home = rig.serve(pick(0..20));
    let loads = |busy: Load| {
        PODS[..2].iter().map(|pod| if *pod == home { busy.clone() } else { fresh(0, 0) }).collect()
    };
    rig.set_loads(loads(fresh(0, 5)));
    assert_eq!(rig.peek(pick(0..21))[0], home);
    rig.set_loads(loads(fresh(30, 5)));
    assert_ne!(rig.peek(pick(0..21))[0], home);
    rig.wait(LOAD_LIFETIME);
    assert_eq!(rig.peek(pick(0..21))[0], home, "old scrapes are forgotten");
}

#[portable_test]
fn our_own_requests_are_not_counted_again_when_a_scrape_shows_them() {
    let mut rig = Rig::new(1);
    (0..3).for_each(|n| drop(rig.start(pick([n]))));
    rig.set_loads(vec![fresh(1, 4)]);
    assert_eq!(rig.router.load_summary(rig.now).pools[0].requests, [5]);
}

#[portable_test]
fn a_fallback_takes_the_charge_the_credit_and_the_prefix() {
    let mut rig = Rig::new(3);
    let (id, list) = rig.start(pick(0..5));
    assert_eq!(rig.report(&list[0]).levels.in_flight, 1);
    let progress = Progress { attribution: Some(served_by(&list[2], &list[..2])), ..Progress::default() };
    rig.router.handle_progress(rig.now, id, &progress);
    let numbers = |report: Report| {
        (report.levels.in_flight, report.counters.get(Count::Served), report.counters.get(Count::Failed))
    };
    assert_eq!(
        list.iter().map(|pod| numbers(rig.report(pod))).collect::<Vec<_>>(),
        [(0, 0, 1), (0, 0, 1), (1, 1, 0)]
    );
    assert_eq!(rig.blocks(), 5);
    assert_eq!(rig.peek(pick(0..6))[0], list[2]);
}

#[portable_test]
fn an_error_reply_teaches_the_index_nothing() {
    let mut rig = Rig::new(2);
    let (id, list) = rig.start(pick(0..5));
    rig.end(id, Attribution { accepted: false, ..served_by(&list[0], &[]) });
    assert_eq!(rig.blocks(), 0);
}

#[portable_test]
fn silent_pods_are_left_out_unless_all_are_silent() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![silent(), fresh(50, 50)]);
    assert_eq!(rig.peek(pick([1])), [PODS[1]]);
    rig.set_loads(vec![silent(), silent()]);
    assert_eq!(rig.peek(pick([1])).len(), 2);
}

#[portable_test]
fn the_index_evicts_the_least_recently_released_and_never_a_running_request() {
    let mut rig = Rig::new(1);
    // Room for ten blocks.
    rig.set_loads(vec![Load { capacity_tokens: 2500, ..fresh(0, 0) }]);
    let (running, _) = rig.start(pick(0..4));
    let accepted = Progress { attribution: Some(served_by(PODS[0], &[])), ..Progress::default() };
    rig.router.handle_progress(rig.now, running, &accepted);
    for first in [10, 20, 30] {
        rig.serve(pick(first..first + 4));
    }
    assert_eq!(rig.blocks(), 10);
    let added_by = |rig: &mut Rig, first: u64| {
        let (id, _) = rig.start(pick(first..first + 4));
        let added = rig.blocks() - 10;
        rig.end(id, Attribution::default());
        added
    };
    assert_eq!([0, 10, 20, 30].map(|first| added_by(&mut rig, first)), [0, 4, 2, 0]);
}

#[portable_test]
fn a_new_process_at_an_old_address_starts_with_nothing() {
    let mut rig = Rig::new(1);
    let (id, _) = rig.start(pick(0..5));
    let mut state = test_state(&[("p", &PODS[..1])]);
    state.pools[0].endpoints[0].instance = 2;
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    rig.end(id, Attribution::default());
    assert_eq!((rig.blocks(), rig.in_flight()), (0, vec![0]));
}

#[portable_test]
fn an_open_request_of_a_deleted_pool_leaves_a_new_pool_of_that_name_alone() {
    let mut rig = Rig::new(1);
    let (old, _) = rig.start(pick(0..5));
    rig.router.handle_state(rig.now, &Directory::new(test_state(&[])).unwrap());
    rig.set_pods(&PODS[..1]);
    rig.start(pick(10..15));
    rig.tell(old, Progress::finished());
    assert_eq!((rig.blocks(), rig.in_flight()), (5, vec![1]));
}

#[portable_test]
fn a_pod_that_is_seen_to_restart_loses_its_blocks() {
    let mut rig = Rig::new(1);
    rig.serve(pick(0..5));
    let blocks = [3, 0, 1].map(|restarts| {
        rig.set_loads(vec![Load { restarts, ..fresh(0, 0) }]);
        rig.blocks()
    });
    assert_eq!(blocks, [5, 5, 0]);
}

#[portable_test]
fn a_router_that_imports_the_index_sends_conversations_where_they_were() {
    let (mut old, mut new) = (Rig::new(4), Rig::new(4));
    let homes: Vec<_> = (0..8).map(|n| old.serve(pick([n, n]))).collect();
    for _ in 0..2 {
        new.inherit_from(&mut old);
    }
    assert_eq!(new.blocks(), old.blocks());
    assert!((0..8).rev().all(|n| new.serve(pick([n, n, 1])) == homes[n as usize]));
}

#[portable_test]
fn nothing_leaks_whatever_the_order_of_events() {
    for seed in 0..30 {
        let (mut rig, mut rng) = (Rig::new(4), Rng::with_seed(seed));
        for _ in 0..500 {
            let (id, pod) = (rng.u64(..=rig.next_id), PODS[rng.usize(..4)]);
            let prompt = pick((0..rng.u64(..8)).map(|_| rng.u64(..3)).collect::<Vec<_>>());
            match rng.u32(..12) {
                0..4 => drop(rig.start(Pick { stream: rng.bool(), ..prompt })),
                4 => rig.router.adopt(
                    rig.now,
                    id,
                    Live {
                        reason: 0,
                        pick: prompt,
                        address: pod.into(),
                        decoding: rng.bool(),
                        awaits_token: rng.bool(),
                        rank: rng.bool().then(|| rng.u32(..4)),
                        prefill: rng.bool().then(|| PODS[1].into()),
                    },
                ),
                5 => rig.set_pods(&PODS.into_iter().filter(|_| rng.u32(..4) > 0).collect::<Vec<_>>()),
                6 => rig.set_loads(vec![
                    Load {
                        capacity_tokens: rng.u64(..3000),
                        kv_usage: f32::NAN,
                        offload_tokens: rng.u64(..6000),
                        ranks: vec![RankLoad::default(); rng.usize(..4)],
                        ..fresh(u32::MAX, 9)
                    };
                    4
                ]),
                7 => rig.wait(rng.u64(..500) * MILLISECOND),
                _ => {
                    let attribution = rng.bool().then(|| served_by(pod, &[PODS[0].into()]));
                    let progress = Progress {
                        attribution,
                        first_token: rng.bool().then(|| rng.u64(..)),
                        usage: rng.bool().then(|| Usage {
                            may_omit_miss: false,
                            items: 0,
                            prompt: Some(rng.u32(..2000)),
                            output: Some(rng.u32(..)),
                            cached: Some(rng.u32(..2000)),
                            estimated_output: 0,
                        }),
                        finished: rng.bool(),
                        ..Progress::default()
                    };
                    rig.router.handle_progress(rig.now, id, &progress);
                }
            }
        }
        rig.router.release_lost(rig.now, |_| true);
        assert!(rig.in_flight().iter().all(|&count| count == 0), "seed {seed}");
        rig.set_pods(&[]);
        assert_eq!(rig.blocks(), 0, "seed {seed}");
    }
}
