//! Fits a workload to the servers and to the length of a trial, and writes each round's script.

use fastrand::Rng;
use podpick_measure::stats::quantile;
use podpick_measure::trace::{self, BLOCK_TOKENS, Request};
use serde::Serialize;

use crate::prompts::Prompt;
use crate::servers::Servers;
use crate::trial::{Script, Session, Turn};
use crate::workloads::{Name, Workload};

/// In one trial, a server has the time to prefill at least this many mean prompts.
pub const PROMPTS_PER_TRIAL: f64 = 16.0;
/// No open loop sends a server more in a second, however fast it is.
const HIGHEST_RATE_PER_SERVER: f64 = 200.0;
/// No client of a closed loop sends more in a trial. With its pauses, an agent has the time for fewer.
const MOST_TURNS: usize = 100;
/// The context limit is to fit this share of the requests. The others are cut.
const FITTING_SHARE: f64 = 0.99;
/// A mean answer takes at most this share of a trial, and so does the longest pause between turns.
const ANSWER_SHARE: f64 = 1.0 / 30.0;
/// Agents, and shared documents, each get about this many requests in a trial.
const REQUESTS_PER_CONTEXT: f64 = 6.0;
/// Together they fill at most this share of the caches.
const CACHE_SHARE: f64 = 0.7;
const CONTEXTS_PER_SERVER: (f64, f64) = (2.0, 32.0);
/// Tokens are only estimated, and a server may add a template.
const CONTEXT_SHARE: f64 = 0.9;
/// Clients of a closed loop start over this share of a trial.
const RAMP_SHARE: f64 = 0.2;
const FEWEST_OUTPUT_TOKENS: usize = 4;

/// A workload's size, as users are told of it.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Size {
    pub mean_prompt_tokens: usize,
    pub mean_output_tokens: usize,
    #[serde(flatten)]
    pub pace: Pace,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Pace {
    /// Each sends its next request when it has the answer to its last.
    Agents(usize),
    RequestsPerSecond(f64),
}

pub struct Plan {
    pub workload: Workload,
    pub size: Size,
    seconds: f64,
    servers: usize,
    /// The agents, or the shared documents.
    contexts: usize,
    /// This many clients without pauses keep the servers full.
    pilot_clients: usize,
    block_words: usize,
    output_scale: f64,
    /// A prompt and its answer together, in words.
    longest: usize,
}

impl Plan {
    /// Unless it is a closed loop, it still needs [`Self::set_rate`].
    pub fn new(workload: Workload, servers: &Servers, seconds: f64) -> Self {
        let (sample, speed) = (workload.sample(), servers.speed);
        let mean = |length: fn(&Request) -> usize| {
            sample.iter().map(|request| length(request) as f64).sum::<f64>() / sample.len() as f64
        };
        let (prompt, output) = (mean(|request| request.input_length), mean(|request| request.output_length));
        let lengths = sample.iter().map(|request| request.input_length as f64 + request.output_length as f64);
        let long = quantile(&Vec::from_iter(lengths), FITTING_SHARE);
        let context = CONTEXT_SHARE * servers.context_tokens as f64;
        let cache = CACHE_SHARE * servers.cache_tokens as f64;
        let prefill = speed.prefill_tokens_per_second * seconds;
        let scale = 1f64
            .min(context / long)
            .min(cache / CONTEXTS_PER_SERVER.0 / prompt)
            .min(prefill / PROMPTS_PER_TRIAL / prompt);
        let block_words = ((scale * BLOCK_TOKENS as f64 / speed.tokens_per_word) as usize).max(1);
        let mean_prompt = prompt * block_words as f64 * speed.tokens_per_word / BLOCK_TOKENS as f64;
        let output_scale = scale.min(speed.output_tokens_per_second * seconds * ANSWER_SHARE / output);

        let requests_per_server = prefill / mean_prompt;
        let contexts = (requests_per_server / REQUESTS_PER_CONTEXT).min(cache / mean_prompt);
        let for_all_servers = |each: f64| {
            (each.clamp(CONTEXTS_PER_SERVER.0, CONTEXTS_PER_SERVER.1) * servers.count() as f64).round()
                as usize
        };
        let size = Size {
            mean_prompt_tokens: mean_prompt as usize,
            mean_output_tokens: FEWEST_OUTPUT_TOKENS.max((output * output_scale) as usize),
            pace: Pace::Agents(for_all_servers(contexts)),
        };
        Self {
            workload,
            size,
            seconds,
            servers: servers.count(),
            contexts: for_all_servers(contexts),
            pilot_clients: for_all_servers(requests_per_server / 4.0),
            block_words,
            output_scale,
            longest: (context / speed.tokens_per_word) as usize,
        }
    }

    pub fn is_closed_loop(&self) -> bool {
        matches!(self.workload, Workload::Generated(Name::Agents))
    }

    /// Returns the rate that it will have, which may be lower.
    pub fn set_rate(&mut self, requests_per_second: f64) -> f64 {
        let mut highest = HIGHEST_RATE_PER_SERVER * self.servers as f64;
        if let Workload::Trace(requests) = &self.workload {
            highest = highest.min(requests.len() as f64 / self.seconds);
        }
        let rate = requests_per_second.min(highest).max(self.seconds.recip());
        self.size.pace = Pace::RequestsPerSecond(rate);
        rate
    }

    /// It keeps the servers full, to show how many requests a second they can take.
    pub fn pilot(&self, rng: &mut Rng) -> Script {
        let mut script = self.closed_loop(self.pilot_clients, rng);
        for session in &mut script.sessions {
            session.start = 0.0;
            for turn in &mut session.turns {
                turn.pause = 0.0;
            }
        }
        script
    }

    pub fn script(&self, rng: &mut Rng) -> Script {
        match (self.size.pace, &self.workload) {
            (Pace::Agents(agents), _) => self.closed_loop(agents, rng),
            (Pace::RequestsPerSecond(rate), Workload::Trace(requests)) => {
                self.part_of_trace(requests, rate, rng)
            }
            (Pace::RequestsPerSecond(rate), Workload::Generated(_)) => self.open_loop(rate, rng),
        }
    }

    fn closed_loop(&self, clients: usize, rng: &mut Rng) -> Script {
        let new_session = |_| Session { start: rng.f64() * RAMP_SHARE * self.seconds, turns: Vec::new() };
        let mut sessions: Vec<_> = (0..clients).map(new_session).collect();
        for conversation in self.workload.conversations(self.contexts as u64, rng.fork()) {
            let with_room = sessions.iter_mut().filter(|session| session.turns.len() < MOST_TURNS);
            let Some(shortest) = with_room.min_by_key(|session| session.turns.len()) else { break };
            let room = MOST_TURNS - shortest.turns.len();
            shortest.turns.extend(conversation.iter().take(room).map(|request| self.turn(request, rng)));
        }
        Script { sessions, deadline: Some(self.seconds) }
    }

    fn open_loop(&self, rate: f64, rng: &mut Rng) -> Script {
        let (mut sessions, mut left) = (Vec::new(), self.requests_at(rate));
        for conversation in self.workload.conversations(self.contexts as u64, rng.fork()) {
            let turns: Vec<_> =
                conversation.iter().take(left).map(|request| self.turn(request, rng)).collect();
            left -= turns.len();
            sessions.push(Session { start: rng.f64() * self.seconds, turns });
            if left == 0 {
                break;
            }
        }
        Script { sessions, deadline: None }
    }

    /// Requests that follow each other in the trace, with its bursts.
    fn part_of_trace(&self, requests: &[Request], rate: f64, rng: &mut Rng) -> Script {
        let count = self.requests_at(rate).min(requests.len());
        let first = rng.usize(..=requests.len() - count);
        let times = &trace::arrivals(requests, 1.0, rng)[first..first + count];
        let earliest = times.iter().copied().fold(f64::MAX, f64::min);
        let span = times.iter().map(|time| time - earliest).fold(0.0, f64::max);
        let session = |(request, time): (&Request, &f64)| Session {
            start: self.seconds * if span > 0.0 { (time - earliest) / span } else { rng.f64() },
            turns: vec![self.turn(request, rng)],
        };
        Script { sessions: requests[first..].iter().zip(times).map(session).collect(), deadline: None }
    }

    fn requests_at(&self, rate: f64) -> usize {
        (rate * self.seconds).round() as usize
    }

    fn turn(&self, request: &Request, rng: &mut Rng) -> Turn {
        let output = (request.output_length as f64 * self.output_scale) as usize;
        let output_tokens = output.min(self.longest / 2).max(FEWEST_OUTPUT_TOKENS);
        let words = (request.input_length * self.block_words).div_ceil(BLOCK_TOKENS);
        let prompt = Prompt {
            block_ids: request.hash_ids.clone(),
            block_words: self.block_words,
            words: words.min(self.longest.saturating_sub(output_tokens)).max(1),
        };
        Turn { prompt, output_tokens, replica: rng.usize(..), pause: rng.f64() * ANSWER_SHARE * self.seconds }
    }
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::servers::Speed;

    #[test]
    fn on_any_servers_every_request_fits_the_context_and_a_trial_is_bounded() {
        let rng = &mut Rng::with_seed(1);
        for _ in 0..8 {
            let servers = Servers {
                closes_connections: false,
                addresses: vec![String::new(); rng.usize(2..6)],
                engines: Default::default(),
                model: String::new(),
                cache_tokens: 1 << rng.u32(11..21),
                context_tokens: 1 << rng.u32(8..18),
                speed: Speed {
                    prefill_tokens_per_second: 10f64.powi(rng.i32(1..8)),
                    output_tokens_per_second: 10f64.powi(rng.i32(0..6)),
                    tokens_per_word: 1.0 + rng.f64(),
                },
            };
            let request = Request {
                timestamp: 0.0,
                input_length: 900,
                output_length: usize::MAX,
                hash_ids: vec![1, 2],
            };
            let generated = Name::value_variants().iter().copied().map(Workload::Generated);
            for workload in generated.chain([Workload::Trace(vec![request; 3])]) {
                let mut plan = Plan::new(workload, &servers, 5.0);
                if !plan.is_closed_loop() {
                    plan.set_rate(10f64.powi(rng.i32(-2..6)));
                }
                for script in [plan.pilot(rng), plan.script(rng)] {
                    let turns: Vec<_> = script.sessions.iter().flat_map(|session| &session.turns).collect();
                    assert!((1..=3200 * servers.count()).contains(&turns.len()));
                    assert!(script.sessions.iter().all(|session| (0.0..=5.0).contains(&session.start)));
                    for turn in turns {
                        let tokens = turn.prompt.words as f64 * servers.speed.tokens_per_word
                            + turn.output_tokens as f64;
                        assert!(
                            tokens < servers.context_tokens as f64,
                            "{tokens} of {}",
                            servers.context_tokens
                        );
                    }
                }
            }
        }
    }
}
