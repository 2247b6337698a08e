//! What a request leaves for Envoy's access logs, traces and rate limits. It never includes any of the prompt.

use podpick_wire::config::ControlHeader;
use podpick_wire::recent::RequestRecord;

use super::attempt::Attempt;
use super::intake::Intake;
use crate::event::{Choice, Forecast};
use crate::host::Stream;
use crate::refusal::Refusal;
use crate::request::prompt::BYTES_PER_TOKEN;
use crate::{MILLISECOND, Micros};

/// A client chooses the names of its model and tenant, and could fill a log with them.
const LONGEST_NAME: usize = 256;

/// What is kept for annotations, if they are wanted.
#[derive(Default)]
pub(super) struct Notes {
    forecast: Forecast,
    waited: Micros,
}

impl Notes {
    pub fn annotate_choice(&mut self, stream: &mut dyn Stream, choice: &Choice) {
        self.forecast = choice.forecast;
        self.waited = choice.waited;
        stream.annotate("podpick.list", &choice.endpoints.join(","));
        stream.annotate("podpick.predicted_cached_tokens", &choice.forecast.cached_tokens.to_string());
        stream.annotate("podpick.wait_ms", &(choice.waited / MILLISECOND).to_string());
    }

    pub fn annotate_usage(&self, stream: &mut dyn Stream, intake: &Intake, attempt: &Attempt) {
        let usage = attempt.usage();
        // A prompt that the pod has not been seen to compute costs nothing.
        let guessed_prompt = match (usage.prompt, attempt.first_token, self.forecast.prompt_tokens) {
            (Some(_), ..) | (_, None, _) => 0,
            (.., 0) => intake.pick.prompt.bytes / BYTES_PER_TOKEN,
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
        if let Some(elapsed) = attempt.first_token {
            stream.annotate("podpick.first_token_ms", &((self.waited + elapsed) / MILLISECOND).to_string());
        }
    }
}

/// `reason` is that of its first choice, or of its refusal.
pub(super) fn annotate_request(stream: &mut dyn Stream, intake: &Intake, reason: &str) {
    stream.annotate("podpick.reason", reason);
    let tenant = intake.head.control(ControlHeader::Fairness).unwrap_or_default();
    for (key, name) in [
        ("podpick.pool", &*intake.pick.pool),
        ("podpick.fell_back_from", intake.left_pools.first().map_or("", String::as_str)),
        ("podpick.model", &intake.pick.model),
        ("podpick.tenant", tenant),
    ] {
        if !name.is_empty() {
            stream.annotate(key, &shortened(name));
        }
    }
}

pub(super) fn record_of_refusal(intake: &Intake, refusal: &Refusal) -> RequestRecord {
    RequestRecord {
        pool: intake.pick.pool.clone(),
        model: shortened(&intake.pick.model),
        team: shortened(intake.head.control(ControlHeader::Fairness).unwrap_or_default()),
        reason: refusal.code().to_owned(),
        problem: "podpick refused it".to_owned(),
        ..RequestRecord::default()
    }
}

fn shortened(name: &str) -> String {
    name.chars().take(LONGEST_NAME).collect()
}
