//! What VMs send each other over shared queues. Old and new builds of the module meet here during a reload.

use podpick_wire::proto::{Decision, Live, Pick, Progress};
use prost::{Message, Oneof};

use crate::host::{ContextId, Host, QueueId, VmId};

#[derive(Clone, PartialEq, Message)]
pub struct Mail {
    #[prost(uint32, tag = "1")]
    pub from: VmId,
    /// A VM's queue is reused, so mail can find a later holder of it. 0 on the owner's queue.
    #[prost(uint32, tag = "2")]
    pub to: VmId,
    #[prost(uint32, tag = "3")]
    pub reply_queue: QueueId,
    /// Look at the roster now, not at the next heartbeat.
    #[prost(bool, tag = "4")]
    pub wake: bool,
    #[prost(message, repeated, tag = "5")]
    pub updates: Vec<Update>,
    /// Every request that the sender has open once the updates have been applied.
    #[prost(message, optional, tag = "6")]
    pub census: Option<Census>,
    /// The sender's generation, which tells whether it has the owner's plugin_config.
    #[prost(fixed64, tag = "7")]
    pub generation: u64,
}

/// What one VM tells another of one request. From the owner, an update without an event means that the Router does
/// not know the request.
#[derive(Clone, PartialEq, Message)]
pub struct Update {
    #[prost(uint32, tag = "1")]
    pub context: ContextId,
    #[prost(oneof = "RequestEvent", tags = "2, 3, 4, 5")]
    pub event: Option<RequestEvent>,
    /// The worker asks again, for a request that waited under an earlier owner.
    #[prost(bool, tag = "6")]
    pub has_waited: bool,
}

#[derive(Clone, PartialEq, Oneof)]
pub enum RequestEvent {
    #[prost(message, tag = "2")]
    Ask(Pick),
    #[prost(message, tag = "3")]
    Decided(Decision),
    #[prost(message, tag = "4")]
    Live(Live),
    #[prost(message, tag = "5")]
    Progress(Progress),
}

#[derive(Clone, PartialEq, Message)]
pub struct Census {
    /// [`RequestEvent::Live`] for each, or no event if it awaits a decision.
    #[prost(message, repeated, tag = "1")]
    pub requests: Vec<Update>,
    /// The epoch of the owner that it was taken for. Release 0.1.0 does not say.
    #[prost(uint64, optional, tag = "2")]
    pub epoch: Option<u64>,
}

impl Mail {
    pub fn send(&self, host: &dyn Host, queue: QueueId) {
        host.enqueue(queue, &self.encode_to_vec());
    }
}

impl Update {
    pub fn new(context: ContextId, event: Option<RequestEvent>) -> Self {
        Self { context, event, has_waited: false }
    }
}
