//! The result of a comparison. It is the JSON document, and has the text that the terminal and the page share.

mod figures;
mod page;
mod verdict;

use std::time::SystemTime;

use podpick_common::text::one_line;
use serde::Serialize;

pub(crate) use self::figures::Figures;
use self::figures::{Interval, Summary};
use self::verdict::Versus;
use crate::contenders::PODPICK;
use crate::options::Options;
use crate::plan::{Pace, Plan, Size};
use crate::servers::Servers;

pub const HEADING: [&str; 7] =
    ["Contender", "First token, ms", "Its p90", "Each token, ms", "Requests/s", "Cached, %", "Failed"];
pub const LEGEND: &str = "± and brackets give 95% intervals over the rounds. A percentage sets podpick's figure against its rival's in the same round.";
/// A contender whose answers are shorter than this share of the longest has probably dropped `ignore_eos`.
const SHORT_ANSWER_SHARE: f64 = 0.8;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    version: &'static str,
    /// In UTC, as in RFC 3339.
    started_at: String,
    servers: Servers,
    seed: u64,
    trial_seconds: f64,
    load_percent: u32,
    gateways: u32,
    pub workloads: Vec<WorkloadReport>,
    pub notes: Vec<String>,
    /// Why it ended before its last round.
    pub stopped: Option<String>,
}

#[derive(Serialize)]
pub struct WorkloadReport {
    name: &'static str,
    description: String,
    #[serde(flatten)]
    size: Size,
    contenders: Vec<ContenderReport>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct ContenderReport {
    name: String,
    #[serde(flatten)]
    summary: Summary,
    /// `None` for podpick itself.
    podpick_against_it: Option<Versus>,
    rounds: Vec<Figures>,
}

impl Report {
    pub(crate) fn new(options: &Options, servers: Servers, trial_seconds: f64, notes: Vec<String>) -> Self {
        Self {
            version: env!("CARGO_PKG_VERSION"),
            started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            servers,
            seed: options.seed,
            trial_seconds,
            load_percent: options.load,
            gateways: options.gateways,
            workloads: Vec::new(),
            notes,
            stopped: None,
        }
    }

    pub(crate) fn has_rounds(&self) -> bool {
        self.workloads.iter().any(|workload| workload.rounds() > 0)
    }

    pub(crate) fn concluded(mut self, stopped: Option<String>) -> Self {
        self.workloads.retain(|workload| workload.rounds() > 0);
        let mut all = self.workloads.iter().flat_map(|workload| &workload.contenders);
        if all.all(|contender| contender.summary.cached_percent.is_none()) {
            self.notes.push(
                "No answer told its cached tokens. vLLM needs --enable-prompt-tokens-details, and SGLang --enable-cache-report."
                    .into(),
            );
        }
        Self { stopped, ..self }
    }

    /// The servers, in sentences.
    pub fn setting(&self) -> [String; 2] {
        let Servers { engines, model, cache_tokens, context_tokens, speed, .. } = &self.servers;
        let engines = Vec::from_iter(engines.iter().map(|engine| format!("{engine} "))).join("and ");
        let count = self.servers.count();
        [
            one_line(&format!(
                "{count} {engines}servers with {model}, a context of {context_tokens} tokens, and a cache of {cache_tokens} each."
            )),
            format!(
                "For one request, each prefills {:.0} tokens a second and decodes {:.0}.",
                speed.prefill_tokens_per_second, speed.output_tokens_per_second
            ),
        ]
    }
}

pub(crate) fn describe(name: &str, size: &Size) -> String {
    let pace = match size.pace {
        Pace::Agents(agents) => format!("{agents} at once"),
        Pace::RequestsPerSecond(rate) => format!("{rate:.1} requests a second"),
    };
    let Size { mean_prompt_tokens, mean_output_tokens, .. } = size;
    format!("{name}: {pace}, with about {mean_prompt_tokens} tokens in and {mean_output_tokens} out")
}

impl WorkloadReport {
    pub(crate) fn new(plan: &Plan, contenders: impl Iterator<Item = String>) -> Self {
        let contenders =
            contenders.map(|name| ContenderReport { name, ..ContenderReport::default() }).collect();
        let Plan { workload, size, .. } = plan;
        Self { name: workload.name(), description: workload.description(), size: size.clone(), contenders }
    }

    /// `figures` are in the contenders' order.
    pub(crate) fn add_round(&mut self, figures: Vec<Figures>) {
        for (contender, figures) in self.contenders.iter_mut().zip(figures) {
            contender.rounds.push(figures);
            contender.summary = Summary::of(&contender.rounds);
        }
        let (podpick, others): (Vec<_>, Vec<_>) =
            self.contenders.iter_mut().partition(|one| one.name == PODPICK);
        for other in others {
            other.podpick_against_it = Some(Versus::of(&podpick[0].rounds, &other.rounds));
        }
    }

    fn rounds(&self) -> usize {
        self.contenders[0].rounds.len()
    }

    pub fn title(&self) -> String {
        format!("{}. Rounds: {}", describe(self.name, &self.size), self.rounds())
    }

    /// The cells under [`HEADING`].
    pub fn rows(&self) -> impl Iterator<Item = [String; 7]> {
        let cell = |figure: Option<Interval>| figure.map_or("-".to_owned(), |figure| figure.to_string());
        self.contenders.iter().map(move |ContenderReport { name, summary, .. }| {
            [
                name.clone(),
                cell(summary.first_token_ms),
                cell(summary.first_token_p90_ms),
                cell(summary.token_ms),
                cell(summary.requests_per_second),
                cell(summary.cached_percent),
                format!("{} of {}", summary.failed, summary.requests),
            ]
        })
    }

    /// A sentence for each rival, and one for each contender whose requests failed or were cut short.
    pub fn findings(&self) -> Vec<String> {
        let verdicts = self
            .contenders
            .iter()
            .filter_map(|one| Some(one.podpick_against_it.as_ref()?.sentence(&one.name)));
        let failures = self.contenders.iter().filter_map(|one| {
            let cause = one.rounds.iter().find_map(|round| round.first_failure.as_ref())?;
            Some(format!("A request failed through {}: {cause}", one.name))
        });
        let mean_answer = |one: &ContenderReport| {
            Interval::of(one.rounds.iter().map(|round| round.output_tokens)).map_or(0.0, |tokens| tokens.mean)
        };
        let longest = self.contenders.iter().map(mean_answer).fold(0.0, f64::max);
        let cut_short =
            self.contenders.iter().filter(|one| mean_answer(one) < SHORT_ANSWER_SHARE * longest).map(|one| {
                format!(
                    "{} did less work: its answers had {:.0} tokens, against {longest:.0}.",
                    one.name,
                    mean_answer(one)
                )
            });
        verdicts.chain(failures).chain(cut_short).collect()
    }
}
