# podpick on an HTTPRoute of Envoy Gateway 1.5 or later. Made by `podpick render envoy-gateway`.
# The EnvoyPatchPolicy needs extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyExtensionPolicy
metadata: {name: podpick-inference-route, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: inference-route}]
  wasm:
  - name: podpick
    failOpen: true
    code:
      type: HTTP
      http:
        url: http://podpick.podpick.svc.cluster.local:9090/modules/0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a/podpick.wasm
        sha256: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
    config:
      spareAttempts: 5
      failureMode: FailOpen
      headersOnly: true
      retryOn: connect-failure,refused-stream,reset-before-request,retriable-status-codes
      pools: {inference-route: {clusters: [httproute/default/inference-route/rule/*]}}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: podpick-inference-route, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: inference-route}]
  loadBalancer: {type: LeastRequest, endpointOverride: {extractFrom: [{header: x-gateway-destination-endpoint}]}}
  timeout:
    http:
      requestTimeout: 0s # The default is 15 s, which would cut a long generation.
  circuitBreaker: {maxConnections: 100000, maxPendingRequests: 100000, maxParallelRequests: 100000, maxParallelRetries: 100000}
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: ClientTrafficPolicy
metadata: {name: podpick-inference-gateway, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: inference-gateway}]
  connection:
    bufferLimit: 4Mi # Envoy retries only a body that fits its buffer, and by default that is 32 KiB.
  http2: {initialStreamWindowSize: 4Mi, initialConnectionWindowSize: 16Mi}
  headers:
    earlyRequestHeaders:
      remove:
      - x-gateway-destination-endpoint
      - x-gateway-destination-endpoint-served
      - x-gateway-destination-endpoint-subset
      - x-prefiller-host-port
      - x-encoder-hosts-ports
      - x-data-parallel-host-port
      - x-kv-cache-source-host-port
      - x-podpick-pool
      - x-podpick-unbuffered
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {name: podpick-inference-gateway, namespace: default}
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: inference-gateway}
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: podpick_controller
    operation:
      op: add
      path: ""
      value:
        name: podpick_controller
        type: STRICT_DNS
        connect_timeout: 1s
        load_assignment:
          cluster_name: podpick_controller
          endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: podpick.podpick.svc.cluster.local, port_value: 9002}}}}]}]
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config: {http2_protocol_options: {connection_keepalive: {interval: 2s, timeout: 3s}}}
            http_filters:
            - name: podpick.token # The token comes from Envoy's environment, so that no configuration holds it.
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                mutations: {request_mutations: [{append: {header: {key: x-podpick-token, value: "%ENVIRONMENT(PODPICK_TOKEN)%"}}}]}
            - name: envoy.filters.http.upstream_codec
              typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
