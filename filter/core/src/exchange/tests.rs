use fastrand::Rng;
use podpick_wire::config::{MIB, PluginConfig};
use podpick_wire::names::{POOL_HEADER, SERVED_HEADER, UNBUFFERED_HEADER};
use podpick_wire::state::{Rewrite, State, Target};

use podpick_wire::names::{DESTINATION_HEADER, PREFILL_HEADER};

use super::*;
use crate::budget::Reservations;
use crate::directory::{Directory, test_state};
use crate::event::Choice;
use crate::host::{GateSupport, WorkerContext};
use crate::memory_stream::MemoryStream;
use crate::portable_test;
use crate::response::outcome::OutcomeKind;

pub(super) const A: &str = "10.0.0.1:80";
pub(super) const B: &str = "10.0.0.2:80";
pub(super) const BODY: &str =
    r#"{"model": "m", "stream": true, "messages": [{"role": "user", "content": "hello"}]}"#;

pub(super) struct Rig {
    pub config: PluginConfig,
    pub directory: Option<Directory>,
    pub budget: Reservations,
    pub stream: MemoryStream,
    pub exchange: Exchange,
    pub gate: GateSupport,
}

impl Rig {
    /// A chat request to the cluster `podpick`, with these further headers.
    pub fn new(config: &str, headers: &[(&str, &str)]) -> Self {
        let standard =
            [(":method", "POST"), (":path", "/v1/chat/completions"), (DESTINATION_HEADER, "evil:1")];
        let request =
            standard.iter().chain(headers).map(|&(name, value)| (name.into(), value.into())).collect();
        let stream =
            MemoryStream { cluster: "podpick".into(), request, body: BODY.into(), ..MemoryStream::default() };
        let config = PluginConfig::parse(config.as_bytes()).unwrap();
        Self {
            config,
            directory: None,
            budget: Reservations::default(),
            stream,
            exchange: Exchange::default(),
            gate: GateSupport::Missing,
        }
        .with_state(test_state(&[("p", &[A, B])]))
    }

    pub fn with_state(self, state: State) -> Self {
        Self { directory: Some(Directory::new(state).unwrap()), ..self }
    }

    pub fn call<T>(
        &mut self,
        call: impl FnOnce(&mut Exchange, &mut WorkerContext, &mut MemoryStream) -> T,
    ) -> T {
        let worker = &mut WorkerContext {
            config: &self.config,
            directory: self.directory.as_ref(),
            budget: &mut self.budget,
            rng: &mut Rng::with_seed(1),
            gate: self.gate,
        };
        call(&mut self.exchange, worker, &mut self.stream)
    }

    pub fn headers(&mut self, end: bool) -> Step {
        self.call(|exchange, worker, stream| exchange.handle_request_headers(worker, stream, end))
    }

    pub fn body(&mut self, size: usize, end: bool) -> Step {
        self.call(|exchange, worker, stream| exchange.handle_request_body(worker, stream, size, end))
    }

    pub fn decide(&mut self, endpoints: &[&str]) -> Step {
        let endpoints = endpoints.iter().map(|&address| address.into()).collect();
        let choice = Some(Choice { endpoints, ..Choice::default() });
        let decision = crate::shared::Decision { choice, ..Default::default() };
        self.call(|exchange, worker, stream| exchange.handle_decision(0, worker, stream, decision.into()))
    }

    pub fn send(&mut self) {
        let size = self.stream.body.len();
        assert_eq!(
            [self.headers(false), self.body(size, true), self.decide(&[A, B])],
            [Step::Hold, Step::Ask, Step::Continue]
        );
    }

    pub fn respond(&mut self, status: &str, upstream: (&'static str, u32, &'static str)) {
        self.stream.response.insert(":status".into(), status.into());
        self.stream.upstream = Some((upstream.0.into(), upstream.1, upstream.2));
        self.call(|exchange, worker, stream| exchange.handle_response_headers(worker, stream, false));
    }

    pub fn end(&mut self) -> Option<Progress> {
        self.call(|exchange, worker, stream| exchange.handle_end(worker.budget, stream));
        self.exchange.poll_progress()
    }

    pub fn refusal(&self) -> (u16, String) {
        let [reply] = self.stream.replies.as_slice() else { panic!("not answered exactly once") };
        let body: serde_json::Value = serde_json::from_str(&reply.body).unwrap();
        (reply.status, body["error"]["code"].as_str().unwrap().into())
    }
}

#[portable_test]
fn the_list_replaces_the_clients_header_and_only_the_serving_pod_is_live_afterwards() {
    let mut rig = Rig::new(r#"{"exposeServed": true}"#, &[]);
    rig.send();
    assert_eq!(rig.stream.request[DESTINATION_HEADER], format!("{A},{B}"));
    assert_eq!(rig.exchange.live(Detail::LoadOnly).unwrap().address, A);
    rig.respond("200", (B, 2, "via_upstream"));
    assert_eq!(rig.stream.response[SERVED_HEADER], B);
    assert_eq!(rig.exchange.live(Detail::LoadOnly).unwrap().address, B);
    assert_eq!(rig.exchange.poll_progress().unwrap().attribution.unwrap().failed, [A]);
    assert!(rig.end().unwrap().finished);
    assert_eq!(rig.end(), None);
}

#[portable_test]
fn other_routes_pass_untouched() {
    let mut rig = Rig::new("{}", &[]);
    rig.stream.cluster = "website".into();
    let before = rig.stream.request.clone();
    assert_eq!(rig.headers(false), Step::Continue);
    assert!(rig.exchange.is_idle() && rig.stream.request == before);
}

#[portable_test]
fn without_state_a_pool_route_fails_closed_or_open_as_configured() {
    let mut closed = Rig { directory: None, ..Rig::new("{}", &[]) };
    assert_eq!([closed.headers(false), closed.body(9, true)], [Step::Hold; 2]);
    assert_eq!(closed.refusal(), (503, "no_state".into()));
    let mut open = Rig { directory: None, ..Rig::new(r#"{"failureMode": "FailOpen"}"#, &[]) };
    assert_eq!(open.headers(false), Step::Continue);
    assert!(!open.stream.request.contains_key(DESTINATION_HEADER));
}

#[portable_test]
fn admin_paths_and_trusted_headers_stay_closed_on_a_gateway_that_fails_open() {
    let without_state =
        |headers| Rig { directory: None, ..Rig::new(r#"{"failureMode": "FailOpen"}"#, headers) };
    let mut admin = without_state(&[(":path", "/sleep")]);
    assert_eq!((admin.headers(true), admin.refusal()), (Step::Hold, (404, "path_not_allowed".into())));
    let mut pushy = without_state(&[("x-vllm-priority", "-100")]);
    assert_eq!(pushy.headers(false), Step::Continue);
    assert!(!pushy.stream.request.contains_key("x-vllm-priority"));
}

#[portable_test]
fn a_refusal_advises_opening_a_path_only_if_that_would_help() {
    for (path, advice) in
        [("/v1/files/a", "add it to allowPaths"), ("/v1/files/a%25b", "not even allowPaths")]
    {
        let mut rig = Rig::new("{}", &[(":path", path)]);
        rig.headers(true);
        assert_eq!(rig.refusal(), (404, "path_not_allowed".into()));
        assert!(rig.stream.replies[0].body.contains(advice), "{path}");
    }
}

#[portable_test]
fn a_client_cannot_make_up_its_address() {
    let [plain, padded, other] = ["10.0.0.9", "1.1.1.1, 10.0.0.9", "10.0.0.8"].map(|addresses| {
        let mut rig = Rig::new("{}", &[("x-forwarded-for", addresses)]);
        rig.headers(true);
        rig.exchange.pick().unwrap().client
    });
    assert!(plain == padded && plain != other);
}

#[portable_test]
fn an_empty_decision_is_refused_in_the_clients_own_protocol() {
    let mut rig = Rig::new("{}", &[("content-type", "application/grpc+proto")]);
    assert_eq!([rig.headers(true), rig.decide(&[])], [Step::Ask, Step::Hold]);
    let reply = &rig.stream.replies[0];
    assert_eq!(
        (reply.grpc_code, reply.body.as_str()),
        (Some(14), "podpick: the pool `p` has no ready endpoints")
    );
}

#[portable_test]
fn a_body_past_the_cap_is_refused_as_soon_as_that_is_known() {
    let mut declared = Rig::new(r#"{"maxBodyBytes": 100}"#, &[("content-length", "99999999999")]);
    declared.headers(false);
    assert_eq!(declared.refusal(), (413, "body_too_large".into()));
    let mut chunked = Rig::new(r#"{"maxBodyBytes": 100}"#, &[]);
    assert_eq!([chunked.headers(false), chunked.body(100, false)], [Step::Hold; 2]);
    assert!(chunked.stream.replies.is_empty());
    chunked.body(101, false);
    assert_eq!(chunked.refusal().0, 413);
}

#[portable_test]
fn past_the_budget_a_body_is_routed_unread_and_the_budget_comes_back() {
    let mut rig = Rig::new(r#"{"bodyBudgetBytes": 8388608}"#, &[]);
    rig.headers(false);
    assert_eq!([2, 8, 9].map(|size| rig.body(size * MIB, false)), [Step::Hold, Step::Hold, Step::DecideNow]);
    assert!(
        rig.exchange.pick().unwrap().prompt.hashes.is_empty()
            && rig.stream.request.contains_key(UNBUFFERED_HEADER)
    );
    assert_eq!([rig.decide(&[A]), rig.body(MIB, false)], [Step::Continue; 2]);
    assert_eq!(rig.budget.total(), MIB as u64);
    rig.end();
    assert_eq!(rig.budget.total(), 0);
}

#[portable_test]
fn a_body_is_charged_for_what_has_come_and_until_a_pod_answers() {
    let mut rig = Rig::new("{}", &[("content-length", "33554432")]);
    rig.headers(false);
    assert_eq!(rig.budget.total(), 0);
    assert_eq!([rig.body(2 * MIB, false), rig.body(2 * MIB + 1, true)], [Step::Hold, Step::Ask]);
    rig.decide(&[A]);
    assert_eq!(rig.budget.total(), 2 * MIB as u64);
    rig.respond("200", (A, 1, "via_upstream"));
    assert!(rig.budget.total() == 0 && rig.stream.body.is_empty());
}

#[portable_test]
fn a_client_that_leaves_in_mid_upload_is_no_sign_of_a_stall() {
    let mut rig = Rig::new("{}", &[(":path", "/v1/audio/transcriptions"), ("content-length", "33554432")]);
    rig.headers(false);
    assert_eq!(rig.exchange.pick().unwrap().prompt.bytes, 0);
    rig.decide(&[A]);
    rig.stream.upstream = Some((A.into(), 1, "downstream_remote_disconnect"));
    assert_eq!(rig.end().unwrap().outcome.unwrap().kind(), OutcomeKind::Inconclusive);
}

#[portable_test]
fn an_unclaimed_path_is_not_held_while_its_body_arrives() {
    let mut rig = Rig::new("{}", &[(":path", "/v1/audio/transcriptions")]);
    assert_eq!([rig.headers(false), rig.body(10, false)], [Step::Ask, Step::DecideNow]);
}

#[portable_test]
fn trailers_end_a_body_and_a_reply_from_envoy_ends_the_wait_for_a_decision() {
    let mut rig = Rig::new("{}", &[]);
    assert_eq!([rig.headers(false), rig.body(BODY.len(), false)], [Step::Hold; 2]);
    assert_eq!(
        rig.call(|exchange, worker, stream| exchange.handle_request_trailers(worker, stream)),
        Step::Ask
    );
    assert_eq!(rig.exchange.pick().unwrap().prompt.hashes.len(), 1);
    rig.call(|exchange, worker, stream| exchange.handle_response_headers(worker, stream, false));
    assert!(rig.exchange.pick().is_none() && rig.exchange.poll_progress().unwrap().finished);
}

#[portable_test]
fn with_several_pools_the_model_chooses() {
    let mut state = test_state(&[("p", &[A]), ("q", &[B])]);
    state.pools[0].models = vec!["other".into()];
    state.pools[1].models = vec!["m".into()];
    let mut rig = Rig::new("{}", &[]).with_state(state);
    rig.send();
    assert_eq!(rig.stream.request[POOL_HEADER], "q");
}

/// The pools `listing`, which lists its model, and `other`, in these namespaces.
fn in_namespaces(rig: Rig, namespaces: [&str; 2]) -> Rig {
    let mut state = test_state(&[("listing", &[A]), ("other", &[B])]);
    state.pools[0].models = vec!["m".into()];
    for (pool, namespace) in state.pools.iter_mut().zip(namespaces) {
        pool.namespace = namespace.into();
    }
    rig.with_state(state)
}

#[portable_test]
fn a_request_without_a_model_enters_no_namespace_on_a_guess_unless_it_has_nothing_to_give_away() {
    for (method, path, body, is_harmless) in [
        ("POST", "/generate", r#"{"text": "hello"}"#, false),
        ("GET", "/v1/audio/voices", "", false),
        ("GET", "/health", "", true),
        ("POST", "/grpc.health.v1.Health/Check", "", true),
        ("OPTIONS", "/v1/chat/completions", "", true),
    ] {
        for namespaces in [["a", "a"], ["a", "b"]] {
            let headers = [(":method", method), (":path", path), ("authorization", "Bearer secret")];
            let mut rig = in_namespaces(Rig::new("{}", &headers), namespaces);
            rig.stream.body = body.into();
            rig.headers(body.is_empty());
            if !body.is_empty() {
                rig.body(body.len(), true);
            }
            if is_harmless || namespaces == ["a", "a"] {
                assert_eq!(rig.exchange.pick().unwrap().client.key == 0, is_harmless, "{path}");
                assert_eq!(rig.stream.request.contains_key("authorization"), !is_harmless, "{path}");
            } else {
                assert_eq!(rig.refusal(), (400, "model_required".into()), "{path}");
            }
        }
    }
}

fn with_rules(mut rig: Rig, models: &[&str], target: &str) -> Rig {
    let mut state = test_state(&[("p", &[A, B])]);
    let targets = vec![Target { model: target.into(), weight: 0 }];
    state.pools[0].rewrites =
        vec![Rewrite { models: models.iter().map(|&model| model.into()).collect(), targets }];
    state.pools[0].objectives = [("batch".into(), -1), ("chat".into(), 7)].into();
    rig.stream.request.insert("content-length".into(), rig.stream.body.len().to_string());
    rig.with_state(state)
}

#[portable_test]
fn a_rule_beats_the_rewrite_header_and_only_the_models_bytes_change() {
    let header = [("x-gateway-model-name-rewrite", "from \"header\"")];
    for (config, rule, expected) in [
        (r#"{"trustClients": true}"#, "m", r#""from-rule""#),
        (r#"{"trustClients": true}"#, "other", r#""from \"header\"""#),
        (r#"{"trustClients": true, "ignoreHeaders": ["rewrite"]}"#, "other", r#""m""#),
        ("{}", "other", r#""m""#),
    ] {
        let mut rig = with_rules(Rig::new(config, &header), &[rule], "from-rule");
        rig.send();
        let expected = BODY.replace(r#""m""#, expected);
        assert_eq!(rig.stream.request["content-length"], expected.len().to_string());
        assert_eq!(String::from_utf8_lossy(&rig.stream.body), expected);
        assert!(!rig.stream.request.contains_key(header[0].0));
    }
}

#[portable_test]
fn a_catch_all_rule_supplies_a_missing_model() {
    let mut rig = Rig::new("{}", &[]);
    rig.stream.body = br#" { "messages": []}"#.into();
    let mut rig = with_rules(rig, &[], "base");
    rig.send();
    assert_eq!(rig.stream.body, br#" {"model":"base", "messages": []}"#);
}

#[portable_test]
fn control_headers_are_read_in_their_newer_spelling_unless_ignored_and_never_forwarded() {
    let headers = [
        ("x-gateway-inference-objective", "batch"),
        ("x-llm-d-inference-objective", "chat"),
        ("x-gateway-inference-fairness-id", "team"),
        (PREFILL_HEADER, "evil:1"),
    ];
    for (config, sent, expected) in [
        ("{}", &headers[..], (7, true)),
        ("{}", &headers[..1], (-1, false)),
        (r#"{"ignoreHeaders": ["objective", "fairness"]}"#, &headers[..], (0, false)),
    ] {
        let mut rig = with_rules(Rig::new(config, sent), &["other"], "x");
        rig.headers(true);
        let pick = rig.exchange.pick().unwrap();
        assert_eq!((pick.priority, pick.tenant.is_some()), expected);
        assert!(headers.iter().all(|(name, _)| !rig.stream.request.contains_key(*name)));
    }
}

#[portable_test]
fn a_queued_request_is_held_and_one_that_leaves_frees_its_place() {
    let mut rig = Rig::new("{}", &[]);
    assert_eq!([rig.headers(false), rig.body(BODY.len(), true)], [Step::Hold, Step::Ask]);
    assert_eq!(
        rig.call(|exchange, worker, stream| exchange.handle_decision(0, worker, stream, Decision::Queued)),
        Step::Hold
    );
    assert!(
        rig.exchange.queued_since().is_some() && rig.stream.replies.is_empty() && rig.end().unwrap().finished
    );
}

#[portable_test]
fn a_stream_gives_its_first_token_and_its_usage_even_if_the_client_leaves() {
    let mut rig = Rig::new("{}", &[]);
    rig.send();
    rig.respond("200", (A, 1, "via_upstream"));
    for (now, chunk) in
        [(10, ": ping\n\n"), (20, "data: {\"choices\": []}\n\n"), (30, "data: {\"choices\": []}\n\n")]
    {
        rig.call(|exchange, _, _| exchange.handle_response_body(chunk.as_bytes(), false, || now));
    }
    let progress = rig.end().unwrap();
    assert_eq!((progress.first_token, progress.usage.unwrap().estimated_output), (Some(20), 2));
}
