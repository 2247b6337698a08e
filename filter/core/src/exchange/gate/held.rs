//! The start of a response, which the gate keeps until that shows whether the pod is serving the request.

use crate::response::outcome::Outcome;
use crate::response::{Format, Reader};

/// Opening events can repeat a request's tools and instructions. With more than this, the response goes on unjudged.
const MAX_HELD_BYTES: usize = 256 << 10;

pub enum Verdict {
    Wait,
    Pass,
    Failed(Outcome),
}

pub struct Held {
    reader: Reader,
    bytes: Vec<u8>,
}

impl Held {
    pub fn new(format: Format) -> Self {
        Self { reader: Reader::new(format, None), bytes: Vec::new() }
    }

    /// Keeps `chunk` only if the verdict is to wait.
    pub fn feed(&mut self, chunk: &[u8], end: bool) -> Verdict {
        self.reader.feed(chunk);
        let outcome = if end { Some(self.reader.outcome_at_end()) } else { self.reader.error() };
        match outcome {
            Some(outcome) if outcome.may_be_the_pods_fault() => Verdict::Failed(outcome),
            Some(_) => Verdict::Pass,
            None if self.reader.has_begun() || self.bytes.len() + chunk.len() > MAX_HELD_BYTES => {
                Verdict::Pass
            }
            None => {
                self.bytes.extend_from_slice(chunk);
                Verdict::Wait
            }
        }
    }

    pub fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }
}
