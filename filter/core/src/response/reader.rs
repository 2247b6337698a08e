//! Tells a response's framing by its first bytes, feeds the reader for that, and sums up what was found.

use super::findings::{Findings, MAX_TOKENS, Number};
use super::grpc::{self, ProtoTable};
use super::outcome::{Outcome, OutcomeKind};
use super::{json, sse};
use crate::event::Usage;
use crate::request::prompt::BYTES_PER_TOKEN;

/// What a JSON response has besides its text, roughly.
const ENVELOPE_BYTES: u64 = 200;
/// A count of the output is out of date if more events than this have ended since, its own included.
const TRAILING_EVENTS: u32 = 3;
/// An event has several tokens under speculative decoding. Text with more bytes to an event than this shows that.
const MOST_BYTES_PER_TOKEN: u64 = 8;

#[derive(Clone, Copy)]
pub enum Format {
    /// One JSON object, a list of them, or server-sent events. If `stored`, later requests can name its id.
    Json {
        stored: bool,
    },
    /// The same, on Anthropic's API.
    Messages,
    /// One JSON object on each line, as Ollama streams.
    Lines,
    Grpc(ProtoTable),
}

enum Framing {
    /// Nothing but whitespace has come. The first other byte tells JSON from events.
    Unknown,
    /// One object, or a list of them.
    Object,
    Lines,
    Events(sse::Lines),
    Grpc(grpc::Frames),
}

pub struct Reader {
    framing: Framing,
    json: json::Scanner,
    found: Findings,
    bytes: u64,
    may_omit_miss: bool,
    /// The name to put in place of the response's model, escaped for JSON.
    model: Option<String>,
}

impl Reader {
    /// With `model`, the response's own name for its model is replaced by that.
    pub fn new(format: Format, model: Option<&str>) -> Self {
        let (framing, stored) = match format {
            Format::Json { stored } => (Framing::Unknown, stored),
            Format::Messages => (Framing::Unknown, false),
            Format::Lines => (Framing::Lines, false),
            Format::Grpc(table) => (Framing::Grpc(grpc::Frames::new(table)), false),
        };
        let quoted = model.map(|model| serde_json::Value::from(model).to_string());
        let model = quoted.and_then(|quoted| Some(quoted.get(1..quoted.len() - 1)?.to_owned()));
        Self {
            framing,
            json: json::Scanner::new(stored, model.is_some()),
            found: Findings::default(),
            bytes: 0,
            may_omit_miss: matches!(format, Format::Messages),
            model,
        }
    }

    /// Returns what to send in place of `chunk`, if it must change.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        self.bytes += chunk.len() as u64;
        let mut start = 0;
        if let Framing::Unknown = self.framing {
            start = chunk.iter().position(|byte| !byte.is_ascii_whitespace())?;
            self.framing = match chunk.get(start) {
                Some(b'{') => Framing::Object,
                Some(b'[') => {
                    self.json.expect_list();
                    Framing::Object
                }
                _ => Framing::Events(sse::Lines::default()),
            };
        }
        match &mut self.framing {
            Framing::Unknown | Framing::Object => self.json.feed(chunk, start, &mut self.found),
            Framing::Lines => {
                for end in memchr::memchr_iter(b'\n', chunk) {
                    self.json.feed(chunk.get(..end)?, start, &mut self.found);
                    self.json.reset();
                    start = end + 1;
                }
                self.json.feed(chunk, start, &mut self.found);
            }
            Framing::Events(lines) => lines.feed(chunk, start, &mut self.json, &mut self.found),
            Framing::Grpc(frames) => frames.feed(chunk, &mut self.found),
        }
        if self.found.names.is_empty() {
            return None;
        }
        let model = self.model.as_ref()?;
        let (mut changed, mut kept_from) = (Vec::with_capacity(chunk.len() + model.len()), 0);
        for (range, starts) in self.found.names.drain(..) {
            changed.extend_from_slice(chunk.get(kept_from..range.start)?);
            changed.extend_from_slice(if starts { model.as_bytes() } else { &[] });
            kept_from = range.end;
        }
        changed.extend_from_slice(chunk.get(kept_from..)?);
        Some(changed)
    }

    /// A stream can open with events that come before any token.
    pub fn has_token(&self) -> bool {
        self.found.events > self.found.opening_events && !matches!(self.framing, Framing::Object)
    }

    /// Whether the response has something that the client is waiting to see.
    pub fn has_begun(&self) -> bool {
        self.has_token() || self.found.has_progress || matches!(self.framing, Framing::Object)
    }

    /// The outcome, if the response has reported an error.
    pub fn error(&self) -> Option<Outcome> {
        self.found.error_status.map(Outcome::of_error)
    }

    /// Whether all of the output has come, though the HTTP response may go on.
    pub fn has_ended(&self) -> bool {
        match self.framing {
            Framing::Object => self.found.has_object,
            _ => self.found.has_ended,
        }
    }

    /// The outcome, if the response stops here. A proxy in front of the engine can end a cut stream properly.
    pub fn outcome_at_end(&self) -> Outcome {
        let found = &self.found;
        let is_whole = match &self.framing {
            Framing::Unknown => false,
            Framing::Object | Framing::Lines => self.has_ended(),
            // The trailers judge a gRPC call.
            Framing::Grpc(_) => true,
            // It is in some format that we do not know.
            Framing::Events(lines) if !lines.has_events() => true,
            Framing::Events(_) => {
                let is_counted = found.get(Number::Predicted).is_some() || found.get(Number::Total).is_some();
                is_counted || (found.has_ended && found.events > found.opening_events)
            }
        };
        let is_hollow = found.events == 0 && !found.names_model && found.numbers.iter().all(Option::is_none);
        let delivered = Outcome { is_hollow, ..OutcomeKind::Delivered.into() };
        self.error().unwrap_or(if is_whole { delivered } else { OutcomeKind::Cut.into() })
    }

    /// The hash of the id under which the response is stored, once.
    pub fn take_id(&mut self) -> Option<u64> {
        self.found.id.take()
    }

    pub fn usage(&self) -> Usage {
        let (found, get) = (&self.found, |number| self.found.get(number));
        let is_current = found.events - found.events_when_counted <= TRAILING_EVENTS;
        let output = if is_current { get(Number::Output).or(get(Number::Predicted)) } else { None };
        let cached = get(Number::Cached).unwrap_or(0);
        let prompt = found
            .prompt()
            .or_else(|| get(Number::Total)?.checked_sub(output.unwrap_or(0)))
            .or_else(|| Some(get(Number::Computed)? + cached));
        let estimated_output = match self.framing {
            _ if output.is_some() || found.events == 0 => 0,
            Framing::Object => (self.bytes.saturating_sub(ENVELOPE_BYTES) / u64::from(BYTES_PER_TOKEN))
                .clamp(1, MAX_TOKENS) as u32,
            // An embedding is one message, with a count of its prompt and no output.
            Framing::Grpc(_) if found.events == 1 && prompt.is_some() => 0,
            _ if found.output_bytes > u64::from(found.events) * MOST_BYTES_PER_TOKEN => {
                (found.output_bytes / u64::from(BYTES_PER_TOKEN)).min(MAX_TOKENS) as u32
            }
            _ => found.events - found.empty_events,
        };
        let cached = get(Number::Cached).or(get(Number::CacheRead));
        Usage {
            prompt,
            output,
            cached,
            estimated_output,
            may_omit_miss: self.may_omit_miss,
            items: found.items,
        }
    }
}
