//! Finds output, usage, errors, the id and the model in JSON that arrives in pieces.
//!
//! It follows the nesting, because generated tool calls and metadata can have keys of the same names.

use std::ops::Range;

use super::findings::{Findings, ID_BYTES, id_hash};
use super::keys::{self, Meaning, Scope};
use crate::request::json::plain_run;

/// What the next string, number or object is.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Key,
    Value(Meaning),
}

const OTHER: Next = Next::Value(Meaning::Other);

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Structure,
    String,
    Escape,
    Digits,
}

/// What the JSON object being read has said so far.
#[derive(Default)]
struct Event {
    has_output: bool,
    /// It looks like output, and is none.
    is_progress: bool,
    /// The length of its text, if it has a place for text.
    text_bytes: Option<u64>,
    /// Where its last text lies in the chunk, unless all its texts are empty.
    last_text: Range<usize>,
    has_counts: bool,
    names_role: bool,
    /// It has output that is not text, or says that the output is complete.
    has_more_than_text: bool,
    /// The engine has dropped the request. That is an error only if it comes with a status.
    is_abort: bool,
    is_last: bool,
    is_error: bool,
    error_status: Option<u16>,
}

pub(super) struct Scanner {
    wants_id: bool,
    wants_model: bool,
    within: Within,
    next: Next,
    scopes: Vec<Scope>,
    /// How deep we are inside a value that is of no interest.
    skipping: u64,
    event: Event,
    sole_text: Option<Range<usize>>,
    /// The start of the key, number or word being read.
    text: Vec<u8>,
    /// Where the latest string began in its chunk.
    string_start: usize,
}

impl Scanner {
    pub fn new(wants_id: bool, wants_model: bool) -> Self {
        Self {
            wants_id,
            wants_model,
            within: Within::Structure,
            next: Next::Value(Meaning::Object(Scope::Root)),
            scopes: Vec::with_capacity(4),
            skipping: 0,
            event: Event::default(),
            sole_text: None,
            text: Vec::with_capacity(32),
            string_start: 0,
        }
    }

    pub fn expect_list(&mut self) {
        self.next = Next::Value(Meaning::Object(Scope::List));
    }

    /// A new event begins, whatever state the last one was in.
    pub fn reset(&mut self) {
        self.within = Within::Structure;
        self.next = Next::Value(Meaning::Object(Scope::Root));
        self.skipping = 0;
        self.event = Event::default();
        self.sole_text = None;
        self.scopes.clear();
    }

    /// The place of the event's text, if the same event with another text would only add that text to the findings.
    /// It means nothing for an event that lies across two chunks.
    pub fn sole_text(&self) -> Option<Range<usize>> {
        self.sole_text.clone()
    }

    /// Reads `bytes` from `at` on.
    pub fn feed(&mut self, bytes: &[u8], mut at: usize, found: &mut Findings) {
        while let Some(rest @ &[byte, ..]) = bytes.get(at..) {
            match (self.within, byte) {
                (Within::String, _) => {
                    let length = plain_run(rest);
                    let stop = rest.get(length).copied();
                    self.keep(rest, at, length + usize::from(stop == Some(b'\\')), found);
                    at += length;
                    match stop {
                        Some(b'"') => {
                            if self.next == Next::Value(Meaning::Output) && at > self.string_start {
                                self.event.last_text = self.string_start..at;
                            }
                            self.end_text(found);
                        }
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
                    self.string_start = at + 1;
                    self.text.clear();
                    if self.next == Next::Value(Meaning::Model) {
                        found.names.push((at + 1..at + 1, true));
                    }
                }
                (Within::Structure, b'0'..=b'9' | b'-')
                    if matches!(self.next, Next::Value(Meaning::Number(_) | Meaning::ErrorCode)) =>
                {
                    self.within = Within::Digits;
                    self.text.clear();
                    continue;
                }
                (Within::Structure, b'{' | b'[') => self.open(byte, found),
                (Within::Structure, b'}' | b']') => self.close(found),
                (Within::Structure, b',') if self.skipping == 0 => self.next = self.first_in_scope(),
                (Within::Structure, b't') if self.next == Next::Value(Meaning::Done) => {
                    self.event.is_last = true
                }
                (Within::Structure, _) => {}
            }
            at += 1;
        }
    }

    fn first_in_scope(&self) -> Next {
        match self.scopes.last() {
            Some(Scope::Choices) => Next::Value(Meaning::Object(Scope::Choice)),
            Some(Scope::List) => Next::Value(Meaning::Object(Scope::Root)),
            _ => Next::Key,
        }
    }

    fn open(&mut self, bracket: u8, found: &mut Findings) {
        let is_object = bracket == b'{';
        let scope = match self.next {
            // An event is an object, so this is `[DONE]`.
            Next::Value(Meaning::Object(Scope::Root)) if !is_object => {
                found.has_ended = true;
                None
            }
            Next::Value(Meaning::Object(list @ (Scope::Choices | Scope::List))) if !is_object => Some(list),
            Next::Value(Meaning::ToolCall) => {
                self.event.has_more_than_text = true;
                None
            }
            _ if !is_object => None,
            Next::Value(Meaning::Object(Scope::Choices)) => None,
            Next::Value(Meaning::Object(scope)) => Some(scope),
            Next::Value(Meaning::Output) if self.scopes.last() != Some(&Scope::Delta) => Some(Scope::Delta),
            Next::Value(Meaning::FinishReason) => Some(Scope::FinishReason),
            Next::Value(Meaning::Error) => {
                self.event.is_error = true;
                Some(Scope::Error)
            }
            _ => None,
        };
        if let Some(scope) = scope {
            self.scopes.push(scope);
            self.next = self.first_in_scope();
        } else {
            self.skipping += 1;
            self.next = OTHER;
        }
    }

    fn close(&mut self, found: &mut Findings) {
        self.next = OTHER;
        if self.skipping > 0 {
            self.skipping -= 1;
            return;
        }
        match self.scopes.pop() {
            Some(Scope::Usage) => {
                self.event.has_counts = true;
                found.end_usage();
            }
            Some(Scope::Root) if self.scopes.last() == Some(&Scope::List) => {
                self.end_event(found);
                found.end_item();
            }
            Some(Scope::Root) => {
                self.end_event(found);
                found.has_object = true;
            }
            Some(Scope::List) => found.end_list(),
            _ => {}
        }
    }

    fn end_event(&mut self, found: &mut Findings) {
        let event = std::mem::take(&mut self.event);
        found.has_ended |= event.is_abort || event.is_last;
        if event.is_error || (event.is_abort && event.error_status.is_some()) {
            found.error_status.get_or_insert(event.error_status.unwrap_or(500));
        } else if event.has_output && !event.is_progress {
            let is_opening =
                event.names_role && event.text_bytes.unwrap_or(0) == 0 && !event.has_more_than_text;
            found.opening_events = found.opening_events.saturating_add(is_opening.into());
            found.add_output(if is_opening { Some(0) } else { event.text_bytes });
            let is_all_text = event.text_bytes == Some(event.last_text.len() as u64);
            if is_all_text && !event.last_text.is_empty() && !event.has_counts && !self.wants_model {
                self.sole_text = Some(event.last_text);
            }
        }
    }

    /// The first `length` bytes of `rest`, which starts at `at` in the chunk, are part of a string or number.
    #[inline]
    fn keep(&mut self, rest: &[u8], at: usize, length: usize, found: &mut Findings) {
        match self.next {
            Next::Value(Meaning::Other | Meaning::Object(_)) => {}
            Next::Value(Meaning::Model) => found.names.push((at..at + length, false)),
            Next::Value(Meaning::Output) => *self.event.text_bytes.get_or_insert(0) += length as u64,
            _ => self
                .text
                .extend_from_slice(rest.get(..length.min(ID_BYTES - self.text.len())).unwrap_or_default()),
        }
    }

    fn end_text(&mut self, found: &mut Findings) {
        self.within = Within::Structure;
        match std::mem::replace(&mut self.next, OTHER) {
            Next::Key => self.next = Next::Value(self.read_key(found)),
            Next::Value(meaning) => self.read_value(meaning, found),
        }
    }

    /// What the key that has just been read says of its value.
    fn read_key(&mut self, found: &mut Findings) -> Meaning {
        let Some(&scope) = self.scopes.last() else { return Meaning::Other };
        if scope == Scope::Root && keys::carries_output(&self.text) {
            self.event.has_output = true;
        }
        match keys::meaning(scope, &self.text) {
            Meaning::Id if !self.wants_id => Meaning::Other,
            Meaning::Model => {
                found.names_model = true;
                if self.wants_model { Meaning::Model } else { Meaning::Other }
            }
            Meaning::Role => {
                self.event.names_role = true;
                Meaning::Other
            }
            Meaning::PromptProgress => {
                self.event.is_progress = true;
                found.has_progress = true;
                Meaning::Other
            }
            meaning => meaning,
        }
    }

    fn read_value(&mut self, meaning: Meaning, found: &mut Findings) {
        let text = self.text.as_slice();
        let number = || str::from_utf8(text).ok()?.trim().parse::<f64>().ok();
        match (meaning, text) {
            (Meaning::Number(name), _) => {
                self.event.has_counts = true;
                if let Some(value) = number().filter(|&value| value >= 0.0) {
                    found.set(name, value as u64);
                }
            }
            (Meaning::Id, _) => {
                found.id = id_hash(text);
                self.wants_id = false;
            }
            (Meaning::Error, [_, ..])
            | (Meaning::Kind | Meaning::FinishReason, b"error" | b"response.failed") => {
                self.event.is_error = true;
            }
            (Meaning::Kind | Meaning::FinishReason, b"abort") => self.event.is_abort = true,
            (Meaning::FinishReason, [_, ..])
            | (
                Meaning::Kind,
                b"message_stop" | b"response.completed" | b"response.incomplete" | b"stop" | b"length",
            ) => {
                found.has_ended = true;
                self.event.has_more_than_text = true;
            }
            (Meaning::ErrorCode, _) => {
                let status = number().filter(|status| (400.0..600.0).contains(status));
                let status = status.map(|status| status as u16).or(keys::status_of(text));
                self.event.error_status = status.or(self.event.error_status);
            }
            (Meaning::ErrorKind, _) => {
                self.event.error_status = self.event.error_status.or(keys::status_of(text));
            }
            _ => {}
        }
    }
}
