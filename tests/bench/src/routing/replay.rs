//! Replays a trace in virtual time against the simulated engine.
//!
//! A gateway is told what it would be told in production: the prompt, the first token and the end of its own
//! requests, and scrapes. Peers scrape every 50 ms, as the EPP does. podpick scrapes every 350 ms, which is its own
//! pace for a page as dear as vLLM's, and hears the other gateways' events 10 to 20 ms late.

use std::collections::BTreeMap;

use fastrand::Rng;
use podpick_core::directory::Directory;
use podpick_core::event::{Attribution, Decision, Pick, Progress, Usage};
use podpick_core::response::outcome::OutcomeKind;
use podpick_core::router::Router;
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_sim::engine::{Engine, Job, Token};
use podpick_wire::config::PluginConfig;
use podpick_wire::state::{Endpoint, Load, Loads, Pool, PoolLoads, Scrape, State};

use super::rules::{Peer, Rule};
use super::summary::Outcome;
use super::trace::Trace;
use super::{PODS, SHAPE};

const RELAY: Micros = 10 * MILLISECOND;
const SCRAPE: Micros = 50 * MILLISECOND;
const PODPICK_SCRAPE: Micros = 350 * MILLISECOND;
const SMG_POLL: Micros = 10 * SECOND;

#[derive(Clone)]
pub struct Setup<'a> {
    pub trace: &'a Trace,
    pub rule: Rule,
    pub gateways: usize,
    /// Requests a second, in all.
    pub rate: f64,
    pub seed: u64,
    pub config: PluginConfig,
    /// Draws a request's priority and tenant, or `None` to leave it out.
    pub classify: fn(&mut Rng) -> Option<(i32, u64)>,
    /// How many times slower than the model engine the first half of the pods is.
    pub slow_half: f64,
    /// Whether gateways can see a first token.
    pub streams: bool,
}

impl<'a> Setup<'a> {
    pub fn new(trace: &'a Trace, rule: Rule, gateways: usize, seed: u64) -> Self {
        let rate = trace.rate * PODS as f64;
        Self {
            trace,
            rule,
            gateways,
            rate,
            seed,
            config: PluginConfig::default(),
            classify: |_| Some((0, 0)),
            slow_half: 1.0,
            streams: true,
        }
    }
}

enum Event {
    Arrival(usize),
    /// A pod's batch is through.
    Step(usize, Vec<Token>),
    Clock,
    Scraped(Vec<Load>),
    Relayed(usize, Vec<u8>),
}

struct Replay<'a> {
    setup: &'a Setup<'a>,
    now: Micros,
    /// By their time, and then their order.
    events: BTreeMap<(Micros, u64), Event>,
    scheduled: u64,
    engines: Vec<Engine>,
    is_stepping: [bool; PODS],
    routers: Vec<Router>,
    peers: Vec<Peer>,
    outcomes: Vec<Outcome>,
    /// Each request's gateway, and when it was sent on.
    routes: Vec<(usize, Micros)>,
    unfinished: usize,
}

fn address(pod: usize) -> String {
    format!("10.0.0.{pod}:80")
}

/// Returns the outcomes in the order of the trace.
pub fn run(setup: &Setup) -> Vec<Outcome> {
    let rng = &mut Rng::with_seed(setup.seed);
    let endpoints = (0..PODS).map(|pod| Endpoint { address: address(pod), ..Endpoint::default() }).collect();
    let pools = vec![Pool { name: "p".into(), endpoints, ..Pool::default() }];
    let directory = Directory::new(State { version: 1, hash_key: 1, pools }).expect("the state is valid");
    let arrivals = setup.trace.arrivals(setup.rate, rng);
    let mut replay = Replay {
        setup,
        now: 0,
        events: BTreeMap::new(),
        scheduled: 0,
        engines: (0..PODS).map(|_| Engine::new(SHAPE)).collect(),
        is_stepping: [false; PODS],
        routers: Vec::new(),
        peers: Vec::new(),
        outcomes: Vec::new(),
        routes: arrivals.iter().map(|_| (rng.usize(..setup.gateways), 0)).collect(),
        unfinished: 0,
    };
    for (id, (at, request)) in arrivals.into_iter().zip(&setup.trace.requests).enumerate() {
        let class = (setup.classify)(rng);
        replay.outcomes.push(Outcome { class, ..Outcome::new(at + 1.0, request) });
        if class.is_some() {
            replay.unfinished += 1;
            replay.schedule(((at + 1.0) * SECOND as f64) as Micros, Event::Arrival(id));
        }
    }
    for _ in 0..setup.gateways {
        if setup.rule == Rule::Podpick {
            let mut router = Router::new(setup.config.clone(), rng.u64(..));
            router.handle_state(0, &directory);
            replay.routers.push(router);
        } else {
            replay.peers.push(Peer::new(setup.rule, PODS, rng.fork()));
        }
    }
    replay.schedule(0, Event::Clock);
    while let Some(((now, _), event)) = replay.events.pop_first().filter(|_| replay.unfinished > 0) {
        replay.now = now;
        replay.handle(event);
    }
    replay.outcomes
}

impl Replay<'_> {
    fn schedule(&mut self, at: Micros, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn handle(&mut self, event: Event) {
        let now = self.now;
        match event {
            Event::Arrival(id) => self.route(id),
            Event::Step(pod, tokens) => {
                tokens
                    .into_iter()
                    .filter(|token| token.index == 0 || token.last)
                    .for_each(|token| self.deliver(pod, token));
                self.step(pod);
            }
            Event::Clock => self.keep_time(),
            Event::Scraped(endpoints) => {
                if self.setup.rule != Rule::Smg || now % SMG_POLL < SCRAPE {
                    self.peers.iter_mut().for_each(|peer| peer.handle_loads(&endpoints));
                }
                if now % PODPICK_SCRAPE < SCRAPE {
                    let loads = Loads { version: 1, pools: vec![PoolLoads { endpoints }] };
                    self.routers.iter_mut().for_each(|router| router.handle_loads(now, &loads));
                }
            }
            Event::Relayed(from, events) => {
                let others = self.routers.iter_mut().enumerate().filter(|(gateway, _)| *gateway != from);
                others.for_each(|(_, router)| router.handle_events(now, from as u64 + 1, &events));
            }
        }
        while let Some((id, decision)) = self.routers.iter_mut().find_map(Router::poll_decision) {
            self.follow(id as usize, &decision);
        }
    }

    fn keep_time(&mut self) {
        let now = self.now;
        self.schedule(now + RELAY, Event::Clock);
        for gateway in 0..self.routers.len() {
            let router = &mut self.routers[gateway];
            if now.is_multiple_of(10 * RELAY) {
                router.handle_tick(now)
            } else {
                router.serve_queues(now)
            }
            if router.has_events() {
                let events = router.poll_events();
                self.schedule(now + RELAY, Event::Relayed(gateway, events));
            }
        }
        if now.is_multiple_of(SCRAPE) {
            let scrape = |engine: &Engine| Load {
                scrape: Scrape::Fresh.into(),
                waiting: engine.waiting() as u32,
                running: engine.running() as u32,
                kv_usage: engine.kv_usage() as f32,
                capacity_tokens: (SHAPE.blocks * SHAPE.block_tokens) as u64,
                block_tokens: SHAPE.block_tokens as u32,
                ..Load::default()
            };
            self.schedule(now + SCRAPE / 2, Event::Scraped(self.engines.iter().map(scrape).collect()));
        }
    }

    fn route(&mut self, id: usize) {
        let (gateway, request) = (self.routes[id].0, &self.setup.trace.requests[id]);
        if let Some(peer) = self.peers.get_mut(gateway) {
            let pod = peer.pick(id, request.input_length, &request.blocks(), &self.engines);
            return self.send(id, pod);
        }
        let (prompt, (priority, tenant)) =
            (self.setup.trace.prompts[id].clone(), self.outcomes[id].class.unwrap_or_default());
        let pick = Pick {
            pool: "p".into(),
            may_wait: true,
            body_bytes: prompt.bytes,
            prompt,
            stream: self.setup.streams,
            max_endpoints: 1,
            priority,
            tenant: (tenant != 0).then_some(tenant),
            ..Pick::default()
        };
        let decision = self.routers[gateway].pick(self.now, id as u64, pick);
        self.follow(id, &decision);
    }

    fn follow(&mut self, id: usize, decision: &Decision) {
        match decision {
            Decision::Send(choice) => {
                let pod = (0..PODS).find(|&pod| address(pod) == choice.endpoints[0]);
                self.send(id, pod.expect("the Router chooses among its pods"));
            }
            Decision::Queued => {}
            Decision::Refuse(_) | Decision::LeftToEnvoy => self.unfinished -= 1,
        }
    }

    fn send(&mut self, id: usize, pod: usize) {
        let request = &self.setup.trace.requests[id];
        let job = Job {
            id: id as u64,
            hashes: request.blocks(),
            prompt_tokens: request.input_length,
            output_tokens: request.output_length.max(1),
        };
        assert!(self.engines[pod].submit(job), "request {id} is too long for a pod");
        self.routes[id].1 = self.now;
        if !self.is_stepping[pod] {
            self.step(pod);
        }
    }

    fn step(&mut self, pod: usize) {
        let step = self.engines[pod].step();
        self.is_stepping[pod] = step.is_some();
        if let Some((seconds, tokens)) = step {
            let slowdown = if pod < PODS / 2 { self.setup.slow_half } else { 1.0 };
            self.schedule(
                self.now + (seconds * slowdown * SECOND as f64) as Micros,
                Event::Step(pod, tokens),
            );
        }
    }

    fn deliver(&mut self, pod: usize, token: Token) {
        let (id, first, seconds) = (token.id as usize, token.index == 0, self.now as f64 / SECOND as f64);
        let ((gateway, sent), outcome) = (self.routes[id], &mut self.outcomes[id]);
        outcome.first_token.get_or_insert(seconds);
        (outcome.end, outcome.cached_tokens) = (seconds, token.cached_tokens);
        self.unfinished -= usize::from(token.last);
        if let Some(peer) = self.peers.get_mut(gateway) {
            if first {
                peer.handle_first_token(id);
            }
            if token.last {
                peer.handle_end(id);
            }
            return;
        }
        let begins = if self.setup.streams { first } else { token.last };
        let [prompt, output, cached] = [outcome.prompt_tokens, outcome.output_tokens, token.cached_tokens]
            .map(|count| Some(count as u32));
        let progress = Progress {
            attribution: begins.then(|| Attribution {
                served: Some(address(pod)),
                accepted: true,
                awaits_token: true,
                ..Attribution::default()
            }),
            first_token: begins.then(|| self.now - sent),
            usage: token.last.then_some(Usage { prompt, output, cached, estimated_output: 0 }),
            outcome: token.last.then(|| OutcomeKind::Delivered.into()),
            finished: token.last,
            stored: None,
        };
        self.routers[gateway].handle_progress(self.now, token.id, &progress);
    }
}
