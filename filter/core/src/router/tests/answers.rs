//! What the length of answers teaches of a pod.

use super::*;

/// Runs a request on `pod` whose answer of 100 tokens takes this long.
fn answer(rig: &mut Rig, pod: &str, stream: bool, elapsed: Micros) {
    let subset = Some(Subset::new(&[pod.into()]));
    let (id, _) = rig.start(Pick { stream, subset, ..conversation(rig.next_id) });
    if stream {
        rig.tell(id, Progress { first_token: Some(MILLISECOND), ..Progress::default() });
    }
    rig.wait(elapsed);
    let usage = Some(Usage { output: Some(100), ..Usage::default() });
    rig.tell(id, Progress { attribution: Some(served_by(pod, &[])), usage, ..Progress::finished() });
    rig.wait(MILLISECOND);
}

/// Two pods, whose answers have taken these many seconds.
fn taught(stream: bool, seconds: [u64; 2]) -> Rig {
    let mut rig = Rig::new(2);
    for _ in 0..10 {
        for (pod, seconds) in PODS.iter().zip(seconds) {
            answer(&mut rig, pod, stream, seconds * SECOND);
        }
    }
    rig
}

/// Starts 60 streams that all go on, and returns how many the first pod has.
fn share_of_first(rig: &mut Rig) -> u32 {
    rig.set_loads(vec![fresh(0, 100); 2]);
    rig.set_loads(vec![fresh(0, 0); 2]);
    for number in 1000..1060 {
        let (id, _) = rig.start(conversation(number));
        rig.tell(id, Progress { first_token: Some(MILLISECOND), ..Progress::default() });
    }
    rig.in_flight()[0]
}

#[portable_test]
fn a_pod_that_is_slow_over_its_answers_gets_fewer_whether_or_not_they_stream() {
    for stream in [true, false] {
        assert_eq!(share_of_first(&mut taught(stream, [1, 1])), 30);
        let share = share_of_first(&mut taught(stream, [3, 1]));
        assert!((12..24).contains(&share), "{share}");
    }
}

#[portable_test]
fn a_client_that_reads_slowly_cannot_empty_a_pod_and_is_forgotten() {
    let mut rig = taught(true, [1, 1]);
    answer(&mut rig, PODS[0], true, 60 * SECOND);
    assert!(share_of_first(&mut rig) >= 24);

    let mut rig = taught(true, [60, 1]);
    assert!(share_of_first(&mut rig) >= 4);
    let mut rig = taught(true, [60, 1]);
    rig.wait(3600 * SECOND);
    assert_eq!(share_of_first(&mut rig), 30);
}

#[portable_test]
fn the_length_of_answers_decides_no_tie_between_idle_pods() {
    let mut rig = taught(false, [3, 1]);
    let homes = Vec::from_iter((100..110).map(|number| rig.serve(conversation(number))));
    assert_eq!(homes.iter().filter(|home| *home == PODS[0]).count(), 5);
}

#[portable_test]
fn short_answers_teach_nothing() {
    let mut rig = Rig::new(2);
    for (pod, elapsed) in PODS.into_iter().zip([300, 10]).cycle().take(20) {
        let (id, _) = rig.start(Pick {
            stream: false,
            subset: Some(Subset::new(&[pod.into()])),
            ..conversation(rig.next_id)
        });
        rig.wait(elapsed * MILLISECOND);
        let usage = Some(Usage { output: Some(4), ..Usage::default() });
        rig.tell(id, Progress { attribution: Some(served_by(pod, &[])), usage, ..Progress::finished() });
    }
    assert_eq!(share_of_first(&mut rig), 30);
}

#[portable_test]
fn a_reload_keeps_it() {
    let mut rig = taught(true, [3, 1]);
    let mut next = Rig { now: rig.now, ..Rig::new(2) };
    next.inherit_from(&mut rig);
    assert!(share_of_first(&mut next) < 24);
}
