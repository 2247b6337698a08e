//! [`Host`] on the real Envoy.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use podpick_core::Micros;
use podpick_core::exchange::Order;
use podpick_core::host::Stream;
use podpick_core::refusal::ErrorFormat;
use podpick_wire::names::{GRPC_METHOD, GRPC_SERVICE};
use proxy_wasm::hostcalls;
use proxy_wasm::types::MetricType;

use super::gates;
use super::stream::{HttpStream, text_property};
use crate::host::{ContextId, Flow, Host, QueueId, Stat, StreamToken};

pub struct Envoy {
    /// The filter's root context.
    root: ContextId,
    controller_cluster: String,
    module_hash: String,
    metric_ids: RefCell<BTreeMap<Stat, u32>>,
}

impl Envoy {
    pub fn new(root: ContextId, controller_cluster: String, module_hash: String) -> Self {
        Self { root, controller_cluster, module_hash, metric_ids: RefCell::default() }
    }

    /// Listeners with different controllers share nothing.
    fn shared_name(&self, name: &str) -> String {
        [name, "@", &self.controller_cluster].concat()
    }
}

impl Host for Envoy {
    fn wall_time(&self) -> Micros {
        let since_epoch =
            hostcalls::get_current_time().ok().and_then(|now| now.duration_since(UNIX_EPOCH).ok());
        since_epoch.map_or(0, |time| time.as_secs() * 1_000_000 + u64::from(time.subsec_micros()))
    }

    fn set_tick_period(&self, period: Micros) {
        let _ = hostcalls::set_tick_period(Duration::from_micros(period));
    }

    fn node_id(&self) -> String {
        text_property(&["xds", "node", "id"]).unwrap_or_else(|| "envoy".to_owned())
    }

    fn module_hash(&self) -> String {
        self.module_hash.clone()
    }

    fn get_shared(&self, key: &str) -> Option<(Vec<u8>, u32)> {
        let (value, cas) = hostcalls::get_shared_data(&self.shared_name(key)).ok()?;
        Some((value.unwrap_or_default(), cas?))
    }

    fn set_shared(&self, key: &str, value: &[u8], cas: Option<u32>) -> bool {
        hostcalls::set_shared_data(&self.shared_name(key), Some(value), cas).is_ok()
    }

    fn register_queue(&self, name: &str) -> QueueId {
        hostcalls::register_shared_queue(&self.shared_name(name)).unwrap_or_default()
    }

    fn enqueue(&self, queue: QueueId, message: &[u8]) {
        let _ = hostcalls::enqueue_shared_queue(queue, Some(message));
    }

    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>> {
        hostcalls::dequeue_shared_queue(queue).ok().flatten()
    }

    fn open_stream(&self) -> Option<StreamToken> {
        let service = grpc_service(&self.controller_cluster)?;
        hostcalls::open_grpc_stream(&service, GRPC_SERVICE, GRPC_METHOD, Vec::new()).ok()
    }

    fn send_on_stream(&self, token: StreamToken, message: &[u8]) {
        let _ = hostcalls::send_grpc_stream_message(token, Some(message), false);
    }

    fn cancel_stream(&self, token: StreamToken) {
        let _ = hostcalls::cancel_grpc_stream(token);
    }

    fn record(&self, stat: Stat, value: u64) {
        let (kind, name) = match stat {
            Stat::StateVersion => (MetricType::Gauge, "podpick.state_version"),
            Stat::ControllerConnected => (MetricType::Gauge, "podpick.controller_connected"),
            Stat::Picks => (MetricType::Counter, "podpick.picks"),
            Stat::LocalPicks => (MetricType::Counter, "podpick.local_picks"),
        };
        let mut ids = self.metric_ids.borrow_mut();
        let id = *ids.entry(stat).or_insert_with(|| hostcalls::define_metric(kind, name).unwrap_or_default());
        let _ = hostcalls::record_metric(id, value);
    }

    fn with_paused(&self, context: ContextId, act: &mut dyn FnMut(&mut dyn Stream) -> Flow) {
        if hostcalls::set_effective_context(context).is_ok()
            && act(&mut HttpStream::with_body(usize::MAX)) == Flow::Continue
        {
            let _ = hostcalls::resume_http_request();
        }
    }

    fn has_gate(&self) -> bool {
        gates::is_loaded()
    }

    fn order_gate(&self, context: ContextId, order: Order, format: ErrorFormat) {
        gates::carry_out(context, order, format);
        // Timers and streams belong to the root of the current context. A timer for the gate's root crashes Envoy.
        let _ = hostcalls::set_effective_context(self.root);
    }
}

/// An `envoy.config.core.v3.GrpcService` in protobuf's encoding.
///
/// Envoy also takes a plain cluster name, but misreads one that happens to parse as this message, and
/// would send it as the `:authority`, where Istio's `|` is not allowed. The SDK wants a string, so every
/// length must stay under 128; fields of `envoy_grpc` are sent apart for that, and Envoy merges them.
fn grpc_service(cluster: &str) -> Option<String> {
    fn field(number: u8, value: &str) -> Option<String> {
        let length = u8::try_from(value.len()).ok().filter(u8::is_ascii)?;
        Some(format!("{}{}{value}", char::from(number << 3 | 2), char::from(length)))
    }
    Some(field(1, &field(1, cluster)?)? + &field(1, &field(2, "podpick")?)?)
}
