//! Header and cluster names that the filter and the generated Envoy configuration must agree on.

/// The ordered list of pods that Envoy's `override_host` policy walks.
pub const DESTINATION_HEADER: &str = "x-gateway-destination-endpoint";
/// The pod that answered, added to responses under `exposeServed`.
pub const SERVED_HEADER: &str = "x-gateway-destination-endpoint-served";
/// The prefill pod, for llm-d's sidecar in the decode pod.
pub const PREFILL_HEADER: &str = "x-prefiller-host-port";
/// The data-parallel rank that vLLM or SGLang is to run the request on. A trusted client may choose it too.
pub const RANK_HEADER: &str = "x-data-parallel-rank";
/// Why a request was shed.
pub const DROPPED_HEADER: &str = "x-llm-d-request-dropped-reason";
/// The namespace and key of the metadata that limits a request to some endpoints.
pub const SUBSET_NAMESPACE: &str = "envoy.lb.subset_hint";
pub const SUBSET_KEY: &str = "x-gateway-destination-endpoint-subset";
/// The variable in Envoy's and the controller's environment that holds their shared token.
pub const TOKEN_VARIABLE: &str = "PODPICK_TOKEN";
/// The variable in Envoy's environment that names the gateway under the native module.
pub const NODE_VARIABLE: &str = "PODPICK_NODE";
/// Names the pool chosen for a request to [`ANY_POOL_CLUSTER`], for a route to match on.
pub const POOL_HEADER: &str = "x-podpick-pool";
/// Marks a body that passes through unread, for a route with a small retry buffer to match on.
pub const UNBUFFERED_HEADER: &str = "x-podpick-unbuffered";
/// Marks a pod's response as one that the gate has given up, for Envoy to retry on.
pub const RETRY_HEADER: &str = "x-podpick-retry";
/// Names the fallback pool that a request goes to: in the request for a route to match on, and in its response.
pub const FALLBACK_HEADER: &str = "x-podpick-fallback-pool";
/// The whole configuration of the module where it runs as the gate. No plugin_config can be this.
pub const GATE_CONFIG: &str = "gate";

/// Only a picker may set these, so every host removes them from a client's request. llm-d's sidecar connects to the
/// addresses in some of them.
pub const OWNED_HEADERS: [&str; 10] = [
    DESTINATION_HEADER,
    SERVED_HEADER,
    SUBSET_KEY,
    PREFILL_HEADER,
    "x-encoder-hosts-ports",
    "x-data-parallel-host-port",
    "x-kv-cache-source-host-port",
    POOL_HEADER,
    FALLBACK_HEADER,
    UNBUFFERED_HEADER,
];

/// Routes match on these, so they must be gone from a client's request before Envoy chooses one.
pub const ROUTE_HEADERS: [&str; 3] = [POOL_HEADER, FALLBACK_HEADER, UNBUFFERED_HEADER];

/// In place of a pool's id: the pods of all pools, among which a stored response is looked for.
pub const ALL_POOLS: &str = "*";
/// The cluster of routes that leave the choice of pool to the filter.
pub const ANY_POOL_CLUSTER: &str = "podpick";
/// Followed by a pool's id, the name of that pool's own cluster.
pub const POOL_CLUSTER_PREFIX: &str = "podpick/";
/// The cluster through which the filter reaches the controller, unless configured otherwise.
pub const CONTROLLER_CLUSTER: &str = "podpick_controller";

/// The values of a pool's `appProtocol` that podpick knows.
pub const HTTP: &str = "http";
pub const H2C: &str = "kubernetes.io/h2c";

pub const GRPC_SERVICE: &str = "podpick.v1.Controller";
pub const GRPC_METHOD: &str = "Sync";
/// Carries the token on the state stream and on xDS.
pub const TOKEN_HEADER: &str = "x-podpick-token";
