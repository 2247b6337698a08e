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
    /// The sums over the items so far, in a response that is a list.
    sums: [Option<u32>; 8],
    pub items: u32,
    /// The parts of the prompt's count in the usage object being read. Anthropic's API gives it in three.
    stated_parts: [Option<u32>; 3],
    /// The same, as the usage objects before it have left them.
    prompt_parts: [u32; 3],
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
            let [input, read, written] = &mut self.stated_parts;
            match number {
                Number::Prompt => *input = Some(value as u32),
                Number::CacheRead => *read = Some(value as u32),
                Number::CacheWritten => *written = Some(value as u32),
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

    /// A later count of the prompt corrects an earlier one. A stream on Anthropic's API starts with an estimate under
    /// Ollama, and under vLLM with the whole prompt in the place of one part.
    pub fn end_usage(&mut self) {
        let stated = std::mem::take(&mut self.stated_parts);
        if stated.iter().flatten().any(|&tokens| tokens > 0) {
            for (part, stated) in self.prompt_parts.iter_mut().zip(stated) {
                *part = stated.unwrap_or(*part);
            }
        }
    }

    pub fn prompt(&self) -> Option<u32> {
        let in_parts: u32 = self.prompt_parts.iter().sum();
        self.get(Number::Prompt).map(|outside_usage| if in_parts > 0 { in_parts } else { outside_usage })
    }

    pub fn end_item(&mut self) {
        if let (Some(whole), Some(number)) = (self.prompt(), self.numbers.get_mut(Number::Prompt as usize)) {
            *number = Some(whole);
        }
        for (sum, number) in self.sums.iter_mut().zip(std::mem::take(&mut self.numbers)) {
            if let Some(number) = number {
                *sum = Some((sum.unwrap_or(0) + number).min(MAX_TOKENS as u32));
            }
        }
        self.prompt_parts = [0; 3];
        self.items = self.items.saturating_add(1);
    }

    pub fn end_list(&mut self) {
        self.numbers = self.sums;
        self.events_when_counted = self.events;
        self.has_object = true;
    }

    pub fn get(&self, number: Number) -> Option<u32> {
        *self.numbers.get(number as usize)?
    }
}

/// How requests and responses agree on an id. `None` if it is empty.
pub fn id_hash(id: &[u8]) -> Option<u64> {
    id.chunks(ID_BYTES).next().map(xxh3_64)
}
