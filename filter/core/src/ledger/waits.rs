//! How long a pool's requests usually wait for the first sign of their response.

use crate::{Micros, SECOND};

/// A new wait has this fraction of the weight, so the mean follows about the last twenty.
const SMOOTHING: Micros = 20;
/// A client can make its own wait as long as it likes, and must not keep hangs from being noticed.
const LONGEST_COUNTED: Micros = 60 * SECOND;
/// A wait is long once it is this many times what was to be expected.
pub const LONG_WAIT_FACTOR: Micros = 4;

#[derive(Default)]
pub struct Waits {
    for_first_token: Option<Micros>,
    for_whole_response: Option<Micros>,
}

impl Waits {
    pub fn observe(&mut self, streams: bool, wait: Micros) {
        let usual = if streams { &mut self.for_first_token } else { &mut self.for_whole_response };
        let wait = wait.min(LONGEST_COUNTED);
        let before = usual.unwrap_or(wait);
        *usual = Some(before - before / SMOOTHING + wait / SMOOTHING);
    }

    /// A wait that few requests have. `None` until a request of this kind has been answered.
    pub fn long(&self, streams: bool) -> Option<Micros> {
        let usual = if streams { self.for_first_token } else { self.for_whole_response };
        usual.map(|usual| usual * LONG_WAIT_FACTOR)
    }
}
