//! What a VM needs from Envoy, apart from the requests themselves.

use podpick_core::Micros;
use podpick_core::exchange::Order;
use podpick_core::host::Stream;
use podpick_core::refusal::ErrorFormat;

/// The SDK's id of an HTTP context. It is unique within a VM.
pub type ContextId = u32;
/// Names a VM of this Envoy. Ids are handed out in order, so a higher one started later.
pub type VmId = u32;
/// Names a shared queue to every VM of the process.
pub type QueueId = u32;
pub type StreamToken = u32;

/// The property by which a gate finds the request that an attempt belongs to.
pub const REQUEST_PROPERTY: &str = "podpick.request";

/// What Envoy is to do with a request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Continue,
    Pause,
}

/// Envoy's own stats, which outlive the controller.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stat {
    StateVersion,
    ControllerConnected,
    Picks,
    LocalPicks,
}

pub trait Host {
    /// The wall clock. It can jump.
    fn wall_time(&self) -> Micros;
    fn set_tick_period(&self, period: Micros);
    fn node_id(&self) -> String;
    /// The hash that the VM's configuration gives for this module, or nothing.
    fn module_hash(&self) -> String;

    /// The value of a key in shared data, with its compare-and-swap number.
    fn get_shared(&self, key: &str) -> Option<(Vec<u8>, u32)>;
    /// With `cas`, writes only if that is still the key's number, or the key does not exist.
    fn set_shared(&self, key: &str, value: &[u8], cas: Option<u32>) -> bool;

    /// From now on, this VM is the one that is told when the queue has something in it.
    fn register_queue(&self, name: &str) -> QueueId;
    fn enqueue(&self, queue: QueueId, message: &[u8]);
    fn dequeue(&self, queue: QueueId) -> Option<Vec<u8>>;

    fn open_stream(&self) -> Option<StreamToken>;
    fn send_on_stream(&self, token: StreamToken, message: &[u8]);
    fn cancel_stream(&self, token: StreamToken);

    /// Sets a gauge, or adds to a counter.
    fn record(&self, stat: Stat, value: u64);

    /// Runs `act` on a paused request from outside its own callbacks, and resumes it if `act` says so.
    fn with_paused(&self, context: ContextId, act: &mut dyn FnMut(&mut dyn Stream) -> Flow);

    /// Whether this instance of the module runs as a gate too.
    fn has_gate(&self) -> bool;
    /// Carries out an order for the attempt whose gate has this context. `format` is for an answer to the client.
    fn order_gate(&self, context: ContextId, order: Order, format: ErrorFormat);
}
