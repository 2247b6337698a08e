//! Whatever one client sends, and whatever healthy pods answer to it, no other client's conversation moves and none
//! of its requests is shed.
//!
//! The client has one address, and makes up all else. Its requests end one by one, since load is a fair reason to move.

use super::*;

const STATUSES: [u16; 11] = [302, 400, 401, 403, 404, 413, 422, 429, 500, 501, 503];
const ITS_ADDRESS: u32 = 1;

fn any_answer(rng: &mut Rng) -> Outcome {
    match rng.u32(..8) {
        0 | 1 => delivered(""),
        2 => Outcome { is_hollow: true, ..delivered("") },
        3 => [OutcomeKind::Cut, OutcomeKind::Stalled, OutcomeKind::ClientLeft][rng.usize(..3)].into(),
        _ => Outcome::of_error(STATUSES[rng.usize(..STATUSES.len())]),
    }
}

fn any_request(rng: &mut Rng) -> Pick {
    Pick {
        sender: Sender { address: ITS_ADDRESS, key: if rng.bool() { 1 } else { rng.u32(1..50) } },
        model: ["m", "m", "", "made up"][rng.usize(..4)].into(),
        session: rng.bool().then(|| rng.u64(..4)),
        stream: rng.bool(),
        is_auxiliary: rng.u32(..5) == 0,
        has_gate: true,
        ..conversation(rng.u64(1000..1040))
    }
}

/// Sends one request, which goes down its list, breaks in mid-stream, or waits and is given up.
fn misbehave(rig: &mut Rig, rng: &mut Rng) {
    let pick = any_request(rng);
    if rng.u32(..4) > 0 {
        rig.walk(pick, |_| any_answer(rng));
        return;
    }
    let (id, list) = rig.start(pick);
    rig.wait(rng.u64(..2) * 7 * SECOND);
    rig.conclude(id, &list[0], rng.bool(), any_answer(rng));
}

#[portable_test]
fn one_client_moves_no_other_clients_conversation_and_has_none_of_its_requests_shed() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let pods = rng.usize(2..=4);
        let mut rig = Rig::with_config(pods, if seed % 2 == 0 { "{}" } else { r#"{"flowControl": {}}"# });
        // Half of the others are at the client's own address. All could be shed.
        let turn = |number: u64| Pick {
            sender: Sender { address: ITS_ADDRESS + number as u32 % 2, key: 100 + number as u32 },
            model: "m".into(),
            priority: -1,
            may_wait: true,
            ..conversation(number)
        };
        let homes: Vec<_> = (0..8).map(|number| rig.walk(turn(number), delivered)).collect();
        // Each pod has a request, so that one that says 503 can be taken for full.
        for number in 0..pods {
            let (id, _) = rig.start(pick([5000 + number as u64]));
            rig.tell(id, Progress { first_token: Some(1), ..Progress::default() });
        }
        for step in 0..150 {
            for _ in 0..rng.u32(1..12) {
                misbehave(&mut rig, &mut rng);
            }
            rig.wait(rng.u64(..400) * MILLISECOND);
            let number = rng.u64(..8);
            assert_eq!(rig.walk(turn(number), delivered), homes[number as usize], "seed {seed}, step {step}");
        }
    }
}
