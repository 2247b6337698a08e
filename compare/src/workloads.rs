//! The workloads at their full size. A plan fits them to the servers.

use std::path::Path;

use anyhow::Context;
use clap::ValueEnum;
use fastrand::Rng;
use podpick_common::document;
use podpick_measure::generated::{AGENTS, CHATS, Kind, NOTHING_SHARED, SHARED_PREFIXES};
use podpick_measure::trace::{self, Request};

/// This many conversations stand for a generated workload.
const SAMPLE: u64 = 1000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Name {
    /// Coding agents in a closed loop, whose prompts grow with each turn
    Agents,
    /// Conversations of one to five turns, some about a long document
    Chats,
    /// Single questions about a set of long documents
    SharedPrefixes,
    /// Single requests that no cache can help
    NothingShared,
}

pub enum Workload {
    Generated(Name),
    Trace(Vec<Request>),
}

impl Workload {
    /// With no names and no trace, all the generated ones.
    pub fn chosen(wanted: &[Name], trace_file: Option<&Path>) -> anyhow::Result<Vec<Self>> {
        let is_default = wanted.is_empty() && trace_file.is_none();
        let names = Name::value_variants().iter();
        let mut chosen: Vec<_> =
            names.filter(|name| is_default || wanted.contains(name)).copied().map(Self::Generated).collect();
        if let Some(path) = trace_file {
            chosen.push(Self::Trace(
                trace::parse(&document::read(path)?).with_context(|| path.display().to_string())?,
            ));
        }
        Ok(chosen)
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Generated(Name::Agents) => "agents",
            Self::Generated(Name::Chats) => "chats",
            Self::Generated(Name::SharedPrefixes) => "shared prefixes",
            Self::Generated(Name::NothingShared) => "nothing shared",
            Self::Trace(_) => "trace",
        }
    }

    /// What it is, in the words of `--help`.
    pub fn description(&self) -> String {
        match self {
            Self::Generated(name) => {
                let help = name.to_possible_value().and_then(|value| value.get_help().cloned());
                help.unwrap_or_default().to_string()
            }
            Self::Trace(_) => "Slices of the trace that was given".to_owned(),
        }
    }

    /// Requests that show its sizes.
    pub fn sample(&self) -> Vec<Request> {
        self.conversations(1, Rng::with_seed(0)).take(SAMPLE as usize).flatten().collect()
    }

    /// They never run out, except for a trace, which starts at a random request. Each of its requests is a conversation.
    /// `documents` is for shared prefixes.
    pub fn conversations(&self, documents: u64, mut rng: Rng) -> Box<dyn Iterator<Item = Vec<Request>> + '_> {
        let kind: Kind = match self {
            Self::Generated(Name::Agents) => AGENTS,
            Self::Generated(Name::Chats) => CHATS,
            Self::Generated(Name::SharedPrefixes) => SHARED_PREFIXES.with_system_prompts(documents),
            Self::Generated(Name::NothingShared) => NOTHING_SHARED,
            Self::Trace(requests) => {
                let (before, after) = requests.split_at(rng.usize(..requests.len()));
                return Box::new(after.iter().chain(before).map(|request| vec![request.clone()]));
            }
        };
        Box::new((0..).map(move |number| kind.conversation(number, &mut rng)))
    }
}
