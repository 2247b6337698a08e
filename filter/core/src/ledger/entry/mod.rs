//! One request that has been sent. It is charged to one decode pod at a time, and released exactly once.

mod blame;
mod hang;
mod record;
mod usage;

use podpick_wire::counters::{Count, Counters};
use podpick_wire::recent::RequestRecord;

use self::blame::FailedAttempt;
use super::charge::{Charge, Prefill};
use super::{Origin, Pools};
use crate::Micros;
use crate::event::{Attribution, Live, Move, Pick, Progress, Usage};
use crate::pod::health::{Asker, Proof};
use crate::policy::sessions::Sessions;
use crate::pool::Pool;
use crate::response::outcome::{Outcome, OutcomeKind};

/// How the wait for the present attempt's first token is going.
#[derive(Clone, Copy, PartialEq)]
enum Lateness {
    InTime,
    /// Its pod has been marked for hanging.
    Overdue,
    /// Its gate has been told to move it, too.
    Told,
}

pub struct Entry {
    live: Live,
    /// A request is counted only by the gateway that it came through.
    origin: Origin,
    pool_serial: u64,
    charge: Option<Charge>,
    /// On the prefill pod, until the first token.
    prefill: Option<Charge>,
    /// When the first attempt began.
    opened_at: Micros,
    /// When the present attempt began.
    sent_at: Micros,
    /// How long its first token should take.
    expected_wait: Micros,
    first_token_at: Option<Micros>,
    lateness: Lateness,
    failed: Vec<FailedAttempt>,
    /// Its time to the first token includes earlier attempts, and so says nothing of its pod.
    was_moved: bool,
    /// A pod has answered it with a 2xx status.
    was_accepted: bool,
    /// How its last attempt ended.
    outcome: Option<Outcome>,
    /// Its failures, tokens and times so far.
    record: RequestRecord,
}

impl Entry {
    pub fn open(now: Micros, pool: &mut Pool, sessions: &mut Sessions, live: Live, origin: Origin) -> Self {
        let mut entry = Self {
            first_token_at: live.decoding.then_some(now),
            live,
            origin,
            pool_serial: pool.serial(),
            charge: None,
            prefill: None,
            opened_at: now,
            sent_at: now,
            expected_wait: 0,
            lateness: Lateness::InTime,
            failed: Vec::new(),
            was_moved: false,
            was_accepted: false,
            outcome: None,
            record: RequestRecord::default(),
        };
        entry.charge_pods(now, pool);
        entry.remember_session(pool, sessions);
        if entry.live.decoding {
            entry.end_prefill(now, pool);
        }
        entry
    }

    /// The pool that it was sent to. One that has since been made under the same id knows nothing of it.
    pub fn pool<'a>(&self, pools: &'a mut Pools) -> Option<&'a mut Pool> {
        pools.get_mut(&self.live.pick.pool).filter(|pool| pool.serial() == self.pool_serial)
    }

    pub fn live(&self) -> &Live {
        &self.live
    }

    pub fn handle_tick(&mut self, now: Micros, pool: &mut Pool) {
        // A response that does not stream shows no first token, so we go by when that should have been ready.
        let prefilling = self.prefill.as_ref().or(self.charge.as_ref());
        let is_due = prefilling.is_some_and(|charge| charge.is_prefilling() && charge.first_token_due <= now);
        if is_due && !self.live.pick.stream {
            self.end_prefill(now, pool);
        }
    }

    /// Whether [`Self::handle_tick`] has anything to look at.
    pub fn is_waiting_for_token(&self) -> bool {
        self.first_token_at.is_none()
    }

    pub fn advance(&mut self, now: Micros, pool: &mut Pool, sessions: &mut Sessions, progress: &Progress) {
        for step in &progress.moves {
            self.handle_move(now, pool, step);
        }
        self.note_in_record(progress);
        if let Some(attribution) = &progress.attribution {
            self.attribute(now, pool, attribution, progress.outcome);
            self.remember_session(pool, sessions);
            if attribution.accepted {
                self.remember_response(pool, sessions, self.live.pick.continues);
                sessions.handle_accepted(pool.salt(), self.live.pick.key_for_pods());
            }
        }
        if let Some(elapsed) = progress.first_token {
            self.handle_first_token(now, pool, elapsed, progress);
        }
        self.remember_response(pool, sessions, progress.stored);
        if progress.is_flowing
            && let Some(pod) = self.charge.as_ref().and_then(|charge| charge.pod(pool))
        {
            pod.handle_output(now);
        }
        if let Some(usage) = progress.usage {
            self.handle_usage(now, pool, usage);
        }
        // An outcome that came with the headers has been settled along with the attempts before it.
        let is_settled = progress.attribution.as_ref().is_some_and(|attempts| !attempts.accepted);
        if !is_settled && let Some(outcome) = progress.outcome {
            let is_error = outcome.is_failure() || outcome.kind() == OutcomeKind::Refused;
            if is_error {
                self.count(pool, |counters| counters.add(Count::Errors, 1));
            }
            self.settle_current(now, pool, outcome);
        }
        if progress.finished {
            if self.first_token_at.is_some() && !self.live.pick.is_auxiliary {
                pool.requests.observe_answer();
            }
            if self.is_own() && self.outcome.is_none() && !self.was_accepted {
                pool.lanes.opening.handle_no_host(now);
            }
            self.measure(now, pool);
            self.dispute_failures(pool);
            self.release(now, pool);
        }
    }

    /// The slot of the decode pod that it is charged to.
    fn slot(&self, pool: &mut Pool) -> Option<usize> {
        let charge = self.charge.as_ref()?;
        charge.pod(pool).map(|_| charge.slot)
    }

    /// Begins an attempt on the pods that `live` names.
    fn charge_pods(&mut self, now: Micros, pool: &mut Pool) {
        let (live, is_own) = (&self.live, self.is_own());
        self.prefill = live
            .prefill
            .as_ref()
            .and_then(|address| Charge::open(now, pool, address, live, is_own, Prefill::ThisPod));
        self.charge_decode_pod(now, pool);
    }

    fn charge_decode_pod(&mut self, now: Micros, pool: &mut Pool) {
        let computed_by =
            if self.prefill_slot(pool).is_some() { Prefill::Elsewhere } else { Prefill::ThisPod };
        self.charge = Charge::open(now, pool, &self.live.address, &self.live, self.is_own(), computed_by);
        if let Some(charge) = &mut self.charge {
            charge.start_turn(now, pool, &self.live.pick);
        }
        let due = self.prefill.iter().chain(&self.charge).map(|charge| charge.first_token_due).max();
        self.expected_wait = due.unwrap_or(0).saturating_sub(now);
        self.sent_at = now;
        self.lateness = Lateness::InTime;
    }

    fn handle_move(&mut self, now: Micros, pool: &mut Pool, step: &Move) {
        if let Some(failure) = step.failure {
            self.record.failed.push(self.live.address.clone());
            self.count_response(pool, &self.live.address, failure.status);
            self.settle_current(now, pool, failure);
            self.was_moved = true;
        }
        self.release(now, pool);
        self.live.address.clone_from(&step.to);
        self.live.prefill.clone_from(&step.prefill);
        self.charge_pods(now, pool);
    }

    /// Moves the charge to the pod that served, if one did, and settles the attempts that are over.
    fn attribute(&mut self, now: Micros, pool: &mut Pool, attempts: &Attribution, outcome: Option<Outcome>) {
        let served = attempts.served.as_deref();
        let has_moved =
            |charge: &mut Charge| served.is_none() || charge.pod(pool).map(|pod| pod.address()) != served;
        if let Some(charge) = self.charge.take_if(has_moved) {
            charge.release(now, pool);
        }
        if !attempts.accepted
            && let Some(charge) = self.prefill.take()
        {
            charge.release(now, pool);
        }
        if let (Some(address), None) = (served, &self.charge) {
            self.live.address = address.to_owned();
            self.was_moved = true;
            self.charge_decode_pod(now, pool);
        }
        if let Some(passed_gate) = attempts.passed_gate.filter(|_| self.is_own()) {
            pool.lacks_gate = !passed_gate;
            pool.tally.counters().add(Count::Ungated, pool.lacks_gate.into());
        }
        self.settle_attempts(now, pool, attempts, outcome);
        if let Some(address) = attempts.last() {
            let status =
                if attempts.accepted { Some(200) } else { outcome.and_then(|outcome| outcome.status) };
            self.count_response(pool, address, status);
        }

        self.live.awaits_token = attempts.accepted && attempts.awaits_token;
        let is_served = served.is_some() && !self.live.awaits_token;
        if attempts.accepted && is_served {
            // Its response is not read, so this is all that we shall hear of it.
            self.confirm(now, pool, if self.live.pick.is_auxiliary { Proof::Answer } else { Proof::End });
        }
        let is_error = !attempts.accepted && (served.is_some() || !attempts.failed.is_empty());
        self.was_accepted |= attempts.accepted;
        self.count(pool, |counters| {
            counters.add(Count::Served, is_served.into());
            counters.add(Count::Fallbacks, attempts.fallback.into());
            counters.add(Count::Unexpected, attempts.unexpected.into());
            counters.add(Count::Errors, is_error.into());
        });
    }

    fn handle_first_token(&mut self, now: Micros, pool: &mut Pool, elapsed: Micros, progress: &Progress) {
        let is_served = std::mem::take(&mut self.live.awaits_token);
        self.confirm(now, pool, Proof::Token);
        if !self.was_moved {
            pool.waits.observe(self.live.pick.stream, elapsed);
        }

        // A response that does not stream times the prefill only if it has next to no output, as with embeddings.
        let is_brief = |usage: Usage| usage.output.unwrap_or(usage.estimated_output) <= 1;
        let times_prefill = self.live.pick.stream || progress.usage.is_some_and(is_brief);
        if times_prefill
            && !self.was_moved
            && let Some(charge) = self.prefill.as_ref().or(self.charge.as_ref())
            && let (Some(nominal_seconds), Some(pod)) = (charge.nominal_seconds, charge.pod(pool))
        {
            pod.speed.observe_prefill(now, self.sent_at, nominal_seconds, elapsed);
        }
        if self.is_own()
            && !self.live.pick.is_auxiliary
            && let Some(charge) = &self.charge
            && let Some(rank) = charge.rank(pool)
        {
            rank.handle_start(now, charge.place);
        }

        let with_wait = elapsed.saturating_add(self.live.pick.waited);
        self.count(pool, |counters| {
            counters.add(Count::Served, is_served.into());
            counters.add_first_token(with_wait);
            if self.live.pick.stream {
                counters.add(Count::Streams, 1);
                counters.add(Count::StreamFirstTokenMicros, with_wait);
            }
        });
        self.end_prefill(now, pool);
    }

    /// The pod has run the request as far as `proof`, so it works, and has the prompt cached.
    fn confirm(&mut self, now: Micros, pool: &mut Pool, proof: Proof) {
        let moment = pool.moment(now, Asker::Stranger);
        if self.first_token_at.is_none() {
            self.first_token_at = Some(now);
            self.blame_earlier_attempts(pool);
            // The first token is the end of a prefill pod's part.
            if let Some(pod) = self.prefill_slot(pool).and_then(|slot| pool.pods.get_mut(slot)) {
                pod.handle_success(moment, self.sent_at, &self.live.pick.model, Proof::End);
            }
        }
        let Some(charge) = &mut self.charge else { return };
        charge.confirm_prefix(pool);
        if let Some(pod) = charge.pod(pool) {
            pod.handle_success(moment, self.sent_at, &self.live.pick.model, proof);
        }
    }

    fn end_prefill(&mut self, now: Micros, pool: &mut Pool) {
        if let Some(charge) = &mut self.charge {
            charge.end_prefill(now, pool);
        }
        if let Some(mut charge) = self.prefill.take() {
            charge.confirm_prefix(pool);
            if let Some(pod) = charge.pod(pool) {
                pod.series.counters().add(Count::Prefills, self.is_own().into());
            }
            charge.release(now, pool);
        }
    }

    fn release(&mut self, now: Micros, pool: &mut Pool) {
        for charge in [self.charge.take(), self.prefill.take()].into_iter().flatten() {
            charge.release(now, pool);
        }
    }

    fn is_own(&self) -> bool {
        self.origin == Origin::Local
    }

    /// Adds a generation to its pods' gauges of open requests.
    pub fn add_to_flows(&self, pool: &mut Pool) {
        let pick = &self.live.pick;
        if !self.is_own() || pick.is_auxiliary {
            return;
        }
        let model = pool.tally.label(&pick.model, &pool.catalogs);
        for (charge, is_prefill) in [(&self.charge, false), (&self.prefill, true)] {
            let Some(charge) = charge else { continue };
            let flows = match charge.pod(pool) {
                Some(pod) => &mut pod.flows,
                None => &mut pool.tally.departed,
            };
            let flow = flows.entry(model, pick);
            flow.requests += 1;
            flow.prefills += u32::from(is_prefill);
            if charge.is_prefilling() && (is_prefill || self.prefill.is_none()) {
                flow.uncached_tokens += charge.uncached_tokens();
            }
        }
    }

    /// Counts a pod's response to a generation.
    fn count_response(&self, pool: &mut Pool, address: &str, status: Option<u32>) {
        let class = match status {
            None => return,
            Some(..300) => Count::Responses2xx,
            Some(300..400) => Count::Responses3xx,
            Some(400..500) => Count::Responses4xx,
            Some(500..) => Count::Responses5xx,
        };
        if self.is_own()
            && !self.live.pick.is_auxiliary
            && let Some(pod) = pool.pod_mut(address)
        {
            pod.series.counters().add(class, 1);
        }
    }

    /// Adds to the counters of the pool, the serving pod, the model and the team.
    fn count(&self, pool: &mut Pool, add: impl Fn(&mut Counters)) {
        if !self.is_own() {
            return;
        }
        add(pool.tally.counters());
        if let Some(pod) = self.charge.as_ref().and_then(|charge| charge.pod(pool)) {
            add(pod.series.counters());
        }
        if let Some(series) = pool.tally.of_team(&self.live.pick) {
            add(series.counters());
        }
        let Pick { model, client, .. } = &self.live.pick;
        let series = if self.was_accepted {
            pool.tally.register(model, *client, &pool.catalogs)
        } else {
            pool.tally.models.get(model.as_str())
        };
        if let Some(series) = series {
            add(series.counters());
        }
    }

    /// Makes its rank the one for later requests of its session.
    fn remember_session(&self, pool: &mut Pool, sessions: &mut Sessions) {
        let salt = pool.salt();
        if let (Some(key), Some(charge)) = (self.live.pick.session, &self.charge)
            && let Some(pod) = charge.pod(pool)
        {
            sessions.set(salt, key, pod.identity_of_rank(charge.rank));
        }
    }

    /// Makes its pod the one for later requests about this stored response.
    fn remember_response(&self, pool: &mut Pool, sessions: &mut Sessions, key: Option<u64>) {
        let salt = pool.salt();
        if let Some(key) = key
            && let Some(pod) = self.charge.as_ref().and_then(|charge| charge.pod(pool))
        {
            sessions.set(salt, key, pod.identity());
        }
    }
}
