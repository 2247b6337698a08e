//! Several gateways in front of one pool.

use super::*;

fn relay(from: &mut Rig, to: &mut Rig) {
    to.router.handle_events(to.now, 9, &from.router.poll_events());
}

fn requests(rig: &Rig) -> u32 {
    rig.router.load_summary(rig.now).pools[0].requests.iter().sum()
}

#[portable_test]
fn a_gateway_follows_anothers_prefixes_sessions_and_load_but_counts_only_its_own() {
    let (mut a, mut b) = (Rig::new(4), Rig::new(4));
    let homes: Vec<_> = (0..8).map(|n| a.serve(Pick { session: Some(n + 1), ..pick([n, n]) })).collect();
    let (_, busy) = a.start(pick(100..200));
    relay(&mut a, &mut b);
    assert_eq!(
        (requests(&b), b.in_flight(), b.report(PODS[0]).counters.get(Count::Served)),
        (1, vec![0; 4], 0)
    );
    assert!(!b.peek(pick([50])).contains(&busy[0]));
    for (home, n) in homes.iter().zip(0..).filter(|(home, _)| **home != busy[0]) {
        assert_eq!(
            [&b.peek(pick([n, n, 1]))[0], &b.peek(Pick { session: Some(n + 1), ..pick([]) })[0]],
            [home; 2]
        );
    }
}

#[portable_test]
fn gateways_that_often_choose_at_once_keep_away_from_their_own_requests_even_after_a_reload() {
    let choice_after = |gap: Micros, reloads: bool| {
        let (mut a, mut b) = (Rig::new(2), Rig::new(2));
        for number in 0..10 {
            a.serve(long(number));
            b.serve(long(100 + number));
            a.wait(gap);
            relay(&mut b, &mut a);
            a.wait(SECOND);
        }
        if reloads {
            let mut next = Rig { now: a.now, ..Rig::new(2) };
            next.inherit_from(&mut a);
            a = next;
        }
        // The first pod has a little less to do, but that is this gateway's.
        for (rig, pod, pick) in [(&mut a, PODS[0], pick([1])), (&mut b, PODS[1], pick([2, 2]))] {
            rig.start(Pick { subset: Some(Subset::new(&[pod.into()])), ..pick });
        }
        a.wait(gap);
        relay(&mut b, &mut a);
        a.wait(100 * MILLISECOND);
        a.peek(long(999)).remove(0)
    };
    for reloads in [false, true] {
        let choices = [100 * MILLISECOND, MILLISECOND].map(|gap| choice_after(gap, reloads));
        assert_eq!(choices, [PODS[0], PODS[1]], "reloads: {reloads}");
    }
}

#[portable_test]
fn conversations_keep_their_pods_however_often_gateways_choose_at_once() {
    let (mut a, mut b) = (Rig::new(4), Rig::new(4));
    for number in 0..40 {
        let home = a.serve(conversation(number));
        b.serve(long(100 + number));
        relay(&mut b, &mut a);
        assert_eq!(a.serve(pick([number, number, 1])), home);
    }
}

#[portable_test]
fn a_lost_end_is_made_up_for_by_the_census_and_a_lost_gateways_load_expires() {
    let (mut a, mut b) = (Rig::new(2), Rig::new(2));
    let [(ended, _), _] = [1, 2].map(|n| a.start(pick([n])));
    relay(&mut a, &mut b);
    a.end(ended, Attribution::default());
    a.router.poll_events();
    assert_eq!(requests(&b), 2);
    a.wait(SECOND);
    relay(&mut a, &mut b);
    assert_eq!(requests(&b), 1);
    b.wait(3 * SECOND);
    assert_eq!((requests(&b), b.blocks()), (0, 0));
}

#[portable_test]
fn a_lost_end_is_made_up_for_although_the_gateway_has_nothing_open_whenever_it_lists() {
    let (mut a, mut b) = (Rig::new(2), Rig::new(2));
    let (ended, _) = a.start(pick([1]));
    a.wait(SECOND);
    relay(&mut a, &mut b);
    a.end(ended, Attribution::default());
    a.router.poll_events();
    assert_eq!(requests(&b), 1);
    a.wait(SECOND);
    relay(&mut a, &mut b);
    assert_eq!(requests(&b), 0);
    // An idle gateway must not fill the controller's history with lists.
    a.wait(5 * SECOND);
    assert!(!a.router.has_events());
}

#[portable_test]
fn a_stream_that_ends_while_its_router_moves_is_released_by_the_other_gateways_after_the_census() {
    let (mut old, mut new, mut other) = (Rig::new(2), Rig::new(2), Rig::new(2));
    let (id, _) = old.start(pick([1]));
    old.tell(id, Progress { first_token: Some(MILLISECOND), ..Progress::default() });
    relay(&mut old, &mut other);
    new.inherit_from(&mut old);
    // Its worker reports the end before the census, so the new Router never has the request.
    new.tell(id, Progress::finished());
    new.router.await_census_until(new.now + SECOND);
    for (span, believed) in [(500 * MILLISECOND, 1), (600 * MILLISECOND, 0)] {
        new.wait(span);
        relay(&mut new, &mut other);
        assert_eq!(requests(&other), believed);
    }
}

#[portable_test]
fn anothers_request_that_is_under_way_when_the_router_moves_still_leaves_its_prefix() {
    let (mut a, mut old, mut new) = (Rig::new(4), Rig::new(4), Rig::new(4));
    let (id, list) = a.start(pick(0..8));
    relay(&mut a, &mut old);
    new.inherit_from(&mut old);
    assert_eq!(requests(&new), 1);
    a.end(id, served_by(&list[0], &[]));
    relay(&mut a, &mut new);
    assert_eq!((requests(&new), new.blocks()), (0, 8));
}

#[portable_test]
fn gateways_that_cannot_hear_each_other_agree_on_homes() {
    let (mut a, mut b) = (Rig::new(4), Rig::new(4));
    let turn = |n: u64, turns: u64| {
        let mut pick = pick((0..8).chain([100 + n]).chain(0..turns));
        (pick.prompt.conversation, pick.prompt.conversation_bytes) = (Some(pick.prompt.hashes[8]), 9000);
        pick
    };
    for rig in [&mut a, &mut b] {
        rig.router.set_reach(Reach::CutOffFromPeers);
    }
    let homes: Vec<_> = (0..20).map(|n| a.serve(turn(n, 0))).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 4);
    assert!((0..20).rev().all(|n| b.serve(turn(n, 1)) == homes[n as usize]));
}

#[portable_test]
fn damaged_events_leak_nothing() {
    let (mut a, mut b) = (Rig::new(4), Rig::new(4));
    (0..5).for_each(|n| drop((a.serve(pick([n, 1])), a.start(pick([n, 2])))));
    let events = a.router.poll_events();
    for seed in 0..1000 {
        b.router.handle_events(
            b.now,
            1 + seed % 3,
            &crate::request::json::generate::damage(&mut Rng::with_seed(seed), &events),
        );
        assert_eq!(b.peek(pick([1, 2, 3])).len(), 3);
    }
    b.wait(3 * SECOND);
    b.set_pods(&[]);
    assert!(b.router.ledger.len() == 0 && b.blocks() == 0);
}
