//! What one request adds to one rank of a pod: its load, and its blocks in the prefix index.

use std::cmp::Reverse;

use xxhash_rust::xxh3::xxh3_64;

use crate::admission::residents::SessionId;
use crate::admission::seats::is_session_turn;
use crate::cache::{Hit, Pins};
use crate::event::{Live, Pick};
use crate::pod::health::Asker;
use crate::pod::loaded::LOAD_MODEL_SECONDS;
use crate::pod::{Place, Pod, Rank, Work, model_engine};
use crate::policy::estimate::{Cached, Estimate};
use crate::pool::Pool;
use crate::{Micros, SECOND};

/// Who computes the prompt.
#[derive(Clone, Copy, PartialEq)]
pub enum Prefill {
    ThisPod,
    /// A prefill pod does, and this one gets the KV from it.
    Elsewhere,
}

pub struct Charge {
    pub slot: usize,
    serial: u64,
    /// The number of the rank.
    pub rank: u32,
    work: Work,
    /// What the index expected the pod to have of the prompt.
    pub hit: Hit,
    pub cached_tokens: u64,
    /// `None` once the prefill is over.
    prefill: Option<Micros>,
    pub first_token_due: Micros,
    /// The wait for its first token on the model engine. `None` if its timing would say nothing of the pod's speed.
    pub nominal_seconds: Option<f64>,
    pub place: Place,
    pins: Pins,
    /// The output that the request leaves in the cache, once that is known.
    pub output_tokens: u32,
    /// The session that it is a turn of.
    session: Option<SessionId>,
    is_computed: bool,
    loads_model: bool,
}

impl Charge {
    /// Charges the pod at `address`. Returns `None` if the pool has no such pod.
    pub fn open(
        now: Micros,
        pool: &mut Pool,
        address: &str,
        live: &Live,
        is_own: bool,
        prefill: Prefill,
    ) -> Option<Self> {
        let (slot, pick) = (pool.slot(address)?, &live.pick);
        let pod = pool.pods.get(slot)?;
        let rank = rank_for(pool, pod, live)?.number();
        let cache = pod.rank(rank)?.cache();
        let (pins, hit) = pool.index.pin(cache, &pick.prompt);
        let cached = Cached { bytes: hit.bytes, offloaded_bytes: hit.offloaded_bytes };
        let Estimate { tokens, uncached, nominal_prefill, .. } =
            Estimate::new(now, pool, pod, pod.rank(rank)?, pick, cached);
        let computes = prefill == Prefill::ThisPod;
        let nominal = if computes { nominal_prefill } else { 0.0 };
        let seconds = nominal * pod.speed.slowdown();
        let place = pod.rank(rank)?.next_place(now);
        let nominal_wait = nominal + crate::seconds(place.prefills_ahead) / pod.speed.slowdown();
        let is_known_work =
            computes && !pick.prompt.hashes.is_empty() && hit.evicted_bytes == 0 && place.had_room;
        pool.requests.observe(tokens, uncached, nominal);
        let turn = pool.count_dispatch(now, is_own);

        let moment = pool.moment(now, Asker::Request(pick));
        let work = Work {
            tokens: tokens as u64,
            sequences: pick.sequences(),
            is_own,
            streams: pick.stream,
            is_auxiliary: pick.is_auxiliary,
        };
        let pod = pool.pods.get_mut(slot)?;
        let loaded = &mut pod.server.loaded;
        let loads_model = loaded.is_on_demand()
            && !pick.is_auxiliary
            && loaded.handle_request(xxh3_64(pick.model.as_bytes()));
        let loading = if loads_model { LOAD_MODEL_SECONDS } else { 0.0 };
        let prefill = ((loading + seconds) * SECOND as f64) as Micros;
        pod.handle_dispatch(moment);
        // If all gateways went by the same turns, they would all send a burst to the same pods.
        if is_own {
            pod.take_turn(pick, turn);
        }
        Some(Self {
            slot,
            serial: pod.serial(),
            rank,
            work,
            hit,
            cached_tokens: (tokens - uncached) as u64,
            prefill: Some(prefill),
            first_token_due: pod.rank_mut(rank)?.admit(now, work, prefill, turn),
            nominal_seconds: (is_known_work && !loads_model).then_some(nominal_wait),
            place,
            pins,
            output_tokens: 0,
            session: None,
            is_computed: false,
            loads_model,
        })
    }

    /// Makes its rank the home of the request's session. That is for the pod that decodes.
    pub fn start_turn(&mut self, now: Micros, pool: &mut Pool, pick: &Pick) {
        if is_session_turn(pool, pick)
            && let Some(rank) = self.pod(pool).map(|pod| pod.identity_of_rank(self.rank))
        {
            self.session = pool.residents.start_turn(now, rank, pick);
            let own_bytes = self.session.map_or(0, |session| pool.residents.own_bytes(session));
            let tokens = self.work.tokens as f64;
            let own_tokens = pool.calibration.tokens(own_bytes).min(tokens);
            pool.residents.demand.add_turn(model_engine::nominal_seconds(tokens, own_tokens, 1));
        }
    }

    /// The pod that it was made to, unless that has left the pool since.
    pub fn pod<'a>(&self, pool: &'a mut Pool) -> Option<&'a mut Pod> {
        pool.pods.get_mut(self.slot).filter(|pod| pod.serial() == self.serial)
    }

    pub fn rank<'a>(&self, pool: &'a mut Pool) -> Option<&'a mut Rank> {
        self.pod(pool)?.rank_mut(self.rank)
    }

    pub fn uncached_tokens(&self) -> u64 {
        self.work.tokens.saturating_sub(self.cached_tokens)
    }

    pub fn is_prefilling(&self) -> bool {
        self.prefill.is_some()
    }

    /// The pod has computed the prompt, and so has it cached.
    pub fn confirm_prefix(&mut self, pool: &mut Pool) {
        self.is_computed = true;
        if let Some(session) = self.session {
            pool.residents.handle_first_token(session);
        }
        if let Some(pod) = pool.pods.get(self.slot).filter(|pod| pod.server.keeps_prefixes) {
            pool.index.confirm(&self.pins, pool.capacity(pod));
        }
    }

    pub fn end_prefill(&mut self, now: Micros, pool: &mut Pool) {
        if let (Some(prefill), Some(rank)) = (self.prefill.take(), self.rank(pool)) {
            rank.end_prefill(now, self.work, prefill);
        }
    }

    pub fn release(mut self, now: Micros, pool: &mut Pool) {
        self.end_prefill(now, pool);
        if let Some(rank) = self.rank(pool) {
            rank.dismiss(self.work);
        }
        if let Some(pod) = self.pod(pool).filter(|_| self.loads_model && !self.is_computed) {
            pod.server.loaded.handle_failure();
        }
        let output_bytes =
            u32::try_from(pool.calibration.bytes(self.output_tokens.into())).unwrap_or(u32::MAX);
        pool.index.unpin(now, self.pins, output_bytes);
        if let Some(session) = self.session {
            pool.residents.end_turn(now, session, self.is_computed.then_some(output_bytes.into()));
        }
    }
}

/// The rank that a request names. If it names none the engine chooses, and we can only guess.
fn rank_for<'a>(pool: &Pool, pod: &'a Pod, live: &Live) -> Option<&'a Rank> {
    if let [only] = pod.ranks() {
        return Some(only);
    }
    live.rank.or(live.pick.rank).and_then(|number| pod.rank(number)).or_else(|| {
        let matches = pool.index.find(&live.pick.prompt);
        pod.ranks().iter().min_by_key(|rank| (Reverse(matches.cached_bytes(rank.cache())), rank.requests()))
    })
}
