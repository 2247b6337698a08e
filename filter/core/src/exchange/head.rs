//! What a request's headers say, read in one pass.

use podpick_wire::config::{ControlHeader, PluginConfig};
use podpick_wire::names::{DESTINATION_HEADER, PREFILL_HEADER, SERVED_HEADER, SUBSET_KEY};
use xxhash_rust::xxh3::xxh3_64;

use super::number;
use crate::host::Stream;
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

/// Only a picker may set these. llm-d's sidecar connects to the addresses in some of them.
const PICKER_HEADERS: [&str; 7] = [
    DESTINATION_HEADER,
    SERVED_HEADER,
    SUBSET_KEY,
    PREFILL_HEADER,
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
];
/// These are meant for a picker, though we have no use for them.
const UNUSED_HEADERS: [&str; 4] =
    ["x-llm-d-slo-ttft-ms", "x-llm-d-slo-tpot-ms", "x-slo-ttft-ms", "x-slo-tpot-ms"];

#[derive(Default)]
pub(super) struct Head {
    pub path: Vec<u8>,
    pub is_get: bool,
    pub is_post: bool,
    pub is_grpc: bool,
    pub length: Option<usize>,
    /// A hash of its API key, or 0.
    pub credentials: u64,
    /// Its place among the configured headers, and its hash.
    session: Option<(usize, u64)>,
    /// In the order of [`CONTROL_HEADERS`].
    control: [Option<String>; 6],
}

impl Head {
    /// Also removes the headers that must not reach a pod.
    pub fn take(config: &PluginConfig, stream: &mut dyn Stream) -> Self {
        let (mut head, mut unwanted) = (Self::default(), Vec::new());
        stream.request_headers(&mut |name, value| match name {
            ":path" => head.path = value.to_owned(),
            ":method" => (head.is_get, head.is_post) = (value == b"GET", value == b"POST"),
            "content-type" => head.is_grpc = value.starts_with(b"application/grpc"),
            "authorization" | "x-api-key" => head.credentials ^= xxh3_64(value),
            "content-length" => {
                head.length = number::<u64>(value).map(|length| length.try_into().unwrap_or(usize::MAX))
            }
            _ => unwanted.extend(head.read_other(config, name, value)),
        });
        unwanted.sort_unstable();
        unwanted.dedup();
        unwanted.into_iter().for_each(|name| stream.set_request_header(name, None));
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
        PICKER_HEADERS.into_iter().chain(UNUSED_HEADERS).find(|known| *known == name)
    }
}
