//! How long a pool's requests usually wait for the first sign of their response.

use crate::learned::{Fading, Learned};
use crate::{Micros, SECOND};

/// A client can make its own wait as long as it likes, and must not keep hangs from being noticed.
const LONGEST_COUNTED: Micros = 60 * SECOND;
/// A wait is long once it is this many times what was to be expected.
pub const LONG_WAIT_FACTOR: Micros = 4;

#[derive(Default)]
pub struct Waits {
    for_first_token: Learned,
    for_whole_response: Learned,
}

impl Waits {
    pub fn observe(&mut self, streams: bool, wait: Micros) {
        let usual = if streams { &mut self.for_first_token } else { &mut self.for_whole_response };
        usual.add(wait.min(LONGEST_COUNTED) as f64, 1.0);
    }

    /// A wait that few requests have. `None` unless a request of this kind has lately been answered.
    pub fn long(&self, streams: bool) -> Option<Micros> {
        let usual = if streams { self.for_first_token } else { self.for_whole_response };
        usual.mean().map(|usual| usual as Micros * LONG_WAIT_FACTOR)
    }

    pub fn fade(&mut self, fading: Fading) {
        self.for_first_token.fade(fading);
        self.for_whole_response.fade(fading);
    }
}
