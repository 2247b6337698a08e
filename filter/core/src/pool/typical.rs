//! The pool's usual request, as its latest ones show it.

use crate::learned::{Fading, Learned};
use crate::pod::Typical;
use crate::shared::PoolTraffic;

/// Until requests have ended, one is taken to hold its slot for this many seconds.
const FIRST_HOLD: f64 = 1.0;
/// A client can keep its request open for as long as it likes.
const LONGEST_HOLD: f64 = 600.0;

#[derive(Default)]
pub struct Requests {
    tokens: Learned,
    uncached: Learned,
    prefill: Learned,
    /// The seconds for which slots were held, against the requests that were answered in them. So it needs no first
    /// token to tell a wait from work.
    hold: Learned,
    /// Worked out once, since each pick needs it for each pod.
    typical: Option<Typical>,
}

impl Requests {
    pub fn typical(&self) -> Typical {
        self.typical.unwrap_or(Typical { hold: FIRST_HOLD, ..Typical::default() })
    }

    /// A request of this size has been sent to a pod.
    pub fn observe(&mut self, tokens: f64, uncached: f64, prefill: f64) {
        self.tokens.add(tokens, 1.0);
        self.uncached.add(uncached, 1.0);
        self.prefill.add(prefill, 1.0);
        self.update();
    }

    pub fn observe_answer(&mut self) {
        self.hold.add(0.0, 1.0);
    }

    /// Since the last call, slots have been held for `held` seconds in all.
    pub fn refresh(&mut self, fading: Fading, held: f64) {
        self.hold.add(held, 0.0);
        for learned in [&mut self.tokens, &mut self.uncached, &mut self.prefill, &mut self.hold] {
            learned.fade(fading);
        }
        self.update();
    }

    pub fn export(&self, saved: &mut PoolTraffic) {
        saved.tokens = self.tokens.export();
        saved.uncached = self.uncached.export();
        saved.prefill = self.prefill.export();
        saved.hold = self.hold.export();
    }

    pub fn import(&mut self, saved: &PoolTraffic) {
        self.tokens.import(saved.tokens);
        self.uncached.import(saved.uncached);
        self.prefill.import(saved.prefill);
        self.hold.import(saved.hold);
        self.update();
    }

    fn update(&mut self) {
        let [tokens, uncached, prefill] =
            [self.tokens, self.uncached, self.prefill].map(|mean| mean.mean().unwrap_or(0.0));
        let hold = self.hold.mean_from(FIRST_HOLD, 1.0).min(LONGEST_HOLD);
        self.typical = Some(Typical { tokens, uncached, prefill, hold });
    }
}
