//! Whom a failure keeps away from a pod, and for how long.

use super::*;

impl Rig {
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

    /// A conversation of this client whose pod is the first.
    fn conversation_on_first_pod(&mut self, sender: Sender) -> Pick {
        let start = u64::from(sender.address * 1000 + sender.key * 100);
        let mut picks = (start..start + 20).map(|n| Pick { sender, ..conversation(n) });
        picks.find(|pick| self.walk(pick.clone(), delivered) == [PODS[0]]).unwrap()
    }
}

fn first_pod_gives(status: u16) -> impl Fn(&str) -> Outcome {
    move |pod| if pod == PODS[0] { Outcome::of_error(status) } else { delivered(pod) }
}

fn client(address: u32, key: u32) -> Sender {
    Sender { address, key }
}

#[portable_test]
fn a_pod_that_fails_what_another_serves_comes_last_until_a_trial_succeeds() {
    let mut rig = Rig::new(3);
    let hits = (0..60).filter(|&n| rig.walk(conversation(n), first_pod_gives(500))[0] == PODS[0]).count();
    assert_eq!((hits, rig.failing()), (1, vec![PODS[0]]));
    assert_eq!(rig.peek(conversation(100))[2], PODS[0]);
    rig.wait(SECOND);
    let (trial, list) = rig.start(conversation(101));
    assert_eq!(list[0], PODS[0]);
    assert_eq!(rig.peek(conversation(102))[2], PODS[0], "one trial at a time");
    rig.tell(trial, Progress { first_token: Some(1), ..Progress::default() });
    assert!(rig.failing().is_empty(), "a long generation need not end first");
}

#[portable_test]
fn a_fault_moves_other_clients_conversations_once_two_addresses_have_met_it() {
    for status in [500, 401] {
        let mut rig = Rig::new(3);
        let [first, same_address, second, bystander] =
            [client(1, 1), client(1, 2), client(2, 1), client(3, 1)]
                .map(|one| rig.conversation_on_first_pod(one));
        for witness in [first, same_address] {
            assert_eq!(rig.walk(witness, first_pod_gives(status))[0], PODS[0]);
            assert_eq!(rig.peek(bystander.clone())[0], PODS[0]);
        }
        assert_eq!(rig.walk(second, first_pod_gives(status))[0], PODS[0]);
        assert_eq!(rig.peek(bystander)[2], PODS[0]);
    }
}

#[portable_test]
fn a_refused_connection_counts_for_everyone_at_once() {
    let mut rig = Rig::new(3);
    let [witness, bystander] = [client(1, 1), client(2, 1)].map(|one| rig.conversation_on_first_pod(one));
    rig.walk(witness, |_| OutcomeKind::Unreachable.into());
    assert_eq!(rig.failing().len(), 3);
    assert_eq!(rig.router.explain(rig.now, &bystander).pods[0].note, "keeps failing");
}

#[portable_test]
fn requests_that_fail_on_two_pods_condemn_neither_however_many_clients_send_them() {
    for status in [500, 401, 404, 400] {
        let mut rig = Rig::new(4);
        let home = rig.walk(conversation(0), delivered);
        for n in 1..200 {
            let sender = client(1 + n as u32 % 5, 0);
            rig.walk(Pick { sender, ..conversation(n) }, |_| Outcome::of_error(status));
            rig.walk(Pick { sender, ..conversation(n + 1000) }, delivered);
            assert_eq!(rig.walk(conversation(0), delivered), home);
            if n == 100 {
                rig.replace_router();
            }
            assert!(rig.failing().is_empty(), "{status}, after {n} requests");
        }
    }
}

#[portable_test]
fn two_broken_pods_do_not_hide_behind_each_other() {
    let mut rig = Rig::new(3);
    rig.set_loads(vec![fresh(0, 0), fresh(0, 0), fresh(0, 9)]);
    let outcome_on = |pod: &str| if pod == PODS[2] { delivered(pod) } else { Outcome::of_error(500) };
    let lost = (0..100).filter(|&n| rig.walk(conversation(n), outcome_on).last().unwrap() != PODS[2]).count();
    assert_eq!(lost, 1);
}

#[portable_test]
fn streams_that_break_condemn_a_pod_only_for_two_addresses_that_others_serve() {
    let mut rig = Rig::new(2);
    let breaks_on_first_pod = |rig: &mut Rig, pick: Pick| {
        rig.now += MILLISECOND;
        let (id, list) = rig.start(pick);
        let outcome = if list[0] == PODS[0] { OutcomeKind::Cut } else { OutcomeKind::Delivered };
        rig.conclude(id, &list[0], true, outcome.into());
        list[0] == PODS[0]
    };
    for (address, state) in [(1, EndpointState::Doubted), (2, EndpointState::Failing)] {
        let picks =
            (0..40).map(|n| Pick { sender: client(address, n), ..conversation((100 * address + n).into()) });
        let broken = picks
            .flat_map(|pick| [pick.clone(), pick])
            .filter(|pick| breaks_on_first_pod(&mut rig, pick.clone()));
        assert_eq!((broken.count(), rig.status(PODS[0]).0), (1, state));
    }
}

#[portable_test]
fn a_clients_own_retry_goes_elsewhere_and_its_other_conversations_stay() {
    let mut rig = Rig::new(2);
    let homes: Vec<_> = (0..4).map(|n| rig.walk(conversation(n), delivered)).collect();
    let (id, list) = rig.start(conversation(0));
    rig.conclude(id, &list[0], true, OutcomeKind::Cut.into());
    assert_ne!(rig.walk(conversation(0), delivered), homes[0]);
    assert!((1..4).all(|n| rig.walk(conversation(n), delivered) == homes[n as usize]));
}

#[portable_test]
fn a_refusal_counts_for_its_own_model_only() {
    let mut rig = Rig::new(2);
    let of_model = |model: &str, n| Pick { model: model.into(), ..conversation(n) };
    let refused =
        (0..40).filter(|&n| rig.walk(of_model("sql", n), first_pod_gives(404))[0] == PODS[0]).count();
    assert_eq!((refused, rig.status(PODS[0])), (1, (EndpointState::Refusing, "answered 404 for sql".into())));
    assert!((50..54).any(|n| rig.walk(of_model("base", n), delivered) == [PODS[0]]));
}

#[portable_test]
fn an_endpoint_that_answers_at_once_and_never_as_a_model_attracts_no_traffic() {
    let hollow = Outcome { is_hollow: true, ..delivered("") };
    for answer in [hollow, Outcome::of_error(400), Outcome::of_error(302)] {
        let mut rig = Rig::new(3);
        rig.walk(Pick { subset: Some(Subset::new(&[PODS[1].into()])), ..conversation(0) }, delivered);
        let mut hits = 0;
        for n in 1..=300 {
            rig.wait(50 * MILLISECOND);
            rig.set_loads(vec![fresh(0, 0), fresh(0, 9), fresh(0, 9)]);
            let tried = rig.walk(conversation(n), |pod| if pod == PODS[0] { answer } else { delivered(pod) });
            hits += usize::from(tried[0] == PODS[0]);
        }
        assert!(hits <= 15, "{answer}: {hits} of 300");
    }
}

#[portable_test]
fn the_next_router_knows_which_pods_fail_and_why() {
    for outcome in [OutcomeKind::Cut.into(), Outcome::of_error(401), Outcome::of_error(404)] {
        let (mut old, mut new) = (Rig::new(2), Rig::new(2));
        for n in 0..40 {
            let pick = Pick { model: "sql".into(), ..conversation(n) };
            old.walk(pick, |pod| if pod == PODS[0] { outcome } else { delivered(pod) });
        }
        new.inherit_from(&mut old);
        let [before, after] = [&mut old, &mut new].map(|rig| rig.status(PODS[0]));
        assert!(matches!(before.0, EndpointState::Failing | EndpointState::Refusing), "{before:?}");
        assert_eq!(after, before);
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
    (0..40).for_each(|n| drop(rig.walk(conversation(n), first_pod_gives(500))));
    rig.set_loads(vec![fresh(0, 0), silent()]);
    assert_eq!(rig.peek(conversation(50)), [PODS[1], PODS[0]]);
}

#[portable_test]
fn status_stops_doubting_a_pod_when_the_lists_do() {
    let mut rig = Rig::new(2);
    let (id, list) = rig.start(conversation(0));
    rig.conclude(id, &list[0], true, OutcomeKind::Cut.into());
    for number in 1..20 {
        rig.wait(100 * MILLISECOND);
        let is_doubted = rig.status(&list[0]).0 == EndpointState::Doubted;
        let explained = rig.router.explain(rig.now, &conversation(number)).pods;
        assert_eq!(explained[1].note == "rests after a failure", is_doubted);
        // These ask for another pod, so the doubted one has no success that could clear it.
        rig.walk(Pick { subset: Some(Subset::new(&list[1..])), ..conversation(number) }, delivered);
    }
    assert_eq!(rig.status(&list[0]).0, EndpointState::Ok);
}

#[portable_test]
fn a_pod_is_not_silent_while_a_stream_flows_from_it_or_after_it_has_served_a_newer_request() {
    let mut rig = Rig::new(1);
    let (stream, _) = rig.start(conversation(0));
    rig.tell(stream, Progress { first_token: Some(1), ..Progress::default() });
    let state_after = |rig: &mut Rig, seconds: u64, is_flowing: bool| {
        for _ in 0..seconds {
            rig.tell(stream, Progress { is_flowing, ..Progress::default() });
            rig.set_loads(vec![silent()]);
            rig.wait(SECOND);
        }
        rig.status(PODS[0]).0
    };
    assert_eq!(state_after(&mut rig, 9, true), EndpointState::Ok);
    assert_eq!(state_after(&mut rig, 2, false), EndpointState::Silent);
    rig.walk(conversation(1), delivered);
    assert_eq!(state_after(&mut rig, 9, false), EndpointState::Ok);
}

#[portable_test]
fn a_request_waits_while_no_pod_is_usable_and_is_tried_anyway_when_its_time_is_up() {
    let loading = Load { absence: podpick_wire::state::Absence::NotReady.into(), ..silent() };
    for comes_back in [true, false] {
        let mut rig = Rig::with_config(1, r#"{"flowControl": {"timeoutMs": 1500}}"#);
        rig.set_loads(vec![loading.clone()]);
        assert_eq!(rig.decide(Pick { may_wait: true, ..conversation(0) }).1, Decision::Queued);
        rig.wait(SECOND);
        assert_eq!(rig.router.poll_decision(), None);
        if comes_back {
            rig.set_loads(vec![fresh(0, 0)])
        } else {
            rig.wait(600 * MILLISECOND)
        }
        assert!(matches!(rig.router.poll_decision(), Some((_, Decision::Send(_)))));
    }
}

#[portable_test]
fn a_client_that_a_pod_turns_away_does_not_hold_up_the_queue() {
    let mut rig = Rig::with_config(1, r#"{"flowControl": {}}"#);
    let of = |key, n| Pick {
        may_wait: true,
        sender: client(1, key),
        client: Client { address: 1, key: key.into() },
        ..conversation(n)
    };
    rig.start(conversation(0));
    rig.walk(of(1, 1), |_| Outcome::of_error(429));
    assert_eq!([of(1, 2), of(2, 3)].map(|pick| rig.decide(pick).1.name()), ["Queued", "Load"]);
    rig.wait(10 * MILLISECOND);
    assert_eq!(rig.router.poll_decision(), None);
}

#[portable_test]
fn a_client_that_is_turned_away_keeps_no_pod_full_for_others() {
    // Each step is the length of the first pod's queue, and what both pods answer to that client.
    for (steps, has_room) in [(&[(3, 429)][..], true), (&[(3, 503)], false), (&[(3, 503), (0, 503)], true)] {
        let mut rig = Rig::new(2);
        let others = Pick { session: Some(1), ..rig.conversation_on_first_pod(client(2, 1)) };
        rig.serve(others.clone());
        let (id, _) = rig.start(others.clone());
        rig.tell(id, Progress { first_token: Some(1), ..Progress::default() });
        for &(waiting, status) in steps {
            rig.set_loads(vec![fresh(waiting, 1), fresh(0, 0)]);
            rig.walk(Pick { sender: client(1, 1), ..conversation(999) }, |_| Outcome::of_error(status));
        }
        let pods = rig.router.explain(rig.now, &others).pods;
        let first = pods.iter().find(|pod| pod.address == PODS[0]).unwrap();
        assert_eq!(
            first.note,
            if has_room { "has the session" } else { "has said that it is full" },
            "{steps:?}"
        );
    }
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
    assert!((0..2).all(|n| rig.walk(conversation(n), delivered) == [PODS[1]]));
    rig.wait(SECOND);
    assert!((2..6).any(|n| rig.walk(conversation(n), delivered) == [PODS[0]]), "a request tries it");
    assert!(rig.failing().is_empty());
}

#[portable_test]
fn a_silent_pod_that_gives_tokens_stays_healthy_when_the_controller_goes() {
    let mut rig = Rig::new(1);
    rig.set_loads(vec![silent()]);
    for n in 0..OUTAGE / (100 * MILLISECOND) {
        rig.walk(conversation(n), delivered);
        rig.wait(100 * MILLISECOND);
        assert!(rig.failing().is_empty(), "after {n} requests");
    }
}
