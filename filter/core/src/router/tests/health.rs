//! How failures move a pod down the list, and when they do not.

use super::*;

impl Rig {
    /// Runs a request on its first choice, where `outcome_on` says how it ends. Returns that pod.
    fn try_on(&mut self, pick: Pick, outcome_on: impl Fn(&str) -> Outcome) -> String {
        self.now += MILLISECOND;
        let (id, mut list) = self.start(pick);
        let outcome = outcome_on(&list[0]);
        self.conclude(id, &list[0], outcome.kind() == OutcomeKind::Delivered, outcome);
        list.remove(0)
    }

    /// As on a reload. The new Router has a clock of its own.
    fn replace_router(&mut self) {
        let snapshot = snapshot::export(&mut self.router, self.now);
        let pods = self.router.pools["p"].pods.len();
        (self.router, self.now) = (Router::new(self.router.config.clone(), 2), 100 * SECOND);
        self.set_pods(&PODS[..pods]);
        snapshot::import(&mut self.router, self.now, snapshot);
    }

    fn failing(&mut self) -> Vec<&'static str> {
        let count = self.router.pools["p"].pods.len();
        PODS[..count].iter().copied().filter(|pod| self.status(pod).0 == EndpointState::Failing).collect()
    }
}

fn delivered(_: &str) -> Outcome {
    OutcomeKind::Delivered.into()
}

fn first_pod_gives(status: u16) -> impl Fn(&str) -> Outcome {
    move |pod| if pod == PODS[0] { Outcome::of_error(status) } else { delivered(pod) }
}

#[portable_test]
fn a_pod_that_keeps_failing_comes_last_until_a_probe_succeeds() {
    let mut rig = Rig::new(3);
    let hits = (0..60).filter(|&n| rig.try_on(conversation(n), first_pod_gives(500)) == PODS[0]).count();
    assert_eq!((hits, rig.failing()), (3, vec![PODS[0]]));
    assert_eq!(rig.peek(conversation(100))[2], PODS[0]);
    rig.wait(SECOND);
    let (probe, list) = rig.start(conversation(101));
    assert_eq!(list[0], PODS[0]);
    assert_eq!(rig.peek(conversation(102))[2], PODS[0], "one probe at a time");
    rig.tell(probe, Progress { first_token: Some(1), ..Progress::default() });
    assert!(rig.failing().is_empty(), "a long generation need not end first");
}

#[portable_test]
fn a_retry_goes_elsewhere_and_other_conversations_stay() {
    let mut rig = Rig::new(2);
    let homes: Vec<_> = (0..4).map(|n| rig.try_on(conversation(n), delivered)).collect();
    assert_eq!(rig.try_on(conversation(0), |_| Outcome::of_error(500)), homes[0]);
    assert_ne!(rig.try_on(conversation(0), delivered), homes[0]);
    assert!((1..4).all(|n| rig.try_on(conversation(n), delivered) == homes[n as usize]));
}

#[portable_test]
fn a_client_that_fails_everywhere_condemns_no_pod_however_long_it_goes_on() {
    for status in [500, 401, 400] {
        let mut rig = Rig::new(4);
        let home = rig.try_on(conversation(0), delivered);
        for n in 1..200 {
            rig.try_on(Pick { client_tag: Some(7), ..conversation(n) }, |_| Outcome::of_error(status));
            assert_eq!(rig.try_on(conversation(0), delivered), home);
            assert!(rig.failing().is_empty(), "{status}, after {n} requests");
        }
    }
}

#[portable_test]
fn a_refusal_counts_for_its_own_model_only() {
    let mut rig = Rig::new(2);
    let of_model = |model: &str, n| Pick { model: model.into(), ..conversation(n) };
    let refused =
        (0..40).filter(|&n| rig.try_on(of_model("sql", n), first_pod_gives(404)) == PODS[0]).count();
    assert_eq!((refused, rig.status(PODS[0])), (3, (EndpointState::Refusing, "answered 404 for sql".into())));
    assert!((50..54).any(|n| rig.try_on(of_model("base", n), delivered) == PODS[0]));
}

#[portable_test]
fn the_next_router_knows_which_pods_fail_and_why() {
    for outcome in [OutcomeKind::Cut.into(), Outcome::of_error(401), Outcome::of_error(404)] {
        let (mut old, mut new) = (Rig::new(2), Rig::new(2));
        for n in 0..40 {
            let pick = Pick { model: "sql".into(), ..conversation(n) };
            old.try_on(pick, |pod| if pod == PODS[0] { outcome } else { delivered(pod) });
        }
        new.inherit_from(&mut old);
        let [before, after] = [&mut old, &mut new].map(|rig| rig.status(PODS[0]));
        assert!(matches!(before.0, EndpointState::Failing | EndpointState::Refusing), "{before:?}");
        assert_eq!(after, before);
    }
}

#[portable_test]
fn three_failures_make_a_pod_failing_whenever_the_router_is_replaced_among_them() {
    for failures_before in 1..3 {
        let (mut rig, mut failures) = (Rig::new(2), 0);
        for n in 0..60 {
            if rig.try_on(conversation(n), first_pod_gives(500)) != PODS[0] {
                continue;
            }
            failures += 1;
            if failures == failures_before {
                rig.replace_router();
            }
        }
        assert_eq!((failures, rig.failing()), (3, vec![PODS[0]]));
    }
}

#[portable_test]
fn a_client_that_fails_everywhere_condemns_no_pod_under_the_next_router_either() {
    let mut rig = Rig::new(4);
    for n in 0..60 {
        rig.try_on(Pick { client_tag: Some(7), ..conversation(n) }, |_| Outcome::of_error(500));
        if n == 30 {
            rig.replace_router();
        }
        assert!(rig.failing().is_empty(), "after {n} requests");
    }
}

#[portable_test]
fn the_next_router_holds_requests_back_from_a_pod_that_has_said_it_is_full() {
    let mut rig = Rig::with_config(1, r#"{"flowControl": {}}"#);
    let request = |n| Pick { may_wait: true, ..pick([n]) };
    let (running, _) = rig.start(request(0));
    let (refused, _) = rig.start(request(1));
    rig.conclude(refused, PODS[0], false, Outcome::of_error(503));
    rig.replace_router();
    let (waiting, decision) = rig.decide(request(2));
    assert_eq!(decision, Decision::Queued);
    rig.end(running, served_by(PODS[0], &[]));
    assert_eq!(rig.router.poll_decision().map(|(id, _)| id), Some(waiting));
}

#[portable_test]
fn a_pod_that_fails_is_never_preferred_to_one_that_is_only_silent() {
    let mut rig = Rig::new(2);
    (0..40).for_each(|n| drop(rig.try_on(conversation(n), first_pod_gives(500))));
    rig.set_loads(vec![fresh(0, 0), silent()]);
    assert_eq!(rig.peek(conversation(50)), [PODS[1], PODS[0]]);
}

#[portable_test]
fn a_stall_takes_a_late_token_and_a_pod_that_makes_no_other() {
    let stalls = |blocks: u64, wait: Micros, other_gets_a_token: bool| {
        let mut rig = Rig::new(1);
        let [(id, _), (other, _)] = [pick(0..blocks), pick([])].map(|pick| rig.start(pick));
        rig.now += wait;
        if other_gets_a_token {
            rig.tell(other, Progress { first_token: Some(1), ..Progress::default() });
        }
        rig.conclude(id, PODS[0], false, OutcomeKind::ClientLeft.into());
        rig.report(PODS[0]).counters.get(Count::Failed) == 1
    };
    assert!(stalls(2, SECOND, false));
    assert!(
        !stalls(2, 300 * MILLISECOND, false) && !stalls(2, SECOND, true) && !stalls(400, 3 * SECOND, false)
    );
}

#[portable_test]
fn a_reading_that_was_on_its_way_when_a_request_was_sent_does_not_hide_a_stall() {
    for (first_reading_after, is_stall) in [(20 * MILLISECOND, true), (300 * MILLISECOND, false)] {
        let mut rig = Rig::new(1);
        let (id, _) = rig.start(conversation(0));
        for (reading, pause) in [(1, first_reading_after), (2, SECOND)] {
            rig.now += pause;
            rig.set_loads(vec![Load { reading, generated_tokens: reading.into(), ..fresh(0, 0) }]);
        }
        rig.conclude(id, PODS[0], false, OutcomeKind::ClientLeft.into());
        assert_eq!(rig.report(PODS[0]).counters.get(Count::Failed) == 1, is_stall);
    }
}

#[portable_test]
fn a_patient_client_does_not_hide_a_stall_and_a_late_token_is_no_failure() {
    let mut rig = Rig::new(2);
    rig.try_on(conversation(0), delivered);
    let (id, list) = rig.start(conversation(1));
    rig.wait(6 * SECOND);
    assert_eq!(rig.status(&list[0]), (EndpointState::Doubted, "gave no token in time".into()));
    rig.conclude(id, &list[0], true, OutcomeKind::Delivered.into());
    let state =
        rig.router.pools["p"].pod(&list[0]).unwrap().state(rig.router.pools["p"].moment(rig.now, false), "");
    assert!(matches!(state, crate::pod::PodState::Doubted { failures: 0, .. }), "{state:?}");
    assert_eq!(rig.report(&list[0]).counters.get(Count::Failed), 0);
}

#[portable_test]
fn status_stops_doubting_a_pod_when_the_lists_do() {
    let mut rig = Rig::new(2);
    let doubted = rig.try_on(conversation(0), |_| Outcome::of_error(500));
    for number in 1..20 {
        let is_doubted = rig.status(&doubted).0 == EndpointState::Doubted;
        let explained = rig.router.explain(rig.now, &conversation(number)).pods;
        assert_eq!(explained[1].note == "rests after a failure", is_doubted);
        // These ask for another pod, so the doubted one has no success that could clear it.
        let other = PODS[..2].iter().find(|pod| **pod != doubted).unwrap();
        let subset = Some(crate::eligibility::Subset::new(&[other.to_string()]));
        rig.try_on(Pick { subset, ..conversation(number) }, delivered);
    }
    assert_eq!(rig.status(&doubted).0, EndpointState::Ok);
}

#[portable_test]
fn status_does_not_call_a_pod_silent_while_its_tokens_overrule_the_scrapes() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![silent()]);
    assert_eq!(rig.status(PODS[0]).0, EndpointState::Silent);
    rig.try_on(conversation(0), delivered);
    assert_eq!(rig.status(PODS[0]).0, EndpointState::Ok);
}

#[portable_test]
fn an_engine_that_says_503_is_full_until_one_of_its_requests_ends() {
    let mut rig = Rig::with_config(1, r#"{"flowControl": {}}"#);
    let waiting = |n| Pick { may_wait: true, body_bytes: 1, ..conversation(n) };
    let [running, _, refused] = [0, 1, 2].map(|n| rig.decide(waiting(n)).0);
    rig.conclude(refused, PODS[0], false, Outcome::of_error(503));
    assert!((3..6).all(|n| rig.decide(waiting(n)).1.name() == "Queued"));
    rig.conclude(running, PODS[0], true, OutcomeKind::Delivered.into());
    assert_eq!(std::iter::from_fn(|| rig.router.poll_decision()).count(), 1);
    assert!(rig.failing().is_empty());
}

/// Three pods that each take one request, have one, and have refused another. Four more requests wait.
fn full_pool_with_a_queue() -> (Rig, Vec<(RequestId, Vec<String>)>) {
    let mut rig = Rig::with_config(3, r#"{"flowControl": {}}"#);
    let running: Vec<_> = (0..3).map(|n| rig.start(conversation(n))).collect();
    for n in 3..6 {
        let (id, list) = rig.start(conversation(n));
        rig.conclude(id, &list[0], false, Outcome::of_error(503));
    }
    for n in 6..10 {
        assert_eq!(rig.decide(Pick { may_wait: true, ..conversation(n) }).1, Decision::Queued);
    }
    (rig, running)
}

#[portable_test]
fn the_place_of_a_client_that_leaves_is_free_only_once_the_engine_has_had_time_to_notice() {
    let (mut rig, running) = full_pool_with_a_queue();
    for (id, list) in running {
        rig.conclude(id, &list[0], true, OutcomeKind::ClientLeft.into());
    }
    assert_eq!(rig.router.poll_decision(), None);
    rig.wait(600 * MILLISECOND);
    assert_eq!(std::iter::from_fn(|| rig.router.poll_decision()).count(), 3);
}

#[portable_test]
fn one_waiting_request_tries_the_limits_of_all_the_pods_on_its_list() {
    let (mut rig, _) = full_pool_with_a_queue();
    rig.wait(SECOND);
    assert_eq!(std::iter::from_fn(|| rig.router.poll_decision()).count(), 1);
}

/// Longer than loads stay in force.
const OUTAGE: Micros = 60 * SECOND;

#[portable_test]
fn a_pod_that_was_silent_when_the_controller_went_is_back_as_soon_as_the_controller_says_so() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![fresh(0, 0), silent()]);
    rig.wait(OUTAGE);
    assert_eq!(rig.failing(), [PODS[1]]);
    rig.set_loads(vec![fresh(9, 9), fresh(0, 0)]);
    assert!(rig.failing().is_empty());
    assert_eq!(rig.peek(conversation(0))[0], PODS[1]);
}

#[portable_test]
fn a_pod_that_never_answered_does_not_become_healthy_when_the_controller_goes() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![Load { is_untried: true, ..Load::default() }, fresh(0, 0)]);
    rig.wait(OUTAGE);
    assert!((0..2).all(|n| rig.try_on(conversation(n), delivered) == PODS[1]));
    rig.wait(SECOND);
    assert!((2..6).any(|n| rig.try_on(conversation(n), delivered) == PODS[0]), "a request tries it");
    assert!(rig.failing().is_empty());
}

#[portable_test]
fn a_silent_pod_that_gives_tokens_stays_healthy_when_the_controller_goes() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![silent()]);
    for n in 0..OUTAGE / (100 * MILLISECOND) {
        rig.try_on(conversation(n), delivered);
        rig.wait(100 * MILLISECOND);
        assert!(rig.failing().is_empty(), "after {n} requests");
    }
}
