//! What VMs send each other over shared queues. `vms.proto` describes the messages.

use prost::Message;

use crate::host::{ContextId, Host, QueueId};
pub use crate::proto::update::Event as RequestEvent;
pub use crate::proto::{Census, Mail, Update};

impl Mail {
    pub fn send(&self, host: &dyn Host, queue: QueueId) {
        host.enqueue(queue, &self.encode_to_vec());
    }
}

impl Update {
    pub fn new(context: ContextId, event: Option<RequestEvent>) -> Self {
        Self { context, event }
    }
}
