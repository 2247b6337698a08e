//! Adds a client key to a pools file, and leaves its comments and layout as they are.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;

use anyhow::Context;
use podpick_common::document;
use serde_json::{Value, json};

use super::file;
use super::keys::KeyEntry;

pub fn add_key(path: &Path, key: &KeyEntry) -> anyhow::Result<()> {
    let add = || {
        let path = fs::canonicalize(path)?;
        let folder = path.parent().context("it is no file")?;
        // Two commands at once would each drop the other's key.
        let lock = File::open(folder)?;
        lock.lock()?;
        replace(folder, &path, &with_key(&document::read(&path)?, key)?)
    };
    add().with_context(|| path.display().to_string())
}

/// In one step, and with the owner and mode that let podpick's own user read it.
fn replace(folder: &Path, path: &Path, text: &str) -> anyhow::Result<()> {
    let (old, mut draft) = (fs::metadata(path)?, tempfile::NamedTempFile::new_in(folder)?);
    fchown(draft.as_file(), Some(old.uid()), Some(old.gid())).context("cannot keep its owner")?;
    draft.as_file().set_permissions(old.permissions())?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().sync_all()?;
    draft.persist(path)?;
    Ok(())
}

fn with_key(text: &str, key: &KeyEntry) -> anyhow::Result<String> {
    let mut wanted = file::parse(text)?;
    wanted.keys.get_or_insert_default().push(key.clone());
    let edited = match serde_json::from_str(text) {
        Ok(document) => in_json(document, key),
        Err(_) => in_yaml(text, key),
    };
    let is_right = file::parse(&edited).is_ok_and(|read| read == wanted);
    is_right.then_some(edited).context(
        "no key can be added to this layout. Write it as YAML, with `keys:` on a line of its own and each key below that after a dash",
    )
}

fn in_json(mut document: Value, key: &KeyEntry) -> String {
    let mut keys = document["keys"].as_array().cloned().unwrap_or_default();
    keys.push(json!(key));
    document["keys"] = keys.into();
    format!("{document:#}\n")
}

fn in_yaml(text: &str, key: &KeyEntry) -> String {
    let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
    let start = lines.iter().position(|line| line.starts_with("keys:")).unwrap_or_else(|| {
        lines.push("keys:".to_owned());
        lines.len() - 1
    });
    lines[start] = lines[start].replacen(" []", "", 1);
    let is_blank = |line: &str| line.trim().is_empty() || line.trim_start().starts_with('#');
    let block = lines.iter().enumerate().skip(start + 1).filter(|(_, line)| !is_blank(line));
    let items: Vec<_> = block.take_while(|(_, line)| line.starts_with([' ', '-'])).collect();
    let indent = " ".repeat(items.first().map_or(2, |(_, line)| line.len() - line.trim_start().len()));
    let end = items.last().map_or(start, |(place, _)| *place) + 1;
    // A JSON value is YAML too, whatever characters a name has.
    let members = json!(key).as_object().cloned().unwrap_or_default().into_iter().enumerate();
    let line =
        |(place, (name, value))| format!("{indent}{} {name}: {value}", if place == 0 { '-' } else { ' ' });
    lines.splice(end..end, members.map(line));
    let newline = if text.contains("\r\n") { "\r\n" } else { "\n" };
    lines.join(newline) + newline
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pools::keys::hash;

    #[test]
    fn a_key_is_added_to_each_usual_layout_and_every_comment_stays() {
        let key = KeyEntry {
            team: "a: \"b\" #c".into(),
            sha256: hash("new"),
            max_requests: Some(2),
            ..KeyEntry::default()
        };
        let old = format!("{{team: x, sha256: '{}'}}", hash("old"));
        for text in [
            "pools: [] # ours".to_owned(),
            "keys: [] # ours\r\npools: []\r\n".to_owned(),
            "pools: []\nkeys:\n  # ours\n".to_owned(),
            format!("keys:\n- {old}\n\n# ours\npools: []\n"),
            format!("pools: []\nkeys:\n    # ours\n    - {old}\n"),
            "{\"pools\": []}".to_owned(),
        ] {
            let edited = with_key(&text, &key).unwrap();
            let keys = file::parse(&edited).unwrap().keys.unwrap();
            assert_eq!((keys.last(), keys.len()), (Some(&key), 1 + text.matches("team").count()), "{edited}");
            assert_eq!(edited.contains("# ours"), text.contains("# ours"));
        }
        let error = with_key(&format!("pools: []\nkeys: [{old}]"), &key).unwrap_err();
        assert!(error.to_string().contains("a line of its own"), "{error}");
    }
}
