//! Picks the few series we need out of a Prometheus text page, as it arrives and wherever it is cut.

use memchr::memchr;
use rustc_hash::FxHashSet;

/// Longer lines are passed over. vLLM's `cache_config_info` is about 1 KB.
const MAX_LINE_BYTES: usize = 64 << 10;
/// A page with more of the wanted series than this keeps its last ones.
const MAX_SAMPLES: usize = 2048;

#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub name: String,
    pub labels: Vec<(String, String)>,
    pub value: f64,
}

impl Sample {
    pub fn label(&self, name: &str) -> Option<&str> {
        self.labels.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }
}

/// The metric names to keep. Each line of a page is looked up here, so the hash is a fast one.
pub type Names = FxHashSet<Vec<u8>>;

#[derive(Default)]
pub struct Page {
    pub samples: Vec<Sample>,
    /// The start of a line whose end has not arrived.
    partial: Vec<u8>,
}

impl Page {
    pub fn feed(&mut self, mut bytes: &[u8], names: &Names) {
        while let Some(end) = memchr(b'\n', bytes) {
            if self.partial.is_empty() {
                self.take_line(&bytes[..end], names);
            } else {
                self.extend_partial(&bytes[..end]);
                let line = std::mem::take(&mut self.partial);
                self.take_line(&line, names);
            }
            bytes = &bytes[end + 1..];
        }
        self.extend_partial(bytes);
    }

    /// The part of the page whose series have this label.
    pub fn with_label(&self, name: &str, value: &str) -> Self {
        let samples = self.samples.iter().filter(|sample| sample.label(name) == Some(value));
        Self { samples: samples.cloned().collect(), partial: Vec::new() }
    }

    fn extend_partial(&mut self, bytes: &[u8]) {
        let room = (MAX_LINE_BYTES + 1).saturating_sub(self.partial.len());
        self.partial.extend_from_slice(&bytes[..bytes.len().min(room)]);
    }

    fn take_line(&mut self, line: &[u8], names: &Names) {
        let line = line.trim_ascii_start();
        let Some(end) = memchr::memchr3(b'{', b' ', b'\t', line).filter(|&end| names.contains(&line[..end]))
        else {
            return;
        };
        let text = String::from_utf8_lossy(line);
        if line.len() <= MAX_LINE_BYTES
            && let Some(sample) = parse_sample(&text[..end], &text[end..])
        {
            if self.samples.len() == MAX_SAMPLES {
                // Only LoRA series pile up like this, and the newest of them is the one that counts.
                let crowd = self.samples.iter().position(|kept| kept.name == sample.name);
                self.samples.remove(crowd.unwrap_or(MAX_SAMPLES - 1));
            }
            self.samples.push(sample);
        }
    }
}

fn parse_sample(name: &str, rest: &str) -> Option<Sample> {
    let (labels, rest) = match rest.trim_start().strip_prefix('{') {
        Some(rest) => parse_labels(rest)?,
        None => (Vec::new(), rest),
    };
    let value = rest.split_ascii_whitespace().next()?.parse().ok()?;
    Some(Sample { name: name.to_owned(), labels, value })
}

/// Reads from after `{` to after `}`. Quotes are optional, as they are in a metric's specification.
pub fn parse_labels(mut rest: &str) -> Option<(Vec<(String, String)>, &str)> {
    let mut labels = Vec::new();
    loop {
        rest = rest.trim_start_matches([' ', '\t', ',']);
        if let Some(after) = rest.strip_prefix('}') {
            return Some((labels, after));
        }
        let (name, after) = rest.split_once('=')?;
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => parse_quoted(quoted)?,
            None => after.find([',', '}']).map(|end| (after[..end].trim().to_owned(), &after[end..]))?,
        };
        labels.push((name.trim().to_owned(), value));
    }
}

fn parse_quoted(mut rest: &str) -> Option<(String, &str)> {
    let mut value = String::new();
    loop {
        let stop = memchr::memchr2(b'"', b'\\', rest.as_bytes())?;
        value.push_str(&rest[..stop]);
        let mut after = rest[stop + 1..].chars();
        if rest.as_bytes()[stop] == b'"' {
            return Some((value, after.as_str()));
        }
        value.push(after.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?);
        rest = after.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGE: &str = "# HELP a:b the a:b gauge\na:b{x=\"1\",y=\"q\\\"} é\\\\\",} 2.5e0 1700000000\r\n\
        a:b_by_reason{x=\"1\"} 9\n  a:b 3\na:b{x=\"open 4\na:b NaN-ish\na:b{} 5";

    fn samples(chunks: &[&[u8]]) -> Vec<Sample> {
        let (mut page, mut names) = (Page::default(), Names::default());
        names.insert(b"a:b".to_vec());
        chunks.iter().chain([&&b"\n"[..]]).for_each(|chunk| page.feed(chunk, &names));
        page.samples
    }

    #[test]
    fn whole_names_match_and_broken_lines_are_passed_over_wherever_the_page_is_cut() {
        let whole = samples(&[PAGE.as_bytes()]);
        assert_eq!(whole.iter().map(|sample| sample.value).collect::<Vec<_>>(), [2.5, 3.0, 5.0]);
        assert_eq!(whole[0].label("y"), Some("q\"} é\\"));
        for cut in 0..PAGE.len() {
            let (head, tail) = PAGE.as_bytes().split_at(cut);
            assert_eq!(samples(&[head, tail]), whole, "cut at {cut}");
        }
    }

    #[test]
    fn endless_lines_and_series_take_bounded_memory() {
        let long = format!("a:b{{x=\"{}\"}} 1\na:b 2", "x".repeat(3 * MAX_LINE_BYTES));
        assert_eq!(samples(&long.as_bytes().chunks(1000).collect::<Vec<_>>()).len(), 1);
        assert_eq!(samples(&["a:b 1\n".repeat(3 * MAX_SAMPLES).as_bytes()]).len(), MAX_SAMPLES);
    }
}
