//! What a Router passes on to the next.

use super::*;

/// What each pod costs a new conversation while one request runs.
fn costs_beside_a_request(rig: &mut Rig) -> Vec<f64> {
    rig.start(long(1000));
    rig.router.explain(rig.now, &long(1001)).pods.iter().filter_map(|pod| pod.cost).collect()
}

#[portable_test]
fn a_reload_keeps_what_traffic_has_taught_of_slots_tokens_and_the_length_of_requests() {
    for load in [fresh(0, 0), fresh(0, 8), fresh(3, 1)] {
        let mut rig = Rig::new(2);
        for _ in 0..3 {
            rig.set_loads(vec![load.clone(); 2]);
            rig.wait(100 * MILLISECOND);
        }
        rig.set_loads(vec![fresh(0, 0); 2]);
        for number in 0..100 {
            let (id, list) = rig.start(long(number));
            let usage = Some(Usage { prompt: Some(4000), ..Usage::default() });
            let attribution = Some(served_by(&list[0], &[]));
            rig.tell(id, Progress { attribution, usage, finished: true, ..Progress::default() });
        }
        rig.wait(100 * MILLISECOND);
        let mut next = Rig { now: rig.now, ..Rig::new(2) };
        next.inherit_from(&mut rig);
        assert_eq!(costs_beside_a_request(&mut next), costs_beside_a_request(&mut rig), "{load:?}");
    }
}
