//! What the readers have found in a response so far.

use std::ops::Range;

use xxhash_rust::xxh3::xxh3_64;

/// Ids are compared by this many leading bytes.
pub(super) const ID_BYTES: usize = 128;
/// No request has more tokens. A count that says so is broken.
pub(super) const MAX_TOKENS: u64 = 1 << 28;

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
pub(super) struct Findings {
    pub numbers: [Option<u32>; 8],
    /// The parts of the prompt's count in the usage object being read. Anthropic's API gives it in three.
    prompt_parts: [u32; 3],
    /// The largest sum of those parts in any one usage object.
    pub whole_prompt: u32,
    /// A JSON object has come whole, with output or without.
    pub has_object: bool,
    /// The length of the output's text, as JSON spells it.
    pub output_bytes: u64,
    /// The server has said that the output is complete.
    pub has_ended: bool,
    /// The code of the first error that the response reported.
    pub error_status: Option<u16>,
    /// The events or messages that carried output, and how many had when the output was last counted.
    pub events: u32,
    pub events_when_counted: u32,
    /// Those of `events` whose text was empty, such as the one that only names the role.
    pub empty_events: u32,
    /// Those of `events` that only name the role. A server may send one before its prefill.
    pub opening_events: u32,
    /// The server has reported on its prefill.
    pub has_progress: bool,
    pub names_model: bool,
    pub id: Option<u64>,
    /// The parts of this chunk that belong to the model's name, and whether it starts in each.
    pub names: Vec<(Range<usize>, bool)>,
}

impl Findings {
    /// Counts only grow within a response, and some servers repeat them as 0.
    pub fn set(&mut self, number: Number, value: u64) {
        if value <= MAX_TOKENS
            && let Some(known) = self.numbers.get_mut(number as usize)
        {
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

    /// Counts an event that carried output. `text_bytes` is `None` if it had no place for text.
    pub fn add_output(&mut self, text_bytes: Option<u64>) {
        self.events = self.events.saturating_add(1);
        self.empty_events = self.empty_events.saturating_add((text_bytes == Some(0)).into());
        self.output_bytes += text_bytes.unwrap_or(0);
    }

    /// vLLM gives the whole prompt as `input_tokens` at the start of a stream, and in three parts at its end.
    pub fn end_usage(&mut self) {
        let sum = std::mem::take(&mut self.prompt_parts).iter().sum();
        self.whole_prompt = self.whole_prompt.max(sum);
    }

    pub fn get(&self, number: Number) -> Option<u32> {
        *self.numbers.get(number as usize)?
    }
}

/// How requests and responses agree on an id. `None` if it is empty.
pub fn id_hash(id: &[u8]) -> Option<u64> {
    id.chunks(ID_BYTES).next().map(xxh3_64)
}
