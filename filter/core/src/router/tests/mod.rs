mod admission;
mod affinity;
mod agents;
mod answers;
mod cost;
mod fallback;
mod hangs;
mod health;
mod isolation;
mod lanes;
mod learning;
mod peers;
mod placement;
mod quotas;
mod ranks;
mod reloads;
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
