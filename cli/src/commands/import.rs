//! `podpick import`: an EndpointPickerConfig as plugin_config, and a list of what could not come along.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use podpick_common::document;
use podpick_common::text::one_line;
use podpick_wire::config::{ParserName, PluginConfig};
use podpick_wire::lenient;
use podpick_wire::routing::{Expression, FlowControl, Operator, PolicyName, Scorers, Selector};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::output::emit;
use podpick_istio::quantity;
use podpick_render::plugin_config;

/// podpick does what these do without being told.
const BUILT_IN: [&str; 17] = [
    "approx-prefix-cache-producer",
    "core-metrics-extractor",
    "decode-filter",
    "disagg-headers-handler",
    "disagg-profile-handler",
    "endpoint-notification-source",
    "fcfs-ordering-policy",
    "inflight-load-producer",
    "k8s-notification-source",
    "metrics-data-source",
    "pd-profile-handler",
    "prefill-filter",
    "prefill-header-handler",
    "program-aware-fairness",
    "session-id-producer",
    "single-profile-handler",
    "static-usage-limit-policy",
];

#[derive(clap::Args)]
pub struct Args {
    /// YAML or JSON. plugin_config goes to standard output, and the list to standard error
    #[arg(value_name = "ENDPOINT_PICKER_CONFIG")]
    file: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Source {
    kind: String,
    plugins: Vec<Plugin>,
    scheduling_profiles: Vec<Profile>,
    feature_gates: Vec<String>,
    flow_control: Map<String, Value>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
struct Plugin {
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    parameters: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
struct Profile {
    name: String,
    #[serde(default)]
    plugins: Vec<Reference>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Reference {
    plugin_ref: String,
    weight: Option<Weight>,
}

#[derive(Clone, Copy, Deserialize)]
struct Weight(#[serde(with = "lenient::Decimal::<1_000_000>")] f64);

pub fn run(args: Args) -> anyhow::Result<()> {
    let text = document::read(&args.file)?;
    let import = document::parse(&text).and_then(convert).with_context(|| args.file.display().to_string())?;
    // What the filter would reject must not be printed as if it were fine.
    PluginConfig::parse(import.config.to_json().as_bytes())
        .map_err(anyhow::Error::msg)
        .context("a value is out of podpick's range")?;
    emit(format!("{:#}\n", plugin_config::compact(&import.config)))?;
    for note in &import.notes {
        eprintln!("{}", one_line(note));
    }
    Ok(())
}

struct Import {
    config: PluginConfig,
    notes: BTreeSet<String>,
}

fn convert(source: Source) -> anyhow::Result<Import> {
    ensure!(source.kind == "EndpointPickerConfig", "its `kind` is not EndpointPickerConfig");
    let config = PluginConfig {
        policy: PolicyName::Weighted,
        scorers: Scorers::default(),
        min_prefill_tokens: 0,
        parsers: Vec::new(),
        ..PluginConfig::default()
    };
    let mut import = Import { config, notes: BTreeSet::new() };
    let name_of = |plugin: &Plugin| plugin.name.clone().unwrap_or_else(|| plugin.kind.clone());
    let profiles = &source.scheduling_profiles;
    let main = ["decode", "default"]
        .iter()
        .find_map(|name| profiles.iter().find(|profile| profile.name == *name))
        .or(profiles.first());
    for profile in profiles {
        if let Some(unknown) = profile
            .plugins
            .iter()
            .find(|used| source.plugins.iter().all(|plugin| name_of(plugin) != used.plugin_ref))
        {
            bail!(
                "the profile {} refers to the plugin {}, which is not defined",
                profile.name,
                unknown.plugin_ref
            );
        }
        if main.is_some_and(|main| main.name != profile.name) {
            let why = if profile.name == "prefill" {
                "prefill pods are ranked as decode pods are"
            } else {
                "a pool has one policy"
            };
            import.leave_out(&format!("the profile {}: {why}", profile.name));
        }
    }
    for plugin in &source.plugins {
        // Without profiles, every plugin is in the one that the EPP makes.
        let weight = main.map_or(Some(1.0), |main| {
            main.plugins
                .iter()
                .find(|used| used.plugin_ref == name_of(plugin))
                .map(|used| used.weight.map_or(1.0, |weight| weight.0))
        });
        import.plugin(plugin, weight)?;
    }
    import.flow_control(&source);
    for key in source.rest.keys().filter(|key| {
        !["apiVersion", "metadata", "parser", "requestHandler", "saturationDetector"].contains(&key.as_str())
    }) {
        import.leave_out(key);
    }
    if import.config.parsers.is_empty() {
        import.config.parsers = PluginConfig::default().parsers;
    }
    if import.config.scorers == Scorers::default() {
        (import.config.policy, import.config.scorers) =
            (PolicyName::Default, PluginConfig::default().scorers);
        import.notes.insert("changed: no scorer came along, so podpick's default policy is used".to_owned());
    }
    Ok(import)
}

impl Import {
    fn leave_out(&mut self, what: &str) {
        self.notes.insert(format!("not carried over: {what}"));
    }

    /// `weight` is `None` if the main profile does not use the plugin.
    fn plugin(&mut self, plugin: &Plugin, weight: Option<f64>) -> anyhow::Result<()> {
        let (kind, mut parameters) = (plugin.kind.as_str(), plugin.parameters.clone().unwrap_or_default());
        let mut number = |key: &str| parameters.remove(key).and_then(|value| value.as_f64());
        let config = &mut self.config;
        if let Some((scorer, stand_in)) = scorer(&mut config.scorers, kind) {
            *scorer += weight.unwrap_or(0.0);
            if weight.is_some()
                && let Some(name) = stand_in
            {
                self.notes.insert(format!("changed: {kind} became the {name} scorer"));
            }
        } else {
            match kind {
                "max-score-picker" => {
                    config.max_endpoints =
                        number("maxNumOfEndpoints").map_or(config.max_endpoints, |count| count as u32)
                }
                "prefix-based-pd-decider" => {
                    config.min_prefill_tokens = number("nonCachedTokens").unwrap_or(0.0) as u32
                }
                "always-disagg-pd-decider" => {
                    config.min_prefill_tokens = 1;
                    config.always_split = true;
                }
                "utilization-detector" => {
                    let limits = &mut config.saturation;
                    limits.queue_depth =
                        number("queueDepthThreshold").map_or(limits.queue_depth, |depth| depth as u32);
                    limits.kv_usage = number("kvCacheUtilThreshold").unwrap_or(limits.kv_usage);
                }
                "concurrency-detector" => {
                    config.saturation.max_requests = number("maxConcurrency").unwrap_or(100.0) as u32
                }
                "label-selector-filter" | "by-label-selector" | "by-label" if weight.is_some() => {
                    let selector =
                        selector(std::mem::take(&mut parameters)).with_context(|| kind.to_owned())?;
                    config.selector.match_labels.extend(selector.match_labels);
                    config.selector.match_expressions.extend(selector.match_expressions);
                }
                "openai-parser" => config.parsers.push(ParserName::Openai),
                "anthropic-parser" => config.parsers.push(ParserName::Anthropic),
                "sglanghttp-parser" => config.parsers.push(ParserName::Sglang),
                "vllmgrpc-parser" => config.parsers.push(ParserName::VllmGrpc),
                "passthrough-parser" => config.parsers.push(ParserName::Passthrough),
                _ if BUILT_IN.contains(&kind) => {}
                _ => {
                    self.leave_out(&format!("{kind}: {}", why_not(kind)));
                    return Ok(());
                }
            }
        }
        // The deciders are plugins of their own, and have their own notes.
        for key in parameters.keys().filter(|key| *key != "deciders") {
            self.leave_out(&format!("the parameter {key} of {kind}"));
        }
        Ok(())
    }

    fn flow_control(&mut self, source: &Source) {
        let mut flow = FlowControl::default();
        for (key, value) in source.flow_control.iter().filter(|(key, _)| *key != "saturationDetector") {
            let number = value.as_u64().or_else(|| quantity::parse(value.as_str()?));
            match (key.as_str(), number, value.as_str().and_then(|text| humantime::parse_duration(text).ok()))
            {
                ("maxRequests", Some(count @ 1..), _) => flow.max_requests = count.min(100_000) as u32,
                ("maxBytes", Some(bytes @ 1..), _) => flow.max_bytes = bytes,
                ("defaultRequestTTL", _, Some(time)) if !time.is_zero() => {
                    flow.timeout_ms = time.as_millis() as u64
                }
                _ => self.leave_out(&format!("flowControl.{key}")),
            }
        }
        for gate in &source.feature_gates {
            match gate.as_str() {
                "flowControl" | "flowControl=true" => self.config.flow_control = Some(flow.clone()),
                "flowControl=false" => {}
                _ => self.leave_out(&format!("the feature gate {gate}")),
            }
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
        "session-affinity-scorer" => (&mut scorers.session, None),
        _ => return None,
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

fn why_not(kind: &str) -> &'static str {
    match kind {
        "precise-prefix-cache-producer" | "token-producer" | "tokenizer" => {
            "podpick has its own prefix index, with no tokenizer or KV events"
        }
        "encode-filter" | "always-disagg-multimodal-decider" => "podpick names no encode pods",
        "random-picker" | "weighted-random-picker" => "the best pod goes first, and ties take turns",
        "no-hit-lru-scorer" | "burst-prefix-cache-producer" => "the default policy does this job",
        "data-parallel-profile-handler" => "list each rank's port in the pool's targetPorts",
        "round-robin-fairness-policy" | "global-strict-fairness-policy" => "tenants always share by tokens",
        _ => "podpick has no such plugin",
    }
}
