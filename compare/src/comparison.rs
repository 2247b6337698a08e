//! The course of a comparison: start the contenders, find the load, and play the rounds.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use fastrand::Rng;
use indicatif::{ProgressBar, ProgressStyle};
use podpick_common::document;
use podpick_common::net::raise_file_limit;
use podpick_common::text::one_line;
use tokio::time::sleep;

use crate::client::Client;
use crate::contenders::{Contender, Contenders, LEAST_REQUEST};
use crate::options::Options;
use crate::plan::{PROMPTS_PER_TRIAL, Plan};
use crate::report::{Figures, Report, WorkloadReport, describe};
use crate::servers::{self, Servers};
use crate::trial::{Played, Script, Trial};
use crate::workloads::Workload;

/// Like `eprintln!`, but a terminal that has gone must not lose the result.
macro_rules! say {
    ($($text:tt)*) => { drop(writeln!(std::io::stderr(), $($text)*)) };
}

const TRIAL_SECONDS: (f64, f64) = (5.0, 15.0);
/// With shorter prompts, a cache has too little to save.
const TELLING_PROMPT_TOKENS: usize = 256;
/// A request is given up after this many trials' time, or after [`LEAST_PATIENCE`].
const PATIENCE_IN_TRIALS: f64 = 3.0;
const LEAST_PATIENCE: Duration = Duration::from_secs(20);
/// With its last answers and the rest after it, a trial takes about this many times its own length.
const OVERRUN: f64 = 1.3;
/// Between trials, as a share of one. Routers' readings of the servers' load catch up meanwhile.
const REST_SHARE: f64 = 0.1;
const LONGEST_REST: Duration = Duration::from_secs(2);

/// Stops early when `interrupt` is over, or when servers fail. The report then says why, and has the finished rounds.
pub async fn compare(options: &Options, interrupt: impl Future<Output = ()>) -> anyhow::Result<Report> {
    let workloads = Workload::chosen(&options.workload, options.trace.as_deref())?;
    let api_key = options.api_key_file.as_deref().map(read_key).transpose()?;
    raise_file_limit();
    let mut contenders = Contenders::prepare(options).await?;
    let mut report = None;
    let work = async {
        say!("Starting podpick, round robin and least request, each in an Envoy.");
        contenders.start_podpick(options).await?;
        let mut notes = Vec::from_iter(options.config.as_deref().map(note_on_config));
        let servers = Servers::discover(options, &contenders, &mut notes).await?;
        contenders.start_rivals(options, servers.closes_connections).await?;
        let comparison = Comparison::prepare(options, &contenders, servers, api_key).await?;
        let empty = Report::new(options, comparison.servers.clone(), comparison.seconds, notes);
        comparison.announce(&empty, workloads.len());
        comparison.run(workloads, report.insert(empty)).await
    };
    let ended = tokio::select! {
        ended = work => ended,
        () = interrupt => Err(anyhow!("it was interrupted")),
    };
    contenders.stop().await;
    match (report.filter(Report::has_rounds), ended) {
        (Some(report), ended) => Ok(report.concluded(ended.err().map(|error| format!("{error:#}")))),
        (None, ended) => Err(ended.err().unwrap_or_else(|| anyhow!("no round was finished"))),
    }
}

fn note_on_config(path: &Path) -> String {
    one_line(&format!("podpick has the settings in {}, and not its defaults.", path.display()))
}

fn read_key(path: &Path) -> anyhow::Result<String> {
    let key = document::read(path)?.trim().to_owned();
    let is_one_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
    ensure!(is_one_word, "{} must hold one key and nothing else", path.display());
    Ok(key)
}

struct Comparison<'a> {
    options: &'a Options,
    contenders: &'a Contenders,
    client: Client,
    servers: Servers,
    seconds: f64,
    progress: ProgressBar,
}

impl<'a> Comparison<'a> {
    async fn prepare(
        options: &'a Options,
        contenders: &'a Contenders,
        mut servers: Servers,
        api_key: Option<String>,
    ) -> anyhow::Result<Self> {
        let client = Client::new(servers.model.clone(), api_key);
        say!("Timing a few requests to {} on each of {} servers.", one_line(&servers.model), servers.count());
        servers.measure_speed(contenders, &client).await?;
        for contender in &contenders.all {
            for url in &contender.base_urls {
                let failed = || format!("a first request through {} at {url} failed", contender.name);
                servers::probe(&client, url, 16).await.with_context(failed)?;
            }
        }
        let needed =
            PROMPTS_PER_TRIAL * 2.0 * TELLING_PROMPT_TOKENS as f64 / servers.speed.prefill_tokens_per_second;
        let by_speed = needed.clamp(TRIAL_SECONDS.0, TRIAL_SECONDS.1).round();
        let seconds = options.trial_time.map_or(by_speed, |time| time.as_secs_f64());
        let style = ProgressStyle::with_template("{bar:30} {pos}/{len} trials. {msg}")?;
        let progress = ProgressBar::new(0).with_style(style);
        Ok(Self { options, contenders, client, servers, seconds, progress })
    }

    /// Says what it has found and assumed, and what it is about to send.
    fn announce(&self, report: &Report, workloads: usize) {
        for line in report.setting().iter().chain(&report.notes) {
            say!("{line}");
        }
        let (trials, seconds) = (self.trials(workloads), self.seconds);
        let in_all =
            Duration::from_secs(((trials + workloads) as f64 * seconds * OVERRUN / 10.0).ceil() as u64 * 10);
        say!(
            "About to load the servers, at times fully, for some {}: {trials} trials of {seconds} s. Ctrl-C stops it.",
            humantime::format_duration(in_all)
        );
    }

    async fn run(&self, workloads: Vec<Workload>, report: &mut Report) -> anyhow::Result<()> {
        let mut plans = Vec::new();
        for workload in workloads {
            let plan = self.plan(workload, &mut report.notes).await?;
            say!("  {}", describe(plan.workload.name(), &plan.size));
            let names = self.contenders.all.iter().map(|contender| contender.name.clone());
            report.workloads.push(WorkloadReport::new(&plan, names));
            plans.push(plan);
        }
        if plans.iter().any(|plan| plan.size.mean_prompt_tokens < TELLING_PROMPT_TOKENS) {
            report.notes.push(
                "The prompts had to be short, so a cache saves little. A longer --trial-time or context makes them longer.".into(),
            );
        }
        self.progress.set_length(self.trials(plans.len()) as u64);
        let rng = &mut Rng::with_seed(self.options.seed);
        for round in 1..=self.options.rounds {
            for (plan, results) in plans.iter().zip(&mut report.workloads) {
                results.add_round(self.play_round(round, plan, rng).await?);
            }
        }
        self.progress.finish_and_clear();
        Ok(())
    }

    async fn plan(&self, workload: Workload, notes: &mut Vec<String>) -> anyhow::Result<Plan> {
        let mut plan = Plan::new(workload, &self.servers, self.seconds);
        if !plan.is_closed_loop() {
            let pilot = plan.pilot(&mut Rng::with_seed(self.options.seed));
            let played = self.play(self.contenders.named(LEAST_REQUEST), &pilot).await?;
            let capacity = Figures::of(&played, self.patience()).requests_per_second;
            let wanted = capacity * f64::from(self.options.load) / 100.0;
            let rate = plan.set_rate(wanted);
            if rate < wanted {
                notes.push(format!(
                    "The load of {:?} was only {:.0}%, because the servers are too fast or the trace is too short.",
                    plan.workload.name(),
                    100.0 * rate / capacity
                ));
            }
        }
        Ok(plan)
    }

    /// Every contender gets the same script, in an order of the round's own.
    async fn play_round(&self, round: u32, plan: &Plan, rng: &mut Rng) -> anyhow::Result<Vec<Figures>> {
        let script = plan.script(&mut rng.fork());
        let mut order: Vec<_> = self.contenders.all.iter().enumerate().collect();
        rng.fork().shuffle(&mut order);
        let mut figures = vec![Figures::default(); order.len()];
        for (place, contender) in order {
            let trial = format!(
                "Round {round} of {}, {}, {}",
                self.options.rounds,
                plan.workload.name(),
                contender.name
            );
            self.progress.set_message(trial.clone());
            figures[place] = Figures::of(&self.play(contender, &script).await?, self.patience());
            self.progress.inc(1);
            if self.progress.is_hidden() {
                say!("{trial}: {:.0} ms to the first token", figures[place].first_token_ms);
            }
        }
        Ok(figures)
    }

    async fn play(&self, contender: &Contender, script: &Script) -> anyhow::Result<Played> {
        sleep(Duration::from_secs_f64(self.seconds * REST_SHARE).min(LONGEST_REST)).await;
        let trial = Trial {
            client: &self.client,
            base_urls: &contender.base_urls,
            patience: self.patience(),
            may_give_up: !contender.is_foreign,
        };
        let played = tokio::select! {
            played = trial.play(script) => played,
            cause = servers::until_unhealthy(self.contenders) => return Err(cause),
        };
        if played.was_given_up {
            let cause = played.first_failure().unwrap_or_default();
            bail!("too many requests failed through {}, such as this one: {cause}", contender.name);
        }
        servers::check_health(self.contenders).await?;
        Ok(played)
    }

    fn trials(&self, workloads: usize) -> usize {
        workloads * self.contenders.all.len() * self.options.rounds as usize
    }

    fn patience(&self) -> Duration {
        Duration::from_secs_f64(self.seconds * PATIENCE_IN_TRIALS).max(LEAST_PATIENCE)
    }
}
