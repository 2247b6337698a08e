//! Session admission.

use podpick_wire::report::SessionLevels;

use super::*;

/// The pods are so slow that a few sessions would take all their time without a cache.
const ADMISSION: &str = r#"{"prefillTokensPerSecond": 100,
    "flowControl": {"maxBacklogMs": 600000, "sessions": {"maxWaitMs": 30000, "idleMs": 10000}}}"#;
const BOUND: Micros = 30 * SECOND;
const IDLE: Micros = 10 * SECOND;

/// Each pod has seats for three sessions of 2,500 tokens.
fn small_pods(count: usize, config: &str) -> Rig {
    let mut rig = Rig::with_config(count, config);
    rig.set_loads(vec![Load { capacity_tokens: 10_000, ..fresh(0, 0) }; count]);
    rig
}

/// A turn of a session, of this many blocks of 250 tokens.
fn turn(session: u64, blocks: u64) -> Pick {
    Pick { may_wait: true, ..pick((0..blocks).map(|block| session * 1000 + block)) }
}

fn levels(rig: &mut Rig) -> SessionLevels {
    let mut reports = rig.router.poll_reports(rig.now, ReportScope::All).into_iter();
    reports.find(|report| report.subject == Subject::Pool).unwrap().levels.sessions
}

fn counts(rig: &mut Rig) -> [u32; 3] {
    let SessionLevels { live, waiting, displaced, .. } = levels(rig);
    [live, waiting, displaced]
}

/// One pod whose seats are all taken. Session 0 has been there longest, and has shown that sessions come back.
fn full_pod() -> Rig {
    let mut rig = small_pods(1, ADMISSION);
    for session in [0, 0, 1, 2] {
        rig.serve(turn(session, 10));
        rig.wait(MILLISECOND);
    }
    rig
}

fn hold(rig: &mut Rig, pick: Pick) -> RequestId {
    let (id, decision) = rig.decide(pick);
    assert_eq!(decision, Decision::Queued);
    id
}

/// Lets a second pass in which these sessions have a turn each. Returns the waiting requests that were sent.
fn second_with(rig: &mut Rig, sessions: impl IntoIterator<Item = u64>) -> Vec<RequestId> {
    for session in sessions {
        rig.serve(turn(session, 10));
    }
    rig.wait(SECOND);
    let sent: Vec<_> = std::iter::from_fn(|| rig.router.poll_decision()).collect();
    for (id, decision) in &sent {
        rig.end(*id, served_by(&decision.clone().into_choice().unwrap().endpoints[0], &[]));
    }
    sent.into_iter().map(|(id, _)| id).collect()
}

#[portable_test]
fn live_sessions_and_short_requests_pass_while_a_new_one_waits_for_an_idle_one_to_leave() {
    let mut rig = full_pod();
    let newcomer = hold(&mut rig, turn(3, 10));
    assert_eq!(rig.serve(turn(1, 11)), PODS[0]);
    assert_eq!(rig.serve(turn(4, 2)), PODS[0]);
    assert_eq!(counts(&mut rig), [3, 1, 0]);
    let SessionLevels { live_tokens, waiting_tokens, capacity_tokens, .. } = levels(&mut rig);
    assert_eq!([live_tokens, waiting_tokens, capacity_tokens], [7750, 2500, 10_000]);
    for _ in 1..IDLE / SECOND {
        assert!(second_with(&mut rig, [1, 2]).is_empty());
    }
    assert_eq!(second_with(&mut rig, [1, 2]), [newcomer]);
    assert_eq!(counts(&mut rig), [3, 0, 0]);
}

#[portable_test]
fn at_the_bound_the_session_that_has_been_live_longest_takes_its_turn_to_wait() {
    let mut rig = full_pod();
    let newcomer = hold(&mut rig, turn(3, 10));
    for _ in 1..BOUND / SECOND {
        assert!(second_with(&mut rig, 0..3).is_empty());
    }
    assert_eq!(second_with(&mut rig, 0..3), [newcomer]);
    assert!(second_with(&mut rig, 1..4).is_empty());
    hold(&mut rig, turn(0, 11));
    assert_eq!(counts(&mut rig), [3, 1, 1]);
}

#[portable_test]
fn no_session_waits_in_a_pool_that_would_keep_up_without_its_cache() {
    let mut rig = small_pods(1, r#"{"flowControl": {"sessions": {}}}"#);
    for _ in 0..60 {
        second_with(&mut rig, 0..3);
    }
    assert_eq!(rig.serve(turn(3, 10)), PODS[0]);
}

#[portable_test]
fn whole_answers_show_that_a_pool_would_not_keep_up() {
    let mut rig = small_pods(1, r#"{"flowControl": {"sessions": {}}}"#);
    for session in 0..3 {
        rig.serve(turn(session, 10));
        let (id, _) = rig.start(Pick { stream: false, ..turn(session, 11) });
        rig.wait(4 * SECOND);
        let usage = Some(Usage { output: Some(2), ..Usage::default() });
        rig.tell(id, Progress { attribution: Some(served_by(PODS[0], &[])), usage, ..Progress::finished() });
    }
    rig.wait(MILLISECOND);
    hold(&mut rig, turn(3, 10));
}

#[portable_test]
fn a_session_keeps_its_seat_while_its_turn_waits_for_a_full_pod() {
    let mut rig = full_pod();
    rig.set_loads(vec![Load { capacity_tokens: 10_000, ..fresh(50, 8) }]);
    hold(&mut rig, turn(1, 11));
    for _ in 0..=IDLE / SECOND {
        rig.wait(SECOND);
    }
    assert_eq!(counts(&mut rig), [1, 0, 0]);
}

#[portable_test]
fn queues_show_that_a_pool_does_not_keep_up_and_a_new_router_inherits_that() {
    let config = r#"{"flowControl": {"sessions": {}}}"#;
    let is_heavy = |rig: &Rig| rig.router.pools["p"].residents.demand.is_heavy();
    let (mut old, mut new) = (small_pods(1, config), small_pods(1, config));
    let mut is_heavy_after = |seconds| {
        for _ in 0..seconds {
            old.set_loads(vec![fresh(1, 8)]);
            old.wait(SECOND);
        }
        is_heavy(&old)
    };
    assert_eq!([is_heavy_after(10), is_heavy_after(30)], [false, true]);
    new.inherit_from(&mut old);
    assert!(is_heavy(&new));
    new.wait(SECOND);
    new.wait(60 * SECOND);
    assert!(!is_heavy(&new));
}

#[portable_test]
fn a_higher_priority_displaces_a_lower_one_at_once() {
    let mut rig = full_pod();
    rig.serve(Pick { priority: -1, ..turn(1, 10) });
    hold(&mut rig, Pick { priority: -1, ..turn(4, 10) });
    assert_eq!(rig.serve(turn(3, 10)), PODS[0]);
    assert!(second_with(&mut rig, [0, 2, 3]).is_empty());
    hold(&mut rig, Pick { priority: -1, ..turn(1, 10) });
}

#[portable_test]
fn seats_that_come_free_are_shared_among_tenants() {
    let mut rig = full_pod();
    let of_tenant = |tenant, session| Pick { tenant: Some(tenant), ..turn(session, 10) };
    let flood: Vec<_> = (10..20).map(|session| hold(&mut rig, of_tenant(1, session))).collect();
    let modest = hold(&mut rig, of_tenant(2, 30));
    let sent: Vec<_> = (0..=IDLE / SECOND).flat_map(|_| second_with(&mut rig, [])).collect();
    assert_eq!(sent, [flood[0], modest, flood[1]]);
}

#[portable_test]
fn a_shared_system_prompt_counts_once_and_a_tier_at_its_discount() {
    let mut rig = small_pods(1, ADMISSION);
    let with_system =
        |session: u64| Pick { may_wait: true, ..pick((0..16).chain(session * 100..session * 100 + 4)) };
    for session in 1..4 {
        rig.serve(with_system(session));
    }
    assert_eq!(counts(&mut rig), [3, 0, 0]);
    assert_eq!(levels(&mut rig).live_tokens, 4000 + 3 * 1000);
    rig.set_loads(vec![Load { capacity_tokens: 10_000, offload_tokens: 50_000, ..fresh(0, 0) }]);
    assert_eq!(levels(&mut rig).capacity_tokens, 40_000);
}

#[portable_test]
fn a_header_names_a_session_even_when_its_prompt_is_rewritten() {
    let mut rig = small_pods(1, ADMISSION);
    for session in 0..3 {
        rig.serve(Pick { session: Some(session), ..turn(session, 10) });
    }
    assert_eq!(rig.serve(Pick { session: Some(1), ..turn(9, 10) }), PODS[0]);
    assert_eq!(counts(&mut rig), [3, 0, 0]);
}

#[portable_test]
fn another_gateways_sessions_take_seats_too_until_the_controller_is_lost() {
    let (mut first, mut second) = (full_pod(), small_pods(1, ADMISSION));
    second.router.handle_events(second.now, 1, &first.router.poll_events());
    assert_eq!(second.serve(turn(2, 11)), PODS[0]);
    let newcomer = hold(&mut second, turn(3, 10));
    second.router.set_reach(Reach::CutOffFromPeers);
    assert_eq!(second_with(&mut second, []), [newcomer]);
    assert_eq!(second.serve(turn(4, 10)), PODS[0]);
}

#[portable_test]
fn a_new_router_inherits_the_seats_and_counts_the_time_that_a_request_has_waited() {
    let (mut old, mut new) = (full_pod(), small_pods(1, ADMISSION));
    let (newcomer, since) = (hold(&mut old, turn(3, 10)), old.now);
    for _ in 2..BOUND / SECOND {
        second_with(&mut old, 0..3);
    }
    new.now = old.now;
    new.next_id = newcomer - 1;
    new.inherit_from(&mut old);
    assert_eq!(hold(&mut new, Pick { waited: old.now - since, ..turn(3, 10) }), newcomer);
    assert_eq!(levels(&mut new), levels(&mut old));
    assert_eq!([second_with(&mut new, 0..3), second_with(&mut new, 0..3)], [vec![], vec![newcomer]]);
}

#[portable_test]
fn long_requests_that_never_return_keep_no_room() {
    let mut rig = small_pods(1, ADMISSION);
    for session in 0..60 {
        assert_eq!(rig.serve(turn(session, 10)), PODS[0]);
        rig.wait(if session < 20 { MILLISECOND } else { IDLE });
    }
}

#[portable_test]
fn a_session_for_most_of_a_cache_holds_up_no_other_and_one_that_fits_no_pod_does_not_wait() {
    let mut rig = full_pod();
    hold(&mut rig, turn(3, 30));
    let (oversize, decision) = rig.decide(turn(4, 50));
    assert_eq!(decision.name(), "Load");
    rig.end(oversize, Attribution { accepted: false, ..served_by(PODS[0], &[]) });
    rig.set_loads(vec![Load { capacity_tokens: 12_000, ..fresh(0, 0) }]);
    let small = hold(&mut rig, turn(5, 6));
    assert_eq!(second_with(&mut rig, 0..3), [small]);
}

#[portable_test]
fn a_small_session_does_not_take_the_room_that_an_ordinary_one_waits_for() {
    let mut rig = full_pod();
    hold(&mut rig, turn(3, 15));
    rig.set_loads(vec![Load { capacity_tokens: 12_000, ..fresh(0, 0) }]);
    hold(&mut rig, turn(5, 6));
    assert!(second_with(&mut rig, 0..3).is_empty());
}

#[portable_test]
fn sessions_count_as_coming_back_even_if_a_queue_kept_their_second_turn_past_the_idle_time() {
    let mut rig = small_pods(1, ADMISSION);
    for _ in 0..2 {
        rig.wait(IDLE + SECOND);
        second_with(&mut rig, 0..3);
    }
    hold(&mut rig, turn(3, 10));
}

#[portable_test]
fn a_turn_that_is_never_computed_takes_no_room() {
    let mut rig = full_pod();
    let (id, _) = rig.start(turn(2, 35));
    rig.wait(SECOND);
    rig.end(id, Attribution { accepted: false, ..served_by(PODS[0], &[]) });
    rig.wait(SECOND);
    assert_eq!((counts(&mut rig), levels(&mut rig).live_tokens), ([3, 0, 0], 7500));
}

#[portable_test]
fn agents_that_share_a_key_are_sessions_of_their_own() {
    let mut rig = small_pods(2, ADMISSION);
    let agent = |number| Pick { session: Some(7), ..turn(number, 10) };
    rig.serve(agent(0));
    for number in 0..6 {
        rig.start(agent(number));
    }
    assert_eq!(rig.in_flight(), [3, 3]);
    hold(&mut rig, agent(6));
}

#[portable_test]
fn admission_stays_on_while_old_sessions_go_on_for_an_hour() {
    let mut rig = full_pod();
    for _ in 0..3600 / 5 {
        rig.wait(4 * SECOND);
        second_with(&mut rig, 0..3);
    }
    second_with(&mut rig, 0..3);
    hold(&mut rig, turn(3, 10));
}

#[portable_test]
fn a_new_key_for_each_turn_does_not_make_it_a_new_session() {
    let mut rig = full_pod();
    assert!((11..14).all(|blocks| rig.serve(Pick { session: Some(blocks), ..turn(1, blocks) }) == PODS[0]));
    assert_eq!(counts(&mut rig), [3, 0, 0]);
}

#[portable_test]
fn without_admission_nothing_waits_and_thrashing_is_reported() {
    let mut rig = small_pods(1, "{}");
    second_with(&mut rig, 0..8);
    assert!(!levels(&mut rig).thrashing, "first turns alone lose nothing");
    second_with(&mut rig, 0..8);
    assert!(levels(&mut rig).thrashing);
    rig.wait(60 * SECOND);
    assert!(!levels(&mut rig).thrashing);
}

#[portable_test]
fn every_request_gets_one_outcome_within_the_bound_and_nothing_leaks() {
    const TICK: Micros = 100 * MILLISECOND;
    let config = r#"{"prefillTokensPerSecond": 100,
        "flowControl": {"timeoutMs": 2000, "maxRequests": 12, "sessions": {"maxWaitMs": 3000, "idleMs": 2000}}}"#;
    let mut longest_wait = 0;
    for seed in 0..20 {
        let (mut rig, mut rng) = (small_pods(2, config), Rng::with_seed(seed));
        let mut waiting: BTreeMap<RequestId, Micros> = BTreeMap::new();
        let mut running: Vec<(RequestId, String)> = Vec::new();
        for step in 0..1200 {
            let mut decisions = Vec::new();
            match if step < 1100 { rng.u32(..100) } else { 99 } {
                0..30 => {
                    let (priority, tenant) = (rng.i32(-1..2), Some(rng.u64(..3)));
                    let session = (rng.u32(..4) == 0).then(|| rng.u64(..5));
                    let (id, decision) =
                        rig.decide(Pick { priority, tenant, session, ..turn(rng.u64(..20), rng.u64(1..45)) });
                    waiting.insert(id, rig.now);
                    decisions.extend((decision != Decision::Queued).then_some((id, decision)));
                }
                30..60 if !running.is_empty() => {
                    let (id, pod) = running.swap_remove(rng.usize(..running.len()));
                    rig.end(
                        id,
                        if rng.u32(..5) == 0 { Attribution::default() } else { served_by(&pod, &[]) },
                    );
                }
                60..62 => {
                    if let Some((id, _)) = waiting.pop_last() {
                        rig.tell(id, Progress::finished());
                    }
                }
                62 => rig.set_pods(&PODS[..rng.usize(..4)]),
                63 => rig.router.set_reach(if rng.u32(..4) == 0 {
                    Reach::CutOffAlone
                } else {
                    Reach::Connected
                }),
                64..68 => rig.set_loads(vec![Load { capacity_tokens: 10_000, ..fresh(0, 0) }; 3]),
                _ => rig.wait(TICK),
            }
            decisions.extend(std::iter::from_fn(|| rig.router.poll_decision()));
            for (id, decision) in decisions {
                let since = waiting.remove(&id).unwrap_or_else(|| panic!("seed {seed}: a second outcome"));
                longest_wait = longest_wait.max(rig.now - since);
                running.extend(decision.into_choice().map(|choice| (id, choice.endpoints[0].clone())));
            }
        }
        assert!(waiting.is_empty() && !rig.router.has_waiting(), "seed {seed}");
        rig.router.release_lost(rig.now, |_| true);
        rig.wait(60 * SECOND);
        let pool = &rig.router.pools["p"];
        assert!(
            pool.residents.is_empty() && pool.lanes.waiting() == 0 && pool.lanes.own.newcomers.tokens() == 0,
            "seed {seed}"
        );
    }
    assert_eq!(longest_wait, 3 * SECOND);
}

#[portable_test]
fn unrelated_prompts_under_one_key_show_no_session_that_is_worth_a_seat() {
    let mut rig = small_pods(1, ADMISSION);
    for number in 0..10 {
        let Pick { prompt, .. } = turn(number, 10);
        let prompt = Prompt { conversation: Some(number), ..prompt };
        rig.serve(Pick { session: Some(7), prompt, ..turn(number, 10) });
    }
    assert!(!rig.router.pools["p"].residents.are_worth_room());
}
