//! How long a pool's requests usually wait for the first sign of their response.

use crate::Micros;

/// A new wait has this fraction of the weight, so the mean follows about the last twenty.
const SMOOTHING: Micros = 20;

#[derive(Default)]
pub struct Waits {
    for_first_token: Option<Micros>,
    for_whole_response: Option<Micros>,
}

impl Waits {
    pub fn observe(&mut self, streams: bool, wait: Micros) {
        let usual = if streams { &mut self.for_first_token } else { &mut self.for_whole_response };
        let before = usual.unwrap_or(wait);
        *usual = Some(before - before / SMOOTHING + wait / SMOOTHING);
    }

    /// `None` until a request of this kind has been answered.
    pub fn usual(&self, streams: bool) -> Option<Micros> {
        if streams { self.for_first_token } else { self.for_whole_response }
    }
}
