//! One situation: its pods, its traffic and its gateways. As JSON, it lists only what differs from the plainest one.

use fastrand::Rng;
use podpick_sim::engine::Shape;
use podpick_wire::config::PluginConfig;
use podpick_wire::routing::{FlowControl, SessionAdmission};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::traffic::{BLOCK_TOKENS, Keys, Traffic};
use crate::setup::{PodSetup, Readings, Setup};

/// The context limit of the small pods, where there are any.
const SMALL_CONTEXT: usize = 4096;
const BASE_MODELS: [&str; 2] = ["base", "other"];
const ADAPTERS: [&str; 4] = ["lora-a", "lora-b", "lora-c", "lora-d"];

/// Where pods are unequal, every second pod is the odd one.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Scenario {
    pub seed: u64,
    pub pods: usize,
    pub slots: usize,
    /// As a multiple of an 8B model on an H100.
    pub speed: f64,
    pub cache_tokens: usize,
    /// How many times slower the odd pods are, and their cache and slots as multiples of the others'.
    pub odd_slowness: f64,
    pub odd_cache: f64,
    pub odd_slots: f64,
    pub odd_context: bool,
    pub models: Models,
    /// The seconds that each pod's first three prompts take longer.
    pub warm_up: f64,
    pub change: Change,
    /// Further load that goes straight to the first third of the pods, as a share of their capacity.
    pub bypass: f64,
    pub gauges: Readings,
    pub tells_cached_tokens: bool,

    pub traffic: Traffic,
    /// The traffic of a tenth of the conversations.
    pub beside: Option<Traffic>,
    /// As a share of what the pods could do if only shared prefixes were cached.
    pub load: f64,
    /// Conversations begin in groups of this many.
    pub burst: usize,
    pub streams: bool,
    pub keys: Keys,
    pub bytes_per_token: usize,

    pub gateways: usize,
    pub admission: Admission,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Models {
    One,
    /// The odd pods serve another.
    Two,
    /// All pods have four adapters, and room for two at a time.
    Adapters,
    /// Only the odd pods have them.
    OddAdapters,
}

/// What happens to a quarter of the pods, a third of the way through.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Change {
    None,
    Join,
    Leave,
    Restart,
    Cordon,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Admission {
    Off,
    FlowControl,
    Sessions,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            seed: 0,
            pods: 4,
            slots: 1024,
            speed: 1.0,
            cache_tokens: 460_000,
            odd_slowness: 1.0,
            odd_cache: 1.0,
            odd_slots: 1.0,
            odd_context: false,
            models: Models::One,
            warm_up: 0.0,
            change: Change::None,
            bypass: 0.0,
            gauges: Readings::Fresh,
            tells_cached_tokens: true,
            traffic: Traffic::Chats,
            beside: None,
            load: 0.5,
            burst: 1,
            streams: true,
            keys: Keys::None,
            bytes_per_token: 4,
            gateways: 1,
            admission: Admission::Off,
        }
    }
}

impl Scenario {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let plain = Self::default();
        Self {
            seed,
            pods: 2_f64.powf(1.0 + 5.0 * rng.f64()).round() as usize,
            slots: 1 << rng.u32(0..=10),
            speed: one_of(rng, &[0.25, 1.0, 1.0, 3.0]),
            cache_tokens: one_of(rng, &[100_000, 200_000, 460_000, 1_000_000]),
            odd_slowness: now_and_then(rng, 1.0, &[1.5, 2.0, 4.0]),
            odd_cache: now_and_then(rng, 1.0, &[0.5, 4.0]),
            odd_slots: now_and_then(rng, 1.0, &[0.25, 0.5]),
            odd_context: now_and_then(rng, false, &[true]),
            models: now_and_then(rng, plain.models, &[Models::Two, Models::Adapters, Models::OddAdapters]),
            warm_up: now_and_then(rng, 0.0, &[1.0, 3.0]),
            change: now_and_then(
                rng,
                plain.change,
                &[Change::Join, Change::Leave, Change::Restart, Change::Cordon],
            ),
            bypass: now_and_then(rng, 0.0, &[0.2, 0.5]),
            gauges: now_and_then(rng, plain.gauges, &[Readings::Late, Readings::Absent, Readings::NeverZero]),
            tells_cached_tokens: rng.bool(),
            traffic: one_of(rng, &Traffic::MAIN),
            beside: now_and_then(rng, None, &Traffic::BESIDE.map(Some)),
            load: f64::from(rng.u32(2..=26)) / 20.0,
            burst: now_and_then(rng, 1, &[8, 64]),
            streams: now_and_then(rng, true, &[false]),
            keys: one_of(rng, &[Keys::None, Keys::Honest, Keys::Shared, Keys::Random]),
            bytes_per_token: now_and_then(rng, 4, &[3, 5]),
            gateways: rng.usize(1..=4),
            admission: one_of(
                rng,
                &[Admission::Off, Admission::Off, Admission::FlowControl, Admission::Sessions],
            ),
        }
    }

    /// The keys whose values are not those of the plainest scenario.
    pub fn differences(&self) -> Map<String, Value> {
        let [Value::Object(mut own), plain] =
            [self, &Self::default()].map(|scenario| serde_json::json!(scenario))
        else {
            unreachable!("a scenario is an object")
        };
        own.retain(|key, value| plain[key] != *value);
        own
    }

    /// The names that clients ask for, each as often as it is listed.
    pub fn model_names(&self) -> Vec<&'static str> {
        match self.models {
            Models::One => vec![BASE_MODELS[0]],
            Models::Two => BASE_MODELS.into(),
            Models::Adapters => [&BASE_MODELS[..1], &ADAPTERS].concat(),
            Models::OddAdapters => [&[BASE_MODELS[0]; 6][..], &ADAPTERS].concat(),
        }
    }

    /// `seconds` is the time over which conversations begin.
    pub fn setup(&self, seconds: f64) -> Setup {
        let mut pods: Vec<_> = (0..self.pods).map(|number| self.pod(number)).collect();
        let at = seconds / 3.0;
        let changing = (self.pods - self.pods.div_ceil(4)).max(self.kinds_of_pod())..self.pods;
        for number in changing {
            match self.change {
                Change::None => {}
                Change::Join => pods[number].membership.start = at,
                Change::Leave => pods[number].membership.end = at,
                Change::Cordon => pods[number].cordoned_at = at,
                Change::Restart => {
                    pods[number].membership.end = at;
                    let membership = at * 1.2..f64::INFINITY;
                    pods.push(PodSetup { membership, replaces: Some(number), ..self.pod(number) });
                }
            }
        }
        let shape = Shape {
            block_tokens: BLOCK_TOKENS,
            blocks: self.cache_tokens / BLOCK_TOKENS,
            max_running: self.slots,
            warm_up: self.warm_up,
            timing: Shape::DEFAULT.timing.faster(self.speed),
            ..Shape::DEFAULT
        };
        Setup {
            gateways: self.gateways,
            seed: self.seed,
            config: self.config(),
            pods,
            shape,
            tells_cached_tokens: self.tells_cached_tokens,
            gauges: self.gauges,
            streams: self.streams,
            ..Setup::default()
        }
    }

    /// How many of the first pods it takes to serve every request.
    fn kinds_of_pod(&self) -> usize {
        match (self.models, self.odd_context) {
            (Models::One | Models::Adapters, _) => 1,
            (_, false) => 2,
            (_, true) => 4,
        }
    }

    fn pod(&self, number: usize) -> PodSetup {
        let is_odd = number % 2 == 1;
        let mut models = vec![BASE_MODELS[usize::from(is_odd && self.models == Models::Two)]];
        if self.models == Models::Adapters || (is_odd && self.models == Models::OddAdapters) {
            models.extend(ADAPTERS);
        }
        // Each model keeps a pod with a large context.
        let is_small = if self.kinds_of_pod() > 1 { number % 4 >= 2 } else { is_odd };
        let context_tokens = if is_small { SMALL_CONTEXT } else { self.cache_tokens / 2 };
        let usual = PodSetup {
            models: models.into_iter().map(String::from).collect(),
            context_tokens: self.odd_context.then_some(context_tokens),
            ..PodSetup::default()
        };
        if is_odd {
            PodSetup {
                slowness: self.odd_slowness,
                cache_multiple: self.odd_cache,
                slot_multiple: self.odd_slots,
                ..usual
            }
        } else {
            usual
        }
    }

    /// A plain balancer sheds nothing, so the queue's limits are out of reach.
    fn config(&self) -> PluginConfig {
        let sessions = (self.admission == Admission::Sessions).then(SessionAdmission::default);
        let flow =
            FlowControl { timeout_ms: 3_600_000, max_bytes: 1 << 40, sessions, ..FlowControl::default() };
        PluginConfig {
            flow_control: (self.admission != Admission::Off).then_some(flow),
            ..PluginConfig::default()
        }
    }
}

impl std::fmt::Display for Scenario {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        Value::Object(self.differences()).fmt(f)
    }
}

fn one_of<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// One of `others` in a quarter of the scenarios.
fn now_and_then<T: Copy>(rng: &mut Rng, usual: T, others: &[T]) -> T {
    let other = one_of(rng, others);
    if rng.u32(..4) == 0 { other } else { usual }
}
