//! Reads the YAML and JSON files that users write, and watches them for changes.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use serde::de::DeserializeOwned;

/// No state may be larger, so no file need be.
const MAX_FILE_BYTES: u64 = 16 << 20;
/// The YAML nodes that a file may have: enough for as many endpoints as there may be, each with some labels.
const MAX_NODES: usize = 1 << 20;
/// A key this similar to a known one, by Jaro-Winkler, is taken for a typo of it.
const LIKELY_TYPO: f64 = 0.8;
/// What the YAML parser says, and the same in a user's words.
const PLAIN_WORDS: [(&str, &str); 5] = [
    ("null is not allowed here", "a value is missing here"),
    ("expected sequence start", "expected a list"),
    ("expected mapping start", "expected keys with values"),
    ("expected string scalar", "expected a single value"),
    ("unexpected event: ", ""),
];
/// A change takes effect after two looks, and so within a quarter of a second.
const POLL: Duration = Duration::from_millis(100);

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

/// Parses YAML, and so JSON. An error starts with its line and column.
pub fn parse<T: DeserializeOwned>(text: &str) -> anyhow::Result<T> {
    // The limits on aliases and on what they expand to stay.
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! { enforce_alias_anchor_ratio: false, max_nodes: MAX_NODES, max_events: 2 * MAX_NODES },
    };
    serde_saphyr::from_str_with_options(&without_json_comments(text), options).map_err(|error| {
        let error = error.without_snippet();
        let mut message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
        for (theirs, ours) in PLAIN_WORDS {
            message = message.replace(theirs, ours);
        }
        let Some(at) = error.location() else { return anyhow!(message) };
        let (line, column) = (at.line(), at.column());
        message = message.replace(&format!(" at line {line}, column {column}"), "");
        anyhow!("line {line}, column {column}: {message}{}", suggestion(&message).unwrap_or_default())
    })
}

/// Editors let JSON have lines of `//` comments. They are left blank, so that errors keep their line.
fn without_json_comments(text: &str) -> Cow<'_, str> {
    let is_comment = |line: &str| line.trim_start().starts_with("//");
    if !text.trim_start().starts_with(['{', '/']) || !text.lines().any(is_comment) {
        return text.into();
    }
    text.split_inclusive('\n').map(|line| if is_comment(line) { "\n" } else { line }).collect()
}

/// For serde's "unknown field `x`, expected one of a, b", the expected name that is closest.
fn suggestion(message: &str) -> Option<String> {
    let (unknown, expected) =
        message.strip_prefix("unknown ")?.split_once('`')?.1.split_once("`, expected")?;
    let likeness = |name: &str| strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase());
    let names = expected.split([' ', ',', '`']).filter(|name| !["", "one", "of", "or"].contains(name));
    let closest = names
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|name| likeness(name) > LIKELY_TYPO)?;
    Some(format!(". Did you mean `{closest}`?"))
}

/// Polls a file by its content, which works through editors' renames and a ConfigMap's symlinks alike.
pub struct Watched {
    path: PathBuf,
    current: Result<String, String>,
    /// Where the last text that was accepted stopped short, if it did.
    accepted_ending: Option<String>,
}

impl Watched {
    /// Also returns the file's text.
    pub fn open(path: &Path) -> anyhow::Result<(Self, String)> {
        let text = read(path)?;
        Ok((
            Self { path: path.to_owned(), current: Ok(text.clone()), accepted_ending: open_ending(&text) },
            text,
        ))
    }

    /// Waits for new content, and returns what `parse` makes of it. An error starts with the file's name.
    pub async fn changed<T>(&mut self, parse: impl FnOnce(&str) -> anyhow::Result<T>) -> anyhow::Result<T> {
        // Half of a file can be valid too, so the content must be the same twice in a row.
        let mut candidate = None;
        loop {
            tokio::time::sleep(POLL).await;
            let seen = read(&self.path).map_err(|error| format!("{error:#}"));
            if seen != self.current && candidate.as_ref() == Some(&seen) {
                self.current = seen;
                let text = self.current.as_ref().map_err(|error| anyhow!("{error}"))?;
                let (name, ending) = (self.path.display(), open_ending(text));
                if let Some(ending) =
                    ending.as_ref().filter(|&ending| Some(ending) != self.accepted_ending.as_ref())
                {
                    bail!(
                        "{name}: the file {ending}, as if half written. For no value, write `{{}}` or `[]`"
                    );
                }
                let parsed = parse(text).with_context(|| name.to_string())?;
                self.accepted_ending = ending;
                return Ok(parsed);
            }
            candidate = Some(seen);
        }
    }
}

/// Says how a text stops short, if it is valid YAML only because YAML can do without a value.
fn open_ending(text: &str) -> Option<String> {
    let lines = text.lines().map(|line| line.split(" #").next().unwrap_or_default().trim());
    match lines.rev().find(|line| !line.is_empty() && !line.starts_with(['#', '/']) && *line != "---") {
        None => Some("is empty".to_owned()),
        Some(last) if last.ends_with(':') => Some(format!("ends at `{last}`")),
        Some(_) => None,
    }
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
