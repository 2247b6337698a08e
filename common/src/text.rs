//! Text from outside, made safe to show.

/// Keeps text from files, pods and gateways from starting a log line or steering a terminal.
pub fn one_line(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
