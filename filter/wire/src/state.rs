//! Pool state. Membership changes rarely and carries a version; load changes all the time and does not.

use std::collections::BTreeMap;

use prost::{Enumeration, Message};

/// Every pool the controller knows.
#[derive(Clone, PartialEq, Message)]
pub struct State {
    /// A hash of the other fields, so that equal states have equal versions on any controller. It leaves out the
    /// pools' `catalogs`, so a state is sent again under the same version when only those change.
    #[prost(uint64, tag = "1")]
    pub version: u64,
    /// Seeds the hashes of prompts.
    #[prost(fixed64, tag = "2")]
    pub hash_key: u64,
    #[prost(message, repeated, tag = "3")]
    pub pools: Vec<Pool>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pool {
    #[prost(string, tag = "1")]
    pub name: String,
    /// Empty outside Kubernetes.
    #[prost(string, tag = "2")]
    pub namespace: String,
    #[prost(message, repeated, tag = "3")]
    pub endpoints: Vec<Endpoint>,
    /// With several pools behind one route, the models that this one serves.
    #[prost(string, repeated, tag = "4")]
    pub models: Vec<String>,
    /// As Kubernetes spells it. Empty means `http`.
    #[prost(string, tag = "5")]
    pub app_protocol: String,
    /// In order of precedence, except that a rule that names the model beats one that names none.
    #[prost(message, repeated, tag = "6")]
    pub rewrites: Vec<Rewrite>,
    /// Priorities by objective name.
    #[prost(btree_map = "string, sint32", tag = "7")]
    pub objectives: BTreeMap<String, i32>,
    /// `NAME.NAMESPACE` of the Service that Istio makes for it. A pool from a file matches in any namespace, and
    /// has only `NAME`.
    #[prost(string, tag = "8")]
    pub istio_service: String,
    /// What the endpoints say that they serve. An endpoint that has not said is in no catalog.
    #[prost(message, repeated, tag = "9")]
    pub catalogs: Vec<Catalog>,
}

/// One answer to `GET /v1/models`, and the endpoints that gave it.
#[derive(Clone, PartialEq, Message)]
pub struct Catalog {
    /// Places in the pool's `endpoints`.
    #[prost(uint32, repeated, tag = "1")]
    pub endpoints: Vec<u32>,
    /// The names of the base model.
    #[prost(string, repeated, tag = "2")]
    pub models: Vec<String>,
    #[prost(string, repeated, tag = "3")]
    pub adapters: Vec<String>,
}

impl Pool {
    /// Unique among pools: `name`, or `namespace/name` in Kubernetes.
    pub fn id(&self) -> String {
        if self.namespace.is_empty() {
            self.name.clone()
        } else {
            format!("{}/{}", self.namespace, self.name)
        }
    }
}

#[derive(Clone, PartialEq, Message)]
pub struct Rewrite {
    /// Empty means any model, or none.
    #[prost(string, repeated, tag = "1")]
    pub models: Vec<String>,
    #[prost(message, repeated, tag = "2")]
    pub targets: Vec<Target>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Target {
    #[prost(string, tag = "1")]
    pub model: String,
    #[prost(uint32, tag = "2")]
    pub weight: u32,
}

#[derive(Clone, PartialEq, Message)]
pub struct Endpoint {
    /// `ip:port`, spelt as Envoy spells it.
    #[prost(string, tag = "1")]
    pub address: String,
    #[prost(string, tag = "2")]
    pub name: String,
    /// Changes when another process takes over the address, whose cache is then empty.
    #[prost(fixed64, tag = "3")]
    pub instance: u64,
    #[prost(btree_map = "string, string", tag = "4")]
    pub labels: BTreeMap<String, String>,
    /// It gets no new conversations.
    #[prost(bool, tag = "5")]
    pub cordoned: bool,
}

/// The latest scrapes, in the order of the pools and endpoints of the state with this version.
#[derive(Clone, PartialEq, Message)]
pub struct Loads {
    #[prost(uint64, tag = "1")]
    pub version: u64,
    #[prost(message, repeated, tag = "2")]
    pub pools: Vec<PoolLoads>,
}

#[derive(Clone, PartialEq, Message)]
pub struct PoolLoads {
    #[prost(message, repeated, tag = "1")]
    pub endpoints: Vec<Load>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Load {
    #[prost(enumeration = "Scrape", tag = "1")]
    pub scrape: i32,
    #[prost(uint32, tag = "2")]
    pub waiting: u32,
    #[prost(uint32, tag = "3")]
    pub running: u32,
    /// From 0 to 1.
    #[prost(float, tag = "4")]
    pub kv_usage: f32,
    /// The size of the KV cache, or 0 if the pod does not tell.
    #[prost(uint64, tag = "5")]
    pub capacity_tokens: u64,
    /// Grows when the server is seen to restart, which empties its cache.
    #[prost(uint32, tag = "6")]
    pub restarts: u32,
    /// `None` for a server that says nothing of LoRA.
    #[prost(message, optional, tag = "7")]
    pub lora: Option<Lora>,
    /// Changes with each new reading of the gauges. 0 means that the controller does not number its readings.
    #[prost(uint32, tag = "8")]
    pub reading: u32,
    /// Why the pod is `Silent`.
    #[prost(enumeration = "Absence", tag = "9")]
    pub absence: i32,
    /// The engine's running total of output tokens, or 0 if it does not tell.
    #[prost(uint64, tag = "10")]
    pub generated_tokens: u64,
    /// The engine caches whole blocks of this many tokens. 0 if it does not tell.
    #[prost(uint32, tag = "11")]
    pub block_tokens: u32,
    /// The engine has prefix caching turned off.
    #[prost(bool, tag = "12")]
    pub lacks_prefix_cache: bool,
    /// It has never answered, so a pod that has is a safer choice.
    #[prost(bool, tag = "13")]
    pub is_untried: bool,
}

/// Models are named by the xxh3 hash of their name.
#[derive(Clone, PartialEq, Message)]
pub struct Lora {
    /// How many adapters fit at once.
    #[prost(uint32, tag = "1")]
    pub slots: u32,
    /// The adapters that have requests.
    #[prost(fixed64, repeated, tag = "2")]
    pub active: Vec<u64>,
    #[prost(fixed64, tag = "3")]
    pub base_model: u64,
}

/// What the numbers in a [`Load`] are worth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Scrape {
    /// There are no recent numbers, and no sign that the pod is down.
    Unknown = 0,
    Fresh = 1,
    /// The pod cannot take requests. [`Absence`] says why.
    Silent = 2,
}

/// Why a pod cannot take requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
#[repr(i32)]
pub enum Absence {
    /// It refuses connections, or does not answer in time.
    NoAnswer = 0,
    /// It answers 503, as a server does while it loads its model.
    NotReady = 1,
    /// Its engine has been put to sleep.
    Asleep = 2,
}
