use podpick_wire::names::{PREFILL_HEADER, RETRY_HEADER};

use super::*;
use crate::event::Decision;
use crate::exchange::Step;
use crate::exchange::tests::{A, B, BODY, Rig};
use crate::portable_test;

const C: &str = "10.0.0.3:80";
const ROLE: &str = "data: {\"choices\":[{\"delta\":{\"role\":\"assistant\",\"content\":\"\"}}]}\n\n";
const TOKEN: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"x\"}}]}\n\n";
const ERROR: &str = "data: {\"error\":{\"code\":500}}\n\n";

impl Rig {
    /// A stream that has been sent to A, B and C, and whose first attempt has begun.
    fn gated(gate: GateSupport, choice: Choice) -> Self {
        let mut rig = Self { gate, ..Self::new("{}", &[]) };
        assert_eq!([rig.headers(false), rig.body(BODY.len(), true)], [Step::Hold, Step::Ask]);
        let decision = Decision::Send(Choice { endpoints: [A, B, C].map(Into::into).into(), ..choice });
        rig.call(|exchange, worker, stream| exchange.handle_decision(0, worker, stream, decision));
        assert_eq!(rig.begin(1, A), Some(BodyStep::Send));
        rig
    }

    fn begin(&mut self, id: AttemptId, pod: &str) -> Option<BodyStep> {
        self.stream.upstream = Some((pod.into(), id as u32, "via_upstream"));
        self.call(|exchange, worker, stream| exchange.handle_attempt(id, worker, stream))
    }

    fn status(&mut self, id: AttemptId, status: &str) -> GateStep {
        self.stream.response = [(":status".into(), status.into())].into();
        self.exchange.handle_attempt_headers(id, &mut self.stream, false)
    }

    fn chunk(&mut self, id: AttemptId, chunk: &str, end: bool) -> GateStep {
        self.exchange.handle_attempt_body(id, &mut self.stream, chunk.as_bytes(), end)
    }

    fn close(&mut self, id: AttemptId) {
        self.exchange.handle_attempt_end(id, &self.stream);
    }

    fn is_marked(&self) -> bool {
        self.stream.response.contains_key(RETRY_HEADER)
    }

    fn moves(&mut self) -> Vec<(OutcomeKind, String)> {
        let moves = self.exchange.poll_progress().unwrap_or_default().moves;
        moves.into_iter().map(|step| (step.failure.unwrap().kind(), step.to)).collect()
    }
}

fn rig() -> Rig {
    Rig::gated(GateSupport::ByHedge, Choice::default())
}

#[portable_test]
fn opening_events_are_held_and_go_ahead_of_the_first_token_however_they_are_cut() {
    let whole = [": ping\n\n", ROLE, TOKEN].concat();
    for cut in 0..whole.len() - 4 {
        let (mut rig, (start, rest)) = (rig(), whole.split_at(cut));
        assert_eq!([rig.status(1, "200"), rig.chunk(1, start, false)], [GateStep::Hold, GateStep::Hold]);
        assert_eq!(rig.chunk(1, rest, false), GateStep::Pass(start.into()));
    }
}

#[portable_test]
fn only_a_status_that_another_pod_might_not_give_is_retried() {
    let retried = ["302", "401", "403", "404", "405", "429", "500", "501", "502", "503"];
    for status in retried.into_iter().chain(["304", "400", "413", "422"]) {
        let mut rig = rig();
        rig.status(1, status);
        assert_eq!(rig.is_marked(), retried.contains(&status), "{status}");
    }
}

#[portable_test]
fn a_second_pods_failure_is_the_clients_answer_but_a_full_pod_does_not_count() {
    for (first, is_second_retried) in [("500", false), ("401", false), ("429", true), ("503", true)] {
        let mut rig = rig();
        rig.status(1, first);
        rig.close(1);
        rig.begin(2, B);
        rig.status(2, "200");
        let step = rig.chunk(2, ERROR, false);
        assert_eq!((step == GateStep::Abandon, rig.is_marked()), (is_second_retried, is_second_retried));
    }
}

#[portable_test]
fn no_third_pod_gets_a_request_that_two_have_dropped() {
    let mut rig = rig();
    rig.close(1);
    rig.begin(2, B);
    assert_eq!(rig.moves(), [(OutcomeKind::Cut, B.into())]);
    rig.close(2);
    assert_eq!(rig.begin(3, C), None);
    rig.respond("503", (C, 3, ""));
    assert_eq!(rig.refusal(), (503, "no_pod_answered".into()));
    assert_eq!(rig.end().unwrap().attribution.unwrap().failed, [B]);
}

#[portable_test]
fn an_abandoned_response_that_envoy_does_not_retry_becomes_one_clear_error() {
    for events in ["data: [DONE]\n\n", ERROR, &ERROR.replace("500", "401")] {
        let mut rig = rig();
        rig.status(1, "200");
        assert_eq!(rig.chunk(1, events, true), GateStep::Abandon);
        rig.respond("200", (A, 1, "via_upstream"));
        assert_eq!(rig.refusal().1, "no_pod_answered", "{events}");
    }
}

#[portable_test]
fn a_hedge_gets_the_body_only_once_the_first_pod_hangs() {
    let mut rig = rig();
    assert_eq!(rig.begin(2, B), Some(BodyStep::Hold));
    assert_eq!((rig.exchange.poll_order(9 * SECOND), rig.moves()), (None, vec![]));
    rig.exchange.handle_hang(A);
    assert_eq!(rig.exchange.poll_order(9 * SECOND), Some((2, Order::SendBody)));
    assert_eq!(rig.moves(), [(OutcomeKind::Stalled, B.into())]);
    rig.status(1, "200");
    assert!(rig.is_marked(), "the first pod is too late");
}

#[portable_test]
fn the_client_is_answered_when_envoy_waits_only_for_attempts_that_will_never_run() {
    let mut rig = rig();
    rig.begin(2, B);
    rig.begin(3, C);
    rig.close(1);
    assert_eq!(rig.exchange.poll_order(SECOND), Some((2, Order::SendBody)));
    rig.close(2);
    assert_eq!(rig.exchange.poll_order(2 * SECOND), None);
    assert!(matches!(rig.exchange.poll_order(3 * SECOND), Some((3, Order::Refuse(_)))));
}

#[portable_test]
fn one_hedge_keeps_a_copy_of_the_body_and_that_counts_in_the_budget() {
    let mut rig = rig();
    rig.exchange.intake.upload.received = 100 << 20;
    rig.config.max_body_bytes = 300 << 20;
    assert_eq!([rig.begin(2, B), rig.begin(3, C)], [Some(BodyStep::Hold), Some(BodyStep::Drop)]);
    assert_eq!(rig.budget.total(), 200 << 20);
}

#[portable_test]
fn a_hang_is_given_up_in_the_way_that_suits_the_host_and_headers_are_not_held_for_ever() {
    for (support, status, hangs, order) in [
        (GateSupport::ByAnswer, None, true, Some(Order::Answer)),
        (GateSupport::ByHedge, None, true, None),
        (GateSupport::ByHedge, Some("200"), true, Some(Order::Abandon)),
        (GateSupport::ByHedge, Some("200"), false, Some(Order::Release)),
    ] {
        let mut rig = Rig::gated(support, Choice::default());
        if let Some(status) = status {
            rig.status(1, status);
        }
        assert_eq!(rig.exchange.poll_order(LONGEST_HOLD - 1), None);
        rig.exchange.handle_hang(if hangs { A } else { B });
        assert_eq!(rig.exchange.poll_order(LONGEST_HOLD).map(|(_, order)| order), order);
    }
}

#[portable_test]
fn a_second_attempt_does_not_go_through_the_same_prefill_pod_unless_it_must() {
    for (spare, needs_prefill, second) in
        [(Some("q"), true, Some("q")), (None, false, None), (None, true, Some("p"))]
    {
        let choice = Choice {
            prefill: Some("p".into()),
            spare_prefill: spare.map(Into::into),
            needs_prefill,
            ..Choice::default()
        };
        let mut rig = Rig::gated(GateSupport::ByAnswer, choice);
        rig.status(1, "502");
        rig.begin(2, B);
        assert_eq!(rig.stream.request.get(PREFILL_HEADER).map(String::as_str), second);
    }
}

#[portable_test]
fn resets_and_hedges_are_asked_for_only_where_a_gate_is_known_to_bound_them() {
    for (lacks_gate, asks) in [(false, true), (true, false)] {
        let rig = Rig::gated(GateSupport::ByHedge, Choice { lacks_gate, ..Choice::default() });
        let headers = ["x-envoy-retry-on", "x-envoy-hedge-on-per-try-timeout"];
        assert_eq!(headers.map(|name| rig.stream.request.contains_key(name)), [asks; 2]);
    }
}
