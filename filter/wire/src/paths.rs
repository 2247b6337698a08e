//! Patterns for a request's path, and the entries of plugin_config's `allowPaths`.

use serde::{Deserialize, Serialize};

const METHODS: [&str; 7] = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"];

/// Whether `path` has the form of `pattern`. There, `{name}` is one segment, and a final `*` is any ending.
pub fn matches(pattern: &str, path: &str) -> bool {
    let mut segments = path.split('/');
    for wanted in pattern.split('/') {
        if let Some(start) = wanted.strip_suffix('*') {
            return segments.next().unwrap_or_default().starts_with(start);
        }
        let Some(segment) = segments.next() else { return false };
        let fits = if wanted.starts_with('{') { !segment.is_empty() } else { segment == wanted };
        if !fits {
            return false;
        }
    }
    segments.next().is_none()
}

/// `PATH` or `METHOD PATH`. In the path, `{name}` is one segment, and a final `*` is any ending.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct AllowedPath {
    /// `None` for any method.
    pub method: Option<String>,
    /// Without a trailing slash, like the paths that it is compared with.
    pub pattern: String,
}

impl TryFrom<String> for AllowedPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let problem = |advice: &str| format!("{text:?} in allowPaths: {advice}");
        let (method, pattern) = match text.split_whitespace().collect::<Vec<_>>()[..] {
            [pattern] => (None, pattern),
            [method, pattern] => {
                let known = METHODS.into_iter().find(|known| known.eq_ignore_ascii_case(method));
                let unknown = || problem(&format!("the method must be one of {}", METHODS.join(", ")));
                (Some(known.ok_or_else(unknown)?.to_owned()), pattern)
            }
            _ => return Err(problem("write one path, with at most one method before it")),
        };
        if !pattern.starts_with('/') {
            return Err(problem("the path must start with `/`"));
        }
        if pattern.contains(['?', '#', '%', ';', '\\']) {
            return Err(problem("write the path alone, without a query or percent escapes"));
        }
        if pattern.strip_suffix('*').unwrap_or(pattern).contains('*') {
            return Err(problem("only the last character may be `*`. For one segment, write {name}"));
        }
        if pattern.ends_with("/.*") {
            return Err(problem("it is not a regular expression. For any ending, write /*"));
        }
        if pattern.split('/').any(is_misspelt_name) {
            return Err(problem("write a segment that varies as {name}, with nothing beside it"));
        }
        Ok(Self { method, pattern: pattern.trim_end_matches('/').to_owned() })
    }
}

/// Routers have other ways to write `{name}`, such as `:name` and `<name>`.
fn is_misspelt_name(segment: &str) -> bool {
    let name = segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}'));
    segment.starts_with([':', '<']) || name.unwrap_or(segment).contains(['{', '}'])
}

impl From<AllowedPath> for String {
    fn from(AllowedPath { method, pattern }: AllowedPath) -> Self {
        let path = if pattern.is_empty() { "/" } else { &pattern };
        match method {
            Some(method) => format!("{method} {path}"),
            None => path.to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_in_braces_is_one_segment_and_a_final_star_is_any_ending() {
        let paths = ["", "/a", "/a/b", "/a/b/c", "/ab", "/a//c"];
        for (pattern, expected) in [
            ("/a", vec!["/a"]),
            ("/a/{id}/c", vec!["/a/b/c"]),
            ("/a/*", vec!["/a", "/a/b", "/a/b/c", "/a//c"]),
            ("/a*", paths[1..].to_vec()),
            ("/*", paths.to_vec()),
        ] {
            assert_eq!(Vec::from_iter(paths.into_iter().filter(|path| matches(pattern, path))), expected);
        }
    }

    #[test]
    fn an_entry_is_read_as_people_type_it_or_refused_with_advice() {
        let read = |text: &str| AllowedPath::try_from(text.to_owned()).map(String::from);
        assert_eq!(read(" post\t/v1/files/ ").unwrap(), "POST /v1/files");
        assert_eq!(read("/").unwrap(), "/");
        for (text, advice) in [
            ("v1/files", "start with `/`"),
            ("http://pod/sleep", "start with `/`"),
            ("GET,POST /props", "one of GET"),
            ("GET /a, GET /b", "one path"),
            ("", "one path"),
            ("/sleep?level=1", "without a query"),
            ("/v1/*/content", "{name}"),
            ("/v1/files/:id", "{name}"),
            ("/v1/files/<id>", "{name}"),
            ("/v1/files/{id", "{name}"),
            ("/v1/files/file-{id}", "{name}"),
            ("/v1/files/.*", "write /*"),
        ] {
            assert!(read(text).unwrap_err().contains(advice), "{text}");
        }
    }
}
