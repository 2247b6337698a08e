//! Reads a response as it passes, for its first token, its outcome, its token counts and its id.
//!
//! Every reader here is a state machine that takes bytes as they come. Nothing is held back, and where the
//! chunks are cut makes no difference.

mod grpc;
mod json;
mod keys;
mod sse;
#[cfg(test)]
mod tests;

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

pub use self::grpc::ProtoTable;
use crate::event::Usage;
use crate::outcome::{Outcome, OutcomeKind};
use crate::prompt::BYTES_PER_TOKEN;

/// Ids are compared by this many leading bytes.
const ID_BYTES: usize = 128;
/// No request has more tokens. A count that says so is broken.
const MAX_TOKENS: u64 = 1 << 28;
/// What a JSON response has besides its text, roughly.
const ENVELOPE_BYTES: u64 = 200;
/// A count of the output is out of date if more events than this have ended since, its own included.
const TRAILING_EVENTS: u32 = 3;
/// An event has several tokens under speculative decoding. Text with more bytes to an event than this shows that.
const MOST_BYTES_PER_TOKEN: u64 = 8;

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
    /// The parts of the prompt's count in the usage object being read. Anthropic's API gives it in three.
    prompt_parts: [u32; 3],
    /// The largest sum of those parts in any one usage object.
    whole_prompt: u32,
    /// The JSON objects that have come whole, with output or without.
    objects: u32,
    /// The length of the output's text, as JSON spells it.
    output_bytes: u64,
    /// The server has said that the output is complete.
    has_ended: bool,
    /// The code of the first error that the response reported.
    error_status: Option<u16>,
    /// The events or messages that carried output, and how many had when the output was last counted.
    events: u32,
    events_when_counted: u32,
    /// Those of `events` whose text was empty, such as the one that only names the role.
    empty_events: u32,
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
            let [input, read, written] = &mut self.prompt_parts;
            match number {
                Number::Prompt => *input = value as u32,
                Number::CacheRead => *read = value as u32,
                Number::CacheWritten => *written = value as u32,
                _ => {}
            }
        }
    }

    /// vLLM gives the whole prompt as `input_tokens` at the start of a stream, and in three parts at its end.
    fn end_usage(&mut self) {
        let sum = std::mem::take(&mut self.prompt_parts).iter().sum();
        self.whole_prompt = self.whole_prompt.max(sum);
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
        self.found.events > 0 && !matches!(self.framing, Framing::Object)
    }

    /// The outcome, if the response has reported an error.
    pub fn error(&self) -> Option<Outcome> {
        self.found.error_status.map(Outcome::of_error)
    }

    /// Whether all of the output has come, though the HTTP response may go on.
    pub fn has_ended(&self) -> bool {
        match self.framing {
            Framing::Object => self.found.objects > 0,
            _ => self.found.has_ended,
        }
    }

    /// The outcome, if the response stops here. A proxy in front of the engine can end a cut stream properly.
    pub fn outcome_at_end(&self) -> Outcome {
        let found = &self.found;
        let is_whole = match &self.framing {
            Framing::Unknown => false,
            Framing::Object => self.has_ended(),
            // The trailers judge a gRPC call.
            Framing::Grpc(_) => true,
            // It is in some format that we do not know.
            Framing::Events(lines) if !lines.has_events() => true,
            Framing::Events(_) => {
                let is_counted = found.get(Number::Predicted).is_some() || found.get(Number::Total).is_some();
                is_counted || (found.has_ended && found.events > 0)
            }
        };
        self.error().unwrap_or(if is_whole { OutcomeKind::Delivered } else { OutcomeKind::Cut }.into())
    }

    /// The hash of the id under which the response is stored, once.
    pub fn take_id(&mut self) -> Option<u64> {
        self.found.id.take()
    }

    pub fn usage(&self) -> Usage {
        let (found, get) = (&self.found, |number| self.found.get(number));
        let is_current = found.events - found.events_when_counted <= TRAILING_EVENTS;
        let output = get(Number::Output).or(get(Number::Predicted)).filter(|_| is_current);
        let cached = get(Number::Cached).unwrap_or(0);
        let prompt = (get(Number::Prompt).map(|prompt| prompt.max(found.whole_prompt)))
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
        Usage { prompt, output, cached: get(Number::Cached).or(get(Number::CacheRead)), estimated_output }
    }
}

/// How requests and responses agree on an id. `None` if it is empty.
pub fn id_hash(id: &[u8]) -> Option<u64> {
    id.chunks(ID_BYTES).next().map(xxh3_64)
}
