//! podpick's real Routers in a replay, with what passes between them and the controller.
//!
//! A gateway sends its events at once, unless it has sent some within the last tick, as the engine does.

use std::collections::VecDeque;

use fastrand::Rng;
use podpick_core::coordinator::{RELAY, UPKEEP};
use podpick_core::directory::Directory;
use podpick_core::event::{Attribution, Choice, Decision, Pick, Progress, Usage};
use podpick_core::response::outcome::OutcomeKind;
use podpick_core::router::Router;
use podpick_core::{MILLISECOND, Micros};
use podpick_sim::engine::{Gauges, Token};
use podpick_wire::state::{Endpoint, Load, Loads, Pool, PoolLoads, RankLoad, Scrape, State};

use super::setup::Setup;
use super::summary::Class;
use super::trace::Call;

/// From one gateway through the controller to another.
const RELAY_LATENCY: Micros = 2 * MILLISECOND;

pub struct Gateways<'a> {
    setup: &'a Setup,
    routers: Vec<Router>,
    next_relay: Vec<Micros>,
    /// Batches of events on their way: when they arrive, and from which gateway.
    relayed: VecDeque<(Micros, usize, Vec<u8>)>,
}

fn address(pod: usize) -> String {
    format!("10.0.0.{pod}:80")
}

impl<'a> Gateways<'a> {
    pub fn new(setup: &'a Setup, count: usize, rng: &mut Rng) -> Self {
        let endpoints = (0..setup.pods).map(|pod| Endpoint { address: address(pod), ..Endpoint::default() });
        let pools = vec![Pool { name: "p".into(), endpoints: endpoints.collect(), ..Pool::default() }];
        let directory = Directory::new(State { version: 1, hash_key: 1, pools, ..State::default() })
            .expect("the state is valid");
        let mut routers: Vec<_> =
            (0..count).map(|_| Router::new(setup.config.clone(), rng.u64(..))).collect();
        for router in &mut routers {
            router.handle_state(0, &directory);
        }
        Self { setup, routers, next_relay: vec![0; count], relayed: VecDeque::new() }
    }

    /// Call it before and after anything else happens.
    pub fn relay(&mut self, now: Micros) {
        while let Some((_, from, events)) = self.relayed.pop_front_if(|(arrival, ..)| *arrival <= now) {
            for (_, router) in self.routers.iter_mut().enumerate().filter(|(gateway, _)| *gateway != from) {
                router.handle_events(now, from as u64 + 1, &events);
            }
        }
        for (gateway, router) in self.routers.iter_mut().enumerate() {
            if router.has_events() && now >= self.next_relay[gateway] {
                self.next_relay[gateway] = now + RELAY;
                self.relayed.push_back((now + RELAY_LATENCY, gateway, router.poll_events()));
            }
        }
    }

    /// Call it every [`RELAY`].
    pub fn handle_tick(&mut self, now: Micros) {
        for router in &mut self.routers {
            if now.is_multiple_of(UPKEEP) { router.handle_tick(now) } else { router.serve_queues(now) }
        }
    }

    /// `engines` are the gauges of each rank of each pod.
    pub fn handle_scrape(&mut self, now: Micros, engines: &[Gauges]) {
        let shape = self.setup.shape;
        let tokens = |blocks: usize| (blocks * shape.block_tokens * self.setup.ranks) as u64;
        let rank = |gauges: &Gauges| RankLoad {
            waiting: gauges.waiting as u32,
            running: gauges.running as u32,
            kv_usage: gauges.kv_usage as f32,
        };
        let load = |engines: &[Gauges]| {
            let ranks: Vec<_> = engines.iter().map(rank).collect();
            Load {
                scrape: Scrape::Fresh.into(),
                reading: (now / MILLISECOND) as u32,
                waiting: ranks.iter().map(|rank| rank.waiting).sum(),
                running: ranks.iter().map(|rank| rank.running).sum(),
                kv_usage: ranks.iter().map(|rank| rank.kv_usage).sum::<f32>() / ranks.len() as f32,
                generated_tokens: engines.iter().map(|gauges| gauges.generated_tokens).sum(),
                capacity_tokens: tokens(shape.blocks),
                offload_tokens: if self.setup.tells_host_tier { tokens(shape.host_blocks) } else { 0 },
                block_tokens: shape.block_tokens as u32,
                ranks,
                ..Load::default()
            }
        };
        let endpoints = engines.chunks(self.setup.ranks).map(load).collect();
        let loads = Loads { version: 1, pools: vec![PoolLoads { endpoints }] };
        for router in &mut self.routers {
            router.handle_loads(now, &loads);
        }
    }

    pub fn pick(&mut self, now: Micros, gateway: usize, id: usize, call: &Call, class: Class) -> Decision {
        let pick = Pick {
            pool: "p".into(),
            may_wait: true,
            body_bytes: call.prompt.bytes,
            prompt: call.prompt.clone(),
            stream: self.setup.streams,
            max_endpoints: 1,
            priority: class.priority,
            tenant: class.tenant,
            ..Pick::default()
        };
        self.routers[gateway].pick(now, id as u64, pick)
    }

    pub fn poll_decision(&mut self) -> Option<(u64, Decision)> {
        self.routers.iter_mut().find_map(Router::poll_decision)
    }

    /// The number of the engine that a choice leads to.
    pub fn engine_of(&self, choice: &Choice) -> usize {
        let pod = (0..self.setup.pods).find(|&pod| address(pod) == choice.endpoints[0]);
        pod.expect("the Router chooses among its pods") * self.setup.ranks + choice.rank.unwrap_or(0) as usize
    }

    /// Tells a gateway of a request's first or last token, which `engine` has made `elapsed` after it was sent.
    pub fn handle_token(
        &mut self,
        now: Micros,
        gateway: usize,
        engine: usize,
        call: &Call,
        token: Token,
        elapsed: Micros,
    ) {
        let begins = if self.setup.streams { token.index == 0 } else { token.last };
        let [prompt, output, cached] =
            [call.prompt_tokens, call.output_tokens, token.cached_tokens].map(|count| Some(count as u32));
        let progress = Progress {
            attribution: begins.then(|| Attribution {
                served: Some(address(engine / self.setup.ranks)),
                accepted: true,
                awaits_token: true,
                ..Attribution::default()
            }),
            first_token: begins.then_some(elapsed),
            usage: token.last.then_some(Usage { prompt, output, cached, estimated_output: 0 }),
            outcome: token.last.then(|| OutcomeKind::Delivered.into()),
            finished: token.last,
            ..Progress::default()
        };
        self.routers[gateway].handle_progress(now, token.id, &progress);
    }
}
