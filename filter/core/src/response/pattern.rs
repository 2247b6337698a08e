//! Recognises an event that differs from an earlier one only in its text.
//!
//! Nearly all events of a stream are like that, and comparing one is much cheaper than reading its JSON.

use std::ops::Range;

/// Longer events carry more than a token, and are unlikely to repeat. This also bounds a stream's memory.
const LONGEST_EVENT: usize = 1024;

/// An event with its text cut out.
#[derive(Default)]
pub(super) struct Pattern {
    /// Empty until an event has been learned.
    bytes: Vec<u8>,
    text_start: usize,
}

pub(super) struct Match {
    pub event_bytes: usize,
    pub text_bytes: usize,
}

impl Pattern {
    /// `text` is the place in `event` of the inside of a JSON string.
    pub fn learn(&mut self, event: &[u8], text: Range<usize>) {
        if event.len() <= LONGEST_EVENT
            && event.get(text.start..).and_then(string_length) == Some(text.len())
            && let (Some(before), Some(after)) = (event.get(..text.start), event.get(text.end..))
        {
            self.bytes.clear();
            self.bytes.extend_from_slice(before);
            self.bytes.extend_from_slice(after);
            self.text_start = text.start;
        }
    }

    /// Whether `bytes` start with a whole event of this pattern.
    pub fn find(&self, bytes: &[u8]) -> Option<Match> {
        let (before @ [_, ..], after) = self.bytes.split_at_checked(self.text_start)? else { return None };
        let rest = bytes.strip_prefix(before)?;
        let text_bytes = string_length(rest)?;
        let event_bytes = self.bytes.len() + text_bytes;
        rest.get(text_bytes..)?.starts_with(after).then_some(Match { event_bytes, text_bytes })
    }
}

/// The length of a JSON string up to its closing quote, if that is on the same line.
fn string_length(bytes: &[u8]) -> Option<usize> {
    let mut is_escaped = false;
    for (at, &byte) in bytes.iter().enumerate() {
        match byte {
            b'\n' | b'\r' => return None,
            b'"' if !is_escaped => return Some(at),
            _ => is_escaped = byte == b'\\' && !is_escaped,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::portable_test;

    #[portable_test]
    fn only_the_text_may_differ() {
        let mut pattern = Pattern::default();
        assert!(pattern.find(b"\"\n\n").is_none());
        pattern.learn(b"data: {\"delta\":\"a\"}\n\n", 16..17);
        let find =
            |text: &str| pattern.find(text.as_bytes()).map(|found| (found.event_bytes, found.text_bytes));
        assert_eq!(find("data: {\"delta\":\"b\\\"c\"}\n\ndata"), Some((24, 4)));
        assert_eq!(find("data: {\"delta\":\"b\",\"error\":\"c\"}\n\n"), None);
        assert_eq!(find("data: {\"delta\":\"b\"}\n"), None);
    }
}
