//! Parsers for the times that flags take.

use std::time::Duration;

/// A longer time could overflow a deadline, and means "for ever" anyway.
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 86_400);

/// A number of seconds, or a time with its unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    let duration = match text.parse().map(Duration::try_from_secs_f64) {
        Ok(Ok(seconds)) => seconds,
        _ => humantime::parse_duration(text).map_err(|error| error.to_string())?,
    };
    Ok(duration.min(LONGEST_DURATION))
}

pub fn scrape_interval(text: &str) -> Result<Duration, String> {
    let interval = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let allowed = Duration::from_millis(10)..=Duration::from_secs(3600);
    if allowed.contains(&interval) { Ok(interval) } else { Err("it must be from 10ms to 1h".to_owned()) }
}
