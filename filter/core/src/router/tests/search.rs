use super::*;
use crate::client::Client;

/// One pool for each of `namespaces`, called `p0`, `p1` and so on, with one pod each.
fn pools_in(namespaces: [&str; 3]) -> Rig {
    let mut state = test_state(&[("p0", &PODS[0..1]), ("p1", &PODS[1..2]), ("p2", &PODS[2..3])]);
    for (pool, namespace) in state.pools.iter_mut().zip(namespaces) {
        pool.namespace = namespace.into();
    }
    let mut rig = Rig::new(0);
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    rig
}

fn with_key(key: u64, pool: &str) -> Pick {
    Pick { pool: pool.into(), client: Client { address: 1, key }, ..pick([key]) }
}

fn search(key: u64) -> Pick {
    Pick { continues: Some(99), ..with_key(key, "") }
}

#[portable_test]
fn a_search_leaves_out_the_pools_that_are_known_to_have_other_keys() {
    let mut rig = pools_in(["team"; 3]);
    assert_eq!(rig.peek(search(1)), PODS[..3]);
    rig.serve(with_key(1, "team/p1"));
    rig.serve(with_key(2, "team/p2"));
    assert_eq!(rig.peek(search(1)), [PODS[1], PODS[0]]);
    assert_eq!(rig.peek(search(2)), [PODS[2], PODS[0]]);
}

#[portable_test]
fn a_search_enters_only_the_namespace_that_has_accepted_its_key() {
    let mut rig = pools_in(["ours", "ours", "theirs"]);
    assert!(matches!(rig.decide(search(1)).1, Decision::Refuse(Rejection::NoPoolToSearch)));
    rig.serve(with_key(1, "ours/p0"));
    assert_eq!(rig.peek(search(1)), PODS[..2]);
    assert!(matches!(rig.decide(search(2)).1, Decision::Refuse(Rejection::NoPoolToSearch)));
}

#[portable_test]
fn a_search_that_is_meant_for_one_namespace_stays_there_wherever_its_key_is_known() {
    let mut rig = pools_in(["ours", "ours", "theirs"]);
    rig.serve(Pick { continues: Some(99), ..with_key(1, "theirs/p2") });
    assert_eq!(rig.peek(search(1)), PODS[2..3]);
    assert_eq!(rig.peek(Pick { namespace: "ours".into(), ..search(1) }), PODS[..2]);
}
