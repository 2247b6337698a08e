//! Carries over when requests wait or are refused, and adds no limit that the EPP does not have.

use podpick_istio::{items, quantity};
use podpick_wire::config::PluginConfig;
use podpick_wire::routing::{FlowControl, Saturation};
use serde_json::{Map, Value};

use super::epp::{EppConfig, Parameters};
use super::findings::Findings;

/// The highest values that plugin_config takes, which no pod reaches.
const NO_QUEUE_LIMIT: u32 = 1 << 30;
const NO_BACKLOG_LIMIT_MS: u64 = 3_600_000;
const MOST_REQUESTS: u64 = 100_000;
const LONGEST_WAIT_MS: u64 = 3_600_000;
/// The EPP's defaults.
const MAX_CONCURRENCY: f64 = 100.0;
const BAND_BYTES: u64 = 1_000_000_000;

pub fn carry_over(epp: &EppConfig, config: &mut PluginConfig, findings: &mut Findings) {
    config.saturation = saturation(epp, findings);
    for gate in &epp.feature_gates {
        match gate.as_str() {
            "flowControl" | "flowControl=true" => config.flow_control = Some(flow_control(epp, findings)),
            "flowControl=false" => {}
            _ => findings.left_out(format!("the feature gate {gate}")),
        }
    }
}

/// The EPP goes by one detector: the one that is named, or else that of utilization.
fn saturation(epp: &EppConfig, findings: &mut Findings) -> Saturation {
    let named = epp.flow_control.get("saturationDetector").and_then(|detector| detector.get("pluginRef"));
    let named = named.or(epp.saturation_detector.get("pluginRef")).and_then(Value::as_str);
    let detector = epp.plugin(named.unwrap_or("utilization-detector"));
    let kind = detector.map(|plugin| plugin.kind.as_str()).or(named).unwrap_or("utilization-detector");
    let mut parameters =
        detector.map_or_else(|| Parameters(epp.saturation_detector.clone()), |plugin| plugin.parameters());
    parameters.0.remove("pluginRef");
    for other in epp.plugins.iter().filter(|plugin| plugin.kind.ends_with("-detector")) {
        let is_filter = epp.scheduling_profiles.iter().any(|profile| profile.weight_of(other).is_some());
        if is_filter && detector.is_none_or(|detector| detector.name() != other.name()) {
            findings.differs(format!(
                "{} filters pods in a profile, and podpick has only the saturation detector's limits",
                other.name()
            ));
        }
    }
    let mut limits = Saturation::default();
    match kind {
        "utilization-detector" => {
            limits.queue_depth =
                parameters.number("queueDepthThreshold").map_or(limits.queue_depth, |depth| depth as u32);
            limits.kv_usage = parameters.number("kvCacheUtilThreshold").unwrap_or(limits.kv_usage);
        }
        "concurrency-detector" => {
            let max_requests = parameters.number("maxConcurrency").unwrap_or(MAX_CONCURRENCY) as u32;
            limits = Saturation { queue_depth: NO_QUEUE_LIMIT, kv_usage: 1.0, max_requests };
            if parameters.0.remove("concurrencyMode").is_some_and(|mode| mode != "requests") {
                findings.differs(
                    "concurrency-detector counts tokens, and podpick limits only a pod's requests".to_owned(),
                );
            }
        }
        _ => findings.differs(format!("podpick has no saturation detector like {kind}")),
    }
    for key in parameters.0.keys() {
        findings.left_out(format!("the parameter {key} of {kind}"));
    }
    limits
}

fn flow_control(epp: &EppConfig, findings: &mut Findings) -> FlowControl {
    let mut flow =
        FlowControl { max_bytes: BAND_BYTES, max_backlog_ms: NO_BACKLOG_LIMIT_MS, ..FlowControl::default() };
    for (key, value) in &epp.flow_control {
        let number = value.as_u64().or_else(|| quantity::parse(value.as_str()?));
        let time = value.as_str().and_then(|text| humantime::parse_duration(text).ok());
        match (key.as_str(), number, time.map(|time| time.as_millis() as u64)) {
            // A policy is a plugin, and has a finding of its own. 0 is no limit beyond that of each band.
            ("saturationDetector" | "usageLimitPolicyPluginRef", ..)
            | ("maxRequests" | "maxBytes", Some(0), _) => {}
            ("maxRequests", Some(count @ ..=MOST_REQUESTS), _) => flow.max_requests = count as u32,
            ("maxRequests", Some(_), _) => {
                flow.max_requests = MOST_REQUESTS as u32;
                findings.differs(format!("at most {MOST_REQUESTS} requests can wait in each gateway"));
            }
            ("maxBytes", Some(bytes), _) => flow.max_bytes = bytes,
            ("defaultRequestTTL", _, Some(time @ 1..=LONGEST_WAIT_MS)) => flow.timeout_ms = time,
            ("defaultRequestTTL", _, Some(_)) => {
                flow.timeout_ms = LONGEST_WAIT_MS;
                findings.differs("a request can wait for an hour at most".to_owned());
            }
            ("enableEviction", ..) if *value == false => {}
            ("enableEviction", ..) => findings
                .differs("flowControl.enableEviction: podpick never ends a running request".to_owned()),
            ("priorityBands" | "defaultPriorityBand" | "defaultNegativePriorityBand", ..) => {
                let mut bands = items(value).iter().chain([value]).filter_map(Value::as_object);
                if bands.any(has_limits) {
                    findings
                        .differs(format!("flowControl.{key}: all priorities share the limits of one queue"));
                }
            }
            _ => findings.differs(format!("flowControl.{key}: podpick has no such setting")),
        }
    }
    findings.changed(format!(
        "each gateway or picker has its own queue, and may hold {} MB of bodies in it. Give it the memory",
        flow.max_bytes / 1_000_000
    ));
    flow
}

fn has_limits(band: &Map<String, Value>) -> bool {
    band.contains_key("maxRequests") || band.contains_key("maxBytes")
}
