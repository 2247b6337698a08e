//! What a request's headers say, read in one pass.

use podpick_wire::config::{ControlHeader, PluginConfig};
use podpick_wire::names::{OWNED_HEADERS, POOL_HEADER, RANK_HEADER};
use xxhash_rust::xxh3::xxh3_64;

use super::number;
use crate::client::Client;
use crate::host::Stream;
use crate::refusal::ErrorFormat;
use crate::request::url::Url;
use crate::response::id_hash;

/// The newer spelling comes first, and wins.
const CONTROL_HEADERS: [(&str, ControlHeader); 6] = [
    ("x-llm-d-inference-objective", ControlHeader::Objective),
    ("x-gateway-inference-objective", ControlHeader::Objective),
    ("x-llm-d-inference-fairness-id", ControlHeader::Fairness),
    ("x-gateway-inference-fairness-id", ControlHeader::Fairness),
    ("x-llm-d-model-name-rewrite", ControlHeader::Rewrite),
    ("x-gateway-model-name-rewrite", ControlHeader::Rewrite),
];

/// These are meant for a picker, though we have no use for them.
const UNUSED_HEADERS: [&str; 4] =
    ["x-llm-d-slo-ttft-ms", "x-llm-d-slo-tpot-ms", "x-slo-ttft-ms", "x-slo-tpot-ms"];

/// With these, a client could put itself first in the server's queue, choose its rank, or get past a rewrite.
const TRUSTED_HEADERS: [&str; 5] = [
    RANK_HEADER,
    "x-vllm-priority",
    "x-amzn-sagemaker-adapter-identifier",
    "x-amzn-sagemaker-adapter-alias",
    // SGLang inflates such a body, so it could read a model that we cannot.
    "x-body-compressed",
];
/// SGLang has a header of this kind for a request's priority, its rank, its prefill host and more.
const TRUSTED_PREFIX: &str = "x-override-";

pub(super) const KEY_HEADERS: [&str; 2] = ["authorization", "x-api-key"];
/// With the key headers, these name a client or its account. A fallback pool gets none of them.
pub(super) const OTHER_CREDENTIALS: [&str; 6] =
    ["api-key", "x-goog-api-key", "cookie", "proxy-authorization", "openai-organization", "openai-project"];
const AGENT_HEADER: &str = "x-claude-code-agent-id";

#[derive(Default)]
pub(super) struct Head {
    pub url: Url,
    pub method: String,
    pub is_grpc: bool,
    has_anthropic_version: bool,
    /// It asks for a WebSocket, so its body never ends.
    pub is_upgrade: bool,
    pub expects_continue: bool,
    pub accepts_compression: bool,
    /// The client sent the header with which we choose a pool's route. It has been removed.
    pub named_a_pool: bool,
    pub length: Option<usize>,
    pub content_type: String,
    /// How the body is compressed, in lower case.
    pub encoding: Option<String>,
    /// A hash of the subagent that sent it.
    pub agent: Option<u64>,
    /// The data-parallel rank that it asks for.
    pub rank: Option<u32>,
    pub client: Client,
    /// The number of proxies that have passed it on, by `x-forwarded-for`.
    pub hops: usize,
    /// The session header's place among the configured ones, and the hash of its value.
    session: Option<(usize, u64)>,
    /// In the order of [`CONTROL_HEADERS`].
    control: [Option<String>; 6],
}

impl Head {
    /// Also removes the headers that must not reach a pod.
    pub fn take(config: &PluginConfig, stream: &mut dyn Stream) -> Self {
        let (mut head, mut unwanted) = (Self::default(), Vec::new());
        let mut external_address = None;
        stream.request_headers(&mut |name, value| match name {
            ":path" => head.url = Url::new(value),
            ":method" => head.method = String::from_utf8_lossy(value).into_owned(),
            "content-type" => head.content_type = String::from_utf8_lossy(value).into_owned(),
            "content-encoding" => {
                let name = String::from_utf8_lossy(value).trim().to_ascii_lowercase();
                head.encoding = (!matches!(name.as_str(), "" | "identity")).then_some(name);
            }
            RANK_HEADER if config.trust_clients => head.rank = number(value),
            "x-forwarded-for" => {
                // Envoy adds the address of its own peer last, after any that the client has made up.
                let addresses = || value.rsplit(|&byte| byte == b',');
                head.client.address = xxh3_64(addresses().next().unwrap_or_default().trim_ascii());
                head.hops += addresses().count();
            }
            // Behind a load balancer that Envoy has been told to trust, this is the client's own address.
            "x-envoy-external-address" => external_address = Some(xxh3_64(value)),
            "anthropic-version" => head.has_anthropic_version = true,
            "upgrade" => head.is_upgrade = true,
            "expect" => head.expects_continue = true,
            "accept-encoding" | "grpc-accept-encoding" => head.accepts_compression = true,
            "content-length" => {
                head.length = number::<u64>(value).map(|length| length.try_into().unwrap_or(usize::MAX))
            }
            _ if KEY_HEADERS.contains(&name) => head.client.key ^= xxh3_64(value),
            _ => {
                head.read_other(config, name, value);
                if must_be_removed(config, name) {
                    unwanted.push(name.to_owned());
                }
            }
        });
        head.client.address = external_address.unwrap_or(head.client.address);
        head.is_grpc = head.content_type.starts_with("application/grpc");
        head.is_upgrade &= head.is_get();
        head.named_a_pool = unwanted.iter().any(|name| name == POOL_HEADER);
        unwanted.sort_unstable();
        unwanted.dedup();
        for name in unwanted {
            stream.set_request_header(&name, None);
        }
        head
    }

    pub fn is_get(&self) -> bool {
        self.method == "GET"
    }

    pub fn is_post(&self) -> bool {
        self.method == "POST"
    }

    /// Whether it only reads or deletes, and so makes no model work.
    pub fn only_asks(&self) -> bool {
        matches!(self.method.as_str(), "GET" | "HEAD" | "OPTIONS" | "DELETE") && !self.is_upgrade
    }

    /// Puts a team in place of any fairness id that the client has sent.
    pub fn set_team(&mut self, team: Option<&str>) {
        for (&(_, kind), value) in CONTROL_HEADERS.iter().zip(&mut self.control) {
            if kind == ControlHeader::Fairness {
                *value = team.map(str::to_owned);
            }
        }
    }

    pub fn error_format(&self) -> ErrorFormat {
        let path = self.url.path();
        if self.is_grpc {
            ErrorFormat::Grpc
        } else if self.has_anthropic_version || path.contains("/v1/messages") {
            ErrorFormat::Anthropic
        } else if path.starts_with("/api/") && !path.contains("/v1/") {
            ErrorFormat::Ollama
        } else {
            ErrorFormat::OpenAi
        }
    }

    pub fn session(&self) -> Option<u64> {
        self.session.map(|(_, hash)| hash)
    }

    pub fn control(&self, wanted: ControlHeader) -> Option<&str> {
        let mut values = CONTROL_HEADERS.iter().zip(&self.control).filter(|((_, kind), _)| *kind == wanted);
        values.find_map(|(_, value)| value.as_deref())
    }

    fn read_other(&mut self, config: &PluginConfig, name: &str, value: &[u8]) {
        if name == AGENT_HEADER {
            self.agent = id_hash(value);
        }
        if let Some(place) = config.session_headers.iter().position(|known| known.eq_ignore_ascii_case(name))
        {
            self.session = self.session.into_iter().chain(id_hash(value).map(|hash| (place, hash))).min();
        }
        if let Some((&(_, kind), kept)) =
            CONTROL_HEADERS.iter().zip(&mut self.control).find(|((known, _), _)| *known == name)
        {
            let is_allowed = kind != ControlHeader::Rewrite || config.trust_clients;
            if is_allowed && !config.ignore_headers.contains(&kind) && !value.is_empty() {
                // The last value counts: a gateway that adds its own puts it after the client's.
                *kept = Some(String::from_utf8_lossy(value).into_owned());
            }
        }
    }
}

fn must_be_removed(config: &PluginConfig, name: &str) -> bool {
    let needs_trust = TRUSTED_HEADERS.contains(&name) || name.starts_with(TRUSTED_PREFIX);
    (needs_trust && !config.trust_clients)
        || CONTROL_HEADERS.iter().any(|(known, _)| *known == name)
        || OWNED_HEADERS.contains(&name)
        || UNUSED_HEADERS.contains(&name)
}
