{{/* Made by `podpick render chart-patches`. */}}
{{- define "podpick.pinnedPatches" }}
{{- $host := include "podpick.host" . }}
{{- $sha256 := lower .Values.envoyFilter.sha256 }}
{{- $url := .Values.envoyFilter.moduleUrl | default ("http://$HOST:9090/modules/$SHA256/podpick.wasm" | replace "$HOST" $host | replace "$SHA256" $sha256) }}
{{- $defaults := `{"spareAttempts":5,"failureMode":"FailOpen","retryOn":"connect-failure,refused-stream,reset-before-request,retriable-status-codes","controller":{"cluster":"outbound|9002||$HOST"}}` | replace "$HOST" $host | fromJson }}
{{- $config := mergeOverwrite $defaults (.Values.envoyFilter.pluginConfig | default dict) }}
{{- $limit := add ($config.maxBodyBytes | default 33554432) 4194304 }}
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
          configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: {{ toJson $config | toJson }}}
          allow_on_headers_stop_iteration: true
          failure_policy: FAIL_OPEN
          vm_config:
            vm_id: podpick
            runtime: envoy.wasm.runtime.v8
            code: {remote: {http_uri: {uri: {{ quote $url }}, cluster: outbound|9090||{{ $host }}, timeout: 10s}, sha256: {{ quote $sha256 }}}}
            configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: {{ quote $sha256 }}}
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
            code: {remote: {http_uri: {uri: {{ quote $url }}, cluster: outbound|9090||{{ $host }}, timeout: 10s}, sha256: {{ quote $sha256 }}}}
            configuration: {"@type": type.googleapis.com/google.protobuf.StringValue, value: {{ quote $sha256 }}}
- applyTo: HTTP_FILTER
  match:
    context: GATEWAY
    listener:
      filterChain: {filter: {name: envoy.filters.network.http_connection_manager, subFilter: {name: envoy.filters.http.ext_proc}}}
  patch:
    operation: REPLACE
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
      name: podpick.destination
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
  patch: {operation: MERGE, value: {request_body_buffer_limit: {{ mul 2 $limit }}}}
- applyTo: LISTENER
  match: {context: GATEWAY, proxy: {proxyVersion: ^1\.28.*}}
  patch: {operation: MERGE, value: {per_connection_buffer_limit_bytes: {{ $limit }}}}
- applyTo: NETWORK_FILTER
  match:
    context: GATEWAY
    proxy: {proxyVersion: ^1\.28.*}
    listener: {filterChain: {filter: {name: envoy.filters.network.http_connection_manager}}}
  patch:
    operation: MERGE
    value:
      typed_config:
        "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
        http2_protocol_options: {initial_stream_window_size: {{ $limit }}, initial_connection_window_size: {{ $limit }}}
- applyTo: CLUSTER
  match: {context: GATEWAY, cluster: {service: {{ $host }}, portNumber: 9002}}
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
    value: {upstream_connection_options: {tcp_keepalive: {keepalive_time: 4, keepalive_interval: 2, keepalive_probes: 3}}}
{{- end }}
