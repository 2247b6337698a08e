//! Carries over how the EPP's plugins choose a pod.

use anyhow::{Context, ensure};
use podpick_wire::config::{ParserName, PluginConfig};
use podpick_wire::routing::{Expression, Operator, PolicyName, Scorers, Selector};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::epp::{EppConfig, Parameters, Plugin};
use super::findings::Findings;

/// podpick does what these do without being told.
const BUILT_IN: [&str; 15] = [
    "decode-filter",
    "disagg-headers-handler",
    "disagg-profile-handler",
    "endpoint-notification-source",
    "fcfs-ordering-policy",
    "inflight-load-producer",
    "k8s-notification-source",
    "models-data-extractor",
    "models-data-source",
    "prefill-filter",
    "prefill-header-handler",
    "program-aware-fairness",
    "session-id-producer",
    "single-profile-handler",
    "weighted-random-picker",
];
/// No weights can stand for these. The default policy does their job: it keeps a conversation on its pod, and spreads the load.
const DONE_BY_DEFAULT_POLICY: [&str; 4] = [
    "prefix-cache-affinity-filter",
    "session-affinity-filter",
    "session-affinity-scorer",
    "weighted-random-picker",
];
const PREFIX_SCORERS: [&str; 2] = ["prefix-cache-scorer", "precise-prefix-cache-scorer"];
/// The EPP's default, for `lruCapacityPerServer`.
const BLOCK_TOKENS: f64 = 16.0;
const BYTES_PER_TOKEN: f64 = 4.0;
const ROLE_LABEL: &str = "llm-d.ai/role";

pub fn carry_over(epp: &EppConfig, config: &mut PluginConfig, findings: &mut Findings) -> anyhow::Result<()> {
    let default_scorers = std::mem::take(&mut config.scorers);
    let default_parsers = std::mem::take(&mut config.parsers);
    config.min_prefill_tokens = 0;
    let has_weights = !needs_default_policy(epp, findings);
    for plugin in &epp.plugins {
        let chooses_pods =
            ["-scorer", "-filter", "-picker"].iter().any(|ending| plugin.kind.ends_with(ending));
        if chooses_pods && !epp.is_in_a_profile(plugin) && plugin.kind != "max-score-picker" {
            continue;
        }
        let mut step = Step { epp, plugin, parameters: plugin.parameters(), config, findings };
        if step.apply(has_weights).with_context(|| plugin.kind.clone())? {
            // The deciders are plugins of their own, and have their own findings.
            for key in step.parameters.0.keys().filter(|key| *key != "deciders") {
                step.findings.left_out(format!("the parameter {key} of {}", plugin.kind));
            }
        }
    }
    if config.parsers.is_empty() {
        config.parsers = default_parsers;
    }
    if has_weights && config.scorers != Scorers::default() {
        config.policy = PolicyName::Weighted;
    } else {
        config.scorers = default_scorers;
        if has_weights {
            findings.changed("no scorer came along, so podpick's default policy is used".to_owned());
        }
    }
    check_profiles(epp, findings);
    Ok(())
}

/// Whether the chain keeps affinity or spreads load in a way that the weights of its main profile would lose.
fn needs_default_policy(epp: &EppConfig, findings: &mut Findings) -> bool {
    let is_prefix_scorer = |plugin: &Plugin| PREFIX_SCORERS.contains(&plugin.kind.as_str());
    let main_has_prefix =
        epp.plugins.iter().any(|plugin| is_prefix_scorer(plugin) && epp.main_weight(plugin).is_some());
    let keeper = epp.plugins.iter().filter(|plugin| epp.is_in_a_profile(plugin)).find(|plugin| {
        DONE_BY_DEFAULT_POLICY.contains(&plugin.kind.as_str())
            || (is_prefix_scorer(plugin) && !main_has_prefix)
    });
    if let Some(Plugin { kind, .. }) = keeper {
        findings.changed(format!(
            "{kind} and the scorers became podpick's default policy, which weighs affinity against load"
        ));
    }
    keeper.is_some()
}

fn check_profiles(epp: &EppConfig, findings: &mut Findings) {
    let main = epp.main_profile().map(|profile| &profile.name);
    for name in epp.scheduling_profiles.iter().map(|profile| &profile.name).filter(|&name| Some(name) != main)
    {
        if name == "prefill" {
            findings.changed("prefill pods are ranked as decode pods are".to_owned());
        } else {
            findings.differs(format!("the profile {name} is left out, since a pool has one policy"));
        }
    }
}

/// The import of one plugin.
struct Step<'a> {
    epp: &'a EppConfig,
    plugin: &'a Plugin,
    parameters: Parameters,
    config: &'a mut PluginConfig,
    findings: &'a mut Findings,
}

impl Step<'_> {
    /// Returns whether the plugin has come along, so that parameters which have not are worth naming.
    fn apply(&mut self, has_weights: bool) -> anyhow::Result<bool> {
        let Self { epp, plugin, parameters, config, findings } = self;
        let (kind, weight) = (plugin.kind.as_str(), epp.main_weight(plugin));
        if let Some((scorer, stand_in)) = scorer(&mut config.scorers, kind) {
            *scorer += weight.unwrap_or(0.0);
            if let Some(name) = stand_in.filter(|_| has_weights && weight.is_some()) {
                findings.changed(format!("{kind} became the {name} scorer"));
            }
            return Ok(true);
        }
        match kind {
            "max-score-picker" => {
                config.max_endpoints =
                    parameters.number("maxNumOfEndpoints").map_or(config.max_endpoints, |count| count as u32);
            }
            "prefix-cache-affinity-filter" => {
                config.prefill_tokens_per_second =
                    parameters.number("peakPrefillThroughput").map(|speed| speed as u32);
            }
            "session-affinity-filter" | "session-affinity-scorer" => self.note_sessions(),
            "approx-prefix-cache-producer" => self.take_cache_size(),
            "metrics-data-source" => self.note_metrics_place(),
            "prefix-based-pd-decider" => {
                config.min_prefill_tokens = parameters.number("nonCachedTokens").unwrap_or(0.0) as u32;
            }
            "always-disagg-pd-decider" => (config.min_prefill_tokens, config.always_split) = (1, true),
            // Before there were deciders, it had a threshold in bytes, and 0 split every request.
            "pd-profile-handler"
                if epp.plugins.iter().all(|plugin| !plugin.kind.ends_with("-pd-decider")) =>
            {
                let tokens = parameters.number("threshold").unwrap_or(0.0) / BYTES_PER_TOKEN;
                config.min_prefill_tokens = (tokens as u32).max(1);
            }
            "core-metrics-extractor" if parameters.0.remove("engineConfigs").is_some() => {
                findings.differs("engineConfigs: podpick reads other engines' metrics only with the controller's --engines".to_owned());
            }
            "pd-profile-handler" | "core-metrics-extractor" => {}
            "label-selector-filter" | "by-label-selector" | "by-label" => self.take_selector()?,
            "openai-parser" | "vllmhttp-parser" if config.parsers.contains(&ParserName::Openai) => {}
            "openai-parser" | "vllmhttp-parser" => config.parsers.push(ParserName::Openai),
            "anthropic-parser" => config.parsers.push(ParserName::Anthropic),
            "sglanghttp-parser" => config.parsers.push(ParserName::Sglang),
            "vllmgrpc-parser" => config.parsers.push(ParserName::VllmGrpc),
            "passthrough-parser" => config.parsers.push(ParserName::Passthrough),
            // `admission` has these.
            "utilization-detector" | "concurrency-detector" => return Ok(false),
            "static-usage-limit-policy"
                if parameters.number("threshold").is_none_or(|share| share >= 1.0) => {}
            _ if BUILT_IN.contains(&kind) => {}
            _ => {
                note_missing(kind, findings);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// A pool has one selector, for prefill and decode pods alike.
    fn take_selector(&mut self) -> anyhow::Result<()> {
        let (kind, parameters) = (&self.plugin.kind, std::mem::take(&mut self.parameters.0));
        let mut profiles = self.epp.scheduling_profiles.iter();
        if profiles.all(|profile| profile.weight_of(self.plugin).is_some()) {
            let selector = selector(parameters)?;
            self.config.selector.match_labels.extend(selector.match_labels);
            self.config.selector.match_expressions.extend(selector.match_expressions);
        } else if is_about_roles(parameters) {
            self.findings.changed(format!(
                "{kind}: podpick tells prefill pods from decode pods by {ROLE_LABEL} anyway"
            ));
        } else {
            self.findings.differs(format!(
                "{kind} is left out, since only some profiles have it and a pool has one selector"
            ));
        }
        Ok(())
    }

    /// With `autoTune`, the EPP goes by the pod's metrics, as podpick does.
    fn take_cache_size(&mut self) {
        if self.parameters.0.remove("autoTune") == Some(Value::Bool(false))
            && let Some(blocks) = self.parameters.number("lruCapacityPerServer")
        {
            let tokens = blocks * self.parameters.number("blockSizeTokens").unwrap_or(BLOCK_TOKENS);
            self.config.offload_tokens = Some(tokens as u64);
        }
    }

    fn note_sessions(&mut self) {
        let how = "podpick sends clients no x-session-token. It knows a session by its prompt, or by a header of sessionHeaders";
        if self.epp.plugins.iter().any(|plugin| plugin.kind == "passthrough-parser") {
            self.findings.differs(format!("{how}, and passthrough-parser leaves only the header"));
        } else {
            self.findings.changed(how.to_owned());
        }
    }

    /// Scraping is the controller's job, so plugin_config has no say in it.
    fn note_metrics_place(&mut self) {
        let source = std::mem::take(&mut self.parameters.0);
        if source.get("scheme").is_some_and(|scheme| scheme == "https") {
            self.findings
                .differs("pods are scraped without TLS, unless the controller has --metrics-tls".to_owned());
        }
        if let Some(path) = source.get("path").and_then(Value::as_str).filter(|&path| path != "/metrics") {
            self.findings.differs(format!(
                "pods are scraped at /metrics, unless the pool is annotated podpick/metrics-path: {path}"
            ));
        }
    }
}

/// Our scorer for one of the EPP's, with its name if it only stands in.
fn scorer<'a>(scorers: &'a mut Scorers, kind: &str) -> Option<(&'a mut f64, Option<&'static str>)> {
    Some(match kind {
        "queue-scorer" => (&mut scorers.queue, None),
        "load-aware-scorer" => (&mut scorers.queue, Some("queue")),
        "kv-cache-utilization-scorer" => (&mut scorers.kv, None),
        "prefix-cache-scorer" => (&mut scorers.prefix, None),
        "precise-prefix-cache-scorer" => (&mut scorers.prefix, Some("prefix")),
        "lora-affinity-scorer" => (&mut scorers.lora, None),
        "active-request-scorer" => (&mut scorers.active_requests, None),
        "running-requests-size-scorer" | "token-load-scorer" => {
            (&mut scorers.active_requests, Some("activeRequests"))
        }
        _ => return None,
    })
}

fn is_about_roles(parameters: Map<String, Value>) -> bool {
    if let Some(label) = parameters.get("label") {
        return label == ROLE_LABEL;
    }
    selector(parameters).is_ok_and(|Selector { match_labels, match_expressions }| {
        match_labels
            .keys()
            .chain(match_expressions.iter().map(|expression| &expression.key))
            .all(|key| key == ROLE_LABEL)
    })
}

fn selector(parameters: Map<String, Value>) -> anyhow::Result<Selector> {
    let Some(key) = parameters.get("label").and_then(Value::as_str) else {
        return Ok(Selector::deserialize(parameters)?);
    };
    ensure!(
        parameters.get("allowsNoLabel") != Some(&Value::Bool(true)),
        "a selector cannot express allowsNoLabel"
    );
    let values = Vec::deserialize(parameters.get("validValues").unwrap_or(&Value::Null))?;
    Ok(Selector {
        match_expressions: vec![Expression { key: key.to_owned(), operator: Operator::In, values }],
        ..Selector::default()
    })
}

fn note_missing(kind: &str, findings: &mut Findings) {
    let only_feeds_others =
        ["-producer", "-extractor", "-source"].iter().any(|ending| kind.ends_with(ending));
    match kind {
        "precise-prefix-cache-producer" | "token-producer" | "tokenizer" | "burst-prefix-cache-producer" => {
            findings.left_out(format!(
                "{kind}: podpick has its own prefix index, with no tokenizer or KV events"
            ));
        }
        "no-hit-lru-scorer" | "random-picker" => {
            findings.left_out(format!("{kind}: the best pod goes first, and ties take turns"));
        }
        "round-robin-fairness-policy" => {
            findings.changed(format!("{kind}: tenants share by tokens, and not by requests"))
        }
        "global-strict-fairness-policy" => {
            findings.differs(format!("{kind}: tenants share by tokens, whoever came first"))
        }
        "encode-filter" | "always-disagg-multimodal-decider" => {
            findings.differs(format!("{kind}: podpick names no encode pods"))
        }
        "data-parallel-profile-handler" => {
            findings.differs(format!("{kind}: list each rank's port in the pool's targetPorts"))
        }
        "p2p-source-producer" => {
            findings.differs(format!("{kind}: podpick names no peer to fetch a cache from"))
        }
        _ if only_feeds_others => findings.left_out(format!("{kind}, which only feeds other plugins")),
        _ => findings.differs(format!("{kind}: podpick has no such plugin")),
    }
}
