//! A session with a gateway that only asks for a pod, as NGINX Gateway Fabric does. It tells no path, and nothing of the response.

use std::time::Duration;

use envoy_types::pb::envoy::service::ext_proc::v3::ProcessingRequest;
use podpick_core::host::Stream;
use tokio::time::sleep;

use super::Session;
use crate::pathless;
use crate::unheard::GAUGES_LAG;

impl Session {
    /// Call it once [`Self::next_answer`] has given `None`.
    pub fn end(mut self: Box<Self>) {
        if !self.asks_only || self.has_replied || !self.http.was_sent() {
            return;
        }
        self.http.assume_accepted();
        self.exchange.forgo_response_body();
        self.with_exchange(|exchange, worker, http| exchange.handle_response_headers(worker, http, false));
        self.report();
        let (Some(address), Some(pools)) = (self.http.upstream_address(), self.candidates()) else { return };
        let mut members = pools.directory.pools().map(|(_, pool)| pool.endpoints.as_slice());
        let pool = members.find(|pods| pods.iter().any(|pod| pod.address == address)).unwrap_or_default();
        if self.picker.with(|shared, now| shared.unheard.add(now, &address, pool)) {
            tokio::spawn(async move {
                sleep(Duration::from_micros(GAUGES_LAG)).await;
                drop(self);
            });
        }
    }

    /// Headers without a path wait for the body.
    pub(super) fn receive(&mut self, mut message: ProcessingRequest) {
        if let Some(mut first) = self.pathless.take() {
            pathless::complete(&mut first, Some(&message));
            self.handle_message(*first);
        } else if pathless::lacks_path(&message) {
            if pathless::has_body(&message) {
                self.pathless = Some(Box::new(message));
                return;
            }
            pathless::complete(&mut message, None);
        }
        if !self.has_replied {
            self.handle_message(message);
        }
    }
}
