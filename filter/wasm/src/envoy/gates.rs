//! What the filter knows of the gates in its instance, and how it gives them orders.

use std::cell::Cell;

use podpick_core::exchange::Order;
use podpick_core::host::Stream;
use podpick_core::refusal::ErrorFormat;
use podpick_wire::names::RETRY_HEADER;
use proxy_wasm::hostcalls;

use super::stream::HttpStream;
use crate::host::ContextId;

thread_local! {
    /// The number of root contexts that are gates.
    static GATES: Cell<usize> = const { Cell::new(0) };
}

/// Counts as a gate of this instance for as long as it lives.
pub struct Presence(());

impl Presence {
    pub fn new() -> Self {
        GATES.set(GATES.get() + 1);
        Self(())
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        GATES.set(GATES.get().saturating_sub(1));
    }
}

pub fn is_loaded() -> bool {
    GATES.get() > 0
}

pub fn carry_out(context: ContextId, order: Order, format: ErrorFormat) {
    if hostcalls::set_effective_context(context).is_err() {
        return;
    }
    let mut stream = HttpStream::default();
    match order {
        Order::Release => drop(hostcalls::resume_http_response()),
        Order::Abandon => {
            stream.set_response_header(RETRY_HEADER, Some("1"));
            let _ = hostcalls::resume_http_response();
        }
        Order::SendBody => drop(hostcalls::resume_http_request()),
        Order::Refuse(refusal) => stream.reply(refusal.reply(format)),
        // The core gives this order only to a host that can carry it out.
        Order::Answer => {}
    }
}
