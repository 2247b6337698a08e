//! Agents in a closed loop on one slow pod, whose cache holds half of their contexts.

use std::collections::VecDeque;

use super::*;

const AGENTS: u64 = 10;
const TURNS: u64 = 4;
const CACHED_CONTEXTS: usize = 5;
const TICK: Micros = 100 * MILLISECOND;
const ADMISSION: &str =
    r#"{"flowControl": {"timeoutMs": 600000, "sessions": {"maxWaitMs": 600000, "idleMs": 2000}}}"#;

#[derive(Clone, Copy)]
struct Turn {
    id: RequestId,
    agent: u64,
    number: u64,
}

/// The pod computes one turn at a time, and evicts the context that it has not used for longest.
struct Agents {
    rig: Rig,
    streams: bool,
    miss_time: Micros,
    held: Vec<Turn>,
    sent: VecDeque<(Turn, Micros)>,
    cache: VecDeque<u64>,
    hits: u64,
}

impl Agents {
    fn new(config: &str, streams: bool, miss_time: Micros) -> Self {
        let (held, sent, cache) = Default::default();
        let mut agents =
            Self { rig: Rig::with_config(1, config), streams, miss_time, held, sent, cache, hits: 0 };
        agents.pass(TICK);
        agents
    }

    /// Starts the agents together, and returns how many of their turns were cached.
    fn run(&mut self, agents: std::ops::Range<u64>) -> u64 {
        for agent in agents {
            self.begin(agent, 0);
        }
        while !self.sent.is_empty() || !self.held.is_empty() {
            match self.sent.front() {
                Some(&(turn, sent_at)) => self.compute(turn, sent_at),
                None => self.pass(TICK),
            }
        }
        std::mem::take(&mut self.hits)
    }

    fn begin(&mut self, agent: u64, number: u64) {
        let blocks = agent * 100..agent * 100 + 9;
        let (id, decision) = self.rig.decide(Pick { may_wait: true, stream: self.streams, ..pick(blocks) });
        let turn = Turn { id, agent, number };
        if decision == Decision::Queued {
            self.held.push(turn);
        } else {
            self.sent.push_back((turn, self.rig.now));
        }
    }

    fn compute(&mut self, turn: Turn, sent_at: Micros) {
        let is_hit = self.cache.contains(&turn.agent);
        self.hits += u64::from(is_hit);
        self.cache.retain(|&agent| agent != turn.agent);
        self.cache.push_front(turn.agent);
        self.cache.truncate(CACHED_CONTEXTS);
        self.pass(if is_hit { 3 * TICK } else { self.miss_time });
        self.sent.pop_front();
        let cached = Some(if is_hit { 2250 } else { 0 });
        let progress = Progress {
            attribution: Some(served_by(PODS[0], &[])),
            first_token: Some(self.rig.now - sent_at),
            usage: Some(Usage { prompt: Some(2250), output: Some(3), cached, ..Usage::default() }),
            ..Progress::finished()
        };
        self.rig.tell(turn.id, progress);
        if turn.number + 1 < TURNS {
            self.begin(turn.agent, turn.number + 1);
        }
    }

    fn pass(&mut self, span: Micros) {
        for _ in 0..span / TICK {
            let running = self.sent.len().min(2) as u32;
            let waiting = self.sent.len() as u32 - running;
            self.rig.set_loads(vec![Load { capacity_tokens: 11_648, ..fresh(waiting, running) }]);
            self.rig.wait(TICK);
            while let Some((id, _)) = self.rig.router.poll_decision() {
                let place = self.held.iter().position(|turn| turn.id == id).unwrap();
                self.sent.push_back((self.held.remove(place), self.rig.now));
            }
        }
    }
}

#[portable_test]
fn admission_ends_thrashing_that_began_before_the_pods_speed_was_known() {
    let later_turns = AGENTS * (TURNS - 1);
    for streams in [true, false] {
        for miss_time in [2 * SECOND, 5 * SECOND, 10 * SECOND] {
            assert_eq!(Agents::new("{}", streams, miss_time).run(0..AGENTS), 0);
            let mut agents = Agents::new(ADMISSION, streams, miss_time);
            // The first wave has been sent before any session can show that it comes back.
            let hits = [agents.run(0..AGENTS), agents.run(AGENTS..2 * AGENTS)];
            let is_sound = hits[0] > later_turns / 3 && hits[1] == later_turns;
            assert!(is_sound, "{hits:?} hits, with streams {streams} and misses of {miss_time} µs");
        }
    }
}
