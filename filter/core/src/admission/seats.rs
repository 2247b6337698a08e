//! Session admission: which ranks have room in their cache for a session, and which sessions must give theirs up.
//!
//! A session that is live on a rank has a seat there.

use podpick_wire::report::SessionLevels;
use rustc_hash::FxHashMap;

use crate::event::Pick;
use crate::pod::model_engine::OFFLOAD_COST;
use crate::pod::{Pod, Rank};
use crate::pool::{Pool, View};
use crate::shared::Footprint;
use crate::{MILLISECOND, Micros};

/// A new session must fit within this share of a cache. The rest is for the live ones to grow into.
const ADMITTING_SHARE: f64 = 0.85;
/// Sessions are displaced once they need more than this share.
const DISPLACING_SHARE: f64 = 0.95;
/// A prompt of fewer tokens than this is short: it never waits for a seat, and takes none.
const SHORT_TOKENS: f64 = 1024.0;
/// So is one that takes less than this share of a rank's cache.
const SHORT_SHARE: f64 = 0.01;

/// What one request needs of a rank's cache.
pub struct SeatRequest {
    /// The identity of the rank on which its session is live.
    own_rank: Option<u64>,
    footprint: Footprint,
    /// By rank: what sessions of a lower priority hold.
    yielding: FxHashMap<u64, u64>,
}

impl SeatRequest {
    /// `None` if the request needs no seat.
    pub fn of(View { pool, settings, .. }: View, pick: &Pick) -> Option<Self> {
        settings
            .session_admission()
            .filter(|_| pool.residents.are_worth_room() && is_session_turn(pool, pick))?;
        Some(Self {
            own_rank: pool.residents.rank_of(pick),
            footprint: Footprint::of(&pick.prompt),
            yielding: pool.residents.bytes_below(pick.priority),
        })
    }

    pub fn fits(&self, pool: &Pool, pod: &Pod, rank: &Rank) -> bool {
        let rank = pod.identity_of_rank(rank.number());
        let yielding = self.yielding.get(&rank).copied().unwrap_or(0);
        let taken = pool.residents.needed_bytes(rank).saturating_sub(yielding);
        let needed = taken + pool.residents.added_bytes(rank, &self.footprint);
        self.own_rank == Some(rank)
            || taken == 0
            || needed as f64 <= session_bytes(pool, pod) * ADMITTING_SHARE
    }
}

/// Whether the request is long enough to count as a turn of a session.
pub fn is_session_turn(pool: &Pool, pick: &Pick) -> bool {
    let tokens = pool.calibration.tokens(pick.prompt.bytes);
    let rank = pool.ranks().next();
    // A pod will turn such a prompt down at once, and no wait would change that.
    let fits_nowhere = || {
        pool.pods.iter().all(|(_, pod)| {
            let largest_rank = pod.ranks().iter().map(|rank| rank.capacity_tokens).max().unwrap_or(0);
            tokens > largest_rank.min(pod.server.context_tokens.into()) as f64
        })
    };
    let is_long = |rank: &Rank| tokens >= SHORT_TOKENS.max(rank.capacity_tokens as f64 * SHORT_SHARE);
    !pick.prompt.hashes.is_empty() && pick.batch <= 1 && rank.is_some_and(is_long) && !fits_nowhere()
}

/// Whether the request needs over half of any cache that could take it. A pod would all but have to drain for it.
pub fn is_outsize(view: View, pick: &Pick) -> bool {
    view.decoders().all(|pod| f64::from(pick.prompt.bytes) > session_bytes(view.pool, pod) / 2.0)
}

/// Forgets the sessions that have ended, and displaces those that no longer fit.
pub fn refresh(pool: &mut Pool, now: Micros) {
    let admission = pool.lanes.iter().find_map(|(_, lane)| lane.settings.session_admission());
    let longest_wait = admission.map_or(0, |times| times.max_wait_ms * MILLISECOND);
    if admission.is_some() {
        for request in pool.lanes.queued() {
            pool.residents.keep_seat(now, &request.pick);
        }
    }
    pool.residents.forget_idle(now, admission.unwrap_or_default().idle_ms * MILLISECOND, longest_wait);
    if admission.is_none() || !pool.residents.are_worth_room() {
        return;
    }
    for (_, pod) in &pool.pods {
        let most = (session_bytes(pool, pod) * DISPLACING_SHARE) as u64;
        for rank in pod.ranks() {
            pool.residents.displace_over(pod.identity_of_rank(rank.number()), most);
        }
    }
}

pub fn levels(view: View) -> SessionLevels {
    let pool = view.pool;
    let usable = view.pods().filter(|pod| view.role(pod).decode && pod.absence(view.now).is_none());
    let capacity: f64 = usable.map(|pod| session_bytes(pool, pod) * pod.ranks().len() as f64).sum();
    let needed = pool.residents.total_needed_bytes() as f64;
    let (live, displaced) = pool.residents.counts();
    let newcomers = || pool.lanes.iter().map(|(_, lane)| &lane.newcomers);
    let is_off = view.settings.session_admission().is_none();
    SessionLevels {
        live,
        waiting: newcomers().map(|queue| queue.len() as u32).sum(),
        displaced,
        live_tokens: (needed * pool.calibration.tokens(1)).round() as u64,
        waiting_tokens: newcomers().map(|queue| queue.tokens()).sum(),
        capacity_tokens: (capacity * pool.calibration.tokens(1)).round() as u64,
        thrashing: is_off && capacity > 0.0 && needed > capacity && pool.residents.have_returned(),
    }
}

/// The bytes of prompt that each of a pod's ranks can keep for sessions.
fn session_bytes(pool: &Pool, pod: &Pod) -> f64 {
    let capacity = pool.capacity(pod);
    let offloaded = capacity.total_bytes - capacity.gpu_bytes;
    capacity.gpu_bytes as f64 + offloaded as f64 * (1.0 - OFFLOAD_COST)
}
