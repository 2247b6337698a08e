//! Requests in Mooncake's format: one JSON object on each line.

use anyhow::{Context, anyhow, ensure};
use fastrand::Rng;
use serde::Deserialize;

pub const BLOCK_TOKENS: usize = 512;

#[derive(Clone, Deserialize)]
#[serde(expecting = "an object with timestamp, input_length, output_length and hash_ids")]
pub struct Request {
    /// In milliseconds.
    pub timestamp: f64,
    pub input_length: usize,
    pub output_length: usize,
    /// Of each block, a last partial one too.
    pub hash_ids: Vec<u64>,
}

/// Returns the requests in the order of their times.
pub fn parse(text: &str) -> anyhow::Result<Vec<Request>> {
    let mut requests = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        requests.push(parse_line(line).with_context(|| format!("line {number}"))?);
    }
    ensure!(!requests.is_empty(), "it has no requests");
    requests.sort_by(|a, b| a.timestamp.total_cmp(&b.timestamp));
    Ok(requests)
}

fn parse_line(line: &str) -> anyhow::Result<Request> {
    let request: Request = serde_json::from_str(line)
        .map_err(|error| anyhow!(error.to_string().replace(" at line 1 column", " at column")))?;
    let (tokens, ids) = (request.input_length, request.hash_ids.len());
    ensure!(tokens > 0, "input_length is 0");
    let blocks = tokens.div_ceil(BLOCK_TOKENS);
    ensure!(
        ids == blocks,
        "it has {ids} hash_ids, but {tokens} tokens are {blocks} blocks of {BLOCK_TOKENS}"
    );
    Ok(request)
}

/// The second at which each request arrives, for `rate` in all. Requests that share a timestamp, as all in
/// one of a coarse clock's ticks do, are spread at random until the next.
pub fn arrivals(requests: &[Request], rate: f64, rng: &mut Rng) -> Vec<f64> {
    let stamps: Vec<_> = requests.iter().map(|request| request.timestamp).collect();
    let (first, last) = (stamps[0], stamps[stamps.len() - 1]);
    let scale = stamps.len() as f64 / rate / (last - first).max(1.0);
    let spread = |&stamp: &f64| {
        let (from, to) =
            (stamps.partition_point(|&other| other < stamp), stamps.partition_point(|&other| other <= stamp));
        let gap = if to - from > 1 { stamps.get(to).map_or(0.0, |next| next - stamp) } else { 0.0 };
        (stamp - first + gap * rng.f64()) * scale
    };
    stamps.iter().map(spread).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOOD: &str = r#"{"timestamp": 5, "input_length": 513, "output_length": 1, "hash_ids": [1, 2]}"#;

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (line, cause) in [
            (GOOD.replace("[1, 2]", "[1]"), "line 3: it has 1 hash_ids, but 513 tokens are 2 blocks of 512"),
            (GOOD.replace("513", "0"), "line 3: input_length is 0"),
            (GOOD.replace("timestamp", "time"), "line 3: missing field `timestamp` at column 72"),
        ] {
            let error = parse(&format!("{GOOD}\r\n\r\n{line}")).err().unwrap();
            assert_eq!(format!("{error:#}"), cause);
        }
        assert_eq!(parse(" \n").err().unwrap().to_string(), "it has no requests");
    }
}
