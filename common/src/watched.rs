//! Follows a file that users write.

use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::document::read;
use anyhow::{Context, anyhow, bail};

/// A change takes effect after two looks, and so within a quarter of a second.
const POLL: Duration = Duration::from_millis(100);

/// Polls a file by its content, which works through editors' renames and a ConfigMap's symlinks alike.
pub struct Watched {
    path: PathBuf,
    current: Result<String, String>,
    /// Where the last text that was accepted stopped short, if it did.
    accepted_ending: Option<String>,
}

impl Watched {
    /// Also returns what `parse` makes of the file. An error starts with the file's name.
    pub fn open<T>(path: &Path, parse: impl FnOnce(&str) -> anyhow::Result<T>) -> anyhow::Result<(Self, T)> {
        let text = read(path)?;
        let parsed = parse(&text).with_context(|| path.display().to_string())?;
        Ok((Self { path: path.to_owned(), accepted_ending: open_ending(&text), current: Ok(text) }, parsed))
    }

    /// Like [`Self::open`], for a file that need not be named. Without one, `parse` gets an empty object.
    pub fn open_if_given<T>(
        path: Option<&Path>,
        parse: impl FnOnce(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Option<Self>, T)> {
        let Some(path) = path else { return Ok((None, parse("{}")?)) };
        Self::open(path, parse).map(|(file, parsed)| (Some(file), parsed))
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
