//! What a request's headers say, read in one pass.

use podpick_wire::config::{ControlHeader, PluginConfig};
use podpick_wire::names::{OWNED_HEADERS, POOL_HEADER, RANK_HEADER};
use xxhash_rust::xxh3::xxh3_64;

use super::number;
use crate::host::Stream;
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

const AGENT_HEADER: &str = "x-claude-code-agent-id";

#[derive(Default)]
pub(super) struct Head {
    pub url: Url,
    pub is_get: bool,
    pub is_post: bool,
    pub is_grpc: bool,
    /// It asks for a WebSocket, so its body never ends.
    pub is_upgrade: bool,
    pub expects_continue: bool,
    pub accepts_compression: bool,
    /// The client sent the header with which we choose a pool's route.
    pub named_a_pool: bool,
    pub length: Option<usize>,
    pub content_type: String,
    /// How the body is compressed, in lower case.
    pub encoding: Option<String>,
    /// A hash of the subagent that sent it.
    pub agent: Option<u64>,
    /// The data-parallel rank that it asks for.
    pub rank: Option<u32>,
    /// A hash of its API key, or 0.
    pub credentials: u64,
    /// The session header's place among the configured ones, and the hash of its value.
    session: Option<(usize, u64)>,
    /// In the order of [`CONTROL_HEADERS`].
    control: [Option<String>; 6],
}

impl Head {
    /// Also removes the headers that must not reach a pod.
    pub fn take(config: &PluginConfig, stream: &mut dyn Stream) -> Self {
        let (mut head, mut unwanted) = (Self::default(), Vec::new());
        stream.request_headers(&mut |name, value| match name {
            ":path" => head.url = Url::new(value),
            ":method" => {
                head.is_get = value == b"GET";
                head.is_post = value == b"POST";
            }
            "content-type" => head.content_type = String::from_utf8_lossy(value).into_owned(),
            "content-encoding" => {
                let name = String::from_utf8_lossy(value).trim().to_ascii_lowercase();
                head.encoding = (!matches!(name.as_str(), "" | "identity")).then_some(name);
            }
            RANK_HEADER => head.rank = number(value),
            "upgrade" => head.is_upgrade = true,
            "expect" => head.expects_continue = true,
            "accept-encoding" | "grpc-accept-encoding" => head.accepts_compression = true,
            "authorization" | "x-api-key" => head.credentials ^= xxh3_64(value),
            "content-length" => {
                head.length = number::<u64>(value).map(|length| length.try_into().unwrap_or(usize::MAX))
            }
            _ => unwanted.extend(head.read_other(config, name, value)),
        });
        head.is_grpc = head.content_type.starts_with("application/grpc");
        head.is_upgrade &= head.is_get;
        head.named_a_pool = unwanted.contains(&POOL_HEADER);
        unwanted.sort_unstable();
        unwanted.dedup();
        for name in unwanted {
            stream.set_request_header(name, None);
        }
        head
    }

    pub fn session(&self) -> Option<u64> {
        self.session.map(|(_, hash)| hash)
    }

    pub fn control(&self, wanted: ControlHeader) -> Option<&str> {
        let mut values = CONTROL_HEADERS.iter().zip(&self.control).filter(|((_, kind), _)| *kind == wanted);
        values.find_map(|(_, value)| value.as_deref())
    }

    /// Returns the header's name if it must be removed.
    fn read_other(&mut self, config: &PluginConfig, name: &str, value: &[u8]) -> Option<&'static str> {
        if name == AGENT_HEADER {
            self.agent = id_hash(value);
        }
        if let Some(place) = config.session_headers.iter().position(|known| known.eq_ignore_ascii_case(name))
        {
            self.session = self.session.into_iter().chain(id_hash(value).map(|hash| (place, hash))).min();
        }
        if let Some((&(name, kind), kept)) =
            CONTROL_HEADERS.iter().zip(&mut self.control).find(|((known, _), _)| *known == name)
        {
            if !config.ignore_headers.contains(&kind) && !value.is_empty() {
                // The last value counts: a gateway that adds its own puts it after the client's.
                *kept = Some(String::from_utf8_lossy(value).into_owned());
            }
            return Some(name);
        }
        OWNED_HEADERS.into_iter().chain(UNUSED_HEADERS).find(|known| *known == name)
    }
}
