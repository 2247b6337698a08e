//! Runs requests in virtual time against simulated engines.
//!
//! A router is told what it would be told in production: the prompt, the first token and the end of its own
//! requests, and scrapes. Peers scrape every 50 ms, as the EPP does. podpick scrapes every 350 ms, which is its own
//! pace for a page as dear as vLLM's.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fastrand::Rng;
use podpick_core::coordinator::RELAY;
use podpick_core::event::Decision;
use podpick_core::{MILLISECOND, Micros, SECOND};
use podpick_sim::engine::{Engine, Gauges, Job, Shape, Token};

use super::gateways::Gateways;
use super::rules::{Peer, Rule};
use super::setup::Setup;
use super::summary::{Class, Outcome};
use super::trace::{Call, Trace};

const SCRAPE: Micros = 50 * MILLISECOND;
const PODPICK_SCRAPE: Micros = 350 * MILLISECOND;
const SMG_POLL: Micros = 10 * SECOND;
/// Requests start after this many seconds, by when every router has had a scrape.
pub const START: f64 = 1.0;

enum Event {
    Arrival(usize),
    /// An engine's batch is through, with these first and last tokens.
    Step(usize, Vec<Token>),
    Clock,
    Scraped(Vec<Gauges>),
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
    /// One of these two has no members.
    gateways: Gateways<'a>,
    peers: Vec<Peer>,
    /// By the requests' numbers, as `outcomes` is.
    routes: Vec<Route>,
    pub outcomes: Vec<Outcome>,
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
        let engine = |number| {
            let speed = if number < setup.engines() / 2 { setup.slow_half.recip() } else { 1.0 };
            Engine::new(Shape { timing: setup.shape.timing.faster(speed), ..setup.shape })
        };
        Self {
            setup,
            now: 0,
            events: [((0, 0), Event::Clock)].into(),
            scheduled: 0,
            engines: (0..setup.engines()).map(engine).collect(),
            is_stepping: vec![false; setup.engines()],
            gateways: Gateways::new(setup, routers, &mut rng),
            peers: (0..peers)
                .map(|_| Peer::new(setup.rule, setup.engines(), setup.shape, rng.fork()))
                .collect(),
            routes: Vec::new(),
            outcomes: Vec::new(),
            unfinished: 0,
            ended: VecDeque::new(),
            rng,
        }
    }

    /// In seconds.
    pub fn now(&self) -> f64 {
        self.now as f64 / SECOND as f64
    }

    /// A request will come to some gateway at the second `at`. Requests are numbered from 0.
    pub fn submit(&mut self, at: f64, call: Arc<Call>, class: Class) {
        self.schedule((at * SECOND as f64) as Micros, Event::Arrival(self.routes.len()));
        self.outcomes.push(Outcome { class, ..Outcome::new(at, &call) });
        self.routes.push(Route { call, gateway: self.rng.usize(..self.setup.gateways), sent_at: 0 });
        self.unfinished += 1;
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
        self.gateways.relay(self.now);
        match event {
            Event::Arrival(id) => self.route(id),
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
        self.schedule(self.now + RELAY, Event::Clock);
        self.gateways.handle_tick(self.now);
        let period = match self.setup.rule {
            Rule::Podpick => PODPICK_SCRAPE,
            Rule::Smg => SMG_POLL,
            _ => SCRAPE,
        };
        if self.now.is_multiple_of(period) {
            self.schedule(
                self.now + SCRAPE / 2,
                Event::Scraped(self.engines.iter().map(Engine::gauges).collect()),
            );
        }
    }

    fn handle_scrape(&mut self, gauges: &[Gauges]) {
        self.gateways.handle_scrape(self.now, gauges);
        for peer in &mut self.peers {
            peer.handle_scrape(gauges);
        }
    }

    fn route(&mut self, id: usize) {
        let Route { call, gateway, .. } = &self.routes[id];
        if let Some(peer) = self.peers.get_mut(*gateway) {
            let engine = peer.pick(id, call.prompt_tokens, &call.blocks, &self.engines);
            return self.send(id, engine);
        }
        let decision = self.gateways.pick(self.now, *gateway, id, call, self.outcomes[id].class);
        self.follow(id, &decision);
    }

    fn follow(&mut self, id: usize, decision: &Decision) {
        match decision {
            Decision::Send(choice) => self.send(id, self.gateways.engine_of(choice)),
            Decision::Queued => {}
            Decision::Refuse(_) | Decision::LeftToEnvoy => self.ended.push_back(id),
        }
    }

    fn send(&mut self, id: usize, engine: usize) {
        let Call { ref blocks, prompt_tokens, output_tokens, .. } = *self.routes[id].call;
        let job = Job { id: id as u64, hashes: blocks.clone(), prompt_tokens, output_tokens };
        assert!(self.engines[engine].submit(job), "request {id} is too long for a pod");
        self.routes[id].sent_at = self.now;
        if !self.is_stepping[engine] {
            self.step(engine);
        }
    }

    fn step(&mut self, engine: usize) {
        let mut tokens = Vec::new();
        let seconds = self.engines[engine].step(|token| {
            if token.index == 0 || token.last {
                tokens.push(token);
            }
        });
        self.is_stepping[engine] = seconds.is_some();
        if let Some(seconds) = seconds {
            self.schedule(self.now + (seconds * SECOND as f64) as Micros, Event::Step(engine, tokens));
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
