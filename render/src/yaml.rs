//! Writes a value as YAML that people read: short parts on one line, and comments on the values that need them.

use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_saphyr::{Commented, FlowMap, FlowSeq};

/// A map or a list goes on one line if its JSON is no longer than this.
const LONGEST_INLINE: usize = 130;

/// Goes at the end of each `key: scalar` line whose key or value is `on`.
pub struct Comment {
    pub on: &'static str,
    pub text: &'static str,
}

pub fn document(value: &Value, comments: &[Comment]) -> anyhow::Result<String> {
    let options = serde_saphyr::ser_options! {
        compact_list_indent: true,
        prefer_block_scalars: false,
    };
    Ok(serde_saphyr::to_string_with_options(&Styled { value, comments }, options)?)
}

struct Styled<'a> {
    value: &'a Value,
    comments: &'a [Comment],
}

impl Styled<'_> {
    fn comment_on(&self, key: &str, value: &Value) -> &'static str {
        self.comments
            .iter()
            .find(|comment| key == comment.on || value == comment.on)
            .map_or("", |comment| comment.text)
    }

    /// A line has no room for comments within it.
    fn fits_a_line(&self) -> bool {
        let json = self.value.to_string();
        let has_comment = self.comments.iter().any(|comment| json.contains(&format!("\"{}\"", comment.on)));
        json.len() <= LONGEST_INLINE && !has_comment
    }
}

impl Serialize for Styled<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let styled = |value| Styled { value, comments: self.comments };
        match self.value {
            Value::Object(members) if self.fits_a_line() => FlowMap(members).serialize(serializer),
            Value::Array(items) if self.fits_a_line() => FlowSeq(items).serialize(serializer),
            Value::Object(members) => {
                serializer.collect_map(members.iter().map(|(key, value)| {
                    (key, Commented(styled(value), self.comment_on(key, value).to_owned()))
                }))
            }
            Value::Array(items) => serializer.collect_seq(items.iter().map(styled)),
            scalar => scalar.serialize(serializer),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn any_text_is_read_back_as_it_was_on_one_line_or_many() {
        let texts = [
            "",
            "yes",
            "1e3",
            "0123",
            "~",
            "a: b",
            "a, b]",
            "# c",
            "'\"",
            "a\nb",
            "\u{7f}\u{85}\u{2028}",
            " é ",
        ];
        for text in texts {
            let value = json!({"short": {"key": text}, "long": {"key": text, "filler": "x".repeat(200)}});
            let yaml = document(&value, &[Comment { on: "filler", text: "Why." }]).unwrap();
            assert_eq!(podpick_common::document::parse::<Value>(&yaml).unwrap(), value, "{yaml}");
            assert!(yaml.contains("# Why.") && !yaml.contains(['\u{7f}', '\u{85}', '\u{2028}']), "{yaml}");
        }
    }
}
