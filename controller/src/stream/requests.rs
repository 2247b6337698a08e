//! The latest requests that gateways have told of.

use std::time::{Duration, Instant, SystemTime};

use podpick_common::text::one_line;
use podpick_wire::recent::{Recent, RequestRecord};

const KEPT: usize = 200;
/// Clients choose the models that they ask for, and must not be able to fill the log.
const LOG_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Requests {
    /// Each with the time at which we heard of its end.
    pub recent: Recent<(SystemTime, RequestRecord), KEPT>,
    last_logged: Option<Instant>,
}

impl Requests {
    pub fn add(&mut self, record: RequestRecord) {
        if record.reason == "model_not_found" && self.last_logged.is_none_or(|at| at.elapsed() >= LOG_PAUSE) {
            self.last_logged = Some(Instant::now());
            let client = if record.team.is_empty() { "a client" } else { &record.team };
            tracing::warn!(
                "{} asked for the model {:?}, which no pool serves to it",
                one_line(client),
                record.model
            );
        }
        self.recent.push(record.went_well(), (SystemTime::now(), record));
    }
}
