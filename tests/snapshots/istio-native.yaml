# Puts podpick in place of the EPP for every InferencePool on one Gateway. Delete it to go back.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: podpick-inference-gateway
  namespace: default
  annotations:
    envoyfilter.istio.io/referenced-services: podpick.podpick.svc.cluster.local # Keeps the controller's cluster on the gateway under PILOT_FILTER_GATEWAY_CLUSTER_CONFIG.
spec:
  targetRefs: [{group: gateway.networking.k8s.io, kind: Gateway, name: inference-gateway}]
  priority: -10 # Before other EnvoyFilters, which may add an ext_proc filter of their own.
  configPatches:
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: envoy.filters.http.ext_proc}}}
    patch:
      operation: REPLACE # The EPP is no longer asked. Its filter's name stays, for others to insert theirs by.
      value:
        name: envoy.filters.http.ext_proc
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
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: envoy.filters.http.ext_proc}}}
    patch:
      operation: INSERT_AFTER
      value:
        name: podpick
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
          dynamic_module_config: {module: {local: {filename: /opt/podpick/libpodpick.so}}}
          filter_name: podpick
          filter_config:
            "@type": type.googleapis.com/google.protobuf.StringValue
            value: "{\"failureMode\":\"FailOpen\",\"retryOn\":\"connect-failure,refused-stream,reset,retriable-status-codes\",\"controller\":{\"cluster\":\"outbound|9002||podpick.podpick.svc.cluster.local\"}}"
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: podpick}}}}
    patch:
      operation: INSERT_AFTER
      value:
        name: podpick.tidy
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
          mutations: {request_mutations: [{remove: x-gateway-destination-endpoint}, {remove: x-podpick-unbuffered}]}
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener:
        filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: envoy.filters.http.router}}}
    patch:
      operation: MERGE
      value:
        name: envoy.filters.http.router
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
          upstream_http_filters:
          - name: podpick.gate
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.filters.http.dynamic_modules.v3.DynamicModuleFilter
              dynamic_module_config: {module: {local: {filename: /opt/podpick/libpodpick.so}}}
              filter_name: podpick.gate
              filter_config: {"@type": type.googleapis.com/google.protobuf.StringValue, value: gate}
          - name: envoy.filters.http.upstream_codec
            typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
  - applyTo: NETWORK_FILTER
    match: {context: GATEWAY, listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager}}}}
    patch:
      operation: MERGE
      value:
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          early_header_mutation_extensions:
          - name: podpick.strip
            typed_config:
              "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations: [{remove: x-podpick-fallback-pool}]
  - applyTo: HTTP_ROUTE
    match: {context: GATEWAY, routeConfiguration: {vhost: {route: {action: ROUTE}}}}
    patch:
      operation: MERGE
      value:
        request_body_buffer_limit: 75497472 # A body is held while it is read.
  - applyTo: LISTENER
    match:
      context: GATEWAY
      proxy:
        proxyVersion: ^1\.28.* # Its Envoy can hold a body only within the connection's own buffer.
    patch: {operation: MERGE, value: {per_connection_buffer_limit_bytes: 37748736}}
  - applyTo: NETWORK_FILTER
    match:
      context: GATEWAY
      proxy:
        proxyVersion: ^1\.28.* # Its Envoy can hold a body only within the connection's own buffer.
      listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager}}}
    patch:
      operation: MERGE
      value:
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          http2_protocol_options: {initial_stream_window_size: 37748736, initial_connection_window_size: 37748736}
  - applyTo: CLUSTER
    match: {context: GATEWAY, cluster: {service: podpick.podpick.svc.cluster.local, portNumber: 9002}}
    patch:
      operation: MERGE
      value:
        typed_extension_protocol_options:
          envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
            "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
            explicit_http_config: {http2_protocol_options: {connection_keepalive: {interval: 2s, timeout: 3s}}}
            http_filters:
            - name: podpick.token
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
                mutations: {request_mutations: [{append: {header: {key: x-podpick-token, value: "%ENVIRONMENT(PODPICK_TOKEN)%"}}}]}
            - name: envoy.filters.http.upstream_codec
              typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.upstream_codec.v3.UpstreamCodec}
  - applyTo: CLUSTER
    match: {context: GATEWAY, cluster: {portNumber: 54321}}
    patch:
      operation: MERGE
      value:
        upstream_connection_options:
          tcp_keepalive: {keepalive_time: 4, keepalive_interval: 2, keepalive_probes: 3}
