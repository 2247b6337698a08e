//! Finds usage, the id and the model in JSON that arrives in pieces.
//!
//! It follows the nesting, because generated tool calls and metadata can have keys of the same names.

use memchr::memchr2;

use super::{Found, ID_BYTES, Number, id_hash};

/// An object that we look into.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Root,
    /// The response or message that an event carries.
    Carried,
    Usage,
    Details,
    Timings,
}

/// What the next string, number or object is.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Key,
    Object(Scope),
    Number(Number),
    Id,
    Model,
    Other,
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Structure,
    String,
    Escape,
    Digits,
}

pub(super) struct Scanner {
    wants_id: bool,
    wants_model: bool,
    within: Within,
    next: Next,
    scopes: Vec<Scope>,
    /// How deep we are inside a value that is of no interest.
    skipping: u64,
    /// This event has been counted as carrying output.
    counted: bool,
    /// The start of the key, number or id being read.
    text: Vec<u8>,
}

impl Scanner {
    pub fn new(wants_id: bool, wants_model: bool) -> Self {
        let (scopes, text) = (Vec::with_capacity(4), Vec::with_capacity(32));
        Self {
            wants_id,
            wants_model,
            within: Within::Structure,
            next: Next::Object(Scope::Root),
            scopes,
            skipping: 0,
            counted: false,
            text,
        }
    }

    /// A new event begins, whatever state the last one was in.
    pub fn reset(&mut self) {
        (self.within, self.next, self.skipping, self.counted) =
            (Within::Structure, Next::Object(Scope::Root), 0, false);
        self.scopes.clear();
    }

    /// Reads `bytes` from `at` on.
    pub fn feed(&mut self, bytes: &[u8], mut at: usize, found: &mut Found) {
        while let Some(rest @ &[byte, ..]) = bytes.get(at..) {
            match (self.within, byte) {
                (Within::String, _) => {
                    let length = memchr2(b'"', b'\\', rest).unwrap_or(rest.len());
                    let stop = rest.get(length).copied();
                    self.keep(rest, at, length + usize::from(stop == Some(b'\\')), found);
                    at += length;
                    match stop {
                        Some(b'"') => self.end_text(found),
                        Some(_) => self.within = Within::Escape,
                        None => return,
                    }
                }
                (Within::Escape, _) => {
                    self.keep(rest, at, 1, found);
                    self.within = Within::String;
                }
                (Within::Digits, b'0'..=b'9' | b'.' | b'e' | b'E' | b'+' | b'-') => {
                    self.keep(rest, at, 1, found)
                }
                (Within::Digits, _) => {
                    self.end_text(found);
                    continue;
                }
                (Within::Structure, b'"') => {
                    self.within = Within::String;
                    self.text.clear();
                    if self.next == Next::Model {
                        found.names.push((at + 1..at + 1, true));
                    }
                }
                (Within::Structure, b'0'..=b'9' | b'-') if matches!(self.next, Next::Number(_)) => {
                    self.within = Within::Digits;
                    self.text.clear();
                    continue;
                }
                (Within::Structure, b'{' | b'[') => self.open(byte),
                (Within::Structure, b'}' | b']') => {
                    self.next = Next::Other;
                    match self.skipping.checked_sub(1) {
                        Some(depth) => self.skipping = depth,
                        None => drop(self.scopes.pop()),
                    }
                }
                (Within::Structure, b',') if self.skipping == 0 => self.next = Next::Key,
                (Within::Structure, _) => {}
            }
            at += 1;
        }
    }

    fn open(&mut self, bracket: u8) {
        if let (b'{', Next::Object(scope)) = (bracket, self.next) {
            self.scopes.push(scope);
            self.next = Next::Key;
        } else {
            self.skipping += 1;
            self.next = Next::Other;
        }
    }

    /// The first `length` bytes of `rest`, which starts at `at` in the chunk, are part of a string or number.
    #[inline]
    fn keep(&mut self, rest: &[u8], at: usize, length: usize, found: &mut Found) {
        match self.next {
            Next::Other | Next::Object(_) => {}
            Next::Model => found.names.push((at..at + length, false)),
            _ => self
                .text
                .extend_from_slice(rest.get(..length.min(ID_BYTES - self.text.len())).unwrap_or_default()),
        }
    }

    fn end_text(&mut self, found: &mut Found) {
        self.within = Within::Structure;
        match std::mem::replace(&mut self.next, Next::Other) {
            Next::Key => self.next = self.meaning(found),
            Next::Number(number) => {
                let value = str::from_utf8(&self.text).ok().and_then(|text| text.trim().parse::<f64>().ok());
                if let Some(value) = value.filter(|&value| value >= 0.0) {
                    found.set(number, value as u64);
                }
            }
            Next::Id => (found.id, self.wants_id) = (id_hash(&self.text), false),
            _ => {}
        }
    }

    /// What the key that has just been read says of its value.
    fn meaning(&mut self, found: &mut Found) -> Next {
        use Scope::{Carried, Details, Root, Timings, Usage};
        let Some(&scope) = self.scopes.last() else { return Next::Other };
        match (scope, self.text.as_slice()) {
            (Root, b"choices" | b"delta" | b"text" | b"content" | b"output" | b"output_ids") => {
                found.events =
                    found.events.saturating_add((!std::mem::replace(&mut self.counted, true)).into());
                Next::Other
            }
            (Root, b"response" | b"message") => Next::Object(Carried),
            (Root | Carried, b"usage" | b"meta_info") => Next::Object(Usage),
            (Root | Carried, b"id") if self.wants_id => Next::Id,
            (Root | Carried, b"model") if self.wants_model => Next::Model,
            (Root, b"timings") => Next::Object(Timings),
            (Usage, b"prompt_tokens_details" | b"input_tokens_details") => Next::Object(Details),
            (Usage, b"prompt_tokens" | b"input_tokens") => Next::Number(Number::Prompt),
            (Usage, b"completion_tokens" | b"output_tokens") => Next::Number(Number::Output),
            (Usage, b"total_tokens") => Next::Number(Number::Total),
            (Usage, b"cache_read_input_tokens") => Next::Number(Number::CacheRead),
            (Usage, b"cache_creation_input_tokens") => Next::Number(Number::CacheWritten),
            (Usage | Details, b"cached_tokens") | (Timings, b"cache_n") => Next::Number(Number::Cached),
            (Timings, b"prompt_n") => Next::Number(Number::Computed),
            (Timings, b"predicted_n") => Next::Number(Number::Predicted),
            _ => Next::Other,
        }
    }
}
