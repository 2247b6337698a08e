//! Reads a response as it passes, for its token counts, its first token and its id.
//!
//! Every reader here is a state machine that takes bytes as they come. Nothing is held back, and where the
//! chunks are cut makes no difference.

mod grpc;
mod json;
mod sse;
#[cfg(test)]
mod tests;

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

pub use self::grpc::ProtoTable;
use crate::event::Usage;
use crate::prompt::BYTES_PER_TOKEN;

/// Ids are compared by this many leading bytes.
const ID_BYTES: usize = 128;
/// No request has more tokens. A count that says so is broken.
const MAX_TOKENS: u64 = 1 << 28;
/// What a JSON response has besides its text, roughly.
const ENVELOPE_BYTES: u64 = 200;
/// A count of the output is out of date if more tokens than this came after it.
const TRAILING_EVENTS: u32 = 2;

#[derive(Clone, Copy)]
pub enum Format {
    /// One JSON object, or server-sent events. If `stored`, later requests can name its id.
    Json {
        stored: bool,
    },
    Grpc(ProtoTable),
}

/// The numbers that servers report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Number {
    Prompt,
    Output,
    Cached,
    Total,
    /// Anthropic's, which its prompt count leaves out.
    CacheRead,
    CacheWritten,
    /// llama.cpp's timings, which it sends even without `usage`.
    Computed,
    Predicted,
}

/// What has been read so far.
#[derive(Default)]
struct Found {
    numbers: [Option<u32>; 8],
    /// The events or messages that carried output, and how many had when the output was last counted.
    events: u32,
    events_when_counted: u32,
    id: Option<u64>,
    /// The parts of this chunk that belong to the model's name, and whether it starts in each.
    names: Vec<(Range<usize>, bool)>,
}

impl Found {
    /// Counts only grow within a response, and some servers repeat them as 0.
    fn set(&mut self, number: Number, value: u64) {
        if let Some(known) = self.numbers.get_mut(number as usize).filter(|_| value <= MAX_TOKENS) {
            *known = (*known).max(Some(value as u32));
            if matches!(number, Number::Output | Number::Predicted) {
                self.events_when_counted = self.events;
            }
        }
    }

    fn get(&self, number: Number) -> Option<u32> {
        *self.numbers.get(number as usize)?
    }
}

enum Framing {
    /// Nothing but whitespace has come. The first other byte tells JSON from events.
    Unknown,
    Object,
    Events(sse::Lines),
    Grpc(grpc::Frames),
}

pub struct Reader {
    framing: Framing,
    json: json::Scanner,
    found: Found,
    bytes: u64,
    /// The name to put in place of the response's model, escaped for JSON.
    model: Option<String>,
}

impl Reader {
    /// With `model`, the response's own name for its model is replaced by that.
    pub fn new(format: Format, model: Option<&str>) -> Self {
        let (framing, stored) = match format {
            Format::Json { stored } => (Framing::Unknown, stored),
            Format::Grpc(table) => (Framing::Grpc(grpc::Frames::new(table)), false),
        };
        let quoted = model.map(|model| serde_json::Value::from(model).to_string());
        let model = quoted.and_then(|quoted| Some(quoted.get(1..quoted.len() - 1)?.to_owned()));
        Self {
            framing,
            json: json::Scanner::new(stored, model.is_some()),
            found: Found::default(),
            bytes: 0,
            model,
        }
    }

    /// Returns what to send in place of `chunk`, if it must change.
    pub fn feed(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        self.bytes += chunk.len() as u64;
        let mut start = 0;
        if let Framing::Unknown = self.framing {
            start = chunk.iter().position(|byte| !byte.is_ascii_whitespace())?;
            self.framing = if chunk.get(start) == Some(&b'{') {
                Framing::Object
            } else {
                Framing::Events(sse::Lines::default())
            };
        }
        match &mut self.framing {
            Framing::Unknown | Framing::Object => self.json.feed(chunk, start, &mut self.found),
            Framing::Events(lines) => lines.feed(chunk, start, &mut self.json, &mut self.found),
            Framing::Grpc(frames) => frames.feed(chunk, &mut self.found),
        }
        let model = self.model.as_ref().filter(|_| !self.found.names.is_empty())?;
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
        self.found.events > 0 || matches!(self.framing, Framing::Object)
    }

    /// The hash of the id under which the response is stored, once.
    pub fn take_id(&mut self) -> Option<u64> {
        self.found.id.take()
    }

    pub fn usage(&self) -> Usage {
        let (found, get) = (&self.found, |number| self.found.get(number));
        let is_current = found.events - found.events_when_counted <= TRAILING_EVENTS;
        let output = get(Number::Output).or(get(Number::Predicted)).filter(|_| is_current);
        let [read, written, cached] =
            [Number::CacheRead, Number::CacheWritten, Number::Cached].map(|number| get(number).unwrap_or(0));
        let prompt = (get(Number::Prompt).map(|prompt| prompt + read + written))
            .or_else(|| get(Number::Total)?.checked_sub(output.unwrap_or(0)))
            .or_else(|| Some(get(Number::Computed)? + cached));
        let estimated_output = match self.framing {
            _ if output.is_some() || found.events == 0 => 0,
            Framing::Object => (self.bytes.saturating_sub(ENVELOPE_BYTES) / u64::from(BYTES_PER_TOKEN))
                .clamp(1, MAX_TOKENS) as u32,
            // An embedding is one message, with a count of its prompt and no output.
            Framing::Grpc(_) if found.events == 1 && prompt.is_some() => 0,
            _ => found.events,
        };
        Usage { prompt, output, cached: get(Number::Cached).or(get(Number::CacheRead)), estimated_output }
    }
}

/// How requests and responses agree on an id. `None` if it is empty.
pub fn id_hash(id: &[u8]) -> Option<u64> {
    id.chunks(ID_BYTES).next().map(xxh3_64)
}
