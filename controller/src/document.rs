//! Reads the YAML and JSON files that users write, and watches them for changes.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use podpick_wire::config::PluginConfig;
use serde::de::DeserializeOwned;

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Enough for as many endpoints as there may be, each with some labels.
const MAX_NODES: usize = 1 << 20;
/// What the YAML parser says, and the same in a user's words.
const PLAIN_WORDS: [(&str, &str); 5] = [
    ("null is not allowed here", "a value is missing here"),
    ("expected sequence start", "expected a list"),
    ("expected mapping start", "expected keys with values"),
    ("expected string scalar", "expected a single value"),
    ("unexpected event: ", ""),
];
const POLL: Duration = Duration::from_millis(100);

/// A file's text, from UTF-8 or, as Windows PowerShell saves it, UTF-16.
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
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).context("the file is not valid UTF-16")
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(str::to_owned).map_err(|error| {
            let line = rest[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count() + 1;
            anyhow!("line {line}: the text is not UTF-8")
        }),
    }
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

/// Parses YAML that we rendered, which may use an anchor more often than a user's file is allowed to.
pub fn parse_generated(text: &str) -> anyhow::Result<serde_json::Value> {
    Ok(serde_saphyr::from_str_with_options(text, serde_saphyr::options! { budget: None })?)
}

/// For serde's "unknown field `x`, expected one of a, b", the expected name that is closest.
fn suggestion(message: &str) -> Option<String> {
    let (unknown, expected) =
        message.strip_prefix("unknown ")?.split_once('`')?.1.split_once("`, expected")?;
    let likeness = |name: &str| strsim::jaro_winkler(&unknown.to_lowercase(), &name.to_lowercase());
    let names = expected.split([' ', ',', '`']).filter(|name| !["", "one", "of", "or"].contains(name));
    let closest =
        names.max_by(|a, b| likeness(a).total_cmp(&likeness(b))).filter(|name| likeness(name) > 0.8)?;
    Some(format!(". Did you mean `{closest}`?"))
}

/// Reads plugin_config. `defaults` has the command's own values for keys that the text leaves out.
pub fn plugin_config(text: &str, defaults: &serde_json::Value) -> anyhow::Result<PluginConfig> {
    let given: serde_json::Value = parse(text)?;
    ensure!(!given["pools"].is_array(), "this is a pools file: in plugin_config, `pools` is a map by name");
    let mut config = serde_json::json!(parse::<Option<PluginConfig>>(text)?.unwrap_or_default());
    for (key, value) in defaults.as_object().into_iter().flatten().filter(|(key, _)| given.get(key).is_none())
    {
        config[key] = value.clone();
    }
    Ok(serde_json::from_value(config)?)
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
    use serde_json::json;

    use super::*;

    #[test]
    fn a_misspelt_key_gets_its_line_and_a_suggestion() {
        let error = plugin_config("{\n  \"maxEndpionts\": 2\n}", &json!({})).unwrap_err().to_string();
        assert!(error.starts_with("line 2, column 3: unknown field `maxEndpionts`"), "{error}");
        assert!(error.ends_with("Did you mean `maxEndpoints`?"), "{error}");
        assert!(!plugin_config("colour: red", &json!({})).unwrap_err().to_string().contains("Did you mean"));
    }

    #[test]
    fn expose_served_takes_the_commands_default_only_when_it_is_left_out() {
        assert!(plugin_config("{}", &json!({"exposeServed": true})).unwrap().expose_served);
        assert!(plugin_config("# nothing yet\n", &json!({"exposeServed": true})).unwrap().expose_served);
        assert!(
            !plugin_config(r#"{"exposeServed": false}"#, &json!({"exposeServed": true}))
                .unwrap()
                .expose_served
        );
    }

    #[test]
    fn json_may_have_comment_lines_and_errors_keep_their_line() {
        let read =
            |key| plugin_config(&format!("// ours\r\n{{\n  // why: two\n  \"{key}\": 2\n}}"), &json!({}));
        assert_eq!(read("maxEndpoints").unwrap().max_endpoints, 2);
        assert!(read("other").unwrap_err().to_string().starts_with("line 4,"));
    }

    #[test]
    fn byte_order_marks_are_understood_and_other_encodings_are_named() {
        assert_eq!(decode(b"\xef\xbb\xbfa").unwrap(), "a");
        assert_eq!(decode(b"\xff\xfea\0\xe9\0").unwrap(), "aé");
        assert_eq!(decode(b"\xfe\xff\0a").unwrap(), "a");
        assert_eq!(decode(b"a\n\xe9").unwrap_err().to_string(), "line 2: the text is not UTF-8");
    }
}
