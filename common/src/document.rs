//! Reads the YAML and JSON files that users write.

use std::borrow::Cow;
use std::path::Path;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;
use serde_saphyr::{Error, MessageFormatter, UserMessageFormatter};

/// No state may be larger, so no file need be.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// The YAML nodes that a file may have: enough for as many endpoints as there may be, each with some labels.
const MAX_NODES: usize = 1 << 20;

/// A file's text, in UTF-8 or in the encoding of its byte order mark.
pub fn read(path: &Path) -> anyhow::Result<String> {
    let read = || {
        if std::fs::metadata(path)?.len() > MAX_FILE_BYTES {
            bail!("the file is larger than {} MiB", MAX_FILE_BYTES >> 20);
        }
        decode(&std::fs::read(path)?)
    };
    read().with_context(|| path.display().to_string())
}

fn decode(bytes: &[u8]) -> anyhow::Result<String> {
    let (text, encoding, had_errors) = encoding_rs::UTF_8.decode(bytes);
    if had_errors {
        let line =
            text.chars().take_while(|&c| c != char::REPLACEMENT_CHARACTER).filter(|&c| c == '\n').count() + 1;
        bail!("line {line}: the text is not {}", encoding.name());
    }
    Ok(text.into_owned())
}

/// Reads and parses a file. An error starts with the file's name.
pub fn load<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    parse(&read(path)?).with_context(|| path.display().to_string())
}

/// Parses YAML, and so JSON. An error starts with its line and column.
pub fn parse<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    serde_saphyr::from_str_with_options(&without_json_comments(text), options()).map_err(in_plain_words)
}

/// Like [`parse`], for a text that may have several documents, as Kubernetes manifests do.
pub fn parse_each<T: DeserializeOwned>(text: &str) -> anyhow::Result<Vec<T>> {
    serde_saphyr::from_multiple_with_options(&without_json_comments(text), options()).map_err(in_plain_words)
}

/// The limits on aliases and on what they expand to stay.
fn options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES },
    }
}

fn in_plain_words(error: Error) -> anyhow::Error {
    let error = error.without_snippet();
    let message = match error {
        // The parser has YAML's own terms for these.
        Error::NullIntoString { .. } => "a value is missing here".into(),
        Error::Unexpected { expected: "sequence start", .. } => "expected a list".into(),
        Error::Unexpected { expected: "mapping start", .. } => "expected keys with values".into(),
        Error::Unexpected { expected: "string scalar", .. } => "expected a single value".into(),
        _ => UserMessageFormatter.format_message(error),
    };
    match error.location() {
        Some(at) => anyhow!("line {}, column {}: {message}", at.line(), at.column()),
        None => anyhow!("{message}"),
    }
}

/// Editors let JSON have lines of `//` comments. They are left blank, so that errors keep their line.
fn without_json_comments(text: &str) -> Cow<'_, str> {
    let is_comment = |line: &str| line.trim_start().starts_with("//");
    if !text.trim_start().starts_with(['{', '/']) || !text.lines().any(is_comment) {
        return text.into();
    }
    text.split_inclusive('\n').map(|line| if is_comment(line) { "\n" } else { line }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn byte_order_marks_are_understood_and_other_encodings_are_named() {
        assert_eq!(decode(b"\xef\xbb\xbfa").unwrap(), "a");
        assert_eq!(decode(b"\xff\xfea\0\xe9\0").unwrap(), "aé");
        assert_eq!(decode(b"\xfe\xff\0a").unwrap(), "a");
        assert_eq!(decode(b"a\n\xe9").unwrap_err().to_string(), "line 2: the text is not UTF-8");
    }
}
