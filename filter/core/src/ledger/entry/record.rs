//! What is left of a request once it has ended: its tokens for its key's limit, its measures, and its line in the list of
//! recent ones.

use podpick_wire::counters::Measure;
use podpick_wire::recent::RequestRecord;

use super::Entry;
use crate::Micros;
use crate::event::Progress;
use crate::pool::Pool;
use crate::response::outcome::OutcomeKind;

impl Entry {
    pub(super) fn note_in_record(&mut self, progress: &Progress) {
        let record = &mut self.record;
        if let Some(attempts) = &progress.attribution {
            record.failed.extend(attempts.failed.iter().cloned());
        }
        if let Some(elapsed) = progress.first_token.filter(|_| self.live.pick.stream) {
            record.first_token_micros = Some(elapsed.saturating_add(self.live.pick.waited));
        }
        self.outcome = progress.outcome.or(self.outcome);
    }

    /// Adds a generation that has come to its end to the histograms of its class.
    pub(super) fn measure(&self, now: Micros, pool: &mut Pool) {
        let (pick, record) = (&self.live.pick, &self.record);
        let is_delivered = self.outcome.is_some_and(|outcome| outcome.kind() == OutcomeKind::Delivered);
        if !self.is_own() || pick.is_auxiliary || !is_delivered {
            return;
        }
        let Some(counters) = pool.tally.of_class(pick, &pool.catalogs) else { return };
        let duration = now.saturating_sub(self.opened_at).saturating_add(pick.waited);
        let output = record.output_tokens.unwrap_or(0);
        let streaming = self.first_token_at.filter(|_| pick.stream).map(|at| now.saturating_sub(at));
        for (measure, value) in [
            (Measure::Duration, Some(duration)),
            (Measure::PromptTokens, record.prompt_tokens),
            (Measure::OutputTokens, record.output_tokens),
            (Measure::CachedTokens, record.cached_tokens),
            (Measure::DurationPerToken, duration.checked_div(output)),
            (Measure::TimePerToken, streaming.and_then(|time| time.checked_div(output.saturating_sub(1)))),
        ] {
            if let Some(value) = value {
                counters.observe(measure, value);
            }
        }
    }

    /// A client that leaves before any answer has still had its prompt computed.
    pub fn tokens_used(&self, estimated_prompt: u64) -> u64 {
        let has_left = self.outcome.is_some_and(|outcome| outcome.kind() == OutcomeKind::ClientLeft);
        let counted = self.record.prompt_tokens.filter(|&tokens| tokens > 0);
        let prompt = counted.unwrap_or(if has_left { estimated_prompt } else { 0 });
        prompt.saturating_add(self.record.output_tokens.unwrap_or(0))
    }

    /// `None` for a request of which nothing was heard, and for health checks and the like.
    pub fn into_record(self) -> Option<RequestRecord> {
        let reason = self.live.reason().as_str_name().to_owned();
        let pick = self.live.pick;
        if (self.outcome.is_none() && !self.was_accepted) || (pick.is_auxiliary && pick.model.is_empty()) {
            return None;
        }
        let problem = match self.outcome.map(|outcome| (outcome.kind(), outcome)) {
            None | Some((OutcomeKind::Delivered, _)) => String::new(),
            Some((OutcomeKind::ClientLeft, _)) => "the client left".to_owned(),
            Some((OutcomeKind::Inconclusive, _)) => "it ended without an answer".to_owned(),
            Some((_, outcome)) => format!("the server {outcome}"),
        };
        Some(RequestRecord {
            pool: pick.pool,
            model: pick.model,
            team: pick.tenant_name,
            endpoint: self.live.address,
            reason,
            problem,
            ..self.record
        })
    }
}
