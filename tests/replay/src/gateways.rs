//! podpick's real Routers in a replay, with what passes between them and the controller.
//!
//! A gateway sends its events at once, unless it has sent some within the last tick, as the engine does.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use podpick_core::coordinator::UPKEEP;
use podpick_core::directory::Directory;
use podpick_core::event::{Attribution, Choice, Decision, Pick, Progress, Usage};
use podpick_core::response::outcome::{Outcome, OutcomeKind};
use podpick_core::router::Router;
use podpick_core::{MILLISECOND, Micros, RELAY, seconds};
use podpick_sim::engine::{Gauges, Token};
use podpick_wire::state::{Catalog, Endpoint, Load, Loads, Lora, Pool, PoolLoads, RankLoad, Scrape, State};
use xxhash_rust::xxh3::xxh3_64;

use crate::call::Call;
use crate::setup::{Readings, Setup};
use crate::summary::Class;

/// From one gateway through the controller to another.
const RELAY_LATENCY: Micros = 2 * MILLISECOND;

pub struct Gateways<'a> {
    setup: &'a Setup,
    routers: Vec<Router>,
    next_relay: Vec<Micros>,
    /// Batches of events on their way: when they arrive, and from which gateway.
    relayed: VecDeque<(Micros, usize, Vec<u8>)>,
    /// The pods of the present state, and its version.
    members: Vec<usize>,
    version: u64,
}

/// What one engine's metrics show.
#[derive(Clone)]
pub struct Reading {
    pub gauges: Gauges,
    /// Those of its requests.
    pub adapters: Vec<u64>,
}

impl<'a> Gateways<'a> {
    pub fn new(setup: &'a Setup, count: usize, rng: &mut Rng) -> Self {
        let routers = (0..count).map(|_| Router::new(setup.config.clone(), rng.u64(..))).collect();
        let (next_relay, relayed) = (vec![0; count], VecDeque::new());
        Self { setup, routers, next_relay, relayed, members: Vec::new(), version: 0 }
    }

    /// Gives all gateways the pool as it is now.
    pub fn publish_state(&mut self, now: Micros) {
        let (pods, second) = (&self.setup.pods, seconds(now));
        self.members = (0..pods.len()).filter(|&pod| pods[pod].membership.contains(&second)).collect();
        self.version += 1;
        let mut pool = Pool { name: "p".into(), ..Pool::default() };
        let mut places = BTreeMap::<_, Vec<u32>>::new();
        for (&pod, place) in self.members.iter().zip(0..) {
            pool.endpoints.push(Endpoint {
                address: self.address(pod),
                instance: pod as u64,
                cordoned: second >= pods[pod].cordoned_at,
                ..Endpoint::default()
            });
            places.entry(&pods[pod].models).or_default().push(place);
        }
        for (names, endpoints) in places {
            if let Some((model, adapters)) = names.split_first() {
                pool.catalogs.push(Catalog {
                    aliases: Default::default(),
                    endpoints,
                    models: vec![model.clone()],
                    adapters: adapters.into(),
                });
            }
        }
        let state = State { version: self.version, hash_key: 1, pools: vec![pool], ..State::default() };
        let directory = Directory::new(state).expect("the state is valid");
        for router in &mut self.routers {
            router.handle_state(now, &directory);
        }
    }

    /// Whether anything is due before the next upkeep.
    pub fn is_busy(&self) -> bool {
        !self.relayed.is_empty()
            || self.routers.iter().any(|router| router.has_events() || router.has_waiting())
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

    /// `engines` has a reading for each rank of each pod.
    pub fn handle_scrape(&mut self, now: Micros, engines: &[Reading]) {
        let ranks = self.setup.ranks;
        let load = |&pod: &usize| self.load(now, pod, &engines[pod * ranks..][..ranks]);
        let endpoints = self.members.iter().map(load).collect();
        let loads = Loads { version: self.version, pools: vec![PoolLoads { endpoints }] };
        for router in &mut self.routers {
            router.handle_loads(now, &loads);
        }
    }

    fn load(&self, now: Micros, pod: usize, engines: &[Reading]) -> Load {
        let pod = &self.setup.pods[pod];
        let listed = Load { context_tokens: pod.context_tokens.unwrap_or(0) as u32, ..Load::default() };
        if self.setup.gauges == Readings::Absent {
            return listed;
        }
        let shape = self.setup.shape_of(pod);
        let tokens = |blocks: usize| (blocks * shape.block_tokens * self.setup.ranks) as u64;
        let least_usage = if self.setup.gauges == Readings::NeverZero { 0.1 } else { 0.0 };
        let rank = |Reading { gauges, .. }: &Reading| RankLoad {
            waiting: gauges.waiting as u32,
            running: gauges.running as u32,
            kv_usage: (least_usage + (1.0 - least_usage) * gauges.kv_usage) as f32,
        };
        let ranks: Vec<_> = engines.iter().map(rank).collect();
        let lora = (pod.models.len() > 1).then(|| Lora {
            slots: shape.adapter_slots as u32,
            active: engines[0].adapters.clone(),
            base_model: xxh3_64(pod.models[0].as_bytes()),
        });
        Load {
            scrape: Scrape::Fresh.into(),
            reading: (now / MILLISECOND) as u32,
            waiting: ranks.iter().map(|rank| rank.waiting).sum(),
            running: ranks.iter().map(|rank| rank.running).sum(),
            kv_usage: ranks.iter().map(|rank| rank.kv_usage).sum::<f32>() / ranks.len() as f32,
            generated_tokens: engines.iter().map(|engine| engine.gauges.generated_tokens).sum(),
            capacity_tokens: tokens(shape.blocks),
            offload_tokens: if self.setup.tells_host_tier { tokens(shape.host_blocks) } else { 0 },
            block_tokens: shape.block_tokens as u32,
            lora,
            ranks,
            ..listed
        }
    }

    pub fn pick(&mut self, now: Micros, gateway: usize, id: usize, call: &Call, class: Class) -> Decision {
        let Class { priority, tenant } = class;
        let pick = Pick { stream: self.streams(call), priority, tenant, ..call.pick.clone() };
        self.routers[gateway].pick(now, id as u64, pick)
    }

    /// The most of a request's prompt that a gateway believes any pod to have.
    pub fn believed_tokens(&self, now: Micros, gateway: usize, call: &Call) -> usize {
        let explanation = self.routers[gateway].explain(now, &call.pick);
        explanation.pods.iter().map(|pod| pod.cached_tokens as usize).max().unwrap_or(0)
    }

    pub fn poll_decision(&mut self) -> Option<(u64, Decision)> {
        self.routers.iter_mut().find_map(Router::poll_decision)
    }

    /// The number of the engine that a choice leads to.
    pub fn engine_of(&self, choice: &Choice) -> usize {
        let pod = self.members.iter().find(|&&pod| self.address(pod) == choice.endpoints[0]);
        pod.expect("the Router chooses among its pods") * self.setup.ranks + choice.rank.unwrap_or(0) as usize
    }

    /// Tells a gateway of one of a request's tokens, which `engine` has made `elapsed` after it was sent.
    pub fn handle_token(
        &mut self,
        now: Micros,
        gateway: usize,
        engine: usize,
        call: &Call,
        token: Token,
        elapsed: Micros,
    ) {
        let begins = if self.streams(call) { token.index == 0 } else { token.last };
        let [prompt, output, cached] =
            [call.prompt_tokens, call.output_tokens, token.cached_tokens].map(|count| Some(count as u32));
        let cached = cached.filter(|_| self.setup.tells_cached_tokens);
        let progress = Progress {
            attribution: begins.then(|| Attribution {
                served: Some(self.address(engine / self.setup.ranks)),
                accepted: true,
                awaits_token: true,
                ..Attribution::default()
            }),
            first_token: begins.then_some(elapsed),
            is_flowing: self.streams(call) && !begins,
            usage: token.last.then_some(Usage { prompt, output, cached, ..Usage::default() }),
            outcome: token.last.then(|| OutcomeKind::Delivered.into()),
            finished: token.last,
            ..Progress::default()
        };
        self.routers[gateway].handle_progress(now, token.id, &progress);
    }

    /// Tells a gateway that `engine` has answered a request with 400.
    pub fn handle_refusal(&mut self, now: Micros, gateway: usize, engine: usize, id: usize) {
        let served = Some(self.address(engine / self.setup.ranks));
        let progress = Progress {
            attribution: Some(Attribution { served, ..Attribution::default() }),
            outcome: Some(Outcome::of_error(400)),
            ..Progress::finished()
        };
        self.routers[gateway].handle_progress(now, id as u64, &progress);
    }

    fn streams(&self, call: &Call) -> bool {
        self.setup.streams && call.pick.stream
    }

    fn address(&self, pod: usize) -> String {
        format!("10.0.0.{}:80", self.setup.pods[pod].replaces.unwrap_or(pod))
    }
}
