//! The headers that tell Envoy's router when to go on down the list, and how far.

use podpick_wire::config::PluginConfig;
use podpick_wire::names::RETRY_HEADER;

use super::intake::Intake;
use crate::event::Choice;
use crate::host::{GateSupport, Stream};
use crate::{MILLISECOND, Micros, SECOND};

/// Envoy opens a hedge once a request has waited longer than most do, within these bounds.
const EARLIEST_HEDGE_FOR_A_STREAM: Micros = 5 * SECOND;
const EARLIEST_HEDGE: Micros = 10 * SECOND;
const LATEST_HEDGE: Micros = 60 * SECOND;

/// `gate` is `None` unless one is known to keep the request from reaching more than two pods.
pub fn set_headers(
    config: &PluginConfig,
    intake: &Intake,
    stream: &mut dyn Stream,
    choice: &Choice,
    gate: Option<GateSupport>,
) {
    // Our own routes have the usual conditions already, and enough retries for any list.
    let is_our_route = config.is_for_our_routes();
    let retries = choice.endpoints.len() - 1 + choice.spare_attempts as usize;
    let conditions = match (is_our_route, gate) {
        (true, Some(_)) => Some("reset".to_owned()),
        (true, None) => choice.is_search.then(|| "retriable-status-codes".to_owned()),
        (false, Some(_)) => Some(format!("{},reset,retriable-headers", config.retry_on)),
        (false, None) => Some(config.retry_on.clone()),
    };
    if conditions.is_some() {
        stream.set_request_header("x-envoy-retry-on", conditions.as_deref());
    }
    if gate.is_some() && !is_our_route {
        stream.set_request_header("x-envoy-retriable-header-names", Some(RETRY_HEADER));
    }
    let statuses = match choice.is_search {
        // The pods of another pool may have another key.
        true if intake.pick.pool.is_empty() => Some("401,403,404,503"),
        true => Some("404,503"),
        false => (!is_our_route).then_some("503"),
    };
    if statuses.is_some() {
        stream.set_request_header("x-envoy-retriable-status-codes", statuses);
    }
    // Past the end of the list, Envoy retries on any pod of the cluster.
    if choice.is_restricted || choice.spare_attempts > 0 || choice.is_search || !is_our_route {
        stream.set_request_header("x-envoy-max-retries", Some(&retries.to_string()));
    }
    let has_whole_body = !intake.pick.is_uploading && intake.upload.received > 0;
    if gate == Some(GateSupport::ByHedge) && retries > 0 && has_whole_body {
        let earliest = if intake.pick.stream { EARLIEST_HEDGE_FOR_A_STREAM } else { EARLIEST_HEDGE };
        let after_ms = choice.long_wait.clamp(earliest, LATEST_HEDGE) / MILLISECOND;
        stream.set_request_header("x-envoy-hedge-on-per-try-timeout", Some("true"));
        stream.set_request_header("x-envoy-upstream-rq-per-try-timeout-ms", Some(&after_ms.to_string()));
    }
}
