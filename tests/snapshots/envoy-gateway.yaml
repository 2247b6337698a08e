# podpick on an HTTPRoute of Envoy Gateway. Made by `podpick render envoy-gateway`.
# EnvoyPatchPolicies need extensionApis.enableEnvoyPatchPolicy in Envoy Gateway's own configuration.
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
  mergeType: StrategicMerge # The Gateway's own policy of this kind still applies to the route.
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
metadata: {name: podpick-inference-route, namespace: default}
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: HTTPRoute, name: inference-route}]
  mergeType: StrategicMerge # The Gateway's own policy of this kind still applies to the route.
  loadBalancer: {type: LeastRequest, endpointOverride: {extractFrom: [{header: x-gateway-destination-endpoint}]}}
  timeout:
    http:
      requestTimeout: 0s # The default is 15 s, which would cut a long generation.
      connectionIdleTimeout: 4s # vLLM and SGLang close idle connections after 5s.
  tcpKeepalive: {idleTime: 4s, interval: 2s, probes: 3}
  circuitBreaker: {maxConnections: 100000, maxPendingRequests: 100000, maxParallelRequests: 100000, maxParallelRetries: 100000}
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
  - type: type.googleapis.com/envoy.config.cluster.v3.Cluster
    name: podpick_module
    operation:
      op: add
      path: ""
      value:
        name: podpick_module
        type: STRICT_DNS
        connect_timeout: 1s
        load_assignment:
          cluster_name: podpick_module
          endpoints: [{lb_endpoints: [{endpoint: {address: {socket_address: {address: podpick.podpick.svc.cluster.local, port_value: 9090}}}}]}]
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..filters[?(@.name=='envoy.filters.network.http_connection_manager')].typed_config
      path: /http_filters/0
      value:
        name: podpick.strip # Keeps clients from choosing a pod, even while the filter is bypassed.
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
          mutations:
            request_mutations:
            - {remove: x-gateway-destination-endpoint}
            - {remove: x-gateway-destination-endpoint-served}
            - {remove: x-gateway-destination-endpoint-subset}
            - {remove: x-prefiller-host-port}
            - {remove: x-encoder-hosts-ports}
            - {remove: x-data-parallel-host-port}
            - {remove: x-kv-cache-source-host-port}
            - {remove: x-podpick-pool}
            - {remove: x-podpick-fallback-pool}
            - {remove: x-podpick-unbuffered}
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..http_filters[?(@.name=='envoy.filters.http.router')].typed_config
      path: /upstream_http_filters
      value:
      - name: envoy.filters.http.upstream_codec
        typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
  priority: -1
---
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: EnvoyPatchPolicy
metadata: {name: podpick-route-inference-route, namespace: default}
spec:
  targetRef: {group: gateway.networking.k8s.io, kind: Gateway, name: inference-gateway}
  type: JSONPatch
  jsonPatches:
  - type: type.googleapis.com/envoy.config.route.v3.RouteConfiguration
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..routes[?(@.route.cluster=~'^(httproute/default/inference-route/rule/[0-9]+)$')]
      path: /request_body_buffer_limit
      value: 75497472
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..http_filters[?(@.typed_config.config.name=='podpick' && @.typed_config.config.vm_config.vm_id=~'/default/podpick-inference-route/wasm/')].typed_config.config
      path: /allow_on_headers_stop_iteration
      value: true
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..http_filters[?(@.typed_config.config.name=='podpick' && @.typed_config.config.vm_config.vm_id=~'/default/podpick-inference-route/wasm/' && @.typed_config.config.allow_on_headers_stop_iteration==true)].typed_config.config
      path: /configuration/value
      value: "{\"spareAttempts\":5,\"failureMode\":\"FailOpen\",\"retryOn\":\"connect-failure,refused-stream,reset-before-request,retriable-status-codes\",\"pools\":{\"inference-route\":{\"clusters\":[\"httproute/default/inference-route/rule/*\"]}}}"
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..http_filters[?(@.typed_config.config.name=='podpick' && @.typed_config.config.vm_config.vm_id=~'/default/podpick-inference-route/wasm/' && @.typed_config.config.allow_on_headers_stop_iteration==true)].typed_config.config
      path: /vm_config/vm_id
      value: podpick/default/inference-route
  - type: type.googleapis.com/envoy.config.listener.v3.Listener
    name: default/inference-gateway/http
    operation:
      op: add
      jsonPath: ..http_filters[?(@.name=='envoy.filters.http.router')].typed_config.upstream_http_filters
      path: /0
      value:
        name: podpick.gate/default/inference-route
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: podpick.gate
            configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: gate}
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_OPEN
            vm_config:
              vm_id: podpick/default/inference-route
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: http://podpick.podpick.svc.cluster.local:9090/modules/0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a/podpick.wasm
                    cluster: podpick_module
                    timeout: 10s
                  sha256: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
