//! When the Router has a gate move a request, and when it leaves a slow one alone.

use super::*;

/// What a pod shows of itself each tenth of a second, while a request waits for it.
#[derive(Clone, Copy, Debug)]
enum Sign {
    None,
    /// The engine has a counter of tokens, which stands still.
    StillCounter,
    MovingCounter,
    FillingCache,
    AnotherStream,
    NoHeartbeat,
}

fn warm_rig(pods: usize) -> Rig {
    let mut rig = Rig::new(pods);
    rig.walk(conversation(0), delivered);
    rig
}

/// The whole seconds until the request is to be moved, if that is within a minute.
fn seconds_until_moved(pods: usize, pick: Pick, sign: Sign) -> Option<u64> {
    let mut rig = warm_rig(pods);
    let (id, list) = rig.start(Pick { has_gate: true, ..pick });
    let subset = Some(Subset::new(&list[..1]));
    let (other, _) = rig.start(Pick { subset, ..conversation(1) });
    for tenths in 1..600u32 {
        let counted = Load { counts_each_token: true, generated_tokens: 7, ..fresh(0, 2) };
        let load = match sign {
            Sign::None | Sign::AnotherStream => fresh(0, 2),
            Sign::StillCounter => counted,
            Sign::MovingCounter => Load { generated_tokens: tenths.into(), ..counted },
            Sign::FillingCache => Load { kv_usage: tenths as f32 / 1000.0, ..counted },
            Sign::NoHeartbeat => silent(),
        };
        rig.set_loads(
            PODS[..pods].iter().map(|pod| if *pod == list[0] { load.clone() } else { fresh(0, 0) }).collect(),
        );
        rig.tell(other, Progress { is_flowing: matches!(sign, Sign::AnotherStream), ..Progress::default() });
        rig.wait(100 * MILLISECOND);
        if let Some(hang) = rig.router.poll_hang() {
            assert_eq!(hang, Hang { id, address: list[0].clone() });
            return Some((tenths / 10).into());
        }
    }
    None
}

#[portable_test]
fn a_request_is_moved_only_off_a_pod_that_is_seen_to_do_nothing() {
    for (sign, as_stream, as_whole) in [
        (Sign::None, Some(5), None),
        (Sign::StillCounter, Some(5), Some(5)),
        (Sign::NoHeartbeat, Some(5), Some(5)),
        (Sign::MovingCounter, None, None),
        (Sign::FillingCache, None, None),
        (Sign::AnotherStream, None, None),
    ] {
        let moved =
            [true, false].map(|stream| seconds_until_moved(2, Pick { stream, ..conversation(2) }, sign));
        assert_eq!(moved, [as_stream, as_whole], "{sign:?}");
    }
}

#[portable_test]
fn a_long_prefill_gets_its_time_and_a_lone_pod_keeps_its_request() {
    assert!(seconds_until_moved(2, pick(0..400), Sign::StillCounter).is_none_or(|seconds| seconds > 20));
    assert_eq!(seconds_until_moved(1, conversation(2), Sign::StillCounter), None);
}

#[portable_test]
fn a_hang_is_the_pods_fault_only_if_the_next_pod_is_in_time() {
    for (second_wait, state) in [(SECOND, EndpointState::Failing), (9 * SECOND, EndpointState::Doubted)] {
        let mut rig = warm_rig(2);
        let (id, list) = rig.start(Pick { has_gate: true, ..conversation(1) });
        rig.wait(6 * SECOND);
        assert_eq!(rig.status(&list[0]), (EndpointState::Doubted, "gave no token in time".into()));
        rig.move_on(id, OutcomeKind::Stalled.into(), &list[1]);
        rig.wait(second_wait);
        rig.conclude(id, &list[1], true, delivered(""));
        assert_eq!([0, 1].map(|place| rig.status(&list[place]).0), [state, EndpointState::Ok]);
        assert_eq!(rig.in_flight(), [0, 0]);
    }
}

#[portable_test]
fn a_client_that_gives_up_steers_only_itself_and_only_off_a_pod_that_does_nothing() {
    for (stream, is_steered) in [(true, true), (false, false)] {
        let mut rig = warm_rig(2);
        let turn = Pick { stream, sender: Sender { address: 1, key: 1 }, ..conversation(0) };
        let (id, list) = rig.start(turn.clone());
        rig.wait(2 * SECOND);
        rig.conclude(id, &list[0], false, OutcomeKind::ClientLeft.into());
        assert_eq!(rig.peek(turn)[0] != list[0], is_steered);
        assert_eq!(rig.peek(conversation(0))[0], list[0]);
        assert_eq!(rig.report(&list[0]).counters.get(Count::Failed), 0);
    }
}
