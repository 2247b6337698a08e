//! Data-parallel ranks behind one port.

use super::*;
use crate::event::Choice;

/// A pod whose ranks have this many requests waiting.
fn ranks(waiting: &[u32]) -> Load {
    let ranks = waiting.iter().map(|&waiting| RankLoad { waiting, ..RankLoad::default() }).collect();
    Load { ranks, ..fresh(waiting.iter().sum(), 0) }
}

impl Rig {
    fn serve_choice(&mut self, pick: Pick) -> Choice {
        let (id, decision) = self.decide(pick);
        let choice = decision.into_choice().unwrap();
        self.end(id, served_by(&choice.endpoints[0], &[]));
        choice
    }

    fn serve_at(&mut self, pick: Pick) -> (String, Option<u32>) {
        let mut choice = self.serve_choice(pick);
        (choice.endpoints.remove(0), choice.rank)
    }
}

#[portable_test]
fn conversations_and_sessions_spread_over_the_ranks_and_return_to_theirs_even_under_a_new_router() {
    let by_prefix: fn(u64) -> Pick = long;
    for request in [by_prefix, |number| Pick { session: Some(number + 1), ..pick([]) }] {
        let (mut rig, mut next) = (Rig::new(2), Rig::new(2));
        rig.set_loads(vec![ranks(&[0; 4]); 2]);
        let homes: Vec<_> = (0..8).map(|number| rig.serve_at(request(number))).collect();
        assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 8);
        next.inherit_from(&mut rig);
        for rig in [&mut rig, &mut next] {
            assert!((0..8).rev().all(|number| rig.serve_at(request(number)) == homes[number as usize]));
        }
    }
}

#[portable_test]
fn a_list_has_only_pods_with_the_named_rank_and_envoy_must_stop_at_its_end() {
    let mut rig = Rig::new(3);
    rig.set_loads(vec![ranks(&[3, 3, 3, 0]), ranks(&[3, 3]), ranks(&[3; 4])]);
    let choice = rig.serve_choice(long(0));
    assert_eq!((choice.rank, choice.is_restricted), (Some(3), true));
    assert_eq!(choice.endpoints, [PODS[0], PODS[2]]);
}

#[portable_test]
fn a_pod_is_full_only_when_each_of_its_ranks_is() {
    for (waiting, is_full) in [([2, 2, 2, 2], false), ([9, 9, 9, 0], false), ([5; 4], true)] {
        let mut rig = Rig::new(1);
        rig.set_loads(vec![ranks(&waiting)]);
        assert_eq!(rig.router.explain(rig.now, &long(0)).saturated, is_full, "{waiting:?}");
    }
}

#[portable_test]
fn no_rank_is_named_over_the_clients_own_or_against_the_settings() {
    for config in [r#"{"routeToRanks": false}"#, r#"{"policy": "round-robin"}"#] {
        let mut rig = Rig::with_config(1, config);
        rig.set_loads(vec![ranks(&[0; 4])]);
        assert_eq!(rig.serve_choice(long(0)).rank, None);
    }
    let mut rig = Rig::new(1);
    rig.set_loads(vec![ranks(&[0; 4])]);
    assert_eq!(rig.serve_choice(Pick { rank: Some(2), ..long(0) }).rank, None);
    assert_eq!(rig.serve_choice(long(0)).rank, Some(2));
}
