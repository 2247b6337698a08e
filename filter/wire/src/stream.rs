//! The messages of the gRPC stream between one Envoy and the controller.
//!
//! Each part of a message is optional, so either side can be newer than the other.

use prost::Message;

use crate::counters::Counters;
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
    /// How many other gateways are connected. It comes with each `loads`.
    #[prost(uint32, optional, tag = "3")]
    pub peers: Option<u32>,
    #[prost(message, repeated, tag = "4")]
    pub relayed: Vec<Relayed>,
    #[prost(message, optional, tag = "5")]
    pub question: Option<Question>,
}

/// Another gateway's [`ToController::events`].
#[derive(Clone, PartialEq, Message)]
pub struct Relayed {
    /// Names that gateway. Never 0.
    #[prost(fixed64, tag = "1")]
    pub origin: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub events: Vec<u8>,
}

/// Asks how a request would be routed.
#[derive(Clone, PartialEq, Message)]
pub struct Question {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// The core's `Pick`.
    #[prost(bytes = "vec", tag = "2")]
    pub pick: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Explanation {
    /// That of the question.
    #[prost(uint64, tag = "1")]
    pub id: u64,
    /// Best first, and then those that are left out.
    #[prost(message, repeated, tag = "2")]
    pub pods: Vec<Ranked>,
    #[prost(uint32, tag = "3")]
    pub prompt_tokens: u32,
    #[prost(bool, tag = "4")]
    pub saturated: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ranked {
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(uint32, tag = "2")]
    pub cached_tokens: u32,
    #[prost(uint32, tag = "3")]
    pub requests: u32,
    #[prost(double, tag = "4")]
    pub backlog_seconds: f64,
    /// `None` if it is left out.
    #[prost(double, optional, tag = "5")]
    pub cost: Option<f64>,
    /// Why it is left out, or what else moved it.
    #[prost(string, tag = "6")]
    pub note: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct ToController {
    /// In the first message of a stream.
    #[prost(message, optional, tag = "1")]
    pub hello: Option<Hello>,
    #[prost(message, optional, tag = "2")]
    pub ack: Option<Ack>,
    /// Those whose numbers have changed since the last message on this stream.
    #[prost(message, repeated, tag = "3")]
    pub reports: Vec<Report>,
    /// What has happened to its requests, for the other gateways. The controller does not look inside.
    #[prost(bytes = "vec", tag = "5")]
    pub events: Vec<u8>,
    #[prost(message, optional, tag = "6")]
    pub explanation: Option<Explanation>,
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

/// What a [`Report`] is about, within its pool.
#[derive(Clone, PartialEq, Eq, Hash, PartialOrd, Ord, prost::Oneof)]
pub enum Subject {
    /// By its address.
    #[prost(string, tag = "2")]
    Endpoint(String),
    #[prost(string, tag = "7")]
    Model(String),
}

#[derive(Clone, PartialEq, Message)]
pub struct Report {
    #[prost(string, tag = "1")]
    pub pool: String,
    /// `None` for the pool as a whole.
    #[prost(oneof = "Subject", tags = "2, 7")]
    pub subject: Option<Subject>,
    /// For the pool as a whole, the requests that wait in the gateway.
    #[prost(uint32, tag = "3")]
    pub in_flight: u32,
    /// The pod keeps failing, and is listed last. For the pool as a whole: it is saturated.
    #[prost(bool, tag = "4")]
    pub failing: bool,
    #[prost(message, required, tag = "5")]
    pub counters: Counters,
    /// Names this run of `counters`. They start from zero for each new pod, and in a Router that inherits none.
    #[prost(uint64, tag = "6")]
    pub series: u64,
    /// For an endpoint: what requests have shown of it.
    #[prost(message, optional, tag = "8")]
    pub condition: Option<Condition>,
}

/// What one gateway has learned of an endpoint from its requests.
#[derive(Clone, PartialEq, Message)]
pub struct Condition {
    /// Its failures since it last delivered.
    #[prost(uint32, tag = "1")]
    pub failures: u32,
    /// The latest of those, in words.
    #[prost(string, tag = "2")]
    pub last_failure: String,
    /// It turns down requests for these models, which its peers accept.
    #[prost(string, repeated, tag = "3")]
    pub refused_models: Vec<String>,
    /// It has said that its queue is full.
    #[prost(bool, tag = "4")]
    pub full: bool,
    /// 0 until it has been learned.
    #[prost(float, tag = "5")]
    pub prefill_tokens_per_second: f32,
    /// For one request. 0 until it has been learned.
    #[prost(float, tag = "6")]
    pub output_tokens_per_second: f32,
}
