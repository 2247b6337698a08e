//! Runs requests in virtual time against simulated engines.
//!
//! A router is told what it would be told in production: the prompt, the first token and the end of its own
//! requests, and scrapes. Peers scrape every 50 ms, as the EPP does. podpick scrapes every 350 ms, which is its own
//! pace for a page as dear as vLLM's.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use podpick_core::event::Decision;
use podpick_core::{MILLISECOND, Micros, RELAY, SECOND, seconds};
use podpick_sim::engine::{Engine, Job, Token};
use xxhash_rust::xxh3::xxh3_64;

use crate::call::Call;
use crate::gateways::{Gateways, Reading};
use crate::rules::{Peer, Rule};
use crate::setup::{Readings, Setup};
use crate::summary::{Class, Outcome};
use crate::trace::Trace;

const SCRAPE: Micros = 50 * MILLISECOND;
const PODPICK_SCRAPE: Micros = 350 * MILLISECOND;
const SMG_POLL: Micros = 10 * SECOND;
/// The age of a late reading when it arrives.
const LATE: Micros = 1500 * MILLISECOND;
/// The ids of the requests that pass no router start here.
const BYPASSING: u64 = 1 << 48;
/// Requests start after this many seconds, by when every router has had a scrape.
pub const START: f64 = 1.0;

enum Event {
    Arrival(usize),
    /// A request goes straight to an engine.
    Bypass(usize, Arc<Call>),
    /// An engine's batch is through, with those of its tokens that a router hears of.
    Step(usize, Vec<Token>),
    Clock,
    Scraped(Vec<Reading>),
    PoolChange,
}

struct Route {
    call: Arc<Call>,
    gateway: usize,
    sent_at: Micros,
}

pub struct Replay<'a> {
    setup: &'a Setup,
    rng: Rng,
    now: Micros,
    /// By their time, and then their order.
    events: BTreeMap<(Micros, u64), Event>,
    scheduled: u64,
    engines: Vec<Engine>,
    is_stepping: Vec<bool>,
    /// For each engine, when a gateway last heard that its output is flowing.
    last_flow: Vec<Micros>,
    /// One of these two has no members.
    gateways: Gateways<'a>,
    peers: Vec<Peer>,
    /// By the requests' numbers, as `outcomes` is.
    routes: Vec<Route>,
    pub outcomes: Vec<Outcome>,
    /// The engine of each request that is watched.
    watched: BTreeMap<usize, usize>,
    unfinished: usize,
    ended: VecDeque<usize>,
}

/// Replays a trace at `rate` requests a second in all. `classify` draws a request's class, or `None` to leave it out.
pub fn run(setup: &Setup, trace: &Trace, rate: f64, classify: fn(&mut Rng) -> Option<Class>) -> Vec<Outcome> {
    let (mut replay, rng) = (Replay::new(setup), &mut Rng::with_seed(setup.seed));
    for (at, call) in trace.arrivals(rate, rng).into_iter().zip(&trace.calls) {
        if let Some(class) = classify(rng) {
            replay.submit(START + at, call.clone(), class);
        }
    }
    while replay.next_end().is_some() {}
    replay.outcomes
}

impl<'a> Replay<'a> {
    pub fn new(setup: &'a Setup) -> Self {
        let mut rng = Rng::with_seed(!setup.seed);
        let (routers, peers) =
            if setup.rule == Rule::Podpick { (setup.gateways, 0) } else { (0, setup.gateways) };
        let engine = |number| Engine::new(setup.shape_of(setup.pod_of(number)));
        let mut replay = Self {
            setup,
            now: 0,
            events: BTreeMap::new(),
            scheduled: 0,
            engines: (0..setup.engines()).map(engine).collect(),
            is_stepping: vec![false; setup.engines()],
            last_flow: vec![0; setup.engines()],
            gateways: Gateways::new(setup, routers, &mut rng),
            peers: (0..peers)
                .map(|_| Peer::new(setup.rule, setup.engines(), setup.shape, rng.fork()))
                .collect(),
            routes: Vec::new(),
            outcomes: Vec::new(),
            watched: BTreeMap::new(),
            unfinished: 0,
            ended: VecDeque::new(),
            rng,
        };
        replay.gateways.publish_state(0);
        replay.schedule(0, Event::Clock);
        for pod in &setup.pods {
            for at in [pod.membership.start, pod.membership.end, pod.cordoned_at] {
                if at > 0.0 && at.is_finite() {
                    replay.schedule(micros(at) + 1, Event::PoolChange);
                }
            }
        }
        replay
    }

    /// In seconds.
    pub fn now(&self) -> f64 {
        seconds(self.now)
    }

    /// A request will come to some gateway at the second `at`. Requests are numbered from 0.
    pub fn submit(&mut self, at: f64, call: Arc<Call>, class: Class) {
        self.schedule(micros(at), Event::Arrival(self.routes.len()));
        self.outcomes.push(Outcome { class, ..Outcome::new(at, &call) });
        self.routes.push(Route { call, gateway: self.rng.usize(..self.setup.gateways), sent_at: 0 });
        self.unfinished += 1;
    }

    /// A request will go straight to `engine` at the second `at`. It has no number and no outcome.
    pub fn submit_directly(&mut self, at: f64, engine: usize, call: Arc<Call>) {
        self.schedule(micros(at), Event::Bypass(engine, call));
    }

    /// When the request with this number comes, notes whether podpick has lost track of what `engine` has of it.
    pub fn watch(&mut self, number: usize, engine: usize) {
        self.watched.insert(number, engine);
    }

    /// Runs until a request has ended or been refused, and returns its number. `None` if no request is left.
    pub fn next_end(&mut self) -> Option<usize> {
        while self.ended.is_empty() && self.unfinished > 0 {
            let ((now, _), event) = self.events.pop_first()?;
            self.now = now;
            self.handle(event);
        }
        self.ended.pop_front().inspect(|_| self.unfinished -= 1)
    }

    fn schedule(&mut self, at: Micros, event: Event) {
        self.scheduled += 1;
        self.events.insert((at, self.scheduled), event);
    }

    fn handle(&mut self, event: Event) {
        if let Event::Step(engine, tokens) = &event
            && tokens.is_empty()
        {
            return self.step(*engine);
        }
        self.gateways.relay(self.now);
        match event {
            Event::Arrival(id) => self.route(id),
            Event::Bypass(engine, call) => self.give(engine, BYPASSING + self.scheduled, &call),
            Event::PoolChange => {
                self.gateways.publish_state(self.now);
                // The controller reads a new pod at once.
                self.scrape(SCRAPE / 2);
            }
            Event::Step(engine, tokens) => {
                for token in tokens {
                    self.deliver(engine, token);
                }
                self.step(engine);
            }
            Event::Clock => self.keep_time(),
            Event::Scraped(gauges) => self.handle_scrape(&gauges),
        }
        while let Some((id, decision)) = self.gateways.poll_decision() {
            self.follow(id as usize, &decision);
        }
        self.gateways.relay(self.now);
    }

    fn keep_time(&mut self) {
        self.gateways.handle_tick(self.now);
        let pace = if self.gateways.is_busy() { RELAY } else { SCRAPE };
        self.schedule((self.now + 1).next_multiple_of(pace), Event::Clock);
        let period = match self.setup.rule {
            Rule::Podpick => PODPICK_SCRAPE,
            Rule::Smg => SMG_POLL,
            _ => SCRAPE,
        };
        if self.now.is_multiple_of(period) {
            self.scrape(if self.setup.gauges == Readings::Late && self.now > 0 { LATE } else { SCRAPE / 2 });
        }
    }

    /// Reads all engines, for routers to hear of after `age`.
    fn scrape(&mut self, age: Micros) {
        if !self.setup.rule.is_plain() {
            let read =
                |engine: &Engine| Reading { gauges: engine.gauges(), adapters: engine.adapters_asked_for() };
            self.schedule(self.now + age, Event::Scraped(self.engines.iter().map(read).collect()));
        }
    }

    fn handle_scrape(&mut self, readings: &[Reading]) {
        if self.peers.is_empty() {
            self.gateways.handle_scrape(self.now, readings);
        }
        for peer in &mut self.peers {
            peer.handle_scrape(readings.iter().map(|reading| reading.gauges));
        }
    }

    fn route(&mut self, id: usize) {
        let Route { call, gateway, .. } = &self.routes[id];
        let Some(peer) = self.peers.get_mut(*gateway) else {
            if let Some(engine) = self.watched.remove(&id) {
                let cached =
                    self.engines[engine].cached_blocks(&call.blocks).0 * self.setup.shape.block_tokens;
                let is_in_pool = self.setup.pod_of(engine).membership.contains(&self.now());
                self.outcomes[id].was_forgotten =
                    is_in_pool && self.gateways.believed_tokens(self.now, *gateway, call) < cached / 2;
            }
            let decision = self.gateways.pick(self.now, *gateway, id, call, self.outcomes[id].class);
            return self.follow(id, &decision);
        };
        // A peer has a cluster for each model, without the cordoned pods. It knows nothing of their context limits.
        let (setup, now) = (self.setup, seconds(self.now));
        let is_listed = |engine| {
            let pod = setup.pod_of(engine);
            pod.membership.contains(&now) && now < pod.cordoned_at && pod.serves(&call.pick.model)
        };
        let fits = |engine| setup.pod_of(engine).has_context_for(call.all_tokens());
        let mut engine = peer.pick(id, call, &self.engines, is_listed);
        // It gets a second try, so that it does not gain by doing less work.
        if !fits(engine) {
            self.outcomes[id].is_misrouted = true;
            peer.handle_end(id);
            engine = peer.pick(id, call, &self.engines, |engine| is_listed(engine) && fits(engine));
        }
        self.send(id, engine);
    }

    fn follow(&mut self, id: usize, decision: &Decision) {
        match decision {
            Decision::Send(choice) => self.send(id, self.gateways.engine_of(choice)),
            Decision::Queued => {}
            Decision::Refuse(_) | Decision::OverQuota(_) | Decision::LeftToEnvoy => self.ended.push_back(id),
        }
    }

    fn send(&mut self, id: usize, engine: usize) {
        let (call, pod) = (self.routes[id].call.clone(), self.setup.pod_of(engine));
        if !pod.has_context_for(call.all_tokens()) {
            self.gateways.handle_refusal(self.now, self.routes[id].gateway, engine, id);
            return self.ended.push_back(id);
        }
        self.outcomes[id].is_misrouted |= self.now() >= pod.cordoned_at && !call.is_follow_up;
        self.outcomes[id].engine = Some(engine);
        self.routes[id].sent_at = self.now;
        self.give(engine, id as u64, &call);
    }

    fn give(&mut self, engine: usize, id: u64, call: &Call) {
        let Call { prompt_tokens, output_tokens, skips_cache, .. } = *call;
        let model = &call.pick.model;
        let is_adapter = self.setup.pod_of(engine).models.first().is_some_and(|base| base != model);
        let adapter = is_adapter.then(|| xxh3_64(model.as_bytes()));
        let job = Job { id, hashes: call.blocks.clone(), prompt_tokens, output_tokens, adapter, skips_cache };
        assert!(self.engines[engine].submit(job), "request {id} is too long for a pod");
        if !self.is_stepping[engine] {
            self.step(engine);
        }
    }

    fn step(&mut self, engine: usize) {
        let (mut tokens, now, last_flow) = (Vec::new(), self.now, &mut self.last_flow[engine]);
        let seconds = self.engines[engine].step(|token| {
            if token.id < BYPASSING && (token.index == 0 || token.last || now >= *last_flow + SECOND) {
                *last_flow = now;
                tokens.push(token);
            }
        });
        self.is_stepping[engine] = seconds.is_some();
        if let Some(seconds) = seconds {
            self.schedule(self.now + micros(seconds), Event::Step(engine, tokens));
        }
    }

    fn deliver(&mut self, engine: usize, token: Token) {
        let (id, seconds) = (token.id as usize, self.now());
        let (route, outcome) = (&self.routes[id], &mut self.outcomes[id]);
        outcome.first_token.get_or_insert(seconds);
        outcome.end = seconds;
        outcome.cached_tokens = token.cached_tokens;
        if token.last {
            self.ended.push_back(id);
        }
        match self.peers.get_mut(route.gateway) {
            Some(peer) => peer.handle_token(token),
            None => self.gateways.handle_token(
                self.now,
                route.gateway,
                engine,
                &route.call,
                token,
                self.now - route.sent_at,
            ),
        }
    }
}

fn micros(seconds: f64) -> Micros {
    (seconds * SECOND as f64) as Micros
}
