//! Finds the data in a stream of server-sent events.

use memchr::memchr2;

use super::findings::Findings;
use super::json::Scanner;
use super::pattern::Pattern;

const DATA: &[u8] = b"data:";

#[derive(Clone, Copy, Default)]
enum Place {
    /// The next byte starts an event.
    #[default]
    BetweenEvents,
    /// This many bytes into a line that may still turn out to be data.
    Start(usize),
    Data,
    Other,
}

#[derive(Default)]
pub(super) struct Lines {
    place: Place,
    /// The last line ended in a carriage return, so a line feed now belongs to it.
    after_return: bool,
    has_events: bool,
    /// That of the latest event which had nothing of interest but its text.
    pattern: Pattern,
}

impl Lines {
    /// Whether some line was data or a comment, as in a stream of events.
    pub fn has_events(&self) -> bool {
        self.has_events
    }

    pub fn feed(&mut self, chunk: &[u8], mut at: usize, json: &mut Scanner, found: &mut Findings) {
        // Where the current event began, if that was in this chunk.
        let mut event_start = None;
        while let Some(rest @ &[byte, ..]) = chunk.get(at..) {
            if let Place::BetweenEvents = self.place {
                if let Some(repeat) = self.pattern.find(rest) {
                    found.add_output(Some(repeat.text_bytes as u64));
                    at += repeat.event_bytes;
                    continue;
                }
                self.place = Place::Start(0);
                event_start = Some(at);
            }
            let after_return = std::mem::replace(&mut self.after_return, byte == b'\r');
            match (self.place, byte) {
                (_, b'\n') if after_return => {}
                (Place::Start(0), b'\n') => {
                    if let (Some(start), Some(text)) = (event_start, json.sole_text())
                        && let Some(event) = chunk.get(start..=at)
                    {
                        self.pattern.learn(event, text.start - start..text.end - start);
                    }
                    json.reset();
                    self.place = Place::BetweenEvents;
                }
                // A line feed may follow, so this is no clear end of an event for a pattern.
                (Place::Start(0), b'\r') => {
                    json.reset();
                    event_start = None;
                }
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
