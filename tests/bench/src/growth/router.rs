//! The Router alone, natively, with a full index.

use std::collections::VecDeque;
use std::time::Instant;

use podpick_core::directory::Directory;
use podpick_core::event::{Attribution, Pick, Progress, Usage};
use podpick_core::request::parser;
use podpick_core::request::prompt::{Prompt, mix};
use podpick_core::request::url::Url;
use podpick_core::router::{ReportScope, Router};
use podpick_core::{MILLISECOND, Micros};
use podpick_harness::client::CHAT;
use podpick_harness::process::memory_mib;
use podpick_measure::stats::quantile;
use podpick_wire::config::{ParserName, PluginConfig};
use podpick_wire::state::{Endpoint, Pool, State};

use crate::cost::load::{CASES, body};

/// Enough to fill the largest index several times over.
const WARM_UP: u64 = 200_000;
const MEASURED: u64 = 50_000;
const RUNNING_PER_POD: usize = 4;
const STEP: Micros = MILLISECOND;

/// A Router, and the requests that it has open.
pub struct Driver {
    pub router: Router,
    now: Micros,
    sample: Prompt,
    running: VecDeque<u64>,
    most_running: usize,
}

impl Driver {
    pub fn new(pods: usize) -> Self {
        let address = |pod| format!("10.0.{}.{}:8000", pod / 250, pod % 250);
        let endpoints =
            (0..pods).map(|pod| Endpoint { address: address(pod), ..Endpoint::default() }).collect();
        let pools = vec![Pool { name: "p".into(), endpoints, ..Pool::default() }];
        let mut router = Router::new(PluginConfig::default(), 1);
        router.handle_state(
            0,
            &Directory::new(State { version: 1, hash_key: 1, pools, ..State::default() })
                .expect("it is valid"),
        );
        let api =
            parser::select(&[ParserName::Openai], &Url::new(CHAT.as_bytes())).expect("chats have a parser");
        let sample =
            api.read(&body(&CASES[1]).as_bytes()).expect("it is JSON").prompt(1, "sim", Default::default());
        Self { router, now: 0, sample, running: VecDeque::new(), most_running: pods * RUNNING_PER_POD }
    }

    /// Starts a request and ends the oldest. Returns the microseconds that the pick took, and all of it.
    pub fn step(&mut self, id: u64) -> (f64, f64) {
        // All prompts start with the same system prompt, which every pod comes to hold.
        let mut prompt = self.sample.clone();
        let shared = prompt.ends.partition_point(|&end| end <= 1024);
        prompt.hashes[shared..].iter_mut().for_each(|hash| *hash = mix(*hash, id));
        let pick = Pick {
            pool: "p".into(),
            model: "sim".into(),
            prompt,
            stream: true,
            max_endpoints: 3,
            ..Pick::default()
        };
        self.now += STEP;

        let (router, now, start) = (&mut self.router, self.now, Instant::now());
        let served =
            router.pick(now, id, pick).into_choice().and_then(|choice| choice.endpoints.into_iter().next());
        let picked = start.elapsed();
        let attribution = Some(Attribution { served, accepted: true, ..Attribution::default() });
        router.handle_progress(now, id, &Progress { attribution, ..Progress::default() });
        router.handle_progress(now, id, &Progress { first_token: Some(STEP), ..Progress::default() });
        self.running.push_back(id);
        let is_full = self.running.len() > self.most_running;
        if let Some(oldest) = self.running.pop_front_if(|_| is_full) {
            let usage = Some(Usage { output: Some(100), ..Usage::default() });
            router.handle_progress(now, oldest, &Progress { usage, finished: true, ..Progress::default() });
        }
        if now.is_multiple_of(100 * MILLISECOND) {
            router.handle_tick(now);
            router.poll_reports(now, ReportScope::Changed);
        }
        (picked.as_secs_f64() * 1e6, start.elapsed().as_secs_f64() * 1e6)
    }
}

pub fn run() {
    println!(
        "\nOne native Router with a full index, for prompts of {}. Times are in microseconds.\n",
        CASES[1].name
    );
    println!(
        "| Pods | Pick, p50 / p99 | All its work for a request | For another gateway's | Requests a second | Peak memory |"
    );
    println!("|---|---|---|---|---|---|");
    let memory = |field| memory_mib(std::process::id(), field);
    let before = memory("VmRSS");
    for pods in [10, 100, 1000] {
        let mut driver = Driver::new(pods);
        let mut step = |id| (driver.step(id), driver.router.poll_events());
        (0..WARM_UP).for_each(|id| drop(step(id)));
        let (picks, totals): (Vec<_>, Vec<_>) = (WARM_UP..WARM_UP + MEASURED).map(|id| step(id).0).unzip();
        let peak = memory("VmHWM") - before;

        let (mut other, mut theirs) = (Driver::new(pods), 0.0);
        for id in 2 * WARM_UP..2 * WARM_UP + MEASURED {
            other.step(id);
            let (events, start) = (other.router.poll_events(), Instant::now());
            driver.router.handle_events(driver.now, 1, &events);
            theirs += start.elapsed().as_secs_f64() * 1e6 / MEASURED as f64;
        }
        let ([p50, p99], own) =
            ([0.5, 0.99].map(|share| quantile(&picks, share)), totals.iter().sum::<f64>() / MEASURED as f64);
        println!(
            "| {pods} | {p50:.1} / {p99:.1} | {own:.1} | {theirs:.1} | {:.0},000 | {peak:.0} MiB |",
            1e3 / own
        );
    }
}
