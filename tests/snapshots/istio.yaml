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
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        name: podpick
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: podpick
            configuration:
              "@type": type.googleapis.com/google.protobuf.StringValue
              value: "{\"spareAttempts\":5,\"failureMode\":\"FailOpen\",\"retryOn\":\"connect-failure,refused-stream,reset-before-request,retriable-status-codes\",\"controller\":{\"cluster\":\"outbound|9002||podpick.podpick.svc.cluster.local\"}}"
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_OPEN
            vm_config:
              vm_id: podpick
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: http://podpick.podpick.svc.cluster.local:9090/modules/0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a/podpick.wasm
                    cluster: outbound|9090||podpick.podpick.svc.cluster.local
                    timeout: 10s
                  sha256: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
              configuration:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
  - applyTo: EXTENSION_CONFIG
    patch:
      operation: ADD
      value:
        name: podpick.gate
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          config:
            name: podpick.gate
            configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: gate}
            allow_on_headers_stop_iteration: true
            failure_policy: FAIL_OPEN
            vm_config:
              vm_id: podpick
              runtime: envoy.wasm.runtime.v8
              code:
                remote:
                  http_uri:
                    uri: http://podpick.podpick.svc.cluster.local:9090/modules/0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a/podpick.wasm
                    cluster: outbound|9090||podpick.podpick.svc.cluster.local
                    timeout: 10s
                  sha256: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
              configuration:
                "@type": type.googleapis.com/google.protobuf.StringValue
                value: 0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a0a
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
        config_discovery:
          config_source: {ads: {}, initial_fetch_timeout: 0s}
          default_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation}
          type_urls:
          - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
          - type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
  - applyTo: HTTP_FILTER
    match:
      context: GATEWAY
      listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: podpick}}}}
    patch:
      operation: INSERT_AFTER
      value:
        name: podpick.destination # Istio's clusters read the list from metadata, which wasm cannot write.
        typed_config:
          "@type": type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
          request_rules:
          - header: x-gateway-destination-endpoint
            on_header_present: {metadata_namespace: envoy.lb, key: x-gateway-destination-endpoint, type: STRING}
            remove: true
          - header: x-podpick-unbuffered
            on_header_present: {metadata_namespace: podpick, key: unbuffered, type: STRING}
            remove: true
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
            config_discovery:
              config_source: {ads: {}, initial_fetch_timeout: 0s}
              default_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation}
              type_urls:
              - type.googleapis.com/envoy.extensions.filters.http.wasm.v3.Wasm
              - type.googleapis.com/envoy.extensions.filters.http.header_mutation.v3.HeaderMutation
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
