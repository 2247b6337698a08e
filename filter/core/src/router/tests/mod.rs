mod admission;
mod affinity;
mod cost;
mod fallback;
mod hangs;
mod health;
mod isolation;
mod lanes;
mod learning;
mod peers;
mod quotas;
mod ranks;
mod room;
mod search;
mod seats;
mod sick_pools;
mod split;
mod tiers;

use std::collections::BTreeSet;

use podpick_wire::counters::Count;
use podpick_wire::report::EndpointState;
use podpick_wire::state::{Load, PoolLoads, RankLoad, Scrape};

use super::*;
use crate::client::Client;
use crate::directory::test_state;
use crate::eligibility::Subset;
use crate::event::{Attribution, Move, Rejection, Sender, Usage};
use crate::request::prompt::{Prompt, mix};
use crate::response::outcome::{Outcome, OutcomeKind};
use crate::{MILLISECOND, portable_test};

const PODS: [&str; 4] = ["10.0.0.1:80", "10.0.0.2:80", "10.0.0.3:80", "10.0.0.4:80"];

/// A Router with one pool, on a virtual clock.
struct Rig {
    router: Router,
    now: Micros,
    next_id: RequestId,
    readings: u32,
}

/// A prompt of one 1,000-byte block for each of `blocks`.
fn pick(blocks: impl IntoIterator<Item = u64>) -> Pick {
    let hashes: Vec<u64> = blocks
        .into_iter()
        .scan(0, |hash, block| {
            Some(*hash).map(|before| {
                *hash = mix(before, block);
                *hash
            })
        })
        .collect();
    let ends = (1..=hashes.len() as u32).map(|n| n * 1000).collect();
    let prompt = Prompt { bytes: hashes.len() as u32 * 1000, hashes, ends, ..Prompt::default() };
    Pick { pool: "p".into(), prompt, stream: true, may_split: true, max_endpoints: 3, ..Pick::default() }
}

/// The first turn of a conversation of its own.
fn conversation(number: u64) -> Pick {
    let mut pick = pick([number, number]);
    pick.prompt.conversation = Some(pick.prompt.hashes[1]);
    pick.prompt.conversation_bytes = 2000;
    pick
}

/// A prompt of 2,000 tokens that shares nothing with others.
fn long(number: u64) -> Pick {
    pick(number * 100..number * 100 + 8)
}

fn served_by(address: &str, failed: &[String]) -> Attribution {
    Attribution {
        served: Some(address.into()),
        failed: failed.into(),
        accepted: true,
        fallback: !failed.is_empty(),
        ..Attribution::default()
    }
}

fn delivered(_: &str) -> Outcome {
    OutcomeKind::Delivered.into()
}

fn fresh(waiting: u32, running: u32) -> Load {
    Load { scrape: Scrape::Fresh.into(), waiting, running, ..Load::default() }
}

fn silent() -> Load {
    Load { scrape: Scrape::Silent.into(), ..Load::default() }
}

impl Rig {
    fn new(pods: usize) -> Self {
        Self::with_config(pods, "{}")
    }

    fn with_config(pods: usize, config: &str) -> Self {
        let mut rig = Self {
            router: Router::new(PluginConfig::parse(config.as_bytes()).unwrap(), 1),
            now: SECOND,
            next_id: 0,
            readings: 0,
        };
        rig.set_pods(&PODS[..pods]);
        rig
    }

    fn set_pods(&mut self, pods: &[&str]) {
        self.router.handle_state(self.now, &Directory::new(test_state(&[("p", pods)])).unwrap());
    }

    /// Gives each pod the label `llm-d.ai/role`.
    fn set_roles(&mut self, roles: &[&str]) {
        let mut state = test_state(&[("p", &PODS[..roles.len()])]);
        for (pod, &role) in state.pools[0].endpoints.iter_mut().zip(roles) {
            pod.labels.insert("llm-d.ai/role".into(), role.into());
        }
        self.router.handle_state(self.now, &Directory::new(state).unwrap());
    }

    fn decide(&mut self, pick: Pick) -> (RequestId, Decision) {
        self.next_id += 1;
        (self.next_id, self.router.pick(self.now, self.next_id, pick))
    }

    fn tell(&mut self, id: RequestId, progress: Progress) {
        self.router.handle_progress(self.now, id, &progress);
    }

    /// Each call is a new reading.
    fn set_loads(&mut self, mut endpoints: Vec<Load>) {
        self.readings += 1;
        for load in endpoints.iter_mut().filter(|load| load.reading == 0) {
            load.reading = u32::MAX - self.readings;
        }
        self.router.handle_loads(self.now, &Loads { version: 1, pools: vec![PoolLoads { endpoints }] });
    }

    fn wait(&mut self, span: Micros) {
        self.now += span;
        self.router.handle_tick(self.now);
    }

    fn start(&mut self, pick: Pick) -> (RequestId, Vec<String>) {
        let (id, decision) = self.decide(pick);
        (id, decision.into_choice().unwrap_or_default().endpoints)
    }

    fn end(&mut self, id: RequestId, attribution: Attribution) {
        let progress = Progress { attribution: Some(attribution), finished: true, ..Progress::default() };
        self.router.handle_progress(self.now, id, &progress);
    }

    /// Ends a request that `address` had accepted, after a first token or without one.
    fn conclude(&mut self, id: RequestId, address: &str, has_token: bool, outcome: Outcome) {
        let progress = Progress {
            attribution: Some(Attribution { awaits_token: true, ..served_by(address, &[]) }),
            first_token: has_token.then_some(20 * MILLISECOND),
            outcome: Some(outcome),
            finished: true,
            ..Progress::default()
        };
        self.tell(id, progress);
    }

    /// Takes a request down its list as a gate does, where `outcome_on` says how each attempt ends. Returns the pods
    /// that were tried, which are none if it was refused or queued.
    fn walk(&mut self, pick: Pick, mut outcome_on: impl FnMut(&str) -> Outcome) -> Vec<String> {
        self.now += MILLISECOND;
        let (id, mut list) = self.start(pick);
        let mut takers = 0;
        for place in 0..list.len() {
            let outcome = outcome_on(&list[place]);
            takers += u32::from(outcome.was_taken());
            let Some(to) = list.get(place + 1).filter(|_| outcome.may_be_the_pods_fault() && takers < 2)
            else {
                self.conclude(id, &list[place], outcome.kind() == OutcomeKind::Delivered, outcome);
                list.truncate(place + 1);
                break;
            };
            self.move_on(id, outcome, to);
        }
        list
    }

    fn move_on(&mut self, id: RequestId, failure: Outcome, to: &str) {
        let moves = vec![Move { failure: Some(failure), to: to.into(), prefill: None }];
        self.tell(id, Progress { moves, ..Progress::default() });
    }

    /// Runs a request to its end on its first choice, and returns that.
    fn serve(&mut self, pick: Pick) -> String {
        let (id, mut list) = self.start(pick);
        self.end(id, served_by(&list[0], &[]));
        list.remove(0)
    }

    /// Like [`Self::serve`], with a response that counts this many cached tokens.
    fn serve_with_cached(&mut self, pick: Pick, cached: u32) {
        self.serve_with_usage(pick, |_| Usage { cached: Some(cached), ..Usage::default() });
    }

    /// `usage_on` gives the counts of the pod that serves, apart from that of the prompt. Returns that pod.
    fn serve_with_usage(&mut self, pick: Pick, usage_on: impl Fn(&str) -> Usage) -> String {
        self.now += MILLISECOND;
        let prompt = Some(pick.prompt.bytes / 4);
        let (id, mut list) = self.start(pick);
        self.now += MILLISECOND;
        let (attribution, usage) =
            (Some(served_by(&list[0], &[])), Some(Usage { prompt, ..usage_on(&list[0]) }));
        self.tell(id, Progress { attribution, usage, finished: true, ..Progress::default() });
        list.remove(0)
    }

    /// The tokens of the prompt that the best pod is believed to have.
    fn believed(&self, pick: Pick) -> u32 {
        self.router.explain(self.now, &pick).pods[0].cached_tokens
    }

    /// The list that a request would get. It leaves no blocks behind.
    fn peek(&mut self, pick: Pick) -> Vec<String> {
        let (id, list) = self.start(pick);
        self.end(id, Attribution::default());
        list
    }

    fn report(&mut self, address: &str) -> Report {
        let mut reports = self.router.poll_reports(self.now, ReportScope::All).into_iter();
        reports.find(|report| report.subject == Subject::Endpoint(address.into())).unwrap()
    }

    /// A pod's state and its reason, as status would show them.
    fn status(&mut self, address: &str) -> (EndpointState, String) {
        let condition = self.report(address).levels.condition.unwrap();
        (condition.state(), condition.reason)
    }

    fn inherit_from(&mut self, earlier: &mut Self) {
        snapshot::import(&mut self.router, self.now, snapshot::export(&mut earlier.router, earlier.now));
    }

    fn in_flight(&mut self) -> Vec<u32> {
        let reports = self.router.poll_reports(self.now, ReportScope::All).into_iter();
        reports
            .filter(|report| matches!(report.subject, Subject::Endpoint(_)))
            .map(|report| report.levels.in_flight)
            .collect()
    }

    fn blocks(&self) -> usize {
        self.router.pools["p"].index.blocks()
    }
}

#[portable_test]
fn conversations_spread_over_the_pool_and_return_to_their_pod() {
    let mut rig = Rig::new(4);
    let homes: Vec<_> = (0..8).map(|n| rig.serve(pick([n]))).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 4);
    for turns in 1..6 {
        for (n, home) in homes.iter().enumerate() {
            assert_eq!(&rig.serve(pick([n as u64].into_iter().chain(0..turns))), home);
        }
    }
}

#[portable_test]
fn conversations_that_share_a_system_prompt_still_use_every_pod() {
    let mut rig = Rig::new(4);
    let homes: Vec<_> = (0..12).map(|n| rig.serve(pick([99, n]))).collect();
    assert_eq!(homes.iter().collect::<BTreeSet<_>>().len(), 4);
    assert!((0..12).all(|n| rig.serve(pick([99, n, 1])) == homes[n as usize]));
}

#[portable_test]
fn a_few_questions_about_a_long_document_stay_with_it() {
    let mut rig = Rig::new(4);
    let pods: BTreeSet<_> = (0..20).map(|n| rig.serve(pick((0..100).chain([1000 + n])))).collect();
    assert_eq!(pods.len(), 1);
}

#[portable_test]
fn a_burst_that_shares_a_long_prefix_spreads_over_idle_pods() {
    let mut rig = Rig::new(4);
    (0..24).for_each(|n| drop(rig.start(pick((0..100).chain([1000 + n])))));
    assert!(rig.in_flight().iter().all(|count| (4..=8).contains(count)), "{:?}", rig.in_flight());
}

#[portable_test]
fn a_wave_between_two_scrapes_spreads_evenly() {
    let mut rig = Rig::new(4);
    for n in 0..40 {
        rig.start(pick([n, n]));
    }
    assert_eq!(rig.in_flight(), [10; 4]);
}

#[portable_test]
fn a_cached_prefix_outweighs_a_little_load_but_not_a_long_queue() {
    let mut rig = Rig::new(2);
    let home = rig.serve(pick(0..20));
    let loads = |busy: Load| {
        PODS[..2].iter().map(|pod| if *pod == home { busy.clone() } else { fresh(0, 0) }).collect()
    };
    rig.set_loads(loads(fresh(0, 5)));
    assert_eq!(rig.peek(pick(0..21))[0], home);
    rig.set_loads(loads(fresh(30, 5)));
    assert_ne!(rig.peek(pick(0..21))[0], home);
    rig.wait(LOAD_LIFETIME);
    assert_eq!(rig.peek(pick(0..21))[0], home, "old scrapes are forgotten");
}

#[portable_test]
fn our_own_requests_are_not_counted_again_when_a_scrape_shows_them() {
    let mut rig = Rig::new(1);
    (0..3).for_each(|n| drop(rig.start(pick([n]))));
    rig.set_loads(vec![fresh(1, 4)]);
    assert_eq!(rig.router.load_summary(rig.now).pools[0].requests, [5]);
}

#[portable_test]
fn a_fallback_takes_the_charge_the_credit_and_the_prefix() {
    let mut rig = Rig::new(3);
    let (id, list) = rig.start(pick(0..5));
    assert_eq!(rig.report(&list[0]).levels.in_flight, 1);
    let progress = Progress { attribution: Some(served_by(&list[2], &list[..2])), ..Progress::default() };
    rig.router.handle_progress(rig.now, id, &progress);
    let numbers = |report: Report| {
        (report.levels.in_flight, report.counters.get(Count::Served), report.counters.get(Count::Failed))
    };
    assert_eq!(
        list.iter().map(|pod| numbers(rig.report(pod))).collect::<Vec<_>>(),
        [(0, 0, 1), (0, 0, 1), (1, 1, 0)]
    );
    assert_eq!(rig.blocks(), 5);
    assert_eq!(rig.peek(pick(0..6))[0], list[2]);
}

#[portable_test]
fn an_error_reply_teaches_the_index_nothing() {
    let mut rig = Rig::new(2);
    let (id, list) = rig.start(pick(0..5));
    rig.end(id, Attribution { accepted: false, ..served_by(&list[0], &[]) });
    assert_eq!(rig.blocks(), 0);
}

#[portable_test]
fn silent_pods_are_left_out_unless_all_are_silent() {
    let mut rig = Rig::new(2);
    rig.set_loads(vec![silent(), fresh(50, 50)]);
    assert_eq!(rig.peek(pick([1])), [PODS[1]]);
    rig.set_loads(vec![silent(), silent()]);
    assert_eq!(rig.peek(pick([1])).len(), 2);
}

#[portable_test]
fn the_index_evicts_the_least_recently_released_and_never_a_running_request() {
    let mut rig = Rig::new(1);
    // Room for ten blocks.
    rig.set_loads(vec![Load { capacity_tokens: 2500, ..fresh(0, 0) }]);
    let (running, _) = rig.start(pick(0..4));
    let accepted = Progress { attribution: Some(served_by(PODS[0], &[])), ..Progress::default() };
    rig.router.handle_progress(rig.now, running, &accepted);
    for first in [10, 20, 30] {
        rig.serve(pick(first..first + 4));
    }
    assert_eq!(rig.blocks(), 10);
    let added_by = |rig: &mut Rig, first: u64| {
        let (id, _) = rig.start(pick(first..first + 4));
        let added = rig.blocks() - 10;
        rig.end(id, Attribution::default());
        added
    };
    assert_eq!([0, 10, 20, 30].map(|first| added_by(&mut rig, first)), [0, 4, 2, 0]);
}

#[portable_test]
fn a_new_process_at_an_old_address_starts_with_nothing() {
    let mut rig = Rig::new(1);
    let (id, _) = rig.start(pick(0..5));
    let mut state = test_state(&[("p", &PODS[..1])]);
    state.pools[0].endpoints[0].instance = 2;
    rig.router.handle_state(rig.now, &Directory::new(state).unwrap());
    rig.end(id, Attribution::default());
    assert_eq!((rig.blocks(), rig.in_flight()), (0, vec![0]));
}

#[portable_test]
fn an_open_request_of_a_deleted_pool_leaves_a_new_pool_of_that_name_alone() {
    let mut rig = Rig::new(1);
    let (old, _) = rig.start(pick(0..5));
    rig.router.handle_state(rig.now, &Directory::new(test_state(&[])).unwrap());
    rig.set_pods(&PODS[..1]);
    rig.start(pick(10..15));
    rig.tell(old, Progress::finished());
    assert_eq!((rig.blocks(), rig.in_flight()), (5, vec![1]));
}

#[portable_test]
fn a_pod_that_is_seen_to_restart_loses_its_blocks() {
    let mut rig = Rig::new(1);
    rig.serve(pick(0..5));
    let blocks = [3, 0, 1].map(|restarts| {
        rig.set_loads(vec![Load { restarts, ..fresh(0, 0) }]);
        rig.blocks()
    });
    assert_eq!(blocks, [5, 5, 0]);
}

#[portable_test]
fn a_router_that_imports_the_index_sends_conversations_where_they_were() {
    let (mut old, mut new) = (Rig::new(4), Rig::new(4));
    let homes: Vec<_> = (0..8).map(|n| old.serve(pick([n, n]))).collect();
    for _ in 0..2 {
        new.inherit_from(&mut old);
    }
    assert_eq!(new.blocks(), old.blocks());
    assert!((0..8).rev().all(|n| new.serve(pick([n, n, 1])) == homes[n as usize]));
}

#[portable_test]
fn nothing_leaks_whatever_the_order_of_events() {
    for seed in 0..30 {
        let (mut rig, mut rng) = (Rig::new(4), Rng::with_seed(seed));
        for _ in 0..500 {
            let (id, pod) = (rng.u64(..=rig.next_id), PODS[rng.usize(..4)]);
            let prompt = pick((0..rng.u64(..8)).map(|_| rng.u64(..3)).collect::<Vec<_>>());
            match rng.u32(..12) {
                0..4 => drop(rig.start(Pick { stream: rng.bool(), ..prompt })),
                4 => rig.router.adopt(
                    rig.now,
                    id,
                    Live {
                        reason: 0,
                        pick: prompt,
                        address: pod.into(),
                        decoding: rng.bool(),
                        awaits_token: rng.bool(),
                        rank: rng.bool().then(|| rng.u32(..4)),
                        prefill: rng.bool().then(|| PODS[1].into()),
                    },
                ),
                5 => rig.set_pods(&PODS.into_iter().filter(|_| rng.u32(..4) > 0).collect::<Vec<_>>()),
                6 => rig.set_loads(vec![
                    Load {
                        capacity_tokens: rng.u64(..3000),
                        kv_usage: f32::NAN,
                        offload_tokens: rng.u64(..6000),
                        ranks: vec![RankLoad::default(); rng.usize(..4)],
                        ..fresh(u32::MAX, 9)
                    };
                    4
                ]),
                7 => rig.wait(rng.u64(..500) * MILLISECOND),
                _ => {
                    let attribution = rng.bool().then(|| served_by(pod, &[PODS[0].into()]));
                    let progress = Progress {
                        attribution,
                        first_token: rng.bool().then(|| rng.u64(..)),
                        usage: rng.bool().then(|| Usage {
                            may_omit_miss: false,
                            items: 0,
                            prompt: Some(rng.u32(..2000)),
                            output: Some(rng.u32(..)),
                            cached: Some(rng.u32(..2000)),
                            estimated_output: 0,
                        }),
                        finished: rng.bool(),
                        ..Progress::default()
                    };
                    rig.router.handle_progress(rig.now, id, &progress);
                }
            }
        }
        rig.router.release_lost(rig.now, |_| true);
        assert!(rig.in_flight().iter().all(|&count| count == 0), "seed {seed}");
        rig.set_pods(&[]);
        assert_eq!(rig.blocks(), 0, "seed {seed}");
    }
}
