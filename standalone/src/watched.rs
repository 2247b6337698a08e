//! Follows a file that users write.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use podpick_controller::document::read;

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
