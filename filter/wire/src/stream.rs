//! The messages of the gRPC stream between one Envoy and the controller.
//!
//! Each part of a message is optional, so either side can be newer than the other.

use prost::Message;

use crate::state::{Loads, State};

/// The controller says something at least this often, so that silence means it is gone.
pub const KEEPALIVE_MS: u64 = 250;
/// Neither side accepts a larger message.
pub const MAX_MESSAGE_BYTES: usize = 16 << 20;

#[derive(Clone, PartialEq, Message)]
pub struct ToGateway {
    #[prost(message, optional, tag = "1")]
    pub state: Option<State>,
    #[prost(message, optional, tag = "2")]
    pub loads: Option<Loads>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToController {
    /// In the first message of a stream.
    #[prost(message, optional, tag = "1")]
    pub hello: Option<Hello>,
    #[prost(message, optional, tag = "2")]
    pub ack: Option<Ack>,
    /// The endpoints whose numbers have changed since the last message on this stream.
    #[prost(message, repeated, tag = "3")]
    pub reports: Vec<Report>,
    /// The last reports of this gateway's earlier Routers. Only their counters still hold.
    #[prost(message, repeated, tag = "4")]
    pub settled: Vec<Report>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Hello {
    /// Names one Envoy process for as long as it runs.
    #[prost(string, tag = "1")]
    pub gateway: String,
    /// Grows each time the Router moves to another VM.
    #[prost(uint64, tag = "2")]
    pub epoch: u64,
    /// The plugin_config in force, as JSON.
    #[prost(string, tag = "3")]
    pub config: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ack {
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// Why the version was rejected; empty if every worker now uses it.
    #[prost(string, tag = "2")]
    pub rejection: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub address: String,
    #[prost(uint32, tag = "3")]
    pub in_flight: u32,
    /// The pod keeps failing, and is listed last.
    #[prost(bool, tag = "4")]
    pub failing: bool,
    #[prost(message, required, tag = "5")]
    pub counters: Counters,
    /// Names this run of `counters`. They start from zero in each Router, and for each new pod.
    #[prost(uint64, tag = "6")]
    pub series: u64,
}

/// Running totals for one endpoint. Being totals, they survive a lost message.
#[derive(Clone, Copy, PartialEq, Message)]
pub struct Counters {
    #[prost(uint64, tag = "1")]
    pub served: u64,
    #[prost(uint64, tag = "2")]
    pub failed: u64,
    /// Served in place of an earlier entry of the list.
    #[prost(uint64, tag = "3")]
    pub fallbacks: u64,
}

impl Counters {
    /// Applies `merge` to each pair of fields.
    pub fn zip(self, other: Self, merge: fn(u64, u64) -> u64) -> Self {
        Self {
            served: merge(self.served, other.served),
            failed: merge(self.failed, other.failed),
            fallbacks: merge(self.fallbacks, other.fallbacks),
        }
    }
}

/// What a Router believes that its pods have cached, for another Router to start from.
#[derive(Clone, PartialEq, Message)]
pub struct PodCache {
    #[prost(string, tag = "1")]
    pub pool: String,
    #[prost(string, tag = "2")]
    pub address: String,
    #[prost(fixed64, tag = "3")]
    pub instance: u64,
    /// The blocks, most recently used first.
    #[prost(fixed64, repeated, tag = "4")]
    pub hashes: Vec<u64>,
    #[prost(uint32, repeated, tag = "5")]
    pub sizes: Vec<u32>,
}
