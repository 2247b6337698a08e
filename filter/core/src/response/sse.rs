//! Finds the data in a stream of server-sent events.

use memchr::memchr2;

use super::findings::Findings;
use super::json::Scanner;

const DATA: &[u8] = b"data:";

#[derive(Clone, Copy)]
enum Place {
    /// This many bytes into a line that may still turn out to be data.
    Start(usize),
    Data,
    Other,
}

pub(super) struct Lines {
    place: Place,
    /// The last line ended in a carriage return, so a line feed now belongs to it.
    after_return: bool,
    has_events: bool,
}

impl Default for Lines {
    fn default() -> Self {
        Self { place: Place::Start(0), after_return: false, has_events: false }
    }
}

impl Lines {
    /// Whether some line was data or a comment, as in a stream of events.
    pub fn has_events(&self) -> bool {
        self.has_events
    }

    pub fn feed(&mut self, chunk: &[u8], mut at: usize, json: &mut Scanner, found: &mut Findings) {
        while let Some(rest @ &[byte, ..]) = chunk.get(at..) {
            let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
            match (self.place, byte) {
                (_, b'\n') if after_return => {}
                (Place::Start(0), b'\n' | b'\r') => json.reset(),
                (_, b'\n' | b'\r') => self.place = Place::Start(0),
                (Place::Start(0), b':') => {
                    self.has_events = true;
                    self.place = Place::Other;
                }
                (Place::Start(matched), _) if DATA.get(matched) != Some(&byte) => self.place = Place::Other,
                (Place::Start(matched), _) => {
                    self.place =
                        if matched + 1 == DATA.len() { Place::Data } else { Place::Start(matched + 1) }
                }
                (place, _) => {
                    let end = at + memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
                    if let (Place::Data, Some(through_line)) = (place, chunk.get(..end)) {
                        self.has_events = true;
                        json.feed(through_line, at, found);
                    }
                    at = end;
                    continue;
                }
            }
            at += 1;
        }
    }
}
