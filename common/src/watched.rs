//! Follows a file that users write, and the files that it names.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use parking_lot::Mutex;

use crate::document::read;

/// A change takes effect after two looks, and so within a quarter of a second.
const POLL: Duration = Duration::from_millis(100);

/// The files that one reading has drawn on, each with its text or with why it had none.
#[derive(Clone, Default, PartialEq)]
pub struct Sources(BTreeMap<PathBuf, Result<String, String>>);

impl Sources {
    /// A change to this file will then count as a change.
    pub fn read(&mut self, path: &Path) -> anyhow::Result<String> {
        let text = self.0.entry(path.to_owned()).or_insert_with(|| text_of(path));
        text.clone().map_err(|error| anyhow!(error))
    }

    fn read_again(&self) -> Self {
        Self(self.0.keys().map(|path| (path.clone(), text_of(path))).collect())
    }
}

fn text_of(path: &Path) -> Result<String, String> {
    read(path).map_err(|error| format!("{error:#}"))
}

/// How far a [`Watched`] has got with its file.
#[derive(Clone, Default)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    sources: Sources,
    /// Its caller has yet to come back for the next change.
    is_being_applied: bool,
    rejection: Option<String>,
}

impl Progress {
    /// Whether what is on the disk now has been neither passed on nor rejected.
    pub fn is_behind(&self) -> bool {
        let state = self.0.lock();
        state.is_being_applied || state.sources.read_again() != state.sources
    }

    pub fn rejection(&self) -> Option<String> {
        self.0.lock().rejection.clone()
    }
}

/// Polls a file by its content, which works through editors' renames and a ConfigMap's symlinks alike.
pub struct Watched {
    path: PathBuf,
    progress: Progress,
    /// Where the last text that was accepted stopped short, if it did.
    accepted_ending: Option<String>,
}

impl Watched {
    /// Also returns what `parse` makes of the file. An error starts with the file's name.
    pub fn open<T>(
        path: &Path,
        parse: impl FnOnce(&str, &mut Sources) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let mut sources = Sources::default();
        let text = sources.read(path)?;
        let parsed = parse(&text, &mut sources).with_context(|| path.display().to_string())?;
        let progress = Progress(Arc::new(Mutex::new(State { sources, ..State::default() })));
        Ok((Self { path: path.to_owned(), progress, accepted_ending: open_ending(&text) }, parsed))
    }

    /// Like [`Self::open`], for a file that need not be named. Without one, `parse` gets an empty object.
    pub fn open_if_given<T>(
        path: Option<&Path>,
        parse: impl FnOnce(&str) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Option<Self>, T)> {
        let Some(path) = path else { return Ok((None, parse("{}")?)) };
        Self::open(path, |text, _| parse(text)).map(|(file, parsed)| (Some(file), parsed))
    }

    pub fn progress(&self) -> Progress {
        self.progress.clone()
    }

    /// Waits for new content, and returns what `parse` makes of it. An error starts with the file's name.
    ///
    /// A rejected file is tried again and again, since the cause may lie in another file. The same error comes only once.
    pub async fn changed<T>(
        &mut self,
        parse: impl Fn(&str, &mut Sources) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.progress.0.lock().is_being_applied = false;
        loop {
            let text = self.next_text().await;
            let mut sources = Sources([(self.path.clone(), text)].into());
            let parsed = self.parse(&mut sources, &parse);
            let rejection = parsed.as_ref().err().map(|error| format!("{error:#}"));
            let is_news = rejection.is_none() || rejection != self.progress.rejection();
            *self.progress.0.lock() = State { sources, is_being_applied: is_news, rejection };
            if is_news {
                return parsed;
            }
        }
    }

    async fn next_text(&self) -> Result<String, String> {
        let (current, is_rejected) = {
            let state = self.progress.0.lock();
            (state.sources.clone(), state.rejection.is_some())
        };
        // Half of a file can be valid too, so the content must be the same twice in a row.
        let mut candidate = None;
        loop {
            tokio::time::sleep(POLL).await;
            let seen = current.read_again();
            if (is_rejected || seen != current) && candidate.as_ref() == Some(&seen) {
                return seen.0[&self.path].clone();
            }
            candidate = Some(seen);
        }
    }

    fn parse<T>(
        &mut self,
        sources: &mut Sources,
        parse: impl FnOnce(&str, &mut Sources) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let text = sources.read(&self.path)?;
        let (name, ending) = (self.path.display(), open_ending(&text));
        if let Some(ending) = ending.as_ref().filter(|&ending| Some(ending) != self.accepted_ending.as_ref())
        {
            bail!("{name}: the file {ending}, as if half written. For no value, write `{{}}` or `[]`");
        }
        let parsed = parse(&text, sources).with_context(|| name.to_string())?;
        self.accepted_ending = ending;
        Ok(parsed)
    }
}

/// Says how a text stops short, if it is valid YAML only because YAML can do without a value.
fn open_ending(text: &str) -> Option<String> {
    let lines = text.lines().map(|line| line.split(" #").next().unwrap_or_default().trim());
    match lines.rev().find(|line| !line.is_empty() && !line.starts_with(['#', '/']) && *line != "---") {
        None => Some("is empty".to_owned()),
        // Taking away the last key must not leave it in force.
        Some("keys:") => None,
        Some(last) if last.ends_with(':') => Some(format!("ends at `{last}`")),
        Some(_) => None,
    }
}
