//! What the Router is told of a request that needs a pod.

use crate::Micros;
use crate::client::Client;
use crate::eligibility::Subset;
use crate::request::prompt::Prompt;

/// No engine runs more sequences at once, whatever a client asks for.
const MAX_SEQUENCES: u32 = 4096;
/// A list of this many still fits the 8 KiB that Envoy copies from a header to metadata.
pub(super) const MAX_SEARCHED_PODS: u32 = 128;

/// A request for a list of pods.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pick {
    /// Empty if the request belongs wherever the response that it `continues` is stored.
    pub pool: String,
    /// The search for that response stays in this namespace, unless it is empty.
    pub namespace: String,
    pub prompt: Prompt,
    /// The response will show when the first token is ready.
    pub stream: bool,
    pub max_endpoints: u32,
    /// The model or LoRA adapter, after any rewrite.
    pub model: String,
    /// The hash of the session that the request names.
    pub session: Option<u64>,
    /// The hash of the id of an earlier response, which only the pod that gave it has stored.
    pub continues: Option<u64>,
    pub subset: Option<Subset>,
    pub priority: i32,
    /// The hash of the fairness id.
    pub tenant: Option<u64>,
    /// The start of that id, for metrics.
    pub tenant_name: String,
    /// The request can wait in the gateway's queue.
    pub may_wait: bool,
    /// How long it has waited so far.
    pub waited: Micros,
    /// What its body counts against the queue's limit.
    pub body_bytes: u32,
    /// The request is on a path without a parser, such as a model list. Its success does not show that a pod can generate.
    pub is_auxiliary: bool,
    /// Blank in what other gateways are told.
    pub client: Client,
    /// Tells clients apart on all gateways, by key and fairness id. It has too few bits to test a guess at a key with.
    pub client_tag: Option<u32>,
    /// How many prompts it has, if it is a batch. Otherwise 0.
    pub batch: u32,
    /// How many answers it wants to each prompt, if more than one. Otherwise 0.
    pub choices: u32,
    /// The request goes to its pod while its body is still coming, so a long wait may be the client's doing.
    pub is_uploading: bool,
    /// llm-d's sidecar sends requests on this path to a prefill pod, if one is named.
    pub may_split: bool,
    /// The data-parallel rank that a trusted client has asked for.
    pub rank: Option<u32>,
}

impl Pick {
    /// Whether to search the pool for the response that it continues, where that response's pod is not known.
    /// A cluster that takes no list cannot be searched.
    pub fn may_search(&self) -> bool {
        self.continues.is_some() && self.max_endpoints > 1
    }

    pub fn list_length(&self, is_search: bool) -> usize {
        (if is_search { MAX_SEARCHED_PODS } else { self.max_endpoints }) as usize
    }

    /// How many requests the engine counts it as.
    pub fn sequences(&self) -> u32 {
        self.batch.max(1).saturating_mul(self.choices.max(1)).min(MAX_SEQUENCES)
    }
}
