//! The latest events that a picker has sent or been sent. An upgrade replaces the controller and the pickers together, so the
//! old pickers give these to the new controller, and the new ones learn from them where each conversation is.

use std::collections::VecDeque;

use podpick_wire::stream::Relayed;

/// Enough for some thousands of requests.
const MOST_BYTES: usize = 4 << 20;

#[derive(Default)]
pub struct Past {
    /// Oldest first.
    batches: VecDeque<Relayed>,
    bytes: usize,
}

impl Past {
    /// The picker's own events have the origin 0.
    pub fn keep(&mut self, origin: u64, events: &[u8]) {
        if events.is_empty() {
            return;
        }
        self.bytes += events.len() + size_of::<Relayed>();
        self.batches.push_back(Relayed { origin, events: events.to_vec(), ..Relayed::default() });
        while let Some(oldest) = self.batches.pop_front_if(|_| self.bytes > MOST_BYTES) {
            self.bytes -= oldest.events.len() + size_of::<Relayed>();
        }
    }

    pub fn batches(&self) -> Vec<Relayed> {
        self.batches.iter().cloned().collect()
    }
}
