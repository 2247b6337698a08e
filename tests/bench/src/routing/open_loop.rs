//! Generated conversations as traces, in which each turn comes at a fixed time.

use fastrand::Rng;
use podpick_measure::generated::{AGENTS, CHATS, Kind, LONG_OUTPUTS};
use podpick_measure::trace::Request;
use podpick_replay::setup::PODS;
use podpick_replay::trace::{BYTES_PER_TOKEN, Half, Trace};

/// An answer is taken to come at this pace.
const SECONDS_PER_OUTPUT_TOKEN: f64 = 0.03;

pub struct OpenLoop {
    name: &'static str,
    kind: Kind,
    /// Requests a second for each engine.
    rate: f64,
    conversations: usize,
    longest_pause: f64,
}

impl OpenLoop {
    pub const AGENTS: Self =
        Self { name: "generated agents", kind: AGENTS, rate: 0.2, conversations: 200, longest_pause: 60.0 };
    pub const CHATS: Self =
        Self { name: "generated chats", kind: CHATS, rate: 2.0, conversations: 2500, longest_pause: 90.0 };
    pub const LONG_OUTPUTS: Self = Self {
        name: "generated long outputs",
        kind: LONG_OUTPUTS,
        rate: 0.25,
        conversations: 900,
        longest_pause: 90.0,
    };

    /// For this many engines. Each half has conversations of its own.
    pub fn trace(&self, half: Half, engines: usize) -> Trace {
        let rng = &mut Rng::with_seed(half as u64);
        let count = (self.conversations * engines / PODS) as u64;
        let conversations: Vec<_> = (0..count).map(|number| self.kind.conversation(number, rng)).collect();
        let seconds = conversations.iter().map(Vec::len).sum::<usize>() as f64 / (self.rate * engines as f64);
        let mut requests = Vec::new();
        for turns in conversations {
            let mut at = rng.f64() * seconds;
            for turn in turns {
                let answering = turn.output_length as f64 * SECONDS_PER_OUTPUT_TOKEN;
                if at < seconds {
                    // Each seed spreads the requests of one second in its own way.
                    requests.push(Request { timestamp: at.floor() * 1e3, ..turn });
                }
                at += answering + rng.f64() * self.longest_pause;
            }
        }
        Trace::new(self.name, self.rate, requests, BYTES_PER_TOKEN)
    }
}
