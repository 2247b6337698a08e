//! Shedding, the queue, and prefill pods.

use super::*;
use crate::admission::opening::ENDPOINT_LAG;

const ONE_AT_A_TIME: &str = r#"{"saturation": {"maxRequests": 1}, "flowControl": {"maxRequests": 40, "maxBytes": 5000, "timeoutMs": 1000}}"#;

fn request(priority: i32, tenant: u64, blocks: u64) -> Pick {
    Pick { priority, tenant: Some(tenant), may_wait: true, body_bytes: 100, ..pick(0..blocks) }
}

impl Rig {
    fn verdict(&mut self, pick: Pick) -> &'static str {
        self.decide(pick).1.name()
    }

    fn decisions(&mut self) -> Vec<(RequestId, &'static str)> {
        std::iter::from_fn(|| self.router.poll_decision())
            .map(|(id, decision)| (id, decision.name()))
            .collect()
    }

    /// Ends `running`, and then each request that this lets go. Returns their order.
    fn drain(&mut self, running: RequestId) -> Vec<RequestId> {
        let next = |&id: &RequestId| {
            self.tell(id, Progress::finished());
            self.router.poll_decision().map(|(id, _)| id)
        };
        std::iter::successors(Some(running), next).skip(1).collect()
    }
}

#[portable_test]
fn negative_priority_is_shed_only_while_fresh_metrics_say_that_every_pod_is_full() {
    let mut rig = Rig::new(2);
    let full = [fresh(5, 0), Load { kv_usage: 0.9, ..fresh(0, 1) }];
    for (loads, is_shed) in [
        (full.clone(), true),
        ([fresh(50, 0), fresh(4, 9)], false),
        ([fresh(5, 0), silent()], true),
        ([silent(), silent()], false),
        ([fresh(5, 0), Load::default()], false),
    ] {
        rig.set_loads(loads.into());
        assert_eq!(
            [-1, 0].map(|priority| rig.verdict(request(priority, 0, 1)) == "Saturated"),
            [is_shed, false]
        );
    }
    rig.set_loads(full.into());
    rig.wait(LOAD_LIFETIME);
    assert_ne!(rig.verdict(request(-1, 0, 1)), "Saturated");
    rig.set_pods(&[]);
    assert_eq!(rig.verdict(request(-1, 0, 1)), "NoEndpoints");
}

#[portable_test]
fn higher_priority_goes_first_and_a_client_that_leaves_is_passed_over() {
    let mut rig = Rig::with_config(1, ONE_AT_A_TIME);
    let [running, low, first, left, high, second] =
        [0, -1, 0, 5, 5, 0].map(|priority| rig.decide(request(priority, 0, 1)).0);
    rig.tell(left, Progress::finished());
    assert_eq!(rig.drain(running), [high, first, second, low]);
}

#[portable_test]
fn tenants_share_by_tokens_whatever_they_send() {
    let mut rig = Rig::with_config(1, ONE_AT_A_TIME);
    let (running, _) = rig.decide(request(0, 0, 1));
    let large: Vec<_> = (0..20).map(|_| rig.decide(request(0, 1, 4)).0).collect();
    (0..20).for_each(|_| drop(rig.decide(request(0, 2, 1))));
    assert_eq!(rig.drain(running)[..20].iter().filter(|id| large.contains(id)).count(), 4);
}

#[portable_test]
fn a_stream_of_new_tenants_does_not_starve_one_that_has_been_served() {
    let mut rig = Rig::with_config(1, ONE_AT_A_TIME);
    let (mut running, _) = rig.decide(request(0, 0, 1));
    let regular = [(); 2].map(|()| rig.decide(request(0, 1, 1)).0);
    let mut served = Vec::new();
    for newcomer in 2..12 {
        rig.decide(request(0, newcomer, 1));
        rig.tell(running, Progress::finished());
        running = rig.router.poll_decision().unwrap().0;
        served.push(running);
    }
    assert!(regular.iter().all(|id| served[..6].contains(id)), "{regular:?} among {served:?}");
}

#[portable_test]
fn a_full_queue_gives_up_its_lowest_priority_and_then_its_heaviest_tenant() {
    let mut rig = Rig::with_config(1, ONE_AT_A_TIME);
    rig.decide(request(0, 0, 1));
    let (low, _) = rig.decide(request(-1, 1, 1));
    let flood: Vec<_> = (0..40).map(|_| rig.decide(request(0, 2, 1)).0).collect();
    assert_eq!([rig.verdict(request(0, 2, 1)), rig.verdict(request(0, 3, 1))], ["QueueFull", "Queued"]);
    assert_eq!(rig.decisions(), [(low, "QueueFull"), (flood[39], "QueueFull")]);
    assert_eq!(rig.verdict(Pick { may_wait: true, body_bytes: 4000, ..request(1, 0, 1) }), "Queued");
    assert_eq!(rig.decisions().len(), 30, "the limit on bytes holds too");
}

#[portable_test]
fn an_empty_pool_holds_requests_and_their_timeout_is_never_a_429() {
    let mut rig = Rig::with_config(0, &ONE_AT_A_TIME.replace("1000", "5000"));
    let (early, _) = rig.decide(request(0, 0, 1));
    rig.wait(4 * SECOND);
    let [served, late] = [(); 2].map(|()| rig.decide(request(0, 0, 1)).0);
    assert_eq!(rig.router.poll_reports(rig.now, ReportScope::All)[0].levels.queued, 3);
    rig.wait(SECOND);
    rig.set_pods(&PODS[..1]);
    assert_eq!(rig.decisions(), [(early, "NoEndpoints")], "Envoy may not know the pod yet");
    (0..2).for_each(|_| rig.wait(ENDPOINT_LAG));
    assert_eq!(rig.decisions(), [(served, "Load"), (late, "Expired")]);
    let mut unwilling = Rig::with_config(0, r#"{"flowControl": {"holdWhenEmpty": false}}"#);
    assert_eq!(unwilling.verdict(request(0, 0, 1)), "NoEndpoints");
}

#[portable_test]
fn a_queue_loses_one_request_and_not_all_to_an_envoy_that_hears_late_of_the_first_pod() {
    let mut rig = Rig::with_config(0, r#"{"flowControl": {}}"#);
    assert!((0..4).all(|_| rig.verdict(request(0, 0, 1)) == "Queued"));
    rig.set_pods(&PODS[..1]);
    rig.wait(ENDPOINT_LAG);
    let [(trial, "Load")] = rig.decisions()[..] else { panic!("exactly one request must go") };
    rig.router.handle_progress(rig.now, trial, &Progress::finished());
    rig.wait(SECOND);
    assert_eq!(rig.decisions(), []);
    rig.wait(ENDPOINT_LAG);
    assert_eq!(rig.decisions().len(), 1);
    rig.wait(SECOND);
    assert_eq!(rig.decisions().len(), 2);
}

#[portable_test]
fn one_good_scrape_does_not_let_the_whole_queue_go() {
    let mut rig = Rig::with_config(1, r#"{"flowControl": {}}"#);
    rig.set_loads(vec![fresh(9, 0)]);
    assert!((0..50).all(|_| rig.verdict(request(0, 0, 1)) == "Queued"));
    rig.set_loads(vec![fresh(0, 0)]);
    assert_eq!(rig.decisions().len(), 5);
}

#[portable_test]
fn a_long_uncached_prompt_gets_a_prefill_pod_and_both_are_released_after_a_fallback() {
    let mut rig = Rig::new(0);
    rig.set_roles(&["prefill", "decode", "", "encode"]);
    let (id, decision) = rig.decide(pick(0..9));
    let decision = decision.into_choice().unwrap();
    assert!(
        decision.is_restricted && decision.endpoints.iter().all(|pod| PODS[1..3].contains(&pod.as_str()))
    );
    assert_eq!((decision.prefill.as_deref(), rig.in_flight().iter().sum()), (Some(PODS[0]), 2));
    let attribution = Some(served_by(&decision.endpoints[1], &decision.endpoints[..1]));
    rig.tell(id, Progress { attribution, first_token: Some(1), ..Progress::default() });
    assert_eq!(
        [PODS[0], &decision.endpoints[0], &decision.endpoints[1]].map(|pod| rig.report(pod).levels.in_flight),
        [0, 0, 1]
    );
    rig.tell(id, Progress::finished());
    assert_eq!((rig.in_flight(), rig.report(PODS[0]).counters.get(Count::Prefills)), (vec![0; 4], 1));

    assert_eq!(rig.decide(pick(0..10)).1.into_choice().unwrap().prefill, None, "most of it is cached");
    rig.set_roles(&["decode"]);
    assert_eq!(rig.decide(pick(50..59)).1.into_choice().unwrap().prefill, None);
    rig.set_roles(&["prefill"]);
    assert_eq!(rig.verdict(pick(0..9)), "NoneEligible");
}

#[portable_test]
fn every_request_gets_exactly_one_outcome_and_nothing_leaks() {
    let mut seen = BTreeSet::new();
    for seed in 0..40 {
        let (mut rig, mut rng) = (Rig::with_config(2, ONE_AT_A_TIME), Rng::with_seed(seed));
        let (mut waiting, mut running) = (BTreeSet::new(), Vec::new());
        for step in 0..=600 {
            let mut decided = Vec::new();
            match rng.u32(..40) {
                _ if step == 600 => rig.wait(2 * SECOND),
                0..28 => {
                    let body_bytes = (rng.u32(..9) > 0).then(|| rng.u32(..400));
                    let (id, decision) = rig.decide(Pick {
                        may_wait: body_bytes.is_some(),
                        body_bytes: body_bytes.unwrap_or(0),
                        ..request(rng.i32(-1..2), rng.u64(..), rng.u64(..5))
                    });
                    waiting.insert(id);
                    decided.push((id, decision));
                }
                28..30 => waiting
                    .take(&rng.u64(..=rig.next_id))
                    .into_iter()
                    .for_each(|id| rig.tell(id, Progress::finished())),
                30..36 => rng
                    .choice(0..running.len())
                    .into_iter()
                    .for_each(|index| rig.end(running.swap_remove(index), served_by(PODS[0], &[]))),
                36 => rig.set_roles(
                    &(0..rng.u32(..5)).map(|_| ["", "prefill", "both"][rng.usize(..3)]).collect::<Vec<_>>(),
                ),
                37 if rng.bool() => {
                    rig.router.handle_state(rig.now, &Directory::new(test_state(&[])).unwrap())
                }
                37 => rig.set_loads(vec![fresh(rng.u32(..9), 0); 4]),
                _ => rig.wait(rng.u64(..400) * MILLISECOND),
            }
            for (id, decision) in decided.into_iter().chain(std::iter::from_fn(|| rig.router.poll_decision()))
            {
                seen.insert(decision.name());
                assert!(
                    decision.name() == "Queued" || waiting.remove(&id),
                    "seed {seed}: a second outcome for {id}"
                );
                running.extend(matches!(decision, Decision::Send(_)).then_some(id));
            }
            assert_eq!(rig.router.admission.waiting().collect::<BTreeSet<_>>(), waiting, "seed {seed}");
        }
        for id in running {
            rig.tell(id, Progress::finished());
        }
        assert!(waiting.is_empty() && rig.router.ledger.len() == 0, "seed {seed}");
        assert!(
            rig.router
                .poll_reports(rig.now, ReportScope::All)
                .iter()
                .all(|report| report.levels.in_flight + report.levels.queued == 0),
            "seed {seed}"
        );
    }
    let expected =
        ["NoEndpoints", "NoneEligible", "Saturated", "QueueFull", "Expired", "Queued", "Load", "Prefix"];
    assert!(expected.iter().all(|name| seen.contains(name)), "{seen:?}");
}

#[portable_test]
fn tenant_names_cannot_grow_memory_without_bound() {
    let mut rig = Rig::with_config(1, ONE_AT_A_TIME);
    let mut running = rig.decide(request(0, 0, 1)).0;
    for tenant in 0..3000 {
        let (next, _) = rig.decide(request(0, tenant, 1));
        rig.tell(std::mem::replace(&mut running, next), Progress::finished());
    }
    rig.wait(MILLISECOND);
    assert!(rig.router.pools["p"].lanes.own.queue.tenants() <= 1024);
}

#[portable_test]
fn a_router_that_takes_over_knows_at_once_that_the_pool_is_saturated() {
    let (mut old, mut new) = (Rig::new(1), Rig::new(1));
    old.set_loads(vec![fresh(9, 0)]);
    new.inherit_from(&mut old);
    assert_eq!(new.verdict(request(-1, 0, 1)), "Saturated");
}

#[portable_test]
fn a_request_that_waits_under_another_config_is_served_even_once_that_config_is_the_routers() {
    let (mut rig, config) = (Rig::new(1), PluginConfig::parse(ONE_AT_A_TIME.as_bytes()).unwrap());
    let (running, _) = rig.decide(request(0, 0, 1));
    assert_eq!(rig.router.pick_under(Some(&config), rig.now, 99, request(0, 0, 1)).name(), "Queued");
    rig.router.set_config(rig.now, config, None);
    assert_eq!(rig.drain(running), [99]);
}

#[portable_test]
fn a_request_for_a_pool_that_has_just_gone_is_left_to_envoy() {
    let (mut rig, pick) = (Rig::new(1), Pick { pool: "renamed".into(), ..long(0) });
    let directory = Directory::new(test_state(&[("p", &PODS[..1])])).unwrap();
    let (config, summary) = Default::default();
    let by_worker = crate::local::decide(&config, &directory, &summary, &pick, &mut Rng::with_seed(0));
    assert_eq!([by_worker, rig.decide(pick).1], [Decision::LeftToEnvoy, Decision::LeftToEnvoy]);
}
