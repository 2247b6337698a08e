//! What a request leaves for Envoy's access logs, traces and rate limits. It never includes any of the prompt.

use podpick_wire::config::ControlHeader;

use super::{Exchange, Phase};
use crate::event::{Choice, Forecast, Usage};
use crate::host::Stream;
use crate::request::prompt::BYTES_PER_TOKEN;
use crate::{MILLISECOND, Micros};

/// A client chooses the names of its model and tenant, and could fill a log with them.
const LONGEST_NAME: usize = 256;

/// What is kept for annotations, if they are wanted.
#[derive(Default)]
pub(super) struct Notes {
    pub forecast: Forecast,
    pub waited: Micros,
    /// The time from sending the request to its first token.
    pub first_token: Option<Micros>,
    /// `None` until the response has ended.
    pub usage: Option<Usage>,
}

impl Exchange {
    pub(super) fn annotate_choice(&mut self, stream: &mut dyn Stream, choice: &Choice, list: &str) {
        let Some(notes) = &mut self.notes else { return };
        notes.forecast = choice.forecast;
        notes.waited = choice.waited;
        stream.annotate("podpick.list", list);
        stream.annotate("podpick.predicted_cached_tokens", &choice.forecast.cached_tokens.to_string());
        stream.annotate("podpick.wait_ms", &(choice.waited / MILLISECOND).to_string());
        self.annotate_request(stream, choice.reason.name());
    }

    /// `reason` is that of its first choice, or of its refusal.
    pub(super) fn annotate_request(&self, stream: &mut dyn Stream, reason: &str) {
        if self.notes.is_none() {
            return;
        }
        stream.annotate("podpick.reason", reason);
        let tenant = self.head.control(ControlHeader::Fairness).unwrap_or_default();
        for (key, name) in [
            ("podpick.pool", &*self.pick.pool),
            ("podpick.model", &self.pick.model),
            ("podpick.tenant", tenant),
        ] {
            if !name.is_empty() {
                stream.annotate(key, &name.chars().take(LONGEST_NAME).collect::<String>());
            }
        }
    }

    /// Records the tokens so far. The host calls this once the response has ended or broken off, or earlier if it
    /// will then have no chance to. Once it has recorded the final ones, this does nothing.
    pub fn annotate_usage(&mut self, stream: &mut dyn Stream) {
        let Some(notes) = &self.notes else { return };
        let usage = self.reader.as_ref().map(|reader| reader.usage()).or(notes.usage).unwrap_or_default();
        // A prompt that the pod has not been seen to compute costs nothing.
        let guessed_prompt = match (usage.prompt, notes.first_token, notes.forecast.prompt_tokens) {
            (Some(_), ..) | (_, None, _) => 0,
            (.., 0) => self.pick.prompt.bytes / BYTES_PER_TOKEN,
            (.., tokens) => tokens,
        };
        let prompt = usage.prompt.unwrap_or(guessed_prompt);
        let output = usage.output.unwrap_or(usage.estimated_output);
        stream.annotate("podpick.prompt_tokens", &prompt.to_string());
        stream.annotate("podpick.output_tokens", &output.to_string());
        stream.annotate("podpick.total_tokens", &prompt.saturating_add(output).to_string());
        stream.annotate("podpick.estimated", &(guessed_prompt > 0 || usage.estimated_output > 0).to_string());
        if let Some(cached) = usage.cached {
            stream.annotate("podpick.cached_tokens", &cached.to_string());
        }
        if let Some(elapsed) = notes.first_token {
            stream.annotate("podpick.first_token_ms", &((notes.waited + elapsed) / MILLISECOND).to_string());
        }
        if matches!(self.phase, Phase::Idle | Phase::Refused) {
            self.notes = None;
        }
    }
}
