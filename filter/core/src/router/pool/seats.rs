//! Session admission: which ranks have room in their cache for a session, and which sessions must give theirs up.
//!
//! A session that is live on a rank has a seat there.

use podpick_wire::report::SessionLevels;
use rustc_hash::FxHashMap;

use super::Pool;
use crate::event::Pick;
use crate::router::pod::{Pod, Rank};
use crate::router::residents::Footprint;
use crate::router::speed::OFFLOAD_COST;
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
pub(in crate::router) struct SeatRequest {
    /// The identity of the rank on which its session is live.
    own_rank: Option<u64>,
    footprint: Footprint,
    /// By rank: what sessions of a lower priority hold.
    yielding: FxHashMap<u64, u64>,
}

impl Pool {
    /// Whether the request is long enough to count as a turn of a session.
    pub fn is_session_turn(&self, pick: &Pick) -> bool {
        let tokens = self.tokens(pick.prompt.bytes);
        let rank = self.pods.iter().flat_map(|(_, pod)| pod.ranks()).next();
        let is_long = |rank: &Rank| tokens >= SHORT_TOKENS.max(rank.capacity_tokens() as f64 * SHORT_SHARE);
        !pick.prompt.hashes.is_empty() && pick.batch <= 1 && rank.is_some_and(is_long)
    }

    /// `None` if the request needs no seat.
    pub fn seat_request(&self, pick: &Pick) -> Option<SeatRequest> {
        self.settings.session_admission().filter(|_| self.is_session_turn(pick))?;
        Some(SeatRequest {
            own_rank: self.residents.rank_of(pick),
            footprint: Footprint::of(&pick.prompt),
            yielding: self.residents.bytes_below(pick.priority),
        })
    }

    pub fn has_seat(&self, pod: &Pod, rank: &Rank, request: &SeatRequest) -> bool {
        let rank = pod.identity_of_rank(rank.number());
        let yielding = request.yielding.get(&rank).copied().unwrap_or(0);
        let taken = self.residents.needed_bytes(rank).saturating_sub(yielding);
        let needed = taken + self.residents.added_bytes(rank, &request.footprint);
        request.own_rank == Some(rank)
            || taken == 0
            || needed as f64 <= self.session_bytes(pod) * ADMITTING_SHARE
    }

    pub(super) fn refresh_sessions(&mut self, now: Micros) {
        let lanes = self.lane_settings().chain([&self.settings]);
        let admission = lanes.filter_map(|settings| settings.session_admission()).next();
        let times = admission.unwrap_or_default();
        self.residents.forget_idle(now, times.idle_ms * MILLISECOND, times.max_wait_ms * MILLISECOND);
        if admission.is_none() {
            return;
        }
        for (_, pod) in &self.pods {
            let most = (self.session_bytes(pod) * DISPLACING_SHARE) as u64;
            for rank in pod.ranks() {
                self.residents.displace_over(pod.identity_of_rank(rank.number()), most);
            }
        }
    }

    pub(super) fn session_levels(&self, now: Micros) -> SessionLevels {
        let pods = self.pods.iter().map(|(_, pod)| pod);
        let usable = pods.filter(|pod| pod.role().decode && pod.absence(now).is_none());
        let capacity: f64 = usable.map(|pod| self.session_bytes(pod) * pod.ranks().len() as f64).sum();
        let needed = self.residents.total_needed_bytes() as f64;
        let (live, displaced) = self.residents.counts();
        let (waiting, waiting_tokens) = self.waiting_sessions();
        let is_off = self.settings.session_admission().is_none();
        SessionLevels {
            live,
            waiting,
            displaced,
            live_tokens: (needed * self.tokens(1)).round() as u64,
            waiting_tokens,
            capacity_tokens: (capacity * self.tokens(1)).round() as u64,
            thrashing: is_off && capacity > 0.0 && needed > capacity && self.residents.have_returned(),
        }
    }

    /// The bytes of prompt that each of a pod's ranks can keep for sessions.
    fn session_bytes(&self, pod: &Pod) -> f64 {
        let capacity = self.capacity(pod);
        let offloaded = capacity.total_bytes - capacity.gpu_bytes;
        capacity.gpu_bytes as f64 + offloaded as f64 * (1.0 - OFFLOAD_COST)
    }
}
