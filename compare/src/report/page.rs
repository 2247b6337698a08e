//! The report as one HTML page, which loads nothing else.

use podpick_measure::plot::{self, Bar};

use super::figures::{Interval, Summary};
use super::{HEADING, LEGEND, Report, WorkloadReport};
use crate::contenders::PODPICK;

const HEAD: &str = r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>podpick compare</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem; color: #1c1e21; background: white; }
h2 { font-size: 1.1rem; margin-top: 2.5rem; }
div { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; white-space: nowrap; }
th, td { padding: 0.2rem 0.7rem; text-align: right; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
svg { max-width: 100%; height: auto; }
</style>
<h1>podpick compare</h1>
"#;

type Figure = fn(&Summary) -> Option<Interval>;

const PLOTTED: [(&str, Figure); 4] = [
    ("Mean time to first token, in ms (less is better)", |summary| summary.first_token_ms),
    ("Time for each token, in ms (less is better)", |summary| summary.token_ms),
    ("Requests a second", |summary| summary.requests_per_second),
    ("Cached tokens, in percent", |summary| summary.cached_percent),
];

impl Report {
    pub fn page(&self) -> anyhow::Result<String> {
        let mut page = HEAD.to_owned();
        if let Some(cause) = &self.stopped {
            page += &element("h2", &format!("It stopped early: {cause}"));
        }
        page += &element("p", &self.setting().join(" "));
        page += &element("p", &self.origin());
        for note in &self.notes {
            page += &element("p", note);
        }
        page += &element("p", LEGEND);
        for workload in &self.workloads {
            page += &section(workload)?;
        }
        Ok(page)
    }

    /// What a reader who did not run it needs in order to run it again.
    fn origin(&self) -> String {
        let Self { version, started_at, seed, trial_seconds, load_percent, gateways, .. } = self;
        let addresses = self.servers.addresses.join(", ");
        format!(
            "Measured at {started_at} on {addresses}, by podpick {version} with \
             --seed {seed} --trial-time {trial_seconds}s --load {load_percent} --gateways {gateways}."
        )
    }
}

fn section(workload: &WorkloadReport) -> anyhow::Result<String> {
    let mut rows = format!("<tr>{}</tr>", HEADING.map(|cell| element("th", cell)).concat());
    for row in workload.rows() {
        rows += &format!("<tr>{}</tr>", row.map(|cell| element("td", &cell)).concat());
    }
    let findings: String = workload.findings().iter().map(|finding| element("li", finding)).collect();
    let panels = PLOTTED.iter().map(|&(title, figure)| (title.to_owned(), bars(workload, figure)));
    let plot = plot::bars(workload.name, &Vec::from_iter(panels.filter(|(_, bars)| !bars.is_empty())))?;
    let title = element("h2", &workload.title());
    let description = element("p", &format!("{}.", workload.description));
    Ok(format!("{title}{description}<div><table>{rows}</table></div>\n<ul>{findings}</ul>\n{plot}\n"))
}

fn bars(workload: &WorkloadReport, figure: Figure) -> Vec<Bar> {
    let bars = workload.contenders.iter().filter_map(|contender| {
        let Interval { mean, margin } = figure(&contender.summary)?;
        let name = contender.name.clone();
        Some(Bar { is_ours: name == PODPICK, name, value: mean, margin: margin.unwrap_or(0.0) })
    });
    bars.collect()
}

fn element(tag: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!("<{tag}>{text}</{tag}>\n")
}
